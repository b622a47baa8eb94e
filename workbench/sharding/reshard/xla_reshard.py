"""Compiles XLA's own reshard in a helper process. Some reshards abort the compiler, and it must not take a kernel."""

import atexit
import contextlib
import dataclasses
import functools
import json
import math
import os
import subprocess
import sys
import threading
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from workbench.devices import compile_only, runtime
from workbench.devices.processes import python_command
from workbench.programs.audit import audit
from workbench.sharding.layout import ArrayLayout
from workbench.sharding.mesh import AnyMesh, make_mesh
from workbench.sharding.specs import to_spec


@dataclasses.dataclass(frozen=True)
class XlaReshard:
    """XLA's reshard, as compiled for the plan's mesh.

    Attributes:
      collectives: Their kinds, in order.
      bytes: What the busiest device receives. None if the compiler did not finish.
      peak_bytes: The largest of the two shards and the collectives' results.
      error: Why it did not.
      target: "CPU", or the GPU that it was compiled for. Other chips' meshes get the CPU's program.
    """

    collectives: tuple[str, ...] = ()
    bytes: float | None = None
    peak_bytes: int | None = None
    error: str | None = None
    target: str = "CPU"


class _Helper:
    """One long-lived process, so that an explorer's next question is answered in milliseconds."""

    def __init__(self) -> None:
        self._process: Any = None
        self._devices = 0
        self._lock = threading.Lock()
        atexit.register(self.close)

    def ask(self, question: str, devices: int) -> str:
        with self._lock:
            if self._process is None or self._process.poll() is not None or devices > self._devices:
                self.close()
                self._devices = max(devices, 8)
                pipe = subprocess.PIPE
                self._process = subprocess.Popen(
                    python_command(__name__, str(self._devices)),
                    stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True, bufsize=1,
                    env=os.environ | {"JAX_PLATFORMS": "cpu"}, start_new_session=True,
                )  # fmt: skip
            answer = ""
            try:
                self._process.stdin.write(question + "\n")
                return (answer := self._process.stdout.readline())
            finally:
                if not answer:  # it died, or an interrupt left its answer unread
                    self.close()

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            with contextlib.suppress(OSError, ValueError):
                self._process.communicate()
            self._process = None


_helper = _Helper()


@functools.lru_cache(maxsize=1024)
def _ask(question: str, devices: int) -> XlaReshard:
    if not (answer := _helper.ask(question, devices)):
        return XlaReshard(error="XLA aborts its process while compiling this reshard")
    fields = json.loads(answer)
    return XlaReshard(tuple(fields.pop("collectives", ())), **fields)


def ask(source: ArrayLayout, target: ArrayLayout, mesh: AnyMesh) -> XlaReshard:
    """Returns what XLA does on `mesh`. One of sizes alone stands for virtual CPU devices."""
    hardware = compile_only.name_of(runtime.target_of(mesh).device_kind) if isinstance(mesh, Mesh) else None
    if mesh.size > runtime.MAX_VIRTUAL_DEVICES:
        return XlaReshard(error=f"not compiled for more than {runtime.MAX_VIRTUAL_DEVICES} devices")
    question = json.dumps([hardware, source.mesh, source.shape, source.dtype, source.dimensions, target.dimensions])
    answer = _ask(question, 1 if hardware else mesh.size)
    return dataclasses.replace(answer, target=hardware.upper() if hardware else "CPU")


def _compile(
    hardware: str | None, sizes: dict[str, int], shape: list[int], dtype: str, *specs: list[list[str]]
) -> dict[str, Any]:
    mesh = make_mesh(sizes, hardware=hardware)
    source, target = (NamedSharding(mesh, to_spec(spec)) for spec in specs)
    x = jax.ShapeDtypeStruct(shape, dtype, sharding=source)
    report = audit(lambda x: jax.reshard(x, target), x)
    shards = [math.prod(sharding.shard_shape(x.shape)) * x.dtype.itemsize for sharding in (source, target)]
    return {
        "collectives": [collective.kind for collective in report.collectives],
        "bytes": report.transfers.sum(axis=0).max(),
        "peak_bytes": max(shards + [collective.result_bytes for collective in report.collectives]),
    }


if __name__ == "__main__":
    runtime.setup(int(sys.argv[1]))
    for line in sys.stdin:
        try:
            print(json.dumps(_compile(*json.loads(line))), flush=True)
        except Exception as error:
            print(json.dumps({"error": f"XLA cannot compile this reshard: {error}"}), flush=True)
