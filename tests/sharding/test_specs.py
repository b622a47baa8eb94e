import subprocess
import sys

import jax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import workbench as wb
from workbench.sharding.mesh_sizes import refit_sizes


def test_importing_every_public_name_starts_no_backend():
    code = "from workbench import *; setup(3); import jax; assert len(jax.devices()) == 3"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_setup_again_works_or_says_to_restart():
    assert len(wb.setup(8)) == 8
    assert len(wb.setup(4)) == 4
    with pytest.raises(wb.WorkbenchError, match="restart the kernel"):
        wb.setup(16)


def test_make_mesh():
    mesh = wb.make_mesh({"data": 2, "fsdp": -1})
    assert mesh == jax.make_mesh((2, 4), ("data", "fsdp")) == wb.make_mesh(" data = 2, fsdp=-1")
    assert wb.make_mesh("x=-1", 3, explicit=False).axis_types == (AxisType.Auto,)
    assert wb.make_mesh("x=2,y=3").size == 6
    assert list(wb.make_mesh("x=-1", jax.devices()[5:]).devices) == jax.devices()[5:]


@pytest.mark.parametrize(
    "sizes, devices, message",
    [
        ("x=3,y=-1", None, "multiple of 3"),
        ("x=4", 8, "takes 4 devices, not 8"),
        ("x=16", None, "restart the kernel"),
        ("x=-1,y=-1", None, "at most one -1"),
        ("x=2,x=4", None, "twice"),
        ("(4,2)", None, "data=2,fsdp=-1"),
        ({"x": 2.5}, None, "not a mesh"),
        ("x=-1", 0, "positive"),
    ],
)
def test_bad_meshes(sizes, devices, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.make_mesh(sizes, devices)


def test_refit_keeps_the_axes_that_still_divide():
    assert refit_sizes("fsdp=4,tensor=2", 6) == {"fsdp": 3, "tensor": 2}
    assert refit_sizes("tensor=2,fsdp=-1", 5) == {"tensor": 1, "fsdp": 5}


def test_filter_spec():
    assert wb.filter_spec(P(("data", "stage"), "expert", None), "data=8") == P("data", None, None)
    nested = (("a", ("b", "c")), P.UNCONSTRAINED)
    assert wb.filter_spec(nested, wb.make_mesh("a=2,c=4")) == P(("a", "c"), P.UNCONSTRAINED)


@pytest.mark.filterwarnings("error")
def test_first_usable_rule_wins():
    rules = [("embed", "model"), ("embed", "data")]
    assert wb.resolve_spec(P("embed"), rules, "data=2,model=4") == P("model")
    assert wb.resolve_spec(P("embed"), rules, "data=8") == P("data")
    assert wb.resolve_spec(P("embed"), rules, "data=2,model=4", shape=(6,)) == P("data")


@pytest.mark.parametrize(
    "names, shape, expected, reason",
    [
        (("mlp", "embed"), None, P(None, "fsdp"), r"fsdp is taken by dimension 1 \(embed\)"),
        (("embd", "heads"), None, P(None, "tensor"), "Did you mean 'embed'"),
        (("embed", "heads"), (16, 4), P(None, "tensor"), "16 does not divide by fsdp=6"),
    ],
)
def test_fallbacks_are_reported(names, shape, expected, reason):
    rules = [("embed", "fsdp"), ("mlp", "fsdp"), ("heads", "tensor")]
    with pytest.warns(UserWarning, match=reason):
        assert wb.resolve_spec(names, rules, "fsdp=6,tensor=2", shape) == expected


@pytest.mark.parametrize("kind", ["unreduced", "reduced"])
def test_filtering_and_resolving_keep_reductions(kind):
    def spec(*entries, over):
        return P(*entries, **{kind: set(over)})

    assert wb.filter_spec(spec("a", "gone", over=["b", "lost"]), "a=2,b=4") == spec("a", None, over="b")
    assert wb.filter_spec(spec("a", over="b"), "a=2") == P("a")
    rules = [("embed", "a"), ("batch", "gone"), ("batch", ("b", "lost"))]
    assert wb.resolve_spec(spec("embed", over=["batch"]), rules, "a=2,b=4") == spec("a", over="b")
    assert wb.resolve_spec(spec("embed", over="b"), rules, "a=2,b=4", (8, 8)) == spec("a", over="b")
    with pytest.raises(wb.WorkbenchError, match="axis 'a' twice"):
        wb.resolve_spec(spec("embed", over="a"), rules, "a=2,b=4")


@pytest.mark.parametrize("kind", ["unreduced", "reduced"])
def test_layouts_and_plans_refuse_reductions_by_name(kind):
    mesh = wb.make_mesh("a=2,b=4")
    spec = P("a", None, **{kind: {"b"}})
    x = jax.ShapeDtypeStruct((8, 8), "float32", sharding=jax.NamedSharding(mesh, spec))
    muon = wb.sharded_muon(0.02)
    attempts = [
        lambda: wb.layout(x),
        lambda: wb.layout({"w": x}, "a=4,b=2"),
        lambda: wb.show(x),
        lambda: wb.plan_reshard((8, 8), spec, P(), mesh),
        lambda: wb.plan_reshard((8, 8), P(), spec, mesh),
        lambda: jax.eval_shape(wb.plan_reshard((8, 8), P("a"), P(), mesh).apply, x),
        lambda: muon.plan({"w": x}),
        lambda: jax.eval_shape(lambda tree: muon.update(tree, muon.init(tree), tree), {"w": x}),
    ]
    for attempt in attempts:
        with jax.set_mesh(mesh), pytest.raises(wb.WorkbenchError, match=f"is {kind} over b"):
            attempt()


def test_an_audit_counts_the_sum_of_an_unreduced_array():
    mesh = wb.make_mesh("a=2,b=4")
    x = jax.ShapeDtypeStruct((8, 8), "float32", sharding=jax.NamedSharding(mesh, P("a", unreduced={"b"})))
    report = wb.audit(lambda x: jax.reshard(x, jax.NamedSharding(mesh, P("a"))), x)
    assert [collective.kind for collective in report.collectives] == ["all-reduce"]
    assert report.bytes == 2 * 3 / 4 * (4 * 8 * 4)
