"""The `workbench` command. Each module adds its commands to `app`."""

import gc
import io
import sys
import warnings

from workbench.cli import runs, sweeps, tools
from workbench.cli.arguments import app
from workbench.errors import WorkbenchError
from workbench.urls import hide_secrets

__all__ = ["app", "main", "runs", "sweeps", "tools"]


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path need not be valid text
    warnings.formatwarning = lambda message, *_, **__: hide_secrets(f"Warning: {message}\n")
    try:
        app(prog_name="workbench")
    except (WorkbenchError, OSError) as error:
        sys.exit(hide_secrets(f"Error: {error}"))
    finally:
        gc.freeze()  # or else the interpreter's exit walks all of JAX's objects, several times
