"""The control panel without a browser. Most runs here have no workers: the test writes their status."""

import json
import shutil
import subprocess
import sys
import threading

import pytest
from helpers import eventually, uninterrupted
from typer.testing import CliRunner

import workbench as wb
from workbench import cli
from workbench.runs import panel as panel_module
from workbench.runs.directory import recovery
from workbench.runs.group import Group
from workbench.runs.placement import Placement
from workbench.runs.workers import supervisor


@pytest.fixture
def run(tmp_path):
    return wb.Run.create(tmp_path / "run", "tiny")


def settled(panel):
    """Waits for the panel's commands, and returns what it then shows as errors."""
    eventually(lambda: panel.refresh(picture=False) or not panel._pending)
    return panel.error.value


def status_command(run, *flags):
    return CliRunner().invoke(cli.app, ["status", str(run.directory), *flags], catch_exceptions=False).stdout


def test_it_offers_meshes_and_process_counts_that_fit(run, tmp_path):
    panel = wb.control_panel(run)
    assert [name for name, button in panel.buttons.items() if not button.disabled] == ["Start"]
    panel.devices.value = 6
    assert panel.mesh.value == "fsdp=6" and panel.processes.options == (1, 2, 3, 6)
    splitting = {mesh for mesh in panel.mesh.options if "context" in mesh}  # of 2, 3 and 6, only 2 divides 32 tokens
    assert splitting == {"data=3,context=2", "fsdp=3,context=2", "tensor=3,context=2"}
    assert len(panel.mesh.options) == 9 + len(splitting)
    assert panel_module.mesh_choices(run.config, "context=4", 3)[0] == "fsdp=3"
    with pytest.raises(wb.WorkbenchError, match="wb.Run.open"):
        wb.control_panel(str(run.directory))


def test_a_double_click_on_any_button_sends_one_command(run, monkeypatch):
    panel, sent = wb.control_panel(run), []
    monkeypatch.setattr(panel_module, "DOUBLE_CLICK_SECONDS", 3600)
    for name, button in panel.buttons.items():
        monkeypatch.setattr(run, name.lower().replace(" ", "_"), lambda name=name, **_: sent.append(name))
        button.click()
        settled(panel)  # so even a command that returns at once is not sent twice
        button.click()
    settled(panel)
    assert sent == list(panel.buttons)

    monkeypatch.setattr(panel_module, "DOUBLE_CLICK_SECONDS", 0)
    release = threading.Event()
    monkeypatch.setattr(run, "pause", lambda: release.wait(60) and sent.append("slow"))
    for _ in range(2):
        panel.refresh(picture=False)
        panel.buttons["Pause"].click()
    release.set()
    settled(panel)
    assert sent[len(panel.buttons) :] == ["slow"]


def test_an_old_refusal_never_hides_a_later_failure(run):
    panel = wb.control_panel(run)
    panel.buttons["Remove worker"].click()
    assert "Remove worker: Workers can be taken away" in settled(panel)
    run.files.fail("The disk is full.")
    assert "The disk is full." in settled(panel) and "Remove worker" not in panel.error.value
    panel.buttons["Add worker"].click()
    assert "Add worker: Workers can be" in settled(panel) and "The disk is full." in panel.error.value


def test_going_back_past_a_damaged_checkpoint_is_reported_until_the_next_start(tmp_path):
    run = wb.Run.open(shutil.copytree(uninterrupted().directory, tmp_path / "run"))
    (run.directory / "checkpoints/60/manifest.json").write_text("{")
    with pytest.warns(UserWarning, match="damaged"):
        recovery.choose_start(run.files, Group())
    panel = wb.control_panel(run)
    for shown in (panel.error.value, repr(panel), status_command(run)):
        assert "checkpoint of step 60 is damaged" in shown and "step 40 is used" in shown
    run.files.log_event("starting", 40)
    assert not settled(panel)


def test_a_wait_for_devices_says_so_until_they_are_back(run):
    placement = Placement("fsdp=4", 4, 2)
    with supervisor.claim(run.files, placement, None):
        run.remove_worker()
        waiter = threading.Thread(target=supervisor.Supervisor(run.files, placement)._wait_for_capacity)
        waiter.start()
        try:
            eventually(lambda: run.status.message)
            for shown in (wb.control_panel(run).summary.value, status_command(run)):
                assert "waiting for devices at step 0 of 60. Waiting for 4 devices, with 2 available." in shown
            assert json.loads(status_command(run, "--json"))["phase"] == "waiting for devices"
        finally:
            run.add_worker()
            waiter.join()
        assert (run.status.phase, run.status.message) == ("starting", "")


def test_its_text_is_a_summary_that_says_how_to_reconnect(run, monkeypatch):
    monkeypatch.chdir(run.directory.parent)
    panel = wb.control_panel(run)
    run.files.set_state("paused", step=7)
    panel.refresh()
    first, *_, last = repr(panel).splitlines()
    assert first == "run: paused at step 7 of 60."
    subprocess.run([sys.executable, "-c", f"{last}.refresh()"], check=True)


def test_a_finished_run_says_how_to_go_on():
    assert "run.fork(" in wb.control_panel(uninterrupted()).summary.value


def test_the_choosers_show_the_present_placement_after_a_refusal(run):
    panel = wb.control_panel(run)
    panel.devices.value = 3
    panel.buttons["Remove worker"].click()
    assert settled(panel)
    assert (panel.devices.value, panel.mesh.value) == (8, "fsdp=8")


def test_a_group_that_restarts_with_fewer_workers_shows_where_it_is_going(run):
    placement = Placement("fsdp=4", 4, 2)
    with supervisor.claim(run.files, placement, None):
        supervisor.Supervisor(run.files, placement)._announce_group(1)
        panel = wb.control_panel(run)
    assert "starting at step 0 of 60 on fsdp=2 (2 devices)" in panel.summary.value
    assert (panel.devices.value, panel.mesh.value, panel.processes.value) == (2, "fsdp=2", 1)
