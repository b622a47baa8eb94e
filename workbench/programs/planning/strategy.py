"""A strategy gives each mesh axis a job, and from that each array a spec."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from workbench.programs.dimensions import Array, Name
from workbench.programs.planning.roles import Roles
from workbench.programs.records import Spec

JOBS = ("data", "fsdp", "expert", "sequence", "tensor")  # from the slowest links to the fastest
_LARGE_VECTOR_BYTES = 2**22

Axes = tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Strategy:
    """One way to shard a program.

    Attributes:
      sizes, jobs: Each mesh axis's size, and its job among `JOBS`.
      tensor: The names of weights that tensor parallelism splits.
      given: The axes that the user has put on each name of a weight, by the set of that weight's names.
      storing: The axes over which weights are stored, if their jobs are not to decide that.
    """

    roles: Roles
    sizes: Mapping[str, int]
    jobs: Mapping[str, str]
    tensor: tuple[Name, ...] = ()
    given: Mapping[frozenset, Sequence[tuple[Name | None, Axes]]] = dataclasses.field(default_factory=dict)
    storing: Axes | None = None

    def axes(self, *jobs: str) -> Axes:
        return tuple(axis for axis, job in self.jobs.items() if job in jobs and self.sizes[axis] > 1)

    def ways(self, *entries: Sequence[str]) -> int:
        return math.prod(self.sizes[axis] for axes in entries for axis in axes)

    def _dividing(self, size: int, axes: Axes) -> Axes:
        """Returns those of `axes` that together split `size` the most ways."""
        subsets = (each for count in range(len(axes), -1, -1) for each in itertools.combinations(axes, count))
        return max((each for each in subsets if size % self.ways(each) == 0), key=self.ways)

    @functools.cached_property
    def splits(self) -> dict[Name | None, Axes]:
        """The axes that split the work along each name."""
        roles = self.roles
        wanted: dict[Name, Axes] = dict.fromkeys(roles.batch, self.axes("data", "fsdp", "expert"))
        for names, job in ((roles.sequence, "sequence"), (roles.experts, "expert"), (self.tensor, "tensor")):
            wanted |= {name: wanted.get(name, ()) + self.axes(job) for name in names}
        return {name: found for name, axes in wanted.items() if (found := self._dividing(name.size, axes))}

    def spec(self, names: Sequence[Name | None], among_experts: bool = False) -> Spec:
        """Returns the spec for working on an array. An axis goes to its first name, or to the experts among those."""
        spec: list[Axes] = [()] * len(names)
        used: set[str] = set()
        for dim in sorted(range(len(names)), key=lambda dim: (names[dim] in self.roles.experts) != among_experts):
            spec[dim] = tuple(axis for axis in self.splits.get(names[dim], ()) if axis not in used)
            used.update(spec[dim])
        return tuple(spec)

    def stored(self, array: Array) -> Spec:
        """Returns the spec for keeping an array. A weight is split further, and is gathered when it is used."""
        if not self.roles.is_weight(array):
            return self.spec(array.names)
        if given := list(self.given.get(names_of(array), ())):
            return tuple(_take(given, name) for name in array.names)
        spec = list(self.spec(array.names, among_experts=True))
        free = [dim for dim, name in enumerate(array.names) if name and not name.is_scanned]
        if len(free) < 2 and array.bytes < _LARGE_VECTOR_BYTES:
            return tuple(spec)
        storing = self.axes("fsdp", "expert", "sequence") if self.storing is None else self.storing
        spare = tuple(axis for axis in storing if not any(axis in own for own in spec))

        def fitting(dim: int) -> Axes:
            return self._dividing(array.shape[dim] // self.ways(spec[dim]), spare)

        def preference(dim: int) -> tuple:
            """XLA would look up a table's columns where they lie, and could then only gather the whole result."""
            name, roles = array.names[dim], self.roles
            return (
                self.ways(fitting(dim)),
                name in roles.looked_up,
                not spec[dim],
                name is roles.width,
                array.shape[dim],
            )

        while spare and fitting(dim := max(free, key=preference)):
            spec[dim], spare = spec[dim] + fitting(dim), tuple(axis for axis in spare if axis not in fitting(dim))
        return tuple(spec)

    def __str__(self) -> str:
        axes = (f"{axis}={self.sizes[axis]}" + f" ({job})" * (job != axis) for axis, job in self.jobs.items())
        return ",".join(axes)


def names_of(array: Array) -> frozenset:
    """Returns what a weight shares with its slices, its gradient and its optimizer's state."""
    return frozenset(name for name in array.names if name and not name.is_scanned)


def _take(given: list[tuple[Name | None, Axes]], name: Name | None) -> Axes:
    found = next((pair for pair in given if pair[0] is name), None)
    if found:
        given.remove(found)
    return found[1] if found else ()


def _factorings(count: int, parts: int) -> Iterator[tuple[int, ...]]:
    if parts == 1:
        yield (count,)
        return
    for first in (divisor for divisor in range(1, count + 1) if count % divisor == 0):
        yield from ((first, *rest) for rest in _factorings(count // first, parts - 1))


def meshes_with_jobs(roles: Roles, devices: int | Mapping[str, int]) -> Iterator[tuple[dict[str, int], dict[str, Any]]]:
    """Yields the sizes and the jobs of every mesh of so many devices, or every choice of jobs for a given mesh."""
    has_names = {"data": True, "expert": roles.experts, "sequence": roles.sequence}
    jobs = [job for job in JOBS if has_names.get(job, roles.weights)]
    if isinstance(devices, int):
        for counts in _factorings(devices, len(jobs)):
            sizes = {job: count for job, count in zip(jobs, counts) if count > 1} or {"data": 1}
            yield sizes, {job: job for job in sizes}
        return
    choices = [sorted(jobs, key=axis.__ne__)[: None if size > 1 else 1] for axis, size in devices.items()]
    for chosen in itertools.product(*choices):  # an axis that is named for a job has it first, and so wins a tie
        yield dict(devices), dict(zip(devices, chosen))
