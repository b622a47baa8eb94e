"""Models in and out, against transformers itself."""

import numpy as np
import pytest
from helpers import uninterrupted
from test_pretrained import create, edit_config, edit_tensors, tuning

import workbench as wb
from workbench.lm.data.text.tokenizer_files import write_simple_tokenizer
from workbench.lm.language_model import LanguageModel

TOKENS = np.random.default_rng(0).integers(256, size=(2, 24))
SIZES = {"vocab_size": 272, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 32}
LONGROPE = {"type": "longrope", "short_factor": [1.5] * 8, "long_factor": [*range(2, 10)], ORIGINAL: 16}
YARN = {"rope_type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False, "beta_fast": 8}
TIED = {"tie_word_embeddings": True}
# The family, what it is built with, and how its config.json is then rewritten. `...` removes a key.
CASES = {
    "llama3 with biases": ("llama", {"attention_bias": True, "mlp_bias": True}, {"rope_scaling": LLAMA3}),
    "old spellings, and a tied head that differs": (
        "llama",
        {},
        {"architectures": ["LLaMAForCausalLM"], "rope_parameters": ..., "rms_norm_eps": ..., "rope_theta": 500}
        | {"rope_scaling": {"type": "linear", "factor": 2.0}}
        | TIED,
    ),
    "qwen2 whose window is off": (
        "qwen2",
        TIED,
        {"sliding_window": 4, "max_window_layers": 0, "layer_types": ..., "max_position_embeddings": 8}
        | {"rope_scaling": {"type": "dynamic", "factor": 3.0}},
    ),
    "qwen2 with a late window": (
        "qwen2",
        {},
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "layer_types": ...}
        | {"rope_scaling": {"type": "yarn", "factor": 4.0, ORIGINAL: 64}},
    ),
    "qwen3 with its own head size": ("qwen3", {"head_dim": 128}, {"head_dim": ..., "rope_parameters": YARN}),
    "mistral": ("mistral", {"sliding_window": 7}, {"rope_scaling": LONGROPE}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 7}, {"rope_parameters": ...}),
    "qwen3 with experts": ("qwen3_moe", {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}, {}),
    "mistral by layer": ("mistral", {"sliding_window": 3}, {"layer_types": ["sliding_attention", "full_attention"]}),
}

pytestmark = [pytest.mark.system, pytest.mark.transformers]


@pytest.fixture
def their_logits(ask, tmp_path):
    def compute(folder):
        assert ask("logits", folder, TOKENS.tolist(), tmp_path / "logits.npy") == []
        return np.load(tmp_path / "logits.npy")

    return compute


def our_logits(run, mesh, step=0):
    placed = wb.make_mesh(mesh, explicit=False)
    return np.asarray(LanguageModel(run.config, placed).logits(run.restore(step, mesh=placed), TOKENS))


@pytest.mark.parametrize("case", CASES)
def test_random_models_have_the_same_logits_in_and_out(case, ask, their_logits, tmp_path):
    family, settings, rewritten = CASES[case]
    folder = tmp_path / "model"
    ask("save_random", folder, family, SIZES | settings)
    edit_config(folder, rewritten)
    write_simple_tokenizer(folder, None)
    expected = their_logits(folder)
    run = create(tmp_path, folder)
    np.testing.assert_allclose(our_logits(run, "fsdp=2,tensor=2"), expected, atol=2e-4)
    np.testing.assert_allclose(their_logits(run.export(tmp_path / "out", step=0)), expected, atol=2e-4)


def test_a_published_model_has_the_same_logits_in_and_out(their_logits, tmp_path):
    run = create(tmp_path, "HuggingFaceTB/SmolLM2-135M")
    assert len(run.config.model.revision) == 40
    published = their_logits(run.config.model.pretrained)
    for mesh in ("fsdp=1", "fsdp=2,tensor=2", "fsdp=2,tensor=3"):
        np.testing.assert_allclose(our_logits(run, mesh), published, atol=1e-3)
    np.testing.assert_allclose(their_logits(run.export(tmp_path / "smol", step=0)), published, atol=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"data__tokenizer": "characters", "model__heads": 5, "model__kv_heads": 1, "model__head_dim": 8},
        {"model__qkv_bias": True, "model__sliding_window": 4, "model__sliding_layers": (0,)},
        {"model__qkv_bias": True, "data__tokenizer": "characters"},
        {"model__qk_norm": True, "model__qkv_bias": True, "model__out_bias": True},
        {"model__experts": 4, "model__expert_width": 32},
        {"model__experts": 4, "model__qk_norm": True},
    ],
)
def test_a_model_trained_from_scratch_generates_the_same_text(settings, ask, tmp_path):
    run = uninterrupted(**settings, **({"train__steps": 12} if settings else {}))
    folder = run.export(tmp_path / "out")
    prompt = "def f(x) :\n " if "data__tokenizer" in settings else "é , x\n\tdef "
    assert ask("generate", folder, prompt, 12) == run.sample(prompt, 12, temperature=0)


def test_a_trained_export_and_its_base_model_have_the_same_logits(their_logits, tmp_path):
    folder = uninterrupted().export(tmp_path / "out")
    expected = our_logits(uninterrupted(), "fsdp=1", step=60)
    np.testing.assert_allclose(their_logits(folder), expected, atol=1e-3)
    edit_config(folder, TIED)
    edit_tensors(folder, lambda old: {k.removeprefix("model."): v for k, v in old.items() if k != "lm_head.weight"})
    np.testing.assert_allclose(our_logits(create(tmp_path, folder), "fsdp=1"), their_logits(folder), atol=1e-3)


def test_a_pretrained_model_with_experts_is_balanced_as_transformers_does_it(ask, tmp_path):
    folder = tmp_path / "model"
    ask("save_random", folder, "mixtral", SIZES | {"num_local_experts": 4, "router_aux_loss_coef": 0.02})
    write_simple_tokenizer(folder, None)
    run = wb.Run.create(tmp_path / "run", tuning(tmp_path, folder).override({"train.microbatches": 2}))
    assert (run.config.model.balance, run.config.model.balance_rows) == (0.02, 4)
    run.train(until=1, mesh="stage=2,fsdp=3", progress=False)
    halves = [ask("balance_loss", folder, rows.tolist()) for rows in np.split(run.batch(1).tokens[:, :-1], 2)]
    assert run.metrics().balance_loss[0] == pytest.approx(np.mean(halves), abs=1e-5)
