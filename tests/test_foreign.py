import subprocess
import sys

import jax
import numpy as np
import pytest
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
