"""The picture of a plan: each candidate's time against its memory."""

from typing import Any

from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from workbench.display import style
from workbench.display.style import Figure, new_figure
from workbench.programs.planning.plan import Candidate, Plan
from workbench.units import format_bytes, format_seconds

_SLOWEST_SHOWN = 8  # times the best


def draw_candidates(plan: Plan) -> Figure:
    best = plan.candidates[0]
    shown = [each for each in plan.candidates if each.seconds <= _SLOWEST_SHOWN * best.seconds or each.is_compiled]
    notes = ["Times are predictions at the chip's measured rates."]
    notes += [f"{len(plan.candidates) - len(shown):,} much slower candidates are left out."] * (
        shown != list(plan.candidates)
    )
    with new_figure(f"The ways to shard the step on {plan.report.devices} × {plan.report.chip}", 3.6, notes) as figure:
        axes = figure.subplots()
        unit, scale = style.byte_unit(best.peak_bytes, least=1)
        groups: list[tuple[str, list[Candidate], dict[str, Any]]] = [
            (
                "estimated",
                [each for each in shown if not each.is_compiled],
                {"color": style.GREY, "s": 12, "alpha": 0.6},
            ),
            ("compiled", [each for each in shown[1:] if each.is_compiled], {"color": style.BLUE, "s": 30}),
            (f"chosen: {plan.strategy}", [best], {"color": style.ORANGE, "s": 130, "marker": "*"}),
        ]
        for label, candidates, look in (group for group in groups if group[1]):
            points = zip(*((each.peak_bytes / scale, each.seconds) for each in candidates))
            axes.scatter(*points, label=label, **look)
        capacity = f"a device's memory, {format_bytes(plan.capacity)}"
        axes.axvline(plan.capacity / scale, color=style.RED, linestyle="--", linewidth=1, label=capacity)
        axes.set(xscale="log", yscale="log", xlabel=f"peak memory on each device ({unit})", ylabel="time of a step")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: style.number(size)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: format_seconds(seconds)))
        wide = plan.capacity > 1000 * best.peak_bytes
        axes.xaxis.set_major_locator(LogLocator(subs=(1,) if wide else (1, 2, 5)))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_minor_formatter(NullFormatter())
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return figure
