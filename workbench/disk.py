"""Small files on disk: writing them whole, and reading JSON with an error that names the file."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError


def flush(path: Path) -> None:
    """Makes a file, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str, durable: bool = False) -> None:
    """Replaces a file so that a reader sees the old text or the new. If `durable`, a power cut leaves one too."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(text, "utf-8")
        if durable:
            flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2), "utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise WorkbenchError(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise WorkbenchError(f"{path} is damaged: it holds no JSON object.")
    return content


def seal(content: dict[str, Any]) -> bytes:
    """Returns JSON that carries its own checksum."""
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    return json.dumps({"content": content, "sha256": digest}, sort_keys=True).encode()


def unseal(text: bytes) -> dict[str, Any]:
    """The inverse of `seal`. Text that has changed raises ValueError."""
    sealed = json.loads(text)
    content = sealed.get("content") if isinstance(sealed, dict) else None
    if not isinstance(content, dict) or seal(content) != text:
        raise ValueError("its checksum is wrong")
    return content


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Gives a file a second name, or copies it where the file system cannot."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def copy_matching(source: Path, target: Path, patterns: Iterable[str]) -> None:
    """Copies the files under `source` that match one of `patterns` to the same places under `target`."""
    for pattern in patterns:
        for path in source.glob(pattern):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
