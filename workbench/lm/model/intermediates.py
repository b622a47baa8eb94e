"""What a model sows during a step, and how the microbatches' values become one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util


class Maximum(nnx.Intermediate):
    """An intermediate of which a step keeps the largest value over its microbatches, and not the mean.

    Example:
      >>> self.largest_logit = wb.Maximum(logits.max())
    """


class Sown(NamedTuple):
    """One call's intermediates, as nested dicts."""

    means: dict[str, Any]
    maxima: dict[str, Any]


def sown_by(model: nnx.Module) -> Sown:
    """`nnx.capture` would add a variable to every module, which breaks a model's own `nnx.split` and `StateAxes`."""
    maxima, means = nnx.state(model, Maximum, nnx.Intermediate)
    return Sown(nnx.to_pure_dict(means), nnx.to_pure_dict(maxima))


def over_microbatches(stacked: Sown, weights: jax.Array) -> dict[str, Any]:
    """Returns one nested dict. `weights` has each microbatch's share of the scored tokens."""
    means = jax.tree.map(lambda each: jnp.tensordot(weights, each, 1, precision="highest"), stacked.means)
    maxima = jax.tree.map(lambda each: each.max(0), stacked.maxima)
    return traverse_util.unflatten_dict(traverse_util.flatten_dict(means) | traverse_util.flatten_dict(maxima))
