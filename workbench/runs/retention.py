"""What becomes of the settings that keep checkpoints, when a run is given its config again."""

import operator
import warnings
from typing import Any

from workbench.config.sections import Config

KEYS = ("checkpoint.keep", "checkpoint.keep_every", "checkpoint.remote")


def _keeps_less(key: str, old: Any, new: Any) -> bool:
    if key == "checkpoint.keep":
        return new < old
    if key == "checkpoint.keep_every":
        return old is not None and (new is None or old % new != 0)
    return old is not None and new != old


def merge(old: Config, new: Config) -> Config:
    """Returns `new`, except that a run never keeps less than it did unless an override says so."""
    held = {}
    for key in KEYS:
        before, now = map(operator.attrgetter(key), (old, new))
        if _keeps_less(key, before, now) and not new.is_overridden(key):
            held[key] = before
            shown = "null" if now is None else now
            warnings.warn(f"{key} stays {before}, as the run has it. To change it, pass {key}={shown}.", stacklevel=4)
    return new.override(held)
