"""Between which steps the loop looks for commands."""

import time

ALONE_SECONDS = 0.05
GROUP_SECONDS = 0.5  # a group's devices stand still while it agrees
MOST_STEPS = 50  # between two meetings of a group, in case its steps become slower


class Boundaries:
    """One process goes by its clock. A group's clocks differ, so at each boundary its leader names the next."""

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
