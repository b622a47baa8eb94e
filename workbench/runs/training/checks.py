"""Checks what a task's functions return while they are traced, and hides the leaves of its state that are no arrays."""

import dataclasses
from typing import Any

import jax
import numpy as np

from workbench.errors import WorkbenchError
from workbench.sharding.rules import leaf_name
from workbench.units import format_dtype


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Constant:
    """A leaf that is no array, hidden from `jax.jit` and from checkpoints."""

    value: Any


def hide_constants(state: Any) -> Any:
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array | np.ndarray | np.generic) else _Constant(x), state)


def show_constants(state: Any) -> Any:
    """Returns a program's state as its task knows it."""

    def is_constant(node: Any) -> bool:
        return isinstance(node, _Constant)

    return jax.tree.map(lambda x: x.value if is_constant(x) else x, state, is_leaf=is_constant)


def check_same_shapes(expected: Any, found: Any, subject: str, reference: str, dtypes: bool = True) -> None:
    """Raises an error that names the first leaf in which `found`, the `subject`, differs from the `reference`."""

    def described(tree: Any) -> dict[str, str]:
        leaves = {
            leaf_name(path): x if hasattr(x, "dtype") else jax.typeof(x) for path, x in jax.tree.leaves_with_path(tree)
        }
        return {name: f"{format_dtype(x.dtype) if dtypes else ''}{list(x.shape)}" for name, x in leaves.items()}

    old, new = described(expected), described(found)
    for name in {**old, **new}:
        if old.get(name) != new.get(name):
            raise WorkbenchError(
                f"In {subject}, {name or 'the array'} is {new.get(name, 'missing')}, against "
                f"{old.get(name, 'nothing')} for {reference}. Keep every leaf's shape and dtype."
            )
    structures: list[Any] = [jax.tree.structure(tree) for tree in (expected, found)]
    if dtypes and structures[0] != structures[1]:
        raise WorkbenchError(
            f"The containers or plain values in {subject} differ from {reference}. What changes must be an array."
        )
