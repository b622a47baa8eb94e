"""A run directory that an earlier release created, read as format 3.

Until the run next trains, the record is made from the old one each time. Then one atomic write replaces `run.json`.
The old `config.yaml` and the old checkpoints can be read before and after that, so a kill at any point loses nothing.
"""

import contextlib
import itertools
import json
from pathlib import Path
from typing import Any

import pydantic_core

from workbench.errors import WorkbenchError
from workbench.migrate.checkpoints import OldStore
from workbench.migrate.settings import changed_defaults, without_state
from workbench.runs.config import Config, config_class, parse_config
from workbench.runs.directory import stored_config
from workbench.runs.directory.run_directory import RunDirectory, read_run_json
from workbench.runs.record import FORMAT, Ancestor, Record
from workbench.settings import yaml_text
from workbench.settings.sections import map_values

_OPTIONS = ("model.options", "optimizer.options", "train.options")
_LANGUAGE_KEYS = ["fingerprint", "text", "alphabet", "end_token", "vocabulary", "is_packed", "today", "has_own_base"]


def _origin(old: dict[str, Any]) -> str:
    return "22b414f" if old["format"] == 1 else "e4e68e8" if "overridden" in old else "3135cd3"


def _language_inputs(old: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Returns `lm.inputs.LanguageInputs`, which the old record held among its other keys."""
    data = settings["data"]
    training, held_out = (str(old.get(key) or "").split(" ") for key in ("fingerprint", "validation_fingerprint"))
    offsets = [source.get("window_offset", 0) for source in data.get("mixture", [])] or [0]
    sources = itertools.zip_longest(training, held_out, offsets, fillvalue="")
    reached = {
        mark: row for mark, row in old.get("rows_reached", {}).items() if mark.isalnum()
    }  # the others name files
    return {key: old[key] for key in _LANGUAGE_KEYS if key in old} | {
        "copies": ["corpus.txt", "pretrained/**/*", "tokenizer/**/*", "base/*"],
        "unit": "tokens",
        "loss_unit": "" if settings["train"].get("loss") else "nats per token",
        "offset": data.get("window_offset", 0),
        "sources": [dict(zip(("fingerprint", "validation_fingerprint", "offset"), source)) for source in sources],
        "earlier": [{"fingerprint": mark, "offset": row} for mark, row in reached.items()],
    }


def _ancestors(path: Path, parent: Any) -> list[Ancestor]:
    """Returns `Record.ancestors`, which an old fork did not store. They are known while its parent is in place."""
    with contextlib.suppress(WorkbenchError, OSError, KeyError, TypeError):
        folder = Path(parent["directory"])
        if folder != path and read_run_json(folder).get("id") == parent["id"]:
            return OldRun(folder).as_ancestors(parent["step"])
    return []


def _as_once_stored(options: Any) -> Any:
    """Returns options as those releases stored them: as JSON, which did not always tell a number from its text."""
    stored = json.loads(pydantic_core.to_json(options, inf_nan_mode="null", fallback=repr))
    return map_values(lambda value: yaml_text.resolve(yaml_text.unquoted(str(value))), stored)


def _with_sections_reset(config: Config) -> Config:
    """Returns a config as releases up to e4e68e8 read it. To them, `{"train": {"steps": 40}}` reset the other keys."""
    defaults = type(config)().experiment()
    reset = [key for key in defaults if config.is_overridden(key.partition(".")[0]) and not config.is_overridden(key)]
    try:
        return config.override({key: defaults[key] for key in reset if config.is_given(key)})
    except WorkbenchError:  # that release would have refused it
        return config


class OldRun(RunDirectory):
    """A run of format 1 or 2, before or after its record has been rewritten."""

    def __init__(self, path: Path):
        super().__init__(path)
        if self.record.origin == "e4e68e8" and "\\" in str(path):
            self.store.gather_strays()

    @property
    def store(self) -> OldStore:
        return OldStore(self.path, self.record.id, self.metrics, tuple(self.config.hooks().values()))

    def _read_record(self) -> Record:
        old = read_run_json(self.path)
        file = self.path / "run.json"
        if old["format"] == FORMAT:
            return Record.read(old, file)
        settings = old["config"] if "config" in old else super()._read_settings()  # format 1 did not pin its config
        if not isinstance(settings, dict):
            raise WorkbenchError(f"{file} is damaged: its config is wrong. Put back a copy of it.")
        config = parse_config(
            without_state(settings), None, file if "config" in old else self.path / "config.yaml", config_class(None)
        )
        if missing := [name for name, _ in config if settings.get(name) is None]:
            raise WorkbenchError(f"{self.path / 'config.yaml'} has been cut short: it lacks {', '.join(missing)}.")
        then = changed_defaults(_origin(old), config.optimizer.ns_dtype)
        stored = config.experiment()
        then = {key: value for key, value in then.items() if not config.is_given(key) or stored[key] == value}
        is_task = bool(config.train.task)
        record = {key: old[key] for key in ("id", "parent", "code") if key in old} | {
            "origin": _origin(old),
            "ancestors": _ancestors(self.path, old.get("parent")),
            "settings": stored_config.as_text(config.override(then).without_secrets()),
            "defaulted": list(then),
            "position": {
                "skipped_batches": settings["train"].get("skipped_batches", 0),
                "extra_rows": settings["data"].get("window_offset", 0) if is_task else 0,
                "optimizer_start": settings["optimizer"].get("start_step", 0),
            },
            "inputs": {} if is_task else _language_inputs(old, settings),
        }
        return Record.read(record, file)

    def _read_settings(self) -> dict[str, Any]:
        values = without_state(super()._read_settings())
        for key, stored in self._stored_options(values).items():
            values[key.partition(".")[0]]["options"] = stored
        return values

    def _stored_options(self, values: dict[str, Any]) -> dict[str, Any]:
        """Returns the options that the run has trained with, where its release would have made them of `values`."""
        pinned = self.pinned.experiment()
        sections = {key: values.get(key.partition(".")[0]) for key in _OPTIONS if key in pinned}
        given = {key: section.get("options", {}) for key, section in sections.items() if isinstance(section, dict)}
        return {key: pinned[key] for key in given if _as_once_stored(given[key]) == _as_once_stored(pinned[key])}

    def meanings(self, config: Config) -> list[Config]:
        readings = [config] if self.record.origin == "3135cd3" else [config, _with_sections_reset(config)]
        readings = [reading.override(self._stored_options(reading.as_given())) for reading in readings]
        return [stored_config.with_defaults_of(self.record, self.pinned, reading) for reading in readings]

    def write_record(self) -> None:
        is_old = read_run_json(self.path)["format"] < FORMAT
        super().write_record()
        if is_old:
            self.write_config()
