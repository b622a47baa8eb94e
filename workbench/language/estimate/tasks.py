"""The estimate of a task, which has no formula at all. Its whole step is compiled for the mesh."""

import collections
import math

import numpy as np

from workbench.audits.audit import audit
from workbench.config.sections import Config
from workbench.devices.compile_only import COMPILABLE
from workbench.devices.hardware import CHIPS, Hardware
from workbench.errors import WorkbenchError
from workbench.language.estimate.result import Estimate
from workbench.sharding.mesh import make_mesh
from workbench.training.kind import kind_of
from workbench.training.memory_limits import bytes_per_device

_AS_COMPILED = "A task's memory, FLOPs and traffic are those of its compiled step. No collective is taken to overlap."


def estimate_task(config: Config, sizes: dict[str, int], chip: Hardware) -> Estimate:
    """Compiles for a GPU that is known by name, and otherwise for as many of this process's devices."""
    name = next((name for name, known in CHIPS.items() if known == chip and name in COMPILABLE), None)
    try:
        mesh = make_mesh(sizes, hardware=name)
    except WorkbenchError as error:
        raise WorkbenchError(f"A task is estimated by compiling its step for the whole mesh. {error}") from None
    program = kind_of(config).build(config, mesh)
    report = audit(program.step, program.state, program.batch, np.int32(0))
    traffic: dict[str, float] = collections.defaultdict(float)
    on_links = 0.0
    for collective in report.collectives:
        traffic[",".join(collective.axes)] += collective.total_bytes
        if collective.groups is not None and collective.bytes:
            once = chip.collective_seconds(collective.kind, collective.bytes / chip.link_efficiency, collective.groups)
            on_links += (collective.count or 1) * once
    state = bytes_per_device(program.state)
    peak = report.peak_bytes or math.nan
    memory = {"state": state, "activations": peak - state}
    seconds = {
        "compute": report.flops / chip.flops / chip.product_efficiency,
        "memory bandwidth": 2 * peak / chip.memory_bandwidth / chip.memory_efficiency,
        "weight traffic": 0.0,
        "activation traffic": on_links,
        "Muon": 0.0,
    }
    notes = (_AS_COMPILED, *(f"It leaves out {note}." for note in report.unread))
    return Estimate(
        sizes, chip, memory, peak, dict(traffic), seconds, program.tokens_per_step, tuple(memory), (), notes
    )
