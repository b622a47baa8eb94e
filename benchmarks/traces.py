"""Sets the expected times beside traces and step times that others measured, and times the reading of a long trace.

    python benchmarks/traces.py FOLDER

FOLDER has jax-step-times.csv and traces/, whose sources docs/estimates.md gives. Without it, the reading is timed.
"""

import gzip
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import pandas as pd

import workbench as wb
from workbench.devices.hardware import CHIPS
from workbench.programs.profiles.profile import Profile
from workbench.programs.reading.program_text import Context


def maxtext(folder):
    """The CSV has each instruction's time in four steps on 4 H100s, from Nsight's tables."""
    rows = pd.read_csv(folder / "h100-maxtext.kernels.csv.gz")
    start = rows.step + rows.start_us / 1e6
    events = {"device": "GPU:" + rows.device.astype(str), "program": "jit_train_step", "run": rows.step}
    events |= {"instruction": rows.instruction, "kernel": rows.instruction}
    events = pd.DataFrame(events | {"start": start, "end": start + rows.duration_us / 1e6}).sort_values("start")
    text = gzip.decompress((folder / "h100-maxtext.hlo.txt.gz").read_bytes()).decode()
    return Profile("jit_train_step", text, Context("gpu", {"fsdp": 4}, CHIPS["h100"]), events, is_a_loop=False)


def slowdown_beside_collectives(profile):
    """Returns how many times as long products take while a collective runs, as the trace has it."""
    alone = profile.table().set_index("name")
    extra = beside = 0
    for _, own in profile.events.groupby("device"):
        links = own[own.part == "collectives"]
        for product in own[own.part == "products"].itertuples():
            shared = (links.end.clip(upper=product.end) - links.start.clip(lower=product.start)).clip(lower=0).sum()
            if shared > 0.9 * product.seconds:
                beside += product.seconds
                extra += alone.expected_seconds[product.instruction] / alone.runs[product.instruction]
    return beside / extra


def traces(folder):
    for path in sorted(folder.glob("*.xplane.pb")):
        profile = wb.load_profile(path)
        print(f"{path.name}: {profile.joined:.1%} joined\n{profile}\n")
    profile = maxtext(folder)
    rest = profile.seconds - profile.findings[0].lost_seconds - profile.parts["skew"]
    print(f"MaxText: {profile.joined:.1%} joined\n{profile}")
    print(f"Without the first finding and the skew: expected ÷ measured = {profile.report.expected_seconds / rest:.2f}")
    print(f"Products beside a collective: measured ÷ expected = {slowdown_beside_collectives(profile):.2f}\n")


def step_times(path):
    """The estimate can express the Llamas in bfloat16. All of them recompute at least part of each layer."""
    published = pd.read_csv(path).query("dtype == 'bf16' and model.str.startswith('llama')")
    for run in published.itertuples():
        keys = {"model.context": run.tokens, "train.batch_size": run.rows, "train.microbatches": 1}
        keys |= {"optimizer.name": "adamw", "model.remat": run.remat != "minimal_flash"}
        if run.model == "llama2-7b":
            keys |= {"model.kv_heads": 32, "model.mlp_width": 11_008, "model.vocab_size": 32_000}
        config = wb.load_config("llama-70b" if "70b" in run.model else "llama-8b", keys)
        ratio = wb.estimate(config, run.mesh, run.chip).step_seconds / run.step_seconds
        print(f"{run.model} on {run.chips} × {run.chip}: estimated ÷ measured = {ratio:.2f}")


def record_a_million_events(folder):
    loop = jax.jit(lambda x: jax.lax.fori_loop(0, 12_500, lambda _, x: jnp.tanh(x @ x), x))
    x = loop(jnp.ones((64, 64))).block_until_ready()
    with jax.profiler.trace(folder):
        for _ in range(16):
            loop(x).block_until_ready()


def reading():
    with tempfile.TemporaryDirectory() as folder:
        recorder = multiprocessing.get_context("spawn").Process(target=record_a_million_events, args=(folder,))
        recorder.start()
        recorder.join()
        began = time.perf_counter()
        profile = wb.load_profile(folder)
        seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{len(profile.events):,} kernels: {seconds:.1f} s, {peak:.2f} GiB, {profile.joined:.1%} joined")


if __name__ == "__main__":
    if sys.argv[1:]:
        traces(Path(sys.argv[1]) / "traces")
        step_times(Path(sys.argv[1]) / "jax-step-times.csv")
    else:
        reading()
