"""Pairing the leaves of a target with those of a checkpoint, of which it may be any part."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from workbench.arguments import is_array
from workbench.errors import WorkbenchError
from workbench.runs.checkpoints.foreign.orbax_leaves import SavedLeaf
from workbench.runs.checkpoints.trees import MAX_LISTED, Keys, describe_array, is_key, refuse_if_any

_BOX_FIELDS = ("value", "raw_value")  # where NNX variables and Linen's boxes keep their array
_OPTIMIZER_KEYS = {"opt_state", "optimizer", "optimizer_state", "mu", "nu", "trace"}


def unboxed(keys: Keys) -> Keys:
    """Returns a path without the field that a box adds to it."""
    return keys[:-1] if keys and keys[-1] in _BOX_FIELDS else keys


def _has_shape(leaf: SavedLeaf, wanted: Any) -> bool:
    if leaf.data is None:
        return not is_array(wanted)
    if not is_array(wanted):
        return not isinstance(wanted, int | float | complex | str) or leaf.data.shape == ()
    return leaf.data.shape == tuple((jax.eval_shape(jax.random.key_data, wanted) if is_key(wanted) else wanted).shape)


def _has_dtype(leaf: SavedLeaf, wanted: Any) -> bool:
    if leaf.data is None or not is_array(wanted):
        return leaf.data is None or not isinstance(wanted, str)
    if is_key(wanted):
        return leaf.typed.dtype == wanted.dtype if leaf.key_impl else leaf.data.dtype == jnp.uint32
    if leaf.is_scalar or (leaf.data.shape == () and leaf.data.dtype.name in ("int64", "float64")):
        # Python's numbers have no width, and old layouts keep them as 64-bit arrays.
        return jnp.issubdtype(wanted.dtype, jnp.inexact) or not jnp.issubdtype(leaf.data.dtype, jnp.inexact)
    return leaf.data.dtype == wanted.dtype


def _difference(name: str, leaf: SavedLeaf | None, wanted: Any) -> str | None:
    if leaf is None:
        return f"{name} is not in the checkpoint"
    if _has_shape(leaf, wanted) and _has_dtype(leaf, wanted):
        return None
    old = f"a {type(leaf.value).__name__}" if leaf.data is None else describe_array(leaf.typed)
    new = describe_array(wanted) if is_array(wanted) else f"of type {type(wanted).__name__}"
    return f"{name} is {old} in the checkpoint and {new} in the target"


class _Search:
    """Looks for a target's paths under each node of a checkpoint. Either side may have boxes that the other lacks."""

    def __init__(self, saved: Mapping[Keys, SavedLeaf], paths: Sequence[Keys]):
        self._paths = paths
        self.sizes = collections.Counter(keys[:length] for keys in saved for length in range(len(keys) + 1))
        boxed = {unboxed(keys): leaf for keys, leaf in saved.items() if self.sizes[unboxed(keys)] == 1}
        self._leaves = boxed | dict(saved)

    def _find(self, keys: Keys) -> SavedLeaf | None:
        return self._leaves.get(keys) or self._leaves.get(unboxed(keys))

    def under(self, node: Keys) -> list[SavedLeaf | None]:
        return [self._find(node + keys) for keys in self._paths]

    def nodes(self) -> list[Keys]:
        """Returns the nodes that have every path. A box and its content count once."""
        whole = [node for node in self.sizes if all(self._find(node + keys) for keys in self._paths)]
        return [node for node in whole if unboxed(node) == node or unboxed(node) not in whole]

    def nearest(self, root: Keys) -> Keys:
        """Returns the node that has the most paths."""
        large = [node for node, size in self.sizes.items() if 2 * size >= len(self._paths) and not _in_optimizer(node)]
        return max([root, *large], key=lambda node: sum(map(bool, self.under(node))))


def _in_optimizer(node: Keys) -> bool:
    return not _OPTIMIZER_KEYS.isdisjoint(node)


def _choose(search: _Search, wanted: Sequence[Any], root: Keys) -> Keys | None:
    nodes = search.nodes()
    for top in (root, ()):
        if top in nodes:
            return top
    nodes = [node for node in nodes if not _in_optimizer(node)] or nodes  # moments are shaped like parameters
    fitting = [node for node in nodes if all(x and _has_shape(x, y) for x, y in zip(search.under(node), wanted))]
    if len(fitting) > 1:
        names = ["/".join(node[len(root) :] if node[: len(root)] == root else node) for node in fitting]
        raise WorkbenchError(
            f"The target matches {len(names)} parts of the checkpoint: {', '.join(names[:MAX_LISTED])}. "
            "Put it inside the keys of the one that you mean."
        )
    return next(iter(fitting or nodes), None)


def pair(saved: Mapping[Keys, SavedLeaf], target: Mapping[Keys, Any], root: Keys) -> list[SavedLeaf]:
    """Returns the saved leaf for each of the target's, or raises an error that names where they differ.

    Args:
      saved: The checkpoint's leaves, by path.
      target: The target's leaves, by path.
      root: The node of the checkpoint that is tried first.
    """
    wanted = list(target.values())
    search = _Search(saved, list(target))
    node = _choose(search, wanted, root)
    if node is None and all(keys[:1] == ("params",) for keys in target):  # Linen's key, around bare parameters
        inner = _Search(saved, [keys[1:] for keys in target])
        if (node := _choose(inner, wanted, root)) is not None:
            search = inner
    if node is None:
        node = search.nearest(root)
    found = search.under(node)
    differences = (_difference("/".join(keys), leaf, x) for (keys, x), leaf in zip(target.items(), found))
    problems = [difference for difference in differences if difference]
    if None in found:  # one of the leaves left over may be the missing one, under another name
        taken = set(found)
        left = [keys[len(node) :] for keys, leaf in saved.items() if keys[: len(node)] == node and leaf not in taken]
        problems += [f"{'/'.join(keys)} is not in the target" for keys in left]
    refuse_if_any(problems)
    return [leaf for leaf in found if leaf]
