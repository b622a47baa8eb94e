"""Turns a strategy into a plan for one step: its arguments' specs, its constraints and its compiled program."""

import collections
import dataclasses
import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from workbench.devices import runtime
from workbench.devices.hardware import Hardware
from workbench.programs import stablehlo, stages
from workbench.programs.audit import context_of, spec_of
from workbench.programs.dimensions import CONSTRAINT, Array, NamedProgram, name_dimensions
from workbench.programs.planning import traced as tracing
from workbench.programs.planning.costs import Costs, is_among_experts
from workbench.programs.planning.plan import Constraint, Plan
from workbench.programs.planning.roles import find_roles, merge_layers
from workbench.programs.planning.sites import MARK, Expression, Site
from workbench.programs.planning.strategy import JOBS, Strategy
from workbench.programs.planning.traced import TracedStep
from workbench.programs.reading.program_text import read
from workbench.programs.records import Spec
from workbench.programs.report import Report
from workbench.programs.source_lines import Blame

OpenSpec = tuple[tuple[str, ...] | None, ...]  # None leaves a dimension to the compiler


def _sharding(mesh: Mesh, spec: OpenSpec) -> NamedSharding:
    entries = (P.UNCONSTRAINED if axes is None else axes if len(axes) > 1 else next(iter(axes), None) for axes in spec)
    return NamedSharding(mesh, P(*entries))


def _padded(sharding: NamedSharding, array: Array) -> Spec:
    spec = spec_of(sharding) or ()
    return spec + ((),) * (len(array.shape) - len(spec))


def _terms(program: NamedProgram) -> dict[Array, set[int]]:
    """Returns the positions of the arguments that flow into each array element by element, outside loops."""
    terms = collections.defaultdict(set, {array: {at} for at, array in enumerate(program.arguments)})
    for each in program.operations:
        for result, operand in itertools.product(each.results, each.operands):
            if result.family == operand.family:
                terms[result] |= terms[operand]
    return terms


def _next_values(traced: TracedStep, program: NamedProgram) -> dict[int, int]:
    """Returns, for each array of the state, the position of the result that is its next value.

    An argument is state if the results have a run of its shapes, and most of it flows into them element by element.
    A program with no gradient and no cache has none, since it may be any layer, such as `x + f(x)`. A gradient is
    no next value, though weights flow into it where the loss has a penalty on them.
    """
    count = len(traced.outputs.arrays)
    pairs = {at: count + number for number, at in enumerate(traced.changed)}
    if not any(each.flops and each.is_backward or each.kind.endswith("update_slice") for each in program.operations):
        return pairs
    kinds = [(aval.shape, aval.dtype) for aval in traced.jaxpr.out_avals[:count]]
    gradients = {array for each in program.operations if each.is_backward for array in each.results}
    families = [None if array in gradients else array.family for array in program.results]
    terms = _terms(program)
    roots = traced.inputs.roots

    def flows(at: int, result: int) -> bool:
        return program.arguments[at].family == families[result]

    def reaches(at: int, result: int) -> bool:
        return at in terms[program.results[result]]

    def mostly(holds: Callable[[int, int], bool], run: dict[int, int]) -> bool:
        return sum(program.arguments[at].bytes * (1 if holds(at, run[at]) else -1) for at in run) >= 0

    choices = []
    for _, group in itertools.groupby(range(len(roots)), roots.__getitem__):
        own = list(group)
        wanted = [(traced.shapes[at].shape, traced.shapes[at].dtype) for at in own]
        runs = [dict(zip(own, range(at, count))) for at in range(count) if kinds[at : at + len(own)] == wanted]
        related = [run for run in runs if mostly(flows, run)]
        reached = [run for run in related if mostly(reaches, run)]
        choices.append(reached or related)
    for runs in sorted(choices, key=len):  # weights also flow into their average, which flows only into itself
        pairs |= next((run for run in runs if set(run.values()).isdisjoint(pairs.values())), {})
    return pairs


def _name_to_call(fn: Any, arguments: Sequence[str]) -> str:
    """Returns the step's name in its module, or else a stand-in. A wrapper such as `jax.grad(f)` only borrows one."""
    name = getattr(fn, "__name__", "")
    is_its_own = getattr(inspect.unwrap(fn), "__globals__", {}).get(name) is fn
    name = name if is_its_own else "step"
    return f"{name}_fn" if name in arguments else name


def _name_with_sites(traced: TracedStep, mesh: Mesh, paths: Sequence[str]) -> NamedProgram:
    """Names a step's dimensions. An open constraint marks each site, so that the site's names can be read off."""
    marks = {site.number: _sharding(mesh, (None,) * len(site.shape)) for site in traced.sites if not site.is_gradient}
    marked = jax.jit(traced.constrained(marks), in_shardings=NamedSharding(mesh, P()), keep_unused=True)
    with stages.compiling(stages.Staged(mesh=mesh)):
        program = name_dimensions(marked.lower(*traced.shapes).compiler_ir(), paths)
    del program.results[: len(program.results) - len(traced.jaxpr.out_avals)]  # the tokens of ordered effects
    merge_layers(program)
    return program


class Planner:
    """Plans the step `fn`, on the user's own mesh if that `is_fixed`, and otherwise on any of the same devices.

    Attributes:
      costs: Ranks the strategies.
    """

    def __init__(self, fn: Any, traced: TracedStep, names: Sequence[str], mesh: Mesh, is_fixed: bool, chip: Hardware):
        self._fn = fn
        self._traced = traced
        self._names = names
        self._paths = traced.inputs.paths(names)
        self._own_mesh = mesh if is_fixed else None
        self._chip = chip
        self._program = program = _name_with_sites(traced, mesh, self._paths)
        self._next_values = _next_values(traced, program)
        self._roles = find_roles(program, {program.arguments[at] for at in self._next_values})
        self._at_site: dict[int, Array] = {}
        self._among_experts: set[int] = set()
        makers = {array: each for each in program.operations for array in each.results}
        constrained = []
        for each in (each for each in program.operations if each.kind == CONSTRAINT):
            if numbers := re.findall(rf"{MARK}(\d+)_", stablehlo.scope_of(each.op)):
                self._at_site[int(numbers[-1])] = each.results[0]
                maker = makers.get(each.operands[0])
                if maker and is_among_experts(self._roles, maker.operands):
                    self._among_experts.add(int(numbers[-1]))
            elif is_fixed and "?" not in str(each.op.attributes["sharding"]):
                constrained.append((each.results[0], stablehlo.spec_of(each.op.results[0]), each.runs))
        given = {array: _padded(own, array) for array, own in zip(program.arguments, traced.given) if own}
        self.costs = Costs(program, self._roles, chip, given, constrained)

    def _spec_at(self, strategy: Strategy, site: Site) -> Spec | None:
        """Returns the spec of an activation. A product of weights, such as a gradient, gets no constraint."""
        array = self._at_site.get(site.number)
        if array is None or self._roles.is_weight(array) or not any(name in strategy.splits for name in array.names):
            return None
        return strategy.spec(array.names, (site.product or site).number in self._among_experts)[: len(site.shape)]

    def needs_constraints(self, strategy: Strategy) -> bool:
        """Returns False for plain data parallelism, in which nothing competes with the split of the inputs."""
        is_given = any(self._traced.given)
        is_direct = all(name.arguments and not name.is_refolded for name in self._roles.batch)
        return is_given or not is_direct or bool(strategy.axes(*set(JOBS) - {"data"}))

    def _written(self, strategy: Strategy) -> dict[Expression, OpenSpec]:
        """Returns the constraints that the user can write. A helper with several specs leaves it to its callers."""
        specs: dict[Expression, set[Any]] = collections.defaultdict(set)
        choices: dict[Site | None, list[Expression]] = collections.defaultdict(list)
        for site in self._traced.sites if self.needs_constraints(strategy) else ():
            if site.expression and not site.is_copy and site.number in self._at_site and site.expression.text:
                specs[site.expression].add(self._spec_at(strategy, site))
                choices[site.product].append(site.expression)
        written = {}
        for expressions in choices.values():
            usable = [each for each in expressions if None not in specs[each] and len(set(map(len, specs[each]))) == 1]
            if usable:
                chosen = min(usable, key=lambda each: len(specs[each]) > 1)
                written[chosen] = tuple(axes[0] if len(set(axes)) == 1 else None for axes in zip(*specs[chosen]))
        return written

    def _constraints(self, strategy: Strategy, inside_libraries: bool) -> dict[Site, OpenSpec]:
        written = self._written(strategy)
        sites = self._traced.sites
        values = {(site.expression, site.shape) for site in sites if site.expression in written and not site.is_copy}
        found = {
            site: written[site.expression]
            for site in sites
            if site.expression and (site.expression, site.shape) in values
        }
        if inside_libraries:
            products = (site for site in sites if site.expression is None)
            found |= {site: spec for site in products if (spec := self._spec_at(strategy, site))}
        return found

    def _shardings(self, strategy: Strategy, mesh: Mesh) -> tuple[list[NamedSharding], list[NamedSharding]]:
        """Returns those of the arguments' arrays, and those of the results'."""

        def placed(array: Array, shape: Any, given: NamedSharding | None) -> NamedSharding:
            if given:
                return NamedSharding(mesh, given.spec, memory_kind=given.memory_kind)
            return _sharding(mesh, strategy.stored(array)[: shape.ndim])  # a key's data has one more dimension

        traced, program = self._traced, self._program
        inputs = list(map(placed, program.arguments, traced.shapes, traced.given))
        outputs = list(map(placed, program.results, traced.jaxpr.out_avals, traced.given_results))
        for at, result in self._next_values.items():
            outputs[result] = outputs[result] if traced.given_results[result] else inputs[at]
        return inputs, outputs

    def _as_function(self, run: Any) -> Callable[..., Any]:
        """Returns the constrained step, with its own name and its arguments' names."""

        def constrained(*args: Any) -> Any:
            traced, arrays = run(args)
            return traced.outputs.with_arrays(arrays)

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        constrained.__name__ = getattr(self._fn, "__name__", "step")
        constrained.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in self._names])  # type: ignore[attr-defined]
        return constrained

    def _audit(self, step: Any, mesh: Mesh) -> Report:
        self._traced.is_reusable = True
        with stages.compiling(stages.Staged(mesh=mesh)), stages.without_xlas_advice():
            lowered = step.lower(*self._traced.inputs.with_arrays(self._traced.shapes))
            compiled = lowered.compile(stages.quick_options(runtime.target_of(mesh).platform))
        self._traced.is_reusable = False
        names = {f"arrays[{at}]": path.removesuffix(".value") for at, path in enumerate(self._paths)}
        context = dataclasses.replace(context_of(compiled, mesh, names), chip=self._chip)
        return read(compiled.as_text() or "", context).report

    def _unruled(self) -> tuple[str, ...]:
        blame = Blame(
            each.traceback for each in self._program.operations if each.flops or each in self._program.unruled
        )
        named = ((each.scope.rpartition("/")[2] or each.kind, blame(each.traceback)) for each in self._program.unruled)
        return tuple(dict.fromkeys(f"{kind} at {line}" if line else kind for kind, line in named))

    def build(self, strategy: Strategy, mesh: Mesh, inside_libraries: bool) -> Plan:
        """Returns a strategy's plan, compiled. It may also constrain the products `inside_libraries`."""
        traced = self._traced
        constraints = self._constraints(strategy, inside_libraries)
        at_sites = {site.number: _sharding(mesh, spec) for site, spec in constraints.items()}
        run = tracing.with_constraints(self._fn, traced, at_sites, self._own_mesh)
        constrained = self._as_function(run)
        inputs, outputs = self._shardings(strategy, mesh)
        in_tree, out_tree = traced.inputs.with_arrays(inputs, False), traced.outputs.with_arrays(outputs, False)
        roots = traced.inputs.roots
        donated = tuple(sorted({roots[at] for at in self._next_values}))
        step: Any
        if traced.is_plain:
            step = jax.jit(constrained, in_shardings=in_tree, out_shardings=out_tree, donate_argnums=donated)
        else:
            options = {"in_shardings": inputs, "out_shardings": outputs, "donate_argnums": tuple(self._next_values)}
            step = tracing.StepWithObjects(run, traced, **options)
        return Plan(
            mesh=mesh,
            in_shardings=in_tree,
            out_shardings=out_tree,
            step=step,
            report=self._audit(step, mesh),
            constrained=self._as_function(run),  # another function, since JAX keeps the trace of the first
            donate_argnums=donated,
            constraints=tuple(Constraint(*each) for each in sorted(self._written(strategy).items())),
            unwritten=tuple(sorted({site.where for site in constraints if not site.expression} - {""})),
            unruled=self._unruled(),
            strategy=strategy,
            function=_name_to_call(self._fn, self._names),
            arguments=tuple(self._names),
            specs=dict(zip([*self._paths, *traced.outputs.paths("result")], inputs + outputs)),
            is_plain=traced.is_plain,
        )
