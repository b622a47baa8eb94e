"""`scale_by_sharded_muon`: momentum and orthogonalisation, as an optax transformation that chains."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from workbench.arguments import check_dtype, check_flag, check_function
from workbench.devices.hardware import chip_of
from workbench.errors import WorkbenchError
from workbench.optim.distribute.leaves import (
    check_arrays,
    check_bucket_bytes,
    check_like_momentum,
    check_setting,
    check_state,
    describe,
    only_matrices,
    spread_shardings,
    target_device,
    with_matrices,
)
from workbench.optim.distribute.placement import place
from workbench.optim.distribute.plan import Leaf
from workbench.optim.muon.coefficients import STANDARD
from workbench.optim.muon.method import Method, read_settings
from workbench.optim.muon.owners import MuonPlan, orthogonalize_all
from workbench.sharding.rules import leaf_name


class MuonState(NamedTuple):
    """The step count, and momentum with the parameters' logical shapes and shardings."""

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates


class ShardedMuon(optax.GradientTransformationExtraArgs):
    """An optax transformation whose `plan(params)` also returns the `MuonPlan` that `update` executes."""

    plan: Callable[[Any], MuonPlan]


def _plan(
    tree: Any, dimension_numbers: Any, shardings: Any, method: Method, bucket_bytes: int | None
) -> tuple[MuonPlan, Any]:
    """Returns the plan for a tree of matrices, on the chip that they lie on, and their mesh."""
    axes = only_matrices(tree, dimension_numbers, "weight_dimension_numbers")
    for path, x in jax.tree.leaves_with_path(tree):
        if method.half and jnp.issubdtype(x.dtype, jnp.complexfloating):
            raise WorkbenchError(
                f"The leaf {leaf_name(path)!r} is complex, and {method.half} is not. Leave ns_dtype out."
            )
    if any(jnp.promote_types(x.dtype, jnp.float32) != jnp.float32 for x in jax.tree.leaves(tree)):
        method = dataclasses.replace(method, follows_chip=False)  # complex and float64 leaves keep their precision
    given = spread_shardings(tree, shardings)
    leaves, mesh = describe(tree, axes, given)
    device = target_device(tree, given)
    sizes = () if mesh is None else mesh.shape_tuple
    method = method.on(device.platform)
    buckets = place(leaves, sizes, method, chip_of(device.device_kind), bucket_bytes).buckets
    return MuonPlan(sizes, leaves, buckets, method), mesh


def _scale_parts(leaf: Leaf, update: jax.Array, scales: list[Any], direction: jax.Array | None) -> jax.Array:
    """Scales each fused matrix by itself and, given the `direction`, also by its dual norm."""
    along_output = [-1 if dim == leaf.output[0] else 1 for dim in range(update.ndim)]
    part = np.repeat(np.arange(len(scales)), leaf.splits).reshape(along_output) if leaf.splits else 0
    if direction is not None:
        scales = [scale * jnp.sum(direction.conj() * update * (part == i)) for i, scale in enumerate(scales)]
    return (update * sum(scale * (part == i) for i, scale in enumerate(scales))).astype(update.dtype)


def scale_by_sharded_muon(
    ns_coeffs: Any = STANDARD,
    ns_steps: Any = 5,
    beta: Any = 0.95,
    eps: Any = 1e-8,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    weight_dimension_numbers: Any = None,
    shardings: Any = None,
    ns_dtype: Any = None,
    ns_form: str = "auto",
    orthogonalize: Callable[[jax.Array], jax.Array] | None = None,
    bucket_bytes: int | None = None,
    scale: Callable[[int, int, jax.Array], Any] | None = None,
) -> ShardedMuon:
    """Replaces each matrix's gradient by its orthogonalised momentum, and shares that work over the whole mesh.

    It replaces `optax.contrib.scale_by_muon`, whose arguments it takes with the same meaning, and whose state its
    `update` also takes. The arguments below are new or take more.

    Args:
      ns_coeffs: Also a name: "standard", "dion" or "polar_express" (Amsel et al., arXiv:2505.16932).
      weight_dimension_numbers: Entries may also be `MatrixAxes`, which can split fused leaves.
      shardings: The parameters' `NamedSharding`s: a tree, a prefix of one, or a function of the
        parameters. Only Auto axes need it, since Explicit ones show in the arrays' types.
      ns_dtype: The type in which matrices are multiplied and sent: "float32", "float16" or "bfloat16". The default,
        None or "auto", is float16 on a GPU, where that is about as accurate as float32 products are, and float32
        elsewhere. It is also float32 under a higher `jax.default_matmul_precision`, and with `orthogonalize`.
      ns_form: "auto" takes the Gram form where it is cheaper and the chip's products are exact enough.
        "plain" never does.
      orthogonalize: Your own function from one `[reduction, output]` matrix to its update, in place of
        Newton–Schulz. It should commute with permutations of the rows and of the columns.
      bucket_bytes: How many bytes of matrices a device takes on at once, though never less than one matrix. It
        bounds temporary memory. The default is 4 MiB on CPU, and elsewhere a third of a device's share of the
        matrices, from 64 MiB to 1 GiB.
      scale: `scale(fan_in, fan_out, count)` returns a factor for each matrix's update, where `count` is the number
        of steps done. It is applied as the update is written, which saves a later stage's pass over memory.

    Returns:
      An optax transformation. Its `plan(params)` shows where each matrix goes.

    Example:
      >>> tx = optax.chain(wb.scale_by_sharded_muon(), optax.add_decayed_weights(0.1), optax.scale(-0.02))
    """
    method, values = read_settings(ns_coeffs, ns_steps, eps, preconditioning, ns_dtype, ns_form, orthogonalize)
    limit = check_bucket_bytes(bucket_bytes)
    check_setting("beta", beta, least=0, below=1)
    check_setting("eps", eps, least=0)
    check_flag("nesterov", nesterov)
    check_flag("adaptive", adaptive)
    check_function("scale", scale, optional=True)
    if mu_dtype is not None and not jnp.issubdtype(check_dtype("mu_dtype", mu_dtype), jnp.inexact):
        raise WorkbenchError(f"mu_dtype must be a floating type, not {mu_dtype!r}.")

    def scales_of(leaf: Leaf, count: jax.Array) -> list[Any]:
        """Returns the factor of each matrix that is fused in the leaf."""
        widths = leaf.splits or (leaf.size(leaf.output),)
        return [1.0 if scale is None else scale(leaf.size(leaf.reduction), width, count) for width in widths]

    def orthogonalized(tree: Any, count: jax.Array) -> Any:
        placement, mesh = _plan(tree, weight_dimension_numbers, shardings, method, limit)
        directions = [x for x in jax.tree.leaves(tree) if x.size]
        scales = [scales_of(leaf, count) for leaf in placement.leaves]
        scaled_later = [adaptive or len(each) > 1 for each in scales]
        factors = [1.0 if later else each[0] for each, later in zip(scales, scaled_later)]
        results = orthogonalize_all(placement, mesh, directions, factors, values)
        for i, leaf in enumerate(placement.leaves):
            if scaled_later[i]:
                results[i] = _scale_parts(leaf, results[i], scales[i], directions[i] if adaptive else None)
        return with_matrices(tree, results)

    def init(params: optax.Params) -> MuonState:
        check_arrays(params)
        return MuonState(jnp.zeros([], jnp.int32), optax.tree.zeros_like(params, dtype=mu_dtype))

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        check_state(state, "mu")
        check_arrays(updates)
        check_like_momentum(updates, state.mu)
        mu = optax.tree.update_moment(updates, state.mu, beta, 1)
        count = optax.safe_increment(state.count)
        # The weights that optax's bias corrections give the momentum and the gradient.
        now = 1 - beta**count
        ahead = 1 - beta ** optax.safe_increment(count)
        weights = (beta / ahead, (1 - beta) / now) if nesterov else (1 / now, 0.0)
        blend = jax.tree.map(lambda m, g: (weights[0] * m + weights[1] * g).astype(m.dtype), mu, updates)
        return orthogonalized(blend, state.count), state._replace(count=count, mu=optax.tree.cast(mu, mu_dtype))

    transformation = ShardedMuon(init, update)
    transformation.plan = lambda params: _plan(params, weight_dimension_numbers, shardings, method, limit)[0]
    return transformation
