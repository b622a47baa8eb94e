"""On one real GPU: the kernels for attention and for experts, and the whole step of a 1B model with its trace."""

import argparse
import contextlib
import functools
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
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
from workbench.lm.model.experts import grouped
from workbench.programs.audit import read_compiled


class Sizes(NamedTuple):
    """What is run.

    Attributes:
      model: The config's section, for the whole step.
      attention: Rows, heads, key heads, length and head size.
      experts: Rows, experts, width and an expert's width.
    """

    model: dict[str, int]
    attention: tuple[int, int, int, int, int]
    experts: tuple[int, int, int, int]


REAL = Sizes(  # Llama 3.2 1B, the attention of Llama-8B, and the experts of Qwen3-30B-A3B
    {"layers": 16, "width": 2048, "heads": 32, "kv_heads": 8, "mlp_width": 8192, "context": 4096},
    (4, 32, 8, 4096, 128),
    (131_072, 128, 2048, 768),
)
REHEARSAL = Sizes(
    {"layers": 2, "width": 32, "heads": 2, "kv_heads": 1, "mlp_width": 64, "context": 128, "vocab_size": 256},
    (1, 2, 1, 128, 16),
    (256, 4, 32, 16),
)
FORMS = {
    "plain, float32": {"model.attention": "plain", "train.whole_logits": True, "model.dtype": "float32"},
    "plain": {"model.attention": "plain", "train.whole_logits": True},
    "blockwise": {"model.attention": "blockwise"},
    "cudnn": {},
    "auto": {},
}


def fused_kernels(width: int) -> dict[str, fused.Kernel]:
    """Returns those that this GPU can have, in the order in which a run tries them."""
    return dict(fused._candidates(jax.devices()[0], width, is_per_device=True))


def choosing(form: str) -> contextlib.AbstractContextManager:
    """Where Tokamax is installed, cuDNN is taken only if it is hidden."""
    fused._first_sound.cache_clear()
    return mock.patch.object(fused, "has_tokamax", lambda: False) if form == "cudnn" else contextlib.nullcontext()


def build(sizes: Sizes, overrides: dict) -> tuple[LanguageModel, object, jax.Array]:
    """Returns a bfloat16 model, its state and a batch of random tokens."""
    shape = {f"model.{key}": value for key, value in sizes.model.items()}
    config = wb.load_config("llama-8b", shape | {"model.tie_embeddings": True, "train.microbatches": 1} | overrides)
    model = LanguageModel(config, wb.make_mesh("data=1", explicit=False))
    tokens = np.random.default_rng(0).integers(config.model.vocabulary, size=model.rows.packed.shape, dtype=np.int32)
    return model, model.init(), jax.device_put(tokens, model.rows.packed.sharding)


def check_forms(sizes: Sizes) -> None:
    """Compares a small step's gradients, in each form of attention, with the plain form's in float32."""
    small = {"model.layers": 2, "train.batch_size": 2, "optimizer.name": "adamw"}
    rows, exact = {}, None
    for name, form in FORMS.items():
        model, state, batch = build(sizes, small | form)
        with jax.default_matmul_precision("highest" if exact is None else None), choosing(name):
            compiled = jax.jit(model.gradients).lower(state, batch).compile()
        loss, grads, *_ = compiled(state, batch)
        exact = exact or grads
        error = optax.tree.norm(optax.tree.sub(grads["layers"], exact["layers"])) / optax.tree.norm(exact["layers"])
        rows[name] = read_compiled(compiled).attention, float(error)
        print(f"{name}: compiled as {rows[name][0]}, loss {loss:.4f}, error of the layers' gradient {error:.2e}")
    # A kernel that fails its trial gives way to the blockwise form, whose numbers would then be right.
    if kernels := fused_kernels(model.config.model.head_width):
        assert rows["cudnn"][0] == ("cudnn",), "cuDNN's kernel was not used"
        assert rows["auto"][0] == (next(iter(kernels)),), "the first kernel was not used"
    assert all(error <= 2 * rows["plain"][1] for _, error in rows.values()), "a form has twice the plain one's error"


def time_step(sizes: Sizes, trace: Path | None) -> None:
    """Counts the model's FLOPs as PaLM does, but only causal attention's: neither remat nor the optimizer counts."""
    model, state, batch = build(sizes, {"train.batch_size": 8, "model.remat": False, "optimizer.ns_dtype": "auto"})
    compiled = wb.train_step(model.config, model.mesh)[0].lower(state, batch).compile()

    def step() -> object:
        nonlocal state
        state, metrics = compiled(state, batch)
        return metrics

    shape, seconds = model.config.model, race({"": step}, 5)[""]
    speed = model.config.train.batch_size * shape.context / seconds
    per_token = 6 * optax.tree.size(state.params) + 6 * shape.layers * shape.context * shape.heads * shape.head_width
    report, chip = read_compiled(compiled), chip_of(jax.devices()[0].device_kind)
    figures = {
        "compiled as": report.attention,
        "tokens/s": round(speed),
        "share of peak": chip and round(speed * per_token / chip.product_rate(2), 3),
        "ms": round(1e3 * seconds),
        "ms at peak rates": round(1e3 * (report.seconds or 0)),
        "expected ms": round(1e3 * (report.expected_seconds or 0)),
        "ms by the estimate": chip and round(1e3 * wb.estimate(model.config, "data=1", chip).step_seconds),
        "peak GiB": round(report.peak_bytes / 2**30, 1),
        "unread": report.unread,
    }
    print(pd.Series(figures).to_string())
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(4):
                jax.block_until_ready(step())
        (written,) = Path(folder).rglob("*.xplane.pb")
        print(wb.load_profile(shutil.copy(written, trace) if trace else written))


def time_attention(sizes: Sizes) -> None:
    """Times a forward and a backward pass of each form, with each mask. With documents, cuDNN gives way to blocks."""
    rows, heads, key_heads, length, width = sizes.attention
    shapes = [(rows, count, length, width) for count in (heads, key_heads, key_heads)]
    arrays = [jax.random.normal(jax.random.key(seed), shape, "bfloat16") for seed, shape in enumerate(shapes)]
    kernels: dict[str, Callable] = {"blockwise": functools.partial(blockwise.attend, block=min(512, length))}
    for name, kernel in fused_kernels(width).items():
        if fused.passes_trial(name, kernel, jax.devices()[0], width, None, arrays[0].dtype):
            kernels[name] = kernel
    documents = np.tile(np.arange(length) // 700 * 700, (rows, 1))
    masks = {"causal": (None, None), "window of 1,000": (1000, None), "documents of 700": (None, documents)}

    def both_passes(kernel: Callable, window: int | None, documents: object) -> Callable:
        def run(arrays: list, documents: object) -> object:
            output, backward = jax.vjp(lambda *each: kernel(*each, window, documents), *arrays)
            return backward(output)

        return functools.partial(jax.jit(run), arrays, jax.device_put(documents))

    for mask, given in masks.items():
        forms = kernels | {"plain": plain.attend}
        seconds = race({name: both_passes(kernel, *given) for name, kernel in forms.items()}, 9)
        print(f"{mask}: " + ", ".join(f"{name} {1e3 * taken:.2f} ms" for name, taken in seconds.items()))


def time_experts(sizes: Sizes) -> None:
    """Times the grouped products that a run would take beside those in tiles, and compares their results."""
    rows, experts, width, hidden = sizes.experts
    shapes = [(rows, width), (experts, width, hidden), (rows, hidden)]
    x, weights, y = (jax.random.normal(jax.random.key(seed), shape, "bfloat16") for seed, shape in enumerate(shapes))
    loads = jax.device_put(np.random.default_rng(0).multinomial(rows, np.full(experts, 1 / experts)))
    found = grouped.find_grouped(jax.devices()[0], (rows, width, hidden), x.dtype)
    print("This device takes", "products in tiles" if found is grouped.TILED else "kernels")
    for name, other in {"product": weights, "outer": y}.items():
        forms = {"taken": found, "in tiles": grouped.TILED}
        calls = {form: functools.partial(jax.jit(getattr(each, name)), x, other, loads) for form, each in forms.items()}
        taken, tiled = (call().astype("float32") for call in calls.values())
        error = float(optax.tree.norm(taken - tiled) / optax.tree.norm(tiled))
        rates = [f"{form} {2e-12 * rows * width * hidden / each:.3g} TFLOP/s" for form, each in race(calls, 9).items()]
        print(f"{name}: {', '.join(rates)}, and they differ by {error:.1e}")
        assert error <= fused.TOLERANCE, "the kernel gives other numbers"


def main() -> None:
    parts = {"forms": check_forms, "attention": time_attention, "experts": time_experts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["step", *parts])
    parser.add_argument("--trace", type=Path, help="the .xplane.pb file in which to keep the step's trace")
    parser.add_argument("--rehearse", action="store_true", help="run at tiny sizes, on any device")
    options = parser.parse_args()
    if not options.rehearse and jax.default_backend() == "cpu":
        parser.error("JAX finds no accelerator. long_rows.py needs none.")
    print(machine())
    parts["step"] = functools.partial(time_step, trace=options.trace)
    parts[options.part](REHEARSAL if options.rehearse else REAL)


if __name__ == "__main__":
    main()
