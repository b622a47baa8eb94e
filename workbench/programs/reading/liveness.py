"""Which arrays are alive at each point of a scheduled program.

XLA writes its own account only to a dump, so this one is made from the text. The tests hold it against XLA's.
"""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from workbench.programs.reading.flow import Argument, Flow, Value
from workbench.programs.reading.hlo import Array, Computation, Instruction, Module, Tree, leaves, map_leaves
from workbench.programs.reading.places import Places
from workbench.programs.records import Alive, MemoryUse

MAX_POINTS = 600  # of the curve
_PASSED_ON = ("bitcast", "opt-barrier", "add-dependency", "domain")
_WRITES_IN_PLACE = ("dynamic-update-slice", "scatter")
_ALIASES = re.compile(r"\{([\d,]*)\}: \((\d+), \{([\d,]*)\}\)")
_REORDERS = frozenset(("transpose", "reverse", "reduce", "reduce-window", "gather", "dot", "concatenate", "pad"))


@dataclasses.dataclass(eq=False)
class _Buffer:
    """Memory that is in use from `start` to `end`. `op` of `body` is the instruction that describes it."""

    array: Array
    body: Computation
    op: Instruction
    value: Value
    start: int
    end: int
    argument: int | None = None
    shares: "_Buffer | None" = None  # the buffer whose memory it is written into
    takes_over: Sequence["_Buffer"] = ()  # operands that it may overwrite, if they are not needed again


def _at(tree: Tree, path: str) -> Tree:
    for index in filter(None, path.split(",")):
        tree = tree[int(index)]
    return tree


class _Tracker:
    def __init__(self, module: Module, flow: Flow):
        self.module = module
        self.flow = flow
        self.buffers: list[_Buffer] = []
        self.time = 0
        self.loops: list[tuple[int, int, Computation, Instruction]] = []
        self._depth = 0

    def _use(self, tree: Tree) -> None:
        for buffer in leaves(tree):
            buffer.end = self.time

    def new(self, body: Computation, op: Instruction) -> Tree:
        values = leaves(self.flow.values.get(op.name, []))

        def allocate(array: Array) -> _Buffer:
            self.buffers.append(_Buffer(array, body, op, next(values, Value(is_filled_in=True)), self.time, self.time))
            return self.buffers[-1]

        return map_leaves(allocate, op.output)

    def run(self, body: Computation, inputs: Sequence[Tree]) -> Tree:
        held: dict[str, Tree] = {}
        for op in body.values():
            operands = [held[name] for name in op.operands]
            if op.opcode == "parameter":
                held[op.name] = inputs[int(op.arguments)]
            elif op.opcode == "tuple":
                held[op.name] = operands
            elif op.opcode == "get-tuple-element" and not body[op.operands[0]].opcode.endswith("-start"):
                held[op.name] = operands[0][op.index]
            elif op.opcode in _PASSED_ON or op.opcode.endswith("-update"):
                held[op.name] = operands[0]
            elif op.opcode.endswith("-done"):
                self.time += 1
                self._use([operands[0], [held[name] for name in body[op.operands[0]].operands]])
                held[op.name] = operands[0]
            else:
                self.time += 1
                self._use(operands)
                held[op.name] = self._step(body, op, operands)
        self._use(held[body.root.name])
        return held[body.root.name]

    def _step(self, body: Computation, op: Instruction, operands: list[Tree]) -> Tree:
        computations = self.module.computations
        if op.kind == "while":
            return self._loop(body, op, operands[0])
        if op.kind == "call":
            return self.run(computations[op.called[0]], operands)
        results = self.new(body, op)
        if op.kind == "conditional":
            for name, given in zip(op.called, operands[1:]):
                self._write_into(self.run(computations[name], [given]), results, given)
            self._use(results)
        elif "output_to_operand_aliasing" in op.attributes:
            self._alias_as_stated(op, results, operands)
        else:
            self._alias_by_rule(body, op, results, operands)
        return results

    def _loop(self, body: Computation, op: Instruction, state: Tree) -> Tree:
        """A loop's body writes the next state where the last one lay."""
        start = self.time
        self._depth += 1
        self._write_into(self.run(self.module.computations[op.callees("body")[0]], [state]), state, state)
        self._depth -= 1
        self._use(state)
        if not self._depth:
            self.loops.append((start, self.time, body, op))
        return state

    def _write_into(self, results: Tree, targets: Tree, given: Tree) -> None:
        outer = set(leaves(given))
        for result, target in zip(leaves(results), leaves(targets)):
            if _storage(result) is not _storage(target) and result not in outer:
                _storage(result).shares = target
            if result not in outer and target.argument is None:
                target.body, target.op, target.value = result.body, result.op, result.value

    def _alias_as_stated(self, op: Instruction, results: Tree, operands: list[Tree]) -> None:
        for result_path, number, operand_path in _ALIASES.findall(op.attributes.partition("operand_aliasing=")[2]):
            if op.output is not op.shape:  # the path is into the start's whole result
                result_path = result_path.partition(",")[2]
            for result, operand in zip(
                leaves(_at(results, result_path)), leaves(_at(operands[int(number)], operand_path))
            ):
                result.shares = operand

    def _alias_by_rule(self, body: Computation, op: Instruction, results: Tree, operands: list[Tree]) -> None:
        """An update in place writes into its first operand. Elementwise work may overwrite an operand of its size."""
        given = list(leaves(operands))
        fused = self.module.computations[op.called[0]] if op.called else None
        kinds = {inner.kind for inner in fused.values()} if fused else {op.kind}
        for number, result in enumerate(leaves(results)):
            if (
                op.opcode == "all-reduce-start"
                and given[number].argument is None
                and len(body.users(body[op.operands[number]])) == 1
            ):
                result.shares = given[number]
                continue
            updated = _updated_operand(fused, number) if fused else 0 if op.kind in _WRITES_IN_PLACE else None
            if updated is not None and updated < len(given):
                result.shares = given[updated]
            elif op.opcode == "fusion" and not kinds & _REORDERS or op.opcode == "all-reduce":
                result.takes_over = [buffer for buffer in given if buffer.array.bytes == result.array.bytes]


def _makers(body: Computation, op: Instruction) -> list[Instruction]:
    """Returns, for each array of an instruction's result, the instruction that computes it. Tuples may be nested."""
    if op.opcode != "tuple":
        return [op] * len(op.outputs)
    return [maker for name in op.operands for maker in _makers(body, body[name])]


def _updated_operand(fused: Computation, number: int) -> int | None:
    """Returns the operand that a fusion's result `number` is an update of."""
    op = _makers(fused, fused.root)[number]
    is_updated = False
    while op.opcode in ("bitcast", *_WRITES_IN_PLACE):
        is_updated |= op.opcode != "bitcast"
        op = fused[op.operands[0]]
    return int(op.arguments) if is_updated and op.opcode == "parameter" else None


def _storage(buffer: _Buffer) -> _Buffer:
    while buffer.shares is not None:
        buffer = buffer.shares
    return buffer


def _track(module: Module, flow: Flow) -> _Tracker:
    tracker = _Tracker(module, flow)
    entry = module.computations[module.entry]
    inputs = [tracker.new(entry, entry.parameters[number]) for number in range(len(entry.parameters))]
    for number, given in enumerate(inputs):
        for buffer in leaves(given):
            buffer.argument = number
    results = list(leaves(tracker.run(entry, inputs)))
    tracker.time += 1
    for buffer in [*leaves(inputs), *results]:
        buffer.end = tracker.time
    for result, argument in module.aliases.items():
        donated = next(leaves(inputs[argument]))
        if _storage(results[result]).argument is None:
            _storage(results[result]).shares = donated
    return tracker


def _separate(buffers: Sequence[_Buffer]) -> list[_Buffer]:
    """Returns the buffers that need device memory of their own, each for as long as anything lies in it."""
    for buffer in buffers:
        _storage(buffer).end = max(_storage(buffer).end, buffer.end)
    own = [buffer for buffer in buffers if buffer.shares is None and not buffer.array.on_host]
    for buffer in own:
        dying = (operand for operand in map(_storage, buffer.takes_over) if operand.end == buffer.start)
        if overwritten := next(dying, None):
            overwritten.end -= 1
    return own


def _describe(buffer: _Buffer, flow: Flow, places: Places, arguments: Sequence[Argument]) -> Alive:
    array = buffer.array
    spec = flow.spec_of(buffer.value, array)
    if buffer.argument is not None:
        return Alive(arguments[buffer.argument].name, array.shape, array.dtype, array.bytes, "argument", "", spec)
    place = places.of(buffer.body, buffer.op)
    operation = buffer.op.scope.rpartition("/")[2] or re.sub(
        r"^(loop|input|wrapped)_|_fusion|[._]\d+", "", buffer.op.name
    )
    if buffer.op.kind.startswith(("all-", "reduce-scatter", "collective-")):
        operation = buffer.op.kind
    if name := flow.name_of(buffer.value):
        operation = f"{name}, gathered" if operation == "all-gather" else f"{name}, copied"
    elif operation == "dynamic_update_slice" and "while/body" in buffer.op.scope:
        operation = "stacked by a loop"
    return Alive(operation, array.shape, array.dtype, array.bytes, place.source, place.phase, spec, place.frame)


def memory_use(module: Module, flow: Flow, places: Places, arguments: Sequence[Argument]) -> MemoryUse:
    """Returns the bytes in use over the program, in which each loop's body stands once, and the arrays at the peak."""
    tracker = _track(module, flow)
    buffers = _separate(tracker.buffers)
    changes = np.zeros(tracker.time + 2)
    for buffer in buffers:
        changes[buffer.start] += buffer.array.bytes
        changes[buffer.end + 1] -= buffer.array.bytes
    used = changes.cumsum()[:-1]
    peak = int(used.argmax())
    alive = [buffer for buffer in buffers if buffer.start <= peak <= buffer.end and buffer.array.bytes]
    alive.sort(key=lambda buffer: -buffer.array.bytes)
    stride = -(-len(used) // MAX_POINTS)
    curve = np.maximum.reduceat(used, np.arange(0, len(used), stride))
    loops = [(start // stride, end // stride, places.of(body, op).phase) for start, end, body, op in tracker.loops]
    described = tuple(_describe(buffer, flow, places, arguments) for buffer in alive)
    return MemoryUse(described, tuple(map(int, curve)), tuple(loops))
