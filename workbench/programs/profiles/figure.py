"""The picture of a profile: the measured timeline under the predicted one, and what takes longest."""

from typing import Any

import numpy as np
from matplotlib.patches import Patch

from workbench.display import style
from workbench.display.style import Figure, new_figure
from workbench.programs.figures.timeline import draw_lanes, time_unit
from workbench.programs.profiles.profile import Profile
from workbench.units import format_seconds, shorten

MAX_ROWS = 6
_COLORS = {
    "products": style.BLUE,
    "attention": style.SKY,
    "other kernels": "#555555",
    "collectives": style.ORANGE,
    "skew": style.RED,
}


def _draw_measured(axes: Any, profile: Profile) -> None:
    """Draws the last run of the device that waits longest for others."""
    device = profile.devices["skew"].idxmax()
    events = profile.events[(profile.events.device == device) & (profile.events.run == profile.events.run.max())]
    unit, scale = time_unit(profile.seconds)
    starts, ends = ((times - events.start.min()) * scale for times in (events.start, events.end))
    own = events.own_seconds * scale
    for part, color in _COLORS.items():
        chosen = events.part == ("collectives" if part == "skew" else part)
        begins, widths = (starts, ends - starts - own) if part == "skew" else (ends - own, own)
        row = int(part in ("collectives", "skew"))
        axes.broken_barh(np.stack([begins[chosen], widths[chosen]], 1), (row - 0.4, 0.8), color=color, linewidth=0)
    style.label_rows(axes, ("compute", "collectives"))
    axes.set(xlim=(0, ends.max()), xlabel=f"measured time, in {unit}")
    axes.set_title(f"Measured on {device}", loc="left")


def _draw_longest(axes: Any, profile: Profile) -> None:
    table = profile.table().groupby(["source", "kind"])[["seconds", "expected_seconds"]].sum(min_count=1)
    table = table.sort_values("seconds", ascending=False).head(MAX_ROWS)
    unit, scale = time_unit(table.seconds.max())
    labels = [
        f"{format_seconds(own)}: {kind} at {shorten(source, 50)}" for (source, kind), own in table.seconds.items()
    ]
    style.captioned_bars(axes, [(label, own, style.GREY) for label, own in zip(labels, table.seconds)], 1 / scale)
    for bar, expected in zip(axes.patches, table.expected_seconds):
        axes.plot(expected * scale, bar.get_y() + bar.get_height() / 2, "D", color="black", markersize=4, clip_on=False)
    axes.set_xlim(0, 1.02 * scale * np.nanmax(table.to_numpy()))
    axes.set_xlabel(f"{unit} in a run; a diamond marks the expected time")
    axes.set_title("What takes longest", loc="left")


def draw_profile(profile: Profile) -> Figure:
    report = profile.report
    heights = [0.3, *[1.8] * bool(report.schedule), 1.5, 0.3 * MAX_ROWS + 0.8]
    title = f"{profile.program.partition('(')[0]} takes {format_seconds(profile.seconds)}"
    title += f", and was expected to take {format_seconds(report.expected_seconds)}" if report.expected_seconds else ""
    with new_figure(title, sum(heights), ["Skew is the time that a collective waits for a later device."]) as figure:
        key, *timelines, longest = style.stack(figure, heights)
        handles = [Patch(color=color, label=part) for part, color in _COLORS.items()]
        key.legend(handles=handles, loc="center", ncols=5, columnspacing=1, handlelength=1)
        _draw_measured(measured := timelines[-1].subplots(), profile)
        if report.schedule:
            seconds = max(span.start + span.seconds for span in report.schedule)
            shown = max(seconds, measured.get_xlim()[1] / time_unit(profile.seconds)[1])
            draw_lanes(timelines[0].subplots(), report.schedule, shown, report, "Predicted at peak figures")
        _draw_longest(longest.subplots(), profile)
    return figure
