"""`audit`: the collectives, arithmetic and memory of a compiled program."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from workbench.collectives import hlo
from workbench.collectives.flops import instruction_flops
from workbench.collectives.hardware import received_fraction
from workbench.errors import WorkbenchError
from workbench.units import format_bytes

_KINDS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_UNSIZED_KINDS = ("ragged-all-to-all", "collective-broadcast", "send", "recv")
_MOVES = ("bitcast", "copy", "transpose", "reshape", "convert", "all-gather-done", "collective-permute")


@dataclasses.dataclass(frozen=True)
class Collective:
    """One collective instruction.

    Attributes:
      kind: all-reduce, all-gather, reduce-scatter, all-to-all, collective-permute, or a rarer opcode.
      axes: The mesh axes along which its devices differ.
      count: How often it runs, loops multiplied out. None in a loop of unknown length.
      bytes: What a device receives from others each time, by the bandwidth-optimal algorithm. None if unknown.
      result_bytes: The size of its result on each device.
      source: `file.py:line`. A line that starts with "near" belongs to a neighbouring instruction.
      warning: Set if it gathers far more than is then used.
      groups: Each row is a group of devices, or for a permute a (sender, receiver) pair.
    """

    kind: str
    axes: tuple[str, ...]
    dtype: str
    count: int | None
    bytes: float | None
    result_bytes: int
    source: str
    warning: str = ""
    groups: np.ndarray | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def total_bytes(self) -> float:
        return math.nan if self.bytes is None or self.count is None else self.bytes * self.count


@dataclasses.dataclass(frozen=True)
class Report:
    """What a program does on each device.

    Attributes:
      flops: With loops multiplied out, and the dearest branch of each conditional.
      peak_bytes: Arguments, results and temporaries, as the compiler lays them out.
      unread: What could not be read. Whatever it names is missing from `flops`, and makes `bytes` NaN.
    """

    collectives: tuple[Collective, ...]
    flops: float
    peak_bytes: int | None
    temporary_bytes: int | None
    devices: int
    platform: str
    unread: tuple[str, ...] = ()

    @property
    def bytes(self) -> float:
        """What a device receives over the whole program, if it takes part in every collective."""
        return sum(collective.total_bytes for collective in self.collectives)

    @property
    def transfers(self) -> np.ndarray:
        """`transfers[i, j]` is the bytes from device i to j, if members of a group exchange directly."""
        matrix = np.zeros((self.devices, self.devices))
        for collective in self.collectives:
            if (groups := collective.groups) is None:
                return matrix * math.nan
            if collective.kind == "collective-permute":
                matrix[groups[:, 0], groups[:, 1]] += collective.total_bytes
            else:
                matrix[groups[:, :, None], groups[:, None, :]] += collective.total_bytes / max(1, groups.shape[1] - 1)
        np.fill_diagonal(matrix, 0)
        return matrix

    def table(self) -> Any:
        """Returns a DataFrame with one row per collective."""
        import pandas as pd

        columns = ["kind", "axes", "dtype", "count", "bytes", "source", "warning"]
        return pd.DataFrame([[getattr(c, column) for column in columns] for c in self.collectives], columns=columns)

    def __repr__(self) -> str:
        def size(count: float | None) -> str:
            return "unknown bytes" if count is None or math.isnan(count) else format_bytes(count)

        lines = [
            f"Per device ({self.devices} {'virtual ' * (self.platform == 'cpu')}{self.platform}): "
            f"{size(self.bytes)} received in {len(self.collectives)} collectives, "
            f"{self.flops:.3g} FLOPs, peak memory {size(self.peak_bytes)}"
        ]
        for c in self.collectives:
            times = "?" if c.count is None else c.count
            lines.append(f"  {c.kind} over {','.join(c.axes) or '?'}: {times} × {size(c.bytes)} {c.dtype}, {c.source}")
            lines += [f"      warning: {c.warning}"] * bool(c.warning)
        return "\n".join(lines + [f"  not read: {note}" for note in self.unread])


class _Reader:
    """Walks a module from its entry, multiplying by the trip counts of loops."""

    def __init__(self, module: hlo.Module, sizes: Mapping[str, int]):
        self.module, self.sizes = module, sizes
        self.collectives: list[Collective] = []
        self.unread: dict[str, None] = {}
        self._users = functools.cache(self._find_users)

    def walk(self, name: str, count: int | None) -> float:
        """Collects the collectives of a computation that runs `count` times, and returns the FLOPs of one run."""
        total, body = 0.0, self.module.computations[name]
        for op in body.values():
            kind = op.opcode.removesuffix("-start")
            if kind in _KINDS + _UNSIZED_KINDS:
                self.collectives.append(self._collective(name, op, kind, count))
            elif op.opcode == "while":
                trips = next(iter(op.numbers(r'known_trip_count\\?":\s?\{([^}]*)\}')), None)
                if trips is None and "known_trip_count" not in op.attributes:
                    self.unread[f"the length of the loop at {self._source(name, op)}; its FLOPs count once"] = None
                runs = None if trips is None or count is None else trips * count
                total += (1 if trips is None else trips) * sum(
                    self.walk(c, runs) for c in op.callees("body", "condition")
                )
            elif op.opcode == "conditional":
                before, branches = (
                    len(self.collectives),
                    op.callees("branch_computations", "(?:true|false)_computation"),
                )
                total += max(self.walk(branch, count) for branch in branches)
                if len(self.collectives) > before:
                    self.unread[
                        f"which branch runs at {self._source(name, op)}; the collectives of all are counted"
                    ] = None
            elif op.opcode in ("fusion", "call", "async-start"):
                total += sum(self.walk(callee, count) for callee in op.callees("calls", "to_apply"))
            elif (flops := instruction_flops(op, body)) is None:
                target = re.search(r'custom_call_target="([^"]*)"', op.attributes)
                self.unread[f"the work inside {target[1] if target else op.opcode} at {self._source(name, op)}"] = None
            else:
                total += flops
        return total

    def _find_users(self, name: str) -> dict[str, list[hlo.Instruction]]:
        users = collections.defaultdict(list)
        for op in self.module.computations[name].values():
            for operand in dict.fromkeys(op.operands):
                users[operand].append(op)
        return users

    def _source(self, name: str, op: hlo.Instruction) -> str:
        """The partitioner leaves some collectives without a line. Those get the nearest instruction's."""
        if own := self.module.source(op):
            return own
        body, ring = self.module.computations[name], [op]
        for _ in range(8):
            ring = [near for at in ring[:16] for near in (*self._users(name)[at.name], *(body[o] for o in at.operands))]
            if found := next(filter(None, map(self.module.source, ring)), None):
                return f"near {found}"
        if operation := re.search(r'op_name="[^"]*/([^"]+)"', op.attributes):  # JAX hides optax's and Flax's lines
            return f"a library's {operation[1]}"
        return "no line: added at the program's inputs or outputs"

    def _groups(self, op: hlo.Instruction, kind: str) -> np.ndarray | None:
        if kind != "collective-permute":
            return hlo.replica_groups(op.attributes, self.module.devices) if kind in _KINDS else None
        pairs = np.array(op.numbers(r"source_target_pairs=\{((?:\{\d+,\d+\},?)*)\}"), int).reshape(-1, 2)
        return pairs[pairs[:, 0] != pairs[:, 1]] if len(pairs) else None

    def _collective(self, name: str, op: hlo.Instruction, kind: str, count: int | None) -> Collective:
        # An asynchronous start's result also holds its operands and contexts, so sizes come from the operands.
        arrays = [array for operand in op.operands for array in self.module.computations[name][operand].results]
        dtype, given = ",".join(dict.fromkeys(a.dtype for a in arrays)), sum(array.bytes for array in arrays)
        source, groups = self._source(name, op), self._groups(op, kind)
        if groups is None:
            self.unread[f"the devices and bytes of the {kind} at {source}"] = None
            return Collective(kind, (), dtype, count, None, op.bytes, source)
        size = groups.shape[1]
        result = {"all-gather": given * size, "reduce-scatter": given // size}.get(kind, given)
        received = round(max(given, result) * received_fraction(kind, size), 3) if len(groups) else 0
        coordinates = np.unravel_index(groups, tuple(self.sizes.values())) if self.sizes else ()
        axes = tuple(axis for axis, at in zip(self.sizes, coordinates) if (at != at[:, :1]).any())
        warning = ""
        if kind == "all-gather" and 2 * (kept := self._share_kept(name, op)) <= 1:
            warning = f"gathers {format_bytes(result)} to keep {format_bytes(result * kept)}; see wb.plan_reshard"
        return Collective(
            kind, axes, dtype, count, int(received) if received % 1 == 0 else received, result, source, warning, groups
        )

    def _share_kept(
        self, name: str, op: hlo.Instruction, after: Callable[[], float] = lambda: 1.0, depth: int = 0
    ) -> float:
        """Returns the share of `op`'s result that is left when it is first used for more than being moved."""
        shares = [after()] if op.root else []
        for user in self._users(name)[op.name] if depth < 24 else []:
            onward = functools.partial(self._share_kept, name, user, after, depth + 1)
            if user.opcode == "dynamic-slice" and user.operands[0] == op.name:
                shares.append(user.results[0].size / max(1, op.results[0].size))
            elif user.opcode in _MOVES or user.opcode.startswith("all-gather"):
                shares.append(onward())
            elif user.opcode == "fusion":
                (inner,) = user.callees("calls")
                number = str(user.operands.index(op.name))
                parameter = next(
                    i
                    for i in self.module.computations[inner].values()
                    if i.arguments == number and i.opcode == "parameter"
                )
                shares.append(self._share_kept(inner, parameter, onward, depth + 1))
            elif user.opcode in ("slice", "all-to-all", "get-tuple-element", "concatenate"):  # an all-to-all, on CPU
                shares.append(onward())
            else:
                return 1.0
        return max(shares, default=1.0)


def read_program(text: str, sizes: Mapping[str, int], platform: str, memory: Any = None) -> Report:
    """Reads the text of a program that was compiled for a mesh of `sizes`."""
    module = hlo.Module(text)
    reader = _Reader(module, sizes if math.prod(sizes.values()) == module.devices else {})
    flops = reader.walk(module.entry, 1)
    peak = temporary = None
    if memory is None:
        reader.unread["memory, which this backend does not report"] = None
    else:
        temporary = memory.temp_size_in_bytes
        peak = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes + temporary
    return Report(tuple(reader.collectives), flops, peak, temporary, module.devices, platform, tuple(reader.unread))


def audit(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """Compiles `fn(*args)`, never runs it, and reports its collectives, FLOPs and memory per device.

    Args:
      fn: Any function that `jax.jit` takes, or one that is jitted already.
      *args: Arrays, or `ShapeDtypeStruct`s with shardings. Their mesh is the ambient one while `fn` is traced.
    """
    shardings = [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves((args, kwargs))]
    mesh = next((s.mesh for s in shardings if isinstance(getattr(s, "mesh", None), jax.sharding.Mesh)), None)  # type: ignore[union-attr]
    mesh = mesh or jax.sharding.get_mesh()
    if mesh.empty and any(getattr(sharding, "num_devices", 1) > 1 for sharding in shardings):
        raise WorkbenchError("An audit compiles for real or virtual devices. Shard the arguments on a wb.make_mesh.")
    with jax.set_mesh(None if mesh.empty else mesh):
        compiled = (fn if hasattr(fn, "lower") else jax.jit(fn)).lower(*args, **kwargs).compile()
    if mesh.empty:
        mesh = next((s.mesh for s in jax.tree.leaves(compiled.output_shardings) if hasattr(s, "mesh")), mesh)
    return read_program(compiled.as_text(), dict(mesh.shape), jax.default_backend(), compiled.memory_analysis())
