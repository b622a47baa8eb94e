"""Where the state of a user's optimizer lies."""

import warnings

import own_state
import pytest
from helpers import assert_same_losses

import workbench as wb


def hoarding(place):
    return wb.load_config(
        "tiny", {"optimizer.factory": f"{own_state.__file__}:hoarder", "optimizer.options.place": place}
    )


@pytest.mark.parametrize("place", ["constraint", "jit", "names"])
def test_a_factory_places_its_own_state(place):
    with warnings.catch_warnings(action="error", category=UserWarning):
        _, state, _ = wb.train_step(hoarding(place), "fsdp=8")
    assert state.opt_state["hoard"].sharding.shard_shape((4096, 2048)) == (512, 2048)
    assert 2**22 <= wb.estimate(hoarding(place), "fsdp=8").memory["optimizer state"] < 2**22 + 100


def test_a_large_replicated_state_gets_a_warning():
    with pytest.warns(UserWarning, match="holds 32.* even share is 4.* hoard.*per_matrix"):
        wb.train_step(hoarding(None), "fsdp=8")


def test_a_task_with_per_matrix_resumes_on_other_devices(tmp_path):
    config = wb.load_config("tiny", {"train.task": f"{own_state.__file__}:owned_task", "train.steps": 6})
    whole, moved = (wb.Run.create(tmp_path / name, config) for name in ("whole", "moved"))
    whole.train(devices=1, progress=False)
    moved.train(3, devices=2, progress=False)
    assert len(set(moved.plan().state_bytes)) == 2, "each of two devices owns one of two matrices"
    moved.train(devices=3, progress=False)
    assert_same_losses(moved, whole)
    assert whole.metrics().loss.iloc[-1] < 0.8 * whole.metrics().loss.iloc[0]
