"""The built-in mixture of experts, against a dense reference in which every token meets every expert."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gradients import assert_close, gradients
from helpers import assert_same_losses, needs_gpu_compiler, uninterrupted
from jax.sharding import PartitionSpec as P

import workbench as wb
from workbench.lm.model.experts import grouped, mixture
from workbench.sharding.rules import use_rules

ROWS, TIME, WIDTH, EXPERTS, HIDDEN = 4, 16, 12, 8, 10


def dense(config, h, w):
    """Returns the answers, the summed balance loss, and how many choices were dropped."""
    chances = jax.nn.softmax(h @ w["router"])
    is_chosen = chances >= jnp.sort(chances)[:, -config.top_k, None]
    gates = chances * is_chosen / ((chances * is_chosen).sum(-1, keepdims=True) if config.normalize_top_k else 1)
    by_row = is_chosen.reshape(ROWS, TIME, EXPERTS)
    has_room = (by_row.cumsum(1) <= np.ceil((config.capacity or 99) * config.top_k * TIME / EXPERTS)).reshape(
        gates.shape
    )
    hidden = jax.nn.silu(jnp.einsum("nd,edf->nef", h, w["expert_gate"])) * jnp.einsum("nd,edf->nef", h, w["expert_up"])
    answers = jnp.einsum("ne,nef,efd->nd", gates * has_room, hidden, w["expert_down"])
    balance = EXPERTS * (by_row.mean(1) / config.top_k * chances.reshape(by_row.shape).sum(1)).sum()
    return answers, balance, (is_chosen & ~has_room).sum()


@pytest.mark.parametrize(
    "sizes, settings, favour",
    [
        ("data=1", {"top_k": 3, "normalize_top_k": False}, 0),
        ("expert=4,tensor=2", {"top_k": 2}, 9),  # all tokens choose one device's experts, which takes four rounds
        ("fsdp=2,expert=2", {"top_k": 2, "capacity": 1.0}, 1),
    ],
)
def test_answers_and_gradients_are_those_of_the_dense_reference(sizes, settings, favour):
    model = {"layers": 1, "width": WIDTH, "heads": 2, "experts": EXPERTS, "expert_width": HIDDEN} | settings
    config, rng = wb.load_config("tiny", {"model": model}), np.random.default_rng(0)
    shapes = {"router": (WIDTH, EXPERTS), "expert_down": (EXPERTS, HIDDEN, WIDTH)}
    w = {
        name: 0.3 * rng.standard_normal(shapes.get(name, (EXPERTS, WIDTH, HIDDEN)), "float32") for name in mixture.AXES
    }
    h, direction = rng.standard_normal((2, ROWS * TIME, WIDTH), "float32")
    h[:, 0] = 1
    w["router"][0, :2] += favour

    def ours(model, h, w):
        counted = np.ones((ROWS, TIME), bool), np.ones(ROWS, bool)
        answers, usage = mixture.mix(
            model, h, w | {"is_layer": np.ones(1, bool)}, counted, mixture.Usage.none(model, ROWS)
        )
        return answers, usage.imbalance.sum(), usage.dropped.sum()

    def results(compute):
        def loss(h, w):
            answers, balance, dropped = compute(config.model, h, w)
            return (answers * direction).sum() + balance, (answers, balance, dropped)

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(h, w)

    mesh = wb.make_mesh(sizes, explicit=False)
    h = jax.device_put(h, jax.NamedSharding(mesh, P()))
    with use_rules(mesh, config.rules):
        found = results(ours)
    assert_close(found, results(dense))
    assert (found[1][2] > 0) == ("capacity" in settings)


@pytest.mark.parametrize("form", [grouped.TILED, grouped.RAGGED], ids=["tiles", "ragged"])
def test_grouped_products_are_those_of_a_loop_over_the_groups(form):
    rng = np.random.default_rng(0)
    x, y, weights = (rng.standard_normal(shape, "float32") for shape in [(257, 3), (257, 2), (4, 3, 2)])
    product, outer = map(jax.jit, form)
    for _ in range(30):
        sizes = rng.multinomial(rng.choice([0, 5, 200, 257]), rng.dirichlet([0.3] * 4))
        is_in = np.searchsorted(np.cumsum(sizes), np.arange(257), "right")[:, None] == np.arange(4)
        assert_close(product(x, weights, sizes), np.einsum("mg,mk,gkn->mn", is_in, x, weights))
        assert_close(outer(x, y, sizes), np.einsum("mg,mk,mn->gkn", is_in, x, y))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "sizes, settings",
    [
        ("stage=2,expert=2,context=2", {"model__layers": 3, "model__capacity": 1.0}),
        ("data=2,expert=3", {"model__layers": 8, "model__remat": True}),  # which fetches weights ahead
        ("data=3", {"model__balance_rows": 2}),
    ],
)
def test_loss_gradients_and_loads_do_not_depend_on_the_mesh_or_the_microbatches(sizes, settings):
    settings = settings | {"model__experts": 6, "model__expert_width": 16, "model__balance": 0.5}
    expected = gradients("data=1", **settings)
    assert_close(gradients(sizes, train__microbatches=2, **settings), expected)
    np.testing.assert_allclose(expected.intermediates["expert_load"].sum(1), 1, rtol=1e-5)


@pytest.mark.thorough
def test_a_run_reports_each_experts_load_and_resumes_on_the_expert_axis(tmp_path):
    reference = uninterrupted(model__experts=4, train__steps=8)
    run = wb.Run.create(tmp_path, reference.config)
    run.train(4, devices=1, progress=False)
    run.train(mesh="expert=4", progress=False)
    assert_same_losses(run, reference)
    metrics = run.metrics()
    np.testing.assert_allclose(metrics.filter(like="expert_load_").sum(axis=1), 1, rtol=1e-5)
    assert (metrics.dropped_share == 0).all() and metrics.balance_loss.between(0.9, 2).all()
    assert run.sample("a", 4, temperature=0) == reference.sample("a", 4, temperature=0)


@pytest.mark.thorough
def test_flops_follow_k_and_tokens_travel_by_all_to_all():
    def audit(experts, top_k):
        model = {"layers": 1, "experts": experts, "top_k": top_k, "expert_width": 512, "context": 128}
        config = wb.load_config("tiny", {"model": model, "optimizer.name": "adamw", "train.batch_size": 16})
        return wb.audit(*wb.train_step(config, "expert=2")), wb.estimate(config, "expert=2", "cpu")

    (few, estimate), (many, _), (doubled, _) = audit(4, 2), audit(32, 2), audit(32, 4)
    assert many.flops < 1.1 * few.flops and 1.7 * many.flops < doubled.flops
    routed = [c for c in few.collectives if c.kind == "all-to-all" and c.bytes > 2**17]
    assert sum(c.total_bytes for c in routed) == 5 * (1.125 * 1024 * 2 * 48 * 4) / 2, "half of five journeys is remote"
    assert "even load" in repr(few) and "even load" in repr(estimate) and not few.is_lower_bound


@pytest.mark.thorough
@needs_gpu_compiler
@pytest.mark.skipif(not importlib.util.find_spec("tokamax"), reason="it needs the extra `kernels`")
def test_tokamaxs_kernels_compile_for_h100s_and_their_work_is_counted():
    config = wb.load_config("qwen3-30b-a3b", {"model.layers": 1, "model.experts": 16}).model
    mesh, tokens = wb.make_mesh("expert=2", explicit=False, hardware="h100"), 4096

    def loss(h, w):
        with use_rules(mesh, wb.load_config("qwen3-30b-a3b").rules):
            _, choices, gates = mixture.route(config, h, w["router"])
            return (mixture.blend(config, h, choices, gates, w).astype("float32") ** 2).sum()

    def split(*shape):
        return jax.ShapeDtypeStruct(shape, "bfloat16", sharding=jax.NamedSharding(mesh, P("expert")))

    w = {name: split(16, 2048, 768) for name in mixture.AXES} | {"expert_down": split(16, 768, 2048)}
    report = wb.audit(jax.grad(loss, (0, 1)), split(tokens, 2048), w | {"router": split(2048, 16)})
    assert not report.is_lower_bound and report.flops == pytest.approx(11 * 2 * tokens / 2 * 8 * 2048 * 768, rel=0.02)


def test_settings_that_cannot_do_what_they_suggest_are_named(tmp_path):
    with pytest.warns(UserWarning, match="has no experts, so the devices of the axis `expert` only repeat"):
        wb.estimate("tiny", "expert=2")
    config = wb.load_config("tiny", {"model": {"experts": 2, "top_k": 1, "capacity": 1.0}})
    with pytest.raises(wb.WorkbenchError, match="only the balance loss would train the router"):
        wb.Run.create(tmp_path / "run", config)
    run = wb.Run.create(tmp_path / "run", config.override({"model.top_k": 2}))
    with pytest.warns(UserWarning, match="the export drops no tokens"):
        run.export(tmp_path / "export", step=0)
