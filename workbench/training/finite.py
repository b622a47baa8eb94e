"""Whether a state is finite, whatever its task's metrics say.

An array that is infinite from the start, such as a mask or a best loss so far, may stay so. NaN is never allowed.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from workbench.sharding.rules import leaf_name
from workbench.training.program import Program

_FINITE, _INFINITE, _NAN = range(3)


def _grade(x: jax.Array) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return jnp.int8(_FINITE)
    grades = jnp.where(jnp.isnan(x), jnp.int8(_NAN), jnp.isinf(x).astype(jnp.int8))
    return jnp.max(grades, initial=_FINITE)


def _grade_leaves(state: Any) -> jax.Array:
    return jnp.stack([_grade(x) for x in jax.tree.leaves(state)])


def lower_grading(program: Program) -> jax.stages.Lowered:
    """Returns a function of the state that gives each leaf's grade, to every process."""
    return jax.jit(_grade_leaves, out_shardings=program.replicated).lower(program.state)


def _infinite_at_first(program: Program, leaves: np.ndarray) -> np.ndarray:
    """The compiler drops all of the first state but these `leaves`."""

    def grade_chosen() -> jax.Array:
        first = jax.tree.leaves(jax.lax.with_sharding_constraint(program.first_state(), program.shardings))
        return _grade_leaves([first[index] for index in leaves])

    return np.asarray(jax.jit(grade_chosen, out_shardings=program.replicated)()) == _INFINITE


class FiniteCheck:
    """Checks states of one program. All processes call it together."""

    def __init__(self, program: Program):
        self._program = program
        self._names = [leaf_name(path) or "the array" for path, _ in jax.tree.leaves_with_path(program.state)]
        self._allowed = np.full(len(self._names), _FINITE)

    def find_fault(self, grades: jax.Array) -> str | None:
        """Takes what `lower_grading` computed, and returns which arrays are not finite, or None."""
        found = np.asarray(grades)
        infinite = np.flatnonzero((found == _INFINITE) & (self._allowed == _FINITE))
        if len(infinite):
            self._allowed[infinite[_infinite_at_first(self._program, infinite)]] = _INFINITE
        faulty = np.flatnonzero(found > self._allowed)
        if not len(faulty):
            return None
        others = f", and {len(faulty) - 1} more array(s) are not finite either" if len(faulty) > 1 else ""
        return f"{self._names[faulty[0]]} holds {'NaN' if found[faulty[0]] == _NAN else 'an infinity'}{others}"
