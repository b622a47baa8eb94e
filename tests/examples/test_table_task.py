"""A user's task has its own config section, data account, sampling and export, through public names alone."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT

import workbench as wb

WEIGHTS = [2.0, -1.0, 0.5]


@pytest.fixture
def config(tmp_path):
    features = np.random.default_rng(0).normal(size=(200, 3))
    np.savetxt(tmp_path / "rows.csv", np.c_[features, features @ WEIGHTS], delimiter=",", header="a,b,c,y")
    with (tmp_path / "rows.csv").open("a") as file:
        file.write("1,,2,3\n")
    shutil.copy(ROOT / "notebooks/table_task.py", tmp_path)
    task = {"train.task": f"{tmp_path}/table_task.py:LinearFit", "table.paths": [str(tmp_path / "rows.csv")]}
    return wb.load_config(task | {"optimizer.learning_rate": 0.1, "checkpoint.remote": tmp_path / "mirror"})


def test_it_trains_accounts_samples_exports_and_forks(tmp_path, config):
    run = wb.Run.create(tmp_path / "run", config)
    account = run.data().set_index("use")
    assert account.records.to_dict() == {"trained": 184, "held out": 16, "left out": 1}
    assert account.bytes.sum() == (tmp_path / "rows.csv").stat().st_size
    run.train(until=50, devices=2, progress=False)
    fork = run.fork(tmp_path / "fork", overrides={"train.steps": 120}, skip_steps=2)
    np.testing.assert_array_equal(fork.batch(51), run.batch(53))
    fork.train(devices=3, progress=False)
    assert fork.sample([1, 1, 1]) == pytest.approx(1.5, abs=1e-3)
    exported = json.loads((fork.export(tmp_path / "export") / "weights.json").read_text())
    assert exported == pytest.approx(WEIGHTS, abs=1e-3)


def test_its_section_is_checked_and_the_language_models_are_not_its_own(config):
    for overrides, message in [({"table.rows": 1}, "held_out_rows"), ({"model.width": 8}, "unknown key 'model'")]:
        with pytest.raises(wb.WorkbenchError, match=message):
            config.override(overrides)


def test_its_data_may_move_but_not_change(tmp_path, config):
    run = wb.Run.create(tmp_path / "run", config)
    moved = (tmp_path / "rows.csv").rename(tmp_path / "moved.csv")
    run = wb.Run.create(run.directory, config.override({"table.paths": [str(moved)]}))
    assert set(run.data().file) == {str(moved)}
    moved.write_text(moved.read_text() + "1,2,3,4\n")
    with pytest.raises(wb.WorkbenchError, match="data has changed"):
        run.train(devices=1, progress=False)


def test_its_run_opens_without_its_code(tmp_path, config):
    wb.Run.create(tmp_path / "run", config)
    (tmp_path / "table_task.py").unlink()
    code = "import workbench as wb; run = wb.Run.open('run'); print(run.config.table.held_out_rows, len(run.data()))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split() == ["16", "3"]


@pytest.mark.filterwarnings("ignore:.*changed since")
def test_the_call_that_made_a_run_continues_it_after_a_default_has_changed(tmp_path, config):
    settings = {"train.task": config.train.task, "table.paths": config.table.paths}
    wb.Run.create(tmp_path / "run", settings)
    source = tmp_path / "table_task.py"
    source.write_text(source.read_text().replace("held_out_rows: int = 16", "held_out_rows: int = 32"))
    assert wb.Run.create(tmp_path / "run", settings).config.table.held_out_rows == 16
    with pytest.raises(wb.WorkbenchError, match="table.held_out_rows is 16 there and 32 here"):
        wb.Run.create(tmp_path / "run", settings | {"table.held_out_rows": 32})
