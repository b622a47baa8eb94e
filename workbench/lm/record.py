"""What a run of the language model records of its data, its tokenizer and its frozen weights."""

from typing import Literal

import pydantic

from workbench.runs.record import Inputs
from workbench.runs.task import RunView


class LanguageInputs(Inputs):
    """The language model's part of `run.json`.

    Attributes:
      fingerprint, validation_fingerprint: The `hash` of the tokens, or one for each source with spaces between them.
      is_from_older_reader: Whether an earlier release took those fingerprints.
      text, alphabet, end_token, vocabulary: Whether the data is text, and how it becomes tokens.
      is_packed: Whether a row may hold several documents.
      today: The date for a chat template that writes one.
      has_own_base: Whether LoRA's frozen weights are in `base/`.
      offset, source_offsets: How many rows each step is moved along the stream of rows, and along each source's.
      rows_reached: How far a fork's ancestors had got in each source.
    """

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    fingerprint: str
    validation_fingerprint: str | None = None
    hash: Literal["xxh3", "sha256"] = "xxh3"
    is_from_older_reader: bool = False
    text: bool
    alphabet: str | None
    end_token: int | None = None
    vocabulary: int
    is_packed: bool = False
    today: str = "2000-01-01"
    has_own_base: bool = False
    offset: int = 0
    source_offsets: list[int] = []
    rows_reached: dict[str, int] = {}


def inputs_of(run: RunView) -> LanguageInputs:
    if isinstance(run.inputs, LanguageInputs):
        return run.inputs
    return LanguageInputs.read(dict(run.inputs), run.path / "run.json")
