"""Tells a process that is frozen from one that is busy or suspended."""

import contextlib
import threading
import time
from pathlib import Path

import psutil

_LONGEST_GAP_SECONDS = 1.0
_BUSY_FRACTION = 0.1  # of one core


def is_suspended(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


class AwakeClock:
    """Leaves out the time in which this process was stopped by a signal, paused with its container, or asleep.

    It must be read several times a second. A long gap between two readings is taken for a suspension, unless the
    process has used the processor in it, as in a long call that keeps other threads from running.

    Attributes:
      suspended: How many seconds have been left out.
    """

    def __init__(self) -> None:
        self.suspended = 0.0
        self._reading = threading.Lock()
        self._wall = time.monotonic()
        self._used = time.process_time()

    def now(self) -> float:
        with self._reading:
            wall, used = time.monotonic(), time.process_time()
            self.suspended += max(0.0, wall - self._wall - max(_LONGEST_GAP_SECONDS, used - self._used))
            self._wall, self._used = wall, used
            return wall - self.suspended


class Heartbeat:
    """Tells a frozen worker from a busy one. It looks for changes, since the disk's clock need not be ours."""

    def __init__(self, file: Path, pid: int, clock: AwakeClock, limit: float, starting: float):
        """The worker touches `file`. It may be silent for `limit` seconds, and at first for `starting` more."""
        self._clock = clock
        self._file = file
        self._process = psutil.Process(pid)
        self._limit = limit
        self._beat: int | None = None
        self._heard = self._clock.now() + starting
        self._used = 0.0

    @property
    def is_suspended(self) -> bool:
        return is_suspended(self._process)

    def excuse(self) -> None:
        """Forgets the silence so far."""
        self._heard = max(self._heard, self._clock.now())

    def frozen_for(self) -> float:
        """Returns the seconds of silence if they are too many, and otherwise 0."""
        beat, used = self._beat, self._used
        with contextlib.suppress(OSError, psutil.Error):
            used = sum(self._process.cpu_times()[:2])
            beat = self._file.stat().st_mtime_ns
        silence = self._clock.now() - self._heard
        # A long call that holds Python's lock silences the heartbeat of a worker that is working.
        busy = silence > self._limit and used - self._used > _BUSY_FRACTION * silence
        if beat != self._beat or busy:
            self._beat, self._used, self._heard = beat, used, self._clock.now()
            return 0
        return silence if silence > self._limit else 0
