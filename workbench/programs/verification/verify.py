"""`verify`: runs a program on one device and on several meshes, and compares every result."""

import collections
import dataclasses
import pkgutil
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from workbench.devices import runtime
from workbench.errors import WorkbenchError
from workbench.programs.diagnosis.findings import Findings
from workbench.programs.verification.locating import Parting, first_parting, line_of, multiple_of
from workbench.programs.verification.tolerance import Reference, distance, size_of
from workbench.programs.verification.trial import Trial, on_the_host
from workbench.sharding.mesh import make_mesh
from workbench.sharding.mesh_sizes import Sizes, format_sizes

_MOST_NAMED = 3
_SUMS = ("psum", "psum_invariant", "reduce_scatter", "psum2")


@dataclasses.dataclass(frozen=True, repr=False)
class Mismatch:
    """A program that does not give one device's numbers.

    Attributes:
      where: The first source line at which the values part, or else the first wrong result.
      results: The paths of the wrong results.
    """

    where: str
    message: str
    fix: str
    mesh: str
    results: tuple[str, ...]

    def __repr__(self) -> str:
        wrapper = textwrap.TextWrapper(100, "   ", "   ", break_long_words=False)
        return "\n".join([self.where, *map(wrapper.fill, (self.message, f"Fix: {self.fix}"))])


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)


def _explain(parting: Parting) -> tuple[str, str, str]:
    """Returns the line, the pattern and the likely fix."""
    node, pattern, line = parting.node, parting.pattern, line_of(parting.node)
    here = f"The {'gradient' if node.is_backward else node.primitive.removesuffix('_invariant')} here"
    if node.primitive == "shard_map":
        here = "The result of this line, as out_specs puts it together,"
    if parting.is_random:
        pattern = "equal on all devices" if "equal" in pattern else "not those that one device draws"
        fix = "Draw them outside the shard_map, or give each row its own key. Folding in the axis index makes the "
        return (
            line,
            f"The random numbers here are {pattern}.",
            fix + "devices differ, but ties the numbers to the mesh.",
        )
    if node.primitive in _SUMS and pattern:
        message = f"{here} is {pattern}: it adds up values that are whole already, or that are means."
        return (
            line,
            message,
            "Leave out this sum, or use pmean. With check_vma=True, jax.grad sums the gradient itself.",
        )
    if node.primitive == "div" and parting.partial and (len(parting.partial) > 1 or "sum" not in parting.partial[0][1]):
        message = (
            "Each device divides by its own count here. A mean of such means is wrong where the shards are uneven."
        )
        return line, message, "Take the psum of the total and of the count, and then divide."
    if parting.partial:
        source, whole = parting.partial[0]
        use = "leaves the shard_map" if node.primitive == "shard_map" else "is then used as if it were whole"
        what = "the gradient of this line" if source.is_backward else "this value"
        message = (
            f"Each device holds only its own part of {what}, which is a {whole} over the devices. That part {use}."
        )
        lines = ", ".join(dict.fromkeys(filter(None, (line_of(source), line * (node.primitive != "shard_map")))))
        return lines, message, "Combine the parts first, with psum, pmean, pmax or pmin."
    if "equal" in pattern:
        message = f"{here} is equal on all devices, where each should have its own part."
        return line, message, "Add the shard's offset, from jax.lax.axis_index, or pass the array in with a spec."
    if pattern:
        return line, f"{here} is {pattern}.", "Check whether a size or a count here is one shard's, or is the mesh's."
    fix = "Check whether it mixes elements that lie on other devices, or depends on the mesh or on a shard's size."
    return line, f"{here} differs from one device's, though its operands do not.", fix


def _has_unequal_copies(array: Any, allowed: float) -> bool:
    copies = collections.defaultdict(list)
    for shard in getattr(array, "addressable_shards", ()):
        copies[str(shard.index)].append(on_the_host(shard.data))
    return any(distance(first, other) > allowed for first, *others in copies.values() for other in others)


def _mismatch(reference: Reference, trial: Trial, found: dict, different: list[str], unequal: list[str]) -> Mismatch:
    mesh, summary = format_sizes(trial.mesh.shape), []
    if different:
        expected, value = reference.results[different[0]], found[different[0]]
        allowed, size = reference.tolerances[different[0]], size_of(expected) or 1
        error = distance(expected, value) / size
        off = f"off by {error:.2g} of its size, where rounding explains {allowed / size:.2g}"
        off = off if np.isfinite(error) else "with NaNs or infinities that are not one device's"
        summary += [f"{_listed(different)} came out wrong, the first {multiple_of(value, expected, allowed) or off}"]
    summary += [f"the devices' copies of {_listed(unequal)} disagree"] * bool(unequal)
    wrong = tuple(dict.fromkeys(different + unequal))
    parting = first_parting(reference.trial, trial, wrong)
    line, pattern, fix = _explain(parting) if parting else ("", "", "Check what makes this result depend on the mesh.")
    message = f"{pattern} On {mesh}, {', and '.join(summary)}. {trial.advice}".strip()
    return Mismatch(line or wrong[0], message, fix, mesh, wrong)


def compare(pairs: Iterable[tuple[Reference, Trial]]) -> Findings:
    """Runs each trial, and holds its results against its reference. One line makes one finding, on its first mesh."""
    findings: dict[str, Mismatch] = {}
    sensitive: dict[str, None] = {}
    for reference, trial in pairs:
        arrays = trial.run()
        found = trial.named(arrays)
        _check_alike(trial, reference.results, found)
        verdicts = {name: reference.judge(name, value) for name, value in found.items()}
        sensitive |= {name: None for name, verdict in verdicts.items() if verdict == "sensitive"}
        different = [name for name, verdict in verdicts.items() if verdict == "different"]
        allowed = (reference.tolerances.get(path, 0) for path in trial.result_paths)
        unequal = [path for path, x, most in zip(trial.result_paths, arrays, allowed) if _has_unequal_copies(x, most)]
        if different or unequal:
            mismatch = _mismatch(reference, trial, found, different, unequal)
            findings.setdefault(mismatch.where, mismatch)
    result = Findings(findings.values())  # type: ignore[arg-type]
    if sensitive:
        result.unchecked = (
            f"Too sensitive to judge: {_listed(list(sensitive))}. Rounding errors alone move them as far as a mistake "
            "would, or make them NaN, as after a tie in a router or in a gradient that should be 0. Try float32 or "
            "other inputs, or leave them out of the result.",
        )
    return result


def _check_alike(trial: Trial, expected: dict[str, Any], found: dict[str, Any]) -> None:
    on_one, on_many = ({name: x.shape for name, x in each.items()} for each in (expected, found))
    for name in (name for name in on_one | on_many if on_one.get(name) != on_many.get(name)):
        raise WorkbenchError(
            f"The shape of {name} is {on_many.get(name, 'missing')} on {format_sizes(trial.mesh.shape)}, and "
            f"{on_one.get(name, 'missing')} on one device. To be compared, it needs one shape on every mesh."
        )


def _trial(build: Callable[[Mesh], Any], mesh: Mesh) -> Trial:
    with jax.set_mesh(mesh):
        built = build(mesh)
    if not isinstance(built, tuple | list) or not built or not callable(built[0]):
        raise WorkbenchError("build(mesh) must return a function and its arguments, as in (step, state, batch).")
    try:
        return Trial(mesh, built[0], built[1:])
    except ValueError as error:
        if "should match the mesh passed to shard_map" not in str(error):
            raise
        raise WorkbenchError("A shard_map keeps the mesh of its first call. Make it inside build(mesh).") from error


def as_meshes(meshes: Any) -> list[Mesh]:
    listed = meshes if isinstance(meshes, list | tuple) else [meshes]
    made = [mesh if isinstance(mesh, Mesh) else make_mesh(mesh, explicit=False) for mesh in listed]
    if not made:
        raise WorkbenchError('There is no mesh to verify on. Give a list such as ["x=4", "x=6"].')
    for mesh in made:
        runtime.check_runnable(mesh)
    return made


def _pairs(build: Callable[[Mesh], Any], meshes: Sequence[Mesh]) -> Iterator[tuple[Reference, Trial]]:
    references: dict[Mesh, Reference] = {}
    for mesh in meshes:
        single = Mesh(np.full((1,) * len(mesh.shape), mesh.devices.flat[0]), mesh.axis_names, mesh.axis_types)
        if single not in references:
            one = _trial(build, single)
            one.make_up_inputs()
            references[single] = Reference(one)
        one, trial = references[single].trial, _trial(build, mesh)
        _check_alike(trial, dict(zip(one.paths, one.shapes)), dict(zip(trial.paths, trial.shapes)))
        trial.inputs = one.inputs
        yield references[single], trial


def verify(build: Any, meshes: Sequence[Mesh | Sizes] | None = None) -> Findings:
    """Checks that a sharded program gives one device's numbers, up to rounding errors, whose effect it measures.

    Args:
      build: `build(mesh)` returns `(fn, *args)`. Every mesh gets the arguments that were built for one device, and
        shapes get seeded values. It may also be a config, a bundled name or a path, whose step is then checked.
      meshes: Meshes, or their sizes, which give Auto axes. For a config, by default a few that it could be resized to.

    Returns:
      A list of findings, each with `where`, `message` and `fix`. It is empty if every mesh gives one device's numbers.
      Its `unchecked` names any result that is too sensitive to judge.

    Example:
      >>> assert not (findings := wb.verify(build, ["x=4", "x=6"])), findings
    """
    with jax.set_mesh(None):
        if not callable(build):
            return compare(pkgutil.resolve_name("workbench.runs.training.verification:pairs")(build, meshes))
        return compare(_pairs(build, as_meshes([] if meshes is None else meshes)))
