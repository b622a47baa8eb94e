"""Causal attention on a mesh: choosing its form, and swapping a split of time for a split of heads around it.

Shapes are noted as B batch, H heads, G key heads, T time, K head size. Each form runs under the scope
`attention_<form>`, with `_window_<tokens>` if it has one, by which an audit knows it and counts its work.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P

from workbench.arguments import check_whole, is_array, wrong_type
from workbench.errors import WorkbenchError
from workbench.lm.model.attention import blockwise, fused, plain
from workbench.sharding.rules import active_device, active_mesh, active_spec, constrain, per_device
from workbench.sharding.specs import Axes, axes_of, axes_size

Array = jax.Array
SHORT_ROW = 512  # up to here, all scores together are no larger than a few blocks


_form = contextvars.ContextVar("attention", default="auto")


@contextlib.contextmanager
def use_form(form: str) -> Iterator[None]:
    """Makes `attention` follow a config's `model.attention` while a model is traced."""
    token = _form.set(form)
    try:
        yield
    finally:
        _form.reset(token)


def block_size(length: int, platform: str) -> int:
    """A CPU's block stays in its cache. An accelerator's must be large enough to keep it busy."""
    return 256 if platform == "cpu" else 512 if length <= 4096 else 1024


def is_blockwise(form: str, length: int) -> bool:
    """Returns whether `model.attention` gives the blockwise form where no fused kernel is taken."""
    return form == "blockwise" or form == "auto" and length > SHORT_ROW


def _choose(query: Array, window: int | None) -> tuple[str, fused.Kernel]:
    form = _form.get()
    device = active_device()
    length = query.shape[2]
    if form == "auto" and (found := fused.find_kernel(device, query, window)):
        return found
    if is_blockwise(form, length):
        block = min(length, block_size(length, device.platform))
        return "blockwise", functools.partial(blockwise.attend, block=block)
    return "plain", plain.attend


def _first_positions(documents: Array) -> Array:
    """Numbers each document by the position of its first token. A number that comes again begins a new document."""
    begins = documents != jnp.roll(documents, 1, axis=1)
    return lax.cummax(jnp.where(begins, jnp.arange(documents.shape[1]), 0), axis=1)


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


def _with_whole_rows(
    run: Callable[..., Array], axes: Axes, query: Array, key: Array, value: Array, documents: Array | None
) -> Array:
    """Each device gives its part of time for all heads, and gets all of time for some, as in DeepSpeed-Ulysses."""
    heads = query.shape[1]
    sent_heads, sent_key_heads = swapped_heads(heads, key.shape[1], lax.axis_size(axes))
    key, value = (_repeat_heads(x, min(heads, sent_key_heads)) for x in (key, value))
    padding = ((0, 0), (0, sent_heads - heads), (0, 0), (0, 0))
    padded = (jnp.pad(x, padding) for x in (query, key, value))
    by_heads = [lax.all_to_all(x, axes, split_axis=1, concat_axis=2, tiled=True) for x in padded]
    if documents is not None:
        documents = lax.all_gather(documents, axes, axis=1, tiled=True)
    mixed = run(*checkpoint_name(by_heads, blockwise.RESIDUALS), documents)  # without remat, nothing is swapped twice
    by_time = lax.all_to_all(mixed, axes, split_axis=2, concat_axis=1, tiled=True)
    return checkpoint_name(by_time[:, :heads], blockwise.RESIDUALS)


def _attend(query: Array, key: Array, value: Array, documents: Array | None, window: int | None) -> Array:
    name, kernel = _choose(query, window)

    def run(query: Array, key: Array, value: Array, documents: Array | None) -> Array:
        with jax.named_scope(f"attention_{name}" + f"_window_{window}" * bool(window)):
            return kernel(query, key, value, window, None if documents is None else _first_positions(documents))

    mesh = active_mesh()
    if mesh is None:
        return run(query, key, value, documents)
    sizes = dict(mesh.shape)
    spec = active_spec(query.shape[:3], "batch", "heads", "context")
    time_axes = axes_of(spec[2])
    splits_time = axes_size(sizes, time_axes) > 1
    if name == "plain" and not splits_time:
        return constrain(run(query, key, value, documents), "batch", "heads", None, None)
    key_heads = math.lcm(key.shape[1], axes_size(sizes, axes_of(spec[1])))
    key, value = (_repeat_heads(x, key_heads) for x in (key, value))
    local = functools.partial(_with_whole_rows, run, time_axes) if splits_time else run
    is_ours = name in ("plain", "blockwise")  # a fused kernel does not say along which axes its results vary
    in_specs = (spec, spec, spec, P(spec[0], spec[2]))
    return per_device(local, in_specs, spec, check_vma=is_ours)(query, key, value, documents)


def _check_shapes(query: Array, key: Array, value: Array, documents: Array | None) -> None:
    for name, x in {"query": query, "key": key, "value": value}.items():
        if not is_array(x) or x.ndim != 4:
            raise wrong_type(
                f"attention's {name}", "an array of [rows, time, heads, head size]", getattr(x, "shape", x)
            )
    rows, time, heads, width = query.shape
    if key.shape != value.shape or key.shape != (rows, time, key.shape[2], width) or heads % key.shape[2]:
        raise WorkbenchError(
            f"attention got a query of {query.shape}, a key of {key.shape} and a value of {value.shape}. The key and "
            "the value must have the query's shape, or fewer heads that divide the query's."
        )
    if documents is not None and getattr(documents, "shape", None) != (rows, time):
        raise wrong_type("attention's documents", f"an array of {(rows, time)}", getattr(documents, "shape", documents))


def attention(
    query: Array, key: Array, value: Array, documents: Array | None = None, window: int | None = None
) -> Array:
    """Causal attention, in the fastest form that the chip has, and across the mesh axis `context` within a run.

    Args:
      query: `[rows, time, heads, head size]`. Scores are divided by the square root of the head size.
      key, value: The same, or with fewer heads, each of which then serves a group of the query's.
      documents: `[rows, time]`, such as `batch.documents`. A token sees only the run of equal numbers that it is in.
      window: A token sees so many tokens, itself among them. By default it sees all that came before.

    Returns:
      An array with the query's shape and dtype.

    Example:
      >>> mixed = wb.attention(query, key, value, batch.documents)
    """
    _check_shapes(query, key, value, documents)
    if window is not None and check_whole("attention's window", window) >= query.shape[1]:
        window = None
    query, key, value = (x.astype(query.dtype).swapaxes(1, 2) for x in (query, key, value))
    return _attend(query, key, value, documents, window).swapaxes(1, 2)
