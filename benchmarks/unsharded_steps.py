"""Train steps with no sharding in them. `pin(x, *names)` marks where an expert puts a constraint.

Each function returns `(step, state, batch)`, with shapes for arrays.
"""

import jax
import jax.numpy as jnp
import optax


def shape(*sizes, dtype="float32"):
    return jax.ShapeDtypeStruct(sizes, dtype)


def unpinned(x, *names):
    return x


def half(tree):
    return jax.tree.map(lambda w: w.astype("bfloat16"), tree)


def with_adam(loss, params, batch):
    adam = optax.adam(1e-3)

    def step(state, batch):
        value, grads = jax.value_and_grad(loss)(state["params"], batch)
        updates, moments = adam.update(grads, state["moments"])
        return {"params": optax.apply_updates(state["params"], updates), "moments": moments}, value

    return step, {"params": params, "moments": jax.eval_shape(adam.init, params)}, batch


def decoder(pin=unpinned, rows=128, length=2048, width=4096, layers=32, vocab=32768, heads=32):
    size = width // heads
    blocks = {name: shape(layers, width, heads, size) for name in "qkv"} | {"o": shape(layers, heads, size, width)}
    blocks |= {"up": shape(layers, width, 4 * width), "down": shape(layers, 4 * width, width)}

    @jax.checkpoint
    def block(h, w):
        w, h = half(w), pin(h, "batch")
        normed = jax.nn.standardize(h)
        q, k, v = (pin(jnp.einsum("btd,dhs->bths", normed, w[name]), "batch", None, "tensor") for name in "qkv")
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        h = pin(h + jnp.einsum("bths,hsd->btd", mixed, w["o"]), "batch")
        hidden = pin(jax.nn.gelu(jax.nn.standardize(h) @ w["up"]), "batch", None, "tensor")
        return pin(h + hidden @ w["down"], "batch"), None

    def loss(params, tokens):
        h = jax.lax.scan(block, pin(half(params["table"])[tokens], "batch"), params["blocks"])[0]
        logits = pin(h @ half(params["head"]), "batch", None, "tensor").astype("float32")
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(jnp.roll(tokens, -1, 1), vocab)).mean()

    params = {"table": shape(vocab, width), "head": shape(width, vocab), "blocks": blocks}
    return with_adam(loss, params, shape(rows, length, dtype="int32"))


def diffusion(pin=unpinned, rows=256, length=1024, width=4096, layers=32):
    widths = {"ada": 2 * width, "qkv": 3 * width, "o": width, "up": 4 * width}
    blocks = {name: shape(layers, width, wide) for name, wide in widths.items()} | {
        "down": shape(layers, 4 * width, width)
    }

    def loss(params, batch):
        condition = jax.nn.silu(half(batch["time"])[:, None] @ half(params["time"]))

        @jax.checkpoint
        def block(h, w):
            w, h = half(w), pin(h, "batch")
            scale, shift = jnp.split(pin(condition @ w["ada"], "batch")[:, None], 2, -1)
            joined = pin((jax.nn.standardize(h) * (1 + scale) + shift) @ w["qkv"], "batch")
            q, k, v = (x.reshape(rows, length, 16, -1) for x in jnp.split(joined, 3, -1))
            h = pin(h + jax.nn.dot_product_attention(q, k, v).reshape(h.shape) @ w["o"], "batch")
            return pin(h + jax.nn.gelu(pin(jax.nn.standardize(h) @ w["up"], "batch")) @ w["down"], "batch"), None

        h = jax.lax.scan(block, pin(half(batch["noisy"]) @ half(params["in"]), "batch"), params["blocks"])[0]
        return jnp.square(h @ half(params["out"]) - batch["target"]).mean()

    params = {"in": shape(16, width), "time": shape(1, width), "out": shape(width, 16), "blocks": blocks}
    return with_adam(
        loss, params, {"noisy": shape(rows, length, 16), "target": shape(rows, length, 16), "time": shape(rows)}
    )


def encoder(pin=unpinned, rows=512, length=512, width=1024, layers=24, vocab=30_720, heads=16):
    """BERT-large, with its layers in a Python loop, a fused QKV, biases, positions and a tied head."""
    sizes = {"qkv": (width, 3 * width), "o": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    layer = {name: {"kernel": shape(*size), "bias": shape(size[1])} for name, size in sizes.items()}

    def dense(x, w):
        return x @ w["kernel"] + w["bias"]

    def loss(params, batch):
        params = half(params)
        h = pin(params["table"][batch["tokens"]] + params["positions"], "batch")
        for w in params["layers"]:
            q, k, v = (x.reshape(rows, length, heads, -1) for x in jnp.split(pin(dense(h, w["qkv"]), "batch"), 3, -1))
            h = jax.nn.standardize(h + dense(jax.nn.dot_product_attention(q, k, v).reshape(h.shape), w["o"]))
            h = pin(jax.nn.standardize(h + dense(jax.nn.gelu(pin(dense(h, w["up"]), "batch")), w["down"])), "batch")
        logits = pin(h @ params["table"].T, "batch").astype("float32")
        return (optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]) * batch["is_masked"]).mean()

    params = {"table": shape(vocab, width), "positions": shape(length, width), "layers": [layer] * layers}
    ids = shape(rows, length, dtype="int32")
    return with_adam(loss, params, {"tokens": ids, "labels": ids, "is_masked": shape(rows, length)})


def convolutions(pin=unpinned, rows=2048, side=128, channels=(128, 256, 512, 1024), classes=1000):
    """A residual network with batch normalisation."""

    def convolve(x, kernel, stride=1):
        y = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return jax.nn.relu(jax.nn.standardize(pin(y, "batch"), (0, 1, 2)))

    def loss(params, batch):
        params, h = half(params), half(batch["images"])
        for stage in params["stages"]:
            h = convolve(h, stage["shrink"], 2)
            h = h + convolve(convolve(h, stage["first"]), stage["second"])
        logits = (h.mean((1, 2)) @ params["head"]).astype("float32")
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    stages = [
        {"shrink": shape(3, 3, before, wide), "first": shape(3, 3, wide, wide), "second": shape(3, 3, wide, wide)}
        for before, wide in zip((3, *channels), channels)
    ]
    batch = {"images": shape(rows, side, side, 3), "labels": shape(rows, dtype="int32")}
    return with_adam(loss, {"stages": stages, "head": shape(channels[-1], classes)}, batch)


def experts(pin=unpinned, rows=64, length=2048, width=2048, layers=16, count=32):
    """Layers of experts as in GShard: each row sends each expert at most twice its even share of tokens."""
    room = 2 * length // count

    @jax.checkpoint
    def block(h, w):
        w, h = half(w), pin(h, "batch")
        h = pin(h + jax.nn.gelu(pin(jax.nn.standardize(h) @ w["mix"], "batch")) @ w["unmix"], "batch")
        chances = jax.nn.softmax(pin(h @ w["router"], "batch"))
        chosen = jax.nn.one_hot(chances.argmax(-1), count, dtype="int32")
        sent = pin(jax.nn.one_hot(jnp.cumsum(chosen, 1) * chosen - 1, room, dtype=h.dtype), "batch")
        inputs = pin(pin(jnp.einsum("btec,btd->becd", sent, h), "batch"), "fsdp", "expert")
        hidden = pin(jax.nn.gelu(jnp.einsum("becd,edf->becf", inputs, w["expert_up"])), "fsdp", "expert")
        outputs = pin(pin(jnp.einsum("becf,efd->becd", hidden, w["expert_down"]), "fsdp", "expert"), "batch")
        return pin(h + jnp.einsum("btec,becd->btd", sent * chances[..., None], outputs), "batch"), None

    def loss(params, batch):
        return jnp.square(jax.lax.scan(block, half(batch), params["blocks"])[0].astype("float32")).mean()

    blocks = {"mix": shape(layers, width, 2 * width), "unmix": shape(layers, 2 * width, width)}
    blocks |= {"router": shape(layers, width, count), "expert_up": shape(layers, count, width, 4 * width)}
    blocks |= {"expert_down": shape(layers, count, 4 * width, width)}
    return with_adam(loss, {"blocks": blocks}, shape(rows, length, width))
