"""Finds the first value at which a sharded program parts from one device's, and tells how.

Inside a `shard_map`, a value is sound if the devices' values are copies, shards or partial sums of one device's.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from workbench.programs.source_lines import package_of
from workbench.programs.verification.replay import COMBINING, Node
from workbench.programs.verification.tolerance import distance, size_of, tolerance
from workbench.programs.verification.trial import Trial, salt, with_new_rounding

MAX_RECORDED_BYTES = 2**30
_UNRECORDED = frozenset(
    ("argument", "broadcast_in_dim", "reshape", "squeeze", "transpose")
    + ("convert_element_type", "pvary", "sharding_constraint")
)
Ways = dict[str, Any]  # to combine the devices' partial values


def _gathered(value: Any) -> Any:
    """A callback gathers a split value by itself too, but the compiler then logs a warning for each."""
    mesh = jax.sharding.get_abstract_mesh()
    whole = jax.reshard(value, jax.P()) if mesh.explicit_axes else value
    return jax.lax.with_sharding_constraint(whole, jax.P()) if mesh.auto_axes else whole


class _Recording:
    """Every value of a program: by its node's key and the device's position, one for each pass of a loop."""

    def __init__(self, trial: Trial):
        self._trial = trial
        self.result_nodes: list[Node] = []
        self._jitted = jax.jit(self._replay)

    def _note(self, key: Hashable, value: Any, *position: Any) -> None:
        self._bytes += value.nbytes
        if self._bytes <= MAX_RECORDED_BYTES:
            self._values[key][tuple(map(int, position))].append(np.array(value))

    def _tap(self, value: Any, node: Node) -> Any:
        is_plain = not isinstance(value, jax.Ref) and not jnp.issubdtype(value.dtype, jax.dtypes.extended)
        if is_plain and node.primitive not in _UNRECORDED:
            position = map(jax.lax.axis_index, node.axes)
            jax.debug.callback(functools.partial(self._note, node.key), _gathered(value), *position)
        return value

    def _replay(self, seed: Any, gain: Any, *arrays: Any) -> None:
        visit = with_new_rounding(seed, gain, self._tap) if self._trial.mesh.size == 1 else self._tap
        self.result_nodes = [node for _, node in self._trial.replay(visit, arrays, locates=True)]

    def take(self, seed: int = 0, gain: float = 0) -> dict[Hashable, dict[tuple, list[np.ndarray]]]:
        self._values: Any = collections.defaultdict(lambda: collections.defaultdict(list))
        self._bytes = 0
        self._trial.call(self._jitted, salt(seed), np.float32(gain))
        jax.effects_barrier()
        return dict(self._values)


class Relation(NamedTuple):
    """How the devices' values of one node stand to one device's.

    Attributes:
      kind: "sound", "partial", "wrong", or "unknown" if the two cannot be set side by side.
      passed: The share of its loop's passes that came before the first wrong value.
      detail: For a partial value, what it is a part of. For a wrong one, its pattern.
    """

    kind: str
    passed: float = 0
    detail: str = ""


def _ways(primitive: str, parts: np.ndarray) -> Ways:
    """Leaves out those that would fit by chance, as the largest of some round numbers or a sum of copies often does."""
    if primitive in ("reduce_max", "reduce_or"):
        return {"maximum": np.max}
    if primitive in ("reduce_min", "reduce_and"):
        return {"minimum": np.min}
    is_whole = (parts == parts[0]).all() and not primitive.startswith(COMBINING)
    return {} if is_whole or parts.dtype == bool else {"sum": np.sum, "mean": np.mean}


def _wholes(parts: np.ndarray, count: int, shape: tuple[int, ...], ways: Ways) -> Iterator[tuple[np.ndarray, str]]:
    """Yields each way to make one array of `shape` from `parts`, whose first `count` dimensions are mesh axes."""
    if not count:
        if parts.ndim == len(shape) and all(have >= size for have, size in zip(parts.shape, shape)):
            yield parts[tuple(map(slice, shape))], ""  # a batch may be padded
        return
    last, rank = count - 1, parts.ndim - count
    slices = np.moveaxis(parts, last, 0)
    if (slices == slices[0]).all():
        yield from _wholes(slices[0], last, shape, ways)
    for dim in (dim for dim in range(rank) if rank == len(shape) and parts.shape[count + dim] < shape[dim]):
        yield from _wholes(np.concatenate(slices, last + dim), last, shape, ways)
    for name, combine in ways.items() if len(slices) > 1 else ():
        yield from ((whole, name) for whole, _ in _wholes(combine(slices, axis=0), last, shape, ways))


def _factor(value: np.ndarray, expected: np.ndarray, allowed: float) -> Fraction:
    """Returns n or 1/n if a value is that many times the expected one, for a whole number n, and otherwise 1."""
    ratio = size_of(value) / (size_of(expected) or 1)
    if not ratio > 1e-6:
        return Fraction(1)
    factor = Fraction(round(ratio)) if ratio > 1 else Fraction(1, round(1 / ratio))
    is_exact = distance(expected, value / np.float64(factor)) <= allowed
    return factor if is_exact else Fraction(1)


def _in_words(factor: Fraction) -> str:
    if factor == 1:
        return ""
    return f"{factor} times too large" if factor > 1 else f"{1 / factor} times too small"


def multiple_of(value: np.ndarray, expected: np.ndarray, allowed: float) -> str:
    """Returns words such as "4 times too large", if a value is a whole multiple or a whole fraction of the expected."""
    return _in_words(_factor(value, expected, allowed))


def _relate(parts: np.ndarray, count: int, expected: np.ndarray, allowed: float, ways: Ways) -> tuple[str, str]:
    wholes = list(_wholes(parts, count, expected.shape, ways))
    if not wholes:
        return "unknown", ""
    if matching := [name for whole, name in wholes if distance(expected, whole) <= allowed]:
        return ("sound", "") if "" in matching else ("partial", matching[0])
    # With round inputs, some combination of the parts is often a multiple by chance. Only the plainest ones count.
    plain = [whole for whole, name in wholes if not name] or [whole for whole, name in wholes if name == "sum"]
    factors = (_factor(whole, expected, allowed) for whole in plain)
    factor = next((each for each in factors if each != 1), Fraction(1))
    is_by_devices = factor != 1 and math.prod(parts.shape[:count]) % max(factor, 1 / factor) == 0
    is_copied = (parts == parts[(0,) * count]).all()
    is_a_shard = parts.shape[count:] != expected.shape
    if is_by_devices and (is_a_shard or not is_copied):  # as the gradients of a device's own mean loss are
        return "sound" if is_a_shard else "partial", "sum"
    return "wrong", "equal on all devices" if count and is_copied and is_a_shard else _in_words(factor)


@dataclasses.dataclass
class Parting:
    """The first wrong value, and for those of its operands that are only partial, where they became so."""

    node: Node
    pattern: str
    partial: list[tuple[Node, str]]
    is_random: bool


class _Comparison:
    def __init__(self, one: Trial, many: Trial):
        single, recording = _Recording(one), _Recording(many)
        self._expected, self._disturbed = single.take(), [single.take(seed, 1) for seed in (1, 2)]
        self._found = recording.take()
        self._sizes = many.mesh.shape
        self.result_nodes = recording.result_nodes
        self.relation = functools.cache(self._relation)

    def _relation(self, node: Node, until: float = 1) -> Relation:
        """Looks at the passes of a loop up to the share `until` of them."""
        records = [next(iter(each.get(node.key, {}).values()), []) for each in (self._expected, *self._disturbed)]
        found, grid = self._found.get(node.key, {}), tuple(self._sizes[axis] for axis in node.axes)
        passes = len(records[0])
        if node.is_position or len(found) != math.prod(grid) or {len(each) for each in found.values()} != {passes}:
            return Relation("unknown")
        relation = Relation("sound")
        for number, (expected, *disturbed) in enumerate(list(zip(*records))[: round(until * passes) + 1]):
            parts = np.stack([found[position][number] for position in sorted(found)])
            ways = _ways(node.primitive, parts)
            parts = parts.reshape(grid + parts.shape[1:]).astype(np.result_type(parts.dtype, np.float64))
            kind, detail = _relate(parts, len(grid), expected, tolerance(expected, disturbed), ways)
            if kind in ("wrong", "unknown"):
                return Relation(kind, number / passes, detail)
            relation = Relation(kind, 0, detail) if kind == "partial" else relation
        return relation

    def behind(self, starts: Sequence[Node], kind: str, until: float = 1) -> list[Node]:
        """Returns the nodes of a `kind` that lead to `starts` through their like or unknown ones, earliest first."""
        seen: dict[Node, Relation] = {}
        waiting = list(starts)
        while waiting:
            if (node := waiting.pop()) not in seen and self.relation(node, until).kind in (kind, "unknown"):
                seen[node] = self.relation(node, until)
                waiting += node.operands
        found = (node for node, relation in seen.items() if relation.kind == kind)
        return sorted(found, key=lambda node: (node.loop, seen[node].passed, node.number))

    def partial_operands(self, node: Node) -> list[tuple[Node, str]]:
        """For each operand that is partial, returns the last sum that led to it, and what it is a part of."""
        found, until = [], self.relation(node).passed if node.loop != node.number else 1
        for operand in node.operands:
            if partial := self.behind([operand], "partial", until):
                sums = [each for each in partial if each.primitive.startswith(COMBINING)]
                found.append((sums[-1] if sums else partial[0], self.relation(partial[-1], until).detail))
        return found


def _draws_random_numbers(node: Node) -> bool:
    return node.primitive.startswith(("random_", "threefry", "rng_")) or any(
        each.primitive.startswith("random_") for each in node.operands
    )


def first_parting(one: Trial, many: Trial, wrong: Sequence[str]) -> Parting | None:
    """Returns where the `wrong` results first go wrong. Without such a name among its results, it takes them all."""
    comparison = _Comparison(one, many)
    results = [node for path, node in zip(many.result_paths, comparison.result_nodes) if path in wrong]
    nodes = comparison.behind(results or comparison.result_nodes, "wrong")
    if not nodes:
        return None
    first = nodes[0]
    return Parting(
        first, comparison.relation(first).detail, comparison.partial_operands(first), _draws_random_numbers(first)
    )


def line_of(node: Node) -> str:
    """Returns the user's innermost line that led to a node, or else a library's. A shard_map's is its result's."""
    while node.primitive in ("shard_map", "carry"):
        node = node.operands[-1]
    own = [frame for frame in node.traceback if package_of(frame.file) is None and "/lib/python" not in frame.file]
    return str(next(iter(own or node.traceback), ""))
