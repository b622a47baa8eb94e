"""Which fused kernel a chip gets. On a real chip, a kernel must first give the plain form's numbers."""

import concurrent.futures
import functools
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from workbench.devices import runtime
from workbench.lm.model.attention import fused, plain
from workbench.sharding.rules import active_mesh

TOLERANCE = 0.03  # of the relative error; rounding to bfloat16 gives about a tenth of it
_TRIAL_LENGTH = 512
_TRIAL_WINDOW = 200
_TOKAMAX_WIDTHS = (64, 128)
_LEAST_TOKAMAX_GENERATION = 9  # Hopper. Its kernel for Ampere is experimental


def has_tokamax() -> bool:
    return importlib.util.find_spec("tokamax") is not None


def _largest_error(kernel: fused.Kernel, device: Any, width: int, window: int | None, dtype: Any) -> float:
    """Returns how far the kernel's output and gradients are from the plain form's in float32, at most."""
    rng = np.random.default_rng(0)
    shapes = [(2, heads, _TRIAL_LENGTH, width) for heads in (4, 2, 2, 4)]
    *arrays, output_grad = (jax.device_put(rng.standard_normal(shape).astype(dtype), device) for shape in shapes)
    starts = np.arange(_TRIAL_LENGTH) // 300 * 300

    def results(attend: fused.Kernel, arrays: list[jax.Array], documents: Any) -> list[jax.Array]:
        output, backward = jax.vjp(lambda query, key, value: attend(query, key, value, window, documents), *arrays)
        return [output, *backward(output_grad.astype(output.dtype))]

    @jax.jit
    def errors(arrays: list[jax.Array], documents: Any) -> list[jax.Array]:
        with jax.default_matmul_precision("highest"):
            exact = results(plain.attend, [x.astype(jnp.float32) for x in arrays], documents)
        found = results(kernel, arrays, documents)
        return [jnp.linalg.norm((a - b).ravel()) / jnp.linalg.norm(b.ravel()) for a, b in zip(found, exact)]

    return float(np.max([errors(arrays, documents) for documents in (None, np.stack([starts, 0 * starts]))]))


def passes(subject: str, largest_error: Callable[[], float]) -> bool:
    """The trial runs on a thread of its own, which is outside the trace and the mesh that asked for it."""
    with concurrent.futures.ThreadPoolExecutor(1, "kernel trial") as apart:
        trial = apart.submit(largest_error)
    if failure := trial.exception():
        cause = str(failure).strip().partition("\n")[0]
    elif not trial.result() <= TOLERANCE:
        cause = f"its results are {trial.result():.0%} off the plain form's"
    else:
        return True
    warnings.warn(f"{subject} cannot be used, so another form is: {cause}", stacklevel=2)
    return False


def passes_trial(name: str, kernel: fused.Kernel, device: Any, width: int, window: int | None, dtype: Any) -> bool:
    trial = functools.partial(_largest_error, kernel, device, width, window, dtype)
    return passes(f"The attention kernel {name}", trial)


def _candidates(device: Any, width: int, is_per_device: bool) -> Iterator[tuple[str, fused.Kernel]]:
    if device.platform == "tpu":
        yield "splash", fused.splash
        return
    is_recent = float(getattr(device, "compute_capability", 0)) >= _LEAST_TOKAMAX_GENERATION
    if is_per_device and is_recent and width in _TOKAMAX_WIDTHS and has_tokamax():
        yield "tokamax", functools.partial(fused.tokamax, device=device)
    if not runtime.is_absent(device):  # cuDNN cannot compile for a GPU that is not there
        yield "cudnn", fused.cudnn


@functools.cache
def _first_sound(device: Any, width: int, window: int | None, dtype: Any, is_per_device: bool) -> Any:
    for name, kernel in _candidates(device, width, is_per_device):
        if runtime.is_absent(device) or passes_trial(name, kernel, device, width, window, dtype):
            return name, kernel
    return None


def own_device(device: Any) -> Any:
    """Returns a device of the same kind that this process can try a kernel on, or None. An absent one stays."""
    if runtime.is_absent(device):
        return device
    return next((own for own in jax.local_devices() if own.device_kind == device.device_kind), None)


def find_kernel(device: Any, query: jax.Array, window: int | None) -> tuple[str, fused.Kernel] | None:
    """Returns the name and the kernel that `device` has for such a query.

    XLA cannot split Tokamax's kernel among devices, so that is taken only within a run, where each device calls it.
    """
    length, width = query.shape[2:]
    if not fused.suits(device.platform, length, width, query.dtype) or (own := own_device(device)) is None:
        return None
    return _first_sound(own, width, window and _TRIAL_WINDOW, query.dtype, active_mesh() is not None)
