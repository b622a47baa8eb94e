"""Estimates a strategy's time and memory from the names alone, in about a millisecond, and ranks the strategies.

It prices products and collectives as an audit does. XLA chooses some collectives differently, and overlaps them as it
sees fit, so an estimate only says which strategies are worth compiling.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from workbench.devices.hardware import Hardware, received_fraction
from workbench.programs import stablehlo
from workbench.programs.dimensions import Array, Name, NamedProgram, Operation
from workbench.programs.planning.roles import Roles
from workbench.programs.planning.strategy import Axes, Strategy, meshes_with_jobs, names_of
from workbench.programs.records import Spec

_UNFUSED_SHARE = 0.25  # of the bytes of other operations' results, which go to memory and back
_HIDDEN_SHARE = 0.7  # of the time in which weights and gradients move, since no product waits for them at once
_LOOKUPS = ("stablehlo.gather", "stablehlo.scatter")
_MOST_TENSOR_NAMES = 16
_LEAST_GAIN = 1e-3


class Estimate(NamedTuple):
    """One device's share.

    Attributes:
      waits: The seconds of each kind of collective over each set of axes.
      repeated: The share of its arithmetic that other devices do too.
    """

    strategy: Strategy
    seconds: float
    traffic: float
    peak_bytes: float
    waits: Mapping[tuple[str, Axes], float]
    repeated: float


@functools.lru_cache(maxsize=65_536)
def _collective_seconds(
    chip: Hardware, kind: str, received: float, sizes: tuple[int, ...], at: tuple[int, ...]
) -> float:
    positions = np.moveaxis(np.arange(math.prod(sizes)).reshape(sizes), at, range(-len(at), 0))
    return chip.collective_seconds(kind, received, positions.reshape(-1, math.prod(sizes[axis] for axis in at)))


class _Pricing:
    """Adds up one strategy's costs."""

    def __init__(self, strategy: Strategy, chip: Hardware):
        self.strategy = strategy
        self.chip = chip
        self.stored = functools.cache(strategy.stored)
        self.traffic = 0.0
        self.compute = 0.0
        self.product_seconds = 0.0
        self.all_product_seconds = 0.0  # on one device
        self.weights_seconds = 0.0
        self.waits: dict[tuple[str, Axes], float] = collections.defaultdict(float)

    @property
    def seconds(self) -> float:
        unhidden = self.chip.unhidden_seconds(self.weights_seconds, self.compute / 2)
        hidden = 0 if self.chip.virtual else _HIDDEN_SHARE * (self.weights_seconds - unhidden)
        return self.compute + sum(self.waits.values()) - hidden

    def move(self, kind: str, axes: Sequence[str], size: float, runs: int, is_weight: bool = False) -> None:
        """Adds a collective on an array of which the devices along `axes` together hold `size` bytes."""
        if not axes:
            return
        sizes = self.strategy.sizes
        ways = self.strategy.ways(axes)
        received = size * received_fraction(kind, ways) / (ways if kind == "all-to-all" else 1)
        at = tuple(position for position, axis in enumerate(sizes) if axis in axes)
        self.traffic += runs * received
        seconds = runs * _collective_seconds(self.chip, kind, received, tuple(sizes.values()), at)
        self.waits[kind, tuple(axes)] += seconds
        self.weights_seconds += seconds * is_weight

    def reshard(self, array: Array, held: Spec, needed: Spec, runs: int) -> None:
        leaving = [axis for before, after in zip(held, needed) for axis in before if axis not in after]
        moving = [axis for axis in leaving if any(axis in axes for axes in needed)]
        ways = self.strategy.ways
        self.move("all-to-all", moving, array.bytes / ways(*held) * ways(moving), runs)
        gathered = [axis for axis in leaving if axis not in moving]
        self.move("all-gather", gathered, array.bytes / ways(*needed), runs, self.strategy.roles.is_weight(array))

    def add(self, term: "_Term", runs: int) -> None:
        strategy, arrays = self.strategy, term.arrays
        axes = strategy.spec([name for name, *_ in term.factors], term.is_among_experts)
        needed: list[list[Axes]] = [[()] * len(array.shape) for array in arrays]
        summed: list[str] = []
        for own, (_, places, is_summed, is_crossed) in zip(axes, term.factors):
            summed += own * is_summed
            for at, dim in places:
                needed[at][dim] = own
            if own and is_crossed:
                array = arrays[places[0][0]]
                self.move("all-to-all", own, array.bytes / strategy.ways(*axes) * strategy.ways(own), 2 * runs)
        specs = list(map(tuple, needed))
        if term.flops:
            seconds = self.chip.product_seconds(term.flops, round(stablehlo.itemsize(arrays[0].dtype)))
            moved = sum(array.bytes / strategy.ways(*spec) for array, spec in zip(arrays, specs))
            self.compute += runs * max(seconds / strategy.ways(*axes), self.chip.memory_seconds(moved))
            self.product_seconds += runs * seconds / strategy.ways(*axes)
            self.all_product_seconds += runs * seconds
        for at, (array, spec) in enumerate(zip(arrays, specs) if term.reads_whole else ()):
            if at < len(arrays) - 1 or at in term.handed_over:
                held = self.stored(array) if term.are_weights[at] else strategy.spec(array.names, term.is_among_experts)
                self.reshard(array, strategy.spec(array.names) if at in term.handed_over else held, spec, runs)
        result = arrays[-1]
        kept = {axis for own in self.stored(result) for axis in own}
        size = result.bytes / strategy.ways(*specs[-1])
        scattered = [axis for axis in summed if axis in kept]
        reduced = [axis for axis in summed if axis not in kept]
        self.move("reduce-scatter", scattered, size, runs, term.are_weights[-1])
        self.move("all-reduce", reduced, size / strategy.ways(scattered), runs, term.are_weights[-1])


class _Term(NamedTuple):
    """An operation as far as its cost goes, so that equal ones are priced once.

    Attributes:
      factors: Each one's name, its places, and whether it is summed and crossed. Those of the largest array lead.
      reads_whole: Whether it needs its weights gathered.
      handed_over: The positions of the arrays that pass between the experts and the rest of the program.
    """

    arrays: tuple[Array, ...]
    are_weights: tuple[bool, ...]
    factors: tuple[tuple[Name | None, tuple[tuple[int, int], ...], bool, bool], ...]
    flops: float
    reads_whole: bool
    is_among_experts: bool
    handed_over: tuple[int, ...]


def is_among_experts(roles: Roles, arrays: Sequence[Array]) -> bool:
    """Returns whether an operation works with the experts' weights."""
    return any(roles.is_weight(array) and not names_of(array).isdisjoint(roles.experts) for array in arrays)


class Costs:
    """Prices the strategies for a program.

    Args:
      given: The arguments whose spec the user has chosen.
      constrained: The user's constraints, as the array, its spec and how often it runs.
    """

    def __init__(
        self,
        program: NamedProgram,
        roles: Roles,
        chip: Hardware,
        given: Mapping[Array, Spec],
        constrained: Sequence[tuple[Array, Spec, int]] = (),
    ):
        self.roles = roles
        self._chip = chip
        self._splittable = {*roles.batch, *roles.sequence, *roles.weights}
        self._kinds: dict[tuple, Array] = {}
        weights = {array: spec for array, spec in given.items() if roles.is_weight(array)}
        self._given = {names_of(array): list(zip(array.names, spec)) for array, spec in weights.items()}
        self._fixed = [(self._kind(array), spec, runs) for array, spec, runs in constrained]
        self._fixed += [(self._kind(array), spec, 1) for array, spec in given.items() if array not in weights]
        self._placed = [*given.items(), *((array, spec) for array, spec, _ in constrained)]
        with_experts = [each for each in program.operations if each.flops and is_among_experts(roles, each.arrays)]
        self._at_experts = {names_of(array) for each in with_experts for array in each.arrays}
        self._terms: collections.Counter[_Term] = collections.Counter()
        self._written: collections.Counter[Array] = collections.Counter()
        for each in program.operations:
            if each.flops or any(factor.is_summed or factor.is_crossed for factor in each.factors):
                self._terms[self._term(each)] += each.runs
            for array in (array for array in each.results if array.base is array and not each.flops):
                self._written[self._kind(array)] += each.runs
        held = [array for array in program.arrays if array.base is array]
        kinds = {kind: number for number, kind in enumerate(dict.fromkeys(map(self._kind, held)))}
        self._held_kinds = list(kinds)
        self._lives = (
            np.array([(kinds[self._kind(array)], array.born, array.dies + 1) for array in held]).reshape(-1, 3).T
        )

    def _kind(self, array: Array) -> Array:
        """Returns one array for all those that every strategy treats alike."""
        names = tuple(name if name in self._splittable or name and name.is_scanned else None for name in array.names)
        is_weight = self.roles.is_weight(array)
        if not is_weight and self.roles.is_weight(Array(array.shape, array.dtype, names)):
            names = array.names
        return self._kinds.setdefault((array.shape, array.dtype, names), Array(array.shape, array.dtype, names))

    def _term(self, operation: Operation) -> _Term:
        arrays = tuple(map(self._kind, operation.arrays))
        are_weights = tuple(map(self.roles.is_weight, arrays))
        order = sorted(range(len(arrays)), key=lambda at: (are_weights[at], -math.prod(arrays[at].shape)))
        factors = sorted(operation.factors, key=lambda factor: min((order.index(at), dim) for at, dim in factor.places))
        named = tuple((arrays[factor.places[0][0]].names[factor.places[0][1]], *factor) for factor in factors)
        among_experts = is_among_experts(self.roles, arrays)
        reads_whole = bool(operation.flops) or operation.kind in _LOOKUPS
        handed_over = tuple(
            at
            for at, array in enumerate(operation.arrays)
            if reads_whole and not among_experts and not are_weights[at] and names_of(array) in self._at_experts
        )
        return _Term(arrays, are_weights, named, operation.flops, reads_whole, among_experts, handed_over)

    def _price(self, strategy: Strategy) -> _Pricing:
        pricing = _Pricing(strategy, self._chip)
        for term, runs in self._terms.items():
            pricing.add(term, runs)
        for array, spec, runs in self._fixed:
            pricing.reshard(array, spec, wanted := pricing.stored(array), runs)
            pricing.reshard(array, wanted, spec, runs)
        written = sum(
            runs * array.bytes / strategy.ways(*pricing.stored(array)) for array, runs in self._written.items()
        )
        pricing.compute += self._chip.memory_seconds(2 * _UNFUSED_SHARE * written)
        return pricing

    def _seconds(self, strategy: Strategy) -> float:
        return self._price(strategy).seconds

    def estimate(self, strategy: Strategy) -> Estimate:
        pricing = self._price(strategy)
        kinds, born, dies = self._lives.astype(int)
        sizes = np.array([array.bytes / strategy.ways(*pricing.stored(array)) for array in self._held_kinds])[kinds]
        length = dies.max(initial=0) + 1
        peak = np.cumsum(np.bincount(born, sizes, length) - np.bincount(dies, sizes, length)).max()
        even_share = pricing.all_product_seconds / math.prod(strategy.sizes.values())
        repeated = 1 - even_share / pricing.product_seconds if even_share else 0.0
        return Estimate(strategy, pricing.seconds, pricing.traffic, float(peak), pricing.waits, repeated)

    def _with_tensor_names(self, strategy: Strategy) -> Strategy:
        """Adds the names whose split saves time, one by one. The width would bar the others, so it is tried apart."""
        axes = strategy.axes("tensor")
        placed = (name for array, spec in self._placed for name, own in zip(array.names, spec) if set(own) & set(axes))
        start = tuple(dict.fromkeys(name for name in placed if name and name in self.roles.weights))
        work: collections.Counter[Name] = collections.Counter()
        for term, runs in self._terms.items():
            for name in (name for name, *_ in term.factors if name and name in self.roles.weights and term.reads_whole):
                work[name] += round(runs * term.flops) * (name.size % strategy.ways(axes) == 0)
        names = [name for name, _ in (+work).most_common(_MOST_TENSOR_NAMES) if name not in start]
        options = [self._greedily(strategy, start, [name for name in names if name is not self.roles.width])]
        if self.roles.width in names and not start:
            options.append(self._greedily(strategy, (self.roles.width,), names))
        return min(options, key=self._seconds)

    def _greedily(self, strategy: Strategy, start: tuple[Name, ...], names: Sequence[Name]) -> Strategy:
        best = dataclasses.replace(strategy, tensor=start)
        seconds = self._seconds(best)
        alone = {name: self._seconds(dataclasses.replace(best, tensor=(*start, name))) for name in names}
        for name in sorted(names, key=alone.__getitem__):
            trial = dataclasses.replace(best, tensor=(*best.tensor, name))
            if name not in start and (then := self._seconds(trial)) < (1 - _LEAST_GAIN) * seconds:
                best, seconds = trial, then
        return (
            best if best.tensor or not names else dataclasses.replace(best, tensor=(min(names, key=alone.__getitem__),))
        )

    def estimates(self, devices: int | Mapping[str, int]) -> Iterator[Estimate]:
        """Yields the strategies for a device count or a mesh's sizes, but for those with an idle job."""
        tensor_names: dict[tuple, tuple[Name, ...]] = {}
        for sizes, jobs in meshes_with_jobs(self.roles, devices):
            strategy = Strategy(self.roles, sizes, jobs, given=self._given)
            if axes := strategy.axes("tensor"):
                if (key := (axes, strategy.ways(axes))) not in tensor_names:
                    tensor_names[key] = self._with_tensor_names(strategy).tensor
                strategy = dataclasses.replace(strategy, tensor=tensor_names[key])
            names = {"tensor": strategy.tensor, "sequence": self.roles.sequence, "expert": self.roles.experts}
            if all(
                any(axis in strategy.splits.get(name, ()) for name in names[jobs[axis]])
                for axis in strategy.axes(*names)
            ):
                yield self.estimate(strategy)
