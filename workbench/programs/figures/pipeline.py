"""The picture of a pipeline's schedule."""

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from workbench.display import style
from workbench.display.style import Figure, new_figure
from workbench.errors import WorkbenchError
from workbench.programs.report import Report

MAX_NUMBERED_TICKS = 28
MAX_NUMBERED_STAGES = 16
_ROUND_COLORS = (style.SKY, style.ORANGE)


def draw_pipeline(report: Report) -> Figure:
    """A row for each stage and a column for each tick of the forward pass."""
    if (schedule := report.pipeline) is None:
        raise WorkbenchError("This program has no pipeline. Audit the built-in decoder on a mesh with the axis stage.")
    turns = schedule.turn(np.arange(schedule.ticks), np.arange(schedule.stages)[:, None])
    colors = np.array([to_rgb(color) for color in (*_ROUND_COLORS, style.EMPTY)])
    is_numbered = schedule.ticks <= MAX_NUMBERED_TICKS and schedule.stages <= MAX_NUMBERED_STAGES
    notes = [
        "The numbers are microbatches. " * is_numbered + "The backward pass is the mirror image.",
        "A stage without a microbatch computes too, on nothing of use, so the audit's FLOPs include the bubble.",
    ]
    height = 1.1 + 0.28 * min(schedule.stages, MAX_NUMBERED_STAGES)
    with new_figure(f"Pipeline of {schedule}", height, notes) as figure:
        axes = figure.subplots()
        axes.imshow(colors[np.where(turns.is_busy, turns.round % 2, 2)], aspect="auto", interpolation="nearest")
        for stage, tick in np.argwhere(turns.is_busy).tolist() if is_numbered else ():
            axes.text(tick, stage, str(turns.microbatch[stage, tick]), ha="center", va="center", fontsize=style.SMALL)
        axes.set(xlabel="tick of the forward pass", ylabel="stage")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(8, integer=True))
        rounds = zip(_ROUND_COLORS[: schedule.rounds], ("rounds 1, 3, …", "rounds 2, 4, …"))
        labels = dict(rounds) if schedule.rounds > 1 else {_ROUND_COLORS[0]: "busy"}
        handles = [Patch(color=color, label=label) for color, label in (labels | {style.EMPTY: "bubble"}).items()]
        axes.legend(handles=handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)
    return figure
