"""Finding a model's files, in a folder or on the Hub."""

import contextlib
import importlib.util
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench.arguments import expand_home
from workbench.errors import WorkbenchError

DESCRIPTION = (  # all but the weights
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "tokenizer.model.v*",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


def need_extra() -> None:
    if not all(map(importlib.util.find_spec, ("huggingface_hub", "safetensors", "tokenizers"))):
        raise WorkbenchError(
            "Pretrained models need the `hf` extra: pip install huggingface_hub safetensors tokenizers"
        )


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise WorkbenchError(f"{path} cannot be read: {error}") from None
    if not isinstance(values, dict):
        raise WorkbenchError(f"{path} must hold a JSON object.")
    return values


def is_local(name: str) -> bool:
    return expand_home(name).is_dir()


def find(name: str, revision: str | None, patterns: Sequence[str], enough: Sequence[str] = ()) -> Path:
    """Returns the folder of a local model, or of a Hub model's files that match `patterns`, named for its commit.

    The Hub is not asked if the cache holds the files that are `enough`.
    """
    need_extra()
    if is_local(name):
        return expand_home(name)
    from huggingface_hub import snapshot_download

    with contextlib.suppress(OSError, ValueError):
        if enough:
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=[*enough], local_files_only=True))
            if all((folder / file).exists() for file in enough):
                return folder
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=[*patterns]))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        wanted = f"model.revision {revision!r} of it" if revision else "it"
        raise WorkbenchError(
            f"model.pretrained {name!r} is not a folder, and the Hub did not give {wanted}: {cause}"
        ) from error


def copy_description(source: Path, target: Path) -> None:
    """Copies a model's config, tokenizer, chat templates and generation settings."""
    for pattern in DESCRIPTION:
        for path in source.glob(pattern):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
