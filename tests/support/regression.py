"""A linear regression with momentum, for tests of processes that need no Llama. It compiles in a fraction of a second.

Its weights and its batch are split among the devices, so each step needs all of them. Its targets are noisy, so a loss
depends on the state and on the batch for as long as it trains.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import workbench as wb

SETTINGS = {"train.task": f"{__file__}:build"}
SIZE = 12  # 1, 2, 3, 4 and 6 devices divide it
RATE = 0.01
DECAY = 0.9


def examples(step):
    rng = np.random.default_rng(step)
    return rng.standard_normal((SIZE, SIZE), np.float32), rng.standard_normal(SIZE, np.float32)


def build(config, mesh):
    def init(key):
        return {"weights": jnp.ones(SIZE), "momentum": jnp.zeros(SIZE)}

    def step(state, batch, key):
        inputs, targets = batch
        loss, gradient = jax.value_and_grad(lambda w: ((inputs @ w - targets) ** 2).mean())(state["weights"])
        momentum = DECAY * state["momentum"] + gradient
        return {"weights": state["weights"] - RATE * momentum, "momentum": momentum}, {"loss": loss}

    def batch(step):
        time.sleep(0.03)  # so that a run that a test merely waits on leaves the cores free
        return examples(step)

    return wb.Task(init, step, batch, shardings=lambda shapes: NamedSharding(mesh, P("fsdp")))


def assert_numpys_losses(run):
    """Checks that the run has one row for each step, with the loss that NumPy gets in float64."""
    weights = np.ones(SIZE)
    momentum = np.zeros(SIZE)
    losses = []
    for step in range(1, run.status.step + 1):
        inputs, targets = examples(step)
        errors = inputs @ weights - targets
        losses.append((errors**2).mean())
        momentum = DECAY * momentum + 2 * errors @ inputs / SIZE
        weights = weights - RATE * momentum
    assert list(run.metrics().step) == list(range(1, run.status.step + 1))
    np.testing.assert_allclose(run.metrics().loss, losses, rtol=1e-4)
