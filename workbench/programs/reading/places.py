"""Where an instruction comes from: its source line, and its pass."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from workbench.programs.reading.hlo import Computation, Instruction, Module
from workbench.programs.source_lines import Blame, Frame, callers_of_helpers

_REACH = 8  # how many instructions away a neighbour may lie
_NEIGHBOURS = 16
_ASKED_FOR = re.compile(r"/(all_gather|all_to_all|reduce_scatter|psum|ppermute|sharding_constraint|reshard)\w*$")


class Place(NamedTuple):
    """`source` is for reading. It starts with "near" if `frame` is a neighbouring instruction's."""

    source: str
    frame: Frame | None
    phase: str


def phase_of(scope: str) -> str:
    """Returns "forward" or "backward" for an operation under `jax.grad`. What remat computes again is backward."""
    return "backward" if "transpose(" in scope else "forward" if "jvp(" in scope else ""


def _is_written(op: Instruction) -> bool:
    """Returns whether an instruction carries out a collective or a reshard that the program itself asks for."""
    return bool(_ASKED_FOR.search(op.scope))


def _neighbourhood(body: Computation, op: Instruction) -> Iterator[Instruction]:
    """Yields `op`, and then the instructions around it, the nearest first."""
    ring = [op]
    seen = {op}
    for _ in range(_REACH):
        yield from ring
        users = [user for at in ring for user in body.users(at)]
        operands = [body[name] for at in ring for name in at.operands]
        ring = [near for near in dict.fromkeys(users + operands) if near not in seen][:_NEIGHBOURS]
        seen.update(ring)


class Places:
    def __init__(self, module: Module):
        self._module = module
        self._blame = Blame(map(module.traceback, module.instructions()))
        self._callers = callers_of_helpers(module.traceback(op) for op in module.instructions() if _is_written(op))

    def _frame(self, op: Instruction) -> Frame | None:
        """A fusion without a traceback has that of an instruction inside it."""
        traceback = self._module.traceback(op)
        inner = self._module.computations[op.called[0]].values() if op.kind == "fusion" else ()
        caller = self._callers.get(traceback) if _is_written(op) else None
        return caller or self._blame(traceback) or next(filter(None, map(self._frame, inner)), None)

    def of(self, body: Computation, op: Instruction) -> Place:
        """The partitioner leaves some instructions without a traceback. Those get their nearest neighbour's."""
        is_inner = body is not self._module.computations[self._module.entry]
        for near in itertools.chain(_neighbourhood(body, op), body.values() if is_inner else ()):
            if frame := self._frame(near):
                return Place(str(frame) if near is op else f"near {frame}", frame, phase_of(near.scope))
        if "/" in op.scope:  # JAX hides its own lines, and Flax's
            return Place(f"a library's {op.scope.rpartition('/')[2]}", None, phase_of(op.scope))
        return Place("no line: added at the program's inputs or outputs", None, "")
