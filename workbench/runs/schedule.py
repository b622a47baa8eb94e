"""The learning rate by the number of steps done."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from workbench.runs.config import Config

_peak: contextvars.ContextVar[Any] = contextvars.ContextVar("peak", default=None)
_trace = jax.make_user_context()


@contextlib.contextmanager
def peaking_at(rate: Any) -> Iterator[None]:
    """Has schedules use `rate`, which may be traced, in place of `optimizer.learning_rate`."""
    token = _peak.set(rate)
    try:
        yield
    finally:
        _peak.reset(token)


def tracing_afresh() -> contextlib.AbstractContextManager[Any]:
    """For users' code, which may call a schedule within a jit of its own. JAX would remember an earlier step's rate."""
    return _trace(object())


def learning_rate(config: Config, done: Any, begun: int = 0, xp: Any = jnp) -> Any:
    """Returns the rate after `done` steps: a linear warm-up from step `begun`, and then the decay.

    With `xp=numpy` it needs no device.
    """
    options = config.optimizer
    peak = options.learning_rate if _peak.get() is None else _peak.get()
    steps = config.train.steps
    decay_start = begun + options.warmup_steps
    if options.schedule == "wsd":
        decay_start = max(decay_start, steps - round(options.decay_fraction * (steps - begun)))
    progress = xp.clip((done - decay_start) / max(1, steps - decay_start), 0, 1)
    decays = {"linear": 1 - progress, "wsd": 1 - progress, "cosine": (1 + xp.cos(xp.pi * progress)) / 2}
    left = decays.get(options.schedule, 1)
    warm = xp.minimum(1, (done - begun + 1) / max(1, options.warmup_steps))
    rate = peak * warm * (options.final_fraction + (1 - options.final_fraction) * left)
    if (cooldown := options.cooldown) is None:
        return rate
    final = xp.minimum(cooldown.rate, peak * options.final_fraction)
    cooled = xp.clip((done - cooldown.step) / max(1, steps - cooldown.step), 0, 1)
    return xp.where(done < cooldown.step, rate, cooldown.rate + (final - cooldown.rate) * cooled)


def make_schedule(config: Config, begun: int = 0) -> Callable[[Any], Any]:
    """Returns `learning_rate` as an optax schedule, which takes the optimizer's own count of steps."""
    return lambda count: learning_rate(config, count + begun, begun)
