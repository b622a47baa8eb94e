"""Sets `wb.autoshard` beside conventional plans. All are compiled for H100s, and never run.

python benchmarks/autoshard.py [CASE ...]
"""

import functools
import math
import sys
import time

import jax
import unsharded_steps as steps
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import workbench as wb

TENSOR_DIMENSIONS = {"q": 2, "k": 2, "v": 2, "o": 1, "up": 2, "down": 1, "head": 1, "table": 0}
CASES = {  # each program, with its reference plan's mesh
    "decoder": (steps.decoder, "fsdp=32"),
    "diffusion": (steps.diffusion, "fsdp=32"),
    "long rows": (functools.partial(steps.decoder, rows=4, length=8192), "fsdp=4,tensor=8"),
    "24 GPUs": (functools.partial(steps.decoder, rows=96), "data=3,fsdp=8"),
    "encoder": (steps.encoder, "data=16"),
    "convolutions": (steps.convolutions, "data=16"),
    "experts": (steps.experts, "fsdp=4,expert=8"),
}


def by_hand(program, mesh):
    """Splits the batch over all axes but `tensor`, and each weight's largest free dimension over `fsdp`."""
    batch_axes = tuple(axis for axis in mesh.axis_names if axis != "tensor")
    axes = {"batch": batch_axes} | {axis: axis for axis in mesh.axis_names}

    def pin(x, *names):
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P(*map(axes.get, names))))

    def weight_spec(path, x):
        spec, name = [None] * x.ndim, jax.tree_util.keystr(path)
        if "tensor" in axes and x.ndim:
            spec[TENSOR_DIMENSIONS[path[-1].key]] = "tensor"
        if "expert_" in name:
            spec[1] = "expert"
        storing = tuple(axis for axis in ("fsdp", "expert") if axis in axes and axis not in spec)
        ways = math.prod(mesh.shape[axis] for axis in storing)
        free = [dim for dim in range("blocks" in name, x.ndim) if not spec[dim] and x.shape[dim] % ways == 0]
        if storing and free:
            spec[max(free, key=lambda dim: x.shape[dim])] = storing
        return NamedSharding(mesh, P(*spec))

    step, state, batch = program(pin)
    shardings = jax.tree.map_with_path(weight_spec, state), NamedSharding(mesh, P(batch_axes))
    jitted = jax.jit(step, in_shardings=shardings, out_shardings=(shardings[0], None), donate_argnums=0)
    return wb.audit(jitted.lower(state, batch))


def compare(name):
    program, sizes = CASES[name]
    mesh = wb.make_mesh(sizes, hardware="h100", explicit=False)
    theirs = by_hand(program, mesh)
    began = time.perf_counter()
    plan = wb.autoshard(*program(), devices=mesh.size, hardware="h100")
    ours = plan.report
    print(
        f"{name}: {plan.strategy} takes {ours.expected_seconds:.3f} s in {ours.peak_bytes / 2**30:.1f} GiB, which is "
        f"{ours.expected_seconds / theirs.expected_seconds:.2f} times the reference's {sizes} "
        f"({theirs.peak_bytes / 2**30:.1f} GiB). Planning took {time.perf_counter() - began:.0f} s.",
        flush=True,
    )


def time_a_small_model():
    program = steps.decoder(rows=16, length=64, width=128, layers=2, vocab=256, heads=4)
    began = time.perf_counter()
    plan = wb.autoshard(*program, devices=8)
    print(f"small: {plan.strategy} on 8 virtual devices. Planning took {time.perf_counter() - began:.1f} s.")


if __name__ == "__main__":
    wb.setup(devices=8, virtual=True)
    for case in sys.argv[1:] or ["small", *CASES]:
        time_a_small_model() if case == "small" else compare(case)
