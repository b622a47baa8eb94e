"""Divides a program's events into its runs, and a run's time into what the device was doing."""

from collections.abc import Collection

import numpy as np
import pandas as pd

KERNELS = ("products", "attention", "other kernels")
PARTS = (*KERNELS, "collectives", "skew", "idle")
_WARM_UP = 1.25  # times the other runs' median, beyond which the first one is left out


def _numbered_by_repeats(events: pd.DataFrame, once: Collection[str]) -> np.ndarray:
    """Numbers one device's runs, which a GPU's trace does not, by the first kernel that each launches `once`."""
    keys = events.instruction + " " + events.kernel
    counts = keys[events.instruction.isin(once)].value_counts(sort=False)
    if counts.empty:
        return np.zeros(len(events), int)
    usual = counts.mode().min()
    is_usual = counts.between(usual, usual + (usual > 1))  # the trace may end within one more run
    marks = np.flatnonzero(keys == counts.index[is_usual][0])
    return np.searchsorted(marks - marks[0], np.arange(len(events)), side="right") - 1


def whole_runs(events: pd.DataFrame, once: Collection[str]) -> pd.DataFrame:
    """Returns the events of the runs that every device has whole, less the warm-up. Each device numbers them from 0."""
    kept = []
    for _, own in events.groupby("device"):
        own = own.assign(run=_numbered_by_repeats(own, once) if own.run.isna().any() else pd.factorize(own.run)[0])
        runs = own.groupby("run").agg(events=("start", "size"), start=("start", "min"), end=("end", "max"))
        is_at_an_end = runs.index.isin(runs.index[[0, -1]])
        whole = runs[~is_at_an_end | (runs.events >= 0.9 * runs.events.median())]
        kept.append(own[own.run.isin(whole.index)].assign(run=lambda each: pd.factorize(each.run)[0]))
    count = min(own.run.max() + 1 for own in kept)
    events = pd.concat([own.assign(run=own.run - (own.run.max() + 1 - count)) for own in kept]).query("run >= 0")
    seconds = spans(events).seconds.groupby("run").mean()
    if len(seconds) > 1 and seconds.iloc[0] > _WARM_UP * seconds.iloc[1:].median():
        events = events.assign(run=events.run - 1).query("run >= 0")
    return events


def spans(events: pd.DataFrame) -> pd.DataFrame:
    """Returns the start, the end and the seconds of each device's runs."""
    runs = events.groupby(["device", "run"]).agg(start=("start", "min"), end=("end", "max"))
    return runs.assign(seconds=runs.end - runs.start)


def with_transfers(events: pd.DataFrame) -> pd.DataFrame:
    """Adds `seconds`, and `own_seconds`. For a collective that is the least over the devices, and the rest is skew."""
    events = events.assign(seconds=events.end - events.start)
    turn = events.groupby(["device", "run", "instruction"]).cumcount()
    least = events.seconds.groupby([events.run, events.instruction, turn]).transform("min")
    return events.assign(own_seconds=events.seconds.where(events.part != "collectives", least))


def covered(starts: np.ndarray, ends: np.ndarray) -> float:
    """Returns the length of the union of some intervals."""
    order = np.argsort(starts)
    starts, reached = starts[order], np.maximum.accumulate(ends[order])
    return float((reached - np.maximum(starts, np.append(-np.inf, reached[:-1]))).clip(0).sum())


def parts(events: pd.DataFrame) -> pd.DataFrame:
    """Returns each device's seconds in `PARTS`, for one run. Where two overlap, the earlier one in that list counts."""
    rows = {}
    for device, own in events.groupby("device"):
        starts, ends = (own.end - own.own_seconds).to_numpy(), own.end.to_numpy()
        chosen = (own.part.isin(PARTS[: count + 1]).to_numpy() for count in range(len(KERNELS) + 1))
        totals = [covered(starts[each], ends[each]) for each in chosen]
        totals += [covered(own.start.to_numpy(), ends), max(spans(own).seconds.sum(), 0)]
        rows[device] = np.diff(totals, prepend=0).clip(0) / own.run.nunique()
    return pd.DataFrame.from_dict(rows, orient="index", columns=list(PARTS))


def seconds_between_runs(events: pd.DataFrame, everything: pd.DataFrame) -> float:
    """Returns the median time from one run to the next in which a device does nothing, not even for another program."""
    gaps = []
    by_device = dict(list(everything.groupby("device")))
    for device, runs in spans(events).groupby("device"):
        starts, ends = by_device[device].start.to_numpy(), by_device[device].end.to_numpy()
        for ended, began in zip(runs.end, runs.start[1:]):
            between = slice(*np.searchsorted(starts, (ended, began)))
            gaps.append(max(0, began - ended - covered(starts[between], ends[between])))
    return float(np.median(gaps)) if gaps else 0.0
