"""The events of a trace from `jax.profiler`, in one form for CPUs, GPUs and TPUs."""

import bisect
import dataclasses
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import pandas as pd

from workbench.devices.hardware import CHIPS, Hardware, chip_of
from workbench.errors import WorkbenchError
from workbench.programs.profiles.protos import programs_in
from workbench.units import format_bytes

MAX_TRACE_BYTES = 2**30
SUFFIX = ".xplane.pb"
COLUMNS = ["device", "program", "run", "instruction", "kernel", "start", "end"]


@dataclasses.dataclass
class Trace:
    """What the devices did.

    Attributes:
      events: Has `COLUMNS`. Times are in seconds. `program` and `instruction` are empty for other work, such as a
        copy, and `run` is None where the trace does not number a program's runs.
      programs: The serialized programs, by the names that the events use.
    """

    events: pd.DataFrame
    programs: dict[str, bytes]
    platform: str = "cpu"
    chip: Hardware | None = None


def trace_files(path: Path) -> list[Path]:
    """Returns the files of a folder's latest trace, which has one for each host."""
    if not path.is_dir():
        return [path] * path.name.endswith(".pb")
    found = sorted(path.rglob(f"*{SUFFIX}"))
    return [file for file in found if file.parent == found[-1].parent]


def _chip(stats: Mapping[str, Any]) -> Hardware | None:
    """A GPU's trace may not name it, and ROCm's misstates the bandwidth. But the cores and the memory tell it."""
    if named := chip_of(str(stats.get("device_type_string") or stats.get("gpu_device_name"))):
        return named
    alike = (chip for chip in CHIPS.values() if chip.cores and chip.cores == stats.get("core_count"))
    return next((chip for chip in alike if abs(stats.get("memory_size", 0) / chip.memory - 1) < 0.05), None)


def _tpu_events(plane: Any, device: str) -> Iterator[tuple]:
    """An event is named by its instruction's text, and belongs to the program that runs at its time."""
    lines = {line.name: line for line in plane.lines}
    runs = [(each.start_ns, each.name) for each in lines["XLA Modules"].events] if "XLA Modules" in lines else []
    starts = [start for start, _ in runs]
    for event in lines["XLA Ops"].events if runs and "XLA Ops" in lines else ():
        run = max(0, bisect.bisect_right(starts, event.start_ns) - 1)
        name = event.name.partition(" = ")[0].removeprefix("%")
        yield device, runs[run][1], run, name, name, event.start_ns, event.end_ns


def _program(stats: Mapping[str, Any]) -> str:
    return f"{stats['hlo_module']}({stats.get('program_id')})" if "hlo_module" in stats else ""


def _gpu_events(plane: Any, device: str) -> Iterator[tuple]:
    for event in (event for line in plane.lines if line.name.startswith("Stream") for event in line.events):
        stats = dict(event.stats)
        yield device, _program(stats), None, stats.get("hlo_op", ""), event.name, event.start_ns, event.end_ns


def _cpu_events(plane: Any, host: str) -> Iterator[tuple]:
    """All devices share the host's plane. An instruction that goes on in other threads has a second event, its end."""
    begun: list[tuple] = []
    ends: dict[Any, float] = {}
    for event in (event for line in plane.lines for event in line.events):
        stats = dict(event.stats)
        if event.name.startswith("end: "):
            ends[stats.get("_c")] = event.start_ns
        elif "hlo_op" in stats and "device_ordinal" in stats:
            names = map(sys.intern, (f"{host}CPU:{stats['device_ordinal']}", _program(stats), stats["hlo_op"]))
            begun.append((*names, stats.get("run_id"), event.start_ns, event.end_ns, stats.get("_p", -1)))
    for device, program, name, run, start, end, link in begun:
        yield device, program, run, name, name, start, max(end, ends.get(link, 0))


def _read_file(path: Path, host: str) -> Trace:
    if (size := path.stat().st_size) > MAX_TRACE_BYTES:
        limit = format_bytes(MAX_TRACE_BYTES)
        raise WorkbenchError(f"{path} has {format_bytes(size)}, and a trace may have {limit}. Trace fewer steps.")
    content = path.read_bytes()
    trace = Trace(pd.DataFrame(), programs_in(content, path))
    planes = list(jax.profiler.ProfileData.from_serialized_xspace(content).planes)
    rows: list[tuple] = []
    for plane in (plane for plane in planes if plane.name.startswith(("/device:GPU", "/device:TPU"))):
        device = host + plane.name.removeprefix("/device:")
        trace.platform = "tpu" if "TPU" in plane.name else "gpu"
        trace.chip = trace.chip or _chip(dict(plane.stats))
        rows += _tpu_events(plane, device) if trace.platform == "tpu" else _gpu_events(plane, device)
    for plane in (plane for plane in planes if plane.name == "/host:CPU" and trace.platform == "cpu"):
        rows += _cpu_events(plane, host)
    trace.events = pd.DataFrame(rows, columns=COLUMNS)
    trace.events[["start", "end"]] /= 1e9
    return trace


def read_trace(path: Path) -> Trace:
    """Reads one file, or those of all hosts in a folder. Each host's programs take the ids that the first gave them."""
    if not path.exists():
        raise WorkbenchError(f"There is no file or folder {path}.")
    files = trace_files(path) if path.is_dir() else [path]
    if not files:
        raise WorkbenchError(f"{path} holds no trace: no file's name ends in {SUFFIX}.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "builtin type .* has no __module__")
        first, *others = (_read_file(file, f"{file.name.removesuffix(SUFFIX)}/" * (len(files) > 1)) for file in files)
    ids = {name.partition("(")[0]: name for name in busiest_first(first.events)[::-1]}
    for other in others:
        busiest = {name.partition("(")[0]: name for name in busiest_first(other.events)[::-1]}
        other.events["program"] = other.events.program.replace(
            {name: ids.get(key, name) for key, name in busiest.items()}
        )
    first.events = pd.concat([each.events for each in (first, *others)]).sort_values("start", ignore_index=True)
    if first.events.empty:
        raise WorkbenchError(f"No device ran anything in {path}. Wait for the results before you stop the trace.")
    return first


def busiest_first(events: pd.DataFrame) -> list[str]:
    """Returns the names of the programs, by the time that their events take."""
    seconds = (events.end - events.start).groupby(events.program).sum().drop("", errors="ignore")
    return list(seconds.sort_values(ascending=False).index)
