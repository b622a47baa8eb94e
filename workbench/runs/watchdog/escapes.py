"""The ways out of a stall. A process of our own ends. A caller's process, such as a kernel, is interrupted."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Literal, NoReturn, Self

from workbench.errors import WorkbenchError
from workbench.runs.control.command_queue import CommandQueue
from workbench.runs.directory import hangs
from workbench.runs.directory.run_directory import RunDirectory
from workbench.runs.watchdog.sentinel import Sentinel
from workbench.runs.watchdog.watchdog import Stall

Outcome = Literal["retry", "stopped", "failed"]
BACKSTOP_SECONDS = 10.0  # past a limit, before a call that never lets go of Python's lock is ended
_INTERRUPT = signal.SIGURG  # ignored by default, so one that comes late does no harm
_INTERRUPT_EVERY_SECONDS = 1.0


def _explain_failure(hang: hangs.Hang, stall: Stall, retries: int | None) -> str:
    advice = "If that step only needs longer, raise elastic.step_timeout_seconds."
    if retries is not None:
        return (
            f"Gave up after {hang.attempt} hang(s) without a new checkpoint (elastic.max_retries is {retries}). "
            f"The last: {hang.message} {advice}"
        )
    if stall.on_devices:
        advice = "This process's devices may stay blocked. Restart Python before you use JAX here."
    return f"{hang.message} {advice} run.resume() trains in workers, which restart by themselves."


def _settle(run: RunDirectory, rank: int, stall: Stall, restarts: bool) -> tuple[Outcome, str]:
    """Records a stall, unless another worker has. Returns what becomes of the run, and a message that says why."""
    retries = run.config.elastic.max_retries if restarts else 0
    run.check_in_place()
    attempt = hangs.next_attempt(run.events.read(), retries)  # first, so that workers that stall at once count as one
    hang = run.find_hang()
    if stall.step is not None and hang is None:
        hang = hangs.Hang(stall.step, stall.message, attempt)
        run.log_event("hung", hang.step, worker=rank, attempt=hang.attempt, message=hang.message)
    if stall.stopping or hang is None:
        message = f"{hang.message if hang else stall.message} The run has stopped at its last checkpoint."
        if run.written_status().state not in ("finished", "stopped", "failed"):
            run.set_state("stopped", message, step=max(run.store.steps(), default=0))
        queue = CommandQueue(run)
        for command in queue.stops():
            queue.answer(command)
        return "stopped", message
    if hang.attempt <= retries:
        return "retry", hang.message
    message = _explain_failure(hang, stall, retries if restarts else None)
    run.fail(message)
    return "failed", message


def _settle_if_possible(run: RunDirectory, rank: int, stall: Stall, restarts: bool) -> tuple[Outcome, str]:
    try:
        return _settle(run, rank, stall, restarts)
    except (OSError, WorkbenchError) as error:
        return "failed", f"{stall.message} That could not be recorded: {error}"


def _report(run: RunDirectory, rank: int, stall: Stall) -> Outcome:
    """Records and prints the stall of a worker that is about to end."""
    outcome, message = _settle_if_possible(run, rank, stall, restarts=True)
    print(f"{'Error' if outcome == 'failed' else 'Warning'}: {message}", file=sys.stderr, flush=True)
    return outcome


def report_locked_call(folder: str, rank: int, step: int) -> None:
    """Reports a hang on behalf of a worker that can run no Python code, from the stacks that it has dumped."""
    run = RunDirectory(folder)
    dump = hangs.dump_file(run.path, rank)
    message = (
        f"Step {step} hung. Worker {rank} was {hangs.describe_dump(dump, run.config.hooks().values())} in a call "
        f"that let no other thread run. logs/{dump.name} has its stacks."
    )
    _report(run, rank, Stall(message, step, on_devices=False, stopping=bool(CommandQueue(run).stops())))


class Exit:
    """Ends a process that exists to train. `end(outcome, terminated)` does so once the stall is recorded."""

    restarts = True

    def __init__(self, run: RunDirectory, rank: int, end: Callable[[Outcome, bool], NoReturn]):
        self._run = run
        self._rank = rank
        self._end = end
        self._leaving = threading.Lock()
        run.folder("logs")
        self._sentinel = Sentinel(run.path, rank, hangs.dump_file(run.path, rank))
        self._terminated = False
        self._signals, wakeup = os.pipe()  # Python's handlers do not run while the main thread is in native code
        for descriptor in (self._signals, wakeup):
            os.set_blocking(descriptor, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))  # a data loader's signals are not ours

    @property
    def terminated(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            self._terminated |= signal.SIGTERM in os.read(self._signals, 4096)
        return self._terminated

    def leave(self, stall: Stall) -> NoReturn:
        with self._leaving:
            self._sentinel.stand_down()
            self._end(_report(self._run, self._rank, stall), self.terminated)

    def guarding(self, step: int, seconds: float) -> contextlib.AbstractContextManager[None]:
        return self._sentinel.guarding(step, seconds + BACKSTOP_SECONDS)

    def check(self) -> None:
        """Does nothing, since `leave` ends the process."""


class Stalled(BaseException):
    """Raised on the training thread. Like KeyboardInterrupt, it passes the user's `except Exception`."""

    def __init__(self, outcome: Outcome, message: str):
        super().__init__(message)
        self.outcome = outcome


class Interrupt:
    """Raises `Stalled` on the thread that builds it. If that does not respond, it lets go of the run."""

    restarts = False
    terminated = False  # the loop's own handler tells the watchdog

    def __init__(self, run: RunDirectory):
        self._run = run
        self._thread = threading.get_ident()
        self._is_main = threading.current_thread() is threading.main_thread()  # only that one takes signals
        self._pending: Stalled | None = None
        self._first_sent = 0.0
        self._last_sent = -_INTERRUPT_EVERY_SECONDS
        self._is_abandoned = False

    def __enter__(self) -> Self:
        if self._is_main:
            self._previous_handler = signal.signal(_INTERRUPT, lambda *_: self.check())
        return self

    def __exit__(self, *_: Any) -> None:
        if self._is_main:
            signal.signal(_INTERRUPT, self._previous_handler)

    def leave(self, stall: Stall) -> None:
        now = time.monotonic()
        if self._is_abandoned or now < self._last_sent + _INTERRUPT_EVERY_SECONDS:
            return
        self._last_sent = now
        self._first_sent = self._first_sent or now
        self._pending = Stalled(*_settle_if_possible(self._run, 0, stall, self.restarts))
        if now > self._first_sent + BACKSTOP_SECONDS:
            self._is_abandoned = True
            self._run.release_locks()
        elif self._is_main:
            signal.pthread_kill(self._thread, _INTERRUPT)

    def guarding(self, step: int, seconds: float) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def check(self) -> None:
        pending = self._pending
        if not self._is_abandoned:  # or else the run may be another trainer's, and this thread must never write again
            self._pending = None
        if pending:
            raise pending
