"""Traces that are recorded here, with a slow line, a late device and a slow host planted in them."""

import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from planted import lines
from typer.testing import CliRunner

import workbench as wb
from workbench.cli import app
from workbench.devices.hardware import CHIPS
from workbench.programs.profiles import timing, trace
from workbench.programs.reading.program_text import device_memory

RANDOM = np.random.default_rng(0).random((512, 512), np.float32)


def two_devices(x):
    return jax.device_put(x, NamedSharding(wb.make_mesh("x=2", devices=2, explicit=False), P("x")))


def with_a_slow_line(x):
    x = lax.scan(lambda h, _: (jnp.tanh(h @ h[:64]), None), x[:, :64], length=3)[0] + x[:, :1] * x[:, 64:128]
    return jnp.sort(jnp.tile(x, 16), axis=1).sum()  # slow


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trace")
    step, x = jax.jit(lambda x: jnp.tanh(x @ x.T).sum()), two_devices(RANDOM)
    with jax.profiler.trace(folder):
        for _ in range(5):
            float(step(x))
            jnp.sin(x[0]).block_until_ready()
            time.sleep(0.2)
    return folder


def test_a_slow_line_is_the_first_finding_and_a_loop_counts_once():
    profile = wb.profile(with_a_slow_line, RANDOM)
    assert (
        profile.findings[0].where.endswith(*lines(with_a_slow_line, "slow")) and "sort" in profile.findings[0].message
    )
    table = profile.table()
    assert list(table.columns) == ["name", "kind", "source", "runs", "seconds", "expected_seconds"]
    assert set(table[table.kind == "product"].runs) == {3} and "while" not in set(table.kind) and profile.joined > 0.95
    assert table.seconds[0] < profile.seconds and sum(profile.parts.values()) == pytest.approx(profile.seconds)
    assert profile.table("source").source[0] == profile.findings[0].where and "takes" in wb.show(profile).get_suptitle()
    assert any(
        "measured" in label and "# slow" in label.replace("\xa0", " ")
        for label, _ in wb.audit_explorer(profile).line.options
    )


def test_a_late_device_is_named_and_its_skew_is_not_the_links():
    def uneven(x):
        rounds = jnp.where(lax.axis_index("x") == 1, 200, 1)
        return lax.psum(lax.fori_loop(0, rounds, lambda _, h: jnp.tanh(h @ h.T @ h), x).sum(), "x")

    profile = wb.profile(jax.shard_map(uneven, in_specs=P("x"), out_specs=P()), two_devices(RANDOM))
    assert "CPU:1" in [each.where for each in profile.findings] and profile.devices["skew"].idxmax() == "CPU:0"
    assert profile.parts["skew"] > profile.parts["collectives"] and profile.report.mesh == {"x": 2}


def test_donated_arguments_survive():
    x = jnp.array(RANDOM)
    assert wb.profile(jax.jit(lambda x: x @ x, donate_argnums=0), x).program.startswith("jit__lambda")
    np.testing.assert_array_equal(x, RANDOM)


def test_a_step_that_returns_nothing_is_waited_for():
    @nnx.jit
    def step(model, x):
        model.kernel[...] = jnp.tanh(model(model(x)))

    profile = wb.profile(step, nnx.Linear(512, 512, rngs=nnx.Rngs(0)), jnp.array(RANDOM))
    assert profile.runs >= 3 and profile.parts["products"]


def test_a_folder_gives_its_longest_program_with_its_traffic_and_the_hosts_wait(recorded):
    profile = wb.load_profile(recorded)
    assert profile.report.devices == 2 and profile.report.bytes >= RANDOM.nbytes / 2 and profile.report.peak_bytes
    assert (
        profile.findings[0].where == "the host" and profile.findings[0].lost_seconds >= 0.2 and profile.runs in (4, 5)
    )
    assert wb.load_profile(next(recorded.rglob("*.xplane.pb")), program="sin").program.startswith("jit_sin(")
    assert re.search(r"takes .*received in", CliRunner().invoke(app, ["audit", str(recorded)]).output, re.DOTALL)
    with pytest.raises(wb.WorkbenchError, match="no program 'sine'.*jit_sin"):
        wb.load_profile(recorded, program="sine")


def test_a_cut_a_foreign_and_a_huge_file_are_refused(recorded, tmp_path, monkeypatch):
    whole = next(recorded.rglob("*.xplane.pb")).read_bytes()
    for content in (whole[: len(whole) // 2], b"", b'{"traceEvents": []}'):
        (path := tmp_path / "a.xplane.pb").write_bytes(content)
        with pytest.raises(wb.WorkbenchError, match="cut short, or is not a trace"):
            wb.load_profile(path)
    monkeypatch.setattr(trace, "MAX_TRACE_BYTES", 100)
    with pytest.raises(wb.WorkbenchError, match="Trace fewer steps"):
        wb.load_profile(recorded)


def test_runs_without_numbers_are_told_apart_and_their_time_is_divided_as_by_hand():
    """As on a GPU: a slow first run, a loop before the first kernel that runs once, and a last run that is cut."""
    run = [("loop", 0, 1), ("loop", 1, 2), ("product", 2, 5), ("sum", 4, 8), ("last", 9, 10)]
    rows = [
        (
            device,
            None,
            name,
            name,
            100 * number + stretch * (start + 3 * (name == "sum" and device)),
            100 * number + stretch * end,
        )
        for device in (0, 1)
        for number, stretch in enumerate((5, 1, 1, 1))
        for name, start, end in run[: 3 if number == 3 else None]
    ]
    events = pd.DataFrame(rows, columns=["device", "run", "instruction", "kernel", "start", "end"]).sort_values("start")
    events["part"] = events.instruction.map({"product": "products", "sum": "collectives"}).fillna("other kernels")
    kept = timing.with_transfers(timing.whole_runs(events, ["product", "sum", "last"]))
    assert kept.run.nunique() == 2 and timing.parts(kept).values.tolist() == [[3, 0, 3, 1, 2, 1], [3, 0, 3, 1, 0, 3]]


def test_a_gpu_is_told_by_its_cores_and_its_memory():
    assert trace._chip({"core_count": 304, "memory_size": 206_141_652_992}) == CHIPS["mi300x"]
    assert trace._chip({"core_count": 108, "memory_size": 42_298_834_944}) == CHIPS["a100-40gb"]
    assert trace._chip({"core_count": 114, "memory_size": 85e9}) is None


SUM = """HloModule m, is_scheduled=true
%add (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  %b = f32[] parameter(1)
  ROOT %c = f32[] add(%a, %b)
}
ENTRY %main (x: f32[1024]) -> f32[1024] {
  %x = f32[1024]{0} parameter(0)
  ROOT %sum = f32[1024]{0} all-reduce(%x), channel_id=1, replica_groups={}, to_apply=%add
}
"""


def test_text_without_a_device_count_asks_for_the_mesh(tmp_path):
    (path := tmp_path / "sum.txt").write_text(SUM)
    assert np.isnan(wb.load_audit(path).bytes) and "give the mesh" in repr(wb.load_audit(path))
    report = wb.load_audit(path, "x=8", "h100")
    assert report.bytes == 2 * 4096 * 7 / 8
    assert report.seconds == pytest.approx(report.bytes / 4.5e11 + 14 * 2e-6)
    assert report.expected_seconds == pytest.approx(report.bytes / 4.5e11 / 0.74 + 2 * (11.4e-6 + 7 * 2e-6))


def test_transformer_engines_attention_is_counted(tmp_path):
    sizes = {
        "attn_heads": 4,
        "input_batch": 2,
        "q_max_seqlen": 8,
        "kv_max_seqlen": 8,
        "qk_head_dim": 16,
        "mask_type": 2,
    }
    settings = ", ".join(f"{name} = {size} : i64" for name, size in sizes.items())
    call = f'custom-call(%x), custom_call_target="te_fused_attn_forward_ffi", backend_config={{{settings}}}'
    (path := tmp_path / "attention.txt").write_text(re.sub("all-reduce.*", call, SUM))
    assert wb.load_audit(path).flops == 2 * 2 * 16 * 2 * 4 * 36


def test_a_tpus_own_small_memory_is_not_in_the_peak():
    allocations = [(100, 0, False), (30, 0, True), (7, 1, True), (900, 5, False)]
    assert device_memory(allocations, "tpu") == (130, 30) and device_memory(allocations, "gpu") == (137, 37)


def test_a_dump_gives_the_program_that_does_most_and_not_the_longest(tmp_path):
    options = {"xla_dump_to": str(tmp_path)}
    jax.jit(lambda key: jax.random.normal(key, (8,))).lower(jax.random.key(0)).compile(options)
    jax.jit(lambda x: x @ x).lower(RANDOM).compile(options)
    assert wb.load_audit(tmp_path).flops == 2 * 512**3
