"""The user's own optimizer, loss and metrics in the language model's step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ROOT, assert_same_losses, assert_same_state, uninterrupted
from optax.contrib import MuonDimensionNumbers

import workbench as wb
from workbench.lm.language_model import LanguageModel
from workbench.runs.hooks import load_hook

SMALL = {"model": {"layers": 1, "width": 24, "heads": 2, "mlp_width": 48, "context": 16}, "train.steps": 6}
HOOKS = """
import jax, jax.numpy as jnp, optax
from flax import nnx

class Model(nnx.Module):
    def __init__(self, config, rngs):
        self.table = nnx.Param(jax.random.normal(rngs.params(), (256, 24)), out_sharding=("vocab", "embed"))
        self.hidden = nnx.Param(0.3 * jax.random.normal(rngs.params(), (24, 96)), out_sharding=("embed", "mlp"))
        self.head = nnx.Param(0.3 * jax.random.normal(rngs.params(), (96, 256)), out_sharding=("mlp", "vocab"))

    def __call__(self, tokens):
        hidden = jnp.tanh(self.table[...][tokens] @ self.hidden[...])
        return hidden @ self.head[...], 3 * jnp.square(hidden).mean(-1)

def with_z_loss(logits, targets):
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets) + 0.1 * jax.nn.logsumexp(logits, -1) ** 2

def norms(params, grads, updates):
    return {"before": optax.tree.norm(params), "raw": optax.tree.norm(grads), "update_norm": optax.tree.norm(updates)}

def optimizer(config, schedule, matrix_axes, shardings):
    return {
        "multi-steps": lambda: optax.MultiSteps(optax.adam(schedule), 2),
        "twice": lambda: optax.chain(
            optax.trace(0.5), optax.trace(0.9), optax.scale_by_adam(0.5), optax.adam(schedule),
            optax.add_noise(1e-6, 1, 0), optax.contrib.reduce_on_plateau(patience=1),
        ),
        "adafactor": lambda: optax.adafactor(schedule, min_dim_size_to_factor=8),
    }[config.options["kind"]]()

def constant(config, schedule, matrix_axes, shardings): return optax.sgd(0.1)
def too_few(logits): ...
def averaged(logits, targets): return logits.mean()
def no_number(params, grads, updates): return {"rows": "many"}
def reserved(params, grads, updates): return {"loss": 0.0}
def no_dict(params, grads, updates): return 1.0
def no_optimizer(config, schedule, matrix_axes, shardings): return None
def raises(config, schedule, matrix_axes, shardings): return config.options["absent"]
def grows(config, schedule, matrix_axes, shardings):
    return optax.GradientTransformation(lambda p: {"seen": jnp.zeros(1)}, lambda g, s, p: (g, {"seen": jnp.zeros(2)}))
"""


@pytest.fixture
def hooks(tmp_path):
    (tmp_path / "mine.py").write_text(HOOKS)
    return lambda name: f"{tmp_path / 'mine.py'}:{name}"


def plain_loss(params, rows, z_loss):
    hidden = jnp.tanh(params["table"][rows[:, :-1]] @ params["hidden"])
    logits = hidden @ params["head"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:])
    reported = (losses + z_loss * jax.nn.logsumexp(logits, -1) ** 2).mean()
    return reported + 3 * jnp.square(hidden).mean(), reported


@pytest.mark.parametrize("name, z_loss", [("muon", 0), ("adamw", 0), ("muon", 0.1)])
def test_steps_match_plain_optax(hooks, name, z_loss):
    options = {
        "name": name,
        "learning_rate": 0.02,
        "adam_scale": 3,
        "weight_decay": 0.5,
        "clip": 0.3,
        "warmup_steps": 4,
    }
    overrides = {"optimizer": options, "model.factory": hooks("Model"), "train.microbatches": 2}
    overrides |= {"train.metrics": hooks("norms"), "train.loss": hooks("with_z_loss") if z_loss else None}
    model = LanguageModel(wb.load_config("tiny", overrides), wb.make_mesh("fsdp=3,tensor=2", explicit=False))

    def rate(done):
        return 0.02 * (done + 1) / 4

    adam = optax.adam(lambda done: 3 * rate(done), 0.9, 0.99, nesterov=name == "muon")
    muon = optax.contrib.muon(
        rate, beta=0.9, weight_decay=0.5, consistent_rms=0.2, muon_weight_dimension_numbers=MuonDimensionNumbers()
    )
    hidden = muon if name == "muon" else optax.adamw(rate, 0.9, 0.99, weight_decay=0.5)
    labels = {"table": "rest", "hidden": "hidden", "head": "rest"}
    plain = optax.chain(optax.clip_by_global_norm(0.3), optax.partition({"hidden": hidden, "rest": adam}, labels))
    state, step = model.init(), jax.jit(model.step)
    params = jax.device_get(state.params)
    plain_state = plain.init(params)
    for rows in np.random.default_rng(0).integers(256, size=(2, 8, 33), dtype=np.int32):
        batch = model.rows.place(lambda numbers, rows=rows: np.where(numbers[..., None] < 0, -1, rows[numbers]))
        state, metrics = step(state, batch)
        grads, loss = jax.jit(jax.grad(plain_loss, has_aux=True))(params, rows, z_loss)
        updates, plain_state = jax.jit(plain.update)(grads, plain_state, params)
        expected = {"loss": loss, "before": optax.tree.norm(params), "update_norm": optax.tree.norm(updates)}
        expected |= dict.fromkeys(["grad_norm", "raw"], optax.tree.norm(grads))
        params = optax.apply_updates(params, updates)
        assert metrics["grad_norm"] > 0.3, "so it is clipped"
        assert {key: float(metrics[key]) for key in expected} == pytest.approx(jax.tree.map(float, expected), rel=1e-4)
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-4), state.params, params)


def test_metrics_become_columns_and_validation_stays_cross_entropy(hooks, tmp_path):
    overrides = {"train.loss": hooks("with_z_loss"), "train.metrics": hooks("norms"), "optimizer.name": "adamw"}
    run = wb.Run.create(tmp_path / "run", wb.load_config("tiny", SMALL | overrides))
    run.train(devices=1)
    last = run.metrics().iloc[-1]
    assert list(last.index[-3:]) == ["before", "raw", "update_norm"] and last.raw == last.grad_norm
    assert last.val_loss < np.log(256) < last.loss - 2


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["multi-steps", "twice", "adafactor"])
def test_every_leaf_of_any_optimizer_comes_back(hooks, tmp_path, kind):
    config = wb.load_config("tiny", SMALL | {"optimizer.factory": hooks("optimizer"), "optimizer.options.kind": kind})
    straight, resumed = (wb.Run.create(tmp_path / name, config) for name in ("straight", "resumed"))
    straight.train(devices=2)
    resumed.train(until=3, devices=2)
    resumed.train(devices=2)
    assert_same_losses(resumed, straight, tolerance=0)
    assert_same_state(resumed.restore(), straight.restore())


def test_a_factored_state_is_sharded_like_the_dimensions_that_it_keeps(hooks):
    config = wb.load_config("tiny", {"optimizer.factory": hooks("optimizer"), "optimizer.options.kind": "adafactor"})
    leaves = wb.layout(wb.train_step(config, "fsdp=4,tensor=2")[1]).leaves
    found = {leaf.notation for leaf in leaves if leaf.name.startswith("opt_state") and leaf.name.endswith("/up")}
    assert found == {"f32[2, 48@fsdp]", "f32[2, 96@tensor]", "f32[1]"}


@pytest.mark.parametrize(
    "key, name, cause",
    [
        ("train.loss", "absent", "no attribute 'absent'"),
        ("train.loss", "too_few", r"must be a function too_few\(logits, targets\)"),
        ("train.loss", "averaged", r"the loss of each token, of shape \(8, 32\)"),
        ("train.metrics", "no_number", "'rows' must be a real number or array, but it is a str"),
        ("train.metrics", "reserved", "cannot be named 'loss'"),
        ("train.metrics", "no_dict", "must be a dict"),
        ("optimizer.factory", "no_optimizer", "must return an optax transformation"),
        ("optimizer.factory", "raises", r"at line \d+: KeyError: 'absent'"),
        ("optimizer.factory", "grows", r"seen is f32\[2\], against f32\[1\]"),
    ],
)
def test_a_wrong_hook_names_its_file_and_the_cause(hooks, key, name, cause):
    with pytest.raises(wb.WorkbenchError, match=f"{key} '.*mine.py:{name}'.*{cause}"):
        jax.eval_shape(*wb.train_step(wb.load_config("tiny", {key: hooks(name), "optimizer.name": "adamw"}), "data=1"))


def test_a_wrong_hook_touches_no_checkpoint_and_an_edit_is_reported(hooks, tmp_path):
    run = uninterrupted().fork(tmp_path / "run", step=20, overrides={"train.metrics": hooks("norms")})
    run.train(until=21, devices=1)
    (run.directory / "checkpoints/21/manifest.json").write_text("damaged, so that a start would set it aside")
    (tmp_path / "mine.py").write_text(HOOKS + "norms = no_number")
    with pytest.raises(wb.WorkbenchError, match="mine.py"):
        run.train(devices=1)
    assert run.checkpoints == [20, 21]
    (tmp_path / "mine.py").write_text(HOOKS + "# mended")
    with pytest.warns(UserWarning) as warned:
        run.train(until=22, devices=1)
    assert "mine.py changed since the run last trained" in str(warned[-1].message)
    assert list(run.events().event).count("edited") == 1
    assert_same_losses(run, uninterrupted(), tolerance=1e-6)


def test_a_hidden_matrix_that_looks_like_a_table_has_its_reason_in_the_plan(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/migrate/released")
    model = {"factory": "released_model:build", "width": 64, "mlp_width": 256}
    run = wb.Run.create(tmp_path, wb.load_config("tiny", {"model": model}))
    assert "Give it matrix_axes for Muon" in dict(run.plan().adam)["hidden/kernel"]
    with pytest.warns(UserWarning, match="hidden/kernel goes to Adam"):
        run.train(until=0, devices=1)


def test_an_edited_module_is_imported_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text, expected in [("1", 1), ("1 + 1", 2)]:
        (tmp_path / "edited_module.py").write_text(f"def count(): return {text}")
        assert load_hook("train.loss", "edited_module:count", ())() == expected


def test_a_cooldown_is_refused_unless_the_optimizer_follows_its_schedule(hooks, tmp_path):
    def fork(name):
        overrides = SMALL | {"optimizer.factory": hooks(name), "optimizer.options.kind": "multi-steps"}
        return wb.Run.create(tmp_path / name, wb.load_config("tiny", overrides)).fork(tmp_path / "fork", 0, cooldown=2)

    with pytest.raises(wb.WorkbenchError, match="optimizer.factory has a schedule of its own"):
        fork("constant")
    assert fork("optimizer").config.train.steps == 2
