"""`sharded_muon`: the whole optimizer, with Muon for matrices and AdamW for the rest."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import optax

from workbench.arguments import wrong_type
from workbench.errors import WorkbenchError
from workbench.optim.distribute.leaves import check_arrays, check_setting, check_state, matrix_axes, spread_shardings
from workbench.optim.muon.coefficients import STANDARD
from workbench.optim.muon.owners import MuonPlan
from workbench.optim.muon.transform import ShardedMuon, scale_by_sharded_muon
from workbench.sharding.rules import leaf_name


def _at(value: Any, count: Any) -> Any:
    return value(count) if callable(value) else value


def _like(tree: Any, entries: list[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), entries)


def _taking_optax_state(chain: optax.GradientTransformation) -> optax.GradientTransformation:
    """Lets `chain` also advance the state of optax's four stages. Past the momentum, both hold only step counts."""

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        momentum, *counters = state
        if not isinstance(momentum, optax.contrib.MuonState):
            return chain.update(updates, state, params)
        own_counters = jax.tree.map(lambda _: momentum.count, jax.eval_shape(chain.init, updates)[1:])
        updates, advanced = chain.update(updates, (momentum, *own_counters), params)
        return updates, (advanced[0], *jax.tree.map(optax.safe_increment, counters))

    return optax.GradientTransformation(chain.init, update)


def sharded_muon(
    learning_rate: optax.ScalarOrSchedule,
    ns_coeffs: Any = STANDARD,
    ns_steps: Any = 5,
    beta: Any = 0.95,
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
    weight_decay_mask: Any = None,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: Any = 0.9,
    adam_b2: Any = 0.999,
    adam_eps_root: Any = 0.0,
    adam_weight_decay: Any = 0.0,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: Any = None,
    shardings: Any = None,
    ns_dtype: Any = None,
    orthogonalize: Callable[[jax.Array], jax.Array] | None = None,
    bucket_bytes: int | None = None,
    ns_form: str = "auto",
) -> ShardedMuon:
    """Muon that orthogonalises each matrix once, on one device, and shares that work over the whole mesh.

    It replaces `optax.contrib.muon`, whose arguments it takes with the same meaning. Its `update` also takes that
    optimizer's state, and returns the same structure, so a run can switch either way at any step. See Jordan et
    al., "Muon: An optimizer for hidden layers in neural networks", 2024.

    Args:
      ns_coeffs: Also "polar_express" (Amsel et al., arXiv:2505.16932).
      muon_weight_dimension_numbers: Entries may also be `MatrixAxes`, which can split fused leaves.
      shardings, ns_dtype, orthogonalize, bucket_bytes, ns_form: As in `scale_by_sharded_muon`.

    Returns:
      An optax transformation. Its `plan(params)` shows where each matrix goes, and which leaves go to AdamW.

    Example:
      >>> tx = wb.sharded_muon(0.02, muon_weight_dimension_numbers={"up": wb.MatrixAxes(1, 2), "norm": None})
      >>> updates, state = jax.jit(tx.update)(grads, tx.init(params), params)
    """

    def rate_and_shape(fan_in: int, fan_out: int, count: jax.Array) -> Any:
        """optax's scaling by shape and by the learning rate, in one factor."""
        if consistent_rms is None:
            return -_at(learning_rate, count) * math.sqrt(max(1, fan_out / fan_in))
        return -_at(learning_rate, count) * (math.sqrt(max(fan_in, fan_out)) * consistent_rms)

    def decay(count: jax.Array) -> Any:
        return -_at(learning_rate, count) * _at(weight_decay, count)

    orthogonalized_momentum = functools.partial(
        scale_by_sharded_muon, ns_coeffs, ns_steps, beta, eps, mu_dtype,
        nesterov=nesterov, adaptive=adaptive, preconditioning=preconditioning, ns_dtype=ns_dtype, ns_form=ns_form,
        orthogonalize=orthogonalize, bucket_bytes=bucket_bytes, scale=rate_and_shape,
    )  # fmt: skip
    orthogonalized_momentum()  # so that a bad argument is refused here, and not at the first step
    adam_rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    check_setting("learning_rate", learning_rate, schedule=True)
    check_setting("weight_decay", weight_decay, schedule=True)
    check_setting("adam_learning_rate", adam_rate, schedule=True)
    check_setting("adam_weight_decay", adam_weight_decay, schedule=True)
    check_setting("adam_b1", adam_b1, least=0, below=1)
    check_setting("adam_b2", adam_b2, least=0, below=1)
    check_setting("adam_eps_root", adam_eps_root, least=0)
    if consistent_rms is not None:
        check_setting("consistent_rms", consistent_rms, least=0)
    if any(isinstance(leaf, str) for leaf in jax.tree.leaves(weight_decay_mask)):
        raise wrong_type(
            "weight_decay_mask", "a tree of truth values, or a function that returns one", weight_decay_mask
        )
    never_decays = isinstance(weight_decay, int | float) and weight_decay == 0
    decays = [] if never_decays else [optax.add_decayed_weights(decay, weight_decay_mask)]
    adam = optax.adamw(adam_rate, adam_b1, adam_b2, eps, adam_eps_root, mu_dtype, adam_weight_decay, nesterov=nesterov)

    def muon_for(tree: Any) -> tuple[ShardedMuon, list[Any]]:
        """Returns Muon's first stage and each leaf's matrix axes. The user's functions see the whole of `tree`."""
        axes = matrix_axes(tree, muon_weight_dimension_numbers)
        given = _like(tree, spread_shardings(tree, shardings))
        return orthogonalized_momentum(weight_dimension_numbers=_like(tree, axes), shardings=given), axes

    def partition(tree: Any) -> optax.GradientTransformationExtraArgs:
        muon, axes = muon_for(tree)
        labels = ["adam" if leaf_axes is None else "muon" for leaf_axes in axes]
        branches = {"muon": _taking_optax_state(optax.chain(muon, *decays)), "adam": adam}
        return optax.partition(branches, functools.partial(_like, entries=labels))

    def init(params: optax.Params) -> optax.OptState:
        check_arrays(params)
        stacked = [leaf_name(path) for path, x in jax.tree.leaves_with_path(params) if x.ndim > 2]
        if stacked and muon_weight_dimension_numbers is None:
            warnings.warn(
                f"Muon takes only 2-D leaves by default, so AdamW gets {', '.join(stacked[:5])}"
                f"{' and more' * (len(stacked) > 5)}. Name their matrix axes in muon_weight_dimension_numbers.",
                stacklevel=2,
            )
        return partition(params).init(params)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, optax.OptState]:
        check_state(state, "inner_states")
        if params is None:
            raise WorkbenchError("AdamW and weight decay need the parameters. Call tx.update(grads, state, params).")
        return partition(updates).update(updates, state, params, **extra)

    def plan(params: Any) -> MuonPlan:
        muon, axes = muon_for(params)
        matrices, to_adam = [], []
        for (path, x), leaf_axes in zip(jax.tree.leaves_with_path(params), axes):
            matrices.append(optax.MaskedNode() if leaf_axes is None else x)
            if leaf_axes is None:
                by_default = muon_weight_dimension_numbers is None
                reason = f"it is {x.ndim}-D, and the default rule takes 2-D" if by_default else "it has no matrix axes"
                to_adam.append((leaf_name(path), reason))
        return dataclasses.replace(muon.plan(_like(params, matrices)), adam=tuple(to_adam))

    transformation = ShardedMuon(init, update)
    transformation.plan = plan
    return transformation
