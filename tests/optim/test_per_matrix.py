"""`wb.per_matrix`, against the same transformation applied to each matrix in a Python loop."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from legibility import assert_legible

import workbench as wb
from workbench.optim.per_matrix import transform

Axes = wb.MatrixAxes
LEAVES = {
    "tall": ((5, 16, 8), P(None, "x", "y"), Axes(1, 2)),
    "rows": ((3, 8, 8), P(None, ("x", "y")), Axes(1, 2)),
    "columns": ((3, 8, 8), P(None, None, ("x", "y")), Axes(1, 2)),
    "inner": ((2, 6, 3, 4), P(None, None, None, "y"), Axes(1, (2, 3))),
    "experts": ((3, 4, 8, 6), P(None, "y", "x"), Axes(3, 2)),
    "fused": ((8, 12), P(None, "y"), Axes(0, 1, splits=(8, 4))),
}


def lopsided(reads_params=True):
    """It depends on the order of rows and columns, on transposing, on the parameters and on every earlier step."""

    def init(param):
        return {"count": 0, "left": jnp.eye(len(param)), "first": param[0], "key": jax.random.key(3)}

    def update(grad, state, param=None, *, gain=1.0, **_):
        left = jax.lax.cond(state["count"] % 2 == 0, lambda: 0.5 * state["left"] + grad @ grad.T, lambda: state["left"])
        key, draw = jax.random.split(state["key"])
        step = 0.1 * left @ jnp.cumsum(grad, axis=1) + state["first"] + gain * jax.random.uniform(draw)
        state = state | {"count": state["count"] + 1, "left": left, "key": key}
        return step + jnp.roll(param, 1, axis=0) if reads_params else step, state

    return optax.GradientTransformationExtraArgs(init, update)


def draw(leaves, seed):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, "float32") for name, (shape, _, _) in leaves.items()}


def as_matrices(x, axes):
    sides = [np.atleast_1d(side).tolist() for side in axes[:2]]
    moved = np.moveaxis(x, sum(sides, []), range(-len(sum(sides, [])), 0))
    matrices = moved.reshape(-1, *(np.prod([x.shape[dim] for dim in side]) for side in sides))
    cuts = [] if axes.splits == 1 else np.cumsum(axes.splits)[:-1]
    return [part for matrix in matrices for part in np.split(matrix, cuts, axis=1)]


def in_a_loop(leaves, params, steps):
    """Returns each leaf's last updates and states, matrix by matrix."""
    inner, results = lopsided(), {}
    update = jax.jit(inner.update)
    for name, (_, _, axes) in leaves.items():
        results[name] = []
        for index, param in enumerate(as_matrices(params[name], axes)):
            state = inner.init(param)
            for grads in steps:
                step, state = update(as_matrices(grads[name], axes)[index], state, param, gain=2.0)
            results[name].append((step, state))
    return results


def on_mesh(leaves, sizes, explicit=False, inner=None, **options):
    mesh = wb.make_mesh(sizes, explicit=explicit)
    shardings = {
        name: NamedSharding(mesh, wb.resolve_spec(wb.filter_spec(spec, mesh), [], mesh, shape))
        for name, (shape, spec, _) in leaves.items()
    }
    axes = {name: axes for name, (_, _, axes) in leaves.items()}
    return wb.per_matrix(inner or lopsided(), axes, None if explicit else shardings, **options), shardings


def check_against_a_loop(leaves, *meshes, **options):
    """Takes two steps on each mesh, and carries the state over by name."""
    params, state = draw(leaves, 0), None
    steps = [draw(leaves, 1 + step) for step in range(2 * len(meshes))]
    for number, sizes in enumerate(meshes):
        tx, shardings = on_mesh(leaves, sizes, **options)
        placed = jax.device_put(params, shardings)
        state = tx.init(placed).filled_from(state.by_name()) if state else tx.init(placed)
        for grads in steps[2 * number : 2 * number + 2]:
            updates, state = tx.update(jax.device_put(grads, shardings), state, placed, gain=2.0, name="text")
    named = state.by_name()
    for name, expected in in_a_loop(leaves, params, steps).items():
        for found, (step, _) in zip(as_matrices(np.asarray(updates[name]), leaves[name][2]), expected, strict=True):
            np.testing.assert_allclose(found, step, rtol=1e-4, atol=1e-4)
        parts = named[name] if isinstance(named[name], tuple) else [named[name]]
        lefts = [left for part in parts for left in np.reshape(part["left"], (-1, *part["left"].shape[-2:]))]
        np.testing.assert_allclose(lefts, [state["left"] for _, state in expected], rtol=1e-4, atol=1e-4)
        assert all((np.asarray(part["count"]) == len(steps)).all() for part in parts)
    return tx.plan(placed)


def test_every_kind_of_leaf_gets_the_updates_of_a_loop():
    check_against_a_loop(LEAVES, "x=2,y=4", explicit=True)


@pytest.mark.filterwarnings("ignore:dimension")
@pytest.mark.thorough
def test_the_state_moves_between_meshes_by_name():
    leaves = {name: LEAVES[name] for name in ("experts", "fused")}
    check_against_a_loop(leaves, "x=2,y=2", "x=3", "x=1")


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_long_stacks_loop_and_accelerators_batch(platform, monkeypatch):
    """Virtual devices pose as GPUs."""
    monkeypatch.setattr(transform, "target_device", lambda *_: types.SimpleNamespace(platform=platform, device_kind=""))
    plan = check_against_a_loop({"long": ((51, 8, 4), P(None, "x"), Axes(1, 2))}, "x=2", bucket_bytes=6000)
    assert [(bucket.rounds, bucket.owners) for bucket in plan.buckets] == [(12, (2, 2)), (1, (2, 1))]


def test_a_batch_still_branches_on_the_step_count(monkeypatch):
    monkeypatch.setattr(transform, "target_device", lambda *_: types.SimpleNamespace(platform="gpu", device_kind=""))
    tx, params = wb.per_matrix(lopsided(), Axes(1, 2)), jnp.ones((4, 8, 8))
    text = str(jax.make_jaxpr(tx.update)(params, jax.eval_shape(tx.init, params), params))
    assert "cond[" in text and "f32[4,8,8] = dot_general" in text


@pytest.mark.parametrize("reads_params", [False, True])
def test_only_gradients_updates_and_parameters_that_are_read_travel(reads_params):
    leaves = {"w": ((8, 64, 128), P(None, "x"), Axes(1, 2))}
    tx, shardings = on_mesh(leaves, "x=8", inner=lopsided(reads_params))
    params = jax.device_put(draw(leaves, 0), shardings)
    report = wb.audit(tx.update, params, tx.init(params), params)
    assert report.bytes == tx.plan(params).bytes == (2 + reads_params) * 64 * 128 * 4 * 7 / 8


def test_owners_share_the_state_evenly_and_a_figure_shows_it():
    leaves = {
        f"{rows}x{columns}": ((3, rows, columns), P(), Axes(1, 2)) for rows in (64, 96) for columns in (8, 16, 32)
    }
    tx, shardings = on_mesh(leaves, "x=6")
    shapes = {name: jax.ShapeDtypeStruct(shape, "float32") for name, (shape, _, _) in leaves.items()}
    plan = tx.plan(shapes)
    held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(tx.init, shapes))) / 6
    needed = sum(3 * 4 * (rows**2 + columns) for (_, rows, columns), _, _ in leaves.values()) / 6
    assert held == plan.state_bytes.max() < 1.2 * needed and plan.flops.max() < 1.35 * plan.flops.mean()
    assert_legible(wb.show(plan))


def test_it_chains_within_a_partition_and_takes_traced_settings():
    """Adam looks at one weight at a time, so it gives the same with and without owners."""
    sharding = NamedSharding(wb.make_mesh("x=4", explicit=False), P("x"))
    params = jax.device_put({"w": draw(LEAVES, 0)["fused"], "bias": np.ones(8, "float32")}, sharding)

    def last_updates(wrap):
        def make(b1):
            matrices = optax.chain(wrap(optax.scale_by_adam(b1)), optax.scale(-0.1))
            return optax.partition({"w": matrices, "bias": optax.sgd(0.1)}, {"w": "w", "bias": "bias"})

        tx = optax.inject_hyperparams(make)(b1=0.7)
        update = jax.jit(tx.update)
        _, state = update(params, jax.jit(tx.init)(params))
        return update(optax.tree.scale(-2, params), state)[0]

    found = last_updates(lambda inner: wb.per_matrix(inner, shardings=sharding))
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-5), found, last_updates(lambda inner: inner))


def test_a_transformation_may_have_no_state_and_need_an_extra_argument():
    inner = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda grad, state, _, *, value: (value * grad.T, state)
    )
    tx, square = wb.per_matrix(inner), np.arange(4.0, dtype="float32").reshape(2, 2)
    updates, state = tx.update(square, tx.init(square), value=3.0)
    assert np.array_equal(updates, 3 * square.T) and state.by_name() == {"matrix": ()}


def test_mistakes_are_named():
    square, tx = {"w": jnp.ones((4, 4))}, wb.per_matrix(optax.trace(0.9))
    state = tx.init(square)
    sharded = jax.device_put(square, NamedSharding(wb.make_mesh("x=2"), P("x")))
    growing = optax.GradientTransformation(lambda _: 0, lambda grad, state, _: (grad, grad))
    for mistake, message in [
        (lambda: wb.per_matrix(optax.adam), "must be an optax transformation"),
        (lambda: tx.init({"bias": jnp.ones(4)}), "'bias' of shape .* has no matrix axes"),
        (lambda: tx.update({"w": jnp.ones((4, 2))}, state), r"gradient 'w' is \(4, 2\)"),
        (lambda: tx.update(square, square), "what tx.init returned"),
        (lambda: tx.update(sharded, state), "made for one device.*filled_from"),
        (lambda: state.filled_from({}), "state of 'w' is missing"),
        (lambda: jax.jit(type(state).by_name)(state), "outside jax.jit"),
        (lambda: wb.per_matrix(optax.stateless(lambda grad, _: grad[0])).init(square), "same shape"),
        (lambda: wb.per_matrix(growing).init(square), r"after an update it is float32\[4,4\]"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            mistake()


def test_extra_arguments_may_mix_numbers_with_other_values():
    def update(grad, state, _, *, how):
        return grad * how["gain"] * len(how["name"]) * sum(how["flags"]), state

    tx = wb.per_matrix(optax.GradientTransformationExtraArgs(optax.init_empty_state, update))
    ones = jnp.ones((2, 2))
    updates, _ = tx.update(ones, tx.init(ones), how={"gain": 5.0, "name": "abc", "flags": [True, True]})
    np.testing.assert_array_equal(updates, 30 * ones)


def test_a_state_that_would_lose_precision_is_refused():
    summing = optax.GradientTransformation(jnp.ones_like, lambda grad, total, _: (grad, total + jnp.float32(1e-3)))
    tx, ones = wb.per_matrix(summing), jnp.ones((2, 2), jnp.bfloat16)
    with pytest.raises(wb.WorkbenchError, match=r"was bfloat16\[2,2\], and after an update it is float32"):
        tx.update(ones, tx.init(ones))


def test_a_closure_that_jax_cannot_take_is_explained():
    replicated = NamedSharding(wb.make_mesh("x=2"), P())
    ones, rate = jnp.ones((2, 2), device=replicated), jnp.ones((), device=replicated)
    with pytest.raises(wb.WorkbenchError, match="cannot close over an array of the mesh"):
        tx = wb.per_matrix(optax.scale(rate))
        tx.update(ones, tx.init(ones))
