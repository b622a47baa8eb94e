"""Names for the dimensions of a program's arrays. Dimensions with one name must be split alike, or data moves.

Shardy, JAX's partitioner, has a rule for each operation that reads like an einsum: `([i, k], [k, j])->([i, j])`.
Dimensions that share a factor of a rule get one name. Loops, branches and calls pass names through.
"""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.mlir import passmanager

from workbench.programs import stablehlo
from workbench.programs.source_lines import Traceback

PRODUCTS = ("stablehlo.dot_general", "stablehlo.convolution")
CONSTRAINT = "sdy.sharding_constraint"
_ATTACH_RULES = "builtin.module(func.func(sdy-populate-op-sharding-rules))"
_FACTOR = re.compile(r"[a-z](?:_\d+)?")
_VIEWS = ("stablehlo.reshape", "stablehlo.transpose", "stablehlo.broadcast_in_dim", CONSTRAINT)
_FILLED_IN = ("stablehlo.constant", "stablehlo.iota", "stablehlo.broadcast_in_dim")
_SLICED_BY_A_LOOP = ("stablehlo.dynamic_slice", "stablehlo.dynamic_update_slice")


@dataclasses.dataclass(eq=False)
class Name:
    """One name.

    Attributes:
      size: The greatest common divisor of its dimensions' sizes, so any count that divides it can split them all.
      is_scanned: Whether a loop slices along it.
      is_refolded: Whether it is also the whole of a dimension that is folded for a loop, as into microbatches.
      arguments: The path of each argument that has it, with the dimension's position there.
    """

    size: int = 0
    is_scanned: bool = False
    is_refolded: bool = False
    arguments: list[tuple[str, int]] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        if not self.arguments:
            return f"an inner dimension of {self.size:,}"
        path, position = min(self.arguments, key=lambda argument: len(argument[0]))
        return f"{path}.shape[{position}]"


@dataclasses.dataclass(eq=False)
class Array:
    """A value of the program. A function that is called twice has its values twice.

    Attributes:
      names: Each dimension's, and None for a size of 1.
      family: Is equal for arrays that flow into one another element by element, as a weight and its momentum do.
      born, dies: The positions of the operations between which it is alive.
      base: The array whose memory it uses. That is None if it needs none, as for a broadcast constant.
    """

    shape: tuple[int, ...]
    dtype: str
    names: tuple[Name | None, ...] = ()
    family: int = 0
    born: int = 0
    dies: int = 0
    base: "Array | None" = None

    @property
    def bytes(self) -> float:
        return math.prod(self.shape) * stablehlo.itemsize(self.dtype)


class Factor(NamedTuple):
    """A factor of an operation's rule.

    Attributes:
      places: The position of each array that has it, among the operands and results, and of its dimension there.
      is_summed: Whether the operation adds up along it, so that a split leaves partial sums.
      is_crossed: Whether elements move along it, as in a sort or a slice, so that a split needs a reshard.
    """

    places: tuple[tuple[int, int], ...]
    is_summed: bool = False
    is_crossed: bool = False


@dataclasses.dataclass(eq=False)
class Operation:
    """An operation, which `runs` so many times, inside the `calls` that lead to it from the innermost one."""

    op: Any
    calls: tuple[Any, ...]
    runs: int
    operands: list[Array]
    results: list[Array]
    factors: Sequence[Factor] = ()

    @property
    def arrays(self) -> list[Array]:
        return self.operands + self.results

    @functools.cached_property
    def kind(self) -> str:
        return self.op.name

    @functools.cached_property
    def scope(self) -> str:
        return "/".join(stablehlo.scope_of(op) for op in reversed((self.op, *self.calls)))

    @property
    def is_backward(self) -> bool:
        return "transpose(" in self.scope and "rematted_computation" not in self.scope.rpartition("transpose(")[2]

    @property
    def traceback(self) -> Traceback:
        return tuple(dict.fromkeys(frame for op in (self.op, *self.calls) for frame in stablehlo.traceback_of(op)))

    @functools.cached_property
    def flops(self) -> float:
        """Those of one run of a product or a convolution, over all devices, and 0 for any other operation."""
        if self.kind not in PRODUCTS:
            return 0
        (_, right), (result,) = self.operands, self.results
        if self.kind == "stablehlo.dot_general":
            summed = (factor.places[0] for factor in self.factors if factor.is_summed)
            return 2.0 * math.prod(result.shape) * math.prod(self.arrays[at].shape[dim] for at, dim in summed)
        kernel = re.findall(r"\[([^\]]*)\]", str(self.op.attributes["dimension_numbers"]))[1].split(", ")
        return 2.0 * math.prod(result.shape) * math.prod(right.shape) / max(1, right.shape[kernel.index("o")])


@dataclasses.dataclass
class NamedProgram:
    """A program with its calls and loops written out once.

    Attributes:
      unruled: The operations for which Shardy has no rule. Names end at them.
      module: Owns the operations, and must outlive them.
    """

    arguments: list[Array]
    results: list[Array]
    arrays: list[Array]
    operations: list[Operation]
    unruled: list[Operation]
    module: Any


class _Rule(NamedTuple):
    """For each array and dimension its factors, the major one first, and what the rule says of the factors."""

    dimensions: list[list[list[str]]]
    sizes: dict[str, int]
    summed: set[str]
    crossed: set[str]


@functools.lru_cache(maxsize=4096)
def _parse_rule(text: str) -> _Rule:
    mapping, _, rest = text.partition("{")
    arrays = re.findall(r"\[([^\]]*)\]", mapping)
    dimensions = [[_FACTOR.findall(dim) for dim in array.split(", ") if dim] for array in arrays]
    sizes = {factor: int(size) for factor, size in re.findall(r"(\w+)=(\d+)", rest)}
    kinds = {kind: set(factors.split(", ")) for kind, factors in re.findall(r"(\w+)=\{([^}]*)\}", rest)}
    crossed = kinds.get("need_replication", set()) | kinds.get("permutation", set())
    return _Rule(dimensions, sizes, kinds.get("reduction", set()), crossed)


class _Sets:
    """Disjoint sets of anything."""

    def __init__(self) -> None:
        self._parents: dict[Any, Any] = {}

    def find(self, item: Any) -> Any:
        while (parent := self._parents.get(item, item)) != item:
            self._parents[item] = self._parents.get(parent, parent)
            item = parent
        return item

    def join(self, first: Any, second: Any) -> None:
        self._parents[self.find(second)] = self.find(first)


_Dimension = tuple[Array, int]


class _Namer:
    def __init__(self, module: Any):
        self.functions = stablehlo.functions(module)
        self.arrays: list[Array] = []
        self.operations: list[Operation] = []
        self.unruled: list[Operation] = []
        self.dimensions = _Sets()
        self.families = _Sets()
        self.scanned: list[_Dimension] = []
        self.folded: list[tuple[_Dimension, list[_Dimension]]] = []  # a dimension, and those that a reshape makes of it

    def new(self, value: Any) -> Array:
        array = Array(stablehlo.shape_of(value), stablehlo.dtype_of(value))
        array.born = array.dies = len(self.operations)
        array.base = array
        self.arrays.append(array)
        return array

    def use(self, arrays: Iterable[Array]) -> None:
        for array in arrays:
            if array.base:
                array.base.dies = len(self.operations)

    def tie(self, firsts: Sequence[Array], seconds: Sequence[Array]) -> None:
        """Joins all the dimensions of pairs of arrays. A constant fits any split, and ties nothing."""
        for first, second in zip(firsts, seconds):
            if first.base and second.base and first.shape == second.shape:
                self.families.join(first, second)
                for dim in range(len(first.shape)):
                    self.dimensions.join((first, dim), (second, dim))

    def walk(self, block: Any, given: Sequence[Array], outer: dict[Any, Array], runs: int, calls: tuple) -> list[Array]:
        """Reads a block whose arguments are `given`, and returns its results."""
        values = collections.ChainMap(dict(zip(block.arguments, given)), outer)
        *body, last = (each.operation for each in block)
        for op in body:
            operands = [values[operand] for operand in op.operands]
            values.maps[0].update(zip(op.results, self.read(op, operands, values, runs, calls)))
        self.use(results := [values[operand] for operand in last.operands])
        return results

    def read(self, op: Any, operands: list[Array], values: Any, runs: int, calls: tuple) -> list[Array]:
        kind = op.name
        if kind in ("func.call", "stablehlo.composite"):
            callee = self.functions[op.attributes["callee" if kind == "func.call" else "decomposition"].value]
            return self.walk(callee.regions[0].blocks[0], operands, {}, runs, (op, *calls))
        if kind == "stablehlo.optimization_barrier":
            return operands
        if kind == "stablehlo.while":
            return self._loop(op, operands, values, runs * stablehlo.trips(op), calls)
        if kind in ("stablehlo.case", "stablehlo.if"):
            branches = [self.walk(region.blocks[0], [], values, runs, calls) for region in op.regions]
            results = list(map(self.new, op.results))
            for branch in branches:
                self.tie(results, branch)
            return results
        operation = Operation(op, calls, runs, operands, list(map(self.new, op.results)))
        self.use(operands)
        self._name(operation)
        if kind in _FILLED_IN and not any(operand.shape and operand.base for operand in operands):
            operation.results[0].base = None
        elif kind in _VIEWS:
            operation.results[0].base = operands[0].base
        self.operations.append(operation)
        return operation.results

    def _loop(self, op: Any, operands: list[Array], values: Any, runs: int, calls: tuple) -> list[Array]:
        body = op.regions[1].blocks[0]
        returned = list(body)[-1].operands
        is_kept = [after == before for before, after in zip(body.arguments, returned)]
        self.use(operands)
        carried = [given if keeps else self.new(value) for given, value, keeps in zip(operands, op.results, is_kept)]
        self.tie(carried, operands)
        updated = self.walk(body, carried, values, runs, calls)
        self.tie(carried, updated)
        self.use(carried)
        return carried

    def _name(self, operation: Operation) -> None:
        arrays = operation.arrays
        rule = stablehlo.attribute(operation.op, "sdy.sharding_rule")
        is_elementwise = len({array.shape for array in arrays if array.shape}) == 1
        if operation.kind == stablehlo.MANUAL:
            self._pass_through(operation)
        elif rule is not None:
            self._follow(operation, _parse_rule(str(rule)))
        elif is_elementwise and operation.kind.startswith(("chlo.", "sdy.")):
            self.tie(operation.results * len(operation.operands), operation.operands)
        elif any(math.prod(array.shape) > 1 for array in operation.operands):
            self.unruled.append(operation)
            places = ((at, dim) for at, array in enumerate(arrays) for dim in range(len(array.shape)))
            operation.factors = [Factor((place,), is_crossed=True) for place in places]

    def _pass_through(self, operation: Operation) -> None:
        """Joins the dimensions that enter and leave a `shard_map` with one size, and in one place or on one axis."""
        entering = str(operation.op.attributes["in_shardings"])
        for result, value in zip(operation.results, operation.op.results):
            leaving = stablehlo.spec_of(value)
            for at, operand in enumerate(operation.operands):
                spec = stablehlo.spec_in(entering, len(operand.shape), at)
                for dim, (size, axes) in enumerate(zip(operand.shape, spec) if operand.base else ()):
                    is_alike = (operand.shape, spec) == (result.shape, leaving)
                    if is_alike or axes and (result.shape[dim : dim + 1], leaving[dim : dim + 1]) == ((size,), (axes,)):
                        self.dimensions.join((result, dim), (operand, dim))

    def _follow(self, operation: Operation, rule: _Rule) -> None:
        arrays = operation.arrays
        alone: dict[str, list[tuple[int, int]]] = collections.defaultdict(list)
        compound = []
        for at, (array, dimensions) in enumerate(zip(arrays, rule.dimensions)):
            for dim, factors in enumerate(dimensions if array.base else ()):
                factors = [factor for factor in factors if rule.sizes[factor] > 1] or factors
                if len(factors) > 1 and operation.kind == "stablehlo.reshape":
                    compound.append(((array, dim), factors))
                else:
                    alone[factors[0]].append((at, dim))
        minor = {factor for _, factors in compound for factor in factors[1:]}
        found = []
        for factor, places in alone.items():
            own = [(arrays[at], dim) for at, dim in places]
            is_resized = len({array.shape[dim] for array, dim in own}) > 1
            is_sliced = operation.kind in _SLICED_BY_A_LOOP and (
                is_resized or len(own) < sum(bool(array.shape and array.base) for array in arrays)
            )
            is_crossed = factor in rule.crossed or factor in minor or is_sliced
            self.scanned += own * (is_sliced and operation.runs > 1)
            if is_crossed and is_resized:
                found += [Factor((place,), is_crossed=True) for place in places]
                continue
            found.append(Factor(tuple(places), factor in rule.summed, is_crossed))
            for other in own[1:]:
                self.dimensions.join(own[0], other)
        operation.factors = found
        for whole, factors in compound:
            parts = [[(arrays[at], dim) for at, dim in alone.get(factor, ())] for factor in factors]
            others = [other for other, own in compound if own[0] == factors[0] and other != whole]
            self.folded.append((whole, [*(parts[0] or others), *(part[0] for part in parts[1:] if part)]))
        if operation.kind not in PRODUCTS:
            for operand in operation.operands:
                if operand.base and operand.shape and operand.shape == operation.results[0].shape:
                    self.families.join(operation.results[0], operand)

    def finish(self) -> None:
        """Joins each folded dimension to its major part, or to the next part if a loop runs over that one."""
        scanned = set(map(self.dimensions.find, self.scanned))
        free = [
            (whole, [part for part in parts if self.dimensions.find(part) not in scanned])
            for whole, parts in self.folded
        ]
        for whole, parts in free:
            if parts and self.dimensions.find(whole) not in scanned:
                self.dimensions.join(whole, parts[0])
        names: dict[Any, Name] = collections.defaultdict(Name)
        for array in self.arrays:
            found = (
                names[self.dimensions.find((array, dim))] if size > 1 else None for dim, size in enumerate(array.shape)
            )
            array.names = tuple(found)
            array.family = id(self.families.find(array))
            for name, size in zip(array.names, array.shape):
                if name:
                    name.size = math.gcd(name.size, size)
        for whole in (whole for (whole, parts), (_, left) in zip(self.folded, free) if parts[:1] != left[:1]):
            names[self.dimensions.find(whole)].is_refolded = True
        for dimension in self.scanned:
            names[self.dimensions.find(dimension)].is_scanned = True


def name_dimensions(module: Any, paths: Sequence[str]) -> NamedProgram:
    """Names the dimensions of a lowered module, whose arguments have these `paths`. It attaches rules to `module`."""
    with module.context:
        passmanager.PassManager.parse(_ATTACH_RULES).run(module.operation)
        namer = _Namer(module)
        main = namer.functions["main"].regions[0].blocks[0]
        arguments = list(map(namer.new, main.arguments))
        results = namer.walk(main, arguments, {}, 1, ())
    del arguments[: len(arguments) - len(paths)]  # JAX's own, such as the tokens of ordered effects
    namer.finish()
    for path, argument in zip(paths, arguments):
        for position, name in enumerate(argument.names):
            if name:
                name.arguments.append((path, position))
    return NamedProgram(arguments, results, namer.arrays, namer.operations, namer.unruled, module)
