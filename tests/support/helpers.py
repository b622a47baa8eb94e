"""Shared by the tests that train."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest

import workbench as wb

ROOT = Path(__file__).parents[2]
LONG = {"train.steps": 1_000_000}  # a run that is still going whenever a command arrives
needs_gpu_compiler = pytest.mark.skipif(sys.platform != "linux", reason="XLA's GPU compiler is built for Linux")


def tool(name):
    """A program from the environment that tests/tools.yml describes."""
    assert "WORKBENCH_TEST_TOOLS" in os.environ, "run `make test-system`, which builds the launchers' environment"
    return str(Path(os.environ["WORKBENCH_TEST_TOOLS"]).resolve() / name)


def processes_of(run, role=""):
    """The run's processes whose command has `role`, by rank."""
    commands = {process: process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])}
    found = [
        p for p, words in commands.items() if str(run.directory) in words and any(w.endswith(role) for w in words[:4])
    ]
    return sorted(found, key=lambda process: process.pid)


def cli(*arguments, check=True, prefix=(), **options):
    command = [*prefix, sys.executable, "-m", "workbench", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400, **options)
    assert not check or result.returncode == 0, result.stderr
    return result


def popen(*arguments, **options):
    command = [sys.executable, "-m", "workbench", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def eventually(condition, seconds=120, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return result


_references = tempfile.TemporaryDirectory()


@functools.cache
def uninterrupted(devices=1, config="tiny", **overrides):
    """A finished run that was never interrupted. Write `train__steps` for `train.steps`."""
    config = wb.load_config(config, {key.replace("__", "."): value for key, value in overrides.items()})
    run = wb.Run.create(tempfile.mkdtemp(dir=_references.name), config)
    run.train(devices=devices, progress=False)
    return run


@functools.cache
def long_reference():
    run = wb.Run.create(tempfile.mkdtemp(dir=_references.name), wb.load_config("tiny", LONG))
    run.train(until=60, devices=1, progress=False)
    return run


def assert_same_losses(run, reference, tolerance=1e-4, steps=None):
    """One row per step, and the reference's losses in all of them, or in the first `steps`."""
    assert list(run.metrics().step) == list(range(1, run.status.step + 1))
    actual = run.metrics()[:steps]
    expected = reference.metrics()[: len(actual)]
    assert list(actual.tokens) == list(expected.tokens)
    np.testing.assert_allclose(actual[["loss", "val_loss"]], expected[["loss", "val_loss"]], rtol=0, atol=tolerance)


def assert_same_state(actual, expected):
    def plain(x):
        return jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    jax.tree.map(np.testing.assert_array_equal, *([*map(plain, jax.tree.leaves(tree))] for tree in (actual, expected)))


def one_by_default(first, *others):
    """Parameters of which CI takes only the first. The others run through the same code, in `make test-full`."""
    return [first, *(pytest.param(other, marks=pytest.mark.soak) for other in others)]
