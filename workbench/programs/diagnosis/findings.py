"""What a diagnosis says: where a mistake is, why it costs, and what to change."""

import dataclasses
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from workbench.programs.diagnosis.editor import Site
from workbench.programs.diagnosis.proposals import Proposal
from workbench.programs.diagnosis.sketch import Reshard
from workbench.programs.records import Spec
from workbench.programs.source_lines import Blame, telling_frames
from workbench.units import format_bytes, format_count, format_flops, format_spec, notation

MAX_NAMED = 3
_COLUMNS = 100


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
        costs = " and ".join(text for amount, text in amounts if amount < 0)
        return f"Compiled with this fix, each device saves {saves or 'nothing'}{costs and f', for another {costs}'}."

    def __repr__(self) -> str:
        paragraphs = (self.message, f"Fix: {self.fix}", self._outcome())
        lines = (textwrap.fill(text, _COLUMNS, initial_indent="   ", subsequent_indent="   ") for text in paragraphs)
        return "\n".join([self.where, *lines])


class Findings(list[Finding]):
    """A list that prints for reading."""

    def __repr__(self) -> str:
        return (
            "\n\n".join(f"{number}. {finding!r}" for number, finding in enumerate(self, 1)) or "No mistake was found."
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


def paths(sites: Iterable[Site]) -> str:
    """Names a few arrays by their paths, and many by the starts that their paths share."""
    names = [site.name for site in sites]
    keys = [re.findall(r"\[[^\]]*\]|\.?[^.\[]+", name) for name in names]
    for depth in range(max(map(len, keys)), 0, -1):
        starts = list(dict.fromkeys("".join(own[:depth]) for own in keys))
        if len(starts) <= MAX_NAMED:
            break
    return ", ".join(starts)


def _lines(sites: Sequence[Site], peers: Sequence[Site], blame: Blame) -> str:
    """A line that also makes constraints that are sound is a helper's, so its caller is named."""
    own_paths = {tuple(telling_frames(each.traceback)) for each in sites}
    others = [path for path in (tuple(telling_frames(peer.traceback)) for peer in peers) if path not in own_paths]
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
    specs = list(dict.fromkeys(spec for _, spec in proposal.changed.values()))
    parts = [
        f"{paths(site for site, (_, own) in proposal.changed.items() if own == spec)} the spec {format_spec(spec)}"
        for spec in specs[: MAX_NAMED + 1]
    ]
    return "; ".join(parts) + "; and so on" * (len(specs) > len(parts))


def describe(proposal: Proposal, peers: Sequence[Site], blame: Blame) -> Finding:
    """`peers` are the program's constraints, and `blame` chooses among its frames."""
    sites = list(proposal.changed)
    site = max(sites, key=lambda site: site.bytes)
    now, proposed = proposal.changed[site]
    array = notation(site.dtype, site.shape, now)
    better = notation(site.dtype, site.shape, proposed)
    give = f"Give {_assignments(proposal)}."
    if site.is_partly_open:
        return Finding(
            _lines(sites, peers, blame),
            f"The dimensions that the spec here fixes are at odds with the program around it, which has this array as "
            f"{better}. So it is moved.",
            f"Use {format_spec(proposed)} here.",
        )
    if proposal.kind == "missing":
        return Finding(
            _lines(sites, (), blame),
            f"Nothing fixes the spec of this product, and the compiler makes it {array}, which is not split along the "
            "batch. So activations move where weights could.",
            f"Constrain the product to {format_spec(proposed)}, and split its left factor's rows likewise.",
        )
    if proposal.kind in ("constraint", "out_sharding"):
        return Finding(
            _lines(sites, peers if proposal.kind == "constraint" else (), blame),
            f"The spec here, {format_spec(now)}, {_difference(now, proposed)}. The program around it has this array as "
            f"{better}, so it is moved to become {array}, and the work that follows is split differently.",
            f"Use {format_spec(proposed)} here.",
        )
    if proposal.kind == "result":
        return Finding(
            paths(sites),
            f"{site.name} is returned as {array}, which {_difference(now, proposed)}. Each device holds more of it "
            "than it has to, and must receive or compute all of that.",
            f"In out_shardings, or where it is made, give {_assignments(proposal)}.",
        )
    if proposal.kind == "moments":
        return Finding(
            paths(sites),
            f"{site.name} is {array}, but the parameter that it updates is {better}. So its gradient is moved to it, "
            "and the update is moved back.",
            f"{give} An optimizer's state should be sharded as its parameters are.",
        )
    if proposal.kind == "swapped":
        return Finding(
            paths(proposal.subjects),
            f"{sites[0].name} is {array}, and the operations that use it need {better}. So it, or what it meets, is "
            "resharded each time.",
            give,
        )
    if proposal.kind == "replicated":
        return Finding(
            paths(proposal.subjects),
            f"{site.name} is {array}, which {_difference(now, proposed)}. Devices hold copies of it where they could "
            "hold shards.",
            give,
        )
    is_product = site.kind == "product"
    return Finding(
        _lines(sites, (), blame) if is_product else paths(sites),
        f"{'This product' if is_product else site.name} is {array}, which {_difference(now, proposed)}. So devices "
        "repeat one another's work.",
        f"Constrain the product to {format_spec(proposed)}." if is_product else give,
    )


def not_donated(sites: Sequence[Site], held: float) -> Finding:
    roots = ", ".join(dict.fromkeys(re.split(r"[.\[]", site.name)[0] for site in sites))
    return Finding(
        paths(sites),
        f"The program returns the next values of {format_count(len(sites), 'array')} of its arguments, but may not "
        f"write over the old ones. So each device holds a second copy of {format_bytes(held)}.",
        f"Donate {roots}, with donate_argnames or donate_argnums (donate= in Equinox), and use only the results after.",
    )


def across_a_split(reshard: Reshard, where: str, received: float, tried: Proposal | None) -> Finding:
    """`tried` is a change of spec that avoids it."""
    dims = [dim for dim, (old, new) in enumerate(zip(reshard.before, reshard.after)) if not set(old) <= set(new)]
    fix = f"Keep dimension {' and '.join(map(str, dims))} whole here, and split one that the operation does not cross."
    array = notation(reshard.dtype, reshard.shape, reshard.before)
    if reshard.across == "slice" and dims == [0]:
        fix += " If these are microbatches, reshape the batch to (rows, microbatches, ...) and swap those two."
    if tried:
        fix += f" One way, which was tried, is to give {_assignments(tried)}."
    return Finding(
        where,
        f"The {reshard.across} here runs across a dimension of {array} that is split. So the array is moved first, "
        f"and each device receives {format_bytes(received)}.",
        fix,
    )


def narrowed(reshard: Reshard, where: str, received: float, gather: Finding | None) -> Finding:
    """`gather` is the finding for the constraint that gathers the array, if changing that was tried."""
    array = notation(reshard.dtype, reshard.shape, reshard.before)
    fix = f"Convert it to {reshard.narrowed_to} before it is gathered."
    if gather:
        where = ", ".join(dict.fromkeys((gather.where, where)))
        fix += f" One way, which was tried, is to constrain it to {format_spec(reshard.before)}, and let XLA gather it."
    return Finding(
        where,
        f"{array} is gathered, and only then converted to {reshard.narrowed_to}. Each device receives "
        f"{format_bytes(received)} for it, and the conversion throws away half of that or more.",
        fix,
    )
