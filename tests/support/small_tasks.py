"""Tasks whose loss counts the steps. `train.options` makes them go wrong at the step `at`."""

import multiprocessing
import re
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import workbench as wb


def create(directory, fault=None, function="build", steps=10, settings=None, **options):
    task = {"train.task": f"{__file__}:{function}", "train.options": {"fault": fault, "at": 7} | options}
    overrides = task | {"train.steps": steps, "train.eval_every": 4, "checkpoint.every": 2} | (settings or {})
    return wb.Run.create(directory, wb.load_config("tiny", overrides))


def line_of(text):
    """`small_tasks.py:N`, for the line that ends with the comment `text`."""
    lines = Path(__file__).read_text().splitlines()
    return f"small_tasks.py:{next(n for n, line in enumerate(lines, 1) if line.endswith(f'# {text}'))}"


def build(config, mesh):
    options = config.train.options
    time.sleep(options.get("slow_build", 0))

    if options["fault"] == "end a child":
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[1])
        child.start()
        time.sleep(0.3)
        child.terminate()

    def strikes(fault, step):
        """With the option `once`, the path of a marker, it strikes only the first time."""
        if options["fault"] != fault or step != options["at"]:
            return False
        if options.get("worker", jax.process_index()) != jax.process_index():
            return False
        if marker := options.get("once"):
            return not Path(marker).exists() and not Path(marker).touch()
        return True

    def batch(step):
        time.sleep(options.get("seconds", 0))
        if strikes("sleep", step):
            time.sleep(options.get("sleep", 10**6))  # sleeps
        if strikes("spin", step):
            re.match("(a*)*b", "a" * 99)  # keeps the lock
        return np.ones(12, np.float32)

    def on_a_device(count, device):
        if device == 1 and strikes("raise", count + 1) or strikes("raise everywhere", count + 1):
            raise ValueError("no step here")  # raises
        return np.float32(1)

    def through_a_callback(count):
        one = jax.pure_callback(on_a_device, jax.ShapeDtypeStruct((), jnp.float32), count, jax.lax.axis_index("fsdp"))
        return jax.lax.pmin(one, "fsdp")

    def step(count, ones, key):
        if str(options["fault"]).startswith("raise"):
            ones = ones * jax.shard_map(through_a_callback, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)(
                count
            )
        count = count + ones.min()
        return count, {"loss": count}

    def evaluate(count):
        jax.debug.callback(lambda: time.sleep(options["slow_evaluation"]))
        return {"val_loss": count}

    return wb.Task(lambda key: jnp.zeros(()), step, batch, evaluate=evaluate if "slow_evaluation" in options else None)
