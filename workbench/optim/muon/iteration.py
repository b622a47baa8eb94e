"""Newton–Schulz orthogonalisation of wide matrices, whole or sharded by column.

A run of k steps multiplies X by a polynomial in XXᵀ, so it can iterate on that n×n matrix and touch X only twice.
This is the Gram form of Dao-AILab's gram-newton-schulz. A run of one step is the plain iteration.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from workbench.optim.muon.coefficients import Quintic
from workbench.optim.muon.method import Method, Values, multiplies_twice
from workbench.optim.muon.symmetric import Strips, cut_like, mirrored, product, symmetric_product

Array = jax.Array

_GRAM_FLOOR = 1e-8  # optax's floor under the aol and schatten rescalings, whatever its `eps`
# The entries of X and XXᵀ lie between about 1e-6, in a large matrix, and 2. Times this, they lie in float16's normal
# range of 6e-5 to 65,504. Polynomials in XXᵀ need no scale, since their diagonals lie between about 1 and 100.
_FLOAT16_SCALE = 2.0**8


@dataclasses.dataclass(frozen=True)
class _Arithmetic:
    """The products of a method. They add up in float32 at least.

    Attributes:
      dtype: The type of the factors. X is kept in it.
      scale: What X and XXᵀ are multiplied by when they become factors.
      axes: The mesh axes that split X's columns.
    """

    platform: str
    dtype: Any
    scale: float
    axes: tuple[str, ...]

    def factor(self, strips: Strips, times: Any = 1) -> Array:
        """Returns a whole symmetric matrix, multiplied and rounded."""
        return mirrored([(strip * times).astype(self.dtype) for strip in strips], self.platform)

    def unrounded(self, a: Array, b: Array | None, scales: int) -> Strips:
        """Returns a symmetric product of factors, without the scale that `scales` of them carry."""
        return [strip / self.scale**scales for strip in symmetric_product(a, b, self.platform)]

    def rounded(self, a: Array, b: Array) -> Array:
        """Returns a symmetric product of factors, as a factor."""
        return mirrored(symmetric_product(a, b, self.platform, self.dtype), self.platform)

    def gram(self, x: Array) -> Strips:
        return lax.psum(self.unrounded(x, None, scales=2), self.axes)


def _frobenius_norm(x: Array, axes: tuple[str, ...]) -> Array:
    """Returns 1 for a matrix of zeros. Dividing by the largest entry first keeps the squares in range."""
    peak = lax.pmax(jnp.abs(x).max((-2, -1), keepdims=True), axes)
    peak = jnp.where(peak > 0, peak, 1)
    norm = peak * jnp.sqrt(lax.psum(jnp.square(jnp.abs(x / peak)).sum((-2, -1), keepdims=True), axes))
    return jnp.where(norm > 0, norm, 1)


def _preconditioner(gram: Array, kind: str, norm: Array, eps: Any) -> Array:
    """Returns the factor for each row of X, which has been divided by its Frobenius `norm`."""
    if kind == "spectral":
        largest = jnp.sqrt(jnp.maximum(jnp.linalg.eigvalsh(gram)[..., -1:, None], 0))
        return 1 / jnp.maximum(largest + eps / norm, 1e-18)
    rows = jnp.abs(gram).sum(-1, keepdims=True)
    bound = rows if kind == "aol" else jnp.linalg.norm(gram, axis=(-2, -1), keepdims=True)
    return lax.rsqrt(jnp.maximum(bound, jnp.maximum(_GRAM_FLOOR / norm / norm, 1e-36)))


def _diagonal(strip: Array) -> Array:
    """Returns the identity's strip of the same shape."""
    return jnp.eye(strip.shape[-2], strip.shape[-1], dtype=jnp.float32)


def _apply_run(x: Array, gram: Strips, run: Sequence[Quintic], arithmetic: _Arithmetic, times: Any = 1) -> Array:
    """Returns X after the steps of `run`, multiplied by `times`, given XXᵀ."""
    n, columns = x.shape[-2:]
    dtype, scale = arithmetic.dtype, arithmetic.scale
    if scale == 1:
        gram = [strip.astype(dtype) for strip in gram]
    if multiplies_twice(len(run), n, columns):
        a, b, c = run[0]
        whole = arithmetic.factor(gram, scale)
        once = product(whole, x) / scale
        twice = product(whole, once.astype(dtype)) / scale
        return ((a * x.astype(gram[0].dtype) + b * once + c * twice) * times).astype(dtype)
    total = None
    for step, (a, b, c) in enumerate(run):
        is_last = step == len(run) - 1
        whole = arithmetic.factor(gram, scale)
        square = arithmetic.unrounded(whole, whole, scales=2)
        terms = [a * _diagonal(g) + b * g + c * gg for g, gg in zip(gram, square)]
        polynomial = arithmetic.factor(terms, times if is_last else 1)
        total = polynomial if total is None else arithmetic.rounded(total, polynomial)
        if not is_last:
            gram = arithmetic.unrounded(arithmetic.rounded(polynomial, whole), polynomial, scales=1)
    assert total is not None
    return product(total, x, dtype)


def _advance(x: Array, unit: Any, gram: Strips, run: Sequence[Quintic], arithmetic: _Arithmetic) -> tuple[Array, Any]:
    """Applies a run to the matrix `unit` · x, where `gram` is xxᵀ. The run's growth goes to `unit` until that is 1.

    A gradient far below eps would underflow in float16, so its size is kept apart. Elsewhere `unit` is None.
    """
    if unit is None:
        return _apply_run(x, gram, run, arithmetic), None
    growth = jnp.minimum(math.prod(a for a, _, _ in run), 1 / unit)
    if arithmetic.scale != 1:
        return _apply_run(x, [strip * unit**2 for strip in gram], run, arithmetic, 1 / growth), unit * growth
    ((a, b, c),) = run
    return _apply_run(x, gram, [(a / growth, b * unit**2 / growth, c * unit**4 / growth)], arithmetic), unit * growth


def orthogonalize(x: Array, method: Method, values: Values, axes: tuple[str, ...] = ()) -> Array:
    """Orthogonalises `[..., n, m]` matrices whose columns, inside `shard_map`, are spread over `axes`."""
    n, columns = x.shape[-2:]
    ways = lax.axis_size(axes) if axes else 1
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    arithmetic = _Arithmetic(method.platform, method.half or x.dtype, _FLOAT16_SCALE if method.scaled_half else 1, axes)
    norm = _frobenius_norm(x, axes)
    frobenius = method.preconditioning == "frobenius"
    unit = norm / (norm + values.eps) if frobenius and method.half == "float16" else None
    x = x / (norm + values.eps if frobenius and unit is None else norm)
    x = (x * arithmetic.scale).astype(arithmetic.dtype)

    def quintic(step: Any) -> Quintic:
        if values.coefficients is None:
            return method.quintics[step]
        table = jnp.atleast_2d(values.coefficients).astype(jnp.float32)
        a, b, c = table[jnp.minimum(step, len(table) - 1)]
        return a, b, c

    def advance(steps: Sequence[Any], x: Array, unit: Any) -> tuple[Array, Any]:
        return _advance(x, unit, arithmetic.gram(x), [quintic(step) for step in steps], arithmetic)

    runs = method.runs(n, columns * ways, ways)
    done = 0
    if runs and not frobenius:  # these preconditioners come from the first XXᵀ
        strips = arithmetic.gram(x)
        gram = mirrored(strips, method.platform)
        scale = _preconditioner(gram, method.preconditioning, norm, values.eps)
        if method.scaled_half:
            unit = jnp.clip(scale.max(-2, keepdims=True), 1e-30, 1)
            scale = scale / unit
        first = [quintic(step) for step in runs.pop(0)]
        strips = cut_like(gram * scale * scale.mT, strips)
        x, unit = _advance((x * scale).astype(x.dtype), unit, strips, first, arithmetic)
        done = len(first)
    alike = values.coefficients is None and len(set(method.quintics)) == 1 and all(len(run) == 1 for run in runs)
    if values.steps is not None:
        x, unit = lax.fori_loop(done, values.steps, lambda step, carry: advance([step], *carry), (x, unit))
    elif alike and method.platform != "cpu":  # a loop is a smaller program, and holds less memory
        x, unit = lax.fori_loop(0, len(runs), lambda _, carry: advance([0], *carry), (x, unit))
    else:
        for run in runs:
            x, unit = advance(run, x, unit)
    x = x.astype(jnp.float32) / _FLOAT16_SCALE if method.scaled_half else x
    return x if unit is None else x * unit
