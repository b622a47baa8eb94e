"""Compares `plan.apply` with `jax.reshard` on all 342 pairs of specs of a 64 MiB array on a 2×4 mesh."""

import argparse
import functools
import itertools
import statistics

import jax
import numpy as np
import pandas as pd
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from timing import machine, race

import workbench as wb
from workbench.programs.reading.program_text import read_program

ENTRIES = [(), ("x",), ("y",), ("x", "y"), ("y", "x")]
SPECS = [
    P(*(e or None for e in spec))
    for spec in itertools.product(ENTRIES, repeat=3)
    if len(set(sum(spec, ()))) == len(sum(spec, ()))
]


def compare(x: jax.Array, target: P, rounds: int) -> dict[str, object]:
    mesh, source = x.sharding.mesh, x.sharding.spec
    plan = wb.plan_reshard(x.shape, source, target, mesh)
    moves = {"ours": plan.apply, "xla": lambda x: jax.reshard(x, NamedSharding(mesh, target))}
    programs = {name: jax.jit(move).lower(x).compile() for name, move in moves.items()}
    ours, xla = (read_program(p.as_text(), dict(mesh.shape), "", p.memory_analysis()) for p in programs.values())
    seconds = race({name: functools.partial(program, x) for name, program in programs.items()}, rounds)
    return {
        "pair": f"{plan.source.notation} → {plan.target.notation}",
        "steps": ", ".join(step.kind for step in plan.steps),
        "XLA over the bound": any(collective.result_bytes > plan.peak_bytes for collective in xla.collectives),
        "time": seconds["xla"] / seconds["ours"],
        "bytes": max(xla.transfers.sum(axis=0).max(), 1) / max(ours.bytes, 1),
        "peak memory": xla.peak_bytes / ours.peak_bytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--every", type=int, default=1, help="take every n-th pair")
    parser.add_argument("--csv", help="write each pair's ratios here")
    options = parser.parse_args()
    wb.setup(devices=8)
    mesh, values = wb.make_mesh("x=2,y=4"), np.random.default_rng(0).random((256, 256, 256), "float32")
    pairs = list(itertools.permutations(SPECS, 2))[:: options.every]
    table = pd.DataFrame(
        compare(jax.device_put(values, NamedSharding(mesh, source)), target, options.rounds) for source, target in pairs
    )
    if options.csv:
        table.to_csv(options.csv)
    print(f"{machine()}. XLA's figure over ours, so above 1 is better for us.")
    summaries = ["count", statistics.geometric_mean, "min", "max"]
    print(table.groupby("XLA over the bound")[["time", "bytes", "peak memory"]].agg(summaries).T.round(2))


if __name__ == "__main__":
    main()
