"""On one real GPU: each form of attention against the plain one, and the share of peak FLOPs of a 1B model."""

import argparse
import contextlib
import functools
from collections.abc import Callable
from unittest import mock

import jax
import numpy as np
import optax
import pandas as pd
from timing import machine, race

import workbench as wb
from workbench.devices.hardware import chip_of
from workbench.lm.language_model import LanguageModel
from workbench.lm.model.attention import blockwise, fused, plain
from workbench.programs.audit import read_compiled

ONE_BILLION = {"layers": 16, "width": 2048, "heads": 32, "kv_heads": 8, "mlp_width": 8192, "tie_embeddings": True}
FORMS = {
    "plain, float32": {"model.attention": "plain", "train.whole_logits": True, "model.dtype": "float32"},
    "plain": {"model.attention": "plain", "train.whole_logits": True},
    "blockwise": {"model.attention": "blockwise"},
    "cudnn": {},
    "auto": {},
}
KERNEL_SHAPE = (4, 32, 8, 4096, 128)  # Llama-8B's rows, heads, key heads, length and head size


def fused_kernels() -> dict[str, fused.Kernel]:
    """Returns those that this GPU can have, in the order in which a run tries them."""
    return dict(fused._candidates(jax.devices()[0], KERNEL_SHAPE[-1], is_per_device=True))


def choosing(form: str) -> contextlib.AbstractContextManager:
    """Where Tokamax is installed, cuDNN is taken only if it is hidden."""
    fused._first_sound.cache_clear()
    return mock.patch.object(fused, "has_tokamax", lambda: False) if form == "cudnn" else contextlib.nullcontext()


def build(overrides: dict) -> tuple[LanguageModel, object, jax.Array]:
    """Llama 3.2 1B's shape, in bfloat16, with random tokens."""
    sizes = {f"model.{key}": value for key, value in ONE_BILLION.items()} | {"train.microbatches": 1}
    config = wb.load_config("llama-8b", sizes | overrides)
    model = LanguageModel(config, wb.make_mesh("data=1", explicit=False))
    tokens = np.random.default_rng(0).integers(config.model.vocabulary, size=model.rows.packed.shape, dtype=np.int32)
    return model, model.init(), jax.device_put(tokens, model.rows.packed.sharding)


def compare_forms(overrides: dict) -> pd.DataFrame:
    rows, exact = {}, None
    for name, form in FORMS.items():
        model, state, batch = build(
            {"model.layers": 2, "train.batch_size": 2, "optimizer.name": "adamw"} | overrides | form
        )
        with jax.default_matmul_precision("highest" if exact is None else None), choosing(name):
            compiled = jax.jit(model.gradients).lower(state, batch).compile()
        loss, grads, *_ = compiled(state, batch)
        exact = exact or grads
        error = optax.tree.norm(optax.tree.sub(grads["layers"], exact["layers"])) / optax.tree.norm(exact["layers"])
        rows[name] = {
            "compiled as": read_compiled(compiled).attention,
            "loss": loss,
            "layers' gradient error": float(error),
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def check_forms(table: pd.DataFrame) -> None:
    """A kernel that fails its trial gives way to the blockwise form, whose numbers would then be right."""
    assert table["compiled as"]["cudnn"] == ("cudnn",), "cuDNN's kernel was not used"
    assert table["compiled as"]["auto"] == (next(iter(fused_kernels())),), "the first kernel was not used"
    errors = table["layers' gradient error"]
    assert (errors <= 2 * errors["plain"]).all(), "a form has over twice the error of the plain one in bfloat16"


def time_step(overrides: dict, form: str) -> dict:
    """Counts the model's FLOPs as PaLM does, but only causal attention's: neither remat nor the optimizer counts."""
    model, state, batch = build(overrides)
    with choosing(form):
        compiled = wb.train_step(model.config, model.mesh)[0].lower(state, batch).compile()

    def step() -> object:
        nonlocal state
        state, metrics = compiled(state, batch)
        return metrics

    sizes = model.config.model
    speed = model.config.train.batch_size * sizes.context / race({"": step}, 5)[""]
    per_token = 6 * optax.tree.size(state.params) + 6 * sizes.layers * sizes.context * sizes.heads * sizes.head_width
    report, chip = read_compiled(compiled), chip_of(jax.devices()[0].device_kind)
    return {
        "compiled as": report.attention,
        "tokens/s": round(speed),
        "share of peak": chip and round(speed * per_token / chip.product_rate(2), 3),
        "ms": round(1e3 * model.config.train.batch_size * sizes.context / speed),
        "ms by the audit": round(1e3 * (report.seconds or 0)),
        "ms by the estimate": chip and round(1e3 * wb.estimate(model.config, "data=1", chip).step_seconds),
        "peak GiB": round(report.peak_bytes / 2**30, 1),
        "unread": report.unread,
    }


def time_kernels() -> pd.DataFrame:
    """Returns the milliseconds of a forward and a backward pass of each form, with each mask.

    With documents, "cudnn" falls back to the blockwise form.
    """
    rows, heads, key_heads, length, width = KERNEL_SHAPE
    keys = jax.random.split(jax.random.key(0), 3)
    arrays = [
        jax.random.normal(k, (rows, n, length, width), "bfloat16") for k, n in zip(keys, (heads, key_heads, key_heads))
    ]
    kernels: dict[str, Callable] = {"plain": plain.attend, "blockwise": functools.partial(blockwise.attend, block=512)}
    for name, kernel in fused_kernels().items():
        if fused.passes_trial(name, kernel, jax.devices()[0], width, None, arrays[0].dtype):
            kernels[name] = kernel
    documents = np.tile(np.arange(length) // 700 * 700, (rows, 1))
    masks = {"causal": (None, None), "window of 1,000": (1000, None), "documents of 700": (None, documents)}

    def both_passes(kernel: Callable, window: int | None, documents: object) -> Callable:
        def run(arrays: list, documents: object) -> object:
            output, backward = jax.vjp(lambda *each: kernel(*each, window, documents), *arrays)
            return backward(output)

        return functools.partial(jax.jit(run), arrays, jax.device_put(documents))

    seconds = {
        mask: race({name: both_passes(kernel, *given) for name, kernel in kernels.items()}, 9)
        for mask, given in masks.items()
    }
    return 1e3 * pd.DataFrame(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["check", "kernels", "speed"])
    options = parser.parse_args()
    if wb.setup()[0].platform == "cpu":
        parser.error("JAX finds no accelerator. long_rows.py needs none.")
    print(machine())
    if options.part == "check":
        for overrides in ({}, {"model.sliding_window": 1000}):
            table = compare_forms(overrides)
            print(f"\n{overrides}\n{table.to_string()}", flush=True)
            check_forms(table)
    elif options.part == "kernels":
        print(time_kernels().round(2).to_string())
    else:
        rows = {"model.context": 8192, "train.batch_size": 4, "model.remat": False}
        for form in ("auto", "cudnn") if "tokamax" in fused_kernels() else ("cudnn",):
            print(time_step(rows, form), flush=True)


if __name__ == "__main__":
    main()
