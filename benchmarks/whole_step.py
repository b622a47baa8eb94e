"""Llama's whole step, compiled for H100s, beside MaxText's. The times are the audit's predictions at peak rates.

It needs the extras gpu-compiler and kernels, and MaxText as maxtext_step.py says.
"""

import argparse
import tempfile
from typing import Any
from unittest import mock

import jax
import maxtext_step
import pandas as pd
from jax.sharding import PartitionSpec as P

import workbench as wb
from workbench.lm.model.attention import fused
from workbench.programs.report import Report

ROWS = 256


def figures(report: Report) -> dict[str, Any]:
    assert report.seconds and report.waiting_seconds is not None and report.peak_bytes
    return {
        "seconds": report.seconds,
        "waiting": report.waiting_seconds,
        "share waiting": report.waiting_seconds / report.seconds,
        "peak GiB": report.peak_bytes / 2**30,
        "TFLOP": round(report.flops / 1e12),
        "attention": ",".join(report.attention),
        "unread": len(report.unread),
    }


def ours(name: str, sizes: str, overrides: dict[str, Any]) -> Report:
    return wb.audit(*wb.train_step(wb.load_config(name, overrides), wb.make_mesh(sizes, hardware="h100")))


def maxtext(microbatches: int) -> Report:
    """At NVIDIA's recommended level O1, and with our call of Tokamax's kernel in place of its own attention."""
    devices = wb.make_mesh("fsdp=64", hardware="h100").devices

    def attend(*arrays: jax.Array) -> jax.Array:
        with jax.named_scope("attention_tokamax"):
            query, key, value = (x.swapaxes(1, 2) for x in arrays)
            return fused.tokamax(query, key, value, None, device=devices.flat[0]).swapaxes(1, 2)

    def apply_attention(_: Any, query: jax.Array, key: jax.Array, value: jax.Array, **__: Any) -> tuple:
        return (
            jax.shard_map(attend, in_specs=P("fsdp"), out_specs=P("fsdp"), check_vma=False)(query, key, value),
            None,
            None,
        )

    maxtext_step.import_maxtext()
    patched = mock.patch("maxtext.layers.attention_op.AttentionOp.apply_attention", apply_attention)
    with tempfile.TemporaryDirectory() as scratch, patched:
        lowered = maxtext_step.lower(devices, scratch, ROWS, microbatches)
    return wb.audit(lowered.compile(compiler_options={"optimization_level": jax.CompilerEffortLevel.O1}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["ours", "70b", "maxtext"], default=["ours", "70b", "maxtext"])
    parts = parser.parse_args().parts
    rows = {}
    for microbatches in (1, 4) if "ours" in parts else ():
        settings = {"optimizer.name": "adamw", "train.batch_size": ROWS, "train.microbatches": microbatches}
        rows[f"Llama-8B, ours, {microbatches} microbatches"] = figures(ours("llama-8b", "fsdp=64", settings))
    if "70b" in parts:
        best = wb.rank_meshes("llama-70b", 256, "h100").iloc[0]
        settings = {"train.microbatches": int(best.microbatches), "model.remat": bool(best.remat)}
        rows[f"Llama-70B, {best.mesh}, {settings}"] = figures(ours("llama-70b", best.mesh, settings))
    for microbatches in (1, 4) if "maxtext" in parts else ():  # last, since importing it replaces other libraries
        rows[f"Llama-8B, MaxText, {microbatches} microbatches"] = figures(maxtext(microbatches))
    print(pd.DataFrame.from_dict(rows, orient="index").round(3).to_string())


if __name__ == "__main__":
    main()
