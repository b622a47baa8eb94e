"""What a run directory records of steps that hung. Nothing here needs JAX."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from workbench.runs import hooks

EXIT_CODE = 75  # EX_TEMPFAIL, with which a worker asks its launcher for another try
_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+) in (?P<function>.*)')

Events = Sequence[dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Hang:
    """A step that hung. It is the run's `attempt`-th in a row, with no checkpoint between them."""

    step: int
    message: str
    attempt: int


def dump_file(run: Path, rank: int) -> Path:
    """Returns where a worker's stacks are written if it hangs so that no Python thread can run."""
    return run / "logs" / f"stuck-{rank}.txt"


def next_attempt(events: Events, max_retries: int) -> int:
    """Returns the `attempt` of a new hang. A run that was given up or stopped has its retries again."""
    for event in reversed(events):
        if event["event"] == "hung":
            return event["attempt"] + 1 if event["attempt"] <= max_retries else 1
        if event["event"] in ("checkpoint", "stopped"):
            break
    return 1


def describe_dump(dump: Path, references: Iterable[str]) -> str:
    """Returns where the stacks in a dump show a worker. `references` name the user's functions."""
    frames = list(_FRAME.finditer(dump.read_text(errors="replace")))
    if not frames:
        return "stuck"
    names = {file.name for file in map(hooks.source_file, references) if file}
    frame = next((frame for frame in frames if Path(frame["file"]).name in names), frames[-1])
    return f"stuck at {frame['file']}:{frame['line']}, in {frame['function']},"


def find(events: Events) -> Hang | None:
    """Returns the first hang since the run last started."""
    since_start = itertools.takewhile(lambda event: event["event"] != "starting", reversed(events))
    hung = [event for event in since_start if event["event"] == "hung"]
    return Hang(hung[-1]["step"], hung[-1]["message"], hung[-1]["attempt"]) if hung else None


def describe_unpassed(events: Events, step: int) -> str:
    """Returns the message of the latest hang, until the run is at that `step` or beyond."""
    latest = next((event for event in reversed(events) if event["event"] == "hung"), None)
    return latest["message"] if latest and step < latest["step"] else ""
