"""Copies of a lowered program in which its sites choose otherwise."""

import io
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
from jax.extend.mlir import ir

from workbench.compat import private_jax
from workbench.programs import stablehlo
from workbench.programs.diagnosis import sites
from workbench.programs.diagnosis.sites import Site
from workbench.programs.dimensions import CONSTRAINT, name_dimensions
from workbench.programs.planning.roles import merge_layers
from workbench.programs.records import Spec
from workbench.programs.source_lines import Blame

PROBE = "workbench.probe"  # marks a value whose inferred spec is wanted

Edits = Mapping[Site, Spec | None]  # None leaves a spec to the compiler. An operation that is listed is rewritten


class Editor:
    """Edits copies of a `Lowered`'s module.

    Args:
      names: Better paths for its arguments than its own.
      sizes: Those of the mesh, for a program that has no spec and so names none.

    Attributes:
      obstacle: Why its specs cannot be edited, if they cannot.
      derived: The sites whose specs follow from others' under Explicit axes, and so must follow any edit.
    """

    def __init__(self, lowered: Any, names: Mapping[str, str], sizes: Mapping[str, int]):
        module = lowered.compiler_ir("stablehlo")
        self.context = module.context
        stream = io.BytesIO()
        module.operation.write_bytecode(stream)
        self._bytecode = stream.getvalue()
        self.has_backward_pass = b"transpose(jvp(" in self._bytecode
        self.has_random_numbers = b"threefry" in self._bytecode
        self._meshes = stablehlo.meshes_in(module)
        self._mesh, self.sizes = next(iter(self._meshes.items()), ("workbench_mesh", dict(sizes)))
        self.obstacle = self._obstacle(module.operation.get_asm(large_elements_limit=8))
        copy = self._copy()
        main = stablehlo.functions(copy)["main"]
        paths = sites.argument_paths(main, names)
        self.program = name_dimensions(copy, paths)
        merge_layers(self.program)
        given = jax.tree.leaves(lowered.args_info)
        captured, kept = private_jax.inputs_beside_the_text(lowered)
        donated = [given[at - len(captured)].donated for at in kept if at >= len(captured)]
        self.arguments = list(sites.arguments_of(self.program, main, paths, donated))
        self.results = list(sites.results_of(self.program, main, names))
        finder = sites.SiteFinder(self.program, self.arguments)
        self.numbers = finder.numbers
        self.operations = finder.all()
        self.blame = Blame(site.traceback for site in self.operations)
        self.derived = self.of_kind("implied")
        if self.derived or self.of_kind("out_sharding"):
            self.derived += [site for site in self.results if finder.types.get(site.array, site.spec) == site.spec]

    def _obstacle(self, text: str) -> str:
        """Shardy aborts the process if an edit contradicts an unreduced axis, and an edit names only one mesh."""
        if "unreduced=" in text:
            return "it has unreduced axes"
        if any(list(sizes.items()) != list(self.sizes.items()) for sizes in self._meshes.values()):
            return "it has several meshes"
        return "" if self.sizes and "mhlo.sharding" not in text else "it has no annotations for Shardy"

    def of_kind(self, *kinds: str) -> list[Site]:
        return [site for site in self.operations if site.kind in kinds]

    def _copy(self) -> Any:
        with self.context, ir.Location.unknown():
            module = ir.Module.parse(self._bytecode)
            if self.sizes and not self._meshes:
                stablehlo.declare_mesh(module, self._mesh, self.sizes)
        return module

    def edit(self, edits: Edits, donated: Collection[Site] = (), probed: Collection[Site] = ()) -> Any:
        """Returns a copy of the module. The `probed` sites are left open, and marked for `sketch` to read."""
        module = self._copy()
        with self.context, ir.Location.unknown():
            main = stablehlo.functions(module)["main"]
            self._edit_boundary(main, "arg", self.arguments, edits, donated)
            self._edit_boundary(main, "res", self.results, edits, ())
            operations = list(stablehlo.walk(module.operation))
            for site in (
                site for site in {**edits, **dict.fromkeys(probed)} if site.kind not in ("argument", "result")
            ):
                if site.kind == "reshape":
                    _interleave(operations[site.number])
                elif site.kind == "operation":
                    self._put_in_shard_map(operations[site.number], site.local_specs)
                else:
                    self._constrain(operations, site, None if site in probed else edits[site], site in probed)
        return module

    def _edit_boundary(self, main: Any, side: str, own: list[Site], edits: Edits, donated: Collection[Site]) -> None:
        listed = stablehlo.boundary_attributes(main, side)
        for site, attributes in zip(own, listed):
            if site.is_donated or site in donated:  # XLA then pairs it with a result that still has its size
                attributes.pop("tf.aliasing_output", None)
                attributes["jax.buffer_donor"] = ir.BoolAttr.get(True)
            if site in edits:
                attributes.pop("sdy.sharding", None)
            if (spec := edits.get(site)) is not None:
                attributes["sdy.sharding"] = stablehlo.sharding_attribute(self._mesh, spec)
        main.attributes[f"{side}_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in listed])

    def _constrain(self, operations: Sequence[Any], site: Site, spec: Spec | None, is_probed: bool) -> None:
        """A constraint that the user writes around a product also holds for the gradient that comes back."""
        op = operations[site.number]
        if is_probed:
            mark = {PROBE: ir.IntegerAttr.get(ir.IndexType.get(), site.number)}
            _insert_after(op, "stablehlo.optimization_barrier", mark)
        if spec is not None:
            sharding = {"sharding": stablehlo.sharding_attribute(self._mesh, spec)}
            _insert_after(op, CONSTRAINT, sharding)
            for user, at in ((operations[number], at) for number, at in site.operands):
                value, place = user.operands[at], {"loc": user.location, "ip": ir.InsertionPoint(user)}
                user.operands[at] = ir.Operation.create(CONSTRAINT, [value.type], [value], sharding, **place).result
        if site.kind != "product":
            op.results[0].replace_all_uses_with(op.operands[0])
            op.erase()

    def _put_in_shard_map(self, op: Any, specs: Sequence[Spec]) -> None:
        operands, results, count = list(op.operands), list(op.results), len(op.operands)
        local_types = [
            _resized(value, [size // stablehlo.ways((axes,), self.sizes) for size, axes in zip(value.type.shape, spec)])
            for value, spec in zip(operands + results, specs)
        ]
        attributes = stablehlo.manual_attributes(self._mesh, self.sizes, specs[:count], specs[count:])
        place = {"loc": op.location, "ip": ir.InsertionPoint(op)}
        types = [result.type for result in results]
        outer = ir.Operation.create(stablehlo.MANUAL, types, operands, attributes, regions=1, **place)
        for result, replacement in zip(results, outer.results):
            result.replace_all_uses_with(replacement)
        block = outer.regions[0].blocks.append(*local_types[:count])
        block.append(op)
        for at, argument in enumerate(block.arguments):
            op.operands[at] = argument
        for result, local_type in zip(results, local_types[count:]):
            result.set_type(local_type)
        ir.Operation.create("sdy.return", operands=results, ip=ir.InsertionPoint(block))
        outer.verify()


def _resized(value: Any, shape: Sequence[int]) -> Any:
    return ir.RankedTensorType.get(list(shape), value.type.element_type)


def _insert_after(op: Any, name: str, attributes: dict[str, Any]) -> None:
    (result,) = op.results
    place = {"loc": op.location, "ip": ir.InsertionPoint.after(op)}
    added = ir.Operation.create(name, [result.type], [result], attributes, **place)
    result.replace_all_uses_except(added.results[0], added)


def _interleave(reshape: Any) -> None:
    """Turns `x.reshape(parts, rows, ...)` into `x.reshape(rows, parts, ...).swapaxes(0, 1)`."""
    (result,) = reshape.results
    parts, rows, *others = result.type.shape
    order = ir.DenseI64ArrayAttr.get([1, 0, *range(2, 2 + len(others))])
    _insert_after(reshape, "stablehlo.transpose", {"permutation": order})
    result.set_type(_resized(result, [rows, parts, *others]))
