"""TPU programs cannot be compiled here, so these are text in the form that XLA prints. So are cuDNN's calls."""

import jax
import numpy as np
import pytest
from jax import lax

import workbench as wb
from workbench.devices.hardware import CHIPS
from workbench.programs.reading.program_text import read_program

TILED = "{2,1,0:T(8,128)(2,1)S(1)}"


def one_operation(left, right, result, operation):
    return f"""HloModule written_for_this_test
ENTRY %main (a: {left}, b: {right}) -> {result} {{
  %a = {left}{TILED} parameter(0)
  %b = {right}{TILED} parameter(1)
  ROOT %c = {result} {operation}
}}"""


@pytest.mark.parametrize(
    "left, right, result, window, flops",
    [
        ("256,512", "512,128", "256,128", "dim_labels=bf_io->bf", 2 * 256 * 512 * 128),
        # [1024, 512] @ [512, 32 × 128], with the heads as a window that slides over padding
        ("1024,512,1", "512,32,128", "1024,32,128",
         "window={size=32 pad=31_31 rhs_reversal=1}, dim_labels=bf0_i0o->b0f", 2 * 1024 * 512 * 32 * 128),
        # 16 separate products, kept apart by dilation
        ("16,64,128", "16,128,32", "16,64,32", "window={size=16 stride=15 lhs_dilate=16}, dim_labels=0bf_0io->0bf",
         2 * 16 * 64 * 128 * 32),
        # a contraction over both the window and the features
        ("64,8,128", "8,128,32", "64,1,32", "window={size=8}, dim_labels=b0f_0io->b0f", 2 * 64 * 8 * 128 * 32),
    ],
)  # fmt: skip
def test_a_product_written_as_a_convolution(left, right, result, window, flops):
    text = one_operation(f"bf16[{left}]", f"bf16[{right}]", f"f32[{result}]", f"convolution(%a, %b), {window}")
    report = read_program(text, {}, "tpu")
    assert (report.flops, report.products) == (flops, 1)


@pytest.mark.parametrize("seed", range(6))
def test_convolution_flops_are_the_products_that_a_convolution_of_ones_adds_up(seed):
    rng = np.random.default_rng(seed)
    stride, image_dilation, kernel_dilation = rng.integers(1, 4, (3, 2)).tolist()
    padding, groups = rng.integers(0, 5, (2, 2)).tolist(), int(rng.integers(1, 3))

    def convolve(image, kernel):
        arguments = stride, padding, image_dilation, kernel_dilation
        return lax.conv_general_dilated(image, kernel, *arguments, feature_group_count=groups)

    image, kernel = np.ones((2, 3 * groups, 9, 11), "float32"), np.ones((4, 3, 3, 2), "float32")
    lowered = jax.jit(convolve).lower(image, kernel).compiler_ir("hlo").as_hlo_module().to_string()
    assert read_program(lowered, {}, "tpu").flops == 2 * convolve(image, kernel).sum()


@pytest.mark.parametrize(
    "call, order", [("Forward", (0, 1, 2)), ("BackwardInput", (2, 1, 0)), ("BackwardFilter", (0, 2, 1))]
)
def test_cudnn_convolutions(call, order):
    left, right, result = (("f32[8,12,12,10]", "f32[20,5,5,10]", "f32[8,8,8,20]")[role] for role in order)
    operation = (
        f'custom-call(%a, %b), window={{size=5x5}}, dim_labels=b01f_o01i->b01f, custom_call_target="__cudnn$conv{call}"'
    )
    assert (
        read_program(one_operation(left, right, f"({result}, u8[0])", operation), {}, "gpu").flops
        == 2 * 8**3 * 20 * 250
    )


@pytest.mark.parametrize(
    "operation", ['custom-call(%a, %b), custom_call_target="tpu_custom_call"', "yet-unknown(%a, %b)"]
)
def test_unknown_work_is_never_a_silent_zero(operation):
    report = read_program(one_operation("f32[8]", "f32[8]", "f32[8]", operation), {}, "tpu")
    assert report.unread[0].startswith(("the work inside tpu_custom_call", "the work inside yet-unknown"))


def test_a_program_without_text_is_refused():
    with pytest.raises(wb.WorkbenchError, match="no text"):
        read_program("", {}, "tpu")


FUSED = """HloModule written_for_this_test, num_partitions=4

%all-reduce-scatter.3 (input: bf16[4096,4096]) -> bf16[1024,4096] {
  %input = bf16[4096,4096]{1,0:T(8,128)(2,1)} parameter(0)
  %sum = bf16[4096,4096]{1,0:T(8,128)(2,1)} all-reduce(%input), channel_id=2, replica_groups={{0,1,2,3}}, to_apply=%add
  %me = u32[] partition-id()
  ROOT %mine = bf16[1024,4096]{1,0:T(8,128)(2,1)} dynamic-slice(%sum, %me, %me), dynamic_slice_sizes={1024,4096}
}

%fused_computation.1 (p: bf16[1024,4096]) -> (bf16[1024,4096], bf16[4096,4096]) {
  %p = bf16[1024,4096] parameter(0)
  %gather = bf16[4096,4096] all-gather(%p), channel_id=1, replica_groups=[1,4]<=[4], dimensions={0}
  ROOT %start = (bf16[1024,4096], bf16[4096,4096]) custom-call(%gather), custom_call_target="AsyncCollectiveStart"
}

%async_collective_fusion.2 (p: bf16[1024,4096]) -> (bf16[1024,1024], bf16[4096,4096]) {
  %p = bf16[1024,4096] parameter(0)
  %product = bf16[1024,1024] convolution(%p, %p), dim_labels=bf_oi->bf
  %gather = bf16[4096,4096] all-gather(%p), channel_id=1, replica_groups=[1,4]<=[4], dimensions={0}
  ROOT %both = (bf16[1024,1024], bf16[4096,4096]) tuple(%product, %gather)
}

%fused_computation.3 (p: bf16[1024,4096]) -> bf16[4096,4096] {
  %p = bf16[1024,4096] parameter(0)
  %gather = bf16[4096,4096] all-gather(%p), channel_id=1, replica_groups=[1,4]<=[4], dimensions={0}
  ROOT %done = bf16[4096,4096] custom-call(%p, %gather), custom_call_target="AsyncCollectiveDone"
}

ENTRY %main (x: bf16[1024,4096]) -> bf16[1024,4096] {
  %x = bf16[1024,4096] parameter(0)
  %async-collective-start = (bf16[1024,4096], bf16[4096,4096]) fusion(%x), kind=kCustom, calls=%fused_computation.1
  %fusion.2 = (bf16[1024,1024], bf16[4096,4096]) fusion(%x), kind=kOutput, calls=%async_collective_fusion.2
  %async-collective-done = bf16[4096,4096] fusion(%x), kind=kCustom, calls=%fused_computation.3
  ROOT %fusion.3 = bf16[1024,4096] fusion(%async-collective-done), kind=kCustom, calls=%all-reduce-scatter.3
}
"""


def test_fused_collectives_count_once_and_as_what_they_are():
    report, three_shards = read_program(FUSED, {"x": 4}, "tpu", chip=CHIPS["v5p"]), 3 * 1024 * 4096 * 2
    assert [(c.kind, c.bytes) for c in report.collectives] == [
        ("all-gather", three_shards),
        ("reduce-scatter", three_shards),
    ]
    assert report.flops == 2 * 1024 * 1024 * 4096 and len(report.unread) == 1
    assert report.waiting_seconds == pytest.approx(2 * (three_shards / 1.8e11 + 3e-6))


OVERLAPPED = """HloModule written_for_this_test, num_partitions=2

ENTRY %main (x: bf16[8192,8192]) -> bf16[8192,8192] {
  %x = bf16[8192,8192] parameter(0)
  %start = (bf16[8192,8192], bf16[16384,8192]) all-gather-start(%x), replica_groups={{0,1}}, dimensions={0}
FIRST
SECOND
}
"""


def test_a_collective_hides_behind_the_work_before_its_done():
    product = "  ROOT %product = bf16[8192,8192] convolution(%x, %x), dim_labels=bf_io->bf"
    done = "  %done = bf16[16384,8192] all-gather-done(%start)"
    hidden, exposed = (
        read_program(OVERLAPPED.replace("FIRST", first).replace("SECOND", second), {"x": 2}, "tpu", chip=CHIPS["v5p"])
        for first, second in ((product, done), (done, product))
    )
    computing, sending = 2 * 8192**3 / 4.59e14, 2 * 8192**2 / 9e10 + 1e-6  # two chips share one link
    assert (hidden.seconds, hidden.waiting_seconds) == pytest.approx((computing, 0))
    assert (exposed.seconds, exposed.waiting_seconds) == pytest.approx((computing + sending, sending))
