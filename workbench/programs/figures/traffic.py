"""The picture of what an audited program receives, and from whom."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.display import style
from workbench.display.style import Figure, new_figure
from workbench.programs.audit import Report
from workbench.programs.rows import headline, rows_of, size_text
from workbench.units import format_bytes, format_count, shorten

MAX_ROWS = 12
KIND_COLORS = dict(
    zip(("all-to-all", "all-gather", "all-reduce", "reduce-scatter", "collective-permute"), style.PALETTE)
)


def _rows(report: Report) -> list[tuple[str, float, str]]:
    """Returns a label, the bytes and a colour for each kind of collective, array and source line, the largest first."""
    totals: dict[tuple, float] = collections.defaultdict(float)
    for row in rows_of(report):
        totals[row.kind, row.label, bool(row.warning) and row.kind == "all-gather"] += row.bytes
    rows = [
        (f"{label}: {size_text(size)}{', mostly discarded' * wasted}", size, KIND_COLORS.get(kind, style.GREY))
        for (kind, label, wasted), size in totals.items()
    ]
    rows.sort(key=lambda row: -math.inf if math.isnan(row[1]) else -row[1])
    if len(rows) > MAX_ROWS:
        others = rows[MAX_ROWS - 1 :]
        size = sum(size for _, size, _ in others)
        rows[MAX_ROWS - 1 :] = [(f"{len(others)} others: {format_bytes(size)}", size, style.GREY)]
    return rows


def _draw_collectives(axes: Any, rows: list[tuple[str, float, str]], largest: float) -> None:
    unit, scale = style.byte_unit(largest)
    style.captioned_bars(axes, rows or [("No collectives", 0, style.GREY)], scale)
    axes.set(xlabel=f"{unit} received per device", xlim=(0, largest / scale or 1))


def _summary(report: Report) -> str:
    totals, *times = (line.strip().removesuffix(" for collectives") for line in headline(report))
    return "\n".join([totals.replace(", ", ",\n", 1), *times])


def _draw_reports(title: str, reports: Mapping[str, Report]) -> Figure:
    rows = [_rows(report) for report in reports.values()]
    largest = max((np.nan_to_num(size) for own in rows for _, size, _ in own), default=0)
    transfers = [report.transfers for report in reports.values()]
    largest_transfer = max(np.nan_to_num(matrix.max()) for matrix in transfers)
    unread = [f"Not read: {note}" for report in reports.values() for note in report.unread[:4]]
    heights = [0.3 * max(len(own), 1) for own in rows]
    matrix_rows = -(-len(reports) // 2)
    with new_figure(title, sum(heights) + 0.75 * len(rows) + 3 * matrix_rows, unread) as figure:
        upper, lower = style.stack(figure, [sum(heights) + 0.75 * len(rows), 3 * matrix_rows])
        charts = upper.subplots(len(rows), 1, height_ratios=heights, squeeze=False)[:, 0]
        for index, (name, report) in enumerate(reports.items()):
            _draw_collectives(charts[index], rows[index], largest)
            matrix = lower.add_subplot(matrix_rows, min(len(reports), 2), index + 1)
            when = f"by {shorten(name, 18)}" if name else "in all"
            style.draw_transfers(matrix, transfers[index], when, largest_transfer)
            if name:
                count = format_count(len(report.collectives), "collective")
                charts[index].set_title(f"{shorten(name, 30)}: {format_bytes(report.bytes)} in {count}", loc="left")
    return figure


def draw_report(report: Report) -> Figure:
    """The bytes of each kind of collective at each source line, over who sends them to whom."""
    return _draw_reports(_summary(report), {"": report})


def draw_reports(reports: Mapping[str, Report]) -> Figure:
    """Several audits on one scale."""
    ranked = sorted(reports, key=lambda name: reports[name].bytes)
    least, most = reports[ranked[0]].bytes, reports[ranked[-1]].bytes
    title = "What each device receives"
    if 0 < least < most:
        title += f": {style.number(most / least)} times as much under {ranked[-1]} as under {ranked[0]}"
    return _draw_reports(title, reports)
