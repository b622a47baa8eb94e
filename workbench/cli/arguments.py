"""The application, and the arguments that its commands share."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from workbench.errors import WorkbenchError
from workbench.settings import yaml_text

app = typer.Typer(
    help="Sharded training in JAX.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)

Source = Annotated[str, typer.Argument(metavar="CONFIG", help="A bundled name, such as tiny, or a YAML file.")]
Directory = Annotated[Path, typer.Argument(metavar="DIR", help="The run directory.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.steps=40.")]
Devices = Annotated[int | None, typer.Option(min=1, help="The device count over all processes.")]
MeshText = Annotated[str | None, typer.Option(metavar="SIZES", help="Such as data=2,fsdp=-1.")]
Processes = Annotated[int | None, typer.Option(min=1, help="How many processes to run on this machine.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Until = Annotated[int | None, typer.Option(min=0, metavar="STEP", help="Pause at this step.")]

# These take paths and names, in which a quote or a brace is only a character.
_HOOK_KEYS = ("model.factory", "optimizer.factory", "train.loss", "train.metrics", "train.task")
_TEXT_KEYS = ("data.path", "data.validation_path", "data.field", "data.tokenizer", "model.pretrained", *_HOOK_KEYS)
_NULL = ("", "~", "null", "Null", "NULL")


def _is_yaml(key: str, text: str) -> bool:
    """Returns whether a value is a list, a mapping or quoted text. A path may also start with a bracket."""
    if key in _TEXT_KEYS:
        return text.startswith("[") and text.rstrip().endswith("]") and not os.path.exists(text)
    return text.lstrip().startswith(("[", "{", "'", '"'))


def _parse_value(key: str, text: str) -> Any:
    """YAML would cut any other text at a `#`, and make a mapping of text with a colon."""
    if _is_yaml(key, text):
        return yaml_text.parse_yaml(text, key if "://" in text else f"{key}={text}")
    if key in _TEXT_KEYS:
        return None if text in ("", "null") else text
    return None if text in _NULL else yaml_text.unquoted(text)


def parse_overrides(overrides: list[str] | None) -> dict[str, Any]:
    """Returns the values of arguments such as `train.steps=40`, by key."""
    values: dict[str, Any] = {}
    for override in overrides or []:
        key, equals, text = override.partition("=")
        if "://" in key:  # not repeated, since a URL may hold credentials
            raise WorkbenchError("A URL is not an override. Write KEY=URL, such as checkpoint.remote=s3://bucket/run.")
        if not equals:
            raise WorkbenchError(f"{override!r} is not an override. Write KEY=VALUE, such as train.steps=40.")
        values[key] = _parse_value(key, text)
    return values
