"""The example mixture of experts. test_own_model.py trains it on several meshes."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import ROOT, needs_gpu_compiler
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import workbench as wb
from workbench.sharding.rules import use_rules

FILE = ROOT / "notebooks/mixture_of_experts.py"
EXAMPLE = runpy.run_path(str(FILE))
ROWS, TIME, WIDTH, HIDDEN = 8, 32, 16, 96


def config(factory="sparse", **options):
    model = {"factory": f"{FILE}:{factory}", "layers": 1, "width": WIDTH, "heads": 2, "mlp_width": HIDDEN}
    return wb.load_config("tiny", {"model": model | {"context": TIME, "options": options}, "optimizer.name": "adamw"})


def abstract_model(config):
    with nnx.use_eager_sharding(False):
        factory = EXAMPLE[config.model.factory.rpartition(":")[2]]
        return nnx.eval_shape(lambda: factory(config.model, nnx.Rngs(0)))


def layer_of(config, mesh):
    """Returns the first expert layer as a function of its weights and its input, and the weights' shapes."""
    graph, state = nnx.split(abstract_model(config).blocks[0].experts)

    def layer(weights, x):
        with use_rules(mesh, config.rules):
            return nnx.merge(graph, weights)(x)

    return layer, nnx.to_pure_dict(state)


def random_like(shapes):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: (0.3 * rng.normal(size=x.shape)).astype("float32"), shapes)


def queue_up(scores, top_k, slots):
    """Returns which experts each token chose, and which of them had room, by going through each row in order."""
    chosen, served = np.zeros((2, *scores.shape), bool)
    for row, time in np.ndindex(scores.shape[:2]):
        for expert in np.argsort(-scores[row, time])[:top_k]:
            chosen[row, time, expert] = True
            served[row, time, expert] = served[row, :, expert].sum() < slots
    return chosen, served


def dense(weights, x, chosen, served):
    """Every expert sees every token. Also returns each row's loss, by equation 4 of Switch Transformers."""
    scores = x @ weights["router"]
    top_k = chosen[0, 0].sum()
    gates = jax.nn.softmax(scores, where=chosen if top_k > 1 else None) * served
    hidden = jax.nn.gelu(jnp.einsum("btd,edf->btef", x, weights["up"]))
    balance = scores.shape[-1] * (chosen.mean(1) / top_k * jax.nn.softmax(scores).mean(1)).sum(-1)
    return jnp.einsum("bte,btef,efd->btd", gates, hidden, weights["down"]), balance


def with_gradients(layer):
    def objective(weights, x):
        blend, balance = layer(weights, x)
        balance = balance.reshape(ROWS, -1).mean(1)
        return jnp.sin(blend).sum() + 100 * balance.sum(), (blend, balance)

    return jax.jit(jax.grad(objective, (0, 1), has_aux=True))


@pytest.mark.parametrize(
    "factory, options, slots, sizes",
    [
        ("sparse", {"capacity": 1}, 16, "expert=4,fsdp=2"),
        ("sparse", {"experts": 6, "top_k": 1}, 7, "expert=3,tensor=2"),  # the rows do not divide
        ("build", {}, TIME, "expert=2"),  # as stored runs have it: all tokens are served
    ],
)
def test_values_and_gradients_are_those_of_a_dense_layer(factory, options, slots, sizes):
    layer, shapes = layer_of(config(factory, **options), wb.make_mesh(sizes, explicit=False))
    weights, x = random_like((shapes, np.empty((ROWS, TIME, WIDTH))))
    chosen, served = queue_up(x @ weights["router"], options.get("top_k", 2), slots)
    assert (served != chosen).any() == (factory == "sparse")
    expected = with_gradients(lambda weights, x: dense(weights, x, chosen, served))(weights, x)
    for ours, theirs in zip(*map(jax.tree.leaves, (with_gradients(layer)(weights, x), expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_only_the_sparse_factory_adds_a_loss():
    def output(factory):
        tokens = jax.ShapeDtypeStruct((ROWS, TIME), "int32")
        graph, state = nnx.split(abstract_model(config(factory)))
        return jax.tree.map(jnp.shape, jax.eval_shape(lambda s, t: nnx.merge(graph, s)(t), state, tokens))

    assert output("build") == (ROWS, TIME, 256)
    assert output("sparse") == ((ROWS, TIME, 256), (ROWS, TIME))


@pytest.mark.parametrize("experts, top_k", [(4, 1), (4, 2), (16, 2)])
def test_flops_follow_top_k_and_not_the_number_of_experts(experts, top_k):
    mesh = wb.make_mesh("expert=4", explicit=False)
    layer, shapes = layer_of(config(experts=experts, top_k=top_k, capacity=1), mesh)
    x = jax.ShapeDtypeStruct((ROWS, TIME, WIDTH), "float32", sharding=NamedSharding(mesh, P("expert")))
    per_token = top_k * 4 * WIDTH * HIDDEN + 2 * WIDTH * experts  # the experts' two products, and the router's
    products = ROWS * TIME * per_token / 4
    assert products <= wb.audit(layer, shapes, x).flops <= 1.2 * products  # the rest is mostly GELU


def assert_tokens_go_out_and_home_both_ways(report):
    outbox = ROWS // 8 * 1.25 * 2 * TIME * WIDTH * 4  # a device's bytes, of which a quarter stay
    moves = [(c.kind, c.axes, c.total_bytes) for c in report.collectives if c.kind != "all-reduce"]
    assert moves == 4 * [("all-to-all", ("expert",), 0.75 * outbox)]


def test_a_train_step_moves_tokens_by_all_to_all():
    assert_tokens_go_out_and_home_both_ways(wb.audit(*wb.train_step(config(), "data=2,expert=4")))


@needs_gpu_compiler
def test_so_does_a_layer_compiled_for_h100s():
    mesh = wb.make_mesh("data=2,expert=4", explicit=False, hardware="h100")
    layer, shapes = layer_of(config(), mesh)

    def placed(shape, spec):
        return jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(mesh, spec))

    weights = {name: placed(x.shape, P() if name == "router" else P("expert")) for name, x in shapes.items()}
    report = wb.audit(with_gradients(layer), weights, placed((ROWS, TIME, WIDTH), P(("data", "expert"))))
    assert report.platform == "gpu"
    assert_tokens_go_out_and_home_both_ways(report)


@pytest.mark.parametrize(
    "options", [{"top_k": 5}, {"top_k": 0}, {"top_k": 1.5}, {"experts": "4"}, {"capacity": 0}, {"topk": 1}], ids=str
)
def test_bad_options_are_named(options):
    with pytest.raises(wb.WorkbenchError, match=f"sparse.*{next(iter(options))}"):
        wb.train_step(config(**options), "expert=2")


def test_dtype_and_remat_take_effect():
    def traced(**changes):
        step, *arguments = wb.train_step(config().override({"model": changes}), "data=1")
        return str(jax.make_jaxpr(step)(*arguments))

    assert "bf16" not in traced() and "bf16" in traced(dtype="bfloat16")
    assert traced(remat=True).count("dot_general") > traced().count("dot_general")
