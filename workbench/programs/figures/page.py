"""An audit as HTML: its source with the report's rows beside it, and a page that needs no script or other file."""

import base64
import collections
import html
import linecache
import math
from collections.abc import Mapping
from typing import NamedTuple

from workbench.display.style import Figure
from workbench.programs.comparison import Comparison
from workbench.programs.figures.memory import draw_memory
from workbench.programs.figures.timeline import draw_timeline
from workbench.programs.figures.traffic import draw_report
from workbench.programs.report import Report
from workbench.programs.rows import Row, describe_row, headline, rows_of, size_text
from workbench.programs.source_lines import Frame
from workbench.units import format_seconds, notation
from workbench.urls import hide_secrets

CONTEXT_LINES = 5
MAX_LINE_LENGTH = 200
NO_FILE = "(no line)"
MAX_TABLE_ROWS = 200
_LEAST_HELD_SHARE = 0.02  # of the peak, for an array to be shown at its line
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body {font: 15px/1.45 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em; background: white}
img {max-width: 100%; vertical-align: top}
pre, .source {font: 13px/1.4 ui-monospace, monospace; overflow-x: auto}
.source div, summary {white-space: pre}
summary {background: #fff3d6; cursor: pointer; list-style: none}
details pre {margin: 0.3em 0 0.6em 4em; color: #444}
.table {max-height: 32em; overflow: auto}
table {border-collapse: collapse; font-size: 13px}
th, td {padding: 2px 10px 2px 0; text-align: left; border-bottom: 1px solid #ddd}
td:first-child {text-align: right; white-space: nowrap}
</style>
"""


class Line(NamedTuple):
    """`number` is 0 where lines are left out. `held` is its bytes at the peak, and `measured` its time in a trace."""

    number: int
    text: str
    rows: tuple[Row, ...] = ()
    held: float = 0
    measured: float = 0

    @property
    def margin(self) -> str:
        waited = sum(row.waiting_seconds for row in self.rows)
        parts = [f"{format_seconds(self.measured)} measured"] * bool(self.measured)
        parts += [size_text(sum(row.bytes for row in self.rows))] * bool(self.rows)
        parts += [format_seconds(waited)] * bool(waited and not self.measured)
        return ", ".join(parts + [f"holds {size_text(self.held)}"] * bool(self.held))


def _source(file: str) -> list[str]:
    """A report may come from anyone, so it can show only Python files and notebook cells."""
    is_cell = file.startswith("<") and file in linecache.cache
    linecache.checkcache(file)
    return linecache.getlines(file) if file.endswith(".py") or is_cell else []


def _lines(file: str, blamed: dict[int, Line]) -> list[Line]:
    source = _source(file)
    near = {number + offset for number in blamed for offset in range(-CONTEXT_LINES, CONTEXT_LINES + 1)}
    lines: list[Line] = []
    for number in sorted(number for number in near if number in blamed or 0 < number <= len(source)):
        if lines and source and number > lines[-1].number + 1:
            lines.append(Line(0, "⋮"))
        text = source[number - 1] if 0 < number <= len(source) else "(the source is not on this machine)" * bool(number)
        shown = hide_secrets(text).rstrip().expandtabs()[:MAX_LINE_LENGTH]
        lines.append(blamed.get(number, Line(number, ""))._replace(text=shown))
    return lines


def listings(report: Report, measured: Mapping[Frame, float] | None = None) -> dict[str, list[Line]]:
    """Returns, by a title for each file, its costly lines and those around them. The costliest file comes first."""
    rows: dict[Frame, list[Row]] = collections.defaultdict(list)
    for row in rows_of(report):
        rows[row.frame or Frame(NO_FILE, 0)].append(row)
    held: dict[Frame, float] = collections.defaultdict(float)
    for array in report.memory_use.at_peak:
        if array.frame and array.bytes >= _LEAST_HELD_SHARE * (report.peak_bytes or 0):
            held[array.frame] += array.bytes
    measured = measured or {}
    by_file: dict[str, dict[int, Line]] = collections.defaultdict(dict)
    for frame in {**rows, **held, **measured}:
        by_file[frame.file][frame.line] = Line(frame.line, "", tuple(rows[frame]), held[frame], measured.get(frame, 0))

    def total(file: str) -> float:
        return sum(row.bytes for line in by_file[file].values() for row in line.rows)

    def rank(file: str) -> tuple[float, float]:
        seconds = sum(line.measured for line in by_file[file].values())
        return -seconds, -math.inf if math.isnan(total(file)) else -total(file)

    return {
        f"{place}. {Frame(file, 0).file_name}: {size_text(total(file))}": _lines(file, by_file[file])
        for place, file in enumerate(sorted(by_file, key=rank), 1)
    }


def _tag(name: str, text: object) -> str:
    return f"<{name}>{html.escape(str(text))}</{name}>"


def _image(figure: Figure) -> str:
    pixels = base64.b64encode(figure._repr_png_()).decode()
    return f'<img alt="{html.escape(figure.get_suptitle())}" src="data:image/png;base64,{pixels}">'


def _table(columns: str, rows: list[tuple]) -> str:
    lines = ["".join(_tag("th", column) for column in columns.split())]
    lines += ["".join(_tag("td", cell) for cell in row) for row in rows[:MAX_TABLE_ROWS]]
    rest = _tag("p", f"{len(rows) - MAX_TABLE_ROWS:,} smaller rows are left out.") * (len(rows) > MAX_TABLE_ROWS)
    return f'<div class="table"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>{rest}'


def _source_line(line: Line, margin: int) -> str:
    text = f"{line.margin:>{margin}} │{line.number or '':>5}  {line.text}"
    if not line.rows:
        return _tag("div", text)
    details = "\n".join(part for row in line.rows for part in describe_row(row))
    return f"<details>{_tag('summary', text)}{_tag('pre', details)}</details>"


def _source_section(report: Report) -> list[str]:
    parts = []
    for title, lines in listings(report).items():
        margin = max(len(line.margin) for line in lines)
        parts += [_tag("h3", title), '<div class="source">', *(_source_line(line, margin) for line in lines), "</div>"]
    hint = "The margin has the bytes that a device receives, and how long it waits. Click a line for its collectives."
    return [_tag("h2", "Source"), _tag("p", hint), *parts] if parts else []


def audit_page(report: Report, title: str, comparison: Comparison | None = None) -> str:
    parts = [_HEAD, _tag("title", title), _tag("h1", title), *(_tag("p", line.strip()) for line in headline(report))]
    parts += [_tag("p", f"Not read: {note}") for note in report.unread]
    if comparison:
        parts += [_tag("h2", "Against the baseline"), _tag("pre", repr(comparison))]
    collectives = [
        (
            size_text(row.bytes),
            f"{row.count:,.0f}",
            row.action,
            row.what,
            row.where,
            format_seconds(row.waiting_seconds) if row.waiting_seconds else "",
        )
        for row in rows_of(report)
    ]
    parts += [_tag("h2", "Traffic"), _image(draw_report(report))]
    parts += [_image(draw_timeline(report))] if report.seconds is not None else []
    parts += [_table("Received Runs Collective Array Where Waiting", collectives)]
    arrays = [
        (size_text(size), name, notation(dtype, shape) * bool(dtype), spec, f"{phase} {source}")
        for name, shape, dtype, size, source, phase, spec in report.memory().itertuples(index=False)
    ]
    parts += [_tag("h2", "Memory"), _image(draw_memory(report)), _table("Bytes Array Shard Spec Where", arrays)]
    return "\n".join([*parts, *_source_section(report), "</html>\n"])
