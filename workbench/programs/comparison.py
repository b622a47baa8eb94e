"""What changed between two audits."""

import collections
import dataclasses
import math
from typing import Any

from workbench.programs.records import ProgramFacts
from workbench.programs.rows import rows_of, size_text
from workbench.units import format_bytes, format_flops, format_seconds, notation

MAX_PRINTED = 6  # of the changes in traffic, and of those in memory
_Sizes = dict[str, tuple[float, str]]  # by what it is: its bytes, and where it is


@dataclasses.dataclass(frozen=True)
class Change:
    """A collective (`of` is "traffic") or an array at the peak ("memory"), with its bytes in each report."""

    of: str
    what: str
    where: str
    before: float
    after: float

    @property
    def verdict(self) -> str:
        if not self.before or not self.after:
            return "removed" if self.before else "added"
        return "shrank" if self.after < self.before else "grew"

    def __str__(self) -> str:
        sizes = " → ".join(size_text(size) for size in (self.before, self.after) if size)
        return f"{self.verdict} {sizes}: {self.what}{self.where and f' ({self.where})'}"


def _has_more_traffic(now: ProgramFacts, then: ProgramFacts) -> bool:
    """What runs in loops of unknown length is compared apart, by one pass. A collective of unknown size is counted."""

    def parts(report: ProgramFacts) -> tuple[float, float, int]:
        counted = sum(c.total_bytes for c in report.collectives if not math.isnan(c.total_bytes))
        each_pass = sum(c.bytes or 0 for c in report.collectives if c.count is None)
        return counted, each_pass, sum(c.bytes is None for c in report.collectives)

    return any(after > before for after, before in zip(parts(now), parts(then)))


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """A report beside its baseline. Rows are matched by what they move, so a line that has only shifted is no change.

    Attributes:
      changes: Those in traffic, and then those in memory. Within each, what grew most comes first.
    """

    report: ProgramFacts
    baseline: ProgramFacts
    changes: tuple[Change, ...]

    def _with(self, verdict: str) -> tuple[Change, ...]:
        return tuple(change for change in self.changes if change.verdict == verdict)

    @property
    def added(self) -> tuple[Change, ...]:
        return self._with("added")

    @property
    def removed(self) -> tuple[Change, ...]:
        return self._with("removed")

    @property
    def grew(self) -> tuple[Change, ...]:
        return self._with("grew")

    @property
    def exceeded(self) -> tuple[str, ...]:
        """Which of "traffic" and "memory" are larger in total than the baseline's."""
        now, then = self.report, self.baseline
        has_more_memory = then.peak_bytes is not None and (now.peak_bytes or 0) > then.peak_bytes
        return ("traffic",) * _has_more_traffic(now, then) + ("memory",) * has_more_memory

    def table(self) -> Any:
        """Returns a DataFrame with one row per change."""
        import pandas as pd

        columns = ["of", "verdict", "what", "where", "before", "after"]
        return pd.DataFrame([[getattr(change, name) for name in columns] for change in self.changes], columns=columns)

    def _section(self, of: str, title: str, before: float | None, after: float | None) -> list[str]:
        if of in self.exceeded:
            more = (math.nan if after is None else after) - (before or 0)
            amounts = f" by {size_text(more)}, from {size_text(before)} to {size_text(after)}"
            lines = [f"{title} grew{amounts * (not math.isnan(more))}."]
        elif size_text(before) == size_text(after):
            lines = [f"{title} stayed at {size_text(after)}."]
        else:
            lines = [f"{title} went from {size_text(before)} to {size_text(after)}."]
        changes = [change for change in self.changes if change.of == of]
        if of not in self.exceeded:
            changes.sort(key=lambda change: -abs(change.after - change.before))
        lines += [f"  {change}" for change in changes[:MAX_PRINTED]]
        return lines + [f"  and {len(changes) - MAX_PRINTED:,} more, which table() lists"] * (
            len(changes) > MAX_PRINTED
        )

    def __repr__(self) -> str:
        now, then = self.report, self.baseline
        lines = []
        targets = [f"{report.devices} × {report.chip or report.platform}" for report in (then, now)]
        if targets[0] != targets[1]:
            lines.append(f"The baseline was compiled for {targets[0]}, and this report for {targets[1]}.")
        lines += self._section("traffic", "Traffic", then.bytes, now.bytes)
        lines += self._section("memory", "Peak memory", then.peak_bytes, now.peak_bytes)
        if now.flops != then.flops:
            lines.append(f"Work went from {format_flops(then.flops)} to {format_flops(now.flops)}.")
        if now.seconds and then.seconds and abs(now.seconds - then.seconds) > 0:
            lines.append(
                f"The predicted time went from {format_seconds(then.seconds)} to {format_seconds(now.seconds)}."
            )
        return "\n".join(lines)


def _summed(entries: list[tuple[str, float, str]]) -> _Sizes:
    sizes: _Sizes = collections.defaultdict(lambda: (0.0, ""))
    for what, size, where in entries:
        sizes[what] = sizes[what][0] + size, sizes[what][1] or where
    return sizes


def _traffic(report: ProgramFacts) -> _Sizes:
    return _summed(
        [(f"{row.phase} {row.action} of {row.what}".strip(), row.bytes, row.source) for row in rows_of(report)]
    )


def _memory(report: ProgramFacts) -> _Sizes:
    arrays = report.memory_use.at_peak
    return _summed([(f"{a.name} {notation(a.dtype, a.shape)}", a.bytes, a.source) for a in arrays])


def _changes(of: str, before: _Sizes, after: _Sizes) -> list[Change]:
    changes = [
        Change(of, what, after[what][1] or before[what][1], before[what][0], after[what][0])
        for what in [*before | after]
    ]
    different = [c for c in changes if format_bytes(c.before) != format_bytes(c.after) or abs(c.after - c.before) >= 1]
    return sorted(different, key=lambda c: -math.inf if math.isnan(c.after) else c.before - c.after)


def compare(report: ProgramFacts, baseline: ProgramFacts) -> Comparison:
    traffic = _changes("traffic", _traffic(baseline), _traffic(report))
    memory = _changes("memory", _memory(baseline), _memory(report))
    return Comparison(report, baseline, (*traffic, *memory))
