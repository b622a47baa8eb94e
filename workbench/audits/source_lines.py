"""Which line of a traceback an audit blames. Functions say themselves that their caller's line tells more."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import CodeType
from typing import TypeVar

F = TypeVar("F", bound=Callable)
_LIBRARIES = ("jax", "flax", "optax")
_helpers: list[CodeType] = []
_entrances: list[CodeType] = []


@dataclasses.dataclass(frozen=True)
class Frame:
    file: str
    line: int

    def is_in(self, functions: Iterable[CodeType]) -> bool:
        return any(self.file == code.co_filename and self.line in _lines_of(code) for code in functions)

    def __str__(self) -> str:
        path = Path(self.file)
        return f"<cell>:{self.line}" if path.parent.name.startswith("ipykernel_") else f"{path.name}:{self.line}"


@functools.cache
def _lines_of(code: CodeType) -> range:
    return range(code.co_firstlineno, max(line or 0 for *_, line in code.co_lines()) + 1)


def helper(function: F) -> F:
    """Marks a function that many lines call, so that an audit names the caller."""
    _helpers.append(function.__code__)
    return function


def entrance(function: F) -> F:
    """Marks a function that traces a user's program. The frames outside it say only who asked for the audit."""
    _entrances.append(function.__code__)
    return function


def _is_plumbing(frame: Frame) -> bool:
    folders = [folder for name in _LIBRARIES for folder in getattr(sys.modules.get(name), "__path__", ())]
    return frame.is_in(_helpers) or any(frame.file.startswith(f"{folder}/") for folder in folders)


def blame(frames: Iterable[Frame]) -> str | None:
    """Returns `file.py:line` for the innermost of `frames` that is no helper's or library's, or else the innermost."""
    inside = []
    for frame in frames:
        if frame.is_in(_entrances):
            break
        if not _is_plumbing(frame):
            return str(frame)
        inside.append(frame)
    return str(inside[0]) if inside else None
