"""Time in which a process was awake. Every limit on waiting for a step or for another process is counted in it."""

import threading
import time

_LONGEST_GAP_SECONDS = 1.0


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
