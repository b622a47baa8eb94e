"""The planner's strategies that lie nearest to how a program is sharded, and the spec that each wants for an array."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

from workbench.devices.hardware import Hardware
from workbench.programs.diagnosis.editor import Editor
from workbench.programs.diagnosis.sites import Site
from workbench.programs.diagnosis.state import State
from workbench.programs.dimensions import Array, Name
from workbench.programs.planning.costs import Costs
from workbench.programs.planning.roles import find_roles
from workbench.programs.planning.strategy import Strategy
from workbench.programs.records import Spec

MAX_PLANS = 3
_OMISSION = 0.75  # of the weight of an axis in another place. Where an axis is put says more than where it is left out


def axes_in(spec: Spec) -> set[str]:
    return {axis for axes in spec for axis in axes}


def _is_scanned(name: Name | None) -> bool:
    return bool(name and name.is_scanned)


def wanted_spec(strategy: Strategy, array: Array, now: Spec) -> Spec:
    """Returns the spec nearest to `now` that agrees with a strategy. Any axis that it has no use for stays in place."""
    is_weight = strategy.roles.is_weight(array)
    working = strategy.spec(array.names, among_experts=is_weight)
    is_in_place = all(set(needed) <= set(axes) for needed, axes in zip(working, now))
    is_in_place &= not any(axes and _is_scanned(name) for name, axes in zip(array.names, now))
    if is_weight:
        stored = strategy.stored(array)
        is_sound = is_in_place and axes_in(stored) <= axes_in(now)
        return now if is_sound or strategy.ways(*stored) < strategy.ways(*now) else stored
    if is_in_place:
        return now
    kept = ((() if _is_scanned(name) else axes) for name, axes in zip(array.names, now))
    spec = tuple(needed + tuple(a for a in axes if a not in axes_in(working)) for needed, axes in zip(working, kept))
    return spec if all(size % strategy.ways(axes) == 0 for size, axes in zip(array.shape, spec)) else working


class Planning:
    """Plans for the user's mesh. An axis's job is told by where the program puts it, and otherwise by the time."""

    def __init__(self, editor: Editor, state: State, chip: Hardware):
        self._editor = editor
        self._chip = chip
        self.roles = find_roles(editor.program, {site.array for site in state.updates})

    @functools.cached_property
    def _costs(self) -> Costs:
        return Costs(self._editor.program, self.roles, self._chip, {})

    def _tensor_names(self, axes: tuple[str, ...], placed: Sequence[tuple[Array, Spec]]) -> tuple[Name, ...]:
        """Returns the names of weights on which the program puts `axes` most often. No two of them share a weight."""
        votes = collections.Counter(
            name
            for array, spec in placed
            for name, own in zip(array.names, spec)
            if name and name in self.roles.weights and set(own) & set(axes)
        )
        weights = [array.names for array, _ in placed if self.roles.is_weight(array)]
        chosen: list[Name] = []
        for name in sorted(votes, key=lambda name: (name is self.roles.width, -votes[name])):
            if not any(name in names and other in names for names in weights for other in chosen):
                chosen.append(name)
        return tuple(chosen)

    def _strategies(self, placed: Sequence[tuple[Array, Spec]]) -> Iterator[Strategy]:
        """Yields the strategies from the fastest. An axis that the program never uses may also stay idle."""
        used = {axis for _, spec in placed for axis in axes_in(spec)}
        sizes = self._editor.sizes
        in_use = {axis: size if axis in used else 1 for axis, size in sizes.items()}
        for each in [sizes] + [in_use] * (in_use != sizes and bool(used)):
            for estimate in sorted(self._costs.estimates(each), key=lambda estimate: estimate.seconds):
                yield (strategy := estimate.strategy)
                if axes := strategy.axes("tensor"):
                    yield dataclasses.replace(strategy, tensor=self._tensor_names(axes, placed))

    def _distance(self, strategy: Strategy, site: Site, now: Spec) -> float:
        wanted = wanted_spec(strategy, site.array, now)
        if site.kind == "argument" and self.unsplits_the_batch(site.array, now, wanted):
            return math.inf
        is_moved = any(set(before) - set(after) for before, after in zip(now, wanted))
        return 1 if is_moved else _OMISSION * (wanted != now)

    def unsplits_the_batch(self, array: Array, now: Spec, then: Spec) -> bool:
        pairs = zip(array.names, now, then)
        return any(name in self.roles.batch and set(before) - set(after) for name, before, after in pairs)

    def nearest(self, specs: Mapping[Site, Spec]) -> list[tuple[Strategy, bool]]:
        """Returns the few strategies that differ least from the `specs` of a program's arguments and constraints.

        Each comes with whether none is nearer. An argument in each of several layers counts once, as a line does.
        Of two that are equally near, as when the weights have no specs, the one that splits the batch further leads.
        """
        placed = {(site.array.names, spec, site.traceback): (site, spec) for site, spec in specs.items()}
        weights = (spec for site, spec in specs.items() if site.kind == "argument" and self.roles.is_weight(site.array))
        stored_over = set().union(*map(axes_in, weights))
        storing = tuple(axis for axis, size in self._editor.sizes.items() if axis in stored_over and size > 1)
        distinct: dict[frozenset, Strategy] = {}
        for strategy in self._strategies([(site.array, spec) for site, spec in placed.values()]):
            distinct.setdefault(frozenset(strategy.splits.items()), dataclasses.replace(strategy, storing=storing))
        distances = {each: sum(self._distance(each, *pair) for pair in placed.values()) for each in distinct.values()}
        batch_ways = {each: each.ways(*each.spec(self.roles.batch)) for each in distances}
        ranked = sorted(distances, key=lambda each: (distances[each], -batch_ways[each]))[:MAX_PLANS]
        return [(strategy, distances[strategy] == distances[ranked[0]]) for strategy in ranked]
