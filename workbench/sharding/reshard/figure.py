"""Pictures of a reshard plan: what each device holds at each stage, who sends what, and XLA's figure beside ours."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection

from workbench.display import style
from workbench.display.style import Figure, device_color, new_figure
from workbench.errors import WorkbenchError
from workbench.programs.rows import Row
from workbench.sharding.figures import rectangle
from workbench.sharding.mesh_sizes import format_sizes
from workbench.sharding.reshard.plan import ReshardPlan, plan_reshard
from workbench.sharding.reshard.steps import Step
from workbench.units import format_bytes, notation, shorten

MAX_DEVICES_DRAWN = 8
MAX_DEVICES_COMPILED = 256  # past this, XLA takes seconds to compile its own reshard
_PITCH = 1.15
_ROW_PITCH = 1.5  # with room for the stage's name


def _senders(step: Step, device: int) -> np.ndarray:
    if step.peers is None:
        return np.array([], int)
    return step.peers[:, device] if step.kind == "permute" else step.peers[(step.peers == device).any(axis=1)][0]


def origins(plan: ReshardPlan, stage: int, device: int) -> dict[int, int]:
    """Returns the cells that `device` holds after so many steps, and the device on which each began."""
    held = [plan.cells, *(step.cells for step in plan.steps)]
    cells = np.sort(held[stage][device])
    holders = np.full(len(cells), device)
    for step, before in reversed(list(zip(plan.steps[:stage], held))):
        for receiver, wanted in [(holder, np.flatnonzero(holders == holder)) for holder in np.unique(holders)]:
            lacking = wanted[~np.isin(cells[wanted], before[receiver])]
            senders = _senders(step, receiver)
            rows, columns = np.nonzero(np.isin(before[senders], cells[lacking]))
            holders[np.searchsorted(cells, before[senders[rows], columns])] = senders[rows]
    return dict(zip(cells.tolist(), holders.tolist()))


def stage_names(plan: ReshardPlan) -> list[str]:
    names = ["Before"]
    for number, step in enumerate(plan.steps, 1):
        names.append(f"After step {number}, {step}: receives {format_bytes(step.bytes)}")
    return names if plan.steps else ["Before and after: nothing moves"]


def _draw_stages(axes: Any, plan: ReshardPlan, stages: Sequence[int], names: Sequence[str] = ()) -> None:
    """Draws the whole array once per device and stage, coloured where that device holds it."""
    count = len(plan.cells)
    devices = np.unique(np.linspace(0, count - 1, MAX_DEVICES_DRAWN).round().astype(int)).tolist()
    *outer, rows, columns = (1, 1)[len(plan.grid) :] + plan.grid
    slabs = math.prod(outer)
    across = next(n for n in range(math.isqrt(slabs), 0, -1) if slabs % n == 0)
    pitch_x, pitch_y, gap = 1 / across, across / slabs, 0.05 if 1 < slabs <= 16 else 0
    width, height = pitch_x - gap, pitch_y - gap
    empty, held, colors = [], [], []
    color_of = functools.cache(device_color)
    for row, stage in enumerate(stages):
        name = shorten(names[row] if names else stage_names(plan)[stage], 80)
        axes.text(0, row * _ROW_PITCH - 0.08, name, va="bottom", fontsize=9)
        for column, device in enumerate(devices):
            corners = [
                (column * _PITCH + s % across * pitch_x, row * _ROW_PITCH + s // across * pitch_y) for s in range(slabs)
            ]
            empty += [rectangle(x, y, width, height) for x, y in corners]
            for cell, origin in origins(plan, stage, device).items():
                (x, y), (i, j) = corners[cell // (rows * columns)], divmod(cell % (rows * columns), columns)
                held.append(rectangle(x + j * width / columns, y + i * height / rows, width / columns, height / rows))
                colors.append(color_of(origin))
    axes.add_collection(PolyCollection(empty, facecolors=style.EMPTY, linewidths=0))
    edges = "white" if max(rows * slabs // across, columns * across) <= 16 else colors
    axes.add_collection(PolyCollection(held, facecolors=colors, edgecolors=edges, linewidths=0.4))
    for column, device in enumerate(devices):
        name = f"device {device}" if count <= 10 else f"{device:,}"
        axes.text(column * _PITCH + 0.5, -0.6, name, ha="center", va="bottom", fontsize=style.SMALL)
        bar = rectangle(column * _PITCH, -0.56, 1 - gap, 0.08)
        axes.add_collection(PolyCollection([bar], facecolors=[device_color(device)]))
    axes.set(xlim=(0, MAX_DEVICES_DRAWN * _PITCH - 0.1), ylim=(len(stages) * _ROW_PITCH - 0.45, -0.9), aspect="equal")
    axes.axis("off")


def _key(plan: ReshardPlan) -> list[str]:
    key = "Squares show what a device holds of the array, coloured by the device that it came from."
    if math.prod(plan.grid[:-2]) > 1:
        key += f" Each slab is a block of dim {', '.join(map(str, range(len(plan.grid) - 2)))}."
    if len(plan.cells) > MAX_DEVICES_DRAWN:
        key += f" {MAX_DEVICES_DRAWN} of the {len(plan.cells):,} devices are drawn."
    return [key]


def _title(plan: ReshardPlan) -> str:
    return f"{plan.source.notation}  →  {plan.target.notation}  on {format_sizes(plan.source.mesh)}"


def _draw_comparison(axes: Any, plan: ReshardPlan) -> None:
    sizes: dict[str, float] = {"minimum": plan.minimum_bytes, "this plan": plan.bytes}
    labels = list(map(format_bytes, sizes.values()))
    if len(plan.cells) <= MAX_DEVICES_COMPILED:
        xla = plan.xla()
        sizes[f"XLA ({xla.target})"] = xla.bytes or 0
        labels.append("does not compile" if xla.error else format_bytes(xla.bytes or 0))
    else:
        sizes["XLA"] = 0
        labels.append("ask plan.xla()")
    bars = axes.barh(range(3), np.array(list(sizes.values()), float), 0.5, color=[style.GREY, style.BLUE, style.RED])
    axes.bar_label(bars, labels, padding=3, fontsize=style.SMALL)
    style.label_rows(axes, list(sizes))
    axes.set(title="Most that a device receives", xticks=[], xlim=(0, 1.7 * max(*sizes.values(), 1)))
    axes.spines["bottom"].set_visible(False)


def draw_plan(plan: ReshardPlan) -> Figure:
    stages = range(len(plan.steps) + 1)
    heights = [0.35 + 0.97 * len(stages), 2.9]
    with new_figure(_title(plan), sum(heights), _key(plan)) as figure:
        upper, lower = style.stack(figure, heights)
        _draw_stages(upper.subplots(), plan, stages)
        matrix, bars = lower.subplots(1, 2, width_ratios=[1.25, 1])
        style.draw_transfers(matrix, plan.transfers)
        _draw_comparison(bars, plan)
    return figure


def draw_stage(plan: ReshardPlan, stage: int) -> Figure:
    """One stage under the one before it, and the bytes of the step between them, on the whole plan's scale."""
    with new_figure(_title(plan), 5.6, _key(plan), fitted=False) as figure:
        _draw_stages(figure.add_axes((0.02, 0.56, 0.96, 0.36)), plan, range(max(0, stage - 1), stage + 1))
        sent = plan.transfers_of(plan.steps[max(0, stage - 1) : stage])
        when = f"in step {stage}" if stage else "before step 1"
        style.draw_transfers(figure.add_axes((0.3, 0.15, 0.4, 0.35)), sent, when, plan.transfers.max())
    return figure


def draw_collective(row: Row, mesh: Mapping[str, int]) -> Figure | None:
    """One row of an audit, as what each device holds before it and after. None if its specs do not say."""
    array = row.array
    if array.before is None or array.after is None or row.kind == "collective-permute" or not array.shape:
        return None
    try:
        plan = plan_reshard(array.shape, array.before, array.after, mesh)
    except WorkbenchError:  # such as a collective over a part of an axis, or over too many devices
        return None
    before, after = (notation(array.dtype, array.shape, spec) for spec in (array.before, array.after))
    is_sum = "reduce" in row.kind
    names = [f"Before: {before}{', as partial sums' * is_sum}", f"After: {after}{', summed' * is_sum}"]
    with new_figure(shorten(row.label, 66), 2.3, _key(plan), fitted=False) as figure:
        _draw_stages(figure.add_axes((0.02, 0.14, 0.96, 0.76)), plan, (0, len(plan.steps)), names)
    return figure
