"""Replays a jaxpr through its loops, calls and `shard_map`s, and lets a visitor see or change each value."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from workbench.programs.source_lines import Frame, Traceback, telling_frames

_CALLS = ("jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")
COMBINING = ("dot_general", "reduce_", "conv_", "scatter")  # how their names begin


@dataclasses.dataclass(eq=False)
class Node:
    """One value of a program.

    Attributes:
      key: Is equal for the same value in the same program on another mesh.
      axes: The mesh axes along which each device has its own value, inside a `shard_map`.
      is_inexact: Whether rounding may change it. It is a float from a sum, or from an array that has fractions.
      is_position: Whether it is a scalar that derives from `axis_index`, and so is meant to differ from one device's.
      number, loop: Its position in the program, and that of the outermost loop around it, or else its own.
    """

    primitive: str = ""
    operands: list["Node"] = dataclasses.field(default_factory=list)
    traceback: Traceback = ()
    key: Hashable = None
    axes: tuple[str, ...] = ()
    is_backward: bool = False
    is_inexact: bool = False
    is_position: bool = False
    number: int = 0
    loop: int = 0


def is_float(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


def is_whole_numbers(array: Any) -> bool:
    """Masks and labels are often floats, and are exact all the same."""
    values = np.asarray(array)
    return bool((values == np.round(values.real)).all())


def _traceback(equation: Any) -> Traceback:
    """Returns the frames inside the traced function that are no framework's."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    return tuple(telling_frames(tuple(Frame(frame.file_name, frame.line_num) for frame in frames)))


def _captured(value: Any) -> tuple[Any, Node]:
    is_array = bool(getattr(value, "ndim", 0))
    return value, Node(is_inexact=is_array and is_float(value) and not is_whole_numbers(value))


Traced = list[tuple[Any, Node]]


class Replay:
    """`visit(value, node)` returns the value to go on with. If it `locates`, nodes get their tracebacks and keys."""

    def __init__(self, visit: Callable[[Any, Node], Any], locates: bool = False):
        self._visit = visit
        self._locates = locates
        self._seen: collections.Counter[Hashable] = collections.Counter()
        self._axes: tuple[str, ...] = ()
        self._callers: Traceback = ()
        self._count = 0
        self._loop: int | None = None

    def run(self, jaxpr: Any, inputs: Traced) -> Traced:
        opened = getattr(jaxpr, "jaxpr", jaxpr)
        known = dict(zip(opened.constvars, map(_captured, getattr(jaxpr, "consts", ()))))
        known |= zip(opened.invars, inputs)

        def read(variable: Any) -> tuple[Any, Node]:
            return _captured(variable.val) if isinstance(variable, core.Literal) else known[variable]

        for equation in opened.eqns:
            with equation.ctx.manager:
                known |= zip(equation.outvars, self._step(opened, equation, list(map(read, equation.invars))))
        return list(map(read, opened.outvars))

    def _made(self, equation: Any, values: Sequence[Any], sources: Sequence[list[Node]]) -> Traced:
        name, made = equation.primitive.name, []
        traceback = (*_traceback(equation), *self._callers) if self._locates else ()
        is_backward = self._locates and "transpose(" in str(equation.source_info.name_stack)
        for value, operands in zip(values, sources):
            place = name, traceback
            self._seen[place] += 1
            is_inexact = is_float(value) and (name.startswith(COMBINING) or any(each.is_inexact for each in operands))
            node = Node(name, operands, traceback, (place, self._seen[place]), self._axes, is_backward, is_inexact)
            is_placed = name == "axis_index" or any(operand.is_position for operand in operands)
            node.is_position = is_placed and not value.ndim and not is_inexact
            self._count += 1
            node.number, node.loop = self._count, self._count if self._loop is None else self._loop
            made.append((self._visit(value, node), node))
        return made

    def _step(self, jaxpr: Any, equation: Any, operands: Traced) -> Traced:
        name, params = equation.primitive.name, equation.params
        callers, loop = self._callers, self._loop
        self._loop = self._count if loop is None and name in ("scan", "while") else loop
        self._callers = (*_traceback(equation), *callers) if self._locates and name in _CALLS else callers
        try:
            if name in _CALLS:
                return self.run(params.get("jaxpr") or params["call_jaxpr"], operands)
            if name in ("scan", "while", "cond", "shard_map") and (
                made := getattr(self, f"_{name}")(equation, operands)
            ):
                return made
        finally:
            self._callers, self._loop = callers, loop
        inputs = [core.Var(variable.aval) for variable in equation.invars]
        outputs = [core.Var(variable.aval) for variable in equation.outvars]
        alone = core.Jaxpr(
            (), inputs, outputs, [equation.replace(invars=inputs, outvars=outputs)], debug_info=_unnamed(jaxpr)
        )
        values = jax.core.eval_jaxpr(alone, (), *(value for value, _ in operands))
        return self._made(equation, values, [[node for _, node in operands]] * len(values))

    def _inner(self, jaxpr: Any, operands: Traced, results: list[list[Node]]) -> Callable[..., list[Any]]:
        """Returns an inner jaxpr as a function of values, which adds its results' nodes to `results`."""

        def call(*values: Any) -> list[Any]:
            made = self.run(jaxpr, list(zip(values, (node for _, node in operands))))
            for own, (_, node) in zip(results, made):
                own.append(node)
            return [value for value, _ in made]

        return call

    def _carried(self, operands: Traced, start: int, results: list[list[Node]]) -> Traced:
        """Gives each value that a loop carries a node that will also lead to the pass before."""
        carried = list(operands)
        is_inexact = any(node.is_inexact for _, node in operands)
        for at, sources in enumerate(results, start):
            sources.append(operands[at][1])
            carried[at] = operands[at][0], Node("carry", sources, is_inexact=is_inexact)
        return carried

    def _scan(self, equation: Any, operands: Traced) -> Traced | None:
        """What is carried keeps its rank, and what is stacked gains one."""
        params, body = equation.params, getattr(equation.params["jaxpr"], "jaxpr", equation.params["jaxpr"])
        if (len(body.invars), len(body.outvars)) != (len(operands), len(equation.outvars)):
            return None
        whole = sum(a.aval.ndim == b.aval.ndim for a, b in zip(equation.invars, body.invars))
        count = sum(a.aval.ndim == b.aval.ndim for a, b in zip(equation.outvars, body.outvars))
        results: list[list[Node]] = [[] for _ in equation.outvars]
        call = self._inner(params["jaxpr"], self._carried(operands, whole - count, results[:count]), results)
        values = [value for value, _ in operands]

        def one_pass(carry: list[Any], sliced: list[Any]) -> tuple[list[Any], list[Any]]:
            made = call(*values[: whole - count], *carry, *sliced)
            return made[:count], made[count:]

        ends = jax.lax.scan(
            one_pass, values[whole - count : whole], values[whole:], params["length"], params["reverse"]
        )
        return _passed_on([*ends[0], *ends[1]], results)

    def _while(self, equation: Any, operands: Traced) -> Traced:
        params, values = equation.params, [value for value, _ in operands]
        tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        results: list[list[Node]] = [[] for _ in equation.outvars]
        call = self._inner(params["body_jaxpr"], self._carried(operands, fixed, results)[tested:], results)
        test = core.jaxpr_as_fun(params["cond_jaxpr"])
        ends = jax.lax.while_loop(
            lambda carry: test(*values[:tested], *carry)[0],
            lambda carry: call(*values[tested:fixed], *carry),
            values[fixed:],
        )
        return _passed_on(ends, results)

    def _cond(self, equation: Any, operands: Traced) -> Traced:
        results: list[list[Node]] = [[operands[0][1]] for _ in equation.outvars]
        branches = [self._inner(branch, operands[1:], results) for branch in equation.params["branches"]]
        return _passed_on(jax.lax.switch(operands[0][0], branches, *(value for value, _ in operands[1:])), results)

    def _shard_map(self, equation: Any, operands: Traced) -> Traced:
        params, outer = equation.params, self._axes
        manual = params["newly_manual_axes"]
        results: list[list[Node]] = [[] for _ in equation.outvars]
        self._axes = (*outer, *(axis for axis in params["mesh"].axis_names if axis in manual))
        call = self._inner(params["jaxpr"], operands, results)
        options = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
        mapped = jax.shard_map(lambda *values: tuple(call(*values)), axis_names=manual, **options)
        values = mapped(*(value for value, _ in operands))
        self._axes = outer
        return self._made(equation, values, results)


def _passed_on(values: Sequence[Any], sources: Sequence[list[Node]]) -> Traced:
    return [
        (value, Node("carry", own, is_inexact=any(each.is_inexact for each in own)))
        for value, own in zip(values, sources)
    ]


def _unnamed(jaxpr: Any) -> Any:
    return jaxpr.debug_info._replace(arg_names=None, result_paths=None)
