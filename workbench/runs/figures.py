"""Pictures of runs: loss curves, a timeline, and goodput."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from workbench.display import style
from workbench.display.style import Figure, new_figure
from workbench.runs.run import Run
from workbench.units import format_count, shorten

MAX_POINTS = 600
MAX_MARKS = 100
MAX_DOTS = 25
MAX_CHECKPOINTS = 40
_LANES = 6  # of names, above a loss curve
_LANE_POINTS = 1.45 * style.SMALL
_LETTER_POINTS = 0.66 * style.SMALL
_MARK_POINTS = 14  # below a loss curve, for checkpoints and failures
_STATE_COLORS = {"running": style.GREEN, "starting": style.ORANGE, "waiting": style.PINK, "paused": style.SKY}
Rows = Sequence[Mapping[str, Any]]


def thin_by_means(values: np.ndarray) -> np.ndarray:
    """Averages neighbours along the first dimension, so that a long run draws as fast as a short one."""
    if len(values) <= MAX_POINTS:
        return values
    edges = np.linspace(0, len(values), MAX_POINTS + 1).astype(int)
    return (np.add.reduceat(values, edges[:-1]).T / np.diff(edges)).T


def _series(rows: Rows, name: str) -> np.ndarray:
    return thin_by_means(np.fromiter((row[name] for row in rows), float, len(rows)))


def _thinned(items: Sequence[Any], most: int) -> Sequence[Any]:
    """Returns evenly spaced items, with the last among them."""
    return items[:: -math.ceil(len(items) / most)] if items else items


def _draw_loss(axes: Any, rows: Rows, color: str, label: str, held_out: str | None = None, **line: Any) -> None:
    axes.plot(_series(rows, "step"), _series(rows, "loss"), color=color, label=label, **{"linewidth": 1} | line)
    checked = [row for row in rows if "val_loss" in row]
    dotted = _thinned(checked, MAX_DOTS)
    dots = {"color": color, "mec": "white", "ms": 6, "zorder": 3}
    axes.plot(_series(dotted, "step"), _series(dotted, "val_loss"), "o", label=held_out, **dots)


def _label_loss(axes: Any, runs: Iterable[Run]) -> None:
    unit, *others = {run.files.record.inputs.loss_unit for run in runs}
    axes.set(xlabel="step", ylabel=f"loss ({unit})" if unit and not others else "loss")


def _size_in_points(axes: Any) -> tuple[float, float]:
    width, height = axes.get_position().size * axes.figure.get_size_inches() * 72
    return width, height


def _lay_out_names(axes: Any, moves: Rows) -> list[tuple[Mapping[str, Any], int, bool]]:
    """Returns the moves whose names have room, each with its lane and whether the name ends at its step."""
    left, right = axes.get_xlim()
    width, _ = _size_in_points(axes)
    taken: list[list[tuple[float, float]]] = [[] for _ in range(_LANES)]
    placed = []
    for move in reversed(moves):
        at = (move["step"] - left) / (right - left) * width
        length = (len(shorten(move["mesh"], 26)) + 1) * _LETTER_POINTS
        ends_there = at + length > width
        start = at - length * ends_there
        for lane, others in enumerate(taken):
            if all(start >= end or start + length <= begin for begin, end in others):
                others.append((start, start + length))
                placed.append((move, lane, ends_there))
                break
    return placed


def _name_meshes(axes: Any, moves: Rows) -> None:
    """Makes room above the curve, and writes each mesh there like a flag on the line at its step."""
    names = _lay_out_names(axes, moves)
    _, height = _size_in_points(axes)
    lane_share = _LANE_POINTS / height
    above = min(0.6, lane_share * max((lane + 1 for _, lane, _ in names), default=0))
    below = _MARK_POINTS / height
    low, high = axes.get_ylim()
    whole = (high - low) / (1 - above - below)
    axes.set_ylim(low - below * whole, high + above * whole)

    tops = {id(move): 1 - above + (lane + 1) * lane_share for move, lane, _ in names}
    for move in moves:
        axes.axvline(move["step"], ymax=tops.get(id(move), 1 - above), color=style.GREY, linewidth=0.8)
    for move, _, ends_there in names:
        axes.annotate(
            shorten(move["mesh"], 26),
            (move["step"], tops[id(move)]),
            (-2 if ends_there else 2, -2),
            xycoords=axes.get_xaxis_transform(),
            textcoords="offset points",
            ha="right" if ends_there else "left",
            va="top",
            fontsize=style.SMALL,
            bbox={"facecolor": "white", "linewidth": 0, "pad": 0},
        )


def _mark_along_the_foot(axes: Any, steps: Sequence[int], **look: str) -> None:
    if steps:
        axes.plot(steps, [0.05] * len(steps), linestyle="none", transform=axes.get_xaxis_transform(), zorder=4, **look)


def _mark_events(axes: Any, events: Rows, checkpoints: bool = True) -> None:
    """Marks changes of mesh, checkpoints and failures, where they cover no loss."""
    saves = [event["step"] for event in events if checkpoints and event["event"] == "checkpoint"]
    failures = [event["step"] for event in events if event["event"] in ("lost", "failed", "damaged")]
    _mark_along_the_foot(axes, _thinned(saves, MAX_CHECKPOINTS), marker="^", color=style.GREEN, label="checkpoint")
    _mark_along_the_foot(axes, failures[-MAX_MARKS:], marker="X", color=style.RED, label="failure")
    placed = [event for event in events if event["event"] == "placed"]
    moves = [new for old, new in zip([{"mesh": None}, *placed], placed) if old["mesh"] != new["mesh"]][-MAX_MARKS:]
    axes.update_datalim([(move["step"], 0) for move in moves], updatey=False)
    axes.autoscale_view()
    _name_meshes(axes, moves)


def _draw_progress(loss: Any, speed: Any, run: Run) -> None:
    rows = run.files.metrics.read()
    _draw_loss(loss, rows, style.BLUE, "training", "validation")
    _label_loss(loss, [run])
    _mark_events(loss, run.files.events.read())
    loss.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=4, columnspacing=1, handletextpad=0.3).set_in_layout(
        False
    )
    totals = [0, *(row.get("tokens", 0) for row in rows[-2:])][-2:]
    count = totals[-1] - totals[0]
    speed.plot(_series(rows, "step"), count / _series(rows, "seconds") / 1e3, color=style.ORANGE, linewidth=1)
    speed.set(xlabel="step", ylabel=f"1,000 {run.files.record.inputs.unit}/s", xlim=loss.get_xlim(), ylim=(0, None))
    speed.set_title("Throughput" + " (virtual devices)" * (run.status.platform == "cpu"), loc="left")
    loss.set_xlabel("")
    loss.set_title("Loss", loc="left")


def draw_live(run: Run) -> Figure:
    """Loss and throughput, for the control panel."""
    with new_figure("", 4.1, fitted=False) as figure:
        _draw_progress(figure.add_axes((0.11, 0.47, 0.86, 0.45)), figure.add_axes((0.11, 0.11, 0.86, 0.22)), run)
    return figure


def _draw_timeline(axes: Any, events: Rows, rows: Rows) -> None:
    changes = [event for event in events if event["event"] in (*_STATE_COLORS, "stopped", "finished", "failed")]
    start, rows = events[0]["time"], [row for row in rows if row["time"] >= events[0]["time"]]
    end, seen = max(entry["time"] for entry in [events[-1], *rows[-1:]]), set()
    for event, until in list(zip(changes, [*(change["time"] for change in changes[1:]), end]))[-MAX_MARKS:]:
        if (state := event["event"]) in _STATE_COLORS:
            label = None if state in seen else state
            axes.axvspan(
                event["time"] - start, until - start, color=_STATE_COLORS[state], alpha=0.25, linewidth=0, label=label
            )
            seen.add(state)
    axes.plot(_series(rows, "time") - start, _series(rows, "step"), ".", color=style.BLUE, ms=2)
    if lost := [event for event in events if event["event"] in ("lost", "failed")]:
        axes.plot([e["time"] - start for e in lost], [e["step"] for e in lost], "X", color=style.RED, label="failure")
    axes.set(xlabel="seconds", ylabel="step")
    axes.set_title("Timeline", loc="left")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.96), ncols=5, columnspacing=0.8, handlelength=1).set_in_layout(
        False
    )


def draw_run(run: Run) -> Figure:
    status, goodput, events = run.status, run.goodput(), run.files.events.read()
    with new_figure(f"{run.directory.name}: {status.phase} at step {status.step}", 7.2) as figure:
        loss, speed, timeline, shares = figure.subplots(4, 1, height_ratios=[2.2, 1, 1.2, 1])
        _draw_progress(loss, speed, run)
        if any(event["event"] == "starting" for event in events):
            _draw_timeline(timeline, events, run.files.metrics.read())
        shares.bar_label(
            shares.barh(range(5), list(goodput.seconds.values()), color=[style.GREEN] + [style.GREY] * 4),
            fmt=style.number,
            padding=2,
        )
        style.label_rows(shares, list(goodput.seconds))
        shares.set(xlabel="seconds", xmargin=0.15, xlim=(0, None if any(goodput.seconds.values()) else 1))
        shares.set_title(
            f"Goodput {goodput.fraction:.0%}, {format_count(goodput.steps_redone, 'step')} redone", loc="left"
        )
    return figure


def _with_result(name: str, run: Run) -> str:
    """Returns a run's name with its last validation loss, or else its last training loss."""
    rows = run.files.metrics.read()
    checked = [row for row in rows if "val_loss" in row]
    name = style.legend_text(name)
    if checked:
        return f"{name}: validation {checked[-1]['val_loss']:.3f} at step {checked[-1]['step']:,}"
    return f"{name}: training {rows[-1]['loss']:.3f} at step {rows[-1]['step']:,}" if rows else name


def draw_runs(runs: Mapping[str, Run]) -> Figure:
    """Overlays loss curves. Of two, the first is drawn wide, so that it shows even where the second covers it."""
    with new_figure("Training loss (lines) and validation loss (dots)", 3.2 + 0.19 * len(runs)) as figure:
        axes = figure.subplots()
        for index, (name, run) in enumerate(runs.items()):
            wide: Any = {"linewidth": 4, "alpha": 0.4} if index == 0 and len(runs) == 2 else {}
            color = (style.ORANGE, style.BLUE)[index] if len(runs) == 2 else style.PALETTE[index % 8]
            _draw_loss(axes, run.files.metrics.read(), color, name, linestyle=("-", "--", ":")[index // 8 % 3], **wide)
        _label_loss(axes, runs.values())
        handles = axes.lines[::2]
        if len(runs) <= 2:
            _mark_events(axes, list(runs.values())[-1].files.events.read(), checkpoints=False)
        figure.legend(handles, [_with_result(*named) for named in runs.items()], loc="outside lower left")
    return figure
