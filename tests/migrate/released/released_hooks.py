"""The task and the optimizer of stored runs. The runs know this file by its checksum, so it must not be edited."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding

import workbench as wb


def task(config, mesh):
    tx = optax.adam(0.05)

    def init(key):
        weight = jax.random.normal(key, (6, 6))
        return {"weight": weight, "adam": tx.init(weight), "noise": jax.random.key(7), "count": 0}

    def step(state, rows, key):
        rows = rows + 0.1 * jax.random.normal(key, rows.shape)
        loss, grad = jax.value_and_grad(lambda weight: jnp.square(rows @ weight - rows).mean())(state["weight"])
        update, adam = tx.update(grad, state["adam"])
        noise = jax.random.fold_in(state["noise"], 1)
        state = {"weight": state["weight"] + update, "adam": adam, "noise": noise, "count": state["count"] + 1}
        return state, {"loss": loss}

    def batch(step):
        return np.sin(step * np.arange(72.0)).reshape(12, 6)

    def shardings(shapes):
        return jax.tree.map(lambda x: NamedSharding(mesh, jax.P("fsdp") if x.ndim == 2 else jax.P()), shapes)

    return wb.Task(init, step, batch, shardings, lambda state: {"val_loss": jnp.abs(state["weight"]).mean()})


def optimizer(config, schedule, matrix_axes, shardings):
    labels = jax.tree.map(lambda _, axes: "muon" if axes else "adam", shardings, matrix_axes)
    muon = wb.scale_by_sharded_muon(weight_dimension_numbers=matrix_axes, shardings=shardings)
    directions = optax.partition({"muon": muon, "adam": optax.scale_by_adam()}, labels)
    return optax.chain(directions, optax.trace(config.options["trace"]), optax.scale_by_learning_rate(schedule))
