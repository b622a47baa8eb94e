"""Owns the workers of a run on this machine, and restarts the group when one is lost. It needs no JAX."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.devices.processes import python_command
from workbench.errors import RunFailed
from workbench.runs.commands import Command, CommandQueue
from workbench.runs.directory import hangs
from workbench.runs.directory.locks import Lock
from workbench.runs.directory.logs import last_error
from workbench.runs.directory.run_directory import RunDirectory
from workbench.runs.directory.status import ACTIVE, WAITING
from workbench.runs.opening import open_run
from workbench.runs.placement import Placement
from workbench.runs.watchdog.liveness import AwakeClock, Heartbeat
from workbench.runs.workers.relaunch import REHEARSE, Relaunch
from workbench.sharding.mesh_sizes import format_sizes, refit_sizes

FINAL_ERROR = 2  # the exit code of a worker whose error would come again
RESTARTING = "Restarting from the last checkpoint."
_POLL_SECONDS = 0.05
_STOP_MARGIN_SECONDS = 10.0  # past the limit that the workers keep themselves


def absent_workers(run: RunDirectory) -> int:
    """Returns how many local workers have been taken away."""
    return len(list((run.path / "absent").glob("*")))


def _forget_absences(run: RunDirectory) -> None:
    for marker in (run.path / "absent").glob("*"):
        marker.unlink(missing_ok=True)


@contextlib.contextmanager
def claim(run: RunDirectory, placement: Placement, until: int | None) -> Iterator[Lock]:
    """Takes the run for a supervisor. From here on it reads as starting, for as long as the lock is held."""
    with run.lock("owner") as lock:
        with run.lock("writer"):  # a worker may outlive its supervisor for a moment
            CommandQueue(run).begin()
        _forget_absences(run)
        run.set_state("starting", launcher="local", until=until, capacity=None, **placement.as_status())
        yield lock


def spawn(run: RunDirectory, placement: Placement, until: int | None) -> None:
    with claim(run, placement, until) as lock:
        start_process(run, placement, lock)


def start_process(run: RunDirectory, placement: Placement, owner: Lock) -> None:
    """Starts a supervisor in a session of its own, so that it outlives the caller. It inherits the `owner` lock."""
    command = python_command(__name__, str(run.path), json.dumps(placement.as_status()))
    with (run.folder("logs") / "supervisor.log").open("wb") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[owner.fileno()], start_new_session=True
        )
    owner.hand_to(process.pid)
    threading.Thread(target=process.wait, daemon=True).start()


class Supervisor:
    """Launches groups until the run ends. The caller holds the owner's lock."""

    def __init__(self, run: RunDirectory, placement: Placement):
        self._run = run
        self._queue = CommandQueue(run)
        self._placement = placement
        self._elastic = run.config.elastic
        self._workers: list[subprocess.Popen[bytes]] = []
        self._heartbeats: list[Heartbeat] = []
        self._relaunch: Relaunch | None = None
        self._log_starts: dict[int, int] = {}
        self._terminated = False
        self._clock = AwakeClock()
        self._unstopped_at = self._clock.now()  # when it was last seen that nobody wants the run stopped
        self._failures = 0
        self._newest = run.store.steps()[-1:]

    @property
    def _per_process(self) -> int | None:
        return self._placement.devices and self._placement.devices // self._placement.processes

    def supervise(self) -> None:
        signal.signal(signal.SIGTERM, self._terminate)
        try:
            while size := self._wait_for_capacity():
                if not self._goes_on(self._run_group(size)):
                    break
            if self._run.written_status().state in ACTIVE:
                self._end("stopped")
            self._answer_relaunch()
        except (RunFailed, OSError) as error:
            self._run.fail(str(error))

    def _goes_on(self, loss: str | None) -> bool:
        """Deals with the end of a group, and returns whether to launch another."""
        self._run.check_in_place()
        if self._relaunch and self._relaunch.placed:
            self._answer_relaunch()
        status = self._run.written_status()
        begun = [] if self._relaunch else self._queue.taken()
        if loss:
            self._queue.refuse(begun, f"The workers were lost while they carried this out. {loss}")
        if self._terminated or status.state not in ACTIVE:
            return False  # a paused worker has saved, so losing it loses nothing
        if loss and (stops := self._queue.stops()):
            self._obey(stops[0], loss)
            return False
        if loss and self._relaunch and not self._relaunch.failure:
            self._relaunch.fall_back(loss)
            self._placement = self._relaunch.placement
        elif loss:
            blameless = len(self._workers) > self._available() or any(command.moves for command in begun)
            self._count_loss(loss, status.step, blameless)
        elif begun:
            _forget_absences(self._run)
            self._relaunch = Relaunch(self._run, begun[0])
            self._placement = self._relaunch.placement
        return True

    def _count_loss(self, loss: str, step: int, blameless: bool) -> None:
        if (saved := self._run.store.steps()[-1:]) > self._newest:
            self._failures, self._newest = 0, saved
        self._failures += not blameless
        self._run.log_event("lost", step, message=loss)
        if self._failures > self._elastic.max_retries:
            raise RunFailed(
                f"Gave up after {self._failures} failures without a new checkpoint (elastic.max_retries is "
                f"{self._elastic.max_retries}). The last: {loss} See logs/ in {self._run.path}."
            )
        self._run.set_state("starting", f"{loss} {RESTARTING}")

    def _answer_relaunch(self) -> None:
        relaunch, self._relaunch = self._relaunch, None
        if relaunch:
            relaunch.answer()

    def _end(self, state: str, cause: str = "") -> None:
        """Ends a run that has no workers, at the step that it would go on from."""
        if self._relaunch and not self._relaunch.failure:
            self._relaunch.fall_back(f"It was {state} first.")
        self._run.set_state(state, cause, step=max(self._run.store.steps(), default=0))

    def _obey(self, command: Command, cause: str = "") -> None:
        self._queue.overrule(command)
        self._end("paused" if command.name == "pause" else "stopped", cause)
        self._queue.answer(command)

    def _terminate(self, *_: Any) -> None:
        self._terminated = True
        for worker in self._workers:
            worker.terminate()

    def _available(self) -> int:
        self._run.check_in_place()
        return self._placement.processes - absent_workers(self._run)

    def _wait_for_capacity(self) -> int:
        """Returns how many workers to launch, once they reach the minimum, or 0 if the run should end."""
        each = self._per_process or 1
        deadline = self._clock.now() + self._elastic.timeout_seconds
        least = min(self._elastic.min_devices or sys.maxsize, each * self._placement.processes)
        while not self._terminated and (available := self._available()) * each < least:
            message = self._run.note_wait(least, available * each)
            if self._clock.now() > deadline:
                raise RunFailed(
                    f"Only {available * each} of {least} devices came back within {self._elastic.timeout_seconds:g} s. "
                    "Resume on fewer, or lower elastic.min_devices."
                )
            for command in self._queue.waiting():
                if command.name in ("pause", "stop"):
                    self._obey(command)
                    return 0
                refusal = f"{message} Until then the run can only pause or stop."
                self._queue.answer(command, "" if command.only_resumes else refusal)
            time.sleep(_POLL_SECONDS)
        if not self._terminated and self._run.written_status().phase == WAITING:
            self._run.set_state("starting")
        if self._workers and (stops := self._queue.stops()):  # it need not wait for another group to compile
            self._obey(stops[0])
            return 0
        return 0 if self._terminated else available

    def _announce_group(self, size: int) -> tuple[str, int | None]:
        """Returns the next group's mesh and the devices of each worker. The status shows them from now on."""
        status = self._run.written_status()
        if size == status.processes and status.mesh:  # it may have been resized in memory
            return status.mesh, status.devices and status.devices // size
        if not (each := self._per_process):
            return self._placement.mesh, None
        mesh = format_sizes(refit_sizes(self._placement.mesh, each * size))
        self._run.update_status(**Placement(mesh, each * size, size).as_status())
        return mesh, each

    def _launch(self, rank: int, size: int, launch: str, mesh: str, each: int | None) -> subprocess.Popen[bytes]:
        status = self._run.written_status()
        command = python_command("workbench", "worker", str(self._run.path), "--supervised", f"--mesh={mesh}")
        if each:
            command.append(f"--devices-per-process={each}")
        if status.until is not None:
            command.append(f"--until={status.until}")
        environment = os.environ | {"RANK": str(rank), "WORLD_SIZE": str(size), "MASTER_PORT": launch}
        if self._relaunch and not self._relaunch.failure:
            environment[REHEARSE] = "1"
        self._run.member_file(rank).unlink(missing_ok=True)
        with self._log(rank).open("ab") as log:
            self._log_starts[rank] = log.tell()
            return subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
            )

    def _log(self, rank: int) -> Path:
        return self._run.folder("logs") / f"worker-{rank}.log"

    def _run_group(self, size: int) -> str | None:
        """Runs one group to its end. Returns how a worker was lost, or None if the group ended by agreement."""
        began = time.time()
        launch = uuid.uuid4().hex
        self._unstopped_at = self._clock.now()
        mesh, each = self._announce_group(size)
        self._workers = [self._launch(rank, size, launch, mesh, each) for rank in range(size)]
        limits = self._elastic.heartbeat_seconds, self._elastic.timeout_seconds
        self._heartbeats = [
            Heartbeat(self._run.member_file(rank), worker.pid, self._clock, *limits)
            for rank, worker in enumerate(self._workers)
        ]
        regroup = None
        try:
            while any(worker.poll() is None for worker in self._workers):
                if loss := self._find_loss(began):
                    return loss
                state = self._run.written_status().state
                if state != "starting":
                    self._answer_relaunch()
                if regroup and state == "running" and not self._queue.is_open(regroup):  # it came during a pause
                    self._queue.collect(regroup)
                    regroup = None
                if state == "running" and not regroup and self._can_grow(size):
                    regroup = Command("regroup")
                    self._queue.post(regroup)
                time.sleep(_POLL_SECONDS)
            return self._find_loss(began)
        except RunFailed as error:
            gone_back = self._relaunch and self._relaunch.failure
            if gone_back or not any(command.moves for command in self._queue.taken()):
                raise
            return str(error)  # the move may be the cause, and it will not come again
        finally:
            for worker in self._workers:
                worker.kill()
            for worker in self._workers:
                worker.communicate()
            if regroup:
                self._queue.collect(regroup)

    def _can_grow(self, size: int) -> bool:
        """Returns whether returning workers should join a group of `size`. They never leave it with fewer devices."""
        available = self._available()
        if available <= size:
            return False
        status = self._run.written_status()
        devices = status.devices or 0
        if devices <= available * (self._per_process or 1):
            return True
        processes = self._placement.processes  # the group has been resized in memory, past what it was first given
        if devices % processes:
            processes = size
            _forget_absences(self._run)
        self._placement = Placement(str(status.mesh), devices, processes)
        return processes > size and available == processes

    def _is_stopping(self) -> bool:
        return bool(self._terminated or self._queue.stops() or self._run.written_status().state == "stopped")

    def _is_stop_overdue(self) -> bool:
        if not self._is_stopping():
            self._unstopped_at = self._clock.now()
        return self._clock.now() > self._unstopped_at + self._run.config.stop_limit + _STOP_MARGIN_SECONDS

    def _explain_exit(self, rank: int, code: int, began: float) -> str:
        errors = [e["message"] for e in self._run.events.read() if e["event"] == "error" and e["time"] > began]
        if errors:
            return errors[0]
        output = last_error(self._log(rank), self._log_starts[rank])
        return f"Worker {rank} exited with code {code}; see logs/worker-{rank}.log. {output}".strip()

    def _find_loss(self, began: float) -> str | None:
        if self._is_stop_overdue():
            return "The workers had not stopped within elastic.stop_timeout_seconds, and were killed."
        if self._available() < len(self._workers):
            return f"Worker {len(self._workers) - 1} was taken away."
        if all(heartbeat.is_suspended for heartbeat in self._heartbeats) and not self._is_stopping():
            for heartbeat in self._heartbeats:  # no worker is kept waiting, so none counts as frozen
                heartbeat.excuse()
        codes = [worker.poll() for worker in self._workers]
        if any(codes) and (hang := self._run.find_hang()):
            return hang.message
        if hangs.EXIT_CODE in codes:
            return "A worker gave up waiting for its step."
        for rank, code in sorted(enumerate(codes), key=lambda item: item[1] not in (FINAL_ERROR, -signal.SIGKILL)):
            if code is None:
                if silence := self._heartbeats[rank].frozen_for():
                    return f"Worker {rank} froze: it gave no heartbeat for {silence:.0f} s."
            elif code < 0:
                return f"Worker {rank} was killed by {signal.Signals(-code).name}."
            elif code not in (0, 128 + signal.SIGTERM, 128 + signal.SIGINT):
                cause = self._explain_exit(rank, code, began)
                if code == FINAL_ERROR or len(codes) == 1:
                    raise RunFailed(cause)
                return f"Worker {rank} failed: {cause}"
        return None


if __name__ == "__main__":
    directory = open_run(sys.argv[1])
    with directory.inherit_lock("owner"):
        Supervisor(directory, Placement(**json.loads(sys.argv[2]))).supervise()
