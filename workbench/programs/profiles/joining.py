"""Joins a trace's events to the instructions of its program, and says of each what it is."""

import math
import re
from collections.abc import Iterator

import pandas as pd

from workbench.programs.reading.hlo import Instruction, Module
from workbench.programs.reading.program_text import Reading
from workbench.programs.reading.work import is_product
from workbench.programs.records import KINDS

ENCLOSING = ("while", "call", "conditional")  # their events span those of the instructions inside them
_ATTENTION = re.compile(r"fmha|fused_attn|splash_m|flash_attention|attention_(tokamax|splash)")
_TELLING = ("scatter", "sort", "gather", "reduce-window", "reduce")  # what names a fusion, the rarest first


def _inside(module: Module, op: Instruction) -> Iterator[Instruction]:
    yield op
    for name in op.called if op.kind in ("fusion", "async") else ():
        for inner in module.computations[name].values():
            yield from _inside(module, inner)


def _describe(module: Module, op: Instruction) -> tuple[str, str]:
    """Returns an instruction's kind, and the part of a run's time that it belongs to."""
    inside = list(_inside(module, op))
    if any(each.target and _ATTENTION.search(each.target + each.scope) for each in inside):
        return "attention", "attention"
    if any(map(is_product, inside)):
        return "product", "products"
    if collective := next((each.kind for each in inside if each.kind in (*KINDS, "ragged-all-to-all")), None):
        return collective, "collectives"
    kinds = {each.kind for each in inside}
    return next((kind for kind in _TELLING if kind in kinds), op.target or op.kind), "other kernels"


def _stand_ins(module: Module, priced: set[str]) -> dict[str, str]:
    """Returns the instruction that stands for each name in a trace, which may be inside it or may end it."""
    names: dict[str, str] = {}
    for body in module.computations.values():
        for op in (op for op in body.values() if op.name in priced):
            names |= dict.fromkeys((each.name for each in _inside(module, op)), op.name)
        for op in (op for op in body.values() if op.opcode.endswith(("-done", "-update"))):
            names[op.name] = names.get(op.operands[0], op.operands[0])
    return module.wrapped_by | names


def join(reading: Reading, events: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the events with their `part`, and a table of their instructions. An event with none gets "" for it."""
    module = reading.module
    located = {op.name: (body, op) for body in module.computations.values() for op in body.values()}
    stand_ins = _stand_ins(module, set(reading.expected))
    events = events.assign(instruction=events.instruction.map(stand_ins).fillna(""))
    rows = {}
    for name in set(events.instruction) - {""}:
        body, op = located[name]
        if op.kind not in ENCLOSING:
            seconds, _ = reading.expected.get(name, (0.0, None))
            place = reading.places.of(body, op)
            rows[name] = (*_describe(module, op), place.source, place.frame, seconds or math.nan)
    columns = ["kind", "part", "source", "frame", "expected_once"]
    instructions = pd.DataFrame.from_dict(rows, orient="index", columns=columns)
    events = events[events.instruction.isin([*rows, ""])]
    return events.assign(part=events.instruction.map(instructions.part).fillna("other kernels")), instructions
