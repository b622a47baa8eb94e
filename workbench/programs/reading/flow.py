"""Follows a program's arguments through it, to learn which array each value is, and how it is split."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from workbench.programs.reading import splits
from workbench.programs.reading.hlo import Array, Computation, Instruction, Module, Tree, leaves, map_leaves
from workbench.programs.reading.places import phase_of
from workbench.programs.reading.splits import Splits, axes_along, groups_of
from workbench.programs.reading.work import is_product
from workbench.programs.records import KINDS, Moved, Spec

_PASSED_ON = ("opt-barrier", "add-dependency", "domain")
_MOVES = frozenset(("bitcast", "convert", "copy", "dynamic-slice", "pad", "reshape", "slice", "transpose", "broadcast"))
_MIXES = frozenset(("reduce", "reduce-window", "gather", "sort", "custom-call", "dot", "convolution"))


@dataclasses.dataclass(frozen=True)
class Argument:
    """An argument of the program. Its `spec` is None where that is not known."""

    name: str
    spec: Spec | None = None


class Value(NamedTuple):
    """What is known of one array.

    Attributes:
      argument: The number of the argument that it is, or is a slice of, if that has only been moved and converted.
      terms: The arguments that reach it element by element, as a parameter and its momentum reach the new parameter.
      gradients: The collectives of the backward pass that reach it so, each as its name and an operand's number.
      is_own: Whether it depends on the device's number, as the offset of a device's own slice does.
      is_overwritten: Whether a part of it has been written in place, as in a cache.
    """

    splits: Splits = ()
    argument: int | None = None
    terms: frozenset[int] = frozenset()
    gradients: frozenset[tuple[str, int]] = frozenset()
    is_own: bool = False
    is_overwritten: bool = False


def _either(first: Value, second: Value) -> Value:
    """Returns what holds of a value that is `first` in one pass of a loop, or in one branch, and else `second`."""
    return Value(
        splits.merge(first.splits, second.splits),
        first.argument if first.argument == second.argument else None,
        first.terms | second.terms,
        first.gradients | second.gradients,
        first.is_own or second.is_own,
        first.is_overwritten or second.is_overwritten,
    )


class Flow:
    """Runs through a module that was compiled for a mesh of `sizes`.

    Attributes:
      values: By instruction, a `Value` for each array of its result.
      results: Those of the program's results.
    """

    def __init__(self, module: Module, sizes: Mapping[str, int], arguments: Sequence[Argument]):
        self._module = module
        self._sizes = {axis: size for axis, size in sizes.items() if size > 1}
        self.sizes = sizes
        self._arguments = arguments
        self._moved: dict[str, list[tuple[Value, Array, Splits | None, Splits | None]]] = {}
        self._multiplied: set[int] = set()  # the arguments that are operands of products
        self.values: dict[str, Tree] = {}
        entry = module.computations[module.entry]
        self._parameters = entry.parameters
        inputs = [self._argument(number, entry.parameters[number].shape) for number in range(len(entry.parameters))]
        self.results: list[Value] = list(leaves(self._run(entry, inputs)))

    def _argument(self, number: int, shape: Tree) -> Tree:
        if isinstance(shape, list):
            return map_leaves(lambda _: Value(), shape)
        spec = self._arguments[number].spec or ()
        by_dim = (
            splits.along(dim, run, {axis: self._sizes[axis] for axis in axes if axis in self._sizes})
            for dim, (axes, run) in enumerate(zip(spec, shape.shape))
        )
        return Value(splits.merge(*by_dim), number, frozenset([number]))

    def _run(self, body: Computation, inputs: Sequence[Tree]) -> Tree:
        for op in body.values():
            operands = [self.values[name] for name in op.operands]
            self.values[op.name] = (
                inputs[int(op.arguments)] if op.opcode == "parameter" else self._step(body, op, operands)
            )
        return self.values[body.root.name]

    def _step(self, body: Computation, op: Instruction, operands: list[Tree]) -> Tree:
        computations = self._module.computations
        if op.opcode == "tuple":
            return operands
        if op.opcode == "get-tuple-element":
            is_listed = isinstance(operands[0], list) and not body[op.operands[0]].opcode.endswith("-start")
            return operands[0][op.index] if is_listed else map_leaves(lambda _: Value(), op.shape)
        if op.opcode in _PASSED_ON or op.opcode.endswith(("-done", "-update")):
            return operands[0]
        if op.kind == "while":
            return self._loop(computations[op.callees("body")[0]], operands[0])
        if op.kind == "conditional":
            first, *others = (self._run(computations[name], [given]) for name, given in zip(op.called, operands[1:]))
            for other in others:
                first = map_leaves(_either, first, other)
            return first
        if op.called:
            return self._run(computations[op.called[0]], operands)
        arrays = [array for name in op.operands for array in body[name].outputs]
        values = list(leaves(operands))
        if op.kind in KINDS:
            return self._collective(op, values, arrays)
        return map_leaves(lambda result: self._computed(op, values, arrays, result), op.output)

    def _loop(self, body: Computation, first: Tree) -> Tree:
        """The body runs again only if its first pass showed that the state changes its name or its split."""
        state = map_leaves(_either, first, self._run(body, [first]))
        if all(old[:2] == new[:2] for old, new in zip(leaves(first), leaves(state))):
            return state
        return map_leaves(_either, state, self._run(body, [state]))

    def _computed(self, op: Instruction, values: list[Value], arrays: list[Array], result: Array) -> Value:
        carried = splits.merge(
            *(
                splits.carry(op, number, value.splits, array, result)
                for number, (value, array) in enumerate(zip(values, arrays))
                if value.splits
            )
        )
        if is_product(op):
            self._multiplied.update(value.argument for value in values if value.argument is not None)
        is_own = op.opcode in ("partition-id", "replica-id") or any(value.is_own for value in values)
        is_own &= result.dtype[0] in "su"
        if op.kind == "slice":
            carried = splits.merge(splits.cut_by_slice(arrays[0], result), carried)
        if op.kind == "dynamic-slice":
            # One entry of a device's own part, such as a layer of its pipeline stage, is no part of a larger array.
            carried = tuple(s for s in carried if not result.shape[s.dim] == 1 < arrays[0].shape[s.dim])
            for dim in (dim for dim, offset in enumerate(values[1:]) if offset.is_own):
                unused = {axis: size for axis, size in self._sizes.items() if all(s.axis != axis for s in carried)}
                carried += splits.own_part(dim, arrays[0], result, unused)
        if op.kind in _MOVES and (op.kind != "broadcast" or arrays[0].size == result.size):
            return values[0]._replace(splits=carried, is_own=is_own)
        if op.kind == "concatenate" and len({value[1:] for value in values}) == 1:  # the pieces of one array
            return values[0]._replace(splits=splits.without(carried, {}))
        if op.kind in _MIXES or op.kind == "broadcast" or is_product(op):
            return Value(splits.without(carried, {}), is_own=is_own)
        is_update = op.kind in ("dynamic-update-slice", "scatter")
        terms = frozenset().union(*(value.terms for value in values[: 1 if is_update else None]))
        return Value(
            splits.without(carried, {}),
            None,
            frozenset() if phase_of(op.scope) else terms,  # a gradient may have its parameter as a term
            frozenset().union(*(value.gradients for value in values)),
            is_own,
            is_update or any(value.is_overwritten for value in values),
        )

    def _collective(self, op: Instruction, values: list[Value], arrays: list[Array]) -> Tree:
        groups = groups_of(op, self._module.devices)
        axes = {} if groups is None else axes_along(groups, self.sizes)
        dims = op.numbers(r"dimensions=\{([^}]*)")
        moved = self._moved[op.name] = []
        results = []
        for number, (value, array, result) in enumerate(zip(values, arrays, op.outputs)):
            before, after, onward = _exchange(op.kind, value.splits, axes, dims, array, result)
            moved.append((value, array, before, after))
            if op.kind in ("all-reduce", "reduce-scatter"):
                is_gradient = phase_of(op.scope) != "forward"  # some have lost their scope
                value = Value(gradients=frozenset([(op.name, number)] * is_gradient))
            results.append(value._replace(splits=onward))
        if op.kind == "all-to-all" and not dims and moved:  # a CPU's takes one piece of the array for each device
            moved[:] = [_joined_pieces(values[0], arrays[0], len(arrays), axes)]
        remaining = iter(results)
        return map_leaves(lambda _: next(remaining, Value()), op.output)

    def name_of(self, value: Value) -> str:
        return "" if value.argument is None else self._arguments[value.argument].name

    def _could_be_gradient(self, argument: int, size: int) -> bool:
        """XLA also joins small gradients into one array, whose size then fits no argument or layer of one."""
        (array, *_), (value, *_) = (
            self._parameters[argument].results,
            leaves(self.values[self._parameters[argument].name]),
        )
        return not self._sizes or math.prod(splits.whole_shape(array.shape, value.splits)) % max(1, size) == 0

    def _weight_behind(self, argument: int) -> int:
        """Returns the weight whose momentum this argument is, or else the argument itself.

        Muon's products hide the way from a gradient to its weight. But an optimizer's state repeats the weights' paths.
        """
        if argument in self._multiplied:
            return argument
        shape = self._parameters[argument].results[0].shape
        name = self._arguments[argument].name

        def shared_ending(other: int) -> str:
            return os.path.commonprefix([name[::-1], self._arguments[other].name[::-1]])

        alike = [other for other in sorted(self._multiplied) if self._parameters[other].results[0].shape == shape]
        weight = max(alike, key=lambda other: len(shared_ending(other)), default=argument)
        has_same_key = "[" in shared_ending(weight) or "." in shared_ending(weight)
        return weight if has_same_key else argument

    def _gradient_name(self, collective: str, number: int, size: int) -> str:
        """A gradient is named after the first argument that is updated with it."""
        reached = (result for result in self.results if (collective, number) in result.gradients)
        terms = [term for result in reached for term in result.terms if self._could_be_gradient(term, size)]
        return f"gradient for {self._arguments[self._weight_behind(min(terms))].name}" if terms else ""

    def moved_by(self, op: Instruction) -> tuple[Moved, ...]:
        """Returns the arrays that a collective moves."""
        described = []
        moved = self._moved.get(op.name, [])
        total = max(1, sum(array.bytes for _, array, _, _ in moved))
        for number, (value, array, before, after) in enumerate(moved):
            if op.kind == "all-to-all" and before is not None and after is not None:
                array, before, after = _without_device_dimension(array, before, after)
            rank = len(array.shape)
            is_known = bool(self._sizes) and before is not None and after is not None
            shape = splits.whole_shape(array.shape, before or ())
            name = (
                self._gradient_name(op.name, number, math.prod(shape)) if "reduce" in op.kind else self.name_of(value)
            )
            specs = [splits.spec_of(rank, side or (), self.sizes) if is_known else None for side in (before, after)]
            described.append(Moved(name, array.dtype, shape, specs[0], specs[1], array.bytes / total))
        return tuple(described)


def _exchange(
    kind: str, known: Splits, axes: Mapping[str, int], dims: list[int], array: Array, result: Array
) -> tuple[Splits | None, Splits | None, Splits]:
    """Returns an array's splits before a collective and after it, and those that the result carries on."""
    others = splits.without(known, axes)
    if kind == "collective-permute":
        return splits.without(known, {}), splits.without(known, {}), known
    if kind == "all-reduce":
        return others, others, others
    if kind == "all-gather" and dims:
        return others + splits.along(dims[0], array.shape[dims[0]], axes), others, others
    if kind == "reduce-scatter" and dims:
        after = others + splits.along(dims[0], result.shape[dims[0]], axes)
        return others, after, after
    cut = [split.dim for split in known if split.axis == splits.CUT]
    if kind != "all-to-all" or not (dims or cut):
        return None, None, others
    dim = (dims or cut)[0]
    run = array.shape[dim] // math.prod(axes.values()) if dims else array.shape[dim]
    after = others + splits.along(dim, run, axes)
    before = splits.without(known, {}) if set(axes) <= {split.axis for split in known} else None
    if run == 1 and dim + 1 < len(array.shape):  # XLA gave the devices a dimension, which it will now move away
        return before, after, splits.along(dim + 1, array.shape[dim + 1], axes) + others
    return before, after, after


def _without_device_dimension(array: Array, before: Splits, after: Splits) -> tuple[Array, Splits, Splits]:
    """XLA cuts the dimension that an all-to-all will split in two, of which the first has one entry for each device."""
    dim = next((split.dim for split in after if split.run == 1 and split not in before), len(array.shape))
    if dim + 1 >= len(array.shape) or any(split.dim in (dim, dim + 1) for split in before):
        return array, before, after
    shape = (*array.shape[:dim], array.shape[dim] * array.shape[dim + 1], *array.shape[dim + 2 :])
    before, after = (tuple(s._replace(dim=s.dim - (s.dim > dim)) for s in side) for side in (before, after))
    return Array(array.dtype, shape), before, after


def _joined_pieces(
    value: Value, piece: Array, count: int, axes: Mapping[str, int]
) -> tuple[Value, Array, Splits | None, Splits | None]:
    cut = next((split.dim for split in value.splits if split.axis == splits.CUT), None)
    if cut is None:
        return value, Array(piece.dtype, (count, *piece.shape)), None, None
    whole = Array(piece.dtype, tuple(size * (count if dim == cut else 1) for dim, size in enumerate(piece.shape)))
    before, after, _ = _exchange("all-to-all", value.splits, axes, [cut], whole, whole)
    return value, whole, before, after
