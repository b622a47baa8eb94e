"""A run's checkpoint as a folder that `transformers` loads."""

import functools
import operator
import os
import shutil
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from orbax.checkpoint import v1 as ocp

from workbench.checkpoints.orbax_paths import readable
from workbench.errors import WorkbenchError
from workbench.model.blueprint import Blueprint
from workbench.model.huggingface import export as writing
from workbench.model.huggingface.config import exported_config
from workbench.model.huggingface.finding import copy_description
from workbench.runs import inputs
from workbench.runs.directory.recovery import read_snapshot
from workbench.runs.directory.run_directory import RunDirectory
from workbench.runs.placement import resolve_placement
from workbench.runs.snapshots import restore
from workbench.training.stored import nest


def _leaf(tree: Any, name: str) -> Any:
    return functools.reduce(operator.getitem, name.split("/"), tree)


def _read_parameter(checkpoint: Path, shapes: Any, name: str) -> np.ndarray:
    """Reads one parameter into the host's memory. It needs no device, and leaves the optimizer's state on disk."""
    like = np.broadcast_to(np.float32(0), _leaf(shapes, name).shape)
    context = ocp.Context()
    context.pytree.loading.partial_load = True
    with context:
        loaded = ocp.load(checkpoint, nest([(("params", *name.split("/")), like)]))
    return _leaf(loaded["params"], name)


def _write_weights(run: RunDirectory, folder: Path, step: int | None) -> None:
    shapes = Blueprint(run.config.model).params
    if step is not None:
        with readable(run.store.folder(step)) as checkpoint:
            writing.write_weights(folder, shapes, functools.partial(_read_parameter, checkpoint, shapes))
        return
    params = restore(run, 0, resolve_placement(run.config, run.status(), None, None)).params
    writing.write_weights(folder, shapes, lambda name: np.asarray(_leaf(params, name).copy()))  # which caches


def _write_own_tokenizer(run: RunDirectory, folder: Path, family: str) -> dict[str, int]:
    """Writes the tokenizer of a model that was trained from scratch, and returns the ids of its special tokens."""
    is_bytes = False
    if (run.path / "tokenizer").is_dir():
        shutil.copytree(run.path / "tokenizer", folder, dirs_exist_ok=True)
    elif run.recorded("text"):
        is_bytes = not run.recorded("alphabet")
        writing.write_simple_tokenizer(folder, run.recorded("alphabet"))
    else:
        warnings.warn("The run reads token files and has no tokenizer, so the export has none.", stacklevel=6)
        return {}
    if family == "qwen2" and not is_bytes:
        warnings.warn(
            "With model.qkv_bias the export is a Qwen2, for which AutoTokenizer applies Qwen's own splitting rules. "
            "Load its tokenizer with PreTrainedTokenizerFast.from_pretrained.",
            stacklevel=6,
        )
    return writing.finish_tokenizer(folder)


def export(run: RunDirectory, directory: str | os.PathLike[str], step: int | None) -> Path:
    model = run.config.model
    if model.factory or run.config.train.task:
        raise WorkbenchError(
            "Only the Llama architecture can be exported. Use run.restore() for a model.factory or a task."
        )
    description = run.path / "pretrained" if model.pretrained else None
    theirs = exported_config(model, description)

    def fill(folder: Path) -> None:
        read_snapshot(run, step, functools.partial(_write_weights, run, folder))
        if description:
            copy_description(description, folder)
        special = {} if description else _write_own_tokenizer(run, folder, theirs["model_type"])
        writing.write_json(folder / "config.json", theirs | special)

    return inputs.build_directory(directory, fill)
