"""A model of the user's on the interface of `features`, which gets all that the built-in one does."""

import jax
import numpy as np
import pytest
from helpers import ROOT, assert_same_losses

import workbench as wb
from workbench.lm.language_model import LanguageModel

GPT = {"model.factory": f"{ROOT}/notebooks/small_gpt.py:GPT"}
LONG_ROW = GPT | {"model.context": 16_384, "model.vocab_size": 32_768, "train.batch_size": 1}


@pytest.mark.thorough
def test_a_long_row_needs_little_memory_and_is_estimated():
    config = wb.load_config("tiny", LONG_ROW)
    report = wb.audit(*wb.train_step(config, "context=2"))
    assert report.attention == ("blockwise",)
    assert report.peak_bytes < 2**29
    estimate = wb.estimate(config, "context=2", "cpu")
    assert estimate.peak_bytes == pytest.approx(report.peak_bytes, rel=0.3)
    assert "model.factory" in repr(estimate)
    assert "context=2" in set(wb.rank_meshes(config, 2).mesh)


@pytest.mark.soak
def test_a_long_row_trains(tmp_path):
    run = wb.Run.create(tmp_path, wb.load_config("tiny", LONG_ROW | {"train.steps": 50}))
    run.train(until=2, mesh="context=2", devices=2)
    first, second = run.metrics().loss
    assert second < first == pytest.approx(np.log(32_768), abs=0.2)


@pytest.mark.thorough
def test_the_losses_are_the_same_on_any_mesh(tmp_path):
    config = wb.load_config("tiny", GPT | {"train.steps": 12})
    reference, run = (wb.Run.create(tmp_path / name, config) for name in ("reference", "moved"))
    reference.train(devices=1)
    run.train(until=6, mesh="fsdp=2,context=2,tensor=2")
    run.train(mesh="data=3,context=2", devices=6)
    assert_same_losses(run, reference)
    assert run.sample("def", 4, temperature=0) == reference.sample("def", 4, temperature=0)


@pytest.mark.parametrize("factory", [{}, GPT], ids=["built in", "own"])
def test_a_packed_row_has_the_loss_of_its_documents_apart(factory):
    config = wb.load_config("tiny", factory | {"train.batch_size": 1, "model.layers": 1, "optimizer.name": "adamw"})
    model = LanguageModel(config, wb.make_mesh("context=2", explicit=False))
    state = model.init()
    tokens, targets = np.random.default_rng(0).integers(256, size=(2, 32))
    first = np.arange(32) < 20  # the boundary is not the one between the devices
    positions = np.where(first, np.arange(32), np.arange(32) - 20)
    scored = np.arange(32) % 3 > 0
    batch = wb.Batch(*(x[None, None] for x in (tokens, positions, 1 - first, targets, scored)))
    total, count = jax.jit(model.summed_cross_entropy)(state, batch)

    apart = [np.asarray(model.logits(state, tokens[None, part]))[0] for part in (first, ~first)]
    logits = np.concatenate(apart).astype(float)
    losses = np.log(np.exp(logits).sum(-1)) - logits[np.arange(32), targets]
    assert count == scored.sum()
    assert total == pytest.approx(losses[scored].sum(), abs=1e-3)


@pytest.mark.thorough
def test_activations_are_estimated_along_the_tensor_axis():
    sizes = {"width": 128, "heads": 4, "mlp_width": 512, "context": 512, "dtype": "bfloat16", "remat": True}
    config = wb.load_config("tiny", GPT | {"model": sizes, "optimizer.name": "adamw"})
    report = wb.audit(*wb.train_step(config, "tensor=4"))
    assert wb.estimate(config, "tensor=4", "cpu").peak_bytes == pytest.approx(report.peak_bytes, rel=0.4)


@pytest.mark.thorough
def test_a_fork_cannot_outgrow_the_learned_positions(tmp_path):
    run = wb.Run.create(tmp_path / "run", wb.load_config("tiny", GPT | {"optimizer.name": "adamw"}))
    run.train(until=1, devices=1)
    with pytest.raises(wb.WorkbenchError, match="parameters of other shapes"):
        run.fork(tmp_path / "longer", overrides={"model.context": 64})
    assert not (tmp_path / "longer").exists()
