"""Changes that may correct a mistake: the differences between a program and the plans that lie nearest to it.

Each proposal is one difference, such as one line's constraint or one weight in all layers. The last resort is the
fewest differences together that bring the traffic near the nearest plan's.
"""

import collections
import dataclasses
import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Literal

from jax.extend.mlir import ir

from workbench.programs import stablehlo
from workbench.programs.diagnosis.editor import Editor, Edits
from workbench.programs.diagnosis.nearest import Planning, axes_in, wanted_spec
from workbench.programs.diagnosis.sites import Site
from workbench.programs.diagnosis.sketch import Sketch, sketch
from workbench.programs.diagnosis.state import State
from workbench.programs.planning.strategy import Strategy
from workbench.programs.records import Spec
from workbench.programs.source_lines import telling_frames

MAX_GROUPS = 32  # of each kind, the largest first
MAX_MISSING = 12  # lines that are constrained one after another
LARGE = 64 * 2**20  # an array that is whole on every device is suspect from here on, even among others that are
FLOPS_PER_BYTE = 2000  # about what an H100 computes while it receives a byte
NEAR_THE_PLAN = 1.25
Kind = Literal[
    "microbatches", "constraint", "moments", "result", "moved", "replicated", "missing", "repeated", "several"
]
Input = tuple[str, tuple[int, ...], Spec]  # an argument's path, shape and spec, though the program may not read it


@dataclasses.dataclass(frozen=True)
class Proposal:
    """A change to try.

    Attributes:
      changed: For each site that the user would change, its spec now and the proposed one.
      edits: Those, and whatever follows from them, such as the specs of the results that update an argument.
      followers: The changed sites that only follow another, as a momentum does its parameter.
      parts: The proposals that it is made of, if its kind is "several".
    """

    kind: Kind
    changed: dict[Site, tuple[Spec, Spec]]
    edits: Edits
    followers: frozenset[Site] = frozenset()
    parts: tuple["Proposal", ...] = ()

    @property
    def subjects(self) -> list[Site]:
        return [site for site in self.changed if site not in self.followers]

    @property
    def is_for_memory(self) -> bool:
        """Whether memory alone may justify it."""
        return self.kind in ("moments", "result", "replicated")

    @property
    def key(self) -> Hashable:
        return frozenset(self.edits.items())


def cost(made: Sketch) -> float:
    """Returns a sketch's traffic, memory and work in one figure, in bytes."""
    return made.traffic + made.held + made.flops / FLOPS_PER_BYTE


def _grouped(sites: Iterable[Site], key: Callable[[Site], Hashable]) -> list[tuple[Site, ...]]:
    groups = collections.defaultdict(list)
    for site in sites:
        groups[key(site)].append(site)
    ranked = sorted(groups.values(), key=lambda group: -sum(site.bytes for site in group))
    return [tuple(group) for group in ranked[:MAX_GROUPS]]


def _together(parts: Sequence[Proposal]) -> Proposal:
    changed = {site: specs for part in parts for site, specs in part.changed.items()}
    edits = {site: spec for part in parts for site, spec in part.edits.items()}
    return Proposal("several", changed, edits, parts=tuple(parts)) if len(parts) != 1 else parts[0]


@dataclasses.dataclass(frozen=True)
class Subject:
    """The program under diagnosis. `on_sketch` is called for each sketch."""

    editor: Editor
    state: State
    planning: Planning
    inputs: Sequence[Input]
    on_sketch: Callable[[], None]


class Proposer:
    """Makes proposals for a program to which `fixes` have been applied.

    Attributes:
      base: The fixes, with the specs that Explicit axes imply left open, so that they follow any change.
      now: The sketch of that.
    """

    def __init__(self, subject: Subject, fixes: Edits, peak_bytes: float):
        self._subject = subject
        self._editor = editor = subject.editor
        self._state = subject.state
        self._roles = subject.planning.roles
        self._peak_bytes = peak_bytes
        self._fixed = {site for site, spec in fixes.items() if spec is not None}
        self.base: Edits = {**dict.fromkeys(editor.derived), **fixes}
        self._sketches: dict[Hashable, Sketch] = {}
        self.now = self.sketch({})
        self._constraints = editor.of_kind("constraint", "out_sharding")
        moments = set(itertools.chain(*self._state.moments.values()))
        self._arguments = [site for site in editor.arguments if site.spec and site not in moments]

    def sketch(self, edits: Edits, probed: Collection[Site] = ()) -> Sketch:
        key = frozenset(edits.items()), frozenset(probed)
        if key not in self._sketches:
            self._subject.on_sketch()
            try:
                made = sketch(self._editor.edit({**self.base, **edits}, probed=set(probed)), self._editor.sizes)
            except ir.MLIRError:
                if not edits and not probed:
                    raise
                made = Sketch(math.inf, results=self.now.results)  # Shardy refuses this change
            self._sketches[key] = made
        return self._sketches[key]

    def spec(self, site: Site) -> Spec:
        given = self.base.get(site, site.spec)
        return given or (self.now.results[site.number] if site.kind == "result" else ((),) * len(site.shape))

    def _ways(self, spec: Spec) -> int:
        return stablehlo.ways(spec, self._editor.sizes)

    def _counts(self, sites: Iterable[Site]) -> bool:
        return sum(site.bytes / self._ways(self.spec(site)) for site in sites) >= 0.01 * self._peak_bytes

    def _fits(self, site: Site, spec: Spec) -> bool:
        """Returns whether the user could write a spec for an array. A part of an axis cannot be written."""
        is_plain = len(spec) == len(site.shape) and axes_in(spec) <= set(self._editor.sizes)
        return is_plain and all(size % self._ways((axes,)) == 0 for size, axes in zip(site.shape, spec))

    @functools.cached_property
    def _plans(self) -> list[tuple[Strategy, bool]]:
        closed = [site for site in self._constraints if not site.is_partly_open]
        return self._subject.planning.nearest({site: self.spec(site) for site in self._arguments + closed})

    @property
    def _plan(self) -> Strategy:
        return self._plans[0][0]

    def _propose(self, kind: Kind, specs: dict[Site, Spec]) -> Proposal:
        """An argument takes along its moments, its next value, and a constraint that repeats its spec."""
        moments = ((site, moment) for site in specs for moment in self._state.moments.get(site, ()))
        followers = {moment: specs[site] for site, moment in moments if self.spec(moment) == self.spec(site)}
        specs = specs | followers
        updates = {self._state.updates[site]: spec for site, spec in specs.items() if site in self._state.updates}
        new_specs = {(site.array.names, self.spec(site)): specs[site] for site in specs if site.kind == "argument"}
        copies = {
            site: new_specs[likeness]
            for site in self._editor.of_kind("constraint")
            if (likeness := (site.array.names, self.spec(site))) in new_specs and self._roles.is_weight(site.array)
        }
        changed = {site: (self.spec(site), spec) for site, spec in specs.items()}
        return Proposal(kind, changed, copies | specs | updates, frozenset(followers))

    def _wanted(self, plan: Strategy, sites: Iterable[Site]) -> dict[Site, Spec]:
        wanted = {site: wanted_spec(plan, site.array, self.spec(site)) for site in sites if site not in self._fixed}
        return {site: spec for site, spec in wanted.items() if spec != self.spec(site) and self._fits(site, spec)}

    def _likeness(self, site: Site) -> Hashable:
        """The same weight in each of several layers has the same path, but for a number."""
        return re.sub(r"\d+", "", site.name), site.shape, self.spec(site)

    def _argument_changes(self, plan: Strategy) -> Iterator[Proposal]:
        """Weights that only lack an axis make one proposal, since each compile takes time."""
        wanted = self._wanted(plan, self._arguments)
        lacking: dict[Site, Spec] = {}
        for group in _grouped(wanted, self._likeness):
            specs, array, now = {site: wanted[site] for site in group}, group[0].array, self.spec(group[0])
            if self._subject.planning.unsplits_the_batch(array, now, wanted[group[0]]):
                continue
            if axes_in(wanted[group[0]]) == axes_in(now):
                yield self._propose("moved", specs)
            elif not self._roles.is_weight(array):
                yield self._propose("repeated" if any(now) else "replicated", specs)
            elif self._counts(group):
                lacking |= specs
        if lacking:
            yield self._propose("replicated", lacking)

    def _constraint_groups(self, sites: Collection[Site]) -> list[tuple[Site, ...]]:
        """The copies of a constraint in the backward pass have its traceback. One mistake may be on several lines."""
        by_call = _grouped(sites, lambda site: (tuple(telling_frames(site.traceback)), site.spec, site.shape))
        by_line = _grouped(sites, lambda site: (self._editor.blame(site.traceback), site.spec))
        return list(dict.fromkeys(by_call + by_line + _grouped(sites, lambda site: site.spec)))

    def _constraint_changes(self, plan: Strategy) -> dict[Site, Spec]:
        """A constraint on a weight may be meant to gather it, which the plan leaves to the compiler."""
        return self._wanted(plan, (site for site in self._constraints if not self._roles.is_weight(site.array)))

    def _implied_by_neighbours(self) -> Iterator[Proposal]:
        """Gives a constraint the spec that it would have if it were left out."""
        sites = [site for site in self._constraints if site not in self._fixed]
        for group in self._constraint_groups(sites):
            inferred = self.sketch({}, probed=group).probed
            options = dict.fromkeys(inferred[site.number] for site in group if site.number in inferred)
            for spec in itertools.islice(options, 2):
                if spec != group[0].spec and all(self._fits(site, spec) for site in group):
                    yield self._propose("constraint", dict.fromkeys(group, spec))

    def _missing_constraints(self, plan: Strategy, edits: Edits, is_sparing: bool) -> Iterator[Proposal]:
        """Constrains the products that lose a split. If it `is_sparing`, it looks again after each line."""
        products = [
            site
            for site in self._editor.of_kind("product")
            if site not in self._fixed and not self._roles.is_weight(site.array) and any(plan.spec(site.array.names))
        ]
        wanted = {site: plan.spec(site.array.names) for site in products}
        changed: dict[Site, tuple[Spec, Spec]] = {}
        for _ in range(MAX_MISSING if is_sparing else 1):
            left = [site for site in products if site not in changed]
            inferred = self.sketch({**edits, **{site: wanted[site] for site in changed}}, left).probed if left else {}
            now = {site: inferred.get(site.number, wanted[site]) for site in left}
            lost = [site for site in left if any(set(a) - set(b) for a, b in zip(wanted[site], now[site]))]
            if not lost:
                break
            line = self._editor.blame(lost[0].traceback)
            on_the_line = [site for site in left if self._editor.blame(site.traceback) == line]
            changed |= {site: (now[site], wanted[site]) for site in (on_the_line if is_sparing else lost + left)}
        if changed:
            yield Proposal("missing", changed, {site: wanted[site] for site in changed})

    def _moments(self) -> Iterator[Proposal]:
        """A momentum is as its parameter is, unless it is split further, as in ZeRO-1."""
        specs = {
            moment: self.spec(parameter)
            for parameter, moments in self._state.moments.items()
            for moment in moments
            if self.spec(moment) != self.spec(parameter)
            and self._ways(self.spec(moment)) <= self._ways(self.spec(parameter))
        }
        if specs:
            yield self._propose("moments", specs)

    def _split_anyhow(self, site: Site) -> Spec:
        """Returns the spec that FSDP over all axes would store an array with, whatever it is."""
        plan = dataclasses.replace(self._plan, sizes=self._editor.sizes, storing=tuple(self._editor.sizes))
        if self._roles.is_weight(site.array):
            return plan.stored(site.array)
        free = [dim for dim, name in enumerate(site.array.names) if name and not name.is_scanned]
        dims = [dim for dim in free if site.shape[dim] % plan.ways(plan.storing or ()) == 0][:1]
        return tuple(plan.axes(*plan.jobs.values()) * (dim in dims) for dim in range(len(site.shape)))

    def _large_copies(self) -> Iterator[Proposal]:
        """If no weight is split, only a large one is suspect, and none under ZeRO-1."""
        is_zero_1 = any(self._ways(self.spec(site)) > 1 for site in self._state.updates)
        whole = (site for site in self._arguments if self._ways(self.spec(site)) == 1 and site not in self._fixed)
        large = [site for site in whole if site.bytes >= LARGE and not (is_zero_1 and site in self._state.updates)]
        if specs := {site: spec for site in large if any(spec := self._split_anyhow(site))}:
            yield self._propose("replicated", specs)

    def _like_an_input(self, site: Site) -> Spec | None:
        """Returns the spec of the argument that has a result's shape, and whose path ends most like its own."""
        alike = [(path, spec) for path, shape, spec in self._subject.inputs if shape == site.shape]
        best = max(alike, key=lambda pair: len(os.path.commonprefix([pair[0][::-1], site.name[::-1]])), default=None)
        return best and best[1]

    def _results(self) -> Iterator[Proposal]:
        """A result is split as the argument that it updates, as it is computed, or else as an argument like it."""
        results = [site for site in self._editor.results if site not in self._fixed and self._counts([site])]
        inferred = self.sketch(dict.fromkeys(results)).results
        updated = {result: self.spec(argument) for argument, result in self._state.updates.items()}
        specs = {}
        for site in results:
            spec = updated.get(site, inferred[site.number])
            if not any(spec) and site not in updated:
                spec = self._like_an_input(site) or (self._split_anyhow(site) if site.bytes >= LARGE else spec)
            if self._ways(spec) > self._ways(self.now.results[site.number]) and self._fits(site, spec):
                specs[site] = spec
        if specs:
            yield self._propose("result", specs)

    def single_changes(self) -> Iterator[Proposal]:
        if reshapes := [site for site in self._editor.of_kind("reshape") if site not in self._fixed]:
            yield self._propose("microbatches", {site: self.spec(site) for site in reshapes})
        yield from self._implied_by_neighbours()
        yield from self._results()
        yield from self._moments()
        yield from self._large_copies()
        for plan in (plan for plan, is_nearest in self._plans if is_nearest):
            yield from self._argument_changes(plan)
            wanted = self._constraint_changes(plan)
            for group in self._constraint_groups(wanted):
                yield self._propose("constraint", {site: wanted[site] for site in group})
        yield from self._missing_constraints(self._plan, {}, is_sparing=True)
        yield from self._missing_constraints(self._plan, {}, is_sparing=False)
        for plan in (plan for plan, is_nearest in self._plans if not is_nearest):
            yield from self._towards_another_plan(plan)

    def _towards_another_plan(self, plan: Strategy) -> Iterator[Proposal]:
        """A plan that is farther off gives axes other jobs. That is the user's choice, unless devices repeat work."""
        for each in self._argument_changes(plan):
            if each.kind == "moved":
                yield each
            elif not self._roles.is_weight(each.subjects[0].array):
                yield dataclasses.replace(each, kind="repeated")
        for each in self._missing_constraints(plan, {}, is_sparing=False):
            yield dataclasses.replace(each, kind="repeated")

    def whole_plan(self) -> Proposal:
        """Returns all the differences from the nearest plan."""
        parts = list(self._argument_changes(self._plan))
        wanted = self._constraint_changes(self._plan)
        for group in _grouped(wanted, lambda site: (self._editor.blame(site.traceback), site.spec)):
            parts.append(self._propose("constraint", {site: wanted[site] for site in group}))
        return _together([*parts, *self._missing_constraints(self._plan, _together(parts).edits, False)])

    def fewest_changes(self) -> Proposal:
        """Returns the whole plan, less the differences without which its traffic and work stay within a quarter."""
        whole = self.whole_plan()
        planned, parts = self.sketch(whole.edits), list(whole.parts or [whole])
        for part in parts[::-1] if len(parts) > 1 else ():
            others = [other for other in parts if other is not part]
            made = self.sketch(_together(others).edits)
            if made.traffic <= NEAR_THE_PLAN * planned.traffic and made.flops <= NEAR_THE_PLAN * planned.flops:
                parts = others
        return _together(parts)
