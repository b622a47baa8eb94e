"""SOAP, Shampoo and MuonClip: against NumPy in float64, and as runs that move between counts of devices."""

import dataclasses
import runpy
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import ROOT, assert_same_losses, assert_same_state, needs_gpu_compiler, one_by_default
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from scipy.linalg import fractional_matrix_power

import workbench as wb

STEPS = 7


def example(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [str(ROOT / "notebooks"), *sys.path])
        return runpy.run_path(str(ROOT / "notebooks" / f"{name}.py"))


def soap_in_numpy(grads, b1=0.95, b2=0.95, every=3):
    mu = nu = left = right = 0
    u, v = (np.eye(side) for side in grads[0].shape)
    for step, grad in enumerate(grads, 1):
        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * (u.T @ grad @ v) ** 2
        yield u @ ((u.T @ mu @ v) / (1 - b1**step) / (np.sqrt(nu / (1 - b2**step)) + 1e-8)) @ v.T
        left, right = b2 * left + (1 - b2) * grad @ grad.T, b2 * right + (1 - b2) * grad.T @ grad
        if step % every == 0:
            ridged = [s + 1e-4 * np.linalg.eigvalsh(s).mean() * np.eye(len(s)) for s in (left, right)]
            new_u, new_v = (np.linalg.qr(s @ basis)[0] for s, basis in zip(ridged, (u, v)))
            nu = np.einsum("ai,ab,bj->ij", (u.T @ new_u) ** 2, nu, (v.T @ new_v) ** 2)
            u, v = new_u, new_v


def shampoo_in_numpy(grads, b1=0.9, b2=0.99, every=3):
    mu = nu = left = right = 0
    for step, grad in enumerate(grads, 1):
        mu, nu = b1 * mu + (1 - b1) * grad, b2 * nu + (1 - b2) * grad**2
        left, right = b2 * left + (1 - b2) * grad @ grad.T, b2 * right + (1 - b2) * grad.T @ grad
        if step % every == 1:
            ridged = [s + 1e-4 * np.linalg.norm(s, 2) * np.eye(len(s)) for s in (left, right)]
            before, after = (fractional_matrix_power(s, -0.25).real for s in ridged)
        adam = mu / (1 - b1**step) / (np.sqrt(nu / (1 - b2**step)) + 1e-8)
        yield before @ mu @ after * np.linalg.norm(adam) / np.linalg.norm(before @ mu @ after)


@pytest.mark.parametrize("name, oracle", [("soap", soap_in_numpy), ("shampoo", shampoo_in_numpy)])
def test_updates_are_those_of_numpy(name, oracle):
    sharding = NamedSharding(wb.make_mesh("x=2"), P(None, "x"))
    grads = np.random.default_rng(0).standard_normal((STEPS, 3, 6, 10))
    tx = wb.per_matrix(example(name)[f"scale_by_{name}"](every=3), wb.MatrixAxes(1, 2))
    placed = [jax.device_put(grad.astype("float32"), sharding) for grad in grads]
    state = tx.init(placed[0])
    for grad, *expected in zip(placed, *(oracle(grads[:, matrix]) for matrix in range(3)), strict=True):
        update, state = tx.update(grad, state)
        np.testing.assert_allclose(update, expected, atol=2e-3)


def test_muon_clip_brings_each_heads_largest_logit_down_to_the_threshold():
    clip, rng = example("muon_clip"), np.random.default_rng(0)
    config = wb.load_config("tiny", {"model.layers": 1}).model
    with nnx.use_eager_sharding(False):
        model = clip["GPT"](config, nnx.Rngs(0))
    tokens = rng.integers(0, 256, (3, 32))
    scored = jnp.arange(3)[:, None] < jnp.full((3, 32), 2)  # the last row is padding
    batch = dataclasses.replace(wb.Batch.of(tokens), scored=scored)

    def largest_in_numpy(qkv):
        x = np.float64(model.words[...])[tokens[:2]] + np.float64(model.places[...])
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        query, key, _ = np.moveaxis((x @ np.float64(qkv[0])).reshape(2, 32, 6, 3, 8), 3, 0)
        return np.where(np.tri(32), np.einsum("rqhk,rthk->rhqt", query, key) / 8**0.5, -np.inf).max((0, 2, 3))

    model.features(batch)
    params, before = {"qkv": model.qkv[...]}, largest_in_numpy(model.qkv[...])
    np.testing.assert_allclose(model.largest_logits[0], before, rtol=1e-4)
    threshold, sown = np.median(before), {"largest_logits": model.largest_logits[...]}
    updates, _ = clip["clip_heads"](threshold).update({"qkv": 0 * params["qkv"]}, (), params, intermediates=sown)
    after = largest_in_numpy(params["qkv"] + updates["qkv"])
    np.testing.assert_allclose(after, np.minimum(before, threshold), rtol=1e-4)
    assert not np.asarray(updates["qkv"]).reshape(48, 6, 3, 8)[:, :, 2].any(), "the values stay as they are"


SETTINGS = {
    "soap": {"optimizer.options.every": 2},
    "shampoo": {"optimizer.options.every": 2},
    "muon_clip": {"optimizer.options.threshold": 0.05, "model.factory": "muon_clip.py:GPT", "train.microbatches": 2},
}


def create(folder, name, **more):
    settings = {"optimizer.factory": f"{name}.py:build", "train.steps": 12, "checkpoint.every": 4}
    return wb.Run.create(folder, wb.load_config("tiny", settings | SETTINGS[name] | more))


@pytest.mark.thorough
@pytest.mark.parametrize("name", one_by_default(*SETTINGS))
def test_the_losses_are_the_same_on_1_3_and_8_devices(name, tmp_path):
    whole, moved = create(tmp_path / "whole", name), create(tmp_path / "moved", name)
    whole.train(devices=1, progress=False)
    for until, devices in [(4, 8), (8, 3), (12, 1)]:
        moved.train(until, devices, progress=False)
    assert_same_losses(moved, whole)
    assert whole.metrics().loss.iloc[-1] < whole.metrics().loss.iloc[0] - 0.5


@pytest.mark.thorough
def test_a_checkpoint_has_each_matrixs_state_by_name_and_a_run_resizes_in_memory(tmp_path):
    whole, live = create(tmp_path / "whole", "soap"), create(tmp_path / "live", "soap")
    whole.train(devices=1, progress=False)
    checkpoint = wb.restore_checkpoint(whole.directory / "checkpoints/12", wb.make_mesh("x=1"))
    stored = checkpoint["opt_state"]["inner_states"]["matrix"]
    assert stored["inner_state"]["0"]["layers/up"]["right"].shape == (2, 96, 96)
    restored = whole.restore(devices=3).opt_state.inner_states["matrix"].inner_state[0].by_name()
    assert_same_state(restored["layers/up"].right, stored["inner_state"]["0"]["layers/up"]["right"])
    assert whole.plan().state_bytes.sum() >= 2 * 3 * 2 * 4 * 96**2
    try:
        live.start(until=5, devices=2)
        live.wait()
        live.resume(mesh="fsdp=2,tensor=2", devices=4)
        live.wait()
    finally:
        live.stop()
    assert_same_losses(live, whole)
    assert list(live.events().event).count("compiled") == 1, "the same worker went on"


@pytest.mark.thorough
@needs_gpu_compiler
def test_soaps_state_for_llama_8b_is_under_6_gib_on_each_of_64_gpus():
    config = wb.load_config("llama-8b", {"optimizer.factory": "soap.py:build"})
    _, state, _ = wb.train_step(config, wb.make_mesh("fsdp=64", hardware="h100"))
    assert 4 * 2**30 < wb.layout(state).bytes_per_device < 6 * 2**30
