"""Finding the line at which a process is stuck, or at which a callback on a device raised."""

import inspect
import logging
import sys
import sysconfig
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import workbench

Frame = traceback.FrameSummary
_PACKAGE = Path(workbench.__file__).parent
_LIBRARIES = (_PACKAGE, *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")))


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
