"""Tells what a program's names are for: the batch, the sequence, the experts, and the dimensions of weights."""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from workbench.programs.dimensions import Array, Name, NamedProgram, Operation

_NEARLY = 0.9  # of the best score, within which the likelier name is preferred
_LEAST_BATCH_SHARE = 0.02  # of the work, for a further name of the batch
_LEAST_SEQUENCE_SHARE = 0.2


def merge_layers(program: NamedProgram) -> None:
    """Gives one name to the same dimension of several layers, such as the heads of `layers[0]` and `layers[1]`.

    Names that meet in an array stay apart, so that a chain of square weights can be split in turns.
    """
    neighbours: dict[Name | None, set[Name | None]] = collections.defaultdict(set)
    for names in {array.names for array in program.arrays}:
        for name in names:
            neighbours[name].update(names)
    groups: dict[tuple, list[list[Name]]] = collections.defaultdict(list)
    merged = {}
    for name in dict.fromkeys(name for array in program.arguments for name in array.names if name):
        places = frozenset((re.sub(r"\d+", "", path), position) for path, position in name.arguments)
        alike = groups[name.size, name.is_scanned, places]
        group = next((group for group in alike if neighbours[name].isdisjoint(group)), None)
        if group is None:
            alike.append([name])
            continue
        group.append(name)
        group[0].arguments += name.arguments
        merged[name] = group[0]
    for array in program.arrays:
        array.names = tuple(name and merged.get(name, name) for name in array.names)


def _names_in(arrays: Iterable[Array]) -> Iterator[Name]:
    """Yields the names that can be split, each once, in the order in which they first occur."""
    return iter(dict.fromkeys(name for array in arrays for name in array.names if name and not name.is_scanned))


@dataclasses.dataclass
class Roles:
    """The names that each kind of parallelism can split.

    Attributes:
      batch, sequence: The names that run through the forward pass without being summed over. There are several where
        no one reaches all products, as in a model of two towers.
      weights: The names of weights' dimensions. `width` is the one that most of the weights have.
      experts: The names along which each slice of a weight meets other inputs.
      looked_up: The names along which a table is indexed.
    """

    batch: list[Name]
    sequence: list[Name]
    weights: list[Name]
    width: Name | None
    experts: list[Name] = dataclasses.field(default_factory=list)
    looked_up: set[Name | None] = dataclasses.field(default_factory=set)

    def is_weight(self, array: Array) -> bool:
        """Returns whether an array is a weight, or is like one, as its gradient and its momentum are."""
        names = list(_names_in([array]))
        return any(name in self.weights for name in names) and all(name in self.weights for name in names)


class _Finder:
    def __init__(self, program: NamedProgram, state: Collection[Array]):
        self.forward = [each for each in program.operations if each.flops and not each.is_backward]
        self.work = self.forward or program.operations  # a program without products is split by its bytes
        self.total = sum(map(self._size, self.work))
        self.in_state = set(_names_in(state))
        self.argument_bytes: collections.Counter[Name] = collections.Counter()
        for array in program.arguments:
            self.argument_bytes.update(dict.fromkeys(_names_in([array]), round(array.bytes)))
        self.awkward = {name for array in program.arrays for name in array.names if array.names.count(name) > 1}
        for each in program.operations:
            crossed = (factor.places[0] for factor in each.factors if factor.is_crossed)
            self.awkward.update(each.arrays[at].names[dim] for at, dim in crossed)

    def _size(self, operation: Operation) -> float:
        return operation.runs * (operation.flops or sum(array.bytes for array in operation.results))

    def _unlikeliness(self, name: Name) -> tuple:
        """Orders the names that could each be the batch. If nothing else tells, it is an argument's first dimension."""
        position = min((position for _, position in name.arguments), default=0)
        return name in self.in_state, name in self.awkward, self.argument_bytes[name], position, -name.size

    def cover(self, excluded: Collection[Name], least_share: float) -> list[Name]:
        """Returns names such that most products keep one of them from their operands to their result."""
        chosen: list[Name] = []
        excluded = set(excluded)
        left = self.work
        while True:
            scores: dict[Name, float] = collections.defaultdict(float)
            for each in left:
                kept = set(_names_in(each.results))
                for name in _names_in(each.arrays):
                    scores[name] += (name not in excluded) * self._size(each) * (1 if name in kept else -1)
            if (best := max(scores.values(), default=0)) <= least_share * self.total:
                return chosen
            near = (name for name, score in scores.items() if score >= _NEARLY * best)
            name = min(near, key=self._unlikeliness)
            chosen.append(name)
            covered = [each for each in left if any(name in array.names for array in each.arrays)]
            excluded.update(_names_in(array for each in covered for array in each.arrays), self.in_state)
            left = [each for each in left if not any(name in array.names for array in each.arrays)]


def _lacking(names: Sequence[Name], arrays: Iterable[Array]) -> list[Array]:
    return [array for array in arrays if not any(name in names for name in array.names)]


def find_roles(program: NamedProgram, state: Collection[Array]) -> Roles:
    """Returns the roles in a program whose arguments `state` are returned with their next values."""
    finder = _Finder(program, state)
    batch = finder.cover((), _LEAST_BATCH_SHARE)
    factors = _lacking(batch, (array for each in finder.forward for array in each.operands))
    in_arguments = set(_names_in(_lacking(batch, program.arguments)))
    multiplied = [name for name in _names_in(factors) if name in in_arguments]
    sequence = finder.cover([*batch, *multiplied], _LEAST_SEQUENCE_SHARE)
    related = (
        array for array in _lacking(batch, program.arguments) if array in state or set(array.names) & {*multiplied}
    )
    weights = [name for name in _names_in(related) if name not in sequence]
    roles = Roles(batch, sequence, weights, max(weights, key=finder.argument_bytes.__getitem__, default=None))
    for each in finder.forward:
        if sum(map(roles.is_weight, each.operands)) == 1:
            in_all = (factor.places[0] for factor in each.factors if len(factor.places) == 3 and not factor.is_crossed)
            names = (each.arrays[at].names[dim] for at, dim in in_all)
            roles.experts += [name for name in names if name in weights and name not in roles.experts]
    for each in (each for each in program.operations if each.kind == "stablehlo.gather"):
        indexed = (dim for factor in each.factors if factor.is_summed for at, dim in factor.places if at == 0)
        roles.looked_up.update(each.operands[0].names[dim] for dim in indexed)
    return roles
