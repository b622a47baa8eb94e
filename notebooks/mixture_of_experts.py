"""A small mixture-of-experts language model, for 08_your_own_model.ipynb. It is not part of the library."""

import jax
import jax.numpy as jnp
from flax import nnx

import workbench as wb


def linear(inputs: int, outputs: int, names: tuple[str, str | None], rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, kernel_metadata={"out_sharding": names}, rngs=rngs)


class Experts(nnx.Module):
    """Each token is a blend of its two best experts. All experts see all tokens, so none is ever dropped."""

    def __init__(self, width: int, hidden: int, count: int, rngs: nnx.Rngs):
        draw = nnx.initializers.lecun_normal(batch_axis=0)
        # A matrix goes to Muon, and so does a stack of them along "expert". `matrix_axes=None` opts out.
        self.router = nnx.Param(0.1 * jax.random.normal(rngs.params(), (width, count)), matrix_axes=None)
        self.up = nnx.Param(draw(rngs.params(), (count, width, hidden)), out_sharding=("expert", "embed", "mlp"))
        self.down = nnx.Param(draw(rngs.params(), (count, hidden, width)), out_sharding=("expert", "mlp", "embed"))

    def __call__(self, x: jax.Array) -> jax.Array:
        scores = x @ self.router[...]
        runner_up = jax.lax.top_k(scores, 2)[0][..., -1:]
        weights = jax.nn.softmax(scores, where=scores >= runner_up)
        hidden = wb.constrain(jnp.einsum("btd,edf->btef", x, self.up[...]), "batch", None, "expert", "mlp")
        return jnp.einsum("btef,efd->btd", jax.nn.gelu(hidden) * weights[..., None], self.down[...])


class Block(nnx.Module):
    def __init__(self, config, rngs: nnx.Rngs):
        width, self.heads = config.width, config.heads
        self.attention_norm, self.expert_norm = nnx.RMSNorm(width, rngs=rngs), nnx.RMSNorm(width, rngs=rngs)
        # One fused leaf, which Muon treats as three matrices.
        self.qkv = linear(width, 3 * width, ("embed", None), rngs)
        self.qkv.kernel.set_metadata(matrix_axes=wb.MatrixAxes(0, 1, splits=3))
        self.out = linear(width, width, ("heads", "embed"), rngs)
        self.experts = Experts(width, config.mlp_width, config.options.get("experts", 4), rngs)
        self.dropout = nnx.Dropout(config.options.get("dropout", 0.0), rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        heads = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3 * self.heads, -1)
        mixed = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x = wb.constrain(x + self.out(mixed.reshape(x.shape)), "batch", None, None)
        return wb.constrain(x + self.dropout(self.experts(self.expert_norm(x))), "batch", None, None)


class MixtureOfExperts(nnx.Module):
    def __init__(self, config, rngs: nnx.Rngs):
        names = {"out_sharding": ("vocab", "embed")}
        self.embed = nnx.Embed(config.vocabulary, config.width, embedding_metadata=names, rngs=rngs)
        self.position = nnx.Param(jnp.zeros((config.context, config.width)), matrix_axes=None)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.norm = nnx.RMSNorm(config.width, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        table = wb.constrain(self.embed.embedding[...], "vocab", None)  # gathered, so that activations stay put
        x = wb.constrain(table[tokens] + self.position[: tokens.shape[1]], "batch", None, None)
        for block in self.blocks:
            x = block(x)
        return self.norm(x) @ table.T


def build(config, rngs: nnx.Rngs) -> nnx.Module:
    """The factory: it takes the config's `model` section, and returns a module from tokens to logits."""
    return MixtureOfExperts(config, rngs)
