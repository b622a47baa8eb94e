"""Tokamax's kernels, by its private interface. The public one takes documents only as a mask of all scores.

Attention's two passes are called apart, because JAX would trace its derivative later, under another default device.
Arrays are [B, T, H, K]. A query sees no key before its entry of `first_visible`, which is [B, 1, T] or None.
"""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import jax


def _is_news(record: logging.LogRecord) -> bool:
    """Tokamax logs a paragraph for each shape that it has not been tuned for, and takes its default blocks."""
    return not record.getMessage().startswith("Autotuning cache miss")


@contextlib.contextmanager
def _tracing_for(device: Any) -> Iterator[None]:
    """Tokamax asks the default device which chip it is for."""
    logger = logging.getLogger("absl")
    logger.addFilter(_is_news)
    try:
        with jax.default_device(device):
            yield
    finally:
        logger.removeFilter(_is_news)


@contextlib.contextmanager
def _kernel_for(device: Any, first_visible: Any) -> Iterator[tuple[Any, Any]]:
    """Yields the attention kernel and the mask."""
    from tokamax._src.ops.attention import api, base

    with _tracing_for(device):
        yield api.IMPLEMENTATIONS["mosaic_gpu"], base.Mask(k_start=first_visible, is_causal=True)


def forward(device: Any, arrays: list[Any], first_visible: Any) -> tuple[Any, tuple]:
    """Returns the output for a query, a key and a value, and what `backward` needs."""
    with _kernel_for(device, first_visible) as (kernel, mask):
        output, statistics = kernel(*arrays, mask=mask, return_residuals=True)
    return output, (arrays, first_visible, output, statistics)


def backward(device: Any, saved: tuple, output_grad: Any) -> list[Any]:
    arrays, first_visible, output, statistics = saved
    with _kernel_for(device, first_visible) as (kernel, mask):
        settings = dict(kernel.bind(*arrays, mask=mask).kwargs)
        del settings["return_residuals"]
        grads = kernel.vjp(statistics, output, output_grad, *arrays, **settings)
    return [grads[name] for name in "qkv"]


def grouped(device: Any, x: Any, other: Any, sizes: Any) -> Any:
    """Returns the grouped product of x [M, K] with weights [G, K, N], or each group's xᵀy for a y [M, N].

    Tokamax falls back to small tiles for shapes that it has not been tuned for. These are what most of its tuned
    entries for an H100 have.
    """
    from tokamax._src.ops.ragged_dot import api, base, pallas_mosaic_gpu

    tiles = pallas_mosaic_gpu.Config(block_m=128, block_n=64, block_k=128, num_stages=4, split_k=1, grid_tile_width=4)
    kernel = api.IMPLEMENTATIONS["mosaic_gpu"].replace(config=tiles)
    numbers = base.DEFAULT_RAGGED_DOT_DIM_NUMS if other.ndim == 3 else base.RAGGED_CONTRACTING_DOT_DIM_NUMS
    with _tracing_for(device):
        return api.ragged_dot_general(x, other, sizes, numbers, implementation=[kernel])
