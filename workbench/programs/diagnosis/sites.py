"""The places in a lowered program where a sharding is chosen, or could be."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from workbench.programs import stablehlo
from workbench.programs.dimensions import CONSTRAINT, PRODUCTS, Array, NamedProgram, Operation
from workbench.programs.reading.program_text import better_name
from workbench.programs.records import Spec
from workbench.programs.source_lines import Traceback

DONATIONS = ("jax.buffer_donor", "tf.aliasing_output")
_WRITTEN_BY_HAND = ("sharding_constraint", "reshard", "mesh_cast", "device_put")
_PRODUCTS_AND_LOOKUPS = (*PRODUCTS, "stablehlo.gather")
_REARRANGES = ("stablehlo.transpose", "stablehlo.convert")


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """An array whose spec can be set, or an operation that can be written otherwise.

    Attributes:
      kind: Under Explicit axes, JAX puts a constraint on every result. That is "implied" if it follows from the
        operands, and otherwise an "out_sharding". A "product" has no constraint yet. A "reshape" makes microbatches.
      number: Its position among the arguments, the results, or the operations.
      name: The path of an argument or result, or the scope of an operation.
      spec: As the program gives it. None if it leaves the choice to the compiler.
      is_partly_open: Whether some of a constraint's dimensions are UNCONSTRAINED. `spec` has no axes for those.
      operands: For a product, each operation that takes its gradient, with the operand's position.
      local_specs: For an "operation", the specs of its operands and results in a `shard_map` around it.
    """

    kind: Literal["argument", "result", "constraint", "out_sharding", "implied", "product", "reshape", "operation"]
    number: int
    name: str
    array: Array
    spec: Spec | None
    traceback: Traceback = ()
    is_donated: bool = False
    is_partly_open: bool = False
    operands: tuple[tuple[int, int], ...] = ()
    local_specs: tuple[Spec, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> str:
        return self.array.dtype

    @property
    def bytes(self) -> float:
        return self.array.bytes


def argument_paths(main: Any, names: Mapping[str, str]) -> list[str]:
    values = main.regions[0].blocks[0].arguments
    return [better_name(stablehlo.scope_of(value) or f"argument {at}", names) for at, value in enumerate(values)]


def _given_spec(attributes: dict[str, Any], array: Array) -> Spec | None:
    return stablehlo.spec_in(attributes["sdy.sharding"], len(array.shape)) if "sdy.sharding" in attributes else None


def arguments_of(program: NamedProgram, main: Any, paths: list[str], donated: list[bool]) -> Iterator[Site]:
    """`donated` has the user's choice for the last arguments. JAX drops a donation that no result's spec can use."""
    donated = [False] * (len(paths) - len(donated)) + donated
    for number, (array, attributes) in enumerate(zip(program.arguments, stablehlo.boundary_attributes(main, "arg"))):
        is_donated = donated[number] or any(key in attributes for key in DONATIONS)
        yield Site("argument", number, paths[number], array, _given_spec(attributes, array), is_donated=is_donated)


def results_of(program: NamedProgram, main: Any, names: Mapping[str, str]) -> Iterator[Site]:
    for number, (array, attributes) in enumerate(zip(program.results, stablehlo.boundary_attributes(main, "res"))):
        name = getattr(attributes.get("jax.result_info"), "value", "") or f"result[{number}]"
        yield Site("result", number, better_name(name, names), array, _given_spec(attributes, array))


class SiteFinder:
    """Finds the sites among a program's operations. One that is called several times is a site once.

    Attributes:
      numbers: Each operation's position in the module.
      types: The spec of each array that is an argument or has a constraint.
    """

    def __init__(self, program: NamedProgram, arguments: list[Site]):
        self._operations = program.operations
        self.numbers = {op: number for number, op in enumerate(stablehlo.walk(program.module.operation))}
        self._makers = {array: each for each in program.operations for array in each.results}
        self._users = collections.defaultdict(list)
        self.types = {site.array: site.spec for site in arguments}
        for each in program.operations:
            for array in each.operands:
                self._users[array].append(each)
            if each.kind == CONSTRAINT:
                self.types[each.results[0]] = stablehlo.spec_of(each.op.results[0])

    def _site(self, kind: Any, operation: Operation, spec: Spec | None = None, **details: Any) -> Site:
        number = self.numbers[operation.op]
        return Site(kind, number, operation.scope, operation.results[0], spec, operation.traceback, **details)

    def _is_out_sharding(self, constraint: Operation) -> bool:
        """Returns whether a product's spec differs from what its operands give, or they leave it partial sums."""
        product = self._makers.get(constraint.operands[0])
        if not product or product.kind not in _PRODUCTS_AND_LOOKUPS or product.is_backward:
            return False
        specs = [self.types.get(array) for array in product.operands]
        made = self.types[constraint.results[0]]
        for factor in product.factors if made and all(specs) else ():
            given = {axis for at, dim in factor.places if at < len(specs) for axis in (specs[at] or ())[dim]}
            if given != {axis for at, dim in factor.places if at == len(specs) for axis in (made or ())[dim]}:
                return True
        return False

    def _constraint(self, operation: Operation) -> Site:
        kind = "out_sharding" if self._is_out_sharding(operation) else "implied"
        kind = "constraint" if operation.scope.endswith(_WRITTEN_BY_HAND) else kind
        is_open = "?" in str(operation.op.attributes["sharding"])
        return self._site(kind, operation, self.types[operation.results[0]], is_partly_open=is_open)

    @functools.cached_property
    def _backward(self) -> dict[Traceback, list[Operation]]:
        by_line = collections.defaultdict(list)
        for each in self._operations:
            if each.kind in (*_PRODUCTS_AND_LOOKUPS, *_REARRANGES, "stablehlo.scatter") and each.is_backward:
                by_line[each.traceback].append(each)
        return by_line

    def _product(self, operation: Operation) -> Site | None:
        """Returns the site of the expression's value, as after an einsum's transpose, unless it has a constraint."""
        while len(users := self._users[operation.results[0]]) == 1 and users[0].kind in _REARRANGES:
            if users[0].traceback != operation.traceback or users[0].calls != operation.calls:
                break
            operation = users[0]
        (value,) = operation.results
        if any(user.kind == CONSTRAINT and "?" not in str(user.op.attributes["sharding"]) for user in users):
            return None
        gradients = {
            (self.numbers[each.op], at)
            for each in self._backward[operation.traceback]
            for at, array in enumerate(each.operands)
            if (array.shape, array.names) == (value.shape, value.names) and (at or each.kind != "stablehlo.scatter")
            if not (at and each.kind == "stablehlo.dot_general")
        }
        return self._site("product", operation, operands=tuple(sorted(gradients)))

    def _makes_microbatches(self, operation: Operation) -> bool:
        (whole,), (parts,) = operation.operands, operation.results
        is_folded = len(parts.shape) > 1 and parts.shape[2:] == whole.shape[1:] and parts.shape[1] > 1
        return is_folded and bool(parts.names[0] and parts.names[0].is_scanned) and not operation.is_backward

    def all(self) -> list[Site]:
        found: dict[int, Site] = {}
        for each in self._operations:
            site = None
            if each.kind == CONSTRAINT:
                site = self._constraint(each)
            elif each.kind in _PRODUCTS_AND_LOOKUPS and not each.is_backward:
                site = self._product(each)
            elif each.kind == "stablehlo.reshape" and self._makes_microbatches(each):
                site = self._site("reshape", each)
            if site:
                found.setdefault(site.number, site)
        return list(found.values())
