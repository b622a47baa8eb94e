"""A corpus as runs of format 1 read it. Their experiments rest on every detail of this, so it must not change.

A `.bin` is bare uint16 whatever it starts with, and any other file but a `.npy` is plain text. Texts are joined with
nothing between them, and tokenized as one.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from workbench.data.corpus import Tokens
from workbench.data.files import Skip, walk
from workbench.data.shards import Shard, Shards
from workbench.errors import WorkbenchError

MAX_TEXT_BYTES = 1 << 30
_TOKEN_SUFFIXES = (".npy", ".bin")
_FINGERPRINT_BLOCKS = 1024
_BLOCK_TOKENS = 1 << 18


def find_files(paths: Sequence[str | Path], skip: Skip) -> list[Path]:
    """Returns the corpus's files in order. A folder gives every file under it but hidden ones and `skip`'s."""
    files = []
    for path in (Path(name).resolve() for name in paths):
        if path.is_dir():
            files += sorted(walk(path, skip))
        elif path.is_file():
            files.append(path)
        else:
            raise WorkbenchError(f"data.path: there is no file or folder {path}.")
    return files


def is_token_file(files: Sequence[Path]) -> bool:
    """Returns whether `files` is one token file, as opposed to text."""
    tokens = [file for file in files if file.suffix in _TOKEN_SUFFIXES]
    if tokens and len(files) > 1:
        raise WorkbenchError(f"data.path: {tokens[0]} is a token file, which must be the only file. Name it alone.")
    return bool(tokens)


def read_text(files: Sequence[Path]) -> str:
    """Joins UTF-8 files, without byte-order marks and with every line ending as LF."""
    if sum(file.stat().st_size for file in files) > MAX_TEXT_BYTES:
        raise WorkbenchError("data.path holds more than 1 GiB of text. Tokenize it into a .npy or .bin token file.")
    texts = []
    for file in files:
        try:
            texts.append(file.read_text("utf-8-sig"))
        except UnicodeDecodeError as error:
            raise WorkbenchError(f"{file} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
        if "\0" in texts[-1]:
            raise WorkbenchError(f"{file} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8.")
    return "".join(texts)


def map_tokens(file: Path) -> Shards:
    """Opens a `.npy` of integers, or a `.bin` of little-endian uint16 as nanoGPT writes it."""
    try:
        tokens = np.load(file, mmap_mode="r") if file.suffix == ".npy" else np.memmap(file, "<u2", "r")
    except (ValueError, EOFError) as error:
        raise WorkbenchError(f"{file} is not a token file: {error}") from None
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise WorkbenchError(f"{file} must hold a 1-D array of integers, not {tokens.dtype}{list(tokens.shape)}.")
    return Shards([Shard(file, tokens.dtype, tokens.offset, len(tokens))])


def fingerprint(tokens: Tokens) -> str:
    """Hashes the length and the tokens: all of them up to 2²⁸, and evenly spaced blocks of a longer corpus."""
    digest = hashlib.sha256(str(len(tokens)).encode())
    for start in range(0, len(tokens), max(_BLOCK_TOKENS, len(tokens) // _FINGERPRINT_BLOCKS)):
        digest.update(tokens[start : start + _BLOCK_TOKENS].astype("<u4").tobytes())
    return digest.hexdigest()
