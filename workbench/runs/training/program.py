"""A task on one mesh: the shapes and shardings of its state and batch, and its functions ready to compile."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from workbench.devices import runtime
from workbench.devices.hardware import default_options
from workbench.errors import WorkbenchError
from workbench.optim.per_matrix.owned_state import owners_first, with_names, with_owners
from workbench.runs.checkpoints.trees import fetch, keys_of, nest
from workbench.runs.config import Config, import_task
from workbench.runs.hooks import load_hook
from workbench.runs.record import Position
from workbench.runs.schedule import peaking_at
from workbench.runs.task import RunView, Task
from workbench.runs.training.checks import check_same_shapes, hide_constants, show_constants
from workbench.runs.training.compiling import bytes_per_device, check_fits, compile_once, compiled_bytes, describe_keys
from workbench.runs.training.metrics import Metrics, check_metrics, is_due
from workbench.sharding.layout import ArrayLayout, TreeLayout, array_layout
from workbench.sharding.mesh import with_auto_axes
from workbench.sharding.rules import leaf_name, use_rules

Watch = Callable[[int], contextlib.AbstractContextManager[None]]  # limits the time that a step's batch takes


class Tunables(NamedTuple):
    """The settings that a step takes as arguments, so that runs which differ only in them share its program."""

    seed: Any
    learning_rate: Any


def seeded_key(seed: Any, purpose: int) -> jax.Array:
    """Returns the key of the first state for purpose 0, and the one that steps fold their number into for 1."""
    return jax.random.fold_in(jax.random.key(np.uint32(seed) if isinstance(seed, int) else seed), purpose)


class Program:
    """All that `runs` uses of a task. Building one allocates nothing.

    Attributes:
      state: The state's shapes and shardings.
      step: The jitted `step(state, batch, done, tunables)`, which uses up `state`. `done` counts the steps before it.
    """

    def __init__(self, config: Config, mesh: Mesh, run: RunView | None = None, watch: Watch | None = None):
        """Builds the config's task. Its first batch may be read here for its shapes, within `watch(1)`."""
        self.mesh = mesh = with_auto_axes(mesh)
        self._hook = None
        if reference := config.train.task:
            self._hook = load_hook("train.task", reference, ("config", "mesh"), optional=["run"])
        self.config = config = config.for_task(self._hook.function if self._hook else None)
        config.check_axes(dict(mesh.shape))
        self.task = (self._hook or import_task(None))(config, mesh, run=run)
        if self._hook and not isinstance(self.task, Task):
            raise self._hook.error(f"must return a wb.Task, not {type(self.task).__name__}.")
        self._position = run.position if run else Position()
        self._rules = config.rules
        self._watch = watch or (lambda step: contextlib.nullcontext())
        self.replicated = NamedSharding(mesh, P())
        with self._tracing():
            self._counters = self._find_counters()
            shapes = jax.eval_shape(self.first_state)
            if not jax.tree.leaves(shapes):
                raise WorkbenchError("Its init returned no array.")
            self._state_layouts = self._lay_out_state(shapes)
        self.state = self._placed_shapes(shapes, self._state_layouts)
        self.shardings = jax.tree.map(lambda x: x.sharding, self.state)
        self.step = self.jit(self.pure_step, self.compiler_options())

    def jit(self, step: Callable[..., Any], compiler_options: dict[str, Any] | None = None) -> Any:
        """Jits a function from the state to the next state and its metrics."""
        results = (self.shardings, self.replicated)
        return jax.jit(step, out_shardings=results, donate_argnums=0, compiler_options=compiler_options or None)

    def check_compiler_options(self) -> None:
        """Has XLA compile nothing with the user's options, so that one which it does not know is refused by name."""
        if options := {
            name: value for name, value in self.config.placement.compiler_options.items() if value is not None
        }:
            nothing = jax.ShapeDtypeStruct((), jnp.float32, sharding=self.replicated)
            try:
                jax.jit(jnp.negative, compiler_options=options).lower(nothing).compile()
            except (jax.errors.JaxRuntimeError, TypeError, ValueError) as error:
                raise WorkbenchError(f"XLA refuses placement.compiler_options: {error}") from None

    def compiler_options(self) -> dict[str, Any]:
        """Returns the task's or the chip's options, with `placement.compiler_options` over them."""
        if (chosen := self.task.compiler_options()) is None:
            chosen = default_options(runtime.target_of(self.mesh).platform)
        options = chosen | self.config.placement.compiler_options
        return {name: value for name, value in options.items() if value is not None}

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls one of the task's other functions, whose first argument, if it has one, is the state."""
        with self._tracing():
            return function(*map(show_constants, arguments[:1]), *arguments[1:])

    def _blamed(self) -> contextlib.AbstractContextManager[None]:
        return self._hook.blamed() if self._hook else contextlib.nullcontext()

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        with self._blamed(), use_rules(self.mesh, self._rules):
            yield

    def first_state(self, seed: Any = None) -> Any:
        """Returns the state before the first step, as a function to trace. By default the seed is the config's."""

        def as_stored(path: Any, leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray | np.generic) or path in self._counters:
                _narrowed(
                    leaf, _shape_of(np.asarray(leaf)).dtype, f"In its first state, {leaf_name(path) or 'the array'}"
                )
            return jnp.asarray(leaf) if path in self._counters else leaf

        with self._tracing():
            state = self.task.init(seeded_key(self.config.seed if seed is None else seed, 0))
            return hide_constants(jax.tree.map_with_path(as_stored, state))

    def _find_counters(self) -> set[Any]:
        """Returns the paths of Python numbers that a step changes, such as the `step` of Flax's TrainState."""
        counters: set[Any] = set()

        def numbers(state: Any) -> dict[Any, Any]:
            return {path: x for path, x in jax.tree.leaves_with_path(state) if isinstance(x, int | float)}

        def try_a_step(state: Any, batch: Any) -> None:
            after = numbers(self._user_step(show_constants(state), batch, seeded_key(self.config.seed, 1))[0])
            counters.update(path for path in before if after.get(path) != before[path])

        shapes = jax.eval_shape(lambda: hide_constants(self.task.init(seeded_key(self.config.seed, 0))))
        if before := numbers(show_constants(shapes)):
            jax.eval_shape(try_a_step, shapes, self.batch)
        return counters

    def _user_step(self, state: Any, batch: Any, key: jax.Array) -> tuple[Any, Any]:
        result = self.task.step(state, batch, key)
        if not isinstance(result, tuple) or len(result) != 2:
            raise WorkbenchError("Its step must return a pair: the state, and a dict of metrics.")
        return result

    def _plan(self, shapes: Any) -> Any:
        """Returns the state's shardings from a plan for this mesh, and takes the plan's constraints for the step."""
        from workbench.programs.planning.search import autoshard

        key = jax.eval_shape(seeded_key, 0, 1)
        done = jax.ShapeDtypeStruct((), np.int32)
        plan = autoshard(self._step_of_arrays, shapes, self.batch, key, done, mesh=self.mesh)
        self._step_of_arrays = plan.constrained  # type: ignore[method-assign, assignment]
        return plan.in_shardings[0]

    def _step_of_arrays(self, state: Any, batch: Any, key: jax.Array, done: Any) -> tuple[Any, Metrics]:
        new_state, metrics = self._user_step(show_constants(state), batch, key)
        new_state = hide_constants(new_state)
        check_same_shapes(state, new_state, "the state after a step", "before")
        due = is_due(done, self.config.train.metrics_every)
        return new_state, check_metrics(metrics, "loss", taken=("val_loss",), is_due=due)

    def _lay_out_state(self, shapes: Any) -> list[ArrayLayout]:
        if isinstance(self.task.shardings, str):
            wanted = self._plan(shapes)
        else:
            wanted = self.task.shardings(shapes) if self.task.shardings else self.replicated
        each = jax.tree.leaves(owners_first(shapes, jax.tree.broadcast(wanted, shapes), self.mesh))
        layouts = []
        for (path, x), sharding in zip(jax.tree.leaves_with_path(shapes), each, strict=True):
            if not isinstance(sharding, NamedSharding):
                raise WorkbenchError(f"Its shardings gave {sharding!r} for {leaf_name(path)!r}. Give a NamedSharding.")
            if sharding.memory_kind not in (None, self.replicated.memory_kind):
                raise WorkbenchError(
                    f"Its shardings ask for {sharding.memory_kind} memory for {leaf_name(path) or 'the state'}, but a "
                    "run keeps its whole state in the devices' own memory. Leave out memory_kind."
                )
            found = array_layout(leaf_name(path) or "state", x, sharding.spec, (), self.mesh)
            layouts.append(dataclasses.replace(found, logical=None))
        return layouts

    def _placed_shapes(self, tree: Any, layouts: list[ArrayLayout]) -> Any:
        shapes = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(self.mesh, layout.spec))
            for x, layout in zip(jax.tree.leaves(tree), layouts)
        ]
        return jax.tree.unflatten(jax.tree.structure(tree), shapes)

    @functools.cached_property
    def tunables(self) -> Tunables:
        """The config's, on the mesh."""

        def placed(value: np.generic) -> jax.Array:
            return jax.make_array_from_callback((), self.replicated, lambda _: np.asarray(value))

        rate = jnp.result_type(float).type(self.config.optimizer.learning_rate)
        return Tunables(placed(np.uint32(self.config.seed)), placed(rate))

    def lower_step(self) -> jax.stages.Lowered:
        done = jax.ShapeDtypeStruct((), np.int32, sharding=self.replicated)
        return self.step.lower(self.state, self.batch, done, self.tunables)

    def pure_step(self, state: Any, batch: Any, done: Any, tunables: Tunables | None = None) -> tuple[Any, Metrics]:
        """Without `tunables`, the config's are constants of the program."""
        seed, rate = tunables or (self.config.seed, self.config.optimizer.learning_rate)
        key = jax.random.fold_in(seeded_key(seed, 1), done)
        with self._tracing(), peaking_at(rate):
            return self._step_of_arrays(state, batch, key, done)

    def init(self) -> Any:
        """Returns the state before the first step."""
        check_fits(self.mesh, self.state_needs())
        if (loaded := self.call(self.task.load_first_state)) is not None:
            return hide_constants(loaded)
        shardings = jax.tree.leaves(self.shardings)
        leaves = jax.jit(lambda seed: jax.tree.leaves(self.first_state(seed)), out_shardings=shardings)
        seed = self.tunables.seed
        return jax.tree.unflatten(jax.tree.structure(self.state), compile_once(leaves.lower(seed), self.mesh)(seed))

    def adopt(self, state: Any) -> Any:
        """Returns the arrays of `state`, which may be another placement's, as this program's state."""
        shapes, structure = jax.tree.flatten(with_names(self.state))
        moved = jax.device_put(jax.tree.leaves(with_names(state)), [x.sharding for x in shapes])
        return with_owners(self.state, jax.tree.unflatten(structure, moved))

    def _read_batch(self, step: int) -> Any:
        skipped = self._position.skipped_batches
        with self._tracing():
            return jax.tree.map(lambda x: x if hasattr(x, "shape") else np.asarray(x), self.task.batch(step + skipped))

    @functools.cached_property
    def _batch_layouts(self) -> tuple[Any, list[ArrayLayout]]:
        with self._watch(1), self._tracing():
            shapes = jax.tree.map(_shape_of, self._read_batch(1))
        rules = self.config.rules
        return shapes, [
            array_layout(f"batch/{leaf_name(path)}".rstrip("/"), x, ("batch",) if x.ndim else (), rules, self.mesh)
            for path, x in jax.tree.leaves_with_path(shapes)
        ]

    @functools.cached_property
    def batch(self) -> Any:
        """A batch's shapes and shardings."""
        own = self._own_batch_shapes
        return self._placed_shapes(*self._batch_layouts) if own is None else own

    @functools.cached_property
    def _own_batch_shapes(self) -> Any:
        return self.task.batch_shapes()

    @functools.cached_property
    def _batch_outline(self) -> tuple:
        return _outline(self.batch)

    @property
    def batch_count(self) -> int:
        """What a step adds to the column `tokens`."""
        return self.task.batch_count() or next((x.shape[0] for x in jax.tree.leaves(self.batch) if x.ndim), 1)

    def place_batch(self, step: int) -> Any:
        """Returns the batch of `step` on the mesh. This process reads only the rows of its own devices."""

        def place(x: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
            if isinstance(x, jax.Array):
                return jax.device_put(x, like.sharding)
            return jax.make_array_from_callback(like.shape, like.sharding, lambda at: _narrowed(x[at], like.dtype))

        if self._own_batch_shapes is not None:
            with self._blamed():
                return self.task.batch(step + self._position.skipped_batches)
        batch = self._read_batch(step)
        with self._tracing():
            if _outline(batch) != self._batch_outline:
                check_same_shapes(self.batch, jax.tree.map(_shape_of, batch), f"the batch of step {step}", "step 1")
            return jax.tree.map(place, batch, self.batch)

    def updates_as(self, other: "Program") -> bool:
        """Returns whether the two programs' steps compute the same state. A rate may come as a scalar in the batch."""

        def text(program: Program) -> str:
            next_state = jax.jit(lambda state, batch, done: program.pure_step(state, batch, done)[0])
            return next_state.lower(program.state, program.batch, np.int32(0)).as_text()

        def scalars(program: Program) -> list[Any]:
            batch = program._read_batch(program.config.train.steps) if program._own_batch_shapes is None else ()
            return [
                np.asarray(x).item()
                for x in jax.tree.leaves(batch)
                if not x.shape and jnp.issubdtype(x.dtype, jnp.floating)
            ]

        return text(self) == text(other) and scalars(self) == scalars(other)

    def layout(self) -> TreeLayout:
        return self.task.layout() or TreeLayout((*self._state_layouts, *self._batch_layouts[1]))

    def state_needs(self) -> dict[str, int]:
        """Returns the bytes of the state on each device, for `check_fits`."""
        largest = max(self._state_layouts, key=lambda leaf: leaf.bytes_per_device)
        sizes = describe_keys(self.config, self.task.size_keys)
        name = f"the state ({sizes})" if sizes else "the state of train.task"
        return {f"{name}, whose largest array is {largest.name}, {largest.notation}": bytes_per_device(self.state)}

    def prepare(self) -> None:
        """Raises whatever can be known to stop training, short of tracing the step."""
        check_fits(self.mesh, self.state_needs())
        with self._blamed():
            self.task.check()
        batch = {f"the batch of train.task, with {self.batch_count:,} rows": bytes_per_device(self.batch)}
        check_fits(self.mesh, self.state_needs() | batch)
        self.check_compiler_options()
        self.to_stored(self.state)

    def _overrides(self, method: str) -> bool:
        return getattr(type(self.task), method) is not getattr(Task, method)

    def lower_evaluation(self) -> jax.stages.Lowered | None:
        def evaluate(state: Any, *batch: Any) -> Any:
            result = self.call(self.task.evaluate, state, *batch)
            with self._blamed():
                return result if batch else check_metrics(result, "val_loss", taken=("loss",))

        arguments = (self.state, self.batch) if self._overrides("validate") else (self.state,)
        return jax.jit(evaluate, out_shardings=self.replicated).lower(*arguments) if self.task.evaluate else None

    def evaluate(self, compiled: Callable[..., Any], state: Any) -> Metrics:
        """Returns the held-out metrics, given what `lower_evaluation` compiled to."""
        if not self._overrides("validate"):
            check_fits(self.mesh, {"the evaluation of train.task": compiled_bytes(compiled)})
            return compiled(state)
        with self._blamed():
            return self.task.validate(functools.partial(compiled, state), show_constants(state))

    def to_stored(self, state: Any) -> dict[str, Any]:
        """Returns the tree of a checkpoint, or for `self.state`, its shapes."""
        if self._overrides("to_checkpoint"):
            return self.task.to_checkpoint(show_constants(state))
        return nest((("state", *keys_of(path)), x) for path, x in jax.tree.leaves_with_path(with_names(state)))

    def from_stored(self, stored: dict[str, Any]) -> Any:
        def restore(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
            return fetch(stored, ("state", *keys_of(path)), like)

        if self._overrides("to_checkpoint"):
            return hide_constants(self.task.from_checkpoint(stored))
        return with_owners(self.state, jax.tree.map_with_path(restore, with_names(self.state)))


def _narrowed(rows: Any, dtype: Any, subject: str = "A batch") -> np.ndarray:
    """JAX's arrays have 32 bits by default. Floats may round to that, but an integer must not wrap.

    It returns a copy. JAX may go on reading it during the step, while `batch` fills its buffer for the next one.
    """
    wide = np.asarray(rows)
    narrow = wide.astype(dtype)
    if wide.dtype.kind in "iu" and narrow.dtype != wide.dtype and not np.array_equal(narrow, wide):
        raise WorkbenchError(f"{subject} holds integers that do not fit {dtype}. Split them, or set JAX_ENABLE_X64=1.")
    return narrow


def _shape_of(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True))


def _outline(batch: Any) -> tuple:
    """Returns what must be the same in every batch, in a form that is quick to compare."""
    leaves, structure = jax.tree.flatten(batch)
    return structure, [(x.shape, jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)) for x in leaves]
