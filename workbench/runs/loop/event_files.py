"""A run's metrics as TensorBoard's event files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError


class EventFiles:
    """Mirrors `metrics.jsonl`, which stays the record."""

    def __init__(self, folder: Path):
        try:
            import tensorboardX.proto.summary_pb2
        except ImportError:
            raise WorkbenchError(
                "train.tensorboard needs the extra of that name. In the workbench's clone: pip install '.[tensorboard]'"
            ) from None
        self._folder = folder
        self._library = tensorboardX
        self._writer: Any = None

    def start(self, rows: Iterable[dict[str, Any]]) -> None:
        """Replaces the files by the rows that a recovery kept, so that no reader meets a step twice."""
        for file in self._folder.glob("events.out.tfevents.*.workbench"):
            file.unlink()
        self._writer = self._library.FileWriter(str(self._folder), flush_secs=5, filename_suffix=".workbench")
        for row in rows:
            self.add(row)

    def add(self, row: dict[str, Any]) -> None:
        """Writes a row with its names as they are. The library's `add_scalar` would give `top 1` the tag `top_1`."""
        scalars = [{"tag": name, "simple_value": value} for name, value in row.items() if name not in ("step", "time")]
        self._writer.add_summary(self._library.proto.summary_pb2.Summary(value=scalars), row["step"], row["time"])

    def close(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None
