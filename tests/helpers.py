"""Shared by the tests that train."""

import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import workbench as wb

ROOT = Path(__file__).parent.parent


def cli(*arguments, check=True, **options):
    command = [sys.executable, "-m", "workbench", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400, **options)
    assert not check or result.returncode == 0, result.stderr
    return result


def popen(*arguments, **options):
    command = [sys.executable, "-m", "workbench", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


_references = tempfile.TemporaryDirectory()


@functools.cache
def uninterrupted(devices=1, config="tiny", **overrides):
    """A finished run that was never interrupted. Write `train__steps` for `train.steps`."""
    config = wb.load_config(config, {key.replace("__", "."): value for key, value in overrides.items()})
    run = wb.Run.create(tempfile.mkdtemp(dir=_references.name), config)
    run.train(devices=devices, progress=False)
    return run


def assert_same_losses(run, reference, tolerance=1e-4):
    """One row per step, with the reference's losses."""
    actual, steps = run.metrics(), run.status.step
    assert list(actual.step) == list(range(1, steps + 1))
    expected = reference.metrics()[:steps]
    assert list(actual.tokens) == list(expected.tokens)
    np.testing.assert_allclose(actual[["loss", "val_loss"]], expected[["loss", "val_loss"]], rtol=0, atol=tolerance)


def assert_same_state(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(actual), jax.tree.leaves(expected))
