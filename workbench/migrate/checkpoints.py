"""The checkpoints of earlier releases, with their manifests in today's form."""

import contextlib
import dataclasses
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from workbench.errors import RunFailed
from workbench.runs.checkpoints.store import CheckpointStore, flush_and_hash, write_manifest
from workbench.runs.directory import code
from workbench.runs.directory.logs import Log


def _named_among(paths: Collection[str], references: Collection[str]) -> set[str]:
    """Returns the paths at which the files of the references were. They may have moved since."""
    named = set()
    for reference in references:
        source = reference.rpartition(":")[0]
        stem = source.replace(".", "/")
        endings = (f"/{Path(source).name}",) if source.endswith(".py") else (f"/{stem}.py", f"/{stem}/__init__.py")
        namesakes = [path for path in paths if path.endswith(endings)]
        named.add(source if source in paths else min(namesakes, key=len, default=""))
    return named


def _has_arrays(manifest: dict[str, Any]) -> bool:
    return any("ocdbt" in name for name in manifest["files"])


@dataclasses.dataclass(frozen=True)
class OldStore(CheckpointStore):
    """A store that may hold checkpoints of any release. `references` name the user's functions."""

    metrics: Log
    references: tuple[str, ...]

    def read_manifest(self, step: int) -> dict[str, Any]:
        content = super().read_manifest(step)
        if content.get("run") is None:  # format 1
            row = content["metrics"] or {"step": 0}
            content = {"algorithm": "sha256", "sizes": {}, "step": row["step"]} | content | {"run": self._owner(row)}
        if "uncopied_code" not in content:  # release 3135cd3 also copied the files that were imported
            sources = code.copied_sources(content)
            entries = code.manifest_entries(sources, _named_among(sources, self.references))
            content |= entries if entries["uncopied_code"] else {}
        return content

    def _owner(self, saved: dict[str, Any]) -> str:
        """Returns the run's id, unless the loss that a checkpoint has saved is not the one that the run logged."""
        logged = [row["loss"] for row in self.metrics.read() if row["step"] == saved["step"] and "loss" in row]
        return "" if logged and logged[-1] != saved.get("loss") else self.run_id

    def find_damage(self, step: int, rank: int = 0, size: int = 1, visible_by: float = 0) -> str | None:
        damage = super().find_damage(step, rank, size, visible_by)
        if not damage and not _has_arrays(self.read_manifest(step)):
            raise RunFailed(
                f"{self.folder(step)} holds no arrays. If it was saved under a path with a backslash, they are under "
                "the same path with a slash in its place. Open the run once at its first path to bring them back."
            )
        return damage

    def gather_strays(self) -> None:
        """Rescues the arrays that release e4e68e8 wrote outside a run whose path has a backslash.

        Orbax read the backslash as a slash. The arrays went to a staging folder under that other path.
        """
        for step in self.steps():
            stray = Path(f"{self.staged(step)}.orbax-checkpoint-tmp".replace("\\", "/"))
            with contextlib.suppress(OSError, ValueError):  # loading the checkpoint says what is wrong
                if (stray / "state").is_dir() and not _has_arrays(content := self.read_manifest(step)):
                    _adopt(stray, self.folder(step), content)


def _adopt(stray: Path, folder: Path, content: dict[str, Any]) -> None:
    shutil.copytree(stray / "state", folder / "state", dirs_exist_ok=True)
    copies = [folder / file.relative_to(stray) for file in (stray / "state").rglob("*") if file.is_file()]
    for name, (checksum, size) in flush_and_hash(folder, copies, content["algorithm"]).items():
        content["files"][name] = checksum
        content["sizes"][name] = size
    write_manifest(folder, content)
