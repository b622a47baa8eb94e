"""What one device receives in a train step, by formula. docs/estimates.md has the assumptions."""

import collections
import dataclasses
from collections.abc import Iterator

from workbench.devices.hardware import received_fraction
from workbench.lm.estimate.footprint import Footprint
from workbench.sharding.specs import Axes

_COMBINED_BYTES = 30 * 2**20  # XLA's default threshold on GPUs


@dataclasses.dataclass(frozen=True)
class Transfer:
    """Collectives along `axes`: the bytes that a device receives in all of them, and how many passes they make."""

    axes: Axes
    bytes: float
    passes: float
    is_ring: bool = True


def _collective(step: Footprint, kind: str, axes: Axes, each: float, calls: float) -> Transfer:
    """`calls` collectives in a step, each on a whole array of `each` bytes."""
    received = calls * each * received_fraction(kind, step.share.ways(axes)) if axes else 0
    is_ring = kind not in ("all-to-all", "collective-permute")
    return Transfer(axes, received, calls * (2 if kind == "all-reduce" else 1), is_ring)


def _gathered_and_reduced(
    step: Footprint, name: str, each: float, gathers: float, sums: float, itemsize: int | None = None
) -> Iterator[Transfer]:
    """The gradient's elements have `itemsize` bytes, if that is not the size of the gathered ones."""
    p = step.share
    axes, _ = p.gathered[name]
    is_layer = name.startswith("layers/")
    sharing = p.token_axes if is_layer else p.token_axes + p.stage_axes
    own = p.expert_axes if name.startswith("layers/expert_") else ()
    others = tuple(axis for axis in sharing if axis not in axes + own)
    yield _collective(step, "all-gather", axes, each, gathers)
    if name in p.frozen:
        return
    each *= (itemsize or p.itemsize) / p.itemsize
    # XLA on CPU writes a reduce-scatter as an all-reduce and a slice.
    yield _collective(step, "all-reduce" if p.on_cpu else "reduce-scatter", axes, each, sums)
    yield _collective(step, "all-reduce", others, each / p.ways(axes), sums)


def _layer_weights(step: Footprint, name: str) -> Iterator[Transfer]:
    p, layers = step.share, step.model.layers
    axes, elements = p.gathered[name]
    each = elements * p.itemsize / layers
    if schedule := step.schedule:
        stack = schedule.slots * each
        yield from _gathered_and_reduced(step, name, stack, 1, 1)
        reorderings = 1 if layers % p.stages else 2 if schedule.rounds > 1 else 0
        yield _collective(
            step, "all-to-all", p.stage_axes, stack / p.ways(axes), (1 + (name in p.params)) * reorderings
        )
        return
    spare = step.prefetches  # the loop fetches and reduces one layer for nothing
    count = step.microbatches
    yield from _gathered_and_reduced(step, name, each, count * (2 * layers + spare), count * (layers + spare))


def _share_of_a_call(step: Footprint, name: str) -> float:
    """XLA combines a layer's small collectives into one. Where weights are gathered ahead, it combines them all."""
    p = step.share
    sizes = {each: elements for each, (_, elements) in p.gathered.items() if each.startswith("layers/")}
    if step.prefetches:
        return sizes[name] / sum(sizes.values())
    return min(1, sizes[name] * p.itemsize / step.model.layers / _COMBINED_BYTES)


def weight_transfers(step: Footprint) -> Iterator[Transfer]:
    """Gathering weights, forward and backward, and reducing their gradients."""
    p, m = step.share, step.model
    for name, (axes, elements) in p.gathered.items():
        if name.startswith("layers/"):
            share = _share_of_a_call(step, name)
            yield from (dataclasses.replace(each, passes=share * each.passes) for each in _layer_weights(step, name))
            continue
        if name == "embedding" and step.looks_up_in_place:
            others = tuple(axis for axis in p.token_axes + p.stage_axes if axis not in axes)
            vectors = step.head_tokens * m.width * p.itemsize
            yield _collective(step, "all-to-all", axes, vectors, (1 + (name in p.params)) * step.head_passes)
            if name in p.params:
                yield _collective(step, "all-reduce", others, p.params[name].bytes_per_device, step.head_passes)
            if not m.tie_embeddings:
                continue
        itemsize = 4 if name == "embedding" and not step.looks_up_in_place else None
        passes = step.head_passes
        yield from _gathered_and_reduced(step, name, elements * p.itemsize, passes, passes, itemsize)


def _between_stages(step: Footprint) -> Iterator[Transfer]:
    """Each tick passes a microbatch on. All of them come from and go to the stages that embed and score them."""
    if schedule := step.schedule:
        p = step.share
        each = step.tokens * step.model.width * p.itemsize / p.ways(step.stream_axes)
        yield _collective(step, "collective-permute", p.stage_axes, each, 2 * schedule.ticks)
        yield _collective(step, "all-gather", p.stage_axes, each * p.stages * schedule.microbatches_per_stage, 4)


def activation_transfers(step: Footprint) -> Iterator[Transfer]:
    """Tensor parallelism's collectives, the swaps around attention, the journeys to the experts, and the pipeline's."""
    p, m, passes = step.share, step.model, step.layer_passes
    stream = step.tokens * m.width * p.itemsize
    # XLA on CPU reduces the gradient from each projection by itself. Elsewhere it adds them first.
    from_qkv, from_mlp = (3 if p.key_axes else 1, 2) if p.on_cpu else (1, 1)
    reduction = "reduce-scatter" if step.stream_axes and not p.on_cpu else "all-reduce"
    yield _collective(step, reduction, p.head_axes, stream, passes * (1 + step.remat + from_qkv))
    yield _collective(step, reduction, p.mlp_axes, stream, passes * (1 + from_mlp))
    yield _collective(step, "all-gather", step.stream_axes, stream, 6 * passes)  # twice: forward, again, backward
    ends = step.head_tokens * m.width * p.itemsize
    yield _collective(step, "all-reduce", p.vocab_axes, ends, 2 * step.head_passes)
    yield _collective(step, "all-gather", step.stream_axes, ends, step.head_passes)
    if not p.key_axes:
        keys = step.tokens * m.key_heads * m.head_width * p.itemsize
        yield _collective(step, "all-reduce", p.head_axes, keys, 2 * passes)
    swapped = sum(step.attended) * p.itemsize / 2  # the mean of the queries, keys, values and outputs
    yield _collective(step, "all-to-all", p.time_axes, swapped, 4 * passes * (2 + step.remat))
    routed = step.routed_rows * m.width * p.itemsize
    yield _collective(step, "all-to-all", p.expert_axes, routed, 5 * passes)  # two forward, and three backward
    yield from _between_stages(step)


def muon_transfers(step: Footprint) -> Iterator[Transfer]:
    yield from (Transfer(axes, received, 1) for axes, received in step.share.muon.traffic)


def traffic(step: Footprint) -> dict[str, float]:
    """Returns the bytes received, by the mesh axes of the collective."""
    totals: dict[str, float] = collections.defaultdict(float)
    for transfer in (*weight_transfers(step), *activation_transfers(step), *muon_transfers(step)):
        if transfer.bytes:
            totals[",".join(axis for axis in step.share.sizes if axis in transfer.axes)] += transfer.bytes
    return dict(totals)
