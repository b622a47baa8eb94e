"""The GPUs that a process can see, and how workers share them out. Nothing here starts a JAX backend."""

import contextlib
import dataclasses
import importlib.metadata
import math
import os
import subprocess
from collections.abc import Sequence

from workbench.errors import WorkbenchError

_MEBIBYTE = 2**20


@dataclasses.dataclass(frozen=True)
class Gpu:
    """One NVIDIA GPU.

    Attributes:
      uuid: Its name in every process. Its number depends on the process's cgroup and `CUDA_VISIBLE_DEVICES`.
      total_bytes: Its memory, or infinity where the driver does not say.
      free_bytes: The same for the memory that no process holds.
      exclusive: Whether the driver admits only one process at a time.
    """

    uuid: str
    total_bytes: float = math.inf
    free_bytes: float = math.inf
    exclusive: bool = False


def ask_driver(query: str) -> list[list[str]]:
    """Returns the rows of an `nvidia-smi` query, or none if there is no driver to answer."""
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.split(", ") for line in answer.stdout.splitlines() if ", " in line]


def _bytes(mebibytes: str) -> float:
    return int(mebibytes) * _MEBIBYTE if mebibytes.isdecimal() else math.inf


def cuda_extra() -> tuple[str, str]:
    """Returns the extra of jax that suits this machine's GPUs, and the reason if that is not the newest.

    CUDA 13 needs driver 580 and compute capability 7.5, which a V100 lacks.
    """
    for name, driver, capability in ask_driver("--query-gpu=name,driver_version,compute_cap"):
        with contextlib.suppress(ValueError):
            if int(driver.partition(".")[0]) < 580:
                return "cuda12", f"CUDA 13 needs driver 580 or later, and this machine has {driver}."
            if float(capability) < 7.5:
                return "cuda12", f"CUDA 13 no longer supports the {name}."
    return "cuda13", ""


def first_platform() -> str:
    """Returns the platform that `JAX_PLATFORMS` prescribes for new processes, or "" if JAX is free to choose."""
    return os.environ.get("JAX_PLATFORMS", "").partition(",")[0]


def _jax_would_use_cuda() -> bool:
    if platform := first_platform():
        return platform in ("cuda", "gpu")
    return any("cuda" in plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins"))


def _select(present: list[Gpu], selection: str) -> list[Gpu]:
    """Reads `CUDA_VISIBLE_DEVICES` as CUDA does: numbers or the starts of UUIDs, up to the first that names no GPU."""
    selected = []
    for entry in map(str.strip, selection.split(",")):
        named = [gpu for gpu in present if gpu.uuid.startswith(entry)]
        if entry.isdecimal() and int(entry) < len(present):
            selected.append(present[int(entry)])
        elif entry.startswith("GPU-") and len(named) == 1:
            selected.append(named[0])
        elif entry.startswith("MIG-"):
            selected.append(Gpu(entry))
        else:
            break
    return selected


def visible_gpus() -> list[Gpu]:
    """Returns the GPUs that JAX would find in this environment, in the order of their numbers."""
    if not _jax_would_use_cuda():
        return []
    rows = ask_driver("--query-gpu=uuid,memory.total,memory.free,compute_mode")
    present = [Gpu(uuid, _bytes(total), _bytes(free), mode == "Exclusive_Process") for uuid, total, free, mode in rows]
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    return present if selection is None else _select(present, selection)


def _deal(views: Sequence[Sequence[str]], each: int) -> dict[int, list[int]]:
    """Gives each worker, by rank, up to `each` GPUs that no other has. Those with the least choice go first."""
    taken: set[str] = set()
    shares = {}
    for rank in sorted(range(len(views)), key=lambda rank: len(views[rank])):
        untaken = [number for number, uuid in enumerate(views[rank]) if uuid not in taken]
        shares[rank] = untaken[:each]
        taken.update(views[rank][number] for number in shares[rank])
    return shares


def share_gpus(views: Sequence[Sequence[str]], per_process: int | None = None) -> list[list[int]]:
    """Gives every worker the same count of GPUs, as JAX needs, and no GPU to two workers.

    Args:
      views: For each worker, the UUIDs of the GPUs that it sees.
      per_process: How many each takes. By default, as many as all of them can have.

    Returns:
      For each worker, its GPUs' numbers in its own view.

    Raises:
      WorkbenchError: If a worker would go short.
    """
    least = per_process or 1
    most = per_process or max(1, min(map(len, views)))
    for each in range(most, least - 1, -1):
        shares = _deal(views, each)
        short = [rank for rank, share in shares.items() if len(share) < each]
        if not short:
            return [shares[rank] for rank in range(len(views))]
    view = set(views[short[0]])
    if not view:
        raise WorkbenchError(
            f"Worker {short[0]} sees no GPU, and others do. Check nvidia-smi and CUDA_VISIBLE_DEVICES on its host."
        )
    rivals = sum(not view.isdisjoint(other) for other in views)
    raise WorkbenchError(
        f"Worker {short[0]} sees {len(view)} GPU(s), too few for {rivals} worker(s) to take {least} each. "
        "Start fewer workers on its host, lower --devices-per-process, or ask the launcher for more GPUs."
    )
