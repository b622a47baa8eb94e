"""What took longer than it should: a slow kernel, a slow link, a late device, and a device that waits for the host."""

import dataclasses
import textwrap
from collections.abc import Iterator

import pandas as pd

from workbench.units import format_seconds

LEAST_SHARE = 0.05  # of a run's time, which a finding must account for
_SLOW_KERNEL = 3  # times the expected time
_SLOW_LINK = 2
_LATE_SHARE = 0.1
_IDLE_SHARE = 0.2
_LEAST_IDLE_SECONDS = 1e-3


@dataclasses.dataclass(frozen=True, repr=False)
class Delay:
    """One cause of lost time. `where` is a source line, a device or "the host", and `lost_seconds` is for one run."""

    where: str
    message: str
    lost_seconds: float

    def __repr__(self) -> str:
        message = textwrap.fill(self.message, 100, initial_indent="   ", subsequent_indent="   ")
        return f"{self.where}: {format_seconds(self.lost_seconds)} lost\n{message}"


def slow_instructions(table: pd.DataFrame, seconds: float) -> Iterator[Delay]:
    """Instructions of one kind from one line make one finding. A collective's time is that of its transfer."""
    factor = table.part.map({"collectives": _SLOW_LINK}).fillna(_SLOW_KERNEL)
    slow = table[table.seconds > factor * table.expected_seconds]
    for (source, kind, part), own in slow.groupby(["source", "kind", "part"]):
        measured, expected = own.seconds.sum(), own.expected_seconds.sum()
        if measured - expected >= LEAST_SHARE * seconds:
            cause = (
                "A link is slow or shared." if part == "collectives" else "Its kernel is far below the chip's rates."
            )
            names = own.name.iloc[0] + f" and {len(own) - 1} more" * (len(own) > 1)
            message = (
                f"The {kind} here ({names}) takes {format_seconds(measured)}, and should take about "
                f"{format_seconds(expected)}. {cause}"
            )
            yield Delay(source, message, measured - expected)


def late_device(events: pd.DataFrame, seconds: float) -> Iterator[Delay]:
    """The device that comes last to the collectives spends least time in them. It must do so in every run."""
    collectives = events[events.part == "collectives"]
    spent = collectives.groupby(["run", "device"]).seconds.sum().unstack()
    if spent.shape[1] < 2 or len(last := set(spent.idxmin(axis=1))) > 1:
        return
    (device,) = last
    others = spent.drop(columns=device)
    lost = float((others.median(axis=1) - spent[device]).median())
    is_alone = (others.min(axis=1) - spent[device]).median() > lost / 2
    if lost >= _LATE_SHARE * seconds and is_alone:
        message = (
            f"This device comes last to the collectives in every run, and the others wait {format_seconds(lost)} for "
            "it. It has more work than they do, gets its input later, or is slower."
        )
        yield Delay(str(device), message, lost)


def waiting_for_the_host(idle: float, between_runs: float, seconds: float) -> Iterator[Delay]:
    least = max(_IDLE_SHARE * seconds, _LEAST_IDLE_SECONDS)
    if between_runs >= least:
        message = (
            f"The devices do nothing for {format_seconds(between_runs)} between two runs. Prepare the next input while "
            "a step runs, and read its results later."
        )
        yield Delay("the host", message, between_runs)
    if idle >= least:
        message = (
            f"The devices do nothing for {format_seconds(idle)} within a run. The host may launch small kernels too "
            "slowly, or a callback may hold them up."
        )
        yield Delay("the host", message, idle)
