"""The files of a run directory, which docs/run-directory.md describes. Nothing here needs JAX."""

import contextlib
import dataclasses
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic

from workbench.arguments import expand_home
from workbench.checkpoints.store import CheckpointStore, Retention
from workbench.compat.stray_arrays import gather_strays
from workbench.config.sections import Config
from workbench.disk import read_json, write_atomically
from workbench.errors import RunFailed, WorkbenchError, quoted
from workbench.runs.control.commands import Command
from workbench.runs.directory import hangs, locks, stored_config
from workbench.runs.directory.logs import Log, last_error
from workbench.training.kind import TaskKind, kind_of
from workbench.units import format_count
from workbench.urls import hide_secrets

FORMAT = 2
ACTIVE = ("starting", "running")
WAITING = "waiting for devices"
LOCAL_LOCKS = (
    "On some file systems a lock (flock) is local to each host, as on BeeGFS by default, so a trainer on another host "
    "counts as alive until it has been silent for elastic.heartbeat_seconds."
)
_ROLES = ("owner", "writer")


@dataclasses.dataclass(frozen=True)
class Status:
    """Where a run stands.

    Attributes:
      state: created, starting, running, paused, stopped, finished or failed.
      step: How many steps are done.
      devices: The device count over all processes, or None before it is known.
      mesh: The mesh's sizes, as text.
      message: What the run waits for, or why it failed.
      until: The step at which it will pause.
      launcher: Who owns the processes: inline (`Run.train`), local (`Run.start`), torchrun or external.
      capacity: How many devices those processes can reach.
      platform: JAX's name for the devices. On "cpu" they are virtual.
      updated: When this was written, in seconds since 1970.
      lacks_devices: Whether a run that is starting has too few devices to do so.
    """

    __pydantic_config__ = pydantic.ConfigDict(extra="forbid")

    state: str = "created"
    step: int = 0
    devices: int | None = None
    mesh: str | None = None
    processes: int = 1
    message: str = ""
    until: int | None = dataclasses.field(default=None, repr=False)
    launcher: str | None = dataclasses.field(default=None, repr=False)
    capacity: int | None = dataclasses.field(default=None, repr=False)
    platform: str | None = dataclasses.field(default=None, repr=False)
    updated: float = dataclasses.field(default=0.0, repr=False)
    lacks_devices: bool = dataclasses.field(default=False, repr=False)

    @property
    def phase(self) -> str:
        """The state, or "waiting for devices" while a run cannot start for want of them."""
        return WAITING if self.state == "starting" and self.lacks_devices else self.state

    def describe(self, steps: int) -> str:
        """Returns a sentence about a run of `steps` steps."""
        devices = f"{self.devices} {'virtual ' * (self.platform == 'cpu')}device{'s' * (self.devices != 1)}"
        where = f" on {self.mesh} ({devices}{f' in {self.processes} processes' * (self.processes > 1)})"
        is_placed = self.devices and self.phase != WAITING
        return f"{self.phase} at step {self.step} of {steps}{where if is_placed else ''}."


_STATUS = pydantic.TypeAdapter(Status)


def _read_record(folder: Path) -> dict[str, Any]:
    try:
        record = read_json(folder / "run.json")
    except PermissionError as error:
        raise RunFailed(f"Cannot read {error.filename}: {error.strerror}.") from None
    if isinstance(number := record.get("format"), int) and number not in range(1, FORMAT + 1):
        raise WorkbenchError(f"{folder} has format {number}, and this release reads 1 to {FORMAT}. Upgrade it.")
    for key, kind in {"format": int, "id": str}.items():
        if not isinstance(record.get(key), kind):
            raise WorkbenchError(f"{folder / 'run.json'} is damaged: it has no {key}. Put back a copy of it.")
    for key in ("config", "code"):
        if not isinstance(record.get(key, {}), dict):
            raise WorkbenchError(f"{folder / 'run.json'} is damaged: its {key} is wrong. Put back a copy of it.")
    return record


def _describe_unseen(holder: locks.Holder | None) -> str:
    if holder is None:
        return ""
    return f"Process {holder.pid} on {holder.host} has a recent heartbeat, but no lock in sight. {LOCAL_LOCKS}"


def local_path(directory: str | os.PathLike[str]) -> Path:
    """Returns the absolute path of a folder that the user named."""
    if not isinstance(directory, str | os.PathLike) or "\0" in str(directory) or not str(directory):
        raise WorkbenchError(f"A directory must be a path, not {quoted(directory)}.")
    scheme = re.match(r"([A-Za-z][\w+.-]+)(::\w+)*:/", str(directory))  # a Path has made one slash of two
    if scheme and not os.path.isdir(scheme[0]):
        raise WorkbenchError(
            f"A run trains in a local folder, not at a {scheme[1]}:// URL. Name a folder, and mirror it to the URL "
            "with checkpoint.remote. `workbench fetch URL DIR` brings a mirrored run back."
        )
    return expand_home(directory).resolve()


class RunDirectory:
    """A run's config, status, logs, commands and locks."""

    def __init__(self, path: str | os.PathLike[str]):
        self.path = local_path(path)
        if not (self.path / "run.json").is_file():
            raise WorkbenchError(f"{path} is not a run directory: it has no run.json. Make one with `workbench train`.")
        self.record = _read_record(self.path)
        try:
            self.config = stored_config.read_config(self.path, self.record)
        except WorkbenchError:  # the run can still be watched, stopped and restored
            if (pinned := stored_config.pinned_config(self.path, self.record)) is None:
                raise
            self.config = pinned
        algorithm = "sha256" if self.record["format"] == 1 else "xxh3_128"
        self.store = CheckpointStore(self.path, self.record["id"], algorithm)
        gather_strays(self.store)
        self._locks: list[locks.Lock] = []
        self.metrics = Log(self.path / "metrics.jsonl", {"step": int})
        self.events = Log(self.path / "events.jsonl", {"step": int, "event": str, "time": float | int})

    @property
    def kind(self) -> TaskKind:
        """What the run trains."""
        return kind_of(self.config)

    @property
    def retention(self) -> Retention:
        settings = self.config.checkpoint
        return Retention(settings.every, settings.keep, settings.keep_every)

    def reload_config(self) -> Config:
        """Takes up edits to `config.yaml`, before training. One that changes the experiment is refused."""
        self.check_in_place()
        self.record = _read_record(self.path)
        self.config = stored_config.read_config(self.path, self.record)
        return self.config

    def recorded(self, key: str) -> Any:
        """Returns what the task recorded in `run.json`."""
        if key not in self.record:
            raise WorkbenchError(f"{self.path / 'run.json'} is damaged: it has no {key}. Put back a copy of it.")
        return self.record[key]

    def pinned_event(self) -> dict[str, Any] | None:
        """Returns the event with the fingerprint that a user's task gave when the run first trained."""
        return next((event for event in self.events.read() if "fingerprint" in event), None)

    def check_in_place(self) -> None:
        """Raises if the run has been moved, deleted or taken over. Nothing may then be written at its path."""
        try:
            is_here = read_json(self.path / "run.json").get("id") == self.record["id"]
        except (FileNotFoundError, NotADirectoryError):
            is_here = False
        if not is_here:
            raise RunFailed(f"The run in {self.path} has been moved or deleted.")
        if any(lock.is_lost for lock in self._locks):
            raise RunFailed(
                f"Another host took over the run in {self.path} while this process gave no heartbeat. {LOCAL_LOCKS}"
            )

    def folder(self, name: str) -> Path:
        (self.path / name).mkdir(exist_ok=True)
        return self.path / name

    def member_file(self, rank: int) -> Path:
        """The record of one worker. The worker touches it twice a second, as its heartbeat."""
        return self.folder("members") / f"{rank}.json"

    def log_event(self, event: str, step: int, **details: Any) -> None:
        details = {name: hide_secrets(value) if name == "message" else value for name, value in details.items()}
        self.events.append({"time": time.time(), "event": event, "step": step, **details})

    @contextlib.contextmanager
    def lock(self, role: str, patience: float = 0.5) -> Iterator[locks.Lock]:
        """Holds the "owner" lock, of whoever answers for the run, or the "writer" lock, of its first process."""
        with contextlib.closing(locks.Lock(self.path / f"{role}.lock")) as lock:
            try:
                lock.take(patience, self.config.elastic.heartbeat_seconds)
            except OSError as error:
                cause = f"Cannot write to {self.path}: {error.strerror}."
                raise WorkbenchError(f"{cause} Fork the run to train it.") from None
            except locks.Held as held:
                refusal = f"Another process is already training in {self.path}. Stop it, or fork the run."
                raise WorkbenchError(f"{refusal} {_describe_unseen(held.holder)}".strip()) from None
            self._locks = [*self._locks[-2:], lock]
            yield lock

    @contextlib.contextmanager
    def inherit_lock(self, role: str) -> Iterator[None]:
        """Goes on with a lock that the parent process has handed to this one."""
        with contextlib.closing(locks.Lock(self.path / f"{role}.lock")) as lock:
            lock.inherit()
            self._locks.append(lock)
            yield

    def release_locks(self) -> None:
        """Lets other hosts see at once that this process is leaving."""
        for lock in self._locks:
            lock.close()

    def _is_flocked(self) -> bool:
        return any(locks.is_flocked(self.path / f"{role}.lock") for role in _ROLES)

    def _find_holder(self) -> locks.Holder | None:
        silence = self.config.elastic.heartbeat_seconds
        return next(filter(None, (locks.find_holder(self.path / f"{role}.lock", silence) for role in _ROLES)), None)

    @property
    def alive(self) -> bool:
        return self._is_flocked() or self._find_holder() is not None

    def describe_locks(self) -> str:
        """Returns a note if the run's trainer is known only by its heartbeat, and otherwise ""."""
        return "" if self._is_flocked() else _describe_unseen(self._find_holder())

    def written_status(self) -> Status:
        """Returns the status as last written, whether or not its writer lives."""
        path = self.path / "status.json"
        try:
            return _STATUS.validate_python(json.loads(path.read_bytes()))
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            what = f"its key {problem['loc'][0]!r} is unknown or wrong" if problem["loc"] else "it holds no object"
            raise WorkbenchError(f"{path} is damaged: {what}. Delete the file, and the run writes it anew.") from None
        except PermissionError as error:
            raise RunFailed(f"Cannot read {path}: {error.strerror}.") from None
        except (FileNotFoundError, ValueError):  # never written, or emptied by a power cut
            step = max(self.store.steps(), default=0)
            return Status("stopped", step) if step else Status()

    def status(self) -> Status:
        try:
            self.check_in_place()
        except RunFailed as error:
            return Status("failed", message=str(error))
        status = self.written_status()
        if status.state not in ACTIVE or self.alive:
            return status
        if (again := self.written_status()) != status:  # it ended, or was replaced, in between
            return again
        if status.launcher == "torchrun" and time.time() < status.updated + self.config.elastic.timeout_seconds:
            return dataclasses.replace(status, state="starting", message="Waiting for torchrun to restart the workers.")
        cause = self._explain_death(status)
        return dataclasses.replace(status, state="failed", message=f"{cause} Resume to go on from the last checkpoint.")

    def _explain_death(self, status: Status) -> str:
        if hang := self.find_hang():
            return hang.message
        if status.launcher == "local" and (crash := last_error(self.path / "logs" / "supervisor.log")):
            return f"The supervisor ended with {crash}"
        return "The trainer was killed, or its disk stopped taking writes."

    def find_hang(self) -> hangs.Hang | None:
        """Returns the hang that has ended the latest workers, if one has."""
        return hangs.find(self.events.read())

    def wants_retry(self) -> bool:
        """Returns whether the workers have left after a hang, with retries to spare, for their launcher to restart."""
        return self.find_hang() is not None and self.written_status().state in ACTIVE and not self.alive

    def update_status(self, **changes: Any) -> None:
        status = dataclasses.replace(self.written_status(), **changes, updated=time.time())
        values = dataclasses.asdict(status) | {"message": hide_secrets(status.message)}
        if not status.lacks_devices:  # the first release of format 2 refuses this key
            del values["lacks_devices"]
        write_atomically(self.path / "status.json", json.dumps(values))

    def set_state(self, state: str, message: str = "", **changes: Any) -> None:
        """Changes the state, and logs the change as an event."""
        step = changes.get("step", self.written_status().step)
        self.log_event(state, step, **({"message": message} if message else {}))
        self.update_status(state=state, message=message, lacks_devices=False, **changes)

    def note_wait(self, least: int, available: int) -> str:
        """Records that the run waits for devices, and returns the message."""
        message = f"Waiting for {format_count(least, 'device')}, with {available} available."
        if (status := self.written_status()).message != message:
            self.log_event("waiting", status.step, message=message)
            self.update_status(message=message, lacks_devices=True)
        return message

    def reserve_space(self) -> None:
        """Sets a little of the disk aside, so that `fail` can report a full one."""
        (self.path / ".reserve").write_bytes(os.urandom(32 * 1024))

    def fail(self, message: str, final: bool = True) -> None:
        """Records a failure as best the disk allows. It is not `final` if a supervisor may still retry."""
        with contextlib.suppress(OSError, RunFailed):
            self.check_in_place()
            (self.path / ".reserve").unlink(missing_ok=True)
            status = self.written_status()
            if not final:
                self.log_event("error", status.step, message=message)
            elif (status.state, status.message) != ("failed", message):
                self.set_state("failed", message)

    def profile_folder(self, command: Command) -> Path:
        return self.path / "profiles" / command.id
