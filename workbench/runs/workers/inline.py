"""Training in the caller's own process: a kernel, a script or the `workbench` command."""

import contextlib
import functools
import os
import signal
import sys
from typing import Any, NoReturn

import jax
from jax.sharding import Mesh

from workbench.devices.processes import python_command
from workbench.errors import RunFailed
from workbench.runs import steering
from workbench.runs.commands import CommandQueue
from workbench.runs.directory.locks import Lock
from workbench.runs.directory.run_directory import RunDirectory
from workbench.runs.group import Group
from workbench.runs.local_mesh import local_mesh
from workbench.runs.loop.loop import Loop
from workbench.runs.placement import Placement, resolve_placement
from workbench.runs.watchdog.handlers import Exit, Interrupt, Stalled
from workbench.runs.watchdog.outcomes import Outcome, reporting_failure
from workbench.runs.watchdog.watchdog import Watchdog
from workbench.runs.workers import supervisor
from workbench.sharding.mesh import with_auto_axes
from workbench.sharding.mesh_sizes import format_sizes


def _hand_over(run: RunDirectory, mesh: Mesh, owner: Lock, outcome: Outcome, terminated: bool) -> NoReturn:
    """Leaves the retries to a supervisor. This process becomes one that follows it, and so frees the devices."""
    sys.stdout.flush()
    if outcome != "retry":
        run.release_locks()
        os._exit(1 if outcome == "failed" else 128 + signal.SIGTERM if terminated else 0)
    status = run.written_status()  # it may have been resized
    is_placed = status.state == "running"
    placement = (
        Placement(str(status.mesh), status.devices) if is_placed else Placement(format_sizes(mesh.shape), mesh.size)
    )
    run.set_state("starting", supervisor.RESTARTING, launcher="local", capacity=None, **placement.as_status())
    supervisor.start_process(run, placement, owner)
    run.release_locks()
    os.execv(sys.executable, python_command("workbench", "follow", str(run.path)))


def _train_on(run: RunDirectory, mesh: Mesh, until: int | None, progress: bool, owns_process: bool) -> None:
    with run.lock("owner") as owner, run.lock("writer"), reporting_failure(run, final=True):
        CommandQueue(run).begin()
        run.set_state("starting", launcher="inline", until=until)
        hand_over = functools.partial(_hand_over, run, mesh, owner)
        way_out = contextlib.nullcontext(Exit(run, 0, hand_over)) if owns_process else Interrupt(run)
        with way_out as handler, jax.set_mesh(None):
            watchdog = Watchdog(run, 0, 1, handler)
            loop = Loop(run, Group(), watchdog, until, idle_seconds=0, progress=progress)
            try:
                with watchdog:
                    loop.train(mesh)
            except Stalled as stalled:
                if stalled.outcome == "failed":
                    raise RunFailed(str(stalled)) from None
    if loop.signal:
        signal.raise_signal(loop.signal)


def train(
    run: RunDirectory, until: int | None, devices: Any, mesh: Any, progress: bool = True, owns_process: bool = False
) -> None:
    """Trains in this process. A deferred Ctrl-C or SIGTERM takes its course once the run is saved.

    A command that `owns_process` may replace or end it, to get out of a step that hangs.
    """
    placement = resolve_placement(run.reload_config(), run.status(), devices, mesh)
    steering.retire_idle_workers(run)  # they hold the accelerators that this process is about to open
    target = with_auto_axes(local_mesh(run.config, placement))
    if steering.make_way(run, until):
        _train_on(run, target, until, progress, owns_process)
