"""Times the all-reduce algorithms alone, and in the dependent chain of a decode step."""

import functools
import json
import math
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from pydantic import Field, PositiveInt, field_validator

from workbench.arguments import check_path, check_whole
from workbench.devices import cluster, runtime
from workbench.devices.processes import python_command
from workbench.errors import WorkbenchError
from workbench.settings import sections, yaml_text
from workbench.sharding.all_reduce.algorithms import ALGORITHMS, all_reduce
from workbench.sharding.all_reduce.record import AllReduceRecord
from workbench.units import format_bytes

MAX_PROCESSES = 128
_MEMORY_SHARE = 0.5  # of a device's memory, so that the machine stays usable
_DRAWN_ROWS = 4  # rows of random numbers, which repeat to fill an input


class Workload(sections.Section):
    """A tensor-parallel model's all-reduces. configs/workloads/ has an example with comments."""

    width: PositiveInt
    layers: int = Field(ge=1, le=16_384)
    calls_per_layer: int = Field(2, ge=1, le=1024)
    devices: int = Field(8, ge=2)
    dtype: Literal["float32", "bfloat16", "float16"] = "bfloat16"
    sweep_tokens: tuple[PositiveInt, ...]
    replay_tokens: tuple[PositiveInt, ...] = ()
    repeats: int = Field(30, ge=1, le=1_000_000)
    replay_repeats: int = Field(5, ge=1, le=1_000_000)
    seed: int = Field(0, ge=0)

    @field_validator("sweep_tokens", "replay_tokens", mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        """Takes `"1,4,16"` or `4`, as a notebook's parameters have them."""
        return str(value).replace(",", " ").split() if isinstance(value, str | int) else value


def load_workload(workload: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Workload:
    """Reads what `measure_all_reduce` would measure. It starts no device, so its count can go to `setup`.

    Args:
      workload: A bundled name from configs/workloads, or the path of such a file.
      overrides: Settings to replace, such as `{"devices": 4}`.

    Returns:
      The settings, as attributes.

    Example:
      >>> wb.setup(devices=wb.load_workload("llama-70b").devices)
    """
    check_path("workload", workload)
    path = sections.locate(workload, "workloads")
    return sections.validate(Workload, yaml_text.read_yaml(path), overrides, workload)


def _chain(x: Any, calls: int, share: float, reduce: Callable[[Any], Any], scan: Callable[..., Any]) -> tuple[Any, Any]:
    """Each call sums a device's own term and its share of the last result. Also returns each result's size."""

    def call(last: Any, weight: Any) -> tuple[Any, Any]:
        result = reduce(share * last + weight * x)
        return result, (result[..., :64] ** 2).mean()

    return scan(call, 0 * x, np.cos(np.arange(calls)).astype(x.dtype))


def _numpy_scan(call: Callable[..., Any], carry: Any, items: Any) -> tuple[Any, Any]:
    outputs = []
    for item in items:
        carry, output = call(carry, item)
        outputs.append(output)
    return carry, np.array(outputs)


class _Bench:
    def __init__(self, workload: Workload):
        self.workload, self.rng = workload, np.random.default_rng(workload.seed)
        self.devices = runtime.pick_devices(workload.devices)
        self.mesh = Mesh(np.array(self.devices), ("tensor",), (AxisType.Explicit,))
        self.results: list[dict[str, Any]] = []
        self.skipped: list[dict[str, Any]] = []

    def _per_device(self, fn: Callable[..., Any]) -> Any:
        return jax.jit(jax.shard_map(fn, mesh=self.mesh, in_specs=P("tensor"), out_specs=P("tensor"), check_vma=False))

    def _program(self, algorithm: str, calls: int | None) -> Any:
        reduce = functools.partial(all_reduce, axis_name="tensor", algorithm=algorithm)
        dtype = self.workload.dtype
        if calls is None:
            return self._per_device(lambda x: (reduce(x), jnp.zeros(1)))
        share = 0.5 / self.workload.devices
        return self._per_device(
            lambda x: _chain(
                x.astype("float32"), calls, share, lambda y: reduce(y.astype(dtype)).astype("float32"), jax.lax.scan
            )
        )

    def _error(self, outputs: Any, drawn: np.ndarray, calls: int | None, algorithm: str) -> float:
        """Returns the relative error against float64, and refuses a result that is wrong."""
        result, sizes = (np.asarray(output.addressable_data(0)) for output in outputs)
        exact = drawn.astype(np.float64)
        expected = exact.sum(0)
        expected_sizes = sizes
        if calls:
            last, expected_sizes = _chain(exact, calls, 0.5 / len(exact), lambda y: y.sum(0), _numpy_scan)
            expected = last
        rows = expected[np.arange(len(result[0])) % len(expected)]
        error = float(np.linalg.norm(result[0].astype(np.float64) - rows) / np.linalg.norm(rows))
        tolerance = 8 * len(exact) * float(jnp.finfo(self.workload.dtype).eps)
        if not (error < tolerance and np.allclose(sizes, expected_sizes, rtol=max(tolerance, 1e-3), atol=1e-2)):
            raise RuntimeError(f"{algorithm} gave a wrong sum: its relative error is {error:.2g}.")
        return error

    def measure(self, mode: str, tokens: int) -> None:
        """Times every algorithm that fits, taking turns, on an input that is new each time."""
        w = self.workload
        calls, repeats = (w.layers * w.calls_per_layer, w.replay_repeats) if mode == "replay" else (None, w.repeats)
        sharding = NamedSharding(self.mesh, P("tensor"))
        drawn_rows = math.gcd(tokens, _DRAWN_ROWS)
        shape = jax.ShapeDtypeStruct((w.devices, tokens, w.width), w.dtype, sharding=sharding)
        sharers = jax.process_count() if self.devices[0].platform == "cpu" else 1
        limit = _MEMORY_SHARE * runtime.memory_per_device(self.devices) / sharers
        programs = {}
        size = tokens * w.width * shape.dtype.itemsize
        for algorithm in ALGORITHMS:
            needed = 3 * size  # the input, the result, and the last turn's
            if needed <= limit:
                compiled = self._program(algorithm, calls).lower(shape).compile()
                needed += compiled.memory_analysis().temp_size_in_bytes
            if needed <= limit:
                programs[algorithm] = compiled
            else:
                reason = f"it needs {format_bytes(needed)} per device, and {format_bytes(limit)} may be used"
                self.skipped.append({"mode": mode, "tokens": tokens, "algorithm": algorithm, "reason": reason})
        fill = self._per_device(lambda rows: jnp.tile(rows, (1, tokens // drawn_rows, 1)))
        seconds = {algorithm: list[float]() for algorithm in programs}
        errors = {}
        for turn in range(repeats + 1 if programs else 0):
            drawn = self.rng.normal(size=(w.devices, drawn_rows, w.width)).astype(shape.dtype)
            x = jax.block_until_ready(fill(jax.make_array_from_callback(drawn.shape, sharding, drawn.__getitem__)))
            for algorithm in self.rng.permutation(list(programs)).tolist():
                began = time.perf_counter()
                outputs = jax.block_until_ready(programs[algorithm](x))
                seconds[algorithm].append((time.perf_counter() - began) / (calls or 1))
                if turn == repeats:
                    errors[algorithm] = self._error(outputs, drawn, calls, algorithm)
        for algorithm in programs:
            median, p95 = np.percentile(seconds[algorithm][1:], [50, 95]).tolist()  # the first turn warms up
            row = {"mode": mode, "tokens": tokens, "bytes": size, "algorithm": algorithm, "median": median, "p95": p95}
            self.results.append(row | {"error": errors[algorithm]})


def _measure_here(workload: Workload) -> AllReduceRecord:
    bench = _Bench(workload)
    with jax.set_mesh(bench.mesh):
        for mode, sweep in (("alone", workload.sweep_tokens), ("replay", workload.replay_tokens)):
            for tokens in sweep:
                bench.measure(mode, tokens)
    machine = {
        "versions": {"jax": jax.__version__, "jaxlib": jaxlib.__version__, "python": platform.python_version()},
        "system": f"{platform.system()} {platform.machine()}",
        "cores": os.cpu_count(),
        "platform": bench.devices[0].platform,
        "device_kind": bench.devices[0].device_kind,
        "processes": jax.process_count(),
    }
    return AllReduceRecord(workload.model_dump(mode="json"), machine, bench.results, bench.skipped)


def _measure_in_processes(workload: Workload, processes: int) -> AllReduceRecord:
    if workload.devices % processes:
        raise WorkbenchError(f"{workload.devices} devices do not divide among {processes} processes.")
    check_whole("The devices of each process", workload.devices // processes, most=runtime.MAX_VIRTUAL_DEVICES)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        result = Path(folder) / "record.json"
        job = json.dumps([workload.model_dump(), f"127.0.0.1:{cluster.free_port()}", processes, str(result)])
        command = python_command(__name__, job)
        workers = [subprocess.Popen([*command, str(rank)], stdout=log, stderr=log) for rank in range(processes)]
        try:
            while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
                time.sleep(0.1)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
        if any(codes):
            log.seek(0)
            raise RuntimeError(f"A measuring process failed:\n{log.read().decode(errors='replace')[-2000:]}")
        return AllReduceRecord.load(result)


def measure_all_reduce(
    workload: str | os.PathLike[str] = "llama-70b", overrides: Mapping[str, Any] | None = None, processes: int = 1
) -> AllReduceRecord:
    """Measures each all-reduce algorithm over a sweep of sizes, and in a replay of a decode step.

    Args:
      workload: A bundled name from configs/workloads, or the path of such a file.
      overrides: Settings to replace, such as `{"devices": 4}`.
      processes: Spread the devices over this many new processes on loopback. With 1, this process's
        devices are used, or those of the `jax.distributed` group that it has joined.

    Returns:
      A record, with `table()`, `crossovers()`, `fit()` and `save(path)`. `skipped` has what did not fit in memory.
    """
    loaded = load_workload(workload, overrides)
    processes = check_whole("processes", processes, most=MAX_PROCESSES)
    return _measure_here(loaded) if processes == 1 else _measure_in_processes(loaded, processes)


def _serve(job: str, rank: int) -> None:
    values, address, processes, result = json.loads(job)
    each = values["devices"] // processes
    runtime.request_virtual_devices(each)
    cluster.join_group(address, processes, rank, list(range(rank * each, (rank + 1) * each)), timeout=120, heartbeat=60)
    record = _measure_here(Workload(**values))
    if rank == 0:
        record.save(result)


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]))
