"""The picture of an all-reduce measurement."""

from typing import Any

from matplotlib.ticker import FuncFormatter, LogLocator

from workbench.display import style
from workbench.display.style import Figure, new_figure
from workbench.sharding.all_reduce.algorithms import ALGORITHMS
from workbench.sharding.all_reduce.record import AllReduceRecord
from workbench.units import format_bytes


def _spread(table: Any) -> float:
    """Returns the longest time over the shortest."""
    return table["p95"].max() / table["median"].min()


def draw_record(record: AllReduceRecord) -> Figure:
    alone, replay = record.table("alone"), record.table("replay")
    sizes = sorted(set(replay["bytes"]))
    unit, scale = ("GB/s", 1e9) if alone["bus_bandwidth"].max() >= 1e9 else ("MB/s", 1e6)
    heading = repr(record).splitlines()[0]
    with new_figure(heading, 6.6, [record.describe_fit(), *record.describe_skipped()]) as figure:
        latency, bandwidth, chain = figure.subplots(3, 1)
        for index, (algorithm, color) in enumerate(zip(ALGORITHMS, style.PALETTE)):
            rows, marker = alone[alone.algorithm == algorithm], "os^D"[index]
            latency.plot(rows["bytes"], 1e3 * rows["median"], marker=marker, ms=4, color=color, label=algorithm)
            latency.fill_between(
                rows["bytes"].tolist(),
                (1e3 * rows["median"]).tolist(),
                (1e3 * rows["p95"]).tolist(),
                color=color,
                alpha=0.15,
            )
            bandwidth.plot(rows["bytes"], rows["bus_bandwidth"] / scale, marker=marker, ms=4, color=color)
            rows = replay[replay.algorithm == algorithm]
            chain.bar(
                [sizes.index(size) + 0.2 * index - 0.3 for size in rows["bytes"]],
                1e3 * rows["median"],
                0.2,
                color=color,
                label=algorithm,
            )
        latency.set(title="Alone: median, shaded to the 95th percentile", ylabel="ms per call", yscale="log")
        bandwidth.set(title="Alone: bus bandwidth", ylabel=unit, ylim=(0, None))
        calls = record.workload["layers"] * record.workload["calls_per_layer"]
        chain.set(
            title=f"In a chain of {calls} dependent calls",
            ylabel="ms per call",
            xlabel="message size",
        )
        chain.set_xticks(range(len(sizes)), map(format_bytes, sizes))
        for axes in (latency, bandwidth):
            axes.set(xscale="log", xlabel="message size")
            ticks = sorted(set(alone["bytes"]))[:: -(-alone["bytes"].nunique() // 4) or 1]
            axes.set_xticks(ticks, [format_bytes(size).replace(".0", "") for size in ticks])
            axes.minorticks_off()
        latency.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if _spread(alone) < 100 else (1,)))
        for axes in (latency, bandwidth, chain):
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: style.number(value)))
        if len(alone):
            latency.legend(ncols=2)
        elif len(replay):
            chain.legend(ncols=2)
        for axes, table in ((latency, alone), (bandwidth, alone), (chain, replay)):
            if table.empty:
                axes.text(0.5, 0.5, "Nothing was measured", ha="center", transform=axes.transAxes)
                axes.set_yticks([])
    return figure
