"""A report as rows that people read: one for each array that moves, with equal ones merged."""

import dataclasses
import math
import re
from typing import Any

from workbench.programs.records import UNUSED, Collective, Moved, ProgramFacts, Spec
from workbench.programs.source_lines import Frame
from workbench.units import format_bytes, format_count, format_flops, format_seconds, format_spec, notation

MAX_PRINTED_ROWS = 10
MAX_PRINTED_NOTES = 4
_NAME_COLUMNS = 56


@dataclasses.dataclass(frozen=True)
class Row:
    """All the runs of one kind of collective, on one array, from one line. `bytes` is their sum for a device."""

    kind: str
    axes: tuple[str, ...]
    array: Moved
    phase: str
    source: str
    frame: Frame | None
    warning: str
    count: float = 0
    bytes: float = 0
    waiting_seconds: float = 0

    @property
    def action(self) -> str:
        return f"{self.kind} over {','.join(self.axes) or '?'}"

    @property
    def what(self) -> str:
        """The array's name, and its shape and specs in JAX's notation."""
        array = self.array
        if array.before is None or array.after is None:
            shapes = notation(array.dtype, array.shape) if array.shape else array.dtype
        else:
            specs = dict.fromkeys((array.before, array.after))
            shapes = " → ".join(notation(array.dtype, array.shape, spec) for spec in specs)
        return f"{short_name(array.name, _NAME_COLUMNS)} {shapes}".strip()

    @property
    def label(self) -> str:
        """A short form, for a figure."""
        name = self.array.name and f" of {short_name(self.array.name, 28)}"
        return f"{self.action}{name}, {self.source.partition(': ')[0]}"

    @property
    def where(self) -> str:
        return ", ".join(filter(None, (self.phase, self.source)))


def short_name(name: str, limit: int) -> str:
    """A long path loses its brackets, and then its start, since its end tells it from others."""
    if len(name) <= limit:
        return name
    dotted = re.sub(r"\['(\w+)'\]", r".\1", name)
    kind, _, path = dotted.rpartition(" for ")
    kind = kind and f"{kind} for "
    return dotted if len(dotted) <= limit else f"{kind}…{path[len(kind) + 1 - limit :]}"


def _arrays(collective: Collective) -> tuple[Moved, ...]:
    return collective.arrays or (Moved("", collective.dtype, (), None, None),)


def rows_of(report: ProgramFacts) -> list[Row]:
    """Returns the report's rows, the costliest first. Those of unknown size lead."""
    sums: dict[Row, list[float]] = {}
    for c in report.collectives:
        for array in _arrays(c):
            key = Row(c.kind, c.axes, dataclasses.replace(array, share=1), c.phase, c.source, c.frame, c.warning)
            own = (
                math.nan if c.count is None else c.count,
                array.share * c.total_bytes,
                array.share * c.waiting_seconds,
            )
            sums[key] = [a + b for a, b in zip(sums.get(key, (0, 0, 0)), own)]
    rows = [
        dataclasses.replace(key, count=n, bytes=size, waiting_seconds=wait) for key, (n, size, wait) in sums.items()
    ]
    return sorted(rows, key=lambda row: -math.inf if math.isnan(row.bytes) else -row.bytes)


def size_text(count: float | None) -> str:
    return "unknown bytes" if count is None or math.isnan(count) else format_bytes(count)


def headline(report: ProgramFacts) -> list[str]:
    """Returns the lines with the report's totals."""
    kind = f"× {report.chip}" if report.chip else "virtual cpu" if report.platform == "cpu" else report.platform
    at_least = "at least " * report.is_lower_bound
    lines = [
        f"Per device ({report.devices} {kind}): "
        f"{size_text(report.bytes)} received in {format_count(len(report.collectives), 'collective')}, "
        f"{at_least}{format_flops(report.flops)}, peak memory {size_text(report.peak_bytes)}"
    ]
    if report.fits is not None:
        lines.append(f"  {'fits' if report.fits else 'does not fit'} in the chip's {size_text(report.capacity)}")
    if report.seconds is not None and report.waiting_seconds is not None:
        waiting = f"{format_seconds(report.waiting_seconds)} of it waiting for collectives"
        time = (
            "an unknown time"
            if math.isnan(report.seconds)
            else f"{at_least}{format_seconds(report.seconds)}, {waiting}"
        )
        lines.append(f"  predicted at peak figures: {time}")
    if report.expected_seconds is not None and not math.isnan(report.expected_seconds):
        lines.append(f"  expected at measured rates: {at_least}{format_seconds(report.expected_seconds)}")
    return lines


def describe_row(row: Row) -> list[str]:
    runs = "?" if math.isnan(row.count) else f"{row.count:,.0f}"
    waited = f", waited for {format_seconds(row.waiting_seconds)}" if row.waiting_seconds else ""
    lines = [f"{size_text(row.bytes):>12}  {runs} × {row.action}, {row.where}{waited}", f"{'':14}{row.what}"]
    return lines + [f"{'':14}warning: {row.warning}"] * bool(row.warning)


def describe(report: ProgramFacts) -> str:
    """Returns the printed report, which fits a screen."""
    lines = headline(report)
    if report.attention:
        lines.append(f"  attention: {', '.join(report.attention)}")
    if report.pipeline:
        lines.append(f"  pipeline: {report.pipeline}")
    rows = rows_of(report)
    for row in rows[:MAX_PRINTED_ROWS]:
        lines += describe_row(row)
    if rest := rows[MAX_PRINTED_ROWS:]:
        size = size_text(sum(row.bytes for row in rest))
        lines.append(f"{size:>12}  in {format_count(len(rest), 'more row')}, which table(grouped=True) lists")
    lines += [f"  not read: {note}" for note in report.unread[:MAX_PRINTED_NOTES]]
    if more := report.unread[MAX_PRINTED_NOTES:]:
        lines.append(f"  not read: {len(more):,} more, which `unread` lists")
    return "\n".join(lines)


def _spec_text(spec: Spec | None) -> str:
    return "unknown" if spec is None else format_spec(spec)


def _frame(rows: list[tuple], columns: str) -> Any:
    import pandas as pd

    return pd.DataFrame(rows, columns=columns.split())


def plain_table(report: ProgramFacts) -> Any:
    """Of a collective that moves several arrays, the shape and the specs are the largest one's."""
    rows = []
    for c in report.collectives:
        names = ", ".join(dict.fromkeys(array.name for array in c.arrays if array.name))
        largest = max(_arrays(c), key=lambda array: array.share)
        array = (names, largest.shape, _spec_text(largest.before), _spec_text(largest.after))
        rows.append(
            (c.kind, c.axes, c.dtype, c.count, c.bytes, c.source, c.warning, *array, c.phase, c.waiting_seconds)
        )
    return _frame(rows, "kind axes dtype count bytes source warning name shape before after phase waiting_seconds")


def grouped_table(report: ProgramFacts) -> Any:
    rows = []
    for row in rows_of(report):
        moved = row.array
        array = (moved.name, moved.dtype, moved.shape, _spec_text(moved.before), _spec_text(moved.after))
        rows.append((row.bytes, row.count, row.kind, row.axes, *array, row.phase, row.source, row.waiting_seconds))
    return _frame(rows, "total_bytes count kind axes name dtype shape before after phase source waiting_seconds")


def unused_bytes(report: ProgramFacts) -> int:
    """Returns what the compiler's plan takes beyond the arrays that are alive at the peak."""
    return max(0, (report.peak_bytes or 0) - sum(array.bytes for array in report.memory_use.at_peak))


def memory_table(report: ProgramFacts) -> Any:
    arrays = report.memory_use.at_peak
    rows: list[tuple] = [(a.name, a.shape, a.dtype, a.bytes, a.source, a.phase, _spec_text(a.spec)) for a in arrays]
    if unused := unused_bytes(report):
        rows.append((UNUSED, (), "", unused, "", "", ""))
    rows.sort(key=lambda row: -row[3])
    return _frame(rows, "name shape dtype bytes source phase spec")
