"""`Estimate`: what a prediction holds, and how it prints."""

import dataclasses
import math

from workbench.devices.hardware import Hardware
from workbench.lm.estimate import timing
from workbench.sharding.mesh_sizes import format_sizes
from workbench.units import format_bytes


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
        return self.peak_bytes <= self.hardware.memory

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
