"""Starting Python processes of our own."""

import sys


def python_command(module: str, *arguments: str) -> list[str]:
    """Returns the command that runs a module of the workbench.

    Without -P, a `random.py` or a `workbench.py` in the user's working directory would take the real one's place.
    """
    return [sys.executable, "-Pm", module, *arguments]
