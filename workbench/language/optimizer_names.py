"""Logical names for an optimizer's state, so that it is sharded like the parameters where its shapes allow."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from workbench.sharding.rules import leaf_name, match_suffix


def _names_for(shape: Sequence[int], parameter: Sequence[int], names: Sequence[Any]) -> tuple:
    """Matches dimensions by size: those of a reduced statistic, a factored one, or a history of the parameter."""
    names = (*names, *[None] * (len(parameter) - len(names)))
    if len(shape) == len(parameter):
        return tuple(name if size == whole else None for name, size, whole in zip(names, shape, parameter))
    if len(shape) > len(parameter):
        extra = len(shape) - len(parameter)
        return (*[None] * extra, *_names_for(shape[extra:], parameter, names))
    remaining = zip(parameter, names)
    return tuple(next((name for whole, name in remaining if whole == size), None) for size in shape)


def name_optimizer_state(opt_state: Any, params: Any, logical: Mapping[str, tuple]) -> dict[str, tuple]:
    """Returns names by path for each leaf whose path ends in a parameter's, and whose shape is not the same."""
    parameters = {leaf_name(path): (x.shape, logical[leaf_name(path)]) for path, x in jax.tree.leaves_with_path(params)}
    named = {}
    for path, x in jax.tree.leaves_with_path(opt_state):
        parameter = match_suffix(leaf_name(path), parameters)
        if parameter and x.shape != parameter[0]:
            named[f"opt_state/{leaf_name(path)}"] = _names_for(x.shape, *parameter)
    return named
