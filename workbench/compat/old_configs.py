"""What a config meant to an earlier release, where that differs from what it means now."""

from typing import Any

from workbench.config.sections import Config
from workbench.errors import WorkbenchError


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
