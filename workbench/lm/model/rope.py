"""Rotary positions, and the ways of stretching them over a longer context. T is time, and K the head size."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from workbench.lm.model.config import ModelConfig, RopeScaling

Array = jax.Array


def _yarn_kept(scaling: RopeScaling, theta: float, head_width: int) -> np.ndarray:
    """Returns how much of each frequency stays as it was. Peng et al., "YaRN", 2023."""

    def pair_that_turns(times: float) -> float:
        inverse_frequency = scaling.original_max_position_embeddings / (2 * math.pi * times)
        return head_width / 2 * math.log(inverse_frequency, theta)

    first = pair_that_turns(scaling.beta_fast)
    last = pair_that_turns(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first = max(first, 0)
    span = min(last, head_width - 1) - first
    return 1 - np.clip((np.arange(head_width // 2) - first) / (span or 1e-3), 0, 1)


def _frequencies(config: ModelConfig, length: int) -> np.ndarray:
    exponents = np.arange(0, config.head_width, 2) / config.head_width
    plain = config.rope_theta**-exponents
    scaling = config.rope_scaling
    if scaling is None:
        return plain
    original = scaling.original_max_position_embeddings
    if scaling.rope_type == "linear":
        return plain / scaling.factor
    if scaling.rope_type == "longrope":
        return plain / np.array(scaling.long_factor if length > original else scaling.short_factor)
    if scaling.rope_type == "dynamic":  # the base grows so that the slowest pair is stretched by this much
        stretch = 1 + scaling.factor * max(length / original - 1, 0)
        return plain / stretch ** np.linspace(0, 1, len(plain))
    if scaling.rope_type == "yarn":
        kept = _yarn_kept(scaling, config.rope_theta, config.head_width)
    else:
        turns = original * plain / (2 * np.pi)
        kept = np.clip((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0, 1)
    return plain * (kept + (1 - kept) / scaling.factor)


def rotations(config: ModelConfig, positions: Array, length: int) -> tuple[Array, Array]:
    """Returns the cosines and sines [B, T, 1, K/2] that turn the heads at `positions` [B, T] of rows of `length`."""
    angles = positions[..., None, None].astype(jnp.float32) * _frequencies(config, length).astype(np.float32)
    gain = config.rope_scaling.gain if config.rope_scaling else 1
    if gain == 1:
        return jnp.cos(angles), jnp.sin(angles)
    return gain * jnp.cos(angles), gain * jnp.sin(angles)


def rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)
