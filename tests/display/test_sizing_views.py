"""The picture of an estimate, and the sizing explorer."""

import re

import pytest
from legibility import assert_legible

import workbench as wb
from workbench.lm.estimate import explorer as explorer_module


def gib(text):
    return [float(number) for number in re.findall(r"([\d.]+) GiB", text)]


@pytest.mark.parametrize("length, overlaps", [(32_768, "Muon buffers"), (128, "activations")])
def test_the_parts_of_memory_add_up_and_the_rest_is_explained(length, overlaps):
    config = wb.load_config("llama-8b", {"model.context": length, "train.batch_size": 8})
    predicted = wb.estimate(config, "fsdp=8")
    peak, capacity, *parts = gib(repr(predicted).splitlines()[1])
    assert len(parts) == 4 and sum(parts) == pytest.approx(peak, abs=0.25) and capacity == 75.6
    figure = wb.show(predicted)
    *parts, peak, _ = (bar.get_width() for bar in figure.axes[0].patches)
    assert sum(parts) == pytest.approx(peak)
    shown = " ".join(assert_legible(figure))
    assert "fits in 75.6 GiB" in shown
    assert all(re.search(rf"The {overlaps} \(.*\) add nothing to the peak", text) for text in (shown, repr(predicted)))


def test_a_mesh_that_cannot_split_the_heads_says_so():
    predicted = wb.estimate("llama-70b", "tensor=256")
    for text in (repr(predicted), " ".join(assert_legible(wb.show(predicted)))):
        assert re.search(r"\bheads is not split.{1,40}64 does not divide by tensor=256", text)
    assert wb.estimate("llama-70b", "fsdp=32,tensor=8").fallbacks == ()
    assert "padded from 32 to 48" in repr(
        wb.estimate(wb.load_config("llama-8b", {"model.context": 4800}), "context=24")
    )


def test_one_chip_has_no_traffic_and_no_negative_axis():
    shown = assert_legible(wb.show(wb.estimate("tiny", "data=1")))
    assert "Traffic: none" in shown and not any(text.startswith(("-", "−")) for text in shown)


def test_the_chosen_mesh_outlasts_a_ranking(monkeypatch):
    explorer = wb.sizing_explorer("llama-8b", 4)
    explorer.mesh.value = "tensor=4"
    explorer.chip.value = "v5p"
    assert "tensor=4 on TPU v5p" in explorer.note.value and "tensor=4: " in repr(explorer)

    menu = explorer.mesh
    picked = [mesh for _, mesh in menu.options].index("data=4")
    explorer.chip.value = "h200"
    menu.set_state({"index": picked})  # a browser's pick arrives as a position, once the kernel is free
    assert "data=4 on H200" in explorer.note.value

    could_pick = []
    monkeypatch.setattr(
        explorer_module,
        "rank_meshes",
        lambda *given: could_pick.append(not explorer.mesh.disabled) or wb.rank_meshes(*given),
    )
    explorer.devices.value = 1
    assert could_pick == [False] and not explorer.mesh.disabled and explorer.mesh.value == explorer_module.BEST
    assert "data=1 on H200" in explorer.note.value and explorer.children[0].layout.flex_flow == "row wrap"


def test_the_menu_is_short_and_says_which_meshes_fit():
    labels = [label for label, _ in wb.sizing_explorer("llama-8b", 64, "a100-40gb").mesh.options]
    assert len(labels) < 15 and {"fsdp=64 (fits)", "data=64 (does not fit)"} <= set(labels)


def test_a_config_that_cannot_be_estimated_shows_the_reason_and_no_picture():
    explorer = wb.sizing_explorer(wb.load_config("tiny", {"model.factory": "models.py:build"}), 1)
    assert "cannot be loaded" in explorer.note.value and explorer.picture.layout.display == "none"
    explorer.model.value = "tiny"
    assert "Prediction" in explorer.note.value and explorer.picture.layout.display is None
