"""Whether a worker on this machine is alive."""

import contextlib

import psutil

from workbench.runs.directory.run_directory import RunDirectory
from workbench.runs.watchdog.clock import AwakeClock
from workbench.runs.watchdog.sentinel import is_suspended

_BUSY_FRACTION = 0.1  # of one core


class Pulse:
    """Tells a frozen worker from a busy one. It looks for changes, since the disk's clock need not be ours."""

    def __init__(self, run: RunDirectory, rank: int, pid: int, clock: AwakeClock):
        self._clock = clock
        self._file = run.member_file(rank)
        self._process = psutil.Process(pid)
        self._limit = run.config.elastic.heartbeat_seconds
        self._beat: int | None = None
        self._heard = self._clock.now() + run.config.elastic.timeout_seconds  # it has yet to import JAX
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
