"""Gives Orbax any legal path, and builds the index that joins the OCDBT databases of a tree's processes.

Orbax reads a path as a glob pattern, a URL and a Windows path in turn. Under `sweep[lr=0.1]/` it would write a
checkpoint without its index, and under a backslash it would write the arrays to another folder. So it is only ever
given a plain path, which for any other folder is a temporary symbolic link.
"""

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorstore

_MANIFEST = "manifest.ocdbt"
_HEADERS = ("/.zarray", "/zarr.json")
_PLAIN_CHARACTERS = re.compile(r"[\w /.,=+@()-]+", re.ASCII)
# etils takes these first folders for buckets, and TensorStore and Orbax reserve these suffixes.
_RESERVED = re.compile(r"^/(gs|s3|az)/|\.__lock|\.orbax-checkpoint-tmp")


def _open(folder: Path, context: Any = None) -> Any:
    spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}}
    return tensorstore.KvStore.open(spec, context=context).result()


def keys(folder: Path) -> list[str]:
    """Returns the keys in a database: for each array a header, `<name>/zarr.json`, and one for each of its chunks."""
    return [key.decode() for key in _open(folder).list().result()]


def is_header(key: str) -> bool:
    return key.endswith(_HEADERS)


def is_missing(tree: Path) -> bool:
    """Returns whether `tree` has a process's database, and no index."""
    return os.path.isdir(tree / "ocdbt.process_0") and not os.path.exists(tree / _MANIFEST)


def write(tree: Path) -> None:
    """Joins the processes' databases. The index refers to their files, so no array is copied."""
    shared = tensorstore.Context()
    joined = _open(tree, shared)
    transaction = tensorstore.Transaction(atomic=True)
    for part in sorted(tree.glob("ocdbt.process_*")):
        _open(part, shared).experimental_copy_range_to(joined.with_transaction(transaction)).result()
    transaction.commit_sync()


def _is_plain(path: Path | str) -> bool:
    return bool(_PLAIN_CHARACTERS.fullmatch(str(path))) and not _RESERVED.search(str(path))


@contextlib.contextmanager
def _unused_plain_path(token: str | None = None) -> Iterator[Path]:
    """Hosts that give the same `token` get the same path, and TMPDIR may differ between them."""
    parent = tempfile.gettempdir() if token is None and _is_plain(tempfile.gettempdir()) else "/tmp"
    folder = Path(parent) / f"workbench-{token or uuid.uuid4().hex}"
    folder.mkdir(0o700, exist_ok=token is not None)
    try:
        yield folder / "link"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def plain_path(folder: Path, token: str | None = None) -> Iterator[Path]:
    """Yields a path to `folder` that Orbax takes literally. Processes that save together give one random `token`."""
    if _is_plain(folder):
        yield folder
        return
    with _unused_plain_path(token) as link:
        with contextlib.suppress(FileExistsError):  # another process of this host came first
            link.symlink_to(folder)
        yield link


def _needs_an_index(folder: Path) -> bool:
    return any(map(is_missing, [folder, *folder.iterdir()]))


def _link_with_index(folder: Path, view: Path) -> None:
    view.mkdir()
    for child in folder.iterdir():
        if is_missing(child):
            _link_with_index(child, view / child.name)
        else:
            (view / child.name).symlink_to(child)
    if is_missing(view):
        write(view)


@contextlib.contextmanager
def readable(folder: Path) -> Iterator[Path]:
    """Yields a path from which Orbax can read the checkpoint or the item in `folder`. Nothing is written there.

    A checkpoint that Orbax left without its index still has every shard. It is read through a temporary folder of
    links, which has the index.
    """
    if not _needs_an_index(folder):
        with plain_path(folder) as path:
            yield path
        return
    with _unused_plain_path() as view:
        _link_with_index(folder, view)
        yield view
