"""Damaged files and failing disks."""

import os
import resource
import shutil
import subprocess
import sys

import pytest
from helpers import assert_same_losses, cli, uninterrupted

import workbench as wb


def largest_file(checkpoint):
    return max((path for path in checkpoint.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "flipped bit": lambda checkpoint: flip_a_bit(largest_file(checkpoint)),
    "truncated": lambda checkpoint: os.truncate(largest_file(checkpoint), 100),
    "missing": lambda checkpoint: largest_file(checkpoint).unlink(),
    "manifest": lambda checkpoint: flip_a_bit(checkpoint / "manifest.json"),
}


@pytest.fixture
def finished(tmp_path):
    return wb.Run.open(shutil.copytree(uninterrupted().directory, tmp_path / "run"))


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(finished, kind):
    DAMAGE[kind](finished.directory / "checkpoints" / "60")
    with pytest.raises(wb.RunFailed, match="step 60 is damaged"):
        finished.restore(60)
    with pytest.warns(UserWarning, match="step 60 is damaged.*step 40 is used"):
        finished.train()
    assert [path.name[:3] for path in (finished.directory / "damaged").iterdir()] == ["60-"]
    assert finished.goodput().steps_redone == 20
    assert_same_losses(finished, uninterrupted(), tolerance=0)


def test_no_good_checkpoint_is_an_error_every_time(finished):
    for checkpoint in (finished.directory / "checkpoints").iterdir():
        DAMAGE["flipped bit"](checkpoint)
    for _ in range(2):
        with pytest.raises(wb.RunFailed, match="no good checkpoint"):
            finished.train()
    shutil.rmtree(finished.directory / "checkpoints")
    with pytest.raises(wb.RunFailed, match="removed"):
        finished.train()
    assert len(finished.metrics()) == 60


def test_a_torn_last_line_of_metrics(tmp_path):
    run = uninterrupted().fork(tmp_path, step=40)
    os.truncate(tmp_path / "metrics.jsonl", (tmp_path / "metrics.jsonl").stat().st_size - 30)
    assert len(wb.Run.open(tmp_path).metrics()) == 39
    run.train(devices=1)
    assert_same_losses(run, uninterrupted(), tolerance=0)


@pytest.mark.thorough
def test_a_disk_that_refuses_a_checkpoint(tmp_path):
    run = uninterrupted().fork(tmp_path, step=20)
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (40_000, 40_000)); import workbench.__main__"
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, "-c", limit, "resume", tmp_path, "--devices=1"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 1 and "Error: Saving step 40 failed" in result.stderr
    assert (run.status.state, run.checkpoints) == ("failed", [20]) and "disk full" in run.status.message
    run.train(devices=1)
    assert_same_losses(run, uninterrupted(), tolerance=0)


def test_a_read_only_directory_can_be_read_but_not_trained(tmp_path):
    run = uninterrupted().fork(tmp_path / "run", step=20)
    subprocess.run(["chmod", "-R", "a-w", run.directory], check=True)
    as_a_user = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * (os.geteuid() == 0)
    try:
        assert "paused at step 20" in cli("status", run.directory, prefix=as_a_user).stdout
        assert "Cannot write" in cli("resume", run.directory, prefix=as_a_user, check=False).stderr
    finally:
        subprocess.run(["chmod", "-R", "u+w", run.directory], check=True)
    assert run.checkpoints == [20]
