"""Branching, cooling down and extending, and the checkpoints that these start from."""

import numpy as np
import pytest
from helpers import cli, uninterrupted

import workbench as wb
from workbench.lm.inputs import open_batches
from workbench.runs.schedule import learning_rate


def test_a_cooldown_goes_from_the_present_rate_to_the_final_one(tmp_path):
    parent = uninterrupted()
    cooled = parent.fork(tmp_path, step=20, cooldown=10)
    assert cooled.parent == {"id": parent.files.record.id, "directory": str(parent.directory), "step": 20}
    assert cooled.train(devices=1, progress=False).step == 30
    present = parent.metrics().learning_rate[20]
    np.testing.assert_allclose(cooled.metrics().learning_rate[20:], np.linspace(present, 5e-4, 11)[:-1], rtol=1e-5)
    warm_again = cooled.fork(tmp_path / "again", overrides={"train.steps": 40, "optimizer.schedule": "constant"})
    assert learning_rate(warm_again.config, 35) == pytest.approx(5e-3)
    with pytest.raises(wb.WorkbenchError, match="one or the other"):
        parent.fork(tmp_path / "both", overrides={"train.steps": 70}, cooldown=5)


def test_a_jump_in_the_rate_is_named(tmp_path):
    with pytest.warns(UserWarning, match=r"jumps from 0.00377 to 0.0023 at step 20.*cooldown"):
        uninterrupted().fork(tmp_path, step=20, overrides={"train.steps": 30, "optimizer.weight_decay": 0.1})


@pytest.mark.thorough
def test_a_finished_run_says_how_to_extend_it_and_that_works(tmp_path):
    with pytest.warns(UserWarning, match="ended at step 60.*workbench fork RUN DIR train.steps=62"):
        assert uninterrupted().train(until=62).step == 60
    cli("fork", uninterrupted().directory, tmp_path, "train.steps=62")
    assert wb.Run.open(tmp_path).train(devices=1, progress=False).step == 62


@pytest.mark.parametrize("batch_size", [4, 16])
def test_a_fork_with_another_batch_size_goes_on_from_the_next_window(tmp_path, batch_size):
    fork = uninterrupted().fork(tmp_path, step=20, overrides={"train.batch_size": batch_size})
    ours, parents = open_batches(fork.files.view()), open_batches(uninterrupted().files.view())
    rows = np.concatenate([ours.train(21 + i, np.arange(batch_size)) for i in range(32 // batch_size)])
    np.testing.assert_array_equal(rows, np.concatenate([parents.train(21 + i, np.arange(8)) for i in range(4)]))


def test_multiples_of_keep_every_are_saved_and_never_pruned(tmp_path):
    overrides = {"checkpoint": {"every": 4, "keep": 2, "keep_every": 10}}
    run = uninterrupted().fork(tmp_path, step=20, overrides=overrides)
    run.train(until=48, devices=1, progress=False)
    assert run.checkpoints == [20, 30, 40, 44, 48]
