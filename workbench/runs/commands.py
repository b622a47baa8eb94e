"""Passes commands from clients to a run's workers through `commands/`, so that each is carried out once or refused.

A client writes an empty `ID.error`, then `ID.json`. Whoever answers writes the reason for a refusal into the first,
and removes the second. So the answer is never a new file, which a network file system may hide for a while.
`ID.taken` marks a command whose work has begun, and which must not begin again if its workers are lost.
"""

import contextlib
import dataclasses
import json
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import pydantic

from workbench.disk import write_atomically
from workbench.errors import WorkbenchError
from workbench.runs.directory.run_directory import RunDirectory

Name = Literal["pause", "resume", "resize", "checkpoint", "stop", "profile", "regroup", "retire"]
UNHEARD = "The workers that this command was sent to have ended."
MAX_BYTES = 512


@dataclasses.dataclass(frozen=True)
class Command:
    """One file in `commands/`.

    Attributes:
      name: What to do. A supervisor sends "regroup" to let workers return, and "retire" makes idle ones leave.
      mesh, devices, processes: Where a "resume" or a "resize" goes. None leaves it as it is then.
      until: The step at which a "resume" will pause again.
      steps: How many steps a "profile" traces.
      id: The stem of its file, by which commands sort in the order that they were made.
    """

    name: Name
    mesh: str | None = None
    devices: int | None = None
    until: int | None = None
    steps: int = 0
    id: str = dataclasses.field(default_factory=lambda: f"{time.time_ns()}-{uuid.uuid4().hex[:8]}")
    processes: int | None = None

    def __post_init__(self) -> None:
        counts = [count for count in (self.devices, self.processes) if count is not None]
        if min(counts, default=1) < 1 or min(self.until or 0, self.steps) < 0:
            raise ValueError(f"{self} has a count that is too small.")

    @property
    def only_resumes(self) -> bool:
        """Whether it asks nothing of a run that is training already."""
        return self == Command("resume", id=self.id)

    @property
    def moves(self) -> bool:
        return self.name in ("resume", "resize")


_SCHEMA = pydantic.TypeAdapter(Command)


def _as_text(command: Command) -> str:
    text = json.dumps({key: value for key, value in dataclasses.asdict(command).items() if value is not None})
    if len(text) > MAX_BYTES:
        raise WorkbenchError(f"A command may take {MAX_BYTES} bytes, and this one takes {len(text)}.")
    return text


def _read(path: Path) -> Command:
    if path.stat().st_size > MAX_BYTES or not path.is_file():
        raise ValueError("it is not a small file")
    command = dataclasses.replace(_SCHEMA.validate_json(path.read_bytes(), strict=True), id=path.stem)
    _as_text(command)
    return command


class CommandQueue:
    """Any client posts. One process at a time answers: the group's leader, or its supervisor."""

    def __init__(self, run: RunDirectory):
        self._run = run

    def _file(self, command_id: str, kind: str) -> Path:
        return self._run.path / "commands" / f"{command_id}.{kind}"

    def post(self, command: Command) -> None:
        text = _as_text(command)
        self._run.folder("commands")
        self._file(command.id, "error").touch()
        write_atomically(self._file(command.id, "json"), text)

    def is_open(self, command: Command) -> bool:
        return self._file(command.id, "json").exists()

    def collect(self, command: Command) -> str:
        """Removes a command's files. Returns why it was not carried out, or "" if it was."""
        try:
            answered = not self.is_open(command)
            refusal = self._file(command.id, "error").read_text("utf-8")
            if answered or refusal:
                return refusal
            if self._is_taken(command):
                return f"The workers were lost before they could {command.name}."
            return UNHEARD
        except FileNotFoundError:
            return f"The command's files were removed from {self._run.path} before it was answered."
        finally:
            for kind in ("json", "taken", "error"):
                self._file(command.id, kind).unlink(missing_ok=True)

    def _open_commands(self) -> list[Command]:
        commands = []
        for path in sorted((self._run.path / "commands").glob("[0-9]*.json")):
            try:
                commands.append(_read(path))
            except FileNotFoundError:  # withdrawn, or not yet visible here
                continue
            except (OSError, ValueError):
                with contextlib.suppress(OSError):
                    self._close(path.stem, f"{path} is damaged, or holds a command that this release does not know.")
        return commands

    def _is_taken(self, command: Command) -> bool:
        return self._file(command.id, "taken").exists()

    def waiting(self) -> list[Command]:
        """Returns the commands that have not begun, oldest first. Damaged ones are refused."""
        return [command for command in self._open_commands() if not self._is_taken(command)]

    def stops(self) -> list[Command]:
        """Returns the stops that have no answer yet."""
        return [command for command in self._open_commands() if command.name == "stop"]

    def taken(self) -> list[Command]:
        """Returns the commands that have begun and have no answer yet."""
        return [command for command in self._open_commands() if self._is_taken(command)]

    def take(self, command: Command) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._file(command.id, "taken").touch()

    def answer(self, command: Command, refusal: str = "") -> None:
        self._close(command.id, refusal)

    def _close(self, command_id: str, refusal: str) -> None:
        if refusal and self._file(command_id, "json").exists():
            self._file(command_id, "error").write_text(refusal, "utf-8", errors="replace")
        for kind in ("json", "taken"):
            self._file(command_id, kind).unlink(missing_ok=True)

    def refuse(self, commands: Iterable[Command], reason: str) -> None:
        for command in commands:
            self.answer(command, reason)

    def overrule(self, command: Command) -> None:
        """Refuses the waiting resumes that a pause or a stop has passed, and which would undo it."""
        earlier = [other for other in self.waiting() if other.name == "resume" and other.id < command.id]
        self.refuse(earlier, f"A {command.name} came before the run could resume.")

    def begin(self, same_launch: bool = False) -> None:
        """Answers what earlier workers left. Commands that have not begun still hold within the `same_launch`."""
        self.refuse(self.taken(), "The workers were lost while they carried this out.")
        if not same_launch:
            self.refuse(self.waiting(), UNHEARD)
