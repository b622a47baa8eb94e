"""An old run resumes if today's reader gives its tokens. Otherwise it can do all but that."""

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
    del values["model"]["attention"], values["train"]["whole_logits"]  # that release had neither
    write(directory / "config.yaml", yaml.safe_dump(values | {"data": {"path": [str(path)]}}))
    fingerprint = hashlib.sha256(str(len(tokens)).encode() + tokens.astype("<u4").tobytes()).hexdigest()
    record = {"fingerprint": fingerprint, "alphabet": None, "text": is_text, "vocabulary": vocabulary}
    write(directory / "run.json", json.dumps({"format": 1, "id": "released"} | record))
    return wb.Run.open(directory)


def test_tokens_that_were_read_rightly_are_known_by_the_old_hash_wherever_they_move(tmp_path):
    text = "".join(texts(9)).encode()
    run = as_released(tmp_path / "run", write(tmp_path / "data/a.txt", text), np.frombuffer(text, np.uint8))
    assert tokens_of(run)[0] == list(text)
    moved = shutil.move(tmp_path / "data", tmp_path / "moved")
    assert tokens_of(create(tmp_path / "run", moved))[0] == list(text)
    write(moved / "a.txt", text + b"more")
    with pytest.raises(wb.WorkbenchError, match="data has changed"):
        tokens_of(run)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.thorough
def test_a_run_on_misread_data_is_refused_a_resume_and_left_as_it_is(tmp_path, case):
    files, tokens = CASES[case]
    for name, content in files.items():
        write(tmp_path / "data" / name, content)
    run = as_released(tmp_path / "run", tmp_path / "data", tokens)
    with pytest.raises(wb.WorkbenchError, match="changed, or the release .* misread them.*workbench fork"):
        run.train(devices=1, progress=False)
    assert json.loads((run.directory / "run.json").read_text())["format"] == 1
    assert len(run.sample([1, 2], tokens=2, step=0)) == 4
    if case == "records":
        assert (run.export(tmp_path / "export", step=0) / "model.safetensors").exists()
        assert tokens_of(run.fork(tmp_path / "fork", step=0))[0] == list("".join(texts(9)).encode())
