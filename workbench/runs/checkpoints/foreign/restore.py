"""Looks into any Orbax checkpoint, and restores it onto the present mesh. A target may be any part of it."""

import collections
import contextlib
import dataclasses
import difflib
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from workbench.arguments import check_path, expand_home, is_array, wrong_type
from workbench.devices import runtime
from workbench.errors import WorkbenchError, suggest
from workbench.runs.checkpoints.foreign import orbax_layouts
from workbench.runs.checkpoints.foreign.orbax_layouts import SavedLeaf, find_items, is_tree, reading
from workbench.runs.checkpoints.orbax_paths import readable
from workbench.runs.checkpoints.trees import MAX_LISTED, Keys, describe_array, is_key, keys_of, refuse_if_any
from workbench.sharding.layout import Annotations, ArrayLayout, TreeLayout, declared_names, is_box
from workbench.sharding.mesh import make_mesh
from workbench.sharding.mesh_sizes import Sizes
from workbench.sharding.rules import Rules, read_rules, resolve
from workbench.sharding.specs import axes_by_dimension, axes_of, check_names, check_spec, entries_of, filter_spec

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


@dataclasses.dataclass(frozen=True)
class _Checkpoint:
    """A step's items by name, with `SavedLeaf`s. If only one holds arrays, `root` names it."""

    folder: Path
    items: Any
    root: Keys

    @property
    def tree(self) -> Any:
        return self.items[self.root[0]] if self.root else self.items


def _open(path: str | os.PathLike[str], links: contextlib.ExitStack) -> _Checkpoint:
    """The checkpoint's arrays can be read until `links` closes."""
    check_path("path", path)
    with reading(Path(path)):
        folder = expand_home(path).resolve()
        folders = find_items(folder)
        items = {name: orbax_layouts.describe(links.enter_context(readable(item))) for name, item in folders.items()}
    if "" in items:
        return _Checkpoint(folder, items[""], ())
    trees = tuple(name for name, item in folders.items() if is_tree(item))
    return _Checkpoint(folder, items, trees if len(trees) == 1 else ())


def _by_keys(tree: Any) -> dict[Keys, Any]:
    return {keys_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _saved_layout(name: str, leaf: SavedLeaf) -> ArrayLayout:
    array = leaf.typed
    spec = ()
    sizes = {"device": 1}
    if "partition_spec" in leaf.sharding:
        spec = leaf.sharding["partition_spec"][: array.ndim]
        sizes = dict(zip(leaf.sharding["axis_names"], leaf.sharding["shape"]))
    return ArrayLayout(name, array.shape, str(array.dtype), axes_by_dimension(spec, array.ndim), sizes)


def inspect_checkpoint(path: str | os.PathLike[str]) -> TreeLayout:
    """Returns an Orbax checkpoint's arrays as they lay on the mesh that saved them. No array is read.

    Args:
      path: A step, one of its items, or a manager's folder, of which the newest whole step is taken.

    Returns:
      A layout, with `leaves` and `table()`.
    """
    with contextlib.ExitStack() as links:
        leaves = _by_keys(_open(path, links).tree)
    layouts = [_saved_layout("/".join(keys), leaf) for keys, leaf in leaves.items() if leaf.data is not None]
    if not layouts:
        raise WorkbenchError(f"{path} holds no array. wb.restore_checkpoint returns what it does hold.")
    return TreeLayout(tuple(layouts))


def _read_logical(logical: Any, saved: Mapping[Keys, SavedLeaf]) -> tuple[tuple[str, tuple], ...]:
    if logical is None:
        return ()
    if not isinstance(logical, Mapping) or not all(isinstance(tail, str) for tail in logical):
        raise wrong_type("logical", 'a mapping such as {"wi/kernel": ("embed", "mlp")}', logical)
    paths = ["/".join(form) for keys in saved for form in (keys, unboxed(keys))]
    for tail in logical:
        if not any(f"/{name}".endswith(f"/{tail}") for name in paths):
            raise WorkbenchError(f"No leaf's path ends with {tail!r}. {suggest(tail, paths)}")
    return tuple((tail, entries_of(names)) for tail, names in logical.items())


def _read_target(target: Any) -> tuple[dict[Keys, Any], list[Any]]:
    """Returns the target's leaves by path, and the logical names on the box around each."""
    leaves = _by_keys(target)
    if not leaves or (() in leaves and not is_array(target)):
        raise wrong_type("target", "a tree of arrays or ShapeDtypeStructs", target)
    boxes = jax.tree.leaves(target, is_box)
    return leaves, [declared_names(box) for box in boxes for _ in jax.tree.leaves(box)]


def _fits_jax(dtype: Any) -> bool:
    """Returns whether JAX keeps this type. By default it narrows 64 bits to 32."""
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True) == dtype


@dataclasses.dataclass(frozen=True)
class _Placement:
    """Chooses where each array goes on the present mesh."""

    mesh: Mesh
    annotations: Annotations

    def sharding(self, keys: Keys, leaf: SavedLeaf, wanted: Any, declared: Any) -> NamedSharding | None:
        """Returns a leaf's sharding, or None if it stays on the host."""
        if leaf.data is None or leaf.is_scalar or not _fits_jax(leaf.data.dtype):
            return None
        name = "/".join(keys)
        shape = wanted.shape if is_key(wanted) else leaf.typed.shape
        own = getattr(wanted, "sharding", None)
        if isinstance(own, NamedSharding) and isinstance(own.mesh, Mesh):
            runtime.check_runnable(own.mesh)
            check_spec(own.spec, shape, dict(own.mesh.shape), f"{name}'s")
            return own
        names, rules = self._names(keys, leaf, own, declared)
        spec, fallbacks = resolve(entries_of(names)[: len(shape)], rules, dict(self.mesh.shape), shape)
        for fallback in fallbacks:
            if not fallback.expected:
                warnings.warn(f"{name}: {fallback}", stacklevel=3)
        return NamedSharding(self.mesh, spec)

    def _names(self, keys: Keys, leaf: SavedLeaf, own: Any, declared: Any) -> tuple[Any, Rules]:
        """Returns the first names that a leaf has been given, and the rules for them."""
        rules = self.annotations.rules
        if isinstance(own, NamedSharding) and axes_of(entries_of(own.spec)):  # on an abstract mesh
            return filter_spec(own.spec, self.mesh), ()
        for form in (keys, unboxed(keys)):
            if names := self.annotations.names("/".join(form), leaf.typed.ndim):
                return names, rules
        if declared and (rules or any(name in self.mesh.shape for name in axes_of(entries_of(declared)))):
            return declared, rules
        return filter_spec(_saved_layout("", leaf).spec, self.mesh), ()

    def finish(self, name: str, leaf: SavedLeaf, value: Any, wanted: Any) -> Any:
        """Turns raw data into a typed key, and a number into the array that the target has in its place."""
        if is_key(wanted):
            impl = leaf.key_impl or _impl_of(wanted)
            return jax.random.wrap_key_data(value, impl=impl)
        if not is_array(wanted):
            return jax.random.wrap_key_data(value, impl=leaf.key_impl) if leaf.key_impl else value
        if is_array(value) and value.dtype == wanted.dtype:
            return value
        number = np.asarray(value).astype(wanted.dtype)
        if number.dtype.kind in "iub" and number != value:
            raise WorkbenchError(f"{name} is {value} in the checkpoint, which the target's {number.dtype} cannot hold.")
        if not _fits_jax(number.dtype):
            return number
        own = getattr(wanted, "sharding", None)
        mesh = own.mesh if isinstance(own, NamedSharding) and isinstance(own.mesh, Mesh) else self.mesh
        return jax.device_put(number, NamedSharding(mesh, jax.P()))


def _in_wanted_memory(value: Any, wanted: Any) -> Any:
    """Moves an array to the kind of memory that the target's sharding names, such as `pinned_host`."""
    kind = getattr(getattr(wanted, "sharding", None), "memory_kind", None)
    if not isinstance(value, jax.Array) or kind in (None, value.sharding.memory_kind):
        return value
    return jax.device_put(value, value.sharding.with_memory_kind(str(kind)))


def _impl_of(key: Any) -> Any:
    """Returns the generator of a key, even of one that is only a shape."""
    found = []
    jax.eval_shape(lambda traced: found.append(jax.random.key_impl(traced)), key)
    return found[0]


def restore_checkpoint(
    path: str | os.PathLike[str],
    mesh: Mesh | Sizes,
    target: Any = None,
    logical: Mapping[str, tuple] | None = None,
    rules: Rules = (),
) -> Any:
    """Restores any Orbax checkpoint onto `mesh`, whatever mesh saved it.

    By default an array keeps its saved spec, less the axes that `mesh` lacks. A dimension that then does
    not divide is replicated, with a warning.

    Args:
      path: A step, one of its items, or a manager's folder, of which the newest whole step is taken.
      mesh: The present mesh, or its sizes.
      target: A tree of arrays or `ShapeDtypeStruct`s that matches the checkpoint, or a part of it. Only that
        part is read. The result has its structure, and the named shardings that it carries.
      logical: Logical axis names by the end of a leaf's path, such as `{"wi/kernel": ("embed", "mlp")}`.
        These replace the saved specs, for parameters and their optimizer moments alike.
      rules: The rules that resolve `logical`, and the names on the target's Flax variables.

    Returns:
      The checkpoint's tree, or `target`'s, with its arrays on `mesh`. Several trees come as a dict of items.
    """
    present = mesh if isinstance(mesh, Mesh) else make_mesh(mesh)
    runtime.check_runnable(present)
    rules = read_rules(() if rules is None else rules)
    check_names(rules, present.shape)
    _check_spelling(rules, list(map(str, present.shape)))
    with contextlib.ExitStack() as links:
        return _restore(_open(path, links), present, target, logical, rules)


def _check_spelling(rules: Any, axes: list[str]) -> None:
    """Refuses a rule's axis that is nearly one of the mesh's. Rules may well name others, which the mesh lacks."""
    for name, targets in rules:
        for target in map(str, axes_of(targets)):
            unlike = [axis for axis in axes if axis not in target and target not in axis]  # unlike fsdp_transpose
            near = [axis for axis in unlike if sorted(axis) == sorted(target)]
            near += difflib.get_close_matches(target, unlike, cutoff=0.8)
            if near and target not in axes:
                raise WorkbenchError(
                    f"The rule for {name!r} names the axis {target!r}, which the mesh lacks. Did you mean {near[0]!r}?"
                )


def _restore(checkpoint: _Checkpoint, mesh: Mesh, target: Any, logical: Any, rules: Rules) -> Any:
    saved = _by_keys(checkpoint.items)
    placement = _Placement(mesh, Annotations(_read_logical(logical, saved), rules))
    if target is None:
        leaves = jax.tree.leaves(checkpoint.tree)
        wanted = declared = [None] * len(leaves)
    else:
        by_keys, declared = _read_target(target)
        leaves = pair(saved, by_keys, checkpoint.root)
        wanted = list(by_keys.values())
    paths = {leaf: keys for keys, leaf in saved.items()}
    shardings = {leaf: placement.sharding(paths[leaf], leaf, *given) for leaf, *given in zip(leaves, wanted, declared)}
    with reading(checkpoint.folder):
        values = orbax_layouts.read(shardings)
    restored = [placement.finish("/".join(paths[leaf]), leaf, values[leaf], x) for leaf, x in zip(leaves, wanted)]
    restored = list(map(_in_wanted_memory, restored, wanted))
    return jax.tree.unflatten(jax.tree.structure(checkpoint.tree if target is None else target), restored)
