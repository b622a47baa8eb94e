"""The files of a run directory, which docs/run-directory.md describes. Nothing here needs JAX."""

import contextlib
import dataclasses
import itertools
import json
import operator
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.arguments import expand_home
from workbench.disk import read_json, write_atomically
from workbench.errors import RunFailed, WorkbenchError, quoted
from workbench.runs.checkpoints.store import CheckpointStore, Retention
from workbench.runs.config import Config
from workbench.runs.directory import hangs, locks, stored_config
from workbench.runs.directory.logs import Log, last_error
from workbench.runs.directory.status import ACTIVE, Status, read_status, write_status
from workbench.runs.record import FORMAT, Ancestor, Record
from workbench.runs.task import RunView, load_task
from workbench.settings import yaml_text
from workbench.settings.sections import Key
from workbench.units import format_count
from workbench.urls import hide_secrets

LOCAL_LOCKS = (
    "On some file systems a lock (flock) is local to each host, as on BeeGFS by default, so a trainer on another host "
    "counts as alive until it has been silent for elastic.heartbeat_seconds."
)
_ROLES = ("owner", "writer")


def read_run_json(folder: Path) -> dict[str, Any]:
    """Returns the content of a run's `run.json`, in any format that this release knows."""
    if not (folder / "run.json").is_file():
        raise WorkbenchError(f"{folder} is not a run directory: it has no run.json. Make one with `workbench train`.")
    try:
        values = read_json(folder / "run.json")
    except PermissionError as error:
        raise RunFailed(f"Cannot read {error.filename}: {error.strerror}.") from None
    if not isinstance(number := values.get("format"), int):
        raise WorkbenchError(f"{folder / 'run.json'} is damaged: it has no format. Put back a copy of it.")
    if number not in range(1, FORMAT + 1):
        raise WorkbenchError(f"{folder} has format {number}, and this release reads 1 to {FORMAT}. Upgrade it.")
    return values


def record_as_text(record: Record) -> str:
    return json.dumps(record.model_dump(), indent=1)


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
    """A run's record, config, status, logs and locks. `runs.opening.open_run` makes one for any format.

    Attributes:
      config: What `config.yaml` says, but for paths of inputs that have not been checked yet. If that file cannot be
        used, it is the config that the run last accepted, so that the run can still be watched, stopped and restored.
    """

    def __init__(self, path: Path):
        self.path = path
        self.metrics = Log(path / "metrics.jsonl", {"step": int})
        self.events = Log(path / "events.jsonl", {"step": int, "event": str, "time": float | int})
        self._locks: list[locks.Lock] = []
        self._own_stamp: tuple[int, ...] = ()
        self._take_record()
        with contextlib.suppress(WorkbenchError):
            self._take_config()

    def _read_record(self) -> Record:
        return Record.read(read_run_json(self.path), self.path / "run.json")

    def _read_settings(self) -> dict[str, Any]:
        if not (path := self.path / "config.yaml").is_file():
            raise WorkbenchError(f"{path} is missing. {stored_config.REMEDY}")
        return yaml_text.read_yaml(path)

    def _take_record(self) -> None:
        self.record = self._read_record()
        self.config = self.pinned = stored_config.pinned_config(self.record, self.path / "run.json")

    def _edited_config(self) -> Config:
        return stored_config.check_edits(self.path / "config.yaml", self._read_settings(), self.record, self.pinned)

    def _take_config(self) -> None:
        edited = self._edited_config()
        paths = {key: operator.attrgetter(key)(self.pinned) for key in self.pinned.keys_marked(Key.INPUT)}
        self.config = edited.override(paths)

    def reload_config(self) -> Config:
        """Takes up edits to `config.yaml`, before training. One that changes the experiment is refused."""
        self.check_in_place()
        self._take_record()
        self._take_config()
        return self.config

    @property
    def store(self) -> CheckpointStore:
        return CheckpointStore(self.path, self.record.id)

    @property
    def retention(self) -> Retention:
        settings = self.config.checkpoint
        return Retention(settings.every, settings.keep, settings.keep_every)

    def view(self, config: Config | None = None) -> RunView:
        """Returns what a task sees of the run."""
        record = self.record
        return RunView(self.path, config or self.config, record.inputs, record.position, bool(self.store.steps()))

    def as_ancestors(self, step: int) -> list[Ancestor]:
        """Returns `Record.ancestors` for a fork of this run at `step`."""
        record = self.record
        settings = stored_config.as_text(stored_config.as_shared(self.config))
        inputs = record.inputs.model_copy(update={"account": []})
        own = Ancestor(step=step, settings=settings, position=record.position, inputs=inputs)
        return [*record.ancestors, own] if step else []

    def view_of_step(self, step: int) -> RunView:
        """Returns the run as it was when it trained a step. A fork's first steps were its ancestors'."""
        ancestor = next((ancestor for ancestor in self.record.ancestors if step <= ancestor.step), None)
        if ancestor is None:
            return self.view()
        record = self.record.model_copy(update={"settings": ancestor.settings})
        config = stored_config.pinned_config(record, self.path / "run.json")
        config = config.override(self.config.values_marked(Key.CODE))  # the files may have moved since
        return RunView(self.path, config, ancestor.inputs, ancestor.position, has_trained=True)

    def meanings(self, config: Config) -> list[Config]:
        """Returns what a config that is given to the run again may mean, the likeliest first."""
        return [stored_config.with_defaults_of(self.record, self.pinned, config)]

    def accept(self, config: Config | None = None) -> None:
        """Has the task check a config of the run's experiment, by default `config.yaml`, and takes it up in memory."""
        task, config = load_task(config or self._edited_config())
        inputs = task.accept(self.view(self.pinned.for_task(task)), config)
        self.config = self.pinned = config.without_secrets()
        self.record = self.record.model_copy(update={"inputs": inputs, "settings": stored_config.as_text(self.config)})

    def write_config(self) -> None:
        write_atomically(self.path / "config.yaml", stored_config.as_text(self.config), durable=True)

    def write_record(self) -> None:
        """Stores what `accept` has taken up. The caller holds a lock."""
        if read_run_json(self.path) != json.loads(text := record_as_text(self.record)):
            write_atomically(self.path / "run.json", text, durable=True)

    def pinned_event(self) -> dict[str, Any] | None:
        """Returns the event with the fingerprint that a user's task gave when the run first trained."""
        return next((event for event in self.events.read() if "fingerprint" in event), None)

    def check_in_place(self) -> None:
        """Raises if the run has been moved, deleted or taken over. Nothing may then be written at its path."""
        try:
            stat = (self.path / "run.json").stat()
            stamp = stat.st_ino, stat.st_ctime_ns, stat.st_size  # the record of many files is slow to read
            is_here = stamp == self._own_stamp or read_json(self.path / "run.json").get("id") == self.record.id
        except (FileNotFoundError, NotADirectoryError):
            is_here = False
        if not is_here:
            raise RunFailed(f"The run in {self.path} has been moved or deleted.")
        self._own_stamp = stamp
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
        if status := read_status(self.path / "status.json"):
            return status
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

    def describe_damage(self) -> str:
        """Returns which checkpoints the latest start set aside and the step that it went back to, or "" if none."""
        since_start = itertools.takewhile(lambda event: event["event"] != "starting", reversed(self.events.read()))
        damaged = [event for event in since_start if event["event"] == "damaged"]
        return "\n".join(event.get("message", "") for event in reversed(damaged))

    def wants_retry(self) -> bool:
        """Returns whether the workers have left after a hang, with retries to spare, for their launcher to restart."""
        return self.find_hang() is not None and self.written_status().state in ACTIVE and not self.alive

    def update_status(self, **changes: Any) -> None:
        status = dataclasses.replace(self.written_status(), **changes, updated=time.time())
        write_status(self.path / "status.json", status)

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

    def profile_folder(self, command_id: str) -> Path:
        return self.path / "profiles" / command_id
