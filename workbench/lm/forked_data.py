"""Where in its data a fork goes on, and what it must keep held out.

A source goes on at its parent's next row if it has the same rows. One that shares no file with an ancestor starts at
its first. Anything between would repeat rows or validate on trained ones, and needs a fork that starts afresh.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from workbench.errors import WorkbenchError
from workbench.lm.data.batches import joined, rows_taken
from workbench.lm.record import DataFile, LanguageInputs, Source, Span

_AFRESH = "To start the data afresh, fork with fresh_data=True or --fresh-data."


class _Reading(NamedTuple):
    """An earlier source's use of a file: the source's number, and which of the file's own tokens it held out."""

    source: int
    held_out: list[Span]
    is_training: bool


def _keys(file: DataFile, field: str) -> list[tuple[str, str]]:
    """Returns by what a file is known again: by its content, or by its path if it has grown."""
    return [file.identity(field), (file.path, file.part_read(field))] if file.tokens else []


def _with_starts(files: Sequence[DataFile]) -> Iterator[tuple[DataFile, int]]:
    return zip(files, itertools.accumulate((file.tokens for file in files), initial=0))


def _has_same_tokens(old: Source, new: Source) -> bool:
    """Returns whether two sources have one stream. `mask_documents` changes only its marks, and so its fingerprint."""
    before, now = ([(file.identity(each.field), file.size, file.tokens) for file in each.files] for each in (old, new))
    return old.fingerprint == new.fingerprint or before == now


class History:
    """The sources of a fork's ancestors, the latest first. Each one's `offset` is the row that it had reached.

    Attributes:
      position: The parent's place in its mixed stream.
    """

    def __init__(self, parent: LanguageInputs, weights: Sequence[float], rows_done: int, is_afresh: bool):
        self.position = parent.offset + rows_done
        self._parent = parent
        self._weights = weights
        self._is_afresh = is_afresh
        taken = zip(parent.sources, rows_taken(weights, self.position))
        self._sources = [old.model_copy(update={"offset": old.offset + rows}) for old, rows in taken] + parent.earlier
        self._continued: list[int | None] = []
        self._by_fingerprint = {old.fingerprint: number for number, old in reversed(list(enumerate(self._sources)))}
        self._readings: dict[tuple[str, str], list[_Reading]] = collections.defaultdict(list)
        for number, old in enumerate(self._sources):
            for file, start in _with_starts(old.files):
                spans = [(max(0, first - start), min(file.tokens, last - start)) for first, last in old.held_out]
                self._note(file, old, _Reading(number, joined(spans), True))
            for file in old.held_out_files:
                self._note(file, old, _Reading(number, [(0, file.tokens)], False))

    def _note(self, file: DataFile, source: Source, reading: _Reading) -> None:
        for key in _keys(file, source.field):
            self._readings[key].append(reading)

    def _readings_of(self, file: DataFile, source: Source) -> list[_Reading]:
        return [reading for key in _keys(file, source.field) for reading in self._readings.get(key, ())]

    def _related(self, new: Source) -> list[int]:
        """Returns the numbers of the earlier sources that have had some of this one's tokens to train on."""
        numbers = {each.source for file in new.files for each in self._readings_of(file, new) if each.is_training}
        same = self._by_fingerprint.get(new.fingerprint)
        return sorted(numbers if same is None else numbers | {same})

    def _held_out(self, new: Source, related: Sequence[Source]) -> list[Span]:
        """Returns the spans that ancestors held out. The source's own are added unless it can do without them."""
        spans = [span for old in related if _has_same_tokens(old, new) for span in old.held_out]
        for file, start in _with_starts(new.files):
            for reading in self._readings_of(file, new):
                spans += [(start + first, start + min(last, file.tokens)) for first, last in reading.held_out]
        is_enough = any(new.validation_fraction <= old.validation_fraction for old in related)
        return joined(spans) if is_enough and joined(spans) else joined(spans + new.held_out)

    def _check_validation(self, key: str, new: Source) -> None:
        for file in new.held_out_files:
            readings = self._readings_of(file, new)
            is_trained = any(each.is_training and self._sources[each.source].offset for each in readings)
            if is_trained and not any(each.held_out == [(0, file.tokens)] for each in readings):
                raise WorkbenchError(f"{key}.validation_path has {file.path}, which has been trained on. {_AFRESH}")

    def go_on(self, key: str, new: Source) -> Source:
        """Returns the fork's next source with its `held_out` and its `offset`, or refuses it."""
        numbers = self._related(new)
        related = [self._sources[number] for number in numbers]
        new = new.model_copy(update={"held_out": self._held_out(new, related)})
        self._continued.append(None)
        if self._is_afresh:
            return new
        self._check_validation(key, new)
        if related and _has_same_tokens(old := related[0], new):
            if not old.files or (old.order, old.held_out) == (new.order, new.held_out):
                self._continued[-1] = numbers[0]
                return new.model_copy(update={"offset": old.offset})
            fault = "It would hold out rows that have been trained on, or cut its rows in another way."
        else:
            fault = "Its files have changed. To add files, give them a source of their own in data.mixture."
        if any(old.offset for old in related):
            raise WorkbenchError(f"The fork would repeat rows of {key}.path within an epoch. {fault} {_AFRESH}")
        return new

    def finish(self, inputs: LanguageInputs, weights: Sequence[float], rows_skipped: int) -> LanguageInputs:
        """Returns the fork's inputs, whose first step comes after `rows_skipped` rows of its own batches."""
        earlier = [old for number, old in enumerate(self._sources) if number not in set(self._continued)]
        update = {"earlier": earlier, "offset": -rows_skipped}
        if list(weights) == list(self._weights) and self._continued == list(range(len(weights))):
            starts = (old.offset for old in self._parent.sources)  # the mixed stream goes on too
            sources = [new.model_copy(update={"offset": start}) for new, start in zip(inputs.sources, starts)]
            update |= {"offset": self.position - rows_skipped, "sources": sources}
        return inputs.model_copy(update=update)
