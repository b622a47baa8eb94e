"""Times one Muon update at Llama sizes against optax and MaxText, on one real GPU."""

import argparse
import importlib.util

import jax
import jax.numpy as jnp
import pandas as pd
from contenders import Contender, llama
from timing import machine, race

import workbench as wb

ONE = {"fsdp": 1}
WORKLOADS = {  # each is about 3 GiB: what one device takes of Llama-8B on 8, or of Llama-70B on 80
    "llama-8b-4-layers": llama("llama-8b", ONE, layers=4),
    "llama-70b-1-layer": llama("llama-70b", ONE, layers=1),
}
CONTENDERS = {
    "ours": ("ours", {}),
    "ours, float16": ("ours", {"ns_dtype": "float16"}),
    "ours, 64 MiB buckets": ("ours", {"bucket_bytes": 64 << 20}),
    "optax": ("optax", {}),
}
if importlib.util.find_spec("maxtext"):
    CONTENDERS["MaxText"] = ("maxtext", {})


def compare(workload: dict, rounds: int) -> pd.DataFrame:
    with jax.default_matmul_precision("highest"):
        exact = Contender(workload, "optax", False, True).run()[0]
    contenders = {
        label: Contender(workload, library, False, True, **options) for label, (library, options) in CONTENDERS.items()
    }
    seconds = race({label: contender.run for label, contender in contenders.items()}, rounds)
    rows = {}
    for label, contender in contenders.items():
        updates, report = contender.run()[0], contender.report
        rows[label] = {
            "ms": 1e3 * seconds[label],
            "faster peer ÷ this": min(seconds["optax"], seconds.get("MaxText", seconds["optax"])) / seconds[label],
            "predicted ms": 1e3 * (report.seconds or 0),
            "TFLOP": report.flops / 1e12,
            "temporary GiB": report.temporary_bytes / 2**30,
            "compile s": contender.compile_seconds,
            "error": f"{max(jnp.linalg.norm(updates[n] - x) / jnp.linalg.norm(x) for n, x in exact.items()):.1e}",
            "unread": len(report.unread),
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"by default all of: {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if wb.setup()[0].platform == "cpu":
        parser.error("JAX finds no accelerator. muon.py times virtual devices, and muon_compiled.py needs no GPU.")
    print(machine())
    for name in options.workloads or WORKLOADS:
        print(f"\n{name}\n{compare(WORKLOADS[name], options.rounds).round(2).to_string()}", flush=True)


if __name__ == "__main__":
    main()
