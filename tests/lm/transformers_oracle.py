"""Answers questions with transformers, a line of JSON each. A process apart keeps torch's threads from JAX's."""

import json
import re
import sys

import numpy as np
import peft
import sentencepiece
import torch
import transformers


def save_random(folder, family, settings):
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():  # biases and norms would start as zeros and ones
        torch.nn.init.normal_(weight, mean=float("norm" in name), std=0.2)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="40KB")


def logits(folder, tokens, file):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    np.save(file, model(torch.tensor(tokens)).logits.detach().numpy())
    return [*report["missing_keys"], *report["unexpected_keys"]]


def generate(folder, prompt, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=count, do_sample=False)
    return tokenizer.decode(tokens[0])


def adapter_logits(base, adapter, tokens, file):
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    np.save(file, peft.PeftModel.from_pretrained(model, adapter)(torch.tensor(tokens)).logits.detach().numpy())


def chat_tokens(folder, conversations):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [tokenizer.apply_chat_template(messages)["input_ids"] for messages in conversations]


def templated_tokens(folder, records):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [tokenizer.apply_chat_template(each["messages"], tools=each.get("tools"))["input_ids"] for each in records]


def answer(folder, adapter, messages, count):
    """Returns the tokens that `generate` adds, with nothing but the folders' own settings to stop it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter or folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=count, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :])


def balance_loss(folder, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor(tokens), output_router_logits=True).aux_loss.item()


def answer_losses(folder, conversations, header, ending):
    """Returns each conversation's losses alone, of the tokens from after each `header` through the next `ending`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    losses = []
    for messages in conversations:
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        answers = [found.span(1) for found in re.finditer(f"(?s){re.escape(header)}(.*?{re.escape(ending)})", text)]
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        scored = [any(start < stop <= end for start, end in answers) for _, stop in encoded.offset_mapping]
        tokens = torch.tensor(encoded.input_ids)
        each = torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
        losses.append(each[scored[1:]].tolist())
    return losses


def save_sentencepiece(folder, text):
    """Saves a tokenizer as Llama 2 and Mistral have theirs: a tokenizer.model, and a tokenizer.json made from it."""
    sentencepiece.SentencePieceTrainer.train(
        input=text,
        model_prefix=f"{folder}/tokenizer",
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)


if __name__ == "__main__":
    torch.manual_seed(0)
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps(globals()[function](*arguments)), file=answers, flush=True)
