"""What becomes of the settings that keep checkpoints, when a run is given its config again."""

import operator
import warnings
from collections.abc import Collection
from typing import Any

from workbench.config.sections import Config
from workbench.runs.directory import stored_config
from workbench.runs.directory.run_directory import RunDirectory

KEYS = ("checkpoint.keep", "checkpoint.keep_every", "checkpoint.remote")


def _keeps_less(key: str, old: Any, new: Any) -> bool:
    if key == "checkpoint.keep":
        return new < old
    if key == "checkpoint.keep_every":
        return old is not None and (new is None or old % new != 0)
    return old is not None and new != old


def set_by_hand(run: RunDirectory) -> set[str]:
    """Returns the run's settings that came from an override, or from an edit of its own `config.yaml`."""
    pinned = stored_config.pinned_config(run.path, run.record) or run.config
    edited = {key for key in KEYS if operator.attrgetter(key)(pinned) != operator.attrgetter(key)(run.config)}
    return edited | set(run.record.get("overridden", KEYS))  # format 1 does not say


def merge(old: Config, new: Config, overridden_before: Collection[str]) -> tuple[Config, list[str]]:
    """Returns `new` with the settings of `old` that it drops by omission, and which settings came from overrides.

    A run keeps less only if an override says so, or a config file that no earlier override has outranked.
    """
    held = {}
    for key in KEYS:
        before, now = map(operator.attrgetter(key), (old, new))
        asked = key in new.origin.overridden or key in new.origin.written and key not in overridden_before
        if not asked and _keeps_less(key, before, now):
            held[key] = before
            shown = "null" if now is None else now
            warnings.warn(f"{key} stays {before}, as the run has it. To change it, pass {key}={shown}.", stacklevel=4)
    overridden = [key for key in KEYS if key in new.origin.overridden or key in held and key in overridden_before]
    return new.override(held), overridden
