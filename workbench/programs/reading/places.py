"""Where an instruction comes from: its source line, and its pass."""

from collections.abc import Iterator
from typing import NamedTuple

from workbench.programs.reading.hlo import Computation, Instruction, Module
from workbench.programs.source_lines import Blame, Frame

_REACH = 8  # how many instructions away a neighbour may lie
_NEIGHBOURS = 16


class Place(NamedTuple):
    """`source` is for reading. It starts with "near" if `frame` is a neighbouring instruction's."""

    source: str
    frame: Frame | None
    phase: str


def phase_of(scope: str) -> str:
    """Returns "forward" or "backward" for an operation under `jax.grad`. What remat computes again is backward."""
    return "backward" if "transpose(" in scope else "forward" if "jvp(" in scope else ""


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

    def of(self, body: Computation, op: Instruction) -> Place:
        """The partitioner leaves some instructions without a traceback. Those get their nearest neighbour's."""
        for near in _neighbourhood(body, op):
            if frame := self._blame(self._module.traceback(near)):
                return Place(str(frame) if near is op else f"near {frame}", frame, phase_of(near.scope))
        if "/" in op.scope:  # JAX hides its own lines, and Flax's
            return Place(f"a library's {op.scope.rpartition('/')[2]}", None, phase_of(op.scope))
        return Place("no line: added at the program's inputs or outputs", None, "")
