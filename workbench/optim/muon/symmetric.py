"""Products that are known to be symmetric, computed from their blocks on and below the diagonal."""

import jax
import jax.numpy as jnp

Array = jax.Array

_CPU_STRIP = 64  # thinner strips waste the vector unit
_ACCELERATOR_BLOCK = 1024  # smaller blocks leave most of a GPU's cores without a tile


def _block_width(side: int, platform: str) -> int:
    """Returns the side of the blocks that a symmetric product is cut into. On a CPU the last may be smaller."""
    if platform == "cpu" and 3 * _CPU_STRIP < side < 4 * _CPU_STRIP:
        return _CPU_STRIP
    counts, least = ((4, 2), _CPU_STRIP) if platform == "cpu" else ((8, 4, 2), _ACCELERATOR_BLOCK)
    return next((side // count for count in counts if side % count == 0 and side // count >= least), side)


def computed_share(side: int, platform: str) -> float:
    """Returns the share of a symmetric product's entries that are computed."""
    width = _block_width(side, platform)
    return sum((side - start) * min(width, side - start) for start in range(0, side, width)) / side**2


def product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, preferred_element_type=jnp.promote_types(a.dtype, jnp.float32))


def symmetric_product(a: Array, b: Array | None, platform: str) -> Array:
    """Returns a @ b for a symmetric b that commutes with a, or else a @ aᵀ."""
    side = a.shape[-2]
    width = _block_width(side, platform)
    return _by_strips(a, b, width) if platform == "cpu" else _by_halves(a, a if b is None else b, side // width)


def _by_strips(a: Array, b: Array | None, width: int) -> Array:
    """One product for each strip of columns, from the diagonal down."""
    side = a.shape[-2]
    starts = range(0, side, width)
    # Slicing before transposing lets XLA fold the transpose into the product.
    strips = {j: a[..., j : j + width, :].mT.conj() if b is None else b[..., j : j + width] for j in starts}
    lower = {j: product(a[..., j:, :], strips[j]) for j in starts}
    columns = []
    for j in starts:
        mirrored = [lower[i][..., j - i : j - i + width, :].mT.conj() for i in starts if i < j]
        columns.append(jnp.concatenate([*mirrored, lower[j]], -2))
    return jnp.concatenate(columns, -1)


def _by_halves(a: Array, b: Array, count: int) -> Array:
    """Returns a @ bᵀ. The two blocks on the diagonal are halved again as one batch, so each halving adds one call."""
    if count == 1:
        return product(a, b.mT.conj())
    a, b = (x.reshape(*x.shape[:-2], 2, -1, x.shape[-1]) for x in (a, b))
    diagonal = _by_halves(a, b, count // 2)
    corner = product(a[..., 1, :, :], b[..., 0, :, :].mT.conj())
    top = jnp.concatenate([diagonal[..., 0, :, :], corner.mT.conj()], -1)
    bottom = jnp.concatenate([corner, diagonal[..., 1, :, :]], -1)
    return jnp.concatenate([top, bottom], -2)
