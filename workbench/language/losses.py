"""From what a model makes of a batch to its logits, and to the sum of its tokens' losses."""

import jax
import jax.numpy as jnp

from workbench.config.sections import Config
from workbench.language import chunked_loss
from workbench.model.batch import Batch
from workbench.model.blueprint import Output
from workbench.model.folding import fold, unfold
from workbench.model.vocabulary import to_logits
from workbench.model.weights import gather

Array = jax.Array


def cross_entropy(logits: Array, targets: Array) -> Array:
    """Returns each token's loss. It compares, where a gather would make XLA collect a sharded vocabulary."""
    chosen = jnp.where(targets[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(-1)
    return jax.nn.logsumexp(logits, -1) - chosen


def logits_chunk(config: Config, is_pipelined: bool = False) -> int | None:
    """Returns how many tokens' logits a device holds at once, or None if it holds those of whole rows.

    A loss of the user's may read positions, so it gets whole rows for as long as any chunk could hold one. A
    pipeline's head gets several microbatches at once, so it takes even short rows in chunks.
    """
    chunk = chunked_loss.chunk_size(config.model.width)
    longest_whole = chunked_loss.LARGEST_CHUNK if config.train.loss else 0 if is_pipelined else chunk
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


def summed_loss(loss: chunked_loss.Loss, output: Output, batch: Batch, chunk: int | None) -> Array:
    """Returns the sum of `loss(logits, targets)` over the scored tokens, in chunks if the model has a head."""
    if chunk is None or output.head is None:
        return jnp.sum(loss(whole_logits(output), batch.targets), where=batch.scored, dtype=jnp.float32)
    return chunked_loss.summed_loss(loss, *_folded_with_head(output), fold(batch.targets), fold(batch.scored), chunk)
