"""Long rows against their targets: memory compiled for H100s, the estimate's errors, and growth with length on CPU."""

import argparse
import dataclasses

import jax
import numpy as np
import pandas as pd

import workbench as wb
from workbench.devices.hardware import CHIPS

GIB = 2**30
H100_CASES = [(8, 32_768, "fsdp=8"), (1, 262_144, "context=8")]
CPU_LENGTHS = (1024, 2048, 4096, 8192, 16_384)


@dataclasses.dataclass(frozen=True)
class Published:
    """A run with AdamW and activation checkpointing. docs/estimates.md gives the sources."""

    model: str
    hardware: str
    mesh: str
    rows: int
    length: int
    tokens_per_second: int


PUBLISHED = [
    Published("llama-8b", "h100", "fsdp=8", 16, 8192, 6667),
    Published("llama-8b", "h100", "fsdp=128", 256, 8192, 6514),
    Published("llama-8b", "h100", "fsdp=8", 8, 32_768, 3890),
    Published("llama-8b", "h100", "context=8", 1, 262_144, 548),
    Published("llama-70b", "h100", "fsdp=32,tensor=8", 512, 8192, 829),
    Published("llama-8b", "v6e", "fsdp=256", 4 * 256, 8192, 7207),
    Published("llama-70b", "v6e", "fsdp=256", 5 * 256, 8192, 960),
]


def batch_of(rows: int, length: int) -> dict:
    return {"model.context": length, "train.batch_size": rows, "train.microbatches": 1}


def error_percent(predicted: float, found: float) -> float:
    return 100 * (predicted / found - 1)


def report(rows: list[dict]) -> pd.DataFrame:
    table = pd.DataFrame(rows)
    print(table.round(1).to_string(index=False))
    return table


def compiled_for_h100s() -> dict[str, bool]:
    rows = []
    for count, length, sizes in H100_CASES:
        config = wb.load_config("llama-8b", batch_of(count, length))
        found = wb.audit(*wb.train_step(config, wb.make_mesh(sizes, hardware="h100")))
        predicted = wb.estimate(config, sizes, "h100")
        rows.append(
            {
                "batch": f"{count}×{length:,}",
                "mesh": sizes,
                "peak GiB": found.peak_bytes / GIB,
                "estimate GiB": predicted.peak_bytes / GIB,
                "memory error %": error_percent(predicted.peak_bytes, found.peak_bytes),
                "received GiB": found.bytes / GIB,
                "traffic error %": error_percent(sum(predicted.traffic.values()), found.bytes),
            }
        )
    table = report(rows)
    capacity = CHIPS["h100"].memory / GIB
    targets = {
        f"{row['batch']} on {row['mesh']} peaks under {capacity:.1f} GiB": row["peak GiB"] < capacity for row in rows
    }
    return targets | {"the estimate's peaks are within 20%": table["memory error %"].abs().max() < 20}


def against_published_runs() -> dict[str, bool]:
    rows = []
    for run in PUBLISHED:
        overrides = batch_of(run.rows, run.length) | {"optimizer.name": "adamw"}
        with_remat, without = (
            wb.estimate(wb.load_config(run.model, overrides | {"model.remat": remat}), run.mesh, run.hardware)
            for remat in (True, False)
        )
        predictions = {
            "predicted": with_remat.tokens_per_second,
            "error %": error_percent(with_remat.tokens_per_second, run.tokens_per_second),
            "without remat": without.tokens_per_second,
        }
        rows.append(dataclasses.asdict(run) | predictions)
    return {"the estimate's speed on 8 H100s at 8,192 tokens is within 30%": abs(report(rows)["error %"][0]) < 30}


def growth_on_cpu() -> dict[str, bool]:
    rows = []
    for length in CPU_LENGTHS:
        config = wb.load_config("small", batch_of(1, length))
        found = wb.audit(*wb.train_step(config, "data=1"))
        predicted = wb.estimate(config, "data=1", "cpu")
        rows.append(
            {"length": length, "peak MiB": found.peak_bytes / 2**20, "estimate MiB": predicted.peak_bytes / 2**20}
        )
    table = report(rows)
    power = np.polyfit(np.log(table["length"][-2:]), np.log(table["peak MiB"][-2:]), 1)[0]
    return {f"memory on CPU is at most linear: its last doubling goes as length^{power:.2f}": power < 1.05}


PARTS = {"h100": compiled_for_h100s, "published": against_published_runs, "cpu": growth_on_cpu}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="h100 needs gpu-compiler")
    parts = parser.parse_args().parts
    wb.setup(devices=1, virtual=True)
    print(f"jax {jax.__version__}")
    for part in parts:
        for target, is_met in PARTS[part]().items():
            print(f"{'Met' if is_met else 'MISSED'}: {target}")


if __name__ == "__main__":
    main()
