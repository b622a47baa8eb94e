"""`per_matrix`: an optax transformation of one matrix, as one of a whole sharded tree. Each matrix has one owner."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from workbench.arguments import is_array, wrong_type
from workbench.devices.hardware import chip_of
from workbench.errors import WorkbenchError
from workbench.optim.distribute.exchange import Route
from workbench.optim.distribute.execute import (
    BucketGroup,
    as_stacks,
    leaf_specs,
    on_each_device,
    read_bucket,
    run_on_device,
)
from workbench.optim.distribute.leaves import (
    check_arrays,
    check_bucket_bytes,
    describe,
    only_matrices,
    spread_shardings,
    target_device,
    with_matrices,
)
from workbench.optim.distribute.placement import place
from workbench.optim.distribute.plan import Bucket, MatrixPlan
from workbench.optim.per_matrix.one_matrix import OneMatrix, Traits
from workbench.optim.per_matrix.owned_state import OwnedState, buffer_spec, empty_buffers
from workbench.optim.per_matrix.packing import Buffers, Kind, OwnedWork, Packing, kind_of, packing_of
from workbench.sharding.rules import active_mesh, leaf_name

Array = jax.Array
# Takes the operands `[count, rows, columns]` of several matrices and their packed states. Returns results and states.
Step = Callable[[list[Array], Buffers], tuple[Array, Buffers]]
Transformation: TypeAlias = optax.GradientTransformationExtraArgs


class Owner:
    """This device's slots in one round of a bucket."""

    def __init__(self, packing: Packing, bucket: Bucket, round_number: Any):
        plan = packing.plan
        slots = plan.slots(bucket)
        counts = np.array([len(own) for own in slots], np.int32)
        device = lax.axis_index(tuple(plan.sizes)) if plan.mesh else 0
        self._lines = packing.work.state(bucket.pool).lines
        self._count = jnp.asarray(counts)[device]
        self._fewest, self._most = int(counts.min()), int(counts.max())
        self._starts = {
            dtype: jnp.asarray(starts)[device] + round_number * self._count * self._lines[dtype]
            for dtype, starts in packing.starts[bucket].items()
        }
        turned = np.zeros((len(slots), self._most), bool)
        for flags, own in zip(turned, slots):
            flags[: len(own)] = [piece.transposed for piece, _ in own]
        self._turned = jnp.asarray(turned)[device] if turned.any() else None
        self._batches = plan.method.platform != "cpu" and self._fewest > 1

    def _turn(self, stack: Array) -> Array:
        """Transposes the matrices that travel transposed."""
        return stack if self._turned is None else jnp.where(self._turned[:, None, None], stack.mT, stack)

    def _apply(self, step: Step, operands: list[Array], first: Any, count: int, carry: tuple) -> tuple[Array, Buffers]:
        """Takes `count` slots from `first` on. The barriers let XLA update the buffers in place."""
        results, buffers = carry
        starts = {dtype: start + first * self._lines[dtype] for dtype, start in self._starts.items()}
        states = {
            dtype: lax.dynamic_slice_in_dim(buffers[dtype], start, count * self._lines[dtype])
            for dtype, start in starts.items()
        }
        states = {dtype: x.reshape(count, self._lines[dtype], x.shape[-1]) for dtype, x in states.items()}
        own = [lax.dynamic_slice_in_dim(stack, first, count) for stack in operands]
        result, states = lax.optimization_barrier(step(own, lax.optimization_barrier(states)))
        written = {
            dtype: lax.dynamic_update_slice_in_dim(buffers[dtype], lax.collapse(states[dtype], 0, 2), start, 0)
            for dtype, start in starts.items()
        }
        return lax.dynamic_update_slice_in_dim(results, result, first, 0), buffers | written

    def work(self, step: Step, operands: list[Array], buffers: Buffers) -> tuple[Array, Buffers]:
        """An accelerator takes the slots that every device fills as one batch. A CPU takes one matrix at a time.

        An empty slot writes back the lines that it has read, which are another matrix's or none's.
        """
        operands = list(map(self._turn, operands))
        carry = operands[0], buffers
        if self._batches:
            carry = self._apply(step, operands, 0, self._fewest, carry)

        def unless_empty(slot: Array, own: list[Array], states: Buffers) -> tuple[Array, Buffers]:
            return lax.cond(slot < self._count, step, lambda own, states: (own[0], states), own, states)

        def one_slot(slot: Array, carry: tuple) -> tuple[Array, Buffers]:
            guarded = step if self._fewest == self._most else functools.partial(unless_empty, slot)
            return self._apply(guarded, operands, slot, 1, carry)

        first = self._fewest if self._batches else 0
        results, buffers = lax.fori_loop(first, self._most, one_slot, carry) if first < self._most else carry
        return self._turn(results), buffers


class PerMatrix(optax.GradientTransformationExtraArgs):
    """An optax transformation whose `plan(params)` also returns the `MatrixPlan` that `update` executes."""

    plan: Callable[[Any], MatrixPlan]


def _kinds(leaves: Any) -> list[Kind]:
    return list(dict.fromkeys(map(kind_of, leaves)))


def _planned_traits(matrix: OneMatrix) -> Traits:
    """An update that needs extra arguments cannot be traced yet. It is planned as one product of the matrix."""
    try:
        return matrix.traits()
    except WorkbenchError:
        raise
    except (TypeError, KeyError):
        rows, columns, *_ = matrix.kind
        return Traits(True, (), 2 * rows * columns * min(rows, columns))


def _plan(transformation: Transformation, params: Any, axes: Any, shardings: Any, limit: int | None) -> tuple:
    """Returns the plan, and the mesh. In a run, parameters without a sharding are taken to be replicated."""
    given = spread_shardings(params, shardings)
    if shardings is None and (run_mesh := active_mesh()):
        given = [NamedSharding(run_mesh, P())] * len(given)
    leaves, mesh = describe(params, only_matrices(params, axes, "matrix_axes"), given)
    matrices = [OneMatrix(transformation, kind, {}) for kind in _kinds(leaves)]
    traits = list(map(_planned_traits, matrices))
    kinds = tuple((matrix.kind, matrix.state, own.flops) for matrix, own in zip(matrices, traits))
    device = target_device(params, given)
    work = OwnedWork(device.platform, kinds, operands=1 + any(own.reads_params for own in traits))
    return place(leaves, () if mesh is None else mesh.shape_tuple, work, chip_of(device.device_kind), limit), mesh


def _first_buffers(transformation: Transformation, plan: MatrixPlan, mesh: Any, params: list[Array]) -> Buffers:
    """The compiler drops the parameters' journey if `init` reads only their shapes."""

    def on_device(blocks: list[Array]) -> Buffers:
        stacks = as_stacks(blocks, plan)

        def one_round(bucket: Bucket, number: Any, buffers: Buffers) -> Buffers:
            route = Route(bucket, plan)
            own = route.unpack_matrices(route.go_out(route.pack_shards(read_bucket(stacks, bucket, plan, number))))
            step = OneMatrix(transformation, kind_of(bucket.pool), {}).first_states
            return Owner(packing_of(plan), bucket, number).work(step, [own], buffers)[1]

        buffers = empty_buffers(plan)
        for bucket in plan.buckets:
            buffers = lax.fori_loop(0, bucket.rounds, functools.partial(one_round, bucket), buffers)
        return buffers

    return on_each_device(on_device, mesh, (leaf_specs(plan),), buffer_spec(plan))(params)


def _updates(
    transformation: Transformation,
    mesh: Any,
    constants: tuple[Any, tuple[Any, ...]],
    gradients: list[Array],
    state: OwnedState,
    params: list[Array] | None,
    arrays: list[Any],
) -> tuple[list[Array], OwnedState]:
    """`constants` and `arrays` are the two halves of the extra arguments, from `_split_extra`."""
    plan = state.plan
    structure, others_in_extra = constants

    def on_device(blocks: list[Array], buffers: Buffers, params: Any, arrays: list[Any]) -> tuple:
        extra = structure.unflatten(other if x is None else x for x, other in zip(arrays, others_in_extra))
        matrices = {kind: OneMatrix(transformation, kind, extra) for kind in _kinds(plan.leaves)}
        traits = {kind: matrix.traits(params is not None) for kind, matrix in matrices.items()}
        steps = {  # jitted, so that each is traced once for all of its buckets
            kind: jax.jit(functools.partial(matrix.step, traits[kind], params is not None))
            for kind, matrix in matrices.items()
        }

        def worker(wave: BucketGroup, operands: list[list[Array]], number: Any, buffers: Buffers) -> tuple:
            results = []
            for bucket, own in zip(wave, operands):
                owner = Owner(packing_of(plan), bucket, number)
                result, buffers = owner.work(steps[kind_of(bucket.pool)], own, buffers)
                results.append(result)
            return results, buffers

        others = [params] if any(own.reads_params for own in traits.values()) else []
        return run_on_device(plan, worker, blocks, [1] * len(blocks), others, buffers)

    specs, own = leaf_specs(plan), buffer_spec(plan)
    run = on_each_device(on_device, mesh, (specs, own, params and specs, P()), (specs, own))
    typed = [gradient.astype(leaf.dtype) for gradient, leaf in zip(gradients, plan.leaves)]
    updates, buffers = run(typed, state.buffers, params, arrays)
    return updates, OwnedState(buffers, plan)


def _matrices(tree: Any, plan: MatrixPlan, subject: str) -> list[Array]:
    """Returns the leaves of `tree` that the plan has, and refuses a tree of other leaves."""
    check_arrays(tree)
    found = {leaf_name(path): x for path, x in jax.tree.leaves_with_path(tree) if x.size}
    planned = {leaf.name: leaf.shape for leaf in plan.leaves}
    for name in {**planned, **found}:
        if (shape := getattr(found.get(name), "shape", "missing")) != planned.get(name):
            raise WorkbenchError(
                f"The {subject} {name!r} is {shape}, but the state has {planned.get(name, 'no such leaf')}. "
                "Make the state with tx.init of the same parameters."
            )
    return [found[name] for name in planned]


def _mesh_of_update(plan: MatrixPlan, arrays: list[Any]) -> Any:
    """Returns the mesh that `arrays` lie on, which must have the plan's sizes, or None on one device."""
    shardings = [
        jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", 0) for x in arrays
    ]
    meshes = [each.mesh for each in shardings if isinstance(each, NamedSharding) and each.mesh.size > 1]
    meshes = [mesh for mesh in meshes if AxisType.Manual not in mesh.axis_types]
    for mesh in meshes:
        if mesh.shape_tuple != plan.mesh:
            raise WorkbenchError(
                f"The state of per_matrix was made for {plan.sizes or 'one device'}, and the gradients are on "
                f"{dict(mesh.shape)}. Give per_matrix the parameters' shardings. To move a state to another mesh, "
                "call tx.init(params).filled_from(state.by_name())."
            )
    if not plan.mesh:
        return None
    return meshes[0] if meshes else AbstractMesh(tuple(plan.sizes.values()), tuple(plan.sizes))


def _split_extra(extra: dict[str, Any]) -> tuple[tuple[Any, tuple[Any, ...]], list[Any]]:
    """Returns what of the extra arguments is static, and their numbers. Each has None in the other's places."""
    leaves, structure = jax.tree.flatten(extra)
    arrays = [leaf if is_array(leaf) or type(leaf) in (int, float) else None for leaf in leaves]
    return (structure, tuple(leaf if x is None else None for leaf, x in zip(leaves, arrays))), arrays


@contextlib.contextmanager
def _explaining_closures(mesh: Any) -> Iterator[None]:
    """JAX's `shard_map` cannot yet close over an array whose type has Explicit axes."""
    try:
        yield
    except NotImplementedError as error:
        if mesh is None or AxisType.Explicit not in mesh.axis_types:
            raise
        raise WorkbenchError(
            "Under Explicit axes, the transformation in per_matrix cannot close over an array of the mesh, such as a "
            "rate from optax.inject_hyperparams. Apply it in a later stage of optax.chain, pass it to update as an "
            f"extra argument, or use Auto axes. JAX said: {error}"
        ) from error


def per_matrix(
    transformation: optax.GradientTransformation,
    matrix_axes: Any = None,
    shardings: Any = None,
    *,
    bucket_bytes: int | None = None,
) -> PerMatrix:
    """Runs an optax transformation of one 2-D array on every matrix of a sharded tree.

    Each matrix has an owner, one device that keeps its state and sees its whole gradient. Only gradients and updates
    travel, and the parameters if the transformation reads them. The result chains, and works in `optax.partition`.

    Args:
      transformation: Its `init` and `update` get one `[reduction, output]` array in place of a tree. Each matrix of a
        stack, and each part of a fused leaf, has a state of its own. Extra arguments are passed on.
      matrix_axes: Each leaf's `MatrixAxes`: a tree, a prefix of one, or a function of the parameters. By default every
        leaf must be 2-D.
      shardings: The parameters' `NamedSharding`s, in the same forms. Only Auto axes need it.
      bucket_bytes: As in `scale_by_sharded_muon`. A matrix's state counts too.

    Returns:
      An optax transformation, whose updates have the parameters' dtype. Its `plan(params)` shows each owner's work and
      state. Its state's `by_name()` gives each leaf's state in a form that does not depend on the mesh.

    Example:
      >>> tx = optax.chain(wb.per_matrix(optax.clip_by_block_rms(1.0), wb.MatrixAxes(-2, -1)), optax.scale(-0.01))
    """
    if not (hasattr(transformation, "init") and hasattr(transformation, "update")):
        raise wrong_type("transformation", "an optax transformation", transformation)
    limit = check_bucket_bytes(bucket_bytes)
    inner = optax.with_extra_args_support(transformation)
    first_buffers = jax.jit(functools.partial(_first_buffers, inner), static_argnums=(0, 1), keep_unused=True)
    updates_of = jax.jit(functools.partial(_updates, inner), static_argnums=(0, 1))

    def init(params: optax.Params) -> OwnedState:
        plan, mesh = _plan(inner, params, matrix_axes, shardings, limit)
        with _explaining_closures(mesh):
            return OwnedState(first_buffers(plan, mesh, _matrices(params, plan, "parameter")), plan)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, OwnedState]:
        if not isinstance(state, OwnedState):
            raise wrong_type("state", "what tx.init returned, as in tx.update(grads, state, params)", state)
        gradients = _matrices(updates, state.plan, "gradient")
        weights = None if params is None else _matrices(params, state.plan, "parameter")
        constants, arrays = _split_extra(extra)
        mesh = _mesh_of_update(state.plan, [*jax.tree.leaves(state), *gradients])
        with _explaining_closures(mesh):
            results, state = updates_of(mesh, constants, gradients, state, weights, arrays)
        return with_matrices(updates, results), state

    result = PerMatrix(init, update)
    result.plan = lambda params: _plan(inner, params, matrix_axes, shardings, limit)[0]
    return result
