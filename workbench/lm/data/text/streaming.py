"""Turns documents into tokens as a stream, which can be taken up again where it stopped."""

import collections
import concurrent.futures
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from workbench.lm.data.corpus import FRAGMENT, Remark, note_unread
from workbench.lm.data.text.documents import Reader, text_of
from workbench.lm.data.text.encoders import Encoder, HuggingFace, Piece
from workbench.lm.record import DataFile
from workbench.lm.token_marks import STARTS

# Where a long document is cut can decide its tokens, so stored runs rest on these four.
PIECE_CHARACTERS = 1 << 16
_CUT_WITHIN = 1 << 14
_CONTEXT_CHARACTERS = 32
_CUTS = [re.compile(cut) for cut in (r"(?<=\w)(?= \w)", r"(?<=\S\n)(?=\w)", r"(?<=\S)(?= \S)", r"(?<=\w)(?=[,，。])")]

BATCH_CHARACTERS = 1 << 21
_BATCH_PIECES = 1 << 14
_THREADS = 2  # so that one batch is being encoded while another is read or collected

_EMPTY = Remark(dropped="It is empty or null.")


class Position(NamedTuple):
    """How many files are done, and how many pieces or records of the next."""

    files: int = 0
    pieces: int = 0


START = Position()


class Part(NamedTuple):
    """Some tokens, the columns of `corpus.INDEX` for the records that start in them, and the position after them."""

    tokens: np.ndarray
    starts: np.ndarray
    files: Sequence[int]
    remarks: Sequence[Remark]
    lost: Sequence[float] | float
    end: Position


@dataclasses.dataclass
class Batch:
    """Pieces of documents, with the file and the remark of each piece that starts one."""

    pieces: list[Piece] = dataclasses.field(default_factory=list)
    files: list[int] = dataclasses.field(default_factory=list)
    remarks: list[Remark] = dataclasses.field(default_factory=list)
    characters: int = 0
    end: Position = START


def _find_cut(text: str, start: int) -> int:
    """Returns a place soon after `start` that tokens do not span: between words, if there are any."""
    found = (cut.search(text, start, start + _CUT_WITHIN) for cut in _CUTS)
    return next((match.start() for match in found if match), start)


def _cut(blocks: Iterable[str]) -> Iterator[tuple[str, str | None]]:
    """Yields a document's pieces, each with the characters before it. How `blocks` divides it does not matter."""
    before = None
    text = ""
    for block in blocks:
        text += block
        start = 0
        while len(text) - start > PIECE_CHARACTERS + _CUT_WITHIN:
            stop = _find_cut(text, start + PIECE_CHARACTERS)
            yield text[start:stop], before
            before = text[stop - _CONTEXT_CHARACTERS : stop]
            start = stop
        text = text[start:]
    if text:
        yield text, before


@functools.lru_cache(256)
def _remark_on(names: tuple[str, ...], field: str) -> Remark:
    return Remark(notes=note_unread(tuple(name for name in names if name != field)))


def _pieces(file: DataFile, reader: Reader, field: str, as_lines: bool) -> Iterator[tuple[str, str | None, Remark]]:
    if file.kind == "text":
        yield from ((text, before, Remark()) for text, before in _cut(reader.blocks()))
        return
    for record in reader.records():
        if (text := text_of(record, field)) and as_lines and not text.endswith("\n"):
            text += "\n"
        remark = _remark_on(tuple(record.fields), field) if text else FRAGMENT if record.is_fragment else _EMPTY
        if len(text) <= PIECE_CHARACTERS:
            yield text, None, remark
        else:
            yield from ((piece, before, remark) for piece, before in _cut([text]))


def progress_bar(action: str, total: int, done: int = 0) -> tqdm:
    """Returns a bar over bytes, which appears only if the work takes a while."""
    return tqdm(desc=action, total=total, initial=done, unit="B", unit_scale=True, delay=2, mininterval=1)


def readers(
    files: Sequence[DataFile], field: str, action: str, start: Position
) -> Iterator[tuple[int, Reader, int, Callable[[], object]]]:
    """Yields the files from `start` on: the number, a reader, how much to skip, and a function that shows progress."""
    edges = [0, *itertools.accumulate(file.size for file in files)]

    def show_progress(index: int, reader: Reader) -> None:
        bar.update(max(0, edges[index] + reader.bytes_read - bar.n))

    with progress_bar(action, edges[-1], edges[start.files]) as bar:
        for index in range(start.files, len(files)):
            reader = Reader(files[index], field)
            yield index, reader, start.pieces * (index == start.files), functools.partial(show_progress, index, reader)
        bar.update(max(0, edges[-1] - bar.n))


def read_batches(
    files: Sequence[DataFile], field: str, action: str, start: Position = START, end_text: str | None = None
) -> Iterator[Batch]:
    """Yields the documents after `start`. `end_text` spells the end token. Without one, a record ends its line."""
    batch = Batch()
    is_separated = True  # from the document before, which may have its own end token
    for index, reader, done, show_progress in readers(files, field, action, start):
        for count, (text, before, remark) in enumerate(_pieces(files[index], reader, field, end_text is None), 1):
            if count > done:
                batch.pieces.append(Piece(text, before, is_separated))
                batch.characters += len(text)
                if before is None:
                    batch.files.append(index)
                    batch.remarks.append(remark)
            if text:
                is_separated = bool(end_text) and text.rstrip().endswith(str(end_text))
                is_full = batch.characters >= BATCH_CHARACTERS or len(batch.pieces) >= _BATCH_PIECES
                if is_full:
                    batch.end = Position(index, count)
                    yield batch
                    batch = Batch()
                    show_progress()
    if batch.pieces:
        batch.end = Position(len(files), 0)
        yield batch


def _encode(tokenizer: Encoder, batch: Batch, marks: bool) -> Part:
    tokens, starts = tokenizer.encode_pieces(batch.pieces)
    if marks:
        tokens = tokens.astype(np.int32)
        is_kept = [not remark.dropped for remark in batch.remarks]
        tokens[starts[(starts < len(tokens)) & np.array(is_kept, bool)]] |= STARTS
    return Part(tokens, starts, batch.files, batch.remarks, 0.0, batch.end)


def tokenize(
    files: Sequence[DataFile], field: str, tokenizer: Encoder, start: Position = START, marks: bool = False
) -> Iterator[Part]:
    """Yields the tokens after `start` in parts. With `marks`, each document's first token is marked as such."""
    end_text = tokenizer.spell(tokenizer.separator) if isinstance(tokenizer, HuggingFace) else None
    pending: collections.deque[concurrent.futures.Future] = collections.deque()
    with concurrent.futures.ThreadPoolExecutor(_THREADS, "tokenize") as threads:
        for batch in read_batches(files, field, "Tokenizing", start, end_text):
            pending.append(threads.submit(_encode, tokenizer, batch, marks))
            if len(pending) > _THREADS:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
