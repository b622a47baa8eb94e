"""When an old run's record is rewritten, and what that survives."""

import json
import os
import subprocess
import sys

import pytest
from test_3135cd3 import FOLLOWED, assert_goes_on_as_released, at_its_new_place, project  # noqa: F401

import workbench as wb
from workbench.runs.directory import locks, run_directory

pytestmark = pytest.mark.usefixtures("project")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def format_of(run):
    return json.loads((run.directory / "run.json").read_text())["format"]


def test_looking_at_an_old_run_writes_nothing():
    run = wb.Run.open("runs/lora")
    before = contents(run.directory)
    run = wb.Run.open("runs/lora")
    assert run.files.record.position.optimizer_start == 4 and int(run.restore(devices=1).step) == 6
    assert run.sample("the ", tokens=2) and run.export("export") and contents(run.directory) == before


@pytest.mark.thorough
def test_a_directory_that_cannot_be_written_to_opens():
    """Root may write anywhere, so the process gives up that right."""
    subprocess.run(["chmod", "-R", "a-w", "runs/chats"], check=True)
    without_rights = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    code = (
        "import workbench as wb; run = wb.Run.open('runs/chats'); print(run.status.step, run.restore(devices=1).step)"
    )
    assert subprocess.check_output([*without_rights, sys.executable, "-c", code], text=True).split() == ["4", "4"]


def test_a_run_that_an_older_release_is_training_is_left_alone():
    run = wb.Run.open("runs/chats")
    with locks.take_flock(run.directory / "owner.lock"):
        run.files.update_status(state="running")
        before = contents(run.directory)
        for attempt in (lambda: at_its_new_place("chats"), lambda: run.train(devices=1)):
            with pytest.raises(wb.WorkbenchError, match="Another process is already training"):
                attempt()
        assert contents(run.directory) == before


@pytest.mark.parametrize("writes", [0, 1, 2])
def test_a_kill_between_any_two_writes_loses_nothing(monkeypatch, writes):
    """Each write is atomic, so these are all the states that a kill can leave."""
    left = iter(range(writes))
    write = run_directory.write_atomically

    def write_or_die(*arguments, **options):
        if next(left, None) is None:
            raise SystemExit
        write(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(run_directory, "write_atomically", write_or_die)
        at_its_new_place("imports")
    assert wb.Run.open("runs/imports").checkpoints == [4]
    run = at_its_new_place("imports")
    assert_goes_on_as_released(run, FOLLOWED["runs"]["imports"])
    assert format_of(run) == 3 and "window_offset" not in (run.directory / "config.yaml").read_text()
