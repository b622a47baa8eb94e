"""Which stage of a pipeline works on which microbatch and layers, and when. Nothing here needs JAX."""

import dataclasses
import math
from typing import Any, NamedTuple

from workbench.units import format_count

TOLERATED_BUBBLE = 0.01  # past this share of the ticks, a stage's layers are cut into more rounds


class Turn(NamedTuple):
    """What a stage does in a tick. If it is not busy, the numbers are valid ones that mean nothing."""

    is_busy: Any
    round: Any
    microbatch: Any


@dataclasses.dataclass(frozen=True)
class PipelineSchedule:
    """An interleaved schedule, in which each microbatch goes round the ring of stages `rounds` times.

    In a tick, each stage applies `chunk` layers to one microbatch and passes it on. A stage takes all microbatches
    through one round before it begins the next: the order of Lamy-Poirier's "Breadth-First Pipeline Parallelism".
    The last `empty` of all stages' slots hold no layer, because the stages do not divide the layers.
    """

    stages: int
    microbatches: int
    rounds: int
    chunk: int
    empty: int = 0

    @classmethod
    def of(cls, layers: int, stages: int, microbatches: int) -> "PipelineSchedule":
        """Takes the fewest rounds that make the bubble small, since each sends every microbatch round once more."""
        slots = math.ceil(layers / stages)
        empty = stages * slots - layers
        choices = [cls(stages, microbatches, n, slots // n, empty) for n in range(1, slots + 1) if slots % n == 0]
        return next((choice for choice in choices if choice.bubble <= TOLERATED_BUBBLE), choices[-1])

    @property
    def slots(self) -> int:
        """How many layers a stage has room for."""
        return self.rounds * self.chunk

    @property
    def period(self) -> int:
        """The ticks from a microbatch's round to its next, which cannot begin before it has left the last stage."""
        return max(self.microbatches, self.stages)

    @property
    def ticks(self) -> int:
        return (self.rounds - 1) * self.period + self.microbatches + self.stages - 1

    @property
    def bubble(self) -> float:
        """The share of the ticks in which a stage has no microbatch."""
        return 1 - self.rounds * self.microbatches / self.ticks

    @property
    def layers(self) -> int:
        return self.stages * self.slots - self.empty

    @property
    def idle(self) -> float:
        """The share of a stage's time that is of no use: the bubble, and the slots without a layer."""
        return 1 - (1 - self.bubble) * self.layers / (self.stages * self.slots)

    @property
    def microbatches_per_stage(self) -> int:
        """For how many each stage computes the embedding and the head."""
        return math.ceil(self.microbatches / self.stages)

    def turn(self, tick: Any, stage: Any) -> Turn:
        """Takes numbers, or arrays of NumPy or JAX."""
        done = tick - stage
        is_busy = (done >= 0) & (done < self.rounds * self.period) & (done % self.period < self.microbatches)
        return Turn(is_busy, is_busy * (done // self.period), is_busy * (done % self.period))

    def __str__(self) -> str:
        rounds = f"{format_count(self.rounds, 'round')} of {format_count(self.chunk, 'layer')}"
        idle = f", {self.idle:.1%} idle with {format_count(self.empty, 'empty slot')}" if self.empty else ""
        return f"{self.stages} stages, microbatches={self.microbatches}, {rounds}, a bubble of {self.bubble:.1%}{idle}"
