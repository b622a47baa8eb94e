import jax
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import workbench as wb


@pytest.mark.parametrize("explicit", [True, False])
@pytest.mark.parametrize("spec", [P(), P("y"), P(None, ("y", "x")), P("x", None, "y")])
def test_blocks_and_bytes_are_those_of_the_real_array(spec, explicit):
    mesh = wb.make_mesh("x=2,y=4", explicit=explicit)
    x = jax.device_put(np.zeros((4, 8, 12), "float16"), NamedSharding(mesh, spec))
    found, shards = wb.layout(x), {shard.device: shard for shard in x.addressable_shards}
    for device, block in zip(mesh.devices.flat, found.blocks):
        assert [index.start or 0 for index in shards[device].index] == list(block * found.shard_shape)
        assert shards[device].data.nbytes == found.bytes_per_device
    assert found == wb.layout(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding))


def test_a_train_state_explains_its_fallbacks_on_its_own_mesh_and_on_a_larger_one():
    _, state, _ = wb.train_step("tiny", "fsdp=2,tensor=3")
    rows = wb.layout(state).table().set_index("leaf")
    assert rows.logical["params/layers/key"] == "layers, embed, kv_heads, head_dim"
    assert rows.fallbacks["params/layers/key"] == "dimension 2 (kv_heads) is replicated: 2 does not divide by tensor=3"
    assert rows.fallbacks["params/layers/query"] == ""
    assert "f32[2, 48@fsdp, 96@tensor]" in repr(wb.layout(state, "data=2,fsdp=16,tensor=8"))


def test_an_nnx_module_with_a_typo():
    with nnx.use_eager_sharding(False):
        model = nnx.Linear(16, 8, kernel_metadata={"out_sharding": ("embd", "mlp")}, rngs=nnx.Rngs(0))
    text = repr(wb.layout(model, "fsdp=2,tensor=4", [("embed", "fsdp"), ("mlp", "tensor")]))
    assert "f32[16, 8@tensor]" in text and "Did you mean 'embed'?" in text


def test_what_is_no_array_is_refused():
    with pytest.raises(wb.WorkbenchError, match="name is a str"):
        wb.layout({"name": "text"})


def test_a_linen_models_logical_names_are_used():
    dense = linen.Dense(64, kernel_init=linen.with_logical_partitioning(linen.initializers.zeros, ("embed", "mlp")))
    variables = jax.eval_shape(dense.init, jax.random.key(0), np.ones((1, 32)))
    found = wb.layout(variables, "x=2,y=4", rules=[("embed", "x"), ("mlp", "y")])
    assert {leaf.name: leaf.notation for leaf in found.leaves} == {
        "params/bias": "f32[64]",
        "params/kernel": "f32[32@x, 64@y]",
    }
