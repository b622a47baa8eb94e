"""SOAP under `wb.per_matrix`: timed against the same code left to XLA's partitioner, and compiled for 64 H100s."""

import json
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from timing import machine, race

import workbench as wb
from workbench.lm.model.abstract import AbstractModel
from workbench.lm.optimizer import dimension_numbers

HERE = Path(__file__).parent
SOAP = runpy.run_path(str(HERE.parent / "notebooks/soap.py"))
EVERY = 10  # updates, of which one refreshes the bases


def left_to_xla(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Maps SOAP over each stack. The step count is not mapped, so that it too refreshes only when that is due."""
    axes = SOAP["SoapState"](None, *[0] * 6)

    def update(grads: Any, states: Any) -> tuple[Any, Any]:
        results = {name: jax.vmap(inner.update, (0, axes), (0, axes))(grads[name], states[name]) for name in grads}
        return {name: pair[0] for name, pair in results.items()}, {name: pair[1] for name, pair in results.items()}

    return optax.GradientTransformation(lambda tree: jax.tree.map(jax.vmap(inner.init, out_axes=axes), tree), update)


def cycle(tx: optax.GradientTransformation, grads: Any, shardings: Any) -> Callable[[], Any]:
    update = jax.jit(tx.update, out_shardings=(shardings, None), donate_argnums=1)
    state = jax.jit(tx.init)(grads)

    def run() -> Any:
        nonlocal state
        for _ in range(EVERY):
            updates, state = jax.block_until_ready(update(grads, state))
        return updates

    return run


def on_cpu() -> None:
    """The `fsdp` workload of the Muon benchmark."""
    workload = json.loads((HERE / "muon-workloads.json").read_text())["fsdp"]
    mesh, rng = wb.make_mesh(workload["mesh"], explicit=False), np.random.default_rng(0)
    leaves = {f"{leaf['name']}{copy}": leaf for leaf in workload["leaves"] for copy in range(leaf["copies"])}
    shardings = {name: NamedSharding(mesh, P(*leaf["spec"])) for name, leaf in leaves.items()}
    grads = jax.device_put({name: rng.standard_normal(x["shape"], "float32") for name, x in leaves.items()}, shardings)
    inner = SOAP["scale_by_soap"](every=EVERY)
    contenders = {"ours": wb.per_matrix(inner, wb.MatrixAxes(1, 2), shardings), "XLA": left_to_xla(inner)}
    seconds = race({name: cycle(tx, grads, shardings) for name, tx in contenders.items()}, rounds=1)
    times = ", ".join(f"{name} {1e3 * each / EVERY:.0f} ms" for name, each in seconds.items())
    print(f"{machine()}\nMean of {EVERY} updates: {times}; XLA ÷ ours {seconds['XLA'] / seconds['ours']:.2f}")


def for_h100s() -> None:
    config = wb.load_config("llama-8b", {"optimizer.factory": "soap.py:build"})
    _, state, _ = wb.train_step(config, wb.make_mesh("fsdp=64", hardware="h100"))
    print(f"Llama-8B on 64 H100s: {wb.layout(state).bytes_per_device / 2**30:.2f} GiB of state with the parameters")
    axes = {name: each for name, each in dimension_numbers(AbstractModel(config.model))["layers"].items() if each}
    matrices = {name: state.params["layers"][name] for name in axes}
    shardings = {name: x.sharding for name, x in matrices.items()}
    contenders = {
        "SOAP": wb.per_matrix(SOAP["scale_by_soap"](), axes, shardings),
        "Muon": wb.scale_by_sharded_muon(weight_dimension_numbers=axes, shardings=shardings),
    }
    for name, tx in contenders.items():
        placed = jax.jit(tx.init).lower(matrices).compile().output_shardings if name == "SOAP" else None
        shapes = jax.eval_shape(tx.init, matrices)
        own = (
            jax.tree.map(lambda x, s: x.update(sharding=s), shapes, placed) if placed else shapes._replace(mu=matrices)
        )
        report = wb.audit(jax.jit(tx.update, donate_argnums=(0, 1)), matrices, own)
        print(
            f"{name} receives {report.bytes / 2**20:.0f} MiB, and needs {report.temporary_bytes / 2**30:.2f} GiB more"
        )


if __name__ == "__main__":
    wb.setup(devices=8, virtual=True)
    for_h100s()
    on_cpu()
