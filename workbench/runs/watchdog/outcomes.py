"""Records why training stalled or failed, and decides whether the run restarts, stops or fails."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Literal

from workbench.errors import RunFailed, WorkbenchError
from workbench.runs.commands import CommandQueue
from workbench.runs.directory import hangs
from workbench.runs.directory.run_directory import RunDirectory
from workbench.runs.opening import open_run
from workbench.runs.watchdog.watchdog import Stall

Outcome = Literal["retry", "stopped", "failed"]


def _explain_failure(hang: hangs.Hang, stall: Stall, retries: int | None) -> str:
    advice = "If that step only needs longer, raise elastic.step_timeout_seconds."
    if retries is not None:
        return (
            f"Gave up after {hang.attempt} hang(s) without a new checkpoint (elastic.max_retries is {retries}). "
            f"The last: {hang.message} {advice}"
        )
    if stall.on_devices:
        advice = "This process's devices may stay blocked. Restart Python before you use JAX here."
    return f"{hang.message} {advice} run.resume() trains in workers, which restart by themselves."


def _record(run: RunDirectory, rank: int, stall: Stall, restarts: bool) -> tuple[Outcome, str]:
    """Records a stall, unless another worker has. Returns what becomes of the run, and a message that says why."""
    retries = run.config.elastic.max_retries if restarts else 0
    run.check_in_place()
    attempt = hangs.next_attempt(run.events.read(), retries)  # first, so that workers that stall at once count as one
    hang = run.find_hang()
    if stall.step is not None and hang is None:
        hang = hangs.Hang(stall.step, stall.message, attempt)
        run.log_event("hung", hang.step, worker=rank, attempt=hang.attempt, message=hang.message)
    if stall.stopping or hang is None:
        message = f"{hang.message if hang else stall.message} The run has stopped at its last checkpoint."
        if run.written_status().state not in ("finished", "stopped", "failed"):
            run.set_state("stopped", message, step=max(run.store.steps(), default=0))
        queue = CommandQueue(run)
        for command in queue.stops():
            queue.answer(command)
        return "stopped", message
    if hang.attempt <= retries:
        return "retry", hang.message
    message = _explain_failure(hang, stall, retries if restarts else None)
    run.fail(message)
    return "failed", message


def settle(run: RunDirectory, rank: int, stall: Stall, restarts: bool) -> tuple[Outcome, str]:
    """Records a stall as far as the disk allows. Returns what becomes of the run, and why."""
    try:
        return _record(run, rank, stall, restarts)
    except (OSError, WorkbenchError) as error:
        return "failed", f"{stall.message} That could not be recorded: {error}"


def report(run: RunDirectory, rank: int, stall: Stall) -> Outcome:
    """Records and prints the stall of a worker that is about to end."""
    outcome, message = settle(run, rank, stall, restarts=True)
    print(f"{'Error' if outcome == 'failed' else 'Warning'}: {message}", file=sys.stderr, flush=True)
    return outcome


def report_locked_call(folder: str, rank: int, step: int) -> None:
    """Reports a hang on behalf of a worker that can run no Python code, from the stacks that it has dumped."""
    run = open_run(folder)
    dump = hangs.dump_file(run.path, rank)
    message = (
        f"Step {step} hung. Worker {rank} was {hangs.describe_dump(dump, run.config.hooks().values())} in a call "
        f"that let no other thread run. logs/{dump.name} has its stacks."
    )
    report(run, rank, Stall(message, step, on_devices=False, stopping=bool(CommandQueue(run).stops())))


@contextlib.contextmanager
def reporting_failure(run: RunDirectory, final: bool, retried: bool = False) -> Iterator[None]:
    """Records an exception in the run directory, and passes it on. A fault of the disk becomes `RunFailed`.

    If `final`, it marks the run failed, unless it may come from a lost peer and the launcher has it `retried`.
    """
    try:
        yield
    except KeyboardInterrupt:
        run.set_state("stopped", "Interrupted before it could checkpoint.")
        raise
    except OSError as error:
        message = f"Cannot read or write the run's files: {error}. Saved checkpoints are intact."
        run.fail(message, final)
        raise RunFailed(message) from error
    except WorkbenchError as error:
        run.fail(str(error), final)
        raise
    except Exception as error:
        if not run.find_hang() and run.written_status().state != "stopped":  # or else a peer that left has said why
            run.fail(f"{type(error).__name__}: {error}", final and not retried)
        raise
