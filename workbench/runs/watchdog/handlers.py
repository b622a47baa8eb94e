"""The ways out of a stall. A process of our own ends. A caller's process, such as a kernel, is interrupted."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn, Self

from workbench.runs.directory import hangs
from workbench.runs.directory.run_directory import RunDirectory
from workbench.runs.watchdog.outcomes import Outcome, report, settle
from workbench.runs.watchdog.sentinel import Sentinel
from workbench.runs.watchdog.watchdog import Stall

BACKSTOP_SECONDS = 10.0  # past a limit, before a call that never lets go of Python's lock is ended
_INTERRUPT = signal.SIGURG  # ignored by default, so one that comes late does no harm
_INTERRUPT_EVERY_SECONDS = 1.0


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
            self._end(report(self._run, self._rank, stall), self.terminated)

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
        self._pending = Stalled(*settle(self._run, 0, stall, self.restarts))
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
