"""Sharded programs that give wrong numbers, each with a sound twin. A comment marks the line to be named.

Each takes whether it `is_wrong`, and a function that narrows an array to the dtype that it computes in. A
docstring names the public report that a mistake is modelled on.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

ROWS = P("x")


def mapped(fn, in_specs, out_specs, check_vma=False):
    return jax.shard_map(fn, in_specs=in_specs, out_specs=out_specs, check_vma=check_vma)


def loss_of(w, x, narrow):
    return jnp.square(jnp.tanh(narrow(x) @ narrow(w)).astype("float32") - 1).mean()  # either gradient


def missing_psum(is_wrong, narrow):
    def layers(w, x):
        def layer(h, _):
            y = jnp.tanh(h @ narrow(w)) @ narrow(w).T  # missing_psum
            return jnp.tanh(y if is_wrong else lax.psum(y, "x")), None

        return lax.scan(layer, narrow(x), length=2)[0]

    return mapped(layers, (P(None, "x"), P()), P())


def mean_of_means(is_wrong, narrow):
    def loss(w, x):
        mask = (x[:, 0] > 0).astype("float32")
        total = (jnp.exp(3 * (narrow(x) @ narrow(w))[:, 0].astype("float32") + 9 * x[:, 1]) * mask).sum()
        if is_wrong:
            return lax.pmean(total / jnp.maximum(mask.sum(), 1), "x")  # mean_of_means
        return lax.psum(total, "x") / lax.psum(mask.sum(), "x")

    return mapped(loss, (P(), ROWS), P(), True)


def one_dropout_key(is_wrong, narrow):
    def dropout(w, x, keys):
        h = narrow(x) @ narrow(w)
        if is_wrong:
            return h * jax.random.bernoulli(jax.random.key(0), 0.5, h.shape)  # one_dropout_key
        return h * jax.vmap(lambda key: jax.random.bernoulli(key, 0.5, h.shape[1:]))(keys)

    return lambda w, x: mapped(dropout, (P(), ROWS, ROWS), ROWS)(w, x, jax.random.split(jax.random.key(0), len(x)))


def summed_twice(is_wrong, narrow):
    def step(w, x):
        grads = jax.grad(lambda w: lax.pmean(loss_of(w, x, narrow), "x"))(w)
        return w - 0.001 * (lax.psum(grads, "x") if is_wrong else grads)  # summed_twice

    return mapped(step, (P(), ROWS), P(), True)


def gradient(is_wrong, narrow):
    """No device tells the others its gradient."""

    def step(w, x):
        grads = jax.grad(loss_of)(w, x, narrow)
        return w - (grads if is_wrong else lax.pmean(grads, "x"))

    return mapped(step, (P(), ROWS), P())


def local_smoothing(is_wrong, narrow):
    """NVIDIA/Megatron-LM 737: label smoothing takes its mean over a shard of the vocabulary."""

    def smooth(w, x):
        logits = narrow(x) @ narrow(w)
        mean = logits.mean(1, keepdims=True)  # local_smoothing
        return logits - (mean if is_wrong else lax.pmean(mean, "x"))

    return mapped(smooth, (P(None, "x"), P()), P(None, "x"))


def each_rows_gradient(is_wrong, narrow):
    """jax-ml/jax 36886: the gradient for a replicated weight is summed over the devices, for each row too."""

    def gradients(w, x):
        own = w if is_wrong else lax.pcast(w, "x", to="varying")
        return jax.vmap(jax.grad(loss_of), (None, 0, None))(own, x, narrow)

    return mapped(gradients, (P(), ROWS), ROWS, True)


def local_clipping(is_wrong, narrow):
    """hpcaitech/ColossalAI 2192: a gradient is clipped by the norm of its own shard."""

    def clip(w, x):
        squares = jnp.square(narrow(w).astype("float32")).sum()  # local_clipping
        return w / jnp.sqrt(squares if is_wrong else lax.psum(squares, "x"))

    return mapped(clip, (P(None, "x"), P()), P(None, "x"))


def bias_before_the_sum(is_wrong, narrow):
    """awslabs/slapo 10: every device adds the bias to its partial sum."""

    def layer(w, x):
        y = narrow(x) @ narrow(w).T
        return lax.psum(y + 1, "x") if is_wrong else lax.psum(y, "x") + 1  # bias_before_the_sum

    return lambda w, x: mapped(layer, (P(None, "x"), P(None, "x")), P())(w, x @ w)


def local_positions(is_wrong, narrow):
    """deepspeedai/Megatron-DeepSpeed 392: every shard of a row counts its positions from 0."""

    def rotate(w, x):
        positions = jnp.arange(len(x)) + (0 if is_wrong else lax.axis_index("x") * len(x))  # local_positions
        return narrow(x) * narrow(jnp.cos(positions.astype("float32")))[:, None]

    return mapped(rotate, (P(), ROWS), ROWS)


def local_softmax(is_wrong, narrow):
    """tenstorrent/tt-metal 47902: a log-softmax is taken over a shard of the vocabulary."""

    def softmax(w, x):
        weights = jnp.exp((narrow(x) @ narrow(w)).astype("float32"))
        total = weights.sum(1, keepdims=True)  # local_softmax
        return jnp.log(weights) - jnp.log(total if is_wrong else lax.psum(total, "x"))

    return mapped(softmax, (P(None, "x"), P()), P(None, "x"))


def shift_within_a_shard(is_wrong, narrow):
    """huggingface/transformers 36607: labels are shifted after the row has been split."""

    def targets(w, x):
        following = x[:1] if is_wrong else lax.ppermute(x[:1], "x", ring())  # shift_within_a_shard
        return narrow(jnp.concatenate([x[1:], following]))  # shift_within_a_shard

    def ring():
        return [(at, (at - 1) % lax.axis_size("x")) for at in range(lax.axis_size("x"))]

    return mapped(targets, (P(), ROWS), ROWS)


PROGRAMS = {
    missing_psum: "only its own part",
    mean_of_means: "shards are uneven",
    one_dropout_key: "equal on all devices",
    summed_twice: "4 times too large",
    gradient: "copies of result disagree",
    local_smoothing: "only its own part",
    each_rows_gradient: "came out wrong",
    local_clipping: "only its own part",
    bias_before_the_sum: "came out wrong",
    local_positions: "equal on all devices",
    local_softmax: "only its own part",
    shift_within_a_shard: "differs",
}


def builder(program, is_wrong, dtype):
    shapes = jax.ShapeDtypeStruct((32, 48), np.float32), jax.ShapeDtypeStruct((24, 32), np.float32)
    return lambda mesh: (program(is_wrong, lambda x: x.astype(dtype)), *shapes)
