"""Any pytree of arrays as the plain nested dict in which it is stored, by the names on each leaf's path."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from workbench.arguments import is_array
from workbench.errors import WorkbenchError
from workbench.sharding.rules import leaf_name
from workbench.units import notation

Keys = tuple[str, ...]
MAX_LISTED = 20


def keys_of(path: Sequence[Any]) -> Keys:
    """Returns a pytree path as Orbax records it."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def describe_array(x: Any) -> str:
    """Returns an array's dtype and shape, such as `f32[2, 3]`."""
    return notation(x.dtype, x.shape)


def refuse_if_any(problems: Sequence[str]) -> None:
    """Raises an error that lists where a checkpoint and its target differ, if they do."""
    if problems:
        more = f"; and {len(problems) - MAX_LISTED} more" if len(problems) > MAX_LISTED else ""
        raise WorkbenchError(f"The checkpoint does not match its target: {'; '.join(problems[:MAX_LISTED])}{more}.")


def is_key(x: Any) -> bool:
    """Returns whether `x` is a typed random key, or stands for one."""
    return is_array(x) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def check_matches(saved: Any, target: Any) -> None:
    """Raises an error that names the leaves where a checkpoint's metadata and its whole target differ."""
    have, want = ({leaf_name(at): x for at, x in jax.tree.leaves_with_path(tree)} for tree in (saved, target))
    problems = [f"{name} is not in the checkpoint" for name in want if name not in have]
    problems += [f"{name} is not in the target" for name in have if name not in want]
    for name in want:
        if all(getattr(x, "shape", None) is not None for x in (have.get(name), want[name])):
            old, new = describe_array(have[name]), describe_array(want[name])
            if old != new:
                problems.append(f"{name} is {old} in the checkpoint and {new} in the target")
    refuse_if_any(problems)


def _as_plain_array(x: Any) -> Any:
    if not is_key(x):
        return x
    if isinstance(x, jax.Array):
        return jax.random.key_data(x)
    data = jax.eval_shape(jax.random.key_data, x)
    return jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=x.sharding)


def nest(leaves: Iterable[tuple[Keys, Any]]) -> dict[str, Any]:
    """Returns the dict with each array, or its shape, at its keys. Typed keys are stored as their data."""
    stored: dict[str, Any] = {}
    names: set[str] = set()
    for keys, leaf in leaves:
        if (name := ".".join(keys)) in names:  # Orbax joins them so
            raise WorkbenchError(f"Two leaves of the state would both be saved as {name!r}. Rename one.")
        names.add(name)
        if leaf.size:  # Orbax refuses an empty array
            node = stored
            for key in keys[:-1]:
                node = node.setdefault(key, {})
            node[keys[-1]] = _as_plain_array(leaf)
    return stored


def fetch(stored: dict[str, Any], keys: Keys, like: jax.ShapeDtypeStruct) -> jax.Array:
    """The inverse of `nest`, for one leaf."""
    if not like.size:
        return jnp.zeros(like.shape, like.dtype, device=like.sharding)
    node: Any = stored
    for key in keys:
        node = node[key]
    if not is_key(like):
        return node
    return jax.device_put(jax.random.wrap_key_data(node, dtype=like.dtype), like.sharding)
