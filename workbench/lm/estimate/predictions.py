"""Predictions of memory, traffic and step time, from a config and a chip's figures. Nothing is allocated."""

import collections
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from workbench.devices.compile_only import COMPILABLE
from workbench.devices.hardware import CHIPS, Hardware, find_hardware
from workbench.errors import WorkbenchError
from workbench.lm import pretrained
from workbench.lm.config import LanguageConfig
from workbench.lm.estimate import timing, transfers
from workbench.lm.estimate.compiled import CompiledFootprint, measure_rows
from workbench.lm.estimate.device_share import DeviceShare, Shapes
from workbench.lm.estimate.footprint import Footprint
from workbench.lm.estimate.result import Estimate
from workbench.lm.language_model import LanguageModel
from workbench.lm.model.attention import fused
from workbench.lm.rows import check_row_splits
from workbench.programs.audit import audit
from workbench.runs.config import ConfigSource, load_config
from workbench.runs.training.compiling import bytes_per_device
from workbench.runs.training.program import Program
from workbench.sharding.mesh import as_mesh, make_mesh
from workbench.sharding.mesh_sizes import Sizes, fill_sizes, format_sizes

Chip = str | Hardware | Mapping[str, Any]
_AS_COMPILED = "A task's memory, FLOPs and traffic are those of its compiled step. No collective is taken to overlap."
MAX_CHIPS = 16_384

_OWN_MODEL = (
    "The activations and FLOPs of model.factory are those of its program on one device. Its traffic along tensor and "
    "context is taken to be that of a decoder with the config's sizes. That along any other axis, such as expert, is "
    "missing."
)
_OWN_OPTIMIZER = "The state of optimizer.factory is counted. Its time, traffic and temporary memory are missing."
_EVEN_LOAD = "The experts are taken to have an even load. An uneven one takes further rounds of traffic and work."


class Formulas:
    """Predicts a language model's steps. What no mesh changes is worked out once."""

    def __init__(self, config: LanguageConfig):
        self.config = config
        self._shapes = functools.cache(self._shapes_on)
        self._row_cost = functools.cache(functools.partial(measure_rows, config))

    def _shapes_on(self, sizes: str) -> Shapes:
        return Shapes(LanguageModel(self.config, as_mesh(sizes)))

    def share(self, sizes: dict[str, int], chip: Hardware) -> DeviceShare:
        """An optimizer of the user's is built for each mesh, since its state may depend on that."""
        shapes = self._shapes(format_sizes(sizes) if self.config.optimizer.factory else "data=1")
        return DeviceShare(shapes, sizes, chip.platform, chip)

    def step(self, share: DeviceShare, microbatches: int, remat: bool) -> Footprint:
        if self.config.model.factory:
            return CompiledFootprint(share, microbatches, remat, self._row_cost(remat))
        return Footprint(share, microbatches, remat)


def _kernels_ruled_out(step: Footprint, chip: Hardware) -> Iterator[str]:
    """Yields a sentence for each fused kernel that the chip has, and that this model's shapes or type cannot use."""
    m = step.model
    if not chip.fused_attention or chip.platform == "cpu":
        return
    if m.attention == "auto" and (reason := fused.objection(chip.platform, m.context, m.head_width, m.dtype)):
        yield f"Attention gets no fused kernel, since {reason}. Its scores pass through memory, which is slower."
    if step.share.has_experts and chip.platform == "gpu" and not timing.has_grouped_kernel(step, chip):
        yield (
            f"The experts get no grouped kernel. It needs bfloat16, and multiples of 128 for the width ({m.width}), "
            f"a device's part of an expert's ({step.share.mlp}) and its rows ({step.routed_rows})."
        )


def predict(step: Footprint, chip: Hardware) -> Estimate:
    config = step.share.config
    assumptions = [_OWN_OPTIMIZER] if config.optimizer.factory else []
    if step.share.has_experts:
        assumptions.append(_EVEN_LOAD)
    if isinstance(step, CompiledFootprint):
        assumptions += [_OWN_MODEL, *(f"The FLOPs leave out {note}." for note in step.cost.unread)]
    return Estimate(
        mesh=step.share.sizes,
        hardware=chip,
        memory=step.memory(),
        peak_bytes=step.peak_bytes(),
        traffic=transfers.traffic(step),
        seconds=timing.activity_seconds(step, chip),
        tokens=config.train.batch_size * config.model.context,
        at_peak=tuple(step.at_peak()),
        fallbacks=step.share.fallbacks(),
        assumptions=tuple(assumptions),
        kernels=tuple(_kernels_ruled_out(step, chip)),
    )


def estimate_task(config: LanguageConfig, sizes: dict[str, int], chip: Hardware) -> Estimate:
    """Compiles for a GPU that is known by name, and otherwise for as many of this process's devices."""
    name = next((name for name, known in CHIPS.items() if known == chip and name in COMPILABLE), None)
    try:
        mesh = make_mesh(sizes, hardware=name)
    except WorkbenchError as error:
        raise WorkbenchError(f"A task is estimated by compiling its step for the whole mesh. {error}") from None
    program = Program(config, mesh)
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
    return Estimate(sizes, chip, memory, peak, dict(traffic), seconds, program.batch_count, tuple(memory), (), notes)


def estimate(config: ConfigSource, mesh_sizes: Sizes, hardware: Chip = "h100") -> Estimate:
    """Predicts memory per device, traffic per mesh axis and step time.

    Args:
      config: A config, a bundled name such as "llama-70b", or a path.
      mesh_sizes: The size of every axis. The last axes are the closest chips.
      hardware: "v5e", "v5p", "v6e", "a100", "h100", "h200", "b200", "mi300x", "cpu" for virtual devices, or a
        `Hardware` of your own.

    Returns:
      An estimate, with `memory`, `peak_bytes`, `traffic`, `seconds`, `step_seconds` and `tokens_per_second`.
    """
    sizes = fill_sizes(dict(mesh_sizes.shape) if hasattr(mesh_sizes, "axis_names") else mesh_sizes)  # type: ignore[union-attr]
    chip = find_hardware(hardware)
    if math.prod(sizes.values()) > MAX_CHIPS:
        raise WorkbenchError(f"An estimate can span {MAX_CHIPS:,} chips.")
    loaded = load_with_sizes(config)
    loaded.check_axes(sizes)
    if loaded.train.task:
        return estimate_task(loaded, sizes, chip)
    check_row_splits(loaded, sizes)
    formulas = Formulas(loaded)
    return predict(formulas.step(formulas.share(sizes, chip), loaded.train.microbatches, loaded.model.remat), chip)


def load_with_sizes(source: ConfigSource) -> LanguageConfig:
    config = load_config(source)
    return config if config.train.task else pretrained.with_sizes(config)
