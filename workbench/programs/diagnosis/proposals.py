"""Changes of spec that may correct a mistake.

A mistake is a spec that is at odds with the rest of its program. So no proposal plans the program anew: it gives an
array the spec that the others imply, swaps two of its dimensions' axes, or splits what its peers split.
"""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Literal

from jax.extend.mlir import ir

from workbench.programs import stablehlo
from workbench.programs.diagnosis.editor import Editor, Edits, Site
from workbench.programs.diagnosis.roles import Roles
from workbench.programs.diagnosis.sketch import Sketch, sketch
from workbench.programs.records import Spec
from workbench.programs.source_lines import telling_frames

MAX_GROUPS = 32  # of each kind, the largest first
MAX_PLACEMENTS = 16  # of the axes that one array lacks
LARGE = 64 * 2**20  # an array that is whole on every device is suspect from here on, even among others that are
FLOPS_PER_BYTE = 2000  # about what an H100 computes while it receives a byte
Kind = Literal["constraint", "out_sharding", "result", "moments", "swapped", "replicated", "missing", "work"]


@dataclasses.dataclass(frozen=True)
class Proposal:
    """A change to try.

    Attributes:
      changed: For each site that the user would change, its spec now and the proposed one.
      edits: Those, and whatever follows from them, such as the specs of the results that update an argument.
      for_memory: Whether memory alone may justify it.
      followers: The changed sites that only follow another, as a momentum does its parameter.
    """

    kind: Kind
    changed: dict[Site, tuple[Spec, Spec]]
    edits: Edits
    for_memory: bool = False
    followers: frozenset[Site] = frozenset()

    @property
    def subjects(self) -> list[Site]:
        return [site for site in self.changed if site not in self.followers]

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


class Proposer:
    """Makes proposals for a program to which `fixes` have been applied.

    Attributes:
      base: The fixes, with the constraints that Explicit axes imply left open, so that they follow any change.
      now: The sketch of that.
    """

    def __init__(self, editor: Editor, roles: Roles, fixes: Edits, peak_bytes: float, on_sketch: Callable[[], None]):
        self.editor = editor
        self.roles = roles
        self.peak_bytes = peak_bytes
        self.fixes = fixes
        self._on_sketch = on_sketch
        self.implied = editor.of_kind("implied")
        self.base: Edits = {**dict.fromkeys(self.implied + editor.results * bool(self.implied)), **fixes}
        self._sketches: dict[Hashable, Sketch] = {}
        self.now = self.sketch({})

    def sketch(self, edits: Edits, probed: Collection[Site] = ()) -> Sketch:
        key = frozenset(edits.items()), frozenset(probed)
        if key not in self._sketches:
            self._on_sketch()
            try:
                made = sketch(self.editor.edit({**self.base, **edits}, probed=set(probed)), self.editor.sizes)
            except ir.MLIRError:
                if not edits and not probed:
                    raise
                made = Sketch(math.inf, results=self.now.results)  # Shardy refuses this change
            self._sketches[key] = made
        return self._sketches[key]

    def spec(self, site: Site) -> Spec:
        given = self.fixes.get(site, site.spec)
        return given or (self.now.results[site.number] if site.kind == "result" else ((),) * len(site.shape))

    def ways(self, spec: Spec) -> int:
        return stablehlo.ways(spec, self.editor.sizes)

    def _held(self, sites: Iterable[Site]) -> float:
        return sum(site.bytes / self.ways(self.spec(site)) for site in sites)

    def _fits(self, site: Site, spec: Spec) -> bool:
        is_plain = all(axis in self.editor.sizes for axes in spec for axis in axes)
        return is_plain and all(size % self.ways((axes,)) == 0 for size, axes in zip(site.shape, spec))

    def _propose(self, kind: Kind, specs: dict[Site, Spec], for_memory: bool = False) -> Proposal:
        updates = {self.roles.updates[site]: spec for site, spec in specs.items() if site in self.roles.updates}
        changed = {site: (self.spec(site), spec) for site, spec in specs.items()}
        followers = frozenset(moment for site in specs for moment in self.roles.moments.get(site, ()))
        new_specs = {
            (site.shape, site.dtype, self.spec(site)): specs[site] for site in specs if site.kind == "argument"
        }
        copies = {  # a constraint that repeats an argument's spec, as on its gradient, was probably made from it
            site: new_specs[likeness]
            for site in self.editor.of_kind("constraint")
            if (likeness := (site.shape, site.dtype, self.spec(site))) in new_specs
        }
        return Proposal(kind, changed, copies | specs | updates, for_memory, followers)

    def all(self) -> Iterator[Proposal]:
        yield from self._constraints()
        yield from self._results()
        yield from self._moments()
        yield from self._swapped()
        yield from self._replicated_weights()
        yield from self._missing_constraints()
        yield from self._replicated_work()

    def _constraints(self) -> Iterator[Proposal]:
        """The copies of a constraint in the backward pass have its traceback. One mistake may be on several lines."""
        sites = [site for site in self.editor.of_kind("constraint") if site not in self.fixes]
        by_call = _grouped(sites, lambda site: (tuple(telling_frames(site.traceback)), site.spec, site.shape))
        by_line = _grouped(sites, lambda site: (self.editor.blame(site.traceback), site.spec))
        for group in dict.fromkeys(by_call + by_line + _grouped(sites, lambda site: site.spec)):
            inferred = self.sketch({}, probed=group).probed
            options = dict.fromkeys(inferred[site.number] for site in group if site.number in inferred)
            for spec in itertools.islice(options, 2):
                if spec != group[0].spec and all(self._fits(site, spec) for site in group):
                    yield self._propose("constraint", dict.fromkeys(group, spec))

    def out_sharding(self) -> Proposal | None:
        """Under Explicit axes, blames the first spec that differs from what its operands give."""
        inferred = self.sketch({}, probed=self.implied)
        open_sites = [site for site in self.implied + self.editor.results if site not in self.fixes]
        for site in open_sites:
            spec = inferred.results[site.number] if site.kind == "result" else inferred.probed.get(site.number)
            is_chosen = site.kind == "result" or site.name.endswith(("dot_general", "gather", "reshape", "scatter-add"))
            if is_chosen and spec and site.spec and self.ways(spec) >= self.ways(site.spec) and spec != site.spec:
                kind: Kind = "result" if site.kind == "result" else "out_sharding"
                return Proposal(kind, {site: (site.spec, spec)}, {site: spec}, for_memory=True)
        return None

    def _results(self) -> Iterator[Proposal]:
        results = [site for site in self.editor.results if site not in self.fixes]
        inferred = self.sketch(dict.fromkeys(results)).results
        wanted = {site: inferred[site.number] for site in results}
        wanted |= {result: self.spec(argument) for argument, result in self.roles.updates.items() if result in wanted}
        now = {site: self.now.results[site.number] for site in results}
        split_more = {
            site: spec
            for site, spec in wanted.items()
            if self.ways(spec) > self.ways(now[site]) and self._fits(site, spec) and self._counts([site])
        }
        if split_more:
            yield self._propose("result", split_more, for_memory=True)
        whole_shapes = {site.shape for site in self.editor.arguments if self.ways(self.spec(site)) == 1}
        whole = [site for site in results if self.ways(wanted[site]) == 1 and site.shape not in whole_shapes]
        groups = _grouped((site for site in whole if site.bytes >= LARGE), self._likeness)
        yield from self._split_further("result", groups, list(self.editor.sizes))

    def _counts(self, sites: Iterable[Site]) -> bool:
        return self._held(sites) >= 0.01 * self.peak_bytes

    def _moments(self) -> Iterator[Proposal]:
        """A momentum is as its parameter is, unless it is split further, as in ZeRO-1."""
        specs = {
            moment: self.spec(parameter)
            for parameter, moments in self.roles.moments.items()
            for moment in moments
            if self.spec(moment) != self.spec(parameter)
            and self.ways(self.spec(moment)) <= self.ways(self.spec(parameter))
        }
        if specs:
            yield self._propose("moments", specs, for_memory=True)

    def _likeness(self, site: Site) -> Hashable:
        """The same weight in each of several layers has the same path, but for a number."""
        return re.sub(r"\d+", "", site.name), site.shape, self.spec(site)

    def _argument_groups(self, sites: Iterable[Site]) -> list[tuple[Site, ...]]:
        moments = set(itertools.chain(*self.roles.moments.values()))
        return _grouped((site for site in sites if site not in moments and site not in self.fixes), self._likeness)

    def _with_moments(self, group: Sequence[Site]) -> list[Site]:
        moments = (moment for site in group for moment in self.roles.moments.get(site, ()))
        return [*group, *(moment for moment in moments if self.spec(moment) == self.spec(group[0]))]

    def _swapped(self) -> Iterator[Proposal]:
        groups = self._argument_groups(site for site in self.editor.arguments if self.ways(self.spec(site)) > 1)
        singles = [(site,) for group in groups if len(group) > 1 for site in group][:MAX_GROUPS]
        for group in groups + singles:
            spec = self.spec(group[0])
            for first, second in itertools.combinations(range(len(spec)), 2):
                swapped = tuple(spec[{first: second, second: first}.get(dim, dim)] for dim in range(len(spec)))
                if swapped != spec and self._fits(group[0], swapped):
                    yield self._propose("swapped", dict.fromkeys(self._with_moments(group), swapped))

    def _best_split(self, sites: Sequence[Site], spec: Spec, axes: Iterable[str]) -> Spec:
        """Adds those of `axes` that `spec` lacks, and that fit, where they cost least. Ties go to long dimensions."""
        missing = [axis for axis in axes if self.editor.sizes[axis] > 1 and not any(axis in used for used in spec)]
        dims = sorted(range(len(spec)), key=lambda dim: -sites[0].shape[dim] // self.ways((spec[dim],)))
        options = [
            tuple(used + tuple(axis for axis, at in zip(missing, places) if at == dim) for dim, used in enumerate(spec))
            for places in itertools.product([*dims, None], repeat=len(missing))
        ]
        fitting = [option for option in options if self._fits(sites[0], option)]
        most = max(map(self.ways, fitting), default=1)
        finest = [option for option in fitting if self.ways(option) == most][:MAX_PLACEMENTS]
        if len(finest) < 2:
            return next(iter(finest), spec)
        proposals = [self._propose("work", dict.fromkeys(sites, option)) for option in finest]
        costs = [cost(self.sketch(proposal.edits)) for proposal in proposals]
        return finest[costs.index(min(costs))]

    def _split_further(self, kind: Kind, groups: Iterable[Sequence[Site]], axes: Sequence[str]) -> Iterator[Proposal]:
        """Yields one proposal for all the groups, since each compile takes time."""
        specs: dict[Site, Spec] = {}
        for sites in map(self._with_moments, groups):
            now = self.spec(sites[0])
            if self._counts(sites) and (spec := self._best_split(sites, now, axes)) != now:
                specs |= dict.fromkeys(sites, spec)
        if specs:
            yield self._propose(kind, specs, for_memory=True)

    def _replicated_weights(self) -> Iterator[Proposal]:
        """A weight should be split along the axes that split other weights. If none do, only a large one is suspect."""
        weights = [*self.roles.moments, *self.roles.gathered]
        used = {axis for site in weights if self.ways(self.spec(site)) > 1 for axes in self.spec(site) for axis in axes}
        whole = [site for site in self.editor.arguments if self.ways(self.spec(site)) == 1]
        if used:
            groups = self._argument_groups(dict.fromkeys(weights + whole))
            yield from self._split_further("replicated", groups, [axis for axis in self.editor.sizes if axis in used])
            return
        is_zero_1 = any(self.ways(self.spec(site)) > 1 for site in self.roles.updates)
        large = [site for site in whole if site.bytes >= LARGE and not (is_zero_1 and site in self.roles.updates)]
        yield from self._split_further("replicated", self._argument_groups(large), list(self.editor.sizes))

    def _missing_constraints(self) -> Iterator[Proposal]:
        """Where a product has lost the split of the batch that it is computed from, gives that back."""
        inputs = (site for site in self.editor.arguments if site not in self.roles.updates)
        batches = {(site.shape[0], self.spec(site)[0]) for site in inputs if site.shape and self.spec(site)[0]}
        products = [site for site in self.editor.of_kind("product") if site not in self.fixes]
        if not batches or not products or self.implied:
            return
        inferred = self.sketch({}, probed=products).probed
        for rows, axes in batches:
            changed = {
                site: (now, (axes, *(tuple(axis for axis in used if axis not in axes) for used in now[1:])))
                for site in products
                if site.shape[:1] == (rows,) and (now := inferred.get(site.number)) and not now[0]
            }
            if changed:
                yield Proposal("missing", changed, {site: spec for site, (_, spec) in changed.items()})

    def _replicated_work(self) -> Iterator[Proposal]:
        """Where devices repeat one another's products, splits an argument that is no state, or a product."""
        if self.now.repeated_flops < 0.2 * self.now.flops:
            return
        inputs = self._argument_groups(site for site in self.editor.arguments if site not in self.roles.updates)
        products = _grouped(self.editor.of_kind("product"), lambda site: (site.traceback, site.shape))
        inferred = self.sketch({}, probed=self.editor.of_kind("product")).probed
        for group in inputs + products:
            now = inferred.get(group[0].number) if group[0].kind == "product" else self.spec(group[0])
            if now and self._fits(group[0], now) and (spec := self._best_split(group, now, self.editor.sizes)) != now:
                changed = dict.fromkeys(group, (now, spec))
                yield Proposal("work", changed, dict.fromkeys(group, spec))
