"""A bucket's journey, out to the devices that work on it and home again. It runs inside `shard_map`.

Each way has three parts: packing, the collectives, and unpacking. A schedule can then put work beside the collectives.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from workbench.optim.distribute.plan import Bucket, MatrixPlan
from workbench.optim.distribute.work import Blocks
from workbench.sharding.specs import Axes, axes_size

Array = jax.Array

_FLOAT16_PEAK = 2.0**15  # the largest entry of a shard on the wire, which leaves 39 binary orders below it


class SentMatrices(NamedTuple):
    """`[count, rows, columns]` as they travel, and in float16 each shard's largest magnitude."""

    values: Array
    peaks: Array | None = None


def _collective(kind: Callable[..., Array], parcel: SentMatrices, axes: Axes, **options: Any) -> SentMatrices:
    return jax.tree.map(lambda x: kind(x, axes, tiled=True, **options), parcel) if axes else parcel


def _shuffled(x: Array, axis: int, sizes: Sequence[int], order: Sequence[int]) -> Array:
    """Reads `axis` as several dimensions of `sizes`, and puts those in another `order`."""
    split = x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])
    return jnp.moveaxis(split, [axis + dim for dim in order], range(axis, axis + len(order))).reshape(x.shape)


def _in_order(x: Array, axis: int, blocks: Blocks) -> Array:
    """Turns a side that was joined shard by shard into that of the whole matrix."""
    if not blocks:
        return x
    interleaved = np.arange(2 * len(blocks)).reshape(2, -1).T.ravel()
    return _shuffled(x, axis, np.ravel(blocks, order="F").tolist(), interleaved.tolist())


def _by_shard(x: Array, axis: int, blocks: Blocks) -> Array:
    """The inverse of `_in_order`."""
    if not blocks:
        return x
    shards_first = np.arange(2 * len(blocks)).reshape(-1, 2).T.ravel()
    return _shuffled(x, axis, np.ravel(blocks).tolist(), shards_first.tolist())


@dataclasses.dataclass(frozen=True)
class Route:
    """Takes shards to where they are worked on, as whole matrices or as slices of their columns, and back."""

    bucket: Bucket
    plan: MatrixPlan

    def pack_shards(self, x: Array) -> SentMatrices:
        pool = self.bucket.pool
        if self.bucket.strategy == "sharded":
            padding = -x.shape[-1] % self._ways(pool.replica_axes + pool.row_axes)
            x = self._own_share(jnp.pad(x, [(0, 0), (0, 0), (0, padding)]), axis=2)
        elif self.bucket.owners:
            slots = np.maximum(np.cumsum(self._filled()) - 1, 0)  # an empty slot repeats a matrix
            x = self._own_share(x if self.bucket.even else x[slots], axis=0)
        return self._encode(x)

    def go_out(self, parcel: SentMatrices) -> SentMatrices:
        pool = self.bucket.pool
        if self.bucket.strategy == "sharded":
            return _collective(lax.all_to_all, parcel, pool.row_axes, split_axis=2, concat_axis=1)
        return _collective(lax.all_to_all, parcel, pool.shard_axes, split_axis=0, concat_axis=0)

    def unpack_matrices(self, parcel: SentMatrices) -> Array:
        x = self._decode(parcel)
        pool = self.bucket.pool
        if not self.bucket.owners:
            return x
        by_sender = x.reshape(self._ways(pool.row_axes), self._ways(pool.column_axes), -1, *x.shape[1:])
        joined = by_sender.transpose(2, 0, 3, 1, 4).reshape(-1, pool.rows, pool.columns)
        return _in_order(_in_order(joined, 1, pool.row_blocks), 2, pool.column_blocks)

    def pack_results(self, x: Array) -> SentMatrices:
        if self.bucket.owners:
            pool = self.bucket.pool
            rows, columns = self.plan.shard_shape(pool)
            x = _by_shard(_by_shard(x, 1, pool.row_blocks), 2, pool.column_blocks)
            blocks = x.reshape(len(x), -1, rows, self._ways(pool.column_axes), columns)
            x = blocks.transpose(1, 3, 0, 2, 4).reshape(-1, rows, columns)
        return self._encode(x)

    def go_home(self, parcel: SentMatrices) -> SentMatrices:
        pool = self.bucket.pool
        if self.bucket.strategy == "local":
            return parcel
        if self.bucket.strategy == "sharded":
            parcel = _collective(lax.all_to_all, parcel, pool.row_axes, split_axis=1, concat_axis=2)
            return _collective(lax.all_gather, parcel, pool.replica_axes, axis=2)
        parcel = _collective(lax.all_to_all, parcel, pool.shard_axes, split_axis=0, concat_axis=0)
        return _collective(lax.all_gather, parcel, pool.replica_axes)

    def unpack_shards(self, parcel: SentMatrices) -> Array:
        """Columns of padding may remain, which `write_bucket` drops."""
        x = self._decode(parcel)
        return x if self.bucket.even else x[np.flatnonzero(self._filled())]

    def _ways(self, axes: Axes) -> int:
        return axes_size(self.plan.sizes, axes)

    def _filled(self) -> np.ndarray:
        """Returns, for each slot of each owner in turn, whether it holds a matrix."""
        owners = self.bucket.owners
        return (np.arange(max(owners)) < np.asarray(owners)[:, None]).ravel()

    def _own_share(self, x: Array, axis: int) -> Array:
        if not (replica_axes := self.bucket.pool.replica_axes):
            return x
        share = x.shape[axis] // self._ways(replica_axes)
        return lax.dynamic_slice_in_dim(x, lax.axis_index(replica_axes) * share, share, axis)

    def _encode(self, x: Array) -> SentMatrices:
        wire = self.plan.wire_dtype(self.bucket)
        peaks = None
        if self.plan.method.scaled_half and self.bucket.owners:
            peaks = jnp.abs(x).max((1, 2), keepdims=True).astype(jnp.float32)
            x = x / jnp.where(peaks > 0, peaks, 1) * _FLOAT16_PEAK
        x = x.astype(wire)
        # Halves travel as their bits, since XLA on CPU would widen them.
        return SentMatrices(lax.bitcast_convert_type(x, jnp.uint16) if wire.itemsize == 2 else x, peaks)

    def _decode(self, parcel: SentMatrices) -> Array:
        x = lax.bitcast_convert_type(parcel.values, self.plan.wire_dtype(self.bucket))
        return x if parcel.peaks is None else x.astype(jnp.float32) / _FLOAT16_PEAK * parcel.peaks
