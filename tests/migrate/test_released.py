"""What releases promised. The scripts in released/ made the files, with the releases themselves."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import cli
from safetensors.numpy import load_file

import workbench as wb
from workbench.runs.mirror.fetching import fetch

RELEASED = Path(__file__).parent / "released"
FORMAT_1 = json.loads((RELEASED / "format-1.json").read_text())
FORMAT_2 = json.loads((RELEASED / "format-2.json").read_text())
# Another CPU or another JAX adds in another order. In half precision, that is enough to round the other way.
TOLERANCES = {"muon": 1e-5, "factory": 1e-5, "float16": 2e-3, "adamw": 1e-2}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(RELEASED)  # where the factory's module is
    with tarfile.open(RELEASED / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return lambda name: wb.Run.open(tmp_path / name)


@pytest.mark.parametrize("name", FORMAT_1["runs"])
def test_a_stored_run_resumes_to_the_releases_losses(stored, name):
    run = stored(name)
    assert (run.status.state, run.checkpoints, len(run.metrics()), run.parent) == ("paused", [4], 4, None)
    assert run.layout().mesh == {"fsdp": 2} and run.goodput().training > 0
    assert run.config.optimizer.ns_form == ("plain" if name == "float16" else "auto")
    assert (run.config.model.attention, run.config.train.whole_logits) == ("plain", True)
    assert run.train(progress=False).state == "finished"
    np.testing.assert_allclose(run.metrics().loss, FORMAT_1["runs"][name]["loss"], rtol=0, atol=TOLERANCES[name])


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["muon", "adamw", "factory"])
def test_a_stored_run_forks_samples_and_exports(stored, name, tmp_path):
    run, expected = stored(name), FORMAT_1["runs"][name]
    assert run.sample("def ", tokens=12, temperature=0.5) == expected["text"]
    fork = run.fork(tmp_path / "fork")
    fork.train(devices=1, progress=False)
    np.testing.assert_allclose(fork.metrics().loss, expected["loss"], rtol=0, atol=10 * TOLERANCES[name])
    if name != "factory":
        weights = load_file(run.export(tmp_path / "exported") / "model.safetensors")
        np.testing.assert_array_equal(weights["model.embed_tokens.weight"], run.restore().params["embedding"])


def test_the_config_that_made_a_stored_run_still_names_its_experiment(stored, tmp_path):
    config = shutil.copyfile(stored("float16").directory / "config.yaml", tmp_path / "mine.yaml")
    assert "ns_form" not in yaml.safe_load(config.read_text())["optimizer"]
    assert "paused at step 4" in cli("create", config, tmp_path / "float16", "checkpoint.keep=9").stdout
    assert (stored("float16").config.optimizer.ns_form, stored("float16").config.checkpoint.keep) == ("plain", 9)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A project of format 2, which is no longer where it was made."""
    with tarfile.open(RELEASED / "format-2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def at_its_new_place(name, directory=None):
    """Gives a run of `project` the config that made it, whose relative paths now lead elsewhere."""
    overrides = FORMAT_2["runs"][name]["overrides"] | {"checkpoint.remote": None}
    return wb.Run.create(directory or f"runs/{name}", wb.load_config("tiny", overrides))


def assert_the_releases_losses(run, name):
    expected = FORMAT_2["runs"][name]
    np.testing.assert_allclose(run.metrics().loss, expected["loss"], rtol=0, atol=1e-4)
    assert run.metrics().val_loss.iloc[-1] == pytest.approx(expected["val_loss"], abs=1e-4)


@pytest.mark.parametrize("name", FORMAT_2["runs"])
def test_a_run_of_format_2_opens_and_resumes_to_the_releases_losses(project, name):
    run = wb.Run.open(f"runs/{name}")
    assert (run.status.state, run.checkpoints[-1], len(run.metrics())) == ("paused", 4, 4)
    assert run.layout().leaves and run.goodput().training > 0
    run = at_its_new_place(name)
    assert run.train(progress=False).state == "finished"
    assert_the_releases_losses(run, name)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["documents", "optimizer", "long row", "sweep[lr=0.1]/run", "back\\slash"])
def test_a_run_of_format_2_forks_samples_and_exports(project, name):
    run = at_its_new_place(name)
    fork = run.fork("fork")
    fork.train(devices=1, progress=False)
    assert_the_releases_losses(fork, name)
    if not run.config.train.task:
        assert run.sample("the ", tokens=12, temperature=0) == FORMAT_2["runs"][name]["text"]
        weights = load_file(run.export("exported") / "model.safetensors")
        np.testing.assert_array_equal(weights["model.embed_tokens.weight"], run.restore().params["embedding"])


def test_a_mirror_of_format_2_is_fetched_resumed_from_its_code_and_written_to(project):
    with pytest.warns(UserWarning, match="released_hooks.py, which is not on this machine"):
        fetched = wb.Run.open(fetch(str(project / "mirror"), "fetched", step=2))
    (copy,) = fetched.directory.glob("code/**/*.py")
    assert copy.read_bytes() == (RELEASED / "released_hooks.py").read_bytes()
    run = wb.Run.create("fetched", fetched.config.override({"train.task": f"{copy}:task"}))
    run.train(progress=False)
    assert_the_releases_losses(run, "task")
    assert wb.Run.open(fetch(str(project / "mirror"), "again")).status.step == run.mirrored == 8


def test_a_checkpoint_without_its_index_is_read_and_left_as_it_is(project):
    folder = project / "runs/sweep[lr=0.1]/run/checkpoints/4"
    before = sorted(folder.rglob("*"))
    assert not (folder / "state/manifest.ocdbt").exists()
    expected = wb.restore_checkpoint("runs/task/checkpoints/4", "x=1")["state"]["weight"]
    np.testing.assert_array_equal(wb.restore_checkpoint(folder, "x=1")["state"]["weight"], expected)
    assert sorted(folder.rglob("*")) == before
