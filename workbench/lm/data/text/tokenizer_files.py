"""A Hugging Face tokenizer's files: finding, copying and writing them, and which token ends a document."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.disk import copy_matching, read_json, write_json
from workbench.errors import WorkbenchError
from workbench.lm.data.config import BUILT_IN_TOKENIZERS
from workbench.lm.data.text.encoders import HuggingFace
from workbench.lm.downloads import from_hub

TOKENIZER = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
FILES = (  # all that may describe a tokenizer
    TOKENIZER,
    _SETTINGS,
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
_MODEL_FILES = ("config.json", "generation_config.json")  # these may name the end token, but describe another model
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]")


def is_path(name: str) -> bool:
    """Returns whether `data.tokenizer` names a file or folder, as opposed to a built-in or one on the Hub."""
    looks_local = name.startswith(("/", ".", "~")) or name.endswith(".json")
    return name not in BUILT_IN_TOKENIZERS and (looks_local or os.path.exists(name))


def _download(name: str) -> Path:
    try:
        return from_hub(name, None, [*FILES, *_MODEL_FILES])
    except WorkbenchError as error:
        raise WorkbenchError(
            f"data.tokenizer {name!r} is not bytes, characters or a path, and the Hub did not give it: {error}"
        ) from error


def _settings(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}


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
    if folder:
        copy_matching(folder, target, FILES)
    settings = _settings(target / _SETTINGS)
    end_text = next((text for text, token in tokenizer.vocabulary.items() if token == end), None)
    implied = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end_text}
    if missing := {key: value for key, value in implied.items() if value and not settings.get(key)}:
        write_json(target / _SETTINGS, settings | missing)


def _byte_symbols() -> list[str]:
    """Returns how a ByteLevel tokenizer spells each byte: as itself if it is visible, or else from U+0100 on."""
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    return [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]


def write_simple_tokenizer(folder: Path, alphabet: str | None) -> None:
    """Writes a tokenizer with one token for each character of `alphabet`, or without one for each byte."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    vocabulary = {symbol: token for token, symbol in enumerate(alphabet or _byte_symbols())}
    described: dict[str, Any] = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": None if alphabet else byte_level,
        "post_processor": None,
        "decoder": {"type": "Fuse"} if alphabet else byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    write_json(folder / TOKENIZER, described)


def name_model_type(folder: Path) -> None:
    """Adds the model's `type` to an old tokenizer.json, such as GPT-2's. llama.cpp's converter needs it."""
    described = _settings(folder / TOKENIZER)
    if "merges" in described.get("model", ()) and "type" not in described["model"]:
        write_json(folder / TOKENIZER, described | {"model": {"type": "BPE"} | described["model"]})


def finish_tokenizer(folder: Path) -> dict[str, int]:
    """Gives a bare tokenizer.json its config. Returns the ids of its special tokens, as config.json names them."""
    path = folder / _SETTINGS
    if not path.exists():
        unset = dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"))
        plain = {"clean_up_tokenization_spaces": False, "model_input_names": ["input_ids", "attention_mask"]}
        write_json(path, {"tokenizer_class": "PreTrainedTokenizerFast"} | plain | unset)
    special = read_json(path)
    added = read_json(folder / TOKENIZER).get("added_tokens") or []
    known = {token["content"]: token["id"] for token in added}
    ids = {}
    for role in ("bos_token", "eos_token"):
        token = special.get(role)
        content = token.get("content") if isinstance(token, dict) else token
        if content in known:
            ids[f"{role}_id"] = known[content]
    return ids
