"""What Muon does on a device with the matrices that have reached it. Empty slots cost no time."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from workbench.arguments import is_array, wrong_type
from workbench.errors import WorkbenchError
from workbench.optim.distribute.execute import BucketGroup, leaf_specs, on_each_device, run_on_device
from workbench.optim.distribute.plan import Bucket, MatrixPlan
from workbench.optim.distribute.work import Pool
from workbench.optim.muon.iteration import orthogonalize
from workbench.optim.muon.method import Method, Values

Array = jax.Array


@dataclasses.dataclass(frozen=True, repr=False)
class MuonPlan(MatrixPlan):
    """Where each Muon matrix is orthogonalised, and which leaves go to AdamW instead, with the reason."""

    method: Method

    def __repr__(self) -> str:
        return f"MuonPlan({len(self.leaves)} Muon leaves in {len(self.buckets)} buckets, {len(self.adam)} AdamW leaves)"


@functools.partial(jax.jit, static_argnames=("pool", "method"))  # traced once for all of a pool's buckets
def _whole_matrix(x: Array, pool: Pool, method: Method, values: Values) -> Array:
    """Orthogonalises one matrix, or each of those that are fused in it."""

    def one(part: Array) -> Array:
        if method.custom:
            result = method.custom(part)
            if not is_array(result):
                raise wrong_type("What `orthogonalize` returns", "a matrix", result)
            if result.shape != part.shape:
                raise WorkbenchError(
                    f"`orthogonalize` turned a {part.shape} matrix into {result.shape}. Keep the shape."
                )
            return result
        if part.shape[0] > part.shape[1]:
            return orthogonalize(part.T, method, values).T
        return orthogonalize(part, method, values)

    parts = jnp.split(x, list(itertools.accumulate(pool.splits[:-1])), axis=1)
    return jnp.concatenate([one(part).astype(x.dtype) for part in parts], axis=1)


def _on_slices(x: Array, bucket: Bucket, plan: MuonPlan, values: Values) -> Array:
    return orthogonalize(x, plan.method, values, bucket.pool.team).astype(x.dtype)


def _one_at_a_time(stack: Array, bucket: Bucket, plan: MuonPlan, values: Values) -> Array:
    """For a CPU, which is fastest on a single matrix that stays in its cache."""
    if bucket.strategy == "sharded":
        return _on_slices(stack, bucket, plan, values)
    work = functools.partial(_whole_matrix, pool=bucket.pool, method=plan.method, values=values)
    owned = None if bucket.even else jnp.asarray(bucket.owners)[lax.axis_index(bucket.pool.team)]

    def step(index: Array, stack: Array) -> Array:
        matrix = lax.dynamic_index_in_dim(stack, index, keepdims=False)
        result = work(matrix) if owned is None else lax.cond(index < owned, work, lambda x: x, matrix)
        return lax.dynamic_update_index_in_dim(stack, result, index, 0)

    return lax.fori_loop(0, len(stack), step, stack)


def _in_batches(stacks: list[Array], buckets: Sequence[Bucket], plan: MuonPlan, values: Values) -> list[Array]:
    """For an accelerator, which wants large products. One bucket's empty slots are computed too.

    That costs no time, since all devices wait for the fullest. Of two buckets, each mix of counts gets a branch.
    """

    def first(count: int, stack: Array, bucket: Bucket) -> Array:
        if bucket.strategy == "sharded":
            return _on_slices(stack, bucket, plan, values)
        work = jax.vmap(functools.partial(_whole_matrix, pool=bucket.pool, method=plan.method, values=values))
        return jnp.concatenate([work(stack[:count]), stack[count:]]) if count else stack

    def branch(counts: Sequence[int], stacks: list[Array]) -> list[Array]:
        return list(map(first, counts, stacks, buckets))

    counts = np.stack([plan.matrices(bucket) // bucket.rounds for bucket in buckets], axis=1)  # [device, bucket]
    if len(buckets) == 1:
        return branch([counts.max()], stacks)
    mixes, mix_of_device = np.unique(counts, axis=0, return_inverse=True)
    branches = [functools.partial(branch, mix) for mix in mixes.tolist()]
    if len(branches) == 1:
        return branches[0](stacks)
    return lax.switch(jnp.asarray(mix_of_device)[lax.axis_index(tuple(plan.sizes))], branches, stacks)


@functools.partial(jax.jit, static_argnums=(0, 1))
def orthogonalize_all(
    plan: MuonPlan, mesh: Any, directions: list[Array], factors: list[Any], values: Values
) -> list[Array]:
    """Orthogonalises the matrices of each of the plan's leaves, and multiplies them by the leaf's factor."""

    def on_device(blocks: list[Array], factors: list[Any], values: Values) -> list[Array]:
        def worker(wave: BucketGroup, operands: list[list[Array]], *_: Any) -> tuple[list[Array], None]:
            stacks = [stack for (stack,) in operands]
            if plan.method.platform == "cpu":
                return [_one_at_a_time(stack, bucket, plan, values) for stack, bucket in zip(stacks, wave)], None
            return _in_batches(stacks, wave, plan, values), None

        return run_on_device(plan, worker, blocks, factors)[0]

    specs = leaf_specs(plan)
    return on_each_device(on_device, mesh, (specs, P(), P()), specs)(directions, factors, values)
