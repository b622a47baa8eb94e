"""Tokenized documents, kept on disk under a hash of their content and their tokenizer.

An entry is `KEY.bin`, the tokens, and `KEY.json`, which vouches for them. Whoever holds `KEY.lock` may write them.
That lock may be local to a host, so each host has a draft of its own, with a note of how far it goes.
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
from workbench.lm.data import corpus, files
from workbench.lm.data.chat.examples import ExampleEncoder
from workbench.lm.data.corpus import Corpus
from workbench.lm.data.shards import Shard, Shards
from workbench.lm.data.text import streaming
from workbench.lm.data.text.documents import Source
from workbench.lm.data.text.encoders import Encoder, HuggingFace, alphabet_of, id_dtype
from workbench.lm.downloads import cache_folder

_VERSION = 1  # of how documents become tokens
SMALL_BYTES = 8 << 20
SAVE_SECONDS = 5.0
_SETTLED_SECONDS = 2.0  # a file that is newer could change again, and keep its times
_BLOCK_BYTES = 1 << 20
_MARKED = np.dtype("<i4")  # plain ids have no sign

Stream = Callable[[streaming.Position], Iterator[tuple[np.ndarray, streaming.Position]]]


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


def _stamps(sources: Sequence[Source]) -> list[tuple[str, str, int, int, int]]:
    """Returns what changes whenever a file does. No program can set the last of these, the inode's time."""
    try:
        stats = [source.path.stat() for source in sources]
    except OSError as error:
        raise WorkbenchError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return [(str(path), kind, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for (path, kind), s in zip(sources, stats)]


def _hash_files(sources: Sequence[Source]) -> str:
    digest = xxhash.xxh3_128()
    with streaming.progress_bar("Hashing", sum(source.path.stat().st_size for source in sources)) as bar:
        for path, kind in sources:
            try:
                with path.open("rb") as file:
                    while block := file.read(_BLOCK_BYTES):
                        digest.update(block)
                        bar.update(len(block))
                    digest.update(f"{kind} {file.tell()}".encode())
            except OSError as error:
                raise WorkbenchError(f"Cannot read {path}: {error.strerror}.") from None
    return digest.hexdigest()


class Documents:
    """Files of documents, whose tokens and alphabet are worked out once."""

    def __init__(self, sources: Sequence[Source], field: str):
        self._sources = sources
        self._field = field
        self._stamps = _stamps(sources)
        is_packed = any(kind in ("parquet", "arrow", "tar") or files.is_compressed(path) for path, kind in sources)
        self._is_small = not is_packed and sum(stamp[2] for stamp in self._stamps) <= SMALL_BYTES

    def _check_unchanged(self) -> None:
        if changed := [old[0] for old, new in zip(self._stamps, _stamps(self._sources)) if old != new]:
            raise WorkbenchError(f"{changed[0]} changed while it was being read. Try again once it is complete.")

    def _content(self) -> str:
        """Returns a hash of the files. They are not read again while their names, sizes and times stay the same."""
        key = _key("content", self._stamps)
        if content := _recall(key).get("content"):
            return content
        if any(time.time() - stamp[-1] / 1e9 < _SETTLED_SECONDS for stamp in self._stamps):
            return _hash_files(self._sources)
        with _locked(key):
            content = _recall(key).get("content") or _hash_files(self._sources)
            _note(key, content=content)
        return content

    def _read_alphabet(self) -> str:
        batches = streaming.read_batches(self._sources, self._field, True, "Finding characters")
        return alphabet_of("".join(batch.texts) for batch in batches)

    def alphabet(self) -> str:
        if self._is_small:
            return self._read_alphabet()
        key = _key("alphabet", self._content(), self._field)
        with _locked(key):
            if (alphabet := _recall(key).get("alphabet")) is None:
                alphabet = self._read_alphabet()
                self._check_unchanged()
                _note(key, alphabet=alphabet)
        return alphabet

    def tokens(self, tokenizer: Encoder, marks: bool = False) -> Corpus:
        """Returns the documents as one stream. With `marks`, each one's first token is marked."""
        stream = functools.partial(streaming.tokenize, self._sources, self._field, tokenizer)
        dtype = _MARKED if marks else id_dtype(tokenizer.size)
        stream = functools.partial(stream, marks=True) if marks else stream
        return self._kept(tokenizer, ["marked"] * marks, stream, dtype)

    def examples(self, encoder: ExampleEncoder) -> Corpus:
        """Returns conversations, or prompts with completions, as one stream of marked tokens."""
        stream = functools.partial(encoder.stream, self._sources, self._field)
        return self._kept(encoder.tokenizer, [encoder.identity], stream, _MARKED)

    def _kept(self, tokenizer: Encoder, how: list[str], stream: Stream, dtype: np.dtype) -> Corpus:
        if self._is_small and not isinstance(tokenizer, HuggingFace):  # quicker than the cache
            parts = [(np.empty(0, dtype), streaming.START), *stream(streaming.START)]
            found = corpus.survey(np.concatenate([tokens for tokens, _ in parts]), is_marked=dtype == _MARKED)
            return dataclasses.replace(found, dropped=parts[-1][1].dropped)
        key = _key("tokens", self._content(), self._field, tokenizer.identity, *how)
        if kept := _open_entry(key, dtype):
            return kept
        with _locked(key):
            return _open_entry(key, dtype) or self._write_entry(key, stream, dtype)

    def _write_entry(self, key: str, stream: Stream, dtype: np.dtype) -> Corpus:
        own_key = _key(key, socket.gethostname())
        draft = location() / f"{own_key}.partial"
        with draft.open("a+b") as file:
            position, digest = _take_up(file, _recall(own_key))
            saved_at = time.monotonic()
            for tokens, end in stream(position):
                position = end
                content = tokens.astype(dtype, copy=False).data
                file.write(content)
                digest.update(content)
                if time.monotonic() - saved_at >= SAVE_SECONDS:
                    self._check_unchanged()
                    file.flush()
                    _note(own_key, position=position, size=file.tell(), checksum=digest.hexdigest())
                    saved_at = time.monotonic()
            self._check_unchanged()
            file.flush()
            length = file.tell() // dtype.itemsize
            if length > corpus.READ_WHOLE:  # a shorter entry is checked whole whenever it is opened
                os.fsync(file.fileno())
            if not os.path.samestat(os.fstat(file.fileno()), draft.stat()):
                raise FileNotFoundError("the folder was emptied meanwhile")
        path = draft.replace(location() / f"{key}.bin")
        (location() / f"{own_key}.json").unlink(missing_ok=True)
        written = dataclasses.replace(_survey(path, dtype, length), dropped=position.dropped)
        _note(key, length=length, surveyed=written.fingerprint, checksum=digest.hexdigest(), dropped=written.dropped)
        return _with_checksum(written, digest.hexdigest())


def _take_up(file: IO[bytes], noted: dict[str, Any]) -> tuple[streaming.Position, xxhash.xxh3_128]:
    """Cuts a draft back to what was last noted of it, if it still holds that, and otherwise to nothing."""
    digest = xxhash.xxh3_128()
    file.truncate(min(noted.get("size", 0), file.seek(0, os.SEEK_END)))
    file.seek(0)
    while block := file.read(_BLOCK_BYTES):
        digest.update(block)
    if "position" in noted and digest.hexdigest() == noted.get("checksum"):
        return streaming.Position(*noted["position"]), digest
    file.seek(0)
    file.truncate()
    return streaming.START, xxhash.xxh3_128()


def _survey(path: Path, dtype: np.dtype, length: int) -> Corpus:
    is_marked = dtype == _MARKED
    return corpus.survey(Shards([Shard(path, dtype, 0, length)], is_marked), is_marked=is_marked)


def _with_checksum(surveyed: Corpus, checksum: str) -> Corpus:
    """A survey only samples a long corpus. The checksum, taken as it was written, notices any edit to a document."""
    return (
        surveyed if len(surveyed.tokens) <= corpus.READ_WHOLE else dataclasses.replace(surveyed, fingerprint=checksum)
    )


def _open_entry(key: str, dtype: np.dtype) -> Corpus | None:
    """Returns an entry's tokens, unless it is missing, unfinished or damaged."""
    noted = _recall(key)
    with contextlib.suppress(KeyError, WorkbenchError):
        found = _survey(location() / f"{key}.bin", dtype, noted["length"])
        if found.fingerprint == noted["surveyed"]:
            return _with_checksum(dataclasses.replace(found, dropped=noted.get("dropped", 0)), noted["checksum"])
    return None
