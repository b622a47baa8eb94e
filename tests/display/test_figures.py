"""Every figure is legible in half a window: large enough, inside its frame, and with no text over other text."""

import jax
import matplotlib.style
import numpy as np
import pytest
from helpers import uninterrupted
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from legibility import assert_legible

import workbench as wb
from workbench.runs.figures import draw_live
from workbench.sharding.mesh import as_mesh
from workbench.sharding.reshard.figure import draw_stage


def abstract(shape, spec, sizes):
    return jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(as_mesh(sizes), spec))


def column_sum(spec, rows=4096):
    sharding = NamedSharding(wb.make_mesh("data=2,fsdp=2,tensor=2"), spec)
    return wb.audit(lambda x: x.sum(0), jax.ShapeDtypeStruct((rows, 1024), "float32", sharding=sharding))


FIGURES = {
    "mesh": lambda: "data=2,fsdp=8,tensor=4",
    "large mesh": lambda: "x=64,y=64",
    "array": lambda: abstract((10**7, 8 * 10**6), P("data", ("fsdp", "tensor")), "data=2,fsdp=4,tensor=2"),
    "layout": lambda: wb.layout(wb.train_step("tiny", "fsdp=2,tensor=4")[1]),
    "plan": lambda: wb.plan_reshard((64, 64), P("x"), P(None, "y"), "x=2,y=4"),
    "large plan": lambda: wb.plan_reshard((8192, 8192), P(("x", "y")), P(None, ("x", "y")), "x=32,y=32"),
    "audit": lambda: column_sum(P(("data", "fsdp", "tensor"))),
    "audits": lambda: {"all axes": column_sum(P(("data", "fsdp", "tensor"))), "one": column_sum(P("data"))},
    "muon": lambda: uninterrupted().plan(),
    "run": lambda: uninterrupted(),
    "runs": lambda: {"one run": uninterrupted(), "the same under a much longer name " * 3: uninterrupted()},
}


@pytest.mark.parametrize("name", FIGURES)
def test_legible_in_half_a_window(name):
    assert_legible(wb.show(FIGURES[name]()))


def test_a_dark_style_changes_nothing():
    light = wb.show("x=2,y=4")._repr_png_()
    with matplotlib.style.context("dark_background"):
        assert wb.show("x=2,y=4")._repr_png_() == light


def test_narrow_blocks_still_name_their_holders_and_copies():
    shown = assert_legible(wb.show(abstract((64, 64), P(None, "y"), "x=2,y=32")))
    assert {f"{y},{y + 32}" for y in range(32)} <= set(shown) and "copies, along x" in " ".join(shown)


def test_an_array_names_the_devices_that_it_is_on():
    x = jax.device_put(np.zeros(400), NamedSharding(Mesh(np.array(jax.devices()[4:]), "x"), P("x")))
    assert {"4", "5", "6", "7"} <= set(assert_legible(wb.show(x)))
    assert {"Numbers are positions in the mesh.", "1", "2", "3"} <= set(assert_legible(wb.show(wb.layout(x))))


def test_each_stage_shows_its_own_steps_bytes():
    plan = wb.plan_reshard((16, 16), P("x"), P(None, "y"), "x=2,y=4")  # a slice, then an all-gather of 128 bytes
    after_slice, after_gather = (assert_legible(draw_stage(plan, stage)) for stage in (1, 2))
    assert "Nothing is sent in step 1" in after_slice and "128" not in after_slice
    assert "bytes sent in step 2" in after_gather and after_gather.count("128") == 8


def test_compared_audits_share_a_scale_and_state_the_result():
    figure = wb.show(FIGURES["audits"]())
    first, second, *matrices = figure.axes
    assert first.get_xlim() == second.get_xlim() and len({axes.images[0].get_clim() for axes in matrices}) == 1
    assert "1.75 times as much under all axes as under one" in figure.get_suptitle().replace("\n", " ")


def test_events_that_are_close_together_have_labels_apart(tmp_path):
    run = uninterrupted().fork(tmp_path)
    meshes = [f"data=2,fsdp={size}" for size in range(1, 7)]
    for step, mesh in zip([0, 30, 30, 31, 60, 60], meshes):
        run.files.log_event("placed", step, mesh=mesh)
    figure = draw_live(run)
    assert set(meshes) <= set(assert_legible(figure))
    loss = figure.axes[0]
    highest_loss = loss.transData.transform((0, run.metrics().loss.max()))[1]
    for name in loss.texts:
        box = name.get_window_extent()
        at_its_step = loss.transData.transform((name.xy[0], 0))[0]
        assert box.y0 > highest_loss and min(abs(box.x0 - at_its_step), abs(box.x1 - at_its_step)) < 6
