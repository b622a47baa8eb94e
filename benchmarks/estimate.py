"""Compares `wb.estimate` with `wb.audit` of the compiled train step, on 8 and 64 virtual devices."""

import pandas as pd
from timing import machine

import workbench as wb

WIDE = {"layers": 4, "width": 512, "heads": 8, "kv_heads": 4, "mlp_width": 1536, "vocab_size": 4096, "context": 128}
DEEP = {"layers": 12, "width": 1024, "heads": 16, "kv_heads": 8, "mlp_width": 4096, "vocab_size": 32000, "context": 512}
CASES = [
    *(
        (WIDE, {"train.batch_size": 32}, mesh)
        for mesh in ("data=8", "fsdp=8", "fsdp=4,tensor=2", "tensor=8", "data=2,fsdp=2,tensor=2")
    ),
    (WIDE, {"train.batch_size": 64, "train.microbatches": 2, "optimizer.name": "adamw"}, "fsdp=8"),
    (WIDE | {"remat": True, "context": 1024}, {"train.batch_size": 16}, "fsdp=4,tensor=2"),
    *((DEEP, {"train.batch_size": 128}, mesh) for mesh in ("fsdp=64", "data=4,fsdp=4,tensor=4")),
    *(
        (DEEP | {"remat": True}, {"train.batch_size": 256, "train.microbatches": 2}, mesh)
        for mesh in ("data=8,fsdp=8", "fsdp=16,tensor=4")
    ),
    ("llama-8b", {}, "fsdp=64"),
    ("llama-70b", {}, "fsdp=8,tensor=8"),
]


def main() -> None:
    wb.setup(devices=64)
    rows = []
    for model, overrides, mesh in CASES:
        config = (
            wb.load_config(model) if isinstance(model, str) else wb.load_config("tiny", {"model": model} | overrides)
        )
        predicted, found = wb.estimate(config, mesh, "cpu"), wb.audit(*wb.train_step(config, mesh))
        rows.append({
            "model": f"{config.model.layers}×{config.model.width}{' remat' * config.model.remat}", "mesh": mesh,
            "received MiB": found.bytes / 2**20,
            "traffic error %": 100 * (sum(predicted.traffic.values()) / found.bytes - 1),
            "peak MiB": found.peak_bytes / 2**20, "memory error %": 100 * (predicted.peak_bytes / found.peak_bytes - 1),
        })  # fmt: skip
    print(machine())
    print(pd.DataFrame(rows).round(1).to_string(index=False))


if __name__ == "__main__":
    main()
