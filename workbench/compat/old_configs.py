"""What a config meant to an earlier release, where that differs from what it means now."""

import json
from typing import Any

import pydantic_core

from workbench.config import yaml_text
from workbench.config.sections import Config
from workbench.errors import WorkbenchError

EXACT_OPTIONS = "has_exact_options"  # in the record of each run that was created after release 3135cd3


def _with_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_numbers, value))
    return yaml_text.resolve(yaml_text.unquoted(value)) if isinstance(value, str) else value


def _as_once_stored(options: Any) -> Any:
    """Those releases stored options as JSON, and did not always tell a number from its text."""
    return _with_numbers(json.loads(pydantic_core.to_json(options, inf_nan_mode="null", fallback=repr)))


def with_stored_options(config: Config, stored: Config, record: dict[str, Any]) -> Config:
    """Returns `config` with an old run's options, wherever its release would have turned `config`'s into those."""
    if record.get(EXACT_OPTIONS):
        return config
    given = config.options()
    return config.override(
        {key: old for key, old in stored.options().items() if _as_once_stored(old) == _as_once_stored(given[key])}
    )


def as_created(config: Config, record: dict[str, Any]) -> Config:
    """Returns what `config` meant to the release that created the run."""
    if record["format"] == 1:
        config = config.override({"model.attention": "plain", "train.whole_logits": True})
    if record["format"] == 1 and config.optimizer.ns_dtype == "float16":
        return config.override({"optimizer.ns_form": "plain"})
    return config


def with_sections_reset(config: Config, record: dict[str, Any]) -> Config | None:
    """Returns `config` as release e4e68e8 and those before read it, or None if that does not concern the run.

    To them, an override such as `{"train": {"steps": 40}}` also put the section's other keys back to their defaults.
    """
    if record["format"] != 1 and "overridden" not in record:  # later releases do not write that entry
        return None
    defaults = {
        f"{section}.{key}": default
        for section, values in Config().model_dump(include={"model", "data", "optimizer", "train"}).items()
        for key, default in values.items()
        if config.is_overridden(section) and not config.is_overridden(f"{section}.{key}")
    }
    try:
        return config.override(defaults) if defaults else None
    except WorkbenchError:  # that release would have refused it
        return None
