"""Times one whole Muon update against optax and MaxText, each peer at its best setting.

pip install --no-deps maxtext==0.2.7     # needs Python 3.12
python benchmarks/muon.py [WORKLOAD ...]
"""

import argparse
import contextlib
import json
import statistics
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from contenders import Contender
from timing import machine, matmul_peak, race

import workbench as wb

HERE = Path(__file__).parent
WORKLOADS = json.loads((HERE / "muon-workloads.json").read_text())
OTHER_TREES = json.loads((HERE / "muon-other-trees.json").read_text())
SETTINGS = [  # (library, Explicit axes, all-to-all)
    ("ours", True, True),
    *(("optax", explicit, False) for explicit in (True, False)),
    *(("maxtext", explicit, all_to_all) for explicit in (True, False) for all_to_all in (True, False)),
]


def compare(name: str, workload: dict[str, Any], rounds: int) -> list[dict[str, Any]]:
    contenders = {}
    for library, explicit, all_to_all in SETTINGS:
        label = f"{library} {'Explicit' if explicit else 'Auto'}{' all-to-all' * all_to_all}"
        try:
            contenders[label] = Contender(workload, library, explicit, all_to_all)
        except Exception as error:
            if library == "ours":
                raise
            print(f"{name}: {label} does not run ({type(error).__name__})")
    seconds = race({label: contender.run for label, contender in contenders.items()}, rounds)
    best = [
        min((label for label in seconds if label.startswith(library)), key=seconds.__getitem__)
        for library in ("ours", "optax", "maxtext")
    ]
    expected, rows = jax.device_get(contenders[best[1]].run()[0]), []
    for label in best:
        contender = contenders[label]
        report, updates = contender.report, jax.device_get(contender.run()[0])
        error = max(np.linalg.norm(updates[leaf] - value) / np.linalg.norm(value) for leaf, value in expected.items())
        assert error < 1e-4 or not contender.plan, error
        # An audit charges every device for the padding slots that it skips, so ours are counted from the plan.
        flops = contender.plan.flops if contender.plan else np.full(report.devices, report.flops)
        rows.append({
            "workload": name, "contender": label, "ms": 1e3 * seconds[label],
            "×ours": seconds[label] / seconds[best[0]],
            "GFLOP": flops.max() / 1e9, "audited GFLOP": report.flops / 1e9, "imbalance": flops.max() / flops.mean(),
            "MiB received": report.bytes / 2**20, "peak MiB": report.peak_bytes / 2**20,
            "compile s": contender.compile_seconds, "FLOP/s": flops.sum() / seconds[label],
            "error": f"{error:.0e}",
        })  # fmt: skip
    return rows


def compare_bfloat16(workload: dict[str, Any], rounds: int) -> dict[str, float]:
    """Returns the time of the fastest peer in bfloat16, over ours by default and ours in bfloat16."""
    ours = {
        "ours by default": Contender(workload, *SETTINGS[0]),
        "ours in bfloat16": Contender(workload, *SETTINGS[0], dtype="bfloat16", ns_dtype="bfloat16"),
    }
    peers = {}
    for setting in SETTINGS[1:]:
        with contextlib.suppress(Exception):  # optax refuses some trees under Explicit axes
            peers[str(setting)] = Contender(workload, *setting, dtype="bfloat16")
    seconds = race({label: contender.run for label, contender in (ours | peers).items()}, rounds)
    return {label: min(seconds[peer] for peer in peers) / seconds[label] for label in ours}


def scaling() -> None:
    """Temporary memory at ten times the layers, and compile time for many separate leaves."""
    base = WORKLOADS["fsdp"]
    for layers in (8, 80, 800):
        deep = base | {"leaves": [leaf | {"shape": [layers, *leaf["shape"][1:]]} for leaf in base["leaves"]]}
        temporary = {
            s[0]: Contender(deep, *s, abstract=True).report.temporary_bytes / 2**20 for s in (SETTINGS[0], SETTINGS[3])
        }
        print(f"Temporary MiB per device at {layers} layers:", ", ".join(f"{k} {v:.1f}" for k, v in temporary.items()))
    rows = ["fsdp", None]
    sides = [(8 * (8 + i % 20), 8 * (30 + i // 20)) for i in range(300)]
    trees = {
        "200 leaves": [leaf | {"copies": 50} for leaf in WORKLOADS["unstacked"]["leaves"]],
        "1,000 leaves of 3 shapes": [
            {"name": f"{i}-", "shape": shape, "spec": rows, "copies": 333 + (i == 0)}
            for i, shape in enumerate([(128, 128), (128, 512), (512, 128)])
        ],
        "300 shapes": [{"name": f"{i}-", "shape": s, "spec": rows, "copies": 1} for i, s in enumerate(sides)],
    }
    for name, leaves in trees.items():
        ours, optax = (Contender(base | {"leaves": leaves}, *s, abstract=True) for s in (SETTINGS[0], SETTINGS[2]))
        compiles = f"compiled in {ours.compile_seconds:.1f} s, and optax's in {optax.compile_seconds:.1f} s"
        print(f"{name}: planned in {ours.plan_seconds:.2f} s, {compiles}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "workloads", nargs="*", help=f"by default the first eight of: {', '.join(WORKLOADS | OTHER_TREES)}"
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--bfloat16", action="store_true", help="give the peers bfloat16 gradients and products")
    options = parser.parse_args()
    wb.setup(devices=8)
    known, rows, peak = WORKLOADS | OTHER_TREES, [], 0.0
    if options.bfloat16:
        table = pd.DataFrame({n: compare_bfloat16(known[n], options.rounds) for n in options.workloads or WORKLOADS}).T
        table.loc["geometric mean"] = table.apply(statistics.geometric_mean)
        print(f"{machine()}\nThe fastest peer's time in bfloat16, divided by:\n{table.round(2).to_string()}")
        return
    for name in options.workloads or WORKLOADS:
        rows += compare(name, known[name], options.rounds)
        peak = max(peak, matmul_peak())  # the best of many tries, since a busy moment would flatter everyone
    table = pd.DataFrame(rows)
    table["% of peak"] = 100 * table.pop("FLOP/s") / peak
    print(f"{machine()}; matrix-product peak {peak / 1e9:.0f} GFLOP/s")
    print(table.round(2).to_string(index=False))
    ratios = table[~table.contender.str.startswith("ours")].groupby("workload")["×ours"].min()
    print(
        f"Against the faster peer: geometric mean {statistics.geometric_mean(ratios):.2f}×, least {ratios.min():.2f}×"
    )
    if not options.workloads:
        scaling()


if __name__ == "__main__":
    main()
