"""`audit`: the collectives, arithmetic, memory and time of a compiled program, from its text."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from workbench.devices import runtime
from workbench.devices.hardware import Hardware, chip_of
from workbench.errors import WorkbenchError
from workbench.programs import stages
from workbench.programs.reading import hlo
from workbench.programs.reading.flow import Argument, Flow
from workbench.programs.reading.liveness import memory_use
from workbench.programs.reading.places import Places
from workbench.programs.reading.schedule import waits_by_collective
from workbench.programs.reading.walk import Reader
from workbench.programs.records import Collective, Spec
from workbench.programs.report import Report
from workbench.sharding.pipeline_schedule import PipelineSchedule

# The built-in model names the scope of its attention. A fused kernel is known in anyone's program.
_ATTENTION_MARKS = {
    "plain": r'op_name="[^"]*attention_plain',
    "blockwise": r'op_name="[^"]*attention_blockwise',
    "tokamax": r'op_name="[^"]*attention_tokamax',
    "cudnn": r"__cudnn\$fmha",
    "splash": r"splash_m[hq]a_",
}
__all__ = ["Collective", "Report", "audit", "context_of", "read_compiled", "read_program", "result_specs"]


@dataclasses.dataclass(frozen=True)
class Context:
    """What a program's text does not say.

    Attributes:
      sizes: Of the mesh's axes.
      specs: Of the arguments, in order.
      names: Better names for arguments than the text's.
      memory: The compiler's plan, as the bytes at the peak and the temporaries among them.
    """

    platform: str
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    chip: Hardware | None = None
    specs: Sequence[Spec | None] = ()
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    memory: tuple[int, int] | None = None


def planned_memory(analysis: Any) -> tuple[int, int] | None:
    """Returns `Context.memory` for what `memory_analysis()` gives."""
    if analysis is None:
        return None
    held = analysis.argument_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    return held + analysis.temp_size_in_bytes, analysis.temp_size_in_bytes


def _arguments(module: hlo.Module, context: Context) -> list[Argument]:
    parameters = module.computations[module.entry].parameters
    specs = context.specs if len(context.specs) == len(parameters) else [None] * len(parameters)
    names = (parameters[number].scope or f"argument {number}" for number in range(len(parameters)))
    return [Argument(context.names.get(name, name.removesuffix(".value")), spec) for name, spec in zip(names, specs)]


def _pipeline(text: str) -> PipelineSchedule | None:
    """The decoder's pipeline has its schedule's sizes in the name of its scope."""
    scope = re.search(r'op_name="[^"]*pipeline_(\d+)_(\d+)_(\d+)_(\d+)\b', text)
    return PipelineSchedule(*map(int, scope.groups())) if scope else None


def read(text: str, context: Context) -> tuple[Report, Flow]:
    """Returns the report, and how the arguments flow through the program."""
    module = hlo.Module(text)
    if not module.entry:
        raise WorkbenchError("This backend gives no text of its compiled program, so there is nothing to audit.")
    sizes = dict(context.sizes) if math.prod(context.sizes.values()) == module.devices else {}
    arguments = _arguments(module, context)
    flow = Flow(module, sizes, arguments)
    places = Places(module)
    chip = context.chip
    reader = Reader(module, sizes, chip, flow, places)
    cost = reader.walk(module.entry, 1)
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
    )
    return report, flow


def read_program(
    text: str, sizes: Mapping[str, int], platform: str, memory: Any = None, chip: Hardware | None = None
) -> Report:
    """Reads the text of a program that was compiled for a mesh of `sizes`."""
    return read(text, Context(platform, sizes, chip, memory=planned_memory(memory)))[0]


def _spec_of(sharding: Any) -> Spec | None:
    entries = getattr(getattr(sharding, "spec", None), "partitions", None)
    if entries is None:
        return None
    return tuple(entry if isinstance(entry, tuple) else (entry,) if isinstance(entry, str) else () for entry in entries)


def result_specs(compiled: jax.stages.Compiled) -> list[Spec | None]:
    return [_spec_of(sharding) for sharding in jax.tree.leaves(compiled.output_shardings)]


def context_of(
    compiled: jax.stages.Compiled, mesh: Mesh | None = None, names: Mapping[str, str] | None = None
) -> Context:
    """By default, the mesh and the chip are those of the program's inputs or outputs."""
    inputs = jax.tree.leaves(compiled.input_shardings)
    shardings = inputs + jax.tree.leaves(compiled.output_shardings)
    mesh = mesh or stages.mesh_of(shardings)
    device = next(iter(shardings[0].device_set)) if shardings else runtime.target_of(mesh)
    return Context(
        platform=device.platform,
        sizes=dict(mesh.shape) if mesh else {},
        chip=chip_of(device.device_kind),
        specs=[_spec_of(sharding) for sharding in inputs],
        names=names or {},
        memory=planned_memory(compiled.memory_analysis()),
    )


def read_compiled(
    compiled: jax.stages.Compiled, mesh: Mesh | None = None, names: Mapping[str, str] | None = None
) -> Report:
    return read(compiled.as_text() or "", context_of(compiled, mesh, names))[0]


def audit(fn: Any, *args: Any, **kwargs: Any) -> Report:
    """Compiles `fn(*args)`, never runs it, and reports its collectives, FLOPs, memory and time per device.

    Args:
      fn: Any function that `jax.jit` takes, or one that JAX, Flax or Equinox has jitted. It may also be a `Lowered`
        or a `Compiled`, with any compiler options, and then it takes no arguments.
      *args: Arrays, or `ShapeDtypeStruct`s with shardings. Their mesh is the ambient one while `fn` is traced,
        and its devices are what `fn` is compiled for.

    Returns:
      A report. Check its `unread` before you trust a total.

    Example:
      >>> rows = NamedSharding(wb.make_mesh("x=8", hardware="h100"), P("x"))
      >>> wb.audit(lambda x: x.sum(0), jax.ShapeDtypeStruct((1024, 4096), "float32", sharding=rows)).bytes
      28672
    """
    staged = stages.lower(fn, args, kwargs)
    with stages.compiling(staged):
        compiled = staged.compiled or staged.lowered.compile()
    report = read_compiled(compiled, staged.mesh, staged.names)
    return dataclasses.replace(report, unread=report.unread + staged.notes)
