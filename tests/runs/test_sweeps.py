"""Sweeps: their points, their results, and what they survive."""

import contextlib
import os
from pathlib import Path

import bowl
import jax
import numpy as np
import own_state
import pytest
from helpers import assert_same_losses, cli, eventually, popen
from legibility import assert_legible

import workbench as wb
from workbench.runs.training import compiling

RATE = "optimizer.learning_rate"
BOWL = {"train.task": f"{bowl.__file__}:build", "train.steps": 6, "checkpoint.every": 2}


def sweep(folder, grid, **options):
    return wb.sweep(folder, wb.load_config("tiny", BOWL), grid, devices=1, progress=False, **options)


@contextlib.contextmanager
def compilations():
    """Yields a list that grows by one for each program that JAX asks XLA or its cache on disk for."""
    found = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            found.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_null_is_a_label_and_a_bad_point_is_named(tmp_path):
    assert list(sweep(tmp_path, {"optimizer.clip": [None, 1.0]}).table()["optimizer.clip"]) == ["null", 1.0]
    with pytest.raises(wb.WorkbenchError, match="point seed=-1 cannot be used"):
        sweep(tmp_path, {"seed": [0, -1]})


@pytest.mark.thorough
def test_each_contender_is_compared_at_its_own_best_rate(tmp_path):
    """Each step multiplies x by 1 − rate × curvature."""
    shapes = {"Flat": {"options": {"curvature": 1}}, "Steep $x$": {"options": {"curvature": 4}}}
    grid = {"train": shapes, RATE: [0.22, 0.9, 1.7, 1e5], "seed": [0, 1]}
    with pytest.warns(UserWarning, match="best optimizer.learning_rate for Steep .* 0.22, the smallest") as caught:
        result = sweep(tmp_path, grid)
    assert len(caught) == 1
    table = result.table()
    assert list(table.state) == (["finished"] * 6 + ["diverged"] * 2) * 2 and table.loss[6:8].isna().all()
    for name, row in table[table.state == "finished"].iterrows():
        shrinking = (1 - row[RATE] * shapes[row.train]["options"]["curvature"]) ** 10
        assert row.loss == pytest.approx(wb.Run.open(tmp_path / name).metrics().loss[0] * shrinking, rel=1e-3)
    best = wb.sweep(tmp_path).best()
    assert list(zip(best.train, best[RATE], best.seeds)) == [("Flat", 0.9, 2), ("Steep $x$", 0.22, 2)]
    assert (best.least < best["mean"]).all() and repr(result).endswith("12 finished, 4 diverged)")
    assert any(text.startswith("Steep $x$: best") for text in assert_legible(wb.show(result)))

    events = {name: len(run.events()) for name, run in result.runs.items()}
    wider = sweep(tmp_path, grid | {RATE: ["1e-1", *grid[RATE]]})
    assert len(wider.table()) == 20 and events == {name: len(wider.runs[name].events()) for name in events}


@pytest.mark.filterwarnings("ignore:The best")
@pytest.mark.parametrize(
    "settings",
    [
        BOWL,
        {"optimizer.name": "muon"},
        {"optimizer.factory": f"{own_state.__file__}:hoarder", "optimizer.options.place": "constraint"},
    ],
    ids=["a task", "Muon", "a factory that jits its schedule"],
)
@pytest.mark.thorough
def test_seeds_and_rates_compile_once_and_are_ordinary_runs(tmp_path, settings):
    config = wb.load_config("tiny", settings | {"train.steps": 3})
    wb.sweep(tmp_path, config, {RATE: [0.01], "seed": [0]}, devices=1, progress=False)
    with compilations() as compiled:
        result = wb.sweep(tmp_path, config, [{RATE: [0.01], "seed": [0]}, {RATE: [0.02], "seed": [1]}], 1)
    assert compiled == []
    first, second = result.runs.values()
    assert first.metrics().loss[0] != second.metrics().loss[0]
    if "optimizer.name" in settings:
        assert list(second.metrics().learning_rate) == pytest.approx([0.004, 0.008, 0.012])
        return
    compiling._kept.clear()
    alone = wb.Run.create(tmp_path / "alone", second.config)
    alone.train(devices=1, progress=False)
    assert_same_losses(second, alone, tolerance=0)


def test_programs_that_close_over_other_arrays_or_read_other_arguments_are_not_shared():
    mesh, x = wb.make_mesh("x=1"), np.ones(64, "float32")
    functions = [lambda a, b, table=factor * x: a * table for factor in (2, 3)] + [lambda a, b, table=3 * x: b * table]
    compiled = [compiling.compile_once(jax.jit(lambda a, b, f=f: f(a, b)).lower(x, x), mesh) for f in functions]
    assert [float(program(x, 5 * x)[0]) for program in compiled] == [2, 3, 15]


def test_a_point_that_fails_does_not_stop_the_others(tmp_path):
    with pytest.warns(UserWarning, match="failed, and the sweep continues: .*no task here"):
        result = sweep(tmp_path, {"train.options.broken": [True, False]})
    assert list(result.table().state) == ["failed", "finished"]
    assert "It leaves out 1 point that did not finish." in "".join(assert_legible(wb.show(result)))


def test_a_point_that_cannot_be_created_is_named_once_the_others_have_trained(tmp_path):
    tasks = {"absent": "nowhere.py:build", "present": f"{bowl.__file__}:build"}
    with pytest.raises(wb.WorkbenchError, match="point train.task=absent cannot be created.*nowhere.py"):
        sweep(tmp_path, {"train.task": tasks})
    assert list(wb.sweep(tmp_path).table().state) == ["not started", "finished"]


def test_points_of_different_data_are_not_ranked_together(tmp_path):
    corpus = tmp_path / "corpus.txt"
    config = wb.load_config("tiny", {"data.path": corpus, "train.steps": 1})
    corpus.write_text("to be or not to be " * 999)
    wb.sweep(tmp_path / "sweep", config, {RATE: [0.01]}, devices=1, progress=False)
    corpus.write_text("not to be or to be " * 999)
    with pytest.raises(wb.WorkbenchError, match="data changed between the points learning_rate=0.01 and .*=0.02"):
        wb.sweep(tmp_path / "sweep", config, {RATE: [0.02, 0.01]}, devices=1, progress=False)
    assert list(wb.sweep(tmp_path / "sweep").table().state) == ["not started", "finished"]

    wb.Run.create(tmp_path / "sweep/learning_rate=0.02", config.override({RATE: 0.02}))  # as release 3135cd3 did
    with pytest.raises(wb.WorkbenchError, match="losses cannot be compared"):
        wb.sweep(tmp_path / "sweep").best()


@pytest.mark.thorough
def test_a_part_exits_with_0_whatever_has_become_of_its_neighbour(tmp_path):
    command = ["sweep", "tiny", tmp_path, *(f"{key}={value}" for key, value in BOWL.items()), "--devices=1"]
    command += ["train.options.broken=true,false"]
    assert [cli(*command, f"--part={part}/2", check=False).returncode for part in (0, 1)] == [1, 0]
    assert list(wb.sweep(tmp_path).table()["train.options.broken"]) == [True, False]


def test_a_point_is_not_trained_again_when_the_grid_gains_a_key(tmp_path):
    (first,) = sweep(tmp_path, {RATE: np.float32([0.1])}).runs
    wider = sweep(tmp_path, {RATE: [0.1], "seed": [0, 1]})
    assert list(wider.table().seed) == [0, 1]
    assert list(wider.runs) == [first, "learning_rate=0.1,seed=1"]


@pytest.mark.filterwarnings("ignore:The best", "ignore:.*has changed", "ignore:.*was edited")
def test_after_a_fix_a_diverged_point_starts_afresh_and_finished_ones_are_named(tmp_path):
    def sweep_with(curvature, folder):
        source = Path(bowl.__file__).read_text().replace('"curvature", 1', f'"curvature", {curvature}')
        (tmp_path / "mine.py").write_text(source)
        config = wb.load_config("tiny", BOWL | {"train.task": f"{tmp_path}/mine.py:build"})
        return wb.sweep(tmp_path / folder, config, {RATE: [1e-6, 0.5]}, devices=1, progress=False).table()

    assert list(sweep_with(1e4, "edited").state) == ["finished", "diverged"]
    with pytest.warns(UserWarning, match="1 of the 2 points, such as learning_rate=1e-06, were trained before"):
        fixed = sweep_with(1, "edited")
    assert fixed.loss.iloc[1] == sweep_with(1, "fresh").loss.iloc[1]
    assert wb.Run.open(tmp_path / "edited" / "learning_rate=0.5").checkpoints


def test_each_point_has_a_mirror_of_its_own(tmp_path):
    config = wb.load_config("tiny", BOWL | {"checkpoint.remote": f"{tmp_path}/mirror"})
    result = wb.sweep(tmp_path / "sweep", config, {"seed": [0, 1]}, devices=1, progress=False)
    assert [run.mirrored for run in result.runs.values()] == [6, 6]
    assert sorted(os.listdir(tmp_path / "mirror")) == ["seed=0", "seed=1"]


def test_the_tasks_of_a_slurm_array_share_the_points(tmp_path, monkeypatch):
    for name, value in {"COUNT": 2, "MIN": 3, "MAX": 5, "STEP": 2}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    finished = []
    for task in (5, 3):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
        result = sweep(tmp_path, {"seed": range(3)})
        finished.append(list(result.table().state == "finished"))
    assert finished == [[False, True, False], [True, True, True]]
    assert_legible(wb.show(result))


@pytest.mark.parametrize(
    "grid, options, message",
    [
        ({"seed": 3}, {}, "grid's seed must be a list"),
        ({"seed": []}, {}, "no value for seed"),
        ({}, {}, "grid must be lists of values by key"),
        ({"optimizer.rate": [1.0]}, {}, "unknown key 'optimizer.rate'"),
        ({RATE: [0.1, -1]}, {}, "should be greater than 0"),
        ({"seed": range(10**9)}, {}, "may have 10,000 points"),
        ({"train.task": ["nowhere.py:build"], "seed": [0, 1]}, {}, "nowhere.py"),
        ({"train.options.source": ["https://me:password@example.org/a"]}, {}, "holds a URL with a password"),
        ({"placement.devices": [1, 2]}, {}, r"would train on 1 device\(s\) here, and not on 2"),
        ({"seed": [0]}, {"part": (2, 2)}, "no part 2 of 2"),
        ({"seed": [0]}, {"mesh": "fsdp=3"}, "3"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_made(tmp_path, grid, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        sweep(tmp_path / "sweep", grid, **options)
    assert os.listdir(tmp_path) == []


def test_another_experiment_in_the_same_directory_is_refused(tmp_path):
    sweep(tmp_path, {"seed": [1]})
    with pytest.raises(wb.WorkbenchError, match="different experiment: train.steps"):
        wb.sweep(tmp_path, wb.load_config("tiny", BOWL | {"train.steps": 9}), {"seed": [0, 1]}, devices=1)
    assert list(wb.sweep(tmp_path).table().index) == ["seed=1"] and not (tmp_path / "seed=0").exists()


@pytest.mark.thorough
def test_the_command_goes_on_after_a_kill(tmp_path):
    fixed = [f"{key}={value}" for key, value in BOWL.items()]
    command = [
        "sweep",
        "tiny",
        tmp_path,
        *fixed,
        "train.options={seconds: 0.3, curvature: 2}",
        f"{RATE}=0.1,4e-1",
        "--devices=1",
    ]
    with popen(*command) as killed:
        (saved,) = eventually(lambda: list(tmp_path.glob("learning_rate=0.4*/checkpoints/2")))
        killed.kill()
    run = wb.Run.open(saved.parents[1])
    times = list(run.metrics().time[:2])
    printed = cli(*command)
    assert "Point 2 of 2" in printed.stdout and "The best, by loss" in printed.stdout and "largest" in printed.stderr
    assert list(run.metrics().time[:2]) == times, "it went on, and did not start over"
    np.testing.assert_allclose(run.metrics().loss / run.metrics().loss[0], 0.04 ** np.arange(6), rtol=1e-3)
