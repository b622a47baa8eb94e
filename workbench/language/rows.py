"""How the rows of a language model's global batch lie over microbatches and devices."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from workbench.config.sections import Config
from workbench.errors import WorkbenchError
from workbench.sharding.mesh import AnyMesh
from workbench.sharding.rules import resolve
from workbench.sharding.specs import axes_of, axes_size


def count_microbatches(wanted: int, batch_size: int, ways: int, keeps_count: bool) -> int:
    """Returns the `wanted` count, or fewer if a batch that is split `ways` ways would leave some all padding.

    A model whose results depend on the count `keeps_count`.
    """
    return wanted if keeps_count else min(wanted, -(-batch_size // ways))


def check_row_splits(config: Config, sizes: dict[str, int]) -> None:
    """Refuses a `context` axis whose devices would all hold the whole row."""
    spec, _ = resolve(["batch", "context"], config.placement.all_rules, sizes)
    ways = axes_size(sizes, axes_of(spec[1]))
    if config.model.context % ways:
        raise WorkbenchError(
            f"The mesh splits a row {ways} ways, which does not divide model.context ({config.model.context}). "
            "Choose another size for the axis context."
        )


class RowLayout:
    """Each microbatch is padded to a whole number of rows per device. Building a layout allocates nothing.

    Attributes:
      packed: The shape and sharding of a batch, which is int32 `[microbatches, rows, context + 1]`.
    """

    def __init__(self, config: Config, mesh: AnyMesh, keeps_count: bool):
        batch_size = config.train.batch_size
        sizes = dict(mesh.shape)
        if config.train.microbatches > batch_size:
            raise WorkbenchError(
                f"train.microbatches ({config.train.microbatches}) exceeds train.batch_size. Lower it."
            )
        spec, _ = resolve(["batch"], config.placement.all_rules, sizes)
        axes = axes_of(spec[0])
        ways = axes_size(sizes, axes)
        check_row_splits(config, sizes)
        microbatches = count_microbatches(config.train.microbatches, batch_size, ways, keeps_count)
        real_rows = -(-batch_size // microbatches)
        padded_rows = -(-real_rows // ways) * ways
        self._batch_size = batch_size
        self._real_rows = real_rows
        shape = (microbatches, padded_rows, config.model.context + 1)
        self.packed = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=NamedSharding(mesh, P(None, axes or None)))

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        """For each row of `packed`, its number in the global batch, or -1 for padding."""
        microbatch, row = np.indices(self.packed.shape[:2])
        number = microbatch * self._real_rows + row
        return np.where((row < self._real_rows) & (number < self._batch_size), number, -1)

    def place(self, load: Callable[[np.ndarray], np.ndarray]) -> jax.Array:
        """Builds a batch from `load(row numbers)`, which is asked only for the rows of this process's devices."""
        shape = self.packed.shape
        sharding = self.packed.sharding
        return jax.make_array_from_callback(shape, sharding, lambda at: load(self.numbers[(at or ())[:2]]))
