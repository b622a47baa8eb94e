"""Makes the files of format 1, with a checkout of commit 22b414f: `PYTHONPATH=CHECKOUT python make_format_1.py`.

They pin what later releases must keep: paused runs with the losses and text that they went on to, and the public names.
"""

import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import workbench as wb

HERE = Path(__file__).resolve().parent
SMALL = {"model": {"layers": 1, "width": 16, "heads": 2, "kv_heads": 1, "mlp_width": 64, "context": 16}}
COMMON = SMALL | {"data.tokenizer": "characters", "train": {"steps": 8, "eval_every": 4}, "checkpoint.every": 4}
RUNS = {
    "muon": {"optimizer.weight_decay": 0.1},
    "adamw": {"optimizer.name": "adamw", "model.tie_embeddings": True, "model.dtype": "bfloat16"},
    "float16": {"optimizer.ns_dtype": "float16"},
    "factory": {"model.factory": "released_model:build"},
}


def make(name: str, overrides: dict, folder: Path) -> dict:
    run = wb.Run.create(folder / name, wb.load_config("tiny", COMMON | overrides))
    run.train(until=4, mesh="fsdp=2", progress=False)
    later = wb.Run.open(shutil.copytree(run.directory, folder / "later" / name))
    later.train(progress=False)
    return {"loss": list(later.metrics().loss), "text": later.sample("def ", tokens=12, temperature=0.5, step=4)}


def main() -> None:
    from workbench.data import corpus

    os.chdir(HERE)
    corpus.standard_library = (HERE / "released_model.py").read_text  # a default corpus that is small enough to keep
    with tempfile.TemporaryDirectory() as folder, tarfile.open("format-1.tar.xz", "w:xz") as archive:
        results = {name: make(name, overrides, Path(folder)) for name, overrides in RUNS.items()}
        for name in RUNS:
            archive.add(Path(folder) / name, name)
    Path("format-1.json").write_text(json.dumps({"runs": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
