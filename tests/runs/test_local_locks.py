"""File systems whose `flock` is local to each host. A stand-in gives each process a host name, and locks of its own."""

import concurrent.futures
import itertools
import json
import os
import signal
import subprocess
import sys

import pytest
from helpers import ROOT, cli, eventually, popen
from small_tasks import create

import workbench as wb
from workbench.runs.directory import locks

STAND_IN = """
import fcntl, os, socket
fcntl.flock = lambda *_: None
socket.gethostname = lambda: os.environ["HOST"]
"""


@pytest.fixture
def on(tmp_path_factory):
    """Returns the environment of a process on a host."""
    folder = tmp_path_factory.mktemp("stand-in")
    (folder / "sitecustomize.py").write_text(STAND_IN)
    path = os.pathsep.join([str(folder), str(ROOT)])
    return lambda host, **more: os.environ | {"PYTHONPATH": path, "HOST": host, **more}


@pytest.mark.thorough
def test_a_second_host_cannot_take_the_run_and_can_watch_and_stop_it(tmp_path, on):
    run = create(tmp_path, steps=10**6, seconds=0.05)
    trainer = popen("resume", tmp_path, "--devices=1", env=on("ash"))
    eventually(lambda: run.status.step > 2)
    status = cli("status", tmp_path, env=on("birch")).stdout
    assert status.startswith("running") and "on ash" in status and "local to each host" in status
    for second_trainer in (lambda: run.train(devices=1), run.start):
        with pytest.raises(wb.WorkbenchError, match="already training.* on ash .*local to each host"):
            second_trainer()
    assert run.stop().state == "stopped" and not run.files.alive
    trainer.communicate(timeout=60)
    assert list(run.metrics().loss) == list(range(1, run.status.step + 1))


@pytest.mark.thorough
def test_a_host_that_froze_is_taken_over_and_writes_nothing_when_it_wakes(tmp_path, on):
    run = create(tmp_path, steps=10**6, seconds=0.5, settings={"elastic.heartbeat_seconds": 3, "checkpoint.every": 8})
    frozen = popen("resume", tmp_path, "--devices=1", "--until=1000", env=on("ash"))
    eventually(lambda: run.checkpoints and run.status.step - run.checkpoints[-1] < 5)  # between two saves
    frozen.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: run.status.state == "failed")
        run.train(until=run.status.step + 2, devices=1, progress=False)
        before = (run.status, run.checkpoints, len(run.metrics()))
    finally:
        frozen.send_signal(signal.SIGCONT)
    assert "Another host took over" in frozen.communicate(timeout=60)[1]
    assert (run.status, run.checkpoints, len(run.metrics())) == before


def test_of_hosts_that_come_at_once_only_one_gets_a_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(locks.fcntl, "flock", lambda *_: None)
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        for _ in range(20):
            rivals = [locks.Lock(tmp_path / "owner.lock") for _ in range(8)]
            tries = [threads.submit(lock.take, 0, 60) for lock in rivals]
            assert sum(not isinstance(each.exception(), locks.Held) for each in tries) == 1
            for lock in rivals:
                lock.close()
    assert len(os.listdir(tmp_path / "holders")) == 1


@pytest.mark.thorough
def test_a_holder_whose_clock_is_far_behind_is_known_by_its_heartbeat(tmp_path, on):
    code = f"""
import os, pathlib, time
from workbench.runs.directory import locks
touch = os.utime
os.utime = lambda path: touch(path, (time.time() - 3600,) * 2)
locks.Lock(pathlib.Path({str(tmp_path)!r}) / "owner.lock").take(0, 60)
time.sleep(1)
print(flush=True)
input()
"""
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=on("ash")
    ) as holder:
        holder.stdout.readline()
        assert locks.find_holder(tmp_path / "owner.lock", 60).host == "ash"
        holder.kill()
    assert locks.find_holder(tmp_path / "owner.lock", 60) is None


@pytest.mark.thorough
def test_a_group_trains_without_shared_locks_and_says_so(tmp_path, on):
    run = create(tmp_path)
    workers = [popen("worker", tmp_path, env=on("ash", RANK=str(rank), WORLD_SIZE="2")) for rank in range(2)]
    errors = [worker.communicate(timeout=120)[1] for worker in workers]
    assert "local to each host" in errors[0] and (run.status.step, run.status.processes) == (10, 2)


@pytest.mark.thorough
@pytest.mark.parametrize("are_local, status", [(True, "warning"), pytest.param(False, "ok", marks=pytest.mark.soak)])
def test_doctor_under_a_launcher_checks_the_group(tmp_path, on, are_local, status):
    environment = on("ash") if are_local else os.environ
    ranks = [environment | {"RANK": str(rank), "WORLD_SIZE": "2"} for rank in range(2)]
    for doctor in [popen("doctor", "--json", cwd=tmp_path, env=each) for each in ranks]:
        checks = json.loads(doctor.communicate(timeout=400)[0])["checks"]
        assert [checks[name]["status"] for name in ("group", "group locks", "group all-reduce")] == ["ok", status, "ok"]
        assert checks["group all-reduce"]["figures"]["bytes_per_second"] > 0
    assert not os.listdir(tmp_path)


def test_ctrl_c_at_any_line_of_taking_a_lock_leaves_the_run_free(tmp_path):
    run = create(tmp_path, steps=2)
    kept = []  # as a notebook keeps the last traceback

    def interrupt(frame, event, _):
        if frame.f_code.co_filename != locks.__file__:
            return None
        if event == "line" and next(lines) == len(kept):
            raise KeyboardInterrupt
        return interrupt

    while True:
        lines = itertools.count()
        sys.settrace(interrupt)
        try:
            with run.files.lock("owner"):
                sys.settrace(None)
                break
        except KeyboardInterrupt as error:
            kept.append(error)
        assert not run.files.alive, len(kept)
        with run.files.lock("owner", patience=0):
            pass
    assert len(kept) > 40 and run.train(devices=1, progress=False).state == "finished"
