"""The index of an Orbax tree. Each process writes an OCDBT database of its own, and the index joins them."""

import os
from pathlib import Path
from typing import Any

import tensorstore

_MANIFEST = "manifest.ocdbt"
_HEADERS = ("/.zarray", "/zarr.json")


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
