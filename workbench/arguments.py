"""Checks of the arguments of public functions. Each names the argument, what it must be, and what it was."""

import contextlib
import itertools
import math
import numbers
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, WrongType, quoted, suggest

MAX_RANK = 64  # NumPy's


def _must_be(name: str, expected: str, value: Any) -> str:
    is_plain = value is None or isinstance(value, str | numbers.Number | tuple | list)
    found = quoted(value, 80) if is_plain else f"an object of type {type(value).__name__}"
    return f"{name} must be {expected}, not {found}."


def wrong_type(name: str, expected: str, value: Any) -> WrongType:
    """Returns the error for an argument that is not of the `expected` kind, such as "a function"."""
    return WrongType(_must_be(name, expected, value))


def is_whole(value: Any) -> bool:
    """Returns whether `value` is one of Python's or NumPy's integers. A truth value is not."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_array(value: Any) -> bool:
    """Returns whether `value` is an array, or stands for one with a shape and a dtype."""
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type)


def _as_python(value: Any) -> Any:
    """Returns a scalar of NumPy or JAX as Python's. Anything else, such as a traced one, stays as it is."""
    with contextlib.suppress(AttributeError, TypeError):
        return value.item() if value.shape == () else value
    return value


def check_whole(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """Returns a whole number from `least` to `most` as an int."""
    expected = f"a whole number of {least} or more" if most == math.inf else f"a whole number from {least} to {most:,}"
    if not is_whole(value):
        raise wrong_type(name, expected, value)
    if not least <= value <= most:
        raise WorkbenchError(_must_be(name, expected, value))
    return int(value)


def check_number(name: str, value: Any, least: float = -math.inf, below: float = math.inf) -> None:
    """Refuses all but a finite number from `least` up to, but not at, `below`. False will do for 0."""
    expected = "a finite number"
    if least > -math.inf:
        expected += f" of {least} or more"
    if below < math.inf:
        expected += f" and below {below}"
    number = _as_python(value)
    if not isinstance(number, int | float) or number is True:
        raise wrong_type(name, expected, value)
    if not least <= number < below or number == -math.inf:
        raise WorkbenchError(_must_be(name, expected, value))


def check_flag(name: str, value: Any) -> None:
    """Refuses text or a container for a truth value, since "false" would count as true."""
    if isinstance(value, Collection) and getattr(value, "ndim", None) != 0:
        raise wrong_type(name, "True or False", value)


def check_choice(name: str, value: Any, known: Collection[str]) -> None:
    """Refuses all but one of the `known` names."""
    if not isinstance(value, str) or value not in known:
        raise WorkbenchError(f"Unknown {name} {value!r:.80}. {suggest(value, known)}")


def check_function(name: str, value: Any, optional: bool = False) -> None:
    """Refuses what cannot be called. If it is `optional`, None will do."""
    if not callable(value) and not (optional and value is None):
        raise wrong_type(name, "a function", value)


def check_path(name: str, value: Any) -> None:
    """Refuses what cannot name a file."""
    if not isinstance(value, str | os.PathLike) or value == "":
        raise wrong_type(name, "a path", value)


def absolute_path(name: str | os.PathLike[str]) -> str:
    """Returns a path that is the same from any folder. A link keeps its own name if only that has the suffix."""
    path = expand_home(name)
    return str(path.resolve() if path.resolve().suffix == path.suffix else path.parent.resolve() / path.name)


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expands a leading `~` as a shell does: a name such as `~draft`, which is no user's, stays as it is."""
    return Path(os.path.expanduser(path))


def check_shape(name: str, value: Any, least: int = 0) -> tuple[int, ...]:
    """Returns a shape as a tuple of ints, each `least` or more."""
    expected = f"a tuple of {'positive ' if least else ''}whole numbers, such as (16, 64)"
    if not isinstance(value, Iterable) or isinstance(value, str | set | dict) or getattr(value, "ndim", 1) != 1:
        raise wrong_type(name, expected, value)
    sizes = tuple(map(_as_python, itertools.islice(value, MAX_RANK + 1)))
    if len(sizes) > MAX_RANK or not all(is_whole(size) and size >= least for size in sizes):
        raise WorkbenchError(_must_be(name, expected, value))
    return tuple(map(int, sizes))


def check_dtype(name: str, value: Any) -> str:
    """Returns the name of a type of numbers or truth values."""
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype.kind in "OSUMm" or dtype.type is np.void:
        raise WrongType(f'{name}: {value!r:.80} is not a dtype of numbers. Write it in full, such as "float32".')
    return dtype.name
