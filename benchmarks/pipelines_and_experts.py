"""Compiles a model with experts and a pipeline for H100s, beside their estimates. It needs no GPU."""

import argparse
import time

import pandas as pd

import workbench as wb
from workbench.runs.config import Config

CASES = {
    "dense": ("llama-8b", "fsdp=64", 1),
    "experts": ("qwen3-30b-a3b", "fsdp=8,expert=8", 1),
    "pipeline": ("llama-70b", "stage=4,fsdp=8,tensor=8", 32),
}


def model_flops(config: Config) -> float:
    """Six for each token and active weight, and the causal half of attention. Nothing is computed twice."""
    m = config.model
    projections = 2 * m.width * m.head_width * (m.heads + m.key_heads)
    mlp = 3 * m.width * m.hidden_width * (m.top_k if m.experts else 1) + m.width * (m.experts or 0)
    attention = m.heads * m.head_width * (m.context + 1)
    per_token = m.layers * (projections + mlp + attention) + m.vocabulary * m.width
    return 6 * per_token * config.train.batch_size * m.context


def figures(name: str, sizes: str, microbatches: int) -> dict[str, float]:
    config = wb.load_config(name, {"train.batch_size": 256, "train.microbatches": microbatches})
    step, state, batch = wb.train_step(config, wb.make_mesh(sizes, hardware="h100"))
    began = time.perf_counter()
    compiled = step.lower(state, batch).compile()
    compile_seconds = time.perf_counter() - began
    report, estimate = wb.audit(compiled), wb.estimate(config, sizes)
    assert not report.is_lower_bound, report.unread
    return {
        "compile s": compile_seconds,
        "FLOPs ÷ the model's": report.flops * report.devices / model_flops(config),
        "peak GiB": report.peak_bytes / 2**30,
        "estimated GiB": estimate.peak_bytes / 2**30,
        "received GiB": report.bytes / 2**30,
        "estimated received GiB": sum(estimate.traffic.values()) / 2**30,
        "audit s": report.seconds,
        "waiting s": report.waiting_seconds,
        "estimated s": estimate.step_seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of: {', '.join(CASES)}")
    wb.setup(virtual=True)
    wb.audit(*wb.train_step("tiny", wb.make_mesh("fsdp=1", hardware="h100")))  # or the first would pay for start-up
    table = {name: figures(*CASES[name]) for name in parser.parse_args().cases or CASES}
    print(pd.DataFrame(table).round(2).to_string())
    began = time.perf_counter()
    ranking = wb.rank_meshes("llama-405b", 16_384)
    print(f"Ranked {len(ranking)} meshes for llama-405b in {time.perf_counter() - began:.1f} s: {ranking.mesh[0]}")


if __name__ == "__main__":
    main()
