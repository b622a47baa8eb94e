"""The one training loop. It obeys the run directory's commands between steps, and reports there."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from workbench.runs import hooks
from workbench.runs.commands import Command, CommandQueue
from workbench.runs.directory.recovery import load_state
from workbench.runs.directory.run_directory import RunDirectory
from workbench.runs.group import Boundaries, Group
from workbench.runs.loop.recorder import Recorder, Saves
from workbench.runs.loop.stepper import Dispatcher, Done
from workbench.runs.loop.trainer import Move, Trainer, carry_out, needs_new_processes
from workbench.runs.training.program import Program
from workbench.runs.watchdog.handlers import Stalled
from workbench.runs.watchdog.watchdog import Watchdog, line_of_function
from workbench.sharding.mesh import make_mesh

KEPT_PLACEMENTS = 4  # compiled for meshes that the run may return to


@dataclasses.dataclass(frozen=True)
class _Trace:
    """A profile that is being taken."""

    command: Command
    last_step: int


def _with_held_out(metrics: dict[str, Any], held_out: dict[str, Any]) -> dict[str, Any]:
    """A name that the step gave too gets `val_` before it, as often as it takes to be new."""
    merged = held_out | metrics
    for name in sorted(held_out.keys() & metrics.keys()):
        column = name
        while column in merged:
            column = f"val_{column}"
        merged[column] = held_out[name]
    return metrics | merged


class Loop:
    """Trains one process's part of a run. All processes decide together.

    Attributes:
      signal: The SIGINT or SIGTERM that any process of the group has received.
    """

    def __init__(
        self,
        run: RunDirectory,
        group: Group,
        watchdog: Watchdog,
        until: int | None,
        idle_seconds: float,
        progress: bool = False,
        elastic: bool = False,
        supervised: bool = False,
    ):
        """An `elastic` launcher restarts the group after a signal. A `supervised` group can ask for other processes."""
        self.run = run
        self.group = group
        self.config = run.config
        self.signal: int | None = None
        self._watchdog = watchdog
        self._dispatcher = Dispatcher(watchdog.check)
        self._boundaries = Boundaries(group.size)
        self._has_only_stepped = False
        self._until = until
        self._idle_seconds = idle_seconds
        self._after_signal = "starting" if elastic else None
        self._paused_at: float | None = None
        self._supervised = supervised
        self._queue = CommandQueue(self.run)
        self._ended_by: Command | None = None
        self._move: Move | None = None
        self._trace: _Trace | None = None
        self._place = functools.lru_cache(KEPT_PLACEMENTS)(self._new_placement)
        self._compiler = concurrent.futures.ThreadPoolExecutor(1, "resize")
        self._record = Recorder(self.run, group.leader, progress)
        self._saves = Saves(run, group, self._record)
        watchdog.is_excused = lambda: bool((move := self._move) and not move.compiling.done())

    def train(self, mesh: Mesh, rehearse: bool = False) -> str:
        """Returns the state that it left the run in. That is "starting" if the group must be formed anew."""
        with self._deferring_signals():
            try:
                self._prepare(mesh, rehearse)
                while (end := self._boundary()) is None:
                    if self._paused_at is None:
                        self._take_step()
                    else:
                        time.sleep(0.02)
                self._end_trace()
                self._saves.save(self._trainer, self.step)
                self._record.close()  # a client that sees the end may read the event files at once
                if end != "paused" or self._paused_at is None:
                    self._set_state(end)
                if self._move:
                    self._answer(self._move.command, f"The workers ended, with the run {end}, before it could move.")
                if self._ended_by:
                    self._answer(self._ended_by)
                return end
            finally:
                self._dispatcher.close()
                self._saves.close()  # a save of an earlier, good step still completes
                self._compiler.shutdown(wait=not isinstance(sys.exception(), Stalled), cancel_futures=True)
                self._record.close()
                self._end_trace()

    @contextlib.contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        """A step donates its state, so an interrupt waits for the boundary. A second Ctrl-C does not."""

        def remember(number: int, _: Any) -> None:
            if number == self.signal == signal.SIGINT:
                raise KeyboardInterrupt
            self.signal = number
            if number == signal.SIGTERM:
                self._watchdog.note_stop()

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, remember) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _set_state(self, state: str, message: str = "") -> None:
        self._watchdog.check()
        self._paused_at = time.monotonic() if state == "paused" else None
        self._record.state(state, self.step, self._until, message)

    def _new_placement(self, mesh: Mesh) -> Trainer:
        program = Program(self.config, mesh, self._view, self._watchdog.watching)
        return Trainer(program, self._watchdog, self._dispatcher)

    def _prepare(self, mesh: Mesh, rehearse: bool) -> None:
        began = time.perf_counter()
        self.run.accept()
        self.config = self.run.config
        self._view = self.run.view()
        self._trainer = self._place(mesh)  # first, so that a mistake in the user's code touches no checkpoint
        self._record.pin_data(self._trainer.program)
        saved = self._saves.choose()
        self.step = saved or 0
        self._trainer.state = jax.block_until_ready(load_state(self.run, self._trainer.program, saved))
        self._trainer.compiled()
        if rehearse:
            self.group.exchange()
            self._trainer.rehearse(self.step + 1)
        self._watchdog.check()
        self._record.begin(self.step)  # only now, so that a failure to load drops no metrics
        self._saves.begin()
        self._record.event("compiled", self.step, seconds=time.perf_counter() - began)
        self.group.exchange()
        self._record.placement(self._trainer, self.group.size, self.step)
        self._watchdog.placed(mesh.size, self.run.metrics.recent())
        self._watchdog.step_line = line_of_function(self._trainer.program.task.step)
        self._go_on(self._record.note_code(self.step, self._trainer.code))

    def _go_on(self, message: str) -> None:
        """Has the loop take steps, unless the run has already reached the step at which it is to pause."""
        if self._until is not None and self._until <= self.step < self.config.train.steps:
            self._pause()
        else:
            self._set_state("running", message)

    def _take_step(self) -> None:
        """Begins a step. It is left in flight, unless what follows needs its state."""
        train = self.config.train
        checkpoint = self.config.checkpoint
        steps = self._trainer.steps
        number = self.step + 1
        if not steps.is_ready_for(number):
            self._settle()
        self._note(steps.begin(number))
        self.step = number
        evaluates = number % train.eval_every == 0 or number == train.steps
        saves = any(number % period == 0 for period in (checkpoint.every, checkpoint.keep_every) if period)
        ends_trace = self._trace is not None and number >= self._trace.last_step
        self._has_only_stepped = not (evaluates or saves or self._trace)
        if not (evaluates or saves or ends_trace or number == self._until):
            steps.prefetch(number + 1)
            return
        self._note(steps.finish(), evaluates)
        if ends_trace:
            self._end_trace()
        if saves:
            self._saves.save(self._trainer, self.step, wait=False)
        self._boundaries.make_due()  # all that may have taken much longer than a step

    def _note(self, done: Done | None, evaluates: bool = False) -> None:
        if done is None:
            return
        self._watchdog.note_step(done.metrics["seconds"])
        self._boundaries.note_step(done.metrics["seconds"])
        metrics = _with_held_out(done.metrics, self._trainer.evaluate()) if evaluates else done.metrics
        self._watchdog.check()
        self._record.metrics(done.number, metrics, self._trainer)

    def _settle(self) -> None:
        """Waits for the step in flight, and records it."""
        self._note(self._trainer.steps.finish())

    def _boundary(self) -> str | None:
        """Does what the group agrees on between two steps. Returns a state if the loop should end."""
        has_arrived = self._paused_at is None and self._until is not None and self.step >= self._until
        has_finished = self.step >= self.config.train.steps
        is_training = self._paused_at is None and not has_arrived and not has_finished
        if is_training and not self._boundaries.is_due(self.step, bool(self.signal)):
            return None
        self.run.check_in_place()
        self._saves.check()
        if has_finished:
            return "finished"
        if has_arrived:
            self._pause()
        if self.group.size > 1:  # an error in the step must be reported with that step
            self._settle()
        votes = self._exchange(self._vote())
        self._boundaries.passed(self.step, votes[0]["steps"])
        if any(vote["signal"] or vote["command"] or vote["compiled"] for vote in votes):
            self._settle()
        if received := next((vote["signal"] for vote in votes if vote["signal"]), None):
            self.signal = received
            return self._after_signal or ("paused" if received == signal.SIGINT else "stopped")
        if all(vote["compiled"] for vote in votes):
            self._finish_move()
        elif votes[0]["command"]:
            return self._obey(Command(**votes[0]["command"]))
        elif votes[0]["idle"] and not self._move:
            return "paused"
        return None

    def _exchange(self, vote: dict[str, Any]) -> list[dict[str, Any]]:
        """Exchanges votes. The wait is limited as a step is, unless another process may be busy otherwise."""
        is_watched = self._has_only_stepped and self._paused_at is None and self.group.size > 1
        self._has_only_stepped = False
        with self._watchdog.watching(self.step + 1, on_devices=True) if is_watched else contextlib.nullcontext():
            return self.group.exchange(vote)

    def _vote(self) -> dict[str, Any]:
        """Returns what this process knows at a boundary. Only the leader reads commands."""
        command = next(filter(self._can_begin, self._queue.waiting()), None) if self.group.leader else None
        return {
            "signal": self.signal,
            "compiled": self._move is not None and self._move.compiling.done(),
            "command": dataclasses.asdict(command) if command else None,
            "idle": self._paused_at is not None and time.monotonic() - self._paused_at >= self._idle_seconds,
            "steps": self._boundaries.propose(),
        }

    def _can_begin(self, command: Command) -> bool:
        """What changes the mesh or the processes waits for a move, and a profile for a profile. Others pass them."""
        if command.name == "profile":
            return not self._trace and not (self._move and self._move.resumes)
        return not self._move or command.name in ("pause", "stop", "checkpoint")

    def _take(self, command: Command) -> None:
        if self.group.leader:
            self._queue.take(command)

    def _answer(self, command: Command, refusal: str = "") -> None:
        if self.group.leader:
            self._queue.answer(command, refusal)

    def _pause(self) -> None:
        self._settle()
        self._trainer.steps.forget_batch()  # the data may change before the run goes on
        self._end_trace()
        self._saves.save(self._trainer, self.step)
        self._set_state("paused")

    def _obey(self, command: Command) -> str | None:
        training = self._paused_at is None
        if command.name in ("pause", "stop") and self.group.leader:
            self._queue.overrule(command)
        match command.name:
            case "stop":
                self._watchdog.note_stop()
                self._ended_by = command
                return "stopped"
            case "regroup" if training:
                self._ended_by = command
                return "starting"
            case "retire" if not training:  # idle workers make way for others
                self._ended_by = command
                return "paused"
            case "retire":
                self._answer(command, f"Another process is already training in {self.run.path}.")
            case "checkpoint":
                self._saves.save(self._trainer, self.step, by_hand=True)
            case "pause":
                if self._move:
                    self._move.resumes = False
                if training:
                    self._pause()
            case "resume" | "resize":
                return self._begin_move(command)
            case "profile" if training:
                self._begin_trace(command)
                return None
            case "profile":
                self._answer(command, "A paused run takes no steps to profile. Resume it first.")
        self._answer(command)
        return None

    def _begin_trace(self, command: Command) -> None:
        self._take(command)
        jax.profiler.start_trace(self.run.profile_folder(command.id))
        self._trace = _Trace(command, self.step + command.steps)

    def _end_trace(self) -> None:
        trace, self._trace = self._trace, None
        if trace:
            jax.profiler.stop_trace()
            self._answer(trace.command)

    def _begin_move(self, command: Command) -> str | None:
        training = self._paused_at is None
        if training and command.only_resumes:
            self._answer(command)
        elif not needs_new_processes(command, self.group.size):
            self._take(command)
            resumes = command.name == "resume" and (not training or command.until is not None)
            self._move = Move(command, self._compiler.submit(self._compile, command), resumes)
        elif self._supervised:  # the supervisor finds the command taken, and answers it
            self._take(command)
            self._until = self._until if training else self.step
            return "starting"
        else:
            given = f"{jax.device_count()} devices in {self.group.size} process(es)"
            self._answer(command, f"This run's launcher gave it {given}. Stop it to use others.")
        return None

    def _compile(self, command: Command) -> Trainer:
        stays = command.mesh in (None, self._trainer.mesh_text)
        if hooks.present_sources(self.config.hooks().values()) != self._trainer.code:
            self._place.cache_clear()
        elif stays:
            return self._trainer
        mesh = self._trainer.mesh if stays else make_mesh(str(command.mesh), command.devices, explicit=False)
        return self._place(mesh).compiled()

    def _finish_move(self) -> None:
        """Moves the state, in memory, onto the mesh that was compiled for while training went on."""
        move, self._move = self._move, None
        assert move
        if failure := carry_out(self.group, move, self._trainer, self.step):
            refusal = f"The run cannot {move.command.name}, and stays on {self._trainer.mesh_text}. {failure}"
            self._record.event("refused", self.step, message=refusal)
            return self._answer(move.command, refusal)
        trainer = move.compiling.result()
        if trainer is not self._trainer:
            self._trainer = trainer
            self._watchdog.placed(trainer.mesh.size)
            self._record.placement(trainer, self.group.size, self.step)
        edited = self._record.note_code(self.step, trainer.code)
        if move.resumes:
            self._until = move.command.until
            self._go_on(edited)
        self._answer(move.command)
