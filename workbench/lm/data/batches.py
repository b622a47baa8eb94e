"""Examples as a pure function of seed, step and row. No device count enters."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Protocol

import numpy as np

from workbench.errors import WorkbenchError
from workbench.lm.data.corpus import Tokens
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


@dataclasses.dataclass(frozen=True)
class Windows:
    """A stretch of a stream, cut into windows that overlap by one token. The last of the `count` may be short.

    Attributes:
      mark: Marks the first tokens of the documents in a window, if the stream does not.
    """

    tokens: Tokens
    start: int
    length: int
    context: int
    count: int
    mark: Callable[[np.ndarray], np.ndarray] | None = None

    def read(self, first: int, count: int) -> np.ndarray:
        return self.tokens[self.start + first : self.start + min(first + count, self.length)]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, row: int) -> np.ndarray:
        window = self.read(row * self.context, self.context + 1)
        return self.mark(window) if self.mark else window


def cut_splits(tokens: Tokens, held_out: Tokens | None, fraction: float, context: int) -> tuple[Windows, Windows]:
    """Without `held_out`, the last `fraction` of the tokens is held out."""
    split = int(len(tokens) * (1 - fraction)) if held_out is None else len(tokens)
    source, start = (tokens, split) if held_out is None else (held_out, 0)
    length = len(source) - start
    if not len(tokens):
        raise WorkbenchError("The corpus is empty. Point data.path at some text.")
    if held_out is not None and length < 2:
        raise WorkbenchError(f"data.validation_path is too short: it holds {length} tokens.")
    if split <= context or length < 2:
        raise WorkbenchError(
            f"The corpus is too short: its {len(tokens)} tokens leave {split} to train on and "
            f"{length} held out, and the context is {context}. Add text, or lower model.context."
        )
    train = Windows(tokens, 0, split, context, (split - 1) // context)
    return train, Windows(source, start, length, context, -(-(length - 1) // context))


def marking_by(end: int, begins: bool) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a `mark` for documents that end with the token `end`, or for those that it `begins`."""

    def mark(window: np.ndarray) -> np.ndarray:
        starts = window == end if begins else np.concatenate([[False], window[:-1] == end])
        return window.astype(np.int32) | STARTS * starts

    return mark


@dataclasses.dataclass(frozen=True)
class Batches:
    """Takes each of the `training` rows once in an epoch, in a shuffled order.

    A row holds `context + 1` tokens, and -1 where there is none. A row number of -1 asks for padding.
    `offset` moves every step along the stream of rows.
    """

    training: Rows
    held_out: Rows
    context: int
    batch_size: int
    seed: int
    offset: int = 0

    def _padded(self, source: Rows, numbers: list[int], shape: tuple[int, ...]) -> np.ndarray:
        rows = np.full((len(numbers), self.context + 1), -1, np.int32)
        for row, number in zip(rows, numbers):
            if number >= 0:
                found = source[number]
                row[: len(found)] = found
        return rows.reshape(*shape, self.context + 1)

    def at(self, first: int, rows: np.ndarray) -> np.ndarray:
        """Returns the rows that lie `rows` places after the `first` of the stream."""
        start, count = self.offset + first, len(self.training)
        numbers = [shuffled(start + int(row), count, self.seed) if row >= 0 else -1 for row in rows.flat]
        return self._padded(self.training, numbers, rows.shape)

    def train(self, step: int, rows: np.ndarray) -> np.ndarray:
        """Returns the given rows of the global batch of `step`, which counts from 1."""
        return self.at((step - 1) * self.batch_size, rows)

    def validation_windows(self, tokens: int | None) -> np.ndarray:
        """Returns the numbers of all held-out rows, or of evenly spaced ones that cover about `tokens` tokens."""
        count = len(self.held_out)
        wanted = count if tokens is None else min(count, -(-tokens // self.context))
        return np.arange(wanted) * count // wanted

    def validation(self, windows: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Returns the given rows of a batch made of the held-out `windows`."""
        chosen = [int(windows[row]) if 0 <= row < len(windows) else -1 for row in rows.flat]
        return self._padded(self.held_out, chosen, rows.shape)
