"""A task whose loss counts the steps, and which fails in a different way on each of several meshes."""

import os
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import workbench as wb


def batch(step):
    time.sleep(0.02)
    return np.ones(12, np.float32)


def refuse(_):
    raise ValueError("no step here")


def call_back(count):
    return jax.pure_callback(refuse, jax.ShapeDtypeStruct((), jnp.float32), count)


def build(config, mesh):
    axes = ",".join(mesh.axis_names)
    is_last = jax.process_index() == jax.process_count() - 1
    if axes == "tensor" or axes == "data" and is_last:
        raise ValueError("no model here")
    if axes == "data,tensor" and is_last:
        os.kill(os.getpid(), signal.SIGKILL)

    def step(count, ones, key):
        count = count + ones.min()
        metrics = {"loss": count}
        if axes == "expert":
            square = jnp.sin(count * jnp.arange(2.0**20)[:, None] + jnp.arange(2.0**20))
            metrics["huge"] = jnp.sort(square, axis=0)[1].max()  # a product would be fused, and hidden from the count
        if axes == "tensor,data":
            on_every_device = jax.shard_map(call_back, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
            metrics["never"] = on_every_device(count)
        return count, metrics

    return wb.Task(lambda key: jnp.zeros(()), step, batch)
