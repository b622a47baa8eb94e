"""The client's side of the run directory: posting commands, waiting for their effect, and launching workers.

A command goes to the run's workers. If there are none, or they end without hearing it, the client acts by itself.
"""

import contextlib
import math
import time
import uuid
import warnings
from collections.abc import Iterator

from workbench.errors import RunFailed, WorkbenchError
from workbench.runs.commands import UNHEARD, Command, CommandQueue
from workbench.runs.directory import code
from workbench.runs.directory.run_directory import RunDirectory
from workbench.runs.directory.status import ACTIVE, Status
from workbench.runs.mirror import mirroring
from workbench.runs.placement import Placement, whole_number
from workbench.runs.workers import occupancy, supervisor

POLL_SECONDS = 0.02
STOP_MARGIN_SECONDS = 30.0  # past the limit that the workers and their supervisor keep themselves


@contextlib.contextmanager
def _writing(run: RunDirectory) -> Iterator[None]:
    run.check_in_place()
    try:
        yield
    except OSError as error:
        run.check_in_place()
        raise WorkbenchError(f"Cannot steer the run in {run.path}: {error}") from error


def _listening(run: RunDirectory) -> bool:
    run.check_in_place()
    return run.alive or run.status().state in ACTIVE


def _rest(run: RunDirectory, deadline: float) -> None:
    if time.monotonic() > deadline:
        raise WorkbenchError(
            f"The processes of the run in {run.path} have not ended within elastic.stop_timeout_seconds, so they are "
            "frozen or suspended. Kill them. The checkpoints are intact."
        )
    time.sleep(POLL_SECONDS)


def send(run: RunDirectory, command: Command, deadline: float = math.inf) -> bool:
    """Posts a command and waits for its effect. Returns False if no workers heard it, and raises if they refused."""
    queue = CommandQueue(run)
    while _listening(run):
        was_failed = run.status().state == "failed"
        with _writing(run):
            try:
                queue.post(command)
                while queue.is_open(command) and _listening(run):
                    _rest(run, deadline)
            finally:
                refusal = queue.collect(command)
        if not refusal:
            return True
        run.check_in_place()
        if (status := run.status()).state == "failed" and not was_failed:
            raise RunFailed(status.message)
        if refusal != UNHEARD:
            raise WorkbenchError(refusal)
    return False


def _wait_for_exit(run: RunDirectory, deadline: float = math.inf) -> None:
    """Waits until workers that are leaving have left, or another client has started new ones."""
    while run.alive and run.status().state not in ACTIVE:
        _rest(run, deadline)


def arrived(run: RunDirectory, step: int | None) -> Status | None:
    """Returns the status if `step` is done or the run no longer trains, and raises its error if it failed."""
    step = whole_number("step", step, 0)
    run.check_in_place()
    status = run.status()
    # An ended run's directory may be moved or trained in next, so its workers must have left.
    if status.state in ("finished", "stopped", "failed") and run.alive:
        return None
    if status.state == "failed":
        raise RunFailed(status.message)
    reached = step is not None and status.step >= step and status.state == "running"
    return status if reached or status.state not in ACTIVE else None


def retire_idle_workers(run: RunDirectory) -> None:
    """Ends the workers of a run that is not training. A paused run stays paused."""
    if run.status().state not in ACTIVE and send(run, Command("retire")):
        _wait_for_exit(run)


def make_way(run: RunDirectory, until: int | None) -> bool:
    """Prepares for a new trainer, and returns whether it has anything to do."""
    retire_idle_workers(run)
    if until is not None and until > run.config.train.steps and run.status().state == "finished":
        warnings.warn(
            f"The run ended at step {run.config.train.steps}. To extend it, fork it with more steps: "
            f"run.fork(DIR, overrides={{'train.steps': {until}}}), or workbench fork RUN DIR train.steps={until}.",
            stacklevel=4,
        )
    status = run.status()
    newest = max(run.store.steps(), default=-1)
    goal = run.config.train.steps if until is None else min(until, run.config.train.steps)
    if status.state not in ("finished", "paused", "stopped") or newest != status.step or newest < goal:
        return True
    if run.store.find_damage(newest):
        return True
    if edited := code.edited_since(run.events.read()):
        warnings.warn(
            f"{' and '.join(edited)} changed after the run reached step {status.step}, and it has nothing more to "
            "train, so its results are the old code's. Use a new directory to train the new code.",
            stacklevel=4,
        )
    mirroring.catch_up(run)  # no trainer will see to it
    return False


def checkpoint(run: RunDirectory) -> None:
    """Has the workers save. Without workers, the checkpoint that the run would go on from is kept for good."""
    if send(run, Command("checkpoint")):
        return
    good = next((step for step in reversed(run.store.steps()) if not run.store.find_damage(step)), None)
    if good is not None:
        with _writing(run):
            run.store.keep(good)
            mirroring.catch_up(run, newly_kept=True)


def stop(run: RunDirectory) -> None:
    deadline = time.monotonic() + run.config.stop_limit + STOP_MARGIN_SECONDS
    try:
        was_heard = send(run, Command("stop"), deadline)
    except RunFailed:
        run.check_in_place()
        if run.written_status().state not in ACTIVE:
            raise
        return  # a trainer that was killed on another host seemed alive until its heartbeat lapsed
    if was_heard:
        _wait_for_exit(run, deadline)
    elif run.status().state == "paused":  # its workers had left already
        with _writing(run), run.lock("owner"):
            run.set_state("stopped")


def launch(run: RunDirectory, placement: Placement, until: int | None) -> None:
    occupancy.check_count(placement)
    if make_way(run, until):
        occupancy.check_room(placement)
        with _writing(run):
            supervisor.spawn(run, placement, until)


def move(run: RunDirectory, command: Command, target: Placement) -> None:
    """Carries out a "resume" or a "resize". `target` is where it leads if the run has no workers."""
    if run.status().launcher == "local":
        occupancy.check_count(target)
    while not send(run, command):
        try:
            if command.name == "resume":
                return launch(run, target, command.until)
            with _writing(run), run.lock("owner"):
                return run.update_status(**target.as_status())
        except WorkbenchError:
            if not run.alive:  # or else another client has just started workers, which can be asked
                raise


def _local_group(run: RunDirectory) -> Status:
    run.check_in_place()
    status = run.status()
    if status.launcher != "local" or status.state not in ACTIVE:
        raise WorkbenchError("Workers can be taken away or given back only while run.start() or run.resume() trains.")
    return status


def remove_worker(run: RunDirectory) -> None:
    before = _local_group(run)
    if before.state == "starting" and supervisor.absent_workers(run) >= before.processes:
        raise WorkbenchError("No worker is left to take away. Give one back with add_worker.")
    with _writing(run):
        (run.folder("absent") / uuid.uuid4().hex).touch()
    while run.alive and (now := run.status()).state == before.state == "running" and now.processes == before.processes:
        if not supervisor.absent_workers(run):  # another client has given it back
            break
        time.sleep(POLL_SECONDS)


def add_worker(run: RunDirectory) -> None:
    _local_group(run)
    with _writing(run):
        for marker in run.folder("absent").iterdir():
            with contextlib.suppress(FileNotFoundError):  # another client gave that one back
                return marker.unlink()
