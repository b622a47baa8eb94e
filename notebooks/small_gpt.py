"""A GPT with learned positions. Its `features` get fused attention, the loss in chunks and the `context` axis."""

import jax
from flax import nnx

import workbench as wb


def matrix(rngs, shape, *names):
    return nnx.Param(0.02 * jax.random.normal(rngs.params(), shape), out_sharding=names)


class GPT(nnx.Module):
    def __init__(self, config, rngs):
        layers, width = config.layers, config.width
        self.heads = config.heads
        self.words = matrix(rngs, (config.vocabulary, width), "vocab", "embed")
        self.places = matrix(rngs, (config.context, width), "vocab", "embed")
        self.qkv = matrix(rngs, (layers, width, 3 * width), "layers", "embed", "heads")
        self.out = matrix(rngs, (layers, width, width), "layers", "heads", "embed")
        self.up = matrix(rngs, (layers, width, config.mlp_width), "layers", "embed", "mlp")
        self.down = matrix(rngs, (layers, config.mlp_width, width), "layers", "mlp", "embed")

    def features(self, batch):
        x = self.words[batch.tokens] + self.places[batch.positions]
        for layer in range(len(self.qkv)):
            x = wb.constrain(x, "batch", "context", None)
            qkv = (jax.nn.standardize(x) @ self.qkv[layer]).reshape(*x.shape[:2], self.heads, 3, -1)
            mixed = wb.attention(*jax.numpy.unstack(qkv, axis=3), batch.documents)
            x += mixed.reshape(x.shape) @ self.out[layer]
            x += jax.nn.gelu(jax.nn.standardize(x) @ self.up[layer]) @ self.down[layer]
            self.sow(nnx.Intermediate, "size", x.std())
        return jax.nn.standardize(x)

    def output_matrix(self):
        return self.words
