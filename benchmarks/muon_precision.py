"""Trains `small` with Muon's products as a GPU makes them, in TF32 and in float16, emulated on the CPU."""

import argparse
import contextlib
import functools
import tempfile
import types
from unittest import mock

import jax
import pandas as pd

import workbench as wb
from workbench.optim.muon import iteration, symmetric, transform

GPU = types.SimpleNamespace(platform="gpu", device_kind="")
to_tf32 = functools.partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=10)


def validation_loss(arithmetic: str, seed: int) -> float:
    ns_dtype = {"TF32": "float32", "float16": "auto"}[arithmetic]
    config = wb.load_config(
        "small", {"seed": seed, "train.steps": 300, "train.eval_tokens": 65_536, "optimizer.ns_dtype": ns_dtype}
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(transform, "target_device", lambda *_: GPU))
        for module in (iteration, symmetric) if arithmetic == "TF32" else ():
            stack.enter_context(mock.patch.object(module, "product", lambda a, b, _=None: to_tf32(a) @ to_tf32(b)))
        run = wb.Run.create(stack.enter_context(tempfile.TemporaryDirectory()), config)
        run.train(devices=1, progress=False)
        return float(run.metrics().val_loss.dropna().iloc[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    wb.setup(devices=2, virtual=True)
    losses = pd.DataFrame({name: [validation_loss(name, seed) for seed in seeds] for name in ("TF32", "float16")})
    losses["difference"] = losses["float16"] - losses["TF32"]
    print(pd.concat([losses, losses.agg(["mean", "std"])]).round(4).to_string())


if __name__ == "__main__":
    main()
