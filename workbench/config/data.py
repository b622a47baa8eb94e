"""The `data` section of a config."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from workbench.config.settings import Section, ShapesState

BUILT_IN_TOKENIZERS = ("bytes", "characters")


class DataConfig(Section):
    """Where the corpus is, and how it becomes tokens. docs/config.md describes each key."""

    path: tuple[str, ...] = ()
    validation_path: tuple[str, ...] = ()
    url: str | None = None
    sha256: str | None = None
    dtype: Literal[None, "uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64"] = None
    field: str = Field("text", min_length=1)
    tokenizer: Annotated[str, ShapesState] = "bytes"
    validation_fraction: float = Field(0.1, gt=0, lt=1)
    window_offset: int = 0

    @field_validator("path", "validation_path", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        paths = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return tuple(str(path) for path in paths)

    @field_validator("tokenizer", mode="before")
    @classmethod
    def _name_or_path(cls, value: Any) -> Any:
        if value == "":  # pydantic's own check of the length refuses a path that is not UTF-8
            raise ValueError("must be bytes, characters, a name on the Hub or a path, and is empty")
        if isinstance(value, str) and value.lower() in BUILT_IN_TOKENIZERS:
            return value.lower()
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @model_validator(mode="after")
    def _checksummed(self) -> Self:
        if self.url and not self.sha256:
            raise ValueError("a url needs the file's sha256")
        return self
