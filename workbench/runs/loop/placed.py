"""What lives for one placement of a run: its mesh, its compiled step, and the state that lies there."""

import concurrent.futures
import math
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from workbench.config import hooks
from workbench.config.mesh_sizes import format_sizes
from workbench.errors import RunFailed
from workbench.runs.watchdog.dispatch import Dispatcher
from workbench.runs.watchdog.watchdog import Watchdog
from workbench.training import finite
from workbench.training.checks import check_same_shapes
from workbench.training.memory_limits import check_fits, compiled_bytes
from workbench.training.program import Program

_MUST_BE_FINITE = {"loss": "loss", "grad_norm": "gradient norm", "param_norm": "parameter norm"}


def _as_floats(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in jax.device_get(metrics).items()}


class Placed:
    """Building one traces the task, which shows a user's mistakes, and starts compiling on another thread.

    Attributes:
      code: The user's files by path, as they were when it was built.
      state: The task's state while the run is here, and otherwise None.
    """

    def __init__(self, program: Program, watchdog: Watchdog, dispatcher: Dispatcher):
        self.program, self.mesh = program, program.mesh
        self.mesh_text = format_sizes(program.mesh.shape)
        self.code = hooks.loaded_sources(program.config.hooks().values())
        self._watchdog = watchdog
        self._dispatcher = dispatcher
        self.state: Any = None
        program.prepare()
        done = jax.ShapeDtypeStruct((), np.int32, sharding=program.replicated)
        compiler = concurrent.futures.ThreadPoolExecutor(1, "compile")
        self._step = compiler.submit(program.step.lower(program.state, program.batch, done).compile)
        evaluation = program.lower_evaluation()
        self._evaluation = compiler.submit(evaluation.compile) if evaluation else None
        self._grading = compiler.submit(finite.lower_grading(program).compile)
        self._finite = finite.FiniteCheck(program)
        compiler.shutdown(wait=False)

    def compiled(self) -> "Placed":
        """Waits for the compiler."""
        self._grading.result()
        for future in filter(None, (self._step, self._evaluation)):
            check_fits(self.mesh, {"the compiled step, which does not fit in memory": compiled_bytes(future.result())})
        return self

    def take_over(self, other: "Placed") -> None:
        """Brings the state here, in memory. The two may share buffers, so one of them must then let go of it."""
        before, after = (placed.program.to_stored(placed.program.state) for placed in (other, self))
        check_same_shapes(before, after, f"the state on {self.mesh_text}", other.mesh_text)
        self.state = jax.block_until_ready(self.program.adopt(other.state))

    def rehearse(self, number: int) -> None:
        """Raises if step `number` cannot be taken here, and leaves the state as it is.

        A CPU takes the step on a copy. An accelerator may have no room for one, so `compiled` only counts it.
        """
        batch = self._read_batch(min(number, self.program.config.train.steps))
        if self.mesh.local_devices[0].platform == "cpu":
            copy = jax.jit(lambda state: jax.tree.map(jnp.copy, state), out_shardings=self.program.shardings)
            self._run_step(number, copy(self.state), batch)

    def _read_batch(self, number: int) -> Any:
        with self._watchdog.watching(number):
            return self.program.place_batch(number)

    def _run_step(self, number: int, state: Any, batch: Any) -> tuple[Any, dict[str, float]]:
        def run() -> tuple[Any, dict[str, float]]:
            new_state, metrics = self._step.result()(state, batch, np.int32(number - 1))
            return jax.block_until_ready(new_state), _as_floats(metrics)

        with self._watchdog.watching(number, on_devices=True):
            return self._dispatcher.call(run)

    def take_step(self, number: int) -> dict[str, float]:
        """Takes step `number`, which counts from 1, and returns its metrics."""
        began = time.perf_counter()
        batch = self._read_batch(number)
        try:
            self.state, row = self._run_step(number, self.state, batch)
        except Exception:
            self._watchdog.check_callbacks(number)
            raise
        self._watchdog.check_callbacks(number)
        watched = {label: row[name] for name, label in _MUST_BE_FINITE.items() if name in row}
        if not all(map(math.isfinite, watched.values())):
            values = ", ".join(f"{label} {value:.4g}" for label, value in watched.items())
            raise RunFailed(
                f"Step {number} was not finite: {values}. It was not saved. Fork with a lower learning rate."
            )
        return row | {"seconds": round(time.perf_counter() - began, 6)}

    def check_finite(self, step: int) -> None:
        """Raises if the state after `step` must not be saved."""
        if fault := self._finite.find_fault(self._grading.result()(self.state)):
            raise RunFailed(
                f"The state after step {step} was not finite: {fault}. It was not saved, and the earlier checkpoints "
                "are intact. Fork from one of them, perhaps with a lower learning rate."
            )

    def evaluate(self) -> dict[str, float]:
        """Returns the held-out metrics, if the task has any."""
        if self._evaluation is None:
            return {}
        began = time.perf_counter()
        row = _as_floats(self.program.evaluate(self._evaluation.result(), self.state))
        return row | {"eval_seconds": round(time.perf_counter() - began, 6)}
