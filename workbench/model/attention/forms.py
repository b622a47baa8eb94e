"""Causal attention on a mesh: choosing its form, and swapping a split of time for a split of heads around it.

Shapes are noted as B batch, H heads, G key heads, T time, K head size. Each form runs under the scope
`attention_<form>`, by which an audit knows it.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P

from workbench.devices import runtime
from workbench.model.attention import blockwise, fused
from workbench.sharding.rules import active_mesh, active_spec, constrain
from workbench.sharding.specs import Axes, axes_of, axes_size

Array = jax.Array
SHORT_ROW = 512  # up to here, all scores together are no larger than a few blocks


def block_size(length: int, platform: str) -> int:
    """A CPU's block stays in its cache. An accelerator's must be large enough to keep it busy."""
    return 256 if platform == "cpu" else 512 if length <= 4096 else 1024


def is_blockwise(form: str, length: int) -> bool:
    """Returns whether `model.attention` gives the blockwise form where no fused kernel is taken."""
    return form == "blockwise" or form == "auto" and length > SHORT_ROW


def _plain(query: Array, key: Array, value: Array, window: int | None) -> Array:
    _, heads, length, head_width = query.shape
    key, value = (jnp.repeat(y, heads // y.shape[1], axis=1) for y in (key, value))
    scores = jnp.matmul(query, key.mT, preferred_element_type=jnp.float32) / math.sqrt(head_width)  # [B, H, T, T]
    visible = jnp.tri(length, dtype=bool)
    if window is not None:
        visible &= ~jnp.tri(length, k=-window, dtype=bool)
    return jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)).astype(query.dtype) @ value


def _choose(form: str, query: Array, window: int | None) -> tuple[str, fused.Kernel]:
    device = runtime.target_of(active_mesh())
    length = query.shape[2]
    if form == "auto" and (kernel := fused.find_kernel(device, query, window)):
        return kernel.__name__, kernel
    if is_blockwise(form, length):
        block = min(length, block_size(length, device.platform))
        return "blockwise", functools.partial(blockwise.attend, block=block)
    return "plain", _plain


def _repeat_heads(x: Array, heads: int) -> Array:
    return jnp.repeat(x, heads // x.shape[1], axis=1)


def swapped_heads(heads: int, key_heads: int, ways: int) -> tuple[int, int]:
    """Returns how many query and key heads are sent to `ways` devices, which must each get whole groups.

    Key heads are repeated as often as that takes. Query heads that do not divide are padded.
    """
    if heads % ways:
        padded = -(-heads // ways) * ways
        return padded, padded
    return heads, math.lcm(key_heads, ways)


def _with_whole_rows(run: Callable[..., Array], axes: Axes, query: Array, key: Array, value: Array) -> Array:
    """Each device gives its part of time for all heads, and gets all of time for some, as in DeepSpeed-Ulysses."""
    heads = query.shape[1]
    sent_heads, sent_key_heads = swapped_heads(heads, key.shape[1], lax.axis_size(axes))
    key, value = (_repeat_heads(x, min(heads, sent_key_heads)) for x in (key, value))
    padding = ((0, 0), (0, sent_heads - heads), (0, 0), (0, 0))
    padded = (jnp.pad(x, padding) for x in (query, key, value))
    by_heads = [lax.all_to_all(x, axes, split_axis=1, concat_axis=2, tiled=True) for x in padded]
    mixed = run(*checkpoint_name(by_heads, blockwise.RESIDUALS))  # without remat, nothing is swapped twice
    by_time = lax.all_to_all(mixed, axes, split_axis=2, concat_axis=1, tiled=True)
    return checkpoint_name(by_time[:, :heads], blockwise.RESIDUALS)


def _attend(form: str, window: int | None, query: Array, key: Array, value: Array) -> Array:
    name, kernel = _choose(form, query, window)

    def run(*arrays: Array) -> Array:
        with jax.named_scope(f"attention_{name}"):
            return kernel(arrays[0], arrays[1], arrays[2], window)

    mesh = active_mesh()
    if mesh is None:
        return run(query, key, value)
    sizes = dict(mesh.shape)
    spec = active_spec(query.shape[:3], "batch", "heads", "context")
    time_axes = axes_of(spec[2])
    splits_time = axes_size(sizes, time_axes) > 1
    if name == "plain" and not splits_time:
        return constrain(run(query, key, value), "batch", "heads", None, None)
    key_heads = math.lcm(key.shape[1], axes_size(sizes, axes_of(spec[1])))
    key, value = (_repeat_heads(x, key_heads) for x in (key, value))
    local = functools.partial(_with_whole_rows, run, time_axes) if splits_time else run
    is_ours = name in ("plain", "blockwise")  # a fused kernel does not say along which axes its results vary
    return jax.shard_map(local, mesh=mesh, in_specs=P(*spec), out_specs=P(*spec), check_vma=is_ours)(query, key, value)


def attend(
    query: Array, key: Array, value: Array, form: str, window: int | None, is_windowed: bool | Array = True
) -> Array:
    """Returns [B, H, T, K] for a query [B, H, T, K], and a key and value [B, G, T, K].

    Args:
      query, key, value: Split as the rules say for `batch`, `heads` and `context`.
      form: The config's `model.attention`.
      window: A token sees so many tokens, itself among them, or with None all that came before.
      is_windowed: A traced scalar in a model where some layers have the window and others do not.
    """
    unlimited = functools.partial(_attend, form, None)
    if window is None or window >= query.shape[2]:
        return unlimited(query, key, value)
    limited = functools.partial(_attend, form, window)
    if is_windowed is True:
        return limited(query, key, value)
    return lax.cond(is_windowed, limited, unlimited, query, key, value)
