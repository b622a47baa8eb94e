"""How a matrix is orthogonalised on a given chip, and what that costs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from workbench.arguments import check_choice, check_dtype, check_function
from workbench.errors import WorkbenchError
from workbench.optim.distribute.work import Pool, Work
from workbench.optim.muon.coefficients import STANDARD, Quintic, coefficients
from workbench.optim.muon.symmetric import computed_share

PRECONDITIONINGS = ("frobenius", "spectral", "aol", "schatten")
DTYPES = ("auto", "float32", "bfloat16", "float16")
FORMS = ("auto", "plain")
MAX_STEPS = 1000  # each is unrolled in the program
_USUAL_STEPS = 5  # what a plan is priced for when the count is traced
_MOST_ROWS = 64  # of a table of coefficients
_STEEP_SLOPE = 5  # after a steeper first step, as Polar Express has, three steps on 11 bits can do worse than bfloat16
_EXACT_PRECISIONS = ("highest", "float32", "F32_F32_F32", "BF16_BF16_F32_X6", "BF16_BF16_F32_X9")
_USUAL_PRECISIONS = (None, "default", "bfloat16", "high", "tensorfloat32")  # on a GPU, these all mean TF32
_TF32_PRECISIONS = (*_USUAL_PRECISIONS, "TF32_TF32_F32", "TF32_TF32_F32_X3")


class Values(NamedTuple):
    """The settings that may be traced, as under `optax.inject_hyperparams`. None means the method's own."""

    eps: Any = 1e-8
    coefficients: Any = None
    steps: Any = None


@dataclasses.dataclass(frozen=True)
class Method(Work):
    """The settings that shape the program.

    Attributes:
      quintics: The polynomial of each step.
      preconditioning: One of `PRECONDITIONINGS`.
      half: "bfloat16" or "float16" to multiply in half precision.
      follows_chip: Whether the user left the choice of `half` to the chip.
      custom: The user's own function of one matrix, in place of the iteration.
      plain: Whether the Gram form is ruled out.
      platform: JAX's name for the chip.
    """

    quintics: tuple[Quintic, ...] = (STANDARD,) * _USUAL_STEPS
    preconditioning: str = "frobenius"
    half: str | None = None
    custom: Callable[[jax.Array], jax.Array] | None = None
    plain: bool = False
    platform: str = "cpu"
    follows_chip: bool = False
    name = "Muon"

    def on(self, platform: str) -> "Method":
        """Returns the method for a chip.

        A GPU rounds float32 factors to TF32, whose 11 bits float16 has too, at twice the speed. The Gram form needs
        those 11 bits, and bfloat16 has 8.
        """
        precision = jax.config.jax_default_matmul_precision
        takes_float16 = self.follows_chip and platform == "gpu" and precision in _USUAL_PRECISIONS
        half = "float16" if takes_float16 else self.half
        enough_bits = platform == "cpu" or precision in _EXACT_PRECISIONS
        enough_bits |= platform == "gpu" and precision in _TF32_PRECISIONS
        plain = self.plain or half == "bfloat16" or not enough_bits
        return dataclasses.replace(self, half=half, plain=plain, platform=platform)

    @property
    def scaled_half(self) -> bool:
        """Whether values stay float32, and become scaled float16 only to be multiplied or sent."""
        return self.half == "float16" and (self.follows_chip or not self.plain)

    @property
    def needs_order(self) -> bool:
        return False

    @property
    def is_spectral(self) -> bool:
        return not self.custom

    def may_turn(self, rows: int, columns: int) -> bool:
        """The iteration commutes with transposing. A user's function, and the aol rescaling of a square, do not."""
        return not self.custom and (rows != columns or self.preconditioning != "aol")

    def pool_flops(self, pool: Pool, ways: int = 1) -> float:
        widths = pool.splits or (pool.columns,)
        return sum(self.flops(min(pool.rows, width), max(pool.rows, width), ways) for width in widths)

    def reduced_bytes(self, pool: Pool, ways: int) -> int:
        """Each run adds up XXᵀ."""
        return len(self.runs(pool.rows, pool.columns, ways)) * 4 * pool.rows**2

    def runs(self, n: int, m: int, ways: int = 1) -> list[range]:
        """Splits the steps into runs, each of which forms XXᵀ once. Runs of one step are the plain iteration."""
        steps = range(len(self.quintics))
        plain = [steps[i : i + 1] for i in steps]
        if self.plain or len(steps) < 2:
            return plain
        # Rounding in XXᵀ grows with every step of a run, most in the first steps, whose slope is steepest.
        is_rounded = self.scaled_half or self.platform != "cpu"
        is_steep = self.quintics[0][0] > _STEEP_SLOPE
        length = 2 if is_rounded and is_steep else 3
        gram = [steps[:2], *(steps[i : i + length] for i in steps[2::length])]
        return min(plain, gram, key=lambda runs: self._flops(runs, n, m, ways))

    def flops(self, n: int, m: int, ways: int = 1) -> float:
        """Returns the FLOPs of an n×m matrix, n ≤ m, on each of the `ways` devices that hold its columns."""
        return self._flops(self.runs(n, m, ways), n, m, ways)

    def _flops(self, runs: Sequence[range], n: int, m: int, ways: int) -> float:
        symmetric = computed_share(n, self.platform)
        columns = m / ways
        total = 0.0
        for run in runs:
            small = columns if multiplies_twice(len(run), n, columns) else symmetric * n * (4 * len(run) - 3)
            total += 2 * n * n * ((symmetric + 1) * columns + small)
        return total


def multiplies_twice(steps: int, n: int, columns: float) -> bool:
    """Whether A(AX) is cheaper than (AA)X in a run of `steps`, as it is when a device holds few of X's columns."""
    return steps == 1 and 2 * columns <= n


def _is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def _step_count(ns_steps: Any) -> int:
    try:
        count = int(ns_steps) if float(ns_steps).is_integer() else -1
    except (TypeError, ValueError, OverflowError):
        count = -1
    if isinstance(ns_steps, bool) or not 0 <= count <= MAX_STEPS:
        raise WorkbenchError(f"ns_steps must be a whole number from 0 to {MAX_STEPS:,}, not {ns_steps!r}.")
    return count


def _dtype_name(ns_dtype: Any) -> str:
    if ns_dtype is None:
        return "auto"
    name = ns_dtype if isinstance(ns_dtype, str) else check_dtype("ns_dtype", ns_dtype)
    check_choice("ns_dtype", name, DTYPES)
    return name


def read_settings(
    ns_coeffs: Any = STANDARD,
    ns_steps: Any = _USUAL_STEPS,
    eps: Any = 1e-8,
    preconditioning: str = "frobenius",
    ns_dtype: Any = None,
    ns_form: str = "auto",
    custom: Callable[[jax.Array], jax.Array] | None = None,
) -> tuple[Method, Values]:
    """Checks the user's arguments, and separates those that shape the program from those that are traced."""
    check_choice("preconditioning", preconditioning, PRECONDITIONINGS)
    check_choice("ns_form", ns_form, FORMS)
    check_function("orthogonalize", custom, optional=True)
    traced_coefficients = jnp.asarray(ns_coeffs) if _is_traced(ns_coeffs) else None
    known_coefficients = ns_coeffs if traced_coefficients is None else np.ones(traced_coefficients.shape)
    traced_steps = None
    if not _is_traced(ns_steps):
        quintics = coefficients(known_coefficients, _step_count(ns_steps))
    elif len(quintics := coefficients(known_coefficients, _MOST_ROWS)) == _MOST_ROWS:
        # A table has as many steps as rows. Anything else repeats its last polynomial for as long as it is asked to.
        traced_coefficients = jnp.asarray(quintics) if traced_coefficients is None else traced_coefficients
        quintics = quintics[:_USUAL_STEPS]
        traced_steps = ns_steps
    plain = ns_form == "plain" or traced_steps is not None
    dtype = _dtype_name(ns_dtype)
    half = dtype if dtype in ("bfloat16", "float16") else None
    method = Method(quintics, preconditioning, half, custom, plain, follows_chip=dtype == "auto" and not custom)
    return method, Values(eps, traced_coefficients, traced_steps)
