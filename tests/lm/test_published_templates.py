"""Published chat templates, from llama.cpp's collection, against transformers. Marks in each text show its use."""

import json
import re
import sys
from pathlib import Path

import pytest
from chats import documents_of, write_records
from corpus_files import write, write_tokenizer

import workbench as wb

pytestmark = [pytest.mark.system, pytest.mark.transformers]

# Each template's marker at the end of an answer, and what it writes beside plain turns.
TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": ("<|im_end|>", "system tools"),
    "Qwen-Qwen3-0.6B": ("<|im_end|>", "system tools reasoning"),
    "Qwen3-Coder": ("<|im_end|>", "system tools"),
    "Qwen3.5-4B": ("<|im_end|>", "system tools reasoning"),
    "meta-llama-Llama-3.1-8B-Instruct": ("<|eot_id|>", "system tools"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("</s>", "tools"),
    "Mistral-Small-3.2-24B-Instruct-2506": ("</s>", "system tools"),
    "google-gemma-2-2b-it": ("<end_of_turn>", ""),
    "microsoft-Phi-3.5-mini-instruct": ("<|end|>", "system"),
    "ibm-granite-granite-4.0": ("<|end_of_text|>", "system tools"),
    "openai-gpt-oss-120b": ("<|return|>", "system tools reasoning"),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("<｜end▁of▁sentence｜>", "system"),
    "MiniMax-M2": ("[e~[", "system tools reasoning"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("<|im_end|>", "system tools reasoning"),
}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "READ7"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "READ8", "parameters": SCHEMA}}]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def records(features, as_openai):
    """Returns records as OpenAI's files have them, or else as transformers' documentation asks for them."""
    plain = [said(*turn) for n in "123" for turn in (("user", f"READ{n} é"), ("assistant", f"LEARN{n}\n🙂"))]
    found = [{"messages": [said("system", "READ0")] * ("system" in features) + plain}]
    if "reasoning" in features:
        keys = ["reasoning"] if as_openai else ["reasoning_content", "thinking"]
        found.append({"messages": [*plain[:3], said("assistant", "LEARN2", **dict.fromkeys(keys, "LEARN4"))]})
    if "tools" in features:
        arguments = {"city": "LEARN5"}
        function = {"name": "look", "arguments": json.dumps(arguments) if as_openai else arguments}
        call = {"role": "assistant", "tool_calls": [{"id": "abcdefghi", "type": "function", "function": function}]}
        result = said("tool", "READ6", tool_call_id="abcdefghi")
        content = {"content": None if as_openai else ""}
        found.append({"messages": [plain[0], call | content, result, *plain[1:4]], "tools": TOOLS})
    return found


def write_tokenizer_for(folder, template, marker):
    """Writes a tokenizer of bytes that also has each of the template's markers as a special token."""
    settings = {"bos_token": "<go>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    file = write_tokenizer(folder, tokenizer_config=settings) / "tokenizer.json"
    described = json.loads(file.read_text())
    for text in sorted({marker, "</s>", *re.findall(r"<[|｜][\w▁]+[|｜]>", template)}):
        token = described["model"]["vocab"].setdefault(text, len(described["model"]["vocab"]))
        described["added_tokens"].append(described["added_tokens"][0] | {"id": token, "content": text})
    write(file, json.dumps(described))
    write(folder / "chat_template.jinja", template)
    return described["model"]["vocab"][marker]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_tokens_are_those_of_transformers_and_only_the_answers_are_scored(name, ask, tmp_path):
    marker, features = TEMPLATES[name]
    template = Path(sys.prefix, "llama.cpp/models/templates", f"{name}.jinja").read_text()
    stop = write_tokenizer_for(tmp_path / "tokenizer", template, marker)
    ours = records(features, as_openai=True)
    data = {
        "path": write_records(tmp_path / "train.jsonl", ours * 2),
        "validation_path": write_records(tmp_path / "held.jsonl", ours),
        "tokenizer": tmp_path / "tokenizer",
    }
    run = wb.Run.create(tmp_path / "run", wb.load_config("tiny", {"data": data, "model.context": 8192}))
    batch = run.batch(1, held_out=True)
    documents = [document for document in documents_of(batch) if document[0]]
    theirs = ask("templated_tokens", tmp_path / "tokenizer", records(features, as_openai=False))
    assert sorted(tokens for tokens, _ in documents) == sorted(theirs)
    scored, unscored = (
        "".join(batch.spell([t for t, s in zip(*document) if s == wanted]) for document in documents)
        for wanted in (True, False)
    )
    planted = json.dumps(ours)
    assert sorted(re.findall(r"LEARN\d", scored)) == sorted(re.findall(r"LEARN\d", planted))
    assert "READ" not in scored and "LEARN" not in unscored and "None" not in scored
    assert not re.search("assistant\n|user|model\n", scored) and scored.count(marker) >= len(ours)
    assert stop in json.loads((run.export(tmp_path / "out", step=0) / "config.json").read_text())["eos_token_id"]
