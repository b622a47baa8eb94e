"""Decisions that the processes of a group take together about a checkpoint.

Messages go through JAX's coordination service, so they need neither the devices nor a shared file. A wait has no
limit, since a peer may hash for many minutes. If it dies, the service's heartbeat ends the whole group.
"""

import json
from collections.abc import Callable
from typing import Any

from workbench.compat.private_jax import key_value_store
from workbench.devices.cluster import FOREVER_SECONDS
from workbench.errors import RunFailed, WorkbenchError


def _attempt(work: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"value": work()}
    except (OSError, WorkbenchError) as error:
        return {"error": str(error)}


class Peers:
    """One process's part in the decisions. By default, those of a process that is alone."""

    def __init__(self, rank: int = 0, size: int = 1):
        self.rank = rank
        self.size = size
        self._round = 0

    @property
    def leader(self) -> bool:
        return self.rank == 0

    def decide(self, work: Callable[[], Any], conclude: Callable[[list[Any]], Any]) -> Any:
        """Runs `work` on every process, and `conclude` on the leader with their results. All return its conclusion.

        Results must be JSON. A fault of the disk on any process raises `RunFailed` on all of them.
        """
        if self.size == 1:
            return conclude([work()])
        self._round += 1
        self._send(self.rank, _attempt(work))
        if self.leader:
            reports = [self._receive(rank) for rank in range(self.size)]
            key_value_store().key_value_delete(f"workbench/{self._round - 1}/")  # everyone has read the last round
            failure = next((report for report in reports if "error" in report), None)
            self._send("all", failure or _attempt(lambda: conclude([report["value"] for report in reports])))
        outcome = self._receive("all")
        if "error" in outcome:
            raise RunFailed(outcome["error"])
        return outcome["value"]

    def from_leader(self, work: Callable[[], Any]) -> Any:
        """Runs `work` on the leader alone, and returns its result everywhere."""
        return self.decide(lambda: None, lambda _: work())

    def _send(self, name: int | str, message: dict[str, Any]) -> None:
        key_value_store().key_value_set(f"workbench/{self._round}/{name}", json.dumps(message))

    def _receive(self, name: int | str) -> dict[str, Any]:
        key = f"workbench/{self._round}/{name}"
        return json.loads(key_value_store().blocking_key_value_get(key, 1000 * FOREVER_SECONDS))
