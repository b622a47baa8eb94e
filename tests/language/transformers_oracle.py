"""Answers questions with transformers, a line of JSON each. A process apart keeps torch's threads from JAX's."""

import json
import sys

import numpy as np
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


if __name__ == "__main__":
    torch.manual_seed(0)
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps(globals()[function](*arguments)), file=answers, flush=True)
