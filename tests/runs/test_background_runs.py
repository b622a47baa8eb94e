"""Background runs, steered by commands."""

import asyncio
import json
import subprocess
import sys

import psutil
import pytest
from helpers import LONG, assert_same_losses, cli, eventually, long_reference, processes_of
from regression import assert_numpys_losses

import workbench as wb
from workbench.runs.commands import Command, CommandQueue

pytestmark = pytest.mark.thorough


def test_pause_resize_resume_and_stop(live):
    run = live(llama=True)
    assert run.pause().state == run.stop().state == run.checkpoint().state == "created"
    assert run.start(until=10, devices=8).state == "starting"
    for second_trainer in (run.start, lambda: run.train(devices=1), lambda: live(llama=True, checkpoint__keep=1)):
        with pytest.raises(wb.WorkbenchError, match="already training"):
            second_trainer()
    assert (run.wait().state, run.status.step, run.checkpoints) == ("paused", 10, [10])
    workers = processes_of(run, "worker")
    assert (run.resize(devices=4).state, run.status.devices) == ("paused", 4)
    with pytest.raises(wb.WorkbenchError, match="takes 3 devices, not 4"):
        run.resume(devices=4, mesh="fsdp=3")
    with pytest.raises(wb.WorkbenchError, match="not 2000"):
        run.resize(devices=2000)
    queue = CommandQueue(run.files)
    queue.post(resuming := Command("resume", "fsdp=2", 2))
    run.pause()  # while that compiles
    eventually(lambda: not queue.is_open(resuming))
    assert (run.status.state, run.status.step, run.status.devices) == ("paused", 10, 2)
    assert run.resume(devices=4, until=20).state in ("running", "paused")
    assert asyncio.run(run.until(1000)).step == 20
    assert run.pause() == run.pause()
    assert run.resume().state == run.resume().state == "running"
    before = run.wait(22).step
    assert run.resize(mesh="data=3,tensor=2").devices == 6
    assert run.status.step > before + 1, "it trains on while the new mesh compiles"
    run.wait(run.status.step + 2)
    before = run.status.step
    assert run.checkpoint().state == "running" and run.checkpoints[-1] >= before
    assert processes_of(run, "worker") == workers, "the state moved in memory"
    assert (run.stop().state, run.checkpoints[-1]) == ("stopped", run.status.step)
    assert list(run.metrics().devices.drop_duplicates()) == [8, 4, 6]
    assert_same_losses(run, long_reference(), steps=60)
    assert run.layout().mesh == {"data": 3, "tensor": 2}
    assert 0 < run.goodput().fraction < 1 and run.goodput().steps_redone == 0


def test_a_run_without_spare_devices_grows_in_a_new_process(live):
    run = live(placement__spare_devices=False)
    cli("resume", run.directory, "--devices=2", "--until=2")
    assert run.status.capacity == 2
    run.start(devices=1)
    assert run.wait(4).capacity == 1
    run.resize(devices=4)
    assert run.wait(run.status.step + 2).capacity == 4
    run.stop()
    assert list(run.metrics().devices.drop_duplicates()) == [2, 1, 4]
    assert_numpys_losses(run)


def test_a_run_outlives_its_starter_and_is_steered_without_jax(live):
    run = live(elastic__idle_seconds=0.5)
    code = (
        f"import sys, workbench as wb; run = wb.Run.open({str(run.directory)!r}); %s; assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code % "run.start(devices=1)"], check=True)
    run.wait(3)
    subprocess.run([sys.executable, "-c", code % "run.checkpoint(); run.metrics()"], check=True)
    assert cli("pause", run.directory).stdout.startswith("paused")
    eventually(lambda: not processes_of(run))
    step = json.loads(cli("status", run.directory, "--json").stdout)["step"]
    run.resume(until=step + 3)
    assert (run.wait().state, run.status.step, run.status.devices) == ("paused", step + 3, 1)


def test_idle_workers_leave_when_their_run_is_moved(live, tmp_path):
    run = live()
    run.start(until=2, devices=1)
    run.wait()
    moved = wb.Run.open(run.directory.rename(tmp_path / "moved"))
    newcomer = live(seed=1)
    eventually(lambda: not processes_of(run))
    assert (newcomer.status.state, len(newcomer.events())) == ("created", 0)
    assert (moved.status.state, moved.stop().state, moved.checkpoints) == ("paused", "stopped", [2])


def test_a_dead_run_never_reads_as_running(live):
    run = live()
    run.start(devices=1)
    run.wait(3)
    with pytest.raises(TimeoutError):
        run.wait(timeout=0.1)
    for process in processes_of(run, "supervisor") + processes_of(run, "worker"):
        process.kill()
    with pytest.raises(wb.RunFailed, match="was killed"):
        run.wait()


def test_a_workers_error_is_raised_by_wait(live):
    run = live(llama=True, optimizer__learning_rate=1e30)
    run.start(devices=1)
    with pytest.raises(wb.RunFailed, match="not finite"):
        run.wait()


def test_two_processes_give_the_single_device_losses(tmp_path):
    config = wb.load_config("tiny", LONG)
    assert (
        "in 2 processes"
        in cli(
            "train",
            "tiny",
            tmp_path,
            *(f"{k}={v}" for k, v in LONG.items()),
            "--devices=4",
            "--processes=2",
            "--until=25",
        ).stdout
    )
    run = wb.Run.create(tmp_path, config)
    assert {path.name for path in (tmp_path / "checkpoints/25/state").glob("ocdbt.*")} == {
        "ocdbt.process_0",
        "ocdbt.process_1",
    }
    run.train(until=30, devices=1)
    assert_same_losses(run, long_reference())


@pytest.mark.soak
def test_fifty_resizes_do_not_grow_memory_without_bound(live):
    run = live(llama=True, model__layers=1, optimizer__name="adamw")
    run.start(devices=1)
    run.wait(1)
    resident = []
    for index in range(50):
        run.resize(devices=[2, 1, 3, 1, 4, 1, 5, 1, 6, 1][index % 10])  # more meshes than programs are kept
        resident.append(psutil.Process(processes_of(run, "worker")[0].pid).memory_info().rss)
    assert max(resident[40:]) < 1.2 * max(resident[10:20])
