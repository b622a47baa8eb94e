"""The language model's train state, and the plain nested dict in which it is stored."""

import dataclasses
from typing import Any

import jax
import numpy as np

from workbench.lm.model.lora import joined
from workbench.optim.per_matrix.owned_state import with_names, with_owners
from workbench.runs.checkpoints.trees import Keys, fetch, keys_of, nest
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
      frozen: Under LoRA, the weights that are not trained. No checkpoint holds them.
    """

    step: jax.Array
    params: Any
    buffers: Any
    opt_state: Any
    key: jax.Array
    annotations: Annotations = dataclasses.field(metadata={"static": True}, repr=False)
    frozen: Any = dataclasses.field(default_factory=dict)

    @property
    def weights(self) -> Any:
        """The parameters together with any frozen weights."""
        return joined(self.params, self.frozen)


def _stored_path(path: Any, whole: bool) -> Keys | None:
    """Returns where a leaf is stored, or None for a built-in optimizer's step count, which follows from the state's.

    Its moments are stored as `mu/<parameter>` and `nu/<parameter>`, so that no checkpoint depends on how optax nests.
    """
    if path[0].name == "opt_state" and not whole:
        field = max(i for i, key in enumerate(path) if isinstance(key, jax.tree_util.GetAttrKey))
        return None if path[field].name == "count" else keys_of(path[field:])
    return keys_of(path)


def _unfrozen(state: TrainState) -> TrainState:
    return dataclasses.replace(state, frozen={})


def to_stored(state: TrainState, whole: bool) -> dict[str, Any]:
    """Returns `step`, `key`, `params` and any `buffers`, with the `whole` of `opt_state` or else `mu` and `nu`."""
    leaves = (
        (_stored_path(path, whole), leaf) for path, leaf in jax.tree.leaves_with_path(with_names(_unfrozen(state)))
    )
    return nest((keys, leaf) for keys, leaf in leaves if keys)


def from_stored(stored: dict[str, Any], like: TrainState, whole: bool, start_step: int) -> TrainState:
    """The inverse of `to_stored`, for an optimizer that began at `start_step`. It has no frozen weights."""

    def restore(path: Any, leaf: Any) -> Any:
        if keys := _stored_path(path, whole):
            return fetch(stored, keys, leaf)
        return jax.make_array_from_callback(
            (), leaf.sharding, lambda _: np.array(stored["step"]) - np.int32(start_step)
        )

    return with_owners(_unfrozen(like), jax.tree.map_with_path(restore, with_names(_unfrozen(like))))
