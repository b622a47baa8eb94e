"""How far a value may lie from one device's: a few times as far as rounding errors were measured to move it."""

import functools
from collections.abc import Iterable
from typing import Literal

import jax.numpy as jnp
import numpy as np

from workbench.programs.verification.trial import Results, Trial

_SAMPLES = 4
_MARGIN = 4  # times the largest movement
_LONG_SUM = 64 * 2.0**-23  # of a value, for the order of a long sum in float32, which one rounding error understates
_GAIN = 16  # of the disturbance that looks for a nearby tie
_JUMP = 4  # times the movement that the gain explains
_BLURRED = 0.5  # of a value, from which a tolerance would hide a factor of 2


def distance(first: np.ndarray, second: np.ndarray | float) -> float:
    """Returns the Euclidean distance. Infinities and NaNs are near only to their like."""
    kind = np.complex128 if np.iscomplexobj(first) else np.float64
    first, second = np.asarray(first, kind), np.asarray(second, kind)
    with np.errstate(invalid="ignore"):
        gaps = np.where((first == second) | np.isnan(first) & np.isnan(second), 0, first - second)
    return float(np.linalg.norm(gaps)) if np.isfinite(gaps).all() else np.inf


def size_of(value: np.ndarray) -> float:
    return distance(np.where(np.isfinite(value), value, 0), 0)


def tolerance(expected: np.ndarray, disturbed: Iterable[np.ndarray]) -> float:
    moved = max(distance(expected, each) for each in disturbed)
    return _MARGIN * moved + _LONG_SUM * size_of(expected) * jnp.issubdtype(expected.dtype, jnp.inexact)


class Reference:
    """One device's results, each with its tolerance."""

    def __init__(self, trial: Trial):
        self.trial = trial
        self.results = trial.named(trial.run_disturbed(0, 0))
        self.tolerances = self._tolerances(range(_SAMPLES), 1)

    def _tolerances(self, seeds: Iterable[int], gain: float) -> dict[str, float]:
        tolerances = dict.fromkeys(self.results, 0.0)
        for seed in seeds:
            sample: Results = self.trial.named(self.trial.run_disturbed(seed, gain))
            tolerances = {
                name: max(most, tolerance(self.results[name], [sample[name]])) for name, most in tolerances.items()
            }
        return tolerances

    @functools.cached_property
    def _near_ties(self) -> dict[str, float]:
        return self._tolerances(range(_SAMPLES, 4 * _SAMPLES), _GAIN)

    def is_blurred(self, name: str) -> bool:
        """Returns whether a result is not finite, or moves so far with rounding that a mistake could hide in it."""
        value = self.results[name]
        return bool(np.isnan(value).any()) or self.tolerances[name] > _BLURRED * size_of(value)

    def judge(self, name: str, value: np.ndarray) -> Literal["same", "sensitive", "different"]:
        """A result is sensitive if slightly larger rounding errors make it jump as far, as after a tie in a router."""
        error, allowed = distance(self.results[name], value), self.tolerances[name]
        if error <= allowed:
            return "sensitive" if self.is_blurred(name) else "same"
        wider = self._near_ties[name]
        is_narrow = self.trial.epsilon > np.finfo(np.float32).eps  # the gain leaves such types alone
        return "sensitive" if error <= wider and (is_narrow or wider > _JUMP * _GAIN * allowed) else "different"
