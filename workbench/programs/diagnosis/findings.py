"""What a diagnosis says: where a mistake is, why it costs, and what to change."""

import collections
import dataclasses
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from workbench.programs.diagnosis.obstacles import Obstacle
from workbench.programs.diagnosis.proposals import Proposal
from workbench.programs.diagnosis.sites import Site
from workbench.programs.diagnosis.sketch import Narrowed
from workbench.programs.records import Spec
from workbench.programs.source_lines import Blame, telling_frames
from workbench.units import format_bytes, format_count, format_flops, format_spec, notation

MAX_NAMED = 3
_COLUMNS = 100
_WRAPPER = textwrap.TextWrapper(_COLUMNS, "   ", "   ", break_long_words=False)
_NEGLIGIBLE = 1024


@dataclasses.dataclass(frozen=True, repr=False)
class Finding:
    """One mistake.

    Attributes:
      where: `file.py:line`, or the path of an argument or a result. Several are separated by commas.
      message: What is wrong, and why that costs.
      fix: What to change.
      traffic_saved, memory_saved, flops_saved: For each device, from compiling the fix on top of those that were tried
        before it. A fix may cost some of one to save another. None if it cannot be tried.
    """

    where: str
    message: str
    fix: str
    traffic_saved: float | None = None
    memory_saved: int | None = None
    flops_saved: float | None = None

    def _outcome(self) -> str:
        if self.traffic_saved is None or self.memory_saved is None:
            return "This was not tried, since it needs a change to the code."
        amounts = [
            (self.traffic_saved, f"{format_bytes(abs(self.traffic_saved))} of traffic"),
            (self.memory_saved, f"{format_bytes(abs(self.memory_saved))} of memory"),
            (self.flops_saved or 0, format_flops(abs(self.flops_saved or 0))),
        ]
        saves = " and ".join(text for amount, text in amounts if amount > 0)
        costs = " and ".join(text for amount, text in amounts if amount < -_NEGLIGIBLE)
        return f"Compiled with this fix, each device saves {saves or 'nothing'}{costs and f', for another {costs}'}."

    def __repr__(self) -> str:
        paragraphs = (self.message, f"Fix: {self.fix}", self._outcome())
        lines = (_WRAPPER.fill(text) for text in paragraphs)
        return "\n".join([self.where, *lines])


class Findings(list[Finding]):
    """A list that prints for reading. `unchecked` names what the diagnosis could not look at, or could not explain."""

    unchecked: tuple[str, ...] = ()

    def __repr__(self) -> str:
        parts = [f"{number}. {finding!r}" for number, finding in enumerate(self, 1)]
        if not parts:
            parts = ["There is no finding, but not all was checked." if self.unchecked else "No mistake was found."]
        return "\n\n".join(parts + [textwrap.fill(note, _COLUMNS) for note in self.unchecked])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


def paths(sites: Iterable[Site]) -> str:
    """Names a few arrays by their paths. Where paths differ only in a number, as layers do, a star stands for it."""
    alike = collections.defaultdict(list)
    for site in sites:
        alike[re.sub(r"\d+", "", site.name)].append(re.split(r"(\d+)", site.name))
    names: list[str] = []
    for own in alike.values():
        is_few = len(own) <= MAX_NAMED and len(alike) == 1
        starred = "".join(parts[0] if len(set(parts)) == 1 else "*" for parts in zip(*own))
        names += map("".join, own) if is_few else [starred]
    return ", ".join(names[:MAX_NAMED]) + f" and {len(names) - MAX_NAMED} more" * (len(names) > MAX_NAMED)


def _lines(sites: Sequence[Site], peers: Sequence[Site], blame: Blame) -> str:
    """A line that also makes constraints that are sound is a helper's, so its caller is named."""
    own_paths = {tuple(telling_frames(each.traceback)) for each in sites}
    sound = (peer for peer in peers if all(peer.spec != site.spec for site in sites))
    others = [path for path in (tuple(telling_frames(peer.traceback)) for peer in sound) if path not in own_paths]
    lines = []
    for site in sites:
        frames = telling_frames(site.traceback)
        blamed = blame(site.traceback)
        outward = frames[frames.index(blamed) :] if blamed in frames else []
        lines.append(next((frame for frame in outward if not any(frame in path for path in others)), blamed))
    return ", ".join(list(dict.fromkeys(str(line) for line in lines if line))[:MAX_NAMED]) or "an unknown line"


def _axes(spec: Spec) -> list[str]:
    return [axis for axes in spec for axis in axes]


def _difference(now: Spec, proposed: Spec) -> str:
    if missing := [axis for axis in _axes(proposed) if axis not in _axes(now)]:
        return f"leaves out {' and '.join(map(repr, missing))}"
    moved = [axis for old, new in zip(now, proposed) for axis in old if axis not in new]
    return f"puts {' and '.join(map(repr, moved or _axes(now)))} elsewhere"


def _assignments(proposal: Proposal) -> str:
    """Returns `a and b the spec P(...), and c the spec P(...)`."""
    by_spec = collections.defaultdict(list)
    for site in proposal.subjects:
        by_spec[proposal.changed[site][1]].append(site)
    parts = [f"{paths(sites)} the spec {format_spec(spec)}" for spec, sites in by_spec.items()]
    text = "; ".join(parts[: MAX_NAMED + 1]) + "; and so on" * (len(parts) > MAX_NAMED + 1)
    return text + ", and the same to the optimizer's state" * bool(proposal.followers)


def _missing(proposal: Proposal, blame: Blame) -> Finding:
    specs: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for site, (_, spec) in proposal.changed.items():
        line = str(blame(site.traceback) or "an unknown line")
        specs[line][f"{notation(site.dtype, site.shape)} to {format_spec(spec)}"] = None
    first, (now, proposed) = next(iter(proposal.changed.items()))
    array = notation(first.dtype, first.shape, now)
    return Finding(
        ", ".join(specs),
        f"Nothing fixes the specs of these products. The compiler makes one {array}, which "
        f"{_difference(now, proposed)}. So activations move where weights could, or devices repeat one another's work.",
        "Constrain the results: " + "; ".join(f"at {line}, {' and '.join(own)}" for line, own in specs.items()) + ".",
    )


def _constraint(proposal: Proposal, peers: Sequence[Site], blame: Blame) -> Finding:
    site = max(proposal.changed, key=lambda site: site.bytes)
    now, proposed = proposal.changed[site]
    better = notation(site.dtype, site.shape, proposed)
    message = (
        f"The spec here, {format_spec(now)}, {_difference(now, proposed)}. The program around it has this array as "
        f"{better}, so it is moved to become {notation(site.dtype, site.shape, now)}, and the work that follows is "
        "split differently."
    )
    if site.is_partly_open:
        message = (
            "The dimensions that the spec here fixes are at odds with the program around it, which has this array as "
            f"{better}. So it is moved."
        )
    specs = dict.fromkeys(format_spec(spec) for _, spec in proposal.changed.values())
    fix = f"Use {' or '.join(specs)} here" + ", as each array needs" * (len(specs) > 1)
    return Finding(_lines(list(proposal.changed), peers, blame), message, f"{fix}.")


def _array(proposal: Proposal) -> Finding:
    site = max(proposal.subjects, key=lambda site: site.bytes)
    now, proposed = proposal.changed[site]
    array, better = (notation(site.dtype, site.shape, spec) for spec in (now, proposed))
    difference = _difference(now, proposed)
    messages = {
        "result": f"is returned as {array}, which {difference}. Each device holds more of it than it has to, and must "
        "receive or compute all of that.",
        "moments": f"is {array}, but the parameter that it updates is {better}. So its gradient is moved to it, and "
        "the update is moved back.",
        "moved": f"is {array}, and the operations that use it need {better}. So it, or what it meets, is resharded "
        "each time.",
        "replicated": f"is {array}, which {difference}. Devices hold copies of it where they could hold shards.",
        "repeated": f"is {array}, which {difference}. So devices repeat one another's work.",
    }
    fixes = {
        "result": f"In out_shardings, or where it is made, give {_assignments(proposal)}.",
        "moments": f"Give {_assignments(proposal)}. An optimizer's state should be sharded as its parameters are.",
    }
    fix = fixes.get(proposal.kind, f"Give {_assignments(proposal)}.")
    return Finding(paths(proposal.subjects), f"{site.name} {messages[proposal.kind]}", fix)


def describe(proposal: Proposal, peers: Sequence[Site], blame: Blame) -> Finding:
    """`peers` are the program's constraints, and `blame` chooses among its frames."""
    if proposal.kind == "several":
        parts = [describe(part, peers, blame) for part in proposal.parts]
        return Finding(
            ", ".join(dict.fromkeys(part.where for part in parts)),
            f"These choices keep the program from a good plan for its mesh, and help only together. {parts[0].message}",
            " ".join(f"{part.where}: {part.fix}" if "here" in part.fix else part.fix for part in parts),
        )
    if proposal.kind == "microbatches":
        return Finding(
            _lines(list(proposal.changed), (), blame),
            "The reshape here cuts a split batch into consecutive microbatches. Each then lies on a few devices, and "
            "is moved when the loop takes it.",
            "Reshape the batch to (rows, microbatches, ...), and then swap those two dimensions.",
        )
    if all(site.kind == "product" for site in proposal.changed):
        return _missing(proposal, blame)
    return _constraint(proposal, peers, blame) if proposal.kind == "constraint" else _array(proposal)


def not_donated(sites: Sequence[Site], held: float) -> Finding:
    roots = ", ".join(dict.fromkeys(re.split(r"[.\[]", site.name)[0] for site in sites))
    return Finding(
        paths(sites) if len(sites) <= MAX_NAMED else roots,
        f"The program returns the next values of {format_count(len(sites), 'array')} of its arguments, but may not "
        f"write over the old ones. So each device holds a second copy of {format_bytes(held)}.",
        f"Donate {roots}, with donate_argnames or donate_argnums (donate= in Equinox), and use only the results after.",
    )


def of_an_obstacle(obstacle: Obstacle, tried: Proposal | None = None) -> Finding:
    """`tried` is a change of spec that avoids it."""
    where, dims = str(obstacle.line or "an unknown line"), " and ".join(map(str, obstacle.dims))
    array = notation(obstacle.array.dtype, obstacle.array.shape, obstacle.spec)
    receives = f"each device receives {format_bytes(obstacle.bytes)}"
    if obstacle.is_random:
        return Finding(
            where,
            f"With jax_threefry_partitionable=False, a device cannot make its own part of the random numbers here. So "
            f"{receives}.",
            "Leave that flag at its default, True. The random numbers will change.",
        )
    if obstacle.local_specs:
        return Finding(
            where,
            f"XLA cannot partition the {obstacle.name} here along dimension {dims} of {array}. So it gathers the "
            f"array, and {receives}.",
            f"If the operation treats each part on its own, put it in a jax.shard_map, with the specs "
            f"{', '.join(map(format_spec, obstacle.local_specs))} for its operands and results.",
        )
    fix = f"Keep dimension {dims} whole here, and split one that the operation does not cross."
    return Finding(
        where,
        f"The {obstacle.name} here runs across a dimension of {array} that is split. So the array is moved first, "
        f"and {receives}.",
        f"{fix} One way, which was tried, is to give {_assignments(tried)}." if tried else fix,
    )


def narrowed(array: Narrowed, where: str, received: float, gather: Finding | None) -> Finding:
    """`gather` is the finding for the constraint that gathers the array, if changing that was tried."""
    fix = f"Convert it to {array.to} before it is gathered."
    if gather:
        where = ", ".join(dict.fromkeys((gather.where, where)))
        fix += f" One way, which was tried, is to constrain it to {format_spec(array.spec)}, and let XLA gather it."
    return Finding(
        where,
        f"{notation(array.dtype, array.shape, array.spec)} is gathered, and only then converted to {array.to}. Each "
        f"device receives {format_bytes(received)} for it, and the conversion throws away half of that or more.",
        fix,
    )
