"""What the views do with a reader's own cells, files, names and numbers."""

import re

import jax
import nbformat
import papermill
import pytest
from helpers import cli, uninterrupted

import workbench as wb
from workbench.errors import Interrupted
from workbench.runs.panel import ControlPanel
from workbench.sharding.pipeline_schedule import PipelineSchedule
from workbench.units import parse_counts

CELLS = [
    "import jax, workbench as wb\nwb.setup(4, virtual=True)\nmesh = wb.make_mesh('x=4', explicit=False)",
    "def total(x):\n    return x.sum(0)  # in the second cell",
    "def step(x):\n    return total(x) + x.max(0)  # in the third cell",
    "x = jax.ShapeDtypeStruct((8, 4096), 'float32', sharding=jax.NamedSharding(mesh, jax.P('x')))\n"
    "report = wb.audit(step, x)\n"
    "report.save('big.html')\nprint(sorted(report.table().source))",
]


@pytest.mark.thorough
def test_a_step_from_two_cells_is_named_by_them_and_saved_as_a_page_with_its_source(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    nbformat.write(notebook, tmp_path / "in.ipynb")
    done = papermill.execute_notebook(
        tmp_path / "in.ipynb", None, kernel_name="python3", language="python", cwd=tmp_path
    )
    assert re.findall(r"In\[\d\]:\d", done.cells[-1].outputs[-1].text) == ["In[2]:2", "In[3]:2"]
    page = (tmp_path / "big.html").read_text()
    assert page.lower().startswith("<!doctype") and "in the second cell" in page and "in the third cell" in page


def test_after_init_a_name_loads_that_folders_config(tmp_path, monkeypatch):
    cli("init", tmp_path / "mine")
    for name in ("llama-70b", "added"):
        (tmp_path / f"mine/configs/{name}.yaml").write_text("model: {layers: 3}")
    monkeypatch.chdir(tmp_path / "mine/notebooks")
    assert wb.load_config("llama-70b").model.layers == wb.load_config("added").model.layers == 3
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/llama-70b.yaml").write_text("another: tool")
    monkeypatch.chdir(tmp_path)
    assert wb.load_config("llama-70b").model.layers == 80


def test_the_panel_shows_a_stuck_line_until_the_run_is_past_that_step(tmp_path):
    run = wb.Run.create(tmp_path, wb.load_config("tiny", {"train.steps": 4}))
    run.train(until=1, devices=1, progress=False)
    panel = ControlPanel(run)
    for attempt in (1, 2):
        run.files.log_event("hung", 3, worker=0, attempt=attempt, message=f"Step 3 is stuck at mine.py:{attempt}.")
        run.files.set_state("paused")
        panel.refresh(picture=False)
        assert f"mine.py:{attempt}" in panel.error.value
    run.train(devices=1, progress=False)
    panel.refresh(picture=False)
    assert not panel.error.value


@pytest.mark.thorough
def test_a_sweeps_figure_stays_readable_and_an_interrupt_says_what_is_saved(tmp_path, monkeypatch):
    grid = {"optimizer.name": {"_mine": "adamw"}, "optimizer.learning_rate": [0.0004, 0.001, 300.0]}
    config = wb.load_config("tiny", {"train.steps": 3, "optimizer.warmup_steps": 0})
    train = wb.Run.train

    def interrupted_at_the_second(run, **options):
        is_second = run.config.optimizer.learning_rate == 0.001
        train(run, **options, until=2 if is_second else None)
        if is_second:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(Interrupted) as interrupt:
        patch.setattr(wb.Run, "train", interrupted_at_the_second)
        wb.sweep(tmp_path, config, grid, devices=1, progress=False)
    (line,) = interrupt.value._render_traceback_()
    assert "1 of 3 points have ended" in line and "saved at step 2" in line
    sweep = wb.sweep(tmp_path, config, grid, devices=1, progress=False)
    curves, key = wb.show(sweep).axes
    assert sweep.table().val_loss.max() > 1000 and curves.get_ylim()[1] < 10
    assert "_mine" in key.get_legend().texts[0].get_text()


def test_six_layers_on_four_stages_are_idle_for_the_bubble_and_the_empty_slots():
    schedule = PipelineSchedule.of(layers=6, stages=4, microbatches=6)
    assert schedule.idle == pytest.approx(1 - 6 * 6 / (4 * schedule.ticks * schedule.chunk)) == pytest.approx(0.4)
    assert "40.0% idle" in str(schedule)


def test_a_readers_own_mesh_keeps_its_order_or_is_refused_with_the_reason():
    ranked = wb.rank_meshes("llama-8b", 16, meshes=["tensor=8,fsdp=-1", "fsdp=2,tensor=8"])
    assert list(ranked.mesh) == ["fsdp=2,tensor=8", "tensor=8,fsdp=2"], "tensor belongs within a node"
    with pytest.raises(wb.WorkbenchError, match="takes 8 devices, not 16"):
        wb.rank_meshes("llama-8b", 16, meshes=["fsdp=8"])


def test_what_a_reader_types_is_understood_or_explained(capsys):
    wb.mark("Which?", "AllToAll", ["all-to-all"], "")
    assert "Right." in capsys.readouterr().out
    with pytest.raises(wb.WorkbenchError, match="Write it as 100_000"):
        parse_counts((100, 000))
    checkpoint = uninterrupted().directory / "checkpoints" / str(uninterrupted().checkpoints[-1])
    with pytest.raises(wb.WorkbenchError, match="'fdsp', which the mesh lacks. Did you mean 'fsdp'"):
        wb.restore_checkpoint(checkpoint, "fsdp=2", rules={"embed": "fdsp"})
    assert jax.tree.leaves(wb.restore_checkpoint(checkpoint, "fsdp=2", rules={"embed": ["fsdp", "fsdp_transpose"]}))
