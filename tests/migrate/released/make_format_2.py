"""Makes the files of format 2, with a checkout of commit e4e68e8: `PYTHONPATH=CHECKOUT python make_format_2.py`.

A run stores the absolute paths of its inputs. So the project is made at one fixed path, and the tests, which unpack it
elsewhere, meet it as a user would who has moved it.
"""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import workbench as wb

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[1] / "support"))
PROJECT = Path("/tmp/format-2")
SMALL = {"model": {"layers": 1, "width": 16, "heads": 2, "kv_heads": 1, "mlp_width": 32, "context": 16}}
COMMON = SMALL | {"train": {"steps": 8, "eval_every": 4}, "checkpoint.every": 4}
TEXT = {"data.path": "documents.jsonl", "data.tokenizer": "characters"}
TASK = {"train.task": "released_hooks.py:task"}
RUNS = {
    "documents": {"data.path": "documents.jsonl", "data.tokenizer": "tokenizer", "model.tie_embeddings": True},
    "task": TASK | {"checkpoint.remote": str(PROJECT / "mirror"), "checkpoint.keep_every": 2},
    "optimizer": TEXT | {"optimizer.factory": "released_hooks.py:optimizer", "optimizer.options.trace": 0.5},
    "long row": TEXT | {"model.context": 640, "train.batch_size": 2, "train.eval_tokens": 640},
    "microbatches": TEXT | {"train.microbatches": 8, "model.qkv_bias": True, "model.sliding_window": 8},
    "experts": TEXT | {"model.factory": "mixture_of_experts.py:sparse"},
    # The release reported these checkpoints, and could not open them.
    "sweep[lr=0.1]/run": TASK,
    "back\\slash": TASK,
}


def write_inputs() -> None:
    from corpus_files import BOS, json_lines, texts, write, write_tokenizer

    write(PROJECT / "documents.jsonl", json_lines(texts(60)))
    write_tokenizer(PROJECT / "tokenizer", [BOS, "text"], tokenizer_config={"eos_token": "<stop>"})
    shutil.copy(HERE / "released_hooks.py", PROJECT)
    shutil.copy(Path(wb.__file__).parent.parent / "notebooks" / "mixture_of_experts.py", PROJECT)


def make(name: str, overrides: dict) -> dict:
    config = wb.load_config("tiny", COMMON | overrides)
    run = wb.Run.create(PROJECT / "runs" / name, config)
    run.train(until=4, mesh="context=2" if name == "long row" else "fsdp=2", progress=False)
    whole = wb.Run.create(PROJECT / "whole", config.override({"checkpoint.remote": None}))
    whole.train(mesh=run.status.mesh, progress=False)
    result = {"overrides": COMMON | overrides, "loss": list(whole.metrics().loss)}
    result["val_loss"] = whole.metrics().val_loss.iloc[-1]
    if not config.train.task:
        result["text"] = whole.sample("the ", tokens=12, temperature=0, step=4)
    shutil.rmtree(whole.directory)
    return result


def main() -> None:
    wb.setup(devices=2)
    PROJECT.mkdir()
    os.chdir(PROJECT)
    write_inputs()
    results = {name: make(name, overrides) for name, overrides in RUNS.items()}
    with tarfile.open(HERE / "format-2.tar.xz", "w:xz") as archive:
        archive.add(PROJECT, "project")
    (HERE / "format-2.json").write_text(json.dumps({"runs": results}, indent=1) + "\n")
    shutil.rmtree(PROJECT)


if __name__ == "__main__":
    main()
