"""A parser for the text of a compiled XLA program: computations, instructions, shapes and tracebacks."""

import collections
import dataclasses
import functools
import math
import os
import re
from collections.abc import Iterator
from typing import Any

from workbench.programs.source_lines import Frame, Traceback

_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*)")
_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.\-]+) .*\{$")
_SHAPE_PART = re.compile(r"[()]|\b(token|pred|[a-z]+\d\w*)\[([\d,<=]*)\](?:\{([\d,]*)([^}]*)\})?")
_CONTINUED = re.compile(r'\n(?="|\}\})')  # a Pallas kernel's metadata is printed over several lines
_MAX_FRAMES = 100

Tree = Any  # a leaf, or a list of trees


@dataclasses.dataclass(frozen=True)
class Array:
    """An array on one device.

    Attributes:
      layout: Its dimensions, from the one that varies fastest in memory.
      on_host: Whether it lies in the host's memory, which XLA numbers 5.
    """

    dtype: str
    shape: tuple[int, ...]
    layout: tuple[int, ...] = ()
    on_host: bool = False

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return 0 if self.dtype == "token" else -(-self.size * (int(bits[0]) if bits else 8) // 8)


def leaves(tree: Tree) -> Iterator[Any]:
    if isinstance(tree, list):
        for branch in tree:
            yield from leaves(branch)
    else:
        yield tree


def map_leaves(function: Any, *trees: Tree) -> Tree:
    if isinstance(trees[0], list):
        return [map_leaves(function, *branches) for branches in zip(*trees)]
    return function(*trees)


@dataclasses.dataclass(frozen=True, eq=False)
class Instruction:
    """One line of a program. `shape` is its result: an `Array`, or for a tuple a list."""

    name: str
    shape: Tree
    opcode: str
    arguments: str
    operands: tuple[str, ...]
    attributes: str
    root: bool

    @functools.cached_property
    def results(self) -> tuple[Array, ...]:
        """All the arrays of its result, with tuples flattened."""
        return tuple(leaves(self.shape))

    @functools.cached_property
    def output(self) -> Tree:
        """What it computes. The result of an asynchronous start also holds its operands, and a context."""
        if self.opcode == "copy-start":
            return self.shape[0]
        is_plain = self.opcode == "all-reduce-start" and not isinstance(next(iter(_listed(self.shape))), list)
        return self.shape[1] if self.opcode.endswith("-start") and not is_plain else self.shape

    @property
    def outputs(self) -> tuple[Array, ...]:
        return tuple(leaves(self.output))

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    @property
    def on_host(self) -> bool:
        return any(array.on_host for array in self.results)

    @functools.cached_property
    def kind(self) -> str:
        """The opcode, which an asynchronous start shares with its plain form."""
        return self.opcode.removesuffix("-start")

    @functools.cached_property
    def target(self) -> str:
        """The function that a custom call names, or else nothing."""
        match = re.search(r'custom_call_target="([^"]*)"', self.attributes) if self.kind == "custom-call" else None
        return match[1] if match else ""

    @functools.cached_property
    def scope(self) -> str:
        """JAX's name for the operation, such as `jit(step)/jvp()/dot_general`, or the path of an argument."""
        match = re.search(r'op_name=("(?:[^"\\]|\\.)*")', self.attributes)
        return _unquoted(match[1]) if match else ""

    @functools.cached_property
    def index(self) -> int:
        """Which element a `get-tuple-element` takes."""
        return self.numbers(r"index=(\d+)")[0]

    def numbers(self, pattern: str) -> list[int]:
        """Returns the integers in the first group of `pattern`, searched for in the attributes."""
        match = re.search(pattern, self.attributes)
        return integers(match[1]) if match else []

    def callees(self, *keys: str) -> list[str]:
        found = re.findall(rf"\b(?:{'|'.join(keys)})=(\{{[^}}]*\}}|%?[\w.\-]+)", self.attributes)
        return [name for text in found for name in re.findall(r"[\w.\-]+", text)]

    @functools.cached_property
    def called(self) -> list[str]:
        """The computations that it runs as a whole: a fusion's, a call's, or each branch of a conditional."""
        if self.kind == "conditional":
            return self.callees("branch_computations", "(?:true|false)_computation")
        return self.callees("calls", "to_apply")[:1] if self.kind in ("fusion", "call", "async") else []


def integers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _listed(tree: Tree) -> list[Tree]:
    return tree if isinstance(tree, list) else [tree]


def _closing(text: str) -> int:
    """Returns where `text` closes a bracket that was opened before it."""
    depth = 1
    for bracket in re.finditer(r"[()]", text):
        depth += 1 if bracket[0] == "(" else -1
        if not depth:
            return bracket.start()
    return len(text)


@functools.lru_cache(maxsize=4096)
def _shape(text: str) -> Tree:
    open_tuples: list[list[Tree]] = [[]]
    for part in _SHAPE_PART.finditer(text):
        if part[0] == "(":
            open_tuples.append([])
        elif part[0] == ")":
            closed = open_tuples.pop()
            open_tuples[-1].append(closed)
        else:
            shape = tuple(integers(part[2]))
            layout = tuple(integers(part[3] or "") or reversed(range(len(shape))))
            open_tuples[-1].append(Array(part[1], shape, layout, "S(5)" in (part[4] or "")))
    return open_tuples[0][0]


def _operands(opcode: str, arguments: str) -> tuple[str, ...]:
    """XLA may print an operand with its shape, and without its `%`."""
    if opcode in ("constant", "parameter"):
        return ()
    return tuple(re.findall(r"([A-Za-z_][\w.\-]*(?:#\d+)*)(?=, |$)", arguments))


def _instruction(match: re.Match[str]) -> Instruction:
    root, name, result, opcode, rest = match.groups()
    end = _closing(rest)
    arguments = rest[:end]
    return Instruction(name, _shape(result), opcode, arguments, _operands(opcode, arguments), rest[end:], bool(root))


class Computation(dict[str, Instruction]):
    """The instructions of one computation, by name and in the order in which they run."""

    def add(self, op: Instruction) -> None:
        for operand in op.operands:
            self._spell_out(operand)
        self[op.name] = op

    def _spell_out(self, operand: str) -> None:
        """A dump writes `pair#1` for an element of a tuple, and leaves out the instruction that takes it."""
        if operand not in self and "#" in operand:
            whole, _, index = operand.rpartition("#")
            self._spell_out(whole)
            shape = self[whole].shape[int(index)]
            self[operand] = Instruction(operand, shape, "get-tuple-element", whole, (whole,), f"index={index}", False)

    @functools.cached_property
    def root(self) -> Instruction:
        return next(op for op in reversed(self.values()) if op.root)

    @functools.cached_property
    def parameters(self) -> dict[int, Instruction]:
        return {int(op.arguments): op for op in self.values() if op.opcode == "parameter"}

    def users(self, op: Instruction) -> list[Instruction]:
        return self._users[op.name]

    @functools.cached_property
    def _users(self) -> dict[str, list[Instruction]]:
        users = collections.defaultdict(list)
        for op in self.values():
            for operand in dict.fromkeys(op.operands):
                users[operand].append(op)
        return users


def stated_devices(text: str) -> int | None:
    partitions = re.search(r"num_partitions=(\d+)", text)
    return int(partitions[1]) if partitions else None


def _implied_devices(text: str) -> int:
    """Returns the count that the shardings and the groups show, in text that was printed from a proto."""
    tiles = re.findall(r"(?:devices=|replica_groups=)\[([\d,]+)\]", text)
    listed = set(re.findall(r"replica_groups=\{(\{[\d,{}]*)", text))
    counts = [*(math.prod(integers(each)) for each in tiles), *(max(integers(each), default=0) + 1 for each in listed)]
    return max(counts, default=1)


class Module:
    """A program: its computations by name. `devices` is their count, for a text that does not state it.

    Attributes:
      aliases: For each result that is written over a donated argument, that argument's number.
      wrapped_by: For the one instruction inside an asynchronous start, that start.
    """

    def __init__(self, text: str, devices: int | None = None):
        self.computations: dict[str, Computation] = {}
        self.entry = ""
        self.wrapped_by: dict[str, str] = {}
        self.devices = stated_devices(text) or devices or _implied_devices(text)
        header = re.search(r"input_output_alias=\{ (.*?) \}", text)
        pairs = re.findall(r"\{(\d*)\}: \((\d+)", header[1] if header else "")
        self.aliases = {int(result or 0): int(argument) for result, argument in pairs}
        self._tables: dict[str, dict[int, str]] = collections.defaultdict(dict)
        self._tracebacks: dict[int, Traceback] = {}
        body = Computation()
        table: dict[int, str] = {}
        for line in _CONTINUED.sub("", text).splitlines():
            if match := _INSTRUCTION.match(line):
                body.add(self._unwrapped(_instruction(match)))
            elif line in ("FileNames", "FunctionNames", "FileLocations", "StackFrames"):
                table = self._tables[line]
            elif match := re.match(r"(\d+) (.*)", line):
                table[int(match[1])] = match[2]
            elif match := _COMPUTATION.match(line):
                body = self.computations[match[2]] = Computation()
                self.entry = match[2] if match[1] else self.entry

    def _unwrapped(self, op: Instruction) -> Instruction:
        """A dump writes `all-gather-start` as an `async-start` that calls a computation of one `all-gather`."""
        wrapped = self.computations.get(op.called[0]) if op.opcode == "async-start" else None
        if wrapped is None or len(wrapped) != len(wrapped.parameters) + 1:
            return op
        inner = wrapped.root
        self.wrapped_by[inner.name] = op.name
        operands = tuple(op.operands[int(wrapped[name].arguments)] for name in inner.operands)
        own = re.sub(r"calls=[^,]*", "", op.attributes)
        attributes = re.sub(r"output_to_operand_aliasing=\{.*?\)\}", "", inner.attributes) + own
        return dataclasses.replace(op, opcode=f"{inner.opcode}-start", operands=operands, attributes=attributes)

    def instructions(self) -> Iterator[Instruction]:
        return (op for body in self.computations.values() for op in body.values())

    def traceback(self, op: Instruction) -> Traceback:
        """Returns the frames of an instruction, from the innermost. An older XLA kept only that one."""
        if number := op.numbers(r"stack_frame_id=(\d+)"):
            if number[0] not in self._tracebacks:
                self._tracebacks[number[0]] = tuple(dict.fromkeys(self._frames(number[0])))
            return self._tracebacks[number[0]]
        inline = re.search(r'source_file=("[^"]*") source_line=(\d+)', op.attributes)
        return (Frame(_unquoted(inline[1]), int(inline[2])),) if inline else ()

    def _frames(self, frame: int) -> Iterator[Frame]:
        for _ in range(_MAX_FRAMES):
            if frame not in self._tables["StackFrames"]:
                return
            location, parent = integers(self._tables["StackFrames"][frame])
            file, _, line = integers(self._tables["FileLocations"][location])[:3]
            yield Frame(_unquoted(self._tables["FileNames"][file]), line)
            frame = parent - 1  # XLA prints a parent's id plus one


@functools.lru_cache(maxsize=4096)
def _unquoted(text: str) -> str:
    """XLA prints a string as C does, with its bytes beyond ASCII in octal."""
    return os.fsdecode(text[1:-1].encode().decode("unicode_escape").encode("latin-1"))
