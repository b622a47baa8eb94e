"""Audits MaxText's step for Llama-8B on 64 H100s: what is unread or unnamed, and how long reading takes."""

import argparse
import math
import tempfile
import time
import types

import jax
import maxtext_step
import pandas as pd

import workbench as wb
from workbench.programs import stages
from workbench.programs.rows import unused_bytes

LEVELS = {"default": None, "O1": {"optimization_level": jax.CompilerEffortLevel.O1}}
SMALLEST_WEIGHT = 4096 * 1024  # elements; the only other gather is of the tokens


def measure(lowered: jax.stages.Lowered, options: dict | None) -> dict:
    began = time.perf_counter()
    compiled = lowered.compile(compiler_options=options)
    compiled_at = time.perf_counter()
    report = wb.audit(compiled)
    read_seconds = time.perf_counter() - compiled_at
    gathers = report.table(grouped=True).query("kind == 'all-gather'")
    weights = gathers[gathers["shape"].map(math.prod) >= SMALLEST_WEIGHT]
    print(report, end="\n\n")
    return {
        "GiB received": report.bytes / 2**30,
        "TFLOP": report.flops / 1e12,
        "unread": len(report.unread),
        "weight gathers": len(weights),
        "unnamed": int((~weights.name.str.contains("kernel|embedding")).sum()),
        "without a pass": int((weights.phase == "").sum()),
        "lines": weights.source.nunique(),
        "arrays ÷ peak": sum(array.bytes for array in report.memory_use.at_peak) / report.peak_bytes,
        "unused GiB": unused_bytes(report) / 2**30,
        "reading ÷ compiling": read_seconds / (compiled_at - began),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--microbatches", type=int, default=4)
    parser.add_argument("--diagnose", action="store_true", help="also diagnose the step, which takes minutes")
    options = parser.parse_args()
    devices = wb.make_mesh("fsdp=64", hardware="h100").devices
    maxtext_step.import_maxtext()
    with tempfile.TemporaryDirectory() as scratch:
        # Lowered by the audit, the program keeps the lines of installed packages even under conda.
        program = types.SimpleNamespace(lower=lambda: maxtext_step.lower(devices, scratch, 256, options.microbatches))
        lowered = stages.lower(program, (), {}).lowered
    rows = {level: measure(lowered, level_options) for level, level_options in LEVELS.items()}
    print(pd.DataFrame(rows).round(2).to_string())
    if options.diagnose:
        print(wb.diagnose(lowered))


if __name__ == "__main__":
    main()
