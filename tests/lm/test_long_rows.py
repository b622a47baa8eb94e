"""The chunked loss, the `context` axis and the key-value cache."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_losses, needs_gpu_compiler, uninterrupted

import workbench as wb
from workbench.lm import losses, sampling
from workbench.lm.language_model import LanguageModel

WHOLE = {"model.attention": "plain", "train.whole_logits": True}
VARIANTS = {
    "model.qkv_bias": True, "model.qk_norm": True, "model.tie_embeddings": True,
    "model.sliding_window": 5, "model.sliding_layers": [1],
}  # fmt: skip


def z_loss(logits, targets):
    total = jax.nn.logsumexp(logits, -1)
    return total - jnp.take_along_axis(logits, targets[..., None], -1)[..., 0] + 0.1 * total**2


def loss_and_gradients(mesh, overrides):
    config = wb.load_config("tiny", {"train.batch_size": 3, "optimizer.name": "adamw"} | overrides)
    model = LanguageModel(config, wb.make_mesh(mesh, explicit=False))
    rng = np.random.default_rng(0)
    tokens = rng.integers(256, size=(3, 33), dtype=np.int32)
    tokens[2, 20:] = -1
    rows = model.rows.place(lambda numbers: np.where(numbers[..., None] >= 0, tokens[numbers], -1))
    state = jax.tree.map(lambda x: jax.device_put(rng.normal(0, 0.2, x.shape).astype(x.dtype), x.sharding), model.state)
    evaluate = model.summed_cross_entropy
    return jax.jit(lambda *arguments: (model.gradients(*arguments)[:2], evaluate(*arguments)))(state, rows)


@pytest.mark.parametrize(
    "mesh, overrides",
    [
        ("fsdp=2,context=2,tensor=2", {"train.loss": f"{__name__}:z_loss"}),
        pytest.param("context=8", {"model.remat": True}, marks=pytest.mark.thorough),  # 6 heads, and 2 for keys
        pytest.param("data=2,context=4", VARIANTS | {"model.heads": 8}, marks=pytest.mark.thorough),
        pytest.param("context=2,tensor=3", {"train.microbatches": 2}, marks=pytest.mark.thorough),
    ],
)
def test_a_split_row_in_blocks_and_chunks_has_the_whole_rows_loss_and_gradients(mesh, overrides, monkeypatch):
    monkeypatch.setattr(losses, "chunk_size", lambda _: 7)
    monkeypatch.setattr("workbench.lm.model.attention.forms.block_size", lambda *_: 12)
    actual = loss_and_gradients(mesh, overrides | {"model.attention": "blockwise"})
    expected = loss_and_gradients("data=1", overrides | WHOLE)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6), actual, expected)


@pytest.mark.thorough
def test_a_run_moves_on_to_the_context_axis_and_off_it(tmp_path):
    run = uninterrupted().fork(tmp_path, step=20)
    run.train(until=30, mesh="fsdp=2,context=4", progress=False)
    assert "(fsdp,context)" in repr(run.layout())
    run.train(until=40, devices=1, progress=False)
    assert_same_losses(run, uninterrupted())
    assert "context" not in str(run.config.placement.rules)


def test_a_row_that_does_not_divide_is_refused():
    with pytest.raises(wb.WorkbenchError, match=r"3 ways.*model.context \(32\)"):
        wb.train_step("tiny", "context=3")


def audit(mesh, context, **overrides):
    sizes = {"model.context": context, "train.batch_size": 1, "optimizer.name": "adamw"}
    return wb.audit(*wb.train_step(wb.load_config("tiny", sizes | overrides), mesh))


def test_heads_travel_by_all_to_all_once_each_way():
    report = audit("context=2", 1024)
    swaps = [c for c in report.collectives if c.kind == "all-to-all"]
    layers, own_tokens, heads, head_width = 2, 512, 6 + 2 + 2 + 6, 8
    assert sum(c.total_bytes for c in swaps) == 2 * layers * own_tokens * heads * head_width * 4 / 2
    assert {c.axes for c in swaps} == {("context",)} and report.attention == ("blockwise",)


@pytest.mark.thorough
@pytest.mark.parametrize("remat", [False, True])
def test_memory_is_linear_in_the_row_and_masked_blocks_cost_nothing(remat):
    short, long = (audit("data=1", context, **{"model.remat": remat}) for context in (2048, 16384))
    assert long.temporary_bytes < 8 * short.temporary_bytes
    if not remat:
        plain = audit("data=1", 16384, **WHOLE)
        assert plain.attention == ("plain",) and long.flops < 0.7 * plain.flops


@needs_gpu_compiler
@pytest.mark.thorough
def test_no_array_has_a_whole_rows_scores_or_logits_on_h100s():
    sizes = {"model.context": 12288, "model.vocab_size": 5120, "model.dtype": "bfloat16", "train.batch_size": 2}
    config = wb.load_config("tiny", sizes | {"optimizer.name": "adamw"})
    step, state, batch = wb.train_step(config, wb.make_mesh("fsdp=2,context=2", hardware="h100"))
    text = step.lower(state, batch).compile().as_text()
    sizes = {np.prod([int(side) for side in shape.split(",")]) for shape in re.findall(r"f\d+\[([\d,]+)\]", text)}
    assert max(sizes) < 12288 // 2 * 5120 // 8 and "attention_blockwise" in text


@pytest.mark.parametrize(
    "mesh, overrides", [("data=1", {}), pytest.param("context=2,tensor=2", VARIANTS, marks=pytest.mark.thorough)]
)
def test_the_cache_gives_the_logits_and_tokens_of_rereading(mesh, overrides):
    model = LanguageModel(wb.load_config("tiny", overrides), wb.make_mesh(mesh, explicit=False))
    state = model.init()
    cached, reread = (reading(model, state, 32) for reading in (sampling.caching, sampling.rereading))

    def compared(tokens):
        logits = reread(tokens)
        np.testing.assert_allclose(cached(tokens), logits, atol=1e-5)
        return logits

    expected = sampling.draw(compared, [1, 2, 3], 35, 0.8, 0, 256)  # past the context, where the window slides
    assert sampling.sample(model, state, [1, 2, 3], 35, 0.8, 0, 256) == expected


def test_the_position_table_of_a_sample_does_not_depend_on_its_length():
    scaling = {"rope_type": "longrope", "factor": 2, "original_max_position_embeddings": 12}
    factors = {"short_factor": [1] * 4, "long_factor": [9] * 4}
    config = wb.load_config("tiny", {"model.head_dim": 8, "model.rope_scaling": scaling | factors})
    model = LanguageModel(config, wb.make_mesh("data=1", explicit=False))
    state = jax.tree.map(lambda x: x * 5, model.init())
    prompt = [7, 8, 9, 10]
    whole_row = model.logits(state, np.array([prompt + [0] * 28]))[0, 3]
    for length in (8, 20):
        np.testing.assert_allclose(sampling.caching(model, state, length)(prompt), whole_row, atol=1e-4)
