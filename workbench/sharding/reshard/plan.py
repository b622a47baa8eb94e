"""`plan_reshard`: the steps from one spec to another, which can be run and set beside XLA's.

A plan runs under `shard_map`, where a device's block is handled as a stack of cells.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

from workbench.arguments import check_dtype, check_shape, is_array, wrong_type
from workbench.devices import runtime
from workbench.errors import WorkbenchError
from workbench.sharding.layout import ArrayLayout
from workbench.sharding.mesh import AnyMesh, as_mesh, make_mesh
from workbench.sharding.mesh_sizes import Sizes
from workbench.sharding.reshard import xla_reshard
from workbench.sharding.reshard.steps import Digit, Moves, Step, find_moves
from workbench.sharding.specs import axes_by_dimension, check_no_reductions, check_spec
from workbench.units import format_bytes, notation

Array = jax.Array
MAX_DEVICES = 4096
MAX_BYTES = 2**63  # they are counted in int64


def _factored(digits: Sequence[Digit], cell: Sequence[int]) -> tuple[list[int], list[int]]:
    """Returns a block's shape with its digits spelt out, and the order that brings `digits` to the front."""
    rests = [Digit(dim, 0, size) for dim, size in enumerate(cell)]
    natural = sorted([*digits, *rests], key=lambda digit: (digit.dim, -digit.stride))
    return [digit.size for digit in natural], [natural.index(digit) for digit in [*digits, *rests]]


def _permute(stack: Array, held: np.ndarray, step: Step, axes: tuple[str, ...]) -> Array:
    assert step.peers is not None
    position = [{cell: index for index, cell in enumerate(cells)} for cells in held.tolist()]
    missing = [dict(enumerate(cells)) for cells in step.cells.tolist()]
    read, write = np.zeros((2, len(held), len(step.peers)), np.int32)
    for turn, senders in enumerate(step.peers.tolist()):
        for receiver, sender in enumerate(senders):
            # A cell that the receiver already holds always comes from the receiver itself.
            wanted = missing[receiver].items()
            slot = next(
                s for s, c in wanted if c in position[sender] and (sender == receiver or c not in position[receiver])
            )
            read[sender, turn] = position[sender][missing[receiver].pop(slot)]
            write[receiver, turn] = slot
    reads, writes = (jnp.asarray(table)[lax.axis_index(axes)] for table in (read, write))
    result = jnp.empty((len(step.peers), *stack.shape[1:]), stack.dtype)
    for turn, senders in enumerate(step.peers.tolist()):
        cell = lax.dynamic_slice_in_dim(stack, reads[turn], 1)
        if senders != sorted(senders):
            cell = lax.ppermute(cell, axes, [(sender, receiver) for receiver, sender in enumerate(senders)])
        result = lax.dynamic_update_slice_in_dim(result, cell, writes[turn], 0)
    return result


def _on_device(plan: Moves, block: Array) -> Array:
    axes = tuple(plan.source.mesh)
    held = plan.cells
    cell = [size // cells for size, cells in zip(plan.source.shape, plan.grid)]
    # Narrow floats travel as their bits, because XLA on CPU would widen them.
    narrow = jnp.issubdtype(block.dtype, jnp.floating) and block.dtype.itemsize < 4
    x = lax.bitcast_convert_type(block, f"uint{8 * block.dtype.itemsize}") if narrow else block
    shape, order = _factored(plan.local_digits[0], cell)
    starts = [jnp.int32(0)] * len(shape)
    lengths = list(shape)
    for at, kept in zip(order, plan.slices.values()):
        starts[at] = jnp.asarray(kept, jnp.int32)[lax.axis_index(axes)]
        lengths[at] = 1
    x = lax.dynamic_slice(x.reshape(shape), starts, lengths).transpose(order).reshape(-1, *cell)
    for step in plan.steps:
        groups = None if step.peers is None else step.peers.tolist()
        if step.kind == "all-to-all":
            x = lax.all_to_all(x, axes, 0, 0, axis_index_groups=groups, tiled=True)
        elif step.kind == "permute":
            x = _permute(x, held, step, axes)
        elif step.kind == "all-gather":
            x = lax.all_gather(x, axes, axis_index_groups=groups, tiled=True)
        held = step.cells
    shape, order = _factored(plan.local_digits[1], cell)
    x = x.reshape([shape[at] for at in order]).transpose(np.argsort(order).tolist()).reshape(plan.target.shard_shape)
    return lax.bitcast_convert_type(x, block.dtype) if narrow else x


@functools.lru_cache(maxsize=64)
def _program(plan: Moves, mesh: Mesh) -> Callable[[Array], Array]:
    def moving(plan: Moves) -> Callable[[Array], Array]:
        specs: Any = {"in_specs": plan.source.spec, "out_specs": plan.target.spec}
        return jax.shard_map(functools.partial(_on_device, plan), mesh=mesh, check_vma=False, **specs)

    def backward(_: None, cotangent: Array) -> tuple[Array]:
        """A reshard is the identity, so its gradient is the reshard back, with the same bound on memory."""
        return (moving(find_moves(mesh, plan.target, plan.source))(cotangent),)

    move = jax.custom_vjp(lambda x: moving(plan)(x))
    move.defvjp(lambda x: (move(x), None), backward)
    return jax.jit(move)


def apply(plan: Moves, x: Array) -> Array:
    source = plan.source
    if not is_array(x) or isinstance(x, jax.ShapeDtypeStruct):
        raise wrong_type("What a plan moves", f"an array of {source.notation}", x)
    if (x.shape, x.dtype) != (source.shape, source.dtype):
        given = notation(x.dtype, x.shape, [()] * x.ndim)
        raise WorkbenchError(f"This plan moves {source.notation}, not {given}. Plan for that shape and dtype.")
    traced = isinstance(x, jax.core.Tracer)
    sharding = jax.typeof(x).sharding if traced else getattr(x, "sharding", None)
    check_no_reductions(getattr(sharding, "spec", None), "array's")
    placed = isinstance(sharding, NamedSharding) and dict(sharding.mesh.shape) == source.mesh
    if sharding and placed:
        mesh = sharding.mesh
    else:
        mesh = plan.mesh if isinstance(plan.mesh, Mesh) else make_mesh(source.mesh)
    if not traced and plan.peak_bytes > (limit := runtime.known_memory(mesh)):
        raise WorkbenchError(
            f"This plan holds {format_bytes(plan.peak_bytes)} on each device, which has {format_bytes(limit)}."
        )
    if not traced and not placed:
        runtime.check_runnable(mesh)
        x = jax.device_put(x, NamedSharding(mesh, source.spec))
    elif sharding and (not traced or mesh.are_all_axes_explicit):
        found = axes_by_dimension(sharding.spec, x.ndim)
        if any(
            [a for a in old if source.mesh[a] > 1] != [a for a in new if source.mesh[a] > 1]
            for old, new in zip(found, source.dimensions)
        ):
            raise WorkbenchError(
                f"This plan starts from {source.notation}, but the array is {notation(x.dtype, x.shape, found)}."
            )
    return _program(plan, mesh)(x)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ReshardPlan(Moves):
    """The steps from one layout to another, with their bytes. Devices are numbered by their position in the mesh.

    Attributes:
      steps: The slices and collectives, in order.
      transfers: The bytes that each device sends to each other one.
      bytes, minimum_bytes: What the busiest device receives, and the least that any method could achieve.
      peak_bytes: The most memory that a device needs on the way.
    """

    def apply(self, x: jax.Array) -> jax.Array:
        """Executes the steps on `x`, which has the source layout. It works under `jit`, `vmap` and `grad`."""
        return apply(self, x)

    def xla(self) -> xla_reshard.XlaReshard:
        """Returns what XLA's own reshard does. It is compiled in another process, since it can abort."""
        return xla_reshard.ask(self.source, self.target, self.mesh)


def plan_reshard(
    shape: Sequence[int], source_spec: Any, target_spec: Any, mesh: AnyMesh | Sizes, dtype: Any = "float32"
) -> ReshardPlan:
    """Plans the move of an array from one spec to another, from shapes alone.

    No device receives more than `minimum_bytes`, and no step's result is larger than the larger of the
    source and target shards.

    Args:
      shape: The whole array's shape.
      source_spec: Its `PartitionSpec` now.
      target_spec: The one that it should have.
      mesh: A mesh with Explicit or Auto axes, or sizes.
      dtype: Its element type.

    Returns:
      A plan, with `steps`, `bytes`, `transfers`, `apply(x)` and `xla()`.
    """
    resolved = as_mesh(mesh)
    shape = check_shape("The shape", shape, least=1)
    dtype = check_dtype("dtype", dtype)
    if resolved.size > MAX_DEVICES:
        raise WorkbenchError(f"A plan can span {MAX_DEVICES} devices, and this mesh has {resolved.size}.")
    if math.prod(shape) * jnp.dtype(dtype).itemsize >= MAX_BYTES:
        raise WorkbenchError(f"A plan can move less than 2**63 bytes, and {dtype} of shape {shape} has more.")
    sizes = dict(resolved.shape)
    source, target = (
        ArrayLayout("", shape, dtype, check_spec(spec, shape, sizes, role), sizes)
        for spec, role in ((source_spec, "source"), (target_spec, "target"))
    )
    return ReshardPlan(**vars(find_moves(resolved, source, target)))
