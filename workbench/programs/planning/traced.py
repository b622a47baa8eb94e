"""A user's step as a function of arrays alone, whether it is plain JAX, Linen, NNX or Equinox."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.sharding import Mesh, NamedSharding

from workbench.arguments import is_array
from workbench.errors import WorkbenchError, WrongType
from workbench.programs.planning.sites import Body, Site
from workbench.programs.source_lines import entrance
from workbench.programs.stages import variables_in


def _is_equinox(value: Any) -> bool:
    return any(kind.__module__.startswith("equinox.") for kind in type(value).__mro__)


class Leaves:
    """A tree's arrays, apart from its other leaves. Outside Equinox's modules, a Python number is an array too."""

    def __init__(self, tree: Any):
        self._all = jax.tree.leaves(tree)
        self.structure: Any = jax.tree.structure(tree)
        is_traced = [
            is_array(leaf) or isinstance(leaf, int | float | complex) and not _is_equinox(part)
            for part in jax.tree.leaves(tree, _is_equinox)
            for leaf in jax.tree.leaves(part)
        ]
        self.positions = [at for at, traced in enumerate(is_traced) if traced]
        self.arrays = [self._all[at] for at in self.positions]
        self.has_others = len(self.arrays) < len(self._all)

    def with_arrays(self, arrays: Sequence[Any], others: bool = True) -> Any:
        """Returns the tree with other arrays. Without the `others`, None stands for each of those leaves."""
        given = dict(zip(self.positions, arrays))
        return self.structure.unflatten([given.get(at, leaf if others else None) for at, leaf in enumerate(self._all)])

    @property
    def roots(self) -> list[int]:
        """For a tuple of arguments, the position of the one that holds each array."""
        owners = [at for at, part in enumerate(self.structure.children()) for _ in range(part.num_leaves)]
        return [owners[at] for at in self.positions]

    def paths(self, roots: Sequence[str] | str) -> list[str]:
        """Returns each array's path. A tuple of arguments has a root for each."""
        paths = [path for path, _ in jax.tree.leaves_with_path(self.with_arrays(self.arrays))]
        if isinstance(roots, str):
            return [roots + jax.tree_util.keystr(paths[at]) for at in self.positions]
        return [roots[paths[at][0].idx] + jax.tree_util.keystr(paths[at][1:]) for at in self.positions]


def argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError):
        return [f"args{number}" for number in range(count)]
    try:
        bound = signature.bind(*range(count)).arguments.items()
    except TypeError as error:
        raise WrongType(f"The step cannot be called with {count} argument(s): {error}.") from None
    each = ([f"{name}{at}" for at in range(len(own))] if isinstance(own, tuple) else [name] for name, own in bound)
    return [name for names in each for name in names]


def _shape_of(array: Any, keeps_sharding: bool) -> jax.ShapeDtypeStruct:
    kind = array if isinstance(array, jax.ShapeDtypeStruct) else jax.typeof(array)
    sharding = _named(getattr(array, "sharding", None)) if keeps_sharding else None
    dtype = jax.dtypes.canonicalize_dtype(kind.dtype, True)
    return jax.ShapeDtypeStruct(kind.shape, dtype, sharding=sharding, weak_type=kind.weak_type)


def _named(sharding: Any) -> NamedSharding | None:
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


class TracedStep:
    """A step that has been traced, without its arguments' shardings unless it `keeps_shardings`.

    Attributes:
      inputs, outputs: The leaves of its arguments and of its result.
      changed: The positions of the arrays that it changes in place. Their next values follow its result's.
      is_reusable: Whether this trace stands for the step. It does while candidates are compiled, which saves time.
      given, given_results: The sharding that the user has chosen for each array, or None.
    """

    @entrance
    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], mesh: Mesh | None, keeps_shardings: bool = False):
        self.inputs = Leaves(args)
        self.shapes = [_shape_of(array, keeps_shardings) for array in self.inputs.arrays]
        self.changed: list[int] = []
        self.is_reusable = False
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh if mesh else jax.sharding.AbstractMesh((), ())):
            self.jaxpr = jax.jit(lambda *arrays: self._call(fn, arrays)).trace(*self.shapes).jaxpr
        arrays = self.inputs.arrays
        self.given = [None if isinstance(x, jax.core.Tracer) else _named(getattr(x, "sharding", None)) for x in arrays]
        self.given_results: list[NamedSharding | None] = [None] * len(self.jaxpr.out_avals)
        for call in (each for each in self.jaxpr.eqns if "in_shardings" in each.params):  # the user's own jit
            specs = dict(zip(map(id, call.invars), call.params["in_shardings"]))
            specs |= zip(map(id, call.outvars), call.params["out_shardings"])
            self.given = [own or _named(specs.get(id(x))) for own, x in zip(self.given, self.jaxpr.jaxpr.invars)]
            results = zip(self.given_results, self.jaxpr.jaxpr.outvars)
            self.given_results = [own or _named(specs.get(id(x))) for own, x in results]

    @functools.cached_property
    def _body(self) -> Body:
        return Body(self.jaxpr, [])

    @property
    def sites(self) -> list[Site]:
        return self._body.found

    def _call(self, fn: Callable[..., Any], arrays: Sequence[Any]) -> list[Any]:
        args = self.inputs.with_arrays(arrays)
        result = fn(*args)
        self.outputs = Leaves(result)
        after: list[Any] = []
        if variables_in(args):
            after = Leaves(args).arrays
            if len(after) != len(arrays):
                raise WorkbenchError("The step adds or removes variables of its arguments. Have it return those.")
            returned = set(map(id, self.outputs.arrays))
            self.changed = [at for at, new in enumerate(after) if new is not arrays[at] and id(new) not in returned]
        return [*self.outputs.arrays, *(after[at] for at in self.changed)]

    @property
    def is_plain(self) -> bool:
        """Whether `jax.jit` could take the step as it is."""
        return not (self.changed or self.inputs.has_others or self.outputs.has_others)

    def constrained(self, shardings: Mapping[int, NamedSharding]) -> Callable[..., list[Any]]:
        """Returns the function of arrays, with a constraint at each site that has a sharding."""
        return core.jaxpr_as_fun(self._body.constrained(shardings))


def with_constraints(
    fn: Callable[..., Any], first: TracedStep, shardings: Mapping[int, NamedSharding], mesh: Mesh | None
) -> Any:
    """Returns a function that takes the step's arguments, and gives its trace and its arrays. It must be traced."""

    def run(args: tuple[Any, ...]) -> tuple[TracedStep, list[Any]]:
        arrays = Leaves(args).arrays
        if any(jax.typeof(array).sharding.mesh.explicit_axes for array in arrays):
            raise WorkbenchError(
                "An argument is on a mesh with Explicit axes, and a plan's are Auto. Place the arguments with "
                "jax.device_put(args, plan.in_shardings)."
            )
        traced = first if first.is_reusable else TracedStep(fn, args, mesh)
        if [len(site.shape) for site in traced.sites] != [len(site.shape) for site in first.sites]:
            raise WorkbenchError("With these arguments the step is another program than was planned. Plan it again.")
        return traced, traced.constrained(shardings)(*arrays)

    return run


class StepWithObjects:
    """A jitted step whose arguments hold more than arrays, or are changed in place. It is called as the step is."""

    def __init__(self, run: Any, first: TracedStep, **options: Any):
        self._first = first

        def step(*arrays: Any) -> list[Any]:
            return run(first.inputs.with_arrays(arrays))[1]

        self._jitted = jax.jit(step, **options)

    def _arrays(self, args: tuple[Any, ...]) -> list[Any]:
        inputs, planned = Leaves(args), self._first.inputs
        others = (jax.tree.leaves(each.with_arrays([None] * len(each.arrays))) for each in (inputs, planned))
        if inputs.structure != planned.structure or next(others) != next(others):
            raise WorkbenchError("The arguments differ from those that were planned in more than arrays. Plan again.")
        return inputs.arrays

    def trace(self, *args: Any) -> Any:
        return self._jitted.trace(*self._arrays(args))

    def lower(self, *args: Any) -> Any:
        return self._jitted.lower(*self._arrays(args))

    def __call__(self, *args: Any) -> Any:
        first, arrays = self._first, self._arrays(args)
        results = self._jitted(*arrays)
        count = len(first.outputs.arrays)
        for at, array in zip(first.changed, results[count:]):
            arrays[at] = array
        updated = first.inputs.with_arrays(arrays)
        for old, new in zip(variables_in(args), variables_in(updated)):
            old.set_raw_value(new.get_raw_value())
        return first.outputs.with_arrays(results[:count])
