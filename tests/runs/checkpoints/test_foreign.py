import json
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx, serialization
from flax.core import freeze
from flax.training import checkpoints
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import workbench as wb

WRITER = """
import sys, jax, numpy as np, optax, orbax.checkpoint as ocp
from jax.sharding import NamedSharding, PartitionSpec as P
jax.config.update("jax_num_cpu_devices", 32)
mesh = jax.make_mesh((2, 2, 2, 2, 2), ("stage", "fsdp", "fsdp_transpose", "expert", "tensor"))
def put(shape, dtype, *spec):
    return jax.device_put(np.arange(np.prod(shape)).reshape(shape).astype(dtype), NamedSharding(mesh, P(*spec)))
params = {
    "mlp": {"wi": put((2, 4, 8, 6), "float32", "stage", "expert", ("fsdp", "fsdp_transpose"), "tensor")},
    "embedding": put((10, 8), "bfloat16", "tensor", "fsdp"),
}
with jax.set_mesh(mesh):
    state = {"params": params, "opt_state": optax.adam(1.0).init(params), "step": 7, "tokens": np.array([2**40])}
with ocp.CheckpointManager(sys.argv[1] + "/managed") as manager:
    manager.save(7, args=ocp.args.Composite(items=ocp.args.PyTreeSave(state), notes=ocp.args.JsonSave({"a": 1})))
ocp.v1.save(sys.argv[1] + "/v1", state)
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("foreign")
    subprocess.run([sys.executable, "-c", WRITER, folder], check=True)
    return folder


@pytest.mark.parametrize("name", ["managed", "managed/7", "managed/7/items", "v1"])
def test_inspect_and_restore_by_saved_specs(written, name):
    described = repr(wb.inspect_checkpoint(written / name))
    assert "params/mlp/wi: f32[2@stage, 4@expert, 8@(fsdp,fsdp_transpose), 6@tensor], 48 B" in described
    with pytest.warns(UserWarning, match="(10|6) does not divide by tensor=4"):
        state = wb.restore_checkpoint(written / name, "fsdp=2,tensor=4")
    wi = state["params"]["mlp"]["wi"]
    np.testing.assert_array_equal(wi, np.arange(384).reshape(2, 4, 8, 6))
    assert wi.sharding.spec == state["opt_state"][0]["mu"]["mlp"]["wi"].sharding.spec == P(None, None, "fsdp", None)
    assert (state["step"], state["tokens"][0], state["params"]["embedding"].dtype) == (7, 2**40, "bfloat16")


def test_restore_by_logical_rules(written):
    logical, rules = {"mlp/wi": (None, "experts", "embed", None)}, [("experts", "x"), ("embed", "y")]
    state = wb.restore_checkpoint(written / "v1", "x=4,y=2", logical=logical, rules=rules)
    assert state["opt_state"][0]["nu"]["mlp"]["wi"].sharding.spec == P(None, "x", "y", None)
    with pytest.raises(wb.WorkbenchError, match="No leaf's path ends with 'mlp/wo'"):
        wb.restore_checkpoint(written / "v1", "x=4", logical={"mlp/wo": ()})


def test_a_target_gives_its_shardings_and_a_mismatch_names_the_leaves(written):
    mesh = wb.make_mesh("x=2")
    target = wb.restore_checkpoint(written / "v1", mesh)
    target["params"]["embedding"] = jax.ShapeDtypeStruct((10, 8), "bfloat16", sharding=NamedSharding(mesh, P("x")))
    assert wb.restore_checkpoint(written / "v1", mesh, target)["params"]["embedding"].sharding.spec == P("x")
    target["params"] = {"embedding": jax.ShapeDtypeStruct((12, 8), "float32"), "head": np.zeros(3)}
    with pytest.raises(wb.WorkbenchError) as caught:
        wb.restore_checkpoint(written / "v1", mesh, target)
    for part in (
        "params/head is not in the checkpoint",
        "params/mlp/wi is not in the target",
        "bf16[10, 8] in the checkpoint and f32[12, 8]",
    ):
        assert part in str(caught.value)


def test_what_is_no_checkpoint(tmp_path):
    with pytest.raises(wb.WorkbenchError, match="not an Orbax checkpoint"):
        wb.inspect_checkpoint(tmp_path)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, x), y in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected)):
        assert getattr(x, "dtype", type(x)) == getattr(y, "dtype", type(y)), path
        if str(getattr(x, "dtype", "")).startswith("key"):
            x, y = jax.random.key_data(x), jax.random.key_data(y)
        np.testing.assert_array_equal(x, y, str(path))


def save(folder, tree, **options):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(folder, tree)
    return folder


def every_kind():
    split = NamedSharding(wb.make_mesh("x=2", explicit=False), P("x"))
    return {
        "arrays": [jax.device_put(np.arange(4).astype(jnp.bfloat16), split), np.array([True]), np.array([1j], "c8")],
        "wide": {"count": np.array([2**40]), "rate": np.array(0.1)},
        "numbers": {"step": 2**40, "rate": 0.1, "done": True},
        "name": "naïve",
        "nothing": {"none": None, "dict": {}, "list": []},
        "keys": [jax.random.key(1), jax.device_put(jax.random.split(jax.random.key(2, impl="rbg")), split)],
        "a.b": np.ones(2, "int8"),
    }


@pytest.mark.parametrize("use_ocdbt, use_zarr3", [(True, False), (True, True), (False, False), (False, True)])
def test_every_kind_of_leaf(tmp_path, use_ocdbt, use_zarr3):
    tree = every_kind()
    folder = save(tmp_path / "saved", tree, use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    for target in (None, tree):
        assert_same(wb.restore_checkpoint(folder, "x=2", target), tree)
    described = repr(wb.inspect_checkpoint(folder))
    assert "keys/1: key<rbg>[2@x]" in described and "arrays/0: bf16[4@x]" in described
    (folder / "_METADATA").unlink()
    part = {name: tree[name] for name in ("arrays", "wide", "name", "keys")}
    assert_same(wb.restore_checkpoint(folder, "x=2", part), part)


@pytest.mark.parametrize("has_metadata", [False, True])
def test_the_aggregate_file_of_old_versions(tmp_path, has_metadata):
    tree = {"kernel": np.arange(4, dtype="f4"), "bias": np.ones(2, "f4"), "step": 3, "name": "old", "none": None}
    folder = save(tmp_path / "old", tree, use_ocdbt=False)
    (folder / "checkpoint").write_bytes(serialization.msgpack_serialize(tree | {"kernel": "PLACEHOLDER://kernel"}))
    shutil.rmtree(folder / "bias")
    if not has_metadata:
        (folder / "_METADATA").unlink()
    assert_same(ocp.PyTreeCheckpointer().restore(folder), tree)
    found = wb.restore_checkpoint(folder, "x=2", logical={"bias": ("x",), "kernel": ("x",)})
    assert_same(found, tree)
    assert found["bias"].sharding.spec == found["kernel"].sharding.spec == P("x")
    assert [leaf.name for leaf in wb.inspect_checkpoint(folder).leaves] == ["bias", "kernel", "step"]


def test_an_array_of_no_elements(tmp_path):
    """Today's Orbax reads one from an aggregate file, and refuses to write one."""
    tree = {"empty": np.zeros((0, 3), "float32"), "wide": np.zeros(0, "int64")}
    (tmp_path / "checkpoint").write_bytes(serialization.msgpack_serialize(tree))
    assert_same(wb.restore_checkpoint(tmp_path, "x=2"), tree)


def at_step(step):
    return {"w": np.full(2, step, "float32")}


def test_the_newest_whole_step_is_taken(tmp_path):
    options = ocp.CheckpointManagerOptions(step_prefix="checkpoint", step_format_fixed_length=4)
    with ocp.CheckpointManager(tmp_path, options=options, metadata={"by": "me"}) as manager:
        for step in (9, 10, 11, 12):
            manager.save(step, args=ocp.args.StandardSave(at_step(step)))
    assert_same(wb.restore_checkpoint(tmp_path, "x=2"), at_step(12))
    temporary = (tmp_path / "checkpoint_0012").rename(tmp_path / "checkpoint_0012.orbax-checkpoint-tmp-1")
    (tmp_path / "checkpoint_0013").mkdir()
    record = tmp_path / "checkpoint_0011/_CHECKPOINT_METADATA"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"commit_timestamp_nsecs": None}))
    record.with_name("commit_success.txt").unlink(missing_ok=True)
    with pytest.warns(UserWarning, match="not whole: checkpoint_0013, checkpoint_0012.*, checkpoint_0011"):
        assert_same(wb.restore_checkpoint(tmp_path, "x=2"), at_step(10))
    with pytest.raises(wb.WorkbenchError, match="never committed"):
        wb.restore_checkpoint(record.parent, "x=2")
    with pytest.raises(wb.WorkbenchError, match="not finished"):
        wb.inspect_checkpoint(temporary)
    shutil.copytree(tmp_path / "checkpoint_0009", tmp_path / "best_9")
    with pytest.raises(wb.WorkbenchError, match="end at checkpoint_0010, best_9"):
        wb.inspect_checkpoint(tmp_path)


def test_other_writers(tmp_path):
    with ocp.v1.training.Checkpointer(tmp_path / "v1") as checkpointer:
        checkpointer.save(3, at_step(3))
    checkpoints.save_checkpoint(tmp_path / "flax", at_step(3), 3)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "standard", at_step(3))
    for name in ("v1", "v1/3", "flax", "flax/checkpoint_3", "standard"):
        assert_same(wb.restore_checkpoint(tmp_path / name, "x=2"), at_step(3))
    lone = np.arange(3, dtype="int32")
    ocp.Checkpointer(ocp.ArrayCheckpointHandler()).save(tmp_path / "array", lone)
    for target in (None, lone):
        assert_same(wb.restore_checkpoint(tmp_path / "array", "x=2", target), lone)


@pytest.mark.parametrize("version", [0, 1])
def test_a_step_of_several_items(tmp_path, version):
    items = {"model": at_step(1), "ema": at_step(2), "notes": {"epoch": 4, "tags": ["a"]}}
    folder = tmp_path / "step"
    if version:
        ocp.v1.save_checkpointables(folder, items)
    else:
        trees = {name: ocp.args.StandardSave(items[name]) for name in ("model", "ema")}
        arguments = ocp.args.Composite(**trees, notes=ocp.args.JsonSave(items["notes"]))
        ocp.Checkpointer(ocp.CompositeCheckpointHandler()).save(folder, arguments)
    assert_same(wb.restore_checkpoint(folder, "x=2"), items)
    for name, item in items.items():
        assert_same(wb.restore_checkpoint(folder / name, "x=2"), item)
    assert_same(wb.restore_checkpoint(folder, "x=2", {"ema": at_step(0)}), {"ema": at_step(2)})
    with pytest.raises(wb.WorkbenchError, match="2 parts of the checkpoint: ema, model"):
        wb.restore_checkpoint(folder, "x=2", at_step(0))


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(2, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)])
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.value = nnx.Param(np.full(2, seed, "float32"))


@pytest.mark.thorough
@pytest.mark.parametrize("pure", [False, True])
def test_nnx_targets(tmp_path, pure):
    model = Net(1)
    state = nnx.state(model)
    optimizer = nnx.state(nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param))
    folder = save(tmp_path / "saved", {"model": nnx.to_pure_dict(state) if pure else state, "optimizer": optimizer})
    for blank in (Net(2), nnx.eval_shape(lambda: Net(2))):
        for view in (nnx.state, lambda net: nnx.state(net, nnx.Param), lambda net: nnx.to_pure_dict(nnx.state(net))):
            assert_same(wb.restore_checkpoint(folder, "x=2", view(blank)), view(model))
    found = wb.restore_checkpoint(folder, "x=2", Net(2), logical={"0/kernel": (None, "x")})
    assert_same(nnx.state(found), state)
    assert found.layers[0].kernel[...].sharding.spec == P(None, "x")
    assert_same(wb.restore_checkpoint(folder, "x=2", optimizer), optimizer)


def test_linen_targets(tmp_path):
    kernel = linen.Partitioned(jnp.arange(8.0).reshape(2, 4), names=("embed", "mlp"))
    params = {"dense": {"kernel": kernel, "bias": jnp.ones(4)}}
    state = TrainState.create(apply_fn=None, params=params, tx=optax.adamw(0.1, mu_dtype="bfloat16")).replace(step=5)
    folder = save(tmp_path / "state", state)
    bare = linen.unbox(params)
    for part in (params, {"params": params}, freeze(params), bare, state.opt_state, {"opt_state": state.opt_state}):
        assert_same(wb.restore_checkpoint(folder, "x=2", jax.eval_shape(lambda x: x, part)), part)
    assert_same(wb.restore_checkpoint(folder, "x=2", state.replace(step=0)), state)
    found = wb.restore_checkpoint(folder, "x=2", jax.eval_shape(lambda: state), rules={"mlp": "x", "embed": None})
    assert_same(found, state.replace(step=jnp.int32(5)))
    assert found.params["dense"]["kernel"].value.sharding.spec == P(None, "x")
    assert_same(wb.restore_checkpoint(save(tmp_path / "bare", bare), "x=2", {"params": params}), {"params": params})
    like_momentum = jax.tree.map(lambda x: x.astype("bfloat16"), params)
    with pytest.raises(wb.WorkbenchError, match=r"bias is f32\[4\] in the checkpoint and bf16"):
        wb.restore_checkpoint(folder, "x=2", like_momentum)


def test_bad_arguments_and_damage(tmp_path):
    tree = {"w": np.ones(4, "float32"), "other": np.ones(2, "float32"), "tokens": 2**40, "name": "a"}
    folder = save(tmp_path / "saved", tree, use_ocdbt=False)
    unreduced = NamedSharding(wb.make_mesh("x=2"), P(unreduced={"x"}))
    for arguments, cause in [
        *(({"target": target}, "target must be") for target in ("w", 3, {}, len)),
        *(({"logical": logical}, "logical must be") for logical in ("w", [("w", "x")], {0: ()})),
        ({"logical": {"w": 3}}, "spec must be"),
        ({"target": {"w": 0}}, "of type int in the target"),
        ({"target": {"name": np.ones(1)}}, "a str in the checkpoint"),
        ({"target": {"tokens": np.int32(0)}}, "int32 cannot hold"),
        ({"target": {"w": jax.ShapeDtypeStruct((4,), "float32", sharding=unreduced)}}, "unreduced over x"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=cause):
            wb.restore_checkpoint(folder, "x=2", **arguments)
    (folder / "other/0").unlink()
    assert_same(wb.restore_checkpoint(folder, "x=2", {"w": tree["w"]}), {"w": tree["w"]})
    with pytest.raises(wb.WorkbenchError, match="Orbax cannot read .*other"):
        wb.restore_checkpoint(folder, "x=2")
