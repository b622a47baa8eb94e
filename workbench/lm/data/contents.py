"""What a file holds, by its first bytes, so that nothing is trained on as raw text or tokens by mistake."""

import codecs
import contextlib
import functools
import re
from collections.abc import Sequence
from pathlib import Path

import pydantic_core

from workbench.errors import WorkbenchError
from workbench.lm.data.config import USUAL_FIELD, DataConfig
from workbench.lm.data.text.documents import Kind, Source, opened

_SNIFFED_BYTES = 1 << 16
_LEAST_TEXT_BYTES = 64
_READ: dict[bytes, Kind] = {
    rb"PAR1\x15": "parquet",
    rb"ARROW1\0\0|\xff{4}..\0\0\x10\0\0\0": "arrow",
    rb".{257}ustar(\x0000|  \0)": "tar",
    rb"\x93NUMPY": "tokens",
}
_REFUSED = {
    rb"version https://git-lfs": "a Git LFS pointer, and not the file that it stands for. Run `git lfs pull`",
    rb"/annex/objects/": "a git-annex pointer, and not the file that it stands for. Run `git annex get`",
    rb"MMIDIDX\0\0": "a Megatron index. Name the .bin file beside it",
    rb"PK\x03\x04": "a ZIP archive, as .npz, .xlsx and PyTorch's files are. Unpack or convert it",
    rb"\x80[\x04\x05]\x95|\x80\x02\x8a\x0a": "a Python pickle. Save its tokens as .npy, or its texts as JSON Lines",
    rb'.{4}\0{4}\{"': "a safetensors file. Save its tokens as .npy",
    rb"GGUF.\0\0\0": "a GGUF model, and no data set",
    rb"\x89HDF\r\n": "an HDF5 file. Save its tokens as .npy",
    rb"SQLite format 3\0": "an SQLite database. Export its texts as JSON Lines or CSV",
    rb"%PDF-\d": "a PDF. Extract its text",
}
_COMPRESSED = re.compile(rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|BZh\d1AY&SY|\xfd7zXZ\0")
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html|\?xml)", re.IGNORECASE)
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1f]")


def _is_text(start: bytes) -> bool:
    """The last character may be cut short."""
    damaged = start.decode(errors="replace")[:-1].count("\ufffd")
    return len(start) >= _LEAST_TEXT_BYTES and not damaged and not _CONTROL.search(start)


def _has_json_records(start: bytes, field: str) -> bool:
    """Returns whether, of a list's items or else of the lines, the first has the field or the first two are objects."""
    text = start.removeprefix(codecs.BOM_UTF8).strip()
    parse = functools.partial(pydantic_core.from_json, allow_partial="trailing-strings")
    with contextlib.suppress(ValueError):
        records = parse(text)[:2] if text.startswith(b"[") else list(map(parse, text.splitlines()[:2]))
        are_objects = all(isinstance(record, dict) and record for record in records)
        return bool(records) and are_objects and (len(records) == 2 or field in records[0])
    return False


def _first_bytes(path: Path) -> tuple[bytes, bool]:
    """Returns them decompressed, and whether they had to be."""
    try:
        with path.open("rb") as file:
            start = file.read(_SNIFFED_BYTES)
    except OSError as error:
        raise WorkbenchError(f"Cannot read {path}: {error.strerror}.") from None
    if not _COMPRESSED.match(start):
        return start, False
    with opened(path) as (_, stream):
        return stream.read(_SNIFFED_BYTES), True


def records_among_texts(sources: list[Source], field: str) -> list[Source]:
    """Returns the `.json` files of records, if those make up most of a folder of texts. Else it returns all.

    That tells a data set with a few scripts from source code with a few JSON files.
    """
    named_json = [path for path, kind in sources if kind == "text" and path.suffix.lower() == ".json"]
    records = [Source(path, "json") for path in named_json if _has_json_records(_first_bytes(path)[0], field)]
    if not records:
        return sources
    own_bytes, all_bytes = (sum(path.stat().st_size for path, _ in each) for each in (records, sources))
    return records if 2 * own_bytes > all_bytes else sources


def identify(key: str, source: Source, data: DataConfig) -> Source:
    """Returns `source` with the kind that it really is, or refuses it by what it is. The config's `key` named it."""
    path, named = source
    start, is_compressed = _first_bytes(path)

    def refusal(what: str) -> WorkbenchError:
        return WorkbenchError(f"{key}: {path} is {what}.")

    if what := next((what for pattern, what in _REFUSED.items() if re.match(pattern, start, re.DOTALL)), None):
        raise refusal(what)
    kind = next((kind for pattern, kind in _READ.items() if re.match(pattern, start, re.DOTALL)), named)
    if kind != "text" and _WEB_PAGE.match(start):
        raise refusal("a web page, as a failed download leaves one. Download it again")
    if kind in ("text", "tokens") and path.suffix.lower() != ".json" and _has_json_records(start, data.field):
        kind = "json"
    if kind == "tokens" and data.dtype != "uint8" and _is_text(start):
        raise refusal("text, and not tokens. Give it the suffix .txt, or set data.dtype=uint8 to take its bytes")
    if kind in ("tokens", "parquet", "arrow") and is_compressed:
        raise refusal("read in place, so it cannot be compressed. Decompress it")
    return Source(path, kind)


def check_field(key: str, sources: Sequence[Source], field: str) -> None:
    """Refuses a `field` that none of the `sources` can have, since the user then takes them for something else."""
    if sources and field != USUAL_FIELD and all(source.kind in ("text", "tokens") for source in sources):
        holds = "plain text" if sources[0].kind == "text" else "tokens"
        raise WorkbenchError(
            f"{key}: data.field is {field!r}, but {sources[0].path} holds {holds}, which has no fields. "
            "Unset data.field, or name a file of records."
        )
