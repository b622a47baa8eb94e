"""A run's inputs: pinning them when it is created, and checking a config that is given to it again."""

import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from workbench.compat.old_configs import EXACT_OPTIONS, as_created, with_sections_reset, with_stored_options
from workbench.config import hooks
from workbench.config.sections import HOOK_KEYS, Config
from workbench.errors import WorkbenchError
from workbench.runs import retention
from workbench.runs.control import steering
from workbench.runs.directory import storable, stored_config
from workbench.runs.directory.run_directory import FORMAT, RunDirectory, local_path
from workbench.runs.mirror import mirroring
from workbench.training.kind import DATA_KEYS, Changes, kind_of


def pin_paths(config: Config) -> Config:
    """Makes the paths of the data and of the user's files absolute."""
    references = {key: hooks.pin(key, reference) for key, reference in config.hooks().items()}
    return kind_of(config).pin_paths(config.override(references))


def write_inputs(
    folder: Path, given: Config, parent: RunDirectory | None = None, step: int = 0, skipped: int = 0
) -> None:
    """Fills `folder` with a run's config, record, and copies of what could change under it.

    A fork names its `parent`, the `step` at which it left, and how many batches it has `skipped`.
    """
    storable.check_storable(given)
    kind = kind_of(given)
    config = pin_paths(given) if parent else kind.resolve(pin_paths(given))
    record: dict[str, Any] = {"format": FORMAT, "id": uuid.uuid4().hex, EXACT_OPTIONS: True}
    record["code"] = hooks.checksums(hooks.present_sources(config.hooks().values()))
    if parent:
        record["parent"] = {"id": parent.record["id"], "directory": str(parent.path), "step": step}
    mirroring.check_remote(config, record["id"])
    config, inputs = kind.pin_inputs(folder, config, parent)
    if parent:
        config, inputs = kind.continue_data(parent, config, inputs, step, skipped)
    storable.check_storable(config)  # its paths have become longer
    stored_config.write_config(folder, kind.without_secrets(config), record | inputs)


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
        return build_directory(directory, lambda folder: write_inputs(folder, config))
    adopt_config(RunDirectory(path), config)
    return path


def changes_of_substance(run: RunDirectory, config: Config) -> Changes:
    """Returns how `config` differs from the run's experiment, apart from inputs that have only moved."""
    changes = stored_config.differences(*map(run.kind.without_secrets, (run.config, config)))
    changes = stored_config.without_moved_code(run.path, run.record, changes)
    return run.kind.without_moved_inputs(run, config, changes)


def _check_same_experiment(run: RunDirectory, config: Config) -> None:
    different = changes_of_substance(run, config)
    if different and different.keys() <= set(DATA_KEYS) and run.kind.has_same_data(run, config, different):
        return
    if different:
        changes = "; ".join(f"{key} is {old!r} there and {new!r} here" for key, (old, new) in different.items())
        moved = (
            " A file that has moved must be unchanged when it is first given." if different.keys() & HOOK_KEYS else ""
        )
        advice = "fork the run" if run.store.steps() else "delete this one, which has no checkpoint"
        raise WorkbenchError(
            f"{run.path} holds a different experiment: {changes}. Use a new directory, or {advice}.{moved}"
        )


def _has_usable_config(run: RunDirectory) -> bool:
    try:
        return bool(run.reload_config())
    except WorkbenchError:
        return False


def _as_the_runs_experiment(run: RunDirectory, given: Config) -> Config:
    """Returns `given` with what it leaves to the run filled in. An old run may also read it as its release did."""
    refusals = []
    for reading in filter(None, (given, with_sections_reset(given, run.record))):
        try:
            config = as_created(kind_of(reading).resolve(pin_paths(reading), run), run.record)
            config = with_stored_options(config, run.config, run.record)
            _check_same_experiment(run, config)
            return config
        except WorkbenchError as refusal:
            refusals.append(refusal)
    raise min(refusals, key=lambda refusal: len(str(refusal)))  # the one with the fewest differences


def adopt_config(run: RunDirectory, given: Config) -> None:
    """Checks that `given` is the run's experiment, and stores its placement, checkpoint and elastic keys."""
    config = retention.merge(run.config, _as_the_runs_experiment(run, given))
    if run.store.steps():
        run.kind.check_change(run.config, config)
    if config.checkpoint.remote != run.config.checkpoint.remote:
        mirroring.check_remote(config, run.record["id"])
    is_usable = _has_usable_config(run)
    if config != run.config or not is_usable:
        steering.retire_idle_workers(run)
        with run.lock("owner"):
            try:
                if not is_usable and (run.path / "config.yaml").exists():  # it may hold edits that its author wants
                    shutil.copyfile(run.path / "config.yaml", run.path / "config.refused.yaml")
                stored_config.write_config(run.path, config, run.record)
            except OSError as error:
                raise WorkbenchError(f"Cannot write {run.path / 'config.yaml'}: {error.strerror}.") from None
        run.reload_config()
