"""Logical axis names, and the rules that resolve them to mesh axes."""

import contextlib
import contextvars
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from workbench.arguments import check_shape, is_array, wrong_type
from workbench.devices import runtime
from workbench.errors import WorkbenchError, suggest
from workbench.programs.source_lines import helper
from workbench.sharding.mesh import AnyMesh, as_mesh
from workbench.sharding.mesh_sizes import Sizes
from workbench.sharding.specs import Axes, axes_of, axes_size, check_names, entries_of, to_spec, with_reductions

Rules = Sequence[tuple[str, Any]]


@dataclasses.dataclass(frozen=True)
class Fallback:
    """A dimension that stays replicated. It is `expected` if the mesh merely lacks the rule's axes."""

    dimension: int
    name: str
    reason: str
    expected: bool = False

    def __str__(self) -> str:
        return f"dimension {self.dimension} ({self.name}) is replicated: {self.reason}"


def read_rules(rules: Any) -> list[tuple[str, Any]]:
    """Returns the `(name, axes)` pairs of a mapping or of a list of pairs."""
    expected = '(name, axes) pairs, such as [("embed", "fsdp")]'
    if not isinstance(rules, Iterable) or isinstance(rules, str) or is_array(rules):
        raise wrong_type("rules", expected, rules)
    pairs = list(rules.items() if isinstance(rules, Mapping) else rules)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise wrong_type("rules", expected, rules)
    return pairs


def resolve(
    names: Iterable[Any], rules: Rules, sizes: Mapping[str, int], shape: Sequence[int] | None = None
) -> tuple[P, tuple[Fallback, ...]]:
    """Returns the spec for logical `names`, and the reason for each dimension that stays replicated."""
    given = names
    names = entries_of(given)
    if shape is not None and len(names) > len(shape):
        raise WorkbenchError(f"{names} has {len(names)} entries for the shape {tuple(shape)}. Give one per dimension.")
    rules = read_rules(rules)
    check_names((names, rules), sizes)
    known = [name for name, _ in rules]
    rules += [(axis, axis) for axis in sizes if axis not in known]  # a mesh axis stands for itself
    parts = [(dim, name) for dim, entry in enumerate(names) for name in axes_of(entry)]
    chosen: dict[tuple[int, str], Axes] = {}
    refused: dict[tuple[int, str], Fallback] = {}
    blocked: dict[tuple[int, str], set[str]] = {}  # the axes of the last rule that found one of them taken
    for name, target in rules:
        wanted = axes_of(target)
        axes = tuple(axis for axis in wanted if axis in sizes)
        for part in parts:
            if part[1] != name or part in chosen:
                continue
            dim = part[0]
            taken = [(axis, other) for other, held in chosen.items() for axis in held if axis in axes]
            ways = axes_size(sizes, axes + axes_of([held for other, held in chosen.items() if other[0] == dim]))
            if wanted and not axes:
                if set(wanted) < blocked.get(part, set()):  # that rule only added an axis to this one
                    refused.pop(part)
                refused.setdefault(part, Fallback(dim, name, f"the mesh has no axis {' or '.join(wanted)}", True))
            elif taken:
                blocked[part] = set(wanted)
                axis, (other_dim, other_name) = taken[0]
                refused[part] = Fallback(dim, name, f"the axis {axis} is taken by dimension {other_dim} ({other_name})")
            elif shape is not None and shape[dim] % ways:
                refused[part] = Fallback(dim, name, f"{shape[dim]} does not divide by {'×'.join(axes)}={ways}")
            else:
                chosen[part] = axes
    fallbacks = tuple(
        refused.get(part) or Fallback(*part, f"no rule has this name. {suggest(part[1], known or sizes)}")
        for part in parts
        if part not in chosen
    )
    spec = to_spec(axes_of([chosen.get(part) for part in parts if part[0] == dim]) for dim in range(len(names)))
    entries = (old if old is P.UNCONSTRAINED else new for old, new in zip(names, spec))
    return with_reductions(entries, given, lambda name: _first_axes(name, rules, sizes)), fallbacks


def _first_axes(name: Any, rules: Rules, sizes: Mapping[str, int]) -> Axes:
    """Returns the axes of the first rule for `name` that the mesh can follow."""
    for target in (axes_of(target) for known, target in rules if known == name):
        axes = tuple(axis for axis in target if axis in sizes)
        if axes or not target:
            return axes
    return ()


def _has_unknown_size(shape: Any) -> bool:
    return isinstance(shape, tuple | list) and any(size is None or jax.export.is_symbolic_dim(size) for size in shape)


def resolve_spec(spec: Iterable[Any], rules: Rules, mesh: AnyMesh | Sizes, shape: Sequence[int] | None = None) -> P:
    """Resolves logical axis names to a `PartitionSpec`.

    Rules are tried in order, as in Linen and MaxText, and the first that can be used wins. A rule cannot
    be used if the mesh has none of its axes, if an earlier rule took one of them, or if they do not
    divide the dimension. A dimension without a usable rule is replicated, with a warning unless the
    mesh merely lacks the axes.

    Args:
      spec: A logical name, or None, for each dimension. A `PartitionSpec`'s unreduced and reduced names are
        resolved too.
      rules: `(name, axes)` pairs, where `axes` is a mesh axis, a tuple of them, or None.
      mesh: A mesh, or its sizes.
      shape: The array's shape, to check that the axes divide it.

    Returns:
      A `PartitionSpec` with an entry for each of `spec`'s.

    Example:
      >>> wb.resolve_spec(("embed", "mlp"), [("embed", "fsdp"), ("mlp", None)], "fsdp=8")
      P('fsdp', None)
    """
    if shape is not None and not _has_unknown_size(shape):
        shape = check_shape("shape", shape)
    resolved, fallbacks = resolve(spec, rules, dict(as_mesh(mesh).shape), shape)
    for fallback in fallbacks:
        if not fallback.expected:
            warnings.warn(str(fallback), stacklevel=2)
    return resolved


class _Active(NamedTuple):
    """`whole_mesh` is the run's, which knows its devices. `mesh` is that, or what a `shard_map` has left of it."""

    mesh: AnyMesh
    rules: Rules
    whole_mesh: AnyMesh


_active: contextvars.ContextVar[_Active | None] = contextvars.ContextVar("rules", default=None)


@contextlib.contextmanager
def use_rules(mesh: AnyMesh, rules: Rules) -> Iterator[None]:
    """Makes `constrain` resolve names on `mesh`, which has Auto axes, while a model is traced.

    Within a `shard_map` over some of the run's axes, `mesh` is JAX's present abstract mesh.
    """
    outer = _active.get()
    token = _active.set(_Active(mesh, rules, outer.whole_mesh if outer and mesh.manual_axes else mesh))
    try:
        yield
    finally:
        _active.reset(token)


def active_mesh() -> AnyMesh | None:
    """Returns the mesh of the run whose model is being traced, or None outside a run."""
    active = _active.get()
    return active.mesh if active else None


def active_rules() -> Rules:
    active = _active.get()
    return active.rules if active else ()


def active_device() -> Any:
    """Returns the device that the model is being traced for."""
    active = _active.get()
    return runtime.target_of(active.whole_mesh if active else None)


def active_spec(shape: Sequence[int] | None, *names: str | Axes | None) -> P:
    """Returns the spec that the run's rules give an array with these logical names."""
    active = _active.get()
    return resolve(names, active.rules, dict(active.mesh.shape), shape)[0] if active else P()


def per_device(function: Callable[..., Any], in_specs: Any, out_specs: Any, check_vma: bool = True) -> Any:
    """Returns `function` as a `shard_map` over all of the run's axes that are not yet manual."""
    if (mesh := active_mesh()) is None:
        return function
    axes = set(mesh.axis_names) - set(mesh.manual_axes)
    if not axes:
        return function
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=axes, check_vma=check_vma
    )


@helper
def constrain(x: jax.Array, *names: str | Axes | None) -> jax.Array:
    """Shards an activation by logical names, with the run's mesh and rules. Outside a run, returns `x`.

    Args:
      x: An array inside a model's or a task's step.
      *names: For each dimension, a logical name, a tuple of several, or None.

    Returns:
      `x`, with that sharding.

    Example:
      >>> hidden = wb.constrain(x @ weight, "batch", None, "mlp")
    """
    check_names(names)
    if any(isinstance(name, tuple | list) and None in name for name in names):
        raise WorkbenchError('Give constrain a name for each dimension, not a tuple: wb.constrain(x, "batch", None).')
    if (mesh := active_mesh()) is None:
        return x
    if not is_array(x):
        raise wrong_type("constrain's x", "an array", x)
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, active_spec(x.shape, *names)))


def leaf_name(path: Sequence[Any]) -> str:
    """Returns a pytree path as `layers/attention/query`, without the `value` that NNX variables add."""
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def match_suffix(name: str, table: Mapping[str, Any]) -> Any:
    """Returns the entry for the longest tail of the path `name`. This gives a moment its parameter's entry."""
    parts = name.split("/")
    return next((table[tail] for i in range(len(parts)) if (tail := "/".join(parts[i:])) in table), None)
