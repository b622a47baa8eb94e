"""Reads files of text and of records, a little at a time."""

import codecs
import contextlib
import csv
import io
import itertools
import json
import re
import tarfile
from collections.abc import Collection, Generator, Iterator, Sequence
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

from workbench.errors import WorkbenchError
from workbench.lm.data.chat import messages
from workbench.lm.data.config import USUAL_FIELD
from workbench.lm.record import DataFile
from workbench.units import format_bytes

MAX_RECORD_BYTES = 1 << 28
MAX_LIST_BYTES = 1 << 30
_BLOCK = 1 << 20
_PARQUET_ROWS = 128
_AS_UTF8 = "Save it as UTF-8, or leave it out."
_JSON = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))  # pandas' missing value


class Record(NamedTuple):
    """A line, a row or a sample. `unit` says which, for an error's message.

    Attributes:
      is_fragment: Whether it is a table's row that lacks cells, as the rest of a cell with a bare line break does.
    """

    fields: Any
    path: str
    unit: str
    number: int
    is_fragment: bool = False

    @property
    def where(self) -> str:
        return f"{self.path}, {self.unit} {self.number},"


@contextlib.contextmanager
def opened(path: str | Path) -> Iterator[tuple[IO[bytes], Any]]:
    """Yields a file, and its content decompressed."""
    from xopen import xopen

    try:
        with open(path, "rb", buffering=_BLOCK) as raw, xopen(raw, "rb", threads=0) as stream:
            yield raw, stream
    except (WorkbenchError, MemoryError):
        raise
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        raise WorkbenchError(f"{path} is not UTF-8 text, at {near!r}. {_AS_UTF8}") from None
    except Exception as error:  # each decompressor, and Arrow, has errors of its own
        raise WorkbenchError(f"Cannot read {path}: {error}") from None


def is_readable(names: Collection[str], field: str) -> bool:
    """Returns whether a record with these fields is a document or an example."""
    return field in names or field == USUAL_FIELD and messages.has_example(names)


def column_names(header: Sequence[str], field: str) -> list[str]:
    """Returns a table's header, with the names that are read in their usual letter case."""
    names = [name.strip() for name in header]
    spelling = {known.lower(): known for known in (*messages.FIELDS, field) if known not in names}
    return [spelling.get(name.lower(), name) for name in names]


def no_field(where: str, names: Collection[str], field: str) -> WorkbenchError:
    return WorkbenchError(f"{where} has no field {field!r}. Set data.field to one of {list(names)!r:.200}.")


def _without_nulls(value: Any) -> Any:
    """Drops nested nulls. Arrow gives each object the keys of all others, so one tool would get another's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


class Reader:
    """Reads one file. A text file is one document, which `blocks` yields in parts. Any other has `records`."""

    def __init__(self, file: DataFile, field: str):
        self._file = file
        self._path = file.path
        self._field = field
        self._raw: IO[bytes] | None = None

    @property
    def bytes_read(self) -> int:
        return self._raw.tell() if self._raw and not self._raw.closed else 0

    def blocks(self) -> Iterator[str]:
        """Yields UTF-8 text without a byte-order mark, and with every line ending as LF."""
        with opened(self._path) as (self._raw, stream), io.TextIOWrapper(stream, "utf-8-sig") as text:
            while block := text.read(_BLOCK):
                if "\0" in block:
                    raise WorkbenchError(f"{self._path} holds NUL bytes, so it is binary or UTF-16. {_AS_UTF8}")
                yield block

    def records(self) -> Generator[Record, None, None]:
        """Yields each record. A field that cannot be part of a document or an example may be given as None."""
        formats = {"json": self._json, "csv": self._csv, "tar": self._tar, "parquet": self._arrow, "arrow": self._arrow}
        with opened(self._path) as (self._raw, stream):
            yield from formats[self._file.kind](stream)

    def _too_long(self, what: str, limit: int) -> WorkbenchError:
        return WorkbenchError(f"{self._path} has {what} of over {format_bytes(limit)}, which is the limit. Split it.")

    def _lines(self, stream: Any) -> Iterator[Any]:
        while line := stream.readline(MAX_RECORD_BYTES):
            if len(line) == MAX_RECORD_BYTES:
                raise self._too_long("a line", MAX_RECORD_BYTES)
            yield line

    def _parse(self, text: bytes, line: int) -> Any:
        try:
            return _JSON.decode(text.decode().removeprefix("\ufeff").rstrip())
        except RecursionError:
            raise WorkbenchError(f"{self._path}, line {line}, cannot be used. {messages.TOO_DEEP}") from None
        except json.JSONDecodeError as error:
            line, fault = line + error.lineno - 1, f"{error.msg} (column {error.colno})"
        except UnicodeDecodeError as error:
            line, fault = line + text.count(b"\n", 0, error.start), "it is not UTF-8"
        raise WorkbenchError(f"{self._path}, line {line}, is not JSON: {fault}. Write one JSON object to a line.")

    def _json(self, stream: Any) -> Iterator[Record]:
        if stream.peek(_BLOCK).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
            if len(text := stream.read(MAX_LIST_BYTES)) == MAX_LIST_BYTES:
                raise self._too_long("a JSON list", MAX_LIST_BYTES)
            for number, fields in enumerate(self._parse(text, 1), 1):
                yield Record(fields, self._path, "record", number)
            return
        for number, line in enumerate(self._lines(stream), 1):
            if line.removeprefix(codecs.BOM_UTF8).strip():
                yield Record(self._parse(line, number), self._path, "line", number)

    def _arrow(self, stream: IO[bytes]) -> Iterator[Record]:
        try:
            from pyarrow import ipc, parquet
        except ImportError:
            raise WorkbenchError(f"{self._path} needs the `parquet` extra: pip install pyarrow") from None
        if self._file.kind == "parquet":
            table = parquet.ParquetFile(stream, buffer_size=_BLOCK, pre_buffer=False)
            names = table.schema_arrow.names
            batches = table.iter_batches(_PARQUET_ROWS, columns=self._wanted(names), use_threads=False)
        else:
            if stream.read(8) != b"ARROW1\0\0":  # after which Arrow's file format is its stream format
                stream.seek(0)
            table = ipc.open_stream(stream)
            names = table.schema.names
            batches = (batch.select(self._wanted(names)) for batch in table)
        blank = dict.fromkeys(names)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield Record(blank | _without_nulls(row), self._path, "row", number)

    def _wanted(self, names: Sequence[str]) -> list[str]:
        if not is_readable(names, self._field):
            raise no_field(self._path, names, self._field)
        return [name for name in names if name == self._field or name in messages.FIELDS]

    def _csv(self, stream: IO[bytes]) -> Iterator[Record]:
        csv.field_size_limit(MAX_RECORD_BYTES)
        separator = self._file.separator
        lines = itertools.islice(self._lines(io.TextIOWrapper(stream, "utf-8-sig")), self._file.skip, None)
        rows = csv.reader(lines, delimiter=separator, strict=True)
        names = column_names(next(rows, ()), self._field)
        read = [self._field] if self._field in names else messages.FIELDS
        repeated = [(at, name) for at, name in enumerate(names) if name in read and name in names[at + 1 :]]
        advice = f"Put double quotes around a cell with {separator!r} or a quote in it, and double its own quotes."
        try:
            for row in filter(None, rows):
                fields = dict(itertools.zip_longest(names, row))
                is_fragment = len(row) < len(names) and any(map(str.strip, row))
                record = Record(fields, self._path, "line", self._file.skip + rows.line_num, is_fragment)
                if len(row) > len(names):
                    raise WorkbenchError(f"{record.where} has more cells than the header has names. {advice}")
                if lost := [name for at, name in repeated if any(row[at : at + 1]) and row[at] != fields[name]]:
                    raise WorkbenchError(f"{record.where} differs in several columns named {lost[0]!r}. Rename one.")
                if separator == "\t" and _could_be_several(row):
                    raise WorkbenchError(
                        f"{record.where} ends a quoted cell whose lines could also be records of their own, since "
                        "TSV files differ in what quotes mean. Save the table as CSV or JSON Lines."
                    )
                yield record
        except csv.Error as error:
            raise WorkbenchError(f"{self._path}, line {self._file.skip + rows.line_num}: {error}. {advice}") from None

    def _tar(self, stream: IO[bytes]) -> Iterator[Record]:
        """Reads a WebDataset. Neighbours whose names agree up to the first dot are a sample, and `.txt` is its text."""
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            members = (each for each in archive if each.isfile() and not PurePath(each.name).name.startswith("."))
            samples = itertools.groupby(members, lambda member: re.sub(r"\.[^/]*$", "", member.name))
            for number, (_, parts) in enumerate(samples, 1):
                sample: dict[str, Any] = {}
                for member in parts:
                    suffix = PurePath(member.name).name.partition(".")[2].lower()
                    field = USUAL_FIELD if suffix == "txt" else suffix
                    content = archive.extractfile(member)
                    assert content is not None
                    if member.size >= MAX_RECORD_BYTES and field in ("json", self._field):
                        raise self._too_long("a sample", MAX_RECORD_BYTES)
                    if suffix == "json":
                        sample = dict(self._parse(content.read(), 1)) | sample
                    else:
                        sample[field] = content.read().decode("utf-8-sig") if field == self._field else None
                yield Record(sample, self._path, "sample", number)


def _could_be_several(row: list[str]) -> bool:
    """Returns whether a row of a TSV file spans several lines, each of which has as many cells as the row."""
    lines = "\t".join(row).rstrip("\n").split("\n")
    return len(lines) > 1 and all(line.count("\t") == len(row) - 1 for line in lines if line)


def text_of(record: Record, field: str) -> str:
    """Returns a document's text, and "" where that is null."""
    fields = record.fields
    if not isinstance(fields, dict):
        raise WorkbenchError(f"{record.where} holds {fields!r:.40}, not an object with the field {field!r}.")
    if field not in fields:
        raise no_field(record.where, fields, field)
    if not isinstance(text := fields[field], str | None):
        raise WorkbenchError(f"{record.where} has {text!r:.40} in {field!r}, not text. Fix it, or set data.field.")
    if text and not messages.is_unicode(text):
        raise WorkbenchError(f"{record.where} cannot be used. {messages.NOT_UNICODE}")
    return text or ""


def holds_examples(file: DataFile, field: str) -> bool | None:
    """Returns whether a file's records are examples as opposed to documents, or None if it shows neither."""
    if file.kind in ("text", "tokens"):
        return False if file.size else None
    without_text = None  # a table that was merged from several gives each record all their fields
    with contextlib.closing(Reader(file, field).records()) as records:
        for fields in (record.fields for record in records if isinstance(record.fields, dict)):
            if field not in fields:
                return is_readable(fields, field)
            if fields[field]:
                return messages.is_conversation(fields[field])
            if is_readable([name for name in fields if fields[name]], field):
                without_text = True
    return without_text
