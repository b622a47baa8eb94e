"""The library `tokenizers` on both sides of its version 1.0, which changed its interface and its file format.

`transformers` 5 needs the older one. It can then still use files of the newer format, which are rewritten for it.
"""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def _is_old() -> bool:
    import tokenizers

    return tokenizers.__version__.startswith("0.")


def load(description: str) -> Any:
    """Returns the tokenizer of a `tokenizer.json`. It neither pads nor truncates, since a corpus is one long text."""
    from tokenizers import Tokenizer

    if not _is_old():
        described: Any = Tokenizer.from_str(description)
        described.padding = described.truncation = None
        return described.compile()
    is_new_format = json.loads(description).get("version") == "2.0"
    tokenizer: Any = Tokenizer.from_str(in_old_format(description) if is_new_format else description)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def added_ids(tokenizer: Any) -> set[int]:
    return set(tokenizer.get_added_tokens_decoder() if _is_old() else tokenizer.added_tokens)


def encode_batch(tokenizer: Any, texts: list[str]) -> Iterator[np.ndarray]:
    """Returns the ids of each text, without special tokens. Copy each before taking the next."""
    if _is_old():
        return (np.array(each.ids) for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False))
    return (np.from_dlpack(each.ids_dlpack) for each in tokenizer.encode_batch(texts, add_special_tokens=False))


def _old_part(part: dict[str, Any]) -> dict[str, Any]:
    if isinstance(part.get("Regex"), dict):
        return {"Regex": part["Regex"]["pattern"]}
    if part.get("type") == "Split":
        return {"behavior": "Isolated", "invert": False} | part
    if part.get("type") == "TemplateProcessing":
        return _old_template(part)
    return part


def _old_template(template: dict[str, Any]) -> dict[str, Any]:
    special = {}

    def old_piece(piece: dict[str, Any]) -> dict[str, Any]:
        if "seq" in piece:
            return {"Sequence": {"id": piece["seq"], "type_id": piece["type_id"]}}
        name = str(piece["ids"])
        special[name] = {"id": name, "ids": piece["ids"], "tokens": list(map(str, piece["ids"]))}
        return {"SpecialToken": {"id": name, "type_id": piece["type_id"]}}

    pieces = {kind: list(map(old_piece, template[kind])) for kind in ("single", "pair")}
    return template | pieces | {"special_tokens": special}


def _old_steps(marking: dict[str, Any] | None, pre_tokenizer: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The new format marks spaces in a step apart, and then splits at the marks. The old one did both in one."""
    steps = [pre_tokenizer] if pre_tokenizer else []
    if marking is None:
        return steps
    if marking["type"] != "Metaspace":
        raise ValueError(f"its {marking['type']} step needs a newer library: pip install 'tokenizers>=1'")
    mark = marking["replacement"]
    splits = steps == [{"type": "Split", "pattern": {"String": mark}, "behavior": "MergedWithNext", "invert": False}]
    before = [] if marking["whitespace_match"] == "only_space" else [{"type": "WhitespaceSplit"}]
    metaspace = {"type": "Metaspace", "replacement": mark, "prepend_scheme": marking["prepend"], "split": splits}
    return [*before, metaspace, *([] if splits else steps)]


def in_old_format(description: str) -> str:
    """Rewrites a `tokenizer.json` of version 2.0 as one of version 1.0."""
    described = json.loads(description, object_hook=_old_part)
    steps = _old_steps(described.pop("piece_normalizer", None), described.get("pre_tokenizer"))
    if described["model"].pop("byte_level", False):
        steps.append(_BYTES)
    described.pop("role_to_token", None)
    pre_tokenizer = {"type": "Sequence", "pretokenizers": steps} if steps else None
    return json.dumps(described | {"version": "1.0", "pre_tokenizer": pre_tokenizer})
