"""Keeps a run's checkpoints on disk, so that each is whole or absent. Nothing here needs JAX.

Orbax writes into `staging/`. A manifest is added, and only then does a rename publish the checkpoint. Pruning
renames first too, so a kill at any moment leaves no half checkpoint under a step's name. The manifest has a checksum
of every file, since Orbax would load a flipped bit silently.
"""

import concurrent.futures
import dataclasses
import hashlib
import os
import re
import shutil
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from workbench.disk import flush, seal, unseal, write_atomically
from workbench.errors import RunFailed

MANIFEST = "manifest.json"
# What a damaged checkpoint raises. Any other OSError is a failure to read, and says nothing of the file.
ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_HASHES: dict[str, Any] = {"sha256": hashlib.sha256, "xxh3_128": xxhash.xxh3_128}
ALGORITHM = "xxh3_128"  # of new checkpoints. A manifest names its own
KEEP = "KEEP"  # an empty file in a checkpoint that pruning must leave
VISIBLE_WITHIN_SECONDS = 75.0  # NFS may hide another host's new file for a minute


def _checksum(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, _HASHES[algorithm]).hexdigest()


def flush_and_hash(folder: Path, files: list[Path], algorithm: str = ALGORITHM) -> dict[str, tuple[str, int]]:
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


@dataclasses.dataclass(frozen=True)
class Retention:
    """Which checkpoints are kept, as the config's section `checkpoint` says."""

    every: int
    keep: int
    keep_every: int | None

    def prunable(self, steps: Collection[int], kept_by_hand: Collection[int]) -> list[int]:
        """Returns the `steps` that need not be kept.

        The periodic ones are also counted by themselves, so that a few pauses in a row cannot push them all out.
        """
        ordered = sorted(steps)
        periodic = [step for step in ordered if step % self.every == 0]
        kept = {*ordered[-self.keep :], *periodic[-self.keep :], *kept_by_hand}
        return [step for step in ordered if step not in kept and (not self.keep_every or step % self.keep_every)]


def wait_until_visible(paths: Collection[Path], deadline: float) -> None:
    """Gives another host's files until `deadline`, in seconds since 1970, to show here."""
    while time.time() < deadline and not all(map(os.path.exists, paths)):
        time.sleep(0.1)


def _check_links(paths: Iterable[Path]) -> None:
    """Raises if one of `paths` links to a disk that is not mounted. That is no sign of damage."""
    for path in paths:
        if os.path.islink(path) and not os.path.exists(path):
            raise RunFailed(f"{path} links to {path.readlink()}, which is not there. Mount it, or remove the link.")


@dataclasses.dataclass(frozen=True)
class CheckpointStore:
    """The checkpoints of the run directory `root`.

    Attributes:
      run_id: The run whose checkpoints belong here.
    """

    root: Path
    run_id: str

    @property
    def _published(self) -> Path:
        return self.root / "checkpoints"

    @property
    def _staging(self) -> Path:
        """A rename cannot cross disks, so this follows a `checkpoints` that is a link to another."""
        return self._published / ".staging" if self._published.is_symlink() else self.root / "staging"

    def folder(self, step: int) -> Path:
        return self._published / str(step)

    def staged(self, step: int) -> Path:
        """Returns where a checkpoint is written before it is published."""
        return self._staging / str(step)

    def steps(self) -> list[int]:
        try:
            names = os.listdir(self._published)
        except FileNotFoundError:
            _check_links([self._published])
            return []
        except OSError as error:
            raise RunFailed(f"Cannot list {self._published}: {error.strerror}.") from error
        return sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name))

    def find_damage(self, step: int, rank: int = 0, size: int = 1, visible_by: float = 0) -> str | None:
        """Returns what is wrong with a checkpoint, or None.

        Args:
          step: The checkpoint.
          rank, size: Of `size` processes that share the work, this is number `rank`.
          visible_by: Until this time, a file that another host wrote is waited for.

        Raises:
          RunFailed: If a file cannot be read. That is no sign of damage.
        """
        folder = self.folder(step)
        wait_until_visible([folder / MANIFEST], visible_by)
        _check_links([folder, folder / "state"])
        try:
            content = self.read_manifest(step)
            wait_until_visible([folder / name for name in content["files"]], visible_by)
            share = deal_files(content, rank, size)
            return self._find_mix_up(content, step) or find_wrong_file(folder, content, share)
        except ABSENT:
            return f"{MANIFEST} is missing"
        except ValueError:
            return f"{MANIFEST} has changed"
        except OSError as error:
            raise RunFailed(
                f"Cannot read {error.filename or folder}: {error.strerror}. The checkpoint of step {step} "
                "may well be whole, so nothing was changed. Mend that, and try again."
            ) from error

    def _find_mix_up(self, content: dict[str, Any], step: int) -> str | None:
        if content["run"] != self.run_id:
            return "it belongs to another run"
        return None if content["step"] == step else f"it holds step {content['step']}"

    def read_manifest(self, step: int) -> dict[str, Any]:
        """Returns a manifest's content, which docs/run-directory.md describes. A damaged one raises ValueError."""
        return unseal((self.folder(step) / MANIFEST).read_bytes())

    def publish(
        self,
        step: int,
        metrics: dict[str, Any] | None,
        files: Mapping[str, Sequence[Any]],
        code: Mapping[str, Any] | None = None,
    ) -> None:
        """Seals a staged checkpoint whose `files` are flushed, and makes it durable under its step's name.

        `code` has the manifest's entries about the user's files that trained it.
        """
        content = {
            "run": self.run_id,
            "step": step,
            "metrics": metrics,
            **(code or {}),
            "algorithm": ALGORITHM,
            "files": {name: checksum for name, (checksum, _) in files.items()},
            "sizes": {name: size for name, (_, size) in files.items()},
        }
        write_manifest(self.staged(step), content)
        self._published.mkdir(exist_ok=True)
        if os.path.lexists(self.folder(step)):  # someone put it there while the run trained
            self.set_aside(step)
        self.staged(step).rename(self.folder(step))
        flush(self._published)

    def keep(self, step: int) -> None:
        """Marks a checkpoint as one that was asked for by hand."""
        (self.folder(step) / KEEP).touch()
        flush(self.folder(step))

    def _is_ours(self, step: int) -> bool:
        try:
            return self._find_mix_up(self.read_manifest(step), step) is None
        except (OSError, ValueError):
            return False

    def prune(self, newest: int, retention: Retention) -> None:
        """Deletes what the settings do not keep. It leaves links, and whatever this run is not known to have saved."""
        steps = [step for step in self.steps() if step <= newest]
        kept_by_hand = {step for step in steps if (self.folder(step) / KEEP).exists()}
        for step in retention.prunable(steps, kept_by_hand):
            if not self.folder(step).is_symlink() and self._is_ours(step):
                shutil.rmtree(self.folder(step).rename(self._staging / f"pruned-{step}"))

    def set_aside(self, step: int) -> None:
        """Moves a damaged checkpoint to `damaged/`, where nothing deletes it."""
        (self.root / "damaged").mkdir(exist_ok=True)
        shutil.move(self.folder(step), self.root / "damaged" / f"{step}-{time.time_ns()}")

    def clear_unfinished(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)

    def copy_to(self, other: "CheckpointStore", step: int) -> None:
        """Makes a verified checkpoint another run's own."""
        content = self.read_manifest(step)
        for name in content["files"]:
            copy = other.folder(step) / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.folder(step) / name, copy)
            flush(copy)
        write_manifest(other.folder(step), content | {"run": other.run_id})
