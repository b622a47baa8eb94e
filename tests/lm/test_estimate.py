import dataclasses

import jax
import optax
import pytest
from helpers import cli, uninterrupted

import workbench as wb
from workbench.devices import runtime
from workbench.devices.hardware import CHIPS
from workbench.lm.estimate.device_share import DeviceShare, Shapes
from workbench.lm.language_model import LanguageModel
from workbench.lm.limits import check_model
from workbench.lm.optimizer import dimension_numbers

WIDE = {"layers": 4, "width": 512, "heads": 8, "kv_heads": 4, "mlp_width": 1536, "vocab_size": 4096, "context": 128}


@pytest.mark.parametrize("mesh", ["fsdp=8", "fsdp=2,tensor=3", "data=5"])
def test_state_bytes_equal_the_real_arrays(mesh):
    state, memory = uninterrupted().restore(mesh=mesh), wb.estimate("tiny", mesh).memory
    held = [sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(tree)) for tree in (state.params, state)]
    assert held == [memory["parameters"], memory["parameters"] + memory["optimizer state"]]


@pytest.mark.parametrize("mesh", ["fsdp=8", "data=2,fsdp=2,tensor=2"])
@pytest.mark.thorough
def test_traffic_and_memory_are_near_the_compiled_steps(mesh):
    config = wb.load_config("tiny", {"model": WIDE, "train.batch_size": 32})
    predicted, found = wb.estimate(config, mesh, "cpu"), wb.audit(*wb.train_step(config, mesh))
    assert sum(predicted.traffic.values()) == pytest.approx(found.bytes, rel=0.15)
    assert predicted.peak_bytes == pytest.approx(found.peak_bytes, rel=0.15)


@pytest.mark.parametrize(
    "name, parameters",
    [
        ("llama-8b", 8_030_261_248),
        ("llama-70b", 70_553_706_496),
        ("llama-405b", 405_853_388_800),
        ("qwen3-30b-a3b", 30_532_122_624),
    ],
)
def test_bundled_configs_have_the_published_parameter_counts(name, parameters):
    assert wb.estimate(name, "data=1").memory["parameters"] == 4 * parameters


def test_ranking_70b_on_256_chips():
    ranked = wb.rank_meshes("llama-70b", 256, "h100").set_index("mesh")
    assert (
        sum("context" not in mesh and "stage" not in mesh for mesh in ranked.index) == 45
        and "fsdp=32,context=8" in ranked.index
    )
    assert ranked.fits.iloc[0] and not ranked.fits["data=256"]
    floor = 6 * 70e9 * 1024 * 4096 / (256 * 9.9e14)
    assert floor < ranked.predicted_seconds.iloc[0] < 2 * floor * (8 / 6 if ranked.remat.iloc[0] else 1)
    assert "tensor" not in ranked.index[0], "with collectives inside each layer, the weights' would not hide"


def llama(length, rows, **more):
    sizes = {"model.context": length, "train.batch_size": rows, "train.microbatches": 1}
    return wb.load_config("llama-8b", sizes | more)


def test_a_ranked_mesh_has_the_best_of_all_microbatches_and_remat():
    ranked = wb.rank_meshes(llama(8192, 48), 8).set_index("mesh").loc["fsdp=8"]
    tried = {
        (count, remat): wb.estimate(llama(8192, 48, **{"train.microbatches": count, "model.remat": remat}), "fsdp=8")
        for count in range(1, 7)
        for remat in (False, True)
    }
    fastest = min(each.step_seconds for each in tried.values() if each.peak_bytes < 0.75 * 80e9)
    assert tried[3, False].fits and (ranked.microbatches, ranked.remat) == (6, False), "with room to spare"
    assert ranked.predicted_seconds == tried[6, False].step_seconds == fastest


def test_one_long_row_is_ranked_on_to_the_context_axis():
    best = wb.rank_meshes(llama(262_144, 1, **{"train.microbatches": 4}), 8).iloc[0]
    assert best.fits and best.remat and "context=" in best.mesh
    assert not any("context" in mesh for mesh in wb.rank_meshes(llama(4097, 8), 2).mesh)
    with pytest.raises(wb.WorkbenchError, match="does not divide model.context"):
        wb.estimate(llama(4097, 8), "context=2")


def test_a_ranking_says_why_each_mesh_loses_and_which_kernels_it_lacks():
    ranked = wb.rank_meshes(llama(4096, 64), 8).set_index("mesh")
    assert "fastest" in ranked.why.iloc[0] and "activation traffic" in ranked.why["tensor=8"]
    assert ranked.why["data=8"].startswith("It needs") and not any(ranked.notes[["fsdp=8", "stage=8"]])
    by_remat = wb.rank_meshes("llama-8b", 8).groupby("remat").why.agg(lambda why: why.str.contains("remat").any())
    assert dict(by_remat) == {False: False, True: True}
    notes = wb.rank_meshes(llama(50_001, 8), 8).notes[0]
    assert "50,001 is no multiple of 128" in notes and "context axis was not tried" in notes
    experts = wb.rank_meshes("qwen3-30b-a3b", 16).set_index("mesh")
    assert "no grouped kernel" in experts.notes["expert=4,tensor=4"] and not experts.notes["fsdp=2,expert=8"]


def test_a_pipelines_bubble_is_its_share_of_the_layers_time():
    """With 4 stages of 8 layers and 4 microbatches, 3 of 35 ticks are idle."""
    seconds = wb.estimate(llama(4096, 4, **{"model.vocab_size": 128, "optimizer.name": "adamw"}), "stage=4").seconds
    busy = seconds["compute"] + seconds["memory bandwidth"] + seconds["small kernels"]
    assert seconds["pipeline bubble"] / busy == pytest.approx(3 / 32, rel=0.1)


def test_small_messages_and_small_products_cost_more_for_their_size():
    def estimate(microbatches):
        return wb.estimate(llama(512, 16, **{"train.microbatches": microbatches}), "tensor=16").seconds

    whole, cut = estimate(1), estimate(16)
    assert cut["compute"] == pytest.approx(whole["compute"])
    assert (
        cut["small kernels"] > 5 * whole["small kernels"]
        and cut["activation traffic"] > 2 * whole["activation traffic"]
    )


def test_only_the_axes_that_the_rules_use_are_ranked():
    config = wb.load_config("tiny", {"placement.rules": [["batch", "data"]]})
    assert set(wb.rank_meshes(config, 2).mesh) == {"data=2", "context=2", "stage=2"}
    with pytest.raises(wb.WorkbenchError, match="placement.rules fill no mesh"):
        wb.rank_meshes(wb.load_config("tiny", {"placement.rules": [["context", "time"]]}), 2)


def test_speed_is_near_the_published_h100_run():
    """torchtitan's Llama 3.1 8B on 8 H100s, with 2 rows of 8,192 tokens each and activation checkpointing."""
    predicted = wb.estimate(llama(8192, 16, **{"optimizer.name": "adamw"}), "fsdp=8")
    assert predicted.tokens_per_second == pytest.approx(6667, rel=0.3)


@pytest.mark.parametrize("window, seen", [(None, 32_768 / 2), (4096, 4096 * (1 - 4096 / 32_768 / 2))])
def test_attention_is_charged_for_the_keys_that_a_token_sees(window, seen):
    config = llama(32_768, 1, **{"model.sliding_window": window})
    chips = (dataclasses.replace(CHIPS["h100"], attention_efficiency=share) for share in (0.5, 1))
    halved, at_peak = (wb.estimate(config, "data=1", chip).seconds["compute"] for chip in chips)
    flops = 9 * 2 * 32 * 4096 * 32_768 * seen  # two products forward, twice with remat, and five backward
    assert halved - at_peak == pytest.approx(flops / 9.9e14, rel=0.04)


def test_only_plain_attention_and_whole_logits_are_held_whole():
    usual, plain, whole = (
        wb.estimate(llama(32_768, 8, **more), "fsdp=8").memory["activations"]
        for more in ({}, {"model.attention": "plain"}, {"train.whole_logits": True})
    )
    assert plain > 4 * 32 * 32_768**2 and whole > 4 * 32_768 * 128_256 > usual


@pytest.mark.parametrize("mesh", ["fsdp=2,context=4", "data=2,context=2,tensor=2"])
def test_muon_is_charged_what_the_steps_own_plan_sends(mesh):
    config = wb.load_config("tiny", {"model": WIDE})
    model = LanguageModel(config, wb.make_mesh(mesh))
    tx = wb.sharded_muon(1.0, muon_weight_dimension_numbers=dimension_numbers(model.abstract))
    plan = tx.plan(model.state.params)
    cost = DeviceShare(Shapes(model), dict(model.mesh.shape), "cpu").muon
    assert (sum(size for _, size in cost.traffic), cost.flops) == (plan.bytes, plan.flops.max())
    assert {frozenset(axes) for axes, _ in cost.traffic} == {frozenset(axes) for axes, _ in plan.traffic()}


def test_a_long_row_that_fits_is_not_refused(monkeypatch):
    """The scores of this row would take 4 GiB a head, and its logits 4 GiB."""
    monkeypatch.setattr(runtime, "memory_per_device", lambda devices: 2**30)
    long_row = {"model.context": 32_768, "model.vocab_size": 32_768, "train.batch_size": 1}
    mesh = wb.make_mesh("data=1", 1, explicit=False)
    check_model(LanguageModel(wb.load_config("tiny", long_row), mesh), [])
    with pytest.raises(wb.WorkbenchError, match="is predicted to need"):
        plain = wb.load_config("tiny", long_row | {"model.attention": "plain"})
        check_model(LanguageModel(plain, mesh), [])


def test_your_own_figures():
    figures = {"flops": 1e15, "memory": 1e11, "memory_bandwidth": 3e12}
    slow, fast = (wb.estimate("llama-8b", "fsdp=64", figures | {"link_bandwidth": link}) for link in (1e9, 1e12))
    assert (slow.bound, fast.bound) == ("weight traffic", "compute") and repr(slow).startswith("Prediction")
    for hardware, message in [
        ("h10", "Did you mean 'h100'"),
        (figures, "link_bandwidth"),
        (figures | {"link_bandwidth": 1e9, "product_efficiency": 70}, "product_efficiency is a share"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.estimate("tiny", "fsdp=2", hardware)


def test_a_config_that_cannot_fit_is_refused(tmp_path):
    assert "is predicted to need" in cli("train", "llama-70b", tmp_path, check=False).stderr


@pytest.mark.parametrize("hardware, slowdown", [("v5p", 1), ("h100", 2)])
def test_float32_products_are_one_bfloat16_pass_on_a_tpu_and_tf32_on_a_gpu(hardware, slowdown):
    narrow, wide = (
        wb.estimate(llama(4096, 64, **{"model.dtype": dtype, "model.attention": "blockwise"}), "fsdp=64", hardware)
        for dtype in ("bfloat16", "float32")
    )
    assert wide.seconds["compute"] == pytest.approx(slowdown * narrow.seconds["compute"])


@pytest.mark.parametrize("chips", [2, 4, 8])
def test_an_mi300x_has_one_link_to_each_peer(chips):
    without_latency = dataclasses.replace(CHIPS["mi300x"].at_peak(), latency=0)
    predicted = wb.estimate(wb.load_config("llama-8b", {"optimizer.name": "adamw"}), {"fsdp": chips}, without_latency)
    rate = predicted.traffic["fsdp"] / predicted.seconds["weight traffic"]
    assert rate == pytest.approx((chips - 1) * 6.4e10)


def needs_its_mesh(config, schedule, matrix_axes, shardings):
    assert dict(jax.tree.leaves(shardings)[0].mesh.shape) == {"fsdp": 16}
    return optax.sgd(schedule, momentum=0.9)


def test_an_optimizer_of_the_users_gets_the_real_mesh_and_its_time_is_named_as_missing():
    estimate = wb.estimate(wb.load_config("tiny", {"optimizer.factory": f"{__name__}:needs_its_mesh"}), "fsdp=16")
    assert estimate.memory["optimizer state"] == pytest.approx(estimate.memory["parameters"], abs=32)
    assert "Its time, traffic and temporary memory are missing" in repr(estimate)


def test_a_mesh_whose_axis_splits_nothing_never_ranks_first():
    ranking = wb.rank_meshes("tiny", 2048).set_index("mesh")
    assert "The axis tensor splits nothing" in ranking.why["tensor=2048"]
    assert "vocab is not split" not in ranking.notes.iloc[0]
