import json

import jax
import numpy as np
import pytest
from helpers import uninterrupted
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from matplotlib.collections import PolyCollection
from matplotlib.text import Text

import workbench as wb
from workbench.display.style import device_color
from workbench.runs.figures import MAX_POINTS, draw_live
from workbench.sharding.mesh import as_mesh
from workbench.sharding.reshard.explorer import _parse_spec
from workbench.sharding.reshard.figure import origins

NAME = "<b>$x_1$</b>"


def texts(figure):
    assert figure._repr_png_().startswith(b"\x89PNG")
    return [text for text in figure.findobj(Text) if text.get_text()]


def abstract(shape, spec, sizes):
    return jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(as_mesh(sizes), spec))


@pytest.mark.parametrize(
    "shape, spec, sizes, label",
    [
        ((1024, 1024), P("x", "y"), "x=2,y=4", "7"),
        ((8, 4096), P(None, "y"), "x=2,y=4", "3,7"),
        ((4, 6, 8, 8), P("x", None, "y"), "x=2,y=4", "[2:4, :, :, :]"),
        ((), P(), "x=2,y=4", "0–7"),
        ((3,), P(), "x=1", "0"),
        ((64, 64), P("x"), "x=4,y=64", "192–255"),
    ],
)
def test_arrays_of_any_rank(shape, spec, sizes, label):
    assert label in [text.get_text() for text in texts(wb.show(abstract(shape, spec, sizes)))]


def test_blocks_have_the_colours_of_the_devices_that_really_hold_them():
    mesh = wb.make_mesh("x=2,y=4")
    x = jax.device_put(np.zeros((8, 8)), NamedSharding(mesh, P("y", "x")))
    stripes = wb.show(x).findobj(PolyCollection)[0]
    drawn = {
        tuple(8 * path.vertices[0]): tuple(color[:3])
        for path, color in zip(stripes.get_paths(), stripes.get_facecolors())
    }
    number = list(mesh.devices.flat).index
    assert drawn == {(s.index[1].start, s.index[0].start): device_color(number(s.device)) for s in x.addressable_shards}


@pytest.mark.parametrize("target", [P(("x", "y"), None), P(None, "y"), P()])
def test_a_reshards_blocks_come_from_devices_that_held_them(target):
    plan = wb.plan_reshard((12, 12), P(None, "x"), target, "x=2,y=3")
    for device, cells in enumerate(plan.steps[-1].cells):
        came_from = origins(plan, len(plan.steps), device)
        assert set(came_from) == set(cells) and all(cell in plan.cells[origin] for cell, origin in came_from.items())
    assert "minimum" in [text.get_text() for text in texts(wb.show(plan))]


def test_the_users_names_stay_text(tmp_path):
    tree = {NAME: abstract((8, 8), P("x"), "x=2")}
    run = uninterrupted().fork(tmp_path / NAME.replace("/", ""))
    muon_plan = wb.sharded_muon(1.0).plan(tree)
    for figure in (wb.show(tree), wb.show(muon_plan), wb.show(run), wb.show({NAME: run}), wb.show([run])):
        named = [text for text in texts(figure) if "<b>$x_1$<" in text.get_text()]
        assert named and not any(text.get_parse_math() for text in named)
    assert "&lt;b&gt;" in wb.layout(tree).table()._repr_html_()
    assert "&lt;b&gt;<span>$</span>x_1" in wb.control_panel(run).summary.value


@pytest.mark.parametrize("typed", ["(None, x)", "None, x", "P(None, 'x')", '[None, "x"]', "jax.P(None, ('x',))"])
def test_the_reshard_explorer_reads_a_spec_as_python_would(typed):
    assert _parse_spec(typed, 2) == [(), ("x",)]


def test_the_reshard_explorer_refuses_what_it_could_misread():
    explorer = wb.reshard_explorer()
    slips = [
        ("source", "(x, y)", "two ways"),
        ("source", "(None, x), y", "only be names"),
        ("source", "x y", "not a spec"),
        ("shape", "4000000000, 10000000000", "2**63"),
        ("shape", "4e19", "plain digits"),
        ("shape", "1,024, 16", "plain digits"),
        ("shape", "9" * 5000, "300 characters"),
    ]
    for name, typed, message in slips:
        before = explorer.fields[name].value
        explorer.fields[name].value = typed
        assert message in explorer.note.value and message in repr(explorer)
        assert explorer.picture.layout.display == "none"
        explorer.fields[name].value = before
        assert explorer.picture.layout.display is None


@pytest.mark.parametrize(
    "prediction, answer, verdict",
    [
        (1200, 1152.0, "Not 1200"),
        (np.array(4), np.array(4.0), "Right"),
        (0, 0.002, "Not 0. The compiler's answer: 0.002"),
    ]
    + [(102, 102.5, "Right"), (90, 102.5, "Not 90"), (0, 0, "Right"), ("All gather", ["all-gather"] * 2, "Right")]
    + [("y and x", ("x", "y"), "Right"), ("x", ("x", "y"), "Not 'x'"), ("none", (), "Right")],
)
def test_a_prediction_is_marked(prediction, answer, verdict, capsys):
    wb.mark("Which?", None, answer, "Because.")
    assert "Because" not in capsys.readouterr().out
    wb.mark("Which?", prediction, answer, "Because.")
    assert capsys.readouterr().out.startswith(f"Which?\n{verdict}.")


def test_the_reshard_explorer_replans_steps_and_explains():
    explorer = wb.reshard_explorer()
    explorer.fields["target"].value = "P(None, 'y')"
    assert [step.kind for step in explorer.plan.steps] == [
        "slice",
        "all-gather",
    ] and "XLA on CPU" in explorer.note.value
    last = bytes(explorer.picture.value)
    explorer.stage.value = 0
    assert bytes(explorer.picture.value) != last and explorer.stage.max == 2
    for field, value, message in [("source", "(x", "not a spec"), ("shape", "a", "not a shape")]:
        explorer.fields[field].value = value
        assert message in explorer.note.value


def test_the_sizing_explorer():
    explorer = wb.sizing_explorer("llama-8b", 8)
    assert "Prediction" in explorer.note.value and "H100" in explorer.note.value
    explorer.chip.value = "v5e"
    explorer.mesh.value = "data=8"
    assert "data=8 on TPU v5e" in explorer.note.value and "does not fit" in explorer.note.value


def test_a_hundred_thousand_steps_draw_as_few_points(tmp_path):
    run = wb.Run.create(tmp_path, "tiny")
    rows = ({"step": step, "loss": 1 / step, "seconds": 0.1} for step in range(1, 100_001))
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    curve = draw_live(run).axes[0].lines[0]
    assert len(curve.get_xdata()) == MAX_POINTS and curve.get_xdata()[-1] > 99_900
