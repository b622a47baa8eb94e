"""All that a run asks of what it trains, apart from the steps themselves. Importing this loads no JAX."""

import os
import pkgutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from workbench.arguments import expand_home
from workbench.config.mesh_sizes import device_count
from workbench.config.sections import Config
from workbench.errors import WorkbenchError

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from workbench.training.program import Program, Watch

T = TypeVar("T")
Changes = dict[str, tuple[Any, Any]]  # the keys in which two experiments differ, with the old value and the new
DATA_KEYS = ("data.path", "data.validation_path")
_WITHOUT_A_TASK = "workbench.language.task:LanguageTask"  # loaded by name, as a user's task is


class RunFiles(Protocol):
    """What a task may see of its run: the folder, the config, and what `pin_inputs` recorded."""

    path: Path
    config: Config
    record: dict[str, Any]

    def recorded(self, key: str) -> Any:
        """Returns an entry of `record`, or raises an error that names the damaged file."""


class Snapshot(Protocol):
    """One checkpoint of a run, or its untrained state."""

    def last_mesh(self) -> "Mesh":
        """Returns the mesh on which the run last trained, as nearly as this process can make it."""

    def load(self, program: "Program") -> Any:
        """Returns the state on the program's mesh."""

    def read(self, use: Callable[[Path | None], T]) -> T:
        """Returns `use` of the verified Orbax checkpoint, or of None for the untrained state."""


def _absolute(name: str) -> str:
    """A link keeps its own name if only that has a suffix, as in Hugging Face's cache."""
    path = expand_home(name)
    return str(path.resolve() if path.resolve().suffix == path.suffix else path.parent.resolve() / path.name)


class TaskKind:
    """A `wb.Task` that the config's `train.task` builds. The language model overrides what it does otherwise.

    Attributes:
      columns: The metrics that come first in a run's table, even before there is a row.
      copied_inputs: Patterns of the files that `pin_inputs` writes, and that a mirror must therefore hold.
      checked_keys: The paths that may be edited in `config.yaml`, since training checks what they lead to.
    """

    columns: tuple[str, ...] = ("val_loss",)
    copied_inputs: tuple[str, ...] = ()
    checked_keys: tuple[str, ...] = ()

    def pin_paths(self, config: Config) -> Config:
        """Returns a config that names the same data from any working directory."""
        paths = (config.data.path, config.data.validation_path)
        return config.override({key: list(map(_absolute, names)) for key, names in zip(DATA_KEYS, paths)})

    def resolve(self, config: Config, run: RunFiles | None = None) -> Config:
        """Fills in what a new run's config leaves to its inputs. Given its `run` again, it means what it meant."""
        return config

    def without_secrets(self, config: Config) -> Config:
        """Returns a config without the secrets that only `pin_inputs` needs. A run stores no others."""
        return config

    def check_change(self, before: Config, after: Config) -> None:
        """Raises if the operational keys of `after` would change the losses of a run that has trained with `before`."""

    def with_sizes(self, config: Config) -> Config:
        """Fills in only as much as tracing a step needs."""
        return config

    def pin_inputs(self, folder: Path, config: Config, parent: RunFiles | None) -> tuple[Config, dict[str, Any]]:
        """Copies what could change under a new run into its `folder`. Returns its config, and what it records."""
        return config, {}

    def without_moved_inputs(self, run: RunFiles, config: Config, changes: Changes) -> Changes:
        """Leaves out the keys, other than the data's, that name the same input at another path."""
        return changes

    def has_same_data(self, run: RunFiles, config: Config, changes: Mapping[str, tuple[Any, Any]]) -> bool:
        """Returns whether `config`, which differs from the run's only in `DATA_KEYS`, names the run's data."""
        pairs = [pair for old, new in changes.values() for pair in zip(old, new) if not _is_same_file(*pair)]
        if any(len(old) != len(new) for old, new in changes.values()):
            return False
        if any(os.path.exists(old) or Path(old).name != Path(new).name for old, new in pairs):
            return False
        if pairs:
            warnings.warn("The task's data has moved. Only a task with a fingerprint can check it.", stacklevel=7)
        return True

    def decides_data(self, key: str) -> bool:
        """Returns whether a key of the config may change the fingerprint of the data."""
        return not key.startswith("optimizer.")

    def missing_inputs(self, config: Config) -> Iterator[tuple[str, str]]:
        """Yields the key and the path of each input that this machine lacks."""
        for key, paths in zip(DATA_KEYS, (config.data.path, config.data.validation_path)):
            yield from ((key, path) for path in paths if not self._exists(path))

    def _exists(self, path: str) -> bool:
        return os.path.exists(path)

    def check_fork(self, parent: RunFiles, child: RunFiles) -> None:
        """Raises if the parent's state cannot go on with the inputs that the child has pinned."""

    def continue_data(
        self, parent: RunFiles, child: Config, record: dict[str, Any], step: int, skipped: int
    ) -> tuple[Config, dict[str, Any]]:
        """Returns a fork's config and record, set to go on after the parent's `step` batches and `skipped` more."""
        rows = step * (parent.config.train.batch_size - child.train.batch_size)  # for a task that reads window_offset
        batches = child.train.skipped_batches + skipped
        overrides = {"data.window_offset": child.data.window_offset + rows, "train.skipped_batches": batches}
        return child.override(overrides), record

    def restarts_optimizer(self, parent: Config, child: Config) -> bool:
        """Returns whether a fork's optimizer starts afresh, and its schedule with it."""
        return False

    def forked_state(self, parent: RunFiles, snapshot: Snapshot, child: RunFiles, step: int) -> dict[str, Any] | None:
        """Returns the tree of a fork's first checkpoint, or None if that is a copy of its parent's."""
        return None

    def batch(self, run: RunFiles, snapshot: Snapshot, step: int) -> Any:
        program = self.build(run.config, snapshot.last_mesh())
        return program.call(program.task.batch, step + run.config.train.skipped_batches)

    def build(
        self, config: Config, mesh: "Mesh", run: RunFiles | None = None, watch: "Watch | None" = None
    ) -> "Program":
        """Returns the task's program on a mesh. Without its `run`, that can be traced but may have no batches."""
        from workbench.training.program import Program

        return Program.of_hook(config, mesh, watch)

    def sample(self, run: RunFiles, snapshot: Snapshot, prompt: Any, tokens: int, temperature: float, seed: int) -> Any:
        program = self.build(run.config, snapshot.last_mesh())
        if program.task.sample is None:
            raise WorkbenchError("Only a task that has `sample` can be sampled. Use run.restore() for its state.")
        return program.call(program.task.sample, snapshot.load(program), prompt, tokens, temperature, seed)

    def export(self, run: RunFiles, snapshot: Snapshot, folder: Path, adapter: bool) -> None:
        """Fills the empty `folder`."""
        if adapter:
            raise WorkbenchError("Only a run with model.lora has an adapter. A task exports what its `export` writes.")
        program = self.build(run.config, snapshot.last_mesh())
        if program.task.export is None:
            raise WorkbenchError("Only a task that has `export` can be exported. Use run.restore() for its state.")
        program.call(program.task.export, snapshot.load(program), folder)

    def plan(self, config: Config, sizes: str) -> Any:
        """Returns which device works on each matrix, on a mesh of `sizes`."""
        from workbench.devices import runtime
        from workbench.optim.per_matrix.owned_state import find_plan
        from workbench.sharding.mesh import make_mesh

        runtime.request_virtual_devices(device_count(sizes) or 1)
        return find_plan(self.build(config, make_mesh(sizes)).state)


def _is_same_file(old: str, new: str) -> bool:
    return os.path.realpath(old) == os.path.realpath(new)


def kind_of(config: Config) -> TaskKind:
    return TaskKind() if config.train.task else pkgutil.resolve_name(_WITHOUT_A_TASK)()
