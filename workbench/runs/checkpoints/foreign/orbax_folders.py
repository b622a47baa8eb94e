"""Finding the step and the items in a folder that Orbax wrote. Only names and small files are read."""

import json
import re
import warnings
from pathlib import Path

from workbench.errors import WorkbenchError

_TEMPORARY = re.compile(r"\.orbax-checkpoint-tmp(-\d+)?$")
_STEP_METADATA = "_CHECKPOINT_METADATA"
_COMMIT_FILE = "commit_success.txt"
_TREE_FILES = ("_METADATA", "checkpoint", "manifest.ocdbt", "*/.zarray", "*/zarr.json")
_JSON_FILES = ("metadata", "data.json")  # as Orbax's v0 and v1 name them
_STEP_NAME = re.compile(r"(?P<prefix>.*?)(?P<number>\d+(\.\d+)?)")  # Flax allows fractional steps


def is_tree(folder: Path) -> bool:
    """Returns whether `folder` holds one tree of arrays, in any of Orbax's layouts."""
    return any(file.is_file() for pattern in _TREE_FILES for file in folder.glob(pattern))


def json_file(folder: Path) -> Path | None:
    """Returns the file of a JSON item, or None for any other folder."""
    return next((folder / name for name in _JSON_FILES if (folder / name).is_file()), None)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if child.is_dir())


def _items(step: Path) -> dict[str, Path]:
    """Returns a step's items by name. A tree that was saved by itself has the empty name."""
    if is_tree(step):
        return {"": step}
    named = {child.name: child for child in _subfolders(step) if is_tree(child) or json_file(child)}
    return named or ({"": step} if json_file(step) else {})


def _is_committed(step: Path, needs_commit_file: bool = False) -> bool:
    """Orbax commits by a rename, by a file, or by both. Some versions also record the time."""
    if any(_TEMPORARY.search(folder.name) for folder in [step, *_subfolders(step)]):
        return False
    if (step / _COMMIT_FILE).exists():
        return True
    if needs_commit_file:
        return False
    try:
        return json.loads((step / _STEP_METADATA).read_bytes())["commit_timestamp_nsecs"] is not None
    except FileNotFoundError:
        return True
    except (ValueError, KeyError, TypeError):  # the file was cut off
        return False


def _newest_whole_step(folder: Path) -> Path | None:
    """Returns the newest committed step of a manager's folder, or None if `folder` has no steps."""
    if is_tree(folder) or (folder / _STEP_METADATA).exists():
        return None
    names = {child: _STEP_NAME.fullmatch(_TEMPORARY.sub("", child.name)) for child in _subfolders(folder)}
    steps = {child: match for child, match in names.items() if match}
    if not steps:
        return None
    newest_first = sorted(steps, key=lambda step: float(steps[step]["number"]), reverse=True)
    needs_commit_file = any((step / _COMMIT_FILE).exists() for step in steps)
    newest_by_prefix: dict[str, Path] = {}
    for step in newest_first:
        prefix = steps[step]["prefix"]
        if prefix not in newest_by_prefix and _is_committed(step, needs_commit_file) and _items(step):
            newest_by_prefix[prefix] = step
    if not newest_by_prefix:
        listed = ", ".join(step.name for step in newest_first[:5])
        raise WorkbenchError(f"{folder} is not an Orbax checkpoint, and has no whole step among {listed}.")
    if len(newest_by_prefix) > 1 and "" not in newest_by_prefix:
        listed = ", ".join(step.name for step in newest_by_prefix.values())
        raise WorkbenchError(f"{folder} holds several series of steps, which end at {listed}. Name one step.")
    newest = newest_by_prefix.get("") or next(iter(newest_by_prefix.values()))
    newer = newest_first[: newest_first.index(newest)]
    if skipped := [step.name for step in newer if steps[step]["prefix"] == steps[newest]["prefix"]]:
        warnings.warn(f"Taking {newest}, since newer steps are not whole: {', '.join(skipped)}.", stacklevel=2)
    return newest


def find_items(folder: Path) -> dict[str, Path]:
    """Returns the folder of each item, by name, from a manager's folder, a step or an item."""
    if not folder.is_dir():
        raise WorkbenchError(f"There is no checkpoint directory {folder}. Give a folder on a local or mounted disk.")
    step = _newest_whole_step(folder) or folder
    if _TEMPORARY.search(step.name) or _TEMPORARY.search(step.parent.name):
        raise WorkbenchError(f"{step} is a save that has not finished. Give its manager's folder, or another step.")
    items = {name: item for name, item in _items(step).items() if not _TEMPORARY.search(name)}
    if not items:
        raise WorkbenchError(f"{folder} is not an Orbax checkpoint: it holds no tree, item or step.")
    if not _is_committed(step):
        raise WorkbenchError(f"{step} was never committed, so parts of it may be missing. Give another step.")
    return items
