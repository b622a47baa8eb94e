"""Writing a tree of arrays to a store and reading it back, with Orbax."""

import concurrent.futures
import contextlib
import functools
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from orbax.checkpoint import v1 as ocp

from workbench.checkpoints import shares
from workbench.checkpoints.orbax_paths import plain_path, readable
from workbench.checkpoints.peers import Peers
from workbench.checkpoints.store import CheckpointStore
from workbench.checkpoints.trees import check_matches
from workbench.compat import private_orbax
from workbench.devices.cluster import FOREVER_SECONDS
from workbench.errors import RunFailed

Publish = Callable[[dict[str, Any], list[str]], None]  # takes the files' checksums, and the hosts that wrote them


def load(store: CheckpointStore, step: int, target: dict[str, Any]) -> dict[str, Any]:
    """Loads a step that has been verified, with the shapes and shardings of `target`."""
    if not any("ocdbt" in name for name in store.read_manifest(step)["files"]):
        raise RunFailed(
            f"{store.folder(step)} holds no arrays. If an earlier release saved it under a path with a backslash, they "
            "are under the same path with a slash in its place. Open the run once at its first path to bring them back."
        )
    with readable(store.folder(step)) as folder:
        check_matches(ocp.metadata(folder).metadata, target)
        return ocp.load(folder, target)


class Saver:
    """Saves one checkpoint at a time in the background. Every process writes and hashes its shards."""

    def __init__(self, store: CheckpointStore, peers: Peers):
        self._store = store
        self._peers = peers
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "checkpoint")
        self._links = contextlib.ExitStack()
        self._staging: Path | None = None
        self._pending: concurrent.futures.Future[None] | None = None
        if peers.size > 1:
            private_orbax.set_barrier_timeout(FOREVER_SECONDS)

    def start(self, tree: dict[str, Any], step: int, publish: Publish) -> None:
        """Returns once `tree` has been copied off the devices. The leader calls `publish` when all is staged."""
        self.wait()
        context = ocp.Context()
        context.asynchronous.timeout_secs = FOREVER_SECONDS
        device = next(iter(jax.tree.leaves(tree)[0].devices()))
        if device.platform == "cpu" and jax.process_count() == 1:
            # Sharing a write among replicas compiles a slice per shape, and these replicas share one memory.
            context.array.saving.use_replica_parallel = False
        try:
            staged = self._plain_staged(step)
            with context:
                response = ocp.save_async(staged, tree)
        except Exception as error:
            raise self._failure(step, error) from error
        arrays = [jax.tree_util.keystr(at, simple=True, separator=".") for at, _ in jax.tree.leaves_with_path(tree)]
        seal = functools.partial(shares.seal_share, staged, self._store.algorithm, arrays)
        self._pending = self._thread.submit(self._finish, response, step, seal, publish)

    def _plain_staged(self, step: int) -> Path:
        """Returns where Orbax writes `step`, which it wants to be the same path in every process."""
        staged = self._store.staged(step)
        staged.parent.mkdir(exist_ok=True)
        if self._staging is None:
            token = self._peers.from_leader(lambda: uuid.uuid4().hex) if self._peers.size > 1 else None
            self._staging = self._links.enter_context(plain_path(staged.parent, token))
        return self._staging / staged.name

    def _finish(self, response: Any, step: int, seal: Callable[[], Any], publish: Publish) -> None:
        def conclude(reports: list[dict[str, Any]]) -> None:
            publish(shares.join_shares(reports), sorted({report["host"] for report in reports}))

        try:
            response.result()
            self._peers.decide(seal, conclude)
        except Exception as error:
            raise self._failure(step, error) from error

    def _failure(self, step: int, error: Exception) -> Exception:
        """A fault of the disk is final. Any other, such as a lost peer, is left for a supervisor to retry."""
        if self._peers.leader:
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
