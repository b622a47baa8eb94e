"""Token files, read in place as one long array."""

import bisect
import functools
import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from workbench.errors import WorkbenchError
from workbench.lm.token_marks import ID

_HEADER_BYTES = 1024  # llm.c's 256 int32: a magic number, a version, the count of tokens, and zeros
_HEADER_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_MEGATRON = b"MMIDIDX\0\0"
_MEGATRON_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_SNIFFED_BYTES = 1 << 14
_OPEN_FILES = 128
_MAX_IDS = 2**31  # batches are int32


class Shard(NamedTuple):
    path: Path
    dtype: np.dtype
    offset: int  # in bytes
    length: int  # in tokens


def _describe_npy(path: Path) -> Shard:
    array = np.lib.format.open_memmap(path, "r")
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise WorkbenchError(f"{path} must hold a 1-D array of integers, not {array.dtype}{list(array.shape)}.")
    return Shard(path, array.dtype, array.offset, len(array))


def _looks_wider_than_uint16(start: bytes) -> bool:
    """Read as uint16, wider ids give a real id and then a tiny one, over and over."""
    low, high = np.frombuffer(start, "<u2", len(start) // 4 * 2).reshape(-1, 2).T
    return bool(np.count_nonzero(low) >= 16 and high.max() < 16 and int(low.max()) > 16 * int(high.max()))


def _describe(path: Path, dtype: str | None) -> Shard:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(_SNIFFED_BYTES)
    magic, _, count = map(int, np.frombuffer(start[:12].ljust(12, b"\0"), "<u4"))
    if magic in _HEADER_DTYPES and not any(start[12:_HEADER_BYTES]):
        shard = Shard(path, np.dtype(_HEADER_DTYPES[magic]), _HEADER_BYTES, count)
        if size != (expected := _HEADER_BYTES + count * shard.dtype.itemsize):
            raise WorkbenchError(
                f"{path} has {size:,} bytes, but its header promises {count:,} tokens, which make {expected:,}. "
                "Write or download it again."
            )
        return shard
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return _describe_npy(path)
    if dtype is None and path.suffix.lower() == ".npy":
        raise WorkbenchError(f"{path} has no NumPy header. If it holds bare tokens, as OLMo's do, set data.dtype.")
    if magic // 10_000 == 2024 and size >= _HEADER_BYTES and not any(start[128:_HEADER_BYTES]):
        raise WorkbenchError(f"{path} has an llm.c header with the number {magic}, which is not that of a token file.")
    if dtype is None and _looks_wider_than_uint16(start):
        raise WorkbenchError(
            f"{path} has no header, and its tokens look wider than uint16. Set data.dtype to their type, "
            "such as uint32."
        )
    bare = np.dtype(dtype or "uint16").newbyteorder("<")
    if size % bare.itemsize:
        raise WorkbenchError(
            f"{path} has {size:,} bytes, which is not a whole number of {bare.name} tokens. Check data.dtype, "
            "and that the file is complete."
        )
    return Shard(path, bare, 0, size // bare.itemsize)


def _indexed_dtype(path: Path, dtype: str | None) -> str | None:
    """Returns the type that a Megatron index beside the file gives, or else `dtype`."""
    index = path.with_suffix(".idx")
    if not index.is_file():
        return dtype
    with index.open("rb") as file:
        header = file.read(len(_MEGATRON) + 9)  # then a version of eight bytes, and the type
    if not header.startswith(_MEGATRON):
        return dtype
    if (found := _MEGATRON_DTYPES.get(header[-1])) is None or dtype not in (None, found):
        given = f", and data.dtype is {dtype}. Unset that" if found else ""
        raise WorkbenchError(f"{index} says that the tokens are {found or 'no integers'}{given}")
    return found


def describe(path: Path, dtype: str | None) -> Shard:
    """Returns where a `.npy` or a `.bin` keeps its tokens. `dtype` is for one with no header and no index."""
    try:
        return _describe(path, _indexed_dtype(path, dtype))
    except (ValueError, EOFError, OSError) as error:
        raise WorkbenchError(f"{path} cannot be read as a token file: {error}") from None


class _Stamp(NamedTuple):
    """A file's times. A program can set the first. It cannot set the second, which a chmod or a link changes too."""

    written: int
    changed: int


class _Descriptor:
    """Keeps a file open for as long as someone reads it."""

    def __init__(self, path: Path):
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


@functools.lru_cache(_OPEN_FILES)
def _open_shared(reader: object, path: Path) -> _Descriptor:
    """Opens a file for one `reader`. All readers together keep only a few open."""
    return _Descriptor(path)


class Shards:
    """Slices of token files laid end to end. A slice that holds an id outside `vocabulary` is refused.

    Only a few files are open at once, and nothing stays in memory, so neither their number nor their size is limited.
    A file that is written to after its first read is refused too.

    Attributes:
      is_unchanged: Reads all the tokens again, if that is quick. With it, a file that was only touched passes.
    """

    def __init__(self, shards: Sequence[Shard], is_marked: bool = False, stays_open: bool = False):
        """A file that `stays_open` can be read on after it has been deleted."""
        self._is_marked = is_marked
        self.vocabulary = _MAX_IDS
        self.is_unchanged: Callable[[], bool] | None = None
        self.edges = [0, *itertools.accumulate(shard.length for shard in shards)]
        self._shards = shards
        self._open = functools.cache(_Descriptor) if stays_open else functools.partial(_open_shared, object())
        self._stamps: dict[Path, _Stamp] = {}

    def __len__(self) -> int:
        return self.edges[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        parts = [np.empty(0, np.int32)]
        while start < stop:
            index = bisect.bisect_right(self.edges, start) - 1
            count = min(stop, self.edges[index + 1]) - start
            parts.append(self._read(self._shards[index], start - self.edges[index], count))
            start += count
        return np.concatenate(parts, dtype=np.int32, casting="unsafe")

    def _check_unchanged(self, path: Path, now: _Stamp) -> None:
        first = self._stamps.setdefault(path, now)
        if now == first:
            return
        if self.is_unchanged:
            self._stamps.clear()
            if self.is_unchanged():
                return
            self._stamps[path] = first
        elif now.written == first.written:
            return
        raise WorkbenchError(f"{path} has been written to since it was opened. Put it back, and resume.")

    def _read(self, shard: Shard, start: int, count: int) -> np.ndarray:
        width = shard.dtype.itemsize
        try:
            file = self._open(shard.path)
            content = os.pread(file.number, count * width, shard.offset + start * width)
            status = os.fstat(file.number)
        except OSError as error:
            raise WorkbenchError(f"Cannot read {shard.path}: {error.strerror}.") from None
        if len(content) < count * width:
            raise WorkbenchError(f"{shard.path} has been cut short since it was opened. Put it back.")
        self._check_unchanged(shard.path, _Stamp(status.st_mtime_ns, status.st_ctime_ns))
        tokens = np.frombuffer(content, shard.dtype)
        if tokens.min() < 0:
            raise WorkbenchError(
                f"{shard.path} holds negative token ids, as at token {start + int(tokens.argmin()):,}."
            )
        if int((tokens & ID if self._is_marked else tokens).max()) >= self.vocabulary:
            limit = "Check data.dtype" if self.vocabulary == _MAX_IDS else f"model.vocab_size is {self.vocabulary}"
            raise WorkbenchError(
                f"{shard.path} holds the id {tokens.max()} at token {start + int(tokens.argmax()):,}, which is too "
                f"large. {limit}."
            )
        return tokens
