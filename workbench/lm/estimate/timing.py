"""How long each kind of work in a train step takes: its amount by formula, over the rate that it reaches."""

import math
from collections.abc import Iterable

from workbench.devices.hardware import Hardware
from workbench.lm.estimate import transfers
from workbench.lm.estimate.compiled import CompiledFootprint
from workbench.lm.estimate.footprint import Footprint
from workbench.lm.model.attention import fused
from workbench.lm.model.attention.blockwise import count_pairs
from workbench.lm.model.experts import grouped

# Where no kernel keeps a score on the chip: the bytes written and read for it, and its gradient, in a layer's passes.
_SCORE_BYTES_FORWARD = 16
_SCORE_BYTES_BACKWARD = 26
_EXPERT_PRODUCTS = 8  # three forward, two of them again, and three for the rows' gradients
_EXPERT_WEIGHTS = 3  # each takes one more product, for its own gradient
# The kernels in a layer's passes, and those that experts add. These are round counts of steps compiled for H100s.
_KERNELS_OF_A_LAYER = 80
_KERNELS_OF_EXPERTS = 130
_TILE = 128
_BUBBLE = "pipeline bubble"


def is_fused(step: Footprint, chip: Hardware) -> bool:
    m = step.model
    has_kernel = chip.fused_attention and fused.suits(chip.platform, m.context, m.head_width, m.dtype)
    return m.attention == "auto" and has_kernel


def has_grouped_kernel(step: Footprint, chip: Hardware) -> bool:
    sides = step.routed_rows, step.model.width, step.share.mlp
    return chip.platform == "tpu" or bool(chip.grouped_efficiency) and grouped.suits_kernel(sides, step.model.dtype)


def _scores(step: Footprint, chip: Hardware) -> float:
    """Returns how many scores a layer's forward pass computes, on average. The plain form skips none."""
    m = step.model
    block = fused.block_size(m.context, chip.platform) if is_fused(step, chip) else step.block or m.context
    windowed = sum(m.windowed) if m.sliding_window else 0
    pairs = windowed * count_pairs(m.context, block, m.sliding_window) if windowed else 0
    pairs += (m.layers - windowed) * count_pairs(m.context, block, None)
    return step.rows * step.share.attended_heads * pairs / m.layers * block**2


def _attention_flops(step: Footprint, chip: Hardware) -> float:
    """Two products forward and four backward, and a fifth where the scores are computed again."""
    recomputes = is_fused(step, chip) or step.block is not None
    products = 2 * (1 + step.remat) + 4 + recomputes
    return products * 2 * step.model.head_width * _scores(step, chip)


def _dense_flops(step: Footprint) -> float:
    p = step.share
    dense = p.active_weights - p.expert_weights
    return 2 * ((2 + step.remat) * dense + (p.trained_weights if p.frozen else dense)) * step.tokens


def _expert_seconds(step: Footprint, chip: Hardware) -> float:
    """Experts always compute their hidden layer again. Without a kernel, they also multiply their empty rows."""
    p, m = step.share, step.model
    if not p.has_experts:
        return 0.0
    gradients = 0 if p.frozen else _EXPERT_WEIGHTS
    row_flops = 2 * m.width * p.mlp
    if has_grouped_kernel(step, chip):
        flops = step.tokens * m.top_k * row_flops
        return _EXPERT_PRODUCTS * chip.grouped_seconds(flops) + gradients * chip.grouped_seconds(flops, of_weights=True)
    rows = math.prod(grouped.tiling(step.routed_rows, p.experts)) if p.experts > 1 else step.routed_rows
    return _product_seconds((_EXPERT_PRODUCTS + gradients) * rows * row_flops, m.dtype, chip)


def _streamed_by_a_layer(step: Footprint, chip: Hardware) -> float:
    """Returns what passes through memory outside the products."""
    p, m = step.share, step.model
    norms_and_sums = 10 * m.width
    rotations_and_turns = 4 * (p.heads + p.key_heads) * m.head_width
    gating = 3 * p.mlp * (m.top_k if p.has_experts else 1)
    # Backward costs twice a forward pass, and repeats one, since even without remat only products are saved.
    by_token = 4 * p.itemsize * (norms_and_sums + rotations_and_turns + gating)
    routing = 5 * 4 * step.routed_rows * m.width * p.itemsize  # each journey is read and written at both its ends
    gradients = p.itemsize + 2 * 4 if step.schedule else 3 * p.itemsize  # added to a float32 sum, or else gathered
    stay_on_chip = is_fused(step, chip) or p.on_cpu and step.block
    per_score = 0 if stay_on_chip else (1 + step.remat) * _SCORE_BYTES_FORWARD + _SCORE_BYTES_BACKWARD
    return step.tokens * by_token + routing + gradients * p.layer_weights + per_score * _scores(step, chip)


def _streamed_outside_the_layers(step: Footprint) -> float:
    p = step.share
    logits = (3 * 4 + p.itemsize) * p.vocab  # read for their maximum, sum and gradient, which is written
    weights = 3 * p.itemsize * p.head_weights + 3 * p.param_bytes  # gathered; gradients added up
    head = (step.chunks or 0) * 2 * (p.itemsize + 4) * p.head_weights  # each chunk reads it, and adds to its gradient
    return step.head_passes * (step.head_tokens * logits + weights + head) + 2 * (p.state_bytes - p.frozen_bytes)


def _product_seconds(flops: float, dtype: str, chip: Hardware) -> float:
    return chip.product_seconds(flops, 4 if dtype == "float32" else 2)


def _idle_share(rows: int, columns: int, cores: int) -> float:
    """A product's result is cut into tiles, which the cores take in waves. Returns the time lost, over that used."""
    waves = math.ceil(math.ceil(rows / _TILE) * math.ceil(columns / _TILE) / cores)
    return waves * cores * _TILE**2 / (rows * columns) - 1


def _small_kernels(step: Footprint, chip: Hardware) -> float:
    """Returns what a layer's passes lose to starting kernels, and to products that do not fill the cores."""
    p, m = step.share, step.model
    seconds = (_KERNELS_OF_A_LAYER + _KERNELS_OF_EXPERTS * p.has_experts) * chip.kernel_latency
    heads, keys = p.heads * m.head_width, p.key_heads * m.head_width
    weights = [(m.width, heads + 2 * keys), (heads, m.width)]  # XLA joins the products that share their input
    weights += [] if p.has_experts else [(m.width, 2 * p.mlp), (p.mlp, m.width)]
    for inputs, outputs in weights if chip.cores else ():
        results = [(step.tokens, outputs)] * (1 + step.remat) + [(step.tokens, inputs), (inputs, outputs)]
        lost = sum(_idle_share(rows, columns, chip.cores or 1) for rows, columns in results)
        seconds += lost * _product_seconds(2 * step.tokens * inputs * outputs, m.dtype, chip)
    return seconds


def _on_links(moved: Iterable[transfers.Transfer], step: Footprint, chip: Hardware) -> float:
    names = tuple(step.share.sizes)
    total = 0.0
    for transfer in moved:
        if transfer.bytes:
            span = step.share.ways(names[min(map(names.index, transfer.axes)) :])
            time = chip.seconds if transfer.is_ring else chip.all_to_all_seconds
            total += time(transfer.bytes, transfer.passes, step.share.ways(transfer.axes), span)
    return total


def _on_the_chip(step: Footprint, chip: Hardware) -> dict[str, float]:
    p, m = step.share, step.model
    if isinstance(step, CompiledFootprint):
        compute = _product_seconds(step.flops, m.dtype, chip)
        return {"compute": compute, "memory bandwidth": chip.memory_seconds(step.streamed_bytes)}
    attention = chip.attention_seconds(_attention_flops(step, chip), 4 if m.dtype == "float32" else 2)
    layer = {
        "compute": _product_seconds(_dense_flops(step), m.dtype, chip) + _expert_seconds(step, chip) + attention,
        "memory bandwidth": chip.memory_seconds(_streamed_by_a_layer(step, chip)),
    }
    if chip.cores or chip.kernel_latency:
        layer["small kernels"] = _small_kernels(step, chip)
    head = (4 if p.frozen else 6) * p.head_weights
    useful = step.microbatches * m.layers / p.stages
    seconds = {name: useful * each for name, each in layer.items()}
    seconds["compute"] += _product_seconds(head * step.head_tokens * step.head_passes, m.dtype, chip)
    seconds["memory bandwidth"] += chip.memory_seconds(_streamed_outside_the_layers(step))
    if step.schedule:
        seconds[_BUBBLE] = (step.layer_passes - useful) * sum(layer.values())
    return seconds


def activity_seconds(step: Footprint, chip: Hardware) -> dict[str, float]:
    """Returns the time of each activity if it ran alone."""
    muon = _product_seconds(step.share.muon.flops, step.share.muon.dtype, chip)
    return _on_the_chip(step, chip) | {
        "weight traffic": _on_links(transfers.weight_transfers(step), step, chip),
        "activation traffic": _on_links(transfers.activation_transfers(step), step, chip),
        "Muon": float(muon + _on_links(transfers.muon_transfers(step), step, chip)),
    }


def exposed_seconds(seconds: dict[str, float], chip: Hardware) -> dict[str, float]:
    """Returns what each activity adds to the step. Only weight traffic hides, behind the work on the chip.

    On a GPU, XLA runs one collective at a time. Where each layer waits for its activations, the weights' then hide
    hardly at all in the compiled programs, and are taken not to. A pipeline's travel before and after all its work.
    """
    if _BUBBLE in seconds or chip.platform == "gpu" and seconds["activation traffic"]:
        return seconds
    on_chip = seconds["compute"] + seconds["memory bandwidth"] + seconds.get("small kernels", 0)
    return seconds | {"weight traffic": chip.unhidden_seconds(seconds["weight traffic"], on_chip)}


def step_seconds(seconds: dict[str, float], chip: Hardware) -> float:
    return sum(exposed_seconds(seconds, chip).values())
