"""Trains the `shakespeare` config from the command line, with Muon and with AdamW, each at its best learning rate.

Each seed also runs with spare virtual devices, to show what they cost.

python benchmarks/training.py [data.path=FILE]
"""

import subprocess
import sys
import tempfile
import time
from typing import Any

import jax
import pandas as pd
from timing import machine, matmul_peak

import workbench as wb

RATES = {"muon": (9e-3, 1.8e-2, 3.6e-2), "adamw": (1.5e-3, 3e-3, 6e-3, 1.2e-2)}
SEEDS = (0, 1, 2)


def train(optimizer: str, rate: float, seed: int, peak: float, spares: bool = False) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"optimizer.name={optimizer}", f"optimizer.learning_rate={rate}", f"seed={seed}", *sys.argv[1:]]
        overrides += ["placement.spare_devices=true"] * spares
        began = time.time()
        subprocess.run(
            [sys.executable, "-m", "workbench", "train", "shakespeare", folder, *overrides],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        seconds, run = time.time() - began, wb.Run.open(folder)
        metrics, model = run.metrics(), run.config.model
        weights = wb.train_step(run.config, "data=1")[1].params
    parameters = sum(leaf.size for leaf in jax.tree.leaves(weights))
    # The model's products alone: no embedding lookup, no recomputation, and none of Muon's.
    flops_per_token = 6 * (parameters - weights["embedding"].size) + 12 * model.layers * model.context * model.width
    speed = metrics.tokens[0] / metrics.seconds.median()
    return {
        "optimizer": optimizer, "rate": rate, "seed": seed, "spares": spares, "parameters": parameters,
        "tokens": metrics.tokens.iloc[-1], "val_loss": metrics.val_loss.iloc[-1], "tokens/s": speed,
        "% of peak": 100 * speed * flops_per_token / peak,
        "start-up s": metrics.time[0] - began, "command s": seconds, "TFLOP at peak": seconds * peak / 1e12,
    }  # fmt: skip


def main() -> None:
    peak, rows = matmul_peak(), []
    for optimizer, rates in RATES.items():
        tried = [train(optimizer, rate, SEEDS[0], peak) for rate in rates]
        best = min(tried, key=lambda row: row["val_loss"])["rate"]
        rows += [row for row in tried if row["rate"] != best]
        rows += [train(optimizer, best, seed, peak, spares) for seed in SEEDS for spares in (False, True)]
    print(f"{machine()}; matrix-product peak {peak / 1e9:.0f} GFLOP/s")
    print(pd.DataFrame(rows).round(4).to_string(index=False))


if __name__ == "__main__":
    main()
