import functools

import jax
import numpy as np
import pytest
from helpers import assert_same_losses, assert_same_state, uninterrupted

import workbench as wb
from workbench.lm.language_model import LanguageModel
from workbench.runs.schedule import make_schedule
from workbench.sharding.mesh_sizes import all_sizes, format_sizes


def program(mesh, **overrides):
    config = wb.load_config("tiny", {key.replace("__", "."): value for key, value in overrides.items()})
    return LanguageModel(config, wb.make_mesh(mesh, explicit=False))


def reference_logits(config, params, tokens):
    """The decoder in NumPy float64, one head at a time."""
    p = jax.tree.map(lambda x: np.asarray(x, np.float64), params)
    half, length = config.head_width // 2, len(tokens)
    turn = np.exp(1j * np.outer(np.arange(length), config.rope_theta ** (-np.arange(half) / half)))

    def norm(x, scale):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config.norm_eps) * scale

    x = p["embedding"][tokens]
    for layer in range(config.layers):
        w = {name: stack[layer] for name, stack in p["layers"].items()}
        h = norm(x, w["attention_norm"])
        for head in range(config.heads):
            shared = head // (config.heads // config.key_heads)
            q, k = ((y[:, :half] + 1j * y[:, half:]) * turn for y in (h @ w["query"][:, head], h @ w["key"][:, shared]))
            weights = np.tril(np.exp((q @ k.conj().T).real / np.sqrt(config.head_width)))
            x = x + weights / weights.sum(-1, keepdims=True) @ h @ w["value"][:, shared] @ w["out"][head]
        h = norm(x, w["mlp_norm"])
        x = x + (h @ w["gate"] / (1 + np.exp(-h @ w["gate"])) * (h @ w["up"])) @ w["down"]
    return norm(x, p["final_norm"]) @ p.get("head", p["embedding"]).T


@pytest.mark.parametrize(
    "options, tolerance",
    [({}, 1e-4), ({"model__tie_embeddings": True, "model__unroll": True}, 1e-4), ({"model__dtype": "bfloat16"}, 0.1)],
)
def test_logits_match_numpy(options, tolerance):
    placed = program("fsdp=2,tensor=2", **options)
    state, tokens = placed.init(), np.random.default_rng(0).integers(256, size=(2, 20))
    expected = [reference_logits(placed.config.model, state.params, row) for row in tokens]
    np.testing.assert_allclose(placed.logits(state, tokens), expected, atol=tolerance)


def test_initial_state_is_the_same_on_any_mesh():
    single, *others = (program(mesh).init() for mesh in ("fsdp=1", "fsdp=8", "fsdp=2,tensor=4"))
    for other in others:
        assert_same_state(other, single)
    assert not np.array_equal(program("fsdp=1", seed=1).init().params["head"], single.params["head"])


def test_moments_are_sharded_like_their_parameters_and_only_hidden_matrices_get_muon():
    placed = program("fsdp=4,tensor=2")
    shardings = {leaf.name: leaf.notation for leaf in wb.layout(placed.state).leaves}
    assert {text for name, text in shardings.items() if name.endswith("/up")} == {"f32[2, 48@fsdp, 96@tensor]"}
    assert {text for name, text in shardings.items() if name.endswith("head")} == {"f32[256@tensor, 48@fsdp]"}
    adam = {name for name, _ in placed.optimizer.plan(placed.state.params).adam}
    assert adam == {"embedding", "head", "final_norm", "layers/attention_norm", "layers/mlp_norm"}


def test_unequal_microbatches_with_remat_give_the_gradient_of_one_batch():
    rows = np.random.default_rng(0).integers(256, size=(8, 33), dtype=np.int32)
    rows[0, 5:] = rows[6, 20:] = -1
    results = []
    for placed in (program("fsdp=1"), program("fsdp=2,tensor=2", train__microbatches=3, model__remat=True)):
        batch = placed.rows.place(lambda numbers: np.where(numbers[..., None] < 0, -1, rows[numbers]))
        loss, grads, *_ = jax.jit(placed.gradients)(state := placed.init(), batch)
        results.append((loss, grads))
    assert all(
        jax.tree.leaves(jax.tree.map(lambda g, p: g.sharding.is_equivalent_to(p.sharding, g.ndim), grads, state.params))
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6), *results)


@pytest.mark.parametrize(
    "name, at_three_quarters", [("linear", 0.325), ("cosine", 0.2318), ("constant", 1.0), ("wsd", 0.5327)]
)
def test_schedule(name, at_three_quarters):
    options = {"schedule": name, "learning_rate": 1.0, "warmup_steps": 4, "decay_fraction": 0.5}
    schedule = make_schedule(wb.load_config("tiny", {"optimizer": options, "train.steps": 104}))
    np.testing.assert_allclose([schedule(step) for step in (0, 3, 79)], [0.25, 1.0, at_three_quarters], atol=1e-4)


@pytest.mark.parametrize("sizes", all_sizes(["data", "fsdp", "tensor"], 6), ids=format_sizes)
@pytest.mark.thorough
def test_every_mesh_of_six_devices_gives_the_single_device_losses(tmp_path, sizes):
    run = wb.Run.create(tmp_path, "tiny")
    run.train(until=20, mesh=sizes)
    assert_same_losses(run, uninterrupted())


def test_both_optimizers_learn():
    for run in (uninterrupted(), uninterrupted(optimizer__name="adamw")):
        assert run.metrics().val_loss.iloc[-1] < 3.4 < 5 < run.metrics().loss[0]


@pytest.mark.parametrize(
    "mesh, options",
    [
        ("fsdp=8", {"train__microbatches": 4}),
        ("data=2,fsdp=2,tensor=2", {}),
        ("data=2,fsdp=3", {"model__tie_embeddings": True}),
        ("fsdp=2,data=2", {"train__batch_size": 40}),
    ],
)
@pytest.mark.thorough
def test_the_sharded_embedding_and_head_give_the_gradient_of_one_device(mesh, options):
    rows = np.random.default_rng(0).integers(256, size=(40, 33), dtype=np.int32)

    def loss_and_gradient(placed):
        batch = placed.rows.place(lambda numbers: np.where(numbers[..., None] < 0, -1, rows[numbers]))
        return jax.jit(placed.gradients)(placed.init(), batch)[:2]

    options = {"optimizer__name": "adamw", "model__context": 32} | options
    expected = loss_and_gradient(program("fsdp=1", **options))
    placed = program(mesh, **options)
    assert len(placed.rows.numbers) == 1
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6), loss_and_gradient(placed), expected
    )
