"""What an audit finds, as plain data."""

import dataclasses
import math
from typing import Annotated, Literal

import numpy as np
import pydantic

from workbench.programs.source_lines import Frame
from workbench.sharding.pipeline_schedule import PipelineSchedule

KINDS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
CAPTURED = "a captured constant"
UNUSED = "(unused: gaps in the compiler's plan)"

Spec = tuple[tuple[str, ...], ...]  # the mesh axes that split each dimension
_Groups = Annotated[
    np.ndarray,
    pydantic.PlainValidator(lambda rows: np.array(rows, int).reshape(len(rows), -1 if rows else 2)),
    pydantic.PlainSerializer(lambda groups: groups.tolist()),
]


@dataclasses.dataclass(frozen=True)
class Moved:
    """One array of a collective. XLA combines several small collectives into one.

    Attributes:
      name: The argument that it is, is a slice of, or is the gradient for. Empty for any other array.
      shape: The whole array's, over all devices.
      before, after: Its specs, or None if they could not be inferred. Then `shape` may be only one device's.
      share: Its part of the collective's bytes.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    before: Spec | None
    after: Spec | None
    share: float = 1.0


@dataclasses.dataclass(frozen=True)
class Collective:
    """One collective instruction.

    Attributes:
      kind: all-reduce, all-gather, reduce-scatter, all-to-all, collective-permute, or a rarer opcode.
      axes: The mesh axes along which its devices differ.
      count: How often it runs, loops multiplied out. None in a loop of unknown length.
      bytes: What a device receives from others each time, by the bandwidth-optimal algorithm. None if unknown.
      result_bytes: The size of its result on each device.
      source: `file.py:line`. A line that starts with "near" belongs to a neighbouring instruction.
      warning: Set if it gathers far more than is then used, or if `bytes` is only a bound.
      groups: Each row is a group of devices, or for a permute a (sender, receiver) pair.
      arrays: What it moves.
      phase: "forward" or "backward" under `jax.grad`, and otherwise empty.
      waiting_seconds: How long the device is predicted to wait for it, over all its runs.
      frame: The file and line of `source`.
    """

    kind: str
    axes: tuple[str, ...]
    dtype: str
    count: int | None
    bytes: int | float | None
    result_bytes: int
    source: str
    warning: str = ""
    groups: _Groups | None = dataclasses.field(default=None, repr=False, compare=False)
    arrays: tuple[Moved, ...] = ()
    phase: str = ""
    waiting_seconds: float = 0.0
    frame: Frame | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def total_bytes(self) -> float:
        return math.nan if self.bytes is None or self.count is None else self.bytes * self.count


@dataclasses.dataclass(frozen=True)
class Alive:
    """An array that is alive at the peak. `shape` and `bytes` are one device's, and `spec` is None if unknown."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    source: str
    phase: str
    spec: Spec | None
    frame: Frame | None = dataclasses.field(default=None, repr=False, compare=False)


@dataclasses.dataclass(frozen=True)
class MemoryUse:
    """A device's memory over the program.

    Attributes:
      at_peak: The arrays that are alive when most is in use, the largest first.
      curve: The bytes in use as the program goes on. Each loop's body stands once.
      loops: Where along the curve each outermost loop starts and ends, and its phase.
    """

    at_peak: tuple[Alive, ...] = ()
    curve: tuple[int, ...] = ()
    loops: tuple[tuple[int, int, str], ...] = ()


@dataclasses.dataclass(frozen=True)
class Span:
    """A stretch of the predicted schedule.

    Attributes:
      collective: The position in `Report.collectives` of what runs, or is waited for.
      trips, inside: How often a loop runs, and the spans of one pass, from that pass's start.
    """

    lane: Literal["compute", "collective", "waiting", "loop"]
    start: float
    seconds: float
    collective: int | None = None
    trips: int = 1
    inside: tuple["Span", ...] = ()


@dataclasses.dataclass(frozen=True)
class ProgramFacts:
    """What a program does on each device.

    Attributes:
      flops: With loops multiplied out, and the most expensive branch of each conditional.
      peak_bytes: Arguments, results and temporaries, as the compiler lays them out.
      platform: "cpu", "gpu" or "tpu": what the mesh's devices are.
      unread: What could not be read. Work that it names is missing from `flops` and `seconds`. A collective that
        it cannot size or count makes `bytes` and `seconds` NaN.
      seconds: A lower bound on the time, at the chip's peak figures, or None for a chip without figures.
      waiting_seconds: The part of `seconds` in which the device only waits for collectives.
      products: How many matrix products and convolutions run, a batched one counting once.
      chip: The name of the chip whose figures were used.
      attention: The forms of attention that were recognised: "plain", "blockwise", "tokamax", "cudnn" or "splash".
      is_lower_bound: Whether some work could not be read, so that `flops` and `seconds` are too small.
      mesh: The size of each mesh axis. It is empty if the mesh is not known.
      schedule: What runs when, if the chip has figures. `wb.show(report, "timeline")` draws it.
      memory_use: What `memory()` lists, and what `wb.show(report, "memory")` draws.
      pipeline: The schedule of the built-in decoder's pipeline, if it has one. `wb.show(report, "pipeline")` draws it.
      capacity: The chip's memory in bytes, if it has figures.
      expected_seconds: The predicted time at the rates that the chip has been measured to reach.
    """

    __pydantic_config__ = pydantic.ConfigDict(ser_json_inf_nan="constants", arbitrary_types_allowed=True)

    collectives: tuple[Collective, ...]
    flops: float
    peak_bytes: int | None
    temporary_bytes: int | None
    devices: int
    platform: str
    unread: tuple[str, ...] = ()
    seconds: float | None = None
    waiting_seconds: float | None = None
    products: int = 0
    chip: str | None = None
    attention: tuple[str, ...] = ()
    is_lower_bound: bool = False
    mesh: dict[str, int] = dataclasses.field(default_factory=dict, hash=False)
    schedule: tuple[Span, ...] = ()
    memory_use: MemoryUse = MemoryUse()
    pipeline: PipelineSchedule | None = None
    capacity: float | None = None
    expected_seconds: float | None = None

    @property
    def fits(self) -> bool | None:
        """Whether the peak fits in the chip's memory. None if either is unknown."""
        return None if self.capacity is None or self.peak_bytes is None else self.peak_bytes <= self.capacity

    @property
    def bytes(self) -> float:
        """What a device receives over the whole program, if it takes part in every collective."""
        return sum(collective.total_bytes for collective in self.collectives)

    @property
    def transfers(self) -> np.ndarray:
        """`transfers[i, j]` is the bytes from device i to j, if members of a group exchange directly."""
        matrix = np.zeros((self.devices, self.devices))
        for collective in self.collectives:
            if (groups := collective.groups) is None:
                return matrix * math.nan
            if collective.kind == "collective-permute":
                matrix[groups[:, 0], groups[:, 1]] += collective.total_bytes
            else:
                matrix[groups[:, :, None], groups[:, None, :]] += collective.total_bytes / max(1, groups.shape[1] - 1)
        np.fill_diagonal(matrix, 0)
        return matrix
