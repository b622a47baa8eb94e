"""`audit`: the collectives, arithmetic, memory and time of a compiled program."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from workbench.devices import runtime
from workbench.devices.hardware import chip_of
from workbench.programs import stages
from workbench.programs.reading.program_text import Context, planned_memory, read, read_program
from workbench.programs.records import Collective, Spec
from workbench.programs.report import Report

__all__ = ["Collective", "Report", "audit", "context_of", "read_compiled", "read_program", "result_specs"]


def spec_of(sharding: Any) -> Spec | None:
    entries = getattr(getattr(sharding, "spec", None), "partitions", None)
    if entries is None:
        return () if getattr(sharding, "is_fully_replicated", False) else None
    return tuple(entry if isinstance(entry, tuple) else (entry,) if isinstance(entry, str) else () for entry in entries)


def result_specs(compiled: jax.stages.Compiled) -> list[Spec | None]:
    return [spec_of(sharding) for sharding in jax.tree.leaves(compiled.output_shardings)]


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
        specs=[spec_of(sharding) for sharding in inputs],
        names={**stages.dotted_endings(compiled.args_info), **(names or {})},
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
    with stages.compiling(staged), stages.without_xlas_advice():
        compiled = staged.compiled or staged.lowered.compile()
    report = read_compiled(compiled, staged.mesh, staged.names)
    return dataclasses.replace(report, unread=report.unread + staged.notes)
