"""The mesh axis `stage`, against JAX's own scan on one device and against the compiled program."""

import itertools

import numpy as np
import pytest
from gradients import assert_close, gradients
from helpers import assert_same_losses, needs_gpu_compiler, uninterrupted
from legibility import assert_legible

import workbench as wb
from workbench.sharding.pipeline_schedule import PipelineSchedule

MIXED = {"model__qkv_bias": True, "model__sliding_window": 5, "model__sliding_layers": (1, 4), "model__remat": True}


def test_each_microbatch_meets_each_layer_once_and_in_order():
    for layers, stages, microbatches in itertools.product((4, 7, 24), (2, 3, 4), (1, 3, 8, 400)):
        schedule = PipelineSchedule.of(layers, stages, microbatches)
        turns = schedule.turn(np.arange(schedule.ticks)[:, None], np.arange(stages))
        for microbatch in (0, microbatches - 1):
            ticks, where = np.nonzero(turns.is_busy & (turns.microbatch == microbatch))
            assert list(turns.round[ticks, where] * stages + where) == list(range(schedule.rounds * stages))
            assert (np.diff(ticks)[where[1:] > 0] == 1).all() and np.diff(ticks).min() == 1
        assert 0 <= stages * schedule.slots - layers < stages
        assert schedule.bubble == pytest.approx(1 - turns.is_busy.mean())
        assert schedule.bubble <= (stages - 1) / (microbatches + stages - 1) + 1e-9 or microbatches < stages


@pytest.mark.parametrize(
    "sizes, microbatches, settings",
    [
        ("stage=2,fsdp=2,tensor=2", 4, {"model__layers": 5, **MIXED}),
        pytest.param("data=2,stage=3", 2, {"model__layers": 6, "train__batch_size": 7}, marks=pytest.mark.thorough),
        pytest.param("stage=4,context=2", 1, {"model__layers": 5, "train__batch_size": 2}, marks=pytest.mark.thorough),
        pytest.param("stage=2", 100, {"model__layers": 4, "train__batch_size": 100}, marks=pytest.mark.thorough),
    ],
)
def test_the_gradients_are_those_of_one_device(sizes, microbatches, settings):
    assert_close(gradients(sizes, train__microbatches=microbatches, **settings), gradients("data=1", **settings))


@pytest.mark.thorough
def test_a_run_moves_on_to_a_pipeline_and_off_it_with_its_own_old_rules(tmp_path):
    rules = (("batch", ("data", "fsdp")), ("embed", "fsdp"), ("layers", None))
    reference = uninterrupted(model__layers=3, train__steps=9, placement__rules=rules)
    run = wb.Run.create(tmp_path, reference.config)
    run.train(3, mesh="stage=3,fsdp=2", progress=False)
    assert all("stage" not in axes for axes, _ in run.plan().traffic()), "Muon's matrices stay within their stage"
    assert run.sample("a", 4, temperature=0) == run.fork(tmp_path / "fork").sample("a", 4, temperature=0)
    run.train(6, mesh="stage=2", progress=False)
    run.train(mesh="data=1", progress=False)
    assert_same_losses(run, reference)


def test_the_compiled_step_has_the_schedule_and_computes_the_head_once():
    config = wb.load_config("tiny", {"model.layers": 4, "model.vocab_size": 16_384, "optimizer.name": "adamw"})
    whole, piped = (wb.audit(*wb.train_step(config, mesh)) for mesh in ("data=1", "stage=2"))
    assert piped.pipeline == PipelineSchedule(stages=2, microbatches=2, rounds=2, chunk=1) and whole.pipeline is None
    assert sum(c.count for c in piped.collectives if c.kind == "collective-permute") == 2 * 5, "ticks, there and back"
    assert whole.flops < 2 * piped.flops < 1.1 * whole.flops, "nine tenths of the work is the head's"
    assert "a bubble of 20.0%" in " ".join(assert_legible(wb.show(piped, "pipeline"))).replace("\n", " ")


def test_what_cannot_be_a_pipeline_is_refused():
    with pytest.raises(wb.WorkbenchError, match="4 stages, and the model 2 layers"):
        wb.train_step("tiny", "stage=4")
    with pytest.raises(wb.WorkbenchError, match="Only the built-in decoder has a pipeline"):
        wb.train_step(wb.load_config("tiny", {"model.factory": "small_gpt.py:GPT"}), "stage=2")


@pytest.mark.thorough
@needs_gpu_compiler
def test_on_h100s_the_estimate_is_near_the_compiled_step():
    sizes = {"model.layers": 8, "train.batch_size": 16, "train.microbatches": 8, "optimizer.name": "adamw"}
    config, mesh = wb.load_config("llama-8b", sizes), "stage=2,fsdp=2,tensor=2"
    report, estimate = wb.audit(*wb.train_step(config, wb.make_mesh(mesh, hardware="h100"))), wb.estimate(config, mesh)
    assert not report.unread and estimate.peak_bytes == pytest.approx(report.peak_bytes, rel=0.2)
    assert sum(estimate.traffic.values()) == pytest.approx(report.bytes, rel=0.1)
