"""Small steps with no sharding. Each function returns a step and its arguments, with real arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import workbench as wb

OPTIMIZER = optax.sgd(0.1, momentum=0.9)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("float32") / shape[-2] ** 0.5


def descending(loss, params):
    def step(batch, state):
        value, grads = jax.value_and_grad(loss)(state["params"], batch)
        updates, moments = OPTIMIZER.update(grads, state["moments"])
        return value, {"params": optax.apply_updates(state["params"], updates), "moments": moments}

    return step, {"params": params, "moments": OPTIMIZER.init(params)}


def dense(x, w):
    return x @ w


def transformer(rows=24, width=48):
    @jax.checkpoint
    def block(h, w):
        q, k, v = (jnp.einsum("btd,dhs->bths", h, w[name]) for name in "qkv")
        h = h + jnp.einsum("bths,hsd->btd", jax.nn.dot_product_attention(q, k, v, is_causal=True), w["o"])
        return h + dense(jax.nn.gelu(dense(h, w["up"])), w["down"]), None

    def loss(params, tokens):
        h = jax.lax.scan(block, params["table"][tokens[:, :-1]], params["blocks"])[0]
        return optax.softmax_cross_entropy_with_integer_labels(h @ params["table"].T, tokens[:, 1:]).mean()

    blocks = {name: normal(seed, 2, width, 4, 8) / 4 for seed, name in enumerate("qkv")}
    blocks |= {"o": normal(3, 2, 4, 8, width), "up": normal(4, 2, width, 96), "down": normal(5, 2, 96, width)}
    step, state = descending(loss, {"table": normal(6, 64, width), "blocks": blocks})
    return step, np.random.default_rng(0).integers(64, size=(rows, 9), dtype="int32"), state


def microbatches():
    """Its batch is the second dimension of its input, and is folded for a loop."""

    def loss(params, x):
        def one(rows):
            for w in params:
                rows = rows @ w
            return jnp.tanh(rows).var()

        return jax.lax.map(one, x.T.reshape(2, -1, 32)).mean()

    step, state = descending(loss, [normal(seed, 32, 32) for seed in range(3)])
    return step, normal(9, 32, 96), state


def task(config, mesh):
    step, tokens, state = transformer()

    def task_step(state, tokens, key):
        loss, state = step(tokens, state)
        return state, {"loss": loss}

    return wb.Task(lambda key: state, task_step, lambda step: np.roll(tokens, step), shardings="auto")
