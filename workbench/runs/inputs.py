"""A run's inputs: pinning them when it is created, and checking a config that is given to it again."""

import os
import shutil
import uuid
import warnings
from pathlib import Path
from typing import Any

from workbench.config import hooks
from workbench.config.sections import HOOK_KEYS, Config
from workbench.errors import WorkbenchError
from workbench.language import pinned_data, pretrained
from workbench.runs import retention
from workbench.runs.control import steering
from workbench.runs.directory import stored_config
from workbench.runs.directory.run_directory import FORMAT, RunDirectory, local_path
from workbench.runs.mirror import mirroring


def pin_paths(config: Config) -> Config:
    """Makes the paths of the data and of the user's files absolute."""
    references = {key: hooks.pin(key, reference) for key, reference in config.hooks().items()}
    return config.override(references | pinned_data.absolute_paths(config))


def write_inputs(folder: Path, given: Config, parent: RunDirectory | None = None, step: int = 0) -> None:
    """Fills `folder` with a run's config, record, and copies of what could change under it.

    A fork names its `parent`, and the `step` at which it left.
    """
    config = pin_paths(given) if parent else pretrained.pin(pin_paths(given))
    record: dict[str, Any] = {"format": FORMAT, "id": uuid.uuid4().hex}
    by_hand = given.origin.overridden | (retention.set_by_hand(parent) if parent else set())
    record["overridden"] = [key for key in retention.KEYS if key in by_hand]
    record["code"] = hooks.checksums(hooks.present_sources(config.hooks().values()))
    if parent:
        record["parent"] = {"id": parent.record["id"], "directory": str(parent.path), "step": step}
    mirroring.check_remote(config, record["id"])
    if not config.train.task:  # a task reads its own data
        pretrained.copy_description(folder, config, parent)
        record |= pinned_data.pin_corpus(folder, config, parent)
        config = config.override({"model.vocab_size": config.model.vocab_size or record["vocabulary"]})
    stored_config.write_config(folder, config, record)


def build_directory(directory: str | os.PathLike[str], fill: Any) -> Path:
    """Has `fill(folder)` write a new run beside `directory`, then moves it there. A failure leaves nothing."""
    path = local_path(directory)
    inside = os.path.exists(path)  # an empty directory may be a mount point, or someone's working directory
    draft = (path if inside else path.parent) / f".new-run-{uuid.uuid4().hex[:8]}"
    try:
        if inside and (not path.is_dir() or any(path.iterdir())):
            raise WorkbenchError(f"{directory} already exists and is not empty. Choose a new directory for the run.")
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


def _has_gone(old: list[str], new: list[str]) -> bool:
    """Returns whether `old` paths are no longer there, and `new` ones have their names."""
    same_names = [Path(path).name for path in old] == [Path(path).name for path in new]
    return same_names and not any(os.path.exists(path) for path in set(old) - set(new))


def changes_of_substance(run: RunDirectory, config: Config) -> stored_config.Changes:
    """Returns how `config` differs from the run's experiment, apart from inputs that have only moved."""
    changes = stored_config.differences(run.config, config)
    changes = stored_config.without_moved_code(run.path, run.record, changes)
    if "model.revision" not in changes and config.model.revision:  # which identifies the weights
        changes.pop("model.pretrained", None)
    if "data.tokenizer" in changes and pinned_data.is_same_tokenizer(run, config):
        del changes["data.tokenizer"]
    return changes


def _check_same_experiment(run: RunDirectory, config: Config) -> None:
    different = changes_of_substance(run, config)
    only_moved = different and different.keys() <= stored_config.DATA_LOCATIONS
    has_a_path = config.data.path or "data.path" not in different
    if only_moved and has_a_path and not config.train.task and pinned_data.is_same_corpus(run, config):
        return
    if only_moved and config.train.task and all(_has_gone(*change) for change in different.values()):
        warnings.warn("The task's data has moved. The run cannot check that it is the same data.", stacklevel=5)
        return
    if different:
        changes = "; ".join(f"{key} is {old!r} there and {new!r} here" for key, (old, new) in different.items())
        moved = (
            " A file that has moved must be unchanged when it is first given." if different.keys() & HOOK_KEYS else ""
        )
        raise WorkbenchError(
            f"{run.path} holds a different experiment: {changes}. Use a new directory, or fork the run.{moved}"
        )


def _has_usable_config(run: RunDirectory) -> bool:
    try:
        return bool(run.reload_config())
    except WorkbenchError:
        return False


def adopt_config(run: RunDirectory, given: Config) -> None:
    """Checks that `given` is the run's experiment, and stores its placement, checkpoint and elastic keys."""
    config = stored_config.as_created(pretrained.pin(pin_paths(given), run), run.record)
    config = config.override({"model.vocab_size": config.model.vocab_size or run.config.model.vocab_size})
    _check_same_experiment(run, config)
    overridden_before = retention.set_by_hand(run)
    config, overridden = retention.merge(run.config, config, overridden_before)
    if config.checkpoint.remote != run.config.checkpoint.remote:
        mirroring.check_remote(config, run.record["id"])
    is_usable = _has_usable_config(run)
    if config != run.config or not is_usable or set(overridden) - overridden_before:
        steering.retire_idle_workers(run)
        with run.lock("owner"):
            try:
                if not is_usable and (run.path / "config.yaml").exists():  # it may hold edits that its author wants
                    shutil.copyfile(run.path / "config.yaml", run.path / "config.refused.yaml")
                stored_config.write_config(run.path, config, run.record | {"overridden": overridden})
            except OSError as error:
                raise WorkbenchError(f"Cannot write {run.path / 'config.yaml'}: {error.strerror}.") from None
        run.reload_config()
