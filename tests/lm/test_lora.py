"""LoRA. test_fine_tuning_oracles.py loads its exports with PEFT."""

import shutil

import chats
import jax
import numpy as np
import pytest
from helpers import assert_same_losses, assert_same_state, uninterrupted
from test_pretrained import create, doubled, edit_tensors, tuning

import workbench as wb
from workbench.lm.language_model import LanguageModel

LORA = {"model.lora": {"rank": 4, "alpha": 8}, "train.steps": 20, "train.eval_every": 10, "checkpoint.every": 10}
TOKENS = np.random.default_rng(0).integers(256, size=(2, 24))


def logits_of(run, step):
    mesh = wb.make_mesh("data=1", explicit=False)
    return np.asarray(LanguageModel(run.config, mesh).logits(run.restore(step, mesh=mesh), TOKENS))


def create_lora(folder, pretrained, overrides=None):
    return wb.Run.create(folder / "lora", tuning(folder, pretrained).override(LORA | (overrides or {})))


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return uninterrupted().export(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    run = create_lora(tmp_path_factory.mktemp("tuned"), base)
    run.train(devices=1, progress=False)
    return run


def test_only_the_updates_are_trained_and_saved(tuned):
    halfway, at_the_end = tuned.metrics().val_loss.dropna()
    assert at_the_end < halfway
    np.testing.assert_allclose(logits_of(tuned, 0), logits_of(uninterrupted(), 60), atol=1e-4)
    first, last = (tuned.restore(step, devices=1) for step in (0, 20))
    assert_same_state(last.frozen, first.frozen)
    assert all(4 in leaf.shape for leaf in jax.tree.leaves((last.params, last.opt_state)) if leaf.ndim)
    saved, whole = (size_of(run.directory / "checkpoints" / "20") for run in (tuned, uninterrupted()))
    assert saved < whole / 4


def test_a_merged_export_has_the_runs_logits(tuned, tmp_path):
    merged = create(tmp_path, tuned.export(tmp_path / "merged"))
    np.testing.assert_allclose(logits_of(merged, 0), logits_of(tuned, 20), atol=1e-4)
    with pytest.raises(wb.WorkbenchError, match="Only a run with model.lora"):
        merged.export(tmp_path / "adapter", step=0, adapter=True)


@pytest.mark.thorough
def test_it_resizes_with_the_same_losses(base, tuned, tmp_path):
    run = create_lora(tmp_path, base)
    run.train(until=7, mesh="fsdp=3,tensor=2", progress=False)
    run.train(mesh="stage=2,fsdp=2", progress=False)
    assert_same_losses(run, tuned)


@pytest.mark.thorough
def test_base_weights_that_have_changed_or_gone_are_named(base, tmp_path):
    copy = shutil.copytree(base, tmp_path / "base")
    run = create_lora(tmp_path, copy)
    run.train(until=2, devices=1, progress=False)
    edit_tensors(copy, doubled)
    with pytest.raises(wb.WorkbenchError, match="changed"):
        run.train(devices=1, progress=False)
    shutil.rmtree(copy)
    with pytest.raises(wb.WorkbenchError, match="needs its base weights"):
        run.sample("a")
    shutil.copytree(base, copy)
    assert run.train(until=3, devices=1, progress=False).step == 3


@pytest.mark.thorough
def test_a_fork_freezes_its_parents_weights_and_outlives_it(tmp_path):
    parent = wb.Run.open(shutil.copytree(uninterrupted(optimizer__name="adamw").directory, tmp_path / "parent"))
    lora = {"rank": 2, "targets": "q_proj,v_proj", "dtype": "bfloat16"}
    fork = parent.fork(tmp_path / "fork", overrides={"model.lora": lora}, cooldown=10)
    expected = logits_of(parent, 60)
    shutil.rmtree(parent.directory)
    np.testing.assert_allclose(logits_of(fork, 60), expected, atol=0.1)
    fork.train(until=64, devices=2, progress=False)
    state = fork.restore(devices=1)
    assert sorted(state.params["layers"]) == ["query_a", "query_b", "value_a", "value_b"]
    assert state.frozen["layers"]["query"].dtype == "bfloat16"

    again = fork.fork(tmp_path / "again")
    edit_tensors(fork.directory / "base", doubled)
    with pytest.raises(wb.WorkbenchError, match="base weights in .*fork/base have changed"):
        fork.restore(devices=1)
    assert again.train(until=66, devices=2, progress=False).step == 66
    with pytest.raises(wb.WorkbenchError, match="cannot change model.lora"):
        again.fork(tmp_path / "refused", overrides={"model.lora": None})


@pytest.mark.thorough
def test_a_fork_trains_as_a_new_run_on_the_exported_weights_does(base, tmp_path):
    """So Adam's bias correction, the warm-up and the decay all begin at the fork."""
    parent = uninterrupted()
    fresh = create_lora(tmp_path, base)
    same = {"data.path": fresh.config.data.path, "optimizer": fresh.config.optimizer.model_dump()}
    fork = parent.fork(tmp_path / "fork", overrides=LORA | same | {"train.steps": 80})
    fork.train(until=63, devices=1, progress=False)
    for run in (fork, fresh):
        run.train(devices=1, progress=False)
    columns = ["loss", "learning_rate"]
    np.testing.assert_allclose(fork.metrics()[columns][60:], fresh.metrics()[columns], rtol=1e-4)


def test_an_adapter_says_what_it_cannot_record_and_keeps_its_alpha(tuned, tmp_path):
    tuned.export(tmp_path / "plain", adapter=True)
    longer = tuned.fork(tmp_path / "longer", overrides={"model.rope_theta": 5e5, "model.context": 64})
    with pytest.raises(wb.WorkbenchError, match="differs from its base model in rope_theta, which"):
        longer.export(tmp_path / "adapter", adapter=True)
    with pytest.raises(wb.WorkbenchError, match="cannot change model.lora's rank, alpha"):
        tuned.fork(tmp_path / "louder", overrides={"model.lora.alpha": 64})


def test_a_base_model_borrows_the_chat_template_of_its_tokenizer(base, tmp_path):
    lender = shutil.copytree(base, tmp_path / "instruct")
    (lender / "chat_template.jinja").write_text(template := chats.SHORT.replace("<stop>", "."))
    data = {"data.path": chats.write_records(tmp_path / "chats.jsonl", [chats.turns("1", "2")] * 2)}
    with pytest.raises(wb.WorkbenchError, match="Set data.tokenizer to an instruction-tuned model"):
        create_lora(tmp_path, base, data)
    run = create_lora(tmp_path, base, data | {"data.tokenizer": lender})
    assert "u:1.a:⟦2.⟧" in repr(run.batch(1))
    assert (run.export(tmp_path / "exported", step=0) / "chat_template.jinja").read_text() == template


def test_it_needs_weights_to_start_from(tmp_path):
    with pytest.raises(wb.WorkbenchError, match="needs weights to start from"):
        wb.Run.create(tmp_path / "run", wb.load_config("tiny", LORA))
