"""Each choice that depends on the chip, made for stand-ins with the attributes that JAX gives real devices."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import workbench as wb
from workbench.devices.hardware import chip_of, default_options
from workbench.lm.model.attention import fused, plain
from workbench.lm.model.experts import grouped
from workbench.optim.muon.method import read_settings
from workbench.runs.checkpoints import arrays
from workbench.sharding.rules import use_rules


@dataclasses.dataclass(frozen=True)
class Tpu:
    device_kind: str
    platform: str = "tpu"


@dataclasses.dataclass(frozen=True)
class Gpu:
    device_kind: str
    compute_capability: str
    platform: str = "gpu"


H100 = Gpu("NVIDIA H100 80GB HBM3", "9.0")
TPUS = [Tpu("TPU v5 lite"), Tpu("TPU v5"), Tpu("TPU v6 lite")]
# Attention within a run and in a user's own jit, whether experts have kernels, and Muon's half precision.
CHOICES = {
    H100: ("tokamax", "cudnn", True, "float16"),
    Gpu("NVIDIA A100-SXM4-80GB", "8.0"): ("cudnn", "cudnn", False, "float16"),
    Gpu("Tesla T4", "7.5"): (None, None, False, "float16"),
    Gpu("AMD Instinct MI300X", "gfx942"): (None, None, False, "float16"),
    **dict.fromkeys(TPUS, ("splash", None, True, None)),
}


@pytest.fixture
def kernels_pass(monkeypatch):
    """The stand-ins cannot run a kernel's trial."""
    monkeypatch.setattr(fused, "own_device", lambda device: device)
    monkeypatch.setattr(fused, "passes", lambda *_: True)
    monkeypatch.setattr(fused, "has_tokamax", lambda: True)


def kernel_name(device, width=64):
    found = fused.find_kernel(device, jax.ShapeDtypeStruct((1, 4, 1024, width), jnp.bfloat16), None)
    return found and found[0]


@pytest.mark.parametrize("device", CHOICES, ids=lambda device: device.device_kind)
def test_a_chip_gets_the_kernels_that_it_has_and_estimates_assume_the_same(device, kernels_pass):
    in_a_run, on_its_own, has_grouped, half = CHOICES[device]
    with use_rules(wb.make_mesh("data=8", explicit=False), []):
        assert kernel_name(device) == in_a_run
    assert kernel_name(device) == on_its_own, "XLA cannot split splash or Tokamax's kernel among eight devices"
    assert (grouped.find_grouped(device, (1024, 256, 256), jnp.bfloat16) is not grouped.TILED) == has_grouped
    assert read_settings()[0].on(device.platform).half == half
    assert bool(default_options(device.platform)) == (device.platform == "gpu")
    chip = chip_of(device.device_kind)
    assert chip.platform == device.platform and chip.fused_attention == bool(in_a_run)
    assert bool(chip.grouped_efficiency or chip.platform == "tpu") == has_grouped


def test_a_lone_chip_takes_splash_outside_a_run(kernels_pass, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    assert kernel_name(TPUS[0]) == "splash"


def for_a_tpu(function, *shapes):
    return jax.jit(function).trace(*shapes).lower(lowering_platforms=("tpu",)).as_text()


def test_splash_takes_heads_of_size_64():
    query, key, value = np.random.default_rng(0).standard_normal((3, 1, 2, 128, 64), "float32")
    found = fused.splash(query, key, value, None, interpret=True)
    np.testing.assert_allclose(found, plain.attend(query, key, value, None, None), atol=1e-5)
    gradient = jax.grad(lambda *each: fused.splash(*each, None).sum(), (0, 1, 2))
    assert for_a_tpu(gradient, query, key, value).count("tpu_custom_call") == 3


def test_a_tpus_experts_lower_to_xlas_own_operation():
    shape = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
    x, sizes = shape((512, 128)), jax.ShapeDtypeStruct((4,), "int32")
    assert "chlo.ragged_dot" in for_a_tpu(grouped.RAGGED.product, x, shape((4, 128, 256)), sizes)
    assert "chlo.ragged_dot" in for_a_tpu(grouped.RAGGED.outer, x, shape((512, 256)), sizes)


@pytest.mark.parametrize("gib, is_pinned", [(8, None), (70, False)])
def test_a_state_beyond_xlas_pinned_memory_is_saved_without_it(gib, is_pinned):
    state = jax.ShapeDtypeStruct(
        (8 * gib, 2**28), "float32", sharding=jax.NamedSharding(wb.make_mesh("x=8"), jax.P("x"))
    )
    assert arrays._saving_context([state]).array.saving.enable_pinned_host_transfer is is_pinned
