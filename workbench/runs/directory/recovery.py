"""Which checkpoint a run goes on from, and loading it."""

import socket
import time
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from workbench.errors import RunFailed, WorkbenchError
from workbench.runs.checkpoints import arrays
from workbench.runs.checkpoints.store import VISIBLE_WITHIN_SECONDS, wait_until_visible
from workbench.runs.directory.run_directory import RunDirectory
from workbench.runs.group import Group
from workbench.runs.placement import whole_number
from workbench.runs.training.compiling import check_fits
from workbench.runs.training.program import Program

T = TypeVar("T")
_TRIES_AT_THE_NEWEST = 5


def _visible_by(run: RunDirectory) -> float:
    """Waits for a checkpoint that another host has just reported, and returns by when all its files must show."""
    reports = [event for event in run.events.read() if event["event"] in ("checkpoint", "damaged")]
    if not reports or set(reports[-1].get("hosts", ())) <= {socket.gethostname()}:
        return 0
    deadline = min(reports[-1]["time"], time.time()) + VISIBLE_WITHIN_SECONDS
    wait_until_visible([run.store.folder(reports[-1]["step"])], deadline)
    return deadline


def _find_damage(run: RunDirectory, step: int, group: Group, visible_by: float) -> str | None:
    return group.decide(
        lambda: run.store.find_damage(step, group.rank, group.size, visible_by),
        lambda verdicts: next(filter(None, verdicts), None),
    )


def _reported_steps(run: RunDirectory) -> set[int]:
    return {event["step"] for event in run.events.read() if event["event"] == "checkpoint"}


def _newest_good(run: RunDirectory, steps: list[int], group: Group, visible_by: float) -> tuple[int, dict[int, str]]:
    """Returns the last of `steps` that is whole, and what is wrong with each later one."""
    damaged: dict[int, str] = {}
    for step in reversed(steps):
        if (damage := _find_damage(run, step, group, visible_by)) is None:
            return step, damaged
        damaged[step] = damage
    found = "; ".join(f"step {bad} is damaged ({why})" for bad, why in damaged.items()) or "they have been removed"
    raise RunFailed(f"There is no good checkpoint to load in {run.path}: {found}. Put one back, or start a new run.")


def _describe_damage(bad: int, why: str, good: int) -> str:
    return f"The checkpoint of step {bad} is damaged ({why}), so step {good} is used."


def choose_start(run: RunDirectory, group: Group) -> int | None:
    """Returns the newest good step, and sets later ones aside. None means that the run never saved one."""
    visible_by = _visible_by(run)
    steps, has_saved = group.from_leader(lambda: (_listed_steps(run), bool(_reported_steps(run))))
    if not steps and not has_saved:
        return None
    good, damaged = _newest_good(run, steps, group, visible_by)
    for bad, why in damaged.items() if group.leader else ():
        run.store.set_aside(bad)
        message = f"{_describe_damage(bad, why, good)} It was moved to damaged/."
        run.log_event("damaged", bad, message=message)
        warnings.warn(message, stacklevel=2)
    return good


def _listed_steps(run: RunDirectory) -> list[int]:
    """A cached listing may lack the newest checkpoint, which can still be opened by name."""
    newest = max(_reported_steps(run), default=None)
    unlisted = {newest} if newest is not None and run.store.folder(newest).exists() else set()
    return sorted({*run.store.steps(), *unlisted})


def read_snapshot(run: RunDirectory, step: int | None, read: Callable[[int | None], T]) -> T:
    """Returns `read` of a verified step, while a trainer may be pruning.

    Args:
      run: The run.
      step: By default, the newest good one.
      read: Takes the step, or None for step 0 of a run that did not save it.
    """
    step = whole_number("step", step, 0)
    if step == 0 and 0 not in run.store.steps():
        return read(None)
    for _ in range(_TRIES_AT_THE_NEWEST):
        steps = _steps_to_try(run, step)
        reading = steps[-1:]
        try:
            good, damaged = _newest_good(run, steps, Group(), 0)
            reading = [good, *damaged]
            result = read(good)
        except Exception:
            if set(reading) <= set(run.store.steps()):
                raise
            continue
        if set(reading) <= set(run.store.steps()):  # pruning renames first, so what is still there was whole
            for bad, why in damaged.items():
                warnings.warn(_describe_damage(bad, why, good), stacklevel=2)
            return result
    raise WorkbenchError("Each checkpoint was no longer kept by the time it had been read. Use run.checkpoint() first.")


def _steps_to_try(run: RunDirectory, step: int | None) -> list[int]:
    steps = run.store.steps()
    if step is None and not steps and not _reported_steps(run):
        raise WorkbenchError(f"{run.path} has no checkpoint yet. Train it, or pass step=0 for the untrained model.")
    if step is not None and step not in steps:
        why = ": it is no longer kept" if step in _reported_steps(run) else ""
        hint = " Its mirror may have that step: see `workbench fetch --step`." if run.config.checkpoint.remote else ""
        raise WorkbenchError(f"There is no checkpoint of step {step}{why}. The run has {steps or 'none'}.{hint}")
    return steps if step is None else [step]


def load_state(run: RunDirectory, program: Program, step: int | None) -> Any:
    """Returns the state of a verified checkpoint, or for None the state before the first step."""
    if step is None:
        return program.init()
    check_fits(program.mesh, program.state_needs())
    return program.from_stored(arrays.load(run.store, step, program.to_stored(program.state)))
