"""Writing corpora and tokenizers for tests, and reading back what a run makes of them."""

import json
import random

import numpy as np

import workbench as wb

BOS, EOS = 256, 257
_WORDS = ["shard", "mesh", "the", "a", "café", "🙂", "step", "of", "42", "device.\n", "and,"]


def texts(count, words=40, seed=0):
    pick = random.Random(seed)
    return [" ".join(pick.choices(_WORDS, k=words)) + "\n" for _ in range(count)]


def json_lines(documents, field="text"):
    return "".join(json.dumps({field: text}) + "\n" for text in documents).encode()


def llm_c(tokens, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(tokens)
    return header.tobytes() + np.asarray(tokens, dtype).tobytes()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_tokenizer(folder, template=None, **files):
    """Writes a tokenizer with a token for each byte, BOS and EOS. `files` are JSON files by stem."""
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"<go>": BOS, "<stop>": EOS}
    described = {
        "version": "1.0",
        "added_tokens": [{"id": vocabulary[text], "content": text, **flags} for text in ("<go>", "<stop>")],
        "normalizer": None,
        "pre_tokenizer": None,
        "post_processor": None,
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "byte_fallback": True, "merges": [], "vocab": vocabulary},
    }
    if template:
        names = {BOS: "<go>", EOS: "<stop>"}
        text = {"Sequence": {"id": "A", "type_id": 0}}
        single = [text if part == "text" else {"SpecialToken": {"id": names[part], "type_id": 0}} for part in template]
        special = {name: {"id": name, "ids": [token], "tokens": [name]} for token, name in names.items()}
        pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
        described["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": pair,
            "special_tokens": special,
        }
    for stem, content in ({"tokenizer": described} | files).items():
        write(folder / f"{stem}.json", json.dumps(content))
    return folder


def create(directory, path, overrides=None, **data):
    return wb.Run.create(directory, wb.load_config("tiny", {"data": {"path": path, **data}} | (overrides or {})))


def tokens_of(run):
    """Returns all the tokens of a run's data.path, and those that it holds out."""
    from workbench.lm import inputs  # not above, since older releases write their fixtures with this file

    training, held_out, *_ = inputs.open_batches(wb.Run.open(run.directory).files.view()).sources[""]
    return training.tokens._tokens[:].tolist(), held_out.tokens[:].tolist()


def left_out(run):
    """Returns the records that a run leaves out, by reason."""
    return run.data().query("use == 'left out'").groupby("reason").records.sum().to_dict()
