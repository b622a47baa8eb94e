"""`profile` and `load_profile`: the measured time of a program, for each instruction and each line."""

import dataclasses
import functools
import os
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import pandas as pd

from workbench.arguments import check_choice, check_path, expand_home
from workbench.devices.hardware import CHIPS, Hardware, find_hardware
from workbench.errors import WorkbenchError, suggest
from workbench.programs import stages
from workbench.programs.audit import context_of
from workbench.programs.dumps import mesh_in
from workbench.programs.profiles import findings, joining, protos, timing
from workbench.programs.profiles.findings import Delay
from workbench.programs.profiles.trace import Trace, busiest_first, read_trace
from workbench.programs.reading.program_text import Context, read
from workbench.programs.report import Report
from workbench.programs.source_lines import Frame
from workbench.sharding.mesh_sizes import Sizes, fill_sizes
from workbench.units import format_count, format_seconds

TRACED_RUNS = 4
MAX_PRINTED = 5


class Profile:
    """One program's measured time. All times are a device's, for one run, as a mean over the devices and the runs.

    Attributes:
      program: Its name in the trace.
      report: The audit of the program inside the trace.
      seconds: From a run's first event to its last.
      runs: How many runs were measured. A warm-up, and a run that the trace cuts short, are left out.
      parts: The seconds of products, attention, other kernels, collectives that were waited for, skew between the
        devices, and idle time. They add up to `seconds`.
      devices: A DataFrame with those parts for each device.
      joined: The share of the devices' time that has an instruction.
      unjoined: The seconds of each kernel that has none.
      findings: What took longer than it should, the most lost time first. Each has `where`, `message` and
        `lost_seconds`.
    """

    def __init__(self, program: str, text: str, context: Context, everything: pd.DataFrame, is_a_loop: bool = True):
        """`everything` is as `Trace.events`. The time between runs counts only if it `is_a_loop` of the user's."""
        self.program = program
        reading = read(text, context)
        self.report: Report = reading.report
        if context.platform == "cpu" and not context.chip:  # a CPU's expected times come from assumed figures
            reading = read(text, dataclasses.replace(context, chip=CHIPS["cpu"]))
        events, instructions = joining.join(reading, everything[everything.program == program])
        if events.empty:
            raise WorkbenchError(f"The trace has no kernel of {program}. Trace at least one whole run of it.")
        once = [name for name, (_, count) in reading.expected.items() if count == 1]
        self.events = events = timing.with_transfers(timing.whole_runs(events, once))
        self.runs = int(events.run.nunique())
        self.devices = timing.parts(events)
        self.parts: dict[str, float] = self.devices.mean().to_dict()
        self.seconds = sum(self.parts.values())
        samples = self.runs * len(self.devices)
        lost = events[events.instruction == ""]
        self.joined = 1 - float(lost.seconds.sum() / (events.seconds.sum() or 1))
        self.unjoined: dict[str, float] = (lost.groupby("kernel").seconds.sum() / samples).to_dict()
        self._table = _table(events, instructions, samples, {name: n for name, (_, n) in reading.expected.items()})
        between_runs = timing.seconds_between_runs(events, everything) if is_a_loop else 0
        found = (
            *findings.slow_instructions(self._table, self.seconds),
            *findings.late_device(events, self.seconds),
            *findings.waiting_for_the_host(self.parts["idle"], between_runs, self.seconds),
        )
        self.findings: list[Delay] = sorted(found, key=lambda each: -each.lost_seconds)

    def table(self, by: str = "instruction") -> pd.DataFrame:
        """Returns the measured `seconds` and the `expected_seconds` of each instruction, the longest first.

        With `by="source"` it has a row for each source line. A collective's time leaves out its wait for other devices.
        """
        check_choice("by", by, ("instruction", "source"))
        if by == "instruction":
            return self._table[["name", "kind", "source", "runs", "seconds", "expected_seconds"]].copy()
        lines = self._table.groupby("source")[["seconds", "expected_seconds"]].sum(min_count=1)
        return lines.sort_values("seconds", ascending=False).reset_index()

    @property
    def seconds_by_frame(self) -> dict[Frame, float]:
        return self._table.groupby("frame", sort=False).seconds.sum().to_dict()

    def __repr__(self) -> str:
        expected = self.report.expected_seconds
        lines = [
            f"{self.program} takes {format_seconds(self.seconds)}, over {format_count(self.runs, 'run')} on "
            f"{len(self.devices)} × {self.report.chip or self.report.platform}"
            + (f", and was expected to take {format_seconds(expected)}" if expected else ""),
            "  " + ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in self.parts.items() if seconds),
        ]
        if self.unjoined:
            longest = max(self.unjoined, key=self.unjoined.__getitem__)
            lines.append(f"  {1 - self.joined:.1%} of the time has no instruction, most of it in {longest:.60}")
        lines += [f"  not read: {note}" for note in self.report.unread[:MAX_PRINTED]]
        lines += [f"{number}. {each!r}" for number, each in enumerate(self.findings[:MAX_PRINTED], 1)]
        if self.findings and self.report.platform == "cpu" and not self.report.chip:
            lines.append("A CPU's expected times are from assumed figures, and its virtual devices share its cores.")
        return "\n".join(lines)


def _table(events: pd.DataFrame, instructions: pd.DataFrame, samples: int, counts: dict[str, Any]) -> pd.DataFrame:
    """An instruction may launch several kernels, so its runs are the program's count, where that is not too high."""
    measured = events.groupby("instruction").own_seconds.agg(["sum", "size"]) / samples
    launches = events.groupby(["instruction", "kernel"]).size().groupby("instruction").max() / samples
    table = instructions.join(measured, how="inner").rename(columns={"sum": "seconds"})
    table["runs"] = pd.concat([launches, pd.Series(counts, dtype=float)], axis=1).min(axis=1)
    table["expected_seconds"] = table.expected_once * table.runs
    return table.sort_values("seconds", ascending=False).rename_axis("name").reset_index()


def _chosen(trace: Trace, wanted: str | None) -> str:
    names = busiest_first(trace.events)
    plain = [name.partition("(")[0] for name in names]
    matching = [name for name, own in zip(names, plain) if wanted in (None, name, own, own.removeprefix("jit_"))]
    if not names:
        raise WorkbenchError(
            "No event of this trace names its program. Trace again with --xla_gpu_enable_command_buffer="
        )
    if not matching:
        raise WorkbenchError(f"The trace has no program {wanted!r}. {suggest(str(wanted), dict.fromkeys(plain))}")
    if matching[0] not in trace.programs:
        raise WorkbenchError(
            f"The trace does not hold the program {matching[0]}. Trace again with enable_hlo_proto on."
        )
    return matching[0]


def _profile_of(trace: Trace, wanted: str | None, known: Context, is_a_loop: bool = True) -> Profile:
    program = _chosen(trace, wanted)
    text, memory = protos.read_program(trace.programs[program], trace.platform)
    devices = trace.events.device[trace.events.program == program].nunique()
    context = dataclasses.replace(
        known,
        platform=trace.platform,
        sizes=known.sizes or mesh_in(text),
        chip=known.chip or trace.chip,
        memory=known.memory or memory,
        devices=devices,
    )
    return Profile(program, text, context, trace.events, is_a_loop)


def load_profile(
    path: str | os.PathLike[str],
    program: str | None = None,
    mesh: Sizes | None = None,
    hardware: str | Hardware | None = None,
) -> Profile:
    """Reads a trace from a CPU, a GPU or a TPU. It needs neither the chip nor the job's code.

    Args:
      path: A folder from `jax.profiler` or `run.profile()`, of which the latest trace is read, or one `.xplane.pb`.
      program: Such as "jit_train_step". By default, the one that took longest.
      mesh: The sizes of the mesh, for a trace that covers only some of the job's hosts.
      hardware: The chip whose figures give the expected times, if the trace's own is not known.

    Returns:
      A profile.

    Example:
      >>> wb.load_profile("traces/job-4711").findings
    """
    check_path("The trace's path", path)
    known = Context("", fill_sizes(mesh) if mesh else {}, None if hardware is None else find_hardware(hardware))
    return _profile_of(read_trace(expand_home(path)), program, known)


def profile(fn: Any, *args: Any, **kwargs: Any) -> Profile:
    """Runs `fn(*args)` on this process's devices, once to warm up and then four times, and measures it.

    Args:
      fn: A function, jitted or not. If it donates arguments, it gets copies, so yours stay as they are.
      *args: Arrays.

    Returns:
      A profile.

    Example:
      >>> wb.profile(step, state, batch).table().head()
    """
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves((args, kwargs))):
        raise WorkbenchError("A profile runs the function, so it needs arrays and not shapes. wb.audit takes shapes.")
    staged = stages.lower(fn, args, kwargs)
    if not staged.inputs:
        raise WorkbenchError("A profile needs a function, and the arrays to call it with.")
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with stages.compiling(staged), tempfile.TemporaryDirectory() as folder:
        compiled = staged.lowered.compile()
        is_jitted = hasattr(fn.func if isinstance(fn, functools.partial) else fn, "lower")
        donates = any(each.donated for each in jax.tree.leaves(staged.lowered.args_info))

        def run() -> None:
            own = jax.tree.map(lambda x: jnp.copy(x) if donates and isinstance(x, jax.Array) else x, (args, kwargs))
            own_args, own_kwargs = jax.block_until_ready(own)
            result = (fn if is_jitted else compiled)(*own_args, **own_kwargs)
            kept = [x for x in jax.tree.leaves(own) if isinstance(x, jax.Array) and not x.is_deleted()]
            jax.block_until_ready((result, kept))  # a step may change its modules in place, and return nothing

        run()
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(TRACED_RUNS):
                run()
        trace = read_trace(Path(folder))
    wanted = next((name for name in busiest_first(trace.events) if not name.startswith("jit_copy(")), None)
    return _profile_of(trace, wanted, context_of(compiled, staged.mesh, staged.names), is_a_loop=False)
