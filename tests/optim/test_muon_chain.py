"""Muon as a part among optax's: chained, injected, and taking over a state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from optax.contrib import MuonDimensionNumbers as Dims
from test_muon import compare_with_optax, random_tree, relative_error

import workbench as wb
from workbench.optim.distribute.placement import MAX_POOLS

SHAPES = {"wide": (16, 64), "tall": (32, 16), "bias": (16,)}


def assert_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert ours.dtype == theirs.dtype and (np.array_equal(ours, theirs) or relative_error(ours, theirs) < 1e-4)


def test_the_part_takes_optaxs_arguments_and_chains_like_it():
    params = random_tree({"w": (4, 16, 64)}, 0)
    placed = jax.device_put(params, NamedSharding(wb.make_mesh("x=4"), P(None, "x")))
    arguments = (3.0, -3.2, 1.2), 4, 0.8, 1e-3
    ours, theirs = (
        optax.chain(
            optax.clip(0.5),
            make(*arguments, adaptive=True, weight_dimension_numbers={"w": Dims(1, 2)}),
            optax.add_decayed_weights(0.1),
            optax.scale(-0.02),
        )
        for make in (wb.scale_by_sharded_muon, optax.contrib.scale_by_muon)
    )
    state, their_state = ours.init(placed), theirs.init(params)
    for _ in range(2):
        actual, state = jax.jit(ours.update)(placed, state, placed)
        expected, their_state = theirs.update(params, their_state, params)
        assert_close(actual, expected)


def test_the_part_names_a_leaf_that_is_no_matrix():
    params, tx = random_tree(SHAPES, 0), wb.scale_by_sharded_muon()
    with pytest.raises(wb.WorkbenchError, match="'bias' of shape .* optax.partition"):
        tx.update(params, tx.init(params))


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 0.1},
        {"learning_rate": optax.linear_schedule(1.0, 0.1, 4), "weight_decay": 0.1},
        {
            "learning_rate": 0.1,
            "weight_decay": optax.linear_schedule(0.3, 0.1, 3),
            "weight_decay_mask": lambda params: jax.tree.map(lambda x: x.shape[0] == 16, params),
        },
    ],
)
def test_a_run_can_switch_from_optax_and_back(options):
    params, ours, theirs = random_tree(SHAPES, 0), wb.sharded_muon(**options), optax.contrib.muon(**options)
    state = their_state = theirs.init(params)
    for step, tx in enumerate([theirs, ours, ours, theirs]):
        grads = random_tree(SHAPES, step + 1)
        actual, state = jax.jit(tx.update)(grads, state, params)
        expected, their_state = jax.jit(theirs.update)(grads, their_state, params)
        assert_close((actual, state), (expected, their_state))


@pytest.mark.parametrize("weight_decay, counts", [(0.0, []), (0.1, ["[1].count"])])
def test_the_state_has_the_released_paths(weight_decay, counts):
    state = wb.sharded_muon(optax.constant_schedule(0.1), weight_decay=weight_decay).init(random_tree(SHAPES, 0))
    stages = state.inner_states["muon"].inner_state
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(stages)]
    assert paths == ["[0].count", "[0].mu['tall']", "[0].mu['wide']", *counts] and len(stages) == 1 + len(counts)


@pytest.mark.parametrize(
    "options, static",
    [
        ({}, ()),
        ({"ns_steps": 7, "preconditioning": "aol"}, ()),
        ({"ns_coeffs": "dion"}, ()),
        ({"ns_coeffs": np.float32([3.0, -3.2, 1.2])}, ()),
        ({"ns_coeffs": jnp.array([(3.0, -3.2, 1.2), (2.0, -1.5, 0.5)])}, ()),
        ({"ns_coeffs": jnp.array([3.0, -3.2, 1.2])}, "ns_steps"),
    ],
)
def test_injected_hyperparameters_may_change_between_steps(options, static):
    params = random_tree(SHAPES, 0)
    placed = jax.device_put(params, NamedSharding(wb.make_mesh("x=2"), P("x")))
    ours, theirs = (optax.inject_hyperparams(f, static)(0.5, **options) for f in (wb.sharded_muon, optax.contrib.muon))
    states, update = [ours.init(placed), theirs.init(params)], jax.jit(ours.update)
    structure = jax.tree.structure(states[0])
    for _ in range(2):
        actual, states[0] = update(placed, states[0], placed)
        expected, states[1] = jax.jit(theirs.update)(params, states[1], params)
        assert_close(actual, expected)
        assert jax.tree.structure(states[0]) == structure
        for state in states:
            state.hyperparams["weight_decay"] += 0.1
            if not static:
                state.hyperparams["ns_steps"] += 1


@pytest.mark.parametrize("preconditioning", ["frobenius", "aol"])
@pytest.mark.thorough
def test_many_shapes_share_few_iterations(preconditioning):
    shapes = [(8 * (4 + i % 5), 8 * (2 + i // 5)) for i in range(40)]
    leaves = {str(i): (shape, P("x"), Dims()) for i, shape in enumerate(shapes)}
    plan = compare_with_optax(leaves, "x=2", steps=1, preconditioning=preconditioning)
    assert len({bucket.pool for bucket in plan.buckets}) <= MAX_POOLS


def test_a_dimension_that_does_not_divide_is_replicated():
    params = random_tree({"w": (32, 32)}, 0)
    shardings = {"w": NamedSharding(wb.make_mesh("x=3", explicit=False), P("x"))}
    ours, theirs = wb.sharded_muon(0.1, shardings=shardings), optax.contrib.muon(0.1)
    assert_close(*(jax.jit(tx.update)(params, tx.init(params), params)[0] for tx in (ours, theirs)))
