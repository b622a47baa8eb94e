"""The learning rate by the number of steps done."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from workbench.config.sections import Config


def learning_rate(config: Config, done: Any, xp: Any = jnp) -> Any:
    """Returns the rate after `done` steps: a linear warm-up, then the decay. With `xp=numpy` it needs no device."""
    options = config.optimizer
    steps = config.train.steps
    decay_start = options.warmup_steps
    if options.schedule == "wsd":
        decay_start = max(decay_start, steps - round(options.decay_fraction * steps))
    progress = xp.clip((done - decay_start) / max(1, steps - decay_start), 0, 1)
    decays = {"linear": 1 - progress, "wsd": 1 - progress, "cosine": (1 + xp.cos(xp.pi * progress)) / 2}
    left = decays.get(options.schedule, 1)
    warm = xp.minimum(1, (done + 1) / max(1, options.warmup_steps))
    rate = options.learning_rate * warm * (options.final_fraction + (1 - options.final_fraction) * left)
    if (cooldown := options.cooldown) is None:
        return rate
    final = min(cooldown.rate, options.learning_rate * options.final_fraction)
    cooled = xp.clip((done - cooldown.step) / max(1, steps - cooldown.step), 0, 1)
    return xp.where(done < cooldown.step, rate, cooldown.rate + (final - cooldown.rate) * cooled)


def make_schedule(config: Config) -> Callable[[Any], Any]:
    """Returns `learning_rate` as an optax schedule."""
    return functools.partial(learning_rate, config)
