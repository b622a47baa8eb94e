"""Muon's forms for accelerators: run on virtual devices that pose as GPUs, and compiled for H100s."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import needs_gpu_compiler
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from optax.contrib import MuonDimensionNumbers as Dims
from test_muon import compare_with_optax
from test_muon_accuracy import error, plain_iteration

import workbench as wb
from workbench.optim.muon import iteration, symmetric, transform
from workbench.optim.muon.coefficients import coefficients
from workbench.optim.muon.iteration import orthogonalize
from workbench.optim.muon.method import read_settings


@pytest.fixture
def posing_as_gpus(monkeypatch):
    """Also lets small matrices be halved, as large ones are."""
    monkeypatch.setattr(transform, "target_device", lambda *_: types.SimpleNamespace(platform="gpu", device_kind=""))
    monkeypatch.setattr(symmetric, "_ACCELERATOR_BLOCK", 8)


def test_waves_of_even_and_uneven_buckets_give_optaxs_updates(posing_as_gpus):
    leaves = {
        "up": ((12, 32, 112), P(None, ("x", "y")), Dims(1, 2)),
        "square": ((8, 32, 32), P(None, None, ("x", "y")), Dims(1, 2)),
        "replicated": ((9, 16, 16), P(None, "x"), Dims(1, 2)),
        "experts": ((8, 16, 8), P(("x", "y")), Dims(1, 2)),
    }
    plan = compare_with_optax(leaves, "x=2,y=4", ours={"bucket_bytes": 16_384, "ns_dtype": "float32"})
    assert plan.method.platform == "gpu" and sum(not bucket.even for bucket in plan.buckets) > 1


@pytest.mark.parametrize("spec", [P(None, "x"), P("x")])
def test_a_long_stack_loops(posing_as_gpus, spec):
    leaves = {"w": ((44, 16, 40), spec, Dims(1, 2))}
    plan = compare_with_optax(leaves, "x=4", ours={"bucket_bytes": 1, "ns_dtype": "float32"})
    assert [bucket.rounds for bucket in plan.buckets] == [11]


@pytest.mark.parametrize(
    "options",
    [{}, {"ns_form": "plain"}, {"preconditioning": "aol"}, {"preconditioning": "schatten"}, {"adaptive": True}],
    ids=str,
)
def test_a_gpus_default_is_float16_and_close_to_optax(posing_as_gpus, options):
    mesh, rng = wb.make_mesh("x=4"), np.random.default_rng(0)
    shapes = {"wide": (4, 32, 128), "square": (5, 32, 32), "thin": (1, 16, 2048)}
    grads = {name: 1e-4 * rng.standard_normal(shape, "float32") for name, shape in shapes.items()}
    placed = jax.device_put(grads, NamedSharding(mesh, P(None, None, "x")))
    ours = wb.scale_by_sharded_muon(weight_dimension_numbers=Dims(1, 2), **options)
    shared = {name: value for name, value in options.items() if name != "ns_form"}
    theirs = optax.contrib.scale_by_muon(weight_dimension_numbers=dict.fromkeys(shapes, Dims(1, 2)), **shared)
    found, expected = jax.jit(ours.update)(placed, ours.init(placed))[0], theirs.update(grads, theirs.init(grads))[0]
    assert ours.plan(placed).method.half == "float16"
    assert all(1e-5 < error(np.asarray(found[name]), np.asarray(expected[name])) < 0.02 for name in shapes)


def test_a_gpu_keeps_float32_where_more_precision_was_asked_for(posing_as_gpus):
    def half(dtype="float32", **options):
        return wb.scale_by_sharded_muon(**options).plan([jax.ShapeDtypeStruct((8, 8), dtype)]).method.half

    assert half() == half("bfloat16") == "float16"
    assert half(ns_dtype="float32") is half("complex64") is half(orthogonalize=jnp.sign) is None
    with jax.default_matmul_precision("highest"):
        assert half() is None


def random_spectrum(rng, count):
    """Flat, steep, low-rank, or a few large values over a floor, as in real gradients."""
    decay = np.logspace(0, -rng.uniform(0, 9), count)
    power_law = np.arange(1.0, count + 1) ** -rng.uniform(0, 3)
    low_rank = decay * (np.arange(count) < rng.choice([1, 2, 8, count // 2]))
    spiked = np.where(np.arange(count) < rng.integers(1, 5), 1, 10 ** -rng.uniform(1, 5))
    return [decay, power_law, low_rank, spiked][rng.integers(4)]


@pytest.mark.parametrize("ns_dtype", ["float32", "float16"])
@pytest.mark.parametrize("preset, steps", [("standard", 5), ("polar_express", 5), ("polar_express", 8), ("dion", 5)])
def test_the_gram_form_is_no_worse_than_plain_bfloat16_on_any_spectrum(ns_dtype, preset, steps, monkeypatch):
    """On a GPU, XLA rounds each float32 factor to TF32, which keeps 11 bits."""
    to_tf32 = functools.partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=10)
    monkeypatch.setattr(symmetric, "_ACCELERATOR_BLOCK", 24)
    if ns_dtype == "float32":
        for module in (symmetric, iteration):
            monkeypatch.setattr(module, "product", lambda a, b, _=None: to_tf32(a) @ to_tf32(b))
    method, values = read_settings(preset, steps, ns_dtype=ns_dtype)
    method, rng = method.on("gpu"), np.random.default_rng(steps)
    assert max(map(len, method.runs(96, 384))) == (2 if preset == "polar_express" else 3)
    iterate = jax.jit(lambda x: orthogonalize(x, method, values))
    for _ in range(24):
        u, v = (np.linalg.qr(rng.normal(size=(size, 96)))[0] for size in (96, 384))
        matrix = (10 ** rng.uniform(-20, 20) * u * random_spectrum(rng, 96) @ v.T).astype("float32")
        exact = plain_iteration(matrix, coefficients(preset, steps), "float64")
        bfloat16 = plain_iteration(matrix, coefficients(preset, steps), jnp.bfloat16, fused=True)
        assert error(np.asarray(iterate(matrix), "float64"), exact) <= error(bfloat16, exact)


def gram_form_used(platform, precision=None, **options):
    with jax.default_matmul_precision(precision):
        return len(read_settings(**options)[0].on(platform).runs(1024, 4096)) == 2


def test_where_the_gram_form_is_used():
    assert gram_form_used("gpu") and gram_form_used("gpu", ns_dtype="float16") and gram_form_used("tpu", "highest")
    assert gram_form_used("cpu") and gram_form_used("cpu", ns_dtype="float16")
    assert not gram_form_used("tpu") and not gram_form_used("tpu", ns_dtype="float16")
    assert not gram_form_used("gpu", "BF16_BF16_F32") and not gram_form_used("cpu", ns_form="plain")
    assert not any(gram_form_used(platform, "highest", ns_dtype="bfloat16") for platform in ("cpu", "gpu", "tpu"))


def compiled_for_h100s(shapes, devices, dtype="float32"):
    sharding = NamedSharding(wb.make_mesh({"x": devices}, hardware="h100"), P(None, "x"))
    tree = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape in shapes]
    tx = wb.scale_by_sharded_muon(weight_dimension_numbers=Dims(1, 2))
    return tx.plan(tree), wb.audit(tx.update, tree, jax.eval_shape(tx.init, tree))


@needs_gpu_compiler
def test_small_matrices_are_one_batch_and_are_not_split():
    _, report = compiled_for_h100s([(32, 512, 2048)], 8)
    assert report.products <= 2 * 2 + 14, "two runs, and the small products of runs of two and three steps"


@needs_gpu_compiler
@pytest.mark.thorough
def test_empty_slots_cost_nothing_and_collectives_overlap_with_the_iteration():
    plan, report = compiled_for_h100s([(12, 2048, 7168), (8, 2048, 2048)], 8)
    assert plan.flops.max() < 1.05 * plan.flops.mean() and not all(bucket.even for bucket in plan.buckets)
    assert plan.flops.max() <= report.flops < 1.01 * plan.flops.max()
    chip = transform.chip_of("NVIDIA H100 80GB HBM3")
    travelling = sum(chip.collective_seconds(c.kind, c.total_bytes, c.groups) for c in report.collectives)
    assert report.waiting_seconds < 0.85 * travelling


@needs_gpu_compiler
@pytest.mark.thorough
def test_bfloat16_gradients_are_not_widened_in_memory_or_on_the_links():
    wide, narrow = (compiled_for_h100s([(32, 512, 2048)], 8, dtype)[1] for dtype in ("float32", "bfloat16"))
    assert narrow.temporary_bytes <= wide.temporary_bytes and narrow.seconds < wide.seconds
    assert narrow.bytes == wide.bytes == pytest.approx(2 * 7 / 8 * (32 * 512 * 2048 / 8) * 2, rel=0.001)
