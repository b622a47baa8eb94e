"""Causal attention, a block of queries against a block of keys at a time, as FlashAttention computes it.

Only pairs of blocks in which some query sees some key are visited. The backward pass computes each pair's scores again,
from the output and each query's log-sum-exp. Shapes are noted as B batch, G key heads, R query heads to each, T time,
K head size, and t a block of time.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

Array = jax.Array
RESIDUALS = "attention"  # the name under which a remat policy can save what the backward pass needs


def visible_pairs(length: int, block: int, window: int | None) -> np.ndarray:
    """Returns where each pair's queries and keys start. A block's own keys come first, so no row begins all masked."""
    queries, keys = np.tril_indices(-(-length // block))
    nearest = (queries - keys - 1) * block + 1  # the least distance from a key to a query
    pairs = np.stack([queries, keys], axis=1)[nearest < (window or length)]
    return (block * pairs[::-1]).astype(np.int32)


def count_pairs(length: int, block: int, window: int | None) -> int:
    """Returns how many `visible_pairs` there are, without listing them."""
    blocks = -(-length // block)
    diagonals = min(blocks, 1 + -(-((window or length) - 1) // block))
    return diagonals * blocks - diagonals * (diagonals - 1) // 2


class _Blocks(NamedTuple):
    """Reads and writes blocks of arrays whose last but one dimension is time."""

    size: int
    window: int | None

    def pairs(self, query: Array) -> Array:
        """Tied to the query, or JAX would compute every pair's mask once for all layers, and hold them."""
        pairs = jnp.asarray(visible_pairs(query.shape[-2], self.size, self.window))
        return lax.optimization_barrier((pairs, query))[0]

    def get(self, x: Array, start: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, start, self.size, axis=-2)

    def put(self, x: Array, start: Array, block: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(x, block, start, axis=-2)

    def add(self, x: Array, start: Array, block: Array) -> Array:
        return self.put(x, start, self.get(x, start) + block)

    def scores(self, query: Array, key: Array, documents: Array | None, pair: Array) -> Array:
        """Returns [B, G, R, t, t] for the blocks of queries and of keys that start at `pair`."""
        row, column = pair
        products = _product("bgrqk,bgsk->bgrqs", query, key) / math.sqrt(query.shape[-1])
        distance = row - column + jnp.arange(self.size)[:, None] - jnp.arange(self.size)
        visible = distance >= 0 if self.window is None else (distance >= 0) & (distance < self.window)
        if documents is not None:  # [B, 1, 1, T, 1]
            visible &= self.get(documents, row) == self.get(documents, column).mT
        return jnp.where(visible, products, -jnp.inf)


def _product(subscripts: str, left: Array, right: Array) -> Array:
    return jnp.einsum(subscripts, left.astype(right.dtype), right, preferred_element_type=jnp.float32)


def _forward(blocks: _Blocks, query: Array, key: Array, value: Array, documents: Array | None) -> tuple[Array, tuple]:
    def visit(carry: tuple[Array, ...], pair: Array) -> tuple[tuple[Array, ...], None]:
        row, column = pair
        old_mixed, old_top, old_total = (blocks.get(x, row) for x in carry)
        scores = blocks.scores(blocks.get(query, row), blocks.get(key, column), documents, pair)
        top = jnp.maximum(old_top, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - top)
        fade = jnp.exp(old_top - top)
        mixed = fade * old_mixed + _product("bgrqs,bgsk->bgrqk", weights, blocks.get(value, column))
        total = fade * old_total + weights.sum(-1, keepdims=True)
        return tuple(blocks.put(x, row, new) for x, new in zip(carry, (mixed, top, total))), None

    nothing = jnp.zeros_like(query, jnp.float32)
    start: tuple[Array, ...] = (nothing, nothing[..., :1] - jnp.inf, nothing[..., :1])
    (mixed, top, total), _ = lax.scan(visit, start, blocks.pairs(query))
    output = checkpoint_name((mixed / total).astype(query.dtype), RESIDUALS)
    log_total = checkpoint_name(top + jnp.log(total), RESIDUALS)
    return output, (query, key, value, documents, output, log_total)


def _backward(blocks: _Blocks, saved: tuple, output_grad: Array) -> tuple[Array | None, ...]:
    query, key, value, documents, output, log_total = saved
    mean_grad = jnp.sum(output_grad.astype(jnp.float32) * output, -1, keepdims=True)  # of the weights, by the weights

    def visit(grads: tuple[Array, ...], pair: Array) -> tuple[tuple[Array, ...], None]:
        row, column = pair
        queries, outputs_grad = blocks.get(query, row), blocks.get(output_grad, row)
        keys, values = blocks.get(key, column), blocks.get(value, column)
        weights = jnp.exp(blocks.scores(queries, keys, documents, pair) - blocks.get(log_total, row))
        weights_grad = _product("bgrqk,bgsk->bgrqs", outputs_grad, values)
        products_grad = weights * (weights_grad - blocks.get(mean_grad, row)) / math.sqrt(query.shape[-1])
        query_grad = blocks.add(grads[0], row, _product("bgrqs,bgsk->bgrqk", products_grad, keys))
        key_grad = blocks.add(grads[1], column, _product("bgrqs,bgrqk->bgsk", products_grad, queries))
        value_grad = blocks.add(grads[2], column, _product("bgrqs,bgrqk->bgsk", weights, outputs_grad))
        return (query_grad, key_grad, value_grad), None

    start = tuple(jnp.zeros_like(x, jnp.float32) for x in (query, key, value))
    grads, _ = lax.scan(visit, start, blocks.pairs(query))
    return *(grad.astype(query.dtype) for grad in grads), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(blocks: _Blocks, query: Array, key: Array, value: Array, documents: Array | None) -> Array:
    return _forward(blocks, query, key, value, documents)[0]


_attend.defvjp(_forward, _backward)


def attend(
    query: Array, key: Array, value: Array, window: int | None, documents: Array | None = None, *, block: int
) -> Array:
    """Returns [B, H, T, K] for a query [B, H, T, K], a key and value [B, G, T, K] and documents [B, T]."""
    rows, heads, length, width = query.shape
    padding = ((0, 0), (0, 0), (0, -length % block), (0, 0))  # at the end, where no real query sees it
    query, key, value = (jnp.pad(x, padding) for x in (query, key, value))
    grouped = query.reshape(rows, key.shape[1], -1, *query.shape[2:])
    if documents is not None:
        documents = jnp.pad(documents[:, None, :, None], padding)[:, None]
    output = _attend(_Blocks(block, window), grouped, key, value, documents)
    return output.reshape(rows, heads, -1, width)[:, :, :length]
