"""A task may pin its data, sample and export, and it can be estimated."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import workbench as wb


def build(config, mesh):
    def step(weights, rows, key):
        return weights + (rows @ weights).mean(0) * 0 + 1, {"loss": weights.mean()}

    return wb.Task(
        init=lambda key: jnp.zeros((64, 64)),
        step=step,
        batch=lambda step: np.ones((8, 64), np.float32),
        fingerprint=Path(config.train.options["data"]).read_text,
        sample=lambda weights, prompt, tokens, temperature, seed: prompt * int(weights[0, 0]),
        export=lambda weights, folder: np.save(folder / "weights.npy", weights),
    )


@pytest.fixture
def config(tmp_path):
    options = {"data": str(tmp_path / "data")}
    (tmp_path / "data").write_text("first")
    return wb.load_config("tiny", {"train.task": f"{__file__}:build", "train.options": options, "train.steps": 4})


def test_a_task_pins_its_data_samples_and_exports(config, tmp_path):
    run = wb.Run.create(tmp_path / "run", config)
    run.train(until=2, devices=2)
    assert run.sample("ab") == "abab"
    assert (np.load(run.export(tmp_path / "out") / "weights.npy") == 2).all()

    (tmp_path / "data").write_text("second")
    with pytest.raises(wb.WorkbenchError, match="'first' and is now 'second'"):
        run.train()
    assert run.fork(tmp_path / "fork").train().step == 4
    (tmp_path / "data").write_text("first")
    assert run.train().step == 4


def test_a_task_is_estimated_from_its_compiled_step(config):
    estimate = wb.estimate(config, "data=2", "cpu")
    assert estimate.memory["state"] == 64 * 64 * 4
    assert estimate.traffic == {"data": 64 * 4}, "the mean over rows is one all-reduce of 64 numbers"
