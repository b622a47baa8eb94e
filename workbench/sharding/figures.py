"""Pictures of a mesh, of one array, and of a tree of arrays."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch

from workbench.display import style
from workbench.display.style import Figure, device_color, new_figure
from workbench.sharding.layout import ArrayLayout, TreeLayout
from workbench.sharding.mesh_sizes import format_sizes
from workbench.sharding.specs import axes_of
from workbench.units import format_bytes, format_count, shorten

MAX_ROWS = 20
_LABEL = {"ha": "center", "va": "center", "bbox": {"facecolor": "white", "alpha": 0.85, "linewidth": 0, "pad": 1.5}}


def rectangle(x: float, y: float, width: float, height: float) -> list[tuple[float, float]]:
    return [(x, y), (x + width, y), (x + width, y + height), (x, y + height)]


def _name_devices(devices: Sequence[int]) -> str:
    if len(devices) > 2 and list(devices) == list(range(devices[0], devices[-1] + 1)):
        return f"{devices[0]}–{devices[-1]}"
    return ",".join(map(str, devices)) if len(devices) <= 4 else f"{devices[0]},{devices[1]},… ({len(devices)})"


def _label_blocks(axes: Any, labels: dict[tuple[int, int, float, float], str], width: float, height: float) -> None:
    """Names each block's holders, turned if blocks are narrow, or those of every few blocks if they are small.

    `labels` are by a block's column, row and centre. A block is `width` by `height` points.
    """
    long, short = 0.65 * style.SMALL * max(map(len, labels.values())) + 4, style.SMALL + 3
    flat = (math.ceil(long / width), math.ceil(short / height))
    turned = (math.ceil(short / width), math.ceil(long / height))
    every = min(flat, turned, key=math.prod)
    if math.prod(every) > 1:
        every = (2 * every[0] if every[0] > 1 else 1, 2 * every[1] if every[1] > 1 else 1)
    rotation = 0 if math.prod(flat) <= math.prod(turned) else 90
    for (column, row, x, y), label in labels.items():
        if column % every[0] == every[0] // 2 and row % every[1] == every[1] // 2:
            axes.text(x, y, label, fontsize=style.SMALL, rotation=rotation, **_LABEL)


def _draw_blocks(axes: Any, layout: ArrayLayout, names: Sequence[str], ids: Sequence[int] | None) -> None:
    """Draws the last two dimensions as a grid, once for each block of the others, striped with its holders' colours."""
    padding = max(0, 2 - len(layout.shape))
    *outer, rows, columns = (1,) * padding + layout.grid
    panels = math.prod(outer)
    across = min(panels, 4 if panels <= 16 else max(1, round(math.sqrt(2 * panels * rows / columns))))
    down = -(-panels // across)
    gap = 0.0 if panels == 1 else 0.3 if panels <= 16 else 0.1
    holders = defaultdict(list)
    for position, block in enumerate(layout.blocks.tolist()):
        holders[(0,) * padding + tuple(block)].append(ids[position] if ids else position)
    stripes, outlines, colors, labels = [], [], list[Any](), {}
    for (*lead, row, column), devices in holders.items():
        panel_row, panel_column = divmod(int(np.ravel_multi_index(lead, outer)) if outer else 0, across)
        x = panel_column * (1 + gap / 2) + column / columns
        y = panel_row * (1 + gap) + row / rows
        shown = devices[:: -(-len(devices) // 8)]
        # Copies are drawn as fine stripes, since a few wide ones would look like a further split.
        shown *= max(1, 96 // (across * columns * len(shown))) if len(shown) > 1 else 1
        width = 1 / columns / len(shown)
        stripes += [rectangle(x + i * width, y, width, 1 / rows) for i in range(len(shown))]
        colors += map(device_color, shown)
        outlines.append(rectangle(x, y, 1 / columns, 1 / rows))
        place = (panel_column * columns + column, panel_row * rows + row, x + 0.5 / columns, y + 0.5 / rows)
        labels[place] = _name_devices(devices)
        if 1 < panels <= 16 and row == column == 0:
            spans = [
                f"{i * n}:{(i + 1) * n}" if ways > 1 else ":" for i, n, ways in zip(lead, layout.shard_shape, outer)
            ]
            axes.text(x, y - 0.02, f"[{', '.join(spans)}, :, :]", fontsize=style.SMALL, va="bottom")
    points_across = 72 * (style.WIDTH - 0.8) / (1 + gap / 2)
    points_down = 72 * (_height(layout) - 0.7) / (1 + gap)
    _label_blocks(axes, labels, points_across / (across * columns), points_down / (down * rows))
    axes.add_collection(PolyCollection(stripes, facecolors=colors, linewidths=0))
    axes.add_collection(
        PolyCollection(outlines, facecolors="none", edgecolors="white", linewidths=2 if len(holders) <= 16 else 0.5)
    )
    axes.set(xlim=(0, across * (1 + gap / 2) - gap / 2), ylim=(down * (1 + gap) - gap, -gap / 2), xticks=[], yticks=[])
    axes.spines[:].set_visible(False)
    for axis, dim in list(zip((axes.xaxis, axes.yaxis), reversed(range(len(layout.shape))))):
        axis.set_label_text(style.wrap(names[dim], 36))
        most_ticks = 8 if layout.shape[dim] < 100_000 else 4
        edges = np.arange(0, layout.grid[dim] + 1, -(-layout.grid[dim] // most_ticks))
        if panels == 1:
            axis.set_ticks(edges / layout.grid[dim], [f"{int(edge) * layout.shard_shape[dim]:,}" for edge in edges])
    if outer:
        title = f"{'One panel per block of ' if panels > 1 else ''}{'; '.join(names[:-2])}"
        axes.set_title(style.wrap(title, 72), fontsize=9)


def _height(layout: ArrayLayout) -> float:
    return 1.5 if len(layout.shape) < 2 else 2.8 if math.prod(layout.grid[:-1]) <= 8 else 4.6


def _numbering(ids: Sequence[int] | None) -> str:
    return "Numbers are JAX's device ids." if ids else "Numbers are positions in the mesh."


def draw_mesh(sizes: dict[str, int], ids: Sequence[int] | None = None) -> Figure:
    """`ids` are those of the mesh's devices in order, if it has devices."""
    shape = tuple(sizes.values())
    layout = ArrayLayout("", shape, "int8", tuple((axis,) for axis in sizes), sizes)
    with new_figure(f"Mesh {format_sizes(sizes)}: where each device is", _height(layout), [_numbering(ids)]) as figure:
        axes = figure.subplots()
        _draw_blocks(axes, layout, [f"axis {axis} ({size})" for axis, size in sizes.items()], ids)
        for axis, size in zip((axes.xaxis, axes.yaxis), reversed(shape)) if math.prod(shape[:-2]) == 1 else ():
            shown = np.arange(0, size, -(-size // (16 if size <= 100 else 8)))
            axis.set_ticks((shown + 0.5) / size, map(str, shown))
    return figure


def draw_array(layout: ArrayLayout, ids: Sequence[int] | None = None) -> Figure:
    copies = f", each block on {layout.replicas:,} devices" if layout.replicas > 1 else ""
    title = (
        f"{layout.notation} on {format_sizes(layout.mesh)}: who holds each block\n"
        f"shard {list(layout.shard_shape)}, {format_bytes(layout.bytes_per_device)} per device{copies}"
    )
    names = [
        f"dim {dim}: {'split over ' + '×'.join(axes) if axes else 'whole'}"
        for dim, axes in enumerate(layout.dimensions)
    ]
    idle = [axis for axis, size in layout.mesh.items() if size > 1 and axis not in axes_of(layout.dimensions)]
    copied = f" Stripes are copies, along {' and '.join(idle)}." if idle else ""
    with new_figure(title, _height(layout), [_numbering(ids) + copied, *map(str, layout.fallbacks)]) as figure:
        _draw_blocks(figure.subplots(), layout, names, ids)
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


def _fallback_notes(groups: Sequence[tuple[str, list[ArrayLayout]]]) -> list[str]:
    affected: dict[str, list[str]] = defaultdict(list)
    for name, leaves in groups:
        for fallback in leaves[0].fallbacks:
            affected[f"{fallback.name} is replicated: {fallback.reason}"].append(name.rpartition("/")[2])
    notes = [textwrap.shorten(f"* {note} ({', '.join(names)})", 170) for note, names in affected.items()]
    return notes[:8] + [f"and {len(notes) - 8} more: see .table()"] * (len(notes) > 8)


def _describe_row(axes: Any, row: int, name: str, leaf: ArrayLayout | None) -> None:
    """Two lines: the name and the logical names, and under them the layout and its copies."""
    logical = f"  ({', '.join(map(str, leaf.logical))})" if leaf and leaf.logical else ""
    heading = shorten(name, max(30, 64 - len(logical))) + logical
    axes.text(0, row - 0.2 * bool(leaf), shorten(heading, 64), va="center", fontsize=style.SMALL)
    if leaf:
        copies = f", {leaf.replicas:,} copies" if leaf.replicas > 1 else ""
        described = shorten(f"{leaf.notation}{copies}{' *' * bool(leaf.fallbacks)}", 60)
        color = style.RED if any(not fallback.expected for fallback in leaf.fallbacks) else "#555"
        axes.text(0.03, row + 0.2, described, va="center", color=color, fontsize=style.SMALL)


def draw_tree(layout: TreeLayout) -> Figure:
    """One row per parameter, the largest first: logical names, layout, fallbacks and bytes per device."""
    groups = sorted(_group(layout).items(), key=lambda group: -sum(leaf.bytes_per_device for leaf in group[1]))
    shown = groups[:MAX_ROWS]
    rest = [leaf for _, leaves in groups[MAX_ROWS:] for leaf in leaves]
    rows = shown + [(f"({format_count(len(rest), 'smaller array')})", rest)] * bool(rest)
    totals = np.array([sum(leaf.bytes_per_device for leaf in leaves) for _, leaves in rows], float)
    unit, scale = style.byte_unit(totals.max())
    with new_figure(repr(layout).partition("\n")[0], 0.9 + 0.36 * len(rows), _fallback_notes(groups)) as figure:
        text, bars = figure.subplots(1, 2, width_ratios=[2.5, 1], sharey=True)
        leaves = [group[0] if name != "(scalars)" else None for name, group in shown] + [None] * bool(rest)
        for row, ((name, _), leaf) in enumerate(zip(rows, leaves)):
            _describe_row(text, row, name, leaf)
        own = np.array([leaf.bytes_per_device if leaf else total for leaf, total in zip(leaves, totals)], float)
        bars.barh(range(len(rows)), totals / scale, 0.6, color=style.SKY)
        bars.barh(range(len(rows)), own / scale, 0.6, color=style.BLUE)
        bars.set(xlabel=f"{unit} per device", yticks=[], ylim=(len(rows) - 0.5, -0.5))
        bars.locator_params(axis="x", nbins=3)
        text.axis("off")
        if (own < totals).any():
            handles = [Patch(color=style.BLUE, label="array"), Patch(color=style.SKY, label="its optimizer state")]
            bars.legend(handles=handles, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)
    return figure
