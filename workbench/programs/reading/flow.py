"""Follows a program's arguments through it, to learn which array each value is, and how it is split."""

import dataclasses
import math
import os
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from workbench.programs.reading import splits
from workbench.programs.reading.hlo import Array, Computation, Instruction, Module, Tree, leaves, map_leaves
from workbench.programs.reading.places import phase_of
from workbench.programs.reading.splits import Splits, axes_along, groups_of
from workbench.programs.reading.work import is_product
from workbench.programs.records import KINDS, Moved, Spec

_MOST_PASSES = 4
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
      varying: The mesh axes along which devices may hold different values. Its spec is known if `splits` has them all.
      is_filled_in: Whether it is only a broadcast or a constant, which looks the same whether it is a shard or whole.
    """

    splits: Splits = ()
    varying: frozenset[str] = frozenset()
    is_filled_in: bool = False
    argument: int | None = None
    terms: frozenset[int] = frozenset()
    gradients: frozenset[tuple[str, int]] = frozenset()
    is_own: bool = False
    is_overwritten: bool = False

    def is_explained_by(self, known: Splits, summed: Collection[str] = ()) -> bool:
        """Returns whether the `known` splits, and partial sums along `summed`, are all that sets devices apart."""
        return not self.is_filled_in and self.varying <= {*summed, *(split.axis for split in known)}


def _either(first: Value, second: Value) -> Value:
    """Returns what holds of a value that is `first` in one pass of a loop, or in one branch, and else `second`."""
    return Value(
        splits.merge(first.splits, second.splits),
        first.varying | second.varying,
        first.is_filled_in and second.is_filled_in,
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
        self._unknown = Value(varying=frozenset(self._sizes))
        self._arguments = arguments
        self._moved: dict[str, list[tuple[Value, Array, Splits | None, Splits | None]]] = {}
        self._axes: dict[str, Mapping[str, int]] = {}  # of each collective
        self._multiplied: set[int] = set()  # the arguments that are operands of products
        self.values: dict[str, Tree] = {}
        entry = module.computations[module.entry]
        self._parameters = entry.parameters
        inputs = [self._argument(number, entry.parameters[number].shape) for number in range(len(entry.parameters))]
        self.results: list[Value] = list(leaves(self._run(entry, inputs)))

    def _argument(self, number: int, shape: Tree) -> Tree:
        if isinstance(shape, list):
            return map_leaves(lambda _: self._unknown, shape)
        if (spec := self._arguments[number].spec) is None:
            return self._unknown._replace(argument=number, terms=frozenset([number]))
        by_dim = (
            splits.along(dim, run, {axis: self._sizes[axis] for axis in axes if axis in self._sizes})
            for dim, (axes, run) in enumerate(zip(spec, shape.shape))
        )
        known = splits.merge(*by_dim)
        return Value(known, frozenset(split.axis for split in known), False, number, frozenset([number]))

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
            return operands[0][op.index] if is_listed else map_leaves(lambda _: self._unknown, op.shape)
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

    def _loop(self, body: Computation, state: Tree) -> Tree:
        """The body runs again for as long as a pass changes the state's name or what is known of its split."""
        for _ in range(_MOST_PASSES):
            before, state = state, map_leaves(_either, state, self._run(body, [state]))
            if all(old[:4] == new[:4] for old, new in zip(leaves(before), leaves(state))):
                break
        return state

    def _sliced(self, values: list[Value], operand: Array, result: Array, carried: Splits) -> tuple[Splits, frozenset]:
        """Returns the splits and the varying axes of a dynamic slice, which may be a device's own part."""
        # One entry of a device's own part, such as a layer of its pipeline stage, is no part of a larger array.
        carried = tuple(s for s in carried if not result.shape[s.dim] == 1 < operand.shape[s.dim])
        varying = values[0].varying
        for dim, offset in enumerate(values[1:]):
            unused = {axis: size for axis, size in self._sizes.items() if all(s.axis != axis for s in carried)}
            parts = splits.own_parts(dim, operand, result, unused) if offset.is_own else []
            carried += next(iter(parts), ())
            is_certain = len(parts) == 1 and result.dtype[0] not in "su"  # or it may be from a table of offsets
            varying |= {split.axis for split in parts[0]} if is_certain else offset.varying
        return carried, varying

    def _computed(self, op: Instruction, values: list[Value], arrays: list[Array], result: Array) -> Value:
        if op.opcode in ("partition-id", "replica-id"):
            return self._unknown._replace(is_own=True)
        carried = splits.merge(
            *(
                splits.carry(op, number, value.splits, array, result)
                for number, (value, array) in enumerate(zip(values, arrays))
                if value.splits
            )
        )
        if is_product(op):
            self._multiplied.update(value.argument for value in values if value.argument is not None)
        varying = frozenset().union(*(value.varying for value in values))
        if op.kind == "slice":
            carried = splits.merge(splits.cut_by_slice(arrays[0], result), carried)
        if op.kind == "dynamic-slice":
            carried, varying = self._sliced(values, arrays[0], result, carried)
        is_own = result.dtype[0] in "su" and any(value.is_own for value in values)
        if op.kind in _MOVES and (op.kind != "broadcast" or arrays[0].size == result.size):
            return values[0]._replace(splits=carried, varying=varying, is_own=is_own)
        is_mixed = op.kind in _MIXES or is_product(op)
        filled_in = [value.is_filled_in for value, array in zip(values, arrays) if array.shape]
        is_filled_in = op.kind == "broadcast" or (any(filled_in) if is_mixed else all(filled_in))
        made = Value(splits.without(carried, {}), varying, is_filled_in and bool(result.shape), is_own=is_own)
        if op.kind == "concatenate" and len({value[3:] for value in values}) == 1:  # the pieces of one array
            return values[0]._replace(splits=made.splits, varying=varying)
        if is_mixed or op.kind == "broadcast":
            return made
        is_update = op.kind in ("dynamic-update-slice", "scatter")
        terms = frozenset().union(*(value.terms for value in values[: 1 if is_update else None]))
        return made._replace(
            is_filled_in=made.is_filled_in or op.kind == "scatter" and values[0].is_filled_in,
            terms=frozenset() if phase_of(op.scope) else terms,  # a gradient may have its parameter as a term
            gradients=frozenset().union(*(value.gradients for value in values)),
            is_overwritten=is_update or any(value.is_overwritten for value in values),
        )

    def _collective(self, op: Instruction, values: list[Value], arrays: list[Array]) -> Tree:
        groups = groups_of(op, self._module.devices)
        axes = {} if groups is None else splits.major_first(axes_along(groups, self.sizes), groups, self.sizes)
        dims = op.numbers(r"dimensions=\{([^}]*)")
        moved = self._moved[op.name] = []
        results = []
        for number, (value, array, result) in enumerate(zip(values, arrays, op.outputs)):
            before, after, onward = _exchange(op.kind, value.splits, axes, dims, array, result)
            moved.append((value, array, before, after))
            varying = value.varying.union(axes)
            if op.kind in ("all-reduce", "all-gather"):
                ways = self._sizes | {split.axis: split.ways for split in value.splits}
                varying -= {axis for axis, count in axes.items() if count >= ways[axis]}
            if op.kind in ("all-reduce", "reduce-scatter"):
                is_gradient = phase_of(op.scope) != "forward"  # some have lost their scope
                gradients = frozenset([(op.name, number)] * is_gradient)
                value = Value(is_filled_in=value.is_filled_in, gradients=gradients)
            results.append(value._replace(splits=onward, varying=varying))
        if op.kind == "all-to-all" and not dims and moved:  # a CPU's takes one piece of the array for each device
            moved[:] = [_joined_pieces(values[0], arrays[0], len(arrays), axes)]
        self._axes[op.name] = axes
        remaining = iter(results)
        return map_leaves(lambda _: next(remaining, self._unknown), op.output)

    def spec_of(self, value: Value, array: Array) -> Spec | None:
        """Returns an array's spec, or None if it cannot be told for certain."""
        is_known = self._module.devices == 1 or self._sizes and value.is_explained_by(value.splits)
        return splits.spec_of(len(array.shape), value.splits, self.sizes) if is_known else None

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
            is_known &= value.is_explained_by(before or (), self._axes[op.name] if "reduce" in op.kind else ())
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
        kept = splits.without(known, {})
        return (kept, kept, known) if len(axes) < 2 else (None, None, others)  # two axes may change places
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
