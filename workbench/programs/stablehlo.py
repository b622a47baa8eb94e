"""Reads the shapes, specs and tracebacks of a lowered program, which is StableHLO with Shardy's annotations."""

import functools
import json
import math
import re
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jax.extend.mlir import ir

from workbench.programs.records import Spec
from workbench.programs.source_lines import Frame, Traceback

MANUAL = "sdy.manual_computation"  # a `shard_map`, inside which the user places everything
_AXIS = re.compile(r'"((?:[^"\\]|\\.)*)"(?::\(\d+\)(\d+))?')


def _unescaped(name: str) -> str:
    """MLIR prints a byte beyond ASCII as a backslash and two hexadecimal digits."""
    return urllib.parse.unquote(re.sub(r"\\([0-9A-F]{2})", r"%\1", name.replace("%", "%25")))


def children(op: Any) -> Iterator[Any]:
    return (child.operation for region in op.regions for block in region for child in block)


def walk(op: Any) -> Iterator[Any]:
    """Yields the operations inside `op` whose sharding is the compiler's to choose, in the program's order."""
    for child in children(op):
        yield child
        if child.name != MANUAL:
            yield from walk(child)


def attribute(op: Any, name: str) -> Any:
    return op.attributes[name] if name in op.attributes else None  # noqa: SIM401 (it is no dict)


def functions(module: Any) -> dict[str, Any]:
    return {op.attributes["sym_name"].value: op for op in children(module.operation) if op.name == "func.func"}


def trips(loop: Any) -> int:
    """Returns how often a loop runs. A scan counts from 0 to a constant, and any other is taken to run once."""
    test = list(loop.regions[0].blocks[0])[-1].operands[0].owner
    bound = test.operands[1].owner if getattr(test, "name", "") == "stablehlo.compare" else None
    is_constant = getattr(bound, "name", "").endswith(".constant")
    number = re.search(r"dense<(\d+)>", str(bound.attributes["value"])) if bound and is_constant else None
    return int(number[1]) if number else 1


def meshes_in(module: Any) -> dict[str, dict[str, int]]:
    """Returns the sizes of each mesh that a program declares, by its name. JAX may declare one mesh several times."""
    declared = (op for op in children(module.operation) if op.name == "sdy.mesh")
    return {
        op.attributes["sym_name"].value: {_unescaped(axis): int(size) for axis, size in axes}
        for op in declared
        if (axes := re.findall(r'"([^"]*)"=(\d+)', str(op.attributes["mesh"])))
    }


def declare_mesh(module: Any, name: str, sizes: Mapping[str, int]) -> None:
    axes = ", ".join(f"{_quoted([axis])}={size}" for axis, size in sizes.items())
    attributes = {"sym_name": ir.StringAttr.get(name), "mesh": ir.Attribute.parse(f"#sdy.mesh<[{axes}]>")}
    ir.Operation.create("sdy.mesh", attributes=attributes, ip=ir.InsertionPoint.at_block_begin(module.body))


def boundary_attributes(function: Any, side: str) -> list[dict[str, Any]]:
    """Returns the attributes of each argument (`side` is "arg") or result ("res") of a function."""
    signature = function.attributes["function_type"].value
    listed = attribute(function, f"{side}_attrs")
    if listed is None:
        return [{} for _ in (signature.inputs if side == "arg" else signature.results)]
    return [{named.name: named.attr for named in own} for own in listed]


@functools.lru_cache(maxsize=4096)
def _parse_specs(text: str) -> list[Spec]:
    """A part of an axis, such as `"x":(1)2`, is kept as `x:2`."""
    lists = re.findall(r"@\w+, \[((?:\{[^}]*\}\w*(?:, )?)*)\]", text)
    return [
        tuple(
            tuple(_unescaped(axis) + (part and f":{part}") for axis, part in _AXIS.findall(entry))
            for entry in re.findall(r"\{([^}]*)\}", dimensions)
        )
        for dimensions in lists
    ]


def spec_in(sharding: Any, rank: int, position: int = 0) -> Spec:
    """Returns the spec of a sharding attribute, or of one of several. Without any, an array is replicated."""
    specs = [] if sharding is None else _parse_specs(str(sharding))
    return specs[position] if position < len(specs) and len(specs[position]) == rank else ((),) * rank


def _quoted(axes: Iterable[str]) -> str:
    return ", ".join(json.dumps(axis, ensure_ascii=False) for axis in axes)


def _sharding_text(mesh: str, spec: Sequence[tuple[str, ...] | None]) -> str:
    entries = ", ".join("{?}" if axes is None else f"{{{_quoted(axes)}}}" for axes in spec)
    return f"<@{mesh}, [{entries}]>"


def sharding_attribute(mesh: str, spec: Sequence[tuple[str, ...] | None]) -> Any:
    """A dimension that is None is left to the compiler."""
    return ir.Attribute.parse(f"#sdy.sharding{_sharding_text(mesh, spec)}")


def manual_attributes(mesh: str, axes: Iterable[str], inputs: Sequence[Spec], outputs: Sequence[Spec]) -> dict:
    """Returns the attributes of a `shard_map`."""
    attributes = {"manual_axes": f"#sdy<manual_axes{{{_quoted(axes)}}}>"}
    for name, specs in (("in_shardings", inputs), ("out_shardings", outputs)):
        attributes[name] = f"#sdy.sharding_per_value<[{', '.join(_sharding_text(mesh, spec) for spec in specs)}]>"
    return {name: ir.Attribute.parse(text) for name, text in attributes.items()}


def spec_of(value: Any) -> Spec:
    """Returns the spec that a value has been given, by the user or by propagation."""
    rank = len(shape_of(value))
    if isinstance(value, ir.BlockArgument):
        owner = value.owner.owner.operation
        if owner.name != "func.func":
            return spec_in(attribute(owner, "sdy.sharding"), rank, value.arg_number)
        listed = attribute(owner, "arg_attrs")
        return spec_in(None if listed is None else listed[value.arg_number], rank)
    op = value.owner.operation
    names = ("out_sharding", "out_shardings", "sdy.sharding", "sharding")
    sharding = next((op.attributes[name] for name in names if name in op.attributes), None)
    return spec_in(sharding, rank, ir.OpResult(value).result_number)


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value.type, "shape", ()))


def dtype_of(value: Any) -> str:
    name = str(getattr(value.type, "element_type", "token"))
    return {"complex<f32>": "c64", "complex<f64>": "c128", "i1": "pred"}.get(name, name)


def itemsize(dtype: str) -> float:
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) / 8) if bits else dtype == "pred"


def ways(spec: Spec, sizes: Mapping[str, int]) -> int:
    """Returns into how many different shards a spec cuts an array."""
    return math.prod(sizes.get(axis) or int(axis.partition(":")[2] or 1) for axes in spec for axis in axes)


def _frames(location: Any) -> Iterator[Frame]:
    if hasattr(location, "callee"):
        yield from _frames(location.callee)
        yield from _frames(location.caller)
    elif hasattr(location, "child_loc"):
        yield from _frames(location.child_loc)
    elif hasattr(location, "filename"):
        yield Frame(location.filename, location.start_line)


def traceback_of(op: Any) -> Traceback:
    return tuple(dict.fromkeys(_frames(op.location)))


def scope_of(located: Any) -> str:
    """Returns JAX's name for an operation, such as `jit(step)/jvp()/dot_general`, or the path of an argument."""
    location = located.location
    while (name := getattr(location, "name_str", "")).endswith(":"):  # the primitive's name, around the scope's
        location = location.child_loc
    return name
