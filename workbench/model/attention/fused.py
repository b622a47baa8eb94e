"""JAX's fused attention kernels: cuDNN's on NVIDIA GPUs, and splash attention on TPUs.

Each takes a query [B, H, T, K], a key and value [B, G, T, K] and any documents [B, T], on one device.
JAX's own GPU kernel in Mosaic has no causal backward pass.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from workbench.devices import runtime
from workbench.model.attention import blockwise
from workbench.model.attention.blockwise import RESIDUALS

Array = jax.Array
Kernel = Callable[[Array, Array, Array, int | None, Array | None], Array]
_LANES = 128
_SPLASH_BLOCK = 512
_FALLBACK_BLOCK = 512


def cudnn(query: Array, key: Array, value: Array, window: int | None, documents: Array | None = None) -> Array:
    """JAX gives cuDNN documents only as a mask of all scores, so rows that hold several are taken in blocks."""
    if documents is not None:
        whole = functools.partial(cudnn, window=window)
        in_blocks = functools.partial(
            blockwise.attend, window=window, documents=documents, block=min(query.shape[2], _FALLBACK_BLOCK)
        )
        return jax.lax.cond(jnp.all(documents == documents[:, :1]), whole, in_blocks, query, key, value)
    time_first = (x.swapaxes(1, 2) for x in (query, key, value))
    sides = None if window is None else (window - 1, 0)
    output = jax.nn.dot_product_attention(*time_first, is_causal=True, local_window_size=sides, implementation="cudnn")
    return checkpoint_name(output, RESIDUALS).swapaxes(1, 2)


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


@functools.cache
def _cudnn_compiles(device: Any, length: int, width: int, window: int | None) -> bool:
    """What cuDNN takes depends on its version and on the chip, so it is asked."""

    def total(*arrays: Array) -> Array:
        return cudnn(arrays[0], arrays[1], arrays[2], window).sum()

    on_device = NamedSharding(Mesh([device], "device"), PartitionSpec())
    shapes = [jax.ShapeDtypeStruct((1, heads, length, width), jnp.bfloat16, sharding=on_device) for heads in (2, 1, 1)]
    try:
        jax.jit(jax.grad(total, (0, 1, 2))).lower(*shapes).compile()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        warnings.warn(f"cuDNN's attention cannot be used, so a slower form is: {cause}", stacklevel=2)
        return False
    return True


def suits(platform: str, length: int, width: int, dtype: Any) -> bool:
    """Returns whether the platform's kernel takes rows of this length, with heads of this width."""
    if length % _LANES:
        return False
    return width % _LANES == 0 if platform == "tpu" else platform == "gpu" and jnp.dtype(dtype) == jnp.bfloat16


def block_size(length: int, platform: str) -> int:
    """Returns the side of the blocks that a kernel visits or skips. cuDNN's is an assumption."""
    return math.gcd(length, _SPLASH_BLOCK) if platform == "tpu" else _LANES


def find_kernel(device: Any, query: Array, window: int | None) -> Kernel | None:
    """Returns the kernel that `device` has for such a query. cuDNN cannot compile for a GPU that is not there."""
    length, width = query.shape[2:]
    if not suits(device.platform, length, width, query.dtype):
        return None
    if device.platform == "tpu":
        return splash
    if runtime.is_absent(device):
        return None
    return cudnn if _cudnn_compiles(jax.local_devices(backend="gpu")[0], length, width, window) else None
