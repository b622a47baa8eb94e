"""`diagnose`: sketches many possible fixes, compiles the most promising, and reports those that are confirmed."""

import collections
import dataclasses
import functools
import math
import sys
import typing
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import jax
from jax.extend.mlir import ir
from tqdm import tqdm

from workbench.compat import private_jax
from workbench.devices.hardware import CHIPS
from workbench.errors import WorkbenchError
from workbench.programs import stablehlo, stages
from workbench.programs.audit import context_of, result_specs, spec_of
from workbench.programs.diagnosis import findings, judging, memory, obstacles
from workbench.programs.diagnosis.editor import Editor, Edits
from workbench.programs.diagnosis.findings import Finding, Findings
from workbench.programs.diagnosis.judging import TRAFFIC_SHARE, saves, traffic
from workbench.programs.diagnosis.nearest import Planning
from workbench.programs.diagnosis.obstacles import Obstacle
from workbench.programs.diagnosis.proposals import FLOPS_PER_BYTE, Kind, Proposal, Proposer, Subject, cost
from workbench.programs.diagnosis.sites import Site
from workbench.programs.diagnosis.sketch import Narrowed, Sketch
from workbench.programs.diagnosis.state import find_state
from workbench.programs.reading.program_text import planned_memory, read
from workbench.programs.report import Report
from workbench.programs.rows import rows_of
from workbench.units import format_bytes

MAX_COMPILES = 8
_NEARLY = 0.9  # of the best proposal's gain, within which the likelier mistake is preferred
_AS_SKETCHED = 1.2  # times a sketch's traffic, up to which the compiled program bears it out
_UNEXPLAINED = 4  # times the plan's sketched traffic. A CPU widens bfloat16, and has no reduce-scatter
_LIKELIEST_FIRST = typing.get_args(Kind)


class _Diagnosis:
    """Fixes are tried one on top of another, so that one mistake with many symptoms makes one finding."""

    def __init__(self, staged: stages.Staged, bar: Any):
        self.staged = staged
        self.bar = bar
        with stages.compiling(staged):
            compiled = staged.lowered.compile()
        self.compiles = 1
        self.sketches = 0
        bar.update()
        self.context = context_of(compiled, staged.mesh, staged.names)
        self.editor = Editor(staged.lowered, self.context.names, self.context.sizes)
        self.report, flow, *_ = read(compiled.as_text() or "", self.context)
        self.result_specs = result_specs(compiled)
        self.state = find_state(self.editor, flow.results)
        self.fixes: Edits = {}
        self.rejected: set[Hashable] = set()
        self.found: list[tuple[float, Finding]] = []
        self.unchecked: list[str] = []
        if any(each.count is None for each in self.report.collectives):
            self.unchecked.append("A loop's length is not known, so its traffic counts for one pass.")

    @property
    def peak(self) -> int:
        return self.report.peak_bytes or 0

    def _count_sketch(self) -> None:
        self.sketches += 1
        self.bar.set_postfix_str(f"{self.sketches} changes sketched", refresh=False)
        self.bar.update(0)

    @functools.cached_property
    def _subject(self) -> Subject:
        specs = ((path, array.shape, spec_of(getattr(array, "sharding", None))) for path, array in self.staged.inputs)
        inputs = [
            (path, shape, spec + ((),) * (len(shape) - len(spec))) for path, shape, spec in specs if spec is not None
        ]
        inputs += [(site.name, site.shape, site.spec) for site in self.editor.arguments if site.spec]
        planning = Planning(self.editor, self.state, self.context.chip or CHIPS["h100"])
        return Subject(self.editor, self.state, planning, inputs, self._count_sketch)

    @functools.cached_property
    def proposer(self) -> Proposer:
        return Proposer(self._subject, self.fixes, self.peak)

    def _compile(self, edits: Edits, donated: Collection[Site] = ()) -> Report:
        """Returns an edited program's report. One that the compiler refuses saves nothing, and has the present one."""
        with stages.compiling(self.staged):
            try:
                module = self.editor.edit(edits, donated)
                self.compiles += 1
                compiled = private_jax.compile_edited(self.staged.lowered, module)
            except (ir.MLIRError, jax.errors.JaxRuntimeError):
                return self.report
        self.bar.update()
        specs = [edits.get(site, site.spec) for site in self.editor.arguments]
        context = dataclasses.replace(self.context, specs=specs, memory=planned_memory(compiled.memory_analysis()))
        return read(compiled.as_text(), context)[0]

    def _record(self, finding: Finding, before: Report, after: Report) -> None:
        received = traffic(before) - traffic(after)
        held = (before.peak_bytes or 0) - (after.peak_bytes or 0)
        flops = before.flops - after.flops
        shown_flops = flops if abs(flops) >= 0.01 * before.flops else 0
        measured = dataclasses.replace(finding, traffic_saved=received, memory_saved=held, flops_saved=shown_flops)
        self.found.append((max(0, received) + max(0, held) + max(0, flops) / FLOPS_PER_BYTE, measured))

    def _accept(self, finding: Finding, edits: Edits, trial: Report) -> None:
        self._record(finding, self.report, trial)
        self.fixes, self.report = edits, trial
        vars(self).pop("proposer", None)

    def _is_promising(self, proposal: Proposal) -> bool:
        then = self.proposer.sketch(proposal.edits)
        if proposal.kind == "repeated":
            return judging.saves_work(self.proposer.now, then, self.report.flops)
        return judging.is_promising(self.report, self.proposer.now, then, proposal.is_for_memory)

    def _is_confirmed(self, proposal: Proposal, trial: Report) -> bool:
        ways = functools.partial(stablehlo.ways, sizes=self.editor.sizes)
        splits_less = any(ways(new) < ways(old) for old, new in proposal.changed.values())
        is_a_choice = splits_less or proposal.kind in ("missing", "several")
        return judging.is_confirmed(self.report, trial, proposal.is_for_memory, is_a_choice)

    def _ranked(self) -> Iterator[Proposal]:
        """Yields the promising proposals, the best first, and at last the fewest changes that near the plan."""
        proposer = self.proposer
        proposals = {each.key: each for each in proposer.single_changes() if self._is_promising(each)}
        gains = {key: cost(proposer.now) - cost(proposer.sketch(each.edits)) for key, each in proposals.items()}
        while gains:
            best = max(gains.values())
            near = (proposals[key] for key, gain in gains.items() if gain >= min(best, _NEARLY * best))
            chosen = min(near, key=lambda proposal: (_LIKELIEST_FIRST.index(proposal.kind), len(proposal.subjects)))
            del gains[chosen.key]
            yield chosen
        if self._is_promising(proposer.whole_plan()) and (fewest := proposer.fewest_changes()).changed:
            yield fewest

    def _misreads(self, proposal: Proposal) -> bool:
        """Returns whether the sketch took a result for less split than the compiler has made it."""
        results = {site: now for site, (now, _) in proposal.changed.items() if site.kind == "result"}
        if self.fixes or len(self.result_specs) != len(self.editor.results):
            return False
        ways = functools.partial(stablehlo.ways, sizes=self.editor.sizes)
        return any(ways(self.result_specs[site.number] or ()) > ways(now) for site, now in results.items())

    def _best_trial(self, budget: int) -> tuple[Proposal, Report] | None:
        """Stops at the first confirmed proposal. If that leaves more traffic than sketched, one more is tried."""
        confirmed: list[tuple[Proposal, Report]] = []
        for proposal in self._ranked():
            if (subjects := frozenset(proposal.changed.items())) in self.rejected or self._misreads(proposal):
                continue
            if self.compiles >= budget:
                self.unchecked += [f"Some changes were not tried, since {MAX_COMPILES} compiles were used up."]
                break
            is_last = bool(confirmed)
            trial = self._compile({**self.proposer.base, **proposal.edits})
            if self._is_confirmed(proposal, trial):
                confirmed.append((proposal, trial))
                is_last |= traffic(trial) <= _AS_SKETCHED * self.proposer.sketch(proposal.edits).traffic
            else:
                self.rejected.add(subjects)
            if is_last:
                break
        if len(confirmed) > 1 and traffic(confirmed[1][1]) < _NEARLY * traffic(confirmed[0][1]):
            return confirmed[1]
        return next(iter(confirmed), None)

    def try_specs(self, budget: int) -> None:
        while best := self._best_trial(budget):
            proposal, trial = best
            edits = {**self.proposer.base, **proposal.edits}
            self._accept(self._describe(proposal, edits, trial), edits, trial)

    def _describe(self, proposal: Proposal, edits: Edits, trial: Report) -> Finding:
        """If a change only cures one operation's reshard, that operation may be the better thing to name."""
        plain = findings.describe(proposal, self.editor.of_kind("constraint"), self.editor.blame)
        if proposal.kind == "moved" and not any(site in self.state.updates for site in proposal.changed):
            remaining = {obstacle.line for obstacle in self._obstacles(edits, trial)}
            for obstacle in self._obstacles(self.fixes, self.report):
                if obstacle.line not in remaining and not obstacle.local_specs and not obstacle.is_random:
                    return findings.of_an_obstacle(obstacle, proposal)
        if proposal.kind == "constraint":
            still_narrowed = {array.traceback for array in self.proposer.sketch(proposal.edits).narrowed}
            for array, where, received in self._costly_narrowings(self.proposer.now):
                if array.traceback not in still_narrowed:
                    return findings.narrowed(array, where, received, plain)
        return plain

    def _obstacles(self, edits: Edits, report: Report) -> list[Obstacle]:
        if traffic(report) < judging.LEAST_BYTES:
            return []
        roles = self._subject.planning.roles
        weights = {site.name for site in self.editor.arguments if roles.is_weight(site.array)}
        found = obstacles.find_obstacles(self.editor, edits, rows_of(report), weights)
        return [obstacle for obstacle in found if saves(obstacle.bytes, traffic(report), TRAFFIC_SHARE)]

    def _costly_narrowings(self, made: Sketch) -> Iterator[tuple[Narrowed, str, float]]:
        """Yields each line's largest narrowed gather, the line and its bytes, as far as the program has them."""
        by_line = collections.defaultdict(list)
        for array in sorted(made.narrowed, key=lambda array: -array.bytes):
            by_line[self.editor.blame(array.traceback)].append(array)
        rows = [row for row in rows_of(self.report) if row.kind == "all-gather" and not math.isnan(row.bytes)]
        for line, arrays in by_line.items():
            sizes = {math.prod(array.shape) for array in arrays}
            alike = (row for row in rows if row.array.dtype == arrays[0].dtype)
            own = [row for row in alike if row.frame == line or math.prod(row.array.shape) in sizes]
            received = sum(row.bytes for row in own)
            if saves(received, traffic(self.report), TRAFFIC_SHARE):
                rows = [row for row in rows if row not in own]
                yield arrays[0], str(line or "an unknown line"), received

    def _try_shard_map(self, obstacle: Obstacle) -> None:
        edits = {**self.fixes, **obstacles.in_shard_map(self.editor, obstacle)}
        trial = self._compile(edits)
        if judging.is_confirmed(self.report, trial):
            self._accept(findings.of_an_obstacle(obstacle), edits, trial)

    def try_the_flag(self, lower_again: Callable[[], stages.Staged]) -> "_Diagnosis":
        """Returns the diagnosis to go on with. That is another program's if random numbers cannot be partitioned."""
        suspects = self._obstacles({}, self.report) if self.editor.has_random_numbers else []
        obstacle = next((each for each in suspects if each.is_random), None)
        if obstacle and not self.staged.inputs:
            self.found.append((2 * obstacle.bytes, findings.of_an_obstacle(obstacle)))
        if not obstacle or not self.staged.inputs:
            return self
        with jax.threefry_partitionable(True):
            fixed = _Diagnosis(lower_again(), self.bar)
        fixed.compiles += self.compiles
        fixed._record(findings.of_an_obstacle(obstacle), self.report, fixed.report)
        return fixed

    def try_operations(self, budget: int) -> None:
        for obstacle in (each for each in self._obstacles(self.fixes, self.report) if not each.is_random):
            if not obstacle.local_specs:
                self.found.append((obstacle.bytes, findings.of_an_obstacle(obstacle)))
            elif self.compiles < budget:
                self._try_shard_map(obstacle)
        for array, where, received in self._costly_narrowings(self.proposer.now):
            self.found.append((received / 2, findings.narrowed(array, where, received, None)))

    def note_what_is_left(self) -> None:
        if any(each.kind == stablehlo.MANUAL for each in self.editor.program.operations):
            self.unchecked.append("Inside a shard_map, only the gathers were checked.")
        elif not self.found and traffic(self.report) >= judging.LEAST_BYTES:
            planned = self.proposer.sketch(self.proposer.whole_plan().edits).traffic
            if traffic(self.report) > _UNEXPLAINED * planned:
                self.unchecked.append(
                    f"A plan for this mesh would receive about {format_bytes(planned)}, and the program receives "
                    f"{format_bytes(traffic(self.report))}. No cause was found, and the most is from "
                    f"{rows_of(self.report)[0].source}."
                )

    def undonated(self) -> dict[Site, float]:
        """Returns the state that is not donated, with its bytes on a device, if that is enough to matter."""
        held = {
            site: site.bytes / stablehlo.ways(self.fixes.get(site, site.spec) or (), self.editor.sizes)
            for site in self.editor.arguments
            if site in self.state.updates and not site.is_donated
        }
        return held if saves(sum(held.values()), self.peak, judging.DONATED_SHARE) else {}

    def try_memory(self) -> None:
        if held := self.undonated():
            trial = self._compile(self.fixes, held)
            if saves(
                self.peak - (trial.peak_bytes or 0), self.peak, judging.DONATED_SHARE / 2, judging.LEAST_BYTES / 2
            ):
                self._accept(findings.not_donated(list(held), sum(held.values())), self.fixes, trial)
        if captured := memory.captured_constants(self.editor):
            self.found.append(captured)
        if self.report.fits is False:
            excess = self.peak - (self.report.capacity or 0)
            self.found.append((excess, memory.does_not_fit(self.report, self.editor.has_backward_pass)))


def diagnose(fn: Any, *args: Any, **kwargs: Any) -> Findings:
    """Names the mistakes in how `fn(*args)` is sharded, and checks each fix by compiling it. It never runs `fn`.

    It compares the program with good plans for its mesh, and tries the differences. It also names operations that XLA
    cannot partition, and what wastes memory. It takes at most eight compiles.

    Args:
      fn: As for `wb.audit`, but not a `Compiled`, which can no longer be changed.
      *args: As for `wb.audit`.

    Returns:
      A list of findings, the most expensive first, which is empty for a sound program. Each has `where`, `message`,
      `fix`, and the bytes per device that the fix saves, as `traffic_saved` and `memory_saved`. The list's `unchecked`
      names any part of the program that could not be judged.

    Example:
      >>> for finding in wb.diagnose(step, params, momentum, batch):
      ...     print(finding.where, finding.fix)
    """
    staged = stages.lower(fn, args, kwargs)
    if staged.lowered is None:
        raise WorkbenchError("A compiled program cannot be changed. Diagnose its function, or its Lowered.")
    bar_format = "{desc}: {n_fmt} of at most {total_fmt} compiles |{bar:16}| {elapsed}{postfix}"
    style = {"bar_format": bar_format, "file": sys.stdout, "leave": False, "mininterval": 1, "miniters": 0}
    with tqdm(desc="Diagnosing", total=MAX_COMPILES, **style) as bar, stages.without_xlas_advice():
        diagnosis = _Diagnosis(staged, bar)
        budget = MAX_COMPILES - bool(diagnosis.undonated())
        if diagnosis.report.devices > 1 and not diagnosis.editor.obstacle:
            diagnosis = diagnosis.try_the_flag(lambda: stages.lower(fn, args, kwargs))
            diagnosis.try_specs(budget - 1)
            diagnosis.try_operations(budget)
            diagnosis.note_what_is_left()
        elif diagnosis.report.devices > 1:
            diagnosis.unchecked.append(f"The program's specs were not checked, because {diagnosis.editor.obstacle}.")
            warnings.warn(diagnosis.unchecked[-1], stacklevel=2)
        elif staged.mesh is None and jax.device_count() > 1:
            diagnosis.unchecked.append("No argument is on a mesh, so only the memory of one device was checked.")
        diagnosis.try_memory()
    found = Findings(finding for _, finding in sorted(diagnosis.found, key=lambda pair: -pair[0]))
    found.unchecked = tuple(dict.fromkeys(diagnosis.unchecked))
    return found
