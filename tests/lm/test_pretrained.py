"""Model folders as people have them. test_transformers.py compares the logits."""

import json
import shutil

import corpus_files
import huggingface_hub.constants
import jax
import numpy as np
import pytest
from helpers import assert_same_losses, assert_same_state, cli, uninterrupted
from safetensors.numpy import load_file, save_file

import workbench as wb
from workbench.lm.model.abstract import AbstractModel
from workbench.runs.creation import create_or_adopt

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def tuning(folder, pretrained):
    (folder / "text.txt").write_text("Some text to tune on, café. " * 200, "utf-8")
    return wb.load_config("tiny", {"model.pretrained": str(pretrained), "data.path": folder / "text.txt"})


def create(folder, pretrained):
    config = tuning(folder, pretrained)
    return wb.Run.create(folder / f"run-{len(list(folder.iterdir()))}", config)


def edit_config(folder, changes):
    """A value of `...` removes its key."""
    values = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))


def edit_tensors(folder, change, name="model.safetensors"):
    save_file(change(load_file(folder / "model.safetensors")), folder / name, {"format": "pt"})


def doubled(tensors):
    return {key: 2 * value for key, value in tensors.items()}


def first_params(run):
    return run.restore(0, devices=1).params


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return uninterrupted().export(tmp_path_factory.mktemp("original"))


@pytest.fixture
def exported(original, tmp_path):
    return shutil.copytree(original, tmp_path / "exported")


@pytest.mark.thorough
def test_split_files_load_onto_any_mesh_and_train(tmp_path, exported):
    tensors = list(load_file(exported / "model.safetensors").items())
    (exported / "model.safetensors").unlink()
    for part in range(2):
        save_file(dict(tensors[part::2]), exported / f"model-0000{part + 1}-of-00002.safetensors")
    extras = ["chat_template.jinja", "additional_chat_templates/tools.jinja", "tokenizer.model", "merges.txt"]
    (exported / "additional_chat_templates").mkdir()
    for name in extras:
        (exported / name).write_text(name)
    run, original = create(tmp_path, exported), uninterrupted().restore().params
    for mesh in ("fsdp=4,tensor=2", "fsdp=2,tensor=3"):
        assert_same_state(run.restore(0, mesh=mesh).params, original)
    sized = wb.load_config("small", {"model.pretrained": str(exported)})
    assert wb.estimate(sized, "data=1").memory["parameters"] == wb.estimate("tiny", "data=1").memory["parameters"]
    assert run.sample("def ", 20, step=0) == uninterrupted().sample("def ", 20)
    run.train(until=3, devices=1)
    again = create(tmp_path, run.export(tmp_path / "tuned"))
    assert [(tmp_path / "tuned" / name).read_text() for name in extras] == extras
    jax.tree.map(np.testing.assert_array_equal, again.restore(0, devices=1).params, run.restore().params)


@pytest.mark.thorough
def test_two_processes_each_load_their_shards(tmp_path, exported):
    alone, shared = create(tmp_path, exported), create(tmp_path, exported)
    alone.train(until=3, devices=1, progress=False)
    cli("resume", shared.directory, "--mesh", "fsdp=2,tensor=2", "--processes", 2, "--until", 3)
    assert (shared.status.step, shared.status.processes) == (3, 2)
    assert_same_losses(shared, alone)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"model_type": "gemma"}, "model_type='gemma'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures=.*Classification"),
        ({"attention_bias": True}, "lack model.layers.0.self_attn.k_proj.bias"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"is_causal": False}, "is_causal=False"),
        ({"sliding_window": 8}, "sliding_window=8"),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ({"rope_scaling": {"rope_type": "proportional"}}, "rope_type='proportional'"),
        ({"rope_scaling": {"type": "linear"}}, "lacks 'factor'"),
        ({"rope_scaling": "linear"}, "config.json has a value of the wrong kind"),
        ({"transformers_weights": "other.safetensors"}, "has no other.safetensors"),
        ({"intermediate_size": 50}, r"down_proj.weight is F32\[48, 96\], but config.json implies floats \[48, 50\]"),
        ({"num_hidden_layers": 1}, "model.layers.1.* has no place for"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name_at_create(tmp_path, exported, change, message):
    edit_config(exported, change)
    with pytest.raises(wb.WorkbenchError, match=message):
        create(tmp_path, exported)


def test_the_index_decides_between_shards(tmp_path, exported):
    edit_tensors(exported, dict, "model-00001-of-00001.safetensors")
    edit_tensors(exported, doubled, "model-00002-of-00002.safetensors")
    keys = load_file(exported / "model.safetensors")
    (exported / "model.safetensors").rename(exported / "pytorch_model.bin")
    with pytest.raises(wb.WorkbenchError, match="no model.safetensors.index.json decides"):
        create(tmp_path, exported)
    index = exported / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(keys, "model-00001-of-00001.safetensors")}))
    assert_same_state(first_params(create(tmp_path, exported)), uninterrupted().restore().params)
    (exported / "model-00001-of-00001.safetensors").unlink()
    with pytest.raises(wb.WorkbenchError, match="00001.safetensors is missing"):
        create(tmp_path, exported)
    index.unlink()
    (exported / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(wb.WorkbenchError, match="pytorch_model.bin"):
        create(tmp_path, exported)


def test_two_sets_of_weights_are_refused_but_a_run_keeps_those_that_it_has(tmp_path, exported):
    run = create(tmp_path, exported)
    shard = "model-00001-of-00001.safetensors"
    edit_tensors(exported, dict, shard)
    edit_tensors(exported, doubled)
    weight_map = dict.fromkeys(load_file(exported / shard), shard)
    (exported / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(wb.WorkbenchError, match="has two sets of weights"):
        wb.Run.create(tmp_path / "another", tuning(tmp_path, exported))
    params = first_params(run)
    assert_same_state(params, uninterrupted().restore().params)


def test_a_tied_table_may_be_stored_twice_or_as_the_head(tmp_path, exported):
    edit_config(exported, {"tie_word_embeddings": True})
    assert not create(tmp_path, exported).config.model.tie_embeddings
    edit_tensors(exported, lambda old: old | {EMBEDDING: old[HEAD].copy()})
    assert create(tmp_path, exported).config.model.tie_embeddings
    edit_tensors(exported, lambda old: {key: value for key, value in old.items() if key != EMBEDDING})
    table = first_params(create(tmp_path, exported))["embedding"]
    np.testing.assert_array_equal(table, uninterrupted().restore().params["head"])


def test_a_hub_model_stays_at_the_revision_of_create(tmp_path, exported, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "cache" / "models--some--model"
    (repository / "refs").mkdir(parents=True)

    def publish(commit):
        shutil.copytree(exported, repository / "snapshots" / commit)
        (repository / "refs" / "main").write_text(commit)

    publish("a" * 40)
    run = create(tmp_path, "some/model")
    edit_tensors(exported, doubled)
    edit_config(exported, {"rope_theta": 77})
    publish("b" * 40)
    config = tuning(tmp_path, "some/model")
    create_or_adopt(run.directory, config)
    assert_same_state(first_params(run.fork(tmp_path / "fork", step=0)), uninterrupted().restore().params)
    assert create(tmp_path, "some/model").config.model.revision == "b" * 40
    with pytest.raises(wb.WorkbenchError, match="different experiment.*model.revision"):
        create_or_adopt(run.directory, config.override({"model.revision": "main"}))


def test_an_export_with_the_runs_own_tokenizer_reads_documents_as_the_run_did(tmp_path):
    documents = corpus_files.write(tmp_path / "a.jsonl", corpus_files.json_lines(corpus_files.texts(20)))
    tokenizer = corpus_files.write_tokenizer(tmp_path / "tokenizer", tokenizer_config={"eos_token": "<stop>"})
    run = corpus_files.create(tmp_path / "run", documents, tokenizer=str(tokenizer))
    out = run.export(tmp_path / "out", step=0)
    again = corpus_files.create(tmp_path / "again", documents, {"model.pretrained": str(out)})
    assert corpus_files.tokens_of(again) == corpus_files.tokens_of(run)
    assert json.loads((out / "config.json").read_text())["eos_token_id"] == corpus_files.EOS


def test_a_folder_that_changes_after_create_is_refused(tmp_path, exported):
    run = create(tmp_path, exported)
    create_or_adopt(run.directory, tuning(tmp_path, exported))
    edit_tensors(exported, doubled)
    with pytest.raises(wb.WorkbenchError, match="changed since the run was created"):
        first_params(run)


def test_biases_and_norms_go_to_adam_are_estimated_and_may_have_no_class_to_export_to(tmp_path):
    config = wb.load_config("tiny", {f"model.{key}": True for key in ("qkv_bias", "out_bias", "mlp_bias", "qk_norm")})
    m = config.model
    added = AbstractModel(m).adam_reasons.keys() - AbstractModel(wb.load_config("tiny").model).adam_reasons.keys()
    assert len(added) == 9
    per_layer = (m.heads + 2 * m.key_heads + 2) * m.head_width + 2 * m.width + 2 * m.mlp_width
    with_them, without = (wb.estimate(each, "data=1").memory["parameters"] for each in (config, "tiny"))
    assert with_them - without == 4 * m.layers * per_layer
    with pytest.raises(wb.WorkbenchError, match="model.mlp_bias, model.qk_norm"):
        wb.Run.create(tmp_path / "run", config).export(tmp_path / "out", step=0)
