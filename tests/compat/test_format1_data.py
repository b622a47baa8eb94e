"""A format-1 run reads its data as the release did, though new runs read the same files otherwise."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import yaml
from corpus_files import create, json_lines, llm_c, texts, tokens_of, write

import workbench as wb

LINES = json_lines(texts(9))
HEADED = llm_c(range(500))
WIDE = np.arange(500, dtype="<u4").tobytes()
CASES = {
    "header": ({"a.bin": HEADED}, np.frombuffer(HEADED, "<u2")),
    "wide": ({"a.bin": WIDE}, np.frombuffer(WIDE, "<u2")),
    "records": ({"README.md": b"About\n", "a.jsonl": LINES}, np.frombuffer(b"About\n" + LINES, np.uint8)),
}


def as_released(directory, path, tokens):
    """Writes the two files with which the release made a run."""
    is_text = tokens.itemsize == 1
    vocabulary = 256 if is_text else int(tokens.max()) + 1
    values = wb.load_config("tiny", {"model.vocab_size": vocabulary}).model_dump(mode="json")
    write(directory / "config.yaml", yaml.safe_dump(values | {"data": {"path": [str(path)]}}))
    fingerprint = hashlib.sha256(str(len(tokens)).encode() + tokens.astype("<u4").tobytes()).hexdigest()
    record = {"fingerprint": fingerprint, "alphabet": None, "text": is_text, "vocabulary": vocabulary}
    write(directory / "run.json", json.dumps({"format": 1, "id": "released"} | record))
    return wb.Run.open(directory)


@pytest.mark.parametrize("case", CASES)
def test_a_released_run_and_its_forks_keep_their_tokens_wherever_the_data_moves(tmp_path, case):
    files, tokens = CASES[case]
    for name, content in files.items():
        write(tmp_path / "data" / name, content)
    run = as_released(tmp_path / "run", tmp_path / "data", tokens)
    fork = run.fork(tmp_path / "data" / "fork", step=0)
    grandchild = fork.fork(tmp_path / "grandchild", step=0, overrides={"optimizer.learning_rate": 1e-3})
    assert tokens_of(run)[0] == tokens_of(fork)[0] == tokens_of(grandchild)[0] == tokens.tolist()
    moved = shutil.move(tmp_path / "data", tmp_path / "moved")
    assert tokens_of(run.fork(tmp_path / "late", step=0, overrides={"data.path": moved}))[0] == tokens.tolist()
    assert tokens_of(create(tmp_path / "run", moved))[0] == tokens.tolist()


def test_a_fork_onto_other_data_reads_it_as_new_runs_do(tmp_path):
    run = as_released(tmp_path / "run", write(tmp_path / "a.jsonl", LINES), np.frombuffer(LINES, np.uint8))
    other = write(tmp_path / "b.jsonl", json_lines(texts(5, seed=1)))
    expected = list("".join(texts(5, seed=1)).encode())
    assert tokens_of(run.fork(tmp_path / "fork", step=0, overrides={"data.path": other}))[0] == expected
    assert tokens_of(run.fork(tmp_path / "held", step=0, overrides={"data.validation_path": other})) == (
        list(LINES),
        expected,
    )
