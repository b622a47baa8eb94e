"""The typed content of `run.json`: all that a run has decided once, and must not decide again."""

import collections
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, Literal, Self

import pydantic
from typing_extensions import TypedDict

from workbench.errors import WorkbenchError
from workbench.units import format_bytes, format_count

FORMAT = 3
_SHOWN_REASONS = 6


class Stored(pydantic.BaseModel):
    """A part of the record."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def read(cls, values: Any, file: object) -> Self:
        """Validates `values`, and names the `file` that they came from if they are damaged."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"]))
            fault = f"it has no {key}" if problem["type"] == "missing" else f"its {key} is wrong"
            raise WorkbenchError(f"{file} is damaged: {fault}. Put back a copy of it.") from None


class DataUse(Stored):
    """One row of a run's account of its data."""

    source: str = ""
    file: str
    use: Literal["trained", "held out", "left out"]
    reason: str = ""
    records: int
    bytes: int


class Inputs(Stored):
    """What a task has found out about its inputs when its run was created. It may add any JSON values by name.

    Attributes:
      fingerprint: Text that identifies the data. The run refuses data that gives another.
      account: The rows of `run.data()`, each a dict of `file`, `use`, `records`, `bytes`, and perhaps `source` and
        `reason`. `use` is "trained", "held out" or "left out".
      copies: Globs of the files that the task has written into the run directory. A mirror holds them too.
      unit, loss_unit: What the task's batches are counted in, and its loss, for figures.
    """

    model_config = pydantic.ConfigDict(frozen=True, extra="allow")

    fingerprint: str | None = None
    account: list[DataUse] = []
    copies: list[str] = []
    unit: str = "rows"
    loss_unit: str = ""


class Position(Stored):
    """Where a run stands in its data and its schedule, beyond what its step says. Only forks change it.

    Attributes:
      skipped_batches: Step n gets the task's batch n plus this number.
      extra_rows: How many more rows earlier runs have read than as many steps of this run's batch size would.
      optimizer_start: The step at which the optimizer and its schedule began.
    """

    skipped_batches: int = 0
    extra_rows: int = 0
    optimizer_start: int = 0


class Parent(TypedDict):
    id: str
    directory: str
    step: int


class Ancestor(Stored):
    """What gave a fork its batches up to `step`: the settings, position and inputs of the run that trained them."""

    step: int
    settings: str
    position: Position
    inputs: pydantic.SerializeAsAny[Inputs]


class Record(Stored):
    """A run's identity, its settings, and apart from those its state.

    Attributes:
      origin: The release that created the run, if that wrote an older format.
      ancestors: For a fork, the runs that trained its first steps, the earliest first.
      settings: The config that the run last accepted, as YAML, which unlike JSON keeps every option exact.
      marks: For a task with a config class of its own, the keys that have each `wb.Key`.
      defaulted: The keys that were left to their defaults when the run was created.
      code: The checksums that the user's files had then, by path.
    """

    format: Literal[3] = 3
    id: str
    origin: str | None = None
    parent: Parent | None = None
    ancestors: list[Ancestor] = []
    settings: str
    marks: dict[str, list[str]] | None = None
    defaulted: list[str] = []
    code: dict[str, str] = {}
    position: Position = Position()
    inputs: pydantic.SerializeAsAny[Inputs] = Inputs()


def summarize(account: Sequence[DataUse]) -> str:
    """Returns a few lines about an account: how much has each use, and the reasons for what is left out."""
    sizes = {use: sum(row.bytes for row in account if row.use == use) for use in ("trained", "held out", "left out")}
    trained, held_out, left_out = map(format_bytes, sizes.values())
    files = format_count(len({row.file for row in account}), "file")
    lines = [f"Of the data in {files}, {trained} are trained on, {held_out} held out and {left_out} left out."]
    by_reason = collections.defaultdict(list)
    for row in (row for row in account if row.use == "left out"):
        by_reason[row.reason].append(row)
    largest = sorted(by_reason.values(), key=lambda rows: -sum(row.bytes for row in rows))
    for rows in largest[:_SHOWN_REASONS]:
        others = f" and {format_count(len(rows) - 1, 'other file')}" * (len(rows) > 1)
        size = sum(row.bytes for row in rows)
        amount = f" ({format_bytes(size)})" * (size > 0)
        lines.append(f"  Left out of {PurePath(rows[0].file).name}{others}{amount}: {rows[0].reason}")
    lines += ["  run.data() has the other reasons."] * (len(largest) > _SHOWN_REASONS)
    return "\n".join(lines).encode(errors="backslashreplace").decode()
