"""Where a run should train, resolved as far as it can be without asking JAX."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, SupportsIndex

import numpy as np

from workbench.compat import private_jax
from workbench.devices.gpus import first_platform, visible_gpus
from workbench.errors import WorkbenchError
from workbench.runs.config import Config
from workbench.runs.directory.status import Status
from workbench.sharding.mesh_sizes import device_count, fill_sizes, format_sizes, parse_sizes

DEFAULT_VIRTUAL_DEVICES = 8
MAX_LOCAL_PROCESSES = 64
MAX_LOCAL_DEVICES = 1024
_MAX_DIGITS = 18


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where to train.

    Attributes:
      mesh: The mesh's sizes, as text.
      devices: The count over all processes. None stands for all the devices found.
      chosen: The caller's own mesh or list of devices, if one was given.
      asked_for: Whether the caller named the mesh or the devices. If not, fewer devices will do.
    """

    mesh: str
    devices: int | None
    processes: int = 1
    chosen: Any = dataclasses.field(default=None, compare=False)
    asked_for: bool = dataclasses.field(default=False, compare=False)

    def as_status(self) -> dict[str, Any]:
        return {"mesh": self.mesh, "devices": self.devices, "processes": self.processes}


def whole_number(name: str, value: Any, least: int = 1) -> int | None:
    """Checks an optional count, which papermill or a shell may have passed as text."""
    if value is None:
        return None
    if isinstance(value, int) and abs(value) >= 10**_MAX_DIGITS or isinstance(value, str) and len(value) > _MAX_DIGITS:
        raise WorkbenchError(f"{name} must be a whole number of at most {_MAX_DIGITS} digits.")
    if not isinstance(value, str | SupportsIndex) or not str(value).isdecimal() or int(value) < least:
        raise WorkbenchError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def check_timeout(timeout: Any) -> None:
    is_number = isinstance(timeout, int | float | np.floating | np.integer) and not isinstance(timeout, bool)
    if timeout is not None and not (is_number and timeout >= 0):
        raise WorkbenchError(f"timeout must be a number of seconds, at least 0, not {timeout!r}.")


def default_devices() -> int:
    """Returns how many devices workers on this machine have between them, unless they are told."""
    tpu_chips = private_jax.count_tpu_chips() if first_platform() in ("", "tpu") else 0
    return len(visible_gpus()) or tpu_chips or DEFAULT_VIRTUAL_DEVICES


def virtual_devices(config: Config, used: int | None) -> int:
    """Returns how many CPU devices a lone process starts. Spare ones let the run grow in memory.

    XLA runs at least one thread per device, so spares slow every step where they outnumber the cores.
    """
    used = used or DEFAULT_VIRTUAL_DEVICES
    return max(used, DEFAULT_VIRTUAL_DEVICES) if config.placement.spare_devices else used


def resolve_placement(config: Config, last: Status, devices: Any, mesh: Any, processes: Any = 1) -> Placement:
    """Fills in what was not asked for: from the last placement if nothing was, and otherwise from the config."""
    if not (mesh is None or isinstance(mesh, str | Mapping) or hasattr(mesh, "axis_names")):
        raise WorkbenchError(f'mesh must be sizes such as "data=2,fsdp=-1", or a mesh. It is a {type(mesh).__name__}.')
    asked_for = devices is not None or mesh is not None
    chosen = mesh if hasattr(mesh, "axis_names") else devices if isinstance(devices, list | tuple) else None
    if isinstance(devices, list | tuple) and not all(hasattr(device, "device_kind") for device in devices):
        raise WorkbenchError(f"devices must be a count or a list of JAX devices, not {devices!r}.")
    if chosen is not None:  # so JAX is loaded already
        from workbench.devices import runtime

        runtime.check_runnable(chosen)
    devices = whole_number("devices", len(devices) if isinstance(devices, list | tuple) else devices)
    processes = whole_number("processes", processes)
    reusable = (last.devices or 1) % (processes or 1) == 0 and (last.devices or 1) <= MAX_LOCAL_DEVICES
    if mesh is None and devices is None and last.mesh and reusable:
        mesh = last.mesh
        devices = last.devices
    sizes = parse_sizes(
        dict(mesh.shape) if hasattr(mesh, "axis_names") else config.placement.mesh if mesh is None else mesh
    )
    config.check_axes(sizes)
    devices = devices or whole_number("devices", device_count(sizes)) or config.placement.devices
    if (devices or 0) > MAX_LOCAL_DEVICES and not hasattr(mesh, "axis_names"):
        raise WorkbenchError(f"One machine can have {MAX_LOCAL_DEVICES} devices, not {devices}. See docs/clusters.md.")
    if processes is None:
        processes = math.gcd(last.processes, devices or last.processes)
    if processes > MAX_LOCAL_PROCESSES:
        raise WorkbenchError(f"At most {MAX_LOCAL_PROCESSES} processes run on one machine. See docs/clusters.md.")
    if devices is None and processes > 1:
        devices = processes * max(1, default_devices() // processes)
    if devices and devices % processes:
        raise WorkbenchError(
            f"{devices} devices do not divide among {processes} processes. Use a multiple of {processes}."
        )
    return Placement(
        format_sizes(fill_sizes(sizes, devices) if devices else sizes), devices, processes, chosen, asked_for
    )
