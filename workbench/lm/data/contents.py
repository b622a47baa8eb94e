"""Tells what a file holds from its name and its first bytes, so that nothing is misread as raw text or as tokens."""

import codecs
import contextlib
import csv
import functools
import io
import re
from pathlib import Path

import pydantic_core
import xxhash

from workbench.errors import WorkbenchError
from workbench.lm.data import shards
from workbench.lm.data.config import DataConfig
from workbench.lm.data.text import documents
from workbench.lm.record import DataFile, Kind

_SNIFFED_BYTES = 1 << 16
_LEAST_TEXT_BYTES = 64
_LINES_ABOVE_A_HEADER = 20
_READ_IN_PLACE = ("tokens", "parquet", "arrow")
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "tokens": (".npy", ".bin"),
    "json": (".jsonl", ".ndjson", ".jsonlines", ".json"),
    "parquet": (".parquet", ".pq"),
    "csv": (".csv", ".tsv"),
    "arrow": (".arrow", ".feather"),
    "tar": (".tar", ".tgz"),
}
_READ: dict[bytes, Kind] = {
    rb"PAR1\x15": "parquet",
    rb"ARROW1\0\0|\xff{4}..\0\0\x10\0\0\0": "arrow",
    rb".{257}ustar(\x0000|  \0)": "tar",
    rb"\x93NUMPY": "tokens",
}
_REFUSED = {
    rb"version https://git-lfs": "a Git LFS pointer, and not the file that it stands for. Run `git lfs pull`",
    rb"/annex/objects/": "a git-annex pointer, and not the file that it stands for. Run `git annex get`",
    rb"PK\x03\x04": "a ZIP archive, as .npz, .xlsx and PyTorch's files are. Unpack or convert it",
    rb"\x80[\x04\x05]\x95|\x80\x02\x8a\x0a": "a Python pickle. Save its tokens as .npy, or its texts as JSON Lines",
    rb'.{4}\0{4}\{"|GGUF.\0\0\0|\x89HDF\r\n': "a safetensors, GGUF or HDF5 file. Save its tokens as .npy",
    rb"%PDF-\d": "a PDF. Extract its text",
}
_COMPRESSED = re.compile(rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|BZh\d1AY&SY|\xfd7zXZ\0")
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html|\?xml)", re.IGNORECASE)
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1f]")


def has_compressed_name(path: str | Path) -> bool:
    return str(path).lower().endswith(_COMPRESSED_SUFFIXES)


def kind_by_name(path: Path) -> Kind:
    suffix = (path.with_suffix("") if has_compressed_name(path) else path).suffix.lower()
    return next((kind for kind, suffixes in _SUFFIXES.items() if suffix in suffixes), "text")


def _first_bytes(path: Path) -> tuple[bytes, bool]:
    """Returns the start of a file, decompressed, and whether it had to be."""
    with path.open("rb") as file:
        start = file.read(_SNIFFED_BYTES)
    if not _COMPRESSED.match(start):
        return start, False
    with documents.opened(path) as (_, stream):
        return stream.read(_SNIFFED_BYTES), True


def _is_text(start: bytes) -> bool:
    damaged = "\ufffd" in start.decode(errors="replace")[:-1]  # the last character may be cut short
    return len(start) >= _LEAST_TEXT_BYTES and not damaged and not _CONTROL.search(start)


def _first_objects(start: bytes) -> list[dict]:
    """Returns the first two items of a JSON list, or else the first two lines, if they are JSON objects."""
    text = start.removeprefix(codecs.BOM_UTF8).strip()
    text = re.sub(rb"\\u[dD][89a-fA-F]", rb"\\u00", text)  # this parser refuses half of a surrogate pair
    parse = functools.partial(pydantic_core.from_json, allow_partial="trailing-strings")
    with contextlib.suppress(ValueError):
        items = parse(text)[:2] if text.startswith(b"[") else list(map(parse, text.splitlines()[:2]))
        if all(isinstance(item, dict) and item for item in items):
            return items
    return []


def has_records(path: Path, field: str) -> bool:
    """Returns whether a file starts with a JSON record that can be read with `field`."""
    return any(documents.is_readable(first, field) for first in _first_objects(_first_bytes(path)[0])[:1])


def _find_header(path: Path, field: str) -> dict:
    """Returns a table's separator, and how many lines stand above its header: titles, comments or Excel's `sep=`."""
    with documents.opened(path) as (_, stream), io.TextIOWrapper(stream, "utf-8-sig") as text:
        lines = text.read(_SNIFFED_BYTES).split("\n")[:_LINES_ABOVE_A_HEADER]
    separators = "\t,;" if ".tsv" in path.name.lower() else ",\t;"
    widest: list[str] = []
    for number, line in enumerate(lines):
        separator = max(separators, key=line.count)
        names = documents.column_names(next(csv.reader([line], delimiter=separator)), field)
        if line.startswith(("# ", "sep=")):
            continue
        if documents.is_readable(names, field) and len(names) >= len(widest) + (len(widest) > 1):
            return {"skip": number, "separator": separator}
        if f"{separator} " not in line and all(names):  # prose has spaces after commas, and a title empty cells
            widest = max(widest, names, key=len)
    raise documents.no_field(str(path), widest or lines[:1], field)


def _content(path: Path, start: bytes, kind: Kind) -> str:
    """Returns `DataFile.content`. A file that may be compressed is known by its start alone."""
    digest = xxhash.xxh3_64(start)
    if kind in _READ_IN_PLACE:
        with path.open("rb") as file:
            digest.update(str(file.seek(max(0, path.stat().st_size - _SNIFFED_BYTES))).encode() + file.read())
    return digest.hexdigest()


def identify(key: str, path: Path, named: Kind, data: DataConfig) -> DataFile:
    """Returns how to read a file whose name suggests the kind `named`, or refuses it by what it is."""
    start, is_compressed = _first_bytes(path)

    def refusal(what: str) -> WorkbenchError:
        return WorkbenchError(f"{key}: {path} is {what}.")

    if what := next((what for pattern, what in _REFUSED.items() if re.match(pattern, start, re.DOTALL)), None):
        raise refusal(what)
    kind = next((kind for pattern, kind in _READ.items() if re.match(pattern, start, re.DOTALL)), named)
    if kind != "text" and _WEB_PAGE.match(start):
        raise refusal("a web page, as a failed download leaves one. Download it again")
    objects = _first_objects(start) if kind in ("text", "tokens") and path.suffix.lower() != ".json" else []
    if len(objects) == 2 or objects and data.field in objects[0]:
        kind = "json"
    if kind == "tokens" and data.dtype != "uint8" and _is_text(start):
        raise refusal("text, and not tokens. Give it the suffix .txt, or set data.dtype=uint8 to take its bytes")
    if kind in _READ_IN_PLACE and (is_compressed or has_compressed_name(path)):
        raise refusal("read in place, so it cannot be compressed. Decompress it")
    file = DataFile(path=str(path), kind=kind, size=path.stat().st_size, content=_content(path, start, kind))
    if kind == "tokens":
        shard = shards.describe(path, data.dtype)
        return file.model_copy(update={"skip": shard.offset, "dtype": shard.dtype.str, "tokens": shard.length})
    return file.model_copy(update=_find_header(path, data.field)) if kind == "csv" else file


def whole_checksum(file: DataFile) -> str:
    """Returns a hash of all of a file, decompressed."""
    digest = xxhash.xxh3_128()
    with contextlib.ExitStack() as stack:
        if file.kind in _READ_IN_PLACE:
            stream = stack.enter_context(open(file.path, "rb"))
        else:
            _, stream = stack.enter_context(documents.opened(file.path))
        while block := stream.read(_SNIFFED_BYTES):
            digest.update(block)
    return digest.hexdigest()
