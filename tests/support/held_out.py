"""More programs in the manner of `planted`, which were written after the diagnosis's rules were finished."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from planted import BF16, lines, place, shaped, shardings

import workbench as wb


def transformer(mistake, hardware="h100"):
    """Two unrolled layers of attention between an embedding and a head, with one helper for all constraints."""
    mesh = wb.make_mesh("data=4,model=2", hardware=hardware, explicit=False)
    out = ("data", None, "model") if mistake == "transposed" else ("model", None, "data")
    layer = {name: shaped(mesh, (1024, 8, 128), "data", "model") for name in "qkv"}
    layer["o"] = shaped(mesh, (8, 128, 1024), *out)
    table = () if mistake == "replicated table" else ("model", "data")
    params = {"table": shaped(mesh, (32768, 1024), *table), "layers": [layer, layer]}

    def pin(x, *spec):
        return lax.with_sharding_constraint(x, P(*spec))

    def loss(params, tokens):
        x = pin(params["table"].astype(BF16)[tokens], "data")
        for w in params["layers"]:
            q, k, v = (jnp.einsum("btd,dhk->bthk", x, w[name].astype(BF16)) for name in "qkv")
            q = pin(q, None if mistake == "constraint" else "data", None, "model")  # constraint
            mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            x = pin(x + jnp.einsum("bthk,hkd->btd", mixed, w["o"].astype(BF16)), "data")
        logits = pin(x @ params["table"].astype(BF16).T, "data", None, "model")
        return jax.nn.logsumexp(logits.astype("float32"), -1).mean()

    def step(params, tokens):
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params, tokens))

    jitted = jax.jit(step, donate_argnums=() if mistake == "not donated" else 0, out_shardings=shardings(params))
    named = {"constraint": lines(loss, "constraint"), "transposed": ["['o']"], "replicated table": ["['table']"]}
    return jitted, (params, shaped(mesh, (64, 512), "data", dtype="int32")), named.get(mistake, ["params"])


def decoding(mistake, hardware="h100"):
    """One step of sampling, which writes into a cache."""
    mesh = wb.make_mesh("data=2,model=4", hardware=hardware, explicit=False)

    def step(cache, w, x, at):
        key = jnp.einsum("bd,dhk->bhk", x, w)
        cache = lax.dynamic_update_slice_in_dim(cache, key[:, None], at, 1)
        return cache, jnp.einsum("bhk,bthk->bht", key, cache).max(-1)

    cache = shaped(mesh, (32, 4096, 8, 128), "data", None, "model", dtype=BF16)
    w, x = shaped(mesh, (1024, 8, 128), None, "model", dtype=BF16), shaped(mesh, (32, 1024), "data", dtype=BF16)
    result = NamedSharding(mesh, P("data")) if mistake == "replicated result" else cache.sharding
    jitted = jax.jit(step, donate_argnums=() if mistake == "not donated" else 0, out_shardings=(result, None))
    return (
        jitted,
        (cache, w, x, shaped(mesh, (), dtype="int32")),
        ["cache" if mistake == "not donated" else "result[0]"],
    )


def first_state(mistake, hardware="h100"):
    mesh = wb.make_mesh("fsdp=8", hardware=hardware, explicit=False)
    spec = NamedSharding(mesh, P() if mistake else P("fsdp"))
    init = jax.jit(lambda seed: {"w": jnp.sin(seed + jnp.arange(2.0**26).reshape(8192, 8192))}, out_shardings=spec)
    return init, (shaped(mesh, ()),), ["result['w']"]


def returns(mistake, hardware="h100"):
    """Discounted sums over time, under Explicit axes."""
    mesh = wb.make_mesh("x=8", hardware=hardware)

    def value(w, seen):
        h = jnp.matmul(seen, w, out_sharding=P() if mistake else P("x"))  # out_sharding
        return jnp.cumsum(jnp.tanh(h), 1).sum()

    return value, (shaped(mesh, (512, 512)), shaped(mesh, (256, 1024, 512), "x")), lines(value, "out_sharding")


def shifted(mistake, hardware="h100"):
    mesh = wb.make_mesh("x=8", hardware=hardware, explicit=False)

    def spectrum(signal):
        by_rows = jax.shard_map(jnp.fft.fft, in_specs=P("x"), out_specs=P("x"))  # XLA would gather for this one too
        return jnp.abs(jnp.fft.fft(signal, axis=0) if mistake else by_rows(signal)).sum()  # across

    return spectrum, (shaped(mesh, (4096, 4096), "x"),), lines(spectrum, "across")


class Pooled(nn.Module):
    spec: P

    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = lax.with_sharding_constraint(nn.relu(nn.Dense(256)(x)), self.spec)  # constraint
            x = nn.avg_pool(x, (2, 2), (2, 2))
        return nn.Dense(10)(x.mean((1, 2)))


def images(mistake, hardware="h100"):
    """Plain data parallelism in Linen."""
    mesh = wb.make_mesh("batch=8", hardware=hardware, explicit=False)
    model = Pooled(P(None, None, None, "batch") if mistake else P("batch"))
    x = shaped(mesh, (256, 64, 64, 32), "batch")
    with jax.set_mesh(mesh):
        params = place(mesh, jax.eval_shape(lambda x: model.init(jax.random.key(0), x), x), lambda *_: ())

    def step(params, x):
        grads = jax.grad(lambda params: jnp.square(model.apply(params, x)).mean())(params)
        return optax.apply_updates(params, grads)

    return jax.jit(step, donate_argnums=0), (params, x), lines(Pooled, "constraint")


class Gated(nnx.Module):
    def __init__(self, rngs):
        self.gate, self.up = (nnx.Linear(1024, 4096, use_bias=False, dtype=BF16, rngs=rngs) for _ in range(2))
        self.down = nnx.Linear(4096, 1024, use_bias=False, dtype=BF16, rngs=rngs)

    def __call__(self, x):
        return x + self.down(nnx.silu(self.gate(x)) * self.up(x))


def scanned_nnx(mistake, hardware="h100"):
    mesh = wb.make_mesh("fsdp=4,tensor=2", hardware=hardware, explicit=False)

    def spec(path, shape):
        if mistake == "replicated moments" and ".nu" in path:
            return ()
        is_turned = "down" in path or mistake == "transposed" and "gate" in path
        return (None, "tensor", "fsdp") if is_turned else (None, "fsdp", "tensor")

    def build():
        model = nnx.vmap(Gated)(nnx.Rngs(0).fork(split=4))
        return model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
        def layer(x, block):
            return lax.with_sharding_constraint(block(x), P("fsdp"))

        run = nnx.scan(nnx.remat(layer), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        optimizer.update(model, nnx.grad(lambda model: jnp.square(run(x, model).astype("float32")).mean())(model))

    x = shaped(mesh, (64, 1024, 1024), "fsdp", dtype=BF16)
    return step, (*place(mesh, jax.eval_shape(build), spec), x), [".gate" if mistake == "transposed" else ".nu"]


def zero_1(mistake, hardware="h100"):
    """Replicated parameters with a sharded momentum, in Equinox."""
    mesh = wb.make_mesh("data=8", hardware=hardware, explicit=False)
    model = eqx.filter_eval_shape(eqx.nn.MLP, 2048, 2048, 2048, 1, key=jax.random.key(0))
    arrays, static = eqx.partition(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    params, momentum = place(mesh, arrays, lambda *_: ()), place(mesh, arrays, lambda *_: ("data",))

    @eqx.filter_jit(donate="none" if mistake == "not donated" else "all-except-first")
    def step(x, model, momentum):
        grads = eqx.filter_grad(lambda model: jnp.square(jax.vmap(model)(x)).mean())(model)
        momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, grads)
        return eqx.filter_shard(eqx.apply_updates(model, momentum), NamedSharding(mesh, P())), momentum

    x = shaped(mesh, (16384, 2048), None if mistake == "replicated batch" else "data")
    return step, (x, eqx.combine(params, static), momentum), ["model" if mistake == "not donated" else "x"]


def sequence_parallel(mistake, hardware="h100"):
    mesh = wb.make_mesh("fsdp=2,tensor=4", hardware=hardware, explicit=False)
    params = [
        shaped(mesh, (4, 1024, 4096), None, "fsdp", "tensor"),
        shaped(mesh, (4, 4096, 1024), None, "tensor", "fsdp"),
    ]

    @jax.checkpoint
    def layer(x, w):
        whole = lax.with_sharding_constraint(jnp.tanh(x), P("fsdp"))
        h = jax.nn.relu(whole @ w[0].astype(BF16))
        h = lax.with_sharding_constraint(h, P("fsdp", None, None if mistake else "tensor"))  # constraint
        return lax.with_sharding_constraint(x + h @ w[1].astype(BF16), P("fsdp", "tensor")), None

    gradient = jax.grad(lambda params, x: jnp.square(lax.scan(layer, x, params)[0].astype("float32")).mean())
    x = shaped(mesh, (16, 2048, 1024), "fsdp", "tensor", dtype=BF16)
    return jax.jit(gradient, out_shardings=shardings(params)), (params, x), lines(sequence_parallel, "constraint")


PROGRAMS = {
    "transformer": (transformer, ("constraint", "transposed", "replicated table", "not donated")),
    "decoding": (decoding, ("not donated", "replicated result")),
    "first state": (first_state, ("replicated result",)),
    "returns": (returns, ("out_sharding",)),
    "shifted": (shifted, ("across",)),
    "images": (images, ("constraint",)),
    "scanned nnx": (scanned_nnx, ("transposed", "replicated moments")),
    "zero 1": (zero_1, ("not donated", "replicated batch")),
    "sequence parallel": (sequence_parallel, ("constraint",)),
}
