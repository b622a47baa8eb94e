"""The loop reads a batch while the step before it runs, and keeps its promises all the same."""

import pytest
from regression import assert_numpys_losses
from small_tasks import create

import workbench as wb
from workbench.runs.loop import outputs

TASK = """
import threading
import jax, jax.numpy as jnp, numpy as np
import workbench as wb

def build(config, mesh):
    options = config.train.options
    asked = [threading.Event() for _ in range(config.train.steps + 2)]

    def wait_for_next_batch(number):
        return np.float32(number == config.train.steps or asked[int(number) + 1].wait(10))

    def step(state, numbers, key):
        number = numbers.mean()
        overlapped = jax.pure_callback(wait_for_next_batch, jnp.float32(0), number) if options.get("waits") else 1.0
        loss = jnp.where(number == options.get("infinite_at"), jnp.inf, number) if "infinite_at" in options else number
        return state + loss, {"loss": loss, "overlapped": overlapped}

    memory = np.zeros(4096, np.float32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][:1024]  # so aligned that JAX need not copy it

    def batch(number):
        asked[number].set()
        if number == options.get("raises_at"):
            raise KeyError("no such batch")
        buffer[:] = number
        return buffer

    return wb.Task(lambda key: jnp.zeros(()), step, batch)
"""


def run_of(tmp_path, every=100, **options):
    (tmp_path / "task.py").write_text(TASK)
    settings = {"train.task": f"{tmp_path}/task.py:build", "train.options": options, "train.steps": 8}
    return wb.Run.create(
        tmp_path / "run", wb.load_config("tiny", settings | {"checkpoint.every": every, "train.eval_every": 8})
    )


def test_each_step_is_still_running_when_the_next_batch_is_read_into_the_same_buffer(tmp_path):
    run = run_of(tmp_path, waits=True)
    run.train(devices=1, progress=False)
    rows = run.metrics()
    assert list(rows.step) == list(rows.loss) == list(range(1, 9)) and rows.overlapped.all()


@pytest.mark.parametrize("step", [4, 5, 6])
def test_a_loss_that_is_read_late_still_keeps_its_state_from_being_saved(step, tmp_path):
    run = run_of(tmp_path, every=3, infinite_at=step)
    with pytest.raises(wb.RunFailed, match=f"Step {step} was not finite"):
        run.train(devices=2, progress=False)
    assert run.checkpoints == [3] and list(run.metrics().step) == list(range(1, step))


def test_a_batch_that_raises_costs_no_earlier_step_its_row_or_its_pause(tmp_path):
    run = run_of(tmp_path, raises_at=6)
    assert run.train(until=5, devices=1, progress=False).state == "paused"
    run = wb.Run.create(tmp_path / "straight", run.config)
    with pytest.raises(wb.WorkbenchError, match="no such batch"):
        run.train(devices=1, progress=False)
    assert list(run.metrics().step) == [1, 2, 3, 4, 5] and run.status.step == 5


@pytest.mark.thorough
def test_resuming_until_a_step_that_has_been_reached_takes_no_step(live):
    run = live()
    run.start(until=5, devices=1)
    run.wait()
    assert (run.resume(until=5).state, run.wait().step, run.checkpoints) == ("paused", 5, [5])
    run.resume()
    run.wait(8)
    assert run.resume(devices=2, until=6).state == "paused"
    run.stop()
    assert_numpys_losses(run)


@pytest.mark.thorough
def test_a_group_obeys_between_slow_evaluations(tmp_path):
    run = create(tmp_path, steps=10**6, slow_evaluation=0.5, settings={"train.eval_every": 1})
    try:
        run.start(devices=2, processes=2)
        asked_at = run.wait(3).step
        assert run.pause().step < asked_at + 20
    finally:
        run.stop()


def test_the_status_is_written_by_the_clock(tmp_path, monkeypatch):
    run = create(tmp_path / "run", steps=600, settings={"checkpoint.every": 600, "train.eval_every": 600})
    writes = []
    update_status = type(run.files).update_status
    monkeypatch.setattr(type(run.files), "update_status", lambda *a, **k: writes.append(k) or update_status(*a, **k))
    monkeypatch.setattr(outputs, "FLUSH_SECONDS", 3600)
    run.train(devices=1, progress=False)
    assert list(run.metrics().step) == list(range(1, 601)) and len(writes) < 10


def test_each_step_is_charged_with_its_own_batch(tmp_path):
    run = create(tmp_path, seconds=0.05)
    run.train(devices=1, progress=False)
    assert run.metrics().seconds.min() >= 0.05


def test_pauses_do_not_push_out_the_periodic_checkpoints(tmp_path):
    run = create(tmp_path, steps=50, settings={"checkpoint.every": 10})
    for step in (41, 42, 43, 44):
        run.train(until=step, devices=1, progress=False)
    assert run.checkpoints == [20, 30, 40, 42, 43, 44]
