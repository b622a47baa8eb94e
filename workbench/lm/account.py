"""The account of a run's data: how much of each file is trained on, held out or left out, and why."""

import collections
import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.errors import WorkbenchError
from workbench.lm.data.batches import Windows, complement
from workbench.lm.data.chat.packing import Examples
from workbench.lm.data.corpus import INDEX, Corpus, Remark
from workbench.lm.data.files import NOT_TAKEN_FOR_DATA, LeftOut, SourceFiles
from workbench.lm.data.text.documents import Reader
from workbench.lm.record import DataFile, Span
from workbench.lm.sources import SourceReader
from workbench.runs.record import DataUse

MOST_GUESSED = 1 / 20  # of a source's data may be left out without a setting that says so
_RECORDS_AT_ONCE = 1 << 20
_NAME_THEM = "Name the files to train on in {key}.path, with globs such as '*{suffix}'."


class Use(NamedTuple):
    """What becomes of some data. If the workbench's own guess has decided that, `advice` says what else could."""

    use: Any
    reason: str = ""
    advice: str = ""


class _Row(NamedTuple):
    file: str
    use: Use
    records: int
    bytes: int


def _index(corpus: Corpus, files: Sequence[DataFile]) -> np.ndarray:
    """Returns a corpus's index. Each token file is one row in it."""
    if corpus.index:
        return corpus.index()
    index = np.zeros(len(files), INDEX)
    index["start"] = np.cumsum([0, *(file.tokens for file in files[:-1])])
    index["file"] = np.arange(len(files))
    return index


def with_token_counts(corpus: Corpus, files: Sequence[DataFile]) -> list[DataFile]:
    """Returns the files of a corpus with their `tokens` filled in."""
    index = _index(corpus, files)
    firsts = np.searchsorted(index["file"], np.arange(len(files) + 1, dtype=np.int32)).tolist()
    length = len(corpus.tokens)
    edges = [min(int(index["start"][first]), length) if first < len(index) else length for first in firsts]
    return [file.model_copy(update={"tokens": count}) for file, count in zip(files, np.diff(edges).tolist())]


def _tokens_within(spans: Sequence[Span], starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Returns how many tokens from each start to its end lie in the sorted spans."""
    edges = np.array(spans, float).reshape(-1)
    before = np.cumsum(np.diff(edges, prepend=0) * (np.arange(len(edges)) % 2))
    return np.interp(ends, edges, before) - np.interp(starts, edges, before) if spans else np.zeros(len(starts))


def _regions(source: SourceReader, is_weighted: bool) -> dict[Use, list[Span]]:
    """Returns the uses of the tokens of a source's `path`."""
    corpus, held_out, training = source.corpora[0], source.stored.held_out, source.rows[0]
    unused: list[Span] = []
    if isinstance(training, Windows):
        unused = list(training.tokens.spans_of(training.count * training.context + 1, len(training.tokens)))
    if unused and corpus.index:  # a record that is trained on in part counts as trained on
        starts = corpus.index()["start"]
        first = int(starts[at]) if (at := np.searchsorted(starts, unused[0][0])) < len(starts) else len(corpus.tokens)
        unused = [(max(start, first), stop) for start, stop in unused if stop > first]
    kept_apart = Use("left out", "A run that this one was forked from held it out.")
    return {
        Use("trained") if is_weighted else Use("left out", "Its source has a weight of 0."): complement(
            sorted(held_out + unused), len(corpus.tokens)
        ),
        kept_apart if source.stored.held_out_files else Use("held out", "validation_fraction holds it out."): held_out,
        Use("left out", "The last tokens do not fill a row."): unused,
    }


class _Tally:
    """Adds up, for each file and use, the records and their shares. A record counts where most of it goes."""

    def __init__(self, source: SourceReader, corpus: Corpus, examples: Examples | None, regions: dict[Use, list[Span]]):
        self.by_file: dict[int, dict[Use, np.ndarray]] = collections.defaultdict(dict)
        self._corpus = corpus
        self._regions = regions
        self._examples = examples
        if examples:
            self._kept = np.append(examples.kept_lengths(source.room, source.data.too_long) / examples.lengths, 1)
            advice = "" if source.data.too_long else "Raise model.context, or set data.too_long to cut or drop."
            self._too_long = Use("left out", "It does not fit in a row of model.context.", advice)

    def _add(self, use: Use, files: np.ndarray, records: Any, shares: Any) -> None:
        numbers, groups = np.unique(files, return_inverse=True)
        sums = [np.bincount(groups, np.broadcast_to(each, files.shape), len(numbers)) for each in (records, shares)]
        for number, amounts in zip(numbers.tolist(), np.transpose(sums)):
            if amounts.any() or not np.any(shares) and np.isscalar(shares):
                self.by_file[number][use] = self.by_file[number].get(use, 0) + amounts

    def _add_remark(self, remark: Remark, rows: np.ndarray) -> None:
        if remark.dropped:
            self._add(Use("left out", remark.dropped, remark.advice), rows["file"], 1, 1)
        if remark.lost:
            self._add(Use("left out", remark.lost, remark.advice), rows["file"], 0, rows["lost"])
        for note in remark.notes:
            self._add(Use("left out", note), rows["file"], 0, 0)

    def add_records(self, rows: np.ndarray, ends: np.ndarray) -> None:
        by_remark = rows[np.argsort(rows["remark"], kind="stable")]
        numbers, firsts = np.unique(by_remark["remark"], return_index=True)
        for number, own in zip(numbers.tolist(), np.split(by_remark, firsts[1:])):
            self._add_remark(self._corpus.remarks[number], own)
        is_read = np.array([not remark.dropped for remark in self._corpus.remarks])[rows["remark"]]
        rows, ends = rows[is_read], ends[is_read]
        starts = np.minimum(rows["start"], len(self._corpus.tokens) - 1)
        ends = np.maximum(ends, starts + 1)
        remaining = 1 - rows["lost"].astype(float)
        kept = self._kept[np.searchsorted(self._examples.starts, starts)] if self._examples else np.ones(len(rows))
        if self._examples:
            self._add(self._too_long, rows["file"], kept == 0, remaining * (1 - kept))
        shares = np.array([_tokens_within(spans, starts, ends) for spans in self._regions.values()]) / (ends - starts)
        largest = shares.argmax(0)
        for at, use in enumerate(self._regions):
            self._add(use, rows["file"], (largest == at) & (kept > 0), shares[at] * remaining * kept)

    def add_token_files(self, rows: np.ndarray, ends: np.ndarray) -> None:
        for use, spans in self._regions.items():
            tokens = _tokens_within(spans, rows["start"], ends)
            self._add(use, rows["file"], tokens, tokens)

    def rows(self, files: Sequence[DataFile], readings: Mapping[str, int], turn: collections.Counter) -> Iterator[_Row]:
        """Yields the files' rows. A file that is read several times, as by two fields, shares its bytes out."""
        index = _index(self._corpus, files)
        for first in range(0, len(index), _RECORDS_AT_ONCE):
            rows = np.array(index[first : first + _RECORDS_AT_ONCE])
            ends = np.append(index["start"][first + 1 : first + len(rows) + 1], len(self._corpus.tokens))[: len(rows)]
            (self.add_records if self._corpus.index else self.add_token_files)(rows, ends)
        order = ["trained", "held out", "left out"]
        for number, file in enumerate(files):
            size = (file.size + turn[file.path]) // readings[file.path]
            turn[file.path] += 1
            amounts = self.by_file[number] or {Use("left out", "It is empty."): np.array([0, 1])}
            uses = sorted(amounts, key=lambda use: order.index(use.use))
            shares = np.cumsum([0, *(amounts[use][1] for use in uses)])
            sizes = np.diff(np.round(shares / shares[-1] * size)).astype(int).tolist()
            yield from (_Row(file.path, use, round(amounts[use][0]), own) for use, own in zip(uses, sizes))


def _left_out(source: SourceReader, each: LeftOut) -> _Row:
    file = each.file
    records = 0 if file is None else file.tokens if file.kind == "tokens" else 1
    if file and file.has_fields:
        with contextlib.suppress(WorkbenchError):
            records = sum(1 for _ in Reader(file, source.data.field).records())
    inside = (os.path.join(folder, name) for folder, _, names in os.walk(each.path) for name in names)
    size = 0
    for path in inside if each.path.is_dir() else [each.path]:
        with contextlib.suppress(OSError):  # a run's files come and go
            size += os.stat(path).st_size
    advice = _NAME_THEM.format(key=source.key, suffix=each.path.suffix) if each.reason == NOT_TAKEN_FOR_DATA else ""
    return _Row(str(each.path), Use("left out", each.reason, advice), records, size)


def _check_guesses(source: SourceReader, rows: Sequence[_Row]) -> None:
    """Refuses a source of which the workbench's own guesses leave out too much."""
    guessed: collections.Counter[Use] = collections.Counter()
    for row in (row for row in rows if row.use.advice):
        guessed[row.use] += row.bytes
    read = {file.path for file in source.stored.files + source.stored.held_out_files}
    total = sum(row.bytes for row in rows if row.file in read or row.use.advice)
    if guessed.total() > MOST_GUESSED * total:
        ((use, _),) = guessed.most_common(1)
        example = next(row.file for row in rows if row.use == use)
        raise WorkbenchError(
            f"{source.key}: {guessed.total() / total:.0%} of the data would be left out, which is over a twentieth. "
            f"For example, {example}: {use.reason} {use.advice}"
        )


def check_files(source: SourceReader, found: SourceFiles) -> None:
    """Refuses a source for the files that it would leave out, before any time goes into tokenizing."""
    guesses = [_left_out(source, each) for each in found.left_out if each.reason == NOT_TAKEN_FOR_DATA]
    read = source.stored.files + source.stored.held_out_files
    _check_guesses(source, [*guesses, *(_Row(file.path, Use("trained"), 0, file.size) for file in read)])


def check_lengths(source: SourceReader) -> None:
    """Refuses examples of which too many are longer than a row, unless `data.too_long` says what to do."""
    if source.data.too_long or not source.examples:
        return
    lengths = np.concatenate([examples.lengths for examples in source.examples])
    excess = np.maximum(lengths - source.room, 0)
    if np.count_nonzero(excess) > MOST_GUESSED * len(lengths) or excess.sum() > MOST_GUESSED * lengths.sum():
        raise WorkbenchError(
            f"{source.key}: {np.count_nonzero(excess):,} of {len(lengths):,} examples are longer than a row, by "
            f"{excess.sum() / lengths.sum():.0%} of all tokens. Set model.context={lengths.max() - 1} to hold them "
            "all, or set data.too_long to cut or drop."
        )


def take_account(
    sources: Sequence[SourceReader], found: Mapping[str, SourceFiles], weights: Sequence[float], checks: bool
) -> list[DataUse]:
    """Returns the rows of `run.data()`. If it `checks`, it refuses data of which too much is left out by a guess."""
    readings = collections.Counter(
        file.path for source in sources for file in source.stored.files + source.stored.held_out_files
    )
    turn: collections.Counter[str] = collections.Counter()
    account = []
    for source, weight in zip(sources, weights):
        rows: list[_Row] = []
        whole = {Use("held out", "validation_path names it."): [(0, len(source.corpora[-1].tokens))]}
        parts = (source.stored.files, _regions(source, weight > 0)), (source.stored.held_out_files, whole)
        for number, (corpus, (files, regions)) in enumerate(zip(source.corpora, parts)):
            examples = source.examples[number] if source.examples else None
            rows += _Tally(source, corpus, examples, regions).rows(files, readings, turn)
        rows += [_left_out(source, each) for each in found[source.name].left_out]
        if checks:
            _check_guesses(source, rows)
        account += [
            DataUse(source=source.name, file=file, use=use.use, reason=use.reason, records=records, bytes=size)
            for file, use, records, size in rows
        ]
    return account
