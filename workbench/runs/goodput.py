"""Where a run's time went."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from workbench.runs.directory.status import ACTIVE


@dataclasses.dataclass(frozen=True)
class Goodput:
    """Seconds by activity while the run was meant to be training. Time paused or stopped is left out.

    Attributes:
      training: Steps that were kept, and validation.
      compiling: Compiling and restoring before a first step.
      saving: The part of checkpoints that held training up.
      redone: Steps that a failure lost, `steps_redone` in number.
      waiting: The rest: starting processes, noticing a failure, waiting for devices.
    """

    training: float
    compiling: float
    saving: float
    redone: float
    waiting: float
    steps_redone: int

    @property
    def seconds(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("training", "compiling", "saving", "redone", "waiting")}

    @property
    def fraction(self) -> float:
        """The share of that time spent on steps that were kept."""
        return self.training / (sum(self.seconds.values()) or 1)

    def __repr__(self) -> str:
        parts = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in self.seconds.items())
        return f"Goodput {self.fraction:.0%}: {parts}; {self.steps_redone} steps redone"


def measure_goodput(events: Sequence[dict[str, Any]], rows: Sequence[dict[str, Any]], weight: float = 1.0) -> Goodput:
    """Each of `rows` stands for `weight` steps."""

    def total(name: str, field: str = "seconds") -> Any:
        return sum(event.get(field, 0) for event in events if event["event"] == name)

    active = 0.0
    since = None
    for event in events:
        if event["event"] in ACTIVE and since is None:
            since = event["time"]
        elif event["event"] in ("paused", "stopped", "finished", "failed") and since is not None:
            active, since = active + event["time"] - since, None
    if since is not None:
        active += max(entry.get("time", 0) for entry in [events[-1], *rows[-1:]]) - since
    own = [row for row in rows if events and row.get("time", 0) > events[0]["time"]]  # a fork inherits rows
    training = weight * sum(row.get("seconds", 0) + row.get("eval_seconds", 0) for row in own)
    known = (training, total("compiled"), total("saving"), total("redo"))
    return Goodput(*known, waiting=max(0.0, active - sum(known)), steps_redone=total("redo", "steps"))
