"""`Status`: where a run stands, as `status.json` holds it."""

import dataclasses
import json
from pathlib import Path

import pydantic

from workbench.disk import write_atomically
from workbench.errors import RunFailed, WorkbenchError
from workbench.urls import hide_secrets

ACTIVE = ("starting", "running")
WAITING = "waiting for devices"


@dataclasses.dataclass(frozen=True)
class Status:
    """Where a run stands.

    Attributes:
      state: created, starting, running, paused, stopped, finished or failed.
      step: How many steps are done.
      devices: The device count over all processes, or None before it is known.
      mesh: The mesh's sizes, as text.
      message: What the run waits for, or why it failed.
      until: The step at which it will pause.
      launcher: Who owns the processes: inline (`Run.train`), local (`Run.start`), torchrun or external.
      capacity: How many devices those processes can reach.
      platform: JAX's name for the devices. On "cpu" they are virtual.
      updated: When this was written, in seconds since 1970.
      lacks_devices: Whether a run that is starting has too few devices to do so.
    """

    __pydantic_config__ = pydantic.ConfigDict(extra="forbid")

    state: str = "created"
    step: int = 0
    devices: int | None = None
    mesh: str | None = None
    processes: int = 1
    message: str = ""
    until: int | None = dataclasses.field(default=None, repr=False)
    launcher: str | None = dataclasses.field(default=None, repr=False)
    capacity: int | None = dataclasses.field(default=None, repr=False)
    platform: str | None = dataclasses.field(default=None, repr=False)
    updated: float = dataclasses.field(default=0.0, repr=False)
    lacks_devices: bool = dataclasses.field(default=False, repr=False)

    @property
    def phase(self) -> str:
        """The state, or "waiting for devices" while a run cannot start for want of them."""
        return WAITING if self.state == "starting" and self.lacks_devices else self.state

    def describe(self, steps: int) -> str:
        """Returns a sentence about a run of `steps` steps."""
        devices = f"{self.devices} {'virtual ' * (self.platform == 'cpu')}device{'s' * (self.devices != 1)}"
        where = f" on {self.mesh} ({devices}{f' in {self.processes} processes' * (self.processes > 1)})"
        is_placed = self.devices and self.phase != WAITING
        return f"{self.phase} at step {self.step} of {steps}{where if is_placed else ''}."


_STATUS = pydantic.TypeAdapter(Status)


def read_status(path: Path) -> Status | None:
    """Returns the status in a file, or None if that was never written or was emptied by a power cut."""
    try:
        return _STATUS.validate_python(json.loads(path.read_bytes()))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        what = f"its key {problem['loc'][0]!r} is unknown or wrong" if problem["loc"] else "it holds no object"
        raise WorkbenchError(f"{path} is damaged: {what}. Delete the file, and the run writes it anew.") from None
    except PermissionError as error:
        raise RunFailed(f"Cannot read {path}: {error.strerror}.") from None
    except (FileNotFoundError, ValueError):
        return None


def write_status(path: Path, status: Status) -> None:
    write_atomically(path, json.dumps(dataclasses.asdict(status) | {"message": hide_secrets(status.message)}))
