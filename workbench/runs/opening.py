"""Opens a run directory of any format. Older ones go through `workbench.migrate`."""

import os

from workbench.runs.directory.run_directory import RunDirectory, local_path, read_run_json
from workbench.runs.record import FORMAT


def open_run(directory: str | os.PathLike[str]) -> RunDirectory:
    """Returns a run's files as they are in today's format. Nothing on the disk changes."""
    path = local_path(directory)
    values = read_run_json(path)
    if values["format"] == FORMAT and not values.get("origin"):
        return RunDirectory(path)
    from workbench.migrate.runs import OldRun

    return OldRun(path)
