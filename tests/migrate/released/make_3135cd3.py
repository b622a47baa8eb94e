"""Makes what release 3135cd3 stored, with a checkout of it: `PYTHONPATH=CHECKOUT python make_3135cd3.py`.

As in make_format_2.py, the project is made at one fixed path, and the tests meet it as a user would who has moved it.
"""

import functools
import hashlib
import http.server
import json
import os
import shutil
import sys
import tarfile
import threading
from pathlib import Path

import workbench as wb

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[1] / "support"))
PROJECT = Path("/tmp/3135cd3")
SECRET = "planted-0123456789abcdef"
PORT = 47613
SMALL = {"model": {"layers": 1, "width": 16, "heads": 2, "kv_heads": 1, "mlp_width": 32, "context": 48}}
COMMON = SMALL | {"train": {"steps": 8, "eval_every": 4}, "checkpoint.every": 4}
TEXT = {"data.path": "documents.jsonl"}
MIXTURE = [{"path": "documents.jsonl", "weight": 3}, {"path": "tokens.npy", "weight": 1}]
RUNS = {
    "chats": {"data.path": "chats.jsonl", "data.tokenizer": "tokenizer"},
    "mixture": {"data.mixture": MIXTURE, "data.tokenizer": "tokenizer"},
    "per_matrix": TEXT | {"optimizer.factory": "shampoo.py:build"},
    "experts": TEXT | {"model.experts": 4, "checkpoint.remote": str(PROJECT / "mirrors" / "experts")},
    # The release copied the module that this task imports, and changed its options.
    "imports": {
        "train.task": "importing.py:task",
        "train.options": {"weights": {0: 1.0, 1: 5.0}, "limit": float("inf"), "pair": [1, 2], "code": "089"},
        "checkpoint.remote": str(PROJECT / "mirrors" / "imports"),
    },
    # It stored this URL whole.
    "url": {"data.url": f"http://reader:{SECRET}@127.0.0.1:{PORT}/corpus.txt?signature={SECRET}"},
}
FORKS = {
    "lora": ("chats", {"overrides": {"model.lora.rank": 2}}),
    "reweighted": ("mixture", {"overrides": {"data.mixture": [each | {"weight": 1} for each in MIXTURE]}}),
    "skipped": ("imports", {"skip_steps": 3}),
    "cooled": ("url", {"cooldown": 4}),
}
GRID = {"optimizer.name": ["muon", "adamw"], "optimizer.learning_rate": [0.003, 0.03]}
IMPORTING = """import my_keys
import released_hooks


def task(config, mesh):
    assert my_keys.KEY
    return released_hooks.task(config, mesh)
"""


def write_inputs() -> None:
    import chats
    import numpy as np
    from corpus_files import json_lines, texts, write

    write(PROJECT / "documents.jsonl", json_lines(texts(60)))
    write(PROJECT / "corpus.txt", "".join(texts(40, seed=1)))
    write(PROJECT / "my_keys.py", f"KEY = {SECRET!r}\n")
    write(PROJECT / "importing.py", IMPORTING)
    np.save(PROJECT / "tokens.npy", np.random.default_rng(0).integers(0, 256, 4000, np.uint16))
    chats.write_records(PROJECT / "chats.jsonl", chats.conversations(200))
    chats.write_chat_tokenizer(PROJECT / "tokenizer", chats.SHORT)
    shutil.copy(HERE / "released_hooks.py", PROJECT)
    shutil.copy(Path(wb.__file__).parent.parent / "notebooks" / "shampoo.py", PROJECT)
    RUNS["url"]["data.sha256"] = hashlib.sha256((PROJECT / "corpus.txt").read_bytes()).hexdigest()


def what_follows(run: wb.Run) -> dict:
    """Trains a copy of a paused run to its end, without its mirror."""
    copy = shutil.copytree(run.directory, PROJECT / "later")
    later = wb.Run.create(copy, run.config.override({"checkpoint.remote": None}))
    later.train(progress=False)
    result = {"loss": list(later.metrics().loss), "val_loss": later.metrics().val_loss.iloc[-1]}
    if not run.config.train.task:
        result["text"] = later.sample("the ", tokens=12, temperature=0, step=run.status.step)
    shutil.rmtree(copy)
    return result


def make_run(name: str, overrides: dict) -> dict:
    run = wb.Run.create(f"runs/{name}", wb.load_config("tiny", COMMON | overrides))
    run.train(until=4, mesh="fsdp=2", progress=False)
    return what_follows(run)


def make_fork(name: str, parent: str, arguments: dict) -> dict:
    fork = wb.Run.open(f"runs/{parent}").fork(f"runs/{name}", **arguments)
    fork.train(until=6, mesh="fsdp=2", progress=False)
    return {"parent": parent} | what_follows(fork)


def make_sweep() -> dict:
    sweep = wb.sweep("sweep", wb.load_config("tiny", COMMON | TEXT), GRID, devices=1, progress=False)
    return {"overrides": COMMON | TEXT, "grid": GRID, "table": sweep.table().to_dict("index")}


def make_reports() -> dict:
    report = wb.audit(*wb.train_step(wb.load_config("tiny", SMALL), "fsdp=2"))
    report.save("audit.json")
    record = wb.measure_all_reduce("llama-70b-quick", {"devices": 2})
    record.save("all-reduce.json")
    figures = {name: getattr(report, name) for name in ("flops", "peak_bytes", "mesh")}
    return {
        "audit": figures | {"bytes": list(report.table()["bytes"]), "memory": list(report.memory()["bytes"])},
        "all_reduce": {"fit": record.fit(), "crossovers": record.crossovers()},
    }


def main() -> None:
    wb.setup(devices=2)
    PROJECT.mkdir()
    os.chdir(PROJECT)
    write_inputs()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=PROJECT)
    threading.Thread(target=http.server.HTTPServer(("127.0.0.1", PORT), handler).serve_forever, daemon=True).start()
    results = {
        "runs": {name: make_run(name, overrides) for name, overrides in RUNS.items()},
        "forks": {name: make_fork(name, *fork) for name, fork in FORKS.items()},
        "sweep": make_sweep(),
        **make_reports(),
    }
    shutil.rmtree(PROJECT / "__pycache__", ignore_errors=True)
    with tarfile.open(HERE / "3135cd3.tar.xz", "w:xz") as archive:
        archive.add(PROJECT, "project")
    (HERE / "3135cd3.json").write_text(json.dumps(results, indent=1) + "\n")
    shutil.rmtree(PROJECT)


if __name__ == "__main__":
    main()
