"""Creates a run directory, or checks a config that is given to an existing one."""

import operator
import os
import shutil
import uuid
import warnings
from pathlib import Path
from typing import Any

from workbench.disk import write_atomically
from workbench.errors import WorkbenchError
from workbench.runs import hooks, steering
from workbench.runs.config import Config
from workbench.runs.directory import stored_config
from workbench.runs.directory.run_directory import RunDirectory, local_path, record_as_text
from workbench.runs.mirror import mirroring
from workbench.runs.opening import open_run
from workbench.runs.record import Inputs, Parent, Position, Record
from workbench.runs.task import Fork, RunView, load_task
from workbench.settings.sections import Key
from workbench.settings.yaml_text import is_same

_RETENTION_KEYS = ("checkpoint.keep", "checkpoint.keep_every", "checkpoint.remote")


def pin_paths(config: Config) -> Config:
    """Makes the paths of the inputs and of the user's files absolute."""
    references = {key: hooks.pin(key, reference) for key, reference in config.hooks().items()}
    return config.override(references).with_absolute_paths()


def write_run(folder: Path, given: Config, fork: Fork | None = None, parent: RunDirectory | None = None) -> None:
    """Fills `folder` with a new run's config and record, and with the task's copies of what could change under it."""
    stored_config.check_storable(given)
    task, config = load_task(pin_paths(given))
    run_id = uuid.uuid4().hex
    mirroring.check_remote(config, run_id)
    config = config if fork else task.complete(config, None)
    inputs = task.prepare(config, folder, fork)
    if not isinstance(inputs, Inputs):
        raise WorkbenchError(f"A task's prepare must return a wb.Inputs, not {type(inputs).__name__}.")
    config = config if fork else task.complete(config, RunView(folder, config, inputs))
    stored_config.check_storable(config)  # its paths have become longer
    before, after = given.experiment(), config.experiment()
    record = Record(
        id=run_id,
        parent=Parent(id=parent.record.id, directory=str(parent.path), step=fork.step) if fork and parent else None,
        ancestors=parent.as_ancestors(fork.step) if fork and parent else [],
        settings=stored_config.as_text(config.without_secrets()),
        marks=stored_config.marks_of(config),
        defaulted=[key for key in before if not given.is_given(key) and is_same(before[key], after[key])],
        code=hooks.checksums(hooks.present_sources(config.hooks().values())),
        position=fork.position if fork else Position(),
        inputs=inputs,
    )
    write_atomically(folder / "config.yaml", record.settings, durable=True)
    write_atomically(folder / "run.json", record_as_text(record), durable=True)


def build_directory(directory: str | os.PathLike[str], fill: Any) -> Path:
    """Has `fill(folder)` write a new run beside `directory`, then moves it there. A failure leaves nothing."""
    path = local_path(directory)
    inside = os.path.exists(path)  # an empty directory may be a mount point, or someone's working directory
    draft = (path if inside else path.parent) / f".new-run-{uuid.uuid4().hex[:8]}"
    try:
        if inside and (not path.is_dir() or any(path.iterdir())):
            raise WorkbenchError(f"{directory} already exists and is not empty. Choose a new or empty directory.")
        draft.mkdir(parents=True)
        fill(draft)
        if not inside:
            return draft.rename(path)
        for child in sorted(draft.iterdir(), key=lambda child: child.name == "run.json"):
            child.rename(path / child.name)
        return path
    except OSError as error:
        raise WorkbenchError(f"Cannot create {directory}: {error}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def create_or_adopt(directory: str | os.PathLike[str], config: Config) -> Path:
    """Makes a run of `config` in `directory`, unless it holds that experiment already. Another one is refused."""
    path = local_path(directory)
    if not os.path.exists(path / "run.json"):
        return build_directory(directory, lambda folder: write_run(folder, config))
    _adopt(open_run(path), config)
    return path


def changes_from(run: RunDirectory, config: Config) -> stored_config.Changes:
    return stored_config.differences(run.path, run.record, run.pinned, config)


def _another_experiment(run: RunDirectory, changes: stored_config.Changes) -> WorkbenchError:
    listed = "; ".join(f"{key} is {old!r} there and {new!r} here" for key, (old, new) in changes.items())
    is_code = changes.keys() & run.config.keys_marked(Key.CODE)
    moved = " A file that has moved must be unchanged when it is first given." if is_code else ""
    advice = "fork the run" if run.store.steps() else "delete this one, which has no checkpoint"
    return WorkbenchError(
        f"{run.path} holds a different experiment: {listed}. Use a new directory, or {advice}.{moved}"
    )


def as_experiment_of(run: RunDirectory, given: Config) -> Config:
    """Returns `given` with what it leaves to the run filled in. Raises if more than its inputs' paths differ."""
    refusals = []
    for meaning in run.meanings(pin_paths(given)):
        task, config = load_task(meaning)
        config = task.complete(config, run.view())
        changes = changes_from(run, config)
        if others := {key: change for key, change in changes.items() if key not in config.keys_marked(Key.INPUT)}:
            refusals.append(others)
        else:
            return config
    raise _another_experiment(run, min(refusals, key=len))


def _keeps_less(key: str, old: Any, new: Any) -> bool:
    if key == "checkpoint.keep":
        return new < old
    if key == "checkpoint.keep_every":
        return old is not None and (new is None or old % new != 0)
    return old is not None and new != old


def _keeping_as_much(old: Config, new: Config) -> Config:
    """Returns `new`, except that a run never keeps less than it did unless an override says so."""
    held = {}
    for key in _RETENTION_KEYS:
        before, now = map(operator.attrgetter(key), (old, new))
        if _keeps_less(key, before, now) and not new.is_overridden(key):
            held[key] = before
            shown = "null" if now is None else now
            warnings.warn(f"{key} stays {before}, as the run has it. To change it, pass {key}={shown}.", stacklevel=5)
    return new.override(held)


def _has_usable_config(run: RunDirectory) -> bool:
    try:
        return bool(run.reload_config())
    except WorkbenchError:
        return False


def _adopt(run: RunDirectory, given: Config) -> None:
    """Checks that `given` is the run's experiment, and stores its operational keys and the paths of its inputs."""
    is_usable = _has_usable_config(run)
    before = run.config
    config = _keeping_as_much(before, as_experiment_of(run, given))
    if config.checkpoint.remote != before.checkpoint.remote:
        mirroring.check_remote(config, run.record.id)
    if is_usable and is_same(config.as_stored(), before.as_stored()):
        return
    moved = changes_from(run, config)
    try:
        run.accept(config)
    except WorkbenchError as error:
        raise (WorkbenchError(f"{_another_experiment(run, moved)} {error}") if moved else error) from None
    if is_usable and is_same(run.config.as_stored(), before.as_stored()):  # it has only been given a secret again
        return
    steering.retire_idle_workers(run)
    with run.lock("owner"):
        try:
            if not is_usable and (run.path / "config.yaml").exists():  # it may hold edits that its author wants
                shutil.copyfile(run.path / "config.yaml", run.path / "config.refused.yaml")
            run.write_config()
            run.write_record()
        except OSError as error:
            raise WorkbenchError(f"Cannot write {run.path / 'config.yaml'}: {error.strerror}.") from None
