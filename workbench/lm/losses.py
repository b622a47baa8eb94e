"""Turns a model's output into logits, and into the sum of its tokens' losses.

A long row's logits are made a chunk of tokens at a time. The loss is a sum, so each chunk's gradients are taken as soon
as its logits are there, and none is computed twice. Shapes are noted as N tokens, D width, V vocabulary, W devices that
split the tokens, and n a chunk of one device's tokens.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from workbench.lm.config import LanguageConfig
from workbench.lm.model.abstract import Output
from workbench.lm.model.batch import Batch
from workbench.lm.model.folding import TOKENS, fold, unfold
from workbench.lm.model.vocabulary import logits_product, to_logits
from workbench.lm.model.weights import for_each_device, gather, token_ways
from workbench.sharding.rules import constrain

Array = jax.Array
Loss = Callable[[Array, Array], Array]
Chunks = tuple[Array, Array, Array]  # vectors [chunks, W, n, D]; targets and counts [chunks, W, n]
SMALLEST_CHUNK = 512
LARGEST_CHUNK = 2048


def chunk_size(width: int) -> int:
    """Returns how many tokens' logits a device holds. Each chunk reads the whole head, so a wide one needs more."""
    return min(max(width // 4, SMALLEST_CHUNK), LARGEST_CHUNK)


def _chunk_sum(loss: Loss, targets: Array, counts: Array, logits: Array) -> Array:
    return jnp.sum(loss(logits, targets), where=counts, dtype=jnp.float32)


def _logits(x: Array, heads: Array) -> Array:
    return constrain(logits_product(x, heads), TOKENS, None, "vocab")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed(loss: Loss, heads: Array, chunks: Chunks) -> Array:
    def visit(chunk: Chunks) -> Array:
        x, targets, counts = chunk
        return _chunk_sum(loss, targets, counts, _logits(x, heads))

    return lax.map(visit, chunks).sum()


def _summed_with_gradients(loss: Loss, heads: Array, chunks: Chunks) -> tuple[Array, tuple[Array, Array]]:
    def visit(heads_grad: Array, chunk: Chunks) -> tuple[Array, tuple[Array, Array]]:
        x, targets, counts = chunk
        total, logits_grad = jax.value_and_grad(functools.partial(_chunk_sum, loss, targets, counts))(_logits(x, heads))
        narrow = logits_grad.astype(x.dtype)
        heads_grad += jnp.einsum("wnv,wnd->wvd", narrow, x, preferred_element_type=jnp.float32)
        return constrain(heads_grad, TOKENS, "vocab", None), (total, constrain(narrow @ heads, TOKENS, None, None))

    heads_grad, by_chunk = lax.scan(visit, jnp.zeros(heads.shape, jnp.float32), chunks)
    totals, x_grad = by_chunk
    return totals.sum(), (heads_grad.astype(heads.dtype), x_grad)


def _scale_gradients(loss: Loss, grads: tuple[Array, Array], scale: Array) -> tuple[Array, tuple[Array, None, None]]:
    heads_grad, x_grad = (grad * scale.astype(grad.dtype) for grad in grads)
    return heads_grad, (x_grad, None, None)


_summed.defvjp(_summed_with_gradients, _scale_gradients)


def _chunked_loss(loss: Loss, x: Array, head: Array, targets: Array, counts: Array, chunk: int) -> Array:
    """Returns the sum of `loss(logits, targets)` over the tokens that count.

    Args:
      loss: Takes logits [W, n, V] and targets [W, n], and returns each token's loss.
      x: The last layer's vectors [N, D].
      head: A table [V, D] from `weights.gather`.
      targets, counts: [N].
      chunk: How many tokens each device takes at a time.
    """
    ways = token_ways(len(x))
    own = len(x) // ways
    count = -(-own // chunk)
    size = -(-own // count)

    def cut(flat: Array) -> Array:
        by_device = flat.reshape(ways, own, *flat.shape[1:])
        padded = jnp.pad(by_device, [(0, 0), (0, count * size - own)] + [(0, 0)] * (flat.ndim - 1))
        return constrain(padded.reshape(ways, count, size, *flat.shape[1:]).swapaxes(0, 1), None, TOKENS)

    # With a head of its own, each device adds up its chunks' gradients, and they cross between devices only once.
    heads = for_each_device(head, ("vocab", "embed"), len(x))
    return _summed(loss, heads, (cut(x), cut(targets), cut(counts)))


def cross_entropy(logits: Array, targets: Array) -> Array:
    """Returns each token's loss. It compares, where a gather would make XLA collect a sharded vocabulary."""
    chosen = jnp.where(targets[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(-1)
    return jax.nn.logsumexp(logits, -1) - chosen


def logits_chunk(config: LanguageConfig, is_pipelined: bool = False) -> int | None:
    """Returns how many tokens' logits a device holds at once, or None if it holds those of whole rows.

    A loss of the user's may read positions, so it gets whole rows for as long as any chunk could hold one. A
    pipeline's head gets several microbatches at once, so it takes even short rows in chunks.
    """
    chunk = chunk_size(config.model.width)
    longest_whole = LARGEST_CHUNK if config.train.loss else 0 if is_pipelined else chunk
    return None if config.train.whole_logits or config.model.context <= longest_whole else chunk


def _folded_with_head(output: Output) -> tuple[Array, Array]:
    """The barrier keeps the gathered head, and its gradient, from being held while the layers run."""
    x, table = jax.lax.optimization_barrier((fold(output.values, None), output.head))
    return x, gather(table, x.dtype.name, ("vocab", "embed"), len(x))


def whole_logits(output: Output) -> Array:
    """Returns float32 logits [B, T, V]."""
    if output.head is None:
        return output.values.astype(jnp.float32)
    return unfold(to_logits(*_folded_with_head(output)), output.values.shape[1], "vocab")


def summed_loss(loss: Loss, output: Output, batch: Batch, chunk: int | None) -> Array:
    """Returns the sum of `loss(logits, targets)` over the scored tokens, in chunks if the model has a head."""
    if chunk is None or output.head is None:
        return jnp.sum(loss(whole_logits(output), batch.targets), where=batch.scored, dtype=jnp.float32)
    return _chunked_loss(loss, *_folded_with_head(output), fold(batch.targets), fold(batch.scored), chunk)
