"""The steps of a reshard that moves the least that any plan could.

Write each index of the array in mixed radix. A layout gives some of those digits to mesh axes and leaves
the rest local. With axes split into primes, a digit goes one of four ways: it stays with its axis, an idle
axis takes it (slice), its axis trades it for a local digit (all-to-all), or it becomes local (all-gather).
Slicing first and gathering last keeps every step within the larger of the two shards. If a digit must pass
from one axis to another, the all-to-all becomes permutes that send each block straight to its receiver.

Rink et al., "Memory-efficient array redistribution through portable collective communication", showed
that the memory bound can be met.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from workbench.sharding.layout import ArrayLayout
from workbench.sharding.mesh import AnyMesh, axis_positions
from workbench.sharding.mesh_sizes import format_sizes
from workbench.sharding.specs import Axes
from workbench.units import format_bytes


class Part(NamedTuple):
    """A prime factor of a mesh axis."""

    axis: str
    stride: int
    size: int


class Digit(NamedTuple):
    """A factor of an array dimension, counted in cells: the largest blocks that no step cuts."""

    dim: int
    stride: int
    size: int


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One step of a plan.

    Attributes:
      kind: slice, all-to-all, permute or all-gather.
      axes: The mesh axes that it works along.
      bytes: What the busiest device receives.
      result_bytes: What each device holds afterwards.
      cells: `cells[device]` numbers the cells of the plan's grid that the device holds afterwards.
      peers: For an all-to-all or all-gather, `[group, member]` devices. For a permute, `[round, receiver]` senders.
    """

    kind: str
    axes: Axes
    bytes: int
    result_bytes: int
    cells: np.ndarray = dataclasses.field(repr=False)
    peers: np.ndarray | None = dataclasses.field(default=None, repr=False)

    def __str__(self) -> str:
        rounds = (
            f" in {len(self.peers)} rounds"
            if self.kind == "permute" and self.peers is not None and len(self.peers) > 1
            else ""
        )
        return f"{self.kind} over {','.join(self.axes)}{rounds}"


@dataclasses.dataclass(frozen=True, eq=False)
class Moves:
    """The steps from one layout to another. Devices are numbered by their position in the mesh.

    Attributes:
      grid: How many cells each dimension is cut into.
      cells: `cells[device]` numbers the cells that the device holds at the start.
      local_digits: The digits that are local at the start, and at the end, each in the order that `apply` stacks them.
      slices: For each digit that is sliced, the value that each device keeps.
    """

    mesh: AnyMesh
    source: ArrayLayout
    target: ArrayLayout
    steps: tuple[Step, ...]
    grid: tuple[int, ...]
    cells: np.ndarray
    local_digits: tuple[tuple[Digit, ...], tuple[Digit, ...]]
    slices: dict[Digit, np.ndarray]

    @property
    def cell_bytes(self) -> int:
        return self.source.bytes_per_device // self.cells.shape[1]

    @property
    def bytes(self) -> int:
        """What the busiest device receives over all steps."""
        return sum(step.bytes for step in self.steps)

    @property
    def minimum_bytes(self) -> int:
        """The most that any one device lacks of its target."""
        (old, old_size), (new, new_size) = (
            (x.blocks * x.shard_shape, x.shard_shape) for x in (self.source, self.target)
        )
        overlap = np.maximum(np.minimum(old + old_size, new + new_size) - np.maximum(old, new), 0).prod(axis=1)
        return int(self.target.bytes_per_device - overlap.min() * jnp.dtype(self.source.dtype).itemsize)

    @property
    def peak_bytes(self) -> int:
        """The most that a device holds of the array after any step. A step's input lives beside its result."""
        return max([self.source.bytes_per_device, *(step.result_bytes for step in self.steps)])

    @functools.cached_property
    def transfers(self) -> np.ndarray:
        """`transfers[i, j]` is the bytes from device i to device j."""
        return self.transfers_of(self.steps)

    def transfers_of(self, steps: Iterable[Step]) -> np.ndarray:
        """Returns `transfers` for some of the steps."""
        matrix = np.zeros((len(self.cells),) * 2, np.int64)
        for step in steps:
            if (peers := step.peers) is None:
                continue
            if step.kind == "permute":
                np.add.at(matrix, (peers, np.arange(len(matrix))), self.cell_bytes)
            else:
                matrix[peers[:, :, None], peers[:, None, :]] += step.result_bytes // peers.shape[1]
        np.fill_diagonal(matrix, 0)
        return matrix

    def __repr__(self) -> str:
        lines = [f"{self.source.notation} → {self.target.notation} on {format_sizes(self.source.mesh)}"]
        lines += [
            f"  {number}. {step}: receives {format_bytes(step.bytes)}, then holds {format_bytes(step.result_bytes)}"
            for number, step in enumerate(self.steps, 1)
        ]
        return "\n".join(
            [*lines, f"  {format_bytes(self.bytes)} per device; the minimum is {format_bytes(self.minimum_bytes)}"]
        )


def _parts(axes: Iterable[str], sizes: dict[str, int]) -> list[Part]:
    parts = []
    for axis in axes:
        left = sizes[axis]
        while left > 1:
            prime = next(p for p in range(2, left + 1) if left % p == 0)
            left //= prime
            parts.append(Part(axis, left, prime))
    return parts


def _digits(source: ArrayLayout, target: ArrayLayout) -> tuple[dict[Digit, Part], dict[Digit, Part]] | None:
    """Returns the axis part that holds each digit, before and after. None if a dimension has no common radix."""
    before: dict[Digit, Part] = {}
    after: dict[Digit, Part] = {}
    for dim, (old_axes, new_axes) in enumerate(zip(source.dimensions, target.dimensions)):
        old, new = _parts(old_axes, source.mesh), _parts(new_axes, source.mesh)
        if any(a.size != b.size for a, b in zip(old, new)):
            return None
        radix = [part.size for part in max(old, new, key=len)]
        digits = [Digit(dim, math.prod(radix[i + 1 :]), size) for i, size in enumerate(radix)]
        before.update(zip(digits, old))
        after.update(zip(digits, new))
    return before, after


def _idle_partner(digit: Digit, own: dict[Digit, Part], other: dict[Digit, Part]) -> Part | None:
    """Follows a digit that only `own` shards through the axes that displace one another.

    Returns the part at the chain's end if `other` leaves it idle, and None if the chain ends in a trade.
    """
    held_by = {part: held for held, part in other.items()}
    while digit in own:
        if own[digit] not in held_by:
            return own[digit]
        digit = held_by[own[digit]]
    return None


def _choose_senders(held: np.ndarray, receivers: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Returns a sender for each cell: its receiver if that has it, and otherwise such that all send equally many."""
    block_of_device = held.min(axis=1)  # devices that share one cell share all
    block_of_cell = np.zeros(held.max() + 1, int)
    block_of_cell[held] = block_of_device[:, None]
    blocks = block_of_cell[cells]
    is_kept = block_of_device[receivers] == blocks
    left_to_send = len(cells) // len(held) - np.bincount(receivers[is_kept], minlength=len(held))
    holders = np.argsort(block_of_device, kind="stable")
    requests = np.flatnonzero(~is_kept)
    senders = receivers.copy()
    senders[requests[np.argsort(blocks[requests], kind="stable")]] = np.repeat(holders, left_to_send[holders])
    return senders


def _matchings(held: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Returns `[round, receiver]` senders such that, each round, every device sends one cell and receives one."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import maximum_bipartite_matching

    devices, rounds = wanted.shape
    receivers = np.repeat(np.arange(devices), rounds)
    chosen = _choose_senders(held, receivers, wanted.reshape(-1))
    needs = csr_array((np.ones(len(chosen), np.int32), (receivers, chosen)), shape=(devices, devices))
    senders = []
    for _ in range(rounds):  # the graph is regular, so it has a perfect matching each time
        senders.append(maximum_bipartite_matching(needs, perm_type="column"))
        needs = needs - csr_array((np.ones(devices, np.int32), (np.arange(devices), senders[-1])), shape=needs.shape)
    return np.array(senders)


def find_moves(mesh: AnyMesh, source: ArrayLayout, target: ArrayLayout) -> Moves:
    sizes = source.mesh
    devices = np.arange(mesh.size)
    grid = tuple(map(math.lcm, source.grid, target.grid))
    cell_bytes = source.bytes_per_device * math.prod(source.grid) // math.prod(grid)
    strides = np.array([math.prod(grid[dim + 1 :]) for dim in range(len(grid))], int)

    def coordinate(part: Part) -> np.ndarray:
        return axis_positions(sizes, [part.axis]) // part.stride % part.size

    def cells(layout: ArrayLayout, fixed: dict[Digit, Part], free: Sequence[Digit]) -> np.ndarray:
        held = (layout.blocks * (np.array(grid, int) // np.array(layout.grid, int))) @ strides
        held = (held + sum(coordinate(part) * d.stride * strides[d.dim] for d, part in fixed.items()))[:, None]
        for digit in free:
            held = (held[:, :, None] + np.arange(digit.size) * digit.stride * strides[digit.dim]).reshape(mesh.size, -1)
        return held

    def groups(parts: Sequence[Part]) -> np.ndarray:
        others = [part for part in _parts(sizes, sizes) if part not in parts]
        return np.lexsort([coordinate(part) for part in reversed([*others, *parts])]).reshape(
            -1, math.prod(p.size for p in parts)
        )

    def step(kind: str, held: np.ndarray, received: int, peers: np.ndarray | None, parts: Iterable[Part] = ()) -> Step:
        axes = {part.axis for part in parts}
        if kind == "permute" and peers is not None:
            axes = {axis for axis in sizes if ((at := axis_positions(sizes, [axis]))[peers] != at).any()}
        return Step(
            kind, tuple(a for a in sizes if a in axes), received * cell_bytes, held.shape[1] * cell_bytes, held, peers
        )

    if digits := _digits(source, target):
        before, after = digits
        sliced = {d: part for d in after if d not in before and (part := _idle_partner(d, after, before))}
        gathered = {d: part for d in before if d not in after and (part := _idle_partner(d, before, after))}
        taken = [d for d in after if d not in before and d not in sliced]
        freed = [d for d in before if d not in after and d not in gathered]
        direct = all(before[digit] == after[digit] for digit in before if digit in after)
        if direct:
            freed.sort(key=lambda digit: [after[d] for d in taken].index(before[digit]))
    else:  # such as halves to thirds
        sliced = {}
        gathered = {}
        direct = False
        taken, freed = ([Digit(d, 1, grid[d] // x.grid[d]) for d in range(len(grid))] for x in (source, target))

    steps = []
    start = cells(source, sliced, taken)
    end = cells(target, gathered, freed)
    if sliced:
        steps.append(step("slice", start, 0, None, sliced.values()))
    if not direct:
        senders = _matchings(start, end)
        steps.append(step("permute", end, int((senders != devices).any(axis=1).sum()), senders))
    elif taken:
        traders = [after[digit] for digit in taken]
        steps.append(step("all-to-all", end, end.shape[1] - 1, groups(traders), traders))
    if gathered:
        whole = cells(target, {}, [*gathered, *freed])
        parts = list(gathered.values())
        steps.append(step("all-gather", whole, whole.shape[1] - end.shape[1], groups(parts), parts))
    local = (*sliced, *taken), (*gathered, *freed)
    slices = {digit: coordinate(part) for digit, part in sliced.items()}
    return Moves(mesh, source, target, tuple(steps), grid, cells(source, {}, local[0]), local, slices)
