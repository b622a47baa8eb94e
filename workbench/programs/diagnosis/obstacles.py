"""Finds the operations for which the compiled program moves an array, though the array's spec is sound.

The compiler's rule for an operation says along which dimensions its elements move. An operation may also have no rule,
or XLA may gather its operand in spite of one. A collective is put down to an operation by its line and its size.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Hashable, Iterator, Sequence

from jax.extend.mlir import passmanager

from workbench.programs import stablehlo
from workbench.programs.diagnosis.editor import Editor, Edits
from workbench.programs.diagnosis.nearest import axes_in
from workbench.programs.diagnosis.sites import Site
from workbench.programs.dimensions import Array, Operation, name_dimensions
from workbench.programs.records import Spec
from workbench.programs.rows import Row
from workbench.programs.source_lines import Frame


@dataclasses.dataclass(frozen=True)
class Obstacle:
    """An operation for which an array is moved.

    Attributes:
      signature: Is equal for each time that a line makes the operation.
      name: JAX's name for the operation.
      dims: The split dimensions of `array` that are in the way.
      local_specs: Those of its operands and results in a `shard_map`, if no element moves along these dimensions.
      is_random: Whether it joins the halves of random bits, as without `jax_threefry_partitionable`.
      rows: The collectives that are put down to it.
    """

    signature: Hashable
    name: str
    line: Frame | None
    array: Array
    spec: Spec
    dims: tuple[int, ...]
    local_specs: tuple[Spec, ...] = ()
    is_random: bool = False
    rows: tuple[Row, ...] = ()

    @property
    def bytes(self) -> float:
        return sum(row.bytes for row in self.rows)

    def explains(self, row: Row, weights: Collection[str]) -> bool:
        axes = {axis.partition(":")[0] for dim in self.dims for axis in self.spec[dim]}
        is_same_array = math.prod(row.array.shape) == math.prod(self.array.shape)
        is_on_its_line = row.frame == self.line
        if (
            "reduce" in row.kind
            and (row.array.name or not (is_same_array and is_on_its_line))
            or not axes & {*row.axes}
        ):
            return False
        if self.local_specs:
            return row.kind == "all-gather" and is_same_array and row.array.name not in weights
        return is_same_array or is_on_its_line and row.array.name not in weights


def _signature(operation: Operation) -> Hashable:
    return operation.kind, tuple(array.shape for array in operation.arrays), operation.traceback, operation.is_backward


def _specs(operation: Operation) -> list[Spec]:
    return [stablehlo.spec_of(value) for value in (*operation.op.operands, *operation.op.results)]


def _specs_without_a_rule(operation: Operation, specs: Sequence[Spec], at: int) -> tuple[Spec, ...]:
    """Takes any dimension that has the place and the size of a split one of array `at` for the same."""
    leading = list(zip(operation.arrays[at].shape, specs[at]))
    return tuple(
        tuple(
            leading[dim][1] if dim < len(leading) and leading[dim][0] == size else () for dim, size in enumerate(shape)
        )
        for shape in (array.shape for array in operation.arrays)
    )


def _specs_by_the_rule(operation: Operation, specs: Sequence[Spec], at: int) -> tuple[Spec, ...]:
    """Returns the specs that follow from that of array `at`, or nothing if it is split along a sum."""
    local: list[list[tuple[str, ...]]] = [[()] * len(array.shape) for array in operation.arrays]
    for factor in operation.factors:
        axes = next((specs[at][dim] for position, dim in factor.places if position == at), ())
        if axes and factor.is_summed:
            return ()
        for position, dim in factor.places:
            local[position][dim] = axes
    return tuple(map(tuple, local))


def _suspects(operation: Operation, line: Frame | None, has_rule: bool) -> Iterator[Obstacle]:
    specs, name = _specs(operation), operation.scope.rpartition("/")[2] or operation.kind
    crossed: dict[int, list[int]] = collections.defaultdict(list)
    for at, dim in (place for factor in operation.factors if factor.is_crossed for place in factor.places):
        crossed[at] += [dim] * bool(specs[at][dim])
    makers = (getattr(value.owner, "attributes", {}) for value in operation.op.operands)
    is_random = any("callee" in own and "threefry" in own["callee"].value for own in makers)
    if has_rule and any(crossed.values()):
        for at in (at for at in crossed if crossed[at]):
            dims = tuple(crossed[at])
            yield Obstacle(
                _signature(operation), name, line, operation.arrays[at], specs[at], dims, is_random=is_random
            )
        return
    for at, array in enumerate(operation.operands):
        local = (_specs_by_the_rule if has_rule else _specs_without_a_rule)(operation, specs, at)
        is_kept = not has_rule or axes_in(specs[at]) <= axes_in(specs[-1])
        if any(specs[at]) and local and is_kept and all(":" not in axis for axis in axes_in(specs[at])):
            dims = tuple(dim for dim, axes in enumerate(specs[at]) if axes)
            yield Obstacle(_signature(operation), name, line, array, specs[at], dims, local)


def find_obstacles(editor: Editor, edits: Edits, rows: Sequence[Row], weights: Collection[str]) -> list[Obstacle]:
    """Returns an obstacle for each line to which some of the compiled program's `rows` can be put down."""
    module = editor.edit(edits)
    with module.context:
        passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)").run(module.operation)
    program = name_dimensions(module, [])
    unruled = set(program.unruled)
    by_line = collections.defaultdict(list)
    for each in program.operations:
        is_plain = each not in unruled and not any(factor.is_crossed for factor in each.factors)
        is_elementwise = is_plain and len({array.shape for array in each.arrays if array.shape}) < 2
        is_view = is_plain and any(array.base is not array for array in each.results)
        if not (is_elementwise or is_view or each.kind.startswith("sdy.") or each.kind == "stablehlo.dot_general"):
            for suspect in _suspects(each, editor.blame(each.traceback), each not in unruled):
                by_line[suspect.line, is_plain].append(suspect)
    found = []
    left = [row for row in rows if not math.isnan(row.bytes)]
    lines = {row.frame for row in left}
    for (line, is_plain), suspects in sorted(by_line.items(), key=lambda item: (item[0][1], item[0][0] not in lines)):
        own = [row for row in left if not is_plain or row.frame == line]
        explained = {suspect: [row for row in own if suspect.explains(row, weights)] for suspect in suspects}
        chief = max(suspects, key=lambda each: (each.is_random, sum(row.bytes for row in explained[each])))
        if taken := tuple(row for row in own if any(row in each for each in explained.values())):
            left = [row for row in left if row not in taken]
            found.append(dataclasses.replace(chief, rows=taken))
    return found


def in_shard_map(editor: Editor, obstacle: Obstacle) -> Edits:
    """Returns the edits that put an obstacle's operation in a `shard_map`, each time that its line makes it."""
    operations = (each for each in editor.program.operations if each.scope.endswith(obstacle.name))
    alike = {editor.numbers[each.op]: each for each in operations if _signature(each) == obstacle.signature}
    return {
        Site("operation", number, each.scope, each.results[0], None, local_specs=obstacle.local_specs): ()
        for number, each in alike.items()
    }
