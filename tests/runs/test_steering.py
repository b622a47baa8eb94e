"""Commands in any order, from several clients, with faults between them."""

import concurrent.futures
import math
import shutil

import pytest
from helpers import eventually, processes_of
from steering_model import BAD_MESHES, Model, create, play

import workbench as wb
from workbench.runs.commands import MAX_BYTES, Command, CommandQueue


@pytest.fixture
def run(tmp_path):
    run = create(tmp_path / "run")
    yield run
    if run.directory.exists():
        run.stop()


def test_bad_arguments_are_refused_before_anything_starts(run):
    counts = [-1, 1.5, math.nan, True, "many", b"2", [1], {}, 10**5000, "9" * 5000, object()]
    calls = [(method, name) for method in (run.start, run.resume, run.resize) for name in ("devices", "processes")]
    calls += [(run.start, "until"), (run.resume, "until"), (run.train, "until"), (run.train, "devices")]
    calls += [(run.wait, "step"), (run.profile, "steps"), (run.start, "mesh"), (run.resize, "mesh")]
    for method, name in calls:
        for count in counts:
            with pytest.raises(wb.WorkbenchError):
                method(**{name: count})
    for timeout in (-1, math.nan, "soon", [1]):
        with pytest.raises(wb.WorkbenchError, match="timeout"):
            run.wait(timeout=timeout)
    for directory in (None, 3, "a\0b"):
        with pytest.raises(wb.WorkbenchError, match="must be a path"):
            wb.Run.open(directory)
    assert run.status.state == "created" and run.events().empty


def test_damaged_commands_are_refused_and_hold_up_no_other(run):
    queue = CommandQueue(run.files)
    texts = ["", "[]", '{"name": "dance"}', '{"name": "resize", "devices": 0}', '{"name": "profile", "steps": "x"}']
    texts.append(f'{{"name": "resize", "mesh": "{"a" * MAX_BYTES}=1"}}')
    damaged = [Command("pause") for _ in texts]
    for command, text in zip(damaged, texts):
        queue.post(command)
        (run.directory / "commands" / f"{command.id}.json").write_text(text)
    (run.directory / "commands" / "0.json").mkdir()
    queue.post(good := Command("stop"))
    assert queue.waiting() == [good]
    assert all("is damaged" in queue.collect(command) for command in damaged)


def test_a_restarted_group_does_not_repeat_what_the_last_one_began(run):
    queue = CommandQueue(run.files)
    begun, waiting = Command("resize", "fsdp=2", 2), Command("pause")
    for command in (begun, waiting):
        queue.post(command)
    queue.take(begun)
    queue.begin(same_launch=True)
    assert "lost" in queue.collect(begun) and queue.waiting() == [waiting]


def test_a_command_that_workers_never_heard_is_carried_out_by_the_client(run):
    with concurrent.futures.ThreadPoolExecutor(1) as thread, run.files.lock("owner"):
        run.files.set_state("paused")
        stopping = thread.submit(run.stop)
        eventually(CommandQueue(run.files).waiting)
    assert stopping.result().state == "stopped"


@pytest.mark.thorough
def test_a_resize_that_cannot_work_leaves_one_process_training(run):
    model = Model(run, seed=0, processes=[1])
    model.check()
    workers = processes_of(run, "worker")
    for mesh in ("tensor=-1", "expert=-1", "tensor=-1,data=1"):
        with pytest.raises(wb.WorkbenchError, match=BAD_MESHES[mesh]):
            run.resize(4, mesh)
        model.check()
    assert processes_of(run, "worker") == workers
    for action in (model.damage_a_command, model.stop, model.checkpoint):
        action()
        model.check()


@pytest.mark.thorough
def test_a_run_that_is_renamed_or_deleted_does_not_read_as_running(run, tmp_path):
    run.start(devices=1)
    run.wait(2)
    panel = wb.control_panel(run)
    assert panel.buttons["Remove worker"].disabled and not panel.buttons["Resize"].disabled
    moved = wb.Run.open(run.directory.rename(tmp_path / "moved"))
    panel.refresh()
    assert "running" not in panel.summary.value and "moved or deleted" in panel.error.value
    for method in (run.wait, run.pause, run.stop, run.checkpoint, run.resume, run.resize, run.remove_worker):
        with pytest.raises(wb.RunFailed, match="moved or deleted"):
            method()
    eventually(lambda: not processes_of(run))
    eventually(lambda: moved.status.state == "failed", seconds=10)  # an exiting process loses its name before its lock
    assert not run.directory.exists()
    shutil.rmtree(moved.directory)
    assert moved.status.state != "running"


@pytest.mark.thorough
def test_two_processes_survive_bad_resizes_and_obey_the_command_after_one(run):
    model = Model(run, seed=0, processes=[2])
    model.check()
    workers = processes_of(run, "worker")
    for mesh in ("data=-1", "expert=-1"):
        model.resize_to_a_bad_mesh(mesh, model.place)
        model.check()
    assert processes_of(run, "worker") == workers
    other = {"devices": 6, "processes": 2}
    model.resize_to_a_bad_mesh("data=-1", other)
    model.check()
    model.two_clients(model.pause, {"devices": 2, "processes": 1})
    model.check()
    panel = wb.control_panel(run)
    panel.processes.value = 2
    panel._click("Resize", None)
    assert panel._pending["Resize"].result().processes == 2
    model.place = {"devices": 2, "processes": 2}
    model.resume()
    model.check()
    model.two_clients(model.stop, other)
    model.check()
    assert run.goodput().steps_redone == 0


@pytest.mark.thorough
def test_random_commands_and_faults_agree_with_the_model(tmp_path):
    assert len(play(tmp_path / "run", actions=14, seed=36)) >= 10
