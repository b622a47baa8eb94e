"""Builds meshes, with devices or from sizes alone. A mesh's last axes join the closest chips."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh

from workbench.arguments import check_flag
from workbench.devices import runtime
from workbench.devices.compile_only import absent_devices
from workbench.errors import WorkbenchError
from workbench.sharding.mesh_sizes import Sizes, device_count, fill_sizes, format_sizes

AnyMesh = Mesh | AbstractMesh
MAX_LISTED_DEVICES = 2**22


def arrange(shape: Sequence[int], devices: Sequence[Any]) -> np.ndarray:
    """Returns `devices` as an array of `shape`. The first axes cross between GPU nodes or TPU slices."""
    by_slice = collections.defaultdict(list)
    for device in devices:
        by_slice[getattr(device, "slice_index", None) or 0].append(device)
    slices = [by_slice[index] for index in sorted(by_slice)]
    ordered = [_within_slice(_trailing(shape, len(members)), members).ravel() for members in slices]
    return np.concatenate(ordered).reshape(shape)


def _trailing(shape: Sequence[int], count: int) -> list[int]:
    """Returns the part of `shape` that a slice of `count` devices holds: as much of the last axes as divides it."""
    held = []
    for size in reversed(shape):
        held.append(math.gcd(size, count))
        count //= held[-1]
        if held[-1] < size:
            break
    return [count, *reversed(held)]


def _within_slice(shape: Sequence[int], devices: Sequence[Any]) -> np.ndarray:
    """Returns JAX's order for one slice. Any order is right, so chips that JAX cannot lay out keep theirs."""
    if devices[0].platform == "gpu":  # one NVLink domain can span hosts
        return np.array(sorted(devices, key=lambda device: (device.process_index, device.id)))
    without_ones = [size for size in shape if size > 1] or [1]
    try:
        return mesh_utils.create_device_mesh(without_ones, devices, allow_split_physical_axes=True)
    except (AssertionError, NotImplementedError, ValueError):  # they do not fill a box of the torus
        return np.array(devices)


def make_mesh(
    sizes: Sizes, devices: int | Sequence[Any] | None = None, explicit: bool = True, hardware: str | None = None
) -> Mesh:
    """Builds a mesh whose last axes join the closest chips, and whose first cross between nodes or slices.

    Args:
      sizes: Axis sizes, as `{"data": 2, "fsdp": -1}` or `"data=2,fsdp=-1"`. One size may be -1.
      devices: A count or a list. By default, as many as `sizes` takes, or all of them if it has a -1.
      explicit: Whether the axes are Explicit or Auto.
      hardware: "a100", "h100", "h200" or "b200" gives devices that need not exist, in nodes of 8. Programs
        compile for them, and cannot run. It needs the extra gpu-compiler.

    Returns:
      A plain `jax.sharding.Mesh`.

    Example:
      >>> mesh = wb.make_mesh("fsdp=64", hardware="h100")
      >>> wb.audit(*wb.train_step("llama-8b", mesh)).seconds
    """
    check_flag("explicit", explicit)
    if hardware is None:
        chosen = runtime.pick_devices(device_count(sizes) if devices is None else devices)
    elif devices is None or str(devices).isdecimal():
        count = None if devices is None else int(str(devices))
        chosen = list(absent_devices(hardware, math.prod(fill_sizes(sizes, count).values())))
    else:
        raise WorkbenchError("With `hardware`, devices is a count, since the mesh makes its own devices.")
    filled = fill_sizes(sizes, len(chosen))
    types = (AxisType.Explicit if explicit else AxisType.Auto,) * len(filled)
    return Mesh(arrange(tuple(filled.values()), chosen), tuple(filled), types)


def as_mesh(mesh: AnyMesh | Sizes) -> AnyMesh:
    """Returns a mesh unchanged, and sizes as an abstract mesh with Auto axes, which needs no devices."""
    if isinstance(mesh, AnyMesh):
        return mesh
    filled = fill_sizes(mesh, None if device_count(mesh) else jax.device_count())
    return AbstractMesh(tuple(filled.values()), tuple(filled), (AxisType.Auto,) * len(filled))


def with_auto_axes(mesh: Mesh) -> Mesh:
    """Returns the same devices in the same order, under Auto axes."""
    return Mesh(mesh.devices, mesh.axis_names)


def axis_positions(sizes: dict[str, int], axes: Sequence[str]) -> np.ndarray:
    """Returns, for each device in mesh order, its index along `axes` taken together (first axis major)."""
    if math.prod(sizes.values()) > MAX_LISTED_DEVICES:
        raise WorkbenchError(f"Blocks can be listed for {MAX_LISTED_DEVICES:,} devices, not for {format_sizes(sizes)}.")
    shape = tuple(sizes.values())
    coordinates = dict(zip(sizes, np.indices(shape, sparse=True)))
    position = np.zeros((), int)
    for axis in axes:
        position = position * sizes[axis] + coordinates[axis]
    return np.broadcast_to(position, shape).flatten()
