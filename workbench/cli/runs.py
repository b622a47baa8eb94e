"""The commands that make, train, watch and steer a run."""

import contextlib
import dataclasses
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from workbench.cli.arguments import (
    AsJson,
    Devices,
    Directory,
    MeshText,
    Overrides,
    Processes,
    Source,
    Until,
    app,
    parse_overrides,
)
from workbench.errors import WorkbenchError
from workbench.runs import steering
from workbench.runs.config import load_config
from workbench.runs.directory.status import ACTIVE, Status
from workbench.runs.goodput import measure_goodput
from workbench.runs.loop.outputs import Progress
from workbench.runs.mirror import fetching
from workbench.runs.mirror.uploads import describe_mirror, read_state
from workbench.runs.opening import open_run
from workbench.runs.placement import resolve_placement
from workbench.runs.run import Run
from workbench.runs.workers import supervisor
from workbench.urls import hide_secrets


def _report(run: Run) -> None:
    status = run.status
    print(f"{status.describe(run.config.train.steps)} {status.message}".strip())
    if mirror := describe_mirror(run.files):
        print(mirror)


def _mirror_details(run: Run) -> dict[str, Any]:
    state = read_state(run.files)
    return {"mirrored": state.step, "mirror_problem": state.problem or None}


def _follow(run: Run) -> None:
    """Stays in the foreground of background workers. Ctrl-C pauses them, and SIGTERM stops them."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        with contextlib.closing(Progress(run.config)) as progress:
            while (status := run.status).state in ACTIVE:
                if status.state == "running" and (row := run.files.metrics.last()):
                    progress.show(row)
                time.sleep(0.1)
        run.wait()
    except KeyboardInterrupt:
        run.pause()
        raise
    except SystemExit:
        run.stop()
        raise
    finally:
        if run.status.launcher == "local" and run.status.state == "paused":
            steering.retire_idle_workers(run.files)


@contextlib.contextmanager
def _reporting(run: Run) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        _report(run)
        raise typer.Exit(128 + signal.SIGINT) from None
    _report(run)


def _in_foreground(
    run: Run, devices: int | None, mesh: str | None, processes: int | None, until: int | None, attach: bool
) -> None:
    placement = resolve_placement(run.config, run.status, devices, mesh, processes)
    with _reporting(run):
        if attach and run.files.alive and run.status.state not in ACTIVE:
            run.resume(devices, mesh, processes, until)
            _follow(run)
        elif placement.processes == 1:
            from workbench.runs.workers import inline

            inline.train(run.files, until, devices, mesh, owns_process=True)
        else:
            run.start(until, devices, mesh, placement.processes)
            _follow(run)


@app.command()
def train(
    config: Source, directory: Directory, overrides: Overrides = None,
    devices: Devices = None, mesh: MeshText = None, processes: Processes = 1, until: Until = None,
) -> None:  # fmt: skip
    """Train until the run ends or pauses. An existing DIR continues, if it holds the same experiment."""
    loaded = load_config(config, parse_overrides(overrides))
    if devices or mesh:
        resolve_placement(loaded, Status(), devices, mesh, processes)  # a bad mesh should leave no directory behind
    _in_foreground(Run.create(directory, loaded), devices, mesh, processes, until, attach=False)


@app.command()
def resume(
    directory: Directory,
    devices: Devices = None,
    mesh: MeshText = None,
    processes: Processes = None,
    until: Until = None,
) -> None:
    """Continue a run, on other devices if you like, until it ends or pauses."""
    _in_foreground(Run.open(directory), devices, mesh, processes, until, attach=True)


@app.command(hidden=True)
def follow(directory: Directory) -> None:
    """What `train` and `resume` become when a step hangs, while workers take the run on."""
    run = Run.open(directory)
    with _reporting(run):
        _follow(run)


@app.command()
def create(config: Source, directory: Directory, overrides: Overrides = None) -> None:
    """Create a run without training it, for `workbench worker`."""
    _report(Run.create(directory, load_config(config, parse_overrides(overrides))))


@app.command()
def fork(
    parent: Annotated[Path, typer.Argument(metavar="RUN", help="The run to leave.")],
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The new run's directory.")],
    overrides: Overrides = None,
    step: Annotated[int | None, typer.Option(min=0, help="The checkpoint. By default the newest.")] = None,
    cooldown: Annotated[int | None, typer.Option(min=1, help="End after so many steps of a falling rate.")] = None,
    skip_steps: Annotated[int, typer.Option(min=0, help="Leave out so many of the next batches.")] = 0,
    fresh_data: Annotated[bool, typer.Option("--fresh-data", help="Start a new epoch of the data.")] = False,
) -> None:
    """Make a new run from a checkpoint, to branch, cool down or extend. Train it with `resume`."""
    _report(Run.open(parent).fork(directory, step, parse_overrides(overrides), cooldown, skip_steps, fresh_data))


@app.command()
def profile(directory: Directory, steps: Annotated[int, typer.Option(min=1, help="How many steps.")] = 3) -> None:
    """Take a JAX trace of a run that is training, and print its folder."""
    print(Run.open(directory).profile(steps))


@app.command()
def fetch(
    url: Annotated[str, typer.Argument(metavar="URL", help="The run's checkpoint.remote.")],
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The new run directory.")],
    step: Annotated[int | None, typer.Option(min=0, help="The checkpoint. By default the newest good one.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make a run directory from its mirror. Train it with `resume`."""
    run = Run.open(fetching.fetch(url, directory, step))
    if as_json:
        print(json.dumps(dataclasses.asdict(run.status) | {"checkpoints": run.checkpoints} | _mirror_details(run)))
    else:
        _report(run)


@app.command()
def status(directory: Directory, as_json: AsJson = False) -> None:
    """Say where a run stands."""
    run = Run.open(directory)
    rows, weight = run.files.metrics.sample()
    goodput = measure_goodput(run.files.events.read(), rows, weight)
    if as_json:
        details: dict[str, Any] = {
            "phase": run.status.phase,
            "checkpoints": run.checkpoints,
            "goodput": dataclasses.asdict(goodput),
        }
        details["retry"] = run.files.wants_retry()
        print(json.dumps(dataclasses.asdict(run.status) | details | _mirror_details(run)))
    else:
        _report(run)
        for note in filter(None, (run.files.describe_damage(), run.files.describe_locks())):
            print(note)
        print(f"Checkpoints: {', '.join(map(str, run.checkpoints)) or 'none'}")
        print(str(goodput).replace("Goodput", "Goodput about", 1) if weight > 1 else goodput)


@app.command()
def resize(directory: Directory, devices: Devices = None, mesh: MeshText = None, processes: Processes = None) -> None:
    """Move a run to other devices while it trains."""
    run = Run.open(directory)
    run.resize(devices, mesh, processes)
    _report(run)


def _add_steering_command(method: str, summary: str) -> None:
    @app.command(method.replace("_", "-"), help=summary)
    def steer(directory: Directory) -> None:
        run = Run.open(directory)
        getattr(run, method)()
        _report(run)


_add_steering_command("pause", "Checkpoint and pause at the next step boundary.")
_add_steering_command("checkpoint", "Save a checkpoint, and train on.")
_add_steering_command("stop", "Checkpoint, and end the workers.")
_add_steering_command("remove_worker", "Take a local worker away, to try a failure.")
_add_steering_command("add_worker", "Give a local worker back.")


@app.command()
def worker(
    directory: Directory,
    devices_per_process: Annotated[
        int | None, typer.Option(min=1, help="Default: an equal share of the GPUs, or 1 virtual device.")
    ] = None,
    mesh: MeshText = None,
    until: Until = None,
    detect: Annotated[bool, typer.Option("--detect", help="Let JAX find the cluster, as on a TPU pod.")] = False,
    supervised: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Be one process of a group that torchrun, mpirun or srun started."""
    run = open_run(directory)
    from workbench.runs.workers.worker import work

    try:
        sys.exit(work(run, devices_per_process, mesh, until, supervised, detect))
    except WorkbenchError as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        code = supervisor.FINAL_ERROR
    except Exception:
        print(hide_secrets(traceback.format_exc()), file=sys.stderr, flush=True)
        code = 1
    os._exit(code)  # a normal exit would wait for peers that may be gone
