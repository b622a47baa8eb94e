"""A run's checkpoint as a folder that `transformers` loads."""

import contextlib
import functools
import operator
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from orbax.checkpoint import v1 as ocp

from workbench.disk import copy_matching, write_json
from workbench.errors import WorkbenchError
from workbench.lm import frozen_weights, stopping
from workbench.lm.data.text import tokenizer_files
from workbench.lm.huggingface import export as writing
from workbench.lm.huggingface.config import exported_config, read_config
from workbench.lm.inputs import data_of
from workbench.lm.model import lora
from workbench.lm.model.abstract import AbstractModel
from workbench.lm.model.config import ModelConfig
from workbench.lm.pretrained import DESCRIPTION
from workbench.lm.record import inputs_of
from workbench.runs.checkpoints.trees import nest
from workbench.runs.task import RunView, Snapshot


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


def _weight_reader(snapshot: Snapshot, checkpoint: Path | None) -> Callable[[str], np.ndarray]:
    """Returns a function that reads a weight by its name, with LoRA's update merged into it."""
    model = snapshot.run.config.model
    if checkpoint and not model.lora:
        return functools.partial(_read_parameter, checkpoint, AbstractModel(model).base)
    state = snapshot.restore()[1]

    def read(name: str) -> np.ndarray:
        """A copy is read, since an array would keep its value on the host."""
        weight = _leaf(state.weights, name)
        return np.asarray(lora.merged(model, name, weight, state.params["layers"]).copy())

    return read


def _write_weights(
    snapshot: Snapshot, folder: Path, model: ModelConfig, family: str | None, checkpoint: Path | None
) -> None:
    """Writes the run's weights as those of `model`, which may also have an output bias of zeros."""
    shapes = AbstractModel(model).base
    read_own = _weight_reader(snapshot, checkpoint)

    def read(name: str) -> np.ndarray:
        is_added = name == "layers/out_bias" and not snapshot.run.config.model.out_bias
        return np.zeros(_leaf(shapes, name).shape, np.float32) if is_added else read_own(name)

    writing.write_weights(folder, shapes, family, read)


def _as_exported(run: RunView) -> ModelConfig:
    """Returns the model to export. It is no Qwen2 if it has its own tokenizer, which would get Qwen's splitting rules.

    A Llama can have the same biases, together with one more.
    """
    model = run.config.model
    has_own_tokenizer = not model.pretrained and ((run.path / "tokenizer").is_dir() or inputs_of(run).alphabet)
    if not has_own_tokenizer or exported_config(model, None)["model_type"] != "qwen2":
        return model
    return model.model_copy(update={"out_bias": True})


def _write_adapter(snapshot: Snapshot, folder: Path, checkpoint: Path | None) -> None:
    run = snapshot.run
    model = run.config.model
    shapes = AbstractModel(model).params
    base = str(frozen_weights.own_folder(run) or model.pretrained)
    if checkpoint:
        writing.write_adapter(folder, model, base, shapes, functools.partial(_read_parameter, checkpoint, shapes))
        return
    params = snapshot.restore()[1].params
    writing.write_adapter(folder, model, base, shapes, lambda name: np.asarray(_leaf(params, name)))


def _write_own_tokenizer(run: RunView, folder: Path) -> dict[str, int]:
    """Writes the tokenizer of a model that was trained from scratch, and returns the ids of its special tokens."""
    if (run.path / "tokenizer").is_dir():
        shutil.copytree(run.path / "tokenizer", folder, dirs_exist_ok=True)
    elif inputs_of(run).text:
        tokenizer_files.write_simple_tokenizer(folder, inputs_of(run).alphabet)
    else:
        warnings.warn("The run reads token files and has no tokenizer, so the export has none.", stacklevel=8)
        return {}
    return tokenizer_files.finish_tokenizer(folder)


def _description(run: RunView) -> Path | None:
    return run.path / "pretrained" if run.config.model.pretrained else None


def _check_same_architecture(run: RunView) -> None:
    """An adapter is loaded on to its base model's config.json, which lacks what a fork has changed since."""
    base = frozen_weights.own_folder(run) or run.path / "pretrained"
    try:
        as_base = run.config.override(read_config(base)).model
        ours, theirs = (exported_config(model, None) for model in (run.config.model, as_base))
    except WorkbenchError:  # transformers has no class for the model
        return
    if changed := sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key)):
        raise WorkbenchError(
            f"The run differs from its base model in {', '.join(changed)}, which an adapter cannot record. "
            "Export it without `adapter`, with the updates merged."
        )


def export(snapshot: Snapshot, folder: Path, adapter: bool) -> None:
    run = snapshot.run
    model = run.config.model
    if model.factory:
        raise WorkbenchError("Only the built-in decoder can be exported. Use run.restore() for a model.factory.")
    if adapter and not model.lora:
        raise WorkbenchError("Only a run with model.lora has an adapter. Leave `adapter` out to export the model.")
    if model.capacity:
        warnings.warn(
            "transformers has no model.capacity, so the export drops no tokens, and its losses differ from the run's.",
            stacklevel=6,
        )
    description = _description(run)
    exported = model if adapter else _as_exported(run)
    theirs = exported_config(exported, description)
    if adapter:
        _check_same_architecture(run)
        snapshot.read(functools.partial(_write_adapter, snapshot, folder))
    else:
        snapshot.read(functools.partial(_write_weights, snapshot, folder, exported, theirs["model_type"]))
    if description:
        copy_matching(description, folder, tokenizer_files.FILES if adapter else DESCRIPTION)
    special = {} if description else _write_own_tokenizer(run, folder)
    if not adapter:
        write_json(folder / "config.json", theirs | special)
    tokenizer_files.name_model_type(folder)
    if inputs_of(run).has_answers or inputs_of(run).is_packed:
        stopping.write_stops(data_of(run), folder)


def write_base(snapshot: Snapshot, folder: Path) -> None:
    """Writes the weights that a LoRA fork freezes. `transformers` loads them too, if it has a class for the model."""
    run = snapshot.run
    theirs: dict[str, Any] = {}
    with contextlib.suppress(WorkbenchError):
        theirs = exported_config(run.config.model, _description(run))
    folder.mkdir()
    snapshot.read(functools.partial(_write_weights, snapshot, folder, run.config.model, theirs.get("model_type")))
    write_json(folder / "config.json", theirs)
