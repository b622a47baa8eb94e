"""The placement plan: which device orthogonalises which matrix. It is computed from shapes alone."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from workbench.muon.iteration import Method
from workbench.sharding.mesh import axis_positions
from workbench.sharding.specs import Axes, axes_size

FLOPS_PER_BYTE = 128  # the price of a byte on the wire, between a CPU's (about 50) and an accelerator's
TOLERATED_IMBALANCE = 1.1  # past this, padding on the wire is spent to even out the arithmetic


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A parameter seen as a stack of matrices: its reduction dimensions are rows, its output dimensions columns."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    spec: tuple[Axes, ...]
    reduction: tuple[int, ...]
    output: tuple[int, ...]
    splits: tuple[int, ...] = ()  # widths of the matrices fused along the output dimension

    @property
    def stack(self) -> tuple[int, ...]:
        return tuple(dim for dim in range(len(self.shape)) if dim not in self.reduction + self.output)

    @property
    def summary(self) -> str:
        return f"{self.size(self.stack)} of {self.size(self.reduction)}×{self.size(self.output)}"

    def size(self, dims: Sequence[int]) -> int:
        return math.prod(self.shape[dim] for dim in dims)

    def axes(self, dims: Sequence[int]) -> Axes:
        return tuple(axis for dim in dims for axis in self.spec[dim])


@dataclasses.dataclass(frozen=True)
class Pool:
    """What matrices must have in common to travel together: shape, dtype and sharding."""

    rows: int
    columns: int
    dtype: str
    row_axes: Axes
    column_axes: Axes
    replica_axes: Axes
    splits: tuple[int, ...]

    @property
    def shard_axes(self) -> Axes:
        return self.row_axes + self.column_axes

    @property
    def team(self) -> Axes:
        """The axes along which devices hold shards or copies of the same matrices, and so can share the work."""
        return self.replica_axes + self.shard_axes

    def flops(self, method: Method, ways: int = 1) -> float:
        widths = self.splits or (self.columns,)
        return sum(method.flops(min(self.rows, width), max(self.rows, width), ways) for width in widths)


@dataclasses.dataclass(frozen=True)
class Piece:
    """`count` matrices from `start` in a device's block of leaf number `leaf`."""

    leaf: int
    start: int
    count: int
    transposed: bool


@dataclasses.dataclass(frozen=True)
class Bucket:
    """Matrices that are in flight together.

    Attributes:
      strategy: "all-to-all" gives each device whole matrices. "shared" does so where replicas already hold
        them whole. "local" moves nothing. "sharded" iterates on matrices whose columns are spread over the team.
      owners: For "all-to-all" and "shared", how many matrices each member of the team takes, in order.
      rounds: How often the bucket is refilled from the following matrices of its leaf.
    """

    pool: Pool
    pieces: tuple[Piece, ...]
    strategy: str
    owners: tuple[int, ...] = ()
    rounds: int = 1

    @property
    def count(self) -> int:
        return sum(piece.count for piece in self.pieces)


REASONS = {
    "all-to-all": "sharded matrices are sent whole to one owner each",
    "shared": "replicas hold whole matrices, so each takes a share",
    "local": "already whole, and cheaper to compute in place than to share",
    "sharded": "too few matrices for the devices, so all iterate on a slice of each",
}


@dataclasses.dataclass(frozen=True)
class MuonPlan:
    """Where each Muon matrix is orthogonalised, and which leaves go to AdamW instead, with the reason."""

    mesh: tuple[tuple[str, int], ...]
    leaves: tuple[Leaf, ...]
    buckets: tuple[Bucket, ...]
    method: Method
    adam: tuple[tuple[str, str], ...] = ()

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self.mesh)

    def matrices(self, bucket: Bucket) -> np.ndarray:
        """Returns how many of the bucket's matrices each device works on, over all its rounds."""
        position = axis_positions(self.sizes, bucket.pool.team)
        counts = np.asarray(bucket.owners)[position] if bucket.owners else np.full(len(position), bucket.count)
        return counts * bucket.rounds

    def assigned(self, bucket: Bucket, device: int) -> list[int]:
        """Returns the leaf of each matrix that `device` works on in one round of the bucket."""
        leaves = [piece.leaf for piece in bucket.pieces for _ in range(piece.count)]
        if not bucket.owners:
            return leaves
        member = axis_positions(self.sizes, bucket.pool.team)[device]
        return leaves[sum(bucket.owners[:member]) :][: bucket.owners[member]]

    def bucket_flops(self, bucket: Bucket) -> np.ndarray:
        """Returns the FLOPs that the bucket asks of each device."""
        ways = axes_size(self.sizes, bucket.pool.team) if bucket.strategy == "sharded" else 1
        return self.matrices(bucket) * bucket.pool.flops(self.method, ways)

    @property
    def flops(self) -> np.ndarray:
        """The matrix-product FLOPs of each device."""
        return sum(map(self.bucket_flops, self.buckets), np.zeros(math.prod(self.sizes.values())))

    def traffic(self) -> Iterator[tuple[Axes, float]]:
        """Yields the axes of each collective and the bytes that a device receives in it, padding included."""
        for bucket in self.buckets:
            pool, ways = bucket.pool, functools.partial(axes_size, self.sizes)
            matrix = pool.rows * pool.columns * (2 if self.method.half else jnp.dtype(pool.dtype).itemsize)
            if bucket.strategy == "local":
                continue
            moved = pool.shard_axes if bucket.owners else pool.row_axes
            held = bucket.rounds * matrix * (max(bucket.owners) if bucket.owners else bucket.count / ways(pool.team))
            yield moved, 2 * held * (1 - 1 / ways(moved))
            yield pool.replica_axes, held * (ways(pool.replica_axes) - 1)
            if bucket.strategy == "sharded":
                grams = bucket.rounds * bucket.count * len(self.method.runs(pool.rows, pool.columns, ways(pool.team)))
                yield pool.team, grams * 4 * pool.rows**2 * 2 * (1 - 1 / ways(pool.team))

    @property
    def bytes(self) -> float:
        """The bytes that each device receives."""
        return sum(count for _, count in self.traffic())

    @property
    def buffer_bytes(self) -> float:
        """The largest stack of float32 matrices that a device holds at once."""
        return max((4 * b.pool.rows * b.pool.columns * self._held(b) for b in self.buckets), default=0)

    def _held(self, bucket: Bucket) -> float:
        if bucket.strategy == "sharded":
            return bucket.count / axes_size(self.sizes, bucket.pool.shard_axes)
        return max(bucket.owners, default=bucket.count)

    def table(self) -> Any:
        """Returns a DataFrame with each leaf's matrices, strategy and reason."""
        import pandas as pd

        strategies = {piece.leaf: bucket.strategy for bucket in self.buckets for piece in bucket.pieces}
        rows = [
            (leaf.name, leaf.summary, how, REASONS[how])
            for index, leaf in enumerate(self.leaves)
            for how in [strategies[index]]
        ]
        rows += [(name, "", "adamw", reason) for name, reason in self.adam]
        return pd.DataFrame(rows, columns=["leaf", "matrices", "strategy", "reason"])

    def __repr__(self) -> str:
        return f"MuonPlan({len(self.leaves)} Muon leaves in {len(self.buckets)} buckets, {len(self.adam)} AdamW leaves)"


def _pools(leaves: Sequence[Leaf], sizes: dict[str, int], method: Method) -> dict[Pool, list[Piece]]:
    pools: dict[Pool, list[Piece]] = {}
    for index, leaf in enumerate(leaves):
        sides = [
            (leaf.size(dims), tuple(axis for axis in leaf.axes(dims) if sizes[axis] > 1))
            for dims in (leaf.reduction, leaf.output)
        ]
        # The iteration commutes with transposing, so matrices lie wide, and row- and column-sharded squares
        # pool. The aol rescaling of a square, fused columns and a user's function all depend on orientation.
        turn_square = sides[0][0] == sides[1][0] and sides[0][1] < sides[1][1] and method.preconditioning != "aol"
        transposed = (sides[0][0] > sides[1][0] or turn_square) and not leaf.splits and not method.custom
        (rows, row_axes), (columns, column_axes) = sides[::-1] if transposed else sides
        used = leaf.axes(range(len(leaf.shape)))
        replica_axes = tuple(axis for axis, size in sizes.items() if size > 1 and axis not in used)
        pool = Pool(rows, columns, leaf.dtype, row_axes, column_axes, replica_axes, leaf.splits)
        count = leaf.size(leaf.stack) // axes_size(sizes, leaf.axes(leaf.stack))
        pools.setdefault(pool, []).append(Piece(index, 0, count, transposed))
    return pools


def _fill_buckets(pool: Pool, pieces: Sequence[Piece], strategy: str, capacity: int) -> list[Bucket]:
    """Packs pieces into buckets of `capacity` matrices. A long stack gets one bucket that loops over it."""
    buckets: list[Bucket] = []
    packed: list[list[Piece]] = []
    room = 0
    for piece in pieces:
        start, rounds = 0, piece.count // capacity
        if rounds > 1:
            buckets.append(Bucket(pool, (dataclasses.replace(piece, count=capacity),), strategy, rounds=rounds))
            start = rounds * capacity
        while start < piece.count:
            if not room:
                packed.append([])
                room = capacity
            taken = min(room, piece.count - start)
            packed[-1].append(dataclasses.replace(piece, start=start, count=taken))
            start, room = start + taken, room - taken
    return buckets + [Bucket(pool, tuple(group), strategy) for group in packed]


def _assign_owners(plan: MuonPlan, spare_slots: bool) -> MuonPlan:
    """Gives matrices to the least loaded devices, dearest first.

    An all-to-all carries as many slots per device as the fullest owner needs. Without `spare_slots`,
    owners differ by at most one matrix, which keeps the padding least.
    """
    load = np.zeros(math.prod(plan.sizes.values()))
    buckets = list(plan.buckets)
    owned = ("all-to-all", "shared")
    for index in sorted(range(len(buckets)), key=lambda i: -buckets[i].pool.flops(plan.method)):
        bucket = buckets[index]
        if bucket.strategy not in owned:
            continue
        team, cost = axes_size(plan.sizes, bucket.pool.team), bucket.pool.flops(plan.method) * bucket.rounds
        position = axis_positions(plan.sizes, bucket.pool.team)
        busy = np.zeros(team)
        np.maximum.at(busy, position, load)
        slots = -(-bucket.count // team) + (2 if spare_slots and bucket.rounds == 1 else 0)
        finish = busy[None, :] + cost * np.arange(1, slots + 1)[:, None]
        if not spare_slots:
            finish[:-1] = -1
        counts = np.bincount(np.argsort(finish, None, kind="stable")[: bucket.count] % team, minlength=team)
        load += cost * counts[position]
        buckets[index] = dataclasses.replace(bucket, owners=tuple(counts.tolist()))
    return dataclasses.replace(plan, buckets=tuple(buckets))


@functools.lru_cache(maxsize=64)
def place(leaves: tuple[Leaf, ...], mesh: tuple[tuple[str, int], ...], method: Method, bucket_bytes: int) -> MuonPlan:
    """Pools the matrices, picks each pool's strategy by cost, and assigns owners."""
    sizes = dict(mesh)
    pools = _pools(leaves, sizes, method)

    def build(strategies: dict[Pool, str]) -> MuonPlan:
        buckets = []
        for pool, strategy in strategies.items():
            sharers = {"local": (), "sharded": pool.shard_axes}.get(strategy, pool.team)
            capacity = max(1, bucket_bytes // (4 * pool.rows * pool.columns)) * axes_size(sizes, sharers)
            buckets += _fill_buckets(pool, pools[pool], strategy, capacity)
        unassigned = MuonPlan(mesh, leaves, tuple(buckets), method)
        tight = _assign_owners(unassigned, spare_slots=False)
        if tight.flops.max() <= TOLERATED_IMBALANCE * tight.flops.mean():
            return tight
        return min(tight, _assign_owners(unassigned, spare_slots=True), key=lambda plan: plan.flops.max())

    def cost(plan: MuonPlan) -> float:
        return plan.flops.max() + FLOPS_PER_BYTE * plan.bytes

    strategies = {pool: "all-to-all" if pool.shard_axes else "shared" if pool.team else "local" for pool in pools}
    best = build(strategies)
    for pool in sorted(pools, key=lambda pool: -pool.flops(method)):
        others = ["local"] if strategies[pool] == "shared" else []
        # Owners beat slices once there is a matrix for every device: they need no collective per step.
        few = sum(piece.count for piece in pools[pool]) < axes_size(sizes, pool.team)
        if few and not pool.splits and not method.custom:
            others.append("sharded")
        for other in others:
            trial = build(strategies | {pool: other})
            if cost(trial) < cost(best):
                best, strategies[pool] = trial, other
    return best
