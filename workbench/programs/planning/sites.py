"""Finds where in a traced program a constraint can go, and puts constraints there.

A site is the result of an expression in the user's source that holds a product or a lookup. A constraint there is what
the user would get by wrapping that expression: it holds in recomputed copies too, and on the gradient that comes back.
Products inside a library, or under `vmap`, are sites of their own, which the user cannot write.
"""

import ast
import collections
import dataclasses
import functools
import itertools
import linecache
import sysconfig
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import jax
from jax.extend import core

from workbench.programs.source_lines import Frame, package_of

MARK = "workbench_site_"
_PRODUCTS = ("dot_general", "conv_general_dilated", "gather", "ragged_dot_general")
_PLACED_BY_HAND = ("shard_map", "pallas_call", "custom_partitioning")
_MOST_CALLERS = 3


class Expression(NamedTuple):
    """Where an expression stands in a file. Its columns count bytes."""

    file: str
    line: int
    end_line: int
    column: int
    end_column: int

    @property
    def text(self) -> str:
        """The expression on one line, or its columns if its source is not at hand, as in a REPL."""
        lines = [linecache.getline(self.file, number).encode() for number in range(self.line, self.end_line + 1)]
        if not any(lines):
            return f"<columns {self.column + 1} to {self.end_column}>"
        lines[-1] = lines[-1][: self.end_column]
        try:
            return ast.unparse(ast.parse(f"({textwrap.dedent(b''.join(lines)[self.column :].decode())})", mode="eval"))
        except (SyntaxError, ValueError):
            return ""

    def __str__(self) -> str:
        return str(Frame(self.file, self.line))


@functools.lru_cache(maxsize=65_536)
def _expression_at(code: CodeType, offset: int) -> Expression | None:
    """Returns what a frame is evaluating, if its code is the user's."""
    file = code.co_filename
    if package_of(file) or file.startswith((sysconfig.get_path("stdlib"), "<frozen")):
        return None
    position = next(itertools.islice(code.co_positions(), max(0, offset) // 2, None), (None,))
    return None if None in position else Expression(file, *position)  # type: ignore[arg-type]


class _Origin(NamedTuple):
    """The user's expressions that led to an equation, from the innermost, and whether only JAX's code lies in them."""

    expressions: tuple[Expression, ...]
    is_mapped: bool
    is_direct: bool


def _origin(equation: Any) -> _Origin:
    """Leaves out what lies inside a `vmap`, where arrays have fewer dimensions, or outside another transformation."""
    traceback = equation.source_info.traceback
    frames = list(zip(*traceback.raw_frames())) if traceback else []
    mapped = max((at + 1 for at, (code, _) in enumerate(frames) if code.co_name == "vmap_f"), default=0)
    expressions: list[Expression] = []
    is_direct = not mapped
    for code, offset in frames[mapped:]:
        if expression := _expression_at(code, offset):
            expressions.append(expression)
        elif expressions and package_of(code.co_filename) == "jax":
            break
        elif not expressions:
            is_direct &= package_of(code.co_filename) == "jax"
    return _Origin(tuple(expressions[:_MOST_CALLERS]), bool(mapped), is_direct)


@dataclasses.dataclass(eq=False)
class Site:
    """An array that can be constrained.

    Attributes:
      expression: The one whose value it is, or whose gradient it is. None for a product that cannot be written.
      product: The site of the last product that went into it.
      equations: The one that makes the array, or for a gradient those that take it.
      is_copy: Whether it is a gradient, or is recomputed in the backward pass.
      where: The nearest line of the user's.
    """

    number: int
    variable: Any
    equations: Sequence[int]
    expression: Expression | None = None
    product: "Site | None" = None
    is_gradient: bool = False
    is_copy: bool = False
    where: str = ""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.variable.aval.shape


def inner_jaxprs(equation: Any) -> Iterator[tuple[str, int | None, Any]]:
    """Yields the key of each program among an equation's parameters, its position if there are several, and itself."""
    for key, value in equation.params.items() if equation.primitive.name not in _PLACED_BY_HAND else ():
        if type(value) is tuple:
            yield from ((key, at, each) for at, each in enumerate(value) if hasattr(each, "eqns"))
        elif hasattr(value, "eqns"):
            yield key, None, value


def _rank(variable: Any) -> int:
    return getattr(variable.aval, "ndim", 0)


class Body:
    """A jaxpr with its sites. `found` collects those of the whole program, in an order that does not vary."""

    def __init__(
        self, jaxpr: Any, found: list[Site], scope: str = "", outer: frozenset = frozenset(), is_mapped: bool = False
    ):
        self._jaxpr = jaxpr
        self.found = found
        self._sites: list[Site] = []
        self._inner: dict[tuple[int, str, int | None], Body] = {}
        self._equations = equations = jaxpr.eqns
        self._scopes = [f"{scope}/{each.source_info.name_stack}" for each in equations]
        self._origins = origins = list(map(_origin, equations))
        self._expressions = [() if is_mapped else [e for e in own.expressions if e not in outer] for own in origins]
        self._users = collections.defaultdict(list)
        self.products: dict[int, Site] = {}  # by equation, the last one that no inner expression of the user's holds
        for at, equation in enumerate(equations):
            for variable in (each for each in equation.invars if isinstance(each, core.Var)):
                self._users[variable].append(at)
            for key, position, inner in inner_jaxprs(equation):
                context = self._scopes[at], outer.union(origins[at].expressions), is_mapped or origins[at].is_mapped
                self._inner[at, key, position] = body = Body(inner, found, *context)
                if body.products and not any(body._expressions) and not self._is_backward(at):
                    self.products[at] = list(body.products.values())[-1]
            if equation.primitive.name in _PRODUCTS and not isinstance(equation.outvars[0], core.DropVar):
                where = str(next(iter(origins[at].expressions or outer), ""))
                site = self._add(equation.outvars[0], [at], where=where)
                if not self._is_backward(at):
                    self.products[at] = site
        for depth in range(_MOST_CALLERS):
            for (expression, is_backward), group in itertools.groupby(range(len(equations)), self._call_at(depth)):
                if expression and is_backward:
                    self._add_gradients(expression, list(group))
                elif expression:
                    self._add_values(expression, list(group), depth)

    def _is_backward(self, at: int) -> bool:
        scope = self._scopes[at]
        return "transpose(" in scope and "rematted_computation" not in scope.rpartition("transpose(")[2]

    def _call_at(self, depth: int) -> Callable[[int], tuple[Expression | None, bool]]:
        return lambda at: (next(iter(self._expressions[at][depth:]), None), self._is_backward(at))

    def _add(self, variable: Any, equations: Sequence[int], **details: Any) -> Site:
        is_copy = "transpose(" in self._scopes[equations[0]]
        self._sites.append(site := Site(len(self.found), variable, equations, is_copy=is_copy, **details))
        self.found.append(site)
        return site

    def _add_gradients(self, expression: Expression, group: list[int]) -> None:
        """Adds the arrays that may be the gradient of an expression. A product takes that as its first operand."""
        equations = {at: self._equations[at] for at in group}
        products = {at for at, equation in equations.items() if equation.primitive.name == "dot_general"}
        chained = {at for at in products if self._origins[at].is_direct}  # a Python loop may have several in a row
        made = {variable for at in group if at not in chained for variable in equations[at].outvars}
        takers = collections.defaultdict(list)
        for at, equation in equations.items():
            for each in equation.invars[: 1 if at in products else None]:
                if isinstance(each, core.Var) and each not in made and _rank(each):
                    takers[each].append(at)
        own_products = {variable for at in chained for variable in equations[at].outvars}
        for variable, users in takers.items():
            if variable not in own_products or not products.isdisjoint(users):
                self._add(variable, users, expression=expression, is_gradient=True)

    def _add_values(self, expression: Expression, group: list[int], depth: int) -> None:
        """Adds the value of each evaluation in a run of equations. A Python loop may have made several in a row."""
        products = [at for at in group if at in self.products]
        is_direct = depth == 0 and all(self._origins[at].is_direct for at in products)
        is_one_product = all(self._scopes[at].rpartition("/")[2].count(",") < 2 for at in products)  # or a long einsum
        is_same_call = len({str(self._equations[at].source_info.traceback) for at in products[:2]}) == 1
        repeats = products[1:] if is_direct and is_one_product and is_same_call else []
        for start, stop in itertools.pairwise([group[0], *repeats, group[-1] + 1]):
            if last := [at for at in products if start <= at < stop][-1:]:
                self._add_value(expression, range(last[0], stop))

    def _add_value(self, expression: Expression, equations: range) -> None:
        """Adds the array that leaves an expression. Others may leave it too, but only for the backward pass."""
        derived = dict.fromkeys(self._equations[equations[0]].outvars, equations[0])
        for at in equations[1:]:
            if any(isinstance(each, core.Var) and each in derived for each in self._equations[at].invars):
                derived |= dict.fromkeys(self._equations[at].outvars, at)
        users = {
            each: [at for at in self._users[each] if at > equations[-1] and not self._is_backward(at)]
            for each in derived
        }
        returned = [each for each in self._jaxpr.outvars if isinstance(each, core.Var) and each in derived]
        leaving = [each for each in derived if users[each]] or returned[:1]
        if len(leaving) != 1 or not _rank(value := leaving[0]):
            return
        if all(self._equations[at].primitive.name != "sharding_constraint" for at in users[value]):
            self._add(value, [derived[value]], expression=expression, product=self.products[equations[0]])

    def constrained(self, shardings: Mapping[int, Any]) -> Any:
        """Returns the jaxpr with a constraint at each site that has a sharding, by its number."""
        equations = list(self._equations)
        for (at, key, position), body in self._inner.items():
            value, inner = equations[at].params[key], body.constrained(shardings)
            inner = inner if position is None else (*value[:position], inner, *value[position + 1 :])
            equations[at] = equations[at].replace(params=equations[at].params | {key: inner})
        before: dict[int, list[Any]] = collections.defaultdict(list)
        after: dict[int, list[Any]] = collections.defaultdict(list)
        for site in (site for site in self._sites if site.number in shardings):
            first, between = site.equations[0], core.Var(site.variable.aval)
            source = equations[first].source_info
            source = source.replace(name_stack=source.name_stack.extend(f"{MARK}{site.number}_"))
            constraint = _constraint(site.shape, site.variable.aval.dtype, shardings[site.number])
            if site.is_gradient:
                before[first].append(constraint.replace(invars=[site.variable], outvars=[between], source_info=source))
                for at in site.equations:
                    invars = [between if each is site.variable else each for each in equations[at].invars]
                    equations[at] = equations[at].replace(invars=invars)
                continue
            position = self._equations[first].outvars.index(site.variable)
            outvars = list(equations[first].outvars)
            after[first].insert(
                0, constraint.replace(invars=[between], outvars=[outvars[position]], source_info=source)
            )
            outvars[position] = between
            equations[first] = equations[first].replace(outvars=outvars)
        equations = [each for at, own in enumerate(equations) for each in (*before[at], own, *after[at])]
        inner = getattr(self._jaxpr, "jaxpr", self._jaxpr)  # before jax 0.12, a closed jaxpr wraps an open one
        opened = inner.replace(eqns=equations)
        return opened if inner is self._jaxpr else self._jaxpr.replace(jaxpr=opened)


@functools.lru_cache(maxsize=1024)
def _constraint(shape: tuple[int, ...], dtype: Any, sharding: Any) -> Any:
    """Returns the equation that JAX makes of a constraint."""
    traced = jax.make_jaxpr(lambda x: jax.lax.with_sharding_constraint(x, sharding))(jax.ShapeDtypeStruct(shape, dtype))
    return traced.eqns[-1]
