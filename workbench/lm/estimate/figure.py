"""The picture of an estimate."""

from typing import Any

from workbench.display import style
from workbench.display.style import Figure, new_figure
from workbench.lm.estimate.predictions import Estimate
from workbench.sharding.mesh_sizes import format_sizes
from workbench.units import format_bytes, shorten


def _draw_bars(axes: Any, values: dict[str, float], unit: str, colors: Any = style.BLUE) -> None:
    bars = axes.barh(range(len(values)), list(values.values()), color=colors)
    axes.bar_label(bars, fmt=style.number, padding=2, fontsize=style.SMALL)
    style.label_rows(axes, [shorten(name, 30) for name in values])
    axes.xaxis.set_major_formatter(lambda value, _: style.number(value))
    axes.locator_params(axis="x", nbins=5)
    axes.set(xlabel=unit, xmargin=0.2)


def _draw_memory(axes: Any, estimate: Estimate) -> None:
    """The parts that add up to the peak, then the peak, then what is not among them."""
    capacity = estimate.hardware.usable_memory
    counted = {name: estimate.memory[name] for name in estimate.at_peak}
    sizes = counted | {"peak, their sum": estimate.peak_bytes} | estimate.off_peak
    colors = [style.SKY] * len(counted) + [style.BLUE if estimate.fits else style.RED]
    colors += [style.GREY] * len(estimate.off_peak)
    unit, scale = style.byte_unit(min(capacity, estimate.peak_bytes), least=1)
    _draw_bars(axes, {name: size / scale for name, size in sizes.items()}, unit, colors)
    axes.set_title(f"Memory: {'fits' if estimate.fits else 'does not fit'} in {format_bytes(capacity)}")
    if capacity < 20 * estimate.peak_bytes:  # a line further out would leave no room for the bars
        axes.axvline(capacity / scale, color="black", linestyle="--", linewidth=1, zorder=0)
        axes.set_xlabel(f"{unit}; the dashed line is what a run can use")
        for label in axes.texts:  # the line passes behind a number
            label.set_bbox({"facecolor": "white", "edgecolor": "none", "pad": 0.5})


def _draw_traffic(axes: Any, traffic: dict[str, float]) -> None:
    if not traffic:
        axes.set_axis_off()
        axes.set_title("Traffic: none")
        return
    unit, scale = style.byte_unit(max(traffic.values()))
    _draw_bars(axes, {f"over {names}": size / scale for names, size in traffic.items()}, f"{unit} received per step")
    axes.set_title("Traffic")


def draw_estimate(estimate: Estimate) -> Figure:
    title = f"Prediction for {format_sizes(estimate.mesh)} on {estimate.hardware.name}, per device"
    rows = [len(estimate.memory) + 1, max(len(estimate.traffic), 0.01), len(estimate.seconds)]
    with new_figure(title, 2.2 + 0.22 * sum(rows), estimate.notes) as figure:
        memory, traffic, time = figure.subplots(3, 1, height_ratios=rows)
        _draw_memory(memory, estimate)
        _draw_traffic(traffic, estimate.traffic)
        unit, scale = ("seconds", 1.0) if estimate.step_seconds >= 1 else ("ms", 1e-3)
        _draw_bars(time, {name: s / scale for name, s in estimate.seconds.items()}, f"{unit}, if it ran alone")
        time.set_title(f"Step: {style.number(estimate.step_seconds / scale)} {unit}, bound by {estimate.bound}")
    return figure
