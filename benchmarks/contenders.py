"""One whole Muon update by us, by optax and by MaxText, compiled for a workload.

pip install --no-deps maxtext==0.2.7     # needs Python 3.12
"""

import functools
import time
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import workbench as wb
from workbench.programs.audit import read_compiled


def llama(name: str, mesh: dict[str, int], layers: int | None = None) -> dict[str, Any]:
    """Returns the workload of a bundled Llama's hidden matrices, split along their width by the axis `fsdp`."""
    model = wb.load_config(name).model
    width, keys, hidden = model.width, model.key_heads * model.head_width, model.mlp_width
    inward = {"query": width, "key": keys, "value": keys, "gate": hidden, "up": hidden}
    leaves = [(leaf, [width, outputs], [None, "fsdp", None]) for leaf, outputs in inward.items()]
    leaves += [(leaf, [inputs, width], [None, None, "fsdp"]) for leaf, inputs in {"out": width, "down": hidden}.items()]
    stacked = [
        {"name": leaf, "shape": [layers or model.layers, *shape], "spec": spec, "copies": 1}
        for leaf, shape, spec in leaves
    ]
    return {"mesh": mesh, "leaves": stacked}


class Contender:
    """An `abstract` one has no arrays, and cannot run. With `hardware` it is compiled for absent chips.

    `dtype` is that of the gradients, the momentum and the updates. The peers also multiply in it.
    """

    def __init__(
        self,
        workload: dict[str, Any],
        library: str,
        explicit: bool,
        all_to_all: bool,
        abstract: bool = False,
        hardware: str | None = None,
        dtype: str = "float32",
        **options: Any,
    ):
        mesh = wb.make_mesh(workload["mesh"], explicit=explicit, hardware=hardware)
        leaves = {f"{leaf['name']}{copy}": leaf for leaf in workload["leaves"] for copy in range(leaf["copies"])}
        shardings = {name: NamedSharding(mesh, P(*leaf["spec"])) for name, leaf in leaves.items()}
        shapes = {
            name: jax.ShapeDtypeStruct(leaf["shape"], dtype, sharding=shardings[name]) for name, leaf in leaves.items()
        }
        if library == "maxtext":
            from maxtext.optimizers import muon as maxtext

            dims = {name: maxtext.MuonDimensionNumbers(-2, -1, sharding) for name, sharding in shardings.items()}
            tx = maxtext.muon(0.02, muon_weight_dimension_numbers=dims, use_all_to_all=all_to_all)
        else:
            make = wb.sharded_muon if library == "ours" else optax.contrib.muon
            tx = make(0.02, muon_weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(-2, -1), **options)
        began = time.perf_counter()
        self.plan = tx.plan(shapes) if library == "ours" else None
        self.plan_seconds = time.perf_counter() - began
        with jax.set_mesh(mesh):
            state = jax.eval_shape(tx.init, shapes)
            if not explicit:  # or the compiler would be free to take the momentum as replicated
                state = jax.tree.map_with_path(lambda path, x: shapes.get(getattr(path[-1], "key", None), x), state)
            began = time.perf_counter()
            compiled = jax.jit(tx.update, out_shardings=(shardings, None)).lower(shapes, state, shapes).compile()
            self.compile_seconds = time.perf_counter() - began
            if not (abstract or hardware):
                grads = _draw(shapes)
                self.run = functools.partial(compiled, grads, tx.init(grads), grads)
        self.report = read_compiled(compiled, mesh)


def _draw(shapes: dict[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    rng = np.random.default_rng(0)
    if jax.default_backend() == "cpu":
        drawn = [rng.standard_normal(x.shape, "float32") for x in shapes.values()]
    else:
        drawn = [jax.random.normal(jax.random.key(seed), x.shape) for seed, x in enumerate(shapes.values())]
    return {name: jax.device_put(each.astype(x.dtype), x.sharding) for (name, x), each in zip(shapes.items(), drawn)}
