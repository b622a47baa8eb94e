import subprocess
import sys

import pytest
from helpers import ROOT, assert_same_losses

import workbench as wb

FACTORY = f"{ROOT}/notebooks/mixture_of_experts.py:sparse"
COUNTING = """
import jax.numpy as jnp
from flax import nnx

class Counting(nnx.Module):
    def __init__(self, config, rngs):
        self.table = nnx.Embed(config.vocabulary, config.vocabulary, rngs=rngs)
        self.calls = nnx.BatchStat(jnp.zeros(()))

    def __call__(self, tokens):
        self.calls[...] += 1
        return self.table(tokens), jnp.ones(tokens.shape)

def wrong(config, rngs):
    return nnx.Embed(config.vocabulary, 7, rngs=rngs)
"""


@pytest.mark.thorough
def test_a_mixture_of_experts_with_dropout_resumes_on_another_mesh(tmp_path):
    options = {"dropout": 0.1, "capacity": 0.75}  # a quarter of the choices overflow, at the least
    model = {"factory": FACTORY, "layers": 1, "width": 24, "heads": 2, "mlp_width": 48, "options": options}
    config = wb.load_config("tiny", {"model": model, "train.steps": 20})
    reference, run = (wb.Run.create(tmp_path / name, config) for name in ("reference", "moved"))
    reference.train(devices=1)
    run.train(until=10, mesh="expert=4,fsdp=2")
    assert "blocks/0/experts/up (expert, embed, mlp): f32[4@expert, 24@fsdp, 48]" in repr(run.layout())
    assert {"blocks/0/experts/up", "blocks/0/experts/down"} <= {leaf.name for leaf in run.plan().leaves}
    with pytest.raises(wb.WorkbenchError, match="such as dropout, so its losses would be different with 2"):
        wb.Run.create(run.directory, config.override({"train.microbatches": 2}))
    run.start(mesh="data=3,expert=2")
    assert run.wait().state == "finished"
    assert_same_losses(run, reference)


def test_looking_at_a_run_imports_no_user_code_and_buffers_are_kept(tmp_path):
    (tmp_path / "counting.py").write_text(COUNTING)
    run = wb.Run.create(tmp_path / "run", wb.load_config("tiny", {"model.factory": f"{tmp_path}/counting.py:Counting"}))
    run.train(until=3, devices=2)
    assert float(run.restore(devices=1).buffers["calls"]) == 3
    assert run.metrics().loss[0] == pytest.approx(5.545, abs=0.05), "the model's own loss is trained on, not reported"
    (tmp_path / "counting.py").write_text("raise SystemExit('imported')")
    code = "import workbench as wb; r = wb.Run.open('run'); wb.show(r); wb.show(r.layout()); wb.control_panel(r)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "name, message", [("wrong", r"logits of shape \(8, 32, 256\)"), ("absent", "cannot be loaded")]
)
def test_bad_factories(tmp_path, name, message):
    (tmp_path / "counting.py").write_text(COUNTING)
    with pytest.raises(wb.WorkbenchError, match=f"counting.py:{name}.*{message}"):
        wb.audit(*wb.train_step(wb.load_config("tiny", {"model.factory": f"{tmp_path}/counting.py:{name}"}), "data=1"))


SOWING = """
import jax.numpy as jnp
import optax
from flax import nnx

class Sowing(nnx.Module):
    def __init__(self, config, rngs):
        self.table = nnx.Param(jnp.zeros((config.vocabulary, 4)))

    def features(self, batch):
        self.sow(nnx.Intermediate, "by_layer", jnp.array([2.0, 3.0]))
        return self.table[batch.tokens]

    def output_matrix(self):
        return self.table

class Turned(Sowing):
    def output_matrix(self):
        return self.table[...].T

def second_layer(params, grads, updates, intermediates):
    return {"second": intermediates["by_layer"][0][1]}

def adds_what_is_sown(config, schedule, matrix_axes, shardings):
    def update(grads, state, params, *, intermediates, **others):
        return optax.tree.full_like(grads, intermediates["by_layer"][0][0]), state
    return optax.GradientTransformationExtraArgs(lambda params: (), update)
"""


def test_what_a_model_sows_reaches_the_metrics_and_the_optimizer(tmp_path):
    (file := tmp_path / "sowing.py").write_text(SOWING)
    hooks = {"model.factory": "Sowing", "train.metrics": "second_layer", "optimizer.factory": "adds_what_is_sown"}
    overrides = {key: f"{file}:{name}" for key, name in hooks.items()} | {"train.microbatches": 2}
    run = wb.Run.create(tmp_path / "run", wb.load_config("tiny", overrides))
    run.train(until=3, devices=2)
    assert list(run.metrics().second) == [3, 3, 3]
    state = run.restore(devices=1)
    assert (state.params["table"] == 6).all() and not state.buffers
    with pytest.raises(wb.WorkbenchError, match=r"Turned.*\[vocabulary, width\].*\(4, 256\)"):
        wb.audit(*wb.train_step(wb.load_config("tiny", {"model.factory": f"{file}:Turned"}), "data=1"))
