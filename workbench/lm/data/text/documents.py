"""Reading documents from files of text and of records, a little at a time."""

import codecs
import contextlib
import csv
import io
import itertools
import re
import tarfile
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import IO, Any, Literal, NamedTuple

import pydantic_core

from workbench.errors import WorkbenchError
from workbench.lm.data.chat.messages import is_conversation
from workbench.lm.data.config import USUAL_FIELD

Kind = Literal["tokens", "text", "json", "parquet", "arrow", "csv", "tar"]

_BLOCK = 1 << 20
_PARQUET_ROWS = 128
_LONGEST_CELL = 2**31 - 1
_EXAMPLE_FIELDS = ("messages", "prompt", "completion", "tools")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # a NUL, or a byte that did not decode


class Source(NamedTuple):
    path: Path
    kind: Kind


class Record(NamedTuple):
    """A line or a row, with its file and number for an error's message."""

    fields: Any
    where: str


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Yields a file, and its content decompressed."""
    from xopen import xopen

    try:
        with path.open("rb", buffering=_BLOCK) as raw, xopen(raw, "rb", threads=0) as stream:
            yield raw, stream
    except (WorkbenchError, MemoryError):
        raise
    except Exception as error:  # each decompressor, and Arrow, has errors of its own
        raise WorkbenchError(f"Cannot read {path}: {error}") from None


def _plain_record(line: bytes, field: str) -> str | None:
    """Returns the text of a line that has nothing unusual about it. Nearly all are such, so this is kept short."""
    try:
        text = pydantic_core.from_json(line, cache_strings="keys")[field]
    except (ValueError, KeyError, TypeError):
        return None
    return text if isinstance(text, str) else None


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, so one tool's call has another's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


class Reader:
    """One file. A text file is one document, which `blocks` yields in parts. `texts` yields those of the others."""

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
        with opened(self._path) as (self._raw, stream):
            yield stream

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

    def texts(self) -> Iterator[str]:
        """Yields each record's field, and "" where that is null."""
        with self._opened() as stream:
            for record in self._json(stream, self._field) if self._kind == "json" else self._table(stream):
                yield record if isinstance(record, str) else self._text(record)

    def records(self) -> Generator[Record, None, None]:
        """Yields whole records, or of a table the columns that a document or an example can be in."""
        with self._opened() as stream:
            yield from self._json(stream, None) if self._kind == "json" else self._table(stream)

    def _numbered(self, records: Iterable[Any], unit: str) -> Iterator[Record]:
        return (Record(fields, f"{self._path}, {unit} {number},") for number, fields in enumerate(records, 1))

    def _json(self, stream: IO[bytes], field: str | None) -> Iterator[Any]:
        """Yields records. With a `field`, most come as their text alone."""
        is_first = True
        for number, marked in enumerate(stream, 1):
            if field and (text := _plain_record(marked, field)) is not None:
                is_first = False
                yield text
                continue
            line = marked.removeprefix(codecs.BOM_UTF8)
            if not line or line.isspace():
                continue
            if is_first and line.lstrip().startswith(b"["):
                yield from self._numbered(self._parse(line + stream.read(), number), "record")
                return
            is_first = False
            yield Record(self._parse(line, number), f"{self._path}, line {number},")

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

    def _table(self, stream: IO[bytes]) -> Iterator[Record]:
        if self._kind == "tar":
            return self._numbered(self._samples(stream), "sample")
        return self._numbered(self._csv(stream) if self._kind == "csv" else self._arrow(stream), "row")

    def _columns(self, names: Sequence[str]) -> list[str]:
        if self._field not in names and not (self._field == USUAL_FIELD and has_example(names)):
            raise self._no_field(str(self._path), names)
        return [name for name in names if name in (self._field, *_EXAMPLE_FIELDS)]

    def _arrow(self, stream: IO[bytes]) -> Iterator[dict[str, Any]]:
        try:
            from pyarrow import ipc, parquet
        except ImportError:
            raise WorkbenchError(f"{self._path} needs the `parquet` extra: pip install pyarrow") from None
        if self._kind == "parquet":
            table = parquet.ParquetFile(stream, buffer_size=_BLOCK, pre_buffer=False)
            columns = self._columns(table.schema_arrow.names)
            batches = table.iter_batches(_PARQUET_ROWS, columns=columns, use_threads=False)
        else:
            if stream.read(8) != b"ARROW1\0\0":  # after which Arrow's file format is its stream format
                stream.seek(0)
            table = ipc.open_stream(stream)
            columns = self._columns(table.schema.names)
            batches = (batch.select(columns) for batch in table)
        for batch in batches:
            for row in batch.to_pylist():
                yield {column: _without_nulls(value) for column, value in row.items()}

    def _csv(self, stream: IO[bytes]) -> Iterator[dict[str, Any]]:
        """The first line names the columns, and shows whether commas, tabs or semicolons separate them."""
        csv.field_size_limit(_LONGEST_CELL)
        text = io.TextIOWrapper(stream, "utf-8-sig")
        header = text.readline()
        separator = max("\t,;" if ".tsv" in self._path.suffixes else ",\t;", key=header.count)
        rows = csv.DictReader(itertools.chain([header], text), delimiter=separator, strict=True)
        names = [name.strip() for name in rows.fieldnames or ()]
        spelling = {known.lower(): known for known in (*_EXAMPLE_FIELDS, self._field) if known not in names}
        rows.fieldnames = [spelling.get(name.lower(), name) for name in names]
        self._columns(rows.fieldnames)
        for row in rows:
            if None in row:
                raise WorkbenchError(
                    f"{self._path}, line {rows.line_num}, has more cells than the first line has names. "
                    f"Put double quotes around a text with {separator!r} in it."
                )
            yield row

    def _samples(self, stream: IO[bytes]) -> Iterator[dict[str, Any]]:
        """In a WebDataset, neighbours whose names agree up to the first dot are one sample, and `.txt` is its text."""
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            members = (
                member for member in archive if member.isfile() and not PurePath(member.name).name.startswith(".")
            )
            for _, parts in itertools.groupby(members, lambda member: re.sub(r"\.[^/]*$", "", member.name)):
                sample: dict[str, Any] = {}
                for member in parts:
                    suffix = PurePath(member.name).name.partition(".")[2].lower()
                    field = USUAL_FIELD if suffix == "txt" else suffix
                    content = archive.extractfile(member)
                    assert content is not None
                    if suffix == "json":
                        sample = dict(self._parse(content.read(), 1)) | sample
                    else:
                        sample[field] = content.read().decode("utf-8-sig") if field == self._field else None
                yield sample

    def _text(self, record: Record) -> str:
        fields, where = record
        if not isinstance(fields, dict):
            raise WorkbenchError(f"{where} holds {fields!r:.40}, not an object with the field {self._field!r}.")
        if self._field not in fields:
            raise self._no_field(where, fields)
        if not isinstance(text := fields[self._field], str | None):
            raise WorkbenchError(f"{where} has {text!r:.40} in {self._field!r}, not text. Fix it, or set data.field.")
        return text or ""

    def _no_field(self, where: str, fields: Collection[str]) -> WorkbenchError:
        advice = f"Set data.field to one of {list(fields)!r:.200}."
        if "instruction" in fields and "output" in fields:
            advice = (
                "It is in Alpaca's format. Save its instruction and input as `prompt`, and its output as `completion`."
            )
        return WorkbenchError(f"{where} has no field {self._field!r}. {advice}")


def has_example(fields: Collection[str]) -> bool:
    return "messages" in fields or "prompt" in fields and "completion" in fields


def _first_fields(source: Source, field: str) -> Iterator[dict[str, Any]]:
    with contextlib.closing(Reader(source, field).records()) as records:
        yield from (fields for fields, _ in itertools.islice(records, 100) if isinstance(fields, dict))


def holds_examples(source: Source, field: str) -> bool:
    """Returns whether a file's records are conversations or prompts with completions, as opposed to documents."""
    for fields in _first_fields(source, field) if source.kind not in ("text", "tokens") else ():
        if field not in fields:
            return field == USUAL_FIELD and has_example(fields)
        if fields[field] is not None:
            return is_conversation(fields[field])
    return False


def also_holds_examples(source: Source, field: str) -> bool:
    """Returns whether documents that are read from the usual field have conversations or prompts beside them."""
    has_records = field == USUAL_FIELD and source.kind not in ("text", "tokens")
    return has_records and any(map(has_example, _first_fields(source, field)))


def starts_with_a_record(source: Source, field: str) -> bool:
    try:
        return holds_examples(source, field) or next(Reader(source, field).texts(), None) is not None
    except WorkbenchError:
        return False
