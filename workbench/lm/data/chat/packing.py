"""Packs whole examples into rows. It depends on nothing but their lengths, so every process finds the same rows."""

import bisect
import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.errors import WorkbenchError
from workbench.lm.data.corpus import Tokens, blocks
from workbench.lm.record import Span
from workbench.lm.token_marks import STARTS, UNSCORED


class Examples(NamedTuple):
    """Where each example starts in a stream of marked tokens, its length, and how many tokens precede a scored one."""

    starts: np.ndarray
    lengths: np.ndarray
    prompts: np.ndarray

    @classmethod
    def of(cls, tokens: Tokens) -> "Examples":
        starts, answers = [np.empty(0, int)], [np.empty(0, int)]
        done = 0
        for block in blocks(tokens):
            starts.append(done + np.flatnonzero(block & STARTS))
            answers.append(done + np.flatnonzero(np.diff(block & UNSCORED, prepend=UNSCORED) < 0))
            done += len(block)
        first, scored = np.concatenate(starts), np.concatenate(answers)
        return cls(first, np.diff(first, append=done), scored[np.searchsorted(scored, first)] - first)

    def part(self, chosen: np.ndarray) -> "Examples":
        return Examples(*(column[chosen] for column in self))

    def reaching_into(self, spans: Sequence[Span]) -> np.ndarray:
        """Returns whether each example has a token in one of the sorted spans."""
        starts, stops = np.array(spans, int).reshape(-1, 2).T
        return np.searchsorted(starts, self.starts + self.lengths) > np.searchsorted(stops, self.starts, "right")

    def kept_lengths(self, room: int, too_long: str | None) -> np.ndarray:
        """Returns how many of each example's tokens go into a row. One that is cut must keep a scored token."""
        is_kept = (self.lengths <= room) | (self.prompts < room) & (too_long != "drop")
        return np.minimum(self.lengths, room) * is_kept


def best_fit(lengths: np.ndarray, room: int) -> np.ndarray:
    """Returns each example's row. The longest go first, each into the fullest row that has room for it."""
    rows = np.empty(len(lengths), int)
    rows_by_gap: dict[int, list[int]] = collections.defaultdict(list)
    gaps: list[int] = []  # sorted, each once
    count = 0
    for example in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[example])
        at = bisect.bisect_left(gaps, length)
        if at == len(gaps):
            row, gap = count, room
            count += 1
        else:
            gap = gaps[at]
            row = rows_by_gap[gap].pop()
            if not rows_by_gap[gap]:
                del gaps[at]
        rows[example] = row
        if not rows_by_gap[gap - length]:
            bisect.insort(gaps, gap - length)
        rows_by_gap[gap - length].append(row)
    return rows


class Packs:
    """Rows of at most `room` tokens. An example that is longer is cut or dropped, as `too_long` says."""

    def __init__(self, tokens: Tokens, examples: Examples, room: int, too_long: str | None):
        kept = examples.part(examples.kept_lengths(room, too_long) > 0)
        if not len(kept.starts):
            raise WorkbenchError(
                f"None of {len(examples.starts):,} examples has a scored token within a row of {room - 1:,}. "
                "Raise model.context, or add examples."
            )
        lengths = np.minimum(kept.lengths, room)
        rows = best_fit(lengths, room)
        by_row = np.argsort(rows, kind="stable")
        self._tokens = tokens
        self._spans = np.stack([kept.starts, kept.starts + lengths], axis=1)[by_row]
        self._edges = np.concatenate([[0], np.cumsum(np.bincount(rows))])

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        spans = self._spans[self._edges[row] : self._edges[row + 1]]
        return np.concatenate([self._tokens[start:end] for start, end in spans.tolist()])
