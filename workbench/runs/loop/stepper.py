"""Takes steps so that the devices never wait for the host.

A step is launched before the last one's metrics are read, and the next batch is read while it runs.
"""

import concurrent.futures
import contextlib
import dataclasses
import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from workbench.errors import Diverged
from workbench.runs.training.metrics import as_row
from workbench.runs.training.program import Program
from workbench.runs.watchdog.watchdog import Watchdog

T = TypeVar("T")
_POLL_SECONDS = 0.1
_MUST_BE_FINITE = {"loss": "loss", "grad_norm": "gradient norm", "param_norm": "parameter norm"}


class Dispatcher:
    """Its thread is a daemon, unlike an executor's, so Python can end while it is blocked."""

    def __init__(self, check: Callable[[], None]):
        """`check()` is called while a result is awaited, and may raise to end the wait."""
        self._check = check
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="step", daemon=True).start()

    def _serve(self) -> None:
        while call := self._calls.get():
            function, future = call
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
            del call, function, future  # they hold a batch

    def submit(self, function: Callable[[], T]) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._calls.put((function, future))
        return future

    def result(self, future: concurrent.futures.Future[T]) -> T:
        while not future.done():
            with contextlib.suppress(TimeoutError):
                future.exception(_POLL_SECONDS)
            self._check()
        return future.result()

    def close(self) -> None:
        self._calls.put(None)


class Done(NamedTuple):
    """A step that has ended, counted from 1."""

    number: int
    metrics: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _Flight:
    """A step that has begun. `metrics` are on the devices, or else a future of them on the host."""

    number: int
    metrics: Any


class Stepper:
    """Takes the steps of one program.

    A step with callbacks to the host is launched only after the last has ended, so that an error in one has its step.

    Attributes:
      state: The task's state, which is that of the step in flight if there is one. None while the run is elsewhere.
    """

    def __init__(
        self,
        program: Program,
        compiled: Callable[[], Any],
        has_callbacks: bool,
        watchdog: Watchdog,
        dispatcher: Dispatcher,
    ):
        self.state: Any = None
        self._program = program
        self._compiled = compiled
        self._has_callbacks = has_callbacks
        self._watchdog = watchdog
        self._dispatcher = dispatcher
        self._flight: _Flight | None = None
        self._prefetched: tuple[int, Any] | None = None
        self._since = 0.0  # from when the step in flight is timed
        self._own_reading = 0.0  # the seconds that its batch took before then
        self._next_reading = 0.0  # those that the next step's batch has taken since

    def read_batch(self, number: int) -> Any:
        with self._watchdog.watching(number):
            return self._program.place_batch(number)

    def prefetch(self, number: int) -> None:
        """Reads a batch early. If that fails, the error waits for its step, which may never be taken."""
        if self._has_callbacks and jax.process_count() > 1:  # a batch may need collectives, in the same order for all
            return
        began = time.perf_counter()
        try:
            self._prefetched = number, self.read_batch(number)
        except Exception as error:
            self._prefetched = number, error
        self._next_reading = time.perf_counter() - began

    def forget_batch(self) -> None:
        self._prefetched = None
        self._own_reading = 0.0

    def is_ready_for(self, number: int) -> bool:
        """Returns whether the batch of step `number` has been read well."""
        return bool(
            self._prefetched and self._prefetched[0] == number and not isinstance(self._prefetched[1], Exception)
        )

    def _batch(self, number: int) -> Any:
        prefetched, self._prefetched = self._prefetched, None
        if not prefetched or prefetched[0] != number:
            return self.read_batch(number)
        if isinstance(prefetched[1], Exception):
            raise prefetched[1]
        return prefetched[1]

    def _launch(self, number: int, batch: Any) -> dict[str, Any]:
        self.state, metrics = self._compiled()(self.state, batch, np.int32(number - 1), self._program.tunables)
        for value in jax.tree.leaves(metrics):
            value.copy_to_host_async()  # now, or the copy would queue behind the next step
        return metrics

    def _when_ended(self, metrics: dict[str, Any]) -> dict[str, Any]:
        jax.block_until_ready(self.state)
        return as_row(metrics)

    def begin(self, number: int) -> Done | None:
        """Begins step `number`. Returns the step before it, if that was still in flight."""
        if self._flight is None:
            self._since = time.perf_counter()
        batch = self._batch(number)
        if self._has_callbacks:
            done = self.finish()
            self._flight = _Flight(
                number, self._dispatcher.submit(lambda: self._when_ended(self._launch(number, batch)))
            )
            return done
        last = self._flight
        is_last_running = last is not None and not last.metrics["loss"].is_ready()
        launching = self._dispatcher.submit(lambda: (self._launch(number, batch), last and as_row(last.metrics)))
        metrics, last_metrics = self._wait(launching, number - is_last_running)
        self._flight = _Flight(number, metrics)
        return self._ended(last.number, last_metrics) if last else None

    def finish(self) -> Done | None:
        """Waits for the step in flight, if there is one."""
        last, self._flight = self._flight, None
        if last is None:
            return None
        ending = (
            last.metrics if self._has_callbacks else self._dispatcher.submit(lambda: self._when_ended(last.metrics))
        )
        return self._ended(last.number, self._wait(ending, last.number))

    def _wait(self, call: concurrent.futures.Future[Any], number: int) -> Any:
        try:
            with self._watchdog.watching(number, on_devices=True):
                result = self._dispatcher.result(call)
        except Exception:
            self._watchdog.check_callbacks(number)
            raise
        self._watchdog.check_callbacks(number)
        return result

    def _ended(self, number: int, row: dict[str, Any]) -> Done:
        watched = {label: row[name] for name, label in _MUST_BE_FINITE.items() if name in row}
        if not all(map(math.isfinite, watched.values())):
            values = ", ".join(f"{label} {value:.4g}" for label, value in watched.items())
            raise Diverged(
                f"Step {number} was not finite: {values}. It was not saved. Fork with a lower learning rate."
            )
        return Done(number, row | {"seconds": round(self._take_time(), 6)})

    def _take_time(self) -> float:
        """Returns the seconds of the step that has just ended. Each batch counts towards its own step."""
        now = time.perf_counter()
        seconds = now - self._since + self._own_reading - self._next_reading
        self._since = now
        self._own_reading, self._next_reading = self._next_reading, 0.0
        return seconds

    def try_step(self, number: int, state: Any, batch: Any) -> None:
        """Takes a step on another `state` than the run's."""

        def run() -> None:
            jax.block_until_ready(self._compiled()(state, batch, np.int32(number - 1), self._program.tunables))

        try:
            with self._watchdog.watching(number, on_devices=True):
                self._dispatcher.result(self._dispatcher.submit(run))
        finally:
            self._watchdog.forget_callbacks()
