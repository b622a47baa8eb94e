"""How the processes of a run agree: on a checkpoint, on a command, and on the steps between which they do so.

Every message goes through JAX's coordination service, so it needs neither the devices nor a shared file. A wait has no
limit, since a peer may compile or hash for many minutes. If a peer dies, the service's heartbeat ends the whole group.
"""

import json
import time
from collections.abc import Callable
from typing import Any

from workbench.compat.private_jax import key_value_store
from workbench.devices.cluster import FOREVER_SECONDS
from workbench.errors import RunFailed, WorkbenchError

ALONE_SECONDS = 0.05
GROUP_SECONDS = 0.5  # a group's devices stand still while it agrees
MOST_STEPS = 50  # between two meetings of a group, in case its steps become slower
_FAILURE_SECONDS = 10  # processes that fail for one cause do so within this time of one another


def _attempt(work: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"value": work()}
    except (OSError, WorkbenchError) as error:
        return {"error": str(error)}


class Group:
    """One process's part in its group's decisions. By default, those of a process that is alone.

    All processes call each method together and in the same order. A thread that decides by itself takes a `channel`.
    """

    def __init__(self, rank: int = 0, size: int = 1, name: str = "workbench"):
        self.rank = rank
        self.size = size
        self._name = name
        self._round = 0

    @property
    def leader(self) -> bool:
        return self.rank == 0

    def channel(self, name: str) -> "Group":
        return Group(self.rank, self.size, f"{self._name}-{name}")

    def decide(self, work: Callable[[], Any], conclude: Callable[[list], Any], seconds: int = FOREVER_SECONDS) -> Any:
        """Runs `work` on every process, and `conclude` on the leader with their results. All return its conclusion.

        Results must be JSON. A fault of the disk on any process raises `RunFailed` on all of them.
        """
        if self.size == 1:
            return conclude([work()])
        self._round += 1
        self._send(self.rank, _attempt(work))
        if self.leader:
            reports = [self._receive(rank, seconds) for rank in range(self.size)]
            key_value_store().key_value_delete(f"{self._name}/{self._round - 1}/")  # everyone has read the last round
            failure = next((report for report in reports if "error" in report), None)
            self._send("all", failure or _attempt(lambda: conclude([report["value"] for report in reports])))
        outcome = self._receive("all", seconds)
        if "error" in outcome:
            raise RunFailed(outcome["error"])
        return outcome["value"]

    def from_leader(self, work: Callable[[], Any]) -> Any:
        """Runs `work` on the leader alone, and returns its result everywhere."""
        return self.decide(lambda: None, lambda _: work())

    def exchange(self, message: Any = None) -> list[Any]:
        """Returns every process's message, by rank. Without one, it only waits for all."""
        return self.decide(lambda: message, list)

    def first_failure(self, failure: str) -> str:
        """Returns the first `failure` of any process that is not "".

        The others may be stuck in a collective that this process has failed to enter. Then it raises.
        """
        if self.size == 1:
            return failure
        signed = failure and f"Worker {self.rank}: {failure[:4000]}"
        seconds = _FAILURE_SECONDS if failure else FOREVER_SECONDS
        try:
            return self.decide(lambda: signed, lambda failures: next(filter(None, failures), ""), seconds)
        except RuntimeError as error:
            raise RuntimeError(failure or str(error)) from error

    def _send(self, name: int | str, message: dict[str, Any]) -> None:
        key_value_store().key_value_set(f"{self._name}/{self._round}/{name}", json.dumps(message))

    def _receive(self, name: int | str, seconds: int) -> dict[str, Any]:
        key = f"{self._name}/{self._round}/{name}"
        return json.loads(key_value_store().blocking_key_value_get(key, 1000 * seconds))


class Boundaries:
    """Says between which steps the loop looks for commands.

    One process goes by its clock. A group's clocks differ, so at each boundary its leader names the next.
    """

    def __init__(self, processes: int):
        self._is_group = processes > 1
        self._step_seconds = GROUP_SECONDS
        self._next_step = 0
        self._next_time = 0.0

    def note_step(self, seconds: float) -> None:
        self._step_seconds = seconds

    def make_due(self) -> None:
        """All processes of a group must call it at the same step."""
        self._next_step = 0

    def is_due(self, step: int, has_signal: bool) -> bool:
        return step >= self._next_step if self._is_group else has_signal or time.monotonic() >= self._next_time

    def propose(self) -> int:
        """Returns how many steps a group should take before its next boundary."""
        return max(1, int(GROUP_SECONDS / max(self._step_seconds, GROUP_SECONDS / MOST_STEPS)))

    def passed(self, step: int, steps_to_next: int) -> None:
        self._next_step = step + steps_to_next
        self._next_time = time.monotonic() + ALONE_SECONDS
