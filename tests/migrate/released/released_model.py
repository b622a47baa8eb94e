"""The model of a stored run. It has dropout, a buffer and a loss of its own, so that all three stay pinned."""

import jax.numpy as jnp
from flax import nnx


class Model(nnx.Module):
    def __init__(self, config, rngs):
        self.embed = nnx.Embed(config.vocabulary, config.width, rngs=rngs)
        self.hidden = nnx.Linear(config.width, config.mlp_width, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(config.mlp_width, config.vocabulary, rngs=rngs)
        self.calls = nnx.BatchStat(jnp.zeros(()))

    def __call__(self, tokens):
        self.calls[...] += 1
        hidden = self.dropout(jnp.tanh(self.hidden(self.embed(tokens))))
        return self.head(hidden), 0.5 * jnp.square(hidden).mean(-1)


def build(config, rngs):
    return Model(config, rngs)
