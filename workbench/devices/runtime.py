"""This process's devices, and the XLA flags that they need."""

import contextlib
import math
import os
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import AbstractMesh, Mesh

from workbench.arguments import check_flag, check_whole, wrong_type
from workbench.compat.private_jax import backends_are_initialized
from workbench.devices.hardware import GPU_MEMORY_SHARE
from workbench.errors import WorkbenchError

MAX_VIRTUAL_DEVICES = 1024
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_OUR_VARIABLES = "WORKBENCH_SET_VARIABLES"

# On CPU, XLA aborts the process when a device reaches a collective a minute late. Virtual devices share
# a few cores, so a long step or a compilation on another thread is enough for that.
_CPU_FLAGS = {
    "--xla_cpu_collective_call_terminate_timeout_seconds": 86_400,
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds": 600,
}


def request_virtual_devices(count: int) -> None:
    """Asks for `count` CPU devices. This starts no backend, and has no effect once one is up."""
    count = check_whole("devices", count, most=MAX_VIRTUAL_DEVICES)
    flags = os.environ.get("XLA_FLAGS", "")
    added = [f"{name}={value}" for name, value in _CPU_FLAGS.items() if name not in flags]
    os.environ["XLA_FLAGS"] = " ".join([flags, *added]).strip()
    if count > 1:  # Each device calls LAPACK from its own thread. With threads of its own too, a QR takes minutes.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with contextlib.suppress(RuntimeError):  # the backend is up
        jax.config.update("jax_num_cpu_devices", count)


def _set_default(name: str, value: str) -> None:
    """Sets a variable unless the user has, and notes that it is ours, so that a worker can choose again."""
    if name not in os.environ:
        os.environ[name] = value
        os.environ[_OUR_VARIABLES] = f"{os.environ.get(_OUR_VARIABLES, '')} {name}".strip()


def choose_gpu_memory(preallocate: bool) -> None:
    """Lets this process use all of its GPUs' memory, and take it up front or as needed. The user's variables stand.

    JAX stops at 75% unless it is given a share. From 0.12.1, a preallocated pool grows past that if it is given none.
    """
    if backends_are_initialized():
        return
    for inherited in os.environ.pop(_OUR_VARIABLES, "").split():
        os.environ.pop(inherited, None)
    _set_default(_PREALLOCATE, str(preallocate).lower())
    grows = os.environ[_PREALLOCATE] not in ("false", "False", "0") and jax.__version_info__ >= (0, 12, 1)
    if not grows and "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both names at once
        _set_default("XLA_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))


def _hide_accelerators() -> None:
    """Keeps this process, and the workers that it starts, on the CPU."""
    if backends_are_initialized() and not is_virtual():
        raise WorkbenchError(
            "JAX has already started on an accelerator. Restart the kernel, and call wb.setup(virtual=True) first."
        )
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")


def setup(devices: int = 8, virtual: bool = False) -> list[Any]:
    """Starts JAX on the real accelerators if there are any, and otherwise on virtual CPU devices.

    Args:
      devices: How many virtual CPU devices to make. Accelerators are used as they are found.
      virtual: Use virtual devices even if there are accelerators, here and in background workers.

    Returns:
      The accelerators, or `devices` virtual devices.

    Raises:
      WorkbenchError: If JAX has already started with fewer CPU devices, or on accelerators despite `virtual`.
    """
    check_flag("virtual", virtual)
    request_virtual_devices(devices)
    if virtual:
        _hide_accelerators()
    choose_gpu_memory(preallocate=False)  # which leaves room for background workers
    return pick_devices(devices if is_virtual() else None)


def is_virtual() -> bool:
    """Returns whether this process's own devices are slices of a CPU. A program asks `target_of` its mesh instead."""
    return jax.default_backend() == "cpu"


def target_of(mesh: Mesh | AbstractMesh | None) -> Any:
    """Returns the device that programs on `mesh` are compiled for, with its `platform` and `device_kind`.

    Without a mesh, or with one of sizes alone, that is the ambient mesh's, or else the device that JAX would use.
    """
    for candidate in (mesh, jax.sharding.get_abstract_mesh()):
        if isinstance(candidate, Mesh) and not candidate.empty:
            return candidate.devices.flat[0]
        if isinstance(candidate, AbstractMesh) and candidate.abstract_device is not None:
            return candidate.abstract_device
    default = jax.config.jax_default_device
    return jax.local_devices(backend=default)[0] if isinstance(default, str | None) else default


def nvidia_generation(device: Any) -> int:
    """Returns 9 for an H100, whose compute capability is "9.0". It is 0 for others' chips, such as AMD's "gfx942"."""
    found = re.match(r"(\d+)\.", str(getattr(device, "compute_capability", "")))
    return int(found[1]) if found else 0


def is_absent(device: Any) -> bool:
    """Returns whether `device` can only be compiled for."""
    return getattr(getattr(device, "client", None), "runtime_type", None) == "compile_only_runtime"


def check_runnable(where: Any) -> None:
    """Refuses to put arrays on a mesh, or a list of devices, that is not there."""
    devices = where if isinstance(where, list | tuple) else [target_of(where)] if isinstance(where, Mesh) else []
    if devices and is_absent(devices[0]):
        raise WorkbenchError(
            f"These {devices[0].device_kind} devices are only to compile for, so nothing can run on them. "
            "Use their mesh with wb.audit and jax.ShapeDtypeStruct, or make a mesh without `hardware` to run."
        )


def _listed_devices(devices: Sequence[Any] | np.ndarray) -> list[Any]:
    flat = devices.flat if isinstance(devices, np.ndarray) else devices
    listed = []
    for device in flat:
        if not hasattr(device, "process_index"):
            raise wrong_type("Each of devices", "a device, as from jax.devices()", device)
        listed.append(device)
    if len(set(map(id, listed))) < len(listed):
        raise WorkbenchError("devices holds a device twice. Give each one once.")
    return listed


def pick_devices(devices: int | Sequence[Any] | None = None) -> list[Any]:
    """Returns all devices, the first so many, or the given ones."""
    if devices is None:
        return jax.devices()
    if isinstance(devices, Sequence) and not isinstance(devices, str) or isinstance(devices, np.ndarray):
        return _listed_devices(devices)
    if not str(devices).isdecimal() or int(str(devices)) < 1:
        raise WorkbenchError(f"devices must be a positive whole number or a list of devices, not {devices!r}.")
    count = int(str(devices))
    present = jax.devices()
    if count > len(present):
        way_out = "Ask for fewer."
        if is_virtual() and count <= MAX_VIRTUAL_DEVICES:
            way_out = f"Ask for fewer, or restart the kernel and call wb.setup(devices={count}) before any other JAX."
        raise WorkbenchError(f"{count} devices were asked for, but JAX has started with {len(present)}. {way_out}")
    return present[:count]


def memory_per_device(devices: Sequence[Any]) -> int:
    """Returns the bytes each of `devices` can hold. Virtual devices share their host's memory."""
    local = [device for device in devices if device.process_index == jax.process_index()]
    stats = local[0].memory_stats() or {}
    return stats.get("bytes_limit") or psutil.virtual_memory().total // len(local)


def known_memory(mesh: Mesh) -> float:
    """Returns the bytes that each device of `mesh` can hold, or infinity where this process cannot know them."""
    local = [] if is_absent(target_of(mesh)) else mesh.local_devices
    if not local or local[0].platform != "cpu" and "bytes_limit" not in (local[0].memory_stats() or {}):
        return math.inf
    return memory_per_device(local)
