"""The picture of an audit's memory: how it rises and falls, and what is alive at its peak."""

import collections
from typing import Any

import numpy as np

from workbench.display import style
from workbench.display.style import Figure, new_figure
from workbench.programs.records import UNUSED
from workbench.programs.report import Report
from workbench.programs.rows import short_name, size_text, unused_bytes
from workbench.units import format_bytes, notation

MAX_ROWS = 8
_COLORS = {"argument": style.BLUE, "forward": style.GREEN, "backward": style.ORANGE, "": style.SKY}


def _draw_curve(axes: Any, report: Report) -> None:
    use = report.memory_use
    top = max(*use.curve, report.peak_bytes or 0, 1)
    unit, scale = style.byte_unit(top)
    curve = np.array(use.curve) / scale
    along = np.linspace(0, 100, len(curve) + 1)
    axes.stairs(curve, along, fill=True, color=style.GREY, alpha=0.5)
    axes.plot(along[curve.argmax() : curve.argmax() + 2].mean(), curve.max(), "v", color=style.RED, label="the peak")
    if report.peak_bytes:
        axes.axhline(report.peak_bytes / scale, color="black", linestyle="--", linewidth=1, label="the compiler's plan")
    if report.capacity and report.capacity < 1.1 * top:
        axes.axhline(report.capacity / scale, color=style.RED, linewidth=1, label="the chip's memory")
    labelled = set()
    for start, end, phase in use.loops:
        label = None if phase in labelled else f"a {phase} loop".replace("  ", " ")
        labelled.add(phase)
        axes.axvspan(along[start], along[min(end + 1, len(curve))], 0, 0.04, color=_COLORS[phase], label=label)
    axes.set(xlim=(0, 100), ylim=(0, 1.1 * top / scale), ylabel=f"{unit} on each device")
    axes.set_xlabel("% of the program's instructions; a loop's body stands once")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0, columnspacing=1)


def _rows(report: Report) -> list[tuple[str, int, str]]:
    equal = collections.Counter(report.memory_use.at_peak)
    rows = []
    for array, count in equal.items():
        shape = notation(array.dtype, array.shape)
        where = ", ".join(filter(None, (array.phase, array.source.partition(": ")[0])))
        label = f"{f'{count} × ' * (count > 1)}{short_name(array.name, 28)} {shape}, {where}"
        rows.append((label, count * array.bytes, _COLORS["argument" if array.source == "argument" else array.phase]))
    rows += [(UNUSED, unused_bytes(report), style.GREY)] * bool(unused_bytes(report))
    rows.sort(key=lambda row: -row[1])
    if len(rows) > MAX_ROWS:
        others = rows[MAX_ROWS - 1 :]
        rows[MAX_ROWS - 1 :] = [(f"{len(others):,} others", sum(size for _, size, _ in others), style.GREY)]
    return rows


def draw_memory(report: Report) -> Figure:
    rows = _rows(report)
    heights = [2.5, 0.3 * len(rows) + 0.8]
    peak = report.peak_bytes or max(report.memory_use.curve)
    notes = ["Shapes are one device's. Blue is an argument, green forward, and orange backward."]
    title = f"Memory peaks at {size_text(peak)} on each device"
    if report.fits is not None:
        title += f", and {'fits' if report.fits else 'does not fit'} in {size_text(report.capacity)}"
    with new_figure(title, sum(heights), notes) as figure:
        upper, lower = (part.subplots() for part in style.stack(figure, heights))
        _draw_curve(upper, report)
        unit, scale = style.byte_unit(max((size for _, size, _ in rows), default=1))
        captioned = [(f"{format_bytes(size)}: {label}", size, color) for label, size, color in rows]
        style.captioned_bars(lower, captioned, scale)
        lower.set_xlabel(unit)
        lower.set_title("Alive at the peak", loc="left")
    return figure
