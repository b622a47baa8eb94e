"""The rules of the `speedrun` config. benchmarks/speedrun.py checks the loss that it reaches."""

import jax
import numpy as np
import pytest
from helpers import assert_same_losses

import workbench as wb
from workbench.lm.model.abstract import AbstractModel

SMALL = {"model.layers": 1, "model.width": 24, "model.heads": 2, "model.mlp_width": 48}


def test_it_keeps_to_the_budget_and_is_measured_as_shakespeare_is():
    speedrun, shakespeare = wb.load_config("speedrun"), wb.load_config("shakespeare")
    row = speedrun.model.context + 1  # a row's last token is only a target, but it is learned from too
    assert speedrun.train.steps * speedrun.train.batch_size * row <= 160_000
    assert speedrun.data == shakespeare.data
    assert speedrun.model.context == shakespeare.model.context == 64
    assert speedrun.train.eval_tokens is shakespeare.train.eval_tokens is None
    assert list(speedrun.hooks()) == ["model.factory"]


def test_a_token_changes_no_earlier_logits_and_no_other_row():
    config = wb.load_config("speedrun", SMALL | {"model.layers": 2, "model.vocab_size": 65}).model
    abstract, random = AbstractModel(config), np.random.default_rng(0)
    # Fresh weights would hide a leak, since the convolutions, the pairs and the output projections start at zero.
    params = jax.tree.map(lambda x: random.normal(0, 0.3, x.shape).astype(x.dtype), abstract.params)
    logits = jax.jit(lambda params, tokens: abstract.apply(params, abstract.buffers, wb.Batch.of(tokens)).values)
    tokens = random.integers(65, size=(2, config.context), dtype=np.int32)
    before = np.asarray(logits(params, tokens))
    for position in range(config.context):
        changed = tokens.copy()
        changed[0, position] = (tokens[0, position] + 1) % 65
        moved = (np.asarray(logits(params, changed)) != before).any(axis=-1)
        assert not moved[0, :position].any()
        assert moved[0, position:].all()
        assert not moved[1].any()


@pytest.mark.thorough
def test_it_trains_alike_on_one_and_three_devices_from_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    default_corpus = {"data.url": None, "data.sha256": None}
    short = {"train.steps": 6, "train.eval_tokens": 256, "optimizer.warmup_steps": 1}
    config = wb.load_config("speedrun", SMALL | default_corpus | short)
    whole, split = wb.Run.create("whole", config), wb.Run.create("split", config)
    whole.train(devices=1, progress=False)
    split.train(mesh="fsdp=3", devices=3, progress=False)
    assert "pairs (vocab, embed): f32[4096, 24@fsdp]" in repr(split.layout())
    assert whole.metrics().loss.iloc[-1] < whole.metrics().loss.iloc[0]
    assert_same_losses(split, whole)
