"""All-reduce algorithms, for use inside `jax.shard_map`."""

import functools
import os
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from workbench.arguments import check_choice, is_array, wrong_type
from workbench.errors import WorkbenchError
from workbench.sharding.all_reduce.record import AllReduceRecord

Array = jax.Array
AxisName = str | tuple[str, ...]

ONE_SHOT_BYTES = 7 * 256 * 1024  # what one-shot receives where vLLM leaves it: 256 KiB from each of 7 peers


def _as_bits(collective: Callable[..., Array], x: Array, *arguments: Any, **options: Any) -> Array:
    """Runs a collective that only moves data. XLA on CPU would widen a half-precision float first."""
    if x.dtype not in (jnp.bfloat16, jnp.float16):
        return collective(x, *arguments, **options)
    return lax.bitcast_convert_type(collective(lax.bitcast_convert_type(x, jnp.uint16), *arguments, **options), x.dtype)


def _widen(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32)) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _add_rows(rows: Array) -> Array:
    """Adds in device order, so that every device rounds alike."""
    return functools.reduce(jnp.add, map(_widen, rows)).astype(rows.dtype)


def _gather(x: Array, axis: AxisName) -> Array:
    return _as_bits(lax.all_gather, x, axis, to="invarying")


def _chunks(x: Array, count: int) -> Array:
    return jnp.pad(x, (0, -x.size % count)).reshape(count, -1)


def _one_shot(x: Array, axis: AxisName, count: int) -> Array:
    return _add_rows(_gather(x, axis))


def _two_shot(x: Array, axis: AxisName, count: int) -> Array:
    """The reduce-scatter is an all-to-all and a local sum, which keeps the wire narrow and the sum wide."""
    return _gather(_add_rows(_as_bits(lax.all_to_all, _chunks(x, count), axis, 0, 0, tiled=True)), axis)


def _ring(x: Array, axis: AxisName, count: int) -> Array:
    """Partial sums go round in float32, then the finished chunks go round in the input's dtype."""
    chunks = _chunks(x, count)
    me = lax.axis_index(axis)
    onward = [(device, (device + 1) % count) for device in range(count)]
    partial = _widen(chunks[(me - 1) % count])
    for hop in range(2, count + 1):
        partial = lax.ppermute(partial, axis, onward) + _widen(chunks[(me - hop) % count])
    finished = partial.astype(x.dtype)
    if jax.typeof(me).manual_axis_type.varying:  # under check_vma, only a gather can prove that all devices agree
        return _gather(finished, axis)
    for hop in range(count):
        finished = _as_bits(lax.ppermute, finished, axis, onward) if hop else finished
        chunks = lax.dynamic_update_index_in_dim(chunks, finished, (me - hop) % count, 0)
    return chunks


_OURS = {"one_shot": _one_shot, "two_shot": _two_shot, "ring": _ring}
ALGORITHMS = ("native", *_OURS)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _reduce(x: Array, axis: AxisName, algorithm: str) -> Array:
    return _OURS[algorithm](x.ravel(), axis, lax.axis_size(axis)).ravel()[: x.size].reshape(x.shape)


@_reduce.defjvp
def _reduce_jvp(axis: AxisName, algorithm: str, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _reduce(primals[0], axis, algorithm), lax.psum(_widen(tangents[0]), axis).astype(tangents[0].dtype)


def _summand(leaf: Any) -> Array:
    """Returns a leaf as an array. Truth values are counted, as psum counts them."""
    if not is_array(leaf) and not isinstance(leaf, int | float | complex):
        raise wrong_type("x", "an array or a tree of arrays", leaf)
    array = jnp.asarray(leaf)
    return array.astype(jnp.int32) if array.dtype == bool else array


def all_reduce(
    x: Any, axis_name: AxisName, algorithm: str = "auto", table: AllReduceRecord | str | os.PathLike[str] | None = None
) -> Any:
    """Sums `x` over a mesh axis, like `jax.lax.psum`, inside `jax.shard_map`.

    All but "native" accumulate in float32 and give the same bits on every device.

    Args:
      x: An array or a pytree of them.
      axis_name: A mesh axis, or a tuple of them.
      algorithm: "native" (psum), "one_shot" (gather, then sum), "two_shot" (reduce-scatter, then gather),
        "ring", or "auto". Without a table, "auto" is one-shot while a device would receive at most
        1.75 MiB, which is 256 KiB on 8 devices, and two-shot beyond.
      table: A record from `measure_all_reduce`, or its JSON file. "auto" then takes what was fastest at
        the nearest size.

    Returns:
      The sums, in the shapes and dtypes of `x`. Truth values are counted in int32.
    """
    check_choice("algorithm", algorithm, (*ALGORITHMS, "auto"))
    axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
    if not isinstance(axis_name, Hashable) or axis_name is None or isinstance(axis_name, int) or is_array(axis_name):
        raise wrong_type("axis_name", "a mesh axis or a tuple of them", axis_name)
    try:
        devices = lax.axis_size(axis_name)
    except NameError:
        raise WorkbenchError(f"all_reduce must be called inside jax.shard_map over the axis {axis_name!r}.") from None
    record = table if table is None or isinstance(table, AllReduceRecord) else AllReduceRecord.load(table)
    if record and record.workload["devices"] != devices:
        raise WorkbenchError(
            f"The table was measured on {record.workload['devices']} devices, not {devices}. Measure again."
        )

    def reduce(leaf: Array) -> Array:
        size = leaf.size * leaf.dtype.itemsize
        chosen = algorithm
        if chosen == "auto":
            chosen = (
                record.fastest(size) if record else "one_shot" if size * (devices - 1) <= ONE_SHOT_BYTES else "two_shot"
            )
        return lax.psum(leaf, axis_name) if chosen == "native" or not size else _reduce(leaf, axis_name, chosen)

    return jax.tree.map(lambda leaf: reduce(_summand(leaf)), x)
