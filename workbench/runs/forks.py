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

from workbench.arguments import check_flag
from workbench.errors import WorkbenchError
from workbench.runs import creation
from workbench.runs.checkpoints.arrays import Saver
from workbench.runs.config import Config
from workbench.runs.directory.recovery import read_snapshot
from workbench.runs.directory.run_directory import RunDirectory
from workbench.runs.directory.status import Status
from workbench.runs.directory.stored_config import check_storable
from workbench.runs.group import Group
from workbench.runs.local_mesh import local_mesh
from workbench.runs.opening import open_run
from workbench.runs.placement import resolve_placement, whole_number
from workbench.runs.record import Position
from workbench.runs.schedule import learning_rate
from workbench.runs.snapshots import StoredSnapshot
from workbench.runs.task import Fork, load_task
from workbench.runs.training.program import Program
from workbench.settings.sections import Key

_SCHEDULE_KEYS = {"learning_rate", "schedule", "warmup_steps", "final_fraction", "decay_fraction"}
# The hooks that may set a learning rate of their own, and what tells each of a cooldown.
_SCHEDULERS = {"train.task": "config.optimizer.cooldown", "optimizer.factory": "its argument `schedule`"}
_NOTICEABLE_JUMP = 0.01  # of the rate


def _check_state_fits(parent: RunDirectory, child: Config) -> None:
    """Refuses a change to a key that shapes the state. Whether an input has only moved is for the task to say."""
    fixed = child.keys_marked(Key.SHAPES_STATE) - child.keys_marked(Key.INPUT)
    if changed := [key for key in creation.changes_from(parent, child) if key in fixed]:
        raise WorkbenchError(
            f"A fork keeps the saved state, so it cannot change {', '.join(changed)}. Create a new run."
        )


def _position(run: RunDirectory, child: Config, step: int, skipped: int, is_afresh: bool) -> Position:
    before = run.record.position
    return Position(
        skipped_batches=before.skipped_batches + skipped,
        extra_rows=before.extra_rows + step * (run.config.train.batch_size - child.train.batch_size),
        optimizer_start=step if is_afresh else min(before.optimizer_start, step),
    )


def _save_first_state(child: RunDirectory, fork: Fork, row: dict[str, Any] | None) -> None:
    with jax.set_mesh(None), contextlib.closing(Saver(child.store, Group())) as saver:
        program = Program(child.config, fork.snapshot.last_mesh(), child.view())
        tree = program.to_stored(program.init())
        saver.start(tree, fork.step, lambda files, _: child.store.publish(fork.step, row, files))
        saver.wait()


def _with_schedule(run: RunDirectory, child: Config, fork: Fork, cooldown: int | None, restarts: bool) -> Config:
    parent = run.config
    step = fork.step
    rate = float(learning_rate(parent, step, run.record.position.optimizer_start, np))
    if cooldown:
        return child.override({"train.steps": step + cooldown, "optimizer.cooldown": {"step": step, "rate": rate}})
    if child.train.steps < step:
        raise WorkbenchError(f"train.steps is {child.train.steps}, before the checkpoint of step {step}. Raise it.")
    if child.optimizer.cooldown != parent.optimizer.cooldown:
        return child
    if restarts or any(getattr(child.optimizer, key) != getattr(parent.optimizer, key) for key in _SCHEDULE_KEYS):
        return child.override({"optimizer.cooldown": None})  # the user's new schedule replaces an inherited cooldown
    new_rate = float(learning_rate(child, step, fork.position.optimizer_start, np))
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
        configs = cooled, cooled.override({"optimizer.cooldown": None})
        programs = [Program(config, mesh, child.view(config)) for config in configs]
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
    fresh_data: bool,
) -> Path:
    check_flag("fresh_data", fresh_data)
    skipped = whole_number("skip_steps", skip_steps, 0) or 0
    cooldown = whole_number("cooldown", cooldown)
    config = run.config.override({"checkpoint.remote": None}).override(overrides)  # a mirror holds one run
    if cooldown and config.train.steps != run.config.train.steps:
        raise WorkbenchError("cooldown sets train.steps itself. Give one or the other.")
    check_storable(config)
    task, config = load_task(creation.pin_paths(config))
    is_afresh = task.starts_afresh(run.config, config)
    _check_state_fits(run, config)

    def fill(folder: Path, chosen: int | None) -> None:
        shutil.rmtree(folder)  # an earlier try's checkpoint may have been pruned while it was copied
        folder.mkdir()
        done = chosen or 0
        leaving = Fork(StoredSnapshot(run, done), done, _position(run, config, done, skipped, is_afresh), fresh_data)
        with jax.set_mesh(None):
            creation.write_run(folder, _with_schedule(run, config, leaving, cooldown, is_afresh), leaving, run)
        child = open_run(folder)
        if cooldown and (scheduler := next((key for key in _SCHEDULERS if key in config.hooks()), None)):
            _check_cools_down(child, run.status(), scheduler)
        if chosen is not None:
            if is_afresh:
                _save_first_state(child, leaving, run.store.read_manifest(chosen)["metrics"])
            else:
                run.store.copy_to(child.store, chosen)
            child.metrics.rewrite([row for row in run.metrics.read() if row["step"] <= chosen])
            child.log_event("checkpoint", chosen)
            child.update_status(state="paused", step=chosen)

    return creation.build_directory(directory, lambda folder: read_snapshot(run, step, functools.partial(fill, folder)))
