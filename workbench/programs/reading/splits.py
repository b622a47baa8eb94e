"""Reads which devices take part in a collective, and carries an array's split over mesh axes through an instruction.

A compiled program records the splits of its arguments, and not those of other arrays.
"""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from workbench.programs.reading.hlo import Array, Instruction, integers

_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"
CUT = ""  # stands for an axis where a slice has cut a dimension, as on the way into a CPU's all-to-all


def _iota(dims: str, order: str | None) -> np.ndarray:
    shape = integers(dims)
    axes = integers(order) if order else range(len(shape))
    return np.arange(math.prod(shape)).reshape(shape).transpose(axes).ravel()


def _mesh_groups(axes: str, device_ids: str | None, chosen: str) -> np.ndarray:
    """Reads `mesh['x'=2,'y'=4] {'y':(2)2}`, where `(2)2` is the part of size 2 after a major part of size 2."""
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", axes)}
    positions = np.arange(math.prod(sizes.values()))
    coordinates = dict(zip(sizes, np.unravel_index(positions, tuple(sizes.values()))))
    member = np.zeros_like(positions)
    group_size = 1
    for name, major, part in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", chosen):
        size = int(part or sizes[name])
        stride = sizes[name] // int(major or 1) // size
        digit = coordinates[name] // stride % size
        coordinates[name] = coordinates[name] - digit * stride
        member = member * size + digit
        group_size = group_size * size
    order = np.lexsort((member, np.ravel_multi_index(tuple(coordinates.values()), tuple(sizes.values()))))
    if device_ids:
        iota = re.fullmatch(_IOTA, device_ids)
        positions = _iota(*iota.groups()) if iota else np.array(integers(device_ids))  # type: ignore[arg-type]
    return positions[order].reshape(-1, group_size)


def replica_groups(attributes: str, devices: int) -> np.ndarray | None:
    """Returns `[group, member]` device numbers, or None for a spelling that is not known."""
    _, found, text = attributes.partition("replica_groups=")
    if not found or text.startswith("{}"):
        return np.arange(devices)[None] if devices > 1 else None  # one device needs none, so the count was lost
    if match := re.match(r"\{((?:\{[\d, ]*\},? ?)+)\}", text):
        groups = [integers(group) for group in re.findall(r"\{([^}]*)\}", match[1])]
        return np.array(groups) if len(set(map(len, groups))) == 1 else None
    if match := re.match(rf"\[(\d+),(\d+)\]<={_IOTA}", text):
        return _iota(match[3], match[4]).reshape(int(match[1]), int(match[2]))
    if match := re.match(r"mesh\[([^\]]*)\](?:, device_ids=\((.*?)\))? \{([^}]*)\}", text):
        return _mesh_groups(*match.groups())
    return None


def groups_of(op: Instruction, devices: int) -> np.ndarray | None:
    """Returns a collective's groups, or a permute's (sender, receiver) pairs. None if they cannot be read."""
    if op.kind in ("send", "recv"):
        return None
    if op.kind != "collective-permute":
        return replica_groups(op.attributes, devices)
    if not (listed := re.search(r"source_target_pairs=\{((?:\{\d+,\d+\},?)*)\}", op.attributes)):
        return None
    pairs = np.array(integers(listed[1]), int).reshape(-1, 2)
    return pairs[pairs[:, 0] != pairs[:, 1]]


def axes_along(groups: np.ndarray, sizes: Mapping[str, int]) -> dict[str, int]:
    """Returns the mesh axes along which the members of a group differ, each with how many positions they take."""
    if not sizes or not len(groups):
        return {}
    coordinates = np.unravel_index(groups, tuple(sizes.values()))
    varying = ((axis, at) for axis, at in zip(sizes, coordinates) if (at != at[:, :1]).any())
    return {axis: max(2, len(np.unique(at[0]))) for axis, at in varying}


def major_first(axes: Mapping[str, int], groups: np.ndarray, sizes: Mapping[str, int]) -> dict[str, int]:
    """Returns a collective's axes in the order in which its group lays out their shards."""
    coordinates = dict(zip(sizes, np.unravel_index(groups[0], tuple(sizes.values())))) if axes else {}
    return dict(sorted(axes.items(), key=lambda pair: -np.argmax(coordinates[pair[0]] != coordinates[pair[0]][0])))


class Split(NamedTuple):
    """Mesh axis `axis` divides the array `ways` ways along `dim`, into runs of `run` elements."""

    axis: str
    ways: int
    dim: int
    run: int


Splits = tuple[Split, ...]  # within a dimension, the major one comes first


def merge(*several: Iterable[Split]) -> Splits:
    """Returns the first split that any of them has for each axis."""
    by_axis: dict[str, Split] = {}
    for split in itertools.chain(*several):
        by_axis.setdefault(split.axis, split)
    return tuple(by_axis.values())


def _mapped(splits: Splits, before: Array, after: Array, dims: Mapping[int, int]) -> Splits:
    """Carries splits to the dimensions that `dims` names, and drops the others."""
    return tuple(
        Split(axis, ways, dims[dim], after.shape[dims[dim]] if run == before.shape[dim] else run)
        for axis, ways, dim, run in splits
        if dim in dims and dims[dim] < len(after.shape)
    )


def _reshaped(splits: Splits, before: Array, after: Array, in_memory: bool) -> Splits:
    """A reshape keeps the order of the elements, and a bitcast their order in memory. So a run keeps its stride."""
    old, new = (array.layout if in_memory else range(len(array.shape))[::-1] for array in (before, after))

    def strides(array: Array, order: Sequence[int]) -> dict[int, int]:
        return {dim: math.prod(array.shape[inner] for inner in order[:at]) for at, dim in enumerate(order)}

    old_strides, new_strides = strides(before, old), strides(after, new)
    moved = []
    for split in splits:
        stride = split.run * old_strides[split.dim]
        fitting = [dim for dim in new if new_strides[dim] <= stride <= new_strides[dim] * after.shape[dim]]
        if split.run == 1:  # a device has one element of this dimension, so it may still be one of its own
            fitting = [dim for dim in fitting if after.shape[dim] == 1] or fitting
        moved += [split._replace(dim=dim, run=stride // max(1, new_strides[dim])) for dim in fitting[:1]]
    return tuple(sorted(moved, key=lambda split: -split.run))


def _product_dims(op: Instruction, side: str, rank: int, first_free: int | None) -> dict[int, int]:
    """A product's result has the batch dimensions, then the left factor's other ones, then the right's."""
    batch, contracted = (
        op.numbers(rf'{side}_{role}_dim(?:ension)?s\\?"?[=:] ?[{{\[]([^}}\]]*)') for role in ("batch", "contracting")
    )
    free = [dim for dim in range(rank) if dim not in batch + contracted]
    start = len(batch) if first_free is None else first_free - len(free)
    return dict(zip(batch, itertools.count())) | dict(zip(free, itertools.count(start)))


def _gather_dims(op: Instruction, number: int, rank: int, result_rank: int) -> dict[int, int]:
    offsets = op.numbers(r"offset_dims=\{([^}]*)")
    if number == 1:
        return dict(enumerate(dim for dim in range(result_rank) if dim not in offsets))
    dropped = op.numbers(r"collapsed_slice_dims=\{([^}]*)") + op.numbers(r"operand_batching_dims=\{([^}]*)")
    return dict(zip((dim for dim in range(rank) if dim not in dropped), offsets))


def _dims(op: Instruction, number: int, operand: Array, result: Array) -> dict[int, int]:
    """Returns the dimension of the result that each dimension of operand `number` becomes."""
    rank, result_rank = len(operand.shape), len(result.shape)
    if op.kind == "broadcast":
        return dict(enumerate(op.numbers(r"dimensions=\{([^}]*)")))
    if op.kind == "transpose":
        return dict(zip(op.numbers(r"dimensions=\{([^}]*)"), itertools.count()))
    if op.kind == "reduce":
        reduced = op.numbers(r"dimensions=\{([^}]*)")
        return dict(zip((dim for dim in range(rank) if dim not in reduced), itertools.count()))
    if op.kind == "gather":
        return _gather_dims(op, number, rank, result_rank)
    if op.kind == "dot" or op.target.startswith("__cublas"):
        if number > 1:
            return {}
        return _product_dims(op, "rhs", rank, result_rank) if number else _product_dims(op, "lhs", rank, None)
    is_opaque = op.kind in ("custom-call", "convolution", "scatter")
    is_aligned = operand.shape == result.shape if is_opaque else rank == result_rank
    return {dim: dim for dim in range(rank)} if is_aligned else {}


def carry(op: Instruction, number: int, splits: Splits, operand: Array, result: Array) -> Splits:
    """Returns the splits that a `result` of `op` has from its operand `number`."""
    if op.kind in ("reshape", "bitcast"):
        return _reshaped(splits, operand, result, in_memory=op.kind == "bitcast")
    return _mapped(splits, operand, result, _dims(op, number, operand, result))


def cut_by_slice(operand: Array, result: Array) -> Splits:
    shorter = (dim for dim, (old, new) in enumerate(zip(operand.shape, result.shape)) if 0 < new < old)
    return tuple(Split(CUT, operand.shape[dim] // result.shape[dim], dim, result.shape[dim]) for dim in shorter)[:1]


def own_parts(dim: int, operand: Array, result: Array, unused: Mapping[str, int]) -> list[Splits]:
    """Returns the splits that a device's own slice along `dim` may have: any `unused` axes that explain its length."""
    ways = operand.shape[dim] // max(1, result.shape[dim])
    choices = (axes for count in range(1, len(unused) + 1) for axes in itertools.permutations(unused, count))
    fitting = (axes for axes in choices if math.prod(unused[axis] for axis in axes) == ways)
    return [along(dim, result.shape[dim], {axis: unused[axis] for axis in axes}) for axes in fitting]


def along(dim: int, run: int, axes: Mapping[str, int]) -> Splits:
    return tuple(Split(axis, ways, dim, run) for axis, ways in axes.items())


def without(splits: Splits, axes: Mapping[str, int]) -> Splits:
    """Returns what is left once so many positions along each of `axes` have been brought together."""
    shrunk = (split._replace(ways=split.ways // axes.get(split.axis, 1)) for split in splits if split.axis != CUT)
    return tuple(split for split in shrunk if split.ways > 1)


def whole_shape(shape: Sequence[int], splits: Splits) -> tuple[int, ...]:
    real = without(splits, {})
    return tuple(size * math.prod(split.ways for split in real if split.dim == dim) for dim, size in enumerate(shape))


def spec_of(rank: int, splits: Splits, sizes: Mapping[str, int]) -> tuple[tuple[str, ...], ...]:
    """Where only a part of an axis splits a dimension, it is written with that part's size, as `x:2`."""
    real = without(splits, {})
    names = [axis if ways == sizes.get(axis) else f"{axis}:{ways}" for axis, ways, _, _ in real]
    return tuple(tuple(name for name, split in zip(names, real) if split.dim == dim) for dim in range(rank))
