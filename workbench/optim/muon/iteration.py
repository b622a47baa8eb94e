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

from workbench.optim.muon import symmetric
from workbench.optim.muon.coefficients import Quintic
from workbench.optim.muon.method import Method, Values, multiplies_twice

Array = jax.Array

_GRAM_FLOOR = 1e-8  # optax's floor under the aol and schatten rescalings, whatever its `eps`
# A factor's entries lie between about 1e-6, in XXᵀ of a large matrix, and 100, in the product of a run's polynomials.
# Times this, they lie in float16's normal range of 6e-5 to 65,504.
_FLOAT16_SCALE = 2.0**8


@dataclasses.dataclass(frozen=True)
class _Arithmetic:
    """The products of a method. `dtype` is what values are kept in, and `axes` are those that split X's columns."""

    method: Method
    dtype: Any
    axes: tuple[str, ...]

    def _factor(self, x: Array) -> Array:
        return (x * _FLOAT16_SCALE).astype(jnp.float16) if self.method.scaled_half else x.astype(self.dtype)

    def _result(self, x: Array) -> Array:
        return x * _FLOAT16_SCALE**-2 if self.method.scaled_half else x

    def product(self, a: Array, b: Array) -> Array:
        return self._result(symmetric.product(self._factor(a), self._factor(b)))

    def symmetric(self, a: Array, b: Array) -> Array:
        return self._result(symmetric.symmetric_product(self._factor(a), self._factor(b), self.method.platform))

    def gram(self, x: Array) -> Array:
        return lax.psum(
            self._result(symmetric.symmetric_product(self._factor(x), None, self.method.platform)), self.axes
        )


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


def _apply_run(x: Array, gram: Array, run: Sequence[Quintic], arithmetic: _Arithmetic) -> Array:
    """Returns X after the steps of `run`, given XXᵀ."""
    n, columns = x.shape[-2:]
    gram = gram.astype(arithmetic.dtype)
    if multiplies_twice(len(run), n, columns):
        a, b, c = run[0]
        once = arithmetic.product(gram, x)
        return (a * x + b * once + c * arithmetic.product(gram, once)).astype(x.dtype)
    identity = jnp.eye(n, dtype=jnp.float32)
    total = None
    for step, (a, b, c) in enumerate(run):
        factor = a * identity + b * gram + c * arithmetic.symmetric(gram, gram)
        total = factor if total is None else arithmetic.symmetric(total, factor)
        if step < len(run) - 1:
            gram = arithmetic.symmetric(arithmetic.symmetric(factor, gram), factor)
    assert total is not None
    return arithmetic.product(total, x).astype(x.dtype)


def _advance(x: Array, unit: Any, gram: Array, run: Sequence[Quintic], arithmetic: _Arithmetic) -> tuple[Array, Any]:
    """Applies a run to the matrix `unit` · x, where `gram` is xxᵀ. The run's growth goes to `unit` until that is 1.

    A gradient far below eps would underflow in float16, so its size is kept apart. Elsewhere `unit` is None.
    """
    if unit is None:
        return _apply_run(x, gram, run, arithmetic), None
    growth = jnp.minimum(math.prod(a for a, _, _ in run), 1 / unit)
    if arithmetic.method.scaled_half:
        return _apply_run(x, gram * unit**2, run, arithmetic) / growth, unit * growth
    ((a, b, c),) = run
    return _apply_run(x, gram, [(a / growth, b * unit**2 / growth, c * unit**4 / growth)], arithmetic), unit * growth


def orthogonalize(x: Array, method: Method, values: Values, axes: tuple[str, ...] = ()) -> Array:
    """Orthogonalises `[..., n, m]` matrices whose columns, inside `shard_map`, are spread over `axes`."""
    n, columns = x.shape[-2:]
    ways = lax.axis_size(axes) if axes else 1
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    arithmetic = _Arithmetic(method, jnp.dtype(method.half) if method.half and method.plain else x.dtype, axes)
    norm = _frobenius_norm(x, axes)
    frobenius = method.preconditioning == "frobenius"
    unit = norm / (norm + values.eps) if frobenius and method.half == "float16" else None
    x = (x / (norm + values.eps if frobenius and unit is None else norm)).astype(arithmetic.dtype)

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
        gram = arithmetic.gram(x)
        scale = _preconditioner(gram, method.preconditioning, norm, values.eps)
        if method.scaled_half:
            unit = jnp.clip(scale.max(-2, keepdims=True), 1e-30, 1)
            scale = scale / unit
        first = [quintic(step) for step in runs.pop(0)]
        x, unit = _advance((x * scale).astype(x.dtype), unit, gram * scale * scale.mT, first, arithmetic)
        done = len(first)
    alike = values.coefficients is None and len(set(method.quintics)) == 1 and all(len(run) == 1 for run in runs)
    if values.steps is not None:
        x, unit = lax.fori_loop(done, values.steps, lambda step, carry: advance([step], *carry), (x, unit))
    elif alike and method.platform != "cpu":  # a loop is a smaller program, and holds less memory
        x, unit = lax.fori_loop(0, len(runs), lambda _, carry: advance([0], *carry), (x, unit))
    else:
        for run in runs:
            x, unit = advance(run, x, unit)
    return x if unit is None else x * unit
