"""The `data` section of a config."""

import collections
import os
import re
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, field_validator, model_validator

from workbench.settings.sections import Key, Section

BUILT_IN_TOKENIZERS = ("bytes", "characters")
USUAL_FIELD = "text"
MAX_SOURCES = 1000


def _one_or_many(value: Any) -> tuple[str, ...]:
    paths = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return tuple(str(path) for path in paths)


Paths = Annotated[tuple[str, ...], BeforeValidator(_one_or_many)]
TokenType = Literal[None, "uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64"]


class SourceConfig(Section):
    """One source of `data.mixture`. A data key that it leaves as None is taken from the `data` section."""

    path: Paths = Field(min_length=1)
    """The source's files, as in `data.path`."""
    weight: NonNegativeFloat
    """The source's share of the rows, relative to the others' weights."""
    name: str | None = Field(None, min_length=1)
    """The source's name in the metrics. By default it is made from its first path."""
    validation_path: Paths = ()
    """The source's held-out files. By default, the end of the source is held out."""
    dtype: TokenType = None
    field: str | None = Field(None, min_length=1)
    validation_fraction: float | None = Field(None, gt=0, lt=1)
    mask_documents: bool | None = None
    end_token: NonNegativeInt | None = None
    too_long: Literal[None, "cut", "drop"] = None


class DataConfig(Section):
    """Where the corpus is, and how it becomes tokens."""

    path: Annotated[Paths, Key.INPUT] = ()
    """Files, folders or globs of documents, conversations or tokens. By default it is Python's standard library."""
    validation_path: Annotated[Paths, Key.INPUT] = ()
    """The held-out data, in the same forms. These files are never trained on."""
    url: Annotated[str | None, Key.URL] = Field(None, repr=False)
    """A file to download, which is used when there is no `path`. A run does not store its password or its query."""
    sha256: str | None = None
    """The checksum that the download must have."""
    dtype: TokenType = None
    """The type of the tokens in a file that has no header and no index. For a `.bin` file, the default is uint16."""
    field: str = Field(USUAL_FIELD, min_length=1)
    """The field or column of a record that holds its text or its conversation."""
    tokenizer: Annotated[str, Key.INPUT, Key.SHAPES_STATE] = "bytes"
    """`bytes`, `characters`, or a Hugging Face tokenizer's name, folder or `tokenizer.json`."""
    validation_fraction: float = Field(0.1, gt=0, lt=1)
    """The share at the end of the data that is held out, when there is no `validation_path`."""
    mask_documents: bool = False
    """Stops attention at the ends of packed documents, and starts positions again in each."""
    end_token: NonNegativeInt | None = None
    """The id that ends a document in token files, for `mask_documents`. By default it is the tokenizer's."""
    too_long: Literal[None, "cut", "drop"] = None
    """What happens to a conversation that is longer than a row. By default it is cut, if at most a twentieth are."""
    answer_end: str | None = Field(None, min_length=1)
    """A token, as text, that takes the place of the marker with which the chat template ends a turn."""
    mixture: Annotated[tuple[SourceConfig, ...], Key.INPUT] = Field((), max_length=MAX_SOURCES)
    """A list of sources in place of `path`. Each has a `path`, a `weight`, and any data keys of its own."""

    @field_validator("tokenizer", mode="before")
    @classmethod
    def _name_or_path(cls, value: Any) -> Any:
        if value == "":  # pydantic's own check of the length refuses a path that is not UTF-8
            raise ValueError("must be bytes, characters, a name on the Hub or a path, and is empty")
        if isinstance(value, str) and value.lower() in BUILT_IN_TOKENIZERS:
            return value.lower()
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("mixture", mode="before")
    @classmethod
    def _none_is_empty(cls, value: Any) -> Any:
        return () if value is None else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.url and not self.sha256:
            raise ValueError("a url needs the file's sha256")
        if self.mixture and (self.path or self.validation_path):
            raise ValueError("each source of a mixture has its own paths. Set data.path and validation_path to null")
        if self.mixture and not any(source.weight for source in self.mixture):
            raise ValueError("some source of the mixture needs a weight above 0")
        if len(self.sources()) < len(self.mixture):
            raise ValueError("two sources of the mixture have the same name")
        return self

    def sources(self) -> dict[str, "DataConfig"]:
        """Returns each source's own data keys by its name. Without a mixture there is one, named ""."""
        if not self.mixture:
            return {"": self}
        stems = [re.sub(r"\W+", "_", PurePath(each.path[0]).name.partition(".")[0]).strip("_") for each in self.mixture]
        counts = collections.Counter(stems)
        sources = {}
        for number, (source, stem) in enumerate(zip(self.mixture, stems)):
            name = source.name or (stem if stem and counts[stem] == 1 else f"{stem}_{number}".lstrip("_"))
            own = source.model_dump(exclude={"name", "weight"}, exclude_none=True)
            sources[name] = self.model_copy(update=own | {"mixture": ()})
        return sources

    @property
    def asks_for_masks(self) -> bool:
        """Whether the keys alone show that rows hold several documents. A file of conversations may show it too."""
        return any(source.mask_documents or source.field == "messages" for source in self.sources().values())
