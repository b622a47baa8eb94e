"""`load_audit`: reading the programs that XLA dumps, and saved reports."""

import contextlib
import dataclasses
import math
import os
import re
from pathlib import Path

from workbench.arguments import check_path, expand_home
from workbench.devices.hardware import CHIPS, Hardware, chip_of, find_hardware
from workbench.errors import WorkbenchError
from workbench.programs.reading.hlo import stated_devices
from workbench.programs.reading.program_text import Context, device_memory, read
from workbench.programs.records import Spec
from workbench.programs.report import Report, load, text_of
from workbench.sharding.mesh_sizes import Sizes, fill_sizes

_COMPILED = "after_optimizations.txt"
_MOST_COMPARED = 50  # of the longest programs in a dump
_HOW_TO_DUMP = "Run the job with XLA_FLAGS=--xla_dump_to=FOLDER, or save compiled.as_text()."


def _companion(program: Path, ending: str) -> str:
    """Returns the text of another file that XLA dumped for the same program, or nothing."""
    stem = re.sub(rf"\.(sm_[\w.]+?_|gfx\w+?_)?([a-z]+_)?{_COMPILED}$", "", program.name)
    found = (path for path in program.parent.iterdir() if path.name.startswith(f"{stem}."))
    path = next((path for path in found if path.name.endswith(ending)), None)
    return text_of(path) if path and stem != program.name else ""


def mesh_in(unpartitioned: str) -> dict[str, int]:
    """Returns the largest mesh that is named. JAX 0.12 writes `mesh['x'=2]`, and 0.10 `mesh<["x"=2]>`."""
    meshes = [
        {axis: int(size) for axis, size in re.findall(r"""([^'"\\]+)\\?['"]=(\d+)""", axes)}
        for axes in dict.fromkeys(re.findall(r"mesh<?\[([^\]]*)\]", unpartitioned))
    ]
    return max(meshes, key=lambda sizes: math.prod(sizes.values()), default={})


def _specs_in(unpartitioned: str) -> list[Spec | None]:
    specs: dict[int, Spec | None] = {}
    for number, attributes in re.findall(r" parameter\((\d+)\)(.*)", unpartitioned.rpartition("\nENTRY ")[2]):
        dimensions = re.search(r", \[(\{.*?\})\]", attributes)
        entries = re.findall(r"\{([^}]*)\}", dimensions[1]) if dimensions else []
        specs[int(number)] = tuple(tuple(re.findall(r"""['"]([^'"\\,]+)\\?['"]""", entry)) for entry in entries)
    return [specs[number] for number in sorted(specs)]


def _memory_in(assignment: str, platform: str) -> tuple[int, int] | None:
    """Returns the peak and the temporaries, as `memory_analysis()` counts them."""
    allocations = []
    for size, use in re.findall(r"^allocation \d+: size (\d+)(.*)", assignment, re.MULTILINE):
        if not re.search("constant|thread-local", use):
            color = re.search(r"color (\d+)", use)
            allocations.append((int(size), int(color[1]) if color else 0, "preallocated-temp" in use))
    return device_memory(allocations, platform)


def _platform(program: Path, text: str) -> str:
    if "gpu_after" in program.name or re.search(r"fingerprint_before_lhs|__cublas|__triton", text):
        return "gpu"
    return "tpu" if re.search(r":T\(\d", text) else "cpu"


def _check_compiled(path: Path, text: str) -> None:
    header = re.search(r"^HloModule .*", text, re.MULTILINE)
    if not header and not re.search(r"^module @|stablehlo\.", text, re.MULTILINE):
        raise WorkbenchError(f"{path} is neither a saved report nor the text of an XLA program. {_HOW_TO_DUMP}")
    if not header or "is_scheduled=true" not in header[0]:
        raise WorkbenchError(
            f"{path} holds a program that is not compiled yet, so it has no collectives. {_HOW_TO_DUMP}"
        )
    if "\nENTRY " not in text or not re.search(r"^\}", text.rpartition("\nENTRY ")[2], re.MULTILINE):
        raise WorkbenchError(f"{path} is cut short: the program's ENTRY is missing, or has no end.")


def _read_dumped(path: Path, text: str, mesh: Sizes | None, chip: Hardware | None) -> Report:
    _check_compiled(path, text)
    unpartitioned = _companion(path, "before_optimizations.txt")
    sizes = fill_sizes(mesh, stated_devices(text)) if mesh else mesh_in(unpartitioned)
    device = re.search(r'device_description_str: "(.*)"', _companion(path, "gpu_target_config.pbtxt"))
    chip = chip or (chip_of(device[1]) if device else None)
    platform = _platform(path, text)
    memory = _memory_in(_companion(path, "after_optimizations-buffer-assignment.txt"), platform)
    context = Context(platform, sizes, chip, _specs_in(unpartitioned), memory=memory)
    try:
        return read(text, context)[0]
    except (LookupError, StopIteration, TypeError, RecursionError) as error:
        raise WorkbenchError(f"{path} is damaged, or is in a form of HLO that is not known: {error!r:.200}") from error


def _busiest_program(folder: Path, mesh: Sizes | None) -> Path:
    """Returns the dump's program that does the most work. A job compiles many others, such as for its first state."""
    programs = sorted(folder.rglob(f"*{_COMPILED}"), key=lambda path: (-path.stat().st_size, path))
    if not programs:
        raise WorkbenchError(f"{folder} holds no compiled program: no file's name ends in {_COMPILED}. {_HOW_TO_DUMP}")

    def seconds(path: Path) -> float:
        with contextlib.suppress(WorkbenchError):
            report = _read_dumped(path, text_of(path), mesh, CHIPS["h100"])
            return sum(span.seconds for span in report.schedule if span.lane != "collective") * report.devices
        return 0

    return max(programs[:_MOST_COMPARED], key=seconds) if programs[1:] else programs[0]


def load_audit(
    path: str | os.PathLike[str], mesh: Sizes | None = None, hardware: str | Hardware | None = None
) -> Report:
    """Reads a saved report, or audits a program from its dump. It needs neither the devices nor the program's code.

    Args:
      path: A file from `report.save`; a folder from `XLA_FLAGS=--xla_dump_to=FOLDER`, of which the program that
        does the most work is read; or one program's text, from such a folder or from `compiled.as_text()`.
      mesh: The sizes of the mesh, such as "data=2,fsdp=4". A dump names them, and a text alone does not.
      hardware: The chip whose figures give the times, such as "h100". A dump from a GPU names it.

    Returns:
      A report.

    Example:
      >>> wb.load_audit("dumps/job-4711").memory()
    """
    check_path("The audit's path", path)
    chip = None if hardware is None else find_hardware(hardware)
    file = expand_home(path)
    if not file.exists():
        raise WorkbenchError(f"There is no file or folder {file}.")
    notes: tuple[str, ...] = ()
    if file.is_dir():
        others, file = len(list(file.rglob(f"*{_COMPILED}"))) - 1, _busiest_program(file, mesh)
        notes = (f"the dump's {others:,} other programs; to read one, give its file. This is {file.name}",) * bool(
            others
        )
    text = text_of(file)
    if not text.lstrip().startswith("{"):
        report = _read_dumped(file, text, mesh, chip)
        return dataclasses.replace(report, unread=report.unread + notes)
    if mesh or hardware:
        raise WorkbenchError(f"{file} is a saved report, which has its mesh and its hardware. Leave both out.")
    return load(file, Report)
