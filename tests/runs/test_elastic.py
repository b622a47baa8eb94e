"""Lost, frozen and returning workers."""

import signal

import pytest
import small_tasks
from helpers import assert_same_losses, eventually, long_reference, processes_of
from regression import assert_numpys_losses
from soak_kills import soak

import workbench as wb

pytestmark = pytest.mark.thorough


def running_on(run, devices):
    eventually(
        lambda: (status := run.status).state == "failed" or (status.state, status.devices) == ("running", devices)
    )
    return run.wait(run.status.step + 3)


def test_sigkill_at_random_moments(tmp_path):
    assert soak(tmp_path, kills=3)["steps"] > 10


def test_killed_frozen_and_terminated_workers(live):
    run = live(elastic__heartbeat_seconds=6, checkpoint__every=4)
    run.start(devices=2, processes=2)
    for rank, number in enumerate([signal.SIGKILL, signal.SIGSTOP]):
        running_on(run, 2)
        eventually(lambda: run.checkpoints)
        processes_of(run, "worker")[1 - rank].send_signal(number)
        eventually(lambda: run.status.state != "running")
    running_on(run, 2)
    redone = run.goodput().steps_redone
    processes_of(run, "worker")[1].terminate()
    assert (run.wait().state, run.checkpoints[-1]) == ("stopped", len(run.metrics()))
    assert list(run.events().event).count("lost") == 2 and run.goodput().steps_redone == redone
    assert_numpys_losses(run)


def test_carries_on_with_fewer_and_grows_back(live):
    run = live(llama=True, elastic__min_devices=1, checkpoint__every=4)
    run.start(devices=4, processes=2)
    running_on(run, 4)
    eventually(lambda: run.checkpoints)
    run.remove_worker()
    running_on(run, 2)
    run.add_worker()
    running_on(run, 4)
    assert run.resize(mesh="fsdp=2,tensor=2").mesh == "fsdp=2,tensor=2"
    running_on(run, 4)
    run.stop()
    assert list(run.metrics().devices[lambda d: d.diff() != 0]) == [4, 2, 4]
    assert_same_losses(run, long_reference(), steps=60)


def test_by_default_it_waits_for_every_device_then_gives_up(live):
    run = live(elastic__timeout_seconds=2)
    run.start(devices=1)
    for comes_back in (True, False):
        running_on(run, 1)
        run.remove_worker()
        eventually(lambda: run.status.phase == "waiting for devices")
        if comes_back:
            run.add_worker()
    with pytest.raises(wb.RunFailed, match="Only 0 of 1 devices came back within 2 s"):
        run.wait()


def test_gives_up_after_failures_without_progress(live):
    run = live(elastic__max_retries=1, checkpoint__every=10**6)
    run.start(devices=1)
    for _ in range(2):
        running_on(run, 1)
        processes_of(run, "worker")[0].kill()
        eventually(lambda: run.status.state != "running")
    with pytest.raises(wb.RunFailed, match="Gave up after 2 failures.*SIGKILL"):
        run.wait()


@pytest.mark.parametrize("devices, processes", [(4, 2), (3, 1)])
def test_a_worker_that_returns_after_a_resize_does_not_shrink_the_run(tmp_path, devices, processes):
    run = small_tasks.create(tmp_path, steps=10**6, seconds=0.05, settings={"elastic.min_devices": 1})
    try:
        run.start(devices=2, processes=2)
        running_on(run, 2)
        run.remove_worker()
        running_on(run, 1)
        run.resize(devices=devices)
        run.add_worker()
        eventually(lambda: run.status.processes == processes)
        run.wait(run.status.step + 30)
    finally:
        run.stop()
    assert list(run.metrics().devices[lambda d: d.diff() != 0])[-2:] == [1, devices]
