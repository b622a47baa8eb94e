"""Routing: which experts each token chooses, and how evenly they are used.

Capacity and balance are counted within fixed rows, never within a device, so that the losses do not depend on the
mesh. Shapes are noted as B rows, T time, N folded tokens, D width, L layers, E experts and k choices.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from workbench.lm.model.config import ModelConfig
from workbench.lm.model.experts.dispatch import Dispatch, consult, room_for
from workbench.lm.model.experts.grouped import find_grouped
from workbench.lm.model.folding import TOKENS, fold, unfold
from workbench.lm.model.weights import copies_of, copies_spec, project, token_ways
from workbench.sharding.rules import active_device, active_mesh, active_spec, constrain, per_device
from workbench.sharding.specs import axes_of, axes_size

Array = jax.Array

AXES = {
    "router": ("embed", None),
    "expert_gate": ("expert", "embed", "mlp"),
    "expert_up": ("expert", "embed", "mlp"),
    "expert_down": ("expert", "mlp", "embed"),
}


class Usage(NamedTuple):
    """Sums over each row's counted tokens, and over the layers so far.

    Attributes:
      choices: [B, L, E], how often each expert was chosen.
      imbalance: [B], the balance loss of Switch Transformers (Fedus et al., 2021): 1 for a token at an even load.
      dropped: [B], the choices that found their expert full.
      chances: [B, E], each expert's probability. Only `model.balance_rows` needs it.
    """

    choices: Array
    imbalance: Array
    dropped: Array
    chances: Array | None = None

    @classmethod
    def none(cls, config: ModelConfig, rows: int) -> "Usage":
        shapes = [(rows, config.layers, config.experts or 0), (rows,), (rows,)]
        shapes += [(rows, config.experts or 0)] * bool(config.balance_rows)
        return cls(*(constrain(jnp.zeros(shape, jnp.float32), "batch") for shape in shapes))


def route(config: ModelConfig, h: Array, router: Any) -> tuple[Array, Array, Array]:
    """Returns each expert's probability [N, E], and each token's choices [N, k] with their gates [N, k]."""
    chances = constrain(jax.nn.softmax(project(h.astype(jnp.float32), router, AXES["router"])), TOKENS, None)
    by_token = active_spec(chances.shape, TOKENS, None)
    best = per_device(lambda own: lax.top_k(own, config.top_k)[1], by_token, by_token)  # XLA would gather all tokens
    choices = best(lax.stop_gradient(chances))
    gates = (jax.nn.one_hot(choices, chances.shape[1], dtype=chances.dtype) * chances[:, None]).sum(-1)
    return chances, choices, gates / gates.sum(-1, keepdims=True) if config.normalize_top_k else gates


def blend(config: ModelConfig, h: Array, choices: Array, gates: Array, w: dict[str, Any]) -> Array:
    """Returns the weighted answers [N, D] of the chosen experts. A choice past the last expert adds nothing."""
    names = ("expert_gate", "expert_up", "expert_down")
    weights = tuple(copies_of(w[name], h.dtype.name, AXES[name], len(h)).each for name in names)
    specs = tuple(copies_spec(weight.shape[1:], AXES[name], len(h)) for name, weight in zip(names, weights))
    mesh = active_mesh()
    sizes = dict(mesh.shape) if mesh else {}
    expert_axes, _, mlp_axes = map(axes_of, specs[0][1:]) if mesh else ((), (), ())
    ways = axes_size(sizes, expert_axes)
    rows = ways * room_for(choices.size // token_ways(len(h)), ways)
    sides = rows, config.width, config.hidden_width // axes_size(sizes, mlp_axes)
    dispatch = Dispatch(expert_axes, ways, weights[0].shape[1] // ways, find_grouped(active_device(), sides, h.dtype))

    def on_device(h: Array, gates: Array, choices: Array, weights: tuple[Array, ...]) -> Array:
        """Where the tensor axis splits an expert, the result is one term of a sum."""
        gate, up, down = (copies[0] for copies in weights)
        return consult(dispatch, h, gates, choices, (gate, up, down))[None]

    by_token = active_spec(h.shape[:1], TOKENS)
    in_specs = by_token, by_token, by_token, specs
    return per_device(on_device, in_specs, P(mlp_axes or None, *by_token), check_vma=False)(
        h, gates, choices, weights
    ).sum(0)


def _has_room(config: ModelConfig, picks: Array) -> Array:
    """Returns [B, T, k] for picks [B, T, k, E]. Earlier tokens go first, so that none depends on a later one."""
    assert config.capacity and config.experts
    slots = math.ceil(config.capacity * config.top_k * picks.shape[1] / config.experts)
    taken = jnp.cumsum(picks.sum(2), axis=1)
    return (picks * taken[:, :, None]).sum(-1) <= slots


def mix(config: ModelConfig, h: Array, w: dict[str, Any], counted: tuple[Array, Array], usage: Usage) -> tuple:
    """Returns the experts' answers [N, D] to h, and `usage` with this layer's added.

    `counted` says which tokens [B, T] count, and which rows [B] are there at all. Padding goes to no expert.
    """
    assert config.experts
    scored, is_there = counted
    length = scored.shape[1]
    chances, choices, gates = route(config, h, w["router"])
    is_layer = w["is_layer"].any()  # a pipeline may have slots without one
    weight = (scored & is_layer).astype(jnp.float32)
    picks = jax.nn.one_hot(unfold(choices, length, None), config.experts, dtype=jnp.float32)
    has_room = _has_room(config, picks) if config.capacity else jnp.ones(picks.shape[:3], bool)
    is_sent = fold(has_room & is_there[:, None, None] & is_layer, None)
    answers = blend(config, h, jnp.where(is_sent, choices, config.experts), gates, w)

    chosen = (picks.sum(2) * weight[..., None]).sum(1)
    shares = chosen / jnp.maximum(chosen.sum(-1, keepdims=True), 1)
    likelihood = (unfold(chances, length, None) * weight[..., None]).sum(1, jnp.float32)
    own = Usage(
        choices=chosen[:, None] * w["is_layer"][:, None],
        imbalance=config.experts * (shares * likelihood).sum(-1),
        dropped=(~has_room * weight[..., None]).sum((1, 2)),
        chances=likelihood if config.balance_rows else None,
    )
    return answers, jax.tree.map(lambda before, more: constrain(before + more, "batch"), usage, own)


def counted_tokens(config: ModelConfig, scored: Array) -> Array:
    """Returns which tokens [B, T] count towards the load: the scored ones, or for `transformers` all but padding."""
    places = jnp.arange(1, scored.shape[1] + 1)
    return places <= (places * scored).max(1, keepdims=True) if config.balance_rows else scored


def _pooled_imbalance(config: ModelConfig, usage: Usage, counted: Array) -> Array:
    """Returns for each row [B] the loss of its group of `balance_rows` rows. It is `top_k` at an even load."""
    assert config.balance_rows and config.experts and usage.chances is not None
    groups = (jnp.cumsum(counted.any(1)) - 1) // config.balance_rows  # rows of padding add nothing to theirs
    members = jax.nn.one_hot(groups, -(-len(groups) // config.balance_rows))
    tokens = jnp.maximum(members.T @ counted.sum(1, jnp.float32), 1)[:, None] * config.layers
    shares, chances = (members.T @ sums / tokens for sums in (usage.choices.sum(1), usage.chances))
    return members @ (config.experts * (shares * chances).sum(-1))


def summarize(config: ModelConfig, usage: Usage, scored: Array) -> tuple[Array, dict[str, Array]]:
    """Returns each token's balance loss [B, T], and means over the counted tokens to sow."""
    counted = counted_tokens(config, scored)
    tokens = jnp.maximum(counted.sum(), 1)
    by_row = usage.imbalance / config.layers / jnp.maximum(scored.sum(1), 1)
    if config.balance_rows:
        by_row = _pooled_imbalance(config, usage, counted)
    means = {
        "expert_load": usage.choices.sum(0) / tokens / config.top_k,
        "balance_loss": (by_row * scored.sum(1)).sum() / jnp.maximum(scored.sum(), 1),
        "dropped_share": usage.dropped.sum() / tokens / config.layers / config.top_k,
    }
    return jnp.broadcast_to(config.balance * by_row[:, None], scored.shape), lax.stop_gradient(means)


def load_metrics(intermediates: dict[str, Any]) -> dict[str, Array]:
    """Returns a run's columns. An expert's load is its share of the choices, averaged over the layers."""
    load = intermediates["expert_load"]
    each = {f"expert_load_{expert}": share for expert, share in enumerate(load.mean(0))}
    return {name: intermediates[name] for name in ("balance_loss", "dropped_share")} | {"max_load": load.max()} | each
