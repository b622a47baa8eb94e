"""Each process's share of a staged checkpoint: the files that it wrote, which it alone flushes and hashes."""

import re
import socket
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax

from workbench.checkpoints import index, manifest
from workbench.checkpoints.store import VISIBLE_WITHIN_SECONDS, wait_until_visible
from workbench.errors import RunFailed
from workbench.units import format_count

_CHUNK = re.compile(r"/c(/\d+)*$")  # how Zarr 3 ends the key of a chunk


def _writer(name: str) -> int:
    """Returns the process that wrote a file. Orbax names it in the path, except for the first one's indexes."""
    match = re.search(r"(?:ocdbt\.|array_metadatas/)process_(\d+)", name)
    return int(match[1]) if match else 0


def _own_files(staged: Path, process: int) -> list[Path]:
    patterns = ["**/*"] if process == 0 else [f"*/ocdbt.process_{process}/**/*", f"*/*/process_{process}"]
    found = (path for pattern in patterns for path in staged.glob(pattern))
    return sorted(path for path in found if _writer(path.relative_to(staged).as_posix()) == process and path.is_file())


def _count_chunks(keys: list[str]) -> int:
    return sum(not index.is_header(key) for key in keys)


def _unlisted(arrays: Collection[str], keys: list[str]) -> list[str]:
    """Returns the arrays that lack a header or a chunk."""
    with_header = {key.rpartition("/")[0] for key in keys if index.is_header(key)}
    with_chunk = {_CHUNK.sub("", key) for key in keys if not index.is_header(key)}
    return sorted(set(arrays) - (with_header & with_chunk))


def seal_share(staged: Path, algorithm: str, arrays: Collection[str]) -> dict[str, Any]:
    """Flushes and hashes this process's files, and returns its report for `join_shares`.

    The first process also reads the index back, and looks there for each of the `arrays`.
    """
    process = jax.process_index()
    wait_until_visible([staged / "state"], time.time() + VISIBLE_WITHIN_SECONDS)  # the first process renamed it
    if not (staged / "state").is_dir():
        raise RunFailed(f"{socket.gethostname()} does not see {staged}. All hosts must share the run directory.")
    indexed = index.keys(staged / "state") if process == 0 else []
    return {
        "host": socket.gethostname(),
        "files": manifest.flush_and_hash(staged, _own_files(staged, process), algorithm),
        "chunks written": _count_chunks(index.keys(staged / "state" / f"ocdbt.process_{process}")),
        "chunks indexed": _count_chunks(indexed),
        "arrays not indexed": _unlisted(arrays, indexed) if process == 0 else [],
    }


def join_shares(reports: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the checksum and size of every process's files, if the index lists all that they wrote.

    Orbax's first process indexes the shards that it sees, so one that it could not see yet would be left out.
    """
    written = sum(report["chunks written"] for report in reports)
    indexed = sum(report["chunks indexed"] for report in reports)
    if indexed < written:
        advice = " On NFS, mount the run directory with lookupcache=positive,acdirmin=0,acdirmax=0."
        raise RunFailed(
            f"Its index lists only {indexed} of the {written} shards that were written.{advice * (len(reports) > 1)}"
        )
    if unlisted := reports[0]["arrays not indexed"]:
        raise RunFailed(f"Its index does not list {format_count(len(unlisted), 'array')}, such as {unlisted[0]}.")
    return {name: entry for report in reports for name, entry in report["files"].items()}
