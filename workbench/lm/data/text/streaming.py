"""Documents to tokens as a stream, which can be taken up again where it stopped."""

import collections
import concurrent.futures
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from workbench.lm.data.text.documents import Reader, Source
from workbench.lm.data.text.encoders import Encoder, HuggingFace
from workbench.lm.token_marks import STARTS

# Where a long document is cut can decide its tokens, so stored runs rest on these four.
PIECE_CHARACTERS = 1 << 16
_CUT_WITHIN = 1 << 14
_CONTEXT_CHARACTERS = 32
_CUTS = [re.compile(cut) for cut in (r"(?<=\w)(?= \w)", r"(?<=\S\n)(?=\w)", r"(?<=\S)(?= \S)", r"(?<=\w)(?=[,，。])")]

BATCH_CHARACTERS = 1 << 21
_BATCH_PIECES = 1 << 14
_THREADS = 2  # so that one batch is being encoded while another is read or collected

Piece = tuple[str, str | None]  # a text, and the characters before it unless it starts a document


class Position(NamedTuple):
    """How many files are done, how many pieces of the next, and how many records those files had dropped."""

    files: int = 0
    pieces: int = 0
    dropped: int = 0


START = Position()


@dataclasses.dataclass
class Batch:
    """Pieces of documents. `before` has, by index, the characters that precede those that start none."""

    texts: list[str] = dataclasses.field(default_factory=list)
    before: dict[int, str] = dataclasses.field(default_factory=dict)
    characters: int = 0
    end: Position = START


def _find_cut(text: str, start: int) -> int:
    """Returns a place soon after `start` that tokens do not span: between words, if there are any."""
    found = (cut.search(text, start, start + _CUT_WITHIN) for cut in _CUTS)
    return next((match.start() for match in found if match), start)


def _cut(blocks: Iterable[str]) -> Iterator[Piece]:
    """Yields one document in pieces, which do not depend on how `blocks` divides it."""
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


def _record_pieces(reader: Reader, as_lines: bool) -> Iterator[Piece]:
    for text in reader.texts():
        if text and as_lines and not text.endswith("\n"):
            text += "\n"
        if len(text) <= PIECE_CHARACTERS:
            yield text, None
        else:
            yield from _cut([text])


def progress_bar(action: str, total: int, done: int = 0) -> tqdm:
    """Returns a bar over bytes, which appears only if the work takes a while."""
    return tqdm(desc=action, total=total, initial=done, unit="B", unit_scale=True, delay=2, mininterval=1)


def read_batches(
    sources: Sequence[Source], field: str, as_lines: bool, action: str, start: Position = START
) -> Iterator[Batch]:
    """Yields the documents after `start`, and shows progress. If `as_lines`, every record ends with a line break."""
    edges = [0, *itertools.accumulate(source.path.stat().st_size for source in sources)]
    batch = Batch()
    dropped = start.dropped
    with progress_bar(action, edges[-1], edges[start.files]) as bar:
        for index in range(start.files, len(sources)):
            reader = Reader(sources[index], field)
            pieces = _cut(reader.blocks()) if sources[index].kind == "text" else _record_pieces(reader, as_lines)
            done = start.pieces if index == start.files else 0
            count, dropped_before = 0, dropped
            for text, before in pieces:
                count += bool(text)
                dropped += not text
                if not text or count <= done:
                    continue
                if before is not None:
                    batch.before[len(batch.texts)] = before
                batch.texts.append(text)
                batch.characters += len(text)
                if batch.characters >= BATCH_CHARACTERS or len(batch.texts) >= _BATCH_PIECES:
                    batch.end = Position(index, count, dropped_before)
                    yield batch
                    batch = Batch()
                    bar.update(max(0, edges[index] + reader.bytes_read - bar.n))
        if batch.texts or dropped:
            batch.end = Position(len(sources), 0, dropped)
            yield batch
        bar.update(edges[-1] - bar.n)


def _encode(tokenizer: Encoder, batch: Batch, is_first: bool, marks: bool) -> tuple[np.ndarray, Position]:
    if isinstance(tokenizer, HuggingFace):
        tokens = tokenizer.encode_pieces(batch.texts, batch.before, marks) if batch.texts else np.empty(0, np.int32)
        return tokens[len(tokenizer.separator) if is_first else 0 :], batch.end
    if not marks or not batch.texts:
        return tokenizer.encode("".join(batch.texts)), batch.end
    parts = [tokenizer.encode(text).astype(np.int32) for text in batch.texts]
    for index, part in enumerate(parts):
        part[0] |= STARTS * (index not in batch.before)
    return np.concatenate(parts), batch.end


def tokenize(
    sources: Sequence[Source], field: str, tokenizer: Encoder, start: Position = START, marks: bool = False
) -> Iterator[tuple[np.ndarray, Position]]:
    """Yields the tokens after `start` in parts, each with the position that follows it.

    With `marks`, each document's first token is marked as such.
    """
    as_lines = not isinstance(tokenizer, HuggingFace)  # bytes and characters have no end token
    pending: collections.deque[concurrent.futures.Future] = collections.deque()
    with concurrent.futures.ThreadPoolExecutor(_THREADS, "tokenize") as threads:
        for number, batch in enumerate(read_batches(sources, field, as_lines, "Tokenizing", start)):
            pending.append(threads.submit(_encode, tokenizer, batch, number == 0 and start == START, marks))
            if len(pending) > _THREADS:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
