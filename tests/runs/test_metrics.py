"""Metrics that are vectors or trees, and those that are taken only every few steps."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from legibility import assert_legible
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import workbench as wb
from workbench.runs.mirror.fetching import fetch
from workbench.runs.training.metrics import MAX_VALUES, check_metrics

TASK = """
import jax, jax.numpy as jnp, numpy as np
import workbench as wb

def note_call(count):
    with open(__file__ + ".calls", "a") as file:
        print(int(count), file=file)

def build(config, mesh):
    def step(count, batch, key):
        count += 1

        def costly():
            if config.train.options.get("notes_calls"):
                jax.debug.callback(note_call, count)
            return {"table": count * jnp.arange(6.0).reshape(2, 3), "long": count + jnp.arange(300.0)}

        return count, {"loss": 1 / count, "means": {"rows": count * batch.mean(0), "none": None}, "costly": costly}

    def evaluate(count):
        return {"val_loss": 1 / count, "by_class": jnp.array([count, -count])}

    return wb.Task(lambda key: jnp.zeros(()), step, lambda step: np.arange(24.0).reshape(12, 2), evaluate=evaluate)
"""


@pytest.fixture
def create(tmp_path):
    (tmp_path / "task.py").write_text(TASK)

    def create(name="run", remote=None, **train):
        train = {"task": f"{tmp_path}/task.py:build", "steps": 9, "eval_every": 4, "metrics_every": 3} | train
        return wb.Run.create(tmp_path / name, wb.load_config("tiny", {"train": train, "checkpoint.remote": remote}))

    return create


def assert_as_by_hand(run, steps):
    table = run.metrics().set_index("step")
    numbers = np.arange(1, steps + 1)
    np.testing.assert_allclose(np.stack(table["means/rows"]), np.outer(numbers, [11, 12]))
    taken = table["costly/table"].dropna()
    assert list(taken.index) == list(numbers[2::3])
    np.testing.assert_array_equal(np.stack(taken), numbers[2::3, None, None] * np.arange(6).reshape(2, 3))
    assert list(table.by_class[4]) == [4, -4] and "means/none" not in table


def test_vectors_survive_a_resize_a_fork_and_a_fetch(create, tmp_path):
    run = create(remote=str(tmp_path / "mirror"))
    run.train(until=6, devices=4, progress=False)
    fork = run.fork(tmp_path / "fork", overrides={"train.steps": 12})
    run.train(devices=3, progress=False)
    assert_as_by_hand(run, 9)
    fork.train(devices=1, progress=False)
    assert_as_by_hand(fork, 12)
    shutil.rmtree(run.directory)
    fetch(str(tmp_path / "mirror"), tmp_path / "fetched")
    assert_as_by_hand(wb.Run.open(tmp_path / "fetched"), 9)


def test_a_function_runs_only_in_its_steps_and_vectors_reach_tensorboard(create, tmp_path):
    run = create(tensorboard=True, options={"notes_calls": True})
    run.train(devices=1, progress=False)
    assert (tmp_path / "task.py.calls").read_text().split() == ["3", "6", "9"]
    events = EventAccumulator(str(run.directory / "tensorboard"), {"histograms": 0}).Reload()
    assert [(event.step, event.value) for event in events.Scalars("costly/table/1/2")] == [(3, 15), (6, 30), (9, 45)]
    spread = events.Histograms("costly/long")[-1].histogram_value
    assert (spread.min, spread.max, spread.num) == (9, 308, 300)


def test_any_metric_is_drawn_for_one_run_or_several(create):
    runs = {"_first": create("first"), "second": create("second", steps=6)}
    with pytest.raises(wb.WorkbenchError, match="before a run's first step"):
        wb.show(runs, "loss")
    for run in runs.values():
        run.train(devices=1, progress=False)
    scalars = wb.show(runs, "loss")
    np.testing.assert_allclose(scalars.axes[0].lines[1].get_ydata(), 1 / np.arange(1, 7), rtol=1e-6)
    assert [text.get_text().strip() for text in scalars.legends[0].texts] == list(runs)
    lines = wb.show(runs["second"], "means/rows").axes[0].lines
    assert [line.get_ydata()[-1] for line in lines] == [66, 72]
    maps = [axes.collections[0] for axes in wb.show(runs, "costly/long").axes if axes.get_ylabel() == "entry"]
    assert [each.get_array().shape for each in maps] == [(300, 3), (300, 2)] and maps[0].get_clim() == maps[
        1
    ].get_clim()
    assert {axes.get_title("left") for axes in wb.show(runs["second"], "costly").axes} >= {"long", "table"}
    with pytest.raises(wb.WorkbenchError, match="no metric 'costy'.*'costly'"):
        wb.show(list(runs.values()), "costy")


def with_rows(run, *rows):
    run.files.metrics.rewrite([{"step": step, "loss": 1.0} | row for step, row in enumerate(rows, 1)])
    return run


@pytest.mark.parametrize("shape", [(), (2,), (12,)])
def test_a_logarithmic_scale_has_plain_numbers(create, shape):
    run = with_rows(create(), *({"size": np.full(shape, size).tolist()} for size in (0.002, 0.002, 0.09)))
    assert {"0.003", "0.01", "0.03"} <= set(assert_legible(wb.show(run, "size")))


def test_a_figure_says_what_it_leaves_out_and_its_legend_fits_each_panel(create):
    runs = {
        "short": with_rows(create("short"), {"size": 1}, {"size": [1, 2], "none": []}),
        "long": with_rows(create("long"), {"size": [1, 2, 3]}),
        "other": with_rows(create("other"), {}),
    }
    figure = wb.show(runs, "size")
    short, long = ([line.get_color() for line in axes.lines] for axes in figure.axes)
    np.testing.assert_array_equal(short, long[:2])
    assert "no such column: other" in figure.get_supxlabel() and "another shape" in figure.get_supxlabel()
    with pytest.raises(wb.WorkbenchError, match="'none' is an empty array"):
        wb.show(runs, "none")


@pytest.mark.parametrize(
    "metrics, cause",
    [
        ({"big": np.zeros(MAX_VALUES + 1)}, "65,537 values, and a step may record 65,536. The largest is 'big'"),
        ({"a": {"b": 1.0}, "a/b": 2.0}, "Two metrics are named 'a/b'"),
        ({"loss": np.zeros(2)}, "'loss' must be a real scalar"),
        ({"loss": lambda: 1.0}, "'loss' must be a real scalar, at every step"),
        ({"a": [1.0, "two"]}, "'a/1' must be a real number or array"),
    ],
)
def test_metrics_that_cannot_be_recorded_are_named(metrics, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        jax.eval_shape(lambda: check_metrics(metrics, is_due=jnp.bool_(True)))


@pytest.mark.thorough
def test_the_examples_sizes_and_spectra_are_numpys_of_the_weights_change(tmp_path):
    train = {"metrics": "layer_metrics.py:spectra", "metrics_every": 2, "steps": 4}
    run = wb.Run.create(tmp_path, wb.load_config("tiny", {"train": train}))
    run.train(until=3, devices=2, progress=False)
    before = np.asarray(run.restore(devices=1).params["layers"]["up"], "float64")
    run.train(mesh="fsdp=2,tensor=2", progress=False)
    change = np.asarray(run.restore(devices=1).params["layers"]["up"], "float64") - before
    table = run.metrics().set_index("step")
    assert list(table["update_size/layers/up"].dropna().index) == [2, 4] and "update_size/head" not in table
    np.testing.assert_allclose(table["update_size/layers/up"][4], np.sqrt((change**2).mean((1, 2))), rtol=1e-3)
    values = np.linalg.svdvals(change)
    found = table["update_spectrum/layers/up"][4]
    np.testing.assert_allclose(found[:, [0, -1]], values[:, [0, -1]] / values[:, :1], atol=1e-3)
