"""An audited program's source, with the rows of its report beside the lines that cause them."""

import collections
import linecache
import math
from typing import NamedTuple

from workbench.programs.report import Report
from workbench.programs.rows import Row, rows_of, size_text
from workbench.programs.source_lines import Frame
from workbench.units import format_seconds
from workbench.urls import hide_secrets

CONTEXT_LINES = 5
MAX_LINE_LENGTH = 200
NO_FILE = "(no line)"


class Line(NamedTuple):
    """`number` is 0 where lines are left out."""

    number: int
    text: str
    rows: tuple[Row, ...] = ()

    @property
    def margin(self) -> str:
        if not self.rows:
            return ""
        waited = sum(row.waiting_seconds for row in self.rows)
        return size_text(sum(row.bytes for row in self.rows)) + f", {format_seconds(waited)}" * bool(waited)


def _source(file: str) -> list[str]:
    """A report may come from anyone, so it can show only Python files and notebook cells."""
    is_cell = file.startswith("<") and file in linecache.cache
    return linecache.getlines(file) if file.endswith(".py") or is_cell else []


def _lines(file: str, rows: dict[int, list[Row]]) -> list[Line]:
    source = _source(file)
    near = {number + offset for number in rows for offset in range(-CONTEXT_LINES, CONTEXT_LINES + 1)}
    lines: list[Line] = []
    for number in sorted(number for number in near if number in rows or 0 < number <= len(source)):
        if lines and source and number > lines[-1].number + 1:
            lines.append(Line(0, "⋮"))
        text = source[number - 1] if 0 < number <= len(source) else "(the source is not on this machine)" * bool(number)
        lines.append(
            Line(number, hide_secrets(text).rstrip().expandtabs()[:MAX_LINE_LENGTH], tuple(rows.get(number, ())))
        )
    return lines


def listings(report: Report) -> dict[str, list[Line]]:
    """Returns, by a title for each file, its lines that have collectives and those around them, the costliest first."""
    by_file: dict[str, dict[int, list[Row]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for row in rows_of(report):
        frame = row.frame or Frame(NO_FILE, 0)
        by_file[frame.file][frame.line].append(row)
    totals = {file: sum(row.bytes for rows in lines.values() for row in rows) for file, lines in by_file.items()}
    ranked = sorted(by_file, key=lambda file: -math.inf if math.isnan(totals[file]) else -totals[file])
    return {
        f"{place}. {Frame(file, 0).file_name}: {size_text(totals[file])}": _lines(file, by_file[file])
        for place, file in enumerate(ranked, 1)
    }
