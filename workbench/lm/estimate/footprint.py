"""What one device holds in a train step, by formula. docs/estimates.md has the assumptions."""

import math

import jax.numpy as jnp

from workbench.devices.hardware import DOUBLES_LOOPS
from workbench.lm.estimate.device_share import DeviceShare
from workbench.lm.language_model import step_options
from workbench.lm.losses import logits_chunk
from workbench.lm.model.attention.forms import block_size, is_blockwise
from workbench.lm.model.experts.dispatch import room_for
from workbench.lm.model.stack import prefetches
from workbench.lm.model.vocabulary import lookup_moves_less
from workbench.lm.rows import cut_batch


class Footprint:
    """A step of `share`, with these values for `train.microbatches` and `model.remat`.

    Attributes:
      rows, tokens: A device's share of one microbatch.
      schedule: The pipeline's, or None.
      layer_passes: How often a device takes a microbatch through a layer, a pipeline's idle ticks included.
      head_passes, head_tokens: How often it computes the embedding and the head, and for how many tokens.
      routed_rows: The room for choices that a device sends to the experts, at an even load.
      block: The side of the blockwise form's blocks, or None for plain attention.
      chunks: In how many chunks a device takes `head_tokens`' logits, or None if it takes them whole.
      prefetches: Whether weights are gathered a layer ahead.
      stream_axes: The axes of tensor parallelism, where they split the residual stream by its tokens.
    """

    def __init__(self, share: DeviceShare, microbatches: int, remat: bool):
        self.share = share
        self.remat = remat
        self.model = m = share.config.model
        ways, keeps_count = share.ways(share.batch_axes), share.shapes.keeps_microbatches
        self.microbatches, self.rows, self.schedule = cut_batch(
            share.config, microbatches, ways, share.stages, keeps_count
        )
        self.tokens = self.rows * m.context // share.ways(share.time_axes)
        schedule = self.schedule
        self.layer_passes = schedule.ticks * schedule.chunk if schedule else self.microbatches * m.layers
        self.head_passes = 1 if schedule else self.microbatches
        self.head_tokens = self.tokens * (schedule.microbatches_per_stage if schedule else 1)
        expert_ways = share.ways(share.expert_axes)
        self.routed_rows = expert_ways * room_for(self.tokens * m.top_k, expert_ways) if share.has_experts else 0
        in_blocks = is_blockwise(m.attention, m.context)
        self.block = min(m.context, block_size(m.context, share.platform)) if in_blocks else None
        chunk = logits_chunk(share.config, bool(schedule)) if share.shapes.has_features else None
        self.chunks = math.ceil(self.head_tokens / chunk) if chunk else None
        self.prefetches = not (m.factory or schedule) and prefetches(m, share.ways(share.token_axes))
        self.stream_axes = () if m.factory or self.tokens % share.ways(share.mlp_axes) else share.mlp_axes

    @property
    def attended(self) -> tuple[int, int]:
        """The elements of a microbatch's queries as attention gets them, and those of its keys."""
        per_head = self.rows * self.model.context * self.model.head_width
        return per_head * self.share.attended_heads, per_head * self.share.attended_key_heads

    @property
    def looks_up_in_place(self) -> bool:
        """Whether the embedding stays sharded, and its rows travel instead."""
        p = self.share
        if self.model.factory:
            return False
        return lookup_moves_less(self.head_tokens, p.vocab, p.gathered["embedding"][0], p.token_axes + p.stage_axes)

    def _pipeline_bytes(self) -> float:
        """A stage's gathered weights, the float32 sums of their gradients, and the microbatches that wait."""
        if not self.schedule:
            return 0
        p = self.share
        waiting = 2 * p.stages * self.head_tokens * self.model.width * p.itemsize / p.ways(self.stream_axes)
        return self.schedule.slots * (p.layer_weights * p.itemsize + p.trained_weights * 4) + waiting

    def _activation_bytes(self) -> float:
        """The most that the backward pass holds: what each layer saved, and one layer's or the logits' working set.

        The counts of live copies were read off the compiled steps in benchmarks/estimate.py and long_rows.py.
        """
        p, m = self.share, self.model
        size = p.itemsize
        stream = self.tokens * m.width
        hidden = 0 if p.has_experts else self.tokens * p.mlp
        queries, keys = self.attended
        scores = 4 * self.rows * p.attended_heads * (self.block or m.context) ** 2
        swapped_back = self.tokens * p.heads * m.head_width if p.time_axes else 0
        products = size * (stream + 2 * queries + 2 * keys + swapped_back + 2 * hidden)
        kept = 0 if self.remat else products + (0 if self.block else scores)
        saved = (
            self.layer_passes
            / self.head_passes
            * (jnp.dtype(m.dtype).itemsize * stream / p.ways(self.stream_axes) + kept)
        )
        saved += self._pipeline_bytes()
        weights = size * p.layer_weights
        layer = products + (4.5 if self.prefetches else 2) * weights  # gathered, their gradient, and those in flight
        layer += size * self.routed_rows * (5 * m.width + 4 * p.mlp)
        logits = self.head_tokens / (self.chunks or 1) * p.vocab
        if p.on_cpu:
            layer += size * (5 * stream + hidden) + 2 * scores
            head_copies = 3 if self.chunks else 0  # of the head and its gradient, in the loop over chunks
            loss = 3 * (4 * logits + size * stream) + head_copies * 4 * p.head_weights
            tables = 0 if self.looks_up_in_place else 4 * p.weights(("embedding", "head"))
            return saved + max(layer, loss) + tables
        layer += 2 * size * stream + 2.5 * scores
        head_gradient = 0 if p.frozen else p.head_weights
        loss = (4 + size) * logits + size * p.head_weights + (4 if self.chunks else size) * head_gradient
        loss += self.prefetches * weights
        options = step_options(p.config, p.sizes, p.platform, self.microbatches)
        if self.chunks and (options | p.config.placement.compiler_options).get(DOUBLES_LOOPS):
            loss += 4 * head_gradient  # each of the two passes has a buffer for the head's gradient
        return saved + max(layer, loss - p.param_bytes)  # the loss has the room of the gradients that follow it

    def memory(self) -> dict[str, float]:
        """Returns bytes by use."""
        p = self.share
        return ({"frozen weights": p.frozen_bytes} if p.frozen else {}) | {
            "parameters": p.param_bytes,
            "optimizer state": p.state_bytes - p.param_bytes - p.frozen_bytes,
            "gradients": p.param_bytes * (2 if self.head_passes > 1 else 1),
            "activations": self._activation_bytes(),
            "Muon buffers": p.muon.bytes,
        }

    def at_peak(self) -> dict[str, float]:
        """Muon runs after the backward pass, so only the larger of its buffers and the activations counts."""
        memory = self.memory()
        del memory[min("Muon buffers", "activations", key=memory.__getitem__)]
        return memory

    def peak_bytes(self) -> float:
        return sum(self.at_peak().values())
