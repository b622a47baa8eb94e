"""What an audit finds."""

import dataclasses
import math
from typing import Any

import numpy as np

from workbench.units import format_bytes, format_count, format_flops, format_seconds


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
      warning: Set if it gathers far more than is then used.
      groups: Each row is a group of devices, or for a permute a (sender, receiver) pair.
    """

    kind: str
    axes: tuple[str, ...]
    dtype: str
    count: int | None
    bytes: float | None
    result_bytes: int
    source: str
    warning: str = ""
    groups: np.ndarray | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def total_bytes(self) -> float:
        return math.nan if self.bytes is None or self.count is None else self.bytes * self.count


@dataclasses.dataclass(frozen=True)
class Report:
    """What a program does on each device.

    Attributes:
      flops: With loops multiplied out, and the dearest branch of each conditional.
      peak_bytes: Arguments, results and temporaries, as the compiler lays them out.
      platform: "cpu", "gpu" or "tpu": what the mesh's devices are.
      unread: What could not be read. Work that it names is missing from `flops` and `seconds`. A collective that
        it cannot size or count makes `bytes` and `seconds` NaN.
      seconds: The predicted time at the chip's peak figures, or None for a chip without figures.
      waiting_seconds: The part of `seconds` in which the device only waits for collectives.
      products: How many matrix products and convolutions run, a batched one counting once.
      chip: The name of the chip whose figures were used.
      attention: The forms of attention that were recognised: "plain", "blockwise", "cudnn" or "splash".
    """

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

    def table(self) -> Any:
        """Returns a DataFrame with one row per collective."""
        import pandas as pd

        columns = ["kind", "axes", "dtype", "count", "bytes", "source", "warning"]
        return pd.DataFrame([[getattr(c, column) for column in columns] for c in self.collectives], columns=columns)

    def __repr__(self) -> str:
        def size(count: float | None) -> str:
            return "unknown bytes" if count is None or math.isnan(count) else format_bytes(count)

        devices = f"× {self.chip}" if self.chip else "virtual cpu" if self.platform == "cpu" else self.platform
        lines = [
            f"Per device ({self.devices} {devices}): "
            f"{size(self.bytes)} received in {format_count(len(self.collectives), 'collective')}, "
            f"{format_flops(self.flops)}, peak memory {size(self.peak_bytes)}"
        ]
        if self.seconds is not None and self.waiting_seconds is not None:
            waiting = f"{format_seconds(self.waiting_seconds)} of it waiting for collectives"
            lines.append(f"  predicted at peak figures: {format_seconds(self.seconds)}, {waiting}")
        if self.attention:
            lines.append(f"  attention: {', '.join(self.attention)}")
        for c in self.collectives:
            times = "?" if c.count is None else c.count
            lines.append(f"  {c.kind} over {','.join(c.axes) or '?'}: {times} × {size(c.bytes)} {c.dtype}, {c.source}")
            lines += [f"      warning: {c.warning}"] * bool(c.warning)
        return "\n".join(lines + [f"  not read: {note}" for note in self.unread])
