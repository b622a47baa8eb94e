"""Notices a step that makes no progress or a stop that takes too long, and finds the line at which it is stuck.

A heartbeat cannot do this: it goes on while a batch sleeps, or while XLA waits for ever in a collective.
docs/steering.md states the limits.
"""

import collections
import contextlib
import dataclasses
import inspect
import logging
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol, Self

import workbench
from workbench.errors import WorkbenchError
from workbench.runs import hooks
from workbench.runs.commands import CommandQueue
from workbench.runs.directory.run_directory import RunDirectory
from workbench.runs.watchdog.liveness import AwakeClock

Frame = traceback.FrameSummary
_PACKAGE = Path(workbench.__file__).parent
_LIBRARIES = (_PACKAGE, *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")))
RECENT_STEPS = 1000
STEP_MULTIPLE = 20
LEAST_STEP_SECONDS = 120.0
UNMEASURED_STEP_SECONDS = 3600.0
STOP_MULTIPLE = 5
LEAST_STOP_SECONDS = 30.0
_TICK_SECONDS = 0.1
_LOOK_SECONDS = 1.0  # between looks for a stop, which every worker takes
_ERROR_SECONDS = 2.0  # for the other devices to raise too
_PEER_SECONDS = 3.0  # a worker that only waits lets the one that it waits for speak first


def _describe(frame: Frame, users_files: Collection[str]) -> str:
    """Returns a frame's place. Its text is quoted only from a file that the config names, since others hold keys."""
    quote = f" (`{frame.line}`)" if frame.line and frame.filename in users_files else ""
    return f"{frame.filename}:{frame.lineno}, in {frame.name}{quote}"


def _is_users(frame: Frame, users_files: Collection[str]) -> bool:
    in_library = frame.filename.startswith("<") or any(map(Path(frame.filename).is_relative_to, _LIBRARIES))
    return frame.filename in users_files or not in_library


def _is_ours(frame: Frame) -> bool:
    return Path(frame.filename).is_relative_to(_PACKAGE)


def line_of_thread(thread: int, users_files: Collection[str]) -> str:
    """Returns the innermost line of the user's that the loop has called on a thread, or else of the workbench's."""
    stack = traceback.extract_stack(sys._current_frames().get(thread))
    first_of_ours = next((depth for depth, frame in enumerate(stack) if _is_ours(frame)), 0)
    called = stack[first_of_ours:]  # what comes before is the script that started the run
    users = [frame for frame in called if _is_users(frame, users_files)]
    return _describe((users or list(filter(_is_ours, called)) or called)[-1], users_files)


def line_of_callback(trainer: int, users_files: Collection[str]) -> str | None:
    """Returns a line in `users_files` that a callback from a device is running, if one is."""
    for thread, top in sys._current_frames().items():
        stack = traceback.extract_stack(top)
        from_device = any("callback" in frame.name and "jax" in Path(frame.filename).parts for frame in stack)
        users = [frame for frame in stack if frame.filename in users_files]
        if thread != trainer and from_device and users:
            return _describe(users[-1], users_files)
    return None


def line_of_function(function: Callable[..., Any]) -> str | None:
    """Returns where a function is defined, if it is the user's."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or Path(code.co_filename).is_relative_to(_PACKAGE):
        return None
    return f"{code.co_filename}:{code.co_firstlineno}"


class CallbackErrors(logging.Handler):
    """Collects the exceptions of callbacks from devices.

    JAX logs each at once. It raises one only when the step ends, and other devices may keep it from ending.
    """

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.errors: list[BaseException] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1] and "callback" in record.funcName:
            self.errors.append(record.exc_info[1])

    def describe_first(self, users_files: Collection[str]) -> str:
        error = self.errors[0]
        stack = traceback.extract_tb(error.__traceback__)
        frame = ([frame for frame in stack if _is_users(frame, users_files)] or stack)[-1]
        return f"{type(error).__name__} at {_describe(frame, users_files)}: {str(error).rstrip('.')}"


@dataclasses.dataclass(frozen=True)
class Stall:
    """Why this process cannot go on.

    Attributes:
      step: The step that it was taking, or None if it was between steps.
      on_devices: Whether its devices may be blocked for good.
      stopping: Whether the run has been asked to stop.
    """

    message: str
    step: int | None
    on_devices: bool
    stopping: bool


class StallHandler(Protocol):
    """How a process gets out of a stall."""

    @property
    def restarts(self) -> bool:
        """Whether the run can go on in another process. If not, a limit that the user has not set ends nothing."""

    @property
    def terminated(self) -> bool:
        """Whether the process has been sent SIGTERM."""

    def leave(self, stall: Stall) -> None:
        """Is called on any thread, and again at every tick for as long as the stall lasts."""

    def guarding(self, step: int, seconds: float) -> contextlib.AbstractContextManager[None]:
        """Guards host code, which may keep the watchdog's thread from running."""

    def check(self) -> None:
        """Raises on the training thread, if `leave` has been called and has returned."""


@dataclasses.dataclass
class _Watch:
    step: int
    on_devices: bool
    limit: float
    waited: float = 0.0
    excused: float = 0.0
    waited_since_error: float = 0.0
    is_announced: bool = False


class Watchdog:
    """Watches the thread that builds it, from a thread of its own.

    Attributes:
      is_excused: Says whether a mesh is compiling beside the steps, which may slow them at will.
      step_line: Where the user's step is defined, if it is the user's.
    """

    def __init__(self, run: RunDirectory, rank: int, size: int, handler: StallHandler):
        self.is_excused: Callable[[], bool] = lambda: False
        self.step_line: str | None = None
        self._run = run
        self._rank = rank
        self._size = size
        self._handler = handler
        self._trainer = threading.get_ident()
        self._recent: collections.deque[float] = collections.deque(maxlen=RECENT_STEPS)
        self._slowest = 0.0  # of the recent steps
        self._clock = AwakeClock()
        self._suspended = 0.0  # by that clock, when the last step ended
        self._hung_steps = {event["step"] for event in run.events.read() if event["event"] == "hung"}
        self._devices = 0
        self._is_warm = False
        self._watch: _Watch | None = None
        self._callbacks = CallbackErrors()
        self._must_stop = False
        self._asked_to_stop = False  # a command may yet be withdrawn
        self._looked_at = 0.0
        self._stopping_for = 0.0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_watch, name="watchdog", daemon=True)

    def __enter__(self) -> Self:
        logging.getLogger("jax").addHandler(self._callbacks)
        self._thread.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._closing.set()
        self._thread.join()
        logging.getLogger("jax").removeHandler(self._callbacks)

    def placed(self, devices: int, earlier_rows: Iterable[dict[str, Any]] = ()) -> None:
        """Says that steps are about to be taken on so many devices. Earlier ones on more count as slower."""
        times = [(seconds, self._devices) for seconds in self._recent]
        times += [(row.get("seconds", 0), row.get("devices", 1)) for row in earlier_rows]
        self._recent.clear()
        self._recent.extend(seconds * max(1, before / devices) for seconds, before in times)
        self._slowest = max(self._recent, default=0.0)
        self._devices = devices
        self._is_warm = False

    def note_step(self, seconds: float) -> None:
        self._clock.now()
        seconds = max(0.0, seconds - (self._clock.suspended - self._suspended))
        self._suspended = self._clock.suspended
        loses_slowest = len(self._recent) == RECENT_STEPS and self._recent[0] == self._slowest
        self._recent.append(seconds)
        self._slowest = max(self._recent) if loses_slowest else max(self._slowest, seconds)
        self._is_warm = True

    def note_stop(self) -> None:
        self._must_stop = True

    def step_limit(self, step: int) -> float:
        """Returns the seconds that a step may take. One that has passed the default before may only be slow."""
        elastic = self._run.config.elastic
        if elastic.step_timeout_seconds:
            return elastic.step_timeout_seconds
        if not self._recent:
            return UNMEASURED_STEP_SECONDS
        connecting = 0 if self._is_warm else elastic.timeout_seconds  # the first collective opens the links
        near = (step - 1, step, step + 1) if self._size > 1 else (step,)  # others wait a step ahead or behind
        least = LEAST_STEP_SECONDS if self._hung_steps.isdisjoint(near) else UNMEASURED_STEP_SECONDS
        return max(least, STEP_MULTIPLE * self._slowest, connecting)

    @contextlib.contextmanager
    def watching(self, step: int, on_devices: bool = False) -> Iterator[None]:
        """Limits the time of reading a step's batch, or of its work `on_devices`."""
        if self._watch or threading.get_ident() != self._trainer:
            yield
            return
        limit = self.step_limit(step)
        self._watch = _Watch(step, on_devices, limit)
        try:
            is_guarded = not on_devices and not self.is_excused()
            with self._handler.guarding(step, limit) if is_guarded else contextlib.nullcontext():
                yield
        finally:
            self._watch = None
        self.check()

    def check(self) -> None:
        self._handler.check()

    def forget_callbacks(self) -> None:
        self._callbacks.errors.clear()

    def check_callbacks(self, step: int) -> None:
        """Call after a step, whether it raised or not. A callback's error on only some devices counts as a hang."""
        if not self._callbacks.errors:
            return
        if self._size == 1 and len(self._callbacks.errors) >= self._devices:
            raise WorkbenchError(f"Step {step} raised {self._callbacks.describe_first(self._users_files())}.")
        self._handler.leave(self._stall(self._describe_error(step), step, on_devices=True))
        self.check()

    def _keep_watch(self) -> None:
        last = self._clock.now()
        while not self._closing.wait(_TICK_SECONDS):
            now = self._clock.now()
            if stall := self._tick(now - last):
                self._must_stop |= stall.stopping  # the command is about to be answered
                self._handler.leave(stall)
            last = now

    def _is_stopping(self) -> bool:
        if time.monotonic() > self._looked_at + _LOOK_SECONDS:
            self._looked_at = time.monotonic()
            with contextlib.suppress(OSError):
                self._asked_to_stop = bool(CommandQueue(self._run).stops())
        return self._must_stop or self._asked_to_stop or self._handler.terminated

    def _tick(self, seconds: float) -> Stall | None:
        self._stopping_for = self._stopping_for + seconds if self._is_stopping() else 0
        if watch := self._watch:
            if self.is_excused() and not self._stopping_for and watch.excused < UNMEASURED_STEP_SECONDS:
                watch.excused += seconds
            else:
                watch.waited += seconds
            watch.waited_since_error += seconds * (watch.on_devices and bool(self._callbacks.errors))
            if stall := self._find_hang(watch):
                return stall
        limit = self._run.config.stop_limit
        if not self._devices:  # it is still starting, so there is nothing to save
            limit = min(limit, LEAST_STOP_SECONDS)
        if self._stopping_for <= limit:
            return None
        line = line_of_thread(self._trainer, self._users_files())
        message = f"Worker {self._rank} had not stopped after {limit:g} s, and was at {line}."
        return self._stall(message, None, on_devices=False)

    def _find_hang(self, watch: _Watch) -> Stall | None:
        if watch.waited_since_error > _ERROR_SECONDS:
            return self._stall(self._describe_error(watch.step), watch.step, watch.on_devices)
        limit = watch.limit
        if self._stopping_for:
            limit = min(limit, max(LEAST_STOP_SECONDS, STOP_MULTIPLE * self._slowest))
        if watch.waited <= limit or watch.is_announced and not self._stopping_for:
            return None
        callback = watch.on_devices and self._line_of_callback()
        only_waits = watch.on_devices and not callback
        if watch.waited <= limit + _PEER_SECONDS * (only_waits and self._size > 1):
            return None
        if only_waits:
            where = "waiting for the devices" + (f", in the step at {self.step_line}" if self.step_line else "")
        elif callback:
            where = f"in a callback at {callback}"
        else:
            where = f"reading the batch at {line_of_thread(self._trainer, self._users_files())}"
        if self._handler.restarts or self._run.config.elastic.step_timeout_seconds:
            message = f"Step {watch.step} hung for {limit:g} s. Worker {self._rank} was {where}."
            return self._stall(message, watch.step, watch.on_devices)
        if self._stopping_for:
            return self._stall(f"Step {watch.step} had not ended after {limit:g} s, and was {where}.", None, False)
        watch.is_announced = True
        print(f"Step {watch.step} has taken {limit:g} s so far, and is {where}.", file=sys.stderr, flush=True)
        return None

    def _line_of_callback(self) -> str | None:
        return line_of_callback(self._trainer, self._users_files())

    def _describe_error(self, step: int) -> str:
        error = self._callbacks.describe_first(self._users_files())
        return f"Step {step} raised on only some devices. Worker {self._rank} raised {error}."

    def _users_files(self) -> set[str]:
        return hooks.named_paths(self._run.config.hooks().values())

    def _stall(self, message: str, step: int | None, on_devices: bool) -> Stall:
        return Stall(message, step, on_devices, self._is_stopping())
