"""Rows and batches as a pure function of seed, step and row. No device count enters."""

import bisect
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from workbench.lm.data.corpus import Tokens
from workbench.lm.record import Span
from workbench.lm.token_marks import STARTS


def shuffled(position: int, count: int, seed: int) -> int:
    """Returns the window at `position` of a stream that visits all `count` windows once per epoch.

    The order is a Feistel permutation, so it needs no table and does not depend on NumPy's generators.
    """
    epoch, index = divmod(position, count)
    bits = (count.bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << bits)
        for stage in range(4):
            noise = hashlib.blake2b(f"{seed} {epoch} {stage} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(noise) % (1 << bits)
        if (index := left << bits | right) < count:
            return index


class Rows(Protocol):
    """Rows of at most `context + 1` tokens, by number."""

    def __len__(self) -> int: ...
    def __getitem__(self, row: int, /) -> np.ndarray: ...


class Excerpt:
    """Some spans of a stream of tokens, end to end."""

    def __init__(self, tokens: Tokens, spans: Sequence[Span]):
        self._tokens = tokens
        self._spans = spans
        self._edges = [0, *itertools.accumulate(stop - start for start, stop in spans)]

    def __len__(self) -> int:
        return self._edges[-1]

    def spans_of(self, first: int, last: int) -> Iterator[Span]:
        """Yields where in the stream the excerpt's tokens from `first` to `last` lie."""
        while first < last:
            index = bisect.bisect_right(self._edges, first) - 1
            count = min(last, self._edges[index + 1]) - first
            start = self._spans[index][0] + first - self._edges[index]
            yield start, start + count
            first += count

    def __getitem__(self, span: slice) -> np.ndarray:
        first, last, _ = span.indices(len(self))
        return np.concatenate([self._tokens[start:stop] for start, stop in self.spans_of(first, last)])


def joined(spans: Iterable[Span]) -> list[Span]:
    """Returns the same tokens as sorted spans that do not touch."""
    result: list[Span] = []
    for start, stop in sorted(span for span in spans if span[0] < span[1]):
        if result and start <= result[-1][1]:
            start, stop = result[-1][0], max(stop, result.pop()[1])
        result.append((start, stop))
    return result


def complement(spans: Sequence[Span], length: int) -> list[Span]:
    edges = [0, *itertools.chain(*spans), length]
    return joined(zip(edges[::2], edges[1::2]))


@dataclasses.dataclass(frozen=True)
class Windows:
    """Tokens that are cut into windows which overlap by one token. The last of the `count` may be short.

    Attributes:
      mark: Marks the first tokens of the documents in a window, if the tokens do not.
    """

    tokens: Excerpt
    context: int
    count: int
    mark: Callable[[np.ndarray], np.ndarray] | None = None

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, row: int) -> np.ndarray:
        window = self.tokens[row * self.context : (row + 1) * self.context + 1]
        return self.mark(window) if self.mark else window


def marking_by(end: int, begins: bool) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a `mark` for documents that end with the token `end`, or for those that it `begins`."""

    def mark(window: np.ndarray) -> np.ndarray:
        starts = window == end if begins else np.concatenate([[False], window[:-1] == end])
        return window.astype(np.int32) | STARTS * starts

    return mark


@functools.lru_cache(maxsize=4)  # each device asks for its own rows of a batch
def _stretch(weights: tuple[float, ...], first: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each source's rows before the `first`, and the source and number of `count` rows from there.

    Row j of a source with the share w is due at the time (j + ½) / w, and the stream takes the rows in order of their
    times. So over any stretch, each source's count differs from its share by at most about one row per source.
    """
    shares = np.array(weights) / sum(weights)
    margin = len(weights) + 1
    lowest = np.maximum(np.floor(shares * (first - margin)).astype(int) - 1, 0)
    highest = np.where(shares > 0, np.ceil(shares * (first + count + margin)).astype(int) + 1, 0)
    sources = np.repeat(np.arange(len(weights)), highest - lowest)
    numbers = np.concatenate([np.arange(low, high) for low, high in zip(lowest, highest)])
    order = np.argsort((numbers + 0.5) / shares[sources], kind="stable")
    passed, wanted = order[: first - lowest.sum()], order[first - lowest.sum() :][:count]
    return lowest + np.bincount(sources[passed], minlength=len(weights)), sources[wanted], numbers[wanted]


def rows_taken(weights: Sequence[float], position: int) -> list[int]:
    """Returns how many of the stream's first `position` rows come from each source."""
    return _stretch(tuple(weights), max(0, position), 0)[0].tolist()


class SourceRows(NamedTuple):
    """One source's rows. It begins at row `offset` of a stream that has each of them once in an epoch, shuffled."""

    training: Rows
    held_out: Rows
    weight: float = 1.0
    offset: int = 0


class Batches:
    """Mixes the sources' rows by their weights. `offset` moves every step along the mixed stream.

    A row holds `context + 1` tokens, and -1 where there is none. A row number of -1 asks for padding.
    """

    def __init__(self, sources: dict[str, SourceRows], context: int, batch_size: int, seed: int, offset: int = 0):
        self.sources = sources
        self.weights = tuple(source.weight for source in sources.values())
        self._in_order = list(sources.values())
        self._context = context
        self._batch_size = batch_size
        self._seed = seed
        self._offset = offset

    def _padded(self, rows: np.ndarray, count: int, read: Callable[[int], np.ndarray]) -> np.ndarray:
        batch = np.full((rows.size, self._context + 1), -1, np.int32)
        for padded, row in zip(batch, rows.reshape(-1).tolist()):
            if 0 <= row < count:
                found = read(row)
                padded[: len(found)] = found
        return batch.reshape(*rows.shape, self._context + 1)

    def train(self, step: int, rows: np.ndarray) -> np.ndarray:
        """Returns the given rows of the global batch of `step`, which counts from 1."""
        first = max(0, self._offset + (step - 1) * self._batch_size)
        _, sources, numbers = _stretch(self.weights, first, self._batch_size)

        def read(row: int) -> np.ndarray:
            source = self._in_order[sources[row]]
            return source.training[shuffled(source.offset + int(numbers[row]), len(source.training), self._seed)]

        return self._padded(rows, self._batch_size, read)

    def held_out_rows(self, name: str, tokens: int | None = None) -> list[tuple[str, int]]:
        """Returns all of a source's held-out rows, or evenly spaced ones that cover about `tokens` tokens."""
        count = len(self.sources[name].held_out)
        wanted = count if tokens is None else min(count, -(-tokens // self._context))
        return [(name, row * count // wanted) for row in range(wanted)]

    def validation(self, chosen: Sequence[tuple[str, int]], rows: np.ndarray) -> np.ndarray:
        """Returns the given rows of a batch of the `chosen` held-out rows."""
        return self._padded(rows, len(chosen), lambda row: self.sources[chosen[row][0]].held_out[chosen[row][1]])

    def epochs(self, step: int) -> dict[str, float]:
        """Returns how often each source has been gone through after `step` steps."""
        taken = dict(zip(self.sources, rows_taken(self.weights, self._offset + step * self._batch_size)))
        return {name: (source.offset + taken[name]) / len(source.training) for name, source in self.sources.items()}
