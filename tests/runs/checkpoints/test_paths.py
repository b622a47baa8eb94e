"""Any legal path works wherever one is taken."""

import os
import random
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import small_tasks
from corpus_files import json_lines, texts, write, write_tokenizer
from helpers import assert_same_state, cli
from odd_names import odd_name, odd_names
from orbax.checkpoint import v1 as ocp
from safetensors.numpy import load

import workbench as wb
from workbench.runs.checkpoints import orbax_paths
from workbench.runs.mirror.fetching import fetch

NAMES = odd_names(random.Random(0), 3)


@pytest.mark.parametrize("name", NAMES, ids=ascii)
@pytest.mark.thorough
def test_a_project_under_an_odd_name(tmp_path, monkeypatch, name):
    top = tmp_path / name
    monkeypatch.setenv("WORKBENCH_CACHE", str(top / "cache"))
    write(top / "data" / f"{name}.jsonl", json_lines(texts(40)))
    shutil.move(write_tokenizer(tmp_path / "plain"), top / "tokenizer")
    overrides = {"model.layers": 1, "optimizer.name": "adamw", "train.steps": 2, "checkpoint.remote": top / "mirror"}
    overrides |= {"data.path": top / "data", "data.tokenizer": top / "tokenizer", "train.tensorboard": True}
    run = wb.Run.create(top / name, wb.load_config("tiny", overrides))
    run.train(devices=2, progress=False)
    state = run.restore(devices=1)
    assert_same_state(run.fork(top / f"{name}-fork").restore(devices=1), state)
    assert_same_state(wb.Run.open(fetch(str(top / "mirror"), top / f"{name}-fetched")).restore(devices=1), state)
    exported = run.export(top / f"{name}-export")
    np.testing.assert_array_equal(
        load((exported / "model.safetensors").read_bytes())["lm_head.weight"], state.params["head"]
    )
    again = wb.Run.create(
        top / "again", wb.load_config("tiny", {"model.pretrained": str(exported), "data.path": top / "data"})
    )
    np.testing.assert_array_equal(again.restore(0, devices=1).params["head"], state.params["head"])
    assert os.listdir(tmp_path) == [name] and list((top / "cache/tokens").glob("*.bin"))


@pytest.mark.parametrize("seed", range(4))
def test_a_run_is_renamed_at_random_between_its_checkpoints(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.chdir(tmp_path)
    name = odd_name(rng)
    small_tasks.create(name, settings={"checkpoint.keep": 1}).train(until=2, devices=2, progress=False)
    moved = wb.Run.open(shutil.move(name, odd_name(rng)))
    moved.train(until=4, devices=1, progress=False)
    assert moved.restore() == 4 and moved.checkpoints == [4] and len(os.listdir()) == 1


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_another_programs_checkpoint_is_moved_to_an_odd_name(tmp_path, name):
    ocp.save(tmp_path / "plain" / "3", {"weight": jnp.arange(6.0)})
    folder = shutil.move(tmp_path / "plain", tmp_path / name)
    assert [leaf.name for leaf in wb.inspect_checkpoint(folder).leaves] == ["weight"]
    np.testing.assert_array_equal(wb.restore_checkpoint(folder, "x=2")["weight"], np.arange(6))


@pytest.mark.thorough
def test_the_commands_and_two_processes_under_an_odd_name(tmp_path):
    name = "[a] " + "".join(NAMES)
    shutil.copy(small_tasks.__file__, write(tmp_path / name / "task.py", ""))
    overrides = [f"train.task={name}/task.py:build", "train.options={fault: null}", "train.steps=4"]
    overrides.append(f"checkpoint.remote={tmp_path / name}/mirror")
    cli("train", "tiny", f"{name}/run", *overrides, "--devices=2", "--processes=2", cwd=tmp_path)
    assert "Step 4 is mirrored" in cli("status", f"{name}/run", cwd=tmp_path).stdout
    assert wb.Run.open(tmp_path / name / "run").restore(devices=1) == 4


def test_a_checkpoint_whose_index_is_missing_is_not_reported(tmp_path, monkeypatch):
    run = small_tasks.create(tmp_path / "sweep[1]", settings={"checkpoint.keep": 1})
    run.train(until=2, devices=1, progress=False)
    saved = orbax_paths._is_plain
    monkeypatch.setattr(orbax_paths, "_is_plain", lambda path: "staging" in str(path) or saved(path))
    with pytest.raises(wb.RunFailed, match="Saving step 4 failed.*lists only 0 of the 1 shards"):
        run.train(progress=False)
    assert run.checkpoints == list(run.events().query("event == 'checkpoint'").step) == [2]


def test_a_checkpoint_whose_index_lacks_an_array_is_not_reported(tmp_path, monkeypatch):
    keys = orbax_paths.keys
    monkeypatch.setattr(
        orbax_paths, "keys", lambda folder: [key for key in keys(folder) if not orbax_paths.is_header(key)]
    )
    run = small_tasks.create(tmp_path)
    with pytest.raises(wb.RunFailed, match="does not list 1 array, such as state"):
        run.train(devices=1, progress=False)
    assert run.checkpoints == []


@pytest.mark.thorough
def test_files_in_the_working_directory_hide_no_module_and_can_be_imported(tmp_path, monkeypatch):
    for name in ("random", "workbench", "json"):
        write(tmp_path / f"{name}.py", "raise SystemExit('the wrong module')")
    write(tmp_path / "helper.py", Path(small_tasks.__file__).read_text())
    write(tmp_path / "mine.py", "def build(config, mesh):\n    import helper\n    return helper.build(config, mesh)")
    monkeypatch.chdir(tmp_path)
    run = small_tasks.create("run", settings={"train.task": "mine.py:build"})
    run.start(devices=1)
    assert run.wait().step == 10


@pytest.mark.parametrize("module", ["jax", "psutil"], ids=["worker", "supervisor"])
def test_a_process_that_dies_at_start_up_has_its_error_shown(tmp_path, monkeypatch, module):
    write(tmp_path / "broken" / f"{module}.py", "raise ImportError('a library is broken')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "broken"))
    run = small_tasks.create(tmp_path / "run")
    run.start(devices=1)
    with pytest.raises(wb.RunFailed, match=f"ImportError: a library is broken.*{module}.py"):
        run.wait()
