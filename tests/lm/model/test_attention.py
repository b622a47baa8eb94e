"""`wb.attention` and its kernels, against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import workbench as wb
from workbench.lm.model.attention import blockwise, forms, fused
from workbench.sharding.rules import use_rules


def draw(length, width=8):
    """A query, a key, a value and the output's cotangent."""
    rng = np.random.default_rng(length)
    return [rng.normal(size=(2, heads, length, width)).astype(np.float32) for heads in (4, 2, 2, 4)]


def in_float64(query, key, value, cotangent, window, documents):
    """Returns attention's output and its three gradients."""
    query, key, value = query.astype(float), key.astype(float).repeat(2, 1), value.astype(float).repeat(2, 1)
    distance = np.subtract.outer(*[np.arange(query.shape[2])] * 2)
    scale = query.shape[-1] ** -0.5
    weights = np.exp(scale * query @ key.mT) * ((distance >= 0) & (distance < (window or np.inf)))
    if documents is not None:
        weights *= documents[:, None, :, None] == documents[:, None, None, :]
    weights /= weights.sum(-1, keepdims=True)
    spread = cotangent @ value.mT
    scores_grad = scale * weights * (spread - (weights * spread).sum(-1, keepdims=True))
    shared = [grad[:, ::2] + grad[:, 1::2] for grad in (scores_grad.mT @ query, weights.mT @ cotangent)]
    return weights @ value, scores_grad @ key, *shared


def assert_is_attention(kernel, length, window, width=8, is_packed=False):
    documents = np.random.default_rng(1).binomial(1, 4 / length, (2, length)).cumsum(1) if is_packed else None

    @jax.jit
    def both_ways(query, key, value, cotangent):
        output, backward = jax.vjp(lambda *arrays: kernel(*arrays, window, documents), query, key, value)
        return output, *backward(cotangent)

    arrays = draw(length, width)
    for actual, expected in zip(both_ways(*arrays), in_float64(*arrays, window, documents), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("length, block, window", [(32, 8, None), (29, 8, 9), (24, 8, 1), (40, 8, 18)])
def test_blockwise_attention_and_its_gradients(length, block, window):
    assert_is_attention(functools.partial(blockwise.attend, block=block), length, window)


def test_exactly_the_blocks_that_hold_a_visible_score_are_visited():
    rng = np.random.default_rng(0)
    for _ in range(200):
        block, blocks, window = rng.integers(1, 7), rng.integers(1, 7), rng.integers(30) or None
        distance = np.subtract.outer(*[np.arange(block * blocks)] * 2)
        visible = (distance >= 0) & (distance < (window or np.inf))
        expected = np.argwhere(visible.reshape(blocks, block, blocks, block).any((1, 3))) * block
        assert sorted(blockwise.visible_pairs(block * blocks, block, window).tolist()) == expected.tolist()


@pytest.mark.thorough
@pytest.mark.parametrize("window", [None, 100])
def test_the_tpus_kernel_in_jaxs_interpreter(window):
    assert_is_attention(
        functools.partial(fused.splash, interpret=True), 384, window, width=128, is_packed=window is None
    )


def time_first(query, key, value, window, documents):
    return wb.attention(*(x.swapaxes(1, 2) for x in (query, key, value)), documents, window).swapaxes(1, 2)


@pytest.mark.parametrize("form, length, window", [("plain", 24, 7), ("blockwise", 520, None)])
@pytest.mark.parametrize("sizes", ["data=1", "data=2,context=2,tensor=2"])
def test_a_token_sees_only_its_document(form, length, window, sizes):
    rules = wb.load_config("tiny").rules
    with use_rules(wb.make_mesh(sizes, explicit=False), rules), forms.use_form(form):
        assert_is_attention(time_first, length, window, is_packed=True)


def test_it_works_outside_a_run():
    assert_is_attention(time_first, 16, 99)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"query": jnp.zeros((2, 8, 32))}, "rows, time, heads, head size"),
        ({"key": jnp.zeros((2, 8, 3, 4)), "value": jnp.zeros((2, 8, 3, 4))}, "fewer heads that divide"),
        ({"documents": np.zeros(8)}, "documents"),
        ({"window": 0}, "window"),
    ],
)
def test_wrong_arguments_are_named(changes, message):
    good = dict.fromkeys(["query", "key", "value"], jnp.zeros((2, 8, 4, 4)))
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.attention(**good | changes)
