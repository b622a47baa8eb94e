import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from optax.contrib import MuonDimensionNumbers as Dims
from orbax.checkpoint import v1 as ocp

import workbench as wb


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.complex128), np.asarray(expected, np.complex128)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def random_tree(shapes, seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()}


def compare_with_optax(leaves, sizes, explicit=True, steps=2, ours=None, **options):
    """`leaves` maps names to (shape, spec, dimension numbers). Returns our plan."""
    mesh = wb.make_mesh(sizes, explicit=explicit)
    shapes, specs, dims = ({name: leaf[i] for name, leaf in leaves.items()} for i in range(3))
    shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
    options = {"learning_rate": 0.1, "muon_weight_dimension_numbers": dims} | options
    peer = optax.contrib.muon(**options)
    tx = wb.sharded_muon(**options, **(ours or {}), shardings=None if explicit else shardings)
    params = random_tree(shapes, 0)
    placed = jax.device_put(params, shardings)
    state, peer_state = tx.init(placed), peer.init(params)
    update, peer_update = jax.jit(tx.update), jax.jit(peer.update)
    for step in range(1, steps + 1):
        grads = random_tree(shapes, step)
        expected, peer_state = peer_update(grads, peer_state, params)
        actual, state = update(jax.device_put(grads, shardings), state, placed)
        for name in shapes:
            assert relative_error(actual[name], expected[name]) < 1e-4, name
            assert actual[name].sharding.is_equivalent_to(shardings[name], len(shapes[name]))
    for name, mu in state.inner_states["muon"].inner_state[0].mu.items():
        if dims[name] is not None:
            assert mu.shape == shapes[name] and mu.sharding.is_equivalent_to(shardings[name], mu.ndim)
    return tx.plan(placed)


@pytest.mark.parametrize(
    "pair", [(optax.contrib.muon, wb.sharded_muon), (optax.contrib.scale_by_muon, wb.scale_by_sharded_muon)]
)
def test_takes_every_argument_of_optax_in_its_place(pair):
    theirs, ours = (inspect.signature(f).parameters.values() for f in pair)
    assert [(p.name, p.kind, p.default) for p in theirs] == [(p.name, p.kind, p.default) for p in ours][: len(theirs)]


@pytest.mark.parametrize("explicit", [True, False])
def test_every_kind_of_leaf(explicit):
    leaves = {str(i): ((32, 64), spec, Dims()) for i, spec in enumerate([P(), P("x"), P(None, "y"), P("x", "y")])}
    leaves |= {
        "stack": ((4, 16, 32), P(None, "y"), Dims(1, 2)),
        "uneven": ((11, 16, 16), P(None, None, ("y", "x")), Dims(1, 2)),
        "experts": ((3, 4, 32, 16), P(None, "y", "x"), Dims(-2, -1)),
        "heads": ((4, 8, 3, 16), P("x", "y"), Dims((0, 1), 3)),
        "outputs": ((16, 2, 12), P("x", None, "y"), Dims(0, (2, 1))),
        "bias": ((16,), P("x"), None),
    }
    plan = compare_with_optax(leaves, "x=2,y=4", explicit)
    assert plan.adam == (("bias", "it has no matrix axes"),)


@pytest.mark.parametrize(
    "options",
    [
        {"nesterov": False, "beta": 0.8, "eps": 1e-2, "ns_steps": 7, "preconditioning": "spectral"},
        {"adaptive": True, "consistent_rms": 0.2, "ns_coeffs": "dion", "preconditioning": "schatten"},
        {"weight_decay": optax.linear_schedule(0.3, 0.1, 3),
         "weight_decay_mask": lambda p: jax.tree.map(lambda x: x.ndim == 3, p), "ns_steps": 1,
         "learning_rate": optax.linear_schedule(1.0, 0.1, 4)},
        {"preconditioning": "aol", "ns_coeffs": [(3.0, -3.2, 1.2), (2.0, -1.5, 0.5)]},
        {"adam_b1": 0.5, "adam_b2": 0.9, "adam_eps_root": 0.1, "adam_weight_decay": 0.2, "adam_learning_rate": 3.0,
         "learning_rate": optax.linear_schedule(1.0, 0.1, 4)},
    ],
    ids=lambda options: ",".join(options),
)  # fmt: skip
def test_options(options):
    leaves = {
        "tall": ((3, 48, 16), P(None, "x"), Dims(1, 2)),
        "square": ((16, 16), P(None, "x"), Dims()),
        "long": ((8, 4096), P(None, "x"), Dims()),
        "bias": ((16,), P(), None),
    }
    plan = compare_with_optax(leaves, "x=4", steps=3, **options)
    assert {bucket.strategy for bucket in plan.buckets} == {"all-to-all", "sharded"}


@pytest.mark.parametrize(
    "shape, spec, sizes, strategy",
    [
        ((512, 512), P("x", "y"), "x=2,y=2,z=2", "sharded"),
        ((36, 4001), P("x"), "x=3,y=2", "sharded"),
        ((8, 128, 256), P(), "x=8", "shared"),
        ((8, 200, 520), P(None, "x"), "x=8", "all-to-all"),
        ((8, 4, 4), P(), "x=8", "local"),
        ((8, 32, 32), P("x"), "x=8", "local"),
    ],
)
def test_strategy_follows_cost(shape, spec, sizes, strategy):
    plan = compare_with_optax({"w": (shape, spec, Dims(-2, -1))}, sizes, steps=1)
    assert [bucket.strategy for bucket in plan.buckets] == [strategy]


def test_small_buckets_loop_over_long_stacks():
    leaves = {name: ((count, 8, 24), P(None, "x"), Dims(1, 2)) for name, count in [("a", 14), ("b", 3), ("c", 6)]}
    plan = compare_with_optax(leaves, "x=4", ours={"bucket_bytes": 1})
    assert [(bucket.count, bucket.rounds) for bucket in plan.buckets] == [(4, 3), (4, 1), (4, 1), (3, 1)]


def test_a_stack_is_separate_updates_and_eager_mode_works():
    stack = random_tree({"w": (4, 16, 32)}, 0)["w"]
    tx, peer = wb.sharded_muon(1.0, muon_weight_dimension_numbers=Dims(1, 2)), optax.contrib.muon(1.0)
    updates, _ = tx.update(stack, tx.init(stack), stack)
    for matrix, update in zip(stack, updates):
        assert relative_error(update, peer.update(matrix, peer.init(matrix), matrix)[0]) < 1e-4


def test_complex_leaves():
    real, imaginary = random_tree({"real": (24, 8), "imaginary": (24, 8)}, 0).values()
    w = jnp.asarray(real + 1j * imaginary)
    ours, theirs = (tx.update(w, tx.init(w), w)[0] for tx in (wb.sharded_muon(1.0), optax.contrib.muon(1.0)))
    assert relative_error(ours, theirs) < 1e-4
    for dtype in ("bfloat16", "float16"):
        with pytest.raises(wb.WorkbenchError, match="is complex"):
            wb.sharded_muon(1.0, ns_dtype=dtype).plan(w)


@pytest.mark.parametrize("preconditioning", ["frobenius", "spectral", "aol", "schatten"])
def test_zero_gradient_gives_zero_update(preconditioning):
    zeros = jax.device_put(np.zeros((16, 64), "float32"), NamedSharding(wb.make_mesh("x=2"), P("x")))
    tx = wb.sharded_muon(1.0, preconditioning=preconditioning)
    assert not np.asarray(jax.jit(tx.update)(zeros, tx.init(zeros), zeros)[0]).any()


def test_auto_axes_without_shardings_are_right_and_warn():
    w = random_tree({"w": (32, 64)}, 0)["w"]
    placed = jax.device_put(w, NamedSharding(wb.make_mesh("x=8", explicit=False), P("x")))
    tx, peer = wb.sharded_muon(1.0), optax.contrib.muon(1.0)
    with pytest.warns(UserWarning, match="shardings="):
        update, _ = jax.jit(tx.update)(placed, tx.init(placed), placed)
    assert relative_error(update, peer.update(w, peer.init(w), w)[0]) < 1e-4


def test_stacks_sent_to_adam_by_default_draw_a_warning():
    with pytest.warns(UserWarning, match="AdamW gets layers/up"):
        wb.sharded_muon(1.0).init({"layers": {"up": jnp.zeros((2, 4, 4))}})


@pytest.mark.parametrize(
    "options, message",
    [
        ({"ns_coeffs": "polar"}, "polar_express"),
        ({"preconditioning": "frobenious"}, "frobenius"),
        ({"ns_steps": -1}, "ns_steps must be a whole number"),
        ({"ns_steps": 2.5}, "ns_steps must be a whole number"),
        ({"ns_steps": "five"}, "ns_steps must be a whole number"),
        ({"ns_coeffs": [1, 2, "c"]}, "three numbers"),
        ({"ns_form": "gramm"}, "auto, plain"),
        ({"bucket_bytes": -1}, "bucket_bytes must be a finite number of 0 or more"),
        ({"ns_dtype": "int8"}, "bfloat16"),
        ({"muon_weight_dimension_numbers": {"w": Dims(0, 0)}}, "'w' of shape"),
        ({"muon_weight_dimension_numbers": {"v": Dims()}}, "no entry for the leaf 'w'"),
        ({"muon_weight_dimension_numbers": {"w": wb.MatrixAxes(0, 1, 3)}}, "add up to its 8 columns"),
        ({"orthogonalize": lambda x: x.T}, "Keep the shape"),
    ],
)
def test_bad_arguments(options, message):
    params = {"w": jnp.ones((4, 8))}
    with pytest.raises(wb.WorkbenchError, match=message):
        tx = wb.sharded_muon(1.0, **options)
        tx.update(params, tx.init(params), params)


def test_nnx_optimizer_steps_saves_and_restores(tmp_path):
    def build(tx, spec=None):
        model = nnx.Linear(16, 32, kernel_metadata={"out_sharding": spec} if spec else {}, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        grads = jax.tree.map(lambda p: jnp.cos(40 * p), nnx.state(model, nnx.Param))
        optimizer.update(model, grads)

    peer = build(optax.contrib.muon(0.001))
    step(*peer), step(*peer)
    with jax.set_mesh(wb.make_mesh("x=8")):
        first, second = (build(wb.sharded_muon(0.001), ("x", None)) for _ in range(2))
        step(*first)
        ocp.save(tmp_path / "saved", jax.tree.leaves(nnx.state(first)))
        like, structure = jax.tree.flatten(nnx.state(second))
        nnx.update(second, structure.unflatten(ocp.load(tmp_path / "saved", like)))
        step(*second)
    for actual, expected in zip(jax.tree.leaves(nnx.state(second[0])), jax.tree.leaves(nnx.state(peer[0]))):
        assert relative_error(actual, expected) < 1e-4


def test_momentum_dtype():
    w = jnp.asarray(random_tree({"w": (8, 16)}, 0)["w"])
    results = []
    for tx in (wb.sharded_muon(1.0, mu_dtype="bfloat16"), optax.contrib.muon(1.0, mu_dtype="bfloat16")):
        _, state = tx.update(w, tx.init(w), w)
        results.append(tx.update(jnp.sin(w), state, w)[0])
        assert state.inner_states["muon"].inner_state[0].mu.dtype == jnp.bfloat16
    assert relative_error(*results) < 1e-4


def test_gradients_with_another_dtype_and_sharding_than_the_momentum():
    w = random_tree({"w": (16, 32)}, 0)["w"]
    gradient, tx, peer = jnp.sin(w).astype("bfloat16"), wb.sharded_muon(1.0), optax.contrib.muon(1.0)
    expected, _ = peer.update(gradient.astype("float32"), peer.init(w), w)
    with jax.set_mesh(wb.make_mesh("x=4")):
        params = jax.device_put(w, P("x"))
        actual, _ = jax.jit(tx.update)(jax.device_put(gradient, P()), tx.init(params), params)
    assert actual.dtype == jnp.float32 and relative_error(actual, expected) < 1e-2
