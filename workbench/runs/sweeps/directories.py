"""Which run directory each point of a sweep has, and the file that records that."""

import hashlib
import json
from pathlib import Path

import pydantic_core

from workbench.config.sections import Config
from workbench.disk import read_json, write_atomically
from workbench.errors import WorkbenchError
from workbench.runs.directory import code
from workbench.runs.run import Run
from workbench.runs.sweeps.grid import Point
from workbench.runs.sweeps.results import DIVERGED, RECORD, state_of
from workbench.training.kind import kind_of

Points = dict[str, Point]  # by the name of each one's directory
_KNOWN = "directories"  # in the record: the directory of every point that the sweep has had, by its config's checksum


def has_begun(directory: Path) -> bool:
    return (directory / "run.json").exists()


def has_old_code(run: Run) -> bool:
    return bool(code.edited_since(run.files.events.read()))


def _checksum(config: Config) -> str:
    values = pydantic_core.to_jsonable_python(kind_of(config).without_secrets(config).model_dump(), fallback=str)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def _known(folder: Path) -> dict[str, str]:
    """A record that is damaged is written anew."""
    try:
        return dict(read_json(folder / RECORD)[_KNOWN])
    except (WorkbenchError, OSError, KeyError):
        return {}


def _is_outdated(directory: Path) -> bool:
    """The checkpoints of code that has diverged would spoil the results of the code that has replaced it."""
    return has_begun(directory) and state_of(Run(directory)) == DIVERGED and has_old_code(Run(directory))


def assign(folder: Path, points: list[Point]) -> Points:
    """A point keeps the directory that it had under another name, as when a grid gains a key."""
    known = _known(folder)
    own_names = {point.name for point in points}
    assigned: Points = {}
    for point in points:
        earlier = known.get(_checksum(point.config), point.name)
        name = point.name if earlier in own_names or earlier in assigned else earlier
        while _is_outdated(folder / name):
            name += ".retry"
        assigned[name] = point
    return assigned


def write_record(folder: Path, points: Points) -> None:
    record = {
        "points": {name: point.settings for name, point in points.items()},
        _KNOWN: _known(folder) | {_checksum(point.config): name for name, point in points.items()},
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / RECORD, json.dumps(record, indent=2))
    except OSError as error:
        raise WorkbenchError(f"Cannot write to {folder}: {error.strerror}.") from None
