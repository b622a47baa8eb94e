"""From the text of a compiled program to its report."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from workbench.devices.hardware import Hardware
from workbench.errors import WorkbenchError
from workbench.programs.reading import hlo
from workbench.programs.reading.flow import Argument, Flow
from workbench.programs.reading.liveness import memory_use
from workbench.programs.reading.places import Places
from workbench.programs.reading.schedule import waits_by_collective
from workbench.programs.reading.walk import Reader
from workbench.programs.records import CAPTURED, Spec
from workbench.programs.report import Report
from workbench.sharding.pipeline_schedule import PipelineSchedule

# The built-in model names the scope of its attention. A fused kernel is known in anyone's program.
_ATTENTION_MARKS = {
    "plain": r'op_name="[^"]*attention_plain',
    "blockwise": r'op_name="[^"]*attention_blockwise',
    "tokamax": r'op_name="[^"]*attention_tokamax',
    "cudnn": r"__cudnn\$fmha",
    "transformer engine": r'custom_call_target="te_fused_attn',
    "splash": r"splash_m[hq]a_",
}


@dataclasses.dataclass(frozen=True)
class Context:
    """What a program's text does not say.

    Attributes:
      sizes: Of the mesh's axes.
      specs: Of the arguments, in order.
      names: Better names for arguments than the text's.
      memory: The compiler's plan, as the bytes at the peak and the temporaries among them.
      devices: Their count, where neither the mesh nor the text gives it.
    """

    platform: str
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    chip: Hardware | None = None
    specs: Sequence[Spec | None] = ()
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    memory: tuple[int, int] | None = None
    devices: int | None = None


def planned_memory(analysis: Any) -> tuple[int, int] | None:
    """Returns `Context.memory` for what `memory_analysis()` gives."""
    if analysis is None:
        return None
    held = analysis.argument_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    return held + analysis.temp_size_in_bytes, analysis.temp_size_in_bytes


def device_memory(allocations: Sequence[tuple[int, int, bool]], platform: str) -> tuple[int, int] | None:
    """Returns `Context.memory` for a plan's allocations, each as its bytes, its colour and whether it is temporary.

    Colour 5 is the host's memory. On a TPU, any colour but 0 is one of the chip's own small memories, such as VMEM.
    """
    kept = [each for each in allocations if (each[1] == 0 if platform == "tpu" else each[1] != 5)]
    temporary = sum(size for size, _, is_temporary in kept if is_temporary)
    return (sum(size for size, *_ in kept), temporary) if kept else None


def better_name(name: str, names: Mapping[str, str]) -> str:
    """Returns an argument's path as the user knows it. `names` replaces whole names, or else their longest ending."""
    ending = name if name in names else max(filter(name.endswith, names), key=len, default="")
    return (name.removesuffix(ending) + names.get(ending, "")).removesuffix(".value")


def _arguments(module: hlo.Module, context: Context) -> list[Argument]:
    """JAX passes the large arrays that a function closes over before its arguments, and gives them no name."""
    parameters = module.computations[module.entry].parameters
    captured = len(parameters) - len(context.specs) if context.specs else 0
    specs = [None] * captured + list(context.specs) if context.specs and captured >= 0 else [None] * len(parameters)
    has_names = any(op.scope and not op.scope.startswith("Arg_") for op in parameters.values())
    arguments = []
    for number, spec in enumerate(specs):
        name = parameters[number].scope or f"argument {number}"
        is_captured = number < captured or has_names and name.startswith(("Arg_", "argument "))
        is_array = bool(parameters[number].results[0].shape)
        arguments.append(Argument(CAPTURED if is_captured and is_array else better_name(name, context.names), spec))
    return arguments


def _pipeline(text: str) -> PipelineSchedule | None:
    """The decoder's pipeline has its schedule's sizes in the name of its scope."""
    scope = re.search(r'op_name="[^"]*pipeline_(\d+(?:_\d+){3,4})\b', text)
    return PipelineSchedule(*map(int, scope[1].split("_"))) if scope else None


class Reading(NamedTuple):
    """A program's report, with what it was made from.

    Attributes:
      expected: By instruction, its time at measured rates for one run, and how often it runs.
    """

    report: Report
    flow: Flow
    module: hlo.Module
    places: Places
    expected: Mapping[str, tuple[float, int | None]]


def read(text: str, context: Context) -> Reading:
    module = hlo.Module(text, math.prod(context.sizes.values()) if context.sizes else context.devices)
    if not module.entry:
        raise WorkbenchError("This backend gives no text of its compiled program, so there is nothing to audit.")
    sizes = dict(context.sizes) if math.prod(context.sizes.values()) == module.devices else {}
    arguments = _arguments(module, context)
    flow = Flow(module, sizes, arguments)
    places = Places(module)
    chip = context.chip
    reader = Reader(module, sizes, chip and chip.at_peak(), flow, places)
    cost = reader.walk(module.entry, 1)
    realistic = Reader(module, sizes, chip, flow, places) if chip else reader
    expected = realistic.walk(module.entry, 1) if chip else cost
    if module.devices == 1 and reader.collectives:
        reader.unread["the number of devices, which this text does not state; give the mesh"] = True
    if context.memory is None:
        reader.unread["the compiler's plan of memory; memory() is worked out from the program alone"] = False
    peak, temporary = context.memory or (None, None)
    waits = waits_by_collective(cost.spans)
    collectives = (dataclasses.replace(c, waiting_seconds=waits[at]) for at, c in enumerate(reader.collectives))
    is_unsized = any(math.isnan(collective.total_bytes) for collective in reader.collectives)
    seconds = math.nan if is_unsized else cost.seconds
    report = Report(
        collectives=tuple(collectives),
        flops=cost.flops,
        peak_bytes=peak,
        temporary_bytes=temporary,
        devices=module.devices,
        platform=context.platform,
        unread=tuple(reader.unread),
        seconds=seconds if chip else None,
        waiting_seconds=max(seconds - cost.busy, 0.0) if chip else None,
        products=cost.products,
        chip=chip.name if chip else None,
        attention=tuple(form for form, mark in _ATTENTION_MARKS.items() if re.search(mark, text)),
        is_lower_bound=any(reader.unread.values()),
        mesh=sizes,
        schedule=cost.spans,
        memory_use=memory_use(module, flow, places, arguments),
        pipeline=_pipeline(text),
        expected_seconds=(math.nan if is_unsized else expected.seconds) if chip else None,
        capacity=chip.usable_memory if chip else None,
    )
    return Reading(report, flow, module, places, realistic.priced)


def read_program(
    text: str, sizes: Mapping[str, int], platform: str, memory: Any = None, chip: Hardware | None = None
) -> Report:
    """Reads the text of a program that was compiled for a mesh of `sizes`."""
    return read(text, Context(platform, sizes, chip, memory=planned_memory(memory)))[0]
