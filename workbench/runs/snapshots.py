"""What can be done with a run's checkpoints without training: restore, sample, export and fork."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.sharding import NamedSharding

from workbench.errors import WorkbenchError
from workbench.runs import checkpoints, inputs
from workbench.runs.directory import RunDirectory
from workbench.runs.placement import whole_number
from workbench.runs.stepper import load_state
from workbench.runs.worker import local_mesh
from workbench.sharding.mesh import with_auto_axes
from workbench.training.program import Program
from workbench.training.state import TrainState

_FORKABLE_MODEL_KEYS = ("model.context", "model.dtype")


def _choose(run: RunDirectory, step: int | None) -> int | None:
    """Returns a verified step, or None for step 0 of a run that did not save it."""
    step = whole_number("step", step, 0)
    if step == 0 and 0 not in run.checkpoint_steps():
        return None
    if (found := checkpoints.choose(run, step)) is None:
        raise WorkbenchError(f"{run.path} has no checkpoint yet. Train it, or pass step=0 for the untrained model.")
    return found


def _open(run: RunDirectory, step: int | None, mesh: Any) -> tuple[Program, TrainState]:
    program = Program(run.config, with_auto_axes(mesh))
    while True:
        chosen = _choose(run, step)
        try:
            return program, load_state(run, program, chosen)
        except Exception:
            if chosen is None or chosen in run.checkpoint_steps():  # or else a live run pruned it meanwhile
                raise


def restore(run: RunDirectory, step: int | None, devices: Any, mesh: Any) -> TrainState:
    target = local_mesh(run, devices, mesh)
    with jax.set_mesh(None):
        _, state = _open(run, step, target)
        return jax.device_put(state, jax.tree.map(lambda x: NamedSharding(target, x.sharding.spec), state))


def sample(
    run: RunDirectory, prompt: str | Sequence[int], count: int, temperature: float, seed: int, step: int | None
) -> Any:
    tokenizer = inputs.open_tokenizer(run) if isinstance(prompt, str) else None
    known = min(run.config.model.vocabulary, tokenizer.size if tokenizer else run.config.model.vocabulary)
    tokens = tokenizer.encode(str(prompt)).tolist() if tokenizer else list(map(int, prompt))
    if not tokens or not 0 <= min(tokens) <= max(tokens) < known or temperature < 0:
        raise WorkbenchError(
            f"Give a prompt of one or more of the run's {known} tokens, and a temperature of 0 or more."
        )
    with jax.set_mesh(None):
        program, state = _open(run, step, local_mesh(run, *_one_device_if_virtual(run)))
        tokens = program.sample(state, tokens, count, temperature, seed, known)
    return tokenizer.decode(tokens) if tokenizer else tokens


def _one_device_if_virtual(run: RunDirectory) -> tuple[int | None, dict[str, int] | None]:
    """Virtual devices share one memory, so sharding a single sequence over them would only be slower."""
    return (1, {"data": 1}) if local_mesh(run, None, None).devices.flat[0].platform == "cpu" else (None, None)


def export(run: RunDirectory, directory: str | os.PathLike[str], step: int | None) -> Path:
    from workbench.model import huggingface

    if run.config.model.factory:
        raise WorkbenchError(
            "Only the Llama architecture can be exported. Use run.restore() for a model.factory model."
        )
    params = restore(run, step, None, None).params
    description = run.path / "pretrained" if run.config.model.pretrained else None
    return inputs.build_directory(
        directory, lambda folder: huggingface.export(run.config.model, params, folder, description)
    )


def fork(
    run: RunDirectory, directory: str | os.PathLike[str], step: int | None, overrides: Mapping[str, Any] | None
) -> Path:
    config = run.config.override(overrides)
    old, new = run.config.experiment(), config.experiment()
    fixed = [key for key in old if key.startswith(("model.", "optimizer.name", "data.tokenizer"))]
    if changed := [key for key in fixed if old[key] != new[key] and key not in _FORKABLE_MODEL_KEYS]:
        raise WorkbenchError(
            f"A fork keeps the saved state, so it cannot change {', '.join(changed)}. Create a new run."
        )
    chosen = _choose(run, step)
    if config.train.steps < (chosen or 0):
        raise WorkbenchError(f"train.steps is {config.train.steps}, before the checkpoint of step {chosen}. Raise it.")

    def fill(folder: Path) -> None:
        inputs.write_inputs(folder, config, parent=run)
        child = RunDirectory(folder)
        if child.record["alphabet"] != run.record["alphabet"]:
            raise WorkbenchError(
                "The new corpus has other characters than the run's, so the saved tokens do not fit it."
            )
        if chosen is not None:
            shutil.copytree(run.path / "checkpoints" / str(chosen), child.folder("checkpoints") / str(chosen))
            child.metrics.rewrite([row for row in run.metrics.read() if row["step"] <= chosen])
            child.log_event("checkpoint", chosen)
            child.update_status(state="paused", step=chosen)

    return inputs.build_directory(directory, fill)
