"""Multiplying by a sharded weight, in the form from which XLA makes the fewest bytes travel."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from workbench.lm.model.folding import TOKENS
from workbench.programs.source_lines import helper
from workbench.sharding.rules import active_mesh, active_spec
from workbench.sharding.specs import Axes, axes_of, axes_size

Array = jax.Array
Names = tuple[str | None, ...]


def _replica_axes(stored: P, sizes: dict[str, int]) -> Axes:
    """Returns the leading batch axes along which a weight is copied, if the others shard it."""
    batch_axes = [axis for axis in axes_of(active_spec(None, TOKENS)[0]) if sizes[axis] > 1]
    copied = [axis for axis in batch_axes if axis not in axes_of(tuple(stored))]
    return tuple(copied) if copied != batch_axes and copied == batch_axes[: len(copied)] else ()


def _whole(names: Names) -> list[str | None]:
    return [None if name in ("embed", "head_dim") else name for name in names]


@helper
def gather(weight: Array, dtype: str, names: Names, tokens: int) -> Array:
    """Returns a weight whole along `embed`. This makes FSDP move weights, and never activations.

    On a data × fsdp mesh the result has a leading dimension, with a copy for each replica. Its gradient
    is then reduce-scattered within a replica, and only shards cross between them. XLA would all-reduce all of it.
    """
    mesh = active_mesh()
    narrow = weight.astype(dtype)
    if mesh is None:
        return narrow
    stored = active_spec(weight.shape, *names)
    sizes = dict(mesh.shape)
    replica_axes = _replica_axes(stored, sizes)
    replicas = axes_size(sizes, replica_axes)
    leading = [replica_axes] if replicas > 1 and tokens % replicas == 0 else []
    copies = jnp.broadcast_to(narrow, (replicas,) * len(leading) + weight.shape)
    copies = jax.lax.with_sharding_constraint(copies, NamedSharding(mesh, P(*leading, *stored)))
    return jax.lax.with_sharding_constraint(
        copies, NamedSharding(mesh, P(*leading, *active_spec(weight.shape, *_whole(names))))
    )


def token_ways(tokens: int) -> int:
    """Returns among how many devices so many folded tokens are split."""
    mesh = active_mesh()
    return axes_size(mesh.shape, axes_of(active_spec((tokens,), TOKENS)[0])) if mesh else 1


@helper
def for_each_device(gathered: Array, names: Names, tokens: int) -> Array:
    """Returns [W, ...], with a copy of what `gather` gave for each of the W devices that split the tokens and share it.

    Nothing moves. But the gradient of this is each device's own, and is added up only where that is transposed.
    """
    shape = gathered.shape[-len(names) :]
    if (mesh := active_mesh()) is None:
        return gathered[None]
    spec = copies_spec(shape, names, tokens)
    ways = axes_size(mesh.shape, axes_of(spec[0]))
    replicas = gathered.reshape(-1, 1, *shape)
    copies = jnp.broadcast_to(replicas, (len(replicas), ways // len(replicas), *shape))
    return jax.lax.with_sharding_constraint(copies.reshape(ways, *shape), NamedSharding(mesh, spec))


def copies_spec(shape: tuple[int, ...], names: Names, tokens: int) -> P:
    """Returns the spec of what `for_each_device` makes of a weight of `shape`."""
    own = active_spec(shape, *_whole(names))
    sharing = tuple(axis for axis in axes_of(tuple(active_spec((tokens,), TOKENS))) if axis not in axes_of(tuple(own)))
    return P(sharing or None, *own)


class Copies(NamedTuple):
    """A weight that has been gathered already, as `for_each_device` returns it."""

    each: Array


@helper
def project(x: Array, weight: Array | Copies, names: Names) -> Array:
    """Returns x [N, I] times a weight with these logical `names`, whose leading dimensions make up I."""
    tokens, inputs = x.shape
    gathered = weight.each if isinstance(weight, Copies) else gather(weight, x.dtype.name, names, tokens)
    copies = gathered.shape[: -len(names)]
    return (x.reshape(*copies, -1, inputs) @ gathered.reshape(*copies, inputs, -1)).reshape(tokens, -1)


@helper
def copies_of(weight: Array | Copies, dtype: str, names: Names, tokens: int) -> Copies:
    """Gathers a weight for each device, unless that has been done."""
    if isinstance(weight, Copies):
        return weight
    return Copies(for_each_device(gather(weight, dtype, names, tokens), names, tokens))
