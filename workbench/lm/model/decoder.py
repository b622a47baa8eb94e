"""A Llama-style decoder. Shapes are noted as B batch, T time, D width, H heads, K head size, F MLP, V vocabulary."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from workbench.lm.model import lora
from workbench.lm.model.batch import Batch
from workbench.lm.model.config import ModelConfig
from workbench.lm.model.experts import mixture
from workbench.lm.model.folding import fold, split_further, unfold
from workbench.lm.model.layer import AXES, by_layer, normed
from workbench.lm.model.stack import run_layers
from workbench.lm.model.vocabulary import embed

Array = jax.Array


def _param(value: Array, names: Sequence[str | None], matrix_axes: tuple | None = None) -> nnx.Param:
    """A parameter with logical axis names and, for Muon, the (reduction, output) axes of its matrices."""
    return nnx.Param(value, out_sharding=tuple(names), matrix_axes=matrix_axes, eager_sharding=False)


def _normal(rngs: nnx.Rngs, shape: Sequence[int], scale: float) -> Array:
    return scale * jax.random.normal(rngs.params(), shape)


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
        if config.experts:
            self._add_experts(config, rngs)
        else:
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

    def add_factors(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        """As in PEFT, the first factor is uniform within ±1/√inputs, and the second is zero."""
        assert config.lora
        for target in config.lora_targets:
            L, *sides = getattr(self, target).shape
            count = lora.input_dims(target)
            bound = math.prod(sides[:count]) ** -0.5
            a = jax.random.uniform(rngs.params(), (L, *sides[:count], config.lora.rank), minval=-bound, maxval=bound)
            b = jnp.zeros((L, config.lora.rank, *sides[count:]))
            for name, factor, inputs in ((f"{target}_a", a, count), (f"{target}_b", b, 1)):
                axes = tuple(range(1, 1 + inputs)), tuple(range(1 + inputs, factor.ndim))
                setattr(self, name, _param(factor, ("layers", *AXES[name]), axes))

    def _add_experts(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        assert config.experts
        L, E, D, F = config.layers, config.experts, config.width, config.hidden_width

        def stack(name: str, shape: tuple[int, int], scale: float) -> nnx.Param:
            return _param(_normal(rngs, (L, E, *shape), scale), ("layers", *mixture.AXES[name]), (2, 3))

        self.router = _param(_normal(rngs, (L, D, E), 0.5 * D**-0.5), ("layers", *mixture.AXES["router"]))
        self.expert_gate = stack("expert_gate", (D, F), 0.5 * D**-0.5)
        self.expert_up = stack("expert_up", (D, F), 0.5 * D**-0.5)
        self.expert_down = stack("expert_down", (F, D), 0.5 * (2 * L * F) ** -0.5)


class Decoder(nnx.Module):
    """RMSNorm, RoPE, grouped-query attention and SwiGLU. Parameters are float32; compute is `config.dtype`.

    That is Llama. With biases, normed queries and keys, or a sliding window, it is also Qwen2, Qwen3 and Mistral, and
    with experts, Mixtral and Qwen3-MoE. A run uses it as it does a `model.factory`'s module, through
    `features` and `output_matrix`.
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
        if config.lora:
            self.layers.add_factors(config, rngs)

    def features(self, batch: Batch) -> Array | tuple[Array, Array]:
        """Returns the last layer's vectors [B, T, D], and with experts each token's balance loss."""
        config = self.config
        rows, length = batch.tokens.shape
        weights = by_layer(config, nnx.to_pure_dict(nnx.state(self.layers)))
        x = split_further(embed(self.embedding[...], fold(batch.tokens), config.dtype))
        usage = mixture.Usage.none(config, rows) if config.experts else None
        x, usage = run_layers(config, (x, usage), weights, batch)
        features = unfold(normed(config, x, self.final_norm[...]), length, None)
        if not config.experts:
            return features
        balance_loss, means = mixture.summarize(config, usage, batch.scored)
        for name, value in means.items():
            setattr(self, name, nnx.Intermediate(value))
        return features, balance_loss

    def output_matrix(self) -> Array:
        """Returns the table [V, D] whose products with the features are the logits."""
        return (self.embedding if self.config.tie_embeddings else self.head)[...]
