"""A task's metrics, from the trees that its functions return to the values in a row of the run."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from workbench.errors import WorkbenchError
from workbench.sharding.rules import leaf_name

MAX_VALUES = 65_536  # in one step's metrics
RUN_COLUMNS = ("step", "devices", "tokens", "seconds", "eval_seconds", "time")  # the run fills these in itself
_SCALARS = ("loss", "val_loss", "grad_norm", "param_norm")  # the run reads these


class Occasional(NamedTuple):
    """A metric that only some steps take. In the others its value is zeros."""

    value: jax.Array
    is_taken: jax.Array


Metrics = dict[str, Any]  # arrays and `Occasional`s, by column


def _as_array(name: str, value: Any) -> jax.Array:
    """Returns a real array of 32 bits or more. Whole numbers keep every digit."""
    if not (isinstance(value, int | float) or hasattr(value, "dtype") and not jnp.iscomplexobj(value)):
        raise WorkbenchError(f"The metric {name!r} must be a real number or array, but it is a {type(value).__name__}.")
    is_wide = isinstance(value, int | np.integer) and not -(2**31) <= value < 2**31  # a constant that int32 lacks
    keeps_type = not is_wide and jnp.result_type(value).itemsize >= 4
    return jnp.asarray(value) if keeps_type else jnp.asarray(float(value) if is_wide else value, jnp.float32)


def _occasionally(take: Callable[[], Metrics], is_due: Any) -> Metrics:
    """Computes `take()` only in the steps for which `is_due` holds. It is traced once."""
    take = jax.jit(take)
    zeros = functools.partial(jax.tree.map, jnp.zeros_like, jax.eval_shape(take))
    return {name: Occasional(value, is_due) for name, value in jax.lax.cond(is_due, take, zeros).items()}


def _columns(tree: Any, prefix: str, is_due: Any) -> Metrics:
    """Names each leaf by its path, as in `update/layers/query`. A function stands for the tree that it returns."""
    columns: Metrics = {}
    for path, leaf in jax.tree.leaves_with_path(tree, lambda node: node is None or isinstance(node, Occasional)):
        name = "/".join(filter(None, [prefix, leaf_name(path)]))
        if callable(leaf):
            take = functools.partial(_called, leaf, name)
            found = take() if is_due is True else _occasionally(take, is_due)
        elif leaf is None and path:  # as for a parameter that is no matrix
            found = {}
        else:
            found = {name: leaf if isinstance(leaf, Occasional) else _as_array(name, leaf)}
        _add(columns, found)
    return columns


def _called(function: Callable[[], Any], name: str) -> Metrics:
    return _columns(function(), name, True)


def _add(columns: Metrics, more: Metrics) -> None:
    if repeated := sorted(columns.keys() & more.keys()):
        raise WorkbenchError(f"Two metrics are named {repeated[0]!r}. Rename one.")
    columns |= more


def _check_size(columns: Metrics) -> None:
    sizes = {name: jax.tree.leaves(value)[0].size for name, value in columns.items()}
    if (total := sum(sizes.values())) > MAX_VALUES:
        largest = max(sizes, key=sizes.__getitem__)
        raise WorkbenchError(
            f"The metrics have {total:,} values, and a step may record {MAX_VALUES:,}. "
            f"The largest is {largest!r}, with {sizes[largest]:,}. Reduce it first."
        )


def check_metrics(
    metrics: Any, required: str | None = None, taken: Collection[str] = (), is_due: Any = True
) -> Metrics:
    """Returns the columns for a dict of real arrays, of trees of them, and of functions that return either.

    Args:
      required: A name that must be among them.
      taken: Names that must not be.
      is_due: Whether this step calls the functions. It may be traced.
    """
    if not isinstance(metrics, Mapping) or required and required not in metrics:
        found = f"the names {list(metrics)}" if isinstance(metrics, Mapping) else f"a {type(metrics).__name__}"
        needed = f" with {required!r}" if required else ""
        raise WorkbenchError(f"Metrics must be a dict{needed}, not {found}.")
    columns: Metrics = {}
    for name, tree in metrics.items():
        if not isinstance(name, str) or name in (*RUN_COLUMNS, *taken):
            raise WorkbenchError(f"A metric cannot be named {name!r}. Use text that is not yet a column of the run.")
        _add(columns, _columns(tree, name, is_due))
        if name in _SCALARS and getattr(columns.get(name), "shape", None) != ():
            raise WorkbenchError(f"The metric {name!r} must be a real scalar, at every step. Give others a new name.")
    _check_size(columns)
    return columns


def is_due(done: Any, every: int) -> Any:
    """Returns whether the step that follows `done` others takes the metrics that come every so many steps."""
    return True if every == 1 else (done + 1) % every == 0


def check_occasional(take: Callable[[], Any], taken: Collection[str], is_due: Any) -> Metrics:
    """As `check_metrics`, for a function that returns the whole dict."""

    def checked() -> Metrics:
        return check_metrics(take(), taken=taken)

    return checked() if is_due is True else _occasionally(checked, is_due)


def as_row(metrics: Metrics) -> dict[str, Any]:
    """Returns a float or nested lists of floats for each metric that was taken."""
    row = {}
    for name, metric in metrics.items():
        value, is_taken = metric if isinstance(metric, Occasional) else (metric, True)
        if np.asarray(is_taken):
            row[name] = np.asarray(value, float).tolist()
    return row
