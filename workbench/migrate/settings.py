"""The settings of formats 1 and 2, which held a run's state among them. They are plain dicts here."""

import copy
from collections.abc import Iterator
from typing import Any

from workbench.settings.yaml_text import resolve

_STATE_KEYS = {"data": "window_offset", "optimizer": "start_step", "train": "skipped_batches"}


def _holders(values: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields each section that holds a key of state, with that key."""
    sections = [(values.get(name), key) for name, key in _STATE_KEYS.items()]
    mixture = values["data"].get("mixture") if isinstance(values.get("data"), dict) else None
    sections += [(source, "window_offset") for source in (mixture if isinstance(mixture, list) else [])]
    return ((section, key) for section, key in sections if isinstance(section, dict) and key in section)


def without_state(values: dict[str, Any], is_a_runs: bool = True) -> dict[str, Any]:
    """Returns a config without the keys of state. Outside its run, only a state of 0 can be dropped."""
    values = copy.deepcopy(values)
    for section, key in _holders(values):
        if is_a_runs or resolve(section[key]) == 0:
            del section[key]
    return values


def changed_defaults(origin: str, ns_dtype: Any) -> dict[str, Any]:
    """Returns what a release did by default, for each key whose default has changed since."""
    defaults: dict[str, Any] = {"data.too_long": "cut", "optimizer.ns_dtype": "float32"}
    if origin != "22b414f":
        return defaults
    defaults |= {"model.attention": "plain", "train.whole_logits": True}
    return defaults | ({"optimizer.ns_form": "plain"} if ns_dtype == "float16" else {})
