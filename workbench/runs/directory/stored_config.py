"""A run's `config.yaml`, which people may edit, and the copy in `run.json` that pins its experiment."""

import json
from pathlib import Path
from typing import Any

from workbench.compat.old_configs import as_created, with_stored_options
from workbench.config import settings, yaml_text
from workbench.config.sections import HOOK_KEYS, OPTIONS_KEYS, Config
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
    """Returns the config as `config.yaml` holds it."""
    without_options = config.override(dict.fromkeys(OPTIONS_KEYS, {}))
    values = without_options.model_dump(mode="json")
    in_use = without_options.model_dump(exclude_defaults=True)
    for section, keys in _LATER_KEYS.items():
        for key in set(keys) - set(in_use.get(section, ())):
            del values[section][key]
    for key, options in config.options().items():
        values[key.partition(".")[0]]["options"] = options
    return values


def as_files(config: Config, record: dict[str, Any]) -> dict[str, str]:
    """Returns the texts of `config.yaml` and `run.json`, in the order in which they are written."""
    pinned = _stored_values(config)
    text = yaml_text.format_yaml(pinned)
    for key, options in config.options().items():  # JSON has no tuples, infinities or keys that are numbers
        pinned[key.partition(".")[0]]["options"] = yaml_text.format_yaml(options) if options else {}
    return {"config.yaml": text, "run.json": json.dumps(record | {"config": pinned}, indent=1)}


def write_config(folder: Path, config: Config, record: dict[str, Any]) -> None:
    for name, text in as_files(config, record).items():
        write_atomically(folder / name, text, durable=True)


def write_record(folder: Path, config: Config, record: dict[str, Any]) -> None:
    write_atomically(folder / "run.json", as_files(config, record)["run.json"], durable=True)


def pinned_config(folder: Path, record: dict[str, Any]) -> Config | None:
    """Returns the config that the run last accepted. A format-1 run has none until it next trains."""
    if "config" not in record:
        return None
    path = folder / "run.json"
    options = {}
    for key in OPTIONS_KEYS:
        section = record["config"].get(key.partition(".")[0])
        if isinstance(section, dict) and isinstance(section.get("options"), str):
            options[key] = yaml_text.parse_yaml(section["options"], path)
    return settings.validate(Config, record["config"], options, path)


def differences(old: Config, new: Config) -> Changes:
    """Returns the keys in which two experiments differ, with both values."""
    before, after = old.experiment(), new.experiment()
    return {key: (before[key], after[key]) for key in before if not yaml_text.is_same(before[key], after[key])}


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
    values = yaml_text.read_yaml(path)
    config = as_created(settings.validate(Config, values, None, path), record)
    if missing := _missing_keys(values, pinned):
        raise WorkbenchError(f"{path} has been cut short: it lacks {', '.join(missing)}. {remedy}")
    config = with_stored_options(config, pinned, record) if pinned else config
    edits = without_moved_code(folder, record, differences(pinned, config)) if pinned else {}
    edits = {key: change for key, change in edits.items() if key not in kind_of(config).checked_keys}
    if edits:
        changes = "; ".join(f"{key} was {old!r} and is now {new!r}" for key, (old, new) in edits.items())
        raise WorkbenchError(
            f"{path} has been edited: {changes}. A run keeps its experiment. Undo that, and fork the run to change it."
        )
    return config
