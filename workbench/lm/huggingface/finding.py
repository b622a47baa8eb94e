"""Finding a model's files, in a folder or on the Hub."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench.arguments import expand_home
from workbench.disk import read_json
from workbench.errors import WorkbenchError
from workbench.lm.downloads import from_hub

DESCRIPTION = ("config.json", "generation_config.json")  # all but the weights and the tokenizer


def need_extra() -> None:
    if not all(map(importlib.util.find_spec, ("huggingface_hub", "safetensors", "tokenizers"))):
        raise WorkbenchError(
            "Pretrained models need the `hf` extra: pip install huggingface_hub safetensors tokenizers"
        )


def read_description(path: Path) -> dict[str, Any]:
    """Reads one of a model's JSON files."""
    try:
        return read_json(path)
    except OSError as error:
        raise WorkbenchError(f"{path} cannot be read: {error}") from None


def is_local(name: str) -> bool:
    return expand_home(name).is_dir()


def find(name: str, revision: str | None, patterns: Sequence[str], enough: Sequence[str] = ()) -> Path:
    """Returns the folder of a local model, or of a Hub model's files that match `patterns`, named for its commit.

    The Hub is not asked if the cache holds the files that are `enough`.
    """
    need_extra()
    if is_local(name):
        return expand_home(name)
    try:
        return from_hub(name, revision, patterns, enough)
    except WorkbenchError as error:
        wanted = f"model.revision {revision!r} of it" if revision else "it"
        raise WorkbenchError(
            f"model.pretrained {name!r} is not a folder, and the Hub did not give {wanted}: {error}"
        ) from error
