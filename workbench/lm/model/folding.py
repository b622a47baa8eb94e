"""Rows of tokens as one flat dimension, which XLA multiplies fastest, in an order that moves nothing between devices.

Where the `context` axis splits time, each device's tokens come together: its part of its first row, then of its second.
"""

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from workbench.programs.source_lines import helper
from workbench.sharding.rules import active_mesh, active_spec, per_device
from workbench.sharding.specs import axes_of, axes_size

Array = jax.Array
TOKENS = ("batch", "context")  # the logical names of the flat dimension


def _specs(shape: tuple[int, ...], names: tuple[str | None, ...]) -> tuple[P, P] | None:
    """Returns the specs of an array of rows and of its flat form, or None if time is whole."""
    mesh = active_mesh()
    if mesh is None:
        return None
    by_rows = active_spec(shape, "batch", "context", *names)
    if axes_size(mesh.shape, axes_of(by_rows[1])) == 1:
        return None
    return by_rows, P(axes_of(by_rows[:2]), *by_rows[2:])


def fold(x: Array, *names: str | None) -> Array:
    """Returns [N, ...] for [B, T, ...], whose other dimensions have the logical `names`."""

    def flatten(rows: Array) -> Array:
        return rows.reshape(-1, *rows.shape[2:])

    specs = _specs(x.shape, names)
    return flatten(x) if specs is None else per_device(flatten, *specs)(x)


def unfold(x: Array, length: int, *names: str | None) -> Array:
    """The inverse of `fold`, for rows of `length` tokens."""
    shape = (len(x) // length, length, *x.shape[1:])
    mesh, specs = active_mesh(), _specs(shape, names)
    if mesh is None or specs is None:
        return x.reshape(shape)
    by_rows, flat = specs
    part = length // axes_size(mesh.shape, axes_of(by_rows[1]))
    return per_device(lambda own: own.reshape(-1, part, *own.shape[1:]), flat, by_rows)(x)


def further_spec(shape: tuple[int, ...]) -> P:
    """Returns the spec that `split_further` gives vectors [..., N, D] within a run."""
    mesh, leading = active_mesh(), [None] * (len(shape) - 2)
    assert mesh is not None
    token_axes, tensor_axes = map(axes_of, active_spec(None, TOKENS, "mlp"))
    if shape[-2] % axes_size(mesh.shape, token_axes + tensor_axes):
        return active_spec(shape, *leading, TOKENS, None)
    return P(*leading, token_axes + tensor_axes or None, None)


@helper
def split_further(x: Array) -> Array:
    """Shards vectors [N, D] by their tokens, over the axes of tensor parallelism too, where those divide the tokens.

    That is sequence parallelism: between the products, no device holds or normalises what another does.
    """
    mesh = active_mesh()
    return x if mesh is None else jax.lax.with_sharding_constraint(x, NamedSharding(mesh, further_spec(x.shape)))
