"""What clients ask of a run's workers."""

import dataclasses
import time
import uuid
from typing import Literal

Name = Literal["pause", "resume", "resize", "checkpoint", "stop", "profile", "regroup", "retire"]


@dataclasses.dataclass(frozen=True)
class Command:
    """One file in `commands/`.

    Attributes:
      name: What to do. A supervisor sends "regroup" to let workers return, and "retire" makes idle ones leave.
      mesh, devices, processes: Where a "resume" or a "resize" goes. None leaves it as it is then.
      until: The step at which a "resume" will pause again.
      steps: How many steps a "profile" traces.
      id: The stem of its file, by which commands sort in the order that they were made.
    """

    name: Name
    mesh: str | None = None
    devices: int | None = None
    until: int | None = None
    steps: int = 0
    id: str = dataclasses.field(default_factory=lambda: f"{time.time_ns()}-{uuid.uuid4().hex[:8]}")
    processes: int | None = None

    def __post_init__(self) -> None:
        counts = [count for count in (self.devices, self.processes) if count is not None]
        if min(counts, default=1) < 1 or min(self.until or 0, self.steps) < 0:
            raise ValueError(f"{self} has a count that is too small.")

    @property
    def only_resumes(self) -> bool:
        """Whether it asks nothing of a run that is training already."""
        return self == Command("resume", id=self.id)

    @property
    def moves(self) -> bool:
        return self.name in ("resume", "resize")
