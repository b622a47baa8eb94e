"""How the rows of a language model's global batch lie over microbatches and devices."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from workbench.errors import WorkbenchError
from workbench.lm.config import LanguageConfig
from workbench.sharding.axis_rules import STAGE
from workbench.sharding.mesh import AnyMesh
from workbench.sharding.pipeline_schedule import PipelineSchedule
from workbench.sharding.rules import resolve
from workbench.sharding.specs import axes_of, axes_size


class Microbatches(NamedTuple):
    """How a batch is cut.

    Attributes:
      rows: How many of each microbatch's rows a device holds.
      schedule: The pipeline's, if the mesh has one.
    """

    count: int  # type: ignore[assignment]
    rows: int
    schedule: PipelineSchedule | None


def count_stages(config: LanguageConfig, sizes: Mapping[str, int]) -> int:
    stages = sizes.get(STAGE, 1) if config.can_pipeline else 1
    if stages > config.model.layers:
        raise WorkbenchError(f"The mesh has {stages} stages, and the model {config.model.layers} layers. Use fewer.")
    return stages


def cut_batch(config: LanguageConfig, wanted: int, ways: int, stages: int, keeps_count: bool) -> Microbatches:
    """Takes the `wanted` count, or fewer if a batch that is split `ways` ways would leave some all padding.

    A model whose results depend on the count `keeps_count`. A pipeline takes one for each stage at least.
    """
    batch_size = config.train.batch_size
    own = math.ceil(batch_size / ways)
    if stages == 1:
        count = wanted if keeps_count else min(wanted, own)
        return Microbatches(count, math.ceil(math.ceil(batch_size / count) / ways), None)
    rows = math.ceil(own / max(wanted, stages))
    count = math.ceil(own / rows)
    return Microbatches(count, rows, PipelineSchedule.of(config.model.layers, stages, count))


def check_row_splits(config: LanguageConfig, sizes: dict[str, int]) -> None:
    """Refuses a `context` axis whose devices would all hold the whole row."""
    spec, _ = resolve(["batch", "context"], config.rules, sizes)
    ways = axes_size(sizes, axes_of(spec[1]))
    if config.model.context % ways:
        raise WorkbenchError(
            f"The mesh splits a row {ways} ways, which does not divide model.context ({config.model.context}). "
            "Choose another size for the axis context."
        )


class RowLayout:
    """Each microbatch is padded to a whole number of rows per device. Building a layout allocates nothing.

    Attributes:
      packed: The shape and sharding of a batch, which is int32 `[microbatches, rows, context + 1]`. A pipeline
        takes all its microbatches as one, which it cuts itself.
      schedule: The pipeline's, if the mesh has one.
    """

    def __init__(self, config: LanguageConfig, mesh: AnyMesh, keeps_count: bool):
        batch_size = config.train.batch_size
        sizes = dict(mesh.shape)
        if config.train.microbatches > batch_size:
            raise WorkbenchError(
                f"train.microbatches ({config.train.microbatches}) exceeds train.batch_size. Lower it."
            )
        spec, _ = resolve(["batch"], config.rules, sizes)
        axes = axes_of(spec[0])
        stages = count_stages(config, sizes)
        self._ways = axes_size(sizes, axes) // stages
        check_row_splits(config, sizes)
        self._batch_size = batch_size
        self._cut = cut = cut_batch(config, config.train.microbatches, self._ways, stages, keeps_count)
        rows, together = math.ceil(batch_size / cut.count), config.model.balance_rows
        if together and cut.count > 1 and not cut.schedule and rows % together:
            raise WorkbenchError(
                f"A microbatch has {rows} rows, and model.balance_rows counts {together} together. Lower "
                f"train.microbatches, or fork the run with model.balance_rows={rows}."
            )
        self.microbatches = cut.count
        self.schedule = cut.schedule
        passes, side_by_side = (1, stages * cut.schedule.microbatches_per_stage) if cut.schedule else (cut.count, 1)
        shape = (passes, self._ways * side_by_side * cut.rows, config.model.context + 1)
        self.packed = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=NamedSharding(mesh, P(None, axes or None)))

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        """For each row of `packed`, its number in the global batch, or -1 for padding."""
        groups = self._ways if self.schedule else self._cut.count
        real_rows = self._cut.count * self._cut.rows if self.schedule else math.ceil(self._batch_size / groups)
        group, row = np.indices((groups, math.prod(self.packed.shape[:2]) // groups))
        number = group * real_rows + row
        return np.where((row < real_rows) & (number < self._batch_size), number, -1).reshape(self.packed.shape[:2])

    def place(self, load: Callable[[np.ndarray], np.ndarray]) -> jax.Array:
        """Builds a batch from `load(row numbers)`, which is asked only for the rows of this process's devices."""
        shape = self.packed.shape
        sharding = self.packed.sharding
        return jax.make_array_from_callback(shape, sharding, lambda at: load(self.numbers[(at or ())[:2]]))
