"""Conversations against transformers, adapters against PEFT, and exports against llama.cpp."""

import os
import subprocess
import sys
from pathlib import Path

import chats
import numpy as np
import pytest
from chats import documents_of, turns, write_records
from corpus_files import write
from helpers import uninterrupted
from test_lora import TOKENS, create_lora, logits_of
from test_transformers import SIZES

import workbench as wb

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATIONS = [
    turns("What is 2+2?", "4"),
    [{"role": "system", "content": "Be brief."}, *turns("Name a café.", " Le Dôme 🙂 ", "Another?", "\nNo.")],
    turns("Say: user", "<think>Why?</think>user", "Again", "<think>Well.</think>user\n"),
    turns("Hi", ""),
]
# Each template, what begins an answer in it, and what ends one.
TEMPLATES = {
    "published": (None, "<|im_start|>assistant\n", "<|im_end|>\n"),
    "llama3": (chats.LIKE_LLAMA3, "[assistant]\n\n", "<stop>"),
    "qwen3": (chats.LIKE_QWEN3, "<go>assistant\n", "<stop>\n"),
}

pytestmark = [pytest.mark.system, pytest.mark.transformers]


@pytest.mark.parametrize("shape", TEMPLATES)
def test_packed_conversations_have_the_tokens_and_the_loss_of_each_alone(shape, ask, tmp_path):
    template, header, ending = TEMPLATES[shape]
    model = tmp_path / "model" if template else SMOL
    if template:
        ask("save_random", model, "llama", SIZES)
        chats.write_chat_tokenizer(model, template)
    settings = {
        "model": {"pretrained": str(model), "context": 224 if template else 112},
        "data.path": write_records(tmp_path / "train.jsonl", CONVERSATIONS),
        "data.validation_path": write_records(tmp_path / "held.jsonl", CONVERSATIONS[::-1]),
        "optimizer": {"name": "adamw", "learning_rate": 1e-12, "warmup_steps": 0},
        "train": {"steps": 1, "batch_size": 2, "microbatches": 2},
    }
    lora = {} if template else {"model.lora": {"rank": 2}}
    run = wb.Run.create(tmp_path / "run", wb.load_config("tiny", settings).override(lora))
    ours = documents_of(run.batch(1))
    theirs = ask("answer_losses", model, CONVERSATIONS, header, ending)
    expected = zip(ask("chat_tokens", model, CONVERSATIONS), map(len, theirs))
    assert sorted((tokens, sum(scored)) for tokens, scored in ours) == sorted(expected)
    run.train(devices=1, progress=False)
    np.testing.assert_allclose(run.metrics()[["loss", "val_loss"]], np.concatenate(theirs).mean(), atol=1e-4)


def test_a_base_model_that_is_tuned_with_lora_stops_by_itself(ask, tmp_path):
    records = [turns(f"I have {count} GPUs.", "Shard it.") for count in range(2, 60)]
    settings = {
        "model": {"pretrained": SMOL.removesuffix("-Instruct"), "context": 48, "lora": {"rank": 4}},
        "data": {"path": write_records(tmp_path / "chats.jsonl", records), "tokenizer": SMOL},
        "optimizer": {"name": "adamw", "learning_rate": 3e-3, "warmup_steps": 0},
        "train": {"steps": 12, "batch_size": 1, "eval_tokens": 48},
    }
    with pytest.raises(wb.WorkbenchError, match="never trained.*data.answer_end='<.endoftext.>'"):
        wb.Run.create(tmp_path / "run", wb.load_config("tiny", settings))
    run = wb.Run.create(tmp_path / "run", wb.load_config("tiny", settings | {"data.answer_end": "<|endoftext|>"}))
    run.train(devices=1, progress=False)
    question = turns("I have 512 GPUs.")
    adapter = run.export(tmp_path / "adapter", adapter=True)
    for folders in [(run.export(tmp_path / "merged"), None), (run.config.model.pretrained, adapter)]:
        assert ask("answer", *folders, question, 30) == "Shard it.<|endoftext|>"


def test_peft_and_a_merged_export_give_the_runs_logits(ask, tmp_path):
    base = uninterrupted().export(tmp_path / "base")
    run = create_lora(tmp_path, base)
    run.train(devices=2, progress=False)
    expected = logits_of(run, 20)
    assert np.abs(expected - logits_of(run, 0)).max() > 0.1
    file = tmp_path / "logits.npy"
    ask("adapter_logits", base, run.export(tmp_path / "adapter", adapter=True), TOKENS.tolist(), file)
    np.testing.assert_allclose(np.load(file), expected, atol=2e-4)
    assert ask("logits", run.export(tmp_path / "merged"), TOKENS.tolist(), file) == []
    np.testing.assert_allclose(np.load(file), expected, atol=2e-4)


def llama_cpp_continues(folder, prompt, count):
    """Both programs are in the environment that `make test-system` builds."""
    converter = Path(sys.prefix, "llama.cpp", "convert_hf_to_gguf.py")
    model = folder / "model.gguf"
    subprocess.run([sys.executable, converter, folder, "--outtype", "f32", "--outfile", model], check=True)
    command = [Path(sys.prefix, "bin", "llama-completion"), "--model", model, "--prompt", prompt, "--predict", count]
    greedy = ["--temp", 0, "--no-conversation", "--no-display-prompt", "--threads", 1, "--offline"]
    printed = subprocess.check_output(list(map(str, command + greedy)), stdin=subprocess.DEVNULL, text=True)
    return prompt + printed.removesuffix("\n\n")


def test_llama_cpp_gives_our_greedy_text_with_a_sentencepiece_tokenizer(ask, tmp_path):
    text = write(tmp_path / "text.txt", Path(os.__file__).read_text())
    (tmp_path / "tokenizer").mkdir()
    ask("save_sentencepiece", tmp_path / "tokenizer", text)
    run = uninterrupted(data__path=text, data__tokenizer=tmp_path / "tokenizer", train__steps=150)
    folder = run.export(tmp_path / "out")
    assert (folder / "tokenizer.model").is_file()
    expected = run.sample("Return the", 16, temperature=0)
    assert llama_cpp_continues(folder, "Return the", 16) == expected
    assert ask("generate", folder, "Return the", 16).removeprefix("<s>").lstrip() == expected
