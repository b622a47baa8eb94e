"""The decoder's layers one after another: as a scan, as a scan that fetches weights ahead, or as a pipeline."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from workbench.lm.model.attention.blockwise import RESIDUALS
from workbench.lm.model.batch import Batch
from workbench.lm.model.config import ModelConfig
from workbench.lm.model.experts.mixture import counted_tokens
from workbench.lm.model.layer import AXES, Weights, training_block
from workbench.lm.model.pipeline import Stream, active_schedule, run_pipeline
from workbench.lm.model.prefetching import scan_ahead
from workbench.lm.model.rope import rotations
from workbench.lm.model.weights import copies_of, token_ways

Array = jax.Array

LEAST_LAYERS_AHEAD = 8  # prefetching costs the traffic of one more layer
# Even without remat only products are saved, so that gathered weights are never kept for the backward pass.
_SAVE_PRODUCTS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_saveable, jax.checkpoint_policies.save_only_these_names(RESIDUALS)
)


class _Rows(NamedTuple):
    """What the layers need to know of a batch's rows. What they do not need is None."""

    documents: Array | None
    positions: Array | None
    scored: Array | None
    is_there: Array | None

    @classmethod
    def of(cls, config: ModelConfig, batch: Batch) -> "_Rows":
        """A row with nothing to score is padding, unless the whole batch is only to be read."""
        packing = (batch.documents, batch.positions) if batch.is_packed else (None, None)
        is_there = batch.scored.any(1) | ~batch.scored.any()
        counted = (counted_tokens(config, batch.scored), is_there) if config.experts else (None, None)
        return cls(*packing, *counted)


def _shared(config: ModelConfig, length: int, rows: _Rows, is_busy: Any = True) -> tuple:
    positions = jnp.arange(length)[None] if rows.positions is None else rows.positions
    counted = (rows.scored, rows.is_there & is_busy) if config.experts else None
    return rows.documents, *rotations(config, positions, length), counted


def prefetches(config: ModelConfig, ways: int) -> bool:
    """Returns whether weights are fetched a layer ahead, where `ways` devices split the tokens."""
    return ways > 1 and config.layers >= LEAST_LAYERS_AHEAD and not config.unroll


def _dtype(config: ModelConfig, name: str, weight: Array) -> str:
    return weight.dtype.name if name.endswith("_norm") or name == "router" else config.dtype


def run_layers(config: ModelConfig, stream: Stream, weights: Weights, batch: Batch) -> Stream:
    schedule = active_schedule()
    is_unrolled = config.unroll and not schedule
    policy = None if config.remat else _SAVE_PRODUCTS

    @functools.partial(jax.checkpoint, policy=policy, prevent_cse=is_unrolled and config.remat)
    def layer(stream: Stream, fetched: Weights, own: Weights, shared: tuple) -> Stream:
        return training_block(config, stream, own | fetched, shared)

    def fetch(shards: Weights, tokens: int, stacked: tuple[str, ...] = ()) -> Weights:
        return {
            name: copies_of(shard, _dtype(config, name, shard), (*stacked, *AXES[name]), tokens)
            for name, shard in shards.items()
        }

    rows = _Rows.of(config, batch)
    share = functools.partial(_shared, config, batch.tokens.shape[1])
    gathered = {name: stack for name, stack in weights.items() if name in AXES}
    own = {name: stack for name, stack in weights.items() if name not in AXES}
    if schedule:
        stacks = {name: (stack.astype(_dtype(config, name, stack)), AXES[name]) for name, stack in gathered.items()}
        fetch_stacks = functools.partial(fetch, stacked=("layers",))
        return run_pipeline(schedule, layer, share, fetch_stacks, stream, stacks, own, rows)
    shared, tokens = share(rows), len(stream[0])
    if prefetches(config, token_ways(tokens)):
        return scan_ahead(layer, functools.partial(fetch, tokens=tokens), stream, gathered, own, shared)
    return jax.lax.scan(lambda x, w: (layer(x, {}, w, shared), None), stream, weights, unroll=config.unroll)[0]
