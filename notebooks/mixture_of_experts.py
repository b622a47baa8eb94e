"""A small mixture-of-experts language model, for notebooks 08 and 13. It is not part of the library.

`model.options` may set:
  experts: How many each layer has.
  top_k: How many each token chooses.
  capacity: The slots that an expert has for a row, as a multiple of its even share of the row's choices. With None, it
    has room for the whole row, and works as much as if all tokens had chosen it.
  balance: The weight of the balance loss of Switch Transformers (Fedus et al., 2021), summed over layers.
  dropout: The rate, on the experts' output.

Slots and balance are counted within a row, never within a device, so that the losses are the same on any mesh.
"""

import math

import jax
import jax.numpy as jnp
from flax import nnx

import workbench as wb

DEFAULTS = {"experts": 4, "top_k": 2, "capacity": None, "balance": 0.0, "dropout": 0.0}
ROWS = ("batch", "expert")  # outside the experts, their devices share out the rows


def linear(inputs: int, outputs: int, names: tuple[str, str | None], dtype: str, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, dtype=dtype, kernel_metadata={"out_sharding": names}, rngs=rngs)


def by_row(x: jax.Array) -> jax.Array:
    return wb.constrain(x, ROWS, *[None] * (x.ndim - 1))


def by_expert(x: jax.Array) -> jax.Array:
    return wb.constrain(x, "batch", "expert", None, None)


class Experts(nnx.Module):
    """Each token is a blend of its `top_k` best experts, each of which has `slots` for a row.

    Earlier tokens go first, so none depends on a later one. A choice that finds its expert full adds nothing, and the
    token goes on with its other choices and the residual stream.
    """

    def __init__(self, width: int, hidden: int, count: int, rngs: nnx.Rngs, top_k: int = 2, slots: int | None = None):
        self.count, self.top_k, self.slots = count, top_k, slots
        draw = nnx.initializers.lecun_normal(batch_axis=0)
        # A matrix goes to Muon, and so does a stack of them along "expert". `matrix_axes=None` opts out.
        self.router = nnx.Param(0.1 * jax.random.normal(rngs.params(), (width, count)), matrix_axes=None)
        self.up = nnx.Param(draw(rngs.params(), (count, width, hidden)), out_sharding=("expert", "embed", "mlp"))
        self.down = nnx.Param(draw(rngs.params(), (count, hidden, width)), out_sharding=("expert", "mlp", "embed"))

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the blend [rows, time, width], and the balance loss [rows, time], whose mean is 1 at an even load."""
        rows, time, width = x.shape
        scores = by_row(x @ self.router[...])  # in float32, whatever the tokens are in
        chances = jax.nn.softmax(scores)
        expert = jnp.argsort(scores, descending=True)[..., : self.top_k]  # for lax.top_k, a CPU gathers all rows
        chosen = jax.nn.one_hot(expert, self.count, dtype=int).sum(2)  # [rows, time, experts]
        slot = jnp.take_along_axis(chosen.cumsum(1) - 1, expert, -1)
        gates = jnp.take_along_axis(chances, expert, -1)
        if self.top_k > 1:  # a lone gate would become 1, and teach the router nothing
            gates /= gates.sum(-1, keepdims=True)

        empty = jnp.zeros((rows, self.count, min(self.slots or time, time), width), x.dtype)
        outbox = jax.vmap(lambda box, x, e, s: box.at[e, s].add(x[:, None], mode="drop"))(empty, x, expert, slot)
        inbox = by_expert(by_row(outbox))  # the all-to-all out
        answers = by_row(by_expert(self.compute(inbox)))  # the all-to-all home
        picked = jax.vmap(lambda box, e, s: box.at[e, s].get(mode="fill", fill_value=0))(answers, expert, slot)

        load = chosen.mean(1, keepdims=True) / self.top_k
        return (gates[..., None] * picked).sum(2).astype(x.dtype), self.count * (load * chances).sum(-1)

    def compute(self, inbox: jax.Array) -> jax.Array:
        up = wb.constrain(
            self.up[...].astype(inbox.dtype), "expert", None, "mlp"
        )  # gathered, so that activations stay put
        down = wb.constrain(self.down[...].astype(inbox.dtype), "expert", "mlp", None)
        hidden = wb.constrain(jnp.einsum("besd,edf->besf", inbox, up), "batch", "expert", None, "mlp")
        return jnp.einsum("besf,efd->besd", jax.nn.gelu(hidden), down)


def read_options(config) -> dict:
    options = DEFAULTS | config.options
    experts, top_k, capacity = options["experts"], options["top_k"], options["capacity"]
    if not (isinstance(experts, int) and isinstance(top_k, int) and 1 <= top_k <= experts):
        raise ValueError(f"top_k ({top_k!r}) must be a whole number from 1 to experts ({experts!r}).")
    if capacity is not None and not float(capacity) > 0:
        raise ValueError(f"capacity ({capacity!r}) must be above 0, or None for no limit.")
    slots = None if capacity is None else math.ceil(float(capacity) * top_k * config.context / experts)
    return options | {"slots": slots}


class Block(nnx.Module):
    def __init__(self, config, rngs: nnx.Rngs):
        width, self.heads = config.width, config.heads
        options = read_options(config)
        self.attention_norm = nnx.RMSNorm(width, dtype=config.dtype, rngs=rngs)
        self.expert_norm = nnx.RMSNorm(width, dtype=config.dtype, rngs=rngs)
        # One fused leaf, which Muon treats as three matrices.
        self.qkv = linear(width, 3 * width, ("embed", None), config.dtype, rngs)
        self.qkv.kernel.set_metadata(matrix_axes=wb.MatrixAxes(0, 1, splits=3))
        self.out = linear(width, width, ("heads", "embed"), config.dtype, rngs)
        self.experts = Experts(width, config.mlp_width, options["experts"], rngs, options["top_k"], options["slots"])
        self.dropout = nnx.Dropout(options["dropout"], rngs=rngs)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        heads = by_row(self.qkv(self.attention_norm(x))).reshape(*x.shape[:2], 3 * self.heads, -1)
        mixed = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x = by_row(x + self.out(mixed.reshape(x.shape)))
        blend, imbalance = self.experts(self.expert_norm(x))
        return by_row(x + self.dropout(blend)), imbalance


class MixtureOfExperts(nnx.Module):
    def __init__(self, config, rngs: nnx.Rngs):
        self.balance = float(read_options(config)["balance"])
        self.dtype = config.dtype
        self.remat = config.remat
        names = {"out_sharding": ("vocab", "embed")}
        self.embed = nnx.Embed(config.vocabulary, config.width, embedding_metadata=names, rngs=rngs)
        self.position = nnx.Param(jnp.zeros((config.context, config.width)), matrix_axes=None)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.norm = nnx.RMSNorm(config.width, dtype=config.dtype, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array | tuple[jax.Array, jax.Array]:
        """Returns the logits, and with a `balance` the loss of each token that is trained on besides."""
        table = wb.constrain(self.embed.embedding[...], "vocab", None)
        x = by_row(table[by_row(tokens)] + self.position[: tokens.shape[1]]).astype(self.dtype)
        extra = jnp.zeros(tokens.shape)
        apply = nnx.remat(Block.__call__) if self.remat else Block.__call__
        for block in self.blocks:
            x, imbalance = apply(block, x)
            extra += self.balance * imbalance
        logits = jnp.matmul(self.norm(x), table.T.astype(self.dtype), preferred_element_type=jnp.float32)
        logits = wb.constrain(logits, ROWS, None, "vocab")
        return (logits, extra) if self.balance else logits


def build(config, rngs: nnx.Rngs) -> nnx.Module:
    """A factory: it takes the config's `model` section, and returns a module from tokens to logits.

    Stored runs name this function and keep no copy of it, so its defaults must stay: no overflow, and no balance loss.
    """
    return MixtureOfExperts(config, rngs)


def sparse(config, rngs: nnx.Rngs) -> nnx.Module:
    """The factory whose work follows `top_k`, and not the number of experts."""
    if unknown := sorted(config.options.keys() - DEFAULTS.keys()):
        raise ValueError(f"Unknown options {unknown}. The options are {', '.join(DEFAULTS)}.")
    options = {"capacity": 1.25, "balance": 0.01} | config.options
    return build(config.model_copy(update={"options": options}), rngs)
