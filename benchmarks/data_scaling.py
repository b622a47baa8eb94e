"""How the time to create a run grows with its data, and how quickly input past a limit is refused.

python benchmarks/data_scaling.py
"""

import contextlib
import gzip
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workbench as wb
from workbench.lm.data.text.tokenizer_files import write_simple_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)
MEMORY_CAP = 3 << 30


def write_lines(path: Path, records: list[dict]) -> str:
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def write_tokenizer(folder: Path, template: str) -> str:
    folder.mkdir()
    write_simple_tokenizer(folder, None)
    described = json.loads((folder / "tokenizer.json").read_text())
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    described["added_tokens"] = [{"id": 256, "content": "</s>", "special": True, **flags}]
    (folder / "tokenizer.json").write_text(json.dumps(described))
    (folder / "chat_template.jinja").write_text(template)
    return str(folder)


def documents(name: object, count: int) -> list[dict]:
    return [{"text": f"Document {number} of {name}. " * 8} for number in range(count)]


def files(folder: Path, count: int) -> dict:
    for number in range(count):
        write_lines(folder / "data" / f"{number}.jsonl", documents(number, 4))
    return {"data.path": str(folder / "data")}


def sources(folder: Path, count: int) -> dict:
    paths = [write_lines(folder / f"{number}.jsonl", documents(number, 40)) for number in range(count)]
    tokenizer = write_tokenizer(folder / "tokenizer", TEMPLATE)
    return {"data.mixture": [{"path": path, "weight": 1} for path in paths], "data.tokenizer": tokenizer}


def records(folder: Path, count: int) -> dict:
    return {"data.path": write_lines(folder / "a.jsonl", documents("all", count))}


def turns(folder: Path, count: int, template: str = TEMPLATE) -> dict:
    messages = [{"role": ("user", "assistant")[turn % 2], "content": f"Turn {turn}. " * 8} for turn in range(count)]
    path = write_lines(folder / "a.jsonl", [{"messages": messages}] * 40)
    tokenizer = write_tokenizer(folder / "tokenizer", template)
    return {"data.path": path, "data.tokenizer": tokenizer, "model.context": 100 * count}


def seconds_to_start(make_settings, count: int) -> float:
    """Returns the time to create a run with an empty cache, and to read its first batch."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        os.environ["WORKBENCH_CACHE"] = f"{folder}/cache"
        settings = make_settings(Path(folder), count)
        began = time.perf_counter()
        wb.Run.create(f"{folder}/run", wb.load_config("tiny", settings)).batch(1)
        return time.perf_counter() - began


def long_line(folder: Path) -> dict:
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "') + gzip.compress(b"a" * 10**7) * 670)
    return {"data.path": str(folder / "a.jsonl.gz")}


def nested_loops(folder: Path) -> dict:
    return turns(folder, 2, "{% for a in range(99999) %}" * 3 + "{% endfor %}" * 3)


def nested_messages(folder: Path) -> dict:
    (folder / "a.jsonl").write_text('{"messages": ' + "[" * 10**6 + "]" * 10**6 + "}")
    return {"data.path": str(folder / "a.jsonl")}


def time_refusal(make_settings) -> None:
    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"{key}={value}" for key, value in make_settings(Path(folder)).items()]
        began = time.perf_counter()
        result = subprocess.run(
            [sys.executable, "-m", "workbench", "create", "tiny", f"{folder}/run", *overrides],
            env=os.environ | {"WORKBENCH_CACHE": folder},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP)),
            capture_output=True,
            text=True,
        )
        message = result.stderr.strip().replace(folder, "")
        print(f"{make_settings.__name__:16} refused in {time.perf_counter() - began:.1f} s: {message}")


def main() -> None:
    for make_settings in (long_line, nested_loops, nested_messages):
        time_refusal(make_settings)
    seconds_to_start(records, 10)  # which imports everything
    for make_settings, count in {files: 500, sources: 15, records: 50_000, turns: 40}.items():
        small, large = (min(seconds_to_start(make_settings, size) for _ in range(2)) for size in (count, 10 * count))
        name = make_settings.__name__
        print(f"{count:,} and {10 * count:,} {name}: {small:.2f} and {large:.2f} s, a ratio of {large / small:.1f}")


if __name__ == "__main__":
    main()
