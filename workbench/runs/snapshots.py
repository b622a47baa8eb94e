"""Uses a run without training it: restores, samples and exports a checkpoint, and shows a batch or a plan."""

import dataclasses
import math
import numbers
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding

from workbench.arguments import check_flag
from workbench.devices import runtime
from workbench.errors import WorkbenchError
from workbench.optim.per_matrix.owned_state import find_plan
from workbench.runs.checkpoints.orbax_paths import readable
from workbench.runs.creation import build_directory
from workbench.runs.directory.recovery import load_state, read_snapshot
from workbench.runs.directory.run_directory import RunDirectory
from workbench.runs.local_mesh import local_mesh
from workbench.runs.placement import Placement, resolve_placement, whole_number
from workbench.runs.task import RunView, load_task
from workbench.runs.training.checks import hide_constants, show_constants
from workbench.runs.training.program import Program
from workbench.sharding.mesh import make_mesh
from workbench.sharding.mesh_sizes import device_count

T = TypeVar("T")
MAX_SAMPLED_TOKENS = 1_000_000


class StoredSnapshot:
    """The checkpoint of `step`, or the newest good one, as `task.Snapshot` describes it."""

    def __init__(self, files: RunDirectory, step: int | None, view: RunView | None = None):
        self._files = files
        self._step = step
        view = view or files.view()
        self.task, config = load_task(view.config)
        self.run = dataclasses.replace(view, config=config)

    def last_mesh(self) -> Mesh:
        return local_mesh(self.run.config, resolve_placement(self.run.config, self._files.status(), None, None))

    def _program(self, mesh: Mesh | None) -> Program:
        return Program(self.run.config, mesh or self.last_mesh(), self.run)

    def _load(self, program: Program) -> Any:
        return read_snapshot(self._files, self._step, lambda chosen: load_state(self._files, program, chosen))

    def restore(self, mesh: Mesh | None = None) -> tuple[Any, Any]:
        program = self._program(mesh)
        return program.task, show_constants(self._load(program))

    def read(self, use: Callable[[Path | None], T]) -> T:
        def use_step(chosen: int | None) -> T:
            if chosen is None:
                return use(None)
            with readable(self._files.store.folder(chosen)) as checkpoint:
                return use(checkpoint)

        return read_snapshot(self._files, self._step, use_step)

    def call(self, name: str, *arguments: Any, with_state: bool = True) -> Any:
        program = self._program(None)
        if (function := getattr(program.task, name)) is None:
            raise WorkbenchError(f"Only a task that has `{name}` can do that. Use run.restore() for its state.")
        return program.call(function, *([self._load(program)] if with_state else []), *arguments)


def restore(run: RunDirectory, step: int | None, placement: Placement) -> Any:
    mesh = local_mesh(run.config, placement)
    with jax.set_mesh(None):
        state = hide_constants(StoredSnapshot(run, step).restore(mesh)[1])
        on_callers_mesh = jax.tree.map(lambda x: NamedSharding(mesh, x.sharding.spec), state)
        return show_constants(jax.device_put(state, on_callers_mesh))


def sample(run: RunDirectory, prompt: Any, count: int, temperature: float, seed: int, step: int | None) -> Any:
    count = whole_number("tokens", count, 0) or 0
    seed = whole_number("seed", seed, 0) or 0
    if count > MAX_SAMPLED_TOKENS:
        raise WorkbenchError(f"tokens may be at most {MAX_SAMPLED_TOKENS:,}, not {count:,}.")
    if not isinstance(temperature, numbers.Real) or not 0 <= temperature < math.inf:
        raise WorkbenchError(f"temperature must be a finite number of 0 or more, not {temperature!r}.")
    snapshot = StoredSnapshot(run, step)
    with jax.set_mesh(None):
        return snapshot.task.sample_from(snapshot, prompt, count, temperature, seed)


def export(run: RunDirectory, directory: str | os.PathLike[str], step: int | None, adapter: bool) -> Path:
    check_flag("adapter", adapter)
    snapshot = StoredSnapshot(run, step)
    with jax.set_mesh(None):
        return build_directory(directory, lambda folder: snapshot.task.export_from(snapshot, folder, adapter))


def batch(run: RunDirectory, step: int, held_out: bool) -> Any:
    check_flag("held_out", held_out)
    step = whole_number("step", step) or 1
    snapshot = StoredSnapshot(run, None, None if held_out else run.view_of_step(step))
    skipped = 0 if held_out else snapshot.run.position.skipped_batches
    with jax.set_mesh(None):
        return snapshot.task.batch_from(snapshot, step + skipped, held_out)


def plan(run: RunDirectory, sizes: str) -> Any:
    """Returns which device works on each matrix, on a mesh of `sizes`."""
    task, config = load_task(run.config)
    if own := task.plan(config, sizes):
        return own
    runtime.request_virtual_devices(device_count(sizes) or 1)
    return find_plan(Program(config, make_mesh(sizes), run.view(config)).state)
