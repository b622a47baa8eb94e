"""Estimates a program's cost from Shardy's propagation alone, which takes milliseconds where compiling takes seconds.

XLA's partitioner then chooses some collectives differently, so a sketch only says which changes are worth compiling.
"""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jax.extend.mlir import passmanager

from workbench.programs import stablehlo
from workbench.programs.diagnosis.editor import PROBE
from workbench.programs.records import Spec
from workbench.programs.source_lines import Traceback
from workbench.programs.stablehlo import MANUAL, dtype_of, itemsize, shape_of, spec_of

_KEEP_THE_ARRAY = frozenset(
    f"stablehlo.{name}" for name in ("transpose", "reshape", "slice", "dynamic_slice", "multiply", "divide", "negate")
) | {"sdy.all_slice"}
_PASSES = (
    "builtin.module(sdy-propagation-pipeline,"
    "func.func(sdy-insert-explicit-reshards{enable-full-version=true},sdy-reshard-to-collectives))"
)
_RESHARDS = ("sdy.all_gather", "sdy.all_to_all", "sdy.collective_permute")
_SUMS = ("sdy.all_reduce", "sdy.reduce_scatter")


def _final_uses(value: Any, functions: Mapping[str, Any], calls: tuple[Any, ...] = ()) -> Iterator[Any]:
    """Yields the operations that use `value`, looking through loops, calls, and what only rearranges or scales it."""
    for use in value.uses:
        op, number = use.owner.operation, use.operand_number
        if op.name in _KEEP_THE_ARRAY:
            yield from _final_uses(op.results[0], functions, calls)
        elif op.name == "stablehlo.optimization_barrier":
            yield from _final_uses(op.results[number], functions, calls)
        elif op.name == "stablehlo.while":
            yield from _final_uses(op.regions[1].blocks[0].arguments[number], functions, calls)
            yield from _final_uses(op.results[number], functions, calls)
        elif op.name == "func.call":
            callee = functions[op.attributes["callee"].value]
            yield from _final_uses(callee.regions[0].blocks[0].arguments[number], functions, (op, *calls))
        elif op.name == "func.return" and calls:
            yield from _final_uses(calls[0].results[number], functions, calls[1:])
        elif op.name != "stablehlo.return" or op.parent.name != "stablehlo.while":  # or it is only carried on
            yield op


def find_narrowing(gather: Any, functions: Mapping[str, Any]) -> Any:
    """Returns a conversion of the gather's result to a smaller dtype, if all its uses are such. Otherwise None."""
    (whole,) = gather.results
    uses = list(_final_uses(whole, functions))

    def narrows(op: Any) -> bool:
        return op.name == "stablehlo.convert" and itemsize(dtype_of(op.results[0])) < itemsize(dtype_of(whole))

    return uses[0] if uses and all(map(narrows, uses)) else None


@dataclasses.dataclass(frozen=True)
class Narrowed:
    """A gathered array that all its uses convert to the smaller dtype `to`. `traceback` is theirs.

    Attributes:
      spec: The one before the gather.
      bytes: What a device receives, with loops multiplied out.
    """

    shape: tuple[int, ...]
    dtype: str
    spec: Spec
    bytes: float
    traceback: Traceback
    to: str


@dataclasses.dataclass
class Sketch:
    """One device's share.

    Attributes:
      held: The bytes of the arguments and results.
      probed: The inferred spec of each probed site, by its number.
      results: The spec of each result.
    """

    traffic: float = 0
    flops: float = 0
    held: float = 0
    narrowed: list[Narrowed] = dataclasses.field(default_factory=list)
    probed: dict[int, Spec] = dataclasses.field(default_factory=dict)
    results: list[Spec] = dataclasses.field(default_factory=list)


def _users(value: Any) -> list[Any]:
    return [use.owner.operation for use in value.uses]


class _Sketcher:
    def __init__(self, module: Any, sizes: Mapping[str, int]):
        self.sizes = sizes
        self.functions = stablehlo.functions(module)
        self.sketch = Sketch()

    def share(self, value: Any, spec: Spec | None = None) -> float:
        """Returns the bytes of a value on one device."""
        whole = math.prod(shape_of(value)) * stablehlo.itemsize(dtype_of(value))
        return whole / stablehlo.ways(spec_of(value) if spec is None else spec, self.sizes)

    def visit(self, parent: Any, runs: int, calls: tuple[Any, ...] = ()) -> None:
        for op in stablehlo.children(parent):
            name = op.name
            if name == "func.call":
                self.visit(self.functions[op.attributes["callee"].value], runs, (op, *calls))
            elif name == "stablehlo.while":
                self.visit(op, runs * stablehlo.trips(op), calls)
            elif name in ("stablehlo.case", "stablehlo.if", "sdy.named_computation"):
                self.visit(op, runs, calls)
            elif name == MANUAL:
                self._visit_manual(op, runs, calls)
            elif name in _RESHARDS:
                self._add_reshard(op, runs, calls)
            elif name in _SUMS:
                self.sketch.traffic += runs * self._summed_bytes(op)
            elif name == "stablehlo.dot_general":
                self._add_product(op, runs)
            elif name == "stablehlo.convolution":
                work = 2 * self.share(op.results[0]) / itemsize(dtype_of(op.results[0]))
                self.sketch.flops += runs * work * math.prod(shape_of(op.operands[1])[:-1])
            elif name == "stablehlo.optimization_barrier" and PROBE in op.attributes:
                self.sketch.probed.setdefault(op.attributes[PROBE].value, spec_of(op.results[0]))

    def _visit_manual(self, op: Any, runs: int, calls: tuple[Any, ...]) -> None:
        """No edit changes what is inside a `shard_map`, but a gather there may be narrowed."""
        for inner in stablehlo.walk(op):
            if inner.name == "stablehlo.all_gather" and (narrowing := find_narrowing(inner, self.functions)):
                self._add_narrowed(
                    inner.results[0], (), runs * self.share(inner.results[0], ()), inner, narrowing, calls
                )

    def _add_narrowed(self, value: Any, spec: Spec, size: float, blamed: Any, narrowing: Any, calls: tuple) -> None:
        described = (shape_of(value), dtype_of(value), spec, size, _traceback(blamed, calls))
        self.sketch.narrowed.append(Narrowed(*described, dtype_of(narrowing.results[0])))

    def _summed_bytes(self, op: Any) -> float:
        axes = re.findall(r'"([^"]*)"', str(op.attributes["reduction_axes"])) if op.name == "sdy.all_reduce" else []
        devices = math.prod(self.sizes.get(axis, 1) for axis in axes) if axes else math.inf
        is_scattered = not axes or all(user.name == "sdy.all_slice" for user in _users(op.results[0]))
        return self.share(op.operands[0]) * (1 - 1 / devices) * (1 if is_scattered else 2)

    def _add_product(self, op: Any, runs: int) -> None:
        left, (result,) = op.operands[0], op.results
        numbers = re.search(r"lhs_contracting_dimensions = \[([^\]]*)", str(op.attributes["dot_dimension_numbers"]))
        contracted = [int(dim) for dim in re.findall(r"\d+", numbers[1] if numbers else "")]
        splits = tuple(spec_of(left)[dim] for dim in contracted) + spec_of(result)
        whole = 2 * math.prod(shape_of(result)) * math.prod(shape_of(left)[dim] for dim in contracted)
        self.sketch.flops += runs * whole / stablehlo.ways(splits, self.sizes)

    def _add_reshard(self, op: Any, runs: int, calls: tuple[Any, ...]) -> None:
        before, (after,) = op.operands[0], op.results
        is_gather = op.name == "sdy.all_gather"
        received = runs * (self.share(after) - is_gather * self.share(before))
        self.sketch.traffic += received
        if is_gather and (narrowing := find_narrowing(op, self.functions)):
            self._add_narrowed(after, spec_of(before), received, narrowing, narrowing, calls)


def _traceback(op: Any, calls: tuple[Any, ...]) -> Traceback:
    """JAX's own small functions are lowered once for all their callers, so the calls say where they run."""
    return tuple(dict.fromkeys(frame for each in (op, *calls) for frame in stablehlo.traceback_of(each)))


def sketch(module: Any, sizes: Mapping[str, int]) -> Sketch:
    """Propagates the shardings of `module`, in place, and adds up what they cost."""
    with module.context:
        passmanager.PassManager.parse(_PASSES).run(module.operation)
        sketcher = _Sketcher(module, sizes)
        main = sketcher.functions["main"]
        sketcher.visit(main, 1)
        made = sketcher.sketch
        returned = list(stablehlo.children(main))[-1].operands
        for value, attributes in zip(returned, stablehlo.boundary_attributes(main, "res")):
            made.results.append(stablehlo.spec_in(attributes.get("sdy.sharding"), len(shape_of(value))))
            made.held += sketcher.share(value, made.results[-1])
        made.held += sum(sketcher.share(value) for value in main.regions[0].blocks[0].arguments)
    return made
