"""Refuses what cannot fit, before it is allocated. Each size is a lower bound, so nothing that fits is refused."""

import math
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from workbench.config.mesh_sizes import format_sizes
from workbench.devices import runtime
from workbench.errors import WorkbenchError
from workbench.units import format_bytes


def bytes_per_device(shapes: Any) -> int:
    """Returns what each device holds of a tree of shapes with shardings."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def compiled_bytes(compiled: Any) -> int:
    """Returns what a compiled function holds on each device while it runs, or 0 if the backend does not say."""
    memory = compiled.memory_analysis()
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes if memory else 0


def check_fits(mesh: Mesh, needs: Mapping[str, int]) -> None:
    """Raises an error that names the largest of `needs`, if together they exceed the memory of a device of `mesh`.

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
