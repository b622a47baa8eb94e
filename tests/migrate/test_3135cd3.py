"""What users stored with release 3135cd3. released/make_3135cd3.py made it, with that release."""

import functools
import http.server
import json
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
from released.make_3135cd3 import COMMON, FORKS, GRID, PORT, RUNS, SECRET, TEXT

import workbench as wb
from workbench.runs.mirror.fetching import fetch

RELEASED = Path(__file__).parent / "released"
FOLLOWED = json.loads((RELEASED / "3135cd3.json").read_text())


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The project, which is no longer where it was made."""
    with tarfile.open(RELEASED / "3135cd3.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def at_its_new_place(name):
    """Gives a run the config that made it, whose relative paths now lead elsewhere."""
    return wb.Run.create(f"runs/{name}", wb.load_config("tiny", COMMON | RUNS[name] | {"checkpoint.remote": None}))


def with_new_paths(directory):
    """Gives a run its own config, with the project's new place in it."""
    text = Path(directory, "config.yaml").read_text()
    Path(directory, "moved.yaml").write_text(text.replace("/tmp/3135cd3", str(Path.cwd())))
    return wb.Run.create(directory, wb.load_config(Path(directory, "moved.yaml"), {"checkpoint.remote": None}))


def assert_goes_on_as_released(run, expected):
    assert run.train(progress=False).state == "finished"
    np.testing.assert_allclose(run.metrics().loss, expected["loss"], rtol=0, atol=1e-4)
    assert run.metrics().val_loss.iloc[-1] == pytest.approx(expected["val_loss"], abs=1e-4)


@pytest.mark.parametrize("name", [*RUNS, *FORKS])
def test_a_run_opens_whole(project, name):
    run = wb.Run.open(f"runs/{name}")
    step = 4 if name in RUNS else 6
    assert (run.status.state, run.checkpoints[-1], len(run.metrics())) == ("paused", step, step)
    assert run.config.optimizer.ns_dtype == "float32", "on a GPU too, it keeps the arithmetic that it had"
    assert run.layout().leaves and run.goodput().training > 0
    assert run.parent is None if name in RUNS else run.parent["step"] == 4


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["chats", "mixture", "per_matrix", "experts", "imports"])
def test_the_call_that_made_a_run_continues_it(project, name):
    run, expected = at_its_new_place(name), FOLLOWED["runs"][name]
    assert run.config.optimizer.ns_dtype == "float32"
    assert_goes_on_as_released(run, expected)
    if name == "chats":
        assert run.sample("the ", tokens=12, temperature=0, step=4) == expected["text"]


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["lora", "reweighted", "skipped"])
def test_a_fork_resumes(project, name):
    assert_goes_on_as_released(with_new_paths(f"runs/{name}"), FOLLOWED["forks"][name])


@pytest.mark.thorough
def test_a_mirror_is_fetched_and_resumed(project):
    with pytest.warns(UserWarning, match="documents.jsonl, which is not on this machine"):
        fetch(str(project / "mirrors/experts"), "fetched")
    assert_goes_on_as_released(with_new_paths("fetched"), FOLLOWED["runs"]["experts"])


def copies_of_the_secret(folder):
    return [file for file in Path(folder).rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


@pytest.mark.thorough
def test_runs_that_hold_a_urls_secret_resume_and_do_not_pass_it_on(project, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(project / "cache"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=project)
    with http.server.HTTPServer(("127.0.0.1", PORT), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert_goes_on_as_released(wb.Run.open("runs/cooled"), FOLLOWED["forks"]["cooled"])
            run = wb.Run.open("runs/url")
            run.fork("passed on/fork")
            run = wb.Run.create(run.directory, run.config.override({"checkpoint.remote": project / "passed on/mirror"}))
            assert_goes_on_as_released(run, FOLLOWED["runs"]["url"])
        finally:
            server.shutdown()
    assert run.mirrored == 8 and not copies_of_the_secret("passed on")


@pytest.mark.thorough
def test_imported_files_that_the_release_copied_are_not_passed_on(project):
    assert copies_of_the_secret("runs/imports/checkpoints/4")
    run = at_its_new_place("imports")
    run.fork("passed on/fork")
    run = wb.Run.create(run.directory, run.config.override({"checkpoint.remote": project / "passed on/mirror"}))
    run.checkpoint()
    assert_goes_on_as_released(run, FOLLOWED["runs"]["imports"])
    with pytest.warns(UserWarning, match="my_keys.py, which is not on this machine"):
        fetched = wb.Run.open(fetch(str(project / "passed on/mirror"), "passed on/fetched", 4))
    assert fetched.restore(devices=1) and not copies_of_the_secret("passed on")


def test_a_sweep_opens_and_has_nothing_left_to_train(project):
    assert wb.sweep("sweep").table().to_dict("index") == FOLLOWED["sweep"]["table"]
    with pytest.warns(UserWarning, match="edge of the grid"):
        again = wb.sweep("sweep", wb.load_config("tiny", COMMON | TEXT), GRID, devices=1, progress=False)
    assert again.table().to_dict("index") == FOLLOWED["sweep"]["table"]
    assert all(list(run.events().event).count("starting") == 1 for run in again.runs.values())


def test_saved_reports_open_with_their_figures(project):
    report, expected = wb.load_audit("audit.json"), FOLLOWED["audit"]
    assert (report.flops, report.peak_bytes, report.mesh) == (
        expected["flops"],
        expected["peak_bytes"],
        expected["mesh"],
    )
    assert (list(report.table()["bytes"]), list(report.memory()["bytes"])) == (expected["bytes"], expected["memory"])
    record, expected = wb.load_all_reduce("all-reduce.json"), FOLLOWED["all_reduce"]
    assert record.fit() == pytest.approx(expected["fit"])
    assert list(map(list, record.crossovers())) == expected["crossovers"]
