"""`estimate`: the memory, traffic and time of a config's step on a mesh, and how that prints."""

import collections
import dataclasses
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
from workbench.lm.language_model import LanguageModel
from workbench.lm.model.attention import fused
from workbench.lm.rows import check_row_splits
from workbench.programs.audit import audit
from workbench.runs.config import ConfigSource, load_config
from workbench.runs.training.compiling import bytes_per_device
from workbench.runs.training.program import Program
from workbench.sharding.mesh import as_mesh, make_mesh
from workbench.sharding.mesh_sizes import Sizes, fill_sizes, format_sizes
from workbench.units import format_bytes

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


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A prediction for one device and one step.

    Attributes:
      memory: Bytes by use.
      peak_bytes: The sum of those that are `at_peak`.
      traffic: Bytes received, by mesh axes.
      seconds: The time of each activity if it ran alone.
      tokens: The tokens of a step, over all devices.
      at_peak: The uses of memory that add up to the peak. The activations and Muon's buffers share their space,
        so only the larger is among them.
      fallbacks: A sentence for each thing that the mesh was meant to split, and cannot.
      assumptions: A sentence for each part that is left out, or known less well than for the built-in model.
      kernels: A sentence for each fused kernel that a length, a shape or the dtype rules out.
    """

    mesh: dict[str, int]
    hardware: Hardware
    memory: dict[str, float]
    peak_bytes: float
    traffic: dict[str, float]
    seconds: dict[str, float]
    tokens: int
    at_peak: tuple[str, ...] = ()
    fallbacks: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.hardware.usable_memory

    @property
    def off_peak(self) -> dict[str, float]:
        """The uses of memory that add nothing to the peak, with their bytes."""
        return {name: size for name, size in self.memory.items() if size and name not in self.at_peak}

    @property
    def step_seconds(self) -> float:
        """The activities' seconds together, less the weight traffic that hides behind the work on the chip."""
        return timing.step_seconds(self.seconds, self.hardware)

    @property
    def tokens_per_second(self) -> float:
        """For each chip."""
        return self.tokens / self.step_seconds / math.prod(self.mesh.values())

    @property
    def muon_share(self) -> float:
        return self.seconds["Muon"] / self.step_seconds

    @property
    def bound(self) -> str:
        """The activity that takes longest."""
        return max(self.seconds, key=self.seconds.__getitem__)

    @property
    def notes(self) -> tuple[str, ...]:
        """Says what overlaps in memory, what the mesh cannot split, and what is assumed."""
        overlaps = (
            f"The {name} ({format_bytes(size)}) add nothing to the peak: "
            "Muon runs after the backward pass, and reuses the activations' memory."
            for name, size in self.off_peak.items()
        )
        return (*overlaps, *self.fallbacks, *self.kernels, *self.assumptions)

    def __repr__(self) -> str:
        def listed(sizes: dict[str, float]) -> str:
            return ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items()) or "none"

        verdict = f"{format_bytes(self.peak_bytes)} of {format_bytes(self.hardware.usable_memory)}"
        verdict += ", fits" if self.fits else ", does not fit"
        parts = " + ".join(f"{name} {format_bytes(self.memory[name])}" for name in self.at_peak)
        seconds = f"{self.step_seconds:,.0f}" if self.step_seconds >= 100 else f"{self.step_seconds:.3g}"
        lines = [
            f"Prediction per device for {format_sizes(self.mesh)} on {self.hardware.name}",
            f"memory: {verdict} ({parts})",
            f"received: {listed(self.traffic)}",
            f"step: {seconds} s, {self.tokens_per_second:,.0f} tokens/s, bound by {self.bound}; "
            f"Muon takes {self.muon_share:.1%}",
            *self.notes,
        ]
        return "\n  ".join(lines)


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
            once = chip.collective_seconds(collective.kind, collective.bytes, collective.groups)
            on_links += (collective.count or 1) * once
    state = bytes_per_device(program.state)
    peak = report.peak_bytes or math.nan
    memory = {"state": state, "activations": peak - state}
    seconds = {
        "compute": chip.product_seconds(report.flops, 2),
        "memory bandwidth": chip.memory_seconds(2 * peak),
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
