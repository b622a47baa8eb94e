"""Tokenizing against the library's own batch call, its peak memory, and opening many shards.

python benchmarks/tokenizing.py speed --megabytes 200
python benchmarks/tokenizing.py memory --megabytes 10000 --tokenizer characters
python benchmarks/tokenizing.py shards
"""

import argparse
import itertools
import json
import os
import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import workbench as wb
from workbench.lm import inputs
from workbench.lm.data import corpus
from workbench.lm.data.text import cache, streaming, tokenizer_files
from workbench.lm.data.text.encoders import HuggingFace
from workbench.lm.record import DataFile

DOCUMENT_CHARACTERS = 4000


def documents(megabytes: int) -> list[str]:
    """Returns cuts of Python's source. They repeat, so the list itself is small."""
    text = corpus.standard_library()
    distinct = [text[start : start + DOCUMENT_CHARACTERS] for start in range(0, len(text), DOCUMENT_CHARACTERS)]
    return list(itertools.islice(itertools.cycle(distinct), megabytes * 10**6 // DOCUMENT_CHARACTERS))


def write_records(path: Path, texts: list[str]) -> Path:
    lines = {text: json.dumps({"text": text}).encode() + b"\n" for text in set(texts)}
    with path.open("wb") as file:
        file.writelines(map(lines.__getitem__, texts))
    return path


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def speed(folder: Path, name: str, megabytes: int) -> None:
    """Ours goes from a JSON Lines file to a finished cache entry. The library is given strings in memory."""
    from workbench.lm.data.text import tokenizer_versions

    tokenizer_files.copy_tokenizer(name, folder / "tokenizer")
    file = folder / "tokenizer" / "tokenizer.json"
    ours = HuggingFace(file, 0)
    theirs = tokenizer_versions.load(Path(file).read_text())
    texts = documents(megabytes)
    source = DataFile(path=str(write_records(folder / "corpus.jsonl", texts)), kind="json")
    count = streaming.BATCH_CHARACTERS // DOCUMENT_CHARACTERS

    def library(with_ids: bool) -> None:
        for start in range(0, len(texts), count):
            encodings = theirs.encode_batch(texts[start : start + count], add_special_tokens=False, truncation=None)
            if with_ids:
                [encoding.ids for encoding in encodings]

    contenders = {
        "encode_batch": lambda: library(False),
        "encode_batch and .ids": lambda: library(True),
        "workbench": lambda: cache.Documents([source], "text").tokens(ours),
    }
    seconds = dict.fromkeys(contenders, float("inf"))
    cpu_seconds = dict(seconds)
    for _, (label, work) in itertools.product(range(5), contenders.items()):
        shutil.rmtree(cache.location(), ignore_errors=True)
        began = time.perf_counter()
        cpu_before = time.process_time()
        work()
        cpu_seconds[label] = min(cpu_seconds[label], time.process_time() - cpu_before)
        seconds[label] = min(seconds[label], time.perf_counter() - began)
    for label, taken in seconds.items():
        by_clock = taken / seconds["workbench"]
        by_cpu = cpu_seconds[label] / cpu_seconds["workbench"]
        print(
            f"{label:22} {megabytes / taken:7.1f} MB/s in {cpu_seconds[label]:.2f} CPU seconds; "
            f"workbench has {by_clock:.0%} of that speed, and {by_cpu:.0%} by CPU seconds"
        )


def create_and_open(folder: Path, overrides: dict) -> None:
    config = wb.load_config("tiny", overrides | {"train.batch_size": 512})
    create = wb.Run.create
    print(f"before: peak {peak_megabytes():.0f} MB")
    began = time.perf_counter()
    run = create(folder / "run", config)
    created = time.perf_counter()
    print(f"create: {created - began:.1f} s, peak {peak_megabytes():.0f} MB")
    inputs.open_batches(run.files.view()).train(1, np.arange(512))
    print(f"open, and read 512 rows: {time.perf_counter() - created:.1f} s, peak {peak_megabytes():.0f} MB")


def memory(folder: Path, name: str, megabytes: int) -> None:
    path = write_records(folder / "corpus.jsonl", documents(megabytes))
    create_and_open(folder, {"data.path": path, "data.tokenizer": name})


def shards(folder: Path) -> None:
    for index in range(1000):
        with (folder / f"train_{index:04}.bin").open("wb") as file:
            file.truncate(10**8)
            file.write(np.uint16(index).tobytes())
    create_and_open(folder, {"data.path": folder / "train_*.bin", "model.vocab_size": 50257})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory", "shards"])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--megabytes", type=int, default=200)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WORKBENCH_CACHE"] = folder
        if options.what == "shards":
            shards(Path(folder))
        else:
            {"speed": speed, "memory": memory}[options.what](Path(folder), options.tokenizer, options.megabytes)


if __name__ == "__main__":
    main()
