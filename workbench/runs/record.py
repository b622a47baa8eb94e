"""The typed content of `run.json`: all that a run has decided once, and must not decide again."""

from typing import Any, Literal, Self

import pydantic
from typing_extensions import TypedDict

from workbench.errors import WorkbenchError

FORMAT = 3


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


class Record(Stored):
    """A run's identity, its settings, and apart from those its state.

    Attributes:
      origin: The release that created the run, if that wrote an older format.
      settings: The config that the run last accepted, as YAML, which unlike JSON keeps every option exact.
      marks: For a task with a config class of its own, the keys that have each `wb.Key`.
      defaulted: The keys that were left to their defaults when the run was created.
      code: The checksums that the user's files had then, by path.
    """

    format: Literal[3] = 3
    id: str
    origin: str | None = None
    parent: Parent | None = None
    settings: str
    marks: dict[str, list[str]] | None = None
    defaulted: list[str] = []
    code: dict[str, str] = {}
    position: Position = Position()
    inputs: pydantic.SerializeAsAny[Inputs] = Inputs()
