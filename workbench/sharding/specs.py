"""Partition specs: checking, filtering and printing them."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence, Set
from typing import Any

from jax.sharding import PartitionSpec as P

from workbench.arguments import is_array, wrong_type
from workbench.errors import WorkbenchError, suggest
from workbench.sharding.mesh import AnyMesh, as_mesh
from workbench.sharding.mesh_sizes import Sizes

Axes = tuple[str, ...]


def axes_of(entry: Any) -> Axes:
    """Returns the mesh axes in one entry of a spec, flattening nested tuples."""
    if entry is None or entry is P.UNCONSTRAINED:
        return ()
    if isinstance(entry, tuple | list):
        return tuple(axis for part in entry for axis in axes_of(part))
    return (entry,)


def entries_of(spec: Any) -> tuple[Any, ...]:
    """Returns a spec's entries. None stands for `P()`, and a bare name for `P(name)`."""
    if spec is None:
        return ()
    if isinstance(spec, str):
        return (spec,)
    if isinstance(spec, P):
        return tuple(spec.partitions)
    if not isinstance(spec, Iterable) or isinstance(spec, Mapping | Set) or is_array(spec):
        raise wrong_type("A spec", 'a PartitionSpec or a tuple of names, such as ("x", None)', spec)
    return tuple(spec)


def with_reductions(entries: Iterable[Any], spec: Any, rename: Callable[[Any], Axes]) -> P:
    """Returns a spec of `entries` that has the unreduced and reduced axes of `spec`, each replaced by `rename`."""
    if not isinstance(spec, P):
        return P(*entries)
    unreduced = {axis for name in spec.unreduced for axis in rename(name)}
    reduced = {axis for name in spec.reduced for axis in rename(name)}
    entries = tuple(entries)
    if twice := unreduced & reduced | (unreduced | reduced) & set(axes_of(entries)):
        raise WorkbenchError(f"{spec} would use the axis {min(twice)!r} twice, once as unreduced or reduced.")
    if not unreduced:  # `update` would keep the kind of reduction, which newer JAX records
        return P(*entries, reduced=reduced)
    return spec.update(partitions=entries, unreduced=unreduced, reduced=reduced)


def check_no_reductions(spec: Any, role: str) -> None:
    """Refuses a spec with unreduced or reduced axes, which says more of an array than where its blocks lie."""
    if isinstance(spec, P) and (spec.unreduced or spec.reduced):
        kind, axes = ("unreduced", spec.unreduced) if spec.unreduced else ("reduced", spec.reduced)
        raise WorkbenchError(
            f"The {role} spec is {kind} over {', '.join(sorted(map(str, axes)))}, and only a plain spec will do here. "
            f"Reshard the array first: jax.reshard(x, {P(*spec.partitions)})."
        )


def check_names(entries: Any, mesh_axes: Collection[Any] = ()) -> None:
    """Refuses entries that hold anything but names. JAX lets a mesh name its own axes by more than text."""
    for name in axes_of(entries):
        if not isinstance(name, str) and not (isinstance(name, Hashable) and name in mesh_axes):
            raise wrong_type("The name of an axis", "text, or None for no axis", name)


def axes_by_dimension(spec: Iterable[Any], rank: int) -> tuple[Axes, ...]:
    """Returns a tuple of mesh axes for each of `rank` dimensions."""
    entries = tuple(axes_of(entry) for entry in entries_of(spec))
    return entries + ((),) * (rank - len(entries))


def to_spec(dimensions: Iterable[Sequence[str]]) -> P:
    """The inverse of `axes_by_dimension`."""
    return P(*(tuple(axes) if len(axes) > 1 else axes[0] if axes else None for axes in dimensions))


def axes_size(sizes: Mapping[str, int], axes: Iterable[str]) -> int:
    """Returns how many devices lie along `axes`."""
    return math.prod(sizes[axis] for axis in axes)


def filter_spec(spec: Iterable[Any], mesh: AnyMesh | Sizes) -> P:
    """Returns `spec` without the axes that `mesh` lacks. UNCONSTRAINED entries stay, as do unreduced and reduced axes.

    Args:
      spec: A `PartitionSpec` of mesh axes.
      mesh: A mesh, or its sizes.

    Returns:
      A `PartitionSpec` of the same length.
    """
    names = as_mesh(mesh).axis_names
    entries = entries_of(spec)
    check_names(entries, names)
    kept = to_spec([axis for axis in axes_of(entry) if axis in names] for entry in entries)
    filtered = (old if old is P.UNCONSTRAINED else new for old, new in zip(entries, kept))
    return with_reductions(filtered, spec, lambda axis: (axis,) if axis in names else ())


def check_spec(spec: Iterable[Any], shape: Sequence[int], sizes: Mapping[str, int], role: str) -> tuple[Axes, ...]:
    """Returns `axes_by_dimension`, or raises an error that names the dimension and a way out."""
    check_no_reductions(spec, role)
    entries = entries_of(spec)
    check_names(entries, sizes)
    if len(entries) > len(shape):
        raise WorkbenchError(
            f"The {role} spec has {len(entries)} entries, but an array of shape {tuple(shape)} has no "
            f"dimension {len(shape)}. Remove the extra entries."
        )
    dimensions = axes_by_dimension(entries, len(shape))
    used: dict[str, int] = {}
    for dim, axes in enumerate(dimensions):
        where = f"Dimension {dim} of the {role} spec"
        if dim < len(entries) and entries[dim] is P.UNCONSTRAINED:
            raise WorkbenchError(f"{where} is UNCONSTRAINED, which is not a layout. Name its axes, or use None.")
        for axis in axes:
            if axis not in sizes:
                raise WorkbenchError(f"{where} names the axis {axis!r}, which the mesh lacks. {suggest(axis, sizes)}")
            if axis in used:
                raise WorkbenchError(f"{where} uses the axis {axis!r}, as dimension {used[axis]} does. Use it once.")
            used[axis] = dim
        if shape[dim] % (ways := axes_size(sizes, axes)):
            raise WorkbenchError(
                f"{where} splits {shape[dim]} elements {ways} ways ({'×'.join(axes)}), which does not divide. "
                f"Pad it to {-(-shape[dim] // ways) * ways}, or use fewer axes."
            )
    return dimensions
