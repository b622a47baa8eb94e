"""A GPT with learned positions. Its `features` get fused attention, the loss in chunks and the `context` axis."""

import jax
from flax import nnx

import workbench as wb


def matrix(rngs, shape, *names):
    return nnx.Param(0.02 * jax.random.normal(rngs.params(), shape), out_sharding=names)


class GPT(nnx.Module):
    def __init__(self, config, rngs):
        layers, width = config.layers, config.width
        self.heads, self.dtype, self.remat = config.heads, config.dtype, config.remat
        self.words = matrix(rngs, (config.vocabulary, width), "vocab", "embed")
        self.places = matrix(rngs, (config.context, width), "vocab", "embed")
        self.qkv = matrix(rngs, (layers, width, 3 * width), "layers", "embed", "heads")
        self.out = matrix(rngs, (layers, width, width), "layers", "heads", "embed")
        self.up = matrix(rngs, (layers, width, config.mlp_width), "layers", "embed", "mlp")
        self.down = matrix(rngs, (layers, config.mlp_width, width), "layers", "mlp", "embed")

    def features(self, batch):
        def layer(x, weights):
            qkv, out, up, down = (weight.astype(x.dtype) for weight in weights)
            x = wb.constrain(x, "batch", "context", None)
            by_head = (jax.nn.standardize(x) @ qkv).reshape(*x.shape[:2], self.heads, 3, -1)
            x += wb.attention(*jax.numpy.unstack(by_head, axis=3), batch.documents).reshape(x.shape) @ out
            return x + jax.nn.gelu(jax.nn.standardize(x) @ up) @ down, None

        # Each device looks its own tokens up in whole rows. Otherwise XLA would gather the batch, and split it again.
        words, places = (wb.constrain(table[...], "vocab", None) for table in (self.words, self.places))
        x = wb.constrain(words[batch.tokens] + places[batch.positions], "batch", "context", None).astype(self.dtype)
        stacks = [stack[...] for stack in (self.qkv, self.out, self.up, self.down)]
        x, _ = jax.lax.scan(jax.checkpoint(layer) if self.remat else layer, x, stacks)
        return jax.nn.standardize(x)

    def output_matrix(self):
        return self.words
