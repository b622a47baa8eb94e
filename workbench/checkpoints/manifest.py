"""A checkpoint's manifest: whose it is, and a checksum of every file, since Orbax would load a flipped bit silently."""

import concurrent.futures
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from workbench.disk import flush, seal, unseal, write_atomically

MANIFEST = "manifest.json"
# What a damaged checkpoint raises. Any other OSError is a failure to read, and says nothing of the file.
ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_HASHES: dict[str, Any] = {"sha256": hashlib.sha256, "xxh3_128": xxhash.xxh3_128}


def _checksum(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, _HASHES[algorithm]).hexdigest()


def flush_and_hash(folder: Path, files: list[Path], algorithm: str) -> dict[str, tuple[str, int]]:
    """Makes `files` durable, and returns the checksum and size of each by its name under `folder`."""
    parents = {parent for file in files for parent in file.parents if parent.is_relative_to(folder)}
    with concurrent.futures.ThreadPoolExecutor() as flushers, concurrent.futures.ThreadPoolExecutor() as hashers:
        flushed = flushers.map(flush, [*files, *parents])
        checksums = list(hashers.map(lambda file: _checksum(file, algorithm), files))
        list(flushed)
    names = [file.relative_to(folder).as_posix() for file in files]
    return {name: (checksum, file.stat().st_size) for name, checksum, file in zip(names, checksums, files)}


def write_manifest(folder: Path, content: dict[str, Any]) -> None:
    write_atomically(folder / MANIFEST, seal(content).decode(), durable=True)
    flush(folder)


def read_manifest(folder: Path) -> dict[str, Any]:
    """Returns the manifest's content, which docs/run-directory.md describes. A damaged one raises ValueError."""
    content = unseal((folder / MANIFEST).read_bytes())
    row = content["metrics"] or {"step": 0}
    return {"algorithm": "sha256", "sizes": {}, "run": None, "step": row["step"]} | content  # format 1 lacks these


def deal_files(content: dict[str, Any], rank: int, size: int) -> list[str]:
    """Returns the files that one of `size` processes verifies. Each gets about as many bytes."""
    largest_first = sorted(content["files"], key=lambda name: (-content["sizes"].get(name, 0), name))
    return largest_first[rank::size]


def find_wrong_file(folder: Path, content: dict[str, Any], names: Iterable[str]) -> str | None:
    """Returns what is wrong with one of the named files, or None."""

    def examine(name: str) -> str | None:
        try:
            is_whole = _checksum(folder / name, content["algorithm"]) == content["files"][name]
        except ABSENT:
            return f"{name} is missing"
        except OSError as error:
            error.filename = folder / name  # a failed read names no file
            raise
        return None if is_whole else f"{name} has changed"

    with concurrent.futures.ThreadPoolExecutor() as hashers:
        return next(filter(None, hashers.map(examine, names)), None)
