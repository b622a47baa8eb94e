"""Users' slips at every public entry point. Each gets a `WorkbenchError` that names the cause."""

import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import workbench as wb
from workbench.runs.training.program import Program
from workbench.sharding.all_reduce.record import AllReduceRecord

TESTED_ELSEWHERE = {"Run", "load_config", "control_panel", "attention", "Config", "Section", "Key", "Inputs"}
TAKE_ANYTHING = {"WorkbenchError", "RunFailed", "Batch", "Maximum"}

NAN = math.nan
HUGE = 10**12
X = np.ones((8, 8), "float32")
PARAMS = {"w": X}
RULES = [("embed", "x")]
RECORD = AllReduceRecord({"devices": 8}, {}, [], [])
NO_COUNT = [None, "many", NAN, 2.5, -1, 0, True, [8], HUGE]
NO_NUMBER = [None, "0.1", NAN, math.inf, True, [0.1]]
NO_MESH = [None, 8, "", "x", "x=0", "x=2.5", (2, 4), {}, {"x": "2"}, {"x": True}, {"x": NAN}, P("x")]
NO_SPEC = [0, True, {"x": 2}, {"x"}, X, (0, 1), ["x", 1.5]]
NO_RULES = [5, "embed", ("embed", "x"), ["ab"], [("embed",)], [("embed", 0)]]
NO_SHAPE = [8, "8,8", X, (8.0, 8), ("8", 8), (-8, 8), (True, 8), (NAN,), range(HUGE)]
NO_FOLDER = [None, 8, "", ["a"], PARAMS, "absent", "gs://bucket/run", __file__]
NO_CHIP = [None, 8, "h10", {}, {"flops": 1}]
NO_CONFIG = [None, 8, "", "tyni", ["tiny"]]


def plan(**changed):
    return wb.plan_reshard(**{"shape": (8, 8), "source_spec": P("x"), "target_spec": P(), "mesh": "x=2"} | changed)


def chip(**changed):
    return wb.Hardware(
        **{"name": "mine", "flops": 1, "memory": 1, "memory_bandwidth": 1, "link_bandwidth": 1} | changed
    )


def muon(**changed):
    return wb.sharded_muon(**{"learning_rate": 0.02} | changed)


def muon_on(axes):
    return muon(muon_weight_dimension_numbers={"w": axes}).plan(PARAMS)


def update(tx, *arguments):
    """Traces an update. An ellipsis stands for the right state."""
    state = jax.eval_shape(tx.init, PARAMS)
    return jax.eval_shape(lambda own: tx.update(*(own if x is ... else x for x in arguments)), state)


def reduce(**changed):
    """Traces an all-reduce over the axis x."""
    return jax.make_jaxpr(lambda: wb.all_reduce(**{"x": X, "axis_name": "x"} | changed), axis_env=[("x", 8)])()


def keyword(function, name, values, cause=None):
    """Returns the row for one argument of a function whose other arguments have good defaults."""
    return lambda value: function(**{name: value}), values, cause or name


# For each public name, rows of: a call with one value left open, bad values for it, and what the message must say.
SLIPS = {
    "diagnose": [(wb.diagnose, [None, "step", X], "a function")],
    "autoshard": [
        (wb.autoshard, [None, "step", X], "a function"),
        (lambda v: wb.autoshard(lambda x: x, *v), [(), (X, X)], "cannot be called"),
        (lambda v: wb.autoshard(jnp.sum, X, devices=v), NO_COUNT[1:], "device"),
        (lambda v: wb.autoshard(jnp.sum, X, mesh=v), NO_MESH[1:], "mesh"),
        (lambda v: wb.autoshard(jnp.sum, X, devices=8, hardware=v), NO_CHIP[1:], "hardware|figures"),
        (lambda v: wb.autoshard(jnp.sum, X, devices=v, hardware="h100"), NO_COUNT, "devices"),
    ],
    "verify": [
        (wb.verify, [None, 8, X], "config|function"),
        (lambda v: wb.verify(lambda mesh: (jnp.sum, X), v), [8, ["x"], ["x=0"], [None]], "mesh"),
    ],
    "profile": [
        (wb.profile, [None, "step", X], "a function"),
        (lambda v: wb.profile(jnp.sum, v), [jax.ShapeDtypeStruct((8,), "float32")], "needs arrays"),
    ],
    "load_profile": [(wb.load_profile, NO_FOLDER, "path|trace|no file")],
    "load_audit": [
        (wb.load_audit, NO_FOLDER, "path|no file|neither"),
        (lambda v: wb.load_audit(".", hardware=v), [8, "h10"], "hardware"),
    ],
    "audit_explorer": [(wb.audit_explorer, [None, "audit.json", X], "a report")],
    "mark": [(lambda value: wb.mark("How many?", value, 8, ""), ["eight", [8]], "a number")],
    "setup": [keyword(wb.setup, "devices", NO_COUNT), keyword(wb.setup, "virtual", ["false"])],
    "make_mesh": [
        (wb.make_mesh, NO_MESH, "not a mesh"),
        (wb.make_mesh, [{"x": HUGE}], "Ask for fewer"),
        (lambda v: wb.make_mesh("x=-1", v), [*NO_COUNT[1:], [], [0, 1], range(HUGE), jax.devices()[:1] * 2], "device"),
        (lambda v: wb.make_mesh("x=2", explicit=v), ["h100"], "explicit"),
        (lambda v: wb.make_mesh("x=2", hardware=v), NO_CHIP[1:], "hardware"),
        (lambda v: wb.make_mesh({"x": v}, hardware="h100"), [HUGE], "16,384"),
    ],
    "filter_spec": [
        (lambda v: wb.filter_spec(v, "x=2"), NO_SPEC, "spec|name of an axis"),
        (lambda v: wb.filter_spec(P("x"), v), NO_MESH, "not a mesh"),
    ],
    "resolve_spec": [
        (lambda v: wb.resolve_spec(v, RULES, "x=2"), NO_SPEC, "spec|name of an axis"),
        (lambda v: wb.resolve_spec(["embed"], v, "x=2"), [None, *NO_RULES], "rules|name of an axis"),
        (lambda v: wb.resolve_spec(["embed"], RULES, v), [RULES, *NO_MESH], "not a mesh"),
        (lambda v: wb.resolve_spec(["embed"], RULES, "x=2", v), [(), *NO_SHAPE], "shape"),
    ],
    "constrain": [
        (lambda v: wb.constrain(X, v), [0, X, ("batch", None)], "name"),
        (lambda v: task_program(lambda key: wb.constrain(v, "batch")), [None, PARAMS], "must be an array"),
    ],
    "layout": [
        (wb.layout, [None, {}, "w", {"w": len}, np.float32], "array"),
        (lambda v: wb.layout(X, v), NO_MESH[1:], "not a mesh"),
        (lambda v: wb.layout(X, "x=2", v), NO_RULES, "rules|name of an axis"),
        (lambda v: wb.layout(X, {"x": v}).blocks, [HUGE], "devices"),
    ],
    "plan_reshard": [
        keyword(plan, "shape", [None, (0, 8), (HUGE, HUGE), *NO_SHAPE]),
        keyword(plan, "source_spec", [*NO_SPEC, P("y"), P("x", "x")], "spec|name of an axis"),
        keyword(plan, "target_spec", NO_SPEC, "spec|name of an axis"),
        keyword(plan, "mesh", [*NO_MESH, {"x": HUGE}]),
        keyword(plan, "dtype", [4, "f32", "a b, c", str, object]),
        (lambda v: plan().apply(v), [None, X.tolist(), X[0], jax.ShapeDtypeStruct(X.shape, X.dtype)], "plan moves"),
        (lambda v: plan(shape=v).apply(np.broadcast_to(X[0, 0], v)), [(HUGE, 8)], "on each device"),
    ],
    "inspect_checkpoint": [(wb.inspect_checkpoint, NO_FOLDER, "path|directory")],
    "restore_checkpoint": [
        (lambda v: wb.restore_checkpoint(v, "x=2"), NO_FOLDER, "path|directory"),
        (lambda v: wb.restore_checkpoint(".", v), NO_MESH, "not a mesh"),
        (lambda v: wb.restore_checkpoint(".", "x=2", rules=v), NO_RULES, "rules|name of an axis"),
    ],
    "audit": [
        (wb.audit, [None, "tiny", X, (jnp.sum, X)], "must be a function"),
        (lambda v: wb.audit(jnp.sum, v), ["x", P("x"), np.float32], "Each argument"),
        (lambda v: wb.audit(lambda x: x, *v), [(), (X, X)], "cannot be called"),
    ],
    "train_step": [
        (lambda v: wb.train_step(v, "fsdp=2"), NO_CONFIG, "config"),
        (lambda v: wb.train_step("tiny", v), [*NO_MESH, {"fsdp": HUGE}, "fspd=2"], "mesh|devices"),
    ],
    "show": [
        (wb.show, [None, [], {}, "a word", len, {"x": 0}], "array|mesh"),
        (wb.show, [{"x": HUGE}, wb.layout(X, {"x": HUGE})], "65,536 devices"),
    ],
    "reshard_explorer": [(wb.reshard_explorer, ["x=2", (8, 8), 0, X], "plan")],
    "sizing_explorer": [
        keyword(wb.sizing_explorer, "config", NO_CONFIG),
        keyword(wb.sizing_explorer, "devices", NO_COUNT),
        keyword(wb.sizing_explorer, "hardware", NO_CHIP, "hardware|figures"),
    ],
    "estimate": [
        (lambda v: wb.estimate(v, "fsdp=2"), NO_CONFIG, "config"),
        (lambda v: wb.estimate("tiny", v), [*NO_MESH, "fsdp=-1", {"fsdp": HUGE}], "mesh|chips"),
        (lambda v: wb.estimate("tiny", "fsdp=2", v), NO_CHIP, "hardware|figures"),
    ],
    "rank_meshes": [
        (lambda v: wb.rank_meshes(v, 8), NO_CONFIG, "config"),
        (lambda v: wb.rank_meshes("tiny", v), NO_COUNT, "devices"),
        (lambda v: wb.rank_meshes("tiny", 8, v), NO_CHIP, "hardware|figures"),
    ],
    "Hardware": [
        keyword(chip, "name", [None, 1e14]),
        keyword(chip, "flops", [None, "1e14", NAN, -1, 0, True]),
        keyword(chip, "latency", [*NO_NUMBER, -1]),
        keyword(chip, "node_size", ["8", NAN, 2.5, -1, True]),
        keyword(chip, "network_bandwidth", ["fast", NAN, -1]),
        keyword(chip, "virtual", ["no"]),
        keyword(chip, "platform", [None, "cuda"]),
    ],
    "all_reduce": [
        keyword(reduce, "x", ["x", {"w": len}], "must be an array"),
        keyword(reduce, "axis_name", [None, 0, X, "y", {"x": 8}], "axis"),
        keyword(reduce, "algorithm", [None, 1, "rign", X]),
        keyword(reduce, "table", [8, {}, "absent.json", __file__], "record"),
    ],
    "measure_all_reduce": [
        keyword(wb.measure_all_reduce, "workload", [None, 8, "", {}]),
        keyword(wb.measure_all_reduce, "overrides", [4, "devices=4", ["devices"], {4: 4}], "(?i)overrides"),
        keyword(wb.measure_all_reduce, "processes", [*NO_COUNT, 3]),
        (lambda v: wb.measure_all_reduce(overrides={v: HUGE}), ["layers", "repeats"], "layers|repeats"),
        (lambda v: wb.measure_all_reduce(overrides={"devices": v}, processes=2), [HUGE], "devices"),
        (RECORD.save, [None, 8, "", ".", f"{__file__}/record.json"], "path|folder"),
        (RECORD.table, [None, "repaly"], "mode"),
        (RECORD.fastest, [*NO_NUMBER, -1], "size"),
        (RECORD.fit, [None, "rign"], "no fit"),
        (RECORD.hardware, NO_CHIP, "hardware|figures"),
    ],
    "load_all_reduce": [(wb.load_all_reduce, [*NO_FOLDER, ".", RECORD.workload], "not a saved all-reduce record")],
    "load_workload": [
        (wb.load_workload, [None, 8, "", {}, "lama-70b"], "workload|llama-70b"),
        (lambda v: wb.load_workload("llama-70b", {"sweep_tokens": v}), [None, True, 0, "1;4", [2.5]], "sweep_tokens"),
    ],
    "sharded_muon": [
        *(keyword(muon, name, NO_NUMBER) for name in ("learning_rate", "weight_decay", "adam_weight_decay")),
        *(keyword(muon, name, NO_NUMBER[1:]) for name in ("adam_learning_rate", "consistent_rms", "bucket_bytes")),
        *(keyword(muon, name, [*NO_NUMBER, -0.1, 1]) for name in ("beta", "adam_b1", "adam_b2")),
        *(keyword(muon, name, [*NO_NUMBER, -0.1]) for name in ("eps", "adam_eps_root")),
        keyword(muon, "weight_decay_mask", ["w", ["w"]]),
        (lambda v: update(muon(orthogonalize=lambda x: v), PARAMS, ..., PARAMS), [None, X[0]], "orthogonalize"),
        (lambda v: muon().init(v), ["w", {"w": 1.0}, {"w": X.tolist()}], "must be an array"),
        (lambda v: muon().plan(v), ["w", {"w": 1.0}], "must be an array"),
        (lambda v: update(muon(), *v), [(PARAMS, PARAMS, ...), (PARAMS, None), (PARAMS, ...)], "state, params"),
        (lambda v: muon(shardings=v).plan(PARAMS), ["x", P("x"), {"v": None}], "shardings"),
    ],
    "scale_by_sharded_muon": [
        keyword(wb.scale_by_sharded_muon, "ns_coeffs", [None, 0.02, "polar", (1, 2), (NAN, 1, 1)]),
        keyword(wb.scale_by_sharded_muon, "ns_steps", [None, "five", NAN, 2.5, -1, True, [5], HUGE]),
        *(keyword(wb.scale_by_sharded_muon, name, [16, "bf16", "int8"]) for name in ("mu_dtype", "ns_dtype")),
        *(keyword(wb.scale_by_sharded_muon, name, ["false"]) for name in ("nesterov", "adaptive")),
        *(keyword(wb.scale_by_sharded_muon, name, [0.2, "svd"]) for name in ("scale", "orthogonalize")),
        *(keyword(wb.scale_by_sharded_muon, name, [None, "fast"]) for name in ("preconditioning", "ns_form")),
        (lambda v: update(wb.scale_by_sharded_muon(), PARAMS, v), [None, PARAMS], "state"),
        (lambda v: update(wb.scale_by_sharded_muon(), v, ...), [{"v": X}, {"w": X[:1]}, X], "the state has"),
    ],
    "MatrixAxes": [
        (muon_on, ["rows", 0, True, (0, 1)], "dimension.numbers"),
        (lambda v: muon_on(wb.MatrixAxes(v)), [None, "0", 0.0, True, (), 1, HUGE], "reduction.ax"),
        (lambda v: muon_on(wb.MatrixAxes(splits=v)), [*NO_COUNT[:-2], 3, (), (4.0, 4.0), HUGE], "split"),
    ],
    "per_matrix": [
        (wb.per_matrix, [None, "adam", optax.adam, PARAMS], "transformation"),
        (lambda v: wb.per_matrix(optax.identity(), v).plan(PARAMS), ["rows", 0, (0, 1)], "MatrixAxes|matrix_axes"),
        (lambda v: wb.per_matrix(optax.identity(), shardings=v).plan(PARAMS), ["x", P("x")], "shardings"),
        (lambda v: wb.per_matrix(optax.identity(), bucket_bytes=v), ["many", NAN, -1], "bucket_bytes"),
    ],
    "sweep": [
        (wb.sweep, NO_FOLDER, "sweep|path|folder"),
        (lambda v: wb.sweep("absent", v, {"seed": [0]}), NO_CONFIG, "config"),
        (lambda v: wb.sweep("absent", "tiny", v), [None, 8, "seed", {"seed": []}, {"sead": [0]}], "grid|se[ea]d"),
        (lambda v: wb.sweep("absent", "tiny", {"seed": [0]}, part=v), [8, "0/2", (2, 2), (0, 0), (0.5, 2)], "part"),
    ],
    "Task": [
        (lambda v: wb.Task(v, len, len), [None, PARAMS], "init must be a function"),
        (lambda v: wb.Task(len, len, len, v), [P("x")], "shardings must be a function"),
    ],
}


def task_program(init, batch=lambda step: X, evaluate=None):
    task = wb.Task(init, lambda state, batch, key: (state, {"loss": 0.0}), batch, evaluate=evaluate)
    with mock.patch("workbench.runs.training.program.import_task", return_value=lambda config, mesh, run: task):
        return Program(wb.load_config("tiny"), wb.make_mesh("fsdp=2", explicit=False))


def test_every_public_name_has_slips():
    assert set(SLIPS) == set(wb.__all__) - TESTED_ELSEWHERE - TAKE_ANYTHING


@pytest.mark.parametrize("name", SLIPS)
def test_slips_are_refused_by_name(name):
    missed = []
    for row, (call, values, cause) in enumerate(SLIPS[name]):
        for value in values:
            try:
                with pytest.raises(wb.WorkbenchError, match=cause):
                    call(value)
            except (Exception, pytest.fail.Exception) as error:
                missed.append(f"row {row}, {value!r:.40}: {error!r:.300}")
    assert not missed, "\n".join(missed)


def test_unusual_but_good_input_is_taken():
    assert wb.make_mesh({"x": np.int64(2), "y": -1}, np.array(jax.devices()).reshape(2, 4)).shape["y"] == 4
    assert plan(shape=[np.int32(8), 8], source_spec=["x", None], dtype=jnp.bfloat16).bytes == 64
    assert wb.resolve_spec(iter(["embed"]), dict(RULES), "x=2", np.array([8])) == P("x")
    assert chip(latency=0, node_size=8.0, link_bandwidth=math.inf).node_size == 8
    assert chip(latency=jnp.float32(1e-6), node_size=0).node_size is chip(node_size=math.inf).node_size is None
    assert wb.resolve_spec(["embed"], RULES, "x=2", jnp.array([8])) == P("x")
    wb.sharded_muon(jnp.bfloat16.dtype.type(0.1), weight_decay=False, bucket_bytes=False)
    assert muon(learning_rate=optax.constant_schedule(0.1), beta=np.float32(0)).plan(PARAMS).leaves
    assert reduce(x=X > 0, axis_name=["x"], algorithm="native").out_avals[0].dtype == jnp.int32  # counted, as by psum


def test_type_errors_stay_catchable_and_a_functions_own_errors_stay_its_own():
    with pytest.raises(TypeError):
        plan(shape=8)
    with pytest.raises(KeyError, match="mine"):
        wb.audit(lambda x: {}["mine"], X)


@pytest.mark.parametrize(
    "overrides",
    [
        {"train.batch_size": 10**7, "model.context": 4096},
        {"model.width": 6 * 10**6, "model.mlp_width": 10**6},
        {"model.context": 10**10},
        {"train.microbatches": 10**7, "train.batch_size": 10**7, "model.context": 10**6},
    ],
)
def test_a_run_that_cannot_fit_is_refused_before_anything_is_allocated(overrides):
    config = wb.load_config("tiny", overrides)
    key, value = next(iter(overrides.items()))
    with pytest.raises(wb.WorkbenchError, match=f"at least .* on each device of fsdp=2.*{key}={value}"):
        Program(config, wb.make_mesh("fsdp=2")).prepare()


def test_a_task_that_cannot_fit_is_refused_before_anything_is_allocated():
    large_state = task_program(lambda key: {"table": jnp.zeros((10**7, 10**7))})
    for allocate in (large_state.prepare, large_state.init):
        with pytest.raises(wb.WorkbenchError, match=r"363\.8 TiB is the state of train\.task.*table"):
            allocate()
    large_batch = task_program(jax.random.normal, lambda step: np.broadcast_to(X[0], (HUGE, 8)))
    with pytest.raises(wb.WorkbenchError, match=r"14\.6 TiB is the batch of train\.task"):
        large_batch.prepare()

    def evaluate(state):
        return {"val_loss": jnp.sort(state * jax.lax.broadcasted_iota("float32", (10**6, 10**6), 1))[5, 5:].sum()}

    large_evaluation = task_program(jax.random.normal, evaluate=evaluate)
    with pytest.raises(wb.WorkbenchError, match=r"is the evaluation of train\.task"):
        large_evaluation.evaluate(large_evaluation.lower_evaluation().compile(), None)
