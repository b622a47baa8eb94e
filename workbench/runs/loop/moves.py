"""Taking a run's state to another mesh in memory, so that a mesh which cannot work costs the run nothing."""

import concurrent.futures
import dataclasses
import math
from collections.abc import Callable

import jax

from workbench.errors import WorkbenchError
from workbench.runs.control.commands import Command
from workbench.runs.loop.placed import Placed
from workbench.runs.workers.group import Group


@dataclasses.dataclass
class Move:
    """A resume or a resize whose mesh is compiling. It `resumes` unless the run is paused again meanwhile."""

    command: Command
    compiling: concurrent.futures.Future[Placed]
    resumes: bool


def needs_new_processes(command: Command, processes: int) -> bool:
    """Whether a move is beyond the present processes. Too many accelerators is for them to refuse."""
    capacity = jax.device_count()
    wanted = command.devices or capacity
    if (command.processes or math.gcd(processes, wanted)) != processes:
        return True
    return wanted != capacity if processes > 1 else wanted > capacity and jax.default_backend() == "cpu"


def _attempt(group: Group, action: Callable[[], object]) -> str:
    """Does `action` in every process. Returns why it failed in any of them, or ""."""
    try:
        action()
        failure = ""
    except WorkbenchError as error:
        failure = str(error)
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
    return group.first_failure(failure)


def carry_out(group: Group, move: Move, present: Placed, step: int) -> str:
    """Hands the state to the compiled placement. If that fails, `present` holds it, and the reason is returned."""
    if failure := _attempt(group, move.compiling.result):
        return failure
    target = move.compiling.result()
    if target is present:
        return ""
    if failure := _attempt(group, lambda: target.take_over(present)):
        target.state = None
        return failure
    present.state = None
    if failure := _attempt(group, lambda: target.rehearse(step + 1)):
        present.take_over(target)
        target.state = None
    return failure
