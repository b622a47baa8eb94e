"""Finding a Hugging Face tokenizer's files, copying them, and reading which token ends a document."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.config.data import BUILT_IN_TOKENIZERS
from workbench.data.text.encoders import HuggingFace
from workbench.errors import WorkbenchError

TOKENIZER = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_COMPANIONS = (
    _SETTINGS,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
_MODEL_FILES = ("config.json", "generation_config.json")  # these may name the end token, but describe another model
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]")


def is_path(name: str) -> bool:
    """Returns whether `data.tokenizer` names a file or folder, as opposed to a built-in or one on the Hub."""
    looks_local = name.startswith(("/", ".", "~")) or name.endswith(".json")
    return name not in BUILT_IN_TOKENIZERS and (looks_local or os.path.exists(name))


def _download(name: str) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise WorkbenchError(f"data.tokenizer {name!r} needs the `hf` extra: pip install huggingface_hub") from None
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=[TOKENIZER, *_COMPANIONS, *_MODEL_FILES]))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise WorkbenchError(
            f"data.tokenizer {name!r} is not bytes, characters or a path, and the Hub did not give it: {cause}"
        ) from error


def _settings(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (ValueError, TypeError) as error:
        raise WorkbenchError(f"{file} does not hold a JSON object: {error}") from None


def _named_end_tokens(folder: Path, tokenizer: HuggingFace) -> Iterator[int | None]:
    for name in (_SETTINGS, "special_tokens_map.json"):
        token = _settings(folder / name).get("eos_token")
        yield tokenizer.vocabulary.get(str(token.get("content") if isinstance(token, dict) else token or ""))
    for name in _MODEL_FILES:
        ids = _settings(folder / name).get("eos_token_id")
        yield from ids if isinstance(ids, list) else [ids]


def find_end_token(folder: Path | None, tokenizer: HuggingFace) -> int | None:
    """Returns the end token that `folder`'s files name, or else the template's last token or one of the usual ones."""
    named = _named_end_tokens(folder, tokenizer) if folder else []
    candidates = [*named, *tokenizer.closing[-1:], *map(tokenizer.vocabulary.get, _USUAL_END_TOKENS)]
    return next((token for token in candidates if isinstance(token, int) and 0 <= token < tokenizer.size), None)


def copy_tokenizer(name: str, target: Path) -> None:
    """Copies the tokenizer that `data.tokenizer` names to `target`, with settings that need no model beside them."""
    source = Path(name) if is_path(name) else _download(name)
    file = source / TOKENIZER if source.is_dir() else source
    if not source.exists():
        raise WorkbenchError(f"data.tokenizer: there is no file or folder {name}.")
    if not file.is_file():
        raise WorkbenchError(
            f"data.tokenizer: {name} has no {TOKENIZER}. transformers writes one from older files: "
            "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
        )
    tokenizer = HuggingFace(file)
    folder = file.parent if file.name == TOKENIZER else None  # files beside another name may be another tokenizer's
    end = find_end_token(folder, tokenizer)
    target.mkdir()
    shutil.copyfile(file, target / TOKENIZER)
    for pattern in _COMPANIONS:
        for companion in folder.glob(pattern) if folder else []:
            copy = target / companion.relative_to(file.parent)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(companion, copy)
    settings = _settings(target / _SETTINGS)
    end_text = next((text for text, token in tokenizer.vocabulary.items() if token == end), None)
    implied = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end_text}
    if missing := {key: value for key, value in implied.items() if value and not settings.get(key)}:
        (target / _SETTINGS).write_text(json.dumps(settings | missing, indent=2), "utf-8")
