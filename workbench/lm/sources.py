"""Reads a run's sources as they were resolved: from files to tokens, and from those to rows."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from workbench.errors import WorkbenchError
from workbench.lm.config import LanguageConfig
from workbench.lm.data import corpus
from workbench.lm.data.batches import Excerpt, Rows, Windows, complement, marking_by
from workbench.lm.data.chat.examples import ExampleEncoder
from workbench.lm.data.chat.packing import Examples, Packs
from workbench.lm.data.config import BUILT_IN_TOKENIZERS, DataConfig
from workbench.lm.data.corpus import Corpus
from workbench.lm.data.files import key_of
from workbench.lm.data.shards import Shard, Shards
from workbench.lm.data.text import cache, encoders, tokenizer_files
from workbench.lm.record import DataFile, LanguageInputs, Source, Span


def are_shards(files: Sequence[DataFile]) -> bool:
    return any(file.kind == "tokens" for file in files)


def tokenizer_folder(folder: Path, config: LanguageConfig) -> Path | None:
    if config.model.pretrained:
        return folder / "pretrained"
    return None if config.data.tokenizer in BUILT_IN_TOKENIZERS else folder / "tokenizer"


def own_corpus(data: DataConfig, folder: Path) -> Path:
    """Returns the file of a run whose config has no path: its download, or its copy of the default corpus."""
    return corpus.download(data, folder) if data.url else folder / "corpus.txt"


@dataclasses.dataclass(frozen=True)
class RunData:
    """The data of the run in `folder`. Its tokenizer is loaded once, when it is first needed."""

    folder: Path
    config: LanguageConfig
    inputs: LanguageInputs

    @functools.cached_property
    def encoder(self) -> encoders.Encoder:
        if described := tokenizer_folder(self.folder, self.config):
            return encoders.HuggingFace(described / tokenizer_files.TOKENIZER, self.inputs.end_token)
        return encoders.Characters(self.inputs.alphabet) if self.inputs.alphabet else encoders.Bytes()

    @functools.cached_property
    def example_encoder(self) -> ExampleEncoder:
        described = tokenizer_folder(self.folder, self.config)
        return ExampleEncoder(self.encoder, described, self.inputs.end_token, self.inputs.today)

    def sources(self) -> list["SourceReader"]:
        named = self.config.data.sources().items()
        return [SourceReader(self, name, data, stored) for (name, data), stored in zip(named, self.inputs.sources)]


class SourceReader:
    """Reads `data.path`, or one source of a mixture. Nothing is read until it is asked for."""

    def __init__(self, run: RunData, name: str, data: DataConfig, stored: Source):
        self.name = name
        self.key = key_of(name)
        self.data = data
        self.stored = stored
        self.room = run.config.model.context + 1
        self._run = run

    @property
    def files(self) -> list[DataFile]:
        """The files of `path`, where they are now."""
        if self.data.path:
            return self.stored.files
        place = str(own_corpus(self.data, self._run.folder))
        return [file.model_copy(update={"path": place}) for file in self.stored.files]

    def _read(self, files: Sequence[DataFile]) -> Corpus:
        if are_shards(files):
            if changed := next((file for file in files if Path(file.path).stat().st_size != file.size), None):
                raise WorkbenchError(f"The data has changed: {changed.path} has another size. Put it back, or fork.")
            tokens = Shards([Shard(Path(file.path), np.dtype(file.dtype), file.skip, file.tokens) for file in files])
            return corpus.survey(tokens, tokens.edges)
        documents = cache.Documents(files, self.data.field)
        if self.stored.has_examples:
            return documents.examples(self._run.example_encoder)
        return documents.tokens(self._run.encoder, self.data.mask_documents)

    @functools.cached_property
    def corpora(self) -> list[Corpus]:
        """The tokens of `path`, and those of `validation_path` if it is set."""
        return [self._read(files) for files in (self.files, self.stored.held_out_files) if files]

    @functools.cached_property
    def examples(self) -> list[Examples]:
        """The examples in each of the `corpora`, or nothing for documents."""
        return [Examples.of(each.tokens) for each in self.corpora if self.stored.has_examples]

    def last_fraction(self) -> list[Span]:
        """Returns what `validation_fraction` holds out: the last tokens, or the last examples and at least one."""
        length, trained = len(self.corpora[0].tokens), 1 - self.data.validation_fraction
        if self.stored.held_out_files:
            return []
        if not self.examples:
            return [(int(length * trained), length)]
        starts = self.examples[0].starts
        if len(starts) < 2:
            raise WorkbenchError(
                f"The data has {len(starts)} example(s) with an answer to score, and needs at least two, to hold one "
                "out. An answer is a `completion`, or a message whose role is `assistant`."
            )
        return [(int(starts[max(1, min(len(starts) - 1, round(len(starts) * trained)))]), length)]

    def _mark(self, files: Sequence[DataFile]) -> Callable[[np.ndarray], np.ndarray] | None:
        """Returns `Windows.mark`. Token files show their documents only by the token that separates them."""
        if not (self.data.mask_documents and are_shards(files)):
            return None
        end = self._run.inputs.end_token if self.data.end_token is None else self.data.end_token
        if end is None:
            raise WorkbenchError(
                f"{self.key}.mask_documents needs to know which token ends a document in token files. "
                "Set data.end_token to its id, or data.tokenizer to the tokenizer that made them."
            )
        return marking_by(end, begins=self._run.encoder.opening[:1] == [end])

    def _windows(self) -> tuple[Windows, Windows]:
        stored, context = self.stored, self.room - 1
        tokens, validation = self.corpora[0].tokens, self.corpora[-1].tokens
        training = Excerpt(tokens, complement(stored.held_out, len(tokens)))
        held_out = Excerpt(validation, [(0, len(validation))] if stored.held_out_files else stored.held_out)
        if not len(tokens):
            raise WorkbenchError(f"The corpus is empty. Point {self.key}.path at some text.")
        if stored.held_out_files and len(held_out) < 2:
            raise WorkbenchError(f"{self.key}.validation_path is too short: it holds {len(held_out)} tokens.")
        if len(training) <= context or len(held_out) < 2:
            raise WorkbenchError(
                f"{self.key}.path is too short: its {len(tokens)} tokens leave {len(training)} to train on and "
                f"{len(held_out)} held out, and the context is {context}. Add text, or lower model.context."
            )
        marks = self._mark(stored.files), self._mark(stored.held_out_files or stored.files)
        return (
            Windows(training, context, (len(training) - 1) // context, marks[0]),
            Windows(held_out, context, -(-(len(held_out) - 1) // context), marks[1]),
        )

    @functools.cached_property
    def rows(self) -> tuple[Rows, Rows]:
        """The rows to train on, and those that are held out."""
        if not self.examples:
            return self._windows()
        is_held_out = self.examples[0].reaching_into(self.stored.held_out)
        held_out = self.examples[1] if self.stored.held_out_files else self.examples[0].part(is_held_out)
        return (
            Packs(self.corpora[0].tokens, self.examples[0].part(~is_held_out), self.room, self.data.too_long),
            Packs(self.corpora[-1].tokens, held_out, self.room, self.data.too_long),
        )
