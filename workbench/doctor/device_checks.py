"""The checks of the devices: that they compute what they should, and at what rates beside their published ones."""

import contextlib
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from workbench.devices.hardware import chip_of, received_fraction
from workbench.doctor.finding import Finding, verdict
from workbench.optim.distribute.leaves import MatrixAxes
from workbench.optim.muon.coefficients import STANDARD
from workbench.optim.muon.optimizer import sharded_muon
from workbench.programs.audit import audit
from workbench.runs.config import load_config
from workbench.runs.run import Run
from workbench.settings.sections import bundled
from workbench.sharding.mesh import make_mesh
from workbench.sharding.reshard.plan import plan_reshard
from workbench.units import format_bytes, format_count

_OTHER_VERSION = "Try the versions in environment.yml. If it stays, report it with the output of `doctor --json`."
_MUON_TOLERANCE = {"cpu": 1e-4, "gpu": 1e-2, "tpu": 5e-2}  # products keep 24, 11 and 8 bits of each factor
_RESUME_TOLERANCE = {"cpu": 1e-4, "gpu": 5e-3, "tpu": 2e-2}
_ROUNDS = 10
_HEALTHY_SHARE = 0.5  # of a published peak. Large products reach 65 to 80%


def check_reshard(devices: list[Any]) -> Finding:
    """Moves an array from rows to columns, and compares every block with NumPy's."""
    if len(devices) == 1:
        return Finding("skipped", "one device has nothing to exchange")
    mesh = make_mesh("x=-1", devices)
    values = np.random.default_rng(0).standard_normal((64 * mesh.size, 64 * mesh.size), np.float32)
    plan = plan_reshard(values.shape, P("x"), P(None, "x"), mesh)
    moved = plan.apply(jax.device_put(values, NamedSharding(mesh, P("x"))))
    wrong = [
        shard.device.id for shard in moved.addressable_shards if not np.array_equal(shard.data, values[shard.index])
    ]
    outcome = f"wrong blocks on devices {wrong}" if wrong else "every block is exact"
    advice = (
        "A link corrupts data. On GPUs, try NCCL_P2P_DISABLE=1, and have the node's ACS and IOMMU settings checked."
    )
    return verdict(not wrong, f"an all-to-all of {format_bytes(plan.bytes)} per device: {outcome}", advice)


def _newton_schulz(matrix: np.ndarray) -> np.ndarray:
    a, b, c = STANDARD
    x = matrix.astype(np.float64) / np.linalg.norm(matrix)
    for _ in range(5):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def check_muon(devices: list[Any]) -> Finding:
    """Compares a sharded update with the same iteration in NumPy float64."""
    mesh = make_mesh("x=-1", devices)
    columns = -(-512 // mesh.size) * mesh.size
    stack = np.random.default_rng(0).standard_normal((mesh.size + 1, 128, columns), np.float32)
    grads = jax.device_put(stack, NamedSharding(mesh, P(None, None, "x")))
    tx = sharded_muon(-1.0, nesterov=False, muon_weight_dimension_numbers=MatrixAxes(2, 1))
    updates, _ = jax.jit(tx.update)(grads, tx.init(grads), grads)
    expected = np.stack([_newton_schulz(matrix) for matrix in stack])
    error = float(np.linalg.norm(np.asarray(updates) - expected) / np.linalg.norm(expected))
    limit = _MUON_TOLERANCE.get(devices[0].platform, 5e-2)
    advice = f"Unset JAX_DEFAULT_MATMUL_PRECISION and XLA_FLAGS, which can lower the precision. {_OTHER_VERSION}"
    summary = f"within {error:.1e} of float64, where {limit:.0e} is allowed"
    return verdict(error < limit, summary, advice, error=error, limit=limit)


def check_audit(devices: list[Any]) -> Finding:
    """Audits a product whose inner dimension is sharded, which can be counted by hand."""
    mesh = make_mesh("x=-1", devices)
    rows = 256
    inner = 512
    x = jax.ShapeDtypeStruct((rows, inner * mesh.size), "float32", sharding=NamedSharding(mesh, P(None, "x")))
    gram = jax.shard_map(lambda block: jax.lax.psum(block @ block.T, "x"), in_specs=P(None, "x"), out_specs=P())
    report = audit(gram, x)
    flops = 2 * rows * rows * inner
    received = 4 * rows * rows * 2 * (mesh.size - 1) / mesh.size
    # A GPU may split the inner dimension further, and add up the parts.
    agrees = flops <= report.flops < 1.05 * flops and abs(report.bytes - received) < 1 and not report.unread
    summary = f"{report.flops:.3g} FLOPs and {report.bytes:,.0f} B; by hand, {flops:.3g} and {received:,.0f}"
    unread = "".join(f" It could not read {note}." for note in report.unread)
    advice = f"wb.audit misreads this compiler's programs, though training is not affected.{unread} {_OTHER_VERSION}"
    return verdict(agrees, summary, advice, flops=report.flops, bytes=report.bytes)


def check_resume(devices: list[Any], directory: Path) -> Finding:
    """Trains four steps, then does the last two again from the checkpoint, on half of the devices."""
    config = load_config(bundled("configs") / "tiny.yaml", {"train.steps": 4, "checkpoint.every": 2, "model.layers": 1})
    fewer = devices[: max(1, len(devices) // 2)]
    with (
        tempfile.TemporaryDirectory(prefix="workbench-doctor-", dir=directory) as folder,
        contextlib.redirect_stdout(None),
    ):
        straight = Run.create(Path(folder) / "straight", config)
        straight.train(devices=devices, progress=False)
        resumed = straight.fork(Path(folder) / "resumed", step=2)
        resumed.train(devices=fewer, progress=False)
        gap = float(np.abs(resumed.metrics().loss - straight.metrics().loss).max())
    limit = _RESUME_TOLERANCE.get(devices[0].platform, 2e-2)
    summary = f"saved on {format_count(len(devices), 'device')} and resumed on {len(fewer)}: losses within {gap:.1e}"
    return verdict(gap < limit, summary, _OTHER_VERSION, gap=gap, limit=limit)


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
