"""Locks that hold between hosts, even where `flock` does not.

`flock` ends with its holder, at once, so it comes first. But BeeGFS by default, Lustre with `localflock` and NFS with
`local_lock` keep it local to each host. So a holder also creates a numbered claim in `holders/`, which only one
process can do, and touches it twice a second. The claim with the highest number holds. It is emptied on release.
"""

import contextlib
import dataclasses
import errno
import fcntl
import functools
import json
import os
import socket
import threading
import time
from pathlib import Path
from typing import IO

import psutil

BEAT_SECONDS = 0.5
_NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def _try_flock(file: IO[bytes], kind: int) -> bool:
    """Returns False if another holds the lock. A file system without `flock` refuses nobody."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    return True


def take_flock(path: Path, patience: float = 0.5) -> IO[bytes] | None:
    """Locks `path` until the returned file closes or its holders die. Returns None if another holds it."""
    deadline = time.monotonic() + patience  # `is_flocked` holds the lock for an instant
    file = path.open("ab")
    try:
        while not _try_flock(file, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                file.close()
                return None
            time.sleep(0.02)
        return file
    except BaseException:  # a notebook keeps the traceback of a Ctrl-C, and the open file with it
        file.close()
        raise


def is_flocked(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return not _try_flock(file, fcntl.LOCK_SH)
    return False


def _process_space() -> str:
    """Returns a name that is the same for the processes that can look one another up by id."""
    with contextlib.suppress(OSError):  # only Linux has these
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _start_of(pid: int) -> float | None:
    """Returns how long after the boot a live process started, which tells it from a later one with its id."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return process.create_time() - psutil.boot_time()
    return None


@functools.lru_cache(64)
def _beats_after(claim: Path, beat: float) -> bool:
    time.sleep(3 * BEAT_SECONDS)
    with contextlib.suppress(OSError), claim.open("rb") as file:
        return os.fstat(file.fileno()).st_mtime != beat
    return False


@dataclasses.dataclass(frozen=True)
class Holder:
    """The process that a claim names.

    Attributes:
      folder: The inode of `holders/`. A copy of the run has another, and is not held.
      beat: When the claim was last touched, by the disk's clock.
    """

    claim: Path
    beat: float
    host: str
    space: str
    pid: int
    started: float
    folder: int

    @property
    def is_local(self) -> bool:
        return self.space == _process_space()

    def is_alive(self, silence: float) -> bool:
        """A process on another host counts as dead once its claim has not been touched for `silence` seconds."""
        if self.is_local:
            started = _start_of(self.pid)
            return started is not None and abs(started - self.started) < 2 and self.folder == _inode(self.claim)
        return time.time() < self.beat + silence or _beats_after(self.claim, self.beat)  # the clocks may differ


def _inode(claim: Path) -> int | None:
    with contextlib.suppress(OSError):
        return claim.parent.stat().st_ino
    return None


def _claim_file(lock: Path, number: int) -> Path:
    return lock.parent / "holders" / f"{lock.stem}.{number}"


def _claim_numbers(lock: Path) -> list[int]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        names = (name.partition(".") for name in os.listdir(lock.parent / "holders"))
        return [int(number) for role, _, number in names if role == lock.stem and number.isdecimal()]
    return []


def _newest_number(lock: Path) -> int:
    return max(_claim_numbers(lock), default=0)


def _read_claim(claim: Path) -> Holder | None:
    with contextlib.suppress(OSError, ValueError, TypeError), claim.open("rb") as file:  # opening refreshes its times
        return Holder(claim, os.fstat(file.fileno()).st_mtime, **json.load(file))
    return None


def _describe_process(claim: Path, pid: int) -> str:
    where = {"host": socket.gethostname(), "space": _process_space(), "folder": _inode(claim)}
    return json.dumps(where | {"pid": pid, "started": _start_of(pid) or 0})


def find_holder(lock: Path, silence: float) -> Holder | None:
    """Returns the live process that has claimed `lock`, if there is one."""
    holder = _read_claim(_claim_file(lock, _newest_number(lock)))
    return holder if holder and holder.is_alive(silence) else None


class Held(Exception):
    """Another process has the lock. It is known as the `holder` if its `flock` does not show here."""

    def __init__(self, holder: Holder | None = None):
        self.holder = holder


def _wait_for_release(claim: Path, patience: float, silence: float) -> None:
    """Raises `Held` if the claim's holder shows life after `patience`. A silent one is waited out."""
    began = time.monotonic()
    first = _read_claim(claim)
    while (holder := _read_claim(claim)) and holder.is_alive(silence):
        waited = time.monotonic() - began
        shows_life = holder.is_local or holder != first
        if shows_life and waited > patience:
            raise Held(holder)
        if not shows_life and waited > silence:
            return
        time.sleep(0.05)


def _create_claim(claim: Path) -> None:
    """Creates a claim with its content, or raises FileExistsError."""
    draft = claim.with_name(f".{socket.gethostname()}-{os.getpid()}-{threading.get_ident()}")
    try:
        draft.write_text(_describe_process(claim, os.getpid()))
        try:
            os.link(draft, claim)
        except OSError:  # the name is taken, or this file system has no hard links
            with claim.open("x") as file:
                file.write(draft.read_text())
    finally:
        draft.unlink(missing_ok=True)


class Lock:
    """A lock of this process. `close` gives back as much as has been taken, wherever a Ctrl-C has cut that short."""

    def __init__(self, path: Path):
        self._path = path
        self._number = 0  # of its claim
        self._flock: IO[bytes] | None = None
        self._file: IO[bytes] | None = None  # its claim, which this follows when the run is moved
        self._closing = threading.Event()

    @property
    def _claim(self) -> Path:
        return _claim_file(self._path, self._number)

    def take(self, patience: float, silence: float) -> None:
        """Raises `Held` if the lock is not free within `patience`. `silence` is as for `Holder.is_alive`."""
        self._flock = take_flock(self._path, patience)
        if self._flock is None:
            raise Held
        self._make_claim(patience, silence)
        self._keep_claim()

    def inherit(self) -> None:
        """Goes on with a lock that the parent process has handed to this one."""
        self._number = _newest_number(self._path)
        self._keep_claim()

    def _make_claim(self, patience: float, silence: float) -> None:
        self._claim.parent.mkdir(exist_ok=True)
        newest = 0
        while True:
            newest = max(newest, _newest_number(self._path))
            _wait_for_release(_claim_file(self._path, newest), patience, silence)
            self._number = newest = newest + 1
            with contextlib.suppress(FileExistsError):
                _create_claim(self._claim)
                if _newest_number(self._path) == newest:  # or else the listing was stale, and its turn has passed
                    break
            self._number = 0
        for older in set(_claim_numbers(self._path)) - {newest}:
            _claim_file(self._path, older).unlink(missing_ok=True)

    def _keep_claim(self) -> None:
        self._file = self._claim.open("r+b", buffering=0)
        threading.Thread(target=self._beat, name="lock", daemon=True).start()

    def _beat(self) -> None:
        while not self._closing.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(self._claim)

    def fileno(self) -> int:
        assert self._flock
        return self._flock.fileno()

    @property
    def is_lost(self) -> bool:
        """Whether this process was silent for so long that another has taken the lock."""
        return not self._closing.is_set() and _newest_number(self._path) > self._number

    def hand_to(self, pid: int) -> None:
        """Leaves the lock to a child that has inherited its `fileno`."""
        self._let_go(_describe_process(self._claim, pid))

    def close(self) -> None:
        self._let_go("")

    def _open_own_claim(self) -> IO[bytes] | None:
        holder = _read_claim(self._claim)
        is_ours = holder and holder.is_local and holder.pid == os.getpid()
        return self._claim.open("r+b", buffering=0) if is_ours else None

    def _let_go(self, claim: str) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        with contextlib.suppress(OSError):
            if file := self._file or self._open_own_claim():
                with file:
                    file.write(claim.ljust(os.fstat(file.fileno()).st_size).encode())
        if self._flock:
            self._flock.close()
