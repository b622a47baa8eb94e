"""A move that needs new processes. The supervisor tries it, and goes back if it cannot work."""

import math

from workbench.runs.commands import Command, CommandQueue
from workbench.runs.directory.run_directory import RunDirectory
from workbench.runs.placement import Placement

REHEARSE = "WORKBENCH_REHEARSE"  # in the environment of workers whose placement is on trial


class Relaunch:
    """Begins when the old workers have saved and left, and is answered once others are in place.

    Attributes:
      placement: Where the next workers go.
      failure: Why the new placement was given up, if it was.
    """

    def __init__(self, run: RunDirectory, command: Command):
        self._run = run
        self._command = command
        self._before = before = run.written_status()
        self.failure = ""
        devices = command.devices or before.devices
        processes = command.processes or math.gcd(before.processes, devices or 1)
        mesh = str(command.mesh or before.mesh)
        training = before.until is None or before.until > before.step
        keeps_until = command.name == "resize" or training and command.until is None
        self._aim(Placement(mesh, devices, processes), before.until if keeps_until else command.until, "")

    def _aim(self, placement: Placement, until: int | None, message: str) -> None:
        self.placement = placement
        self._run.update_status(
            state="starting", message=message, lacks_devices=False, until=until, capacity=None, **placement.as_status()
        )

    @property
    def placed(self) -> bool:
        """Whether the latest workers have restored and compiled."""
        return self._run.written_status().capacity is not None

    def fall_back(self, cause: str) -> None:
        before = self._before
        self.failure = f"The run cannot move to {self.placement.mesh}, and stays on {before.mesh}. {cause}"
        self._run.log_event("refused", before.step, message=self.failure)
        self._run.log_event("starting", before.step)
        self._aim(Placement(str(before.mesh), before.devices, before.processes), before.until, self.failure)

    def answer(self) -> None:
        unfinished = "" if self.placed else "The run ended before it could move."
        CommandQueue(self._run).answer(self._command, self.failure or unfinished)
