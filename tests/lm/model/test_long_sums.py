"""Sums over tokens are made in float32, even where the model computes in bfloat16."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gradients import on_mesh
from jax.extend.core import subjaxprs

import workbench as wb
from workbench.lm.model.vocabulary import embed
from workbench.sharding.rules import use_rules

BIASES = {"model__qkv_bias": True, "model__out_bias": True, "model__mlp_bias": True}
EXPERTS = {"model__experts": 8, "model__expert_width": 32}


def skewed_tokens(shape, vocabulary=256):
    """By Zipf's law, as in real text. The commonest token is a sixth of all."""
    weights = 1 / np.arange(1, vocabulary + 1)
    return np.random.default_rng(0).choice(vocabulary, shape, p=weights / weights.sum()).astype(np.int32)


@pytest.mark.parametrize("vocabulary", [256, 8192])
@pytest.mark.parametrize("sizes", ["fsdp=1", "data=8", "fsdp=8", "fsdp=2,tensor=4", "data=2,fsdp=2,context=2"])
def test_a_frequent_tokens_gradient_is_the_whole_sum(sizes, vocabulary):
    tokens = skewed_tokens(32768, vocabulary)
    rows_grad = np.random.default_rng(1).uniform(0.5, 1.5, (len(tokens), 16)).astype(jnp.bfloat16)
    expected = np.zeros((vocabulary, 16))
    np.add.at(expected, tokens, rows_grad.astype(np.float64))

    def gradient(table):
        with use_rules(wb.make_mesh(sizes, explicit=False), wb.load_config("tiny").rules):
            return jax.vjp(lambda table: embed(table, jnp.asarray(tokens), "bfloat16"), table)[1](rows_grad)[0]

    assert expected.max() > 3000
    np.testing.assert_allclose(jax.jit(gradient)(np.zeros(expected.shape, np.float32)), expected, rtol=1e-4)


def gradients(sizes, dtype, **overrides):
    """Returns the gradients of a fresh model on 32,768 skewed tokens."""
    sized = {"model__context": 64, "train__batch_size": 512, "model__layers": 2, "model__dtype": dtype}
    model, *_ = on_mesh(sizes, **sized, **overrides)
    tokens = skewed_tokens((512, 65))
    rows = model.rows.place(lambda numbers: np.where(numbers[..., None] >= 0, tokens[numbers], -1))
    return model, model.init(), rows


@pytest.mark.parametrize(
    "sizes, overrides",
    [
        ("fsdp=1", BIASES),
        ("data=8", BIASES | {"model__tie_embeddings": True}),
        ("fsdp=2,tensor=2", {"train__microbatches": 4}),
        ("expert=8", EXPERTS),
        ("stage=2,fsdp=2", BIASES | {"train__microbatches": 4}),
    ],
)
@pytest.mark.thorough
def test_gradients_in_bfloat16_are_those_in_float64_within_its_rounding(sizes, overrides):
    model, state, rows = gradients(sizes, "bfloat16", **overrides)
    found = jax.device_get(jax.jit(model.gradients)(state, rows).grads)
    exact, _, rows = gradients("fsdp=1", "float32", **overrides)
    with jax.enable_x64():
        exact.abstract = type(exact.abstract)(exact.config.model.model_copy(update={"dtype": "float64"}))
        params = jax.tree.map(lambda x: np.asarray(x, np.float64), state.params)
        batch = exact._as_batch(jax.tree.map(lambda x: np.asarray(x).reshape(-1, x.shape[-1]), rows))
        wide = dataclasses.replace(jax.device_get(state), params=params)
        summed = jax.jit(exact._differentiate)(wide, wide.buffers, batch, wide.key).grads
        expected = jax.tree.map(lambda x: np.asarray(x) / (512 * 64), summed)
    errors = jax.tree.map(lambda x, y: float(np.linalg.norm(x - y) / np.linalg.norm(y)), found, expected)
    errors["layers"].pop("key_bias", None)  # softmax ignores most of it, so its gradient is little but rounding
    assert expected["embedding"].dtype == np.float64 and max(jax.tree.leaves(errors)) < 0.04, errors


def narrow_sums(jaxpr):
    """Yields each reduction and scatter that may add many terms in 16 bits. Products accumulate in float32."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in ("reduce_sum", "cumsum", "scatter-add") and equation.outvars[0].aval.dtype.itemsize == 2:
            source = equation.invars[-1].aval
            axes = equation.params.get("axes", [equation.params.get("axis", 0)])
            if math.prod(source.shape[axis] for axis in axes) > 16:
                yield f"{name} of {source}"
    for inner in subjaxprs(jaxpr):
        yield from narrow_sums(inner)


@pytest.mark.parametrize(
    "sizes, overrides",
    [
        ("fsdp=1", BIASES | {"model__qk_norm": True}),
        ("data=2,fsdp=2,tensor=2", BIASES | {"model__layers": 8, "model__context": 4096}),
        ("fsdp=2,expert=4", EXPERTS | {"model__capacity": 1.0}),
        ("stage=2,context=2", {"train__microbatches": 2}),
        ("fsdp=2", {"model__lora": {"rank": 4}}),
    ],
)
def test_no_long_sum_is_written_in_16_bits(sizes, overrides):
    model, state, tokens = on_mesh(sizes, model__dtype="bfloat16", **overrides)
    rows = model.rows.place(lambda numbers: np.where(numbers[..., None] >= 0, tokens[numbers], -1))
    assert list(narrow_sums(jax.make_jaxpr(model.gradients)(state, rows).jaxpr)) == []
