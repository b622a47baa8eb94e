"""`autoshard`: ranks the ways to shard a step by estimates, compiles the best few, and takes the fastest that fits."""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from workbench.arguments import check_function, check_whole, is_array
from workbench.devices import compile_only, runtime
from workbench.devices.hardware import CHIPS, chip_name, chip_of, find_hardware
from workbench.errors import WorkbenchError
from workbench.programs import stages
from workbench.programs.audit import spec_of
from workbench.programs.planning import traced as tracing
from workbench.programs.planning.costs import Estimate
from workbench.programs.planning.plan import Candidate, Plan
from workbench.programs.planning.planner import Planner
from workbench.programs.planning.sites import inner_jaxprs
from workbench.programs.planning.strategy import JOBS, Strategy
from workbench.programs.planning.traced import TracedStep
from workbench.programs.report import Report
from workbench.sharding.mesh import make_mesh, with_auto_axes
from workbench.units import format_bytes, notation

USUAL_COMPILES = 3
MAX_COMPILES = 6  # while nothing fits, or another candidate is expected to be much faster
_WORTH_COMPILING = 1.1  # times the best compiled time, up to which a corrected estimate may still win
_AS_ESTIMATED = 1.25  # times an estimate's traffic, up to which the compiled program bears it out
_AS_ESTIMATED_ON_CPU = 3.0  # which widens bfloat16, and has no reduce-scatter
_NEARLY_AS_FAST = 1.02


def _seconds(report: Report) -> float:
    """Returns a report's expected time. If a loop's length is not known, its schedule for one pass stands in."""
    seconds = report.expected_seconds or 0.0
    return sum(span.seconds * span.trips for span in report.schedule) if math.isnan(seconds) else seconds


class _Contest:
    """Compiles strategies in turn. Each compiled program corrects the estimates of those that are left."""

    def __init__(self, planner: Planner, estimates: Sequence[Estimate], place: Callable[..., Mesh], capacity: float):
        self.plans: dict[Strategy, Plan] = {}
        self._planner = planner
        self._estimates = estimates
        self._place = place
        self._capacity = capacity
        self._inside_libraries: bool | None = None  # whether constraints there have helped, once that has been tried

    def _candidates(self) -> list[Candidate]:
        """Returns the candidates that fit, the fastest first, and then the others, the closest first."""
        reports = {strategy: plan.report for strategy, plan in self.plans.items()}
        known = [(reports[each.strategy], each) for each in self._estimates if each.strategy in reports]
        slower = min((_seconds(report) / each.seconds for report, each in known if each.seconds), default=1)
        larger = min(((report.peak_bytes or 0) / max(each.peak_bytes, 1) for report, each in known), default=1)
        candidates = [Candidate(each, _seconds(report), report.peak_bytes or 0, True) for report, each in known]
        for each in (each for each in self._estimates if each.strategy not in reports):
            candidates.append(Candidate(each, each.seconds * slower, each.peak_bytes * larger, False))
        return sorted(candidates, key=self._rank)

    def _rank(self, candidate: Candidate) -> tuple[float, float, int]:
        """Of two candidates that are equally fast, the one with the more usual jobs leads."""
        unusual = sum(map(JOBS.index, candidate.estimate.strategy.jobs.values()))
        return max(candidate.peak_bytes, self._capacity), float(f"{candidate.seconds:.3e}"), unusual

    def _compile(self, estimate: Estimate) -> None:
        """Tries the constraints that the user can write. If XLA then moves too much, it tries all products too."""
        strategy = estimate.strategy
        mesh = self._place(strategy.sizes)
        self.plans[strategy] = plan = self._planner.build(strategy, mesh, bool(self._inside_libraries))
        expected = estimate.traffic * (_AS_ESTIMATED_ON_CPU if plan.report.platform == "cpu" else _AS_ESTIMATED)
        if (
            self._inside_libraries is None
            and plan.report.bytes > expected
            and self._planner.needs_constraints(strategy)
        ):
            other = self._planner.build(strategy, mesh, True)
            self._inside_libraries = _seconds(other.report) * _NEARLY_AS_FAST < _seconds(plan.report)
            self.plans[strategy] = other if self._inside_libraries else plan

    def _could_beat(self, following: Candidate, best: Candidate) -> bool:
        if following.peak_bytes > _WORTH_COMPILING * self._capacity or len(self.plans) >= MAX_COMPILES:
            return False
        if best.peak_bytes > self._capacity or following.seconds * _WORTH_COMPILING < best.seconds:
            return True
        return len(self.plans) < USUAL_COMPILES and following.seconds < _WORTH_COMPILING * best.seconds

    def run(self) -> list[Candidate]:
        """Returns all candidates, with the one that won first."""
        while True:
            ranked = self._candidates()
            best = next((each for each in ranked if each.is_compiled), None)
            left = [each for each in ranked if not each.is_compiled and (not best or self._could_beat(each, best))]
            if best and not left:
                return [best, *(each for each in ranked if each is not best)]
            tried = [set(strategy.jobs.values()) for strategy in self.plans]  # estimates err alike for the same jobs
            self._compile(min(left, key=lambda each: set(each.estimate.strategy.jobs.values()) in tried).estimate)


def _own_mesh(args: tuple[Any, ...], devices: Any, mesh: Any, hardware: str | None) -> Mesh | None:
    """Returns the mesh that is given, or that the arguments' shardings or `jax.set_mesh` name."""
    if mesh is not None:
        return with_auto_axes(mesh) if isinstance(mesh, Mesh) else make_mesh(mesh, devices, False, hardware)
    found = stages.mesh_of([getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(args)])
    ambient = jax.sharding.get_mesh()
    found = found or (None if ambient.empty or devices is not None else ambient)
    return found and with_auto_axes(found)


def _mesh_inside(jaxpr: Any) -> Mesh | None:
    """Returns the mesh of a constraint, a `shard_map` or a `jax.jit` within a step."""
    for equation in jaxpr.eqns:
        if isinstance(own := equation.params.get("mesh"), Mesh):
            return with_auto_axes(own)
        named = [equation.params.get("sharding"), *equation.params.get("in_shardings", ())]
        inner = (each for *_, each in inner_jaxprs(equation))
        if found := stages.mesh_of(named) or next(filter(None, map(_mesh_inside, inner)), None):
            return with_auto_axes(found)
    return None


def _unplaced(leaf: Any) -> Any:
    """Returns only the shape of an array that is whole on every device."""
    sharding = getattr(leaf, "sharding", None)
    if not isinstance(sharding, NamedSharding) or any(sharding.spec) or "host" in str(sharding.memory_kind):
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=leaf.weak_type)


def _traced(step: Any, args: tuple[Any, ...], names: Sequence[str], mesh: Mesh | None) -> TracedStep:
    """Traces a step, and explains the failures that come from how a plan traces it."""
    try:
        return TracedStep(step, args, mesh)
    except (TypeError, ValueError) as error:
        said = str(error).partition("\n")[0]
        if "AxisType.Auto" in said:
            advice = "A plan's axes are Auto, so write with_sharding_constraint in place of reshard or out_sharding."
            raise WorkbenchError(f"{advice} JAX said: {said}") from error
        inputs = tracing.Leaves(args)
        numbers = [path for path, leaf in zip(inputs.paths(names), inputs.arrays) if not is_array(leaf)]
        if numbers and (isinstance(error, jax.errors.JAXTypeError) or re.search("static arg|concrete value", said)):
            advice = f"A plan traces Python numbers: {', '.join(numbers)}. Bind any static one with a lambda."
            raise WorkbenchError(f"{advice} JAX said: {said}") from error
        raise


def _check_axes(traced: TracedStep, mesh: Mesh) -> None:
    for sharding in filter(None, traced.given + traced.given_results):
        if not {axis for axes in spec_of(sharding) or () for axis in axes} <= set(mesh.axis_names):
            raise WorkbenchError(
                f"The step has the spec {sharding.spec}, which a plan keeps, but the mesh's axes are "
                f"{', '.join(mesh.axis_names)}. Leave out `mesh`, or pass shapes without shardings."
            )


def _does_not_fit(plan: Plan, capacity: float) -> WorkbenchError:
    groups: collections.Counter[str] = collections.Counter()
    for array in plan.report.memory_use.at_peak:
        owner = re.split(r"[.\[]", array.name)[0]
        groups[
            owner if owner in plan.arguments else f"{notation(array.dtype, array.shape)} {array.source}".strip()
        ] += array.bytes
    largest = "; ".join(f"{format_bytes(size)} for {what}" for what, size in groups.most_common(4))
    return WorkbenchError(
        f"No sharding fits in the {format_bytes(capacity)} of each device. The closest is {plan.strategy}, which needs "
        f"{format_bytes(plan.report.peak_bytes or 0)}: {largest}. Use more devices, jax.checkpoint or a smaller batch."
    )


def autoshard(step: Any, *args: Any, devices: Any = None, mesh: Any = None, hardware: Any = None) -> Plan:
    """Finds a good sharding for `step(*args)`, and checks it by compiling it. It never runs the step.

    It tries data, fully sharded, tensor, sequence and expert parallelism, and their combinations, wherever the step's
    dimensions allow them. Shardings that the arguments already have, and constraints in the step, are kept.

    Args:
      step: A function of plain JAX, Linen, NNX or Equinox, jitted or not. An argument that it returns with new values
        is its state, and is donated.
      *args: Arrays or shapes. Any of them may be the batch.
      devices: A count or a list. By default, all of them.
      mesh: A mesh or its sizes, in place of a search for one. Its axes get their jobs whatever their names are.
      hardware: "a100", "h100", "h200" or "b200" plans for GPUs that need not exist. With any other chip, or a
        `Hardware`, the step is compiled for this machine's devices and priced with those figures.

    Returns:
      The fastest plan that fits. Print it for the specs and the constraints to write.

    Raises:
      WorkbenchError: If nothing fits. It says what comes closest, and what fills its memory.

    Example:
      >>> plan = wb.autoshard(step, state, batch, devices=32, hardware="h100")
      >>> plan.mesh, plan.report.expected_seconds
    """
    check_function("step", step)
    if isinstance(mesh, Mesh) and devices is not None:
        raise WorkbenchError("A mesh has its devices. Give `devices` or `mesh`, and not both.")
    chip = None if hardware is None else find_hardware(hardware)
    absent = hardware if isinstance(hardware, str) and chip_name(hardware) in compile_only.COMPILABLE else None
    names = tracing.argument_names(step, len(args))
    fixed = _own_mesh(args, devices, mesh, absent)
    if absent and not fixed:
        devices = check_whole("With `hardware`, devices", devices)
    if not jax.sharding.get_mesh().empty:  # every new array is then replicated, though nobody chose that
        args = jax.tree.map(_unplaced, args)
    with jax.set_mesh(None):
        traced = _traced(step, args, names, fixed)
        fixed = fixed or _mesh_inside(traced.jaxpr)
        chosen = None if fixed and devices is None else make_mesh("all=-1", devices, False, absent)
        if fixed and chosen and fixed.size != chosen.size:
            raise WorkbenchError(f"The step's shardings are on {fixed.size} devices, and `devices` is {chosen.size}.")
        first = fixed or chosen
        assert first
        _check_axes(traced, first)
        if not traced.shapes or not traced.jaxpr.out_avals:
            raise WorkbenchError("A step to plan must take some arrays, and return or change some.")
        device = runtime.target_of(first)
        capacity = chip.usable_memory if chip else runtime.known_memory(first)
        chip = chip or chip_of(device.device_kind) or CHIPS[{"cpu": "cpu", "tpu": "v5p"}.get(device.platform, "h100")]
        capacity = chip.usable_memory if capacity == math.inf else capacity
        planner = Planner(step, traced, names, first, bool(fixed), chip)
        estimates = list(planner.costs.estimates(dict(fixed.shape) if fixed else first.size))
        contest = _Contest(
            planner, estimates, lambda sizes: fixed or make_mesh(sizes, devices, False, absent), capacity
        )
        candidates = contest.run()
    plan = contest.plans[candidates[0].estimate.strategy]
    if candidates[0].peak_bytes > capacity:
        raise _does_not_fit(plan, capacity)
    return dataclasses.replace(plan, candidates=tuple(candidates), capacity=capacity)
