"""Audits one Muon update at Llama sizes against MaxText's, both compiled for H100s. It needs no GPU."""

import argparse

import pandas as pd
from contenders import Contender, llama

import workbench as wb

# 16 layers of 64 experts, with the sizes of OLMoE-1B-7B.
EXPERTS = {
    "mesh": {"fsdp": 8, "expert": 8},
    "leaves": [
        {"name": "attention", "shape": [16, 2048, 2048], "spec": [None, "fsdp", None], "copies": 4},
        {"name": "expand", "shape": [16, 64, 2048, 1024], "spec": [None, "expert", "fsdp", None], "copies": 2},
        {"name": "down", "shape": [16, 64, 1024, 2048], "spec": [None, "expert", None, "fsdp"], "copies": 1},
    ],
}
WORKLOADS = {
    "llama-8b-on-8": llama("llama-8b", {"fsdp": 8}),
    "llama-8b-on-64": llama("llama-8b", {"fsdp": 64}),
    "llama-70b-on-256": llama("llama-70b", {"fsdp": 256}),
    "64-experts-on-64": EXPERTS,
}


def figures(contender: Contender) -> dict[str, float]:
    report = contender.report
    assert not report.unread, report.unread
    return {
        "TFLOP": report.flops / 1e12,
        "products": report.products,
        "temporary GiB": report.temporary_bytes / 2**30,
        "received GiB": report.bytes / 2**30,
        "predicted ms": 1e3 * report.seconds,
        "expected ms": 1e3 * report.expected_seconds,
        "waiting ms": 1e3 * report.waiting_seconds,
        "compile s": contender.compile_seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"by default all of: {', '.join(WORKLOADS)}")
    wb.setup(virtual=True)
    Contender(llama("tiny", {"fsdp": 1}), "optax", False, False, hardware="h100")  # or the first would pay for start-up
    for name in parser.parse_args().workloads or WORKLOADS:
        workload = WORKLOADS[name]
        rows = {}
        for dtype in ("float32", "bfloat16"):
            rows[f"ours, {dtype}"] = figures(Contender(workload, "ours", True, True, hardware="h100", dtype=dtype))
            peers = [Contender(workload, "maxtext", each, True, hardware="h100", dtype=dtype) for each in (True, False)]
            rows[f"MaxText, {dtype}"] = pd.DataFrame(map(figures, peers)).min()
        table = pd.DataFrame(rows).T
        for dtype in ("float32", "bfloat16"):
            table.loc[f"MaxText, {dtype} ÷ ours, float32"] = table.loc[f"MaxText, {dtype}"] / table.loc["ours, float32"]
        print(f"\n{name}\n{table.round(2).to_string()}", flush=True)


if __name__ == "__main__":
    main()
