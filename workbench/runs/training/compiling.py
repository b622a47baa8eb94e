"""Compiles each distinct program once in a process, and refuses what cannot fit in a device's memory."""

import collections
import hashlib
import math
import operator
import re
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from workbench.compat.private_jax import inputs_beside_the_text
from workbench.devices import runtime
from workbench.errors import WorkbenchError
from workbench.sharding.mesh import AnyMesh
from workbench.sharding.mesh_sizes import format_sizes
from workbench.units import format_bytes

KEPT = 16
MAX_CONSTANT_BYTES = 2**24  # a kept program holds on to the arrays that it closes over
_kept: collections.OrderedDict[Any, jax.stages.Compiled] = collections.OrderedDict()
_lock = threading.Lock()


def bytes_per_device(shapes: Any) -> int:
    """Returns what each device holds of a tree of shapes with shardings."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def compiled_bytes(compiled: Any) -> int:
    """Returns what a compiled function holds on each device while it runs, or 0 if the backend does not say."""
    memory = compiled.memory_analysis()
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes if memory else 0


def describe_keys(config: Any, keys: Iterable[str]) -> str:
    """Returns text such as `model.width=64, model.layers=2`, without the keys that are unset."""
    values = {key: operator.attrgetter(key)(config) for key in keys}
    return ", ".join(f"{key}={value}" for key, value in values.items() if value is not None)


def check_fits(mesh: Mesh, needs: Mapping[str, int]) -> None:
    """Raises an error that names the largest of `needs`, if together they exceed the memory of a device of `mesh`.

    Each need is a lower bound, so nothing that fits is refused.

    Args:
      mesh: Where the arrays are about to be made.
      needs: The bytes on each device of things that are held at once, by a description that names their keys.
    """
    limit = runtime.known_memory(mesh)
    needed = sum(needs.values())
    if needed > limit:
        largest = max(needs, key=needs.__getitem__)
        raise WorkbenchError(
            f"This config is predicted to need at least {format_bytes(needed)} on each device of "
            f"{format_sizes(mesh.shape)}, which has {format_bytes(limit)}. Of that, {format_bytes(needs[largest])} "
            f"is {largest}. Make that smaller, or shard it over more memory."
        )


def has_callbacks(text: str) -> bool:
    """Returns whether a lowered program calls back to Python."""
    return bool(re.search(r"custom_call @\w*callback", text))


class _InOtherTrees:
    """A program for the same arrays in other containers, such as a Flax `TrainState` around a new optimizer object."""

    def __init__(self, compiled: jax.stages.Compiled, out_tree: Any):
        self._compiled = compiled
        self._out_tree = out_tree

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiled, name)

    def __call__(self, *arguments: Any) -> Any:
        given, _ = jax.tree.unflatten(self._compiled.in_tree, jax.tree.leaves(arguments))
        return self._out_tree.unflatten(jax.tree.leaves(self._compiled(*given)))


def _identity(lowered: jax.stages.Lowered) -> tuple | None:
    """Returns all that decides what a program computes, or None if that cannot be known."""
    text = lowered.as_text()
    constants, used_arguments = inputs_beside_the_text(lowered)
    are_readable = all(getattr(x, "is_fully_addressable", True) and isinstance(x.dtype, np.dtype) for x in constants)
    if (
        has_callbacks(text)
        or not are_readable
        or sum(x.size * x.dtype.itemsize for x in constants) > MAX_CONSTANT_BYTES
    ):
        return None
    digest = hashlib.sha256(text.encode())
    for constant in constants:
        digest.update(np.asarray(constant).tobytes())
    arrays = tuple((x.shape, x.dtype) for x in jax.tree.leaves((lowered.args_info, lowered.out_info)))
    return digest.digest(), used_arguments, arrays


def compile_once(lowered: jax.stages.Lowered, mesh: AnyMesh, options: Mapping[str, Any] | None = None) -> Any:
    """Compiles `lowered`, unless an equal program has been. `options` are those that it was jitted with."""
    if (identity := _identity(lowered)) is None:
        return lowered.compile()
    key = identity, mesh, repr(options)
    with _lock:
        compiled = _kept.pop(key, None)
    compiled = compiled or lowered.compile()
    with _lock:
        _kept[key] = compiled
        while len(_kept) > KEPT:
            _kept.popitem(last=False)
    is_same = (compiled.in_tree, compiled.out_tree) == (lowered.in_tree, lowered.out_tree)
    return compiled if is_same else _InOtherTrees(compiled, lowered.out_tree)
