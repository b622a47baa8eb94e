"""A run's checkpoints on disk, each whole or absent. Nothing here needs JAX.

Orbax writes into `staging/`. A manifest is added, and only then does a rename publish the checkpoint. Pruning
renames first too, so a kill at any moment leaves no half checkpoint under a step's name.
"""

import dataclasses
import os
import re
import shutil
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.checkpoints import manifest
from workbench.disk import flush
from workbench.errors import RunFailed

KEEP = "KEEP"  # an empty file in a checkpoint that pruning must leave
VISIBLE_WITHIN_SECONDS = 75.0  # NFS may hide another host's new file for a minute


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
      algorithm: The checksum of new checkpoints.
    """

    root: Path
    run_id: str
    algorithm: str = "xxh3_128"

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
        wait_until_visible([folder / manifest.MANIFEST], visible_by)
        _check_links([folder, folder / "state"])
        try:
            content = manifest.read_manifest(folder)
            wait_until_visible([folder / name for name in content["files"]], visible_by)
            share = manifest.deal_files(content, rank, size)
            return self._find_mix_up(content, step) or manifest.find_wrong_file(folder, content, share)
        except manifest.ABSENT:
            return f"{manifest.MANIFEST} is missing"
        except ValueError:
            return f"{manifest.MANIFEST} has changed"
        except OSError as error:
            raise RunFailed(
                f"Cannot read {error.filename or folder}: {error.strerror}. The checkpoint of step {step} "
                "may well be whole, so nothing was changed. Mend that, and try again."
            ) from error

    def _find_mix_up(self, content: dict[str, Any], step: int) -> str | None:
        if content["run"] not in (None, self.run_id):
            return "it belongs to another run"
        return None if content["step"] == step else f"it holds step {content['step']}"

    def read_manifest(self, step: int) -> dict[str, Any]:
        return manifest.read_manifest(self.folder(step))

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
            "algorithm": self.algorithm,
            "files": {name: checksum for name, (checksum, _) in files.items()},
            "sizes": {name: size for name, (_, size) in files.items()},
        }
        manifest.write_manifest(self.staged(step), content)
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

    def copy_to(self, other: "CheckpointStore", step: int, content: dict[str, Any]) -> None:
        """Makes a verified checkpoint another run's own, with `content` as its manifest."""
        for name in content["files"]:
            copy = other.folder(step) / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.folder(step) / name, copy)
            flush(copy)
        manifest.write_manifest(other.folder(step), content | {"run": other.run_id})
