"""Fused attention kernels, and which one a chip gets. On a real chip, it must first give the plain form's numbers.

They are Tokamax's and cuDNN's on NVIDIA GPUs, and splash attention on TPUs.
Each takes a query [B, H, T, K], a key and value [B, G, T, K] and any documents [B, T], on one device. A document's
number is the position of its first token.
"""

import concurrent.futures
import functools
import importlib.util
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from workbench.compat import private_tokamax
from workbench.devices import runtime
from workbench.lm.model.attention import blockwise, plain
from workbench.lm.model.attention.blockwise import RESIDUALS
from workbench.sharding.rules import active_mesh

Array = jax.Array
Kernel = Callable[[Array, Array, Array, int | None, Array | None], Array]
_LANES = 128
_SPLASH_BLOCK = 512
_SPLASH_WIDTH = 64
_FALLBACK_BLOCK = 512
TOLERANCE = 0.03  # of the relative error; rounding to bfloat16 gives about a tenth of it
_TRIAL_LENGTH = 512
_TRIAL_WINDOW = 200
_TOKAMAX_WIDTHS = (64, 128)
_LEAST_CUDNN_GENERATION = 8  # Ampere
_LEAST_TOKAMAX_GENERATION = 9  # Hopper. Its kernel for Ampere is experimental


def _with_named_residuals(
    forward: Callable[..., tuple[Array, Any]], backward: Callable[..., Any], arrays: list[Array], mask: Array | None
) -> Array:
    """Runs a kernel that takes time before heads, given as `forward(arrays, mask)` and `backward(saved, output_grad)`.

    All that its backward pass needs is named, so that a remat policy can save that and not run the kernel again.
    """

    def forward_with_names(arrays: list[Array], mask: Array | None) -> tuple[Array, Any]:
        output, saved = forward(arrays, mask)
        named = checkpoint_name(output, RESIDUALS)
        return named, jax.tree.map(lambda x: named if x is output else checkpoint_name(x, RESIDUALS), saved)

    run = jax.custom_vjp(lambda arrays, mask: forward(arrays, mask)[0])
    run.defvjp(forward_with_names, lambda saved, output_grad: (backward(saved, output_grad), None))
    return run([x.swapaxes(1, 2) for x in arrays], mask).swapaxes(1, 2)


def cudnn(query: Array, key: Array, value: Array, window: int | None, documents: Array | None = None) -> Array:
    """JAX gives cuDNN documents only as a mask of all scores, so rows that hold several are taken in blocks."""
    if documents is not None:
        whole = functools.partial(cudnn, window=window)
        in_blocks = functools.partial(
            blockwise.attend, window=window, documents=documents, block=min(query.shape[2], _FALLBACK_BLOCK)
        )
        return jax.lax.cond(jnp.all(documents == documents[:, :1]), whole, in_blocks, query, key, value)
    sides = None if window is None else (window - 1, 0)

    def attend(arrays: list[Array]) -> Array:
        query, key, value = arrays
        return jax.nn.dot_product_attention(
            query, key, value, is_causal=True, local_window_size=sides, implementation="cudnn"
        )

    return _with_named_residuals(
        lambda arrays, _: jax.vjp(attend, arrays), lambda vjp, grad: vjp(grad)[0], [query, key, value], None
    )


def first_visible(length: int, window: int | None, documents: Array | None) -> Array | None:
    """Returns [B, 1, T], the position of the first key that each query sees. None if that is always 0."""
    in_document = None if documents is None else documents[:, None]
    if window is None:
        return in_document
    in_window = jnp.maximum(jnp.arange(length) + 1 - window, 0)[None, None]
    return in_window if in_document is None else jnp.maximum(in_document, in_window)


def tokamax(
    query: Array, key: Array, value: Array, window: int | None, documents: Array | None = None, *, device: Any
) -> Array:
    forward = functools.partial(private_tokamax.forward, device)
    backward = functools.partial(private_tokamax.backward, device)
    return _with_named_residuals(
        forward, backward, [query, key, value], first_visible(query.shape[2], window, documents)
    )


def splash(
    query: Array, key: Array, value: Array, window: int | None, documents: Array | None = None, interpret: bool = False
) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as kernels

    _, heads, length, width = query.shape
    square = (length, length)
    mask = kernels.CausalMask(square) if window is None else kernels.LocalMask(square, (window - 1, 0), 0)
    forward_and_backward: list[Any] = [block_size(length, "tpu")] * 8
    kernel = kernels.make_splash_mha_single_device(
        kernels.MultiHeadMask([mask] * heads),
        block_sizes=kernels.BlockSizes(*forward_and_backward),
        residual_checkpoint_name=RESIDUALS,
        interpret=interpret,
    )
    segments = None if documents is None else kernels.SegmentIds(documents, documents)
    return jax.vmap(kernel)(query / math.sqrt(width), key, value, segments)


def objection(platform: str, length: int, width: int, dtype: Any) -> str | None:
    """Returns why the platform's kernel does not take rows of this length, with heads of this width, or None."""
    if platform not in ("gpu", "tpu"):
        return "this chip has none"
    if length % _LANES:
        return f"the length {length:,} is no multiple of {_LANES} (the next is {length + -length % _LANES:,})"
    if platform == "tpu" and width % _SPLASH_WIDTH:
        return f"the head size {width} is no multiple of {_SPLASH_WIDTH}"
    if platform == "gpu" and jnp.dtype(dtype) != jnp.bfloat16:
        return "model.dtype is not bfloat16"
    return None


def suits(platform: str, length: int, width: int, dtype: Any) -> bool:
    return objection(platform, length, width, dtype) is None


def block_size(length: int, platform: str) -> int:
    """Returns the side of the blocks that a kernel visits or skips. cuDNN's is an assumption."""
    return math.gcd(length, _SPLASH_BLOCK) if platform == "tpu" else _LANES


def has_tokamax() -> bool:
    return importlib.util.find_spec("tokamax") is not None


def _largest_error(kernel: Kernel, device: Any, width: int, window: int | None, dtype: Any) -> float:
    """Returns how far the kernel's output and gradients are from the plain form's in float32, at most."""
    rng = np.random.default_rng(0)
    shapes = [(2, heads, _TRIAL_LENGTH, width) for heads in (4, 2, 2, 4)]
    *arrays, output_grad = (jax.device_put(rng.standard_normal(shape).astype(dtype), device) for shape in shapes)
    starts = np.arange(_TRIAL_LENGTH) // 300 * 300

    def results(attend: Kernel, arrays: list[jax.Array], documents: Any) -> list[jax.Array]:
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


def passes_trial(name: str, kernel: Kernel, device: Any, width: int, window: int | None, dtype: Any) -> bool:
    trial = functools.partial(_largest_error, kernel, device, width, window, dtype)
    return passes(f"The attention kernel {name}", trial)


def _candidates(device: Any, width: int, is_per_device: bool) -> Iterator[tuple[str, Kernel]]:
    generation = runtime.nvidia_generation(device)
    if is_per_device and device.platform == "tpu":
        yield "splash", splash
    if is_per_device and generation >= _LEAST_TOKAMAX_GENERATION and width in _TOKAMAX_WIDTHS and has_tokamax():
        yield "tokamax", functools.partial(tokamax, device=device)
    if generation >= _LEAST_CUDNN_GENERATION and not runtime.is_absent(device):  # it compiles only for a present GPU
        yield "cudnn", cudnn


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


def find_kernel(device: Any, query: jax.Array, window: int | None) -> tuple[str, Kernel] | None:
    """Returns the name and the kernel that `device` has for such a query.

    XLA cannot split splash or Tokamax's kernel among devices. They are taken within a run, where each device calls its
    own, and on a machine with one chip.
    """
    length, width = query.shape[2:]
    if not suits(device.platform, length, width, query.dtype) or (own := own_device(device)) is None:
        return None
    is_alone = jax.device_count() == 1 and not runtime.is_absent(own) and jax.sharding.get_abstract_mesh().empty
    return _first_sound(own, width, window and _TRIAL_WINDOW, query.dtype, is_alone or active_mesh() is not None)
