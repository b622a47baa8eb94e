"""Writes rows of metrics to the run directory, to TensorBoard's event files and to a progress bar."""

import contextlib
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from workbench.errors import WorkbenchError
from workbench.runs.config import Config
from workbench.runs.directory.run_directory import RunDirectory

FLUSH_SECONDS = 0.05
MAX_TAGS = 256  # for one metric in TensorBoard
_BINS = 64


class RowWriter:
    """Its own thread writes, so that rows also reach the disk while the training thread waits."""

    def __init__(self, run: RunDirectory):
        self._lock = threading.Lock()
        self._run = run
        self._rows: list[dict[str, Any]] = []
        self._error: Exception | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, name="metrics", daemon=True)
        self._thread.start()

    def add(self, row: dict[str, Any]) -> None:
        """Raises if earlier rows could not be written."""
        if self._error:
            raise self._error
        self._rows.append(row)

    def flush(self) -> None:
        """Writes all rows now, or raises."""
        with self._lock:
            if self._error:
                raise self._error
            if rows := self._rows[:]:
                del self._rows[: len(rows)]
                try:
                    self._run.check_in_place()
                    self._run.metrics.append(*rows)
                    self._run.update_status(step=rows[-1]["step"])
                except Exception as error:
                    self._error = error
                    raise

    def _keep_writing(self) -> None:
        is_last = False
        while not is_last and not self._error:
            is_last = self._closing.wait(FLUSH_SECONDS)
            with contextlib.suppress(Exception):  # the training thread raises it
                self.flush()

    def close(self) -> None:
        """Writes what is left, as far as the disk allows."""
        self._closing.set()
        self._thread.join()


class EventFiles:
    """Mirrors `metrics.jsonl`, which stays the record."""

    def __init__(self, folder: Path):
        try:
            import tensorboardX.summary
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

    def _entries(self, name: str, value: Any) -> list[dict[str, Any]]:
        """Returns a scalar for each value of a metric, such as `name/3`, or one histogram if there are many."""
        values = np.asarray(value, float)
        if values.size <= MAX_TAGS:
            return [{"tag": "/".join([name, *map(str, at)]), "simple_value": x} for at, x in np.ndenumerate(values)]
        finite = values[np.isfinite(values)]
        return [{"tag": name, "histo": self._library.summary.make_histogram(finite, _BINS)}] if finite.size else []

    def add(self, row: dict[str, Any]) -> None:
        """Writes a row with its names as they are. The library's `add_scalar` would give `top 1` the tag `top_1`."""
        entries = [entry for name in row if name not in ("step", "time") for entry in self._entries(name, row[name])]
        self._writer.add_summary(self._library.proto.summary_pb2.Summary(value=entries), row["step"], row["time"])

    def close(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None


class Progress:
    """Shows metrics rows as they come. The bar appears with the first."""

    def __init__(self, config: Config, enabled: bool = True):
        self._total = config.train.steps
        self._enabled = enabled
        self._bar: Any = None

    def show(self, row: dict[str, Any]) -> None:
        if not self._enabled:
            return
        if self._bar is None:
            self._bar = tqdm(
                total=self._total, initial=row["step"] - 1, unit="step", file=sys.stdout, mininterval=1, position=0
            )
        self._bar.set_postfix_str(f"loss {row['loss']:.3f}, devices {row['devices']}", refresh=False)
        self._bar.update(row["step"] - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
