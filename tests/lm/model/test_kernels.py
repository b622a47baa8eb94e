"""Fused attention without its chips: masks by Tokamax's own reference, and lowered programs against counts by hand."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import needs_gpu_compiler
from jax.sharding import PartitionSpec as P

import workbench as wb
from workbench.lm.model.attention import fused, plain
from workbench.lm.model.attention.blockwise import RESIDUALS
from workbench.programs.reading.program_text import read_program
from workbench.sharding.rules import use_rules

needs_tokamax = pytest.mark.skipif(not fused.has_tokamax(), reason="needs the extra kernels")
HEADS, KEY_HEADS, LENGTH, WIDTH = 4, 2, 512, 128


def flops_by_hand(products, window=None, rows=2):
    visible = np.tri(LENGTH, dtype=bool) & ~np.tri(LENGTH, k=-(window or LENGTH), dtype=bool)
    return products * 2 * WIDTH * rows * HEADS * int(visible.sum())


def shapes(rows=2, **placed):
    return [
        jax.ShapeDtypeStruct((rows, heads, LENGTH, WIDTH), "bfloat16", **placed)
        for heads in (HEADS, KEY_HEADS, KEY_HEADS)
    ]


def both_passes(attend):
    def run(*arrays):
        output, backward = jax.vjp(attend, *arrays)
        return output, backward(output)

    return run


def as_hlo(lowered):
    return lowered.compiler_ir("hlo").as_hlo_module().to_string()


@needs_tokamax
@pytest.mark.parametrize("window", [None, 7])
def test_the_mask_that_tokamax_gets_is_the_plain_forms(window):
    from tokamax._src.ops.attention import api, base

    rng = np.random.default_rng(0)
    query, key, value = (rng.standard_normal((2, heads, 32, 8)).astype("float32") for heads in (4, 2, 2))
    documents = np.stack([np.arange(32) // 11 * 11, np.zeros(32, int)]).astype("int32")
    mask = base.Mask(k_start=fused.first_visible(32, window, documents), is_causal=True)
    found = api.IMPLEMENTATIONS["xla"](*(jnp.swapaxes(x, 1, 2) for x in (query, key, value)), mask=mask)
    np.testing.assert_allclose(found.swapaxes(1, 2), plain.attend(query, key, value, window, documents), atol=1e-5)


@needs_tokamax
@needs_gpu_compiler
@pytest.mark.parametrize("window, is_packed", [(None, False), (200, True)])
def test_tokamax_compiles_for_absent_gpus_and_its_work_is_counted(window, is_packed):
    mesh = wb.make_mesh("data=8", hardware="h100", explicit=False)
    rows = jax.NamedSharding(mesh, P("data"))

    def attend(documents, *arrays):
        with use_rules(mesh, [("batch", "data")]):
            return wb.attention(*(x.swapaxes(1, 2) for x in arrays), documents if is_packed else None, window)

    documents = jax.ShapeDtypeStruct((16, LENGTH), "int32", sharding=rows)
    report = wb.audit(
        lambda ids, *xs: both_passes(functools.partial(attend, ids))(*xs), documents, *shapes(16, sharding=rows)
    )
    assert (report.attention, report.unread, report.bytes) == (("tokamax",), (), 0)
    assert report.flops == pytest.approx(flops_by_hand(2, window) + flops_by_hand(3 + 4), rel=0.005)


@pytest.mark.parametrize("window", [None, 200])
def test_splash_is_counted_from_its_lowering_for_a_tpu(window):
    attend = functools.partial(fused.splash, window=window)
    lowered = jax.jit(both_passes(attend)).trace(*shapes()).lower(lowering_platforms=("tpu",))
    scope = "attention_splash" + f"_window_{window}" * bool(window)  # the compiler brings it into the kernels' calls
    report = read_program(as_hlo(lowered).replace('op_name="', f'op_name="{scope}/'), {}, "tpu")
    assert report.flops == pytest.approx(flops_by_hand(2 + 3 + 4, window), rel=0.02) and not report.is_lower_bound


@pytest.fixture
def cudnn_lowers():
    """JAX asks for cuDNN's version and the GPU's generation. It lowers without either, and would not compile."""
    checks = {"check_cudnn_version": lambda: 91000, "check_compute_capability": lambda _: True}
    with mock.patch.multiple(
        "jax._src.cudnn.fused_attention_stablehlo",
        is_cuda_compute_capability_equal=lambda version: version == "9.0",
        **checks,
    ):
        yield lambda fn: as_hlo(jax.jit(fn).trace(*shapes()).lower(lowering_platforms=("cuda",)))


@pytest.mark.parametrize("window", [None, 200])
def test_cudnn_runs_forward_once_without_remat_and_is_counted(window, cudnn_lowers):
    saving = jax.checkpoint_policies.save_only_these_names(RESIDUALS)
    layer = jax.checkpoint(lambda *arrays: fused.cudnn(*arrays, window), policy=saving)
    text = cudnn_lowers(both_passes(layer))
    assert sorted(re.findall(r'target="__cudnn\$fmha(\w+)', text)) == ["Softmax", "SoftmaxBackward"]
    assert read_program(text, {}, "gpu").flops == flops_by_hand(2 + 5, window)


def test_a_kernel_with_wrong_numbers_is_refused_and_a_right_one_passes_inside_a_trace_on_another_mesh():
    def leaky(query, key, value, window, documents):
        return plain.attend(query, key, value, window, None)

    def verdict(kernel):
        return fused.passes_trial("mine", kernel, jax.devices()[0], 8, 200, jnp.bfloat16)

    with jax.set_mesh(wb.make_mesh("x=8")):
        assert jax.jit(lambda: verdict(plain.attend))()
    with pytest.warns(UserWarning, match="mine cannot be used.*% off the plain form's"):
        assert not verdict(leaky)
    with pytest.warns(UserWarning, match="mine cannot be used"):
        assert not verdict(fused.cudnn)
