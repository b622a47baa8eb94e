"""A small process that ends a worker whose batch hangs in a call that lets no other Python thread run.

A timer within the worker could not do that, since it would run on while the worker is suspended.
"""

import contextlib
import faulthandler
import mmap
import os
import select
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from workbench.devices.processes import python_command
from workbench.runs.watchdog.liveness import AwakeClock, is_suspended

_POST = struct.Struct("qqd")  # a serial number, which is 0 while no batch is read; the step; and its limit in seconds
_DUMP = signal.SIGURG  # ignored by default, so one that comes late does no harm
_TICK_SECONDS = 0.25
_DUMP_SECONDS = 0.5


class Sentinel:
    """The worker's side. It tells the other process which batch it is reading, through memory that they share."""

    def __init__(self, run: Path, rank: int, dump: Path):
        self._serial = 0
        self._dump = dump.open("a")
        faulthandler.register(_DUMP, self._dump)
        with tempfile.TemporaryFile() as board:
            board.truncate(_POST.size)
            self._board = mmap.mmap(board.fileno(), _POST.size)
            command = python_command(__name__, str(run), str(rank), str(dump), str(board.fileno()))
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[board.fileno()],
                start_new_session=True,
            )

    @contextlib.contextmanager
    def guarding(self, step: int, seconds: float) -> Iterator[None]:
        self._serial += 1
        _POST.pack_into(self._board, 0, self._serial, step, seconds)
        try:
            yield
        finally:
            self.stand_down()

    def stand_down(self) -> None:
        _POST.pack_into(self._board, 0, 0, 0, 0.0)


def _wait_for_hang(worker: psutil.Process, board: mmap.mmap) -> int | None:
    """Returns the step whose batch has passed its limit, or None once the worker has ended."""
    clock = AwakeClock()
    last, watched, waited = clock.now(), 0, 0.0
    while not select.select([sys.stdin], [], [], _TICK_SECONDS)[0] and os.getppid() == worker.pid:
        serial, step, limit = _POST.unpack(board)
        now = clock.now()
        if not serial or serial != watched:
            watched, waited = serial, 0.0
        elif not is_suspended(worker):
            waited += now - last
        last = now
        if waited > limit:
            return step
    return None


def _keep_watch(folder: str, rank: int, dump: str, descriptor: int) -> None:
    worker = psutil.Process(os.getppid())
    step = _wait_for_hang(worker, mmap.mmap(descriptor, _POST.size))
    if step is None:
        return
    try:
        os.truncate(dump, 0)
        worker.send_signal(_DUMP)
        time.sleep(_DUMP_SECONDS)
        from workbench.runs.watchdog.outcomes import report_locked_call

        report_locked_call(folder, rank, step)
    finally:
        worker.kill()


if __name__ == "__main__":
    with contextlib.suppress(psutil.NoSuchProcess):
        _keep_watch(sys.argv[1], int(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
