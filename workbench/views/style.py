"""What all figures share: colours, type, and a `Figure` that shows itself in a notebook."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import matplotlib.figure
import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's colour-blind-safe palette, with grey for its black.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#777777")
BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW, GREY = PALETTE
EMPTY = "#ECECEC"

_STYLE: Any = {
    "text.parse_math": False,  # a name such as $x_1$ stays as it was typed
    "font.size": 9,
    "axes.titlesize": 10,
    "figure.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": matplotlib.cycler(color=PALETTE),  # type: ignore[attr-defined]
    "legend.frameon": False,
}


class Figure(matplotlib.figure.Figure):
    """It is not registered with pyplot, so it is shown once and needs no closing."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=100)
        return buffer.getvalue()


@contextmanager
def new_figure(title: str, width: float, height: float, fitted: bool = True) -> Iterator[Figure]:
    """Yields a figure in the house style. One that is not `fitted` places its own axes, and draws faster."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((width, height), layout="constrained" if fitted else None)
        figure.suptitle(title)
        yield figure


def device_color(device: int) -> tuple[float, ...]:
    """Returns a device's colour. Each further eight devices repeat the hues in another shade."""
    base, shade = np.array(to_rgb(PALETTE[device % 8])), (0, 0.45, -0.35, 0.7)[device // 8 % 4]
    return tuple(base + shade * (1 - base if shade > 0 else base))


def byte_unit(largest: float) -> tuple[str, int]:
    """Returns the unit in which to plot sizes up to `largest`, and its bytes."""
    power = int(np.clip(np.log2(max(largest, 1) / 4) // 10, 0, 4))
    return ("bytes", "KiB", "MiB", "GiB", "TiB")[power], 1024**power


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"…{text[1 - limit :]}"


def label_rows(axes: Any, labels: Sequence[str]) -> None:
    """Names the bars of a horizontal chart, the first at the top."""
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set_ylim(max(len(labels), 1) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


def draw_transfers(axes: Any, transfers: np.ndarray) -> None:
    """Draws the bytes from each device to each other."""
    largest = float(np.nan_to_num(transfers).max())
    (unit, scale), count = byte_unit(largest), len(transfers)
    colors = matplotlib.colormaps["Greys"].with_extremes(bad="white")
    axes.imshow(np.where(transfers > 0, transfers, np.nan), cmap=colors, vmin=-0.3 * largest, vmax=1.3 * largest or 1)
    axes.spines[:].set_visible(True)
    most = f", at most {largest / scale:.3g}" if count > 8 else ""
    axes.set(
        title="Transfers unknown" if np.isnan(transfers).any() else f"{unit} sent{most}",
        xlabel="to device",
        ylabel="from device",
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True))
    for sender, receiver in np.argwhere(transfers > 0) if count <= 8 else ():
        sent = transfers[sender, receiver]
        color = "white" if sent > largest / 2 else "black"
        axes.text(
            receiver, sender, f"{sent / scale:.4g}"[:4].rstrip("."), ha="center", va="center", fontsize=6.5, color=color
        )
