"""Writes a tree of arrays to a store with Orbax, and reads it back. Each process flushes and hashes its own files."""

import concurrent.futures
import contextlib
import functools
import math
import re
import socket
import time
import uuid
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
from orbax.checkpoint import v1 as ocp

from workbench.compat import private_orbax
from workbench.devices.cluster import FOREVER_SECONDS
from workbench.errors import RunFailed
from workbench.runs.checkpoints import orbax_paths
from workbench.runs.checkpoints.orbax_paths import plain_path, readable
from workbench.runs.checkpoints.store import VISIBLE_WITHIN_SECONDS, CheckpointStore, flush_and_hash, wait_until_visible
from workbench.runs.checkpoints.trees import check_matches
from workbench.runs.group import Group
from workbench.units import format_count

_CHUNK = re.compile(r"/c(/\d+)*$")  # how Zarr 3 ends the key of a chunk
# On a GPU, Orbax copies through pinned memory. XLA allows a device 64 GiB of that, some of which is lost to rounding.
_MOST_PINNED_BYTES = 48 * 2**30
Publish = Callable[[dict[str, Any], list[str]], None]  # takes the files' checksums, and the hosts that wrote them


def _writer(name: str) -> int:
    """Returns the process that wrote a file. Orbax names it in the path, except for the first one's indexes."""
    match = re.search(r"(?:ocdbt\.|array_metadatas/)process_(\d+)", name)
    return int(match[1]) if match else 0


def _own_files(staged: Path, process: int) -> list[Path]:
    patterns = ["**/*"] if process == 0 else [f"*/ocdbt.process_{process}/**/*", f"*/*/process_{process}"]
    found = (path for pattern in patterns for path in staged.glob(pattern))
    return sorted(path for path in found if _writer(path.relative_to(staged).as_posix()) == process and path.is_file())


def _count_chunks(keys: list[str]) -> int:
    return sum(not orbax_paths.is_header(key) for key in keys)


def _unlisted(arrays: Collection[str], keys: list[str]) -> list[str]:
    """Returns the arrays that lack a header or a chunk."""
    with_header = {key.rpartition("/")[0] for key in keys if orbax_paths.is_header(key)}
    with_chunk = {_CHUNK.sub("", key) for key in keys if not orbax_paths.is_header(key)}
    return sorted(set(arrays) - (with_header & with_chunk))


def seal_share(staged: Path, arrays: Collection[str]) -> dict[str, Any]:
    """Flushes and hashes this process's files, and returns its report for `join_shares`.

    The first process also reads the index back, and looks there for each of the `arrays`.
    """
    process = jax.process_index()
    wait_until_visible([staged / "state"], time.time() + VISIBLE_WITHIN_SECONDS)  # the first process renamed it
    if not (staged / "state").is_dir():
        raise RunFailed(f"{socket.gethostname()} does not see {staged}. All hosts must share the run directory.")
    indexed = orbax_paths.keys(staged / "state") if process == 0 else []
    return {
        "host": socket.gethostname(),
        "files": flush_and_hash(staged, _own_files(staged, process)),
        "chunks written": _count_chunks(orbax_paths.keys(staged / "state" / f"ocdbt.process_{process}")),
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


def load(store: CheckpointStore, step: int, target: dict[str, Any]) -> dict[str, Any]:
    """Loads a step that has been verified, with the shapes and shardings of `target`."""
    with readable(store.folder(step)) as folder:
        check_matches(ocp.metadata(folder).metadata, target)
        return ocp.load(folder, target)


def _saving_context(tree: Any) -> Any:
    """Returns Orbax's options for saving `tree`."""
    context = ocp.Context()
    context.asynchronous.timeout_secs = FOREVER_SECONDS
    arrays = [x for x in jax.tree.leaves(tree) if hasattr(x, "sharding")]
    if next(iter(arrays[0].sharding.device_set)).platform == "cpu" and jax.process_count() == 1:
        # Sharing a write among replicas compiles a slice per shape, and these replicas share one memory.
        context.array.saving.use_replica_parallel = False
    if sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays) > _MOST_PINNED_BYTES:
        context.array.saving.enable_pinned_host_transfer = False
    return context


class Saver:
    """Saves one checkpoint at a time in the background. Every process writes and hashes its shards."""

    def __init__(self, store: CheckpointStore, group: Group):
        self._store = store
        self._group = group
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "checkpoint")
        self._links = contextlib.ExitStack()
        self._staging: Path | None = None
        self._pending: concurrent.futures.Future[None] | None = None
        if group.size > 1:
            private_orbax.set_barrier_timeout(FOREVER_SECONDS)

    def start(self, tree: dict[str, Any], step: int, publish: Publish) -> None:
        """Returns once `tree` has been copied off the devices. The leader calls `publish` when all is staged."""
        self.wait()
        try:
            staged = self._plain_staged(step)
            with _saving_context(tree):
                response = ocp.save_async(staged, tree)
        except Exception as error:
            raise self._failure(step, error) from error
        arrays = [jax.tree_util.keystr(at, simple=True, separator=".") for at, _ in jax.tree.leaves_with_path(tree)]
        seal = functools.partial(seal_share, staged, arrays)
        self._pending = self._thread.submit(self._finish, response, step, seal, publish)

    def _plain_staged(self, step: int) -> Path:
        """Returns where Orbax writes `step`, which it wants to be the same path in every process."""
        staged = self._store.staged(step)
        staged.parent.mkdir(exist_ok=True)
        if self._staging is None:
            token = self._group.from_leader(lambda: uuid.uuid4().hex) if self._group.size > 1 else None
            self._staging = self._links.enter_context(plain_path(staged.parent, token))
        return self._staging / staged.name

    def _finish(self, response: Any, step: int, seal: Callable[[], Any], publish: Publish) -> None:
        def conclude(reports: list[dict[str, Any]]) -> None:
            publish(join_shares(reports), sorted({report["host"] for report in reports}))

        try:
            response.result()
            self._group.decide(seal, conclude)
        except Exception as error:
            raise self._failure(step, error) from error

    def _failure(self, step: int, error: Exception) -> Exception:
        """A fault of the disk is final. Any other, such as a lost peer, is left for a supervisor to retry."""
        if self._group.leader:
            self._store.clear_unfinished()
        from_python = isinstance(error, OSError | RunFailed) and not isinstance(error, TimeoutError)
        from_tensorstore = "OS error" in str(error) or "os_error_code" in str(error)
        kind = RunFailed if from_python or from_tensorstore else RuntimeError
        cause = str(error).split(" [source locations")[0]
        hint = " Is the disk full or read-only?" if from_tensorstore or "[Errno" in cause else ""
        return kind(f"Saving step {step} failed, and earlier checkpoints are intact.{hint} {cause}")

    def check(self) -> None:
        """Raises the error of a save that has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        self._thread.shutdown()
        self._links.close()
