"""Tokenized documents, kept on disk under a hash of their content and their tokenizer.

An entry is `KEY.bin` with the tokens, `KEY.idx` with their records, and `KEY.json`, which vouches for both. Whoever
holds `KEY.lock` may write them. That lock may be local to a host, so each host has drafts of its own, with a note of
how far they go.
Any file here may be deleted: it is made again from the documents.
"""

import contextlib
import dataclasses
import fcntl
import functools
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from workbench.arguments import expand_home
from workbench.disk import write_atomically
from workbench.errors import WorkbenchError
from workbench.lm.data import corpus
from workbench.lm.data.chat.examples import ExampleEncoder
from workbench.lm.data.contents import has_compressed_name
from workbench.lm.data.corpus import INDEX, Corpus, Remark
from workbench.lm.data.shards import Shard, Shards
from workbench.lm.data.text import streaming
from workbench.lm.data.text.encoders import Encoder, HuggingFace, alphabet_of, id_dtype
from workbench.lm.downloads import cache_folder
from workbench.lm.record import DataFile

_VERSION = 3  # of how records become tokens
SMALL_BYTES = 8 << 20
SAVE_SECONDS = 5.0
_SETTLED_SECONDS = 2.0  # a file that is newer could change again, and keep its times
_BLOCK_BYTES = 1 << 20
_MARKED = np.dtype("<i4")  # plain ids have no sign

Stream = Callable[[streaming.Position], Iterator[streaming.Part]]


def location() -> Path:
    folder = os.environ.get("WORKBENCH_CACHE") or cache_folder()
    return expand_home(folder).resolve() / "tokens"


def _key(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([_VERSION, *parts]).encode())


def _recall(key: str) -> dict[str, Any]:
    try:
        return dict(json.loads((location() / f"{key}.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _note(key: str, **facts: Any) -> None:
    write_atomically(location() / f"{key}.json", json.dumps(facts))


@contextlib.contextmanager
def _locked(key: str) -> Iterator[None]:
    """Waits for the right to write an entry. The lock goes with its holder, however that ends."""
    try:
        location().mkdir(parents=True, exist_ok=True)
        with (location() / f"{key}.lock").open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print("Waiting for another process that is preparing the same data.", file=sys.stderr, flush=True)
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield
    except OSError as error:
        raise WorkbenchError(
            f"Cannot keep tokens in {location()}: {error}. Try again, or set WORKBENCH_CACHE to a writable folder with "
            "room for them."
        ) from None


def _stamps(files: Sequence[DataFile]) -> list[tuple[str, int, int, int]]:
    """Returns what changes whenever a file does. No program can set the last of these, the inode's time."""
    try:
        stats = [os.stat(file.path) for file in files]
    except OSError as error:
        raise WorkbenchError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return [(file.path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in zip(files, stats)]


def _hash_files(files: Sequence[DataFile]) -> str:
    digest = xxhash.xxh3_128()
    with streaming.progress_bar("Hashing", sum(file.size for file in files)) as bar:
        for file in files:
            try:
                with open(file.path, "rb") as stream:
                    while block := stream.read(_BLOCK_BYTES):
                        digest.update(block)
                        bar.update(len(block))
                    digest.update(str(stream.tell()).encode())
            except OSError as error:
                raise WorkbenchError(f"Cannot read {file.path}: {error.strerror}.") from None
    return digest.hexdigest()


def _index_of(part: streaming.Part, tokens_before: int, remarks: dict[Remark, int]) -> np.ndarray:
    """Returns a part's rows of the index, and adds its new remarks to the numbered `remarks`."""
    index = np.empty(len(part.starts), INDEX)
    index["start"] = tokens_before + part.starts
    index["file"] = part.files
    index["remark"] = [remarks.setdefault(remark, len(remarks)) for remark in part.remarks]
    index["lost"] = part.lost
    return index


def _noted_remarks(noted: dict[str, Any]) -> list[Remark]:
    remarks = (Remark(*values) for values in noted.get("remarks", []))
    return [remark._replace(notes=tuple(remark.notes)) for remark in remarks]


class _Draft:
    """A file that is being appended to, with a hash of what it holds."""

    def __init__(self, file: IO[bytes]):
        self.file = file
        self.digest = xxhash.xxh3_128()

    def take_up(self, size: int) -> None:
        """Cuts the file back to `size` at most."""
        self.digest.reset()
        self.file.truncate(min(size, self.file.seek(0, os.SEEK_END)))
        self.file.seek(0)
        while block := self.file.read(_BLOCK_BYTES):
            self.digest.update(block)

    def append(self, array: np.ndarray) -> None:
        self.file.write(content := array.view(np.uint8).data)
        self.digest.update(content)

    def state(self) -> list[Any]:
        self.file.flush()
        return [self.file.tell(), self.digest.hexdigest()]


class Documents:
    """Files of documents, whose tokens and alphabet are worked out once."""

    def __init__(self, files: Sequence[DataFile], field: str):
        self._files = files
        self._field = field
        self._stamps = _stamps(files)
        is_packed = any(file.kind in ("parquet", "arrow", "tar") or has_compressed_name(file.path) for file in files)
        self._is_small = not is_packed and sum(stamp[1] for stamp in self._stamps) <= SMALL_BYTES

    def _check_unchanged(self) -> None:
        if changed := [old[0] for old, new in zip(self._stamps, _stamps(self._files)) if old != new]:
            raise WorkbenchError(f"{changed[0]} changed while it was being read. Try again once it is complete.")

    def _checksum(self) -> str:
        """Returns a hash of the files. They are not read again while their names, sizes and times stay the same."""
        key = _key("content", self._stamps)
        if content := _recall(key).get("content"):
            return content
        if any(time.time() - stamp[-1] / 1e9 < _SETTLED_SECONDS for stamp in self._stamps):
            return _hash_files(self._files)
        with _locked(key):
            content = _recall(key).get("content") or _hash_files(self._files)
            _note(key, content=content)
        return content

    def _key(self, *how: str) -> str:
        formats = [(file.kind, file.skip, file.separator) for file in self._files]
        return _key(self._checksum(), formats, self._field, *how)

    def _read_alphabet(self) -> str:
        batches = streaming.read_batches(self._files, self._field, "Finding characters")
        return alphabet_of("".join(piece.text for piece in batch.pieces) for batch in batches)

    def alphabet(self) -> str:
        if self._is_small:
            return self._read_alphabet()
        key = self._key("alphabet")
        with _locked(key):
            if (alphabet := _recall(key).get("alphabet")) is None:
                alphabet = self._read_alphabet()
                self._check_unchanged()
                _note(key, alphabet=alphabet)
        return alphabet

    def tokens(self, tokenizer: Encoder, marks: bool = False) -> Corpus:
        """Returns the documents as one stream. With `marks`, each one's first token is marked."""
        stream = functools.partial(streaming.tokenize, self._files, self._field, tokenizer, marks=marks)
        return self._kept(tokenizer, "marked" * marks, stream, _MARKED if marks else id_dtype(tokenizer.size))

    def examples(self, encoder: ExampleEncoder) -> Corpus:
        """Returns conversations, or prompts with completions, as one stream of marked tokens."""
        stream = functools.partial(encoder.stream, self._files, self._field)
        return self._kept(encoder.tokenizer, encoder.identity, stream, _MARKED)

    def _kept(self, tokenizer: Encoder, how: str, stream: Stream, dtype: np.dtype) -> Corpus:
        if self._is_small and not isinstance(tokenizer, HuggingFace):  # quicker than the cache
            return _in_memory(stream, dtype)
        key = self._key("tokens", tokenizer.identity, how)
        if kept := _open_entry(key, dtype):
            return kept
        with _locked(key):
            return _open_entry(key, dtype) or self._write_entry(key, stream, dtype)

    def _write_entry(self, key: str, stream: Stream, dtype: np.dtype) -> Corpus:
        own_key = _key(key, socket.gethostname())
        paths = [location() / f"{own_key}.{suffix}" for suffix in ("partial", "partial-idx")]
        with paths[0].open("a+b") as token_file, paths[1].open("a+b") as index_file:
            tokens, index = drafts = _Draft(token_file), _Draft(index_file)
            noted = _take_up(drafts, _recall(own_key))
            remarks = {remark: number for number, remark in enumerate(_noted_remarks(noted))}
            saved_at = time.monotonic()
            for part in stream(streaming.Position(*noted.get("position", ()))):
                index.append(_index_of(part, token_file.tell() // dtype.itemsize, remarks))
                tokens.append(part.tokens.astype(dtype, copy=False))
                if time.monotonic() - saved_at >= SAVE_SECONDS:
                    self._check_unchanged()
                    _note(own_key, position=part.end, drafts=[each.state() for each in drafts], remarks=list(remarks))
                    saved_at = time.monotonic()
            self._check_unchanged()
            (size, checksum), (index_size, _) = tokens.state(), index.state()
            if size // dtype.itemsize > corpus.READ_WHOLE:  # a shorter entry is checked whole whenever it is opened
                os.fsync(token_file.fileno())
            os.fsync(index_file.fileno())
            if not os.path.samestat(os.fstat(token_file.fileno()), paths[0].stat()):
                raise FileNotFoundError("the folder was emptied meanwhile")
        for path, suffix in zip(paths, ("bin", "idx")):
            path.replace(location() / f"{key}.{suffix}")
        (location() / f"{own_key}.json").unlink(missing_ok=True)
        noted = {"length": size // dtype.itemsize, "checksum": checksum, "index": index_size, "remarks": list(remarks)}
        surveyed = _survey(key, dtype, noted["length"])
        _note(key, surveyed=surveyed.fingerprint, **noted)
        return _with_notes(key, surveyed, noted)


def _in_memory(stream: Stream, dtype: np.dtype) -> Corpus:
    parts = list(stream(streaming.START))
    remarks: dict[Remark, int] = {}
    offsets = np.cumsum([0, *(len(part.tokens) for part in parts)])
    index = np.concatenate([np.empty(0, INDEX), *(_index_of(*each, remarks) for each in zip(parts, offsets))])
    tokens = np.concatenate([np.empty(0, dtype), *(part.tokens for part in parts)])
    found = corpus.survey(tokens, is_marked=dtype == _MARKED)
    return dataclasses.replace(found, index=lambda: index, remarks=list(remarks))


def _take_up(drafts: Sequence[_Draft], noted: dict[str, Any]) -> dict[str, Any]:
    """Cuts drafts back to what was `noted` of them, and returns that. If they no longer hold it, they are emptied."""
    for draft, (size, _) in zip(drafts, noted.get("drafts", ())):
        draft.take_up(size)
    if noted.get("drafts") == [draft.state() for draft in drafts]:
        return noted
    for draft in drafts:
        draft.take_up(0)
    return {}


def _survey(key: str, dtype: np.dtype, length: int) -> Corpus:
    is_marked = dtype == _MARKED
    tokens = Shards([Shard(location() / f"{key}.bin", dtype, 0, length)], is_marked, stays_open=True)
    return corpus.survey(tokens, is_marked=is_marked)


def _with_notes(key: str, surveyed: Corpus, noted: dict[str, Any]) -> Corpus:
    """Adds the index. A survey only samples a long corpus, so there the checksum of all of it is the fingerprint."""
    return dataclasses.replace(
        surveyed,
        fingerprint=surveyed.fingerprint if len(surveyed.tokens) <= corpus.READ_WHOLE else noted["checksum"],
        index=lambda: np.memmap(location() / f"{key}.idx", INDEX, "r") if noted["index"] else np.empty(0, INDEX),
        remarks=_noted_remarks(noted),
    )


def _open_entry(key: str, dtype: np.dtype) -> Corpus | None:
    """Returns an entry's tokens, unless it is missing, unfinished or damaged."""
    noted = _recall(key)
    with contextlib.suppress(KeyError, OSError, WorkbenchError):
        found = _survey(key, dtype, noted["length"])
        if found.fingerprint == noted["surveyed"] and (location() / f"{key}.idx").stat().st_size == noted["index"]:
            return _with_notes(key, found, noted)
    return None
