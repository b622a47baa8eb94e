"""The train state, and the plain nested dict in which it is stored."""

import dataclasses
from typing import Any

import jax
import numpy as np

from workbench.sharding.layout import Annotations


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """Everything that the next step depends on. Its arrays have logical shapes, whatever the mesh.

    Attributes:
      step: How many steps are done.
      params: The model's parameters, as a nested dict.
      buffers: Its other variables.
      opt_state: The optax state.
      key: The data of the random key, which each step folds its number into.
      annotations: The logical names and rules behind the shardings, for `layout`.
    """

    step: jax.Array
    params: Any
    buffers: Any
    opt_state: Any
    key: jax.Array
    annotations: Annotations = dataclasses.field(metadata={"static": True}, repr=False)


def _stored_path(path: Any) -> tuple[str, ...] | None:
    """Returns where a leaf is stored, or None for an optimizer's step count, which equals the state's.

    A moment is stored as `mu/<parameter>` or `nu/<parameter>`, so that no checkpoint depends on how optax nests.
    """
    if path[0].name == "opt_state":
        field = max(i for i, key in enumerate(path) if isinstance(key, jax.tree_util.GetAttrKey))
        if path[field].name == "count":
            return None
        path = path[field:]
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def to_stored(state: TrainState) -> dict[str, Any]:
    """Returns `{"step", "key", "params", "mu", "nu"}`, and `"buffers"` if there are any."""
    stored: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        if keys := _stored_path(path):
            node = stored
            for key in keys[:-1]:
                node = node.setdefault(key, {})
            node[keys[-1]] = leaf
    return stored


def from_stored(stored: dict[str, Any], like: TrainState) -> TrainState:
    """The inverse of `to_stored`."""

    def fetch(path: Any, leaf: Any) -> Any:
        if (keys := _stored_path(path)) is None:
            return jax.make_array_from_callback((), leaf.sharding, lambda _: np.array(stored["step"]))
        node: Any = stored
        for key in keys:
            node = node[key]
        return node

    return jax.tree.map_with_path(fetch, like)
