"""Which line of a traceback an audit blames: the user's own if there is one, and never a helper's."""

import collections
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from types import CodeType
from typing import TypeVar

F = TypeVar("F", bound=Callable)
_FRAMEWORKS = ("jax", "flax", "optax", "equinox")
_HELPER_DEPTH = 3  # how many frames of a library may lie inside a helper
_helpers: list[CodeType] = []
_entrances: list[CodeType] = []


@dataclasses.dataclass(frozen=True)
class Frame:
    file: str
    line: int

    def is_in(self, functions: Iterable[CodeType]) -> bool:
        return any(self.file == code.co_filename and self.line in _lines_of(code) for code in functions)

    @property
    def file_name(self) -> str:
        """The file's name or, for a cell that this kernel has run, its prompt, such as `In[3]`."""
        shell = sys.modules["IPython"].get_ipython() if sys.modules.get("IPython") else None
        if cell := shell and shell.compile.format_code_name(self.file):
            return cell[1]
        path = Path(self.file)
        return "<cell>" if path.parent.name.startswith("ipykernel_") else path.name

    def __str__(self) -> str:
        return f"{self.file_name}:{self.line}"


Traceback = tuple[Frame, ...]  # from the innermost frame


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


@functools.lru_cache(maxsize=4096)
def package_of(file: str) -> str | None:
    """Returns the library that a file belongs to, here or on the machine that made a dump. None for the user's code."""
    for name in (*_FRAMEWORKS, "workbench"):
        if any(file.startswith(f"{folder}/") for folder in getattr(sys.modules.get(name), "__path__", ())):
            return name
    pairs = itertools.pairwise(PurePosixPath(file).parts)
    return next((name for folder, name in pairs if folder in ("site-packages", "dist-packages")), None)


def _inside(traceback: Traceback) -> list[Frame]:
    return list(itertools.takewhile(lambda frame: not frame.is_in(_entrances), traceback))


def telling_frames(traceback: Traceback) -> list[Frame]:
    """Returns the frames inside the audited function that are no framework's, and no marked helper's."""
    frames = _inside(traceback)
    return [frame for frame in frames if package_of(frame.file) not in _FRAMEWORKS and not frame.is_in(_helpers)]


def callers_of_helpers(tracebacks: Iterable[Traceback]) -> dict[Traceback, Frame]:
    """Returns the caller for each traceback that ends in a helper, which is a line that several others only call."""
    paths = {each: path for each in set(tracebacks) if len(path := telling_frames(each)) > 1}
    callers, callees = collections.defaultdict(set), collections.defaultdict(set)
    for line, caller, *_ in paths.values():
        callers[line].add(caller)
        callees[caller].add(line)
    return {
        traceback: caller
        for traceback, (line, caller, *_) in paths.items()
        if len(callers[line]) > 1 and len(callees[caller]) == 1
    }


class Blame:
    """Chooses one frame of each of a program's `tracebacks`.

    A frame that all of them share, such as the line that lowered the program, tells nothing. Of the others, the user's
    innermost is chosen. Where the program is wholly a library's, a line that several others call is taken for a helper.
    """

    def __init__(self, tracebacks: Iterable[Traceback]):
        paths = [path for path in map(telling_frames, set(tracebacks)) if path]
        self._shared = set.intersection(*map(set, paths)) if paths else set()
        self._callers = collections.defaultdict(set)
        for path in paths:
            for frame, caller in itertools.pairwise(path):
                self._callers[frame].add(caller)
        self._chosen: dict[Traceback, Frame | None] = {}

    def __call__(self, traceback: Traceback) -> Frame | None:
        if traceback not in self._chosen:
            self._chosen[traceback] = self._choose(traceback)
        return self._chosen[traceback]

    def _choose(self, traceback: Traceback) -> Frame | None:
        telling = telling_frames(traceback)
        distinct = [frame for frame in telling if frame not in self._shared]
        own = [frame for frame in distinct if package_of(frame.file) is None]
        if distinct and not own:
            return self._outside_helpers(distinct)
        return next(iter(own or telling or _inside(traceback)), None)

    def _outside_helpers(self, frames: list[Frame]) -> Frame:
        is_helper = [len(self._callers[frame]) > 1 for frame in frames]
        if True not in is_helper[:_HELPER_DEPTH]:
            return frames[0]
        first = is_helper.index(True)
        return next((frame for frame, helps in zip(frames[first:], is_helper[first:]) if not helps), frames[0])
