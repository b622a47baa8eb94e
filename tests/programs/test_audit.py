import inspect
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import workbench as wb
from workbench.programs.reading.program_text import read_program
from workbench.programs.reading.splits import replica_groups


def abstract(shape, spec, sizes="x=2,y=4", explicit=True):
    return jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(wb.make_mesh(sizes, explicit=explicit), spec))


def audit_blocks(fn):
    """Each device holds f32[8, 16], or 512 bytes."""
    spec = P(("x", "y"))
    return wb.audit(jax.shard_map(fn, in_specs=spec, out_specs=spec, check_vma=False), abstract((64, 16), spec))


@pytest.mark.parametrize(
    "fn, kind, axes, received",
    [
        (lambda b: lax.psum(b, "y"), "all-reduce", ("y",), 768),
        (lambda b: lax.all_gather(b, "x", tiled=True), "all-gather", ("x",), 512),
        (lambda b: lax.psum_scatter(b, ("x", "y"), tiled=True), "reduce-scatter", ("x", "y"), 448),
        (lambda b: lax.all_to_all(b, "y", 0, 1, tiled=True), "all-to-all", ("y",), 384),
        (lambda b: lax.ppermute(b, "x", [(0, 1), (1, 0)]), "collective-permute", ("x",), 512),
    ],
)
def test_known_traffic(fn, kind, axes, received):
    (found,) = audit_blocks(fn).collectives
    assert (found.kind, found.axes, found.bytes, found.count, found.dtype) == (kind, axes, received, 1, "f32")
    assert found.source == f"test_audit.py:{fn.__code__.co_firstlineno}" and not found.warning


def test_nested_loops_multiply_collectives_and_flops():
    def inner(_, b):
        return lax.psum(b @ b.T @ b, "x")

    report = audit_blocks(lambda b: lax.fori_loop(0, 3, lambda _, b: lax.fori_loop(0, 5, inner, b), b))
    assert [found.count for found in report.collectives] == [15]
    assert report.flops == 15 * 2 * (2 * 8 * 8 * 16) and report.peak_bytes >= 1024 and not report.unread


def test_what_cannot_be_read_is_said():
    report = audit_blocks(lambda b: lax.while_loop(lambda b: b[0, 0] < 9, lambda b: lax.psum(b, "x"), b))
    assert report.collectives[0].count is None and math.isnan(report.bytes) and "length of the loop" in repr(report)
    assert "lapack" in repr(wb.audit(jnp.linalg.cholesky, np.eye(4, dtype="float32")))


def test_wasteful_reshards_are_flagged_and_needed_gathers_are_not():
    x = abstract((16, 16, 16), P("y", None, "x"), "x=4,y=2")
    wasteful = wb.audit(lambda x: jnp.sin(jax.reshard(x, P(None, ("x", "y")))), x)
    assert wasteful.bytes == 14336 and "gathers 16.0 KiB to keep 2,048 B" in repr(wasteful)
    assert "warning" not in repr(wb.audit(lambda x: jnp.sin(jax.reshard(x, P())), x))


def test_collectives_that_xla_adds_to_a_vmapped_permutation_name_the_line():
    def shuffle(rows):
        keys = jax.random.split(jax.random.key(0), len(rows))
        return jax.vmap(jax.random.permutation)(keys, rows)[::-1]

    report = wb.audit(shuffle, abstract((16, 32), P("x"), "x=8", explicit=False))
    line = inspect.getsourcelines(shuffle)[1] + 2
    assert report.collectives and all(c.source.endswith(f"test_audit.py:{line}") for c in report.collectives)


@pytest.mark.parametrize(
    "text, expected",
    [
        ("{}", [range(8)]),
        ("{{0,2},{1,3}}", [[0, 2], [1, 3]]),
        ("[4,2]<=[2,4]T(1,0)", [[0, 4], [1, 5], [2, 6], [3, 7]]),
        ("mesh['x'=2,'y'=4] {'y':(2)2}", [[0, 1], [2, 3], [4, 5], [6, 7]]),
        ("mesh['x'=2,'y'=4] {'y':(1)2,'x'}", [[0, 4, 2, 6], [1, 5, 3, 7]]),
        ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'a'}", [[0, 1, 2, 3], [4, 5, 6, 7]]),
    ],
)
def test_spellings_of_replica_groups(text, expected):
    np.testing.assert_array_equal(replica_groups(f"replica_groups={text}, dimensions={{0}}", 8), expected)


ASYNCHRONOUS = """HloModule written_for_this_test, num_partitions=4

%wrapped (p: bf16[8,4]) -> bf16[2,4] {
  %p = bf16[8,4]{1,0} parameter(0)
  ROOT %rs = bf16[2,4]{1,0} reduce-scatter(%p), replica_groups={{0,1,2,3}}, dimensions={0}, to_apply=%add
}

ENTRY %main (x: bf16[2,4]) -> bf16[2,4] {
  %x = bf16[2,4]{1,0:T(8,128)(2,1)} parameter(0)
  %ag = (bf16[2,4]{1,0}, bf16[8,4]{1,0:T(8,128)(2,1)S(1)}) all-gather-start(%x), replica_groups=[1,4]<=[4]
  %ag.1 = bf16[8,4]{1,0} all-gather-done(%ag)
  %gemm = (bf16[8,8]{1,0}, s8[64]{0}) custom-call(%ag.1, %ag.1), custom_call_target="__cublas$gemm", \
backend_config={"gemm_backend_config":{"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"]}}}
  %start = ((bf16[8,4]{1,0}), bf16[2,4]{1,0}) async-start(%ag.1), calls=%wrapped
  %done = bf16[2,4]{1,0} async-done(%start), calls=%wrapped
  %cp = (bf16[2,4], bf16[2,4], u32[], u32[]) collective-permute-start(%done), source_target_pairs={{0,1},{1,0}}
  %cp.1 = bf16[2,4]{1,0} collective-permute-done(%cp)
  %ar = bf16[2,4]{1,0} all-reduce-start(%cp.1), replica_groups=novel, to_apply=%add
  ROOT %ar.1 = bf16[2,4]{1,0} all-reduce-done(%ar)
}
"""


def test_a_library_function_is_named_when_the_user_has_no_line_in_it():
    report = wb.audit(optax.tree.norm, abstract((16, 32), P("x"), "x=8"))
    assert report.collectives[0].source.startswith(("a library's", "_tree_math.py:"))


def test_asynchronous_forms_count_once():
    report = read_program(ASYNCHRONOUS, {"x": 2, "y": 2}, "gpu")
    assert [(c.kind, c.axes, c.bytes) for c in report.collectives] == [
        ("all-gather", ("x", "y"), 48),
        ("reduce-scatter", ("x", "y"), 48),
        ("collective-permute", ("y",), 16),
        ("all-reduce", (), None),
    ]
    assert report.flops == 2 * 8 * 8 * 4 and "devices and bytes of the all-reduce" in report.unread[0]


@pytest.mark.parametrize("explicit", [True, False])
@pytest.mark.parametrize("sizes, last", [("fsdp=8", None), ("fsdp=4,tensor=2", "tensor")])
def test_muon_compiles_to_all_to_alls_and_matches_its_plan(sizes, last, explicit):
    params = {
        "query": abstract((6, 128, 128), P(None, "fsdp", last), sizes, explicit),
        "out": abstract((2, 128, 128), P(None, last, "fsdp"), sizes, explicit),
        "down": abstract((8, 512, 128), P(None, last, "fsdp"), sizes, explicit),
    }
    shardings, dims = jax.tree.map(lambda x: x.sharding, params), optax.contrib.MuonDimensionNumbers(1, 2)
    tx = wb.sharded_muon(1.0, muon_weight_dimension_numbers=dims, shardings=None if explicit else shardings)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, device=x.sharding), params)
    report, plan = wb.audit(tx.update, zeros, tx.init(zeros), zeros), tx.plan(params)
    assert [collective.kind for collective in report.collectives] == ["all-to-all"] * 4
    assert report.bytes == plan.bytes
    assert plan.flops.max() <= report.flops <= 1.05 * plan.flops.max()
