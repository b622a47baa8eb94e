"""Low-rank updates. A projection `w` gets the factors `w_a` and `w_b` beside it, and they alone are trained."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from workbench.lm.model.config import PEFT_NAMES, ModelConfig

Array = jax.Array

FACTORS = tuple(f"{target}_{side}" for target in PEFT_NAMES for side in "ab")


def input_dims(target: str) -> int:
    """Returns how many of a layer's weight's leading dimensions make up its inputs."""
    return 2 if target == "out" else 1


def split_trained(config: ModelConfig, weights: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the weights that are trained, and those that are frozen."""
    if not config.lora:
        return weights, {}
    layers = weights["layers"]
    frozen = weights | {"layers": {name: stack for name, stack in layers.items() if name not in FACTORS}}
    return {"layers": {name: stack for name, stack in layers.items() if name in FACTORS}}, frozen


def joined(trained: dict[str, Any], frozen: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `split_trained`."""
    return frozen | {"layers": frozen["layers"] | trained["layers"]} if frozen else trained


def frozen_dtype(config: ModelConfig, name: str) -> str:
    """Norms, biases and routers are small, and stay float32."""
    assert config.lora
    return "float32" if name.endswith(("_norm", "_bias", "router")) else config.lora.dtype or config.dtype


def merged(config: ModelConfig, name: str, weight: Array, factors: dict[str, Array]) -> Array:
    """Returns a frozen weight in float32, with its update added if it has one."""
    target = name.removeprefix("layers/")
    if target not in config.lora_targets:
        return weight.astype(jnp.float32)
    assert config.lora
    a, b = factors[f"{target}_a"], factors[f"{target}_b"]
    update = jnp.matmul(a.reshape(len(a), -1, config.lora.rank), b.reshape(*b.shape[:2], -1), precision="highest")
    return weight + config.lora.scale * update.reshape(weight.shape)


@jax.jit
def checksums(frozen: dict[str, Any]) -> Array:
    """Returns a number for each array, which depends on every value and its place, but not on the sharding."""

    def checksum(x: Array) -> Array:
        bits = jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
        strides = [math.prod(x.shape[dim + 1 :]) % 2**32 for dim in range(x.ndim)]
        places = (jax.lax.broadcasted_iota(jnp.uint32, x.shape, dim) * jnp.uint32(s) for dim, s in enumerate(strides))
        return jnp.sum((bits ^ bits >> 16) * (2 * functools.reduce(jnp.add, places) + 1), dtype=jnp.uint32)

    return jnp.stack(list(map(checksum, jax.tree.leaves(frozen))))
