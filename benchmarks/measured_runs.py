"""Compares `wb.estimate` with runs that Hugging Face's Nanotron team measured for The Ultra-Scale Playbook.

The CSV has the columns model (1b or 9b), gpus, data, stage, tensor, microbatches and tokens_per_second_per_gpu.
The runs are PyTorch on H100s, with 256 rows of 4,096 tokens. No constant of the estimate is fitted to them.
"""

import argparse
import dataclasses
import functools

import pandas as pd

import workbench as wb
from workbench.devices.hardware import CHIPS
from workbench.lm.estimate.predictions import Formulas, predict

MODELS = {
    "1b": {"layers": 16, "width": 2048, "mlp_width": 8192, "tie_embeddings": True},
    "9b": {"layers": 32, "width": 4096, "mlp_width": 14336},
}
COMMON = {"heads": 32, "kv_heads": 32, "vocab_size": 131_072, "remat": False}
EFA_LATENCY = 75e-6  # what AWS's plugin tells NCCL of its network, on top of NCCL's own figure
H100 = CHIPS["h100"]
HARDWARE = {
    "h100": H100,
    "h100 on EFA": dataclasses.replace(H100, network_latency=H100.network_latency + EFA_LATENCY),
}


@functools.cache
def formulas(model: str) -> Formulas:
    return Formulas(wb.load_config("llama-8b", {"model": COMMON | MODELS[model], "optimizer.name": "adamw"}))


def prediction(run: pd.Series, chip: wb.Hardware) -> pd.Series:
    """As `wb.estimate`, which would trace the model again for each run."""
    model = formulas(run.model)
    share = model.share({"data": run.data, "stage": run.stage, "tensor": run.tensor}, chip)
    estimate = predict(model.step(share, run.microbatches, remat=False), chip)
    return pd.Series({"predicted": estimate.tokens_per_second, "fits": estimate.fits})


def first_choice(group: pd.DataFrame) -> tuple[str, float]:
    """Returns the layout that is predicted fastest, and its share of the best speed. Both ZeRO stages count."""
    first = group[group.predicted == group.predicted.max()]
    layout = ",".join(f"{key}={first[key].iloc[0]}" for key in ("data", "stage", "tensor", "microbatches"))
    return layout, first.share.mean()


def report(runs: pd.DataFrame, name: str) -> None:
    runs = runs.join(runs.apply(prediction, axis=1, chip=HARDWARE[name]))
    ratio = runs.predicted / runs.tokens_per_second_per_gpu
    small, flat = runs.gpus <= 128, runs.stage == 1
    kinds = {
        "no pipeline, up to 128 GPUs": small & flat,
        "no pipeline, tensor within a node": small & flat & (runs.tensor <= 8),
        "no pipeline, tensor past a node": small & flat & (runs.tensor > 8),
        "pipelines, up to 128 GPUs": small & ~flat,
        "256 and 512 GPUs": ~small,
    }
    errors = {kind: ratio[chosen].describe(percentiles=[0.1, 0.5, 0.9]) for kind, chosen in kinds.items()}
    print(f"\n{name}: predicted speed over measured")
    print(pd.DataFrame(errors).T[["count", "10%", "50%", "90%"]].round(2).to_string())
    rows = []
    for (model, gpus), group in runs[small].groupby(["model", "gpus"]):
        group = group.assign(share=group.tokens_per_second_per_gpu / group.tokens_per_second_per_gpu.max())
        fitting = group[group.fits] if group.fits.any() else group  # as in `wb.rank_meshes`, those come first
        rows.append((model, gpus, *first_choice(fitting), first_choice(group)[1]))
    table = pd.DataFrame(rows, columns=["model", "gpus", "ranked first", "share of the best", "if memory is ignored"])
    print(table.round(2).to_string(index=False))
    print("Groups with at least 85%:", (table.iloc[:, -2:] >= 0.85).sum().to_dict())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv")
    measured = pd.read_csv(parser.parse_args().csv)
    for hardware in HARDWARE:
        report(measured, hardware)
