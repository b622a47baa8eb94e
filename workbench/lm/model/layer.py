"""One layer of the decoder. Shapes are noted as B batch, T time, D width, H heads, K head size."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from workbench.lm.model.attention.forms import attention
from workbench.lm.model.config import PEFT_NAMES, ModelConfig
from workbench.lm.model.experts import mixture
from workbench.lm.model.folding import TOKENS, fold, split_further, unfold
from workbench.lm.model.lora import input_dims
from workbench.lm.model.rope import rotate
from workbench.lm.model.weights import Copies, Names, project
from workbench.sharding.rules import constrain

Array = jax.Array
Weights = dict[str, Any]  # arrays, or `Copies` of them
Mix = Callable[[Array, Array, Array, Weights], tuple[Array, Any]]

# The weights that are gathered before use, with their logical names.
AXES: dict[str, Names] = {
    "attention_norm": ("norm",),
    "query": ("embed", "heads", "head_dim"),
    "key": ("embed", "kv_heads", "head_dim"),
    "value": ("embed", "kv_heads", "head_dim"),
    "out": ("heads", "head_dim", "embed"),
    "mlp_norm": ("norm",),
    "gate": ("embed", "mlp"),
    "up": ("embed", "mlp"),
    "down": ("mlp", "embed"),
    **mixture.AXES,
}
for _target in PEFT_NAMES:
    AXES[f"{_target}_a"] = (*AXES[_target][: input_dims(_target)], None)
    AXES[f"{_target}_b"] = (None, *AXES[_target][input_dims(_target) :])


def rms_norm(x: Array, scale: Array | Copies, eps: float) -> Array:
    if isinstance(scale, Copies):
        return rms_norm(x.reshape(len(scale.each), -1, x.shape[-1]), scale.each[:, None], eps).reshape(x.shape)
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps) * scale).astype(x.dtype)


def attend_in_row(
    config: ModelConfig, documents: Array | None, query: Array, key: Array, value: Array, w: Weights
) -> tuple[Array, None]:
    windowed = functools.partial(attention, documents=documents, window=config.sliding_window)
    if "is_windowed" not in w:
        return windowed(query, key, value), None
    unlimited = functools.partial(attention, documents=documents)
    return jax.lax.cond(w["is_windowed"], windowed, unlimited, query, key, value), None


def by_layer(config: ModelConfig, weights: Weights) -> dict[str, Any]:
    """Returns what differs between layers, stacked: their weights, and what some models must know of each."""
    if config.sliding_window and not all(config.windowed):
        weights = weights | {"is_windowed": np.array(config.windowed)}
    return weights | {"is_layer": np.eye(config.layers, dtype=bool)} if config.experts else weights


def normed(config: ModelConfig, x: Array, scale: Array | Copies) -> Array:
    return constrain(split_further(rms_norm(x, scale, config.norm_eps)), TOKENS, None)


def _linear(config: ModelConfig, h: Array, w: Weights, name: str) -> Array:
    product = project(h, w[name], AXES[name])
    if config.lora and name in config.lora_targets:
        narrow = config.lora.scale * project(h, w[f"{name}_a"], AXES[f"{name}_a"])
        product += project(narrow, w[f"{name}_b"], AXES[f"{name}_b"])
    bias = w.get(f"{name}_bias")
    if bias is None:
        return product
    return (product + bias.reshape(-1)).astype(product.dtype)  # in float32, as the sum of its gradient then is


def _added(x: Array, more: Array) -> Array:
    return split_further(x + split_further(more))


def _with_attention(config: ModelConfig, mix: Mix, cos: Array, sin: Array, x: Array, w: Weights) -> tuple[Array, Any]:
    def by_heads(h: Array, name: str, heads: str) -> Array:
        flat = _linear(config, h, w, name)
        rows = unfold(flat.reshape(len(flat), -1, config.head_width), cos.shape[1], heads)
        split = constrain(rows, "batch", "context", heads, None)  # [B, T, H, K]
        scale = w.get(f"{name}_norm")
        return split if scale is None else rms_norm(split, scale, config.norm_eps)

    h = normed(config, x, w["attention_norm"])
    query = rotate(by_heads(h, "query", "heads"), cos, sin)
    key = rotate(by_heads(h, "key", "kv_heads"), cos, sin)
    value = by_heads(h, "value", "kv_heads")
    mixed, kept = mix(query, key, value, w)
    mixed = fold(mixed, "heads").reshape(len(x), -1)  # [B·T, H·K]
    return _added(x, _linear(config, mixed, w, "out")), kept


def block(config: ModelConfig, mix: Mix, cos: Array, sin: Array, x: Array, w: Weights) -> tuple[Array, Any]:
    """One layer on the folded tokens x [B·T, D]. `mix` is its attention, and may return something to keep.

    Here experts have no capacity, and their use is not counted.
    """
    x, kept = _with_attention(config, mix, cos, sin, x, w)
    h = normed(config, x, w["mlp_norm"])
    if config.experts:
        _, choices, gates = mixture.route(config, h, w["router"])
        return _added(x, mixture.blend(config, h, choices, gates, w)), kept
    gate, up = (constrain(_linear(config, h, w, name), TOKENS, "mlp") for name in ("gate", "up"))
    return _added(x, _linear(config, jax.nn.silu(gate) * up, w, "down")), kept


def training_block(config: ModelConfig, stream: tuple[Array, Any], w: Weights, shared: tuple) -> tuple[Array, Any]:
    """`stream` has x and the experts' `Usage`. `shared` has the documents, the rotations, and what experts count."""
    x, usage = stream
    documents, cos, sin, counted = shared
    mix = functools.partial(attend_in_row, config, documents)
    if not config.experts:
        return block(config, mix, cos, sin, x, w)[0], usage
    x, _ = _with_attention(config, mix, cos, sin, x, w)
    answers, usage = mixture.mix(config, normed(config, x, w["mlp_norm"]), w, counted, usage)
    return _added(x, answers), usage
