"""What all figures share: colours, type, and a `Figure` that shows itself in a notebook."""

import io
import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import matplotlib.figure
import matplotlib.style
import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.ticker import MaxNLocator

from workbench.units import shorten

# Okabe and Ito's colour-blind-safe palette, with grey for its black.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#777777")
BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW, GREY = PALETTE
EMPTY = "#ECECEC"

# Half a window leaves a column of 528 px. At this width, the smallest type is then about 10 px high.
WIDTH = 6.0  # inches
SMALL = 8  # points
_TITLE_COLUMNS = 66
_NOTE_COLUMNS = 92
_LINE_INCHES = 0.17
_MAX_MATRIX_SIDE = 256

_STYLE: Any = {
    "text.parse_math": False,  # a name such as $x_1$ stays as it was typed
    "font.size": 9,
    "axes.titlesize": 10,
    "figure.titlesize": 10.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": matplotlib.cycler(color=PALETTE),  # type: ignore[attr-defined]
    "legend.frameon": False,
    "legend.fontsize": SMALL,
}


def _house_style() -> Any:
    """Dark on opaque white whatever the reader's own style, so that a figure reads the same in a dark theme."""
    return matplotlib.style.context(["default", _STYLE])


class Figure(matplotlib.figure.Figure):
    """It is not registered with pyplot, so it is shown once and needs no closing."""

    def draw(self, renderer: Any) -> None:
        with _house_style():  # ticks are made only now
            super().draw(renderer)

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        with _house_style():
            self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()


def wrap(text: str, columns: int) -> str:
    return "\n".join(textwrap.fill(line, columns, break_on_hyphens=False) for line in text.splitlines())


@contextmanager
def new_figure(title: str, height: float, notes: Sequence[str] = (), fitted: bool = True) -> Iterator[Figure]:
    """Yields a figure one column wide.

    Args:
      title: It is wrapped to the width.
      height: In inches, without the title and the notes.
      notes: Lines of small print at the foot.
      fitted: If not, the caller places the axes, and the figure draws faster.
    """
    title = wrap(title, _TITLE_COLUMNS)
    foot = wrap("\n".join(notes), _NOTE_COLUMNS)
    lines = len(title.splitlines()) + len(foot.splitlines())
    with _house_style():
        figure = Figure((WIDTH, height + _LINE_INCHES * lines), layout="constrained" if fitted else None)
        figure.suptitle(title)
        if foot:
            figure.supxlabel(foot, fontsize=SMALL, x=0.01, ha="left")
        yield figure


def stack(figure: Figure, heights: Sequence[float]) -> Any:
    """Returns parts of a figure, one under another, each with margins of its own."""
    return figure.subfigures(len(heights), 1, height_ratios=heights)


def device_color(device: int) -> tuple[float, ...]:
    """Returns a device's colour. Each further eight devices repeat the hues in another shade."""
    base, shade = np.array(to_rgb(PALETTE[device % 8])), (0, 0.45, -0.35, 0.7)[device // 8 % 4]
    return tuple(base + shade * (1 - base if shade > 0 else base))


def byte_unit(largest: float, least: float = 4) -> tuple[str, int]:
    """Returns the unit in which to plot sizes up to `largest`, which is at least `least` of it, and its bytes."""
    power = int(np.clip(np.log2(max(largest, 1) / least) // 10, 0, 4))
    return ("bytes", "KiB", "MiB", "GiB", "TiB")[power], 1024**power


def number(value: float, digits: int = 3) -> str:
    """Returns so many significant digits, or all the whole ones, with no exponent."""
    if abs(value) >= 100 or not math.isfinite(value):
        return f"{value:,.0f}"
    return np.format_float_positional(value, digits, fractional=False, trim="-")


def legend_text(label: str, length: int = 48) -> str:
    """Returns a label that a legend shows. Matplotlib leaves out one that starts with an underscore."""
    return " " * label.startswith("_") + shorten(label, length)


def captioned_bars(axes: Any, rows: Sequence[tuple[str, float, str]], scale: float) -> None:
    """Draws a bar of `value / scale` for each `(label, value, color)`. Labels stand over their bars."""
    for row, (label, value, color) in enumerate(rows):
        axes.barh(row + 0.2, np.nan_to_num(value) / scale, 0.35, color=color)
        axes.annotate(shorten(label, 88), (0, row), (3, 1), textcoords="offset points", fontsize=SMALL)
    axes.set(yticks=[], ylim=(max(len(rows), 1) - 0.4, -0.6))


def label_rows(axes: Any, labels: Sequence[str]) -> None:
    """Names the bars of a horizontal chart, the first at the top."""
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set_ylim(max(len(labels), 1) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


def draw_transfers(axes: Any, transfers: np.ndarray, when: str = "in all", largest: float = 0) -> None:
    """Draws the bytes from each device to each other. Matrices that are compared share their `largest`."""
    count = len(transfers)
    own_largest = float(np.nan_to_num(transfers.max()))
    largest = largest or own_largest
    unit, scale = byte_unit(largest, least=0.975)  # so that three digits do
    starts = np.arange(0, count, -(-count // _MAX_MATRIX_SIDE))
    pooled = np.maximum.reduceat(np.maximum.reduceat(transfers, starts, 0), starts, 1)
    colors = matplotlib.colormaps["Greys"].with_extremes(bad="white")
    shades = {"cmap": colors, "vmin": -0.3 * largest, "vmax": 1.3 * largest or 1}
    axes.imshow(np.where(pooled > 0, pooled, np.nan), extent=(-0.5, count - 0.5, count - 0.5, -0.5), **shades)
    axes.spines[:].set_visible(True)
    title = f"{unit} sent {when}" if own_largest else f"Nothing is sent {when}"
    if count > 8 and own_largest:
        title += f",\nat most {number(own_largest / scale)} a pair"
    axes.set(title="Transfers unknown" if np.isnan(pooled).any() else title, xlabel="to device", ylabel="from device")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8 if count <= 8 else 4, integer=True, min_n_ticks=1))
    for sender, receiver in np.argwhere(transfers > 0) if count <= 8 else ():
        sent = transfers[sender, receiver]
        color = "white" if sent > largest / 2 else "black"
        label = f"{sent / scale:.0f}" if sent >= 10 * scale else f"{sent / scale:.1f}".removesuffix(".0")
        label = "<.1" if label == "0" else label
        axes.text(receiver, sender, label, ha="center", va="center", fontsize=SMALL, color=color)
