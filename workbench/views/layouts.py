"""Pictures of a mesh, of one array, and of a tree of arrays."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch

from workbench.sharding.layout import ArrayLayout, TreeLayout
from workbench.sharding.sizes import format_sizes
from workbench.units import format_bytes
from workbench.views import style
from workbench.views.style import Figure, device_color, new_figure

MAX_ROWS = 24
_LABEL = {"ha": "center", "va": "center", "bbox": {"facecolor": "white", "alpha": 0.85, "linewidth": 0, "pad": 1.5}}


def rectangle(x: float, y: float, width: float, height: float) -> list[tuple[float, float]]:
    return [(x, y), (x + width, y), (x + width, y + height), (x, y + height)]


def _name_devices(devices: Sequence[int]) -> str:
    if len(devices) > 2 and list(devices) == list(range(devices[0], devices[-1] + 1)):
        return f"{devices[0]}–{devices[-1]}"
    return ",".join(map(str, devices)) if len(devices) <= 4 else f"{devices[0]},{devices[1]},… ({len(devices)})"


def _draw_blocks(axes: Any, layout: ArrayLayout, names: Sequence[str]) -> None:
    """Draws the last two dimensions as a grid, once for each block of the others, striped with its holders' colours."""
    padding = max(0, 2 - len(layout.shape))
    *outer, rows, columns = (1,) * padding + layout.grid
    panels = math.prod(outer)
    across = min(panels, 4 if panels <= 16 else round(math.sqrt(2 * panels * rows / columns)))
    down, gap = -(-panels // across), 0.0 if panels == 1 else 0.3 if panels <= 16 else 0.1
    holders = defaultdict(list)
    for device, block in enumerate(layout.blocks.tolist()):
        holders[(0,) * padding + tuple(block)].append(device)
    stripes, outlines, colors = [], [], list[Any]()
    font = min(9.0, 190 / (across * columns * (1 + gap)) / min(layout.replicas, 3), 210 / (down * rows * (1 + gap)))
    for (*lead, row, column), devices in holders.items():
        panel = int(np.ravel_multi_index(lead, outer)) if outer else 0
        x, y = panel % across * (1 + gap / 2) + column / columns, panel // across * (1 + gap) + row / rows
        shown = devices[:: -(-len(devices) // 8)]
        # Copies are drawn as fine stripes, since a few wide ones would look like a further split.
        shown *= max(1, 96 // (across * columns * len(shown))) if len(shown) > 1 else 1
        width = 1 / columns / len(shown)
        stripes += [rectangle(x + i * width, y, width, 1 / rows) for i in range(len(shown))]
        colors += map(device_color, shown)
        outlines.append(rectangle(x, y, 1 / columns, 1 / rows))
        if font >= 5.5:
            axes.text(x + 0.5 / columns, y + 0.5 / rows, _name_devices(devices), fontsize=font, **_LABEL)
        if 1 < panels <= 16 and row == column == 0:
            spans = [
                f"{i * n}:{(i + 1) * n}" if ways > 1 else ":" for i, n, ways in zip(lead, layout.shard_shape, outer)
            ]
            axes.text(x, y - 0.02, f"[{', '.join(spans)}, :, :]", fontsize=8, va="bottom")
    axes.add_collection(PolyCollection(stripes, facecolors=colors, linewidths=0))
    axes.add_collection(
        PolyCollection(outlines, facecolors="none", edgecolors="white", linewidths=2 if len(holders) <= 64 else 0.5)
    )
    axes.set(xlim=(0, across * (1 + gap / 2) - gap / 2), ylim=(down * (1 + gap) - gap, -gap / 2), xticks=[], yticks=[])
    axes.spines[:].set_visible(False)
    for axis, dim in list(zip((axes.xaxis, axes.yaxis), reversed(range(len(layout.shape))))):
        axis.set_label_text(names[dim])
        edges = np.arange(0, layout.grid[dim] + 1, -(-layout.grid[dim] // 8))
        if panels == 1:
            axis.set_ticks(edges / layout.grid[dim], map(str, edges * layout.shard_shape[dim]))
    if outer:
        axes.set_title(
            f"{'One panel per block of ' if panels > 1 else ''}{'; '.join(names[:-2])}", fontsize=9, wrap=True
        )


def draw_mesh(sizes: dict[str, int]) -> Figure:
    shape = tuple(sizes.values())
    layout = ArrayLayout("", shape, "int8", tuple((axis,) for axis in sizes), sizes)
    with new_figure(
        f"Mesh {format_sizes(sizes)}: devices by position", 7, 1.8 if len(shape) == 1 else 3 + math.prod(shape) / 128
    ) as figure:
        axes = figure.subplots()
        _draw_blocks(axes, layout, [f"axis {axis} ({size})" for axis, size in sizes.items()])
        for axis, size in zip((axes.xaxis, axes.yaxis), reversed(shape)) if math.prod(shape[:-2]) == 1 else ():
            shown = np.arange(0, size, -(-size // 16))
            axis.set_ticks((shown + 0.5) / size, map(str, shown))
    return figure


def draw_array(layout: ArrayLayout) -> Figure:
    copies = f", each block on {layout.replicas} devices" if layout.replicas > 1 else ""
    title = (
        f"{layout.notation} on {format_sizes(layout.mesh)}: who holds each block\n"
        f"shard {list(layout.shard_shape)}, {format_bytes(layout.bytes_per_device)} per device{copies}"
    )
    names = [
        f"dim {dim}: {'split over ' + '×'.join(axes) if axes else 'whole'}"
        for dim, axes in enumerate(layout.dimensions)
    ]
    height = 2.2 if len(layout.shape) < 2 else 3.8 if math.prod(layout.grid) <= 16 else 5.5
    with new_figure(title, 7, height) as figure:
        _draw_blocks(figure.subplots(), layout, names)
        if layout.fallbacks:
            figure.supxlabel("\n".join(map(str, layout.fallbacks)), fontsize=8)
    return figure


def _group(layout: TreeLayout) -> dict[str, list[ArrayLayout]]:
    """Joins each parameter with its optimizer moments, which lie alike and whose paths end alike."""
    groups: dict[str, list[ArrayLayout]] = {}
    by_tail: dict[tuple, str] = {}
    for leaf in sorted(layout.leaves, key=lambda leaf: (leaf.name.count("/"), "params" not in leaf.name)):
        parts = leaf.name.split("/")
        tails = [(tuple(parts[i:]), leaf.notation) for i in range(1, len(parts))]
        is_moment = bool({"mu", "nu"} & set(parts))
        name = next(
            (by_tail[tail] for tail in tails if is_moment and tail in by_tail), leaf.name if leaf.shape else "(scalars)"
        )
        groups.setdefault(name, []).append(leaf)
        by_tail |= {} if is_moment else dict.fromkeys(tails[:2], name)
    return groups


def draw_tree(layout: TreeLayout) -> Figure:
    """One row per parameter, the largest first: bytes per device, layout, logical names and fallbacks."""
    groups = sorted(_group(layout).items(), key=lambda group: -sum(leaf.bytes_per_device for leaf in group[1]))
    shown, rest = groups[:MAX_ROWS], [leaf for _, leaves in groups[MAX_ROWS:] for leaf in leaves]
    notes: dict[str, list[str]] = defaultdict(list)
    for name, leaves in groups:
        for fallback in leaves[0].fallbacks:
            notes[f"{fallback.name} is replicated: {fallback.reason}"].append(name.rpartition("/")[2])
    lines = [textwrap.shorten(f"* {note} ({', '.join(names)})", 150) for note, names in notes.items()]
    lines = lines[:8] + [f"and {len(lines) - 8} more: see .table()"] * (len(lines) > 8)
    title = repr(layout).partition("\n")[0]
    with new_figure(title, 11, 1.3 + 0.25 * (len(shown) + bool(rest)) + 0.16 * len(lines)) as figure:
        bars, text = figure.subplots(1, 2, width_ratios=[1, 2.1], sharey=True)
        rows = shown + [(f"({len(rest)} smaller arrays)", rest)] * bool(rest)
        unit, scale = style.byte_unit(sum(leaf.bytes_per_device for leaf in rows[0][1]))
        for row, (name, leaves) in enumerate(rows):
            own, total = leaves[0].bytes_per_device / scale, sum(leaf.bytes_per_device for leaf in leaves) / scale
            bars.barh(row, [total, own] if row < len(shown) else total, color=[style.SKY, style.BLUE])
            if row < len(shown) and name != "(scalars)":
                leaf = leaves[0]
                color = style.RED if any(not fallback.expected for fallback in leaf.fallbacks) else "black"
                text.text(0, row, leaf.notation + " *" * bool(leaf.fallbacks), va="center", color=color, fontsize=8)
                text.text(0.53, row, f"×{leaf.replicas}", va="center", fontsize=8)
                text.text(0.62, row, ", ".join(map(str, leaf.logical or ())), va="center", fontsize=8, color="#444")
        for x, heading in ((0, "layout"), (0.53, "copies"), (0.62, "logical names")):
            text.text(x, -0.7, heading, va="bottom", weight="bold", fontsize=8)
        text.axis("off")
        style.label_rows(bars, [style.shorten(name, 40) for name, _ in rows])
        bars.set_xlabel(f"{unit} per device")
        if any(len(leaves) > 1 and leaves[0].shape for _, leaves in shown):
            handles = [Patch(color=style.BLUE, label="array"), Patch(color=style.SKY, label="its optimizer state")]
            bars.legend(handles=handles, loc="lower right", fontsize=8)
        if lines:
            figure.supxlabel("\n".join(lines), fontsize=8, x=0.01, ha="left")
    return figure
