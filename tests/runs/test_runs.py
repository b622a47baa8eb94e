import json
import os
import shutil
import signal

import jax
import numpy as np
import pytest
from helpers import assert_same_losses, assert_same_state, cli, eventually, popen, uninterrupted
from orbax.checkpoint import v1 as ocp

import workbench as wb


@pytest.mark.thorough
def test_resumed_on_the_same_mesh_is_bit_for_bit(tmp_path):
    cli("train", "tiny", tmp_path, "--devices", 8, "--until", 25)
    assert json.loads(cli("status", tmp_path, "--json").stdout)["state"] == "paused"
    assert "finished at step 60" in cli("resume", tmp_path).stdout
    run = wb.Run.open(tmp_path)
    assert_same_losses(run, uninterrupted(8), tolerance=0)
    assert_same_state(run.restore(), uninterrupted(8).restore())
    assert run.checkpoints == [20, 25, 40, 60]


@pytest.mark.thorough
def test_resumed_on_other_device_counts_in_new_processes(tmp_path):
    counts = [8, 4, 3, 7, 1, 8]
    for leg, devices in enumerate(counts, 1):
        cli("train", "tiny", tmp_path, "--devices", devices, "--until", 10 * leg)
    run = wb.Run.open(tmp_path)
    assert list(run.metrics().devices) == list(np.repeat(counts, 10))
    assert_same_losses(run, uninterrupted(8))


@pytest.mark.parametrize("mesh", ["fsdp=4,tensor=2", "fsdp=5"])
@pytest.mark.thorough
def test_fifty_steps_on_another_mesh(tmp_path, mesh):
    run = wb.Run.create(tmp_path, "tiny")
    run.train(until=10, devices=8)
    cli("resume", tmp_path, "--mesh", mesh)
    assert run.status.mesh == mesh
    assert_same_losses(run, uninterrupted(8))


def test_restores_identically_anywhere_and_with_plain_orbax():
    run = uninterrupted(8)
    saved, mesh = run.restore(40), wb.make_mesh("fsdp=3,tensor=2")
    assert int(saved.step) == 40
    for where in ({"devices": 1}, {"devices": 4}, {"mesh": mesh}):
        assert_same_state(state := run.restore(40, **where), saved)
    assert state.params["head"].sharding.mesh == mesh
    plain = ocp.load(run.directory / "checkpoints" / "40")
    jax.tree.map(np.testing.assert_array_equal, plain["params"], saved.params)


def test_relative_paths_with_a_tilde_and_spaces_and_a_move(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    wb.Run.create("my runs/a b", "tiny").train(until=5, devices=1)
    shutil.move("my runs/a b", "moved run")
    run = wb.Run.open("~/moved run")
    assert run.train().state == "finished"
    assert_same_losses(run, uninterrupted(), tolerance=0)


def test_fork(tmp_path):
    parent = uninterrupted()
    same = parent.fork(tmp_path / "same", step=20)
    same.train(devices=1)
    assert_same_losses(same, parent, tolerance=0)
    other = parent.fork(tmp_path / "other", step=40, overrides={"optimizer.learning_rate": 1e-4})
    other.train(devices=1)
    assert list(other.metrics().loss == parent.metrics().loss) == [True] * 41 + [False] * 19
    with pytest.raises(wb.WorkbenchError, match="model.width"):
        parent.fork(tmp_path / "wide", overrides={"model.width": 96})
    with pytest.raises(wb.WorkbenchError, match=r"no checkpoint of step 7. The run has \[20, 40, 60\]"):
        parent.fork(tmp_path / "seven", step=7)


@pytest.mark.parametrize("number, state", [(signal.SIGINT, "paused"), (signal.SIGTERM, "stopped")])
@pytest.mark.thorough
def test_a_signal_finishes_the_step_and_checkpoints(tmp_path, number, state):
    run = wb.Run.create(tmp_path, wb.load_config("tiny", {"train.steps": 100_000}))
    process = popen("resume", tmp_path, "--devices", 1)
    eventually(lambda: run.status.step > 3)
    process.send_signal(number)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert (run.status.state, run.checkpoints[-1]) == (state, len(run.metrics()))
    assert run.train(until=run.status.step + 2).step == len(run.metrics())


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_checkpoint(tmp_path):
    overrides = {"optimizer.learning_rate": 1e30, "checkpoint.every": 1, "checkpoint.keep": 1}
    run = uninterrupted().fork(tmp_path, step=20, overrides=overrides)
    with pytest.raises(wb.RunFailed, match="Step 21 was not finite"):
        run.train(devices=1)
    assert (run.status.state, run.checkpoints) == ("failed", [20])
    assert_same_state(run.restore(devices=1), uninterrupted().restore(20))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("train tiny new --mesh fsdp=3 --devices 8", "takes 3 devices, not 8"),
        ("train tiny new --mesh fsdq=8", "Did you mean 'fsdp'"),
        ("train tiny new --devices 3 --processes 2", "do not divide"),
        ("train tiny new train.stepz=4", "Did you mean 'steps'"),
        ("train tiny new steps", "KEY=VALUE"),
        ("train none.yaml new", "neither a file nor a bundled config"),
        ("train tiny new data.path=none.txt", "no file or folder"),
        ("train tiny .", "not empty"),
        ("train tiny run seed=1 train.steps=9", "seed is 0 there and 1 here; train.steps is 60"),
        ("resume .", "not a run directory"),
    ],
)
@pytest.mark.thorough
def test_bad_input_gets_one_line_and_no_traceback(tmp_path, arguments, message):
    wb.Run.create(tmp_path / "run", "tiny")
    result = cli(*arguments.split(), check=False, cwd=tmp_path)
    assert result.returncode == 1 and message in result.stderr and result.stderr.count("\n") == 1
    assert os.listdir(tmp_path) == ["run"]


def test_a_newer_format_is_refused(tmp_path):
    wb.Run.create(tmp_path, "tiny")
    (tmp_path / "run.json").write_text('{"format": 4}')
    with pytest.raises(wb.WorkbenchError, match="Upgrade"):
        wb.Run.open(tmp_path)


def test_init_keeps_the_users_edits(tmp_path):
    cli("init", tmp_path)
    (tmp_path / "configs" / "tiny.yaml").write_text("seed: 7")
    cli("init", tmp_path)
    assert wb.load_config(tmp_path / "configs" / "tiny.yaml").seed == 7
    assert (tmp_path / "notebooks" / "00_quickstart.ipynb").exists()
