"""Several sources in one stream of rows, which is a pure function of the position in it.

Row j of a source with the share w is due at the time (j + ½) / w, and the stream takes the rows in order of their
times. So over any stretch, each source's count differs from its share by at most about one row per source.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from workbench.lm.data.batches import Batches


@functools.lru_cache(maxsize=4)  # each device asks for its own rows of a batch
def _stretch(weights: tuple[float, ...], first: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each source's rows before the `first`, and the source and number of `count` rows from there."""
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


@dataclasses.dataclass(frozen=True)
class Mixture:
    """`offset` moves every step along the mixed stream. Each of the `sources` has one of its own too."""

    sources: dict[str, Batches]
    weights: tuple[float, ...]
    batch_size: int
    offset: int

    def train(self, step: int, rows: np.ndarray) -> np.ndarray:
        """As `Batches.train`. A step before a fork's own mixture began gives that mixture's first batch."""
        first = max(0, self.offset + (step - 1) * self.batch_size)
        _, sources, numbers = _stretch(self.weights, first, self.batch_size)
        own_rows = (np.where((rows >= 0) & (sources[rows] == at), numbers[rows], -1) for at in range(len(self.weights)))
        return functools.reduce(np.maximum, (source.at(0, own) for source, own in zip(self.sources.values(), own_rows)))

    def epochs(self, step: int) -> dict[str, float]:
        """Returns how often each source has been gone through after `step` steps."""
        taken = rows_taken(self.weights, self.offset + step * self.batch_size)
        return {
            name: (each.offset + rows) / len(each.training) for (name, each), rows in zip(self.sources.items(), taken)
        }
