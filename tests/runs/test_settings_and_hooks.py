"""What settings and users' files mean, where there is more than one thing that they could."""

import pytest

import workbench as wb
from workbench.cli.arguments import parse_overrides

SGD = """
import optax
import beside_it

def build(config, schedule, matrix_axes, shardings):
    return optax.sgd(beside_it.RATE)
"""
QUICK = {"train.steps": 2, "model.layers": 1}


def test_a_mapping_for_a_section_changes_only_its_keys():
    nested = wb.load_config("llama-70b", {"model": {"layers": 126}})
    assert nested == wb.load_config("llama-70b", {"model.layers": 126})
    assert nested.model.width == 8192


def test_a_mapping_for_options_replaces_them():
    config = wb.load_config("tiny", {"optimizer.factory": "a.py:b", "optimizer.options": {"a": 1}})
    assert config.override({"optimizer": {"options": {"b": 2}}}).optimizer.options == {"b": 2}


def test_an_exponent_without_a_point_is_a_number(tmp_path):
    (tmp_path / "mine.yaml").write_text("optimizer: {factory: a.py:b, options: {eps: 1e-8, quoted: '1e-8'}}")
    assert wb.load_config(tmp_path / "mine.yaml").optimizer.options == {"eps": 1e-8, "quoted": "1e-8"}
    typed = parse_overrides(["optimizer.factory=a.py:b", "optimizer.options.eps=1e-8"])
    assert wb.load_config("tiny", typed).optimizer.options == {"eps": 1e-8}


def test_a_file_imports_its_neighbour_and_an_edit_after_the_end_is_pointed_out(tmp_path):
    (tmp_path / "beside_it.py").write_text("RATE = 0.1")
    (tmp_path / "mine.py").write_text(SGD)
    config = wb.load_config("tiny", QUICK | {"optimizer.factory": f"{tmp_path}/mine.py:build"})
    assert wb.Run.create(tmp_path / "run", config).train(devices=1).state == "finished"
    (tmp_path / "mine.py").write_text(SGD.replace("sgd", "adam"))
    with pytest.warns(UserWarning, match="mine.py changed.*results are the old code's"):
        wb.Run.create(tmp_path / "run", config).train(devices=1)


@pytest.mark.thorough
def test_a_fork_may_change_what_does_not_shape_the_state(tmp_path):
    parent = wb.Run.create(tmp_path / "run", wb.load_config("tiny", QUICK))
    parent.train(until=1, devices=1)
    child = parent.fork(tmp_path / "longer", overrides={"model.context": 128, "model.rope_theta": 5e5})
    assert child.train(devices=1).state == "finished"
    assert child.metrics().tokens.iloc[-1] - parent.metrics().tokens.iloc[-1] == 128 * child.config.train.batch_size
    with pytest.raises(wb.WorkbenchError, match="cannot change model.mlp_width"):
        parent.fork(tmp_path / "wider", overrides={"model.mlp_width": 256})
