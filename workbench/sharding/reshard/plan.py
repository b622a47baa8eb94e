"""`plan_reshard`: the steps from one spec to another, which can be run and set beside XLA's."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from workbench.arguments import check_dtype, check_shape
from workbench.errors import WorkbenchError
from workbench.sharding.layout import ArrayLayout
from workbench.sharding.mesh import AnyMesh, as_mesh
from workbench.sharding.mesh_sizes import Sizes
from workbench.sharding.reshard import apply, xla_reshard
from workbench.sharding.reshard.steps import Moves, find_moves
from workbench.sharding.specs import check_spec

MAX_DEVICES = 4096
MAX_BYTES = 2**63  # they are counted in int64


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ReshardPlan(Moves):
    """The steps from one layout to another, with their bytes. Devices are numbered by their position in the mesh.

    Attributes:
      steps: The slices and collectives, in order.
      transfers: The bytes that each device sends to each other one.
      bytes, minimum_bytes: What the busiest device receives, and the least that any method could achieve.
      peak_bytes: The most memory that a device needs on the way.
    """

    def apply(self, x: jax.Array) -> jax.Array:
        """Executes the steps on `x`, which has the source layout. It works under `jit`, `vmap` and `grad`."""
        return apply.apply(self, x)

    def xla(self) -> xla_reshard.XlaReshard:
        """Returns what XLA's own reshard does. It is compiled in another process, since it can abort."""
        return xla_reshard.ask(self.source, self.target, self.mesh)


def plan_reshard(
    shape: Sequence[int], source_spec: Any, target_spec: Any, mesh: AnyMesh | Sizes, dtype: Any = "float32"
) -> ReshardPlan:
    """Plans the move of an array from one spec to another, from shapes alone.

    No device receives more than `minimum_bytes`, and no step's result is larger than the larger of the
    source and target shards.

    Args:
      shape: The whole array's shape.
      source_spec: Its `PartitionSpec` now.
      target_spec: The one that it should have.
      mesh: A mesh with Explicit or Auto axes, or sizes.
      dtype: Its element type.

    Returns:
      A plan, with `steps`, `bytes`, `transfers`, `apply(x)` and `xla()`.
    """
    resolved = as_mesh(mesh)
    shape = check_shape("The shape", shape, least=1)
    dtype = check_dtype("dtype", dtype)
    if resolved.size > MAX_DEVICES:
        raise WorkbenchError(f"A plan can span {MAX_DEVICES} devices, and this mesh has {resolved.size}.")
    if math.prod(shape) * jnp.dtype(dtype).itemsize >= MAX_BYTES:
        raise WorkbenchError(f"A plan can move less than 2**63 bytes, and {dtype} of shape {shape} has more.")
    sizes = dict(resolved.shape)
    source, target = (
        ArrayLayout("", shape, dtype, check_spec(spec, shape, sizes, role), sizes)
        for spec, role in ((source_spec, "source"), (target_spec, "target"))
    )
    return ReshardPlan(**vars(find_moves(resolved, source, target)))
