"""The mesh of a placement, on this process's devices."""

import os

import jax
from jax.sharding import Mesh

from workbench.devices import runtime
from workbench.runs.config import Config
from workbench.runs.placement import Placement, virtual_devices
from workbench.sharding.mesh import make_mesh
from workbench.sharding.mesh_sizes import refit_sizes


def local_mesh(config: Config, placement: Placement) -> Mesh:
    """Returns the caller's own mesh if there is one, and otherwise one with Auto axes."""
    if isinstance(placement.chosen, Mesh):
        return placement.chosen
    if jax.config.jax_num_cpu_devices < 0 and "host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
        runtime.request_virtual_devices(virtual_devices(config, placement.devices))
    runtime.choose_gpu_memory(preallocate=True)
    if not placement.asked_for and (placement.devices or 0) > jax.device_count():
        return make_mesh(refit_sizes(placement.mesh, jax.device_count()), explicit=False)
    listed = isinstance(placement.chosen, list | tuple)
    return make_mesh(placement.mesh, placement.chosen if listed else placement.devices, explicit=False)
