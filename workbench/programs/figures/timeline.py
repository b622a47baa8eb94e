"""The pictures of an audit's predicted schedule: what runs when on one device, and on each stage of a pipeline."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from workbench.display import style
from workbench.display.style import Figure, new_figure
from workbench.errors import WorkbenchError
from workbench.programs.figures.traffic import KIND_COLORS
from workbench.programs.records import Span
from workbench.programs.report import Report
from workbench.programs.rows import rows_of
from workbench.units import format_seconds

MAX_WAITS = 6
_COLUMNS = 1200
_LANES = ("compute", "collective", "waiting")
_LANE_NAMES = ("compute", "collectives", "waiting")
_COMPUTE = "#555555"
MAX_NUMBERED_TICKS = 28
MAX_NUMBERED_STAGES = 16
_NO_LAYER = "#BBBBBB"
_ROUND_COLORS = (style.SKY, style.ORANGE)


def _color(span: Span, report: Report) -> str:
    return (
        _COMPUTE if span.collective is None else KIND_COLORS.get(report.collectives[span.collective].kind, style.GREY)
    )


def _coverage(spans: Sequence[Span], report: Report, edges: np.ndarray) -> dict[tuple[str, str], np.ndarray]:
    """Returns, for each lane and colour, its seconds before each of `edges`. That does not write a loop out."""
    before: dict[tuple[str, str], np.ndarray] = collections.defaultdict(lambda: np.zeros(len(edges)))
    for span in (span for span in spans if span.seconds):
        elapsed = np.clip(edges - span.start, 0, span.seconds)
        if span.lane != "loop":
            before[span.lane, _color(span, report)] += elapsed
            continue
        period = span.seconds / span.trips
        passes, into_pass = np.divmod(elapsed, period)
        for key, seconds in _coverage(span.inside, report, np.append(into_pass, period)).items():
            before[key] += passes * seconds[-1] + seconds[:-1]
    return before


def time_unit(seconds: float) -> tuple[str, float]:
    return ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)


def draw_lanes(axes: Any, spans: Sequence[Span], seconds: float, report: Report, title: str) -> None:
    """Each column of pixels mixes the colours of what runs in its time, so that many short spans still show."""
    edges = np.linspace(0, seconds, _COLUMNS + 1)
    ink = np.zeros((len(_LANES), _COLUMNS, 3))
    for (lane, color), before in _coverage(spans, report, edges).items():
        share = np.diff(before) / edges[1]
        ink[_LANES.index(lane)] += share[:, None] * (1 - np.array(to_rgb(color)))
    unit, scale = time_unit(seconds)
    for row, pixels in enumerate(np.clip(1 - ink, 0, 1)):
        axes.imshow(pixels[None], extent=(0, seconds * scale, row + 0.4, row - 0.4), aspect="auto")
    style.label_rows(axes, _LANE_NAMES)
    axes.set_xlabel(f"predicted time, in {unit}")
    axes.set_title(title, loc="left")


def _loops(spans: Sequence[Span], runs: int = 1) -> Iterator[tuple[float, Span]]:
    """Yields each loop with the seconds that its own collectives are waited for, or else a sliver of its time."""
    for span in (span for span in spans if span.lane == "loop" and span.trips):
        waited = sum(inner.seconds for inner in span.inside if inner.lane == "waiting")
        yield runs * (span.trips * waited + 1e-6 * span.seconds), span
        yield from _loops(span.inside, runs * span.trips)


def _draw_waits(axes: Any, waits: list[tuple[str, float, str]]) -> None:
    unit, scale = time_unit(waits[0][1])
    style.captioned_bars(axes, waits, 1 / scale)
    axes.set_xlabel(f"{unit} of waiting, over all runs")
    axes.set_title("The longest waits", loc="left")


def _waits(report: Report) -> list[tuple[str, float, str]]:
    rows = sorted((row for row in rows_of(report) if row.waiting_seconds), key=lambda row: -row.waiting_seconds)
    return [
        (
            f"{format_seconds(row.waiting_seconds)}: {row.phase} {row.label}".replace(":  ", ": "),
            row.waiting_seconds,
            KIND_COLORS.get(row.kind, style.GREY),
        )
        for row in rows[:MAX_WAITS]
    ]


def draw_timeline(report: Report) -> Figure:
    """The whole program, one pass of the loop that waits longest, and the collectives that are waited for most."""
    if report.seconds is None:
        raise WorkbenchError('A timeline needs a chip with figures. Audit on wb.make_mesh(sizes, hardware="h100").')
    seconds = max((span.start + span.seconds for span in report.schedule), default=0) or 1e-9
    waits = _waits(report)
    _, loop = max(_loops(report.schedule), key=lambda pair: pair[0], default=(0, None))
    heights = [1.0] * (2 if loop else 1) + [0.3 * len(waits)] * bool(waits)
    waited = format_seconds(sum(collective.waiting_seconds for collective in report.collectives))
    total = "at least " * report.is_lower_bound + format_seconds(seconds)
    title = f"Predicted for {report.devices} × {report.chip}: {total}, of which {waited} is waiting"
    notes = ["Times are at the chip's peak figures. A wait has its collective's colour."]
    with new_figure(title, sum(heights) + 0.8 * len(heights) + 0.3, notes) as figure:
        key, *parts = style.stack(figure, [0.3, *(height + 0.8 for height in heights)])
        kinds = dict.fromkeys(collective.kind for collective in report.collectives)
        handles = [Patch(color=KIND_COLORS.get(kind, style.GREY), label=kind) for kind in kinds]
        key.legend(handles=handles, loc="center", ncols=5, columnspacing=1, handlelength=1)
        draw_lanes(parts[0].subplots(), report.schedule, seconds, report, "The whole program")
        if loop:
            which = "the loop that waits longest" if waits else "the longest loop"
            draw_lanes(
                parts[1].subplots(),
                loop.inside,
                loop.seconds / loop.trips,
                report,
                f"One of {loop.trips:,} passes of {which}",
            )
        if waits:
            _draw_waits(parts[-1].subplots(), waits)
    return figure


def draw_pipeline(report: Report) -> Figure:
    """A row for each stage and a column for each tick of the forward pass."""
    if (schedule := report.pipeline) is None:
        raise WorkbenchError("This program has no pipeline. Audit the built-in decoder on a mesh with the axis stage.")
    turns = schedule.turn(np.arange(schedule.ticks), np.arange(schedule.stages)[:, None])
    first_layer = (turns.round * schedule.stages + np.arange(schedule.stages)[:, None]) * schedule.chunk
    is_empty = turns.is_busy & (first_layer >= schedule.layers)
    colors = np.array([to_rgb(color) for color in (*_ROUND_COLORS, style.EMPTY, _NO_LAYER)])
    is_numbered = schedule.ticks <= MAX_NUMBERED_TICKS and schedule.stages <= MAX_NUMBERED_STAGES
    notes = [
        "The numbers are microbatches. " * is_numbered + "The backward pass is the mirror image.",
        "A stage without a microbatch computes too, on nothing of use, so the audit's FLOPs include the bubble.",
    ]
    height = 1.1 + 0.28 * min(schedule.stages, MAX_NUMBERED_STAGES)
    with new_figure(f"Pipeline of {schedule}", height, notes) as figure:
        axes = figure.subplots()
        axes.imshow(
            colors[np.select([is_empty, turns.is_busy], [3, turns.round % 2], 2)],
            aspect="auto",
            interpolation="nearest",
        )
        for stage, tick in np.argwhere(turns.is_busy).tolist() if is_numbered else ():
            axes.text(tick, stage, str(turns.microbatch[stage, tick]), ha="center", va="center", fontsize=style.SMALL)
        axes.set(xlabel="tick of the forward pass", ylabel="stage")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(8, integer=True))
        rounds = zip(_ROUND_COLORS[: schedule.rounds], ("rounds 1, 3, …", "rounds 2, 4, …"))
        labels = dict(rounds) if schedule.rounds > 1 else {_ROUND_COLORS[0]: "busy"}
        labels |= {style.EMPTY: "bubble"} | ({_NO_LAYER: "no layer"} if is_empty.any() else {})
        handles = [Patch(color=color, label=label) for color, label in labels.items()]
        axes.legend(handles=handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4)
    return figure
