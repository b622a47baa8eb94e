"""Layouts: which device holds which block of each array, and why. They need shapes alone."""

import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from workbench.arguments import is_array
from workbench.errors import WorkbenchError
from workbench.sharding.mesh import AnyMesh, as_mesh, axis_positions
from workbench.sharding.mesh_sizes import Sizes, format_sizes
from workbench.sharding.rules import Fallback, Rules, leaf_name, match_suffix, read_rules, resolve
from workbench.sharding.specs import Axes, axes_by_dimension, axes_size, check_spec, to_spec
from workbench.units import format_bytes, format_count, notation


@dataclasses.dataclass(frozen=True)
class Annotations:
    """The logical axis names of a model's arrays, by path, and the rules that resolve them."""

    logical: tuple[tuple[str, tuple], ...]
    rules: Rules

    def names(self, path: str, rank: int) -> tuple | None:
        """Returns the names of the array at `path`, or of the parameter whose moment it is."""
        names = match_suffix(path, dict(self.logical))
        return names if names and len(names) <= rank else None


@dataclasses.dataclass(frozen=True)
class ArrayLayout:
    """One array on a mesh. Devices are numbered by their position in the mesh."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    dimensions: tuple[Axes, ...]
    mesh: dict[str, int]
    logical: tuple | None = None
    fallbacks: tuple[Fallback, ...] = ()

    @property
    def spec(self) -> P:
        return to_spec(self.dimensions)

    @property
    def grid(self) -> tuple[int, ...]:
        """How many blocks each dimension is cut into."""
        return tuple(axes_size(self.mesh, axes) for axes in self.dimensions)

    @property
    def shard_shape(self) -> tuple[int, ...]:
        return tuple(size // ways for size, ways in zip(self.shape, self.grid))

    @property
    def replicas(self) -> int:
        """How many devices hold each block."""
        return math.prod(self.mesh.values()) // math.prod(self.grid)

    @property
    def bytes_per_device(self) -> int:
        is_key = self.dtype.startswith("key")
        itemsize = (16 if "rbg" in self.dtype else 8) if is_key else jnp.dtype(self.dtype).itemsize
        return math.prod(self.shard_shape) * itemsize

    @property
    def blocks(self) -> np.ndarray:
        """`blocks[device]` is the index, in `grid`, of the block that the device holds."""
        columns = [axis_positions(self.mesh, axes) for axes in self.dimensions]
        return np.array(columns, int).T.reshape(math.prod(self.mesh.values()), len(self.shape))

    @property
    def notation(self) -> str:
        return notation(self.dtype, self.shape, self.dimensions)

    def __repr__(self) -> str:
        copies = f", each block on {self.replicas} devices" if self.replicas > 1 else ""
        summary = (
            f"{self.notation} on {format_sizes(self.mesh)}: {format_bytes(self.bytes_per_device)} per device{copies}"
        )
        return "\n".join([summary, *(f"  {fallback}" for fallback in self.fallbacks)])


@dataclasses.dataclass(frozen=True)
class TreeLayout:
    """The layouts of a tree's arrays."""

    leaves: tuple[ArrayLayout, ...]

    @property
    def mesh(self) -> dict[str, int]:
        return max((leaf.mesh for leaf in self.leaves), key=lambda sizes: math.prod(sizes.values()))

    @property
    def bytes_per_device(self) -> int:
        return sum(leaf.bytes_per_device for leaf in self.leaves)

    def table(self) -> Any:
        """Returns a DataFrame with one row per array."""
        import pandas as pd

        rows = [
            (leaf.name, ", ".join(map(str, leaf.logical or ())), leaf.notation, leaf.replicas, leaf.bytes_per_device)
            + ("; ".join(map(str, leaf.fallbacks)),)
            for leaf in self.leaves
        ]
        return pd.DataFrame(rows, columns=["leaf", "logical", "layout", "replicas", "bytes_per_device", "fallbacks"])

    def __repr__(self) -> str:
        arrays = format_count(len(self.leaves), "array")
        lines = [f"{arrays} on {format_sizes(self.mesh)}: {format_bytes(self.bytes_per_device)} per device"]
        for leaf in self.leaves:
            names = f" ({', '.join(map(str, leaf.logical))})" if leaf.logical else ""
            lines.append(f"  {leaf.name}{names}: {leaf.notation}, {format_bytes(leaf.bytes_per_device)}")
            lines += [f"      {fallback}" for fallback in leaf.fallbacks]
        return "\n".join(lines)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "TreeLayout":
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""

        def leaf(fields: dict[str, Any]) -> ArrayLayout:
            dimensions = map(tuple, fields["dimensions"])
            fallbacks = (Fallback(**f) for f in fields["fallbacks"])
            tuples: Any = {
                "shape": tuple(fields["shape"]),
                "dimensions": tuple(dimensions),
                "fallbacks": tuple(fallbacks),
            }
            return ArrayLayout(**fields | tuples | {"logical": fields["logical"] and tuple(fields["logical"])})

        return cls(tuple(map(leaf, data["leaves"])))


def array_layout(name: str, x: Any, names: Sequence | P | None, rules: Rules, mesh: AnyMesh | None) -> ArrayLayout:
    """Returns where `names` put `x` on `mesh`, or without a mesh, where it lies."""
    if isinstance(x, bool | int | float | complex):
        x = np.asarray(x, jnp.result_type(x))
    if not is_array(x):
        raise WorkbenchError(
            f"{name or 'The value'} is a {type(x).__name__}. A layout needs arrays or ShapeDtypeStructs."
        )
    sharding = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    named = isinstance(sharding, NamedSharding) and not sharding.mesh.empty
    if sharding is not None and not isinstance(sharding, NamedSharding) and len(sharding.device_set) > 1:
        raise WorkbenchError(f"{name or 'The array'} has a {type(sharding).__name__}. A layout needs a NamedSharding.")
    own_spec = sharding.spec if named and sharding else P()
    sizes = dict(mesh.shape if mesh else sharding.mesh.shape if named and sharding else {"device": 1})
    spec, fallbacks = resolve(own_spec if names is None else names, rules, sizes, x.shape)
    if mesh is None:  # the array lies as it lies, and the rules only explain it
        spec = own_spec
        held = axes_by_dimension(own_spec, len(x.shape))
        fallbacks = tuple(fallback for fallback in fallbacks if rules and not held[fallback.dimension])
    dimensions = check_spec(spec, x.shape, sizes, f"{name or 'array'}'s")
    return ArrayLayout(
        name, tuple(x.shape), str(x.dtype), dimensions, sizes, tuple(names) if names else None, fallbacks
    )


def _is_flax(value: Any, module: str, *kinds: str) -> bool:
    """Returns whether a value has one of Flax's classes. It cannot, unless the caller has imported Flax."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, kind) for kind in kinds))


def is_box(node: Any) -> bool:
    """Returns whether a node is an NNX variable or one of Linen's boxes."""
    return _is_flax(node, "flax.nnx", "Variable") or _is_flax(node, "flax.core.meta", "Partitioned")


def declared_names(box: Any) -> Any:
    """Returns the logical names on an NNX variable, or on one of Linen's boxes."""
    if _is_flax(box, "flax.core.meta", "Partitioned"):
        return box.names
    declared = box.get_metadata().get("out_sharding") if is_box(box) else None
    return getattr(declared, "spec", declared)


def layout(tree: Any, mesh: AnyMesh | Sizes | None = None, rules: Rules | None = None) -> ArrayLayout | TreeLayout:
    """Describes where an array, or each array of a tree, lives.

    Args:
      tree: An array, a `ShapeDtypeStruct` with a sharding, a pytree of them, an NNX module, Linen's
        variables, or a train state.
      mesh: Show instead where the arrays would live on this mesh, which may be sizes alone.
      rules: The rules for logical names. A train state carries its own.

    Returns:
      An array's blocks, bytes per device and fallbacks, or for a tree, those of its `leaves`.
    """
    if _is_flax(tree, "flax.nnx", "Module", "Optimizer"):
        tree = sys.modules["flax.nnx"].state(tree)
    annotations = getattr(tree, "annotations", None)
    if not isinstance(annotations, Annotations):
        annotations = Annotations((), ())
    target = None if mesh is None else as_mesh(mesh)
    rules = None if rules is None else read_rules(rules)
    layouts = []
    for path, x in jax.tree.leaves_with_path(tree, is_box):
        name = leaf_name(path)
        for array in jax.tree.leaves(x):
            names = declared_names(x) or annotations.names(name, len(array.shape) if is_array(array) else 0)
            layouts.append(array_layout(name, array, names, rules or annotations.rules, target))
    if not layouts:
        raise WorkbenchError("There is no array here to lay out.")
    return TreeLayout(tuple(layouts)) if layouts[0].name else layouts[0]
