"""Steps that hang, and stops that must end them."""

import concurrent.futures
import itertools
import json
import os
import signal
import subprocess
import sys
import time

import pytest
from helpers import cli, eventually, popen, processes_of
from small_tasks import create, line_of

import workbench as wb
from workbench.runs.checkpoints import arrays
from workbench.runs.watchdog import handlers, watchdog

QUICK = {"elastic.step_timeout_seconds": 1, "elastic.max_retries": 1}
IN_WORKERS = QUICK | {"elastic.step_timeout_seconds": 4}  # they share their cores with other tests


def hangs_of(run):
    """Workers that stall in the same instant may each record it, as one attempt."""
    hung = (event for event in run.files.events.read() if event["event"] in ("hung", "starting"))
    in_one_group = itertools.groupby(hung, lambda event: (event["event"], event.get("attempt")))
    return [next(events) for (name, _), events in in_one_group if name == "hung"]


def assert_one_row_for_each_step(run, steps):
    assert list(run.metrics().step) == list(run.metrics().loss) == list(range(1, steps + 1))


@pytest.mark.parametrize("step, kept", [(7, [2, 4, 6]), (1, [])])
def test_past_the_users_limit_run_train_fails_and_can_be_called_again(tmp_path, step, kept):
    run = create(tmp_path / "run", "sleep", settings=QUICK, at=step, once=str(tmp_path / "struck"))
    message = f"Step {step} hung for 1 s. Worker 0 was reading the batch at .*{line_of('sleeps')}"
    with pytest.raises(wb.RunFailed, match=message):
        run.train(devices=2, progress=False)
    assert [hang["step"] for hang in hangs_of(run)] == [step]
    assert (run.status.state, run.checkpoints) == ("failed", kept) and line_of("sleeps") in run.status.message
    assert run.train(devices=2, progress=False).state == "finished"
    assert_one_row_for_each_step(run, 10)


def test_by_default_run_train_only_says_where_a_slow_step_is(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(watchdog, "LEAST_STEP_SECONDS", 0.5)
    monkeypatch.setattr(watchdog, "STEP_MULTIPLE", 0)
    run = create(tmp_path, "sleep", sleep=2)
    assert run.train(devices=1, progress=False).state == "finished" and not hangs_of(run)
    (said,) = capsys.readouterr().err.splitlines()
    assert said.startswith("Step 7 has taken 0.5 s so far, and is reading the batch at") and line_of("sleeps") in said
    assert run.metrics().seconds.idxmax() == 6 and run.goodput().steps_redone == 0


@pytest.mark.thorough
def test_after_a_restart_a_slow_batch_gets_through(tmp_path):
    run = create(tmp_path, "sleep", settings={"checkpoint.every": 5}, at=8, sleep=6)
    code = f"""
import sys
from workbench import cli
from workbench.runs.watchdog import watchdog
watchdog.LEAST_STEP_SECONDS, watchdog.STEP_MULTIPLE = 3, 0
sys.argv[1:] = ["worker", {str(tmp_path)!r}]
cli.main()
"""
    assert [subprocess.run([sys.executable, "-c", code]).returncode for _ in range(2)] == [os.EX_TEMPFAIL, 0]
    assert_one_row_for_each_step(run, 10)
    assert run.goodput().steps_redone == 1, "step 6; step 7 was in flight, and had no row yet"


@pytest.mark.thorough
def test_compiling_evaluating_and_saving_do_not_trip_it(tmp_path, monkeypatch):
    seal = arrays.seal_share
    monkeypatch.setattr(arrays, "seal_share", lambda *arguments: time.sleep(1.5) or seal(*arguments))
    run = create(tmp_path, steps=5, settings=QUICK | {"train.eval_every": 5}, slow_build=1.5, slow_evaluation=1.5)
    assert run.train(devices=1, progress=False).state == "finished" and not hangs_of(run)


def test_the_default_limit_follows_the_steps(tmp_path):
    run = create(tmp_path)
    run.files.log_event("hung", 9, attempt=1, message="Step 9 hung.")
    dog = watchdog.Watchdog(run.files, 0, 1, handler=None)
    assert dog.step_limit(1) == 3600
    dog.placed(8, [{"seconds": 0.1, "devices": 8}])
    assert (dog.step_limit(8), dog.step_limit(9)) == (300, 3600)
    for seconds, limit in [(0.1, 120), (50, 1000), (1, 1000)]:
        dog.note_step(seconds)
        assert dog.step_limit(8) == limit
    dog.placed(2)
    assert dog.step_limit(8) == 4000


def test_a_limit_that_the_user_has_set_stays_after_a_hang(tmp_path):
    run = create(tmp_path, settings=QUICK)
    run.files.log_event("hung", 9, attempt=1, message="Step 9 hung.")
    assert watchdog.Watchdog(run.files, 0, 1, handler=None).step_limit(9) == 1


def test_a_step_that_raises_on_every_device_fails_at_once_with_its_line(tmp_path):
    run = create(tmp_path, "raise everywhere")
    with pytest.raises(wb.WorkbenchError, match=f"Step 7 raised ValueError at .*{line_of('raises')}.*no step here"):
        run.train(devices=1, progress=False)
    assert run.checkpoints[-1] == 6


def stop_once_it_hangs(run):
    eventually(lambda: run.status.step == 6 and 6 in run.checkpoints)
    return wb.Run.open(run.directory).stop()


@pytest.mark.parametrize("limit", [10**5, None])
def test_stop_ends_a_hung_run_long_before_its_step_timeout(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(watchdog, "STOP_MULTIPLE", 0)
    monkeypatch.setattr(watchdog, "LEAST_STOP_SECONDS", 1)
    run = create(tmp_path, "sleep", settings={"elastic.step_timeout_seconds": limit})
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        stopping = thread.submit(stop_once_it_hangs, run)
        run.train(devices=1, progress=False)
    assert (stopping.result().state, run.status.step) == ("stopped", 6) and line_of("sleeps") in run.status.message
    assert len(hangs_of(run)) == bool(limit)


@pytest.mark.thorough
def test_a_thread_that_cannot_be_interrupted_lets_go_of_the_run(tmp_path):
    run = create(tmp_path, "sleep", settings=QUICK)
    code = f"""
import threading, workbench as wb
from workbench.runs.watchdog import handlers
handlers.BACKSTOP_SECONDS = 1
run = wb.Run.open({str(tmp_path)!r})
threading.Thread(target=run.train, kwargs={{"devices": 1}}, daemon=True).start()
input()
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL):
        eventually(lambda: run.status.state != "created")
        with pytest.raises(wb.RunFailed, match="Step 7 hung.*run.resume"):
            run.wait(timeout=120)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "fault, processes, worker, line",
    [("sleep", 2, 1, "sleeps"), ("raise", 1, 0, "raises"), ("raise", 2, 1, "raises")],
)
def test_workers_say_where_they_are_stuck_restart_and_give_up(tmp_path, fault, processes, worker, line):
    run = create(tmp_path, fault, settings=IN_WORKERS, worker=worker, seconds=0.2)
    run.start(devices=2, processes=processes)
    with pytest.raises(wb.RunFailed, match=f"Gave up after 2 .*Step 7 .*Worker {worker} .*{line_of(line)}"):
        run.wait(timeout=240)
    assert {(hang["step"], hang["worker"]) for hang in hangs_of(run)} == {(7, worker)}
    assert [hang["attempt"] for hang in hangs_of(run)] in ([1, 2], [1, 1, 2])  # step 6 may not have been saved at first
    assert run.restore(devices=1) == run.checkpoints[-1]


@pytest.mark.thorough
def test_a_call_that_keeps_pythons_lock_is_ended_too(tmp_path):
    run = create(tmp_path / "run", "spin", settings=IN_WORKERS, once=str(tmp_path / "struck"))
    run.start(devices=1)
    assert run.wait(timeout=240).state == "finished"
    (lost,) = run.events().query("event == 'lost'").message
    assert "Step 7 hung" in lost and line_of("keeps the lock") in lost and len(hangs_of(run)) == 1
    assert "in batch" in (run.directory / "logs/stuck-0.txt").read_text()
    assert_one_row_for_each_step(run, 10)


@pytest.mark.thorough
def test_the_command_gets_out_of_blocked_devices_and_goes_on(tmp_path):
    run = create(tmp_path / "run", "raise", settings=IN_WORKERS, once=str(tmp_path / "struck"))
    result = cli("resume", run.directory, "--devices=2")
    assert "finished at step 10" in result.stdout and line_of("raises") in result.stderr
    assert_one_row_for_each_step(run, 10)


@pytest.mark.thorough
def test_a_script_whose_devices_are_blocked_is_told_so_and_ends(tmp_path):
    create(tmp_path, "raise")
    code = f"import workbench as wb; wb.Run.open({str(tmp_path)!r}).train(devices=2)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert result.returncode and "RunFailed: Step 7 raised on only some devices" in result.stderr
    assert "Restart Python" in wb.Run.open(tmp_path).status.message


@pytest.mark.thorough
@pytest.mark.parametrize("how", ["stop", "SIGTERM"])
@pytest.mark.parametrize("launcher", ["start", "resume", "worker"])
def test_a_hung_run_ends_within_the_stop_timeout(tmp_path, launcher, how):
    run = create(tmp_path, "sleep", settings={"elastic.step_timeout_seconds": 10**5, "elastic.stop_timeout_seconds": 2})
    process = run.start(devices=1) if launcher == "start" else popen(launcher, tmp_path)
    eventually(lambda: 6 in run.checkpoints)
    if how == "stop":
        run.stop()
    else:
        processes_of(run, "supervisor" if launcher == "start" else launcher)[0].terminate()
    assert (run.wait(timeout=60).state, run.status.step) == ("stopped", 6) and line_of("sleeps") in run.status.message
    if launcher != "start":
        process.communicate(timeout=60)
        assert process.returncode == (0 if how == "stop" else 128 + signal.SIGTERM)


@pytest.mark.thorough
@pytest.mark.parametrize("launcher, whom", [("resume", "resume"), ("start", "worker"), ("start", "")])
def test_a_pause_and_a_suspension_do_not_trip_it(tmp_path, launcher, whom):
    """Stopping every process is what pausing a container does, or closing a laptop."""
    limits = {"elastic.step_timeout_seconds": 3, "elastic.heartbeat_seconds": 5}
    run = create(tmp_path, steps=10**6, settings=limits, seconds=0.3)
    process = run.start(devices=1) if launcher == "start" else popen(launcher, tmp_path, "--devices=1")
    eventually(lambda: run.status.step > 1)
    suspended = processes_of(run, whom)
    for each in suspended:
        each.suspend()
    time.sleep(3 + handlers.BACKSTOP_SECONDS + 1)
    for each in suspended:
        each.resume()
    step = run.status.step
    eventually(lambda: run.status.step > step + 2)
    if launcher == "start":
        run.pause()
        time.sleep(4)
    assert run.stop().state == "stopped" and not {"hung", "lost"} & set(run.events().event)
    if launcher != "start":
        process.communicate(timeout=60)


@pytest.mark.thorough
def test_a_worker_asks_its_launcher_for_another_try_until_it_has_none(tmp_path):
    create(tmp_path, "sleep", settings=IN_WORKERS)
    for code, retry in [(os.EX_TEMPFAIL, True), (2, False)]:
        assert cli("worker", tmp_path, check=False).returncode == code
        status = json.loads(cli("status", tmp_path, "--json").stdout)
        assert (status["state"], status["retry"]) == ("failed", retry) and line_of("sleeps") in status["message"]


@pytest.mark.thorough
def test_a_signal_to_the_tasks_own_child_stops_nothing(tmp_path):
    create(tmp_path, "end a child", settings={"elastic.stop_timeout_seconds": 0.5}, seconds=0.1)
    assert "finished at step 10" in cli("resume", tmp_path, "--devices=1").stdout


@pytest.mark.thorough
def test_a_thread_that_wakes_after_its_run_was_stopped_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(handlers, "BACKSTOP_SECONDS", 0.5)
    run = create(tmp_path, settings={"elastic.stop_timeout_seconds": 0.2}, slow_build=5)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(run.train, devices=1)
        eventually(lambda: run.status.state == "starting")
        assert wb.Run.open(tmp_path).stop().state == "stopped"
    assert list(run.events().event) == ["starting", "stopped"] and run.status.state == "stopped"
