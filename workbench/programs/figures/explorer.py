"""A widget that shows an audited program's source, and draws the collectives of the chosen line."""

import math
from collections.abc import Mapping
from typing import Any

import ipywidgets as widgets

from workbench.arguments import wrong_type
from workbench.display.widgets import SummarizedBox, as_html, fitted, new_picture
from workbench.programs.figures.page import Line, listings
from workbench.programs.profiles.profile import Profile
from workbench.programs.report import Report
from workbench.programs.rows import describe_row, headline
from workbench.programs.source_lines import Frame
from workbench.sharding.reshard.figure import draw_collective

MAX_DRAWN = 4
MAX_LINES_SHOWN = 16
_MONOSPACE = """<style>
.wb-source select, .wb-source option {font-family: var(--jp-code-font-family, monospace) !important; font-size: 12px}
</style>"""


def _option(line: Line, margin: int) -> str:
    """A list drops plain spaces, and with them the indentation."""
    return f"{line.margin:>{margin}} │{line.number or '':>4} {line.text}".replace(" ", "\N{NO-BREAK SPACE}")


def _cost(line: Line) -> tuple[float, float, float]:
    size = sum(row.bytes for row in line.rows)
    return line.measured, math.inf if math.isnan(size) else size + bool(line.rows), line.held


class AuditExplorer(SummarizedBox):
    def __init__(self, report: Report, measured: Mapping[Frame, float] | None = None):
        self.report = report
        self._listings = listings(report, measured)
        self.file = widgets.Dropdown(options=list(self._listings), description="file", **fitted())
        self.line = widgets.Select(layout={"width": "calc(100% - 4px)"})
        self.line.add_class("wb-source")
        self.details = widgets.VBox()
        title = "\n".join(line.strip() for line in headline(report))
        hint = "The margin has the bytes that a device receives, and how long it waits. Choose a line."
        if measured:
            hint = "The margin has each line's measured time, and the bytes that a device receives. Choose a line."
        heading = widgets.HTML(_MONOSPACE + as_html(f"{title}\n{hint}" if self._listings else title))
        super().__init__("Audit explorer", [heading, self.file, self.line, self.details][: 4 if self._listings else 1])
        self.keep_summary(repr(report))
        self.file.observe(self._list, "value")
        self.line.observe(self._draw, "index")
        if self._listings:
            self._list()

    def _list(self, _: Any = None) -> None:
        lines = self._listings[self.file.value]
        margin = max(len(line.margin) for line in lines)
        self.line.unobserve(self._draw, "index")
        self.line.options = [(_option(line, margin), position) for position, line in enumerate(lines)]
        self.line.rows = min(max(len(lines), 2), MAX_LINES_SHOWN)
        self.line.index = max(range(len(lines)), key=lambda position: _cost(lines[position]))
        self.line.observe(self._draw, "index")
        self._draw()

    def _draw(self, _: Any = None) -> None:
        if self.line.index is None:
            return
        rows = self._listings[self.file.value][self.line.index].rows
        parts = [] if rows else [widgets.HTML(as_html("This line causes no collective."))]
        for position, row in enumerate(rows):
            figure = draw_collective(row, self.report.mesh) if position < MAX_DRAWN else None
            parts.append(widgets.HTML(as_html("\n".join(line.strip() for line in describe_row(row)))))
            if figure:
                parts.append(new_picture())
                parts[-1].value = figure._repr_png_()
        replaced, self.details.children = self.details.children, parts
        for part in replaced:
            part.close()


def audit_explorer(report: Report | Profile) -> widgets.Widget:
    """Returns a widget with the program's source, and each line's traffic in its margin.

    Choosing a line shows its collectives, each drawn as the reshard that it is.

    Args:
      report: An audit, or a profile, whose measured times are then in the margin too. The source is read from the
        files that it names, as they are now.

    Returns:
      A widget.
    """
    if isinstance(report, Profile):
        return AuditExplorer(report.report, report.seconds_by_frame)
    if not isinstance(report, Report):
        raise wrong_type("report", "a report from wb.audit or wb.load_audit, or a profile", report)
    return AuditExplorer(report)
