"""Side-by-side timing, shared by the benchmarks."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp


def race(contenders: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Returns each contender's median seconds. They take turns, in an order that rotates, after one warm-up."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            began = time.perf_counter()
            jax.block_until_ready(contenders[name]())
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def matmul_peak() -> float:
    """Returns the best float32 FLOP/s of a large product on one device. A CPU device uses all the cores."""
    x, square = jnp.ones((2048, 2048)), jax.jit(lambda x: x @ x)
    return max(2 * 2048**3 / race({"": lambda: square(x)}, 3)[""] for _ in range(3))


def machine() -> str:
    device = jax.devices()[0]
    kind = f"virtual CPU devices on {os.cpu_count()} cores" if device.platform == "cpu" else device.device_kind
    return f"jax {jax.__version__}, {jax.device_count()} {kind}"
