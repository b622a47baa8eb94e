"""The picture of any metric of one or several runs: lines for scalars and short vectors, heat maps for long ones."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.colors import LogNorm, Normalize
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from workbench.display import style
from workbench.display.style import Figure, new_figure
from workbench.errors import WorkbenchError, suggest
from workbench.runs.figures import thin_by_means
from workbench.runs.run import Run
from workbench.units import shorten

MAX_LINES = 8  # a longer vector is drawn as a heat map
MAX_PANELS = 24
_COLUMNS = 2
_LOG_RANGE = 30  # values that span a larger ratio get a logarithmic scale


class Series(NamedTuple):
    """A run's metric, as `[steps, entries]`, and the shape that it has in one step.

    Attributes:
      is_whole: Whether it had that shape in all the steps.
    """

    steps: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...]
    is_whole: bool


def _series(rows: list[dict[str, Any]], name: str) -> Series | None:
    """If the metric's shape has changed during the run, the steps with its last shape are taken."""
    taken = [(row["step"], np.asarray(row[name], float)) for row in rows if name in row]
    if not taken or not taken[-1][1].size:
        return None
    shape = taken[-1][1].shape
    steps, values = zip(*((step, value.ravel()) for step, value in taken if value.shape == shape))
    return Series(
        thin_by_means(np.array(steps, float)), thin_by_means(np.stack(values)), shape, len(steps) == len(taken)
    )


def _find(runs: Mapping[str, Run], name: str) -> dict[str, dict[str, Series]]:
    """Returns the column `name`, or else the leaves of the tree `name`, each for the runs that have it."""
    rows = {label: run.files.metrics.read() for label, run in runs.items()}
    known = list(dict.fromkeys(column for each in rows.values() for row in each for column in row))
    if not known:
        raise WorkbenchError("There are no metrics to draw before a run's first step.")
    found = {}
    for column in [name] if name in known else [column for column in known if column.startswith(f"{name}/")]:
        if by_run := {label: series for label in runs if (series := _series(rows[label], column))}:
            found[column] = by_run
    if not found and name in known:
        raise WorkbenchError(f"The metric {name!r} is an empty array, so there is nothing to draw.")
    if not found:
        trees = [column[:at] for column in known for at, letter in enumerate(column) if letter == "/"]
        raise WorkbenchError(f"There is no metric {name!r} to draw. {suggest(name, [*trees, *known])}")
    return found


def _scale(by_run: Mapping[str, Series]) -> Normalize:
    """Returns the range that the runs share."""
    values = np.concatenate([series.values.ravel() for series in by_run.values()])
    values = values[np.isfinite(values)]
    positive = values[values > 0]
    if positive.size and values.min() >= 0 and positive.max() > _LOG_RANGE * np.quantile(positive, 0.1):
        return LogNorm(max(positive.min(), 1e-6 * positive.max()), positive.max(), clip=True)
    return Normalize(values.min(), values.max()) if values.size else Normalize(0, 1)


def _set_ticks(axis: Any, scale: Normalize) -> None:
    """Gives a logarithmic axis plain numbers. Matplotlib's own are formulas, which our style does not parse."""
    if isinstance(scale, LogNorm):
        least, most = np.asarray(scale.inverse([0, 1]))
        axis.set_major_locator(LogLocator(subs=(1, 3) if most < 1000 * least else (1,)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())


def _set_range(axes: Any, scale: Normalize) -> None:
    axes.set_yscale("log" if isinstance(scale, LogNorm) else "linear")
    _set_ticks(axes.yaxis, scale)
    axes.update_datalim([(0, scale.vmin), (0, scale.vmax)], updatex=False)
    axes.autoscale_view()


def _draw_scalars(axes: Any, by_run: Mapping[str, Series], labels: list[str]) -> None:
    for label, series in by_run.items():
        number = labels.index(label)
        look = {"color": style.PALETTE[number % 8], "linestyle": ("-", "--", ":")[number // 8 % 3]}
        marker = "o" if len(series.steps) < 30 else ""
        axes.plot(
            series.steps, series.values, marker=marker, ms=3, linewidth=1.2, label=style.legend_text(label), **look
        )


def _entry_colors(found: Mapping[str, Mapping[str, Series]]) -> dict[tuple[int, ...], Any]:
    """Returns a colour for each entry that is drawn as a line. All panels share them, as they share the legend."""
    shapes = {series.shape for by_run in found.values() for series in by_run.values()}
    entries = sorted({index for shape in shapes if math.prod(shape) <= MAX_LINES for index in np.ndindex(shape)})
    return dict(zip(entries, matplotlib.colormaps["viridis"](np.linspace(0, 0.85, len(entries)))))


def _draw_entries(axes: Any, series: Series, colors: Mapping[tuple[int, ...], Any]) -> None:
    marker = "o" if len(series.steps) < 30 else ""
    for index, values in zip(np.ndindex(series.shape), series.values.T):
        color = colors[index]
        axes.plot(series.steps, values, color=color, marker=marker, ms=2, linewidth=1.2, label=f"entry {list(index)}")


def _draw_heat_map(axes: Any, series: Series, scale: Normalize) -> None:
    """The rows of a matrix, such as a layer's singular values, lie in bands one above another."""
    bands = series.shape[0]
    width = np.diff(series.steps).min() if len(series.steps) > 1 else 1
    step_edges = np.append(series.steps[0] - width, series.steps)
    values = thin_by_means(series.values.T)
    entry_edges = np.linspace(-0.5, bands - 0.5, len(values) + 1)
    picture = axes.pcolormesh(step_edges, entry_edges, values, norm=scale, cmap="viridis", rasterized=True)
    if len(series.shape) > 1 and bands <= 2 * MAX_LINES:
        axes.hlines(np.arange(bands - 1) + 0.5, *step_edges[[0, -1]], color="white", linewidth=1)
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.set_ylabel("entry" if len(series.shape) == 1 else f"row of {' × '.join(map(str, series.shape))}")
    _set_ticks(axes.figure.colorbar(picture, ax=axes, pad=0.02).ax.yaxis, scale)


def _omissions(runs: Mapping[str, Run], found: Mapping[str, Mapping[str, Series]]) -> list[str]:
    """Returns notes on the runs and the steps that are not drawn."""
    drawn = [each for by_run in found.values() for each in by_run.items()]
    notes = []
    if absent := [label for label in runs if label not in dict(drawn)]:
        notes.append(f"It leaves out runs that have no such column: {shorten(', '.join(absent), 120)}.")
    if not all(series.is_whole for _, series in drawn):
        notes.append("It leaves out earlier steps, in which the metric had another shape.")
    return notes


def draw_metric(runs: Mapping[str, Run], name: str) -> Figure:
    """Several runs' scalars share a panel. Their vectors get a panel each, on one scale."""
    found = _find(runs, name)
    panels: list[tuple[str, str | None]] = []
    for column, by_run in found.items():
        is_scalar = not any(series.shape for series in by_run.values())
        panels += [(column, None)] if is_scalar else [(column, label) for label in by_run]
    notes = _omissions(runs, found)
    if len(panels) > MAX_PANELS:
        notes.append(f"It shows {MAX_PANELS} of {len(panels)} panels. Name a part of the tree.")
    colors = _entry_colors(found)
    panels = panels[:MAX_PANELS]
    columns = min(len(panels), _COLUMNS)
    rows = math.ceil(len(panels) / columns)
    title = name if len(runs) > 1 else f"{name} of {next(iter(runs))}"
    with new_figure(title, 1.3 + 1.6 * rows, notes) as figure:
        legend: dict[Any, Any] = {}
        for number, (column, label) in enumerate(panels):
            axes = figure.add_subplot(rows, columns, number + 1)
            scale = _scale(found[column])
            if label is None:
                _draw_scalars(axes, found[column], list(runs))
            elif (series := found[column][label]).values.shape[1] <= MAX_LINES:
                _draw_entries(axes, series, colors)
            else:
                _draw_heat_map(axes, series, scale)
            if axes.lines:
                _set_range(axes, scale)
            parts = [column.removeprefix(name).lstrip("/"), label if len(runs) > 1 else None]
            axes.set_title(shorten(", ".join(filter(None, parts)), 36), loc="left", fontsize=9)
            axes.set_xlabel("step" if number >= len(panels) - columns else "")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            legend |= {line.get_label(): line for line in axes.lines}
        if len(legend) > 1:
            place: Any = "outside right center" if notes else "outside lower center"
            per_row = 1 if notes else max(1, 80 // (8 + max(map(len, legend))))
            figure.legend(legend.values(), legend, loc=place, ncols=per_row)
    return figure
