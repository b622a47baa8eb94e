"""`sweep`: trains the points of a grid, one after another, in this process."""

import collections
import contextlib
import json
import os
import shutil
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from workbench.arguments import check_flag, check_path
from workbench.disk import write_atomically
from workbench.errors import Diverged, Interrupted, WorkbenchError
from workbench.runs import creation
from workbench.runs.config import ConfigSource, load_config
from workbench.runs.creation import create_or_adopt
from workbench.runs.directory import code
from workbench.runs.directory.run_directory import local_path
from workbench.runs.directory.status import Status
from workbench.runs.directory.stored_config import check_storable
from workbench.runs.local_mesh import local_mesh
from workbench.runs.placement import resolve_placement
from workbench.runs.run import Run
from workbench.runs.sweeps.grid import Grid, Point, list_points, own_part, value_at
from workbench.runs.sweeps.results import DIVERGED, ENDED, RECORD, SameData, Sweep, state_of

Points = dict[str, Point]  # by the name of each one's directory
_NAMED_REFUSALS = 3


def _has_begun(directory: Path) -> bool:
    return (directory / "run.json").exists()


def _has_old_code(run: Run) -> bool:
    return bool(code.edited_since(run.files.events.read()))


def _is_outdated(directory: Path) -> bool:
    """Returns whether a point has diverged under code that has since been edited. It then starts afresh."""
    return _has_begun(directory) and state_of(Run(directory)) == DIVERGED and _has_old_code(Run(directory))


def _rate_and_seed(config: Any) -> tuple[float, int]:
    return config.optimizer.learning_rate, config.seed


def _is_run_of(run: Run, point: Point) -> bool:
    try:
        config = creation.as_experiment_of(run.files, point.config)
    except WorkbenchError:
        return False
    swept = [key for key in point.settings if not key.startswith("checkpoint")]
    return not creation.changes_from(run.files, config) and all(
        value_at(run.config, key) == value_at(config, key) for key in swept
    )


def _assign(folder: Path, points: list[Point]) -> Points:
    """Gives each point a directory. It keeps one that it had under another name, as when a grid gains a key."""
    names = {point.name for point in points}
    unclaimed = collections.defaultdict(list)
    for record in sorted(folder.glob("*/run.json")):
        if not record.parent.name.startswith(".") and record.parent.name.removesuffix(".retry") not in names:
            run = Run(record.parent)
            unclaimed[_rate_and_seed(run.config)].append(run)
    assigned: Points = {}
    for point in points:
        candidates = [] if _has_begun(folder / point.name) else unclaimed[_rate_and_seed(point.config)]
        free = (run for run in candidates if run.directory.name not in assigned)
        name = next((run.directory.name for run in free if _is_run_of(run, point)), point.name)
        while _is_outdated(folder / name):
            name += ".retry"
        assigned[name] = point
    return assigned


def _write_record(folder: Path, points: Points) -> None:
    record = {"points": {name: point.settings for name, point in points.items()}}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / RECORD, json.dumps(record, indent=2))
    except OSError as error:
        raise WorkbenchError(f"Cannot write to {folder}: {error.strerror}.") from None


def _check(folder: Path, points: list[Point], devices: Any, mesh: Any) -> None:
    """Refuses what would fail many points, before any is trained."""
    if (folder / "run.json").exists():
        raise WorkbenchError(f"{folder} is a run's directory. A sweep needs one of its own, to put its runs in.")
    lacking = []
    for point in points:
        check_storable(point.config)
        try:
            creation.pin_paths(point.config)
        except WorkbenchError as error:
            lacking.append(error)
        placement = resolve_placement(point.config, Status(), devices, mesh)
        wanted = point.settings.get("placement.devices")
        if isinstance(wanted, int) and (size := local_mesh(point.config, placement).size) != wanted:
            raise WorkbenchError(f"The point {point.name} would train on {size} device(s) here, and not on {wanted}.")
    if len(lacking) == len(points):
        raise lacking[0]
    local_mesh(points[0].config, resolve_placement(points[0].config, Status(), devices, mesh))


def _open(directory: Path, point: Point) -> Run | None:
    """Returns the point's run, or None if another process has just made it. Another experiment is refused."""
    config = point.config
    if remote := config.checkpoint.remote:  # a mirror holds one run
        config = config.override({"checkpoint.remote": f"{remote.rstrip('/')}/{directory.name}"})
    existed = _has_begun(directory)
    try:
        return Run(create_or_adopt(directory, config))
    except WorkbenchError:
        if existed or not _has_begun(directory):
            raise
        return None


@contextlib.contextmanager
def _following(bar: tqdm, run: Run, steps_before: int) -> Iterator[None]:
    ended = threading.Event()

    def follow() -> None:
        while not ended.wait(1):
            bar.update(steps_before + run.files.written_status().step - bar.n)

    follower = threading.Thread(target=follow, daemon=True)
    follower.start()
    try:
        yield
    finally:
        ended.set()
        follower.join()


def _train(run: Run, devices: Any, mesh: Any) -> None:
    """A point that has diverged would do so again. Any other failure is retried."""
    if run.files.alive or state_of(run) == DIVERGED:
        return
    try:
        run.train(devices=devices, mesh=mesh, progress=False)
    except Diverged:
        run.files.log_event(DIVERGED, run.status.step)
    except Exception as error:
        if not run.files.alive:  # or else another process was quicker to take it
            warnings.warn(f"The point {run.directory.name} failed, and the sweep continues: {error}", stacklevel=4)


def _check_new_data(run: Run, same_data: SameData) -> None:
    """Raises if a point has other data than the rest. One that has not begun is deleted, to be made again later."""
    try:
        same_data.check(run)
    except WorkbenchError:
        if run.status.state == "created":
            shutil.rmtree(run.directory)
        raise


def _train_all(folder: Path, points: Points, devices: Any, mesh: Any, progress: bool) -> None:
    """Trains every point that can be created, and then raises if one could not."""
    same_data = SameData()
    for begun in Sweep(folder).runs.values():
        same_data.check(begun)
    refusals = []
    total = sum(point.config.train.steps for point in points.values())
    with tqdm(total=total, unit="step", file=sys.stdout, mininterval=1, position=0, disable=not progress) as bar:
        steps_before = 0
        for number, (name, point) in enumerate(points.items(), 1):
            bar.set_description(f"Point {number} of {len(points)}", refresh=False)
            try:
                run = _open(folder / name, point)
            except WorkbenchError as error:
                run = None
                refusals.append(f"The point {name} cannot be created. {error}")
            if run:
                _check_new_data(run, same_data)
                with _following(bar, run, steps_before):
                    _train(run, devices, mesh)
                same_data.check(run)  # a user's task gives its fingerprint only when it trains
            steps_before += point.config.train.steps
            bar.update(steps_before - bar.n)
    if refusals:
        count = f"{len(refusals)} of the {len(points)} points could not be created, and any others have trained."
        raise WorkbenchError(" ".join([*refusals[:_NAMED_REFUSALS], count]))


def _describe_saved(result: Sweep) -> str:
    ended = sum(state_of(run) in ENDED for run in result.runs.values())
    unfinished = [run for run in result.runs.values() if state_of(run) not in ENDED and run.checkpoints]
    saved = "".join(f", and {run.directory.name} is saved at step {run.checkpoints[-1]}" for run in unfinished[:1])
    return f"Interrupted. {ended} of {len(result.points)} points have ended{saved}. Run the sweep again to go on."


def _warn_of_doubts(result: Sweep) -> None:
    if old := [name for name, run in result.runs.items() if _has_old_code(run)]:
        warnings.warn(
            f"{len(old)} of the {len(result.points)} points, such as {old[0]}, were trained before your code was "
            "edited. To compare the new code alone, sweep into another directory.",
            stacklevel=3,
        )
    if result.table().state.isin([*ENDED, "failed"]).all():
        for sentence in result.edge_warnings():
            warnings.warn(sentence, stacklevel=3)


def sweep(
    directory: str | os.PathLike[str],
    config: ConfigSource | None = None,
    grid: Grid | None = None,
    devices: Any = None,
    *,
    mesh: Any = None,
    part: tuple[int, int] | None = None,
    progress: bool = True,
) -> Sweep:
    """Trains a run for each combination of settings. Called again, it does only what is left.

    Args:
      directory: Gets an ordinary run directory for each point. Given alone, its sweep is opened and nothing is trained.
      config: What the points have in common: a config, a bundled name or a path.
      grid: Lists of values by dotted key. A dict in place of a list gives each value a label, and a section such as
        "optimizer" takes mappings of its keys. A list of grids has the points of them all.
      devices, mesh: As for `Run.train`.
      part: `(i, n)` takes every n-th point from the i-th on, counted from 0. In a Slurm array, that is the default.
      progress: Whether to show a progress bar.

    Returns:
      The sweep, with `table()`, `best()` and `runs`. `wb.show` draws it.

    Example:
      >>> grid = {"optimizer.name": ["muon", "adamw"], "optimizer.learning_rate": [3e-3, 1e-2, 3e-2], "seed": [0, 1]}
      >>> wb.sweep("runs/rates", "tiny", grid).best()
    """
    check_path("directory", directory)
    check_flag("progress", progress)
    folder = local_path(directory)
    if config is None and grid is None:
        return Sweep(folder)
    if config is None or grid is None:
        raise WorkbenchError("A sweep needs both a config and a grid, such as 'tiny' and {'seed': [0, 1]}.")
    points = list_points(load_config(config), grid)
    number, parts = own_part(part)
    _check(folder, points, devices, mesh)
    assigned = _assign(folder, points)
    own = dict(list(assigned.items())[number::parts])
    for name, point in own.items():
        if _has_begun(folder / name):
            _open(folder / name, point)
    _write_record(folder, assigned)
    if parts > 1 and progress:
        print(f"This is part {number} of {parts}, which takes {len(own)} of the {len(points)} points.")
    try:
        _train_all(folder, own, devices, mesh, progress)
    except KeyboardInterrupt:
        raise Interrupted(_describe_saved(Sweep(folder))) from None
    result = Sweep(folder)
    _warn_of_doubts(result)
    return result
