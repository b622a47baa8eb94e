"""The weights that a LoRA run leaves as they are: where they come from, and knowing that they have not changed.

They are the pretrained model's, or a copy in `base/` of those of the run that it was forked from. Each checkpoint
holds only their checksums.
"""

import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np

from workbench.errors import WorkbenchError
from workbench.lm.config import LanguageConfig
from workbench.lm.huggingface.weights import WeightFiles, load_weights, read_weights
from workbench.lm.model import lora
from workbench.lm.record import inputs_of
from workbench.runs.task import RunView
from workbench.sharding.rules import leaf_name

FOLDER = "base"
CHECKSUMS = "base_checksums"  # in a checkpoint


def own_folder(run: RunView | None) -> Path | None:
    return run.path / FOLDER if run and inputs_of(run).has_own_base else None


def pin(folder: Path, config: LanguageConfig, parent: RunView | None) -> bool:
    """Returns whether a new run has its frozen weights in `base/`. A LoRA run's fork copies its parent's."""
    before, now = parent.config.model if parent else None, config.model
    if before and before.lora and (not now.lora or _fixed_settings(before) != _fixed_settings(now)):
        raise WorkbenchError(
            "A fork keeps the saved state, so it cannot change model.lora's rank, alpha, targets or dtype, or turn it "
            "off. Export the run, and give that as a new run's model.pretrained."
        )
    if now.lora and not (parent or now.pretrained):
        raise WorkbenchError("model.lora needs weights to start from. Set model.pretrained, or fork a run with it.")
    if inherited := own_folder(parent):
        _check_present(inherited)
        shutil.copytree(inherited, folder / FOLDER)
    return bool(now.lora and before and (inherited or not before.lora))


def _fixed_settings(model: Any) -> tuple:
    return model.lora.rank, model.lora.alpha or model.lora.rank, model.lora_targets, model.lora.dtype or model.dtype


def _check_present(folder: Path) -> None:
    if not (folder / "model.safetensors").is_file():
        raise WorkbenchError(f"This LoRA run's base weights are gone from {folder}. Put them back, or fetch the run.")


def as_stored(frozen: Any, replicated: Any) -> dict[str, Any]:
    """Returns a checkpoint's entry for the frozen weights or their shapes, if there are any."""
    if not (leaves := jax.tree.leaves(frozen)):
        return {}
    if isinstance(leaves[0], jax.ShapeDtypeStruct):
        return {CHECKSUMS: jax.ShapeDtypeStruct((len(leaves),), np.uint32, sharding=replicated)}
    return {CHECKSUMS: jax.device_put(lora.checksums(frozen), replicated)}


def load(config: LanguageConfig, run: RunView | None, like: Any, checksums: Any = None) -> Any:
    """Returns the frozen weights as `like` says, and refuses others than those with a checkpoint's `checksums`."""
    if folder := own_folder(run):
        _check_present(folder)
    try:
        frozen = read_weights(WeightFiles(str(folder), ""), like) if folder else load_weights(config.model, like)
    except WorkbenchError as error:
        raise WorkbenchError(f"A LoRA run needs its base weights, which its checkpoints do not hold. {error}") from None
    if checksums is not None and (is_changed := np.asarray(lora.checksums(frozen) != checksums)).any():
        path, _ = jax.tree.leaves_with_path(frozen)[is_changed.argmax()]
        raise WorkbenchError(
            f"The base weights in {folder or config.model.pretrained} have changed since this LoRA run trained on "
            f"them, at least in {leaf_name(path)}. Put them back."
        )
    return frozen
