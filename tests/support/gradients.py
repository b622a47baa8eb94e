"""The built-in decoder's loss and gradients, for the same random weights and tokens on any mesh."""

import dataclasses
import functools

import jax
import numpy as np

import workbench as wb
from workbench.lm.language_model import LanguageModel


def on_mesh(sizes, **overrides):
    """Returns the model, a state and the tokens. Write `model__layers` for `model.layers`."""
    dotted = {key.replace("__", "."): value for key, value in overrides.items()}
    model = LanguageModel(
        wb.load_config("tiny", {"optimizer.name": "adamw"} | dotted), wb.make_mesh(sizes, explicit=False)
    )
    rng = np.random.default_rng(0)
    tokens = rng.integers(256, size=(model.config.train.batch_size, model.config.model.context + 1), dtype=np.int32)
    params = jax.tree.map(lambda x: 0.2 * rng.standard_normal(x.shape, "float32"), model.state.params)
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), model.state)
    return model, dataclasses.replace(zeros, params=params), tokens


@functools.cache
def gradients(sizes, **overrides):
    model, state, tokens = on_mesh(sizes, **overrides)
    rows = model.rows.place(lambda numbers: np.where(numbers[..., None] >= 0, tokens[numbers], -1))
    return jax.device_get(jax.jit(model.gradients)(jax.device_put(state, model.shardings), rows))


def assert_close(found, expected):
    def compare(x, y):
        np.testing.assert_allclose(x, y, atol=1e-4 * np.abs(y).max() + 1e-9)

    jax.tree.map(compare, found, expected)
