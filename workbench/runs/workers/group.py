"""The processes of one run: a roll call through the run directory, and agreement at step boundaries."""

import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from workbench.compat import private_jax
from workbench.devices import cluster
from workbench.runs.directory import stored_config
from workbench.runs.directory.run_directory import RunDirectory
from workbench.runs.workers.roll_call import Member, RollCall

_MESSAGE_BYTES = 1024
_FAILURE_SECONDS = 10  # processes that fail for one cause do so within this time of one another


class Group:
    """One process's view of the group. By default, the group of this process alone."""

    def __init__(self, run: RunDirectory, rank: int = 0, size: int = 1):
        self.run = run
        self.rank = rank
        self.size = size
        self._roll_call = RollCall(run.path / "members", rank, size, run.config.elastic.timeout_seconds)
        self._attempts = 0

    @property
    def leader(self) -> bool:
        return self.rank == 0

    def enrol(self, launch: str, options: Any, gpus: list[str], wait: bool) -> None:
        """Joins the roll call. With `wait`, a worker of an earlier group gets time to leave."""
        config = self.run.config
        settings = [stored_config.as_files(config, self.run.record), options]
        self._roll_call.enrol(launch, settings, gpus, config.elastic.heartbeat_seconds if wait else 0.5)

    def meet(self, stage: str) -> list[Member]:
        """Waits until every process has finished `stage`, and returns their records."""
        return self._roll_call.meet(stage)

    def first_failure(self, failure: str) -> str:
        """Returns the first `failure` of any process that is not "". All must call it together.

        It uses no collective, since the others may be stuck in one that this process failed to enter. Then it raises.
        """
        if self.size == 1:
            return failure
        self._attempts += 1
        store = private_jax.key_value_store()
        key = f"workbench/attempt/{self._attempts}"
        store.key_value_set(f"{key}/{self.rank}", json.dumps(failure and f"Worker {self.rank}: {failure[:4000]}"))
        patience_ms = 1000 * (_FAILURE_SECONDS if failure else cluster.FOREVER_SECONDS)
        try:
            outcomes = [store.blocking_key_value_get(f"{key}/{rank}", patience_ms) for rank in range(self.size)]
        except jax.errors.JaxRuntimeError as error:
            raise RuntimeError(failure or str(error)) from error
        return next(filter(None, map(json.loads, outcomes)), "")

    def exchange(self, message: Any) -> list[Any]:
        """Returns every process's small JSON `message`, by rank. All must call it together."""
        if self.size == 1:
            return [message]
        signed = json.dumps([self.rank, message]).encode()  # a TPU numbers its processes in an order of its own
        rows = multihost_utils.process_allgather(np.frombuffer(signed.ljust(_MESSAGE_BYTES), np.uint8))
        by_rank = dict(json.loads(row.tobytes()) for row in rows)
        return [by_rank[rank] for rank in range(self.size)]
