"""Holds a task's compiled programs and its state on one mesh, and moves that state to another mesh in memory."""

import concurrent.futures
import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from workbench.errors import Diverged, WorkbenchError
from workbench.runs import hooks
from workbench.runs.commands import Command
from workbench.runs.group import Group
from workbench.runs.loop.stepper import Dispatcher, Stepper
from workbench.runs.training.checks import check_same_shapes
from workbench.runs.training.compiling import check_fits, compile_once, compiled_bytes, has_callbacks
from workbench.runs.training.metrics import as_row
from workbench.runs.training.program import Program
from workbench.runs.watchdog.watchdog import Watchdog
from workbench.sharding.mesh_sizes import format_sizes
from workbench.sharding.rules import leaf_name

_FINITE, _INFINITE, _NAN = range(3)


def _grade(x: jax.Array) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return jnp.int8(_FINITE)
    grades = jnp.where(jnp.isnan(x), jnp.int8(_NAN), jnp.isinf(x).astype(jnp.int8))
    return jnp.max(grades, initial=_FINITE)


def _grade_leaves(state: Any) -> jax.Array:
    return jnp.stack([_grade(x) for x in jax.tree.leaves(state)])


def lower_grading(program: Program) -> jax.stages.Lowered:
    """Returns a function of the state that gives each leaf's grade, to every process."""
    return jax.jit(_grade_leaves, out_shardings=program.replicated).lower(program.state)


def _infinite_at_first(program: Program, leaves: np.ndarray) -> np.ndarray:
    """The compiler drops all of the first state but these `leaves`."""

    def grade_chosen() -> jax.Array:
        first = jax.tree.leaves(jax.lax.with_sharding_constraint(program.first_state(), program.shardings))
        return _grade_leaves([first[index] for index in leaves])

    return np.asarray(jax.jit(grade_chosen, out_shardings=program.replicated)()) == _INFINITE


class FiniteCheck:
    """Checks that a program's states are finite, whatever its metrics say. All processes call it together.

    An array that is infinite from the start, such as a mask or a best loss so far, may stay so. NaN is never allowed.
    """

    def __init__(self, program: Program):
        self._program = program
        self._names = [leaf_name(path) or "the array" for path, _ in jax.tree.leaves_with_path(program.state)]
        self._allowed = np.full(len(self._names), _FINITE)

    def find_fault(self, grades: jax.Array) -> str | None:
        """Takes what `lower_grading` computed, and returns which arrays are not finite, or None."""
        found = np.asarray(grades)
        infinite = np.flatnonzero((found == _INFINITE) & (self._allowed == _FINITE))
        if len(infinite):
            self._allowed[infinite[_infinite_at_first(self._program, infinite)]] = _INFINITE
        faulty = np.flatnonzero(found > self._allowed)
        if not len(faulty):
            return None
        others = f", and {len(faulty) - 1} more array(s) are not finite either" if len(faulty) > 1 else ""
        return f"{self._names[faulty[0]]} holds {'NaN' if found[faulty[0]] == _NAN else 'an infinity'}{others}"


class Trainer:
    """Trains a task on one mesh. A resize hands the state from one trainer to the next.

    Building one traces the task, which shows a user's mistakes, and starts compiling on another thread.

    Attributes:
      code: The user's files by path, as they were when it was built.
      steps: Takes the steps, and holds the task's state while the run is here.
    """

    def __init__(self, program: Program, watchdog: Watchdog, dispatcher: Dispatcher):
        self.program, self.mesh = program, program.mesh
        self.mesh_text = format_sizes(program.mesh.shape)
        self.code = hooks.loaded_sources(program.config.hooks().values())
        program.prepare()
        compiler = concurrent.futures.ThreadPoolExecutor(1, "compile")
        lowered = program.lower_step()
        calls_back = has_callbacks(lowered.as_text())
        self._step = compiler.submit(compile_once, lowered, self.mesh, program.compiler_options())
        self.steps = Stepper(program, self._step.result, calls_back, watchdog, dispatcher)
        evaluation = program.lower_evaluation()
        self._evaluation = compiler.submit(compile_once, evaluation, self.mesh) if evaluation else None
        self._grading = compiler.submit(compile_once, lower_grading(program), self.mesh)
        self._finite = FiniteCheck(program)
        compiler.shutdown(wait=False)

    @property
    def state(self) -> Any:
        return self.steps.state

    @state.setter
    def state(self, state: Any) -> None:
        self.steps.state = state
        self.steps.forget_batch()

    def compiled(self) -> "Trainer":
        """Waits for the compiler."""
        self._grading.result()
        for future in filter(None, (self._step, self._evaluation)):
            check_fits(self.mesh, {"the compiled step, which does not fit in memory": compiled_bytes(future.result())})
        return self

    def take_over(self, other: "Trainer") -> None:
        """Brings the state here, in memory. The two may share buffers, so one of them must then let go of it."""
        before, after = (trainer.program.to_stored(trainer.program.state) for trainer in (other, self))
        check_same_shapes(before, after, f"the state on {self.mesh_text}", other.mesh_text)
        self.state = jax.block_until_ready(self.program.adopt(other.state))

    def rehearse(self, number: int) -> None:
        """Raises if step `number` cannot be taken here, and leaves the state as it is.

        A CPU takes the step on a copy. An accelerator may have no room for one, so `compiled` only counts it.
        """
        batch = self.steps.read_batch(min(number, self.program.config.train.steps))
        if self.mesh.local_devices[0].platform == "cpu":
            copy = jax.jit(lambda state: jax.tree.map(jnp.copy, state), out_shardings=self.program.shardings)
            self.steps.try_step(number, copy(self.state), batch)

    def check_finite(self, step: int) -> None:
        """Raises if the state after `step` must not be saved."""
        if fault := self._finite.find_fault(self._grading.result()(self.state)):
            raise Diverged(
                f"The state after step {step} was not finite: {fault}. It was not saved, and the earlier checkpoints "
                "are intact. Fork from one of them, perhaps with a lower learning rate."
            )

    def evaluate(self) -> dict[str, Any]:
        """Returns the held-out metrics, if the task has any."""
        if self._evaluation is None:
            return {}
        began = time.perf_counter()
        row = as_row(self.program.evaluate(self._evaluation.result(), self.state))
        return row | {"eval_seconds": round(time.perf_counter() - began, 6)}


@dataclasses.dataclass
class Move:
    """A resume or a resize whose mesh is compiling. It `resumes` unless the run is paused again meanwhile."""

    command: Command
    compiling: concurrent.futures.Future[Trainer]
    resumes: bool


def needs_new_processes(command: Command, processes: int) -> bool:
    """Whether a move is beyond the present processes. Too many accelerators is for them to refuse."""
    capacity = jax.device_count()
    wanted = command.devices or capacity
    if (command.processes or math.gcd(processes, wanted)) != processes:
        return True
    return wanted != capacity if processes > 1 else wanted > capacity and jax.default_backend() == "cpu"


def _attempt(group: Group, action: Callable[[], object]) -> str:
    """Does `action` in every process. Returns why it failed in any of them, or ""."""
    try:
        action()
        failure = ""
    except WorkbenchError as error:
        failure = str(error)
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
    return group.first_failure(failure)


def carry_out(group: Group, move: Move, present: Trainer, step: int) -> str:
    """Hands the state to the compiled placement. If that fails, `present` holds it, and the reason is returned."""
    if failure := _attempt(group, move.compiling.result):
        return failure
    target = move.compiling.result()
    if target is present:
        return ""
    if failure := _attempt(group, lambda: target.take_over(present)):
        target.state = None
        return failure
    present.state = None
    if failure := _attempt(group, lambda: target.rehearse(step + 1)):
        present.take_over(target)
        target.state = None
    return failure
