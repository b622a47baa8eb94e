"""Who holds this machine's accelerators, and whether new workers have room. Nothing here starts a JAX backend."""

import contextlib
import importlib.util
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import psutil

from workbench.devices import gpus
from workbench.devices.gpus import Gpu
from workbench.errors import WorkbenchError
from workbench.runs.placement import Placement
from workbench.units import format_bytes

TPU_FILES = re.compile(r"/dev/(accel|vfio/)\d+")
LEAST_FREE_BYTES = 2 * 2**30  # for a worker's CUDA context, its libraries and a small model
_IDLE_FRACTION = 0.9  # with so much free, a worker takes its memory up front
_CROWDED_FRACTION = 0.5


def _name(pid: int) -> str:
    if pid == os.getpid():
        return f"this process (pid {pid})"
    try:
        command = " ".join(psutil.Process(pid).cmdline())
    except psutil.Error:
        return f"pid {pid}"
    return f"pid {pid} ({command[:200]})"


def _gpu_holders(gpu: Gpu) -> list[int]:
    rows = gpus.ask_driver("--query-compute-apps=gpu_uuid,pid")
    return [int(pid) for uuid, pid in rows if uuid == gpu.uuid and pid.isdecimal()]


def _tpu_holders() -> list[int]:
    holders = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            files = [os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir()]
            if any(map(TPU_FILES.fullmatch, files)):
                holders.append(pid)
    return holders


def _jax_would_use_tpu() -> bool:
    if platform := gpus.first_platform():
        return platform == "tpu"
    return importlib.util.find_spec("libtpu") is not None


def _who_and_what_to_do(holders: Sequence[int], restart: str) -> str:
    names = " and ".join(map(_name, holders)) or "a process that the driver does not name, which may be this one"
    if holders and os.getpid() not in holders:
        return f"It is held by {names}. End that, or wait for it. A paused run lets go after run.stop()."
    return f"It is held by {names}. Train here with run.train(), or restart the kernel and {restart}."


def check_count(placement: Placement) -> None:
    """Refuses a placement that this machine's accelerators could not take even if they were idle."""
    present = len(gpus.visible_gpus())
    if present and (placement.devices or 0) > present:
        raise WorkbenchError(
            f"{placement.devices} devices in {placement.processes} process(es) were asked for, and this machine has "
            f"{present} GPU(s). Ask for fewer, or set JAX_PLATFORMS=cpu to train on virtual devices."
        )


def check_room(placement: Placement) -> None:
    """Raises if workers could not have their devices now, and warns if they would have little of them."""
    # With TPU_VISIBLE_CHIPS, another process may well hold other chips than ours.
    holders = _tpu_holders() if _jax_would_use_tpu() else []
    if holders and (os.getpid() in holders or "TPU_VISIBLE_CHIPS" not in os.environ):
        advice = _who_and_what_to_do(holders, "start the run before anything uses JAX")
        raise WorkbenchError(f"A TPU serves one process at a time. {advice}")
    crowded = []
    for number, gpu in enumerate(gpus.visible_gpus()[: placement.devices]):
        if gpu.exclusive and (holders := _gpu_holders(gpu)):
            advice = _who_and_what_to_do(holders, "start the run before anything uses JAX")
            raise WorkbenchError(f"GPU {number} is in exclusive mode, and serves one process at a time. {advice}")
        if gpu.free_bytes < max(LEAST_FREE_BYTES, _CROWDED_FRACTION * gpu.total_bytes):
            advice = _who_and_what_to_do(_gpu_holders(gpu), "call wb.setup() before anything else uses JAX")
            crowded.append(f"{_free_memory(number, gpu)} {advice}")
        if gpu.free_bytes < LEAST_FREE_BYTES:
            raise WorkbenchError(f"There is no room for a worker. {crowded[-1]}")
    if crowded:
        warnings.warn(f"The run starts in the memory that is left. {crowded[0]}", stacklevel=4)


def _free_memory(number: int, gpu: Gpu) -> str:
    return f"GPU {number} has {format_bytes(gpu.free_bytes)} of {format_bytes(gpu.total_bytes)} free."


def _is_idle(gpu: Gpu) -> bool:
    return gpu.free_bytes >= _IDLE_FRACTION * gpu.total_bytes


def choose_preallocation(own: Sequence[Gpu]) -> None:
    """Lets this worker take its memory up front if its GPUs are idle, and as needed if not. A user's choice stands."""
    from workbench.devices import runtime  # which loads JAX, as those who only start a run should not

    runtime.choose_gpu_memory(preallocate=all(map(_is_idle, own)))


def explain_shortage(own: Sequence[Gpu]) -> str:
    """Returns who else held much of these GPUs when they were listed, or "" if nobody did."""
    for gpu in own:
        if not _is_idle(gpu):
            others = [pid for pid in _gpu_holders(gpu) if pid != os.getpid()]
            names = " and ".join(map(_name, others)) or "another process"
            return (
                f"The worker ran out of GPU memory. Only {format_bytes(gpu.free_bytes)} of "
                f"{format_bytes(gpu.total_bytes)} was free when it started, and the rest was held by {names}. "
                "End that, or restart it if it is your kernel, and resume."
            )
    return ""
