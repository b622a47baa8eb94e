"""`Task`: all that a run knows of what it trains. The language model is one. Importing this loads no JAX."""

import dataclasses
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

from workbench.arguments import check_function
from workbench.errors import WorkbenchError
from workbench.runs.config import import_task, names_a_class
from workbench.runs.record import Inputs, Position
from workbench.settings.sections import Key, single_values

if TYPE_CHECKING:
    import jax
    from jax.sharding import Mesh

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class RunView:
    """What a task sees of its run.

    Attributes:
      path: The run directory.
      inputs: What the task's `prepare` returned.
      has_trained: Whether the run has a checkpoint.
      kept: Holds what the task wants to keep from one mesh to the next, such as data that it has opened.
    """

    path: Path
    config: Any
    inputs: Inputs
    position: Position = Position()
    has_trained: bool = False
    kept: dict[str, Any] = dataclasses.field(default_factory=dict)


class Snapshot(Protocol):
    """One checkpoint of a run, or its untrained state."""

    @property
    def run(self) -> RunView: ...

    def last_mesh(self) -> "Mesh":
        """Returns the mesh on which the run last trained, as nearly as this process can make it."""

    def restore(self, mesh: "Mesh | None" = None) -> tuple[Any, Any]:
        """Returns the task and its state on a mesh, which by default is the last one."""

    def read(self, use: Callable[[Path | None], T]) -> T:
        """Returns `use` of the folder of the verified Orbax checkpoint, or of None for the untrained state."""

    def call(self, name: str, *arguments: Any, with_state: bool = True) -> Any:
        """Calls one of the task's functions by its name, under the run's sharding rules."""


class Fork(NamedTuple):
    """Where a new run leaves its parent: at the `step` of a `snapshot`, and at this `position`.

    Attributes:
      fresh_data: Whether the user has asked to start the data afresh.
    """

    snapshot: Snapshot
    step: int
    position: Position
    fresh_data: bool = False


@dataclasses.dataclass(frozen=True)
class Task:
    """A state, a step and a batch. `train.task` names a function `build(config, mesh)` that returns one.

    It may also name a subclass that takes `(config, mesh)`, and overrides some of the methods below. Either kind gets
    its `RunView` too, if it has an argument `run`. That is None where there is no run, as in `wb.train_step`.

    Attributes:
      init: `init(key)` returns the first state: any pytree of arrays, such as dicts, NNX or Equinox modules and
        typed keys. Leaves that are no arrays, such as activation functions, are constants, except for
        Python numbers that a step changes.
      step: `step(state, batch, key)` returns the next state, and metrics by name with "loss" among them. It is
        pure, and the run compiles it. `key` depends only on the seed and the step. A metric is a number, an array,
        a tree of them, or a function without arguments that returns one every `train.metrics_every` steps.
      batch: `batch(step)` returns the global batch of a step, counted from 1, as a pytree of arrays. Each is split
        on its first dimension by the `batch` rule, or is replicated if that does not divide. A process reads only
        its own rows, so anything with `shape`, `dtype` and slicing will do, such as a memory map.
      shardings: `shardings(shapes)` returns `NamedSharding`s for the state's shapes, as a tree or a prefix of one.
        A dimension that does not divide is replicated. By default the whole state is. "auto" has `wb.autoshard`
        choose them and the step's constraints, for each mesh that the run is placed on.
      evaluate: `evaluate(state)` returns metrics by name with "val_loss" among them. It is pure, and compiled too.
      fingerprint: `fingerprint()` returns text that identifies the task's data. The run pins it when it first trains,
        and refuses to go on with another.
      sample: `sample(state, prompt, tokens, temperature, seed)` gives what `run.sample` returns.
      export: `export(state, folder)` fills the folder of `run.export`.
      Config: A subclass of `wb.Config` with the task's own sections. By default it is the language model's.
      size_keys: The keys to name when the state does not fit in memory.

    Example:
      >>> def build(config, mesh):
      ...     def step(weight, x, key):
      ...         loss, grad = jax.value_and_grad(lambda w: ((w * x - 3 * x) ** 2).mean())(weight)
      ...         return weight - 0.1 * grad, {"loss": loss}
      ...     return wb.Task(jax.random.normal, step, lambda step: np.random.default_rng(step).normal(size=64))
    """

    init: Callable[["jax.Array"], Any]
    step: Callable[[Any, Any, "jax.Array"], tuple[Any, Mapping[str, Any]]]
    batch: Callable[[int], Any]
    shardings: Callable[[Any], Any] | Literal["auto"] | None = None
    evaluate: Callable[..., Any] | None = None
    fingerprint: Callable[[], str] | None = None
    sample: Callable[[Any, Any, int, float, int], Any] | None = None
    export: Callable[[Any, Path], None] | None = None

    Config: ClassVar[Any] = None
    size_keys: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for name in (field.name for field in dataclasses.fields(Task)):
            if name == "shardings" and isinstance(self.shardings, str) and self.shardings == "auto":
                continue
            check_function(f"A task's {name}", getattr(self, name), optional=name not in ("init", "step", "batch"))

    # What needs no mesh.

    @classmethod
    def complete(cls, config: Any, run: RunView | None) -> Any:
        """Returns the config with the keys filled in that follow from its inputs.

        It is called before `prepare`, without a run. It is called again after that, and for each config that the run
        is given later.
        """
        return config

    @classmethod
    def prepare(cls, config: Any, folder: Path, fork: Fork | None) -> Inputs:
        """Looks at the inputs once, when a run or a fork is created in `folder`, and returns what the run records."""
        return Inputs()

    @classmethod
    def accept(cls, run: RunView, config: Any) -> Inputs:
        """Returns the run's inputs under a config that differs at most in its operational keys and its inputs' paths.

        It is called before each start, and raises if the run cannot go on. By default, `prepare` must find the same
        fingerprint. Without one, a file is known by its name once its old path is gone.
        """
        if run.inputs.fingerprint is None:
            _check_moved_by_name(*(single_values(each.values_marked(Key.INPUT)) for each in (run.config, config)))
            return run.inputs
        with tempfile.TemporaryDirectory() as scratch:
            found = cls.prepare(config, Path(scratch), None)
        if found.fingerprint != run.inputs.fingerprint:
            raise WorkbenchError("The task's data has changed since the run was created. Put it back, or fork the run.")
        return run.inputs.model_copy(update={"account": found.account})

    @classmethod
    def starts_afresh(cls, parent: Any, child: Any) -> bool:
        """Returns whether a fork with the config `child` begins from its first state, with a new schedule."""
        return False

    @classmethod
    def batch_from(cls, snapshot: Snapshot, step: int, held_out: bool) -> Any:
        """Returns what `run.batch` does. A training batch's `step` has the skipped batches added."""
        if held_out:
            raise WorkbenchError("This task does not show its held-out rows. Only its `evaluate` reads them.")
        return snapshot.call("batch", step, with_state=False)

    @classmethod
    def sample_from(cls, snapshot: Snapshot, prompt: Any, tokens: int, temperature: float, seed: int) -> Any:
        """Returns what `run.sample` does. By default it restores the whole state, and calls `sample`."""
        return snapshot.call("sample", prompt, tokens, temperature, seed)

    @classmethod
    def export_from(cls, snapshot: Snapshot, folder: Path, adapter: bool) -> None:
        """Fills the empty folder of `run.export`. By default it restores the whole state, and calls `export`."""
        if adapter:
            raise WorkbenchError("This task has no adapter. It exports what its `export` writes.")
        snapshot.call("export", folder)

    @classmethod
    def plan(cls, config: Any, sizes: str) -> Any:
        """Returns what `run.plan` does for a mesh of `sizes`, or None to look for a plan in the state."""
        return None

    # What a subclass may do otherwise on its mesh.

    def batch_shapes(self) -> Any:
        """Returns a batch's shapes and shardings, if `batch` places its arrays on the mesh itself."""
        return None

    def batch_count(self) -> int | None:
        """Returns what a step adds to the column `tokens`. By default that is the number of rows."""
        return None

    def compiler_options(self) -> dict[str, Any] | None:
        """Returns XLA's options for the step, in place of those for the chip."""
        return None

    def layout(self) -> Any:
        """Returns what `run.layout` does, in place of the layout of the state and the batch."""
        return None

    def check(self) -> None:
        """Raises if the task cannot train on its mesh. It is called before anything is allocated."""

    def load_first_state(self) -> Any:
        """Returns the first state on the mesh, if it comes from files and `init` gives only its shapes."""
        return None

    def validate(self, score: Callable[[Any], Any], state: Any) -> Mapping[str, Any]:
        """Returns the held-out metrics, from any number of batches that it places itself.

        For a task that overrides this, `evaluate` takes a batch after the state, and `score(batch)` runs it compiled.
        """
        raise NotImplementedError

    def to_checkpoint(self, state: Any) -> dict[str, Any]:
        """Returns the nested dict in which a state or its shapes are saved, in place of `{"state": state}`."""
        raise NotImplementedError

    def from_checkpoint(self, stored: dict[str, Any]) -> Any:
        """Returns the state for what `to_checkpoint` gave."""
        raise NotImplementedError


def _check_moved_by_name(old: list[Any], new: list[Any]) -> None:
    moved = [pair for pair in zip(old, new) if len({os.path.realpath(str(path)) for path in pair}) > 1]
    if len(old) != len(new) or any(os.path.exists(was) or Path(was).name != Path(now).name for was, now in moved):
        raise WorkbenchError("The task's data is not the run's.")
    if moved:
        warnings.warn("The task's data has moved. Only a task with a fingerprint can check it.", stacklevel=7)


def load_task(config: Any) -> tuple[type[Task], Any]:
    """Returns the class of a config's task, and the config as that class takes it. A function is not imported."""
    if config.train.task and not names_a_class(config.train.task):
        return Task, config
    found = import_task(config.train.task)
    return found if isinstance(found, type) and issubclass(found, Task) else Task, config.for_task(found)
