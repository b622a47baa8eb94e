"""Walks a compiled program in the order in which it runs, and adds up its collectives, arithmetic and time."""

import dataclasses
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workbench.devices.hardware import Hardware, received_fraction
from workbench.programs.reading import hlo
from workbench.programs.reading.flow import Flow
from workbench.programs.reading.hlo import Computation, Instruction, Module
from workbench.programs.reading.places import Places
from workbench.programs.reading.schedule import Cost, Schedule
from workbench.programs.reading.splits import axes_along, groups_of
from workbench.programs.reading.work import (
    EVEN_LOAD,
    attention_flops,
    grouped_flops,
    instruction_flops,
    is_product,
    streamed_bytes,
)
from workbench.programs.records import KINDS, Collective, Span
from workbench.units import format_bytes

# On CPU an all-to-all is written as slices, a tuple and a concatenation.
_ONLY_MOVES = frozenset(
    ("bitcast", "copy", "transpose", "reshape", "convert", "all-gather", "collective-permute")
    + ("slice", "all-to-all", "get-tuple-element", "concatenate")
)
_MAX_DEPTH = 24
Lazy = Callable[[], Any]  # gives an integer, a list of lazy values for a tuple, or a comparison's (direction, gap)
_ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_UNCHANGED = ("copy", "convert", "bitcast", "reshape", "opt-barrier")
_RAGGED = "ragged-all-to-all"
_UNSIZED_KINDS = ("collective-broadcast", "collective-reduce", "send", "recv")
_COPIES = ("copy", "dynamic-slice", "dynamic-update-slice")
_ROUTING = "how tokens are routed to experts; their work and traffic are counted at an even load"
_EXACT_SLOWDOWN = 6  # of a product that keeps all of float32's bits: a TPU's six passes, and about a GPU's ratio


def share_kept(
    module: Module, body: Computation, op: Instruction, after: Callable[[], float] = lambda: 1.0, depth: int = 0
) -> float:
    """Returns the share of `op`'s result that is left when it is first used for more than being moved.

    `after` gives that share for the result of `body`, by following it in the caller.
    """
    shares = [after()] if op.root else []
    for user in body.users(op) if depth < _MAX_DEPTH else []:
        onward = functools.partial(share_kept, module, body, user, after, depth + 1)
        if user.opcode == "dynamic-slice" and user.operands[0] == op.name:
            shares.append(user.results[0].size / max(1, op.results[0].size))
        elif user.kind in _ONLY_MOVES or user.opcode.endswith("-done"):
            shares.append(onward())
        elif user.kind == "fusion":
            fused = module.computations[user.called[0]]
            shares.append(share_kept(module, fused, fused.parameters[user.operands.index(op.name)], onward, depth + 1))
        else:
            return 1.0
    return max(shares, default=1.0)


class _NotKnown(Exception):
    """A value depends on the program's data."""


def _not_known() -> Any:
    raise _NotKnown


def _evaluate(module: Module, body: Computation, op: Instruction, arguments: Sequence[Lazy]) -> Any:
    operands = [functools.partial(_evaluate, module, body, body[name], arguments) for name in op.operands]
    if op.opcode == "constant" and re.fullmatch(r"-?\d+", op.arguments) and op.results[0].dtype[0] in "su":
        return int(op.arguments)
    if op.opcode == "parameter":
        return arguments[int(op.arguments)]()
    if op.opcode == "tuple":
        return operands
    if op.opcode == "get-tuple-element":
        return operands[0]()[op.index]()
    if op.opcode in _UNCHANGED:
        return operands[0]()
    if op.opcode in ("fusion", "call"):
        return _run(module, op.called[0], *operands)
    if op.opcode in (*_ARITHMETIC, "compare"):
        left, right = (operand() for operand in operands)
        if isinstance(left, int) and isinstance(right, int):
            direction = op.attributes.partition("direction=")[2][:2]
            return (direction, right - left) if direction else _ARITHMETIC[op.opcode](left, right)
    raise _NotKnown


def _run(module: Module, name: str, *arguments: Lazy) -> Any:
    body = module.computations[name]
    return _evaluate(module, body, body.root, arguments)


def _trips_of_counter(module: Module, body: Computation, loop: Instruction) -> int | None:
    """Follows the first three tests of a loop. If their two sides close in evenly, the rest can be counted."""
    (condition,) = loop.callees("condition")
    (step,) = loop.callees("body")
    unknown = [_not_known] * len(body.parameters)
    state: Lazy = functools.partial(_evaluate, module, body, body[loop.operands[0]], unknown)
    gaps = []
    for _ in range(3):
        test = _run(module, condition, state)
        if not isinstance(test, tuple) or test[0] not in ("LT", "LE", "GT", "GE"):
            return None
        direction, gap = test
        gaps.append((gap if direction[0] == "L" else -gap) + (direction[1] == "E"))  # it runs while this is positive
        state = functools.partial(_run, module, step, state)
    stride = gaps[0] - gaps[1]
    if stride <= 0 or stride != gaps[1] - gaps[2]:
        return None
    return max(0, -(-gaps[0] // stride))


def trip_count(module: Module, body: Computation, loop: Instruction) -> int | None:
    """Returns how often `loop` runs its body, or None if that depends on the data."""
    if "known_trip_count" in loop.attributes:  # a count of 0 is printed as an empty record
        return next(iter(loop.numbers(r'known_trip_count\\?":\s?\{([^}]*)\}')), 0)
    try:
        return _trips_of_counter(module, body, loop)
    except _NotKnown:
        return None


class Reader:
    """Reads a module that was compiled for a mesh of `sizes`. Without a `chip`, all times are 0.

    Attributes:
      unread: Notes on what could not be read, each with whether work is missing because of it.
      priced: By instruction that runs on its own, its time for one run or NaN, and how often it runs.
    """

    def __init__(self, module: hlo.Module, sizes: Mapping[str, int], chip: Hardware | None, flow: Flow, places: Places):
        self.module = module
        self.sizes = sizes
        self.chip = chip
        self.flow = flow
        self.places = places
        self.collectives: list[Collective] = []
        self.unread: dict[str, bool] = {}
        self.priced: dict[str, tuple[float, int | None]] = {}
        self._gaps = 0  # how often work could not be read

    def walk(self, name: str, count: int | None, fused: bool = False) -> Cost:
        """Collects the collectives of a computation that runs `count` times, and returns the cost of one run."""
        schedule = Schedule(self.chip.overlap_slowdown if self.chip else 1)
        for op in self.module.computations[name].values():
            if op.opcode.endswith("-done"):
                schedule.finish(op.operands[0])
            elif op.opcode.endswith("-update"):
                schedule.rename(op.operands[0], op.name)
            else:
                gaps = self._gaps
                seconds = schedule.add(op.name, self._cost(name, op, count, fused), op.opcode.endswith("-start"))
                if not fused:
                    self.priced[op.name] = seconds if gaps == self._gaps else math.nan, count
        return schedule.close()

    def _note(self, note: str, body: hlo.Computation, op: hlo.Instruction, lacks_work: bool = True) -> None:
        """`note` has `{}` for the instruction's line."""
        self.unread[note.replace("{}", self.places.of(body, op).source)] = lacks_work
        self._gaps += lacks_work

    def _cost(self, name: str, op: hlo.Instruction, count: int | None, fused: bool) -> Cost:
        body = self.module.computations[name]
        if op.kind in (*KINDS, _RAGGED, *_UNSIZED_KINDS):
            return Cost() if _continues_a_collective(name, body) else self._collective(name, op, count)
        if op.kind == "while":
            return self._loop(body, op, count)
        if op.kind == "conditional":
            return self._costliest_branch(body, op, count)
        if op.kind in ("call", "async"):
            return self.walk(op.called[0], count, fused)
        if op.kind in _COPIES and (op.on_host or any(body[operand].on_host for operand in op.operands)):
            self._note("the time of a copy to or from the host at {}", body, op)
        cost = self.walk(op.called[0], count, fused=True) if op.kind == "fusion" else self._arithmetic(body, op)
        if self.chip and not fused and not (cost.linked and not cost.busy):  # a collective's copies are its own
            streamed = streamed_bytes(self.module, body, op)
            cost.busy = max(cost.busy, self.chip.memory_seconds(streamed)) + bool(streamed) * self.chip.kernel_latency
            cost.seconds = max(cost.seconds, cost.busy)
        return cost

    def _arithmetic(self, body: hlo.Computation, op: hlo.Instruction) -> Cost:
        if (flops := grouped_flops(op, body)) is not None:
            self._note(_ROUTING, body, op, lacks_work=False)
            of_weights = any(len(array.shape) == 3 for array in op.outputs)
            seconds = self.chip.grouped_seconds(flops, of_weights) if self.chip else 0.0
            return Cost(flops, busy=seconds, seconds=seconds)
        if (flops := attention_flops(op, body)) is not None:
            seconds = self.chip.attention_seconds(flops) if self.chip else 0.0
            return Cost(flops, busy=seconds, seconds=seconds)
        if (flops := instruction_flops(op, body)) is None:
            self._note(f"the work inside {op.target or op.kind} at {{}}", body, op)
            return Cost()
        if not is_product(op):  # its time is that of its memory traffic
            return Cost(flops)
        seconds = flops / _product_rate(op, body, self.chip) / self.chip.product_efficiency if self.chip else 0.0
        return Cost(flops, products=1, busy=seconds, seconds=seconds)

    def _loop(self, body: hlo.Computation, op: hlo.Instruction, count: int | None) -> Cost:
        trips = trip_count(self.module, body, op)
        if trips is None and EVEN_LOAD.search(op.scope):
            trips = 1
            self._note(_ROUTING, body, op, lacks_work=False)
        if trips is None:
            self._note("the length of the loop at {}; its work counts once", body, op)
        runs = None if trips is None or count is None else trips * count
        step, test = (self.walk(op.callees(part)[0], runs) for part in ("body", "condition"))
        passes = 1 if trips is None else trips
        total = Cost(*(passes * (a + b) for a, b in zip(step.totals, test.totals)))
        total.spans = (Span("loop", 0.0, total.seconds, trips=passes, inside=step.spans),)
        return total

    def _costliest_branch(self, body: hlo.Computation, op: hlo.Instruction, count: int | None) -> Cost:
        """The collectives are those of the branch that receives most. FLOPs and time are the largest of any branch."""
        before = len(self.collectives)
        costs, received = [], []
        for name in op.called:
            costs.append(self.walk(name, count))
            sizes = (math.inf if c.bytes is None else c.bytes * (c.count or 1) for c in self.collectives[before:])
            received.append(sum(sizes))
            del self.collectives[before:]
        if len(set(received)) > 1:
            self._note("which branch runs at {}; the one that receives most is counted", body, op, lacks_work=False)
        chosen = max(range(len(costs)), key=lambda branch: (received[branch], costs[branch].seconds))
        total = Cost(*map(max, zip(*(cost.totals for cost in costs))))
        total.spans = self.walk(op.called[chosen], count).spans
        return total

    def _collective(self, name: str, op: hlo.Instruction, count: int | None) -> Cost:
        body = self.module.computations[name]
        # A TPU writes a reduce-scatter as a fusion of this name, around an all-reduce and a slice.
        kind = "reduce-scatter" if op.kind == "all-reduce" and name.startswith("all-reduce-scatter") else op.kind
        # An asynchronous start's result also holds its operands and contexts, so sizes come from the operands.
        operands = op.operands[1:2] if kind == _RAGGED else op.operands  # a ragged one at most fills its output
        arrays = [array for operand in operands for array in body[operand].results]
        dtype = ",".join(dict.fromkeys(array.dtype for array in arrays))
        given = sum(array.bytes for array in arrays)
        source, frame, phase = self.places.of(body, op)
        found = Collective(kind, (), dtype, count, None, op.bytes, source, phase=phase, frame=frame)
        groups = None if kind in _UNSIZED_KINDS else groups_of(op, self.module.devices)
        if groups is None:
            self._note(f"the devices and bytes of the {kind} at {{}}", body, op)
            self.collectives.append(found)
            return Cost()
        size = groups.shape[1]
        result = {"all-gather": given * size, "reduce-scatter": given // size}.get(kind, given)
        received = round(max(given, result) * received_fraction(kind, size), 3) if len(groups) else 0
        received = int(received) if received % 1 == 0 else received
        self.collectives.append(
            dataclasses.replace(
                found,
                axes=tuple(axes_along(groups, self.sizes)),
                bytes=received,
                result_bytes=result,
                warning=self._warning(body, op, result),
                groups=groups,
                arrays=self.flow.moved_by(op),
            )
        )
        pattern = "all-to-all" if kind == _RAGGED else kind
        seconds = self.chip.collective_seconds(pattern, received, groups) if self.chip and received else 0.0
        spans = tuple(Span(lane, 0.0, seconds, len(self.collectives) - 1) for lane in ("collective", "waiting"))
        return Cost(linked=seconds, seconds=seconds, spans=spans)

    def _warning(self, body: hlo.Computation, op: hlo.Instruction, result: int) -> str:
        if op.kind == _RAGGED:
            return "its bytes depend on the data, and are counted at their bound, the size of its output"
        if op.kind == "all-gather" and 2 * (kept := share_kept(self.module, body, op)) <= 1:
            return f"gathers {format_bytes(result)} to keep {format_bytes(result * kept)}; see wb.plan_reshard"
        return ""


def _product_rate(op: hlo.Instruction, body: hlo.Computation, chip: Hardware) -> float:
    """Returns the FLOP/s of a product, by its factors' type and the precision or algorithm that it asks for."""
    factor = body[op.operands[0]].results[0]
    itemsize = factor.bytes // max(1, factor.size)
    exact = itemsize > 4 or itemsize == 4 and ("={highest" in op.attributes or '"HIGHEST"' in op.attributes)
    if algorithm := re.search(r'(?:algorithm=|"ALG_)dot_([a-z]+\d+)\w*?(?:_x(\d))?\b', op.attributes, re.IGNORECASE):
        factors = algorithm[1].lower()
        passes = int(algorithm[2] or 1)
        if factors not in ("f32", "f64"):
            return chip.product_rate(4 if factors == "tf32" else min(itemsize, 2)) / passes
        exact = True
    return chip.product_rate(itemsize) / (_EXACT_SLOWDOWN if exact else 1)


def _continues_a_collective(name: str, body: hlo.Computation) -> bool:
    """A TPU repeats an overlapped collective in each fusion from its start to its done. It counts at the start."""
    return name.startswith("async_collective_fusion") or body.root.target == "AsyncCollectiveDone"
