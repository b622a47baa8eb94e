"""What a run of the language model records of its data, its tokenizer and its frozen weights."""

from typing import Literal

import pydantic

from workbench.lm.data.config import USUAL_FIELD
from workbench.runs.record import Inputs, Stored
from workbench.runs.task import RunView

Kind = Literal["tokens", "text", "json", "parquet", "arrow", "csv", "tar"]
Span = tuple[int, int]  # of tokens in a source's stream


class DataFile(Stored):
    """A file that a run reads, and how.

    Attributes:
      path: Its absolute path. The default corpus and a download have only a name, since their place may change.
      content: A hash of its ends, by which it is known under any name.
      skip: The bytes before a token file's ids, or the lines above a table's header.
      separator, dtype: Those of a table's cells, and of a token file's ids.
      tokens: How many tokens of its source's stream come from it.
    """

    path: str
    kind: Kind
    size: int = 0
    content: str = ""
    skip: int = 0
    separator: str = ""
    dtype: str = ""
    tokens: int = 0

    @property
    def has_fields(self) -> bool:
        return self.kind not in ("tokens", "text")

    def part_read(self, field: str) -> str:
        """Returns which part of the file a `data.field` reads. The fields that need no setting count as one."""
        return field if self.has_fields and field not in (USUAL_FIELD, "messages", "conversations") else ""

    def identity(self, field: str) -> tuple[str, str]:
        return self.content, self.part_read(field)


class Source(Stored):
    """`data.path` or one source of a mixture, as it was resolved. In an older run's record it has no files yet.

    Attributes:
      files, held_out_files: Those of `path` and of `validation_path`.
      has_examples: Whether they hold conversations or prompts, as opposed to documents.
      fingerprint, validation_fingerprint: The hashes of their tokens.
      held_out: The parts of `files` that are not trained on.
      order: The settings that decide which rows there are, and their order.
      offset: The row of its shuffled stream at which this run began, or which an ancestor had reached.
    """

    files: list[DataFile] = []
    held_out_files: list[DataFile] = []
    field: str = USUAL_FIELD
    has_examples: bool = False
    fingerprint: str = ""
    validation_fingerprint: str = ""
    validation_fraction: float = 0.0
    held_out: list[Span] = []
    order: str = ""
    offset: int = 0


class LanguageInputs(Inputs):
    """The language model's part of `run.json`.

    Attributes:
      sources: In the config's order.
      earlier: The sources of a fork's ancestors that it does not go on with, the latest first.
      offset: How many rows each step is moved along the mixed stream of all sources.
      text, alphabet, end_token, vocabulary: Whether the data is text, and how it becomes tokens.
      is_packed: Whether a row may hold several documents.
      today: The date for a chat template that writes one.
      has_own_base: Whether LoRA's frozen weights are in `base/`.
    """

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    sources: list[Source]
    earlier: list[Source] = []
    offset: int = 0
    text: bool
    alphabet: str | None
    end_token: int | None = None
    vocabulary: int
    is_packed: bool = False
    today: str = "2000-01-01"
    has_own_base: bool = False

    @property
    def has_answers(self) -> bool:
        """Whether the run or an ancestor has trained on examples, and so has learned to stop."""
        return any(source.has_examples for source in self.sources + self.earlier)


def inputs_of(run: RunView) -> LanguageInputs:
    if isinstance(run.inputs, LanguageInputs):
        return run.inputs
    return LanguageInputs.read(dict(run.inputs), run.path / "run.json")
