"""Grouped products: rows that are sorted by expert, each times its own expert's matrix.

`sizes` counts each group's rows. Rows past the last group give zeros. That is `jax.lax.ragged_dot`, but only on a TPU
does XLA have a kernel for it. Elsewhere it becomes a product of every row with every group.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from workbench.compat import private_tokamax
from workbench.devices import runtime
from workbench.lm.model.attention import fused

Array = jax.Array

TILES_PER_GROUP = 15  # at an even load. A tile that two groups share is multiplied twice
_KERNEL_TILE = 128
_KERNEL_GENERATION = 9  # Hopper. Tokamax has no kernel for the weights' gradient on other GPUs


class Grouped(NamedTuple):
    """Both take `sizes` last.

    Attributes:
      product: Takes [M, K] and [G, K, N] to [M, N].
      outer: Takes [M, K] and [M, N] to [G, K, N], the sum over each group's rows.
    """

    product: Callable[[Array, Array, Array], Array]
    outer: Callable[[Array, Array, Array], Array]


def tiling(rows: int, groups: int) -> tuple[int, int, int]:
    """Returns the rows of a tile, how many tiles are multiplied at once, and how often that is done."""
    tile = max(1, rows // (TILES_PER_GROUP * groups))
    tile -= tile % 16 * (tile > 16)
    visits = min(math.ceil(rows / tile) + groups - 1, rows)
    return tile, min(groups, visits), math.ceil(visits / min(groups, visits))


def _visits(rows: int, sizes: Array) -> tuple[Array, Array, Array]:
    """Lists each pair of a group and a tile that holds rows of it. Returns the groups, the tiles and those rows."""
    tile, at_once, turns = tiling(rows, len(sizes))
    ends = jnp.cumsum(sizes)
    starts = ends - sizes
    counts = jnp.where(sizes > 0, (ends - 1) // tile - starts // tile + 1, 0)
    visit = jnp.arange(turns * at_once).reshape(turns, at_once)
    group = jnp.minimum((visit[..., None] >= jnp.cumsum(counts)).sum(-1), len(sizes) - 1)
    tiles = (starts // tile - (jnp.cumsum(counts) - counts))[group] + visit
    row = tiles[..., None] * tile + jnp.arange(tile)
    is_its = (row >= starts[group][..., None]) & (row < ends[group][..., None])
    return group, jnp.clip(tiles, 0, math.ceil(rows / tile) - 1), is_its[..., None]


def _in_tiles(x: Array, groups: int) -> Array:
    tile, _, _ = tiling(len(x), groups)
    return jnp.pad(x, [(0, -len(x) % tile), (0, 0)]).reshape(-1, tile, x.shape[1])


def _in_groups(x: Array, sizes: Array) -> Array:
    return jnp.where(jnp.arange(len(x))[:, None] < sizes.sum(), x, 0)


def _tiled_product(x: Array, weights: Array, sizes: Array) -> Array:
    if len(sizes) == 1:
        return _in_groups(x @ weights[0], sizes)
    tiled = _in_tiles(x, len(sizes))

    def add(total: Array, visits: tuple[Array, Array, Array]) -> tuple[Array, None]:
        group, tile, is_its = visits
        return total.at[tile].add(jnp.where(is_its, tiled[tile] @ weights[group], 0)), None

    start = jnp.zeros((*tiled.shape[:2], weights.shape[2]), x.dtype)
    return lax.collapse(lax.scan(add, start, _visits(len(x), sizes))[0], 0, 2)[: len(x)]


def _tiled_outer(x: Array, y: Array, sizes: Array) -> Array:
    if len(sizes) == 1:
        return (_in_groups(x, sizes).T @ y)[None]
    tiled_x, tiled_y = (_in_tiles(each, len(sizes)) for each in (x, y))

    def add(total: Array, visits: tuple[Array, Array, Array]) -> tuple[Array, None]:
        group, tile, is_its = visits
        own = jnp.where(is_its, tiled_x[tile], 0)
        return total.at[group].add(jnp.matmul(own.mT, tiled_y[tile], preferred_element_type=total.dtype)), None

    start = jnp.zeros((len(sizes), x.shape[1], y.shape[1]), jnp.promote_types(x.dtype, jnp.float32))
    return lax.scan(add, start, _visits(len(x), sizes))[0].astype(x.dtype)


TILED = Grouped(_tiled_product, _tiled_outer)


def _with_zeros(product: Callable[..., Array], outer: Callable[..., Array]) -> Grouped:
    """Wraps kernels that leave what belongs to no group as they find it in memory."""
    return Grouped(
        lambda x, weights, sizes: _in_groups(product(x, weights, sizes), sizes),
        lambda x, y, sizes: jnp.where(sizes[:, None, None] > 0, outer(x, y, sizes), 0),
    )


_OVER_ROWS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), lhs_ragged_dimensions=[0], rhs_group_dimensions=[])
RAGGED = _with_zeros(lax.ragged_dot, functools.partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=_OVER_ROWS))


def _largest_error(kernels: Grouped, device: Any) -> float:
    rng = np.random.default_rng(0)
    shapes = [(1024, 256), (4, 256, 384), (1024, 384)]
    x, weights, y = (jax.device_put(rng.standard_normal(shape).astype(jnp.bfloat16), device) for shape in shapes)

    def results(form: Grouped) -> list[np.ndarray]:
        sizes = jnp.array([300, 0, 77, 500], device=device)
        found = jax.jit(form.product)(x, weights, sizes), jax.jit(form.outer)(x, y, sizes)
        return [np.asarray(each, np.float32) for each in found]

    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(results(kernels), results(TILED))]))


@functools.cache
def _sound_kernels(device: Any) -> Grouped | None:
    tokamax = functools.partial(private_tokamax.grouped, device)
    kernels = RAGGED if device.platform == "tpu" else _with_zeros(tokamax, tokamax)
    trial = functools.partial(_largest_error, kernels, device)
    return kernels if runtime.is_absent(device) or fused.passes("The kernel for experts", trial) else None


def suits_kernel(sides: tuple[int, ...], dtype: Any) -> bool:
    """Returns whether Tokamax's kernels take products with these sides."""
    return jnp.dtype(dtype) == jnp.bfloat16 and not any(side % _KERNEL_TILE for side in sides)


def find_grouped(device: Any, sides: tuple[int, ...], dtype: Any) -> Grouped:
    """Returns XLA's products on a TPU, Tokamax's where it has kernels for them, and otherwise those in tiles."""
    is_hopper = runtime.nvidia_generation(device) == _KERNEL_GENERATION
    if not (device.platform == "tpu" or is_hopper and suits_kernel(sides, dtype) and fused.has_tokamax()):
        return TILED
    own = fused.own_device(device)
    return own and _sound_kernels(own) or TILED
