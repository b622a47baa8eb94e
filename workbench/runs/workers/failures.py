"""Leaving word in the run directory of why training ended."""

import contextlib
from collections.abc import Iterator

from workbench.errors import RunFailed, WorkbenchError
from workbench.runs.directory.run_directory import RunDirectory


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
