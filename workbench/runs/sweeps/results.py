"""`Sweep`: what the points of a sweep have come to. Reading it needs no JAX backend."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.disk import read_json
from workbench.errors import WorkbenchError
from workbench.runs.run import Run
from workbench.runs.sweeps.grid import NULL, RATE, SEED
from workbench.settings.sections import Key

if TYPE_CHECKING:
    import pandas as pd

RECORD = "sweep.json"
DIVERGED = "diverged"  # an event, and a point's state
ENDED = ("finished", DIVERGED)


def state_of(run: Run) -> str:
    state = run.status.state
    events = run.files.events.read() if state == "failed" else []
    return DIVERGED if events and events[-1]["event"] == DIVERGED else state


def _outcome(run: Run | None) -> dict[str, Any]:
    """A point that has diverged has no losses, so that it cannot win with those from before."""
    if run is None:
        return {"state": "not started", "step": 0, "loss": math.nan, "val_loss": math.nan}
    state = state_of(run)
    rows = [] if state == DIVERGED else run.files.metrics.read()
    last = {name: next((row[name] for row in reversed(rows) if name in row), math.nan) for name in ("loss", "val_loss")}
    return {"state": state, "step": run.status.step, **last}


def _may_decide_data(run: Run, key: str) -> bool:
    """Returns whether a key names an input or stands beside one. Any key may, if a function reads the data."""
    inputs = run.config.keys_marked(Key.INPUT)
    paths = inputs - run.config.keys_marked(Key.SHAPES_STATE)
    if run.files.record.inputs.fingerprint is None or not paths:
        return not key.startswith("optimizer.")
    return key in inputs or key.partition(".")[0] in {path.partition(".")[0] for path in paths}


class SameData:
    """Checks that points whose settings name the same data have read the same data."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[Run, Any]] = {}  # the first point with such settings, and its fingerprint

    def check(self, run: Run) -> None:
        event = run.files.pinned_event()
        found = run.files.record.inputs.fingerprint or event and event["fingerprint"]
        if found is None:
            return
        settings = {key: value for key, value in run.config.experiment().items() if _may_decide_data(run, key)}
        first, expected = self._first.setdefault(repr(settings), (run, found))
        if found != expected:
            raise WorkbenchError(
                f"The data changed between the points {first.directory.name} and {run.directory.name}, so their losses "
                "cannot be compared. Put the earlier data back, or sweep into another directory."
            )


class Sweep:
    """The points of the grid that a directory was last given.

    Attributes:
      points: Each point's settings, by the name of its directory.
      keys: The keys that are swept.
    """

    def __init__(self, directory: Path):
        self.directory = directory
        if not (directory / RECORD).exists():
            raise WorkbenchError(f"{directory} holds no sweep. To make one, give a config and a grid.")
        record = read_json(directory / RECORD)
        if not isinstance(record.get("points"), dict):
            raise WorkbenchError(f"{directory / RECORD} is damaged: it lists no points. Give the grid again.")
        self.points: dict[str, dict[str, Any]] = record["points"]
        self.keys = list(dict.fromkeys(key for settings in self.points.values() for key in settings))

    @property
    def runs(self) -> dict[str, Run]:
        """The points that have begun, by name."""
        return {
            name: Run(self.directory / name) for name in self.points if (self.directory / name / "run.json").exists()
        }

    @property
    def tuned_keys(self) -> list[str]:
        """The keys whose best values are looked for: those that take floats. The rate is first."""

        def takes_floats(key: str) -> bool:
            kinds = {type(settings[key]) for settings in self.points.values() if key in settings}
            return float in kinds and kinds <= {float, int}

        return sorted(filter(takes_floats, self.keys), key=lambda key: key != RATE)

    @property
    def compared_keys(self) -> list[str]:
        """The keys that tell the contenders apart, such as the optimizer."""
        return [key for key in self.keys if key not in (SEED, *self.tuned_keys)]

    def table(self) -> "pd.DataFrame":
        """Returns a row for each point, by its name: its settings, state and step, and its last loss and val_loss."""
        import pandas as pd

        runs = self.runs
        rows = [settings | _outcome(runs.get(name)) for name, settings in self.points.items()]
        return pd.DataFrame(rows, index=list(self.points), columns=[*self.keys, "state", "step", "loss", "val_loss"])

    def over_seeds(self) -> "pd.DataFrame":
        """Returns a row for each setting that has a point which has ended, with the loss over its seeds.

        `mean`, `least` and `most` are those of the column named in `attrs["metric"]`: val_loss, or loss if no point has
        one. They are infinite where a seed has diverged.
        """
        same_data = SameData()
        for run in self.runs.values():
            same_data.check(run)
        table = self.table()
        metric = "val_loss" if table.val_loss.notna().any() else "loss"
        ended = table[table.state.isin(ENDED)].fillna({metric: math.inf})
        keys = [key for key in self.keys if key != SEED]
        groups = ended.groupby(keys or (lambda _: 0), dropna=False, sort=False)[metric]
        spread = groups.agg(mean=lambda losses: losses.to_numpy().mean(), least="min", most="max", seeds="size")
        spread = spread.reset_index(drop=not keys)
        spread.attrs["metric"] = metric
        return spread

    def _contenders(self) -> Iterator[tuple["pd.DataFrame", "pd.Series"]]:
        """Yields the rows of each contender that has not always diverged, and its best one."""
        spread = self.over_seeds()
        for _, rows in spread.groupby(self.compared_keys or (lambda _: 0), dropna=False, sort=False):
            if math.isfinite(rows["mean"].min()):
                yield rows, rows.loc[rows["mean"].idxmin()]

    def best(self) -> "pd.DataFrame":
        """Returns the row of `over_seeds` at which each contender does best, the winner first."""
        chosen = [best.name for _, best in self._contenders()]
        return self.over_seeds().loc[chosen].sort_values("mean").reset_index(drop=True)

    def describe(self, row: Any, keys: list[str]) -> str:
        """Returns a row's values of `keys`, as `adamw, model.width=64`. Text stands alone."""
        values = {key: row[key] for key in keys if row[key] is not None and row[key] == row[key]}
        alone = {key for key, value in values.items() if isinstance(value, str) and value != NULL}
        return ", ".join(value if key in alone else f"{key}={value}" for key, value in values.items())

    def edge_warnings(self) -> list[str]:
        """Returns a sentence for each best value that is the smallest or the largest that was tried.

        Two values of another key than the rate are taken for a comparison, and 0 for a true limit.
        """
        sentences = []
        for rows, best in self._contenders():
            for key in self.tuned_keys:
                tried = sorted(rows[key].dropna().unique())
                if len(tried) < (2 if key == RATE else 3) or not best[key] or best[key] not in (tried[0], tried[-1]):
                    continue
                side, way = ("smallest", "smaller") if best[key] == tried[0] else ("largest", "larger")
                whose = self.describe(best, self.compared_keys)
                sentences.append(
                    f"The best {key}{f' for {whose}' if whose else ''} is {best[key]:g}, the {side} that was tried. "
                    f"It lies at the edge of the grid, so try {way} values before you compare."
                )
        return sentences

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {state}" for state, count in self.table().state.value_counts().items())
        return f"Sweep({self.directory.name!r}, {counts})"
