"""The user's Python files: which of them a run has trained with, and knowing one again at another path."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from workbench.config import hooks
from workbench.runs.directory.logs import Log

Events = Iterable[dict[str, Any]]


def named_files(references: Iterable[str]) -> list[Path]:
    """Returns the files of the references that name one by its path."""
    by_path = [reference for reference in references if reference.rpartition(":")[0].endswith(".py")]
    return [file for file in map(hooks.source_file, by_path) if file]


def copy_name(path: str | Path) -> str:
    """Returns where a fetched run has its copy of a file."""
    return f"code{path}"


def latest_checksums(events: Events) -> dict[str, str]:
    """Returns the checksum with which each file last trained, by path."""
    return {path: checksum for event in events for path, checksum in event.get("checksums", {}).items()}


def edited_since(events: Events) -> list[str]:
    """Returns the files that the run last trained with, and that hold something else now."""
    recorded = [event["checksums"] for event in events if "checksums" in event]
    last = recorded[-1] if recorded else {}
    present = hooks.checksums({path: Path(path).read_bytes() for path in last if Path(path).is_file()})
    return [path for path in present if present[path] != last[path]]


def that_trained(kept: dict[str, bytes], references: Iterable[str], events: Events, step: int) -> dict[str, bytes]:
    """Returns the files that trained the checkpoint of `step`, by their present paths.

    Args:
      kept: Those in its manifest. An earlier release kept none, so a file is taken from the disk if it is unchanged.
    """
    trained = dict(kept)
    by_name = {Path(path).name: source for path, source in kept.items()}
    for file in named_files(references):
        if str(file) in kept:
            continue
        if file.name in by_name:  # it has moved
            trained[str(file)] = by_name[file.name]
        elif file.is_file():
            present = {str(file): file.read_bytes()}
            then = latest_checksums(event for event in events if event["step"] < max(step, 1))
            if str(file) not in then or hooks.checksums(present)[str(file)] in then.values():
                trained |= present
    return trained


def has_only_moved(folder: Path, record: dict[str, Any], old: str | None, new: str | None) -> bool:
    """Returns whether the reference `new` names the same function as `old` did, in the same file at another path."""
    files = named_files(filter(None, (old, new)))
    if len(files) < 2 or str(old).rpartition(":")[2] != str(new).rpartition(":")[2]:
        return False
    before, after = files
    events = Log(folder / "events.jsonl", {"step": int}).read()
    if before.name == after.name and str(after) in latest_checksums(events):  # it has trained from there already
        return True
    present = hooks.checksums(hooks.present_sources([str(old), str(new)]))
    versions = [record.get("code", {}), *(event.get("checksums", {}) for event in events)]
    known = {version.get(str(before)) for version in [*versions, present]} - {None}
    return present.get(str(after)) in known
