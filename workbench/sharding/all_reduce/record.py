"""The results of an all-reduce measurement, and what follows from them."""

import dataclasses
import json
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from workbench.arguments import check_choice, check_number, check_path, expand_home, is_whole
from workbench.devices.hardware import Hardware, find_hardware, received_fraction
from workbench.errors import WorkbenchError
from workbench.units import format_bytes, format_count, format_seconds

MODES = ("alone", "replay")
_LEAST_SHARE = 0.1  # of the largest size's time, that a fit must put down to its bytes. Less is taken for noise

_KINDS: dict[str, Callable[[Any], bool]] = {
    "a count": lambda value: is_whole(value) and 0 < value < 2**63,
    "a time": lambda value: type(value) in (int, float) and 0 < value < 1e9,
    "a number": lambda value: type(value) in (int, float),
    "text": lambda value: isinstance(value, str),
    "alone or replay": lambda value: value in MODES,
    "an algorithm": lambda value: value in ("native", "one_shot", "two_shot", "ring"),
}
# What a table must hold for `all_reduce` to choose by it, and what else a record's own methods read.
_FIELDS_TO_CHOOSE = {
    "workload": {"devices": "a count"},
    "results": {"mode": "alone or replay", "algorithm": "an algorithm", "bytes": "a count", "median": "a time"},
}
_FIELDS_TO_SHOW = {
    "workload": {"width": "a count", "layers": "a count", "calls_per_layer": "a count", "dtype": "text"},
    "machine": {"platform": "text", "device_kind": "text", "processes": "a count"},
    "results": {"p95": "a time", "error": "a number"},
    "skipped": {"mode": "alone or replay", "algorithm": "an algorithm", "tokens": "a count", "reason": "text"},
}


def _not_a_record(path: object, cause: str) -> WorkbenchError:
    return WorkbenchError(f"{path} is not a saved all-reduce record: {cause}. Write one with record.save(path).")


def _check_fields(path: object, parts: Mapping[str, Any], fields: Mapping[str, Mapping[str, str]]) -> None:
    for part, kinds in fields.items():
        is_list = part in ("results", "skipped")
        rows = parts[part] if is_list else [parts[part]]
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise _not_a_record(path, f"{part} must be {'a list of objects' if is_list else 'an object'}")
        for index, row in enumerate(rows):
            for name, kind in kinds.items():
                if not _KINDS[kind](row.get(name)):
                    found = f"must be {kind}, not {row[name]!r:.40}" if name in row else "is missing"
                    raise _not_a_record(path, f"{part}{f'[{index}]' * is_list}.{name} {found}")


def _format_rate(bytes_per_second: float) -> str:
    """Returns three significant digits, such as `43.2 MB/s`."""
    rounded = float(f"{bytes_per_second:.3g}")
    power = int(np.clip(math.log10(rounded) // 3, 0, 4))
    return f"{rounded / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}/s"


@dataclasses.dataclass(frozen=True, repr=False)
class AllReduceRecord:
    """A measurement, with what is needed to repeat it.

    Attributes:
      workload: The workload's settings, its seed among them.
      machine: Versions, and the kind and number of devices and processes.
      results: A row per mode ("alone" or "replay"), size and algorithm. Times are seconds per call.
      skipped: What was not run, and why.
    """

    workload: dict[str, Any]
    machine: dict[str, Any]
    results: list[dict[str, Any]]
    skipped: list[dict[str, Any]]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the record as JSON."""
        check_path("path", path)
        file = expand_home(path)
        if file.is_dir() or any(parent.is_file() for parent in file.parents):
            raise WorkbenchError(f"{path} is a folder, or a part of its path is a file. Name the JSON file to write.")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(dataclasses.asdict(self), indent=1))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "AllReduceRecord":
        """Reads a table that `all_reduce` can choose by."""
        if not isinstance(path, str | os.PathLike) or path == "":
            raise _not_a_record(f"{path!r:.80}", "it is not a path")
        try:
            parts = json.loads(expand_home(path).read_bytes())
        except OSError as error:
            raise _not_a_record(path, f"it cannot be read ({error.strerror})") from None
        except (ValueError, RecursionError) as error:
            raise _not_a_record(path, f"it is not JSON, or is cut short ({error})") from None
        names = [field.name for field in dataclasses.fields(cls)]
        if missing := [name for name in names if not isinstance(parts, dict) or name not in parts]:
            raise _not_a_record(path, f"it lacks {', '.join(missing)}")
        _check_fields(path, parts, _FIELDS_TO_CHOOSE)
        return cls(*(parts[name] for name in names))

    @property
    def label(self) -> str:
        machine = self.machine
        kind = "virtual CPU devices" if machine["platform"] == "cpu" else f"× {machine['device_kind']}"
        return f"{self.workload['devices']} {kind} in {machine['processes']} process{'es' * (machine['processes'] > 1)}"

    def table(self, mode: str = "alone") -> Any:
        """Returns a DataFrame of one mode's results, with bandwidths in bytes/s as nccl-tests defines them."""
        import pandas as pd

        check_choice("mode", mode, MODES)
        frame = pd.DataFrame(self._rows(mode), columns=["bytes", "algorithm", "median", "p95", "error"])
        frame["algorithm_bandwidth"] = frame["bytes"] / frame["median"]
        frame["bus_bandwidth"] = frame["algorithm_bandwidth"] * received_fraction(
            "all-reduce", self.workload["devices"]
        )
        return frame

    def _rows(self, mode: str) -> list[dict[str, Any]]:
        return [row for row in self.results if row["mode"] == mode]

    def fastest(self, size: int) -> str:
        """Returns the algorithm with the lowest median at the measured size nearest to `size` bytes."""
        check_number("size", size, least=0)
        if not (rows := self._rows("alone")):
            raise WorkbenchError("The table holds no measurement: every size was skipped.")
        return min(rows, key=lambda row: (abs(math.log(row["bytes"] / max(size, 1))), row["median"]))["algorithm"]

    def crossovers(self) -> list[tuple[int, str, str]]:
        """Returns (bytes, before, after) wherever the fastest changes, at the geometric middle of the two sizes."""
        sizes = sorted({row["bytes"] for row in self._rows("alone")})
        changes = ((math.isqrt(a * b), self.fastest(a), self.fastest(b)) for a, b in zip(sizes, sizes[1:]))
        return [change for change in changes if change[1] != change[2]]

    def fit(self, algorithm: str = "native") -> tuple[float, float]:
        """Fits `time = latency + bus bytes / bandwidth`, weighing sizes alike. Returns seconds and bytes/s.

        Raises:
          WorkbenchError: If there is no fit, because sizes are too few or the time does not grow with them.
        """
        from scipy.optimize import nnls

        rows = [row for row in self._rows("alone") if row["algorithm"] == algorithm]
        if len({row["bytes"] for row in rows}) < 2:
            raise WorkbenchError(f"There is no fit: a fit needs {algorithm} at two sizes or more.")
        factor = received_fraction("all-reduce", self.workload["devices"])
        terms = np.array([[1 / row["median"], factor * row["bytes"] / row["median"] / 1e9] for row in rows])
        (latency, seconds_per_gb), _ = nnls(terms, np.ones(len(rows)))
        longest_transfer = seconds_per_gb * factor * max(row["bytes"] for row in rows) / 1e9
        if longest_transfer <= _LEAST_SHARE * (latency + longest_transfer):
            raise WorkbenchError(
                f"There is no fit for {algorithm}: its time hardly grows with the size. "
                "Add larger sizes, or measure on a quieter machine."
            )
        return float(latency), float(1e9 / seconds_per_gb)

    def describe_fit(self, algorithm: str = "native") -> str:
        """Returns the fit as a sentence, or says why there is no fit."""
        try:
            latency, bandwidth = self.fit(algorithm)
        except WorkbenchError as no_fit:
            return str(no_fit)
        return f"{algorithm} takes {format_seconds(latency)} plus its bytes at {_format_rate(bandwidth)}."

    def describe_skipped(self) -> list[str]:
        """Returns a line for each size at which something did not fit in memory, with the reasons."""
        sizes: dict[tuple[str, int], dict[str, list[str]]] = {}
        for row in self.skipped:
            sizes.setdefault((row["mode"], row["tokens"]), {}).setdefault(row["reason"], []).append(row["algorithm"])
        lines = []
        for (mode, tokens), reasons in sizes.items():
            causes = "; ".join(f"{', '.join(algorithms)}: {reason}" for reason, algorithms in reasons.items())
            where = "alone" if mode == "alone" else "in the chain"
            lines.append(f"Skipped at {format_count(tokens, 'token')}, {where}: {causes}.")
        return lines

    def hardware(self, chip: str | Hardware) -> Hardware:
        """Returns `chip` with the link figures fitted here, for `estimate`."""
        base = find_hardware(chip)
        (latency, bandwidth) = self.fit()
        per_hop = latency / (2 * (self.workload["devices"] - 1))
        return dataclasses.replace(
            base, name=f"{base.name} with fitted links", latency=per_hop, call_latency=0, link_bandwidth=bandwidth
        )

    def __repr__(self) -> str:
        heading = f"All-reduce of [tokens, {self.workload['width']}] {self.workload['dtype']} on {self.label}"
        lines = [self.describe_fit(), *self.describe_skipped()]
        for size, before, after in self.crossovers():
            lines.append(f"{after} overtakes {before} near {format_bytes(size)}.")
        return "\n  ".join([heading, *lines])


def load_all_reduce(path: str | os.PathLike[str]) -> AllReduceRecord:
    """Reads a measurement that `record.save` wrote, on this machine or another. It needs no device.

    Args:
      path: The JSON file.

    Returns:
      The record, as `measure_all_reduce` returned it.

    Raises:
      WorkbenchError: If the file cannot be read, or is no such record. The message names the field.

    Example:
      >>> chip = wb.load_all_reduce("runs/all-reduce.json").hardware("h100")
    """
    record = AllReduceRecord.load(path)
    _check_fields(path, vars(record), _FIELDS_TO_SHOW)
    return record
