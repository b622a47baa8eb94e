"""Checkpoints that release e4e68e8 wrote under a path with a backslash.

Orbax read the backslash as a slash when it wrote the arrays. They went to a staging folder under that other path, and
stayed there, while the rest of the checkpoint was published.
"""

import contextlib
import shutil
from pathlib import Path

from workbench.checkpoints import manifest
from workbench.checkpoints.store import CheckpointStore


def gather_strays(store: CheckpointStore) -> None:
    """Copies the arrays of each such checkpoint into it, and adds them to its manifest."""
    if "\\" not in str(store.root):
        return
    for step in store.steps():
        stray = Path(f"{store.staged(step)}.orbax-checkpoint-tmp".replace("\\", "/"))
        with contextlib.suppress(OSError, ValueError):  # loading the checkpoint says what is wrong
            if (stray / "state").is_dir() and not any("ocdbt" in name for name in store.read_manifest(step)["files"]):
                _adopt(stray, store.folder(step))


def _adopt(stray: Path, folder: Path) -> None:
    content = manifest.read_manifest(folder)
    shutil.copytree(stray / "state", folder / "state", dirs_exist_ok=True)
    copies = [folder / file.relative_to(stray) for file in (stray / "state").rglob("*") if file.is_file()]
    for name, (checksum, size) in manifest.flush_and_hash(folder, copies, content["algorithm"]).items():
        content["files"][name] = checksum
        content["sizes"][name] = size
    manifest.write_manifest(folder, content)
