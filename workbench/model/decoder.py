"""A Llama-style decoder. Shapes are noted as B batch, T time, D width, H heads, K head size, F MLP, V vocabulary."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from workbench.config.model import ModelConfig
from workbench.model.attention.blockwise import RESIDUALS
from workbench.model.attention.forms import attention
from workbench.model.batch import Batch
from workbench.model.folding import TOKENS, fold, unfold
from workbench.model.rope import rotate, rotations
from workbench.model.vocabulary import embed
from workbench.model.weights import project
from workbench.sharding.rules import constrain

Array = jax.Array
Weights = dict[str, Array]
Mix = Callable[[Array, Array, Array, Weights], tuple[Array, Any]]
# Even without remat only products are saved, so that gathered weights are never kept for the backward pass.
_SAVE_PRODUCTS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_saveable, jax.checkpoint_policies.save_only_these_names(RESIDUALS)
)


def _param(value: Array, names: Sequence[str], matrix_axes: tuple | None = None) -> nnx.Param:
    """A parameter with logical axis names and, for Muon, the (reduction, output) axes of its matrices."""
    return nnx.Param(value, out_sharding=tuple(names), matrix_axes=matrix_axes, eager_sharding=False)


def _normal(rngs: nnx.Rngs, shape: Sequence[int], scale: float) -> Array:
    return scale * jax.random.normal(rngs.params(), shape)


def rms_norm(x: Array, scale: Array, eps: float) -> Array:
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
    """Returns what differs between layers, stacked: their weights, and in some models whether they have the window."""
    is_mixed = config.sliding_window and not all(config.windowed)
    return weights | {"is_windowed": np.array(config.windowed)} if is_mixed else weights


def block(config: ModelConfig, mix: Mix, cos: Array, sin: Array, x: Array, w: Weights) -> tuple[Array, Any]:
    """One layer on the folded tokens x [B·T, D]. `mix` is its attention, and may return something to keep."""

    def linear(h: Array, name: str, axes: tuple[str, ...]) -> Array:
        product = project(h, w[name], axes)
        bias = w.get(f"{name}_bias")
        return product if bias is None else product + bias.reshape(-1).astype(product.dtype)

    def by_heads(h: Array, name: str, heads: str) -> Array:
        flat = linear(h, name, ("embed", heads, "head_dim"))
        rows = unfold(flat.reshape(len(flat), -1, config.head_width), cos.shape[1], heads)
        split = constrain(rows, "batch", "context", heads, None)  # [B, T, H, K]
        scale = w.get(f"{name}_norm")
        return split if scale is None else rms_norm(split, scale, config.norm_eps)

    h = rms_norm(x, w["attention_norm"], config.norm_eps)
    query = rotate(by_heads(h, "query", "heads"), cos, sin)
    key = rotate(by_heads(h, "key", "kv_heads"), cos, sin)
    value = by_heads(h, "value", "kv_heads")
    mixed, kept = mix(query, key, value, w)
    mixed = fold(mixed, "heads").reshape(len(x), -1)  # [B·T, H·K]
    x = constrain(x + linear(mixed, "out", ("heads", "head_dim", "embed")), TOKENS, None)

    h = rms_norm(x, w["mlp_norm"], config.norm_eps)
    gate, up = (constrain(linear(h, name, ("embed", "mlp")), TOKENS, "mlp") for name in ("gate", "up"))
    return constrain(x + linear(jax.nn.silu(gate) * up, "down", ("mlp", "embed")), TOKENS, None), kept


class Layers(nnx.Module):
    """The weights of all layers, stacked along their first axis."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        L, D, H, K, F = config.layers, config.width, config.heads, config.head_width, config.mlp_width

        def projection(heads: int, name: str) -> nnx.Param:
            return _param(
                _normal(rngs, (L, D, heads, K), 0.5 * D**-0.5), ("layers", "embed", name, "head_dim"), (1, (2, 3))
            )

        def expansion() -> nnx.Param:
            return _param(_normal(rngs, (L, D, F), 0.5 * D**-0.5), ("layers", "embed", "mlp"), (1, 2))

        self.attention_norm = _param(jnp.ones((L, D)), ("layers", "norm"))
        self.query = projection(H, "heads")
        self.key = projection(config.key_heads, "kv_heads")
        self.value = projection(config.key_heads, "kv_heads")
        # What is added to the residual stream starts smaller the deeper the model is.
        out = _normal(rngs, (L, H, K, D), 0.5 * (2 * L * H * K) ** -0.5)
        self.out = _param(out, ("layers", "heads", "head_dim", "embed"), ((1, 2), 3))
        self.mlp_norm = _param(jnp.ones((L, D)), ("layers", "norm"))
        self.gate = expansion()
        self.up = expansion()
        self.down = _param(_normal(rngs, (L, F, D), 0.5 * (2 * L * F) ** -0.5), ("layers", "mlp", "embed"), (1, 2))
        if config.qk_norm:
            self.query_norm = _param(jnp.ones((L, K)), ("layers", "norm"))
            self.key_norm = _param(jnp.ones((L, K)), ("layers", "norm"))
        if config.qkv_bias:
            self.query_bias = _param(jnp.zeros((L, H, K)), ("layers", "heads", "head_dim"))
            self.key_bias = _param(jnp.zeros((L, config.key_heads, K)), ("layers", "kv_heads", "head_dim"))
            self.value_bias = _param(jnp.zeros((L, config.key_heads, K)), ("layers", "kv_heads", "head_dim"))
        if config.out_bias:
            self.out_bias = _param(jnp.zeros((L, D)), ("layers", "norm"))
        if config.mlp_bias:
            self.gate_bias = _param(jnp.zeros((L, F)), ("layers", "mlp"))
            self.up_bias = _param(jnp.zeros((L, F)), ("layers", "mlp"))
            self.down_bias = _param(jnp.zeros((L, D)), ("layers", "norm"))


class Decoder(nnx.Module):
    """RMSNorm, RoPE, grouped-query attention and SwiGLU. Parameters are float32; compute is `config.dtype`.

    That is Llama. With biases, normed queries and keys, or a sliding window, it is also Qwen2, Qwen3 and Mistral.
    A run uses it as it does a `model.factory`'s module, through `features` and `output_matrix`.
    """

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        self.config = nnx.static(config)
        shape = (config.vocabulary, config.width)
        scale = 0.5 * config.width**-0.5
        self.embedding = _param(_normal(rngs, shape, scale if config.tie_embeddings else 1.0), ("vocab", "embed"))
        self.layers = Layers(config, rngs)
        self.final_norm = _param(jnp.ones(config.width), ("norm",))
        if not config.tie_embeddings:
            self.head = _param(_normal(rngs, shape, scale), ("vocab", "embed"))

    def features(self, batch: Batch) -> Array:
        """Returns the last layer's vectors [B, T, D]."""
        config = self.config
        length = batch.tokens.shape[1]
        positions = batch.positions if batch.is_packed else jnp.arange(length)[None]
        mix = functools.partial(attend_in_row, config, batch.documents if batch.is_packed else None)
        layer = functools.partial(block, config, mix, *rotations(config, positions, length))
        policy = None if config.remat else _SAVE_PRODUCTS
        step = jax.checkpoint(layer, policy=policy, prevent_cse=config.unroll and config.remat)
        weights = nnx.to_pure_dict(nnx.state(self.layers))
        x = embed(self.embedding[...], fold(batch.tokens), config.dtype)
        x, _ = jax.lax.scan(step, x, by_layer(config, weights), unroll=config.unroll)
        return unfold(rms_norm(x, self.final_norm[...], config.norm_eps), length, None)

    def output_matrix(self) -> Array:
        """Returns the table [V, D] whose products with the features are the logits."""
        return (self.embedding if self.config.tie_embeddings else self.head)[...]
