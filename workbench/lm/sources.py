"""Reads a run's sources: from files to tokens, and from those to rows."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.lm.config import LanguageConfig
from workbench.lm.data import contents, corpus, files, shards
from workbench.lm.data.batches import Batches, Rows, cut_splits, marking_by
from workbench.lm.data.chat.examples import ExampleEncoder
from workbench.lm.data.chat.packing import pack_splits
from workbench.lm.data.config import BUILT_IN_TOKENIZERS, DataConfig
from workbench.lm.data.corpus import Corpus
from workbench.lm.data.text import cache, documents, encoders, tokenizer_files
from workbench.lm.data.text.documents import Source
from workbench.lm.record import LanguageInputs


def _is_ours(folder: Path) -> bool:
    """A data folder may hold runs, or the cache."""
    return os.path.isfile(folder / "run.json") or (folder.name == "tokens" and folder == cache.location())


def are_shards(sources: Sequence[Source]) -> bool:
    return any(source.kind == "tokens" for source in sources)


def tokenizer_folder(folder: Path, config: LanguageConfig) -> Path | None:
    if config.model.pretrained:
        return folder / "pretrained"
    return None if config.data.tokenizer in BUILT_IN_TOKENIZERS else folder / "tokenizer"


def open_encoder(folder: Path, config: LanguageConfig, record: LanguageInputs) -> encoders.Encoder:
    if described := tokenizer_folder(folder, config):
        return encoders.HuggingFace(described / tokenizer_files.TOKENIZER, record.end_token)
    return encoders.Characters(record.alphabet) if record.alphabet else encoders.Bytes()


def example_encoder(folder: Path, config: LanguageConfig, record: LanguageInputs) -> ExampleEncoder:
    encoder, described = open_encoder(folder, config, record), tokenizer_folder(folder, config)
    return ExampleEncoder(encoder, described, record.end_token, record.today)


class DataSource:
    """`data.path`, or one source of a mixture, for the run in `folder`. Nothing is read until it is asked for."""

    def __init__(self, folder: Path, config: LanguageConfig, record: LanguageInputs, data: DataConfig, name: str):
        self.data = data
        self.key = f"data.mixture's {name}" if name else "data"
        self.neighbours: Sequence[DataSource] = ()  # the mixture's other sources
        self._folder = folder
        self._config = config
        self._record = record

    @functools.cached_property
    def held_out_files(self) -> list[Source]:
        return files.find(f"{self.key}.validation_path", self.data.validation_path, self.data, _is_ours)

    @functools.cached_property
    def training_files(self) -> list[Source]:
        data = self.data
        paths = data.path or [corpus.download(data, self._folder) if data.url else self._folder / "corpus.txt"]
        held_out = [file for source in (self, *self.neighbours) for file in source.held_out_files]
        found = files.find(f"{self.key}.path", paths, data, _is_ours, held_out)
        contents.check_field(f"{self.key}.path", found + self.held_out_files, data.field)
        return found

    @functools.cached_property
    def has_examples(self) -> bool:
        """Whether it holds conversations or prompts, as opposed to documents."""
        firsts = (sources[0] for sources in (self.training_files, self.held_out_files) if sources)
        found = {documents.holds_examples(source, self.data.field) for source in firsts}
        if len(found) > 1:
            raise WorkbenchError(
                f"Of {self.key}.path and validation_path, one has conversations and the other does not."
            )
        return True in found

    def warn_of_what_is_not_read(self) -> None:
        """Looks at the first records of the first file."""
        first, field = self.training_files[0], self.data.field
        if not self.has_examples:
            if documents.also_holds_examples(first, field):
                warnings.warn(
                    f"{self.key}: the records' {field!r} is trained on, with no mask. To train on their answers alone, "
                    f"set data.field=messages, or remove {field!r} from records with a prompt and a completion.",
                    stacklevel=2,
                )
        elif omitted := example_encoder(self._folder, self._config, self._record).omissions(first, field):
            warnings.warn(
                f"{self.key}: the chat template leaves out {' and '.join(omitted)}, so that is not trained on. "
                "Take a tokenizer with another template, or change the conversations.",
                stacklevel=2,
            )

    def _read(self, sources: Sequence[Source]) -> Corpus:
        if are_shards(sources):
            tokens = shards.Shards([shards.describe(source.path, self.data.dtype) for source in sources])
            return corpus.survey(tokens, tokens.edges)
        found = cache.Documents(sources, self.data.field)
        if self.has_examples:
            return found.examples(example_encoder(self._folder, self._config, self._record))
        return found.tokens(open_encoder(self._folder, self._config, self._record), self.data.mask_documents)

    @functools.cached_property
    def training(self) -> Corpus:
        return self._read(self.training_files)

    @functools.cached_property
    def held_out(self) -> Corpus | None:
        return self._read(self.held_out_files) if self.data.validation_path else None

    def _mark_for_shards(self) -> Any:
        """Token files show their documents only by the token that separates them."""
        end = self._record.end_token if self.data.end_token is None else self.data.end_token
        if end is None:
            raise WorkbenchError(
                f"{self.key}.mask_documents needs to know which token ends a document in token files. "
                "Set data.end_token to its id, or data.tokenizer to the tokenizer that made them."
            )
        encoder = open_encoder(self._folder, self._config, self._record)
        return marking_by(end, begins=isinstance(encoder, encoders.HuggingFace) and encoder.opening[:1] == [end])

    @functools.cached_property
    def rows(self) -> tuple[Rows, Rows]:
        """The rows to train on, and those that are held out."""
        data, context = self.data, self._config.model.context
        tokens = self.training.tokens, self.held_out.tokens if self.held_out else None
        if self.has_examples:
            return pack_splits(*tokens, data.validation_fraction, context + 1, data.too_long)
        training, held_out = cut_splits(*tokens, data.validation_fraction, context)
        if data.mask_documents and are_shards(self.training_files):
            training = dataclasses.replace(training, mark=self._mark_for_shards())
        if data.mask_documents and are_shards(self.held_out_files or self.training_files):
            held_out = dataclasses.replace(held_out, mark=self._mark_for_shards())
        return training, held_out

    def batches(self, offset: int) -> Batches:
        config = self._config
        return Batches(*self.rows, config.model.context, config.train.batch_size, config.seed, offset)


def open_sources(folder: Path, config: LanguageConfig, record: LanguageInputs) -> dict[str, DataSource]:
    sources = {name: DataSource(folder, config, record, data, name) for name, data in config.data.sources().items()}
    for source in sources.values():
        source.neighbours = [other for other in sources.values() if other is not source]
    return sources
