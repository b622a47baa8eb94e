"""Fetching weights a layer ahead changes no gradient, saves no gathered weight, and hides its collectives."""

import functools

import jax
import numpy as np
import pytest
from helpers import needs_gpu_compiler
from small_tasks import create

import workbench as wb
from workbench.lm.language_model import LanguageModel
from workbench.lm.model import stack
from workbench.runs.training.program import Program

DEEP = {"model.layers": stack.LEAST_LAYERS_AHEAD, "optimizer.name": "adamw", "train.batch_size": 8}
MIXED = {"model.qkv_bias": True, "model.qk_norm": True, "model.sliding_window": 5, "model.sliding_layers": [1, 4]}


def gradients(sizes, **overrides):
    model = LanguageModel(wb.load_config("tiny", DEEP | overrides), wb.make_mesh(sizes, explicit=False))
    tokens = np.random.default_rng(0).integers(256, size=model.rows.packed.shape, dtype=np.int32)
    rng = np.random.default_rng(1)
    state = jax.tree.map(lambda x: (0.1 * rng.standard_normal(x.shape)).astype(x.dtype), model.state)
    found = jax.jit(model.gradients, in_shardings=(model.shardings, model.rows.packed.sharding))(state, tokens)
    return jax.device_get((found.loss, found.grads))


@pytest.mark.parametrize(
    "sizes, overrides",
    [
        ("fsdp=4", {"model.remat": True}),
        pytest.param("data=2,fsdp=2,tensor=2", MIXED, marks=pytest.mark.thorough),
        pytest.param("data=2,context=2", {}, marks=pytest.mark.thorough),
    ],
)
def test_the_gradients_are_those_of_jaxs_own_scan_on_one_device(sizes, overrides):
    close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-7)
    jax.tree.map(close, gradients(sizes, **overrides), gradients("data=1", **overrides))


@needs_gpu_compiler
@pytest.mark.thorough
def test_on_h100s_a_layer_is_one_gather_that_is_mostly_hidden_and_never_saved():
    wide = {"model.layers": 16, "model.vocab_size": 1024, "model.context": 512, "model.attention": "plain"}
    sizes = {"model.remat": False, "optimizer.name": "adamw", "train.batch_size": 320, "train.microbatches": 2}
    report = wb.audit(
        *wb.train_step(wb.load_config("llama-8b", wide | sizes), wb.make_mesh("fsdp=16", hardware="h100"))
    )
    in_loops = [c for c in report.collectives if c.count == 2 * 16 and c.bytes > 2**20]
    assert sorted(c.kind for c in in_loops) == ["all-gather", "all-gather", "reduce-scatter"]
    assert sum(c.waiting_seconds for c in in_loops) < 0.3 * sum(c.total_bytes for c in in_loops) / 4e11
    alive = {tuple(sorted(size for size in shape if size > 1)) for shape in report.memory()["shape"]}
    assert (16, 5120, 14336) in alive, "each layer's hidden activations, for a device's 5,120 tokens"
    assert (16, 4096, 14336) not in alive, "each layer's gathered weights"


@needs_gpu_compiler
def test_a_user_overrides_the_chips_options_and_can_still_nest_the_step():
    def options(overrides, hardware="h100"):
        config = wb.load_config("tiny", DEEP | {"placement.compiler_options": overrides})
        return Program(config, wb.make_mesh("fsdp=8", hardware=hardware)).compiler_options()

    scheduler = "xla_gpu_enable_latency_hiding_scheduler"
    assert options({})[scheduler] is True and options({}, None) == {}
    assert options({scheduler: False})[scheduler] is False and scheduler not in options({scheduler: None})
    step, state, batch = wb.train_step("tiny", wb.make_mesh("fsdp=2", hardware="h100"))
    assert jax.eval_shape(jax.jit(lambda state, batch: step(state, batch)[1]["loss"]), state, batch).shape == ()


def test_an_option_that_xla_does_not_know_is_named(tmp_path):
    run = create(tmp_path / "run", settings={"placement.compiler_options": {"xla_no_such_option": 1}})
    with pytest.raises(wb.WorkbenchError, match="placement.compiler_options"):
        wb.train_step(run.config, "fsdp=1")
    with pytest.raises(wb.WorkbenchError, match="xla_no_such_option"):
        run.train(devices=1)
