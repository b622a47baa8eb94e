"""A new run from a checkpoint of another."""

import contextlib
import functools
import math
import os
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from workbench.checkpoints.arrays import Saver
from workbench.checkpoints.peers import Peers
from workbench.config.sections import Config
from workbench.config.settings import ShapesState
from workbench.errors import WorkbenchError
from workbench.optim.schedule import learning_rate
from workbench.runs import inputs
from workbench.runs.directory.code import without_imported
from workbench.runs.directory.recovery import read_snapshot
from workbench.runs.directory.run_directory import RunDirectory, Status
from workbench.runs.directory.storable import check_storable
from workbench.runs.local_mesh import local_mesh
from workbench.runs.placement import resolve_placement, whole_number
from workbench.runs.snapshots import StoredSnapshot

_SCHEDULE_KEYS = {"learning_rate", "schedule", "warmup_steps", "final_fraction", "decay_fraction"}
# The hooks that may set a learning rate of their own, and what tells each of a cooldown.
_SCHEDULERS = {"train.task": "config.optimizer.cooldown", "optimizer.factory": "its argument `schedule`"}
_NOTICEABLE_JUMP = 0.01  # of the rate


def _check_state_fits(parent: RunDirectory, child: Config) -> None:
    changes = inputs.changes_of_substance(parent, child)
    if changed := [key for key in changes if key in Config.keys_marked(ShapesState)]:
        raise WorkbenchError(
            f"A fork keeps the saved state, so it cannot change {', '.join(changed)}. Create a new run."
        )


def _save(child: RunDirectory, step: int, tree: dict[str, Any], row: dict[str, Any] | None) -> None:
    with contextlib.closing(Saver(child.store, Peers())) as saver:
        saver.start(tree, step, lambda files, _: child.store.publish(step, row, files))
        saver.wait()


def _with_schedule(run: RunDirectory, child: Config, step: int, cooldown: int | None) -> Config:
    parent = run.config
    restarts = run.kind.restarts_optimizer(parent, child)
    if restarts or parent.optimizer.start_step > step:
        child = child.override({"optimizer.start_step": step})
    rate = float(learning_rate(parent, step, np))
    if cooldown:
        return child.override({"train.steps": step + cooldown, "optimizer.cooldown": {"step": step, "rate": rate}})
    if child.train.steps < step:
        raise WorkbenchError(f"train.steps is {child.train.steps}, before the checkpoint of step {step}. Raise it.")
    if child.optimizer.cooldown != parent.optimizer.cooldown:
        return child
    if restarts or any(getattr(child.optimizer, key) != getattr(parent.optimizer, key) for key in _SCHEDULE_KEYS):
        return child.override({"optimizer.cooldown": None})  # the user's new schedule replaces an inherited cooldown
    new_rate = float(learning_rate(child, step, np))
    if not math.isclose(new_rate, rate, rel_tol=_NOTICEABLE_JUMP):
        warnings.warn(
            f"With train.steps at {child.train.steps}, the learning rate jumps from {rate:.3g} to {new_rate:.3g} at "
            f"step {step}. fork(cooldown=N) takes N more steps from the present rate instead.",
            stacklevel=8,
        )
    return child


def _check_cools_down(child: RunDirectory, last: Status, key: str) -> None:
    """Refuses a cooldown that the user's own task or optimizer takes no notice of."""
    cooled = child.config
    mesh = local_mesh(cooled, resolve_placement(cooled, last, None, None))
    with jax.set_mesh(None):
        programs = [
            child.kind.build(config, mesh) for config in (cooled, cooled.override({"optimizer.cooldown": None}))
        ]
        if programs[0].updates_as(programs[1]):
            raise WorkbenchError(
                f"{key} has a schedule of its own, so cooldown would not change its learning rate. Have it follow "
                f"{_SCHEDULERS[key]}, or fork with "
                "overrides of the settings that it reads."
            )


def fork(
    run: RunDirectory,
    directory: str | os.PathLike[str],
    step: int | None,
    overrides: Mapping[str, Any] | None,
    cooldown: int | None,
    skip_steps: int,
) -> Path:
    skipped = whole_number("skip_steps", skip_steps, 0) or 0
    cooldown = whole_number("cooldown", cooldown)
    config = run.config.override({"checkpoint.remote": None}).override(overrides)  # a mirror holds one run
    if cooldown and config.train.steps != run.config.train.steps:
        raise WorkbenchError("cooldown sets train.steps itself. Give one or the other.")
    check_storable(config)
    config = inputs.pin_paths(config)
    _check_state_fits(run, config)

    def fill(folder: Path, chosen: int | None) -> None:
        shutil.rmtree(folder)  # an earlier try's checkpoint may have been pruned while it was copied
        folder.mkdir()
        done = chosen or 0
        inputs.write_inputs(folder, _with_schedule(run, config, done, cooldown), run, done, skipped)
        child = RunDirectory(folder)
        run.kind.check_fork(run, child)
        if cooldown and (scheduler := next((key for key in _SCHEDULERS if key in config.hooks()), None)):
            _check_cools_down(child, run.status(), scheduler)
        with jax.set_mesh(None):
            own_state = run.kind.forked_state(run, StoredSnapshot(run, done), child, done)
        if chosen is not None:
            if own_state is None:
                manifest = without_imported(run.store.read_manifest(chosen), run.config.hooks().values())
                run.store.copy_to(child.store, chosen, manifest)
            else:
                _save(child, chosen, own_state, run.store.read_manifest(chosen)["metrics"])
            child.metrics.rewrite([row for row in run.metrics.read() if row["step"] <= chosen])
            child.log_event("checkpoint", chosen)
            child.update_status(state="paused", step=chosen)

    return inputs.build_directory(directory, lambda folder: read_snapshot(run, step, functools.partial(fill, folder)))
