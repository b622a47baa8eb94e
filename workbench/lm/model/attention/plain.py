"""Causal attention with all its scores at once. Shapes are noted as B batch, H heads and T time."""

import math

import jax
import jax.numpy as jnp

Array = jax.Array


def attend(query: Array, key: Array, value: Array, window: int | None, documents: Array | None = None) -> Array:
    _, heads, length, head_width = query.shape
    key, value = (jnp.repeat(y, heads // y.shape[1], axis=1) for y in (key, value))
    scores = jnp.matmul(query, key.mT, preferred_element_type=jnp.float32) / math.sqrt(head_width)  # [B, H, T, T]
    visible = jnp.tri(length, dtype=bool)
    if window is not None:
        visible &= ~jnp.tri(length, k=-window, dtype=bool)
    if documents is not None:
        visible &= documents[:, None, :, None] == documents[:, None, None, :]
    return jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)).astype(query.dtype) @ value
