"""Stores a run's config and reads it back: `config.yaml`, which people may edit, and the copy in the record."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path, PosixPath
from typing import Annotated, Any

import pydantic

from workbench import urls
from workbench.errors import WorkbenchError
from workbench.runs.config import Config, config_class, parse_config
from workbench.runs.directory import code
from workbench.runs.record import Record
from workbench.settings import yaml_text
from workbench.settings.sections import Key, Section, dotted_keys, map_values, single_values

Changes = dict[str, tuple[Any, Any]]  # the keys in which two experiments differ, with the old value and the new
_SINGLE_VALUES = (type(None), bool, int, float, str, PosixPath)
REMEDY = "Put it back, or run the `workbench train` command that made the run, which writes it anew."


def as_text(config: Config) -> str:
    return yaml_text.format_yaml(config.as_stored())


def marks_of(config: Config) -> dict[str, list[str]] | None:
    """Returns `Record.marks`, with which a config can be read without its task's code."""
    if type(config) is config_class(None):
        return None
    return {mark.name: sorted(config.keys_marked(mark)) for mark in Key}


def _stand_in(base: Any, values: Mapping[str, Any], marks: dict[str, list[str]], prefix: str = "") -> Any:
    """Returns a subclass of `base` that also has the other keys of `values`, and takes any value for them."""
    fields: dict[str, Any] = {}
    for name, value in values.items():
        known = base.model_fields.get(name)
        annotation = known.annotation if known else Any
        if isinstance(value, dict) and not prefix and all(str(key).isidentifier() for key in value):
            annotation = _stand_in(annotation if known else Section, value, marks, f"{name}.")
        elif known:
            continue
        own_marks = [Key[mark] for mark, keys in marks.items() if f"{prefix}{name}" in keys]
        fields[name] = (Annotated[annotation, None, *own_marks], ...)
    return pydantic.create_model(base.__name__, __base__=base, **fields)


def pinned_config(record: Record, file: Path) -> Config:
    """Returns the config that a run last accepted. It imports none of the user's code."""
    values = yaml_text.parse_yaml(record.settings, file)
    if not isinstance(values, dict):
        raise WorkbenchError(f"{file} is damaged: its settings are wrong. Put back a copy of it.")
    kind = config_class(None) if record.marks is None else _stand_in(Config, values, record.marks)
    return parse_config(values, None, file, kind)


def differences(folder: Path, record: Record, old: Config, new: Config) -> Changes:
    """Returns the keys in which two experiments differ, apart from secrets and from code that has only moved."""
    before, after = (config.without_secrets().experiment() for config in (old, new))
    changes = {key: (before.get(key), after.get(key)) for key in before | after}
    changes = {key: change for key, change in changes.items() if not yaml_text.is_same(*change)}
    hook_keys = changes.keys() & old.keys_marked(Key.CODE)
    moved = {key for key in hook_keys if code.has_only_moved(folder, record.code, *changes[key])}
    return {key: change for key, change in changes.items() if key not in moved}


def _missing_keys(values: dict[str, Any], pinned: Config) -> list[str]:
    """Returns the keys that were cut off the file. A default must not decide which checkpoints are deleted."""
    if sections := [name for name, value in pinned if value is not None and values.get(name) is None]:
        return sections
    in_use = pinned.checkpoint.model_dump(exclude_defaults=True)
    return [f"checkpoint.{key}" for key in sorted({"keep", *in_use}) if key not in values["checkpoint"]]


def check_edits(path: Path, values: dict[str, Any], record: Record, pinned: Config) -> Config:
    """Returns the config in `config.yaml`, unless that has been cut short or describes another experiment."""
    if missing := _missing_keys(values, pinned):
        raise WorkbenchError(f"{path} has been cut short: it lacks {', '.join(missing)}. {REMEDY}")
    config = parse_config(values, None, path, type(pinned))
    config = with_defaults_of(record, pinned, config)
    edits = differences(path.parent, record, pinned, config)
    if refused := {key: edit for key, edit in edits.items() if key not in pinned.keys_marked(Key.INPUT)}:
        changes = "; ".join(f"{key} was {old!r} and is now {new!r}" for key, (old, new) in refused.items())
        raise WorkbenchError(
            f"{path} has been edited: {changes}. A run keeps its experiment. Undo that, and fork the run to change it."
        )
    return config


def with_defaults_of(record: Record, pinned: Config, config: Config) -> Config:
    """Returns `config` with the defaults that held when the run was created, for the keys that it leaves out."""
    then, now = pinned.experiment(), config.experiment()
    changed = [key for key in record.defaulted if key in now and not yaml_text.is_same(then[key], now[key])]
    return config.override({key: then[key] for key in changed if not config.is_given(key)})


def keys_with_text(config: Config, matches: Callable[[str], bool]) -> list[str]:
    """Returns the keys that hold a text or a path which `matches`."""
    return [
        key
        for key, value in dotted_keys(type(config), config.as_given())
        if any(isinstance(each, str | os.PathLike) and matches(str(each)) for each in single_values(value))
    ]


def check_storable(config: Config) -> None:
    """Refuses a config that would not come back from a run's files as it is, or that would leave a secret there."""
    config = config.without_secrets()
    for key in keys_with_text(config, urls.holds_secret):
        raise WorkbenchError(
            f"{key} holds a URL with a password, a token or a signed query, and a run stores and shows its settings. "
            "Have your own code read that URL from an environment variable. To download a corpus, use data.url."
        )
    for key, options in dotted_keys(type(config), config.as_given()):
        for value in single_values(options) if isinstance(options, dict) else ():
            if type(value) not in _SINGLE_VALUES:
                raise WorkbenchError(
                    f"{key} holds a value of type {type(value).__name__}, which a run cannot store as it is. Options "
                    "may be None, truth values, numbers, text and paths, in lists, tuples and dicts."
                )
    text = as_text(config).encode()
    if len(text) > yaml_text.MAX_BYTES:
        raise WorkbenchError(
            f"The config takes {len(text) // 1024:,} KiB, and a run can store {yaml_text.MAX_BYTES // 1024} KiB. "
            "Name many files with a folder or a glob, and keep large options in a file of their own."
        )
    yaml_text.parse_yaml(text, "The config that the run would store")


def as_shared(config: Config) -> Config:
    """Returns a config in which no key holds the secret of a URL, for a mirror."""

    def hide(value: Any) -> Any:
        return urls.hide_secrets(value) if isinstance(value, str) and urls.holds_secret(value) else value

    config = config.without_secrets()
    values = dict(dotted_keys(type(config), config.as_given()))
    return config.override({key: map_values(hide, values[key]) for key in keys_with_text(config, urls.holds_secret)})
