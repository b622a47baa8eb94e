"""Fused attention kernels: Tokamax's and cuDNN's on NVIDIA GPUs, and splash attention on TPUs.

Each takes a query [B, H, T, K], a key and value [B, G, T, K] and any documents [B, T], on one device. A document's
number is the position of its first token.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from workbench.compat import private_tokamax
from workbench.lm.model.attention import blockwise
from workbench.lm.model.attention.blockwise import RESIDUALS

Array = jax.Array
Kernel = Callable[[Array, Array, Array, int | None, Array | None], Array]
_LANES = 128
_SPLASH_BLOCK = 512
_FALLBACK_BLOCK = 512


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
    if platform == "tpu" and width % _LANES:
        return f"the head size {width} is no multiple of {_LANES}"
    if platform == "gpu" and jnp.dtype(dtype) != jnp.bfloat16:
        return "model.dtype is not bfloat16"
    return None


def suits(platform: str, length: int, width: int, dtype: Any) -> bool:
    return objection(platform, length, width, dtype) is None


def block_size(length: int, platform: str) -> int:
    """Returns the side of the blocks that a kernel visits or skips. cuDNN's is an assumption."""
    return math.gcd(length, _SPLASH_BLOCK) if platform == "tpu" else _LANES
