"""The user's Python files: which of them a run has trained with, and knowing one again at another path."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from workbench.runs import hooks
from workbench.runs.directory.logs import Log
from workbench.urls import holds_secret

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


def manifest_entries(sources: Mapping[str, bytes], named: Collection[str]) -> dict[str, dict[str, str]]:
    """Returns what a checkpoint records of the files that trained it.

    `code` has the text of those that the config has `named`. `uncopied_code` has only the checksums of those that they
    import, which may hold keys, and of any file in which a URL has a secret.
    """
    texts = {path: source.decode(errors="surrogateescape") for path, source in sources.items()}
    copied = {path: text for path, text in texts.items() if path in named and not holds_secret(text)}
    others = {path: source for path, source in sources.items() if path not in copied}
    return {"code": copied, "uncopied_code": hooks.checksums(others)}


def copied_sources(manifest: Mapping[str, Any]) -> dict[str, bytes]:
    return {path: text.encode(errors="surrogateescape") for path, text in manifest.get("code", {}).items()}


def that_trained(manifest: Mapping[str, Any], references: Iterable[str], events: Events) -> dict[str, bytes]:
    """Returns the copied files that trained a checkpoint, by their present paths.

    A file that the manifest lacks, such as one that a fork has added, is taken from the disk if it is unchanged.
    """
    trained = copied_sources(manifest)
    by_name = {Path(path).name: source for path, source in trained.items()}
    then = latest_checksums(event for event in events if event["step"] < max(manifest["step"], 1))
    for file in named_files(references):
        if file.name in by_name:  # it may have moved
            trained.setdefault(str(file), by_name[file.name])
        elif file.is_file() and not holds_secret(file.read_text(errors="replace")):
            present = {str(file): file.read_bytes()}
            if str(file) not in then or hooks.checksums(present)[str(file)] in then.values():
                trained |= present
    return trained


def has_only_moved(folder: Path, at_first: dict[str, str], old: str | None, new: str | None) -> bool:
    """Returns whether the reference `new` names the same function as `old` did, in the same file at another path."""
    files = named_files(filter(None, (old, new)))
    if len(files) < 2 or str(old).rpartition(":")[2] != str(new).rpartition(":")[2]:
        return False
    before, after = files
    events = Log(folder / "events.jsonl", {"step": int}).read()
    if before.name == after.name and str(after) in latest_checksums(events):  # it has trained from there already
        return True
    present = hooks.checksums(hooks.present_sources([str(old), str(new)]))
    versions = [at_first, *(event.get("checksums", {}) for event in events)]
    known = {version.get(str(before)) for version in [*versions, present]} - {None}
    return present.get(str(after)) in known
