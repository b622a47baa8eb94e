"""`diagnose`: sketches many possible fixes, compiles the most promising, and reports those that are confirmed."""

import collections
import dataclasses
import functools
import math
import sys
import warnings
from collections.abc import Collection, Hashable, Iterator
from typing import Any

from tqdm import tqdm

from workbench.compat import private_jax
from workbench.errors import WorkbenchError
from workbench.programs import stablehlo, stages
from workbench.programs.audit import context_of, result_specs
from workbench.programs.diagnosis import findings
from workbench.programs.diagnosis.editor import Editor, Edits, Site
from workbench.programs.diagnosis.findings import Finding, Findings
from workbench.programs.diagnosis.proposals import FLOPS_PER_BYTE, Proposal, Proposer, cost
from workbench.programs.diagnosis.roles import find_roles
from workbench.programs.diagnosis.sketch import Reshard, Sketch, sketch
from workbench.programs.reading.program_text import planned_memory, read
from workbench.programs.report import Report
from workbench.programs.rows import Row, rows_of

MAX_COMPILES = 8
# A finding must save one of these shares of the program's total, and more than a small program's noise.
TRAFFIC_SHARE = 0.15
TRAFFIC_SHARE_OF_A_CHOICE = 0.4  # where the program may have meant it, as sequence parallelism spends traffic on memory
MEMORY_SHARE = 0.05
DONATED_SHARE = 0.01
FLOPS_SHARE = 0.25
LEAST_BYTES = 2**19
LEAST_FLOPS = 1e8
TOLERATED_GROWTH = 0.1  # of the memory and the work, in a fix for the traffic
_ONLY_DONATIONS = (
    "Only this program's donations are checked. Its specs cannot be edited, because it has unreduced axes, several "
    "meshes, or no annotations for Shardy. wb.audit still explains it."
)
_NEARLY = 0.9  # of the best proposal's gain, within which the likelier mistake is preferred
_AS_SKETCHED = 1.2  # times a sketch's traffic, up to which the compiled program bears it out
_LIKELIEST_FIRST = ("constraint", "out_sharding", "moments", "result", "swapped", "replicated", "missing", "work")


def _traffic(report: Report) -> float:
    """A loop of unknown length counts once, so that such a program can be diagnosed too."""
    return sum((c.bytes or 0) * (1 if c.count is None else c.count) for c in report.collectives)


def _saves(saved: float, total: float, share: float, least: float = LEAST_BYTES) -> bool:
    return saved >= max(share * total, least)


class _Diagnosis:
    """Fixes are tried one on top of another, so that one mistake with many symptoms makes one finding."""

    def __init__(self, staged: stages.Staged, bar: Any):
        self.staged = staged
        self.bar = bar
        self.editor = Editor(staged.lowered, staged.names)
        with stages.compiling(staged):
            compiled = staged.lowered.compile()
        self.compiles = 1
        self.sketches = 0
        bar.update()
        self.context = context_of(compiled, staged.mesh, staged.names)
        self.report, flow = read(compiled.as_text() or "", self.context)
        self.result_specs = result_specs(compiled)
        self.roles = find_roles(self.editor, flow.results, self.report)
        self.fixes: Edits = {}
        self.rejected: set[Hashable] = set()
        self.found: list[tuple[float, Finding]] = []

    @property
    def peak(self) -> int:
        return self.report.peak_bytes or 0

    def _compile(self, edits: Edits, donated: Collection[Site] = ()) -> Report:
        self.compiles += 1
        with stages.compiling(self.staged):
            compiled = private_jax.compile_edited(self.staged.lowered, self.editor.edit(edits, donated))
        self.bar.update()
        specs = [edits.get(site, site.spec) for site in self.editor.arguments]
        context = dataclasses.replace(self.context, specs=specs, memory=planned_memory(compiled.memory_analysis()))
        return read(compiled.as_text(), context)[0]

    def _record(self, finding: Finding, trial: Report) -> None:
        traffic = _traffic(self.report) - _traffic(trial)
        memory = self.peak - (trial.peak_bytes or 0)
        flops = self.report.flops - trial.flops
        shown_flops = flops if abs(flops) >= 0.01 * self.report.flops else 0
        measured = dataclasses.replace(finding, traffic_saved=traffic, memory_saved=memory, flops_saved=shown_flops)
        self.found.append((max(0, traffic) + max(0, memory) + max(0, flops) / FLOPS_PER_BYTE, measured))
        self.report = trial

    def _is_promising(self, proposal: Proposal, now: Sketch, then: Sketch) -> bool:
        """A sketch is rough. Where it reshards a weight, XLA may move activations, so any gain may be a large one."""
        is_better = then.traffic < 0.99 * now.traffic
        traffic = is_better * max(now.traffic - then.traffic, _traffic(self.report) - then.traffic)
        traffic = min(traffic, _traffic(self.report))
        saves_traffic = _saves(traffic, _traffic(self.report), TRAFFIC_SHARE / 2) and proposal.kind != "work"
        saves_memory = proposal.for_memory and _saves(now.held - then.held, self.peak, MEMORY_SHARE)
        saves_work = _saves(now.flops - then.flops, self.report.flops, FLOPS_SHARE, LEAST_FLOPS)
        return saves_traffic and then.flops <= now.flops * (1 + TOLERATED_GROWTH) or saves_memory or saves_work

    def _is_confirmed(self, proposal: Proposal, trial: Report) -> bool:
        now = self.report
        traffic = _traffic(now) - _traffic(trial)
        memory = self.peak - (trial.peak_bytes or 0)
        if trial.flops > now.flops * (1 + TOLERATED_GROWTH) + LEAST_FLOPS:
            return False
        if proposal.for_memory and _saves(memory, self.peak, MEMORY_SHARE):
            return True
        if memory < -TOLERATED_GROWTH * self.peak:
            return False
        if _saves(now.flops - trial.flops, now.flops, FLOPS_SHARE, LEAST_FLOPS):
            is_slower = (trial.seconds or 0) > (now.seconds or 0)
            return not is_slower
        sizes = self.editor.sizes
        splits_less = any(
            stablehlo.ways(new, sizes) < stablehlo.ways(old, sizes) for old, new in proposal.changed.values()
        )
        is_a_choice = splits_less or memory < -MEMORY_SHARE * self.peak or proposal.kind == "missing"
        return _saves(traffic, _traffic(now), TRAFFIC_SHARE_OF_A_CHOICE if is_a_choice else TRAFFIC_SHARE)

    def _ranked(self, proposer: Proposer) -> Iterator[Proposal]:
        """Yields the promising proposals, the best first."""
        proposals = {proposal.key: proposal for proposal in proposer.all()}
        gains: dict[Hashable, float] = {
            key: cost(proposer.now) - cost(proposer.sketch(proposal.edits))
            for key, proposal in proposals.items()
            if self._is_promising(proposal, proposer.now, proposer.sketch(proposal.edits))
        }
        while gains:
            best = max(gains.values())
            near = (proposals[key] for key, gain in gains.items() if gain >= min(best, _NEARLY * best))
            chosen = min(near, key=lambda proposal: (_LIKELIEST_FIRST.index(proposal.kind), len(proposal.subjects)))
            del gains[chosen.key]
            yield chosen
        if proposer.implied and not self.fixes and (proposal := proposer.out_sharding()):
            as_written = sketch(self.editor.edit({}), self.editor.sizes)
            if self._is_promising(proposal, as_written, proposer.now):
                yield proposal

    def _proposer(self) -> Proposer:
        def count_sketch() -> None:
            self.sketches += 1
            self.bar.set_postfix_str(f"{self.sketches} changes sketched", refresh=False)
            self.bar.update(0)

        return Proposer(self.editor, self.roles, self.fixes, self.peak, count_sketch)

    def _misreads(self, proposal: Proposal) -> bool:
        """Returns whether the sketch took a result for less split than the compiler has made it."""
        results = {site: now for site, (now, _) in proposal.changed.items() if site.kind == "result"}
        if self.fixes or len(self.result_specs) != len(self.editor.results):
            return False
        ways = functools.partial(stablehlo.ways, sizes=self.editor.sizes)
        return any(ways(self.result_specs[site.number] or ()) > ways(now) for site, now in results.items())

    def _best_trial(self, proposer: Proposer, budget: int) -> tuple[Proposal, Report] | None:
        """Stops at the first confirmed proposal. If that leaves more traffic than sketched, one more is tried."""
        confirmed: list[tuple[Proposal, Report]] = []
        for proposal in self._ranked(proposer):
            if self.compiles >= budget:
                break
            if (subjects := frozenset(proposal.changed.items())) in self.rejected or self._misreads(proposal):
                continue
            is_last = bool(confirmed)
            trial = self._compile({**proposer.base, **proposal.edits})
            if self._is_confirmed(proposal, trial):
                confirmed.append((proposal, trial))
                is_last |= _traffic(trial) <= _AS_SKETCHED * proposer.sketch(proposal.edits).traffic
            else:
                self.rejected.add(subjects)
            if is_last:
                break
        if len(confirmed) > 1 and _traffic(confirmed[1][1]) < _NEARLY * _traffic(confirmed[0][1]):
            return confirmed[1]
        return next(iter(confirmed), None)

    def try_specs(self, budget: int) -> None:
        while self.compiles < budget and (best := self._best_trial(proposer := self._proposer(), budget)):
            proposal, trial = best
            self._record(self._describe(proposal, proposer), trial)
            self.fixes = {**proposer.base, **proposal.edits}

    def _describe(self, proposal: Proposal, proposer: Proposer) -> Finding:
        """If a change only cures one operation's reshard, that operation may be the better thing to name."""
        plain = findings.describe(proposal, self.editor.of_kind("constraint"), self.editor.blame)
        is_input = proposal.kind == "swapped" and not any(site in self.roles.updates for site in proposal.changed)
        remaining = {reshard.traceback for reshard in proposer.sketch(proposal.edits).reshards}
        for reshard, where, received in self._costly_reshards(proposer.now):
            if reshard.traceback not in remaining and reshard.across and is_input:
                return findings.across_a_split(reshard, where, received, proposal)
            if reshard.traceback not in remaining and reshard.narrowed_to and proposal.kind == "constraint":
                return findings.narrowed(reshard, where, received, plain)
        return plain

    def _costly_reshards(self, made: Sketch) -> Iterator[tuple[Reshard, str, float]]:
        """Yields each line's largest reshard, the line and its bytes, if the compiled program bears the sketch out."""
        by_line = collections.defaultdict(list)
        for reshard in sorted(made.reshards, key=lambda reshard: -reshard.bytes):
            by_line[self.editor.blame(reshard.traceback), bool(reshard.across)].append(reshard)
        rows = [row for row in rows_of(self.report) if not math.isnan(row.bytes)]
        for (line, _), reshards in by_line.items():
            own = [row for row in rows if any(_is_from(row, reshard, row.frame == line) for reshard in reshards)]
            received = sum(row.bytes for row in own)
            if _saves(received, _traffic(self.report), TRAFFIC_SHARE):
                rows = [row for row in rows if row not in own]
                yield reshards[0], str(line or "an unknown line"), received

    def name_what_cannot_be_tried(self) -> None:
        for reshard, where, received in self._costly_reshards(sketch(self.editor.edit(self.fixes), self.editor.sizes)):
            if reshard.across:
                self.found.append((received, findings.across_a_split(reshard, where, received, None)))
            else:
                self.found.append((received / 2, findings.narrowed(reshard, where, received, None)))

    def undonated(self) -> dict[Site, float]:
        """Returns the state that is not donated, with its bytes on a device, if that is enough to matter."""
        held = {
            site: site.bytes / stablehlo.ways(self.fixes.get(site, site.spec) or (), self.editor.sizes)
            for site in self.editor.arguments
            if site in self.roles.updates and not site.is_donated
        }
        return held if _saves(sum(held.values()), self.peak, DONATED_SHARE) else {}

    def try_donating(self) -> None:
        if held := self.undonated():
            trial = self._compile(self.fixes, held)
            if _saves(self.peak - (trial.peak_bytes or 0), self.peak, DONATED_SHARE / 2, LEAST_BYTES / 2):
                self._record(findings.not_donated(list(held), sum(held.values())), trial)


def _is_from(row: Row, reshard: Reshard, is_on_its_line: bool) -> bool:
    """Returns whether a row of the compiled program carries out a reshard of the sketch."""
    is_same_array = math.prod(row.array.shape) == math.prod(reshard.shape)
    if reshard.narrowed_to:
        return row.kind == "all-gather" and row.array.dtype == reshard.dtype and (is_same_array or is_on_its_line)
    lost = {axis.partition(":")[0] for old, new in zip(reshard.before, reshard.after) for axis in set(old) - set(new)}
    is_gradient = "reduce" in row.kind and bool(row.array.name)
    return bool(lost & set(row.axes)) and not is_gradient and (is_same_array or is_on_its_line and not row.array.name)


def diagnose(fn: Any, *args: Any, **kwargs: Any) -> Findings:
    """Names the mistakes in how `fn(*args)` is sharded, and checks each fix by compiling it. It never runs `fn`.

    It looks for a constraint or an argument's spec that forces traffic; large replicated arguments, results or work;
    state that is not donated; an operation across a split dimension; and a gather that is then narrowed. It takes at
    most eight compiles.

    Args:
      fn: As for `wb.audit`, but not a `Compiled`, which can no longer be changed.
      *args: As for `wb.audit`.

    Returns:
      A list of findings, the most expensive first, which is empty for a sound program. Each has `where`, `message`,
      `fix`, and the bytes per device that the fix saves, as `traffic_saved` and `memory_saved`.

    Example:
      >>> for finding in wb.diagnose(step, params, momentum, batch):
      ...     print(finding.where, finding.fix)
    """
    staged = stages.lower(fn, args, kwargs)
    if staged.lowered is None:
        raise WorkbenchError("A compiled program cannot be changed. Diagnose its function, or its Lowered.")
    bar_format = "{desc}: {n_fmt} of at most {total_fmt} compiles |{bar:16}| {elapsed}{postfix}"
    style = {"bar_format": bar_format, "file": sys.stdout, "leave": False, "mininterval": 1, "miniters": 0}
    with tqdm(desc="Diagnosing", total=MAX_COMPILES, **style) as bar:
        diagnosis = _Diagnosis(staged, bar)
        if diagnosis.editor.can_change_specs:
            diagnosis.try_specs(MAX_COMPILES - bool(diagnosis.undonated()))
            diagnosis.name_what_cannot_be_tried()
        elif diagnosis.report.devices > 1:
            warnings.warn(_ONLY_DONATIONS, stacklevel=2)
        if diagnosis.compiles < MAX_COMPILES:
            diagnosis.try_donating()
    return Findings(finding for _, finding in sorted(diagnosis.found, key=lambda pair: -pair[0]))
