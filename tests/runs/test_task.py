"""Runs of a task that is no language model."""

import gzip
import re
import shutil

import equinox as eqx
import jax
import numpy as np
import pytest
from helpers import assert_same_losses, eventually
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import workbench as wb

TASKS = """
import jax, jax.numpy as jnp, numpy as np, optax
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding, PartitionSpec as P
import workbench as wb

class Rows:
    '''Leaves word of which rows each process reads.'''
    shape, dtype = (12, 6), np.dtype("float64")

    def __init__(self, step, log):
        self.step, self.log = step, log

    def __getitem__(self, at):
        if self.log and self.step == 1:
            with open(f"{self.log}-{jax.process_index()}", "a") as file:
                print(*range(12)[at[0]], file=file)
        return np.random.default_rng(self.step).normal(size=self.shape)[at]

def build(config, mesh):
    def init(key):
        model = nnx.Linear(6, 6, use_bias=False, rngs=nnx.Rngs(key))
        return {"model": model, "noise": jax.random.key(7, impl="rbg"), "none": jnp.zeros(0), "squash": lambda x: x}

    def step(state, x, key):
        x = x + 0.1 * jax.random.normal(key, x.shape)
        loss, grads = jax.value_and_grad(lambda model: jnp.square(state["squash"](model(x)) - x).mean())(state["model"])
        model = jax.tree.map(lambda w, g: w - 0.1 * g, state["model"], grads)
        noise = jax.random.fold_in(state["noise"], 1)
        return state | {"model": model, "noise": noise}, {"loss": loss, "mean": x.mean()}

    def shardings(shapes):
        return jax.tree.map(lambda x: NamedSharding(mesh, P("fsdp") if x.ndim == 2 else P()), shapes)

    def evaluate(state):
        return {"val_loss": jnp.square(state["model"].kernel[...] - jnp.eye(6)).sum()}

    return wb.Task(init, step, lambda step: Rows(step, config.train.options.get("log")), shardings, evaluate)

def simple(step=lambda w, x, key: (w, {"loss": x.sum()}), batch=lambda step: np.ones(4), **more):
    return lambda config, mesh: wb.Task(lambda key: jnp.zeros(3), step, batch, **more)

def linen_with_a_counter(config, mesh):
    def init(key):
        return TrainState.create(apply_fn=None, params={"w": jnp.ones(3)}, tx=optax.sgd(0.25))

    def step(state, keys, key):
        return state.apply_gradients(grads=state.params), {"loss": state.params["w"][0], "accuracy": 0.75}

    def evaluate(state):
        return {"val_loss": state.step, "accuracy": 0.25}

    return wb.Task(init, step, lambda step: jax.random.split(jax.random.key(step), 4), evaluate=evaluate)

def spoiled(value):
    def build(config, mesh):
        def step(state, x, key):
            hidden = jnp.where(state["count"] == 3, value, state["hidden"])
            return {"count": state["count"] + 1, "hidden": hidden, "mask": state["mask"]}, {"loss": 1.0}

        init = lambda key: {"count": jnp.int32(0), "hidden": jnp.zeros(4), "mask": jnp.array([0, -jnp.inf])}
        return wb.Task(init, step, lambda step: np.ones(4))
    return build

becomes_nan, overflows = spoiled(jnp.nan), spoiled(jnp.inf)

def with_a_rate(follows):
    def build(config, mesh):
        cooldown = follows and config.optimizer.cooldown
        rate = cooldown.rate / 2 if cooldown else 1 / config.train.steps
        return simple(step=lambda w, x, key: (w + rate, {"loss": w[0]}))(config, mesh)
    return build

own_schedule, follows_the_cooldown = with_a_rate(False), with_a_rate(True)

def wide(config, mesh):
    return wb.Task(lambda key: {"seen": np.int64(2**40)}, lambda s, x, key: (s, {"loss": 1.0}), lambda step: np.ones(4))

def many_metrics(config, mesh):
    names = ["top 1", "top_1", *(f"a metric with a long name, of which this is number {n}" for n in range(1500))]

    def step(state, batch, key):
        return state, {"loss": state} | {name: state + number for number, name in enumerate(names)}

    return wb.Task(lambda key: np.float32(0), step, lambda step: np.zeros(1))


def on_the_devices(config, mesh):
    return simple()(config, mesh)


def on_the_host(config, mesh):
    return simple(shardings=lambda shapes: NamedSharding(mesh, P(), memory_kind="pinned_host"))(config, mesh)

many_names = simple(
    step=lambda w, x, key: (w, {"loss": 1.0, "acc": 1.0, "count": jnp.int32(2**24 + 1)}),
    evaluate=lambda w: {"val_loss": 0.0, "acc": 2.0, "val_acc": 3.0},
)

def no_task(config, mesh): return {}
fine = simple()
grows = simple(step=lambda w, x, key: (x, {"loss": 1.0}))
no_loss = simple(step=lambda w, x, key: (w, {"error": 1.0}))
no_pair = simple(step=lambda w, x, key: w)
raises = simple(step=lambda w, x, key: (w + x, {"loss": 1.0}))
ragged = simple(batch=lambda step: np.ones(4 * step))
wraps = simple(batch=lambda step: np.full(4, 2**32 + 5))
specs = simple(shardings=lambda shapes: "fsdp")
unevaluated = simple(evaluate=lambda w: {"val_loss": w})
"""


@pytest.fixture
def create(tmp_path):
    (tmp_path / "tasks.py").write_text(TASKS)

    def create(name, function="build", checkpoint=None, **overrides):
        train = {"task": f"{tmp_path / 'tasks.py'}:{function}", "steps": 12, "eval_every": 4} | overrides
        return wb.Run.create(
            tmp_path / name, wb.load_config("tiny", {"train": train, "checkpoint": checkpoint or {"every": 4}})
        )

    return create


def test_the_losses_are_a_plain_loops_on_any_device_count(create):
    run = create("run")
    weight = np.asarray(run.restore(0, devices=1)["model"].kernel[...], "float64")
    for leg, devices in enumerate([3, 8, 1], 1):
        run.train(until=4 * leg, devices=devices, progress=False)
        described = repr(run.layout())
        assert (
            devices != 3
            or "f32[6@fsdp, 6]" in described
            and "batch: f32[12@fsdp, 6]" in described.replace(" (batch)", "")
        )
        assert devices != 8 or "12 does not divide by fsdp=8" in described and "6 does not divide" in described
    losses = []
    for step in range(1, 13):
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), 1), step - 1)
        x = np.random.default_rng(step).normal(size=(12, 6)) + 0.1 * np.asarray(jax.random.normal(key, (12, 6)))
        error = x @ weight - x
        losses.append(np.square(error).mean())
        weight = weight - 0.1 * 2 * x.T @ error / error.size
    metrics, state = run.metrics(), run.restore()
    np.testing.assert_allclose(metrics.loss, losses, rtol=1e-5)
    np.testing.assert_allclose(metrics.val_loss.iloc[-1], np.square(weight - np.eye(6)).sum(), rtol=1e-5)
    assert list(metrics) == ["step", "loss", "val_loss", "devices", "tokens", "seconds", "time", "mean"]
    noise = jax.lax.fori_loop(0, 12, lambda _, key: jax.random.fold_in(key, 1), jax.random.key(7, impl="rbg"))
    assert np.array_equal(jax.random.key_data(state["noise"]), jax.random.key_data(noise)) and state["squash"](5) == 5
    assert wb.show(run).axes and wb.audit(*wb.train_step(run.config, "fsdp=2")).collectives


@pytest.mark.thorough
def test_it_is_resized_profiled_paused_and_shared_among_processes(create, tmp_path):
    run = create("run", steps=10**6, options={"log": str(tmp_path / "read")})
    try:
        run.start(devices=2, processes=2, until=4)
        run.wait()
        assert [(tmp_path / f"read-{rank}").read_text() for rank in range(2)] == ["0 1 2 3 4 5\n", "6 7 8 9 10 11\n"]
        with pytest.raises(wb.WorkbenchError, match="paused run"):
            run.profile()
        run.resume(devices=3, processes=1)
        run.wait(8)
        (trace,) = run.profile(steps=2).rglob("*.trace.json.gz")
        assert b"_step" in gzip.decompress(trace.read_bytes())
        assert run.resize(devices=6).devices == 6
        run.wait(run.status.step + 2)
        panel = wb.control_panel(run)
        panel.buttons["Pause"].click()
        eventually(lambda: run.status.state == "paused")
    finally:
        run.stop()
    assert list(run.metrics().devices.drop_duplicates()) == [2, 3, 6]
    reference = create("reference", steps=10**6)
    reference.train(until=run.status.step, devices=1, progress=False)
    assert_same_losses(run, reference)
    with pytest.raises(wb.WorkbenchError, match="this one is stopped"):
        run.profile()


@pytest.mark.thorough
def test_metrics_keep_their_names_and_a_long_row_is_found(create):
    run = create("run", "many_metrics", steps=3, tensorboard=True)
    run.train(devices=1, progress=False)
    events = EventAccumulator(str(run.directory / "tensorboard")).Reload()
    assert [events.Scalars(name)[0].value for name in ("top 1", "top_1")] == [0, 1]
    assert run.files.metrics.last()["step"] == run.files.metrics.recent()[-1]["step"] == 3


def test_tensorboard_has_each_step_once_after_a_recovery(create):
    run = create("run", tensorboard=True)
    run.train(until=7, devices=1, progress=False)
    (run.directory / "checkpoints/7/manifest.json").unlink()
    with pytest.warns(UserWarning, match="step 4 is used"):
        run.train(progress=False)
    events = EventAccumulator(str(run.directory / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 13))
    assert [event.value for event in events.Scalars("loss")] == list(run.metrics().loss)
    assert [event.step for event in events.Scalars("val_loss")] == [4, 8, 12] and events.Scalars("mean")


@pytest.mark.parametrize(
    "function, cause",
    [
        ("no_task", "must return a wb.Task"),
        ("grows", r"the array is f32\[4\], against f32\[3\]"),
        ("no_loss", "with 'loss'"),
        ("no_pair", "must return a pair"),
        ("raises", r"at line \d+: TypeError"),
        ("ragged", r"batch of step 2.*f32\[8\]"),
        ("wraps", "do not fit int32"),
        ("wide", "seen holds integers that do not fit int32"),
        ("specs", "Give a NamedSharding"),
        ("unevaluated", "'val_loss' must be a real scalar"),
    ],
)
def test_a_wrong_task_names_its_file_and_the_cause(create, function, cause):
    run = create("run", function)
    with pytest.raises(wb.WorkbenchError, match=f"train.task '.*tasks.py:{function}'.*{cause}"):
        run.train(devices=1, progress=False)
    assert (run.status.state, run.checkpoints) == ("failed", [])


def test_a_python_counter_typed_keys_in_a_batch_and_a_name_that_both_give(create):
    run = create("run", "linen_with_a_counter")
    run.train(until=4, devices=2, progress=False)
    run.train(devices=1, progress=False)
    last = run.metrics().iloc[-1]
    assert (last.val_loss, last.accuracy, last.val_accuracy) == (12, 0.75, 0.25) and last.loss == pytest.approx(
        0.75**11
    )


@pytest.mark.thorough
def test_paused_workers_take_up_an_edit_on_any_mesh(create, tmp_path):
    run = create("run", "fine")
    try:
        run.start(until=1, devices=2)
        run.wait()
        (tmp_path / "tasks.py").write_text(TASKS.replace("x.sum()", "2 * x.sum()"))
        for until, devices in [(2, 2), (3, 1), (4, 2)]:
            run.resume(until=until, devices=devices)
            run.wait()
    finally:
        run.stop()
    assert list(run.metrics().loss) == [4, 8, 8, 8] and list(run.events().event).count("edited") == 1


def test_a_state_that_is_one_array_forks_and_has_no_text(create, tmp_path):
    run = create("run", "fine")
    run.train(devices=2, progress=False)
    assert run.fork(tmp_path / "fork", step=8).restore().shape == (3,) and run.metrics().val_loss.isna().all()
    for attempt in (run.sample, run.plan, lambda: run.export(tmp_path / "exported")):
        with pytest.raises(wb.WorkbenchError, match="Only"):
            attempt()


def test_an_equinox_models_shardings_are_a_tree_and_no_function():
    model = eqx.nn.Linear(16, 32, use_bias=False, key=jax.random.key(0))
    shardings = jax.tree.map(lambda _: NamedSharding(wb.make_mesh("x=4", explicit=False), P("x")), model)
    model, tx = jax.device_put(model, shardings), wb.sharded_muon(1.0, shardings=shardings)
    assert callable(shardings) and tx.plan(model).leaves[0].spec == (("x",), ())
    assert jax.jit(tx.update)(model, tx.init(model), model)[0].weight.sharding == shardings.weight


@pytest.mark.parametrize("function, fault", [("becomes_nan", "NaN"), ("overflows", "an infinity")])
def test_a_state_that_is_not_finite_is_not_saved_and_a_mask_that_never_was_is(create, function, fault):
    run = create("run", function, checkpoint={"every": 2, "keep": 1})
    with pytest.raises(wb.RunFailed, match=f"state after step 4 was not finite: hidden holds {fault}. It was not"):
        run.train(devices=2, progress=False)
    assert run.checkpoints == [2] and list(run.restore()["mask"]) == [0, -np.inf]


def test_no_metric_is_lost_to_another_of_its_name_or_to_rounding(create):
    run = create("run", "many_names", steps=4)
    run.train(devices=1, progress=False)
    last = run.metrics().iloc[-1]
    assert list(last[["acc", "val_val_acc", "val_acc", "count"]]) == [1, 2, 3, 2**24 + 1]


def test_host_memory_is_given_to_a_restores_target_and_not_silently_denied_to_a_task(create):
    with pytest.raises(wb.WorkbenchError, match="ask for pinned_host memory"):
        create("refused", "on_the_host", steps=1).train(devices=1, progress=False)
    run = create("run", "on_the_devices", steps=1)
    run.train(devices=1, progress=False)
    on_the_host = NamedSharding(wb.make_mesh("x=3"), P("x"), memory_kind="pinned_host")
    target = {"state": jax.ShapeDtypeStruct((3,), "float32", sharding=on_the_host)}
    assert wb.restore_checkpoint(run.directory / "checkpoints/1", "x=3", target)["state"].sharding == on_the_host


def test_a_cooldown_is_refused_unless_the_task_follows_it(create, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="train.task has a schedule of its own"):
        create("own", "own_schedule").fork(tmp_path / "fork", step=0, cooldown=5)
    assert create("follows", "follows_the_cooldown").fork(tmp_path / "fork", step=0, cooldown=5).config.train.steps == 5


@pytest.mark.parametrize("way", ["create", "edit", "fork"])
def test_a_tasks_file_is_known_at_its_new_path(create, tmp_path, way):
    run = create("run", "fine")
    run.train(until=4, devices=1, progress=False)
    (tmp_path / "moved").mkdir()
    moved = shutil.move(tmp_path / "tasks.py", tmp_path / "moved")
    (tmp_path / "other.py").write_text(TASKS + "# another file")

    def give(file):
        if way == "edit":
            config = run.directory / "config.yaml"
            config.write_text(re.sub(r"task: .*\.py:", f"task: {file}:", config.read_text()))
            return wb.Run.open(run.directory)
        if way == "fork":
            return run.fork(tmp_path / "fork", overrides={"train.task": f"{file}:fine"})
        return wb.Run.create(run.directory, run.config.override({"train.task": f"{file}:fine"}))

    with pytest.raises(wb.WorkbenchError, match="train.task"):
        give(tmp_path / "other.py").train()
    assert give(moved).train(progress=False).state == "finished"
