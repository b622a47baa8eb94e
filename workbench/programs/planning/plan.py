"""`Plan`: a sharded step, the text that would shard it by hand, and why the other candidates lose."""

import collections
import dataclasses
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from jax.sharding import Mesh, NamedSharding

from workbench.programs.planning.costs import Estimate
from workbench.programs.planning.sites import Expression
from workbench.programs.planning.strategy import Strategy
from workbench.programs.report import Report
from workbench.units import format_bytes, format_seconds, format_spec

_MOST_NAMES = 8
_MUCH_REPEATED = 0.25
_HELPER = """
def shardings(name, tree):
    def sharding(path, _):
        ends = [end for end in specs if (name + jax.tree_util.keystr(path)).endswith(end)]
        return NamedSharding(mesh, specs[max(ends, key=len)] if ends else P())

    return jax.tree.map_with_path(sharding, tree)
"""


class Constraint(NamedTuple):
    """A constraint to write around an expression. In its `spec`, None leaves a dimension to the compiler."""

    expression: Expression
    spec: tuple[tuple[str, ...] | None, ...]

    @property
    def code(self) -> str:
        entries = ("P.UNCONSTRAINED" if axes is None else format_spec([axes])[2:-1] for axes in self.spec)
        return f"pin({self.expression.text}, {', '.join(entries)})"


class Candidate(NamedTuple):
    """A strategy's time and peak memory: those of its compiled program, or else its corrected estimate's."""

    estimate: Estimate
    seconds: float
    peak_bytes: float
    is_compiled: bool


def _comment(text: str) -> list[str]:
    return textwrap.wrap(text, 110, initial_indent="# ", subsequent_indent="# ")


def _by_ending(specs: Mapping[str, NamedSharding]) -> dict[str, str]:
    """Returns the specs by the shortest ends of paths that tell them apart. Replicated arrays are left out."""
    texts = {path: format_spec(_entries(sharding)) if any(sharding.spec) else "P()" for path, sharding in specs.items()}
    ends = {path: [path[key.start() :] for key in re.finditer(r"^|[.\[]", path)][::-1] for path in texts}
    sharing = collections.defaultdict(set)
    for path, own in ends.items():
        for end in own:
            sharing[end].add(texts[path])
    chosen = {}
    for path, own in ends.items():
        telling = (end for end in own if len(sharing[end]) == 1 and not re.fullmatch(r"\.value|\[\d+\]", end))
        chosen[next(telling, path)] = texts[path]
    split = [end for end, text in chosen.items() if text != "P()"]
    return {end: text for end, text in chosen.items() if end.endswith(tuple(split))}


def _entries(sharding: NamedSharding) -> list[tuple[str, ...]]:
    return [axes if isinstance(axes, tuple) else (axes,) if axes else () for axes in sharding.spec]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """A sharding for a step. It prints as Python that shards the step without the planner.

    Attributes:
      mesh: Its axes are Auto.
      in_shardings: For each argument, a tree of `NamedSharding`s.
      out_shardings: The same for the result.
      step: The step, jitted, with its constraints and donations. It can be called, audited or traced again.
      report: Its audit. The plan was chosen by its `expected_seconds`, which is a prediction.
      constrained: The step with its constraints and no `jit`, for a `jax.jit` with options of your own.
      donate_argnums: The positions of the arguments that are state.
      constraints: Each has the `expression` in your source to wrap, its `spec`, and the `code` to put in its place.
      unwritten: The lines whose products are also constrained inside a library or a `vmap`.
      unruled: The operations for which the compiler has no sharding rule.
      capacity: Each device's memory.
    """

    mesh: Mesh
    in_shardings: tuple[Any, ...]
    out_shardings: Any
    step: Any
    report: Report
    constrained: Callable[..., Any]
    donate_argnums: tuple[int, ...]
    constraints: tuple[Constraint, ...]
    unwritten: tuple[str, ...]
    unruled: tuple[str, ...]
    strategy: Strategy
    function: str
    arguments: tuple[str, ...]
    specs: Mapping[str, NamedSharding]
    is_plain: bool
    candidates: tuple[Candidate, ...] = ()
    capacity: float = 0

    def _why_it_loses(self, candidate: Candidate) -> str:
        best, estimate = self.candidates[0], candidate.estimate
        if candidate is best:
            return ""
        if candidate.peak_bytes > self.capacity:
            return f"It does not fit: it needs {format_bytes(candidate.peak_bytes)} of {format_bytes(self.capacity)}."
        if candidate.seconds < 1.005 * best.seconds:
            return "It is no faster." if candidate.is_compiled else "It may be as fast, and was not compiled."
        slower = f"It takes {candidate.seconds / best.seconds:.2f} times as long"
        waits = sum(estimate.waits.values())
        if estimate.repeated - best.estimate.repeated > 0.01 and estimate.repeated * estimate.seconds > waits / 2:
            return f"{slower}: {estimate.repeated:.0%} of each device's arithmetic repeats another's."
        if waits > sum(best.estimate.waits.values()):
            kind, axes = max(estimate.waits, key=estimate.waits.__getitem__)
            return f"{slower}, and waits most for the {kind} over {','.join(axes)}."
        return f"{slower}, since its devices split less of the work between the products, such as the update."

    def table(self) -> Any:
        """Returns a DataFrame of the candidates, best first, with `why` each loses. Few are `compiled`."""
        import pandas as pd

        rows = [
            (
                str(each.estimate.strategy),
                each.seconds,
                round(each.peak_bytes),
                each.peak_bytes <= self.capacity,
                each.is_compiled,
                self._why_it_loses(each),
            )
            for each in self.candidates
        ]
        return pd.DataFrame(rows, columns=["mesh", "seconds", "peak_bytes", "fits", "compiled", "why"])

    def _dimensions(self) -> Iterator[str]:
        strategy, roles = self.strategy, self.strategy.roles
        kinds = dict.fromkeys(roles.batch, "the batch") | dict.fromkeys(roles.sequence, "a sequence")
        for name in roles.weights:
            kind = "the experts" if name in roles.experts else "the width" if name is roles.width else "in weights"
            kinds[name] = kind
        for name in sorted(kinds, key=lambda name: (name not in strategy.splits, -name.size))[:_MOST_NAMES]:
            axes = strategy.splits.get(name)
            yield f"#   {name} is {kinds[name]}" + (f", and its work is split over {', '.join(axes)}." if axes else ".")

    def _placement(self) -> list[str]:
        trees = ", ".join(f"shardings({name!r}, {name})" for name in self.arguments)
        arguments = ", ".join(self.arguments)
        if self.is_plain:
            return [
                f"in_shardings = [{trees}]",
                f"out_shardings = shardings('result', jax.eval_shape({self.function}, {arguments}))",
                f"options = dict(out_shardings=out_shardings, donate_argnums={self.donate_argnums})",
                f"sharded_step = jax.jit({self.function}, in_shardings=in_shardings, **options)",
            ]
        return [
            *_comment("Place the arrays of the arguments on these, and call the step under its library's own jit."),
            f"in_shardings = [{trees}]",
        ]

    def __repr__(self) -> str:
        report, mesh = self.report, self.mesh
        lines = _comment(
            f"{self.strategy} on {report.devices} × {report.chip}: a step is predicted to take "
            f"{format_seconds(self.candidates[0].seconds)}, and needs {format_bytes(report.peak_bytes or 0)} of each "
            f"device's {format_bytes(self.capacity)}."
        )
        lines += self._dimensions()
        if (repeated := self.candidates[0].estimate.repeated) > _MUCH_REPEATED:
            lines += _comment(
                f"{repeated:.0%} of each device's arithmetic repeats another's. Dimensions are only split evenly, so "
                "other sizes or another device count may do better."
            )
        if self.unruled:
            lines += _comment(f"The compiler has no sharding rule for {', '.join(self.unruled)}, so names end there.")
        lines += [
            "import jax",
            "from jax.sharding import AxisType, NamedSharding, PartitionSpec as P",
            "",
            f"mesh = jax.make_mesh({mesh.axis_sizes}, {mesh.axis_names}, (AxisType.Auto,) * {len(mesh.shape)})",
            "specs = {  # by the end of an array's path. Any other array is replicated",
            *(f"    {end!r}: {spec}," for end, spec in _by_ending(self.specs).items()),
            "}",
            _HELPER,
        ]
        if self.constraints:
            lines += [
                "def pin(x, *spec):",
                "    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P(*spec)))",
                "",
            ]
            lines += [
                "# Wrap these expressions:",
                *(f"#   {each.expression}: {each.code}" for each in self.constraints),
            ]
        if self.unwritten:
            lines += _comment(
                "plan.step also constrains products that cannot be wrapped, inside the calls at "
                f"{', '.join(self.unwritten)}. Without those, XLA moves more."
            )
        return "\n".join([*lines, *self._placement()])
