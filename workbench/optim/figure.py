"""The picture of which device works on which matrix."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.patches import Patch

from workbench.display import style
from workbench.display.style import Figure, new_figure
from workbench.optim.distribute.plan import REASONS, Bucket, MatrixPlan
from workbench.sharding.mesh_sizes import format_sizes
from workbench.units import shorten

MAX_DEVICES = 16
MAX_LEAVES = 16  # in the legend
MAX_SEGMENTS = 64  # of a bar. Past this, a leaf's matrices are drawn as one
_FLOP_UNITS = (("TFLOP", 1e12), ("GFLOP", 1e9), ("MFLOP", 1e6))


def _looks(leaf: int) -> dict[str, Any]:
    return {"facecolor": style.PALETTE[leaf % 8], "hatch": "//" * (leaf // 8 % 2), "edgecolor": "white"}


def _draw_bars(axes: Any, plan: MatrixPlan, devices: np.ndarray, amounts: Callable[[Bucket], np.ndarray]) -> Any:
    """Draws a segment for each matrix, given each device's `amounts` of a bucket. Returns the line of the mean."""
    segments: dict[int, list[tuple[int, int, float]]] = collections.defaultdict(list)  # leaf, matrices, amount of each
    for bucket in plan.buckets:
        each = amounts(bucket) / np.maximum(plan.matrices(bucket), 1)
        slots = plan.slots(bucket)
        for device in devices:
            leaves = collections.Counter(piece.leaf for piece, _ in slots[device])
            segments[device] += [(leaf, count * bucket.rounds, each[device]) for leaf, count in leaves.items()]
    for row, device in enumerate(devices):
        left = 0.0
        are_apart = sum(count for _, count, _ in segments[device]) <= MAX_SEGMENTS
        for leaf, count, amount in segments[device]:
            widths = np.full(count, amount) if are_apart else np.array([count * amount])
            axes.barh(row, widths, left=left + np.cumsum(widths) - widths, **_looks(leaf))
            left += widths.sum()
    mean = sum(amounts(bucket).mean() for bucket in plan.buckets)
    return axes.axvline(mean, color="black", linestyle="--", linewidth=1, label="an even share")


def draw_owners(plan: MatrixPlan) -> Figure:
    """One bar per device for its work, and a second for its state if the owners keep any."""
    devices = np.unique(np.linspace(0, len(plan.flops) - 1, MAX_DEVICES).round().astype(int))
    strategies = dict.fromkeys(bucket.strategy for bucket in plan.buckets)
    notes = [f"{strategy}: {REASONS[strategy]}" for strategy in strategies]
    notes += [shorten(f"AdamW: {', '.join(name for name, _ in plan.adam)}", 140)] * bool(plan.adam)
    verb = "orthogonalises" if plan.method.name == "Muon" else "owns"
    title = f"Who {verb} which matrix on {format_sizes(plan.sizes) or 'one device'}"
    flops_unit, flops = next(unit for unit in _FLOP_UNITS if plan.flops.max() >= unit[1] or unit[0] == "MFLOP")
    panels = {f"{flops_unit} per update": lambda bucket: plan.bucket_flops(bucket) / flops}
    if plan.state_bytes.any():
        unit, size = style.byte_unit(plan.state_bytes.max())
        panels[f"{unit} of state"] = lambda bucket: plan.matrices(bucket) * plan.method.state_bytes(bucket.pool) / size
    named = plan.leaves[:MAX_LEAVES]
    heights = [0.6 + 0.22 * len(devices), 0.17 * (len(named) + 1)]
    with new_figure(title, sum(heights) + 0.3, notes) as figure:
        places = figure.subplot_mosaic([list(panels), ["key"] * len(panels)], height_ratios=heights)
        for number, (label, amounts) in enumerate(panels.items()):
            even = _draw_bars(places[label], plan, devices, amounts)
            style.label_rows(places[label], [f"device {device}" if number == 0 else "" for device in devices])
            places[label].set_xlabel(label)
        handles = [
            Patch(label=f"{shorten(leaf.name, 30)}: {leaf.summary}", **_looks(i)) for i, leaf in enumerate(named)
        ]
        places["key"].legend(handles=[*handles, even], loc="center left", borderaxespad=0, labelspacing=0.3)
        places["key"].axis("off")
    return figure
