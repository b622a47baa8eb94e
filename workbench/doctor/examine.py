"""Runs every check, and lets none that fails hide the others."""

import functools
import importlib.metadata
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from workbench.compat import private_jax
from workbench.devices import cluster, compile_only, gpus, runtime
from workbench.doctor import device_checks, group
from workbench.doctor.finding import Finding
from workbench.units import format_bytes

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint")
_ADVICE_AFTER_ERROR = {
    "save and resume": "If the error is the disk's, keep runs on a writable POSIX file system.",
    "reshard": "On GPUs, run again with NCCL_DEBUG=INFO. In a container, NCCL needs 1 GB of /dev/shm.",
}


def _advise_on_cuda() -> str:
    extra, reason = gpus.cuda_extra()
    install = f"pip install 'jax[{extra}]=={jax.__version__}'"
    if reason and importlib.util.find_spec("jax_cuda13_plugin"):
        install = f"pip uninstall jax-cuda13-plugin jax-cuda13-pjrt, then {install}"
    return f"{reason} Run: {install}".strip()


def check_devices(devices: list[Any]) -> Finding:
    """Says what JAX has started on, and whether it has overlooked an accelerator."""
    first = devices[0]
    memory = runtime.memory_per_device(devices)
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    figures = {"platform": first.platform, "kind": first.device_kind, "count": len(devices), "memory_bytes": memory}
    figures |= {"versions": versions, "gpu_compiler": compile_only.has_compiler()}
    kind = "virtual CPU devices" if first.platform == "cpu" else f"× {first.device_kind}"
    summary = f"{len(devices)} {kind} with {format_bytes(memory)} each to use, under jax {jax.__version__}"
    has_gpu = private_jax.has_nvidia_gpu()
    has_tpu = private_jax.count_tpu_chips() > 0
    if first.platform != "cpu" or not (has_gpu or has_tpu):
        return Finding("ok", summary, figures=figures)
    remedy = _advise_on_cuda() if has_gpu else f"Run: pip install 'jax[tpu]=={jax.__version__}'"
    if jax.config.jax_platforms:
        remedy = f"Unset JAX_PLATFORMS, which is {jax.config.jax_platforms!r}."
    advice = f"This machine has a {'GPU' if has_gpu else 'TPU'} that JAX does not use. {remedy}"
    return Finding("warning", summary, advice, figures)


def examine(directory: Path) -> Iterator[tuple[str, Finding]]:
    """Yields each check's name and finding as it ends. The trial run is saved under `directory`, and removed."""
    if cluster.rank_and_size()[1] > 1:  # first, while this process holds no device
        yield from group.examine(directory)
    try:
        devices = runtime.setup()
    except (RuntimeError, AssertionError) as error:  # JAX asserts where JAX_PLATFORMS names a missing GPU
        advice = "Check JAX_PLATFORMS, that the driver is loaded, and that no other process holds the devices."
        if gpus.cuda_extra()[1]:
            advice = _advise_on_cuda()
        yield "devices", Finding("failed", f"JAX cannot start: {str(error) or 'it found no device'}", advice)
        return
    checks: dict[str, Callable[[list[Any]], Finding]] = {
        "devices": check_devices,
        "matrix products": device_checks.measure_products,
        "all-reduce": device_checks.measure_all_reduce,
        "reshard": device_checks.check_reshard,
        "Muon": device_checks.check_muon,
        "audit": device_checks.check_audit,
        "save and resume": functools.partial(device_checks.check_resume, directory=directory),
    }
    for name, check in checks.items():
        try:
            finding = check(devices)
        except Exception as error:
            advice = _ADVICE_AFTER_ERROR.get(name, "Check that no other process holds the devices' memory.")
            finding = Finding("failed", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}", advice)
        yield name, finding
