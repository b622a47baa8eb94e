"""Runs a plan, a bucket at a time and in place, so that no copy of the whole model is made."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import PartitionSpec as P

from workbench.optim.distribute.exchange import Route, SentMatrices
from workbench.optim.distribute.placement import TOLERATED_IMBALANCE
from workbench.optim.distribute.plan import Bucket, Leaf, MatrixPlan
from workbench.sharding.specs import to_spec

Array = jax.Array
Stacks = dict[int, Array]  # by the leaf's number in the plan
BucketGroup = Sequence[Bucket]  # buckets that travel and compute together
# Takes a wave, each of its buckets' operands as `[slots, rows, columns]`, the round, and what the device keeps.
# Returns each bucket's results, and what the device keeps now.
Worker = Callable[[BucketGroup, list[list[Array]], Any, Any], tuple[list[Array], Any]]


def as_matrices(block: Array, leaf: Leaf) -> Array:
    """Views a device's block as `[stack, rows, columns]`."""
    sides = (leaf.stack, leaf.reduction, leaf.output)
    return block.transpose(sum(sides, ())).reshape([int(np.prod([block.shape[d] for d in dims])) for dims in sides])


def as_block(matrices: Array, leaf: Leaf, shape: Sequence[int]) -> Array:
    order = leaf.stack + leaf.reduction + leaf.output
    return matrices.reshape([shape[dim] for dim in order]).transpose(np.argsort(order).tolist())


def _transpose(matrices: Array) -> Array:
    """Transposes a bucket's worth. Left to itself, XLA would transpose the whole leaf ahead of the loop."""
    row_major = Layout((0, 1, 2))
    return with_layout_constraint(with_layout_constraint(matrices, row_major).mT, row_major)


def read_bucket(stacks: Stacks, bucket: Bucket, plan: MatrixPlan, round_number: Any) -> Array:
    """Returns this device's shards of the bucket's matrices, all turned and padded to the pool's shape."""
    rows, columns = plan.shard_shape(bucket.pool)
    parts = []
    for piece in bucket.pieces:
        part = lax.dynamic_slice_in_dim(stacks[piece.leaf], piece.start + round_number * piece.count, piece.count)
        part = _transpose(part) if piece.transposed else part
        if part.shape[1:] != (rows, columns):
            part = jnp.pad(part, [(0, 0), (0, rows - part.shape[1]), (0, columns - part.shape[2])])
        parts.append(part)
    return jnp.concatenate(parts)


def write_bucket(stacks: Stacks, bucket: Bucket, round_number: Any, results: Array, factors: Sequence[Any]) -> Stacks:
    """The inverse of `read_bucket`, in place. It multiplies each leaf's matrices by the leaf's factor."""
    stacks = dict(stacks)
    ends = list(itertools.accumulate(piece.count for piece in bucket.pieces[:-1]))
    for piece, part in zip(bucket.pieces, jnp.split(results, ends)):
        stack = stacks[piece.leaf]
        rows, columns = stack.shape[:0:-1] if piece.transposed else stack.shape[1:]
        part = part[:, :rows, :columns]
        part = _transpose(part) if piece.transposed else part
        scaled = (factors[piece.leaf] * part.astype(stack.dtype)).astype(stack.dtype)
        stacks[piece.leaf] = lax.dynamic_update_slice_in_dim(stack, scaled, piece.start + round_number * piece.count, 0)
    return stacks


def _complement(plan: MatrixPlan, first: Bucket, second: Bucket) -> bool:
    """Returns whether devices with an empty slot in one bucket have so much work in the other that it saves time."""
    one, other = plan.bucket_flops(first), plan.bucket_flops(second)
    return TOLERATED_IMBALANCE * (one + other).max() < one.max() + other.max()


def _waves(plan: MatrixPlan) -> list[BucketGroup]:
    """Nothing hides the first wave's way out or the last one's way home, so the smallest waves go there."""
    buckets = sorted(
        (bucket for bucket in plan.buckets if bucket.rounds == 1), key=lambda b: -plan.method.pool_flops(b.pool)
    )
    waves: list[list[Bucket]] = []
    for bucket in buckets:
        partner = next((wave for wave in waves if len(wave) == 1 and _complement(plan, wave[0], bucket)), None)
        if partner:
            partner.append(bucket)
        else:
            waves.append([bucket])
    waves.sort(key=lambda wave: sum(b.pool.rows * b.pool.columns * max(b.owners, default=1) for b in wave))
    return [*waves[::2], *reversed(waves[1::2])]


class _Flight(NamedTuple):
    """Between two stages: the results that are to go home, the operands that have come, and what the device keeps."""

    finished: list[SentMatrices]
    arrived: list[list[SentMatrices]]
    kept: Any


@dataclasses.dataclass(frozen=True)
class _Device:
    """One device's part of an update.

    Attributes:
      others: Further operands, which travel out with the matrices and do not come home.
    """

    plan: MatrixPlan
    worker: Worker
    factors: Sequence[Any]
    others: list[Stacks]

    def _depart(self, stacks: Stacks, bucket: Bucket, round_number: Any = 0, zero: Any = None) -> list[SentMatrices]:
        operands = [read_bucket(each, bucket, self.plan, round_number) for each in (stacks, *self.others)]
        return [Route(bucket, self.plan).pack_shards(x if zero is None else x + zero) for x in operands]

    def _land(self, stacks: Stacks, bucket: Bucket, parcel: SentMatrices, round_number: Any = 0) -> Stacks:
        shards = Route(bucket, self.plan).unpack_shards(parcel)
        return write_bucket(stacks, bucket, round_number, shards, self.factors)

    def _go_out(self, wave: BucketGroup, departing: list[list[SentMatrices]]) -> list[list[SentMatrices]]:
        return [list(map(Route(bucket, self.plan).go_out, parcels)) for bucket, parcels in zip(wave, departing)]

    def _work(
        self, wave: BucketGroup, arrived: list[list[SentMatrices]], round_number: Any, kept: Any
    ) -> tuple[list[SentMatrices], Any]:
        routes = [Route(bucket, self.plan) for bucket in wave]
        operands = [list(map(route.unpack_matrices, parcels)) for route, parcels in zip(routes, arrived)]
        results, kept = self.worker(wave, operands, round_number, kept) if wave else ([], kept)
        return [route.pack_results(result) for route, result in zip(routes, results)], kept

    def run_on_cpu(self, stacks: Stacks, kept: Any) -> tuple[Stacks, Any]:
        """Each bucket waits for the one before the last.

        XLA drops an optimization barrier before it schedules on CPU, so the wait is a zero made from that result.
        """

        def one_round(bucket: Bucket, zero: Array, number: Any, carry: tuple[Stacks, Any]) -> tuple[Stacks, Any]:
            held, kept = carry
            arrived = self._go_out([bucket], [self._depart(held, bucket, number, zero)])
            (finished,), kept = self._work([bucket], arrived, number, kept)
            return self._land(held, bucket, Route(bucket, self.plan).go_home(finished), number), kept

        zeros = [jnp.float32(0)] * 2
        for bucket in self.plan.buckets:
            body = functools.partial(one_round, bucket, zeros[-2])
            start = {piece.leaf: stacks[piece.leaf] for piece in bucket.pieces}, kept
            held, kept = body(0, start) if bucket.rounds == 1 else lax.fori_loop(0, bucket.rounds, body, start)
            stacks = stacks | held
            first = bucket.pieces[0]
            zeros.append(0 * jnp.nan_to_num(stacks[first.leaf][first.start, 0, 0].real).astype(jnp.float32))
        return stacks, kept

    def run_on_accelerator(self, stacks: Stacks, kept: Any) -> tuple[Stacks, Any]:
        """Runs the long stacks' loops, and then the other buckets, wave by wave."""
        for bucket in self.plan.buckets:
            if bucket.rounds > 1:
                leaf = bucket.pieces[0].leaf
                held, kept = self._loop({leaf: stacks[leaf]}, bucket, kept)
                stacks = stacks | held
        waves: list[BucketGroup] = [[], [], *_waves(self.plan), [], []]
        flight = _Flight([], [], kept)
        for last, present, following in zip(waves, waves[1:], waves[2:]):
            departing = [self._depart(stacks, bucket) for bucket in following]
            home, flight = self._stage(last, present, following, flight, departing)
            for bucket, parcel in zip(last, home):
                stacks = self._land(stacks, bucket, parcel)
        return stacks, flight.kept

    def _loop(self, held: Stacks, bucket: Bucket, kept: Any) -> tuple[Stacks, Any]:
        """The first round stores what the second overwrites, and the last fetches its own matrices again."""
        wave = [bucket]

        def one_round(number: Array, carry: tuple[Stacks, _Flight]) -> tuple[Stacks, _Flight]:
            held, flight = carry
            departing = [self._depart(held, bucket, jnp.minimum(number + 1, bucket.rounds - 1))]
            (home,), flight = self._stage(wave, wave, wave, flight, departing, number)
            return self._land(held, bucket, home, jnp.maximum(number - 1, 0)), flight

        first = self._go_out(wave, [self._depart(held, bucket)])
        held, flight = lax.fori_loop(0, bucket.rounds, one_round, (held, _Flight(first[0][:1], first, kept)))
        home = Route(bucket, self.plan).go_home(flight.finished[0])
        return self._land(held, bucket, home, bucket.rounds - 1), flight.kept

    def _stage(
        self,
        last: BucketGroup,
        present: BucketGroup,
        following: BucketGroup,
        flight: _Flight,
        departing: list[list[SentMatrices]],
        round_number: Any = 0,
    ) -> tuple[list[SentMatrices], _Flight]:
        """Works on the present wave while the last goes home and the following comes. Returns what has come home.

        The barriers leave the scheduler nothing to run between the collectives' start and end but that work.
        """
        finished, arrived, departing = lax.optimization_barrier((flight.finished, flight.arrived, departing))
        home = [Route(bucket, self.plan).go_home(parcel) for bucket, parcel in zip(last, finished)]
        coming = self._go_out(following, departing)
        done, kept = self._work(present, arrived, round_number, flight.kept)
        home, done, coming = lax.optimization_barrier((home, done, coming))
        return home, _Flight(done, coming, kept)


def as_stacks(blocks: Sequence[Array], plan: MatrixPlan) -> Stacks:
    return dict(enumerate(map(as_matrices, blocks, plan.leaves)))


def run_on_device(
    plan: MatrixPlan,
    worker: Worker,
    blocks: Sequence[Array],
    factors: Sequence[Any],
    others: Sequence[Sequence[Array]] = (),
    kept: Any = None,
) -> tuple[list[Array], Any]:
    """Replaces the matrices in a device's `blocks` of the plan's leaves by what `worker` makes of them.

    Each leaf's are multiplied by its entry of `factors`. Scaling here lets the result be the update itself, where a
    later pass would need a temporary as large as a leaf.
    """
    device = _Device(plan, worker, factors, [as_stacks(each, plan) for each in others])
    run = device.run_on_cpu if plan.method.platform == "cpu" else device.run_on_accelerator
    stacks, kept = run(as_stacks(blocks, plan), kept)
    return [as_block(stacks[number], leaf, blocks[number].shape) for number, leaf in enumerate(plan.leaves)], kept


def leaf_specs(plan: MatrixPlan) -> list[P]:
    return [to_spec(leaf.spec) for leaf in plan.leaves]


def on_each_device(run: Callable[..., Any], mesh: Any, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """`mesh` is None on one device."""
    if mesh is None:
        return run
    return jax.shard_map(run, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
