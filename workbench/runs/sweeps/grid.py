"""From a grid of settings to its points, and to the share of them that this process takes."""

import dataclasses
import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench.arguments import is_whole, wrong_type
from workbench.errors import WorkbenchError
from workbench.runs.config import Config
from workbench.settings import yaml_text
from workbench.urls import hide_secrets

Grid = Mapping[str, Any] | Sequence[Mapping[str, Any]]

MAX_POINTS = 10_000
MAX_NAME = 100  # characters
NULL = "null"  # the label of None, which a table would show as NaN
SEED = "seed"
RATE = "optimizer.learning_rate"


@dataclasses.dataclass(frozen=True)
class Point:
    """`settings` has the value of each swept key as the table shows it: a number, text or the value's own label."""

    settings: dict[str, Any]
    config: Config

    @property
    def name(self) -> str:
        """The name of its directory. A checksum tells apart the names that had to be changed to make one."""
        exact = ",".join(f"{key.removeprefix('optimizer.')}={value}" for key, value in sorted(self.settings.items()))
        safe = re.sub(r"[^a-z0-9_.,=+-]", "_", exact.lower())[:MAX_NAME]
        return exact if safe == exact else f"{safe}-{hashlib.sha256(os.fsencode(exact)).hexdigest()[:6]}"


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "shape", None) != ():
        return value
    return float(str(np.float32(value))) if value.dtype == np.float32 else value.item()  # 0.01, and not 0.00999999978


def _label(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.12g}")  # so that 3 * 1e-3 and 0.003 are one point
    if isinstance(value, int | None):
        return value
    return hide_secrets(value if isinstance(value, str) else json.dumps(yaml_text.resolve(value), default=str))


def _choices(key: str, values: Any) -> list[tuple[Any, Any]]:
    """Returns the label and the value of each choice for a key."""
    if isinstance(values, Mapping):
        choices = [(hide_secrets(str(label)), _plain(value)) for label, value in values.items()]
    elif isinstance(values, list | tuple | range) or np.ndim(values) == 1:
        plain = map(_plain, itertools.islice(values, MAX_POINTS + 1))
        choices = [(_label(value), _label(value) if isinstance(value, float) else value) for value in plain]
    else:
        raise wrong_type(f"The grid's {key}", "a list of values, or a dict of them by label", values)
    if not choices:
        raise WorkbenchError(f"The grid has no value for {key}.")
    return choices


def value_at(config: Config, key: str) -> Any:
    value: Any = config.as_given()
    for name in key.split("."):
        value = value[name] if name in value else value[yaml_text.resolve(yaml_text.unquoted(name))]
    return value


def _point(config: Config, chosen: dict[str, tuple[Any, Any]]) -> Point:
    """A section's mapping comes first, so that a key within that section has the last word."""
    sections_first = sorted(chosen, key=lambda key: key.count("."))
    labels = {key: NULL if label is None else label for key, (label, _) in chosen.items()}
    try:
        own = config.override({key: chosen[key][1] for key in sections_first})
    except WorkbenchError as error:
        point = ", ".join(f"{key}={label}" for key, label in labels.items())
        raise WorkbenchError(f"The sweep's point {point} cannot be used. {error}") from None
    for key, (label, value) in chosen.items():
        if label == value:  # the label is the value as its key reads it: 1 and "1e-3" may be floats, and 010 text
            read = value_at(own, key)
            if isinstance(read, float) or isinstance(value, yaml_text.Unquoted):
                labels[key] = _label(str(value) if isinstance(read, tuple) else read)
    return Point(labels, own)


def list_points(config: Config, grid: Grid) -> list[Point]:
    """Returns every combination, once. Those that differ only in seed and rate are neighbours."""
    grids = [grid] if isinstance(grid, Mapping) else grid
    if not isinstance(grids, list | tuple) or not grids or not all(isinstance(g, Mapping) and g for g in grids):
        raise wrong_type("grid", "lists of values by key, such as {'seed': [0, 1]}, or a list of such grids", grid)
    choices = [{key: _choices(key, values) for key, values in each.items()} for each in grids]
    if (count := sum(math.prod(map(len, each.values())) for each in choices)) > MAX_POINTS:
        raise WorkbenchError(f"A sweep may have {MAX_POINTS:,} points, and this grid has {count:,} or more.")
    points: dict[str, Point] = {}
    for each in choices:
        slowest_first = sorted(each, key=lambda key: (key in (RATE, SEED), key == SEED))
        for combination in itertools.product(*(each[key] for key in slowest_first)):
            chosen = dict(zip(slowest_first, combination))
            point = _point(config, {key: chosen[key] for key in each})
            if points.setdefault(point.name, point).config != point.config:
                raise WorkbenchError(f"Two different points are both called {point.name}. Give them different labels.")
    return list(points.values())


def own_part(part: tuple[int, int] | None) -> tuple[int, int]:
    """Returns this process's number, from 0, and how many share the sweep. By default a Slurm array says so.

    The tasks of an array with irregular numbers cannot know their places, so each tries every point that is free.
    """
    if part is not None:
        if not isinstance(part, tuple | list) or len(part) != 2 or not all(map(is_whole, part)):
            raise wrong_type("part", "a pair of whole numbers, such as (0, 4)", part)
        if not 0 <= part[0] < part[1]:
            raise WorkbenchError(f"There is no part {part[0]} of {part[1]}. Parts are numbered from 0.")
        return part[0], part[1]
    array = {name: os.environ.get(f"SLURM_ARRAY_TASK_{name}") for name in ("ID", "COUNT", "MIN", "MAX", "STEP")}
    if not array["ID"] or not array["COUNT"]:
        return 0, 1
    count, first, stride = int(array["COUNT"]), int(array["MIN"] or 0), int(array["STEP"] or 1)
    last = first + (count - 1) * stride
    is_regular = int(array["MAX"] or last) == last and first <= int(array["ID"]) <= last
    return ((int(array["ID"]) - first) // stride, count) if is_regular else (0, 1)
