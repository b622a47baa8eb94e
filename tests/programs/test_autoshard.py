"""A plan gives one device's numbers, and its printed text gives its traffic."""

import ast
import types
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import small_steps
from flax import linen, nnx
from flax.training.train_state import TrainState
from helpers import needs_gpu_compiler
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from legibility import assert_legible

import workbench as wb

X = small_steps.normal(0, 16, 32)
# Its links are so quick that splitting the weights pays even for small models.
SMALL_CHIP = wb.Hardware("small chip", 1e9, 1e9, 1e9, 1e11, latency=0)


def assert_close(actual, expected):
    ours, theirs = (jax.tree.leaves(eqx.filter(tree, eqx.is_array)) for tree in (actual, expected))
    for left, right in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(left, right, atol=2e-5)


def pasted(plan, make):
    """Does what the printed plan says to a copy of the step's file, and returns the step that this gives."""
    lines = Path(small_steps.__file__).read_text().splitlines()
    for expression, _ in reversed(plan.constraints):
        assert f"small_steps.py:{expression.line}: pin({expression.text}, " in str(plan)
    tree = ast.parse("\n".join(lines))
    codes = {tuple(each.expression[1:]): each.code for each in plan.constraints}

    class Wrapping(ast.NodeTransformer):
        def generic_visit(self, node):
            place = tuple(getattr(node, key, None) for key in ("lineno", "end_lineno", "col_offset", "end_col_offset"))
            node = super().generic_visit(node)
            if place in codes and isinstance(node, ast.expr):
                call = ast.parse(codes[place], mode="eval").body
                call.args[0] = node
                return call
            return node

    module = types.ModuleType("edited")
    exec(ast.unparse(Wrapping().visit(tree)), vars(module))
    step, batch, state = getattr(module, make.__name__)()
    setup, _, rest = str(plan).partition("in_shardings = [")
    exec(setup, vars(module))
    names = vars(module) | {"step": step, "batch": batch, "state": state}
    exec("in_shardings = [" + rest, names)
    return names["sharded_step"].lower(batch, state)


@pytest.mark.parametrize(
    "make, where",
    [
        (small_steps.transformer, {"devices": 8}),
        pytest.param(small_steps.transformer, {"devices": 6}, marks=pytest.mark.thorough),
        pytest.param(small_steps.transformer, {"mesh": "x=2,y=4"}, marks=pytest.mark.thorough),
        (small_steps.microbatches, {"devices": 4}),
    ],
)
def test_a_plan_gives_one_devices_numbers_and_its_text_gives_its_traffic(make, where):
    step, batch, state = make()
    expected = jax.jit(step)(batch, state)
    plan = wb.autoshard(step, batch, state, hardware=SMALL_CHIP, **where)
    assert plan.constraints and not plan.unwritten and plan.donate_argnums == (1,)
    assert plan.report.flops < 1.3 * wb.audit(step, batch, state).flops / plan.mesh.size
    placed = jax.device_put((batch, state), plan.in_shardings)
    assert wb.audit(plan.step, *placed).bytes == wb.audit(pasted(plan, make)).bytes == plan.report.bytes
    assert jax.tree.leaves(plan.in_shardings[1]["params"]) == jax.tree.leaves(plan.in_shardings[1]["moments"])
    assert_close(jax.jit(lambda *args: plan.step(*args))(*placed), expected)
    assert_close(plan.step(*placed), expected)
    assert jax.tree.leaves(placed[1])[0].is_deleted()
    if make is small_steps.transformer:
        assert all(sharding.spec[0] is None for sharding in plan.in_shardings[1]["params"]["blocks"].values())
        table = plan.table()
        assert table.why[0] == "" and table.why[1:].str.endswith(".").all() and table.compiled[0]
        assert table.seconds[0] == table.query("compiled and fits").seconds.min()
        assert_legible(wb.show(plan))


def test_linen():
    model = linen.Sequential([linen.Dense(64), linen.gelu, linen.Dense(32)])

    def step(state, x):
        loss, grads = jax.value_and_grad(lambda params: state.apply_fn(params, x).var())(state.params)
        return state.apply_gradients(grads=grads), loss

    state = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), X), tx=optax.adam(1e-3))
    expected = jax.jit(step)(step(state, X)[0], X)
    plan = wb.autoshard(jax.jit(step), state, X, devices=4, hardware=SMALL_CHIP)
    assert_close(plan.step(plan.step(state, X)[0], X), expected)


def test_nnx_changes_its_objects_in_place():
    def build():
        model = nnx.Sequential(nnx.Linear(32, 64, rngs=nnx.Rngs(0)), nnx.gelu, nnx.Linear(64, 32, rngs=nnx.Rngs(1)))
        return model, nnx.Optimizer(model, small_steps.OPTIMIZER, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: model(x).var())(model)
        optimizer.update(model, grads)
        return loss

    ours, theirs = build(), build()
    plan = wb.autoshard(step, *ours, X, devices=4, hardware=SMALL_CHIP)
    assert_close([plan.step(*ours, X) for _ in range(2)], [step(*theirs, X) for _ in range(2)])
    assert_close(ours, theirs)
    assert wb.audit(plan.step, *ours, X).bytes == plan.report.bytes > 0


def test_equinox_with_a_function_in_its_model_and_a_vmap():
    @eqx.filter_jit
    def step(model, x):
        loss, grads = eqx.filter_value_and_grad(lambda model: jax.vmap(model)(x).var())(model)
        return eqx.apply_updates(model, jax.tree.map(lambda grad: -0.1 * grad, grads)), loss

    model = eqx.nn.MLP(32, 32, 64, 2, key=jax.random.key(0))
    expected = step(model, X)
    plan = wb.autoshard(step, model, X, devices=4, hardware=SMALL_CHIP)
    result = plan.step(model, X)
    assert_close(result, expected)
    assert result[0].activation is model.activation and plan.report.flops < wb.audit(step, *expected[:1], X).flops / 3


def test_given_specs_and_constraints_are_kept_and_a_plain_layer_is_not_donated():
    mesh = wb.make_mesh("data=2,model=4")

    def layer(up, down, x):
        return x + jax.lax.with_sharding_constraint(x @ up, P("data", "model")) @ down

    up = jax.ShapeDtypeStruct((32, 64), "float32", sharding=NamedSharding(mesh, P(None, "model")))
    plan = wb.autoshard(layer, up, small_steps.normal(1, 64, 32), X)
    assert [sharding.spec for sharding in plan.in_shardings[::2]] == [P(None, "model"), P("data", None)]
    assert plan.in_shardings[1].spec[0] == "model" and plan.donate_argnums == ()
    assert [each.expression.text[-6:] for each in plan.constraints] == ["@ down"]


def product(x, w):
    return x @ w


def test_a_gradient_is_not_state_though_a_penalty_flows_into_it():
    gradient = jax.grad(lambda w, x: (x @ w).var() + jnp.square(w).sum())
    assert wb.autoshard(gradient, X.T, X, devices=1).donate_argnums == ()


def test_state_may_be_returned_in_another_order():
    def step(w, average, moments, x):
        updates, moments = optax.adam(0.1).update(jax.grad(lambda w: (x @ w).var())(w), moments)
        return moments, 0.9 * average + 0.1 * (w + updates), w + updates

    mesh = wb.make_mesh("data=2")
    w, average = (jax.device_put(X.T, NamedSharding(mesh, spec)) for spec in (P(), P("data")))
    plan = wb.autoshard(step, w, average, optax.adam(0.1).init(X.T), X)
    assert plan.donate_argnums == (0, 1, 2) and plan.out_shardings == plan.in_shardings[2::-1]


def test_an_expression_with_no_source_is_given_by_its_columns():
    plan = wb.autoshard(eval("lambda x, w: (x @ w).sum()"), X[:3], X.T, devices=2, hardware=SMALL_CHIP)
    assert "<string>:1: pin(<columns 15 to 19>, " in str(plan)


def test_arrays_that_set_mesh_replicates_are_planned_and_explicit_ones_must_be_placed():
    with jax.set_mesh(wb.make_mesh("data=4", explicit=True)):
        args = jnp.ones((64, 8)), jnp.ones((8, 1))
        plan = wb.autoshard(product, *args, hardware=SMALL_CHIP)
        assert plan.in_shardings[0].spec == P("data", None)
        assert_close(plan.step(*jax.device_put(args, plan.in_shardings)), product(*args))
        with pytest.raises(wb.WorkbenchError, match=r"device_put\(args, plan.in_shardings\)"):
            plan.step(jax.device_put(args[0], P("data")), args[1])


def test_a_shard_map_gives_its_mesh():
    mesh = wb.make_mesh("rows=2", explicit=False)
    step = jax.shard_map(product, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
    assert wb.autoshard(step, X, X.T).mesh == mesh


def test_the_text_calls_the_step_by_its_name_and_says_if_the_work_is_not_split():
    text = str(wb.autoshard(product, X, X.T, devices=5))
    assert "jax.jit(product, " in text and "80% of each device's arithmetic repeats" in text
    text = str(wb.autoshard(lambda x, step: x / step, X, 3, devices=1))
    assert "jax.eval_shape(step_fn, x, step)" in text and "repeats" not in text


def test_what_a_plan_cannot_take_is_explained():
    for step in (jax.jit(lambda x, n: x * n, static_argnums=1), lambda x, n: x if n else -x, lambda x, n: jnp.ones(n)):
        with pytest.raises(wb.WorkbenchError, match="traces Python numbers: n. Bind"):
            wb.autoshard(step, X, 2)
    rows = jax.device_put(X, NamedSharding(wb.make_mesh("rows=4", explicit=True), P("rows")))
    with pytest.raises(wb.WorkbenchError, match="the mesh's axes are data"):
        wb.autoshard(product, rows, X.T, mesh="data=4")
    with pytest.raises(wb.WorkbenchError, match="in place of reshard"):
        wb.autoshard(lambda x: jax.sharding.reshard(x, P(None, "rows")), rows)


def test_when_nothing_fits_it_says_what_comes_closest():
    chip = wb.Hardware("tiny chip", 1e9, 1e3, 1e9, 1e9)
    with pytest.raises(wb.WorkbenchError, match=r"No sharding fits in the 950 B.*The closest is .*=4.* for state"):
        wb.autoshard(*small_steps.microbatches(), devices=4, hardware=chip)


@needs_gpu_compiler
@pytest.mark.thorough
def test_a_model_that_fits_only_when_it_is_split_is_planned_for_absent_gpus():
    def loss(params, x):
        return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, params)[0].var()

    params = jax.ShapeDtypeStruct((48, 24_576, 24_576), "float32")
    step = small_steps.descending(loss, np.zeros(1))[0]
    state = {"params": params, "moments": jax.eval_shape(small_steps.OPTIMIZER.init, params)}
    plan = wb.autoshard(step, jax.ShapeDtypeStruct((98_304, 24_576), "float32"), state, devices=24, hardware="h100")
    assert plan.report.peak_bytes < 80e9 and plan.report.chip == "H100" and not plan.table().fits.all()
    assert plan.report.flops == pytest.approx(6 * 48 * 24_576**2 * 98_304 / 24, rel=0.02)


@pytest.mark.thorough
def test_a_task_with_no_specs_is_planned_for_each_mesh(tmp_path):
    def train(name, *device_counts):
        settings = {"train.task": f"{small_steps.__file__}:task", "train.steps": 2 * len(device_counts)}
        run = wb.Run.create(tmp_path / name, wb.load_config("tiny", settings))
        for number, devices in enumerate(device_counts, 1):
            run.train(2 * number, devices=devices, progress=False)
        return run

    resized, alone = train("resized", 8, 3), train("alone", 1, 1)
    np.testing.assert_allclose(resized.metrics().loss, alone.metrics().loss, atol=1e-5)
    step, state, batch = wb.train_step(resized.config, "fsdp=8")
    assert wb.audit(step, state, batch).flops < wb.audit(*wb.train_step(resized.config, "fsdp=1")).flops / 7
