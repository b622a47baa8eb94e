"""The picture of a sweep: loss against the rate, for each contender."""

import math
from typing import Any

import numpy as np
from matplotlib.ticker import NullLocator

from workbench.display import style
from workbench.display.style import Figure, new_figure
from workbench.errors import WorkbenchError
from workbench.runs.sweeps.grid import RATE, SEED
from workbench.runs.sweeps.results import ENDED, Sweep
from workbench.units import format_count, shorten

MAX_LINES = 16
MAX_TICKS = 9
_FAR_WORSE = 4
_MARKERS = "os^DvP<>"
_COLORS = tuple(color for color in style.PALETTE if color != style.YELLOW)


def _ceiling(spread: Any) -> float:
    """Returns the loss above which a point would flatten all the others, and so is drawn as if it had diverged."""
    losses = spread["most"][np.isfinite(spread["most"])]
    if losses.empty:
        return math.inf
    usual = losses.quantile(0.5, interpolation="lower")
    return usual + _FAR_WORSE * max(usual - losses.min(), abs(usual))


def _draw_line(axes: Any, places: np.ndarray, rows: Any, number: int, label: str, ceiling: float) -> None:
    """The best point is ringed. A setting that diverged is a cross above the others, in a row for each line."""
    color = _COLORS[number % len(_COLORS)]
    is_shown = np.isfinite(rows["most"]) & (rows["most"] <= ceiling)
    mean, least, most = (rows[name].where(is_shown).to_numpy(float) for name in ("mean", "least", "most"))
    label = style.legend_text(label, 70)
    axes.plot(places, mean, color=color, marker=_MARKERS[number % len(_MARKERS)], ms=4, label=label)
    axes.fill_between(places, least, most, color=color, alpha=0.2, linewidth=0)
    axes.vlines(places, least, most, color=color, linewidth=1)
    diverged = np.isnan(mean)
    height = np.full(diverged.sum(), 0.97 - 0.04 * (number % 4))
    axes.plot(places[diverged], height, "x", color=color, transform=axes.get_xaxis_transform())
    if not diverged.all():
        best = np.nanargmin(mean)
        axes.plot(places[best], mean[best], "o", mfc="none", mec=color, ms=12)


def _label_values(axes: Any, values: list[Any], is_numeric: bool) -> None:
    if not is_numeric:
        axes.set_xticks(range(len(values)), [style.wrap(shorten(str(value), 28), 14) for value in values])
        return
    if values[0] > 0 and values[-1] >= 4 * values[0]:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    ticks = values[:: math.ceil(len(values) / MAX_TICKS)]
    axes.set_xticks(ticks, [style.number(value) if 1e-5 <= abs(value) < 1e6 else f"{value:.3g}" for value in ticks])


def draw_sweep(sweep: Sweep) -> Figure:
    """Without a key that takes floats, the first key that is swept lies along the axis."""
    keys = [*sweep.tuned_keys, *sweep.compared_keys]
    spread = sweep.over_seeds() if keys else _by_seed(sweep)
    if spread.empty:
        raise WorkbenchError("No point of this sweep has ended yet. wb.show(sweep.runs) draws their curves so far.")
    along, *others = keys or [SEED]
    is_numeric = spread[along].dtype.kind in "fi" and spread[along].notna().all()
    spread = (
        spread.sort_values(along, kind="stable") if is_numeric else spread.assign(**{along: spread[along].map(str)})
    )
    values = list(dict.fromkeys(spread[along]))
    lines = [rows for _, rows in spread.sort_index().groupby(others or (lambda _: 0), dropna=False, sort=False)]
    notes = ["A ring marks each line's best point, and a cross one that diverged or is off the scale."]
    notes += sweep.edge_warnings()[:4]
    if waiting := (~sweep.table().state.isin(ENDED)).sum():
        notes.append(f"It leaves out {format_count(waiting, 'point')} that did not finish.")
    if len(lines) > MAX_LINES:
        notes.append(f"It shows the best {MAX_LINES} of {len(lines)} lines.")
        lines = sorted(lines, key=lambda rows: rows["mean"].min())[:MAX_LINES]
    loss = "validation loss" if spread.attrs["metric"] == "val_loss" else "training loss"
    over_seeds = f": mean and range of {seeds} seeds" if (seeds := spread.seeds.max()) > 1 else ""
    with new_figure(f"Last {loss}{over_seeds}", 3.2 + 0.19 * len(lines), notes) as figure:
        axes, key = figure.subplots(2, 1, height_ratios=[3, 0.19 * len(lines)])
        for number, rows in enumerate(lines):
            places = rows[along].to_numpy() if is_numeric else rows[along].map(values.index).to_numpy()
            order = np.argsort(places)
            lowest = rows["mean"].min()
            best = f"best {style.number(lowest, 4)}" if math.isfinite(lowest) else "always diverged"
            label = ": ".join(filter(None, [shorten(sweep.describe(rows.iloc[0], others), 50), best]))
            _draw_line(axes, places[order], rows.iloc[order], number, label, _ceiling(spread))
        _label_values(axes, values, is_numeric)
        axes.set(xlabel="learning rate" if along == RATE else along, ylabel=loss, ymargin=0.15)
        key.legend(*axes.get_legend_handles_labels(), loc="center left", borderaxespad=0, labelspacing=0.3)
        key.axis("off")
    return figure


def _by_seed(sweep: Sweep) -> Any:
    """`over_seeds` for a sweep of nothing else, with each seed by itself."""
    table = sweep.table()
    metric = sweep.over_seeds().attrs["metric"]
    losses = table[metric].fillna(math.inf)
    spread = table.assign(mean=losses, least=losses, most=losses, seeds=1)[table.state.isin(ENDED)]
    spread.attrs["metric"] = metric
    return spread
