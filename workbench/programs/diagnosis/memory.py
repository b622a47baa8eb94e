"""Findings about memory that no spec can cure: captured constants, and a peak that does not fit."""

import collections

from jax.extend.mlir import ir

from workbench.programs import stablehlo
from workbench.programs.diagnosis.editor import Editor
from workbench.programs.diagnosis.findings import MAX_NAMED, Finding
from workbench.programs.diagnosis.proposals import LARGE
from workbench.programs.report import Report
from workbench.units import format_bytes, format_count, notation

_LEAST_CONSTANT_BYTES = 2**20
_SAVED_SHARE = 0.2  # of the peak, from which what is saved for the backward pass is named


def captured_constants(editor: Editor) -> tuple[float, Finding] | None:
    """Returns the finding for arrays that the function closes over, with their bytes, if they are large together."""
    program = editor.program
    attributes = stablehlo.boundary_attributes(stablehlo.functions(program.module)["main"], "arg")
    arrays = [array for array, own in zip(program.arguments, attributes) if "jax.const" in own]
    literals = (each for each in program.operations if each.results and each.kind.endswith(".constant"))
    for each in {each.op: each for each in literals if each.results[0].bytes >= _LEAST_CONSTANT_BYTES}.values():
        value = each.op.attributes["value"]
        arrays += each.results * (not (isinstance(value, ir.DenseElementsAttr) and value.is_splat))
    size = sum(array.bytes for array in arrays)
    if size < LARGE:
        return None
    largest = max(arrays, key=lambda array: array.bytes)
    lines = (editor.blame(each.traceback) for each in program.operations if largest in each.operands)
    return size, Finding(
        str(next(filter(None, lines), "an unknown line")),
        f"The function captures {format_count(len(arrays), 'constant')} of {format_bytes(size)}, such as the "
        f"{notation(largest.dtype, largest.shape)} that is used here. Each device may hold all of that.",
        "Pass them as arguments, each with a spec.",
    )


def does_not_fit(report: Report, has_backward_pass: bool) -> Finding:
    """Names what is saved for the backward pass, or else whatever is largest at the peak."""
    peak, at_peak = report.peak_bytes or 0, report.memory_use.at_peak
    saved = [array for array in at_peak if array.phase == "forward"] * has_backward_pass
    saved_bytes = sum(array.bytes for array in saved)
    is_saved = saved_bytes >= _SAVED_SHARE * peak
    by_place: collections.Counter[str] = collections.Counter()
    for array in saved if is_saved else at_peak:
        by_place[array.name.split("[")[0].split(".")[0] if array.source == "argument" else array.source] += array.bytes
    largest = by_place.most_common(MAX_NAMED)
    capacity = format_bytes(report.capacity or 0)
    message = f"The program does not fit: it needs {format_bytes(peak)} of the chip's {capacity}."
    message += f" It saves {format_bytes(saved_bytes)} for the backward pass." * is_saved
    message += f" The most is {', '.join(f'{format_bytes(size)} from {place}' for place, size in largest)}."
    fix = (
        "Wrap each layer in jax.checkpoint, or use microbatches."
        if is_saved
        else "Use more devices, or a smaller batch."
    )
    return Finding(", ".join(place for place, _ in largest), message, fix)
