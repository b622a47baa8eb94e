"""Scans over layers so that their collectives hide behind their arithmetic.

While one layer computes, the next one's weights are gathered. In the backward pass, the last one's gradients are also
reduced. XLA overlaps only within one pass of a loop, so both travel in the loop's state, and since JAX would save
that state for every layer, the backward pass is written out here.
"""

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Array = jax.Array
Layer = Callable[[Any, Any, Any, Any], Any]  # of x, the fetched weights, the layer's other arrays, and the shared
Fetch = Callable[[Any], Any]  # gathers one layer's shards. It is linear, and its transpose reduces their gradients


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to put a layer's backward function together again.

    Attributes:
      sources: For each of its leaves, its position among the layer's inputs other than x, or None if it was saved.
    """

    structure: Any
    sources: tuple[int | None, ...]


def without_inputs(backward: Any, inputs: Any) -> tuple[Recipe, list[Array]]:
    residuals, structure = jax.tree.flatten(backward)
    positions = {id(leaf): position for position, leaf in enumerate(jax.tree.leaves(inputs))}
    sources = tuple(positions.get(id(residual)) for residual in residuals)
    return Recipe(structure, sources), [residual for residual, source in zip(residuals, sources) if source is None]


def with_inputs(recipe: Recipe, saved: list[Array], inputs: Any) -> Any:
    given, remaining = jax.tree.leaves(inputs), iter(saved)
    return jax.tree.unflatten(recipe.structure, [next(remaining) if at is None else given[at] for at in recipe.sources])


def without_float0(grads: Any) -> Any:
    """Puts None for the gradients of integers, which no loop can carry."""
    return jax.tree.map(lambda grad: None if grad.dtype == jax.dtypes.float0 else grad, grads)


def _slice(stacked: Any, number: Any) -> Any:
    return jax.tree.map(lambda stack: lax.dynamic_index_in_dim(stack, number, keepdims=False), stacked)


def _count(shards: Any) -> int:
    return len(jax.tree.leaves(shards)[0])


def _forward(layer: Layer, fetch: Fetch, x: Array, shards: Any, own: Any, shared: Any) -> tuple[Array, tuple]:
    """The last pass fetches its own weights again, and the backward pass begins with those."""
    last = _count(shards) - 1

    def one_layer(carry: tuple[Array, Any], numbered: tuple[Array, Any]) -> tuple[tuple[Array, Any], Any]:
        x, weights = carry
        number, arrays = numbered
        coming = fetch(_slice(shards, jnp.minimum(number + 1, last)))
        x, backward = jax.vjp(lambda x, weights, arrays: layer(x, weights, arrays, shared), x, weights, arrays)
        return (x, coming), without_inputs(backward, (weights, arrays, shared))

    (x, weights), saved = lax.scan(one_layer, (x, fetch(_slice(shards, 0))), (jnp.arange(last + 1), own))
    return x, (saved, weights, shards, own, shared)


def _backward(fetch: Fetch, residuals: tuple, x_grad: Array) -> tuple:
    """The first pass reduces zeros, into the place that the second then fills."""
    saved, last_weights, shards, own, shared = residuals
    last = _count(shards) - 1
    _, reduce = jax.vjp(fetch, _slice(shards, 0))

    def store(grads: Any, unreduced: Any, number: Any) -> Any:
        update = functools.partial(lax.dynamic_update_index_in_dim, index=number, axis=0)
        return jax.tree.map(update, grads, reduce(unreduced)[0])

    def one_layer(carry: tuple, numbered: tuple[Array, Any, Any]) -> tuple[tuple, Any]:
        x_grad, weights, leaving, grads = carry
        number, arrays, (recipe, kept) = numbered
        coming = fetch(_slice(shards, jnp.maximum(number - 1, 0)))
        grads = store(grads, leaving, jnp.minimum(number + 1, last))
        x_grad, unreduced, arrays_grad = with_inputs(recipe, kept, (weights, arrays, shared))(x_grad)
        return (x_grad, coming, unreduced, grads), without_float0(arrays_grad)

    start = (x_grad, last_weights, *jax.tree.map(jnp.zeros_like, (last_weights, shards)))
    (x_grad, _, leaving, grads), own_grads = lax.scan(
        one_layer, start, (jnp.arange(last + 1), own, saved), reverse=True
    )
    return x_grad, store(grads, leaving, 0), own_grads, None


def scan_ahead(layer: Layer, fetch: Fetch, x: Any, shards: Any, own: Any, shared: Any) -> Any:
    """Applies `layer` once for each entry of the stacks in `shards` and `own`. `shared` gets no gradient."""
    tracing = contextvars.copy_context()  # JAX may trace the two passes later, outside the run's rules

    def forward(*arguments: Any) -> tuple[Array, tuple]:
        return tracing.copy().run(_forward, layer, fetch, *arguments)

    run = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    run.defvjp(forward, lambda residuals, x_grad: tracing.copy().run(_backward, fetch, residuals, x_grad))
    return run(x, shards, own, shared)
