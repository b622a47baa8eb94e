"""`show`: the picture of anything that the workbench makes. It imports only the figure that it needs."""

import math
import pkgutil
from collections.abc import Collection, Mapping
from typing import Any

from jax.sharding import Mesh

from workbench.arguments import check_choice, wrong_type
from workbench.display.style import Figure
from workbench.errors import WorkbenchError
from workbench.sharding import figures
from workbench.sharding.layout import ArrayLayout, TreeLayout, layout
from workbench.sharding.mesh import AnyMesh, as_mesh

MAX_DEVICES = 65_536

# By the name of the class. Several runs or several audits can share one figure.
_PICTURES = {
    "ReshardPlan": "sharding.reshard.figure:draw_plan",
    "AllReduceRecord": "sharding.all_reduce.figure:draw_record",
    "MatrixPlan": "optim.figure:draw_owners",
    "Report": "programs.figures.traffic:draw_report",
    "Plan": "programs.planning.figure:draw_candidates",
    "Profile": "programs.profiles.figure:draw_profile",
    "Run": "runs.figures:draw_run",
    "Sweep": "runs.sweeps.figure:draw_sweep",
    "ShownBatch": "lm.batch_figure:draw_batch",
    "Estimate": "lm.estimate.figure:draw_estimate",
}
_SHARED_PICTURES = {"Report": "programs.figures.traffic:draw_reports", "Run": "runs.figures:draw_runs"}
_VIEWS_OF_AN_AUDIT = {
    "traffic": "programs.figures.traffic:draw_report",
    "timeline": "programs.figures.timeline:draw_timeline",
    "memory": "programs.figures.memory:draw_memory",
    "pipeline": "programs.figures.timeline:draw_pipeline",
}


def _kind(thing: Any) -> str | None:
    """Returns the thing's key in `_PICTURES`, if it has one."""
    ours = (kind.__name__ for kind in type(thing).__mro__ if kind.__module__.startswith("workbench."))
    return next((name for name in ours if name in _PICTURES), None)


def _common_kind(things: Collection[Any]) -> str | None:
    kinds = set(map(_kind, things))
    return kinds.pop() if len(kinds) == 1 else None


def _draw(function: str, *arguments: Any) -> Figure:
    return pkgutil.resolve_name(f"workbench.{function}")(*arguments)


def _draw_view(thing: Any, view: str) -> Figure:
    if _kind(thing) == "Report":
        check_choice("view", view, _VIEWS_OF_AN_AUDIT)
        return _draw(_VIEWS_OF_AN_AUDIT[view], thing)
    runs = {thing.directory.name: thing} if _kind(thing) == "Run" else thing
    if not (isinstance(runs, Mapping) and _common_kind(runs.values()) == "Run"):
        raise WorkbenchError("Only an audit and runs have several views. For anything else, leave `view` out.")
    if not isinstance(view, str):
        raise wrong_type("A run's view", "the name of a metric", view)
    return _draw("runs.metric_figure:draw_metric", {str(label): run for label, run in runs.items()}, view)


def _check_drawable(sizes: dict[str, int]) -> None:
    if (devices := math.prod(sizes.values())) > MAX_DEVICES:
        raise WorkbenchError(f"A picture can show {MAX_DEVICES:,} devices, not {devices:,}.")


def _device_ids(place: Any) -> list[int] | None:
    """Returns the ids of a mesh's or a sharding's devices in order, or None if it has only sizes."""
    mesh = getattr(place, "mesh", place)
    if isinstance(mesh, Mesh):
        return mesh.device_ids.reshape(-1).tolist()
    return None if isinstance(mesh, AnyMesh) else [device.id for device in getattr(place, "device_set", ())] or None


def show(thing: Any, view: str | None = None) -> Figure:
    """Returns a matplotlib figure, which a notebook displays.

    Args:
      thing: A mesh or its sizes; an array, a tree of arrays or a layout; a reshard plan; an optimizer's plan; a
        sharding plan; an audit; a profile; an estimate; an all-reduce record; a run or its batch; a sweep; several
        runs, as a list or a dict by label; or several audits, as a dict, which share one scale.
      view: For one audit: "traffic", which is the default, "timeline", "memory" or "pipeline". For one or several
        runs: the name of a metric, or of a tree of them.

    Returns:
      The figure, which `savefig` also writes to a file.
    """
    if isinstance(thing, list | tuple) and _common_kind(thing) == "Run":
        depth = 1 if len({run.directory.name for run in thing}) == len(thing) else 2
        thing = {"/".join(run.directory.parts[-depth:]): run for run in thing}
    if view is not None:
        return _draw_view(thing, view)
    if (kind := _kind(thing)) in _PICTURES:
        return _draw(_PICTURES[kind], thing)
    if isinstance(thing, Mapping) and (kind := _common_kind(thing.values())) in _SHARED_PICTURES:
        return _draw(_SHARED_PICTURES[kind], {str(label): each for label, each in thing.items()})
    is_sizes = isinstance(thing, Mapping) and thing and all(isinstance(size, int) for size in thing.values())
    if isinstance(thing, AnyMesh | str) or is_sizes:
        sizes = dict(as_mesh(thing).shape)
        _check_drawable(sizes)
        return figures.draw_mesh(sizes, _device_ids(thing))
    described = thing if isinstance(thing, ArrayLayout | TreeLayout) else layout(thing)
    if isinstance(described, TreeLayout):
        return figures.draw_tree(described)
    _check_drawable(described.mesh)
    return figures.draw_array(described, _device_ids(getattr(thing, "sharding", None)))
