"""Compares `wb.estimate` with `wb.audit` of the compiled train step: on virtual devices, or compiled for GPUs."""

import argparse

import jax
import pandas as pd

import workbench as wb

WIDE = {"layers": 4, "width": 512, "heads": 8, "kv_heads": 4, "mlp_width": 1536, "vocab_size": 4096, "context": 128}
DEEP = {"layers": 12, "width": 1024, "heads": 16, "kv_heads": 8, "mlp_width": 4096, "vocab_size": 32000, "context": 512}
CPU_CASES = [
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
GPU_CASES = [
    *(("llama-8b", {}, mesh) for mesh in ("fsdp=64", "fsdp=16,tensor=4", "fsdp=256", "data=2,fsdp=32,tensor=4")),
    *(("llama-70b", {"train.microbatches": 16}, mesh) for mesh in ("fsdp=64", "fsdp=16,tensor=4")),
    *(("llama-70b", {}, mesh) for mesh in ("fsdp=256", "data=2,fsdp=64,tensor=2")),
    ("llama-8b", {"model.remat": False, "train.microbatches": 2}, "fsdp=64"),
    ("llama-70b", {"model.remat": False}, "fsdp=256"),
    (
        "llama-8b",
        {"model.context": 65_536, "train.batch_size": 4, "train.microbatches": 1},
        "fsdp=4,context=8,tensor=2",
    ),
]


def compare(model: str | dict, overrides: dict, sizes: str, hardware: str) -> dict:
    bundled = isinstance(model, str)
    config = wb.load_config(model, overrides) if bundled else wb.load_config("tiny", {"model": model} | overrides)
    mesh = wb.make_mesh(sizes, hardware=None if hardware == "cpu" else hardware)
    predicted, found = wb.estimate(config, sizes, hardware), wb.audit(*wb.train_step(config, mesh))
    return {
        "model": model if bundled else f"{config.model.layers}×{config.model.width}{' remat' * config.model.remat}",
        "mesh": sizes,
        "received GiB": found.bytes / 2**30,
        "in f32": sum(c.total_bytes for c in found.collectives if "f32" in c.dtype) / 2**30,
        "traffic error %": 100 * (sum(predicted.traffic.values()) / found.bytes - 1),
        "peak GiB": found.peak_bytes / 2**30,
        "memory error %": 100 * (predicted.peak_bytes / found.peak_bytes - 1),
        "expected s": found.expected_seconds,
        "estimate s": predicted.step_seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hardware", default="cpu", help="cpu, or a GPU such as h100")
    hardware = parser.parse_args().hardware
    wb.setup(devices=64, virtual=True)
    rows = [compare(*case, hardware) for case in (CPU_CASES if hardware == "cpu" else GPU_CASES)]
    print(f"jax {jax.__version__}, compiled for {hardware}")
    print(pd.DataFrame(rows).round(2).to_string(index=False))


if __name__ == "__main__":
    main()
