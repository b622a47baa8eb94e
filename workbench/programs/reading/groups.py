"""Which devices take part in a collective, and how an argument is split, in each of XLA's spellings."""

import math
import re
from collections.abc import Mapping

import numpy as np

from workbench.programs.reading.hlo import Instruction, integers

_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"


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
        return np.arange(devices)[None]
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
