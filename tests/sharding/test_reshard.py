import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import workbench as wb


def all_specs(axes, rank):
    specs = set()
    for order in itertools.permutations(axes):
        for homes in itertools.product(range(rank + 1), repeat=len(axes)):
            specs.add(tuple(tuple(a for a, home in zip(order, homes) if home == dim) for dim in range(rank)))
    return [P(*(entry or None for entry in spec)) for spec in sorted(specs)]


def check_prediction(plan):
    assert plan.bytes == plan.minimum_bytes == plan.transfers.sum(axis=0).max()
    assert plan.peak_bytes == max(plan.source.bytes_per_device, plan.target.bytes_per_device)


def check(shape, source, target, mesh, dtype="float32"):
    plan = wb.plan_reshard(shape, source, target, mesh, dtype)
    values = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    x, move = jax.device_put(values, NamedSharding(mesh, source)), jax.jit(plan.apply)
    with jax.set_mesh(mesh):
        report, moved = wb.audit(move, x), move(x)
    wanted = NamedSharding(mesh, target).devices_indices_map(shape)
    for shard in moved.addressable_shards:
        np.testing.assert_array_equal(shard.data, values[wanted[shard.device]])
    check_prediction(plan)
    np.testing.assert_array_equal(report.transfers, plan.transfers)
    assert report.bytes == plan.bytes
    assert all(collective.result_bytes <= plan.peak_bytes for collective in report.collectives)
    return plan


@pytest.mark.parametrize("source", all_specs("xy", 3), ids=str)
@pytest.mark.thorough
def test_all_342_pairs_are_exact_bounded_and_no_worse_than_xla(source):
    mesh, specs = wb.make_mesh("x=2,y=4"), all_specs("xy", 3)
    assert len(specs) * (len(specs) - 1) == 342
    shape = (16, 16, 16)
    values = np.arange(16**3, dtype="float32").reshape(shape)
    x = jax.device_put(values, NamedSharding(mesh, source))
    plans = [wb.plan_reshard(shape, source, target, mesh) for target in specs]
    # One program holds all of a source's plans. None can move less than it must, so their sum pins each of them.
    copies = [x] * len(plans)
    ours = jax.jit(lambda copies: [plan.apply(copy) for plan, copy in zip(plans, copies)])
    theirs = jax.jit(lambda copies: [jax.sharding.reshard(copy, target) for copy, target in zip(copies, specs)])
    with jax.set_mesh(mesh):
        report, by_xla, results = wb.audit(ours, copies), wb.audit(theirs, copies), ours(copies)
    np.testing.assert_array_equal(report.transfers, sum(plan.transfers for plan in plans))
    assert report.bytes <= by_xla.bytes

    held = x.sharding.devices_indices_map(shape)
    for plan, target, moved in zip(plans, specs, results):
        check_prediction(plan)
        wanted = NamedSharding(mesh, target).devices_indices_map(shape)
        missing = [np.setdiff1d(values[wanted[device]], values[held[device]]).nbytes for device in mesh.devices.flat]
        assert plan.transfers.sum(axis=0).tolist() == missing
        for shard in moved.addressable_shards:
            np.testing.assert_array_equal(shard.data, values[wanted[shard.device]])


@pytest.mark.parametrize(
    "sizes, shape, dtype",
    [
        ("x=2,y=2,z=2", (8, 8, 8), "float32"),
        ("x=2,y=3", (12, 6), "bfloat16"),
        ("x=3,y=2", (6, 6, 6, 6), "int32"),
        ("x=2,y=1,z=4", (16,), "float32"),
        ("x=6", (6, 12), "bool"),
    ],
)
def test_random_pairs(sizes, shape, dtype):
    rng = random.Random(0)
    for index in range(16):
        mesh = wb.make_mesh(sizes, explicit=index % 2 == 0)
        check(shape, *rng.choices(all_specs(mesh.axis_names, len(shape)), k=2), mesh, dtype)


@pytest.mark.parametrize("sizes, size", [("a=4,b=4,c=4,d=4", 256), ("a=2,b=3,c=6,d=5", 180), ("a=6,b=4", 24)])
def test_plans_for_large_meshes_need_no_devices(sizes, size):
    rng, specs = random.Random(1), all_specs([part[0] for part in sizes.split(",")], 3)
    for _ in range(12):
        check_prediction(wb.plan_reshard((size,) * 3, *rng.choices(specs, k=2), sizes))


def test_the_case_where_xla_gathers_everything():
    plan = check((16, 16, 16), P("y", None, "x"), P(None, ("x", "y")), wb.make_mesh("x=4,y=2"))
    assert [step.kind for step in plan.steps] == ["all-to-all"]
    assert (plan.minimum_bytes, plan.peak_bytes, plan.xla().bytes) == (1792, 2048, 14336)


def test_the_case_where_xla_aborts():
    plan = check((12, 12), P(None, "x"), P(("x", "y"), None), wb.make_mesh("x=2,y=3"))
    assert "aborts" in plan.xla().error if plan.xla().bytes is None else plan.xla().bytes >= plan.bytes
    assert wb.plan_reshard((12, 12), P("x"), P(), "x=2,y=3").xla().collectives == ("all-gather",)


@pytest.mark.parametrize("explicit", [True, False])
def test_gradient_vmap_and_host_arrays(explicit):
    mesh = wb.make_mesh("x=2,y=3", explicit=explicit)
    plan, values = wb.plan_reshard((6, 6), P("x"), P(None, "y"), mesh), np.arange(36, dtype="float32").reshape(6, 6)
    np.testing.assert_array_equal(plan.apply(values), values)
    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.grad(lambda x: jnp.sum(plan.apply(x) ** 2)))(jax.device_put(values, P("x")))
        batched = jax.vmap(plan.apply)(jax.device_put(np.stack([values, -values]), P(None, "x")))
    np.testing.assert_array_equal(gradient, 2 * values)
    np.testing.assert_array_equal(batched, [values, -values])
    with pytest.raises(wb.WorkbenchError, match=r"starts from f32\[6@x, 6\], but the array is f32\[6@y, 6\]"):
        plan.apply(jax.device_put(values, NamedSharding(mesh, P("y"))))


@pytest.mark.parametrize("explicit", [True, False])
def test_a_plan_runs_on_the_mesh_of_the_array(explicit):
    plan = wb.plan_reshard((8, 8), P("x", "y"), P("y", "x"), wb.make_mesh("x=2,y=4", explicit=not explicit))
    mesh, values = wb.make_mesh("x=2,y=4", explicit=explicit), np.arange(64, dtype="float32").reshape(8, 8)
    x = jax.device_put(values, NamedSharding(mesh, P("x", "y")))
    for moved in (plan.apply(x), jax.jit(plan.apply)(x)):
        np.testing.assert_array_equal(moved, values)
        assert moved.sharding == NamedSharding(mesh, P("y", "x"))


def test_a_scalar_needs_no_steps():
    assert check((), P(), P(), wb.make_mesh("x=2")).steps == ()


@pytest.mark.parametrize(
    "spec, message",
    [
        (P(None, "z"), "Dimension 1 of the target spec names the axis 'z'.*x, y"),
        (("x", "x"), "Dimension 1 .* as dimension 0 does. Use it once"),
        (P(None, None, "x"), "no dimension 2. Remove"),
        (P(None, "y"), "Dimension 1 .* 6 elements 4 ways.*Pad it to 8"),
    ],
)
def test_bad_specs(spec, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.plan_reshard((8, 6), P(), spec, "x=2,y=4")
