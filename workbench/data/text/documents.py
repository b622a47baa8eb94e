"""Reading documents from text, JSON Lines and Parquet files, a little at a time."""

import codecs
import contextlib
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import pydantic_core

from workbench.errors import WorkbenchError

Kind = Literal["tokens", "text", "json", "parquet"]

_BLOCK = 1 << 20
_PARQUET_ROWS = 128
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # a NUL, or a byte that did not decode


class Source(NamedTuple):
    path: Path
    kind: Kind


def _plain_record(line: bytes, field: str) -> str | None:
    """Returns the text of a line that has nothing unusual about it. Nearly all are such, so this is kept short."""
    try:
        text = pydantic_core.from_json(line, cache_strings="keys")[field]
    except (ValueError, KeyError, TypeError):
        return None
    return text if isinstance(text, str) else None


class Reader:
    """One file. A text file is one document, which `blocks` yields in parts. `records` yields those of the others."""

    def __init__(self, source: Source, field: str):
        self._path = source.path
        self._kind = source.kind
        self._field = field
        self._raw: IO[bytes] | None = None

    @property
    def bytes_read(self) -> int:
        return self._raw.tell() if self._raw and not self._raw.closed else 0

    @contextlib.contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        from xopen import xopen

        try:
            with self._path.open("rb", buffering=_BLOCK) as self._raw, xopen(self._raw, "rb", threads=0) as stream:
                yield stream
        except (WorkbenchError, MemoryError):
            raise
        except Exception as error:  # each decompressor, and Arrow, has errors of its own
            raise WorkbenchError(f"Cannot read {self._path}: {error}") from None

    def blocks(self) -> Iterator[str]:
        """Yields UTF-8 text without a byte-order mark, and with every line ending as LF."""
        with (
            self._opened() as stream,
            contextlib.suppress(UnicodeDecodeError),
            io.TextIOWrapper(stream, "utf-8-sig") as text,
        ):
            while "\0" not in (block := text.read(_BLOCK)):
                if not block:
                    return
                yield block
        raise self._not_text()

    def _not_text(self) -> WorkbenchError:
        """Reads the file again, to say where it stops being text."""
        line = 1
        with self._opened() as stream, io.TextIOWrapper(stream, "utf-8", "surrogateescape") as text:
            while (block := text.read(_BLOCK)) and not _NOT_TEXT.search(block):
                line += block.count("\n")
        line += _NOT_TEXT.split(block, maxsplit=1)[0].count("\n")
        fault = "holds NUL bytes, so it is binary or UTF-16" if "\0" in block else "is not UTF-8 text"
        return WorkbenchError(f"{self._path}, line {line}, {fault}. Save it as UTF-8, or leave it out.")

    def records(self) -> Iterator[str]:
        with self._opened() as stream:
            yield from self._parquet(stream) if self._kind == "parquet" else self._json(stream)

    def _json(self, stream: IO[bytes]) -> Iterator[str]:
        is_first = True
        for number, marked in enumerate(stream, 1):
            if (text := _plain_record(marked, self._field)) is not None:
                is_first = False
                yield text
                continue
            line = marked.removeprefix(codecs.BOM_UTF8)
            if not line or line.isspace():
                continue
            if is_first and line.lstrip().startswith(b"["):
                listed = self._parse(line + stream.read(), number)
                yield from (self._text(record, "record", index) for index, record in enumerate(listed, 1))
                return
            is_first = False
            yield self._text(self._parse(line, number), "line", number)

    def _parse(self, text: bytes, line: int) -> Any:
        try:
            return pydantic_core.from_json(text.rstrip(), cache_strings="keys")
        except ValueError as error:
            where = re.fullmatch(r"(.*) at line (\d+) column (\d+)", str(error))
            fault = f"{where[1]} at column {where[3]}" if where else error
            line += int(where[2]) - 1 if where else 0
            raise WorkbenchError(
                f"{self._path}, line {line}, is not JSON: {fault}. Write one JSON object to a line, in UTF-8."
            ) from None

    def _parquet(self, stream: IO[bytes]) -> Iterator[str]:
        try:
            from pyarrow import parquet
        except ImportError:
            raise WorkbenchError(f"{self._path} needs the `parquet` extra: pip install pyarrow") from None
        table = parquet.ParquetFile(stream, buffer_size=_BLOCK, pre_buffer=False)
        if self._field not in table.schema_arrow.names:
            raise self._no_field(str(self._path), table.schema_arrow.names)
        batches = table.iter_batches(_PARQUET_ROWS, columns=[self._field], use_threads=False)
        for number, record in enumerate(itertools.chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield self._text(record, "row", number)

    def _text(self, record: Any, unit: str, number: int) -> str:
        if isinstance(record, dict) and isinstance(text := record.get(self._field), str):
            return text
        where = f"{self._path}, {unit} {number},"
        if not isinstance(record, dict):
            raise WorkbenchError(f"{where} holds {record!r:.40}, not an object with the field {self._field!r}.")
        if self._field not in record:
            raise self._no_field(where, record)
        found = "null" if record[self._field] is None else f"{record[self._field]!r:.40}"
        raise WorkbenchError(f"{where} has {found} in {self._field!r}, not text. Mend it, or set data.field.")

    def _no_field(self, where: str, fields: Iterable[str]) -> WorkbenchError:
        return WorkbenchError(f"{where} has no field {self._field!r}. Set data.field to one of {list(fields)!r:.200}.")


def starts_with_a_record(source: Source, field: str) -> bool:
    try:
        return next(Reader(source, field).records(), None) is not None
    except WorkbenchError:
        return False
