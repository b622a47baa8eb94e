"""Predictions of memory, traffic and step time, from a config and a chip's figures. Nothing is allocated."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from workbench.arguments import check_whole
from workbench.config.mesh_sizes import Sizes, all_sizes, fill_sizes, format_sizes, without_unit_axes
from workbench.config.sections import ConfigSource, load_config
from workbench.devices.hardware import Hardware, find_hardware
from workbench.errors import WorkbenchError
from workbench.language.estimate import timing
from workbench.language.estimate.device_share import Placed, Shapes
from workbench.language.estimate.footprint import Footprint
from workbench.language.language_model import LanguageModel
from workbench.language.rows import check_row_splits
from workbench.sharding.mesh import as_mesh
from workbench.units import format_bytes

Chip = str | Hardware | Mapping[str, Any]
MAX_CHIPS = 16_384
_PLANNED_SHARE = 0.75  # of a chip's memory. By default JAX takes no more of a GPU's
_RANKED_AXES = ("data", "fsdp", "context", "tensor")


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

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.hardware.memory

    @property
    def off_peak(self) -> dict[str, float]:
        """The uses of memory that add nothing to the peak, with their bytes."""
        return {name: size for name, size in self.memory.items() if size and name not in self.at_peak}

    @property
    def step_seconds(self) -> float:
        """Weight traffic hides behind compute and the passes over memory. Activation traffic and Muon do not."""
        return timing.step_seconds(self.seconds)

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
        """Says what overlaps in memory, and what the mesh cannot split."""
        overlaps = (
            f"The {name} ({format_bytes(size)}) add nothing to the peak: "
            "Muon runs after the backward pass, and reuses the activations' memory."
            for name, size in self.off_peak.items()
        )
        return (*overlaps, *self.fallbacks)

    def __repr__(self) -> str:
        def listed(sizes: dict[str, float]) -> str:
            return ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items()) or "none"

        verdict = f"{format_bytes(self.peak_bytes)} of {format_bytes(self.hardware.memory)}"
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


def _shapes(config: ConfigSource) -> Shapes:
    loaded = load_config(config).with_pretrained_sizes()
    if loaded.model.factory or loaded.train.task:
        raise WorkbenchError(
            "The estimate's formulas are Llama's. For a model.factory or a task, use wb.audit(*wb.train_step(...))."
        )
    return Shapes(LanguageModel(loaded, as_mesh({"data": 1})))


def _predict(step: Footprint, chip: Hardware) -> Estimate:
    config = step.placed.config
    return Estimate(
        mesh=step.placed.sizes,
        hardware=chip,
        memory=step.memory(),
        peak_bytes=step.peak_bytes(),
        traffic=step.traffic(),
        seconds=timing.activity_seconds(step, chip),
        tokens=config.train.batch_size * config.model.context,
        at_peak=tuple(step.at_peak()),
        fallbacks=step.placed.fallbacks(),
    )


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
    shapes = _shapes(config)
    shapes.config.placement.check_axes(sizes)
    check_row_splits(shapes.config, sizes)
    placed = Placed(shapes, sizes, chip.platform, chip)
    return _predict(Footprint(placed, shapes.config.train.microbatches, shapes.config.model.remat), chip)


def _meshes(shapes: Shapes, devices: int) -> Iterator[dict[str, int]]:
    """Yields the meshes of the axes that the rules use. `context` must divide the row, and leave each device a head."""
    model = shapes.config.model
    used = {axis for _, axes in shapes.rules for axis in axes}
    axes = [axis for axis in _RANKED_AXES if axis in used]
    for sizes in all_sizes(axes, devices) if axes else ():
        parts = sizes.get("context", 1)
        if parts == 1 or model.context % parts == 0 and parts * sizes.get("tensor", 1) <= model.heads:
            yield without_unit_axes(sizes)


def _microbatch_counts(rows: int) -> list[int]:
    """Returns the counts worth trying for a device's rows: those that need no padding, and the powers of two."""
    divisors = [count for count in range(1, math.isqrt(rows) + 1) if rows % count == 0]
    doublings = [2**power for power in range(rows.bit_length())]
    return sorted({*divisors, *(rows // count for count in divisors), *doublings})


def _best_step(placed: Placed, chip: Hardware) -> Footprint:
    """Returns the fastest step that leaves room to spare, or else the smallest."""
    counts = _microbatch_counts(math.ceil(placed.config.train.batch_size / placed.ways(placed.batch_axes)))
    roomy = []
    too_large = []
    for remat in (False, True):
        fewest_rows = math.inf
        for count in counts:
            step = Footprint(placed, count, remat)
            if step.peak_bytes() > _PLANNED_SHARE * chip.memory:
                too_large.append(step)
            elif step.rows * count < fewest_rows:  # more microbatches are faster only if they need less padding
                fewest_rows = step.rows * count
                roomy.append(step)
    if not roomy:
        return min(too_large, key=Footprint.peak_bytes)
    return min(roomy, key=lambda step: timing.step_seconds(timing.activity_seconds(step, chip)))


def rank_meshes(config: ConfigSource, devices: int, hardware: Chip = "h100") -> Any:
    """Predicts every data × fsdp × context × tensor mesh of so many devices, at its best microbatches and remat.

    Args:
      config, hardware: As for `estimate`.
      devices: How many chips there are.

    Returns:
      A DataFrame with a row for each mesh, the fastest that fits first. A row's figures hold with its `microbatches`
      as `train.microbatches` and its `remat` as `model.remat`. Those are the fastest that need at most three quarters
      of the chip's memory, or else those that need the least.
    """
    import pandas as pd

    devices = check_whole("devices", devices, most=MAX_CHIPS)
    chip = find_hardware(hardware)
    shapes = _shapes(load_config(config, {"train.microbatches": 1}))  # which suits any batch, and is searched anyway
    rows: list[dict[str, Any]] = []
    for sizes in _meshes(shapes, devices):
        step = _best_step(Placed(shapes, sizes, chip.platform, chip), chip)
        predicted = _predict(step, chip)
        rows.append(
            {
                "mesh": format_sizes(sizes),
                "fits": predicted.fits,
                "predicted_gib": predicted.peak_bytes / 2**30,
                "predicted_seconds": predicted.step_seconds,
                "bound": predicted.bound,
                "muon_share": predicted.muon_share,
                "microbatches": step.microbatches,
                "remat": step.remat,
                "tokens_per_second": predicted.tokens_per_second,
            }
        )
    if not rows:
        raise WorkbenchError(
            f"placement.rules fill no mesh of {devices} devices along {', '.join(_RANKED_AXES)}. "
            "Give a mesh of your own axes to wb.estimate."
        )
    rows.sort(key=lambda row: (not row["fits"], round(row["predicted_seconds"], 6), row["predicted_gib"]))
    return pd.DataFrame(rows)
