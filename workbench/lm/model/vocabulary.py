"""The two ends of a language model: tokens to vectors, and vectors to logits. Their tables are its largest arrays.

Shapes are noted as N tokens, D width, V vocabulary.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from workbench.lm.model.folding import TOKENS
from workbench.sharding.rules import active_mesh, active_spec, constrain
from workbench.sharding.specs import Axes, axes_by_dimension, axes_size

Array = jax.Array


def lookup_moves_less(tokens_per_device: int, rows_per_device: int, width_axes: Axes, batch_axes: Axes) -> bool:
    """Returns whether sending each device its tokens' rows is cheaper than gathering the table."""
    return bool(width_axes) and set(width_axes) <= set(batch_axes) and tokens_per_device < rows_per_device


def embed(table: Array, tokens: Array, dtype: str) -> Array:
    """Returns the rows [N, D] of a sharded table [V, D] for tokens [N]."""
    mesh = active_mesh()
    if mesh is not None:
        sizes = dict(mesh.shape)
        table_spec = active_spec(table.shape, "vocab", "embed")
        vocab_axes, width_axes = (
            tuple(axis for axis in axes if sizes[axis] > 1) for axes in axes_by_dimension(table_spec, 2)
        )
        (batch_axes,) = axes_by_dimension(active_spec(tokens.shape, TOKENS), 1)
        counts = len(tokens) // axes_size(sizes, batch_axes), len(table) // axes_size(sizes, vocab_axes)
        if lookup_moves_less(*counts, width_axes, batch_axes) and not set(vocab_axes) & set(batch_axes):
            look_up = functools.partial(_look_up_in_place, dtype=dtype, vocab_axes=vocab_axes, width_axes=width_axes)
            specs = P(vocab_axes or None, width_axes), P(batch_axes)
            return jax.shard_map(look_up, mesh=mesh, in_specs=specs, out_specs=P(batch_axes))(table, tokens)
    return _look_up_gathered(table, tokens, dtype)


def _look_up_gathered(table: Array, tokens: Array, dtype: str) -> Array:
    """Gathers the table in `dtype`, and adds up its gradient in float32.

    JAX's own rule would add in `dtype`. In bfloat16, a token's gradient then stops growing at 256 terms, and a GPU
    takes far longer over a frequent token.
    """
    mesh = active_mesh()
    whole = mesh and NamedSharding(mesh, active_spec(table.shape, "vocab", None))

    def look_up(table: Array, tokens: Array) -> Array:
        return constrain(constrain(table.astype(dtype), "vocab", None)[tokens], TOKENS, None)

    def add_up(tokens: Array, rows_grad: Array) -> tuple[Array, None]:
        total = jnp.zeros(table.shape, jnp.float32).at[tokens].add(rows_grad.astype(jnp.float32))
        if whole:
            total = lax.with_sharding_constraint(total, whole)
        return total.astype(table.dtype), None

    with_wide_gradient = jax.custom_vjp(look_up)
    with_wide_gradient.defvjp(lambda table, tokens: (look_up(table, tokens), tokens), add_up)
    return with_wide_gradient(table, tokens)


def _look_up_in_place(block: Array, tokens: Array, dtype: str, vocab_axes: Axes, width_axes: Axes) -> Array:
    """Each device reads its columns for all its neighbours' tokens, and an all-to-all takes them home.

    The block stays float32, so that the gradients of a frequent token add up in float32.
    """
    rows = lax.all_gather(tokens, width_axes, tiled=True)
    if vocab_axes:
        rows = rows - lax.axis_index(vocab_axes) * len(block)
    held = (rows >= 0) & (rows < len(block))
    columns = jnp.where(held[:, None], block[jnp.where(held, rows, 0)], 0).astype(dtype)
    vectors = lax.all_to_all(columns, width_axes, split_axis=0, concat_axis=1, tiled=True)
    return lax.psum(vectors, vocab_axes)


def to_logits(x: Array, head: Array) -> Array:
    """Returns float32 logits [N, V] for vectors [N, D], and a table of the same dtype from `weights.gather`."""
    logits = _product_with_narrow_gradients(x.reshape(*head.shape[:-2], -1, x.shape[-1]), head)
    return constrain(logits.reshape(len(x), -1), TOKENS, "vocab")


def logits_product(x: Array, head: Array) -> Array:
    return jnp.matmul(x, head.mT, preferred_element_type=jnp.float32)


def _narrow_gradients(inputs: tuple[Array, Array], logits_grad: Array) -> tuple[Array, Array]:
    """JAX's own rule would gather the head again in float32, multiply at half speed, and all-reduce in float32."""
    x, head = inputs
    narrow = logits_grad.astype(x.dtype)
    return narrow @ head, jnp.einsum("...nv,...nd->...vd", narrow, x)


_product_with_narrow_gradients = jax.custom_vjp(logits_product)
_product_with_narrow_gradients.defvjp(lambda x, head: (logits_product(x, head), (x, head)), _narrow_gradients)
