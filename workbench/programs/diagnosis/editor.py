"""The places where a program chooses a sharding, and copies of the program in which they choose otherwise."""

import dataclasses
import io
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

from jax.extend.mlir import ir

from workbench.programs import stablehlo
from workbench.programs.records import Spec
from workbench.programs.source_lines import Blame, Traceback

PROBE = "workbench.probe"  # marks a value whose inferred spec is wanted
_DONATIONS = ("jax.buffer_donor", "tf.aliasing_output")
# Shardy aborts the process if an edit contradicts an unreduced axis, and an edit names the axes of only one mesh.
_UNEDITABLE = re.compile(r'unreduced=|sdy\.mesh @\w+ = <\["(?s:.*)sdy\.mesh @\w+ = <\["')
_WRITTEN_BY_HAND = ("sharding_constraint", "reshard", "mesh_cast", "device_put")


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """An array whose spec can be set.

    Attributes:
      kind: An "implied" constraint is one that JAX puts on every result under Explicit axes.
      number: Its position among the arguments, the results, or the operations.
      name: The path of an argument or result, or the scope of an operation.
      spec: As the program gives it. None if it leaves the choice to the compiler.
      is_partly_open: Whether some of a constraint's dimensions are UNCONSTRAINED. `spec` has no axes for those.
    """

    kind: Literal["argument", "result", "constraint", "implied", "product"]
    number: int
    name: str
    shape: tuple[int, ...]
    dtype: str
    spec: Spec | None
    traceback: Traceback = ()
    is_donated: bool = False
    is_partly_open: bool = False

    @property
    def bytes(self) -> float:
        return math.prod(self.shape) * stablehlo.itemsize(self.dtype)


Edits = Mapping[Site, Spec | None]  # None leaves a spec to the compiler


class Editor:
    """Edits copies of a `Lowered`'s module. `names` are better paths for its arguments than its own."""

    def __init__(self, lowered: Any, names: Mapping[str, str]):
        module = lowered.compiler_ir("stablehlo")
        self.context = module.context
        stream = io.BytesIO()
        module.operation.write_bytecode(stream)
        self._bytecode = stream.getvalue()
        self.has_backward_pass = b"transpose(jvp(" in self._bytecode
        self._mesh, self.sizes = stablehlo.mesh_in(module)
        self.can_change_specs = bool(self.sizes) and not _UNEDITABLE.search(str(module))
        main = stablehlo.functions(module)["main"]
        self.arguments = list(_arguments(main, names))
        self.results = list(_results(main))
        self.operations = list(_operations(module)) if self.can_change_specs else []
        self.blame = Blame(site.traceback for site in self.operations)

    def of_kind(self, kind: str) -> list[Site]:
        return [site for site in self.operations if site.kind == kind]

    def edit(self, edits: Edits, donated: Collection[Site] = (), probed: Collection[Site] = ()) -> Any:
        """Returns a copy of the module. The `probed` constraints are left open, and marked for `sketch` to read."""
        with self.context, ir.Location.unknown():
            module = ir.Module.parse(self._bytecode)
            main = stablehlo.functions(module)["main"]
            self._edit_boundary(main, "arg", self.arguments, edits, donated)
            self._edit_boundary(main, "res", self.results, edits, ())
            operations = list(stablehlo.walk(module.operation))
            for site in self.operations:
                if site in probed or site in edits:
                    self._edit_operation(operations[site.number], site, edits.get(site), site in probed)
        return module

    def _edit_boundary(self, main: Any, side: str, sites: list[Site], edits: Edits, donated: Collection[Site]) -> None:
        listed = stablehlo.boundary_attributes(main, side)
        for site, own in zip(sites, listed):
            if site.is_donated or site in donated:  # XLA then pairs it with a result that still has its size
                own.pop("tf.aliasing_output", None)
                own["jax.buffer_donor"] = ir.BoolAttr.get(True)
            if site in edits:
                own.pop("sdy.sharding", None)
            if (spec := edits.get(site)) is not None:
                own["sdy.sharding"] = stablehlo.sharding_attribute(self._mesh, spec)
        main.attributes[f"{side}_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(own) for own in listed])

    def _edit_operation(self, op: Any, site: Site, spec: Spec | None, is_probed: bool) -> None:
        (result,) = op.results
        if is_probed:
            mark = {PROBE: ir.IntegerAttr.get(ir.IndexType.get(), site.number)}
            _insert_after(op, "stablehlo.optimization_barrier", mark)
        if spec is not None and not is_probed:
            sharding = {"sharding": stablehlo.sharding_attribute(self._mesh, spec)}
            _insert_after(op, "sdy.sharding_constraint", sharding)
        if site.kind == "product" and spec and stablehlo.shape_of(op.operands[0])[:1] == site.shape[:1]:
            self._split_rows_of_left_factor(op, spec[0])
        if site.kind != "product":
            result.replace_all_uses_with(op.operands[0])
            op.erase()

    def _split_rows_of_left_factor(self, op: Any, axes: tuple[str, ...]) -> None:
        """With a constraint on the product alone, XLA would compute it as before, and then move it."""
        left = op.operands[0]
        spec = (axes, *[None] * (len(stablehlo.shape_of(left)) - 1))
        sharding = {"sharding": stablehlo.sharding_attribute(self._mesh, spec)}
        place = {"loc": op.location, "ip": ir.InsertionPoint(op)}
        op.operands[0] = ir.Operation.create("sdy.sharding_constraint", [left.type], [left], sharding, **place).result


def _insert_after(op: Any, name: str, attributes: dict[str, Any]) -> None:
    (result,) = op.results
    place = {"loc": op.location, "ip": ir.InsertionPoint.after(op)}
    added = ir.Operation.create(name, [result.type], [result], attributes, **place)
    result.replace_all_uses_except(added.results[0], added)


def _given_spec(attributes: dict[str, Any], rank: int) -> Spec | None:
    return stablehlo.spec_in(attributes["sdy.sharding"], rank) if "sdy.sharding" in attributes else None


def _arguments(main: Any, names: Mapping[str, str]) -> Iterator[Site]:
    values = main.regions[0].blocks[0].arguments
    for number, (value, attributes) in enumerate(zip(values, stablehlo.boundary_attributes(main, "arg"))):
        name = stablehlo.scope_of(value) or f"argument {number}"
        shape = stablehlo.shape_of(value)
        yield Site(
            "argument",
            number,
            names.get(name, name.removesuffix(".value")),
            shape,
            stablehlo.dtype_of(value),
            _given_spec(attributes, len(shape)),
            is_donated=any(key in attributes for key in _DONATIONS),
        )


def _results(main: Any) -> Iterator[Site]:
    values = list(stablehlo.children(main))[-1].operands
    for number, (value, attributes) in enumerate(zip(values, stablehlo.boundary_attributes(main, "res"))):
        name = getattr(attributes.get("jax.result_info"), "value", "") or f"result[{number}]"
        shape = stablehlo.shape_of(value)
        yield Site("result", number, name, shape, stablehlo.dtype_of(value), _given_spec(attributes, len(shape)))


def _operations(module: Any) -> Iterator[Site]:
    for number, op in enumerate(stablehlo.walk(module.operation)):
        is_constraint = op.name == "sdy.sharding_constraint"
        if not is_constraint and op.name != "stablehlo.dot_general":
            continue
        (value,) = op.results
        scope = stablehlo.scope_of(op)
        described = (number, scope, stablehlo.shape_of(value), stablehlo.dtype_of(value))
        if not is_constraint:
            yield Site("product", *described, None, stablehlo.traceback_of(op))
        elif scope.endswith(_WRITTEN_BY_HAND):
            is_open = "?" in str(op.attributes["sharding"])
            yield Site("constraint", *described, stablehlo.spec_of(value), stablehlo.traceback_of(op), False, is_open)
        else:
            yield Site("implied", *described, stablehlo.spec_of(value), stablehlo.traceback_of(op))
