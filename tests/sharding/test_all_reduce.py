import functools
import json
import re

import jax
import jax.numpy as jnp
import nbformat
import numpy as np
import pytest
from helpers import ROOT
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from legibility import assert_legible

import workbench as wb
from workbench.sharding.all_reduce.record import AllReduceRecord

OURS = ["one_shot", "two_shot", "ring"]
SMALL = {"width": 64, "layers": 3, "devices": 4, "sweep_tokens": [1, 6], "replay_tokens": [2], "repeats": 3}


def on_each_device(devices, algorithm, **options):
    mesh = wb.make_mesh({"x": devices})
    reduce = functools.partial(wb.all_reduce, axis_name="x", algorithm=algorithm, **options)
    fn = jax.jit(jax.shard_map(reduce, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False))
    return fn, NamedSharding(mesh, P("x"))


def audit(devices, algorithm, length, dtype="float32", **options):
    fn, sharding = on_each_device(devices, algorithm, **options)
    return wb.audit(fn, jax.ShapeDtypeStruct((devices, length), dtype, sharding=sharding))


@pytest.mark.parametrize("algorithm", [*OURS, "native", "auto"])
@pytest.mark.parametrize("devices", [1, 3, 8])
def test_values_against_float64(algorithm, devices):
    rng = np.random.default_rng(devices)
    cases = [("float32", (1,)), ("bfloat16", (5, 7)), ("float16", (64,)), ("int32", (9,)), ("float32", (0,))]
    inputs = [(10 * rng.normal(size=(devices, *shape))).astype(dtype) for dtype, shape in cases]
    fn, sharding = on_each_device(devices, algorithm)
    for x, result in zip(inputs, map(np.asarray, fn(jax.device_put(inputs, sharding)))):
        assert result.dtype == x.dtype and all(row.tobytes() == result[0].tobytes() for row in result)
        rounding = 0 if x.dtype == "int32" else float(jnp.finfo(x.dtype).eps) / 2  # one rounding, at the end
        slack = 1e-5 + (100 * rounding if algorithm == "native" else 0)
        np.testing.assert_allclose(result[0].astype("float64"), x.astype("float64").sum(0), rtol=rounding, atol=slack)


@pytest.mark.parametrize("devices", [3, 8])
def test_bytes_are_the_textbook_formulas(devices):
    size, share = 240 * 4, (devices - 1) / devices
    found = [audit(devices, algorithm, 240).bytes for algorithm in ("native", *OURS)]
    assert found == pytest.approx([2 * share * size, (devices - 1) * size, 2 * share * size, 2 * share * size])
    # In bfloat16 the ring's partial sums still travel in float32.
    found = [audit(devices, algorithm, 480, "bfloat16").bytes for algorithm in OURS]
    assert found == pytest.approx([(devices - 1) * size, 2 * share * size, 3 * share * size])


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("algorithm", OURS)
def test_replicated_results_and_gradients_over_two_axes(algorithm, check_vma):
    x, axes = np.random.default_rng(0).normal(size=(6, 5)).astype("float32"), ("x", "y")
    with jax.set_mesh(wb.make_mesh("x=2,y=3")):
        fn = jax.shard_map(
            lambda b: wb.all_reduce(b, axes, algorithm), in_specs=P(axes), out_specs=P(), check_vma=check_vma
        )
        gradient = jax.jit(jax.grad(lambda x: jnp.sin(fn(x)).sum()))(jax.device_put(x, P(axes)))
    np.testing.assert_allclose(gradient, np.tile(np.cos(x.sum(0)), (6, 1)), atol=1e-5)


def kinds(report):
    return {collective.kind for collective in report.collectives}


def test_auto_follows_the_rule_or_the_table(tmp_path):
    assert kinds(audit(8, "auto", 65536)) == {"all-gather"}
    assert kinds(audit(8, "auto", 65537)) == {"all-to-all", "all-gather"}
    lines = {"native": (1e-5, 1e9), "ring": (1e-4, 1e10)}
    rows = [
        {"mode": "alone", "algorithm": name, "bytes": size, "median": latency + 1.75 * size / bandwidth}
        for name, (latency, bandwidth) in lines.items()
        for size in (1024, 16384, 262144)
    ]
    record = AllReduceRecord({"devices": 8}, {}, rows, [])
    record.save(tmp_path / "table.json")
    assert kinds(audit(8, "auto", 10, table=record)) == {"all-reduce"}
    assert kinds(audit(8, "auto", 50_000, table=tmp_path / "table.json")) == {"collective-permute"}
    assert record.crossovers() == [(65536, "native", "ring")]
    assert record.fit("ring") == pytest.approx(lines["ring"])
    assert record.hardware("h100").link_bandwidth == pytest.approx(1e9)
    with pytest.raises(wb.WorkbenchError, match="measured on 8 devices, not 4"):
        audit(4, "auto", 10, table=record)


def test_misuse():
    with pytest.raises(wb.WorkbenchError, match="inside jax.shard_map"):
        wb.all_reduce(jnp.ones(3), "x")
    with pytest.raises(wb.WorkbenchError, match="Did you mean 'two_shot'"):
        wb.all_reduce(jnp.ones(3), "x", "twoshot")


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.thorough
def test_the_reproducer_verifies_saves_and_skips_what_cannot_fit(tmp_path, processes):
    record = wb.measure_all_reduce("llama-70b", SMALL | {"sweep_tokens": [1, 6, 10**10]}, processes)
    assert (len(record.table()), len(record.table("replay")), len(record.skipped)) == (8, 4, 4)
    assert 0 < record.table().error.max() < 0.01 and "TiB per device" in record.skipped[0]["reason"]
    assert record.machine["processes"] == processes and record.machine["versions"]["jax"] == jax.__version__
    record.save(tmp_path / "record.json")
    assert wb.load_all_reduce(tmp_path / "record.json") == record


def made_up(seconds_at, skipped_tokens=()):
    """A record in which every algorithm took `seconds_at[bytes]`, on 8 devices."""
    machine = {"platform": "cpu", "device_kind": "cpu", "processes": 1}
    results = [
        {"mode": mode, "algorithm": name, "bytes": size, "median": seconds, "p95": 2 * seconds, "error": 0.0}
        for mode in ("alone", "replay")
        for name in ("native", *OURS)
        for size, seconds in seconds_at.items()
    ]
    skipped = [
        {"mode": "alone", "algorithm": name, "tokens": tokens, "reason": f"it needs {tokens} GiB"}
        for tokens in skipped_tokens
        for name in ("native", *OURS)
    ]
    return AllReduceRecord(wb.load_workload("llama-70b").model_dump(mode="json"), machine, results, skipped)


@pytest.mark.parametrize("bandwidth, text", [(4.321e7, "43.2 MB/s"), (9.999e5, "1 MB/s"), (4.5e11, "450 GB/s")])
def test_a_bandwidth_has_significant_digits(bandwidth, text):
    record = made_up({size: 2e-5 + 1.75 * size / bandwidth for size in (2**14, 2**20, 2**26)})
    assert f"native takes 20 µs plus its bytes at {text}." in repr(record)


@pytest.mark.parametrize("seconds_at", [{1024: 9e-3, 4096: 4e-3}, {1024: 4e-3, 4096: 4.001e-3}, {1024: 4e-3}], ids=str)
def test_times_that_do_not_grow_have_no_fit(seconds_at):
    record = made_up(seconds_at)
    assert "no fit" in repr(record) and "B/s" not in repr(record)
    with pytest.raises(wb.WorkbenchError, match="no fit"):
        record.hardware("h100")


@pytest.mark.parametrize("seconds_at", [{2**14: 0.3, 2**16: 0.2}, {}], ids=["busy", "nothing fits"])
def test_the_figure_gives_the_reason_for_every_size_that_was_skipped(seconds_at):
    sizes = (1024, 8192, 65536)
    texts = " ".join(" ".join(assert_legible(wb.show(made_up(seconds_at, sizes)))).split())
    assert re.findall(r"at ([\d,]+) tokens.*? needs (\d+) GiB", texts) == [(f"{n:,}", str(n)) for n in sizes]
    assert "no fit" in texts


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda text: text[:100], "cut short"),
        (lambda text: "[1]", "lacks workload, machine, results, skipped"),
        (lambda text: json.dumps(json.loads(text) | {"results": 3}), "results must be a list"),
        (lambda text: text.replace('"median": 0.25', '"median": NaN'), r"results\[0\].median must be a time, not nan"),
        (lambda text: text.replace('"ring"', '"tree"'), r"results\[3\].algorithm must be an algorithm, not 'tree'"),
        (lambda text: text.replace('"platform"', '"other"'), "machine.platform is missing"),
    ],
)
def test_a_saved_record_comes_back_and_a_damaged_one_is_explained(tmp_path, damage, cause):
    record, file = made_up({1024: 0.25}, [8192]), tmp_path / "record.json"
    record.save(file)
    assert wb.load_all_reduce(file) == record
    file.write_text(damage(file.read_text()))
    with pytest.raises(wb.WorkbenchError, match=f"record.json is not a saved all-reduce record: .*{cause}"):
        wb.load_all_reduce(file)


@pytest.mark.thorough
def test_the_notebook_keeps_the_values_of_ones_own_file_unless_told_otherwise(tmp_path, monkeypatch, capsys):
    own = SMALL | {"devices": 2, "sweep_tokens": [3, 10**10], "replay_tokens": [2], "replay_repeats": 1}
    (tmp_path / "mine.yaml").write_text(json.dumps(own))
    monkeypatch.chdir(tmp_path)
    notebook = nbformat.read(ROOT / "notebooks/06_all_reduce.ipynb", 4)
    parameters, *cells = (cell.source for cell in notebook.cells if cell.cell_type == "code")
    exec("\n".join([parameters, 'workload, replay_tokens, virtual = "mine.yaml", "", False', *cells]), {})
    measured = wb.load_all_reduce("runs/all-reduce.json").workload
    assert {key: measured[key] for key in own} == own | {"replay_tokens": []}
    printed = capsys.readouterr().out
    assert "replay_tokens" in printed and "Skipped at 10,000,000,000 tokens" in printed and "no fit" in printed
