"""Continuing one row with the built-in model, a token at a time, from the keys and values of those before it.

Shapes are noted as L layers, H heads, G key heads, T time, K head size, V vocabulary.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from workbench.lm.model import layer
from workbench.lm.model.config import ModelConfig
from workbench.lm.model.rope import rotations
from workbench.lm.model.vocabulary import embed, logits_product

Array = jax.Array
Cache = tuple[Array, Array]  # keys and values, each [L, 1, G, T, K]


def _next_logits(config: ModelConfig, params: Any, x: Array) -> Array:
    head = params["embedding" if config.tie_embeddings else "head"].astype(config.dtype)
    return logits_product(layer.rms_norm(x, params["final_norm"], config.norm_eps), head)[0]


def _rotations(config: ModelConfig, positions: Array) -> tuple[Array, Array]:
    """Some tables depend on the row's length. This is the one that the model trained with, however much is sampled."""
    return rotations(config, positions[None], config.context)


def read_prompt(config: ModelConfig, params: Any, tokens: Array, last: Array) -> tuple[Array, Cache]:
    """Returns the logits [V] after position `last` of `tokens` [T], and a cache that is right up to there."""

    def attend_and_keep(query: Array, key: Array, value: Array, w: dict[str, Array]) -> tuple[Array, Cache]:
        return layer.attend_in_row(config, None, query, key, value, w)[0], (key.swapaxes(1, 2), value.swapaxes(1, 2))

    block = functools.partial(layer.block, config, attend_and_keep, *_rotations(config, jnp.arange(len(tokens))))
    x = embed(params["embedding"], tokens, config.dtype)
    x, cache = lax.scan(block, x, layer.by_layer(config, params["layers"]))
    return _next_logits(config, params, lax.dynamic_slice_in_dim(x, last, 1)), cache


def _attend_to_cache(
    config: ModelConfig, position: Array, query: Array, key: Array, value: Array, w: dict[str, Array]
) -> tuple[Array, Cache]:
    keys = lax.dynamic_update_slice_in_dim(w["cached_keys"], key.swapaxes(1, 2), position, axis=2)
    values = lax.dynamic_update_slice_in_dim(w["cached_values"], value.swapaxes(1, 2), position, axis=2)
    grouped = query.reshape(1, config.key_heads, -1, config.head_width)  # [1, G, H/G, K]
    scores = jnp.matmul(grouped, keys.mT, preferred_element_type=jnp.float32) / math.sqrt(config.head_width)
    distance = position - jnp.arange(keys.shape[2])
    visible = distance >= 0
    if config.sliding_window:
        visible &= ~((distance >= config.sliding_window) & w.get("is_windowed", True))
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)).astype(query.dtype)
    return (weights @ values).reshape(query.shape), (keys, values)


def read_token(config: ModelConfig, params: Any, token: Array, position: Array, cache: Cache) -> tuple[Array, Cache]:
    """Returns the logits [V] after `token` at `position`, and the cache with that token in it."""
    keys, values = cache
    cos, sin = _rotations(config, position[None])
    block = functools.partial(layer.block, config, functools.partial(_attend_to_cache, config, position), cos, sin)
    layers = layer.by_layer(config, params["layers"]) | {"cached_keys": keys, "cached_values": values}
    x, cache = lax.scan(block, embed(params["embedding"], token[None], config.dtype), layers)
    return _next_logits(config, params, x), cache
