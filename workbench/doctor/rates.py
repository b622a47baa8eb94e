"""Measures the devices' matrix-product and all-reduce rates, beside their published figures."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from workbench.devices.hardware import chip_of, received_fraction
from workbench.doctor.finding import Finding
from workbench.sharding.mesh import make_mesh
from workbench.units import format_bytes

_ROUNDS = 10
_HEALTHY_SHARE = 0.5  # of a published peak. Large products reach 65 to 80%


def _best_seconds(fn: Callable[[jax.Array], Any], x: jax.Array) -> float:
    seconds = []
    for _ in range(_ROUNDS):
        began = time.perf_counter()
        jax.block_until_ready(fn(x))
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def _beside_peak(summary: str, rate: float, peak: float | None, advice: str, **figures: Any) -> Finding:
    if peak is None:
        return Finding("ok", summary, figures=figures)
    summary += f", {rate / peak:.0%} of the published peak"
    healthy = rate >= _HEALTHY_SHARE * peak
    return Finding("ok", summary, figures=figures) if healthy else Finding("warning", summary, advice, figures)


def measure_products(devices: list[Any]) -> Finding:
    """Times a large product on each device, since the slowest sets the pace of all."""
    virtual = devices[0].platform == "cpu"
    side, dtype = (1024, "float32") if virtual else (8192, "bfloat16")
    values = jax.random.normal(jax.random.key(0), (side, side), dtype)  # zeros would multiply faster
    square = jax.jit(lambda x: x @ x)
    timed = devices[:1] if virtual else devices
    rates = {device.id: 2 * side**3 / _best_seconds(square, jax.device_put(values, device)) for device in timed}
    slowest = min(rates, key=rates.__getitem__)
    chip = chip_of(devices[0].device_kind)
    summary = f"{rates[slowest] / 1e12:.3g} TFLOP/s in {dtype}"
    summary += " over all cores" if virtual else f" on the slowest, device {slowest}" if len(devices) > 1 else ""
    advice = f"Look for another process on device {slowest}, a power limit or throttling. nvidia-smi -q shows them."
    return _beside_peak(
        summary, rates[slowest], chip.flops if chip else None, advice, flops_per_second=list(rates.values())
    )


def _time_all_reduce(devices: list[Any]) -> tuple[float, int, bool]:
    """Returns the bus bandwidth as nccl-tests defines it, the bytes reduced, and whether the sum was right."""
    mesh = make_mesh("x=-1", devices)
    size = 2**22 if devices[0].platform == "cpu" else 2**28
    numbers = np.broadcast_to(np.arange(mesh.size, dtype=np.float32)[:, None], (mesh.size, size // 4))
    x = jax.make_array_from_callback(numbers.shape, NamedSharding(mesh, P("x")), numbers.__getitem__)
    reduce = jax.jit(jax.shard_map(lambda block: jax.lax.psum(block, "x"), mesh=mesh, in_specs=P("x"), out_specs=P()))
    rate = size * received_fraction("all-reduce", mesh.size) / _best_seconds(reduce, x)
    return rate, size, bool(np.all(np.asarray(reduce(x)) == sum(range(mesh.size))))


def measure_all_reduce(devices: list[Any]) -> Finding:
    """Times a large all-reduce among `devices`, which may be those of several hosts."""
    if len(devices) == 1:
        return Finding("skipped", "one device has nothing to exchange")
    rate, size, is_right = _time_all_reduce(devices)
    if not is_right:
        return Finding("failed", "the sum is wrong", "A link corrupts data. On GPUs, run again with NCCL_DEBUG=INFO.")
    chip = chip_of(devices[0].device_kind)
    in_one_process = len({device.process_index for device in devices}) == 1  # the network's peak is not known
    peak = chip.usable_bandwidth(len(devices)) if chip and in_one_process else None
    advice = (
        "The chips may not be using their fast links. On GPUs, see nvidia-smi topo -m, and run with NCCL_DEBUG=INFO."
    )
    summary = f"{rate / 1e9:.3g} GB/s of bus bandwidth at {format_bytes(size)}"
    return _beside_peak(summary, rate, peak, advice, bytes_per_second=rate)
