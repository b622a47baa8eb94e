"""Products that are known to be symmetric, computed from their blocks on and below the diagonal."""

from typing import Any

import jax
import jax.numpy as jnp

Array = jax.Array
# A symmetric matrix as strips of columns, each from the diagonal down. A single strip is the whole matrix.
Strips = list[Array]

_CPU_STRIP = 64  # thinner strips waste the vector unit
_ACCELERATOR_BLOCK = 1024  # smaller blocks leave most of a GPU's cores without a tile


def _block_width(side: int, platform: str) -> int:
    """Returns the side of the blocks that a symmetric product is cut into. On a CPU the last may be smaller."""
    if platform == "cpu" and 3 * _CPU_STRIP < side < 4 * _CPU_STRIP:
        return _CPU_STRIP
    least = _CPU_STRIP if platform == "cpu" else _ACCELERATOR_BLOCK
    return next((side // count for count in (4, 2) if side % count == 0 and side // count >= least), side)


def computed_share(side: int, platform: str) -> float:
    """Returns the share of a symmetric product's entries that are computed."""
    width = _block_width(side, platform)
    return sum((side - start) * min(width, side - start) for start in range(0, side, width)) / side**2


def product(a: Array, b: Array, dtype: Any = None) -> Array:
    """Returns a @ b, added up in float32 at least, and rounded to `dtype` if that is given."""
    return jnp.matmul(a, b, preferred_element_type=dtype or jnp.promote_types(a.dtype, jnp.float32))


def symmetric_product(a: Array, b: Array | None, platform: str, dtype: Any = None) -> Strips:
    """Returns a @ b for a symmetric b that commutes with a, or else a @ aᵀ.

    On an accelerator the strips stay apart, so that sums and rounding pass over less memory before `mirrored` joins
    them. A CPU has them in its cache, and is faster with fewer kernels.
    """
    side = a.shape[-2]
    width = _block_width(side, platform)
    rows = a if b is None else b

    def columns(start: int) -> Array:
        """Slicing before transposing lets XLA fold the transpose into the product."""
        if b is not None and platform == "cpu":
            return b[..., start : start + width]
        return rows[..., start : start + width, :].mT.conj()

    strips = [product(a[..., start:, :], columns(start), dtype) for start in range(0, side, width)]
    return [mirrored(strips, platform)] if platform == "cpu" else strips


def cut_like(matrix: Array, strips: Strips) -> Strips:
    """Returns the strips of a whole symmetric matrix, cut as `strips` are."""
    starts = [matrix.shape[-1] - strip.shape[-2] for strip in strips]
    return [matrix[..., start:, start : start + strip.shape[-1]] for start, strip in zip(starts, strips)]


def mirrored(strips: Strips, platform: str) -> Array:
    """Returns the whole matrix."""
    if len(strips) == 1:
        return strips[0]
    side, width = strips[0].shape[-2:]
    if platform != "cpu":  # a GPU does all this in one kernel
        padded = [jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(side - x.shape[-2], 0), (0, 0)]) for x in strips]
        triangle = jnp.concatenate(padded, -1)
        return jnp.where(jnp.tri(side, dtype=bool), triangle, triangle.mT.conj())
    columns = []
    for j, strip in enumerate(strips):
        above = [strips[i][..., (j - i) * width : (j - i + 1) * width, :].mT.conj() for i in range(j)]
        columns.append(jnp.concatenate([*above, strip], -2))
    return jnp.concatenate(columns, -1)
