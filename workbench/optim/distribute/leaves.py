"""Reads and checks a pytree of parameters: which leaves are matrices, along which axes, and how they are sharded."""

import functools
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from workbench.arguments import check_number, is_array, is_whole, wrong_type
from workbench.devices import runtime
from workbench.errors import WorkbenchError
from workbench.optim.distribute.plan import Leaf
from workbench.sharding.rules import leaf_name
from workbench.sharding.specs import axes_by_dimension, axes_of, axes_size, check_no_reductions, check_spec, entries_of


def check_setting(
    name: str, value: Any, least: float = -math.inf, below: float = math.inf, schedule: bool = False
) -> None:
    """Refuses all but a number in range, an array (as under `optax.inject_hyperparams`) or, if allowed, a schedule."""
    if isinstance(value, np.generic) or not is_array(value) and not (schedule and callable(value)):
        check_number(name, value, least, below)


def check_arrays(tree: Any) -> None:
    """Refuses parameters or gradients with a leaf that is no array, or whose spec is unreduced or reduced."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not is_array(leaf):
            raise wrong_type(f"The leaf {leaf_name(path)!r}" if path else "The tree", "an array", leaf)
        sharding = jax.typeof(leaf).sharding if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
        if isinstance(sharding, jax.NamedSharding):
            check_no_reductions(sharding.spec, repr(leaf_name(path)))


def check_state(state: Any, field: str) -> None:
    """Refuses a state that lacks the `field` of this optimizer's."""
    if not hasattr(state, field):
        raise wrong_type("state", "what tx.init returned, as in tx.update(grads, state, params)", state)


def check_like_momentum(updates: Any, momentum: Any) -> None:
    """Refuses gradients of other parameters than the state's, which might otherwise be broadcast."""
    shapes = {leaf_name(path): np.shape(leaf) for path, leaf in jax.tree.leaves_with_path(momentum)}
    for path, leaf in jax.tree.leaves_with_path(updates):
        name = leaf_name(path)
        if shapes.get(name) != leaf.shape:
            raise WorkbenchError(
                f"The gradient {name!r} has shape {leaf.shape}, but the state has {shapes.get(name, 'no such leaf')}. "
                "Make the state with tx.init of the same parameters."
            )


def check_bucket_bytes(bucket_bytes: Any) -> int | None:
    if isinstance(bucket_bytes, jax.core.Tracer):
        raise WorkbenchError("bucket_bytes shapes the plan, so it cannot be traced. Name it in optax's static_args.")
    if isinstance(bucket_bytes, jax.Array) and bucket_bytes.size == 1:  # as optax.inject_hyperparams passes it
        bucket_bytes = bucket_bytes.item()
    if bucket_bytes is not None:
        check_number("bucket_bytes", bucket_bytes, least=0)
    return int(bucket_bytes) if bucket_bytes else None


class MatrixAxes(NamedTuple):
    """`optax.contrib.MuonDimensionNumbers`, and the matrices that are fused in the leaf.

    Attributes:
      reduction_axis: The dimensions that make up a matrix's rows.
      output_axis: The dimensions that make up its columns. Any others stack separate matrices.
      splits: For a fused QKV or gate/up leaf, the number of equal matrices side by side along the one
        output dimension, or their widths. Each gets its own update.
    """

    reduction_axis: Sequence[int] | int = 0
    output_axis: Sequence[int] | int = 1
    splits: Sequence[int] | int = 1


def _is_axes(node: Any) -> bool:
    return hasattr(node, "reduction_axis") and isinstance(node, tuple)


def _spread(prefix: Any, tree: Any, argument: str) -> list[Any]:
    """Returns an entry of `prefix` for each leaf of `tree`. NNX variables and their bare values match alike."""
    entries = jax.tree.leaves_with_path(prefix, is_leaf=lambda node: node is None or _is_axes(node))
    table = {leaf_name(path): entry for path, entry in entries}
    spread = []
    for path, _ in jax.tree.leaves_with_path(tree):
        heads = (leaf_name(path[:length]) for length in range(len(path), -1, -1))
        if (head := next((head for head in heads if head in table), None)) is None:
            raise WorkbenchError(f"`{argument}` has no entry for the leaf {leaf_name(path)!r}. Give it one, or None.")
        spread.append(table[head])
    return spread


def _resolve(given: Any, tree: Any) -> Any:
    """Calls a function of the tree. A model that holds the entries is callable too, but it is no leaf."""
    is_function = isinstance(given, functools.partial) or callable(given) and jax.tree_util.all_leaves([given])
    return given(tree) if is_function else given


def matrix_axes(tree: Any, dimension_numbers: Any, argument: str = "muon_weight_dimension_numbers") -> list[Any]:
    """Returns each leaf's matrix axes, or None if it holds no matrices. Errors name the user's `argument`."""
    check_arrays(tree)
    if dimension_numbers is None:
        return [MatrixAxes() if x.ndim == 2 and x.size else None for x in jax.tree.leaves(tree)]
    spread = _spread(_resolve(dimension_numbers, tree), tree, argument)
    for axes in spread:
        if axes is not None and not hasattr(axes, "reduction_axis"):
            raise wrong_type("Each of the weight dimension numbers", "a wb.MatrixAxes, or None", axes)
    return [axes if x.size else None for axes, x in zip(spread, jax.tree.leaves(tree))]


def only_matrices(tree: Any, dimension_numbers: Any, argument: str) -> list[Any]:
    """`matrix_axes`, for a transformation that takes nothing but matrices."""
    axes = matrix_axes(tree, dimension_numbers, argument)
    for (path, x), leaf_axes in zip(jax.tree.leaves_with_path(tree), axes):
        if leaf_axes is None and x.size:
            raise WorkbenchError(
                f"The leaf {leaf_name(path)!r} of shape {x.shape} has no matrix axes. Name them in "
                f"{argument}, or keep the leaf out with optax.partition, as wb.sharded_muon does."
            )
    return axes


def with_matrices(tree: Any, replacements: Iterable[Any]) -> Any:
    """Returns `tree` with each leaf that is not empty replaced, in order."""
    remaining = iter(replacements)
    return jax.tree.map(lambda x: next(remaining) if x.size else x, tree)


def spread_shardings(tree: Any, shardings: Any) -> list[Any]:
    """Returns each leaf's sharding, or None, from a tree, a prefix of one, or a function of `tree`."""
    return _spread(_resolve(shardings, tree), tree, "shardings")


def _whole_numbers(name: str, value: Any) -> tuple[int, ...]:
    """Returns a field of `MatrixAxes` as a tuple."""
    values = tuple(value) if isinstance(value, Iterable) and getattr(value, "ndim", 1) != 0 else (value,)
    if not all(map(is_whole, values)):
        raise wrong_type(name, "a whole number, or a tuple of them", value)
    return tuple(map(int, values))


def _describe(name: str, x: Any, axes: Any, spec: Any) -> Leaf:
    sides = [_whole_numbers(side, getattr(axes, side)) for side in ("reduction_axis", "output_axis")]
    dims = [dim % x.ndim for side in sides for dim in side if -x.ndim <= dim < x.ndim]
    if len(set(dims)) != len(sides[0] + sides[1]) or not all(sides):
        raise WorkbenchError(
            f"The leaf {name!r} of shape {x.shape} cannot have reduction axes {sides[0]} and output axes {sides[1]}. "
            "Give distinct dimensions that it has, or None to send it to AdamW."
        )
    reduction = tuple(dims[: len(sides[0])])
    output = tuple(dims[len(sides[0]) :])
    splits = getattr(axes, "splits", 1)
    width = x.shape[output[0]]
    widths = _whole_numbers("splits", splits)
    if is_whole(splits):
        widths = (width // splits,) * splits if 1 <= splits <= width else ()
    if sum(widths) != width or min(widths) < 1 or (len(widths) > 1 and len(output) > 1):
        raise WorkbenchError(
            f"The leaf {name!r} of shape {x.shape} cannot be split as {splits}. "
            f"Splits need a single output axis, and must add up to its {width} columns."
        )
    return Leaf(name, x.shape, str(x.dtype), spec, reduction, output, widths if len(widths) > 1 else ())


def _sharding_of(x: Any, given: Any) -> tuple[Any, bool]:
    """Returns the leaf's named sharding, or None, and whether it had to be guessed."""
    if not isinstance(x, jax.core.Tracer):
        own = getattr(x, "sharding", None)
        return given or (own if isinstance(own, NamedSharding) else None), False
    typed = jax.typeof(x).sharding
    kinds = {kind for kind, size in zip(typed.mesh.axis_types, typed.mesh.axis_sizes) if size > 1}
    if AxisType.Manual in kinds:  # inside the user's shard_map, a block is the whole leaf
        if any(typed.spec.partitions):
            raise WorkbenchError("Matrices cannot go to their owners in a partly manual shard_map. Update outside it.")
        return None, False
    if kinds == {AxisType.Explicit}:
        return typed, False
    return (given, False) if given is not None else (typed if kinds else None, bool(kinds))


def _where_it_divides(sharding: NamedSharding, shape: Sequence[int]) -> NamedSharding:
    """A dimension that does not divide is replicated, as it is in a task's state."""
    entries = entries_of(sharding.spec)
    if len(entries) > len(shape) or P.UNCONSTRAINED in entries:  # `check_spec` refuses these
        return sharding
    sizes = dict(sharding.mesh.shape)
    kept = [None if size % axes_size(sizes, axes_of(entry)) else entry for entry, size in zip(entries, shape)]
    return sharding if kept == list(entries) else NamedSharding(sharding.mesh, P(*kept))


def target_device(tree: Any, given: Sequence[Any]) -> Any:
    """Returns one of the devices that the leaves of `tree` lie on, by their `given` shardings or their own."""
    leaves = jax.tree.leaves(tree)
    own = [jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None) for x in leaves]
    for sharding in (*given, *own):
        if isinstance(sharding, NamedSharding) and not sharding.mesh.empty:
            return runtime.target_of(sharding.mesh)
        if isinstance(sharding, jax.sharding.Sharding) and not isinstance(sharding, NamedSharding):
            return next(iter(sharding.device_set))
    return runtime.target_of(None)


def describe(tree: Any, axes: Sequence[Any], given: Sequence[Any]) -> tuple[tuple[Leaf, ...], Any]:
    """Returns the leaves with matrix axes of `tree`, and their mesh, which is None on one device."""
    leaves = []
    meshes = []
    guessed = False
    for (path, x), leaf_axes, sharding in zip(jax.tree.leaves_with_path(tree), axes, given):
        if leaf_axes is None:
            continue
        if not isinstance(sharding, NamedSharding | None):
            raise WorkbenchError(f"`shardings` holds {sharding!r} for {leaf_name(path)!r}. Give a NamedSharding.")
        sharding, guess = _sharding_of(x, sharding and _where_it_divides(sharding, x.shape))
        guessed |= guess
        spec = axes_by_dimension((), x.ndim)
        if sharding is not None and sharding.mesh.size > 1:
            spec = check_spec(sharding.spec, x.shape, dict(sharding.mesh.shape), f"{leaf_name(path)!r}")
            meshes.append(sharding.mesh)
        leaves.append(_describe(leaf_name(path), x, leaf_axes, spec))
    if len({mesh.shape_tuple for mesh in meshes}) > 1:
        raise WorkbenchError("The matrices are on different meshes. Put them on one.")
    if guessed:
        warnings.warn(
            "Under Auto axes the optimizer cannot see how the parameters are sharded, so it gathers them. "
            "Pass shardings= to get the all-to-all path.",
            stacklevel=2,
        )
    return tuple(leaves), meshes[0] if meshes else None
