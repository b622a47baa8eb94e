"""Times one Muon update at Llama sizes against optax and MaxText, on one real GPU."""

import argparse
import importlib.util

import jax
import jax.numpy as jnp
import pandas as pd
from contenders import Contender, llama
from timing import machine, race

ONE = {"fsdp": 1}
WORKLOADS = {  # each is about 3 GiB: what one device takes of Llama-8B on 8, or of Llama-70B on 80
    "llama-8b-4-layers": llama("llama-8b", ONE, layers=4),
    "llama-70b-1-layer": llama("llama-70b", ONE, layers=1),
}
REHEARSAL = llama("tiny", ONE)
CONTENDERS = {
    "ours": ("ours", {}),
    "ours, ns_dtype=float32": ("ours", {"ns_dtype": "float32"}),
    "optax": ("optax", {}),
    "optax, bfloat16": ("optax", {"dtype": "bfloat16"}),
}
if importlib.util.find_spec("maxtext"):
    CONTENDERS["MaxText, bfloat16"] = ("maxtext", {"dtype": "bfloat16"})


def compare(workload: dict, rounds: int) -> pd.DataFrame:
    with jax.default_matmul_precision("highest"):
        exact = Contender(workload, "optax", False, True).run()[0]
    contenders = {
        label: Contender(workload, library, False, True, **options) for label, (library, options) in CONTENDERS.items()
    }
    seconds = race({label: contender.run for label, contender in contenders.items()}, rounds)
    fastest_peer = min(taken for label, taken in seconds.items() if not label.startswith("ours"))
    rows = {}
    for label, contender in contenders.items():
        updates, report = contender.run()[0], contender.report
        rows[label] = {
            "ms": 1e3 * seconds[label],
            "fastest peer ÷ this": fastest_peer / seconds[label],
            "ms at peak rates": 1e3 * (report.seconds or 0),
            "expected ms": 1e3 * (report.expected_seconds or 0),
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
    parser.add_argument("--rehearse", action="store_true", help="run at a tiny size, on any device")
    options = parser.parse_args()
    if not options.rehearse and jax.default_backend() == "cpu":
        parser.error("JAX finds no accelerator. muon.py times virtual devices, and muon_compiled.py needs no GPU.")
    print(machine())
    for name in options.workloads or WORKLOADS:
        table = compare(REHEARSAL if options.rehearse else WORKLOADS[name], options.rounds)
        print(f"\n{name}\n{table.round(2).to_string()}", flush=True)


if __name__ == "__main__":
    main()
