"""The run directory's logs: JSON that grows by a line at a time, and the output of processes."""

import contextlib
import itertools
import json
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.disk import write_atomically
from workbench.errors import WorkbenchError

_SAMPLE_BLOCKS = 24
_BLOCK_BYTES = 64 * 1024
_LINES_AT_ONCE = 4096
_SHOWN_LINES = 3
_SHOWN_CHARACTERS = 1000


def last_error(output: Path, start: int = 0) -> str:
    """Returns what a process last wrote to its `output` after byte `start`: an exception, or else a few lines."""
    try:
        with output.open("rb") as file:
            file.seek(max(start, output.stat().st_size - _BLOCK_BYTES))
            text = file.read().decode(errors="replace")
    except OSError:
        return ""
    _, has_traceback, ending = text.rpartition("Traceback (most recent call last):")
    lines = [line for line in ending.splitlines() if line.strip()]
    if not has_traceback:
        return " ".join(lines[-_SHOWN_LINES:])[-_SHOWN_CHARACTERS:]
    frames = [line.strip() for line in lines if line.startswith("  File ")]
    exception = " ".join(line for line in lines if not line.startswith(" "))[:_SHOWN_CHARACTERS]
    return f"{exception} ({frames[-1]})" if frames else exception


class Log:
    """A file of JSON lines that one process appends to while others follow it. Every row has the `required` keys."""

    def __init__(self, path: Path, required: Mapping[str, Any]):
        self.path = path
        self._required = required
        self._rows: list[dict[str, Any]] = []
        self._offset = 0
        self._tail = b""
        self._reading = threading.Lock()

    def append(self, *rows: dict[str, Any]) -> None:
        with self.path.open("a+b") as file:
            size = file.tell()
            torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write((b"\n" if torn else b"") + "".join(json.dumps(row) + "\n" for row in rows).encode())

    def _is_row(self, row: Any) -> bool:
        return isinstance(row, dict) and all(map(isinstance, map(row.get, self._required), self._required.values()))

    def _parse_all(self, lines: list[bytes]) -> list[dict[str, Any]]:
        """Parses the lines as one list, which is quicker, unless one of them is torn or wrong."""
        with contextlib.suppress(ValueError):
            rows = json.loads(b"[" + b",".join(lines) + b"]")
            if len(rows) == len(lines) and all(map(self._is_row, rows)):
                return rows
        return [row for line in lines for row in self._parse(line)]

    def _parse(self, line: bytes) -> list[dict[str, Any]]:
        """Returns the line's row, or no row if a crash tore it."""
        try:
            row = json.loads(line)
        except ValueError:
            return []
        if not self._is_row(row):
            raise WorkbenchError(
                f"{self.path} is damaged: the line {line.decode(errors='replace').strip()[:60]!r} is not an object "
                f"with {', '.join(self._required)}. Delete that line."
            )
        return [row]

    def read(self) -> list[dict[str, Any]]:
        """Returns all whole rows, parsing only new ones."""
        with self._reading, contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._offset - len(self._tail))
            if file.read(len(self._tail)) != self._tail:
                self._rows = []
                self._offset = file.seek(0)
                self._tail = b""
            whole_lines = itertools.takewhile(lambda line: line.endswith(b"\n"), file)
            while lines := list(itertools.islice(whole_lines, _LINES_AT_ONCE)):
                self._rows += self._parse_all(lines)
                self._offset += sum(map(len, lines))
                self._tail = lines[-1]
        return list(self._rows)

    def _size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def _block(self, end: int) -> list[bytes]:
        """Returns the whole lines in a block of the file that ends at `end`. It grows until it has a few."""
        length = _BLOCK_BYTES
        with self.path.open("rb") as file:
            while length < end:
                if len(lines := os.pread(file.fileno(), length, end - length).split(b"\n")[1:-1]) > 1:
                    return lines
                length *= 2
            return os.pread(file.fileno(), end, 0).split(b"\n")[:-1]

    def recent(self) -> list[dict[str, Any]]:
        """Returns the last few hundred rows, or fewer if they are long, without reading the rest."""
        return self._parse_all(self._block(size)) if (size := self._size()) else []

    def last(self) -> dict[str, Any] | None:
        """Returns the last whole row, without reading the rest."""
        lines = self._block(size) if (size := self._size()) else []
        return next((row for line in reversed(lines) for row in self._parse(line)), None)

    def sample(self) -> tuple[list[dict[str, Any]], float]:
        """Returns all rows, or evenly spaced blocks of a long log, and how many rows each one stands for."""
        size = self._size()
        if size <= _SAMPLE_BLOCKS * _BLOCK_BYTES:
            return self.read(), 1.0
        starts = [(size - _BLOCK_BYTES) * block // (_SAMPLE_BLOCKS - 1) for block in range(_SAMPLE_BLOCKS)]
        lines = list(dict.fromkeys(line for start in starts for line in self._block(start + _BLOCK_BYTES)))
        sampled_bytes = sum(len(line) + 1 for line in lines)
        return self._parse_all(lines), size / max(sampled_bytes, 1)

    def rewrite(self, rows: list[dict[str, Any]]) -> None:
        write_atomically(self.path, "".join(json.dumps(row) + "\n" for row in rows), durable=True)
