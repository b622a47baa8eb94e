"""Which settings a run can store: those that come back from its files as they were given, and hold no secret."""

import os
from collections.abc import Callable
from pathlib import PosixPath
from typing import Any

from workbench import urls
from workbench.config import yaml_text
from workbench.config.sections import Config
from workbench.config.settings import Section, dotted_keys
from workbench.errors import WorkbenchError
from workbench.runs.directory import stored_config
from workbench.training.kind import kind_of

_SINGLE_VALUES = (type(None), bool, int, float, str, PosixPath)


def _map_values(change: Callable[[Any], Any], value: Any) -> Any:
    """Returns nested values with `change` applied to each key and each single value."""
    if isinstance(value, Section):
        return _map_values(change, value.as_given())
    if type(value) is dict:
        return {_map_values(change, key): _map_values(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_values(change, item) for item in value)
    return change(value)


def _single_values(config: Config) -> list[tuple[str, Any]]:
    """Returns each single value of a config, with the dotted key that holds it."""
    found: list[tuple[str, Any]] = []
    for key, value in dotted_keys(Config, config.as_given()):
        own: list[Any] = []
        _map_values(own.append, value)
        found += [(key, each) for each in own]
    return found


def keys_with_text(config: Config, matches: Callable[[str], bool]) -> list[str]:
    """Returns the keys that hold a text or a path which `matches`."""
    values = _single_values(config)
    return list(dict.fromkeys(key for key, x in values if isinstance(x, str | os.PathLike) and matches(str(x))))


def check_storable(config: Config) -> None:
    """Refuses a config that a new run could not store."""
    config = kind_of(config).without_secrets(config)
    for key in keys_with_text(config, urls.holds_secret):
        raise WorkbenchError(
            f"{key} holds a URL with a password, a token or a signed query, and a run stores and shows its settings. "
            "Have your own code read that URL from an environment variable. To download a corpus, use data.url."
        )
    for key, value in _single_values(config):
        if key in config.options() and type(value) not in _SINGLE_VALUES:
            raise WorkbenchError(
                f"{key} holds a value of type {type(value).__name__}, which a run cannot store as it is. Options may "
                "be None, truth values, numbers, text and paths, in lists, tuples and dicts."
            )
    text = stored_config.as_files(config, {})["config.yaml"].encode()
    if len(text) > yaml_text.MAX_BYTES:
        raise WorkbenchError(
            f"The config takes {len(text) // 1024:,} KiB, and a run can store {yaml_text.MAX_BYTES // 1024} KiB. "
            "Name many files with a folder or a glob, and keep large options in a file of their own."
        )
    yaml_text.parse_yaml(text, "The config that the run would store")


def as_shared(config: Config) -> Config:
    """Returns a run's config without the secrets that an earlier release may have stored in it."""

    def hide(value: Any) -> Any:
        return urls.hide_secrets(value) if isinstance(value, str) and urls.holds_secret(value) else value

    config = kind_of(config).without_secrets(config)
    values = dict(dotted_keys(Config, config.as_given()))
    return config.override({key: _map_values(hide, values[key]) for key in keys_with_text(config, urls.holds_secret)})
