"""Lets the processes that a launcher has started find one another through a shared folder, before JAX connects them."""

import contextlib
import hashlib
import json
import os
import socket
import threading
import time
from pathlib import Path
from typing import Any

from workbench.devices import cluster
from workbench.disk import write_atomically
from workbench.errors import RunFailed
from workbench.runs.directory.locks import BEAT_SECONDS, is_flocked, take_flock
from workbench.runs.watchdog.liveness import AwakeClock

Member = dict[str, Any]


class RollCall:
    """One process's part. Each has a record in `folder`, which it touches twice a second as its heartbeat.

    A member is alive if its record is locked, or, where locks are local to each host, if its heartbeat goes on.
    """

    def __init__(self, folder: Path, rank: int, size: int, patience: float):
        """A member that has not come within `patience` seconds counts as missing."""
        self._folder = folder
        self._rank = rank
        self._size = size
        self._patience = patience
        self._record: Member = {}

    def _file(self, rank: int) -> Path:
        return self._folder / f"{rank}.json"

    def enrol(self, launch: str, settings: Any, gpus: list[str], wait_seconds: float = 0.5) -> None:
        """Announces this process, until it exits.

        Args:
          launch: Tells this group from an earlier one that lingers.
          settings: What all members must agree on.
          gpus: The UUIDs of those that this process sees.
          wait_seconds: For an earlier member of this rank to leave.
        """
        self._folder.mkdir(exist_ok=True)
        file = self._file(self._rank)
        if not is_flocked(file.with_suffix(".lock")):
            file.unlink(missing_ok=True)  # or, once locked, an earlier worker's record would pass for this one's
        self._lock = take_flock(file.with_suffix(".lock"), wait_seconds)
        if self._lock is None:
            raise RunFailed(f"Another process is already worker {self._rank} of {self._folder.parent}. Stop it first.")
        self._record = {
            "launch": launch,
            "settings": hashlib.sha256(json.dumps([settings, self._size]).encode()).hexdigest(),
            "host": socket.gethostname(),
            "port": cluster.free_port(),
            "gpus": gpus,
            "has_joined": False,
        }
        write_atomically(file, json.dumps(self._record))
        threading.Thread(target=self._beat, args=(self._lock,), daemon=True).start()

    def _beat(self, lock: Any) -> None:
        while not lock.closed:
            with contextlib.suppress(OSError):
                os.utime(self._file(self._rank))
            time.sleep(BEAT_SECONDS)

    def _read(self, rank: int) -> Member | None:
        """Returns the record of a member of this group, with its last `beat` and whether it shows as `locked`."""
        path = self._file(rank)
        # Another host's file may be missing, stale or empty for a while. Opening it brings its times up to date.
        with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
            record = json.load(file) | {"beat": os.fstat(file.fileno()).st_mtime_ns}
            # Nobody joins without this process, so one that has joined lingers from an earlier group.
            if record["launch"] == self._record["launch"] and not record["has_joined"]:
                return record | {"locked": is_flocked(path.with_suffix(".lock"))}
        return None

    def _wait_for_all(self) -> dict[int, Member]:
        clock = AwakeClock()
        deadline = clock.now() + self._patience
        first_beats = dict[int, int]()
        arrived = dict[int, Member]()
        while missing := [rank for rank in range(self._size) if rank not in arrived]:
            if clock.now() > deadline:
                raise RunFailed(
                    f"Worker {', '.join(map(str, missing))} of {self._size} did not start within {self._patience:g} s. "
                    "Check that every host runs and sees this directory, or raise elastic.timeout_seconds."
                )
            time.sleep(0.05)
            for rank in missing:
                record = self._read(rank)
                if record and (record["locked"] or first_beats.setdefault(rank, record["beat"]) != record["beat"]):
                    arrived[rank] = record
        return arrived

    def note_joined(self) -> None:
        """Says that the group has formed. From here on, its members agree through `runs.group.Group`."""
        write_atomically(self._file(self._rank), json.dumps(self._record | {"has_joined": True}))

    def meet(self) -> list[Member]:
        """Waits until every process has enrolled, and returns their records."""
        if self._size == 1:
            return [self._record]
        arrived = self._wait_for_all()
        if others := [str(rank) for rank in sorted(arrived) if arrived[rank]["settings"] != arrived[0]["settings"]]:
            time.sleep(3 * BEAT_SECONDS)  # stay until the others have seen it too
            raise RunFailed(
                f"Worker {', '.join(others)} has another config or other options than worker 0. Make them equal."
            )
        return [arrived[rank] for rank in range(self._size)]
