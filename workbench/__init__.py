"""The workbench for sharded training in JAX. Importing it touches no device."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench.allreduce.algorithms import all_reduce
    from workbench.allreduce.measure import load_workload, measure_all_reduce
    from workbench.allreduce.record import load_all_reduce
    from workbench.audits.audit import audit
    from workbench.checkpoints.foreign.restore import inspect_checkpoint, restore_checkpoint
    from workbench.config.sections import load_config
    from workbench.devices.hardware import Hardware
    from workbench.devices.runtime import setup
    from workbench.errors import RunFailed, WorkbenchError
    from workbench.language.build import train_step
    from workbench.language.estimate.predictions import estimate, rank_meshes
    from workbench.optim.muon.leaves import MatrixAxes
    from workbench.optim.muon.optimizer import sharded_muon
    from workbench.optim.muon.transform import scale_by_sharded_muon
    from workbench.runs.run import Run
    from workbench.sharding.layout import layout
    from workbench.sharding.mesh import make_mesh
    from workbench.sharding.reshard.plan import plan_reshard
    from workbench.sharding.rules import constrain, resolve_spec
    from workbench.sharding.specs import filter_spec
    from workbench.training.task import Task
    from workbench.views.exercises import mark
    from workbench.views.explorers import reshard_explorer
    from workbench.views.panel import control_panel
    from workbench.views.show import show
    from workbench.views.sizing import sizing_explorer

# Names load on first use, so that steering a run from the command line does not wait for JAX.
_HOMES = {
    "allreduce.algorithms": ["all_reduce"],
    "audits.audit": ["audit"],
    "devices.hardware": ["Hardware"],
    "allreduce.measure": ["load_workload", "measure_all_reduce"],
    "allreduce.record": ["load_all_reduce"],
    "errors": ["RunFailed", "WorkbenchError"],
    "optim.muon.leaves": ["MatrixAxes"],
    "optim.muon.optimizer": ["sharded_muon"],
    "optim.muon.transform": ["scale_by_sharded_muon"],
    "checkpoints.foreign.restore": ["inspect_checkpoint", "restore_checkpoint"],
    "runs.run": ["Run"],
    "devices.runtime": ["setup"],
    "sharding.layout": ["layout"],
    "sharding.mesh": ["make_mesh"],
    "sharding.reshard.plan": ["plan_reshard"],
    "sharding.rules": ["constrain", "resolve_spec"],
    "sharding.specs": ["filter_spec"],
    "config.sections": ["load_config"],
    "language.estimate.predictions": ["estimate", "rank_meshes"],
    "language.build": ["train_step"],
    "training.task": ["Task"],
    "views.exercises": ["mark"],
    "views.explorers": ["reshard_explorer"],
    "views.sizing": ["sizing_explorer"],
    "views.panel": ["control_panel"],
    "views.show": ["show"],
}

__all__ = [
    "Hardware", "MatrixAxes", "Run", "RunFailed", "Task", "WorkbenchError", "all_reduce", "audit", "constrain",
    "control_panel", "estimate", "filter_spec", "inspect_checkpoint", "layout", "load_all_reduce", "load_config",
    "load_workload", "make_mesh", "mark", "measure_all_reduce", "plan_reshard", "rank_meshes", "reshard_explorer",
    "resolve_spec", "restore_checkpoint", "scale_by_sharded_muon", "setup", "sharded_muon", "show",
    "sizing_explorer", "train_step",
]  # fmt: skip

# JAX's CUDA plugin, which the extra gpu-compiler installs, looks for CUDA's libraries even where it will not use them,
# logs a traceback, and does not load. These are the files by which JAX itself tells that there is a GPU.
if not any(map(os.path.exists, ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg"))):
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"workbench.{module}"), name)
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
