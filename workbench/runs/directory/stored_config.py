"""A run's `config.yaml`, which people may edit, and the copy in `run.json` that pins its experiment."""

import functools
import json
from pathlib import Path
from typing import Any

from workbench.compat.old_configs import as_created
from workbench.config import settings
from workbench.config.sections import HOOK_KEYS, Config
from workbench.disk import write_atomically
from workbench.errors import WorkbenchError
from workbench.runs.directory import code
from workbench.training.kind import Changes, kind_of

# The first release of format 2 refuses these keys. They are stored only where they are used.
_LATER_KEYS = {
    "model": ("experts", "top_k", "expert_width", "normalize_top_k", "capacity", "balance", "lora"),
    "data": ("mask_documents", "end_token", "too_long", "mixture"),
    "optimizer": ("start_step",),
    "train": ("skipped_batches",),
    "elastic": ("step_timeout_seconds", "stop_timeout_seconds"),
    "placement": ("compiler_options",),
}


def _stored_values(config: Config) -> dict[str, Any]:
    values = config.model_dump(mode="json")
    in_use = config.model_dump(exclude_defaults=True)
    for section, keys in _LATER_KEYS.items():
        for key in set(keys) - set(in_use.get(section, ())):
            del values[section][key]
    return values


def write_config(folder: Path, config: Config, record: dict[str, Any]) -> None:
    text = settings.format_yaml(_stored_values(config))
    write_atomically(folder / "config.yaml", text, durable=True)
    write_record(folder, config, record)


def write_record(folder: Path, config: Config, record: dict[str, Any]) -> None:
    pinned = record | {"config": _stored_values(config)}
    write_atomically(folder / "run.json", json.dumps(pinned, indent=1), durable=True)


def pinned_config(folder: Path, record: dict[str, Any]) -> Config | None:
    """Returns the config that the run last accepted. A format-1 run has none until it next trains."""
    if "config" not in record:
        return None
    return settings.validate(Config, record["config"], None, folder / "run.json")


def differences(old: Config, new: Config) -> Changes:
    """Returns the keys in which two experiments differ, with both values."""
    before, after = old.experiment(), new.experiment()
    changes = {key: (before[key], after[key]) for key in before if before[key] != after[key]}
    as_numbers = functools.partial(settings.with_numbers, among=str)  # an earlier release stored 1e-8 as text
    return {key: (old, new) for key, (old, new) in changes.items() if as_numbers(old) != as_numbers(new)}


def without_moved_code(folder: Path, record: dict[str, Any], changes: Changes) -> Changes:
    """Leaves out the keys that name the same function of the same file, at another path."""
    moved = [key for key in HOOK_KEYS if key in changes and code.has_only_moved(folder, record, *changes[key])]
    return {key: change for key, change in changes.items() if key not in moved}


def _missing_keys(values: dict[str, Any], pinned: Config | None) -> list[str]:
    """A run writes every section, so one that is gone was cut off. A default must not decide what is deleted."""
    if sections := [name for name in Config.model_fields if values.get(name) is None]:
        return sections
    in_use = pinned.checkpoint.model_dump(exclude_defaults=True) if pinned else {}
    return [f"checkpoint.{key}" for key in sorted({"keep", *in_use}) if key not in values["checkpoint"]]


def read_config(folder: Path, record: dict[str, Any]) -> Config:
    """Reads `config.yaml`, and refuses one that has been cut short or no longer describes the run's experiment."""
    path = folder / "config.yaml"
    pinned = pinned_config(folder, record)
    remedy = "Put it back, or run the `workbench train` command that made the run, which writes it anew."
    if not path.is_file():
        raise WorkbenchError(f"{path} is missing. {remedy}")
    values = settings.read_yaml(path)
    config = as_created(settings.validate(Config, values, None, path), record)
    if missing := _missing_keys(values, pinned):
        raise WorkbenchError(f"{path} has been cut short: it lacks {', '.join(missing)}. {remedy}")
    edits = without_moved_code(folder, record, differences(pinned, config)) if pinned else {}
    edits = {key: change for key, change in edits.items() if key not in kind_of(config).checked_keys}
    if edits:
        changes = "; ".join(f"{key} was {old!r} and is now {new!r}" for key, (old, new) in edits.items())
        raise WorkbenchError(
            f"{path} has been edited: {changes}. A run keeps its experiment. Undo that, and fork the run to change it."
        )
    return config
