"""The errors that carry a message for the user. The command line prints them without a traceback."""

import difflib
import os
from collections.abc import Iterable

from workbench.urls import hide_secrets


class WorkbenchError(ValueError):
    """Input that cannot be used. The message names the cause and a way out."""

    def __init__(self, message: str = ""):
        super().__init__(hide_secrets(str(message)))  # messages repeat what was typed


class WrongType(WorkbenchError, TypeError):
    """An argument of the wrong kind, which `except TypeError` also catches."""


class RunFailed(WorkbenchError, RuntimeError):
    """Training ended in failure. The checkpoints that were reported saved are intact."""


class Diverged(RunFailed):
    """Training ended because a loss or the state was not finite, as it will be again from the same checkpoint."""


class Interrupted(KeyboardInterrupt):
    """An interrupt with a message that says what was saved. A notebook shows that, and no traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def quoted(value: object, length: int = 60) -> str:
    """Returns the start of a value's repr. Secrets are hidden first, since part of a URL may not look like one."""
    return hide_secrets(repr(value))[:length]


def name_cause(error: BaseException) -> str:
    """Returns the kind of a client's error, with the server's code or the system's words, but not its own text."""
    response = getattr(error.__cause__ or error, "response", None)
    code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
    if isinstance(code, str) and code.isalpha():
        return f"{type(error).__name__}: {code}"
    if isinstance(status := getattr(response, "status_code", None), int):
        return f"{type(error).__name__}: {status}"
    if isinstance(error, OSError) and isinstance(error.errno, int) and error.errno > 0:
        return f"{type(error).__name__}: {os.strerror(error.errno)}"
    return type(error).__name__


def suggest(name: object, known: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest known name, or all of them if none is near."""
    names = list(dict.fromkeys(map(str, known)))
    near = difflib.get_close_matches(str(name), names, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(names)}."
