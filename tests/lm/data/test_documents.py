import bz2
import gzip
import json
import lzma
import shutil
import subprocess
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from corpus_files import BOS, EOS, create, json_lines, llm_c, texts, tokens_of, write, write_tokenizer
from helpers import assert_same_losses, cli

import workbench as wb
from workbench.lm import inputs
from workbench.lm.data import corpus
from workbench.lm.data.text import cache, streaming, tokenizer_versions
from workbench.lm.data.text.encoders import HuggingFace
from workbench.lm.record import DataFile

TEXTS = texts(20)
LINES = json_lines(TEXTS)
NAMES_EOS = {"tokenizer_config": {"eos_token": "<stop>"}}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))


def joined(documents, between=(EOS,), opening=()):
    return [token for text in documents for token in (*between, *opening, *text.encode())][len(between) :]


def parquet(**columns):
    stream = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), stream, row_group_size=7)
    return stream.getvalue().to_pybytes()


def as_windows_saves_it():
    records = [json.dumps({"score": float("nan"), "text": text}, ensure_ascii=False) for text in ["", *TEXTS]]
    return gzip.compress("\r\n \r\n".join(records).encode("utf-8-sig"))


FORMS = {
    "a.jsonl": LINES,
    "B.JSONL.GZ": as_windows_saves_it(),
    "c4.json.gz": gzip.compress(LINES[:100]) + gzip.compress(LINES[100:]),
    "a.ndjson.bz2": bz2.compress(LINES),
    "a.jsonl.xz": lzma.compress(LINES),
    "a.jsonl.zst": pyarrow.compress(LINES, "zstd", asbytes=True),
    "lines.json": LINES,
    "list.json": json.dumps([{"text": text} for text in TEXTS], indent=1),
    "a.parquet": parquet(id=range(20), text=TEXTS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_records_gives_their_texts(tmp_path, name):
    write(tmp_path / "blobs" / "0123", FORMS[name])
    for sidecar in ("README.md", "dataset_info.json", ".gitattributes"):
        write(tmp_path / "data" / sidecar, '{"about": "it"}')
    (tmp_path / "data" / name).symlink_to(tmp_path / "blobs" / "0123")  # as in Hugging Face's cache
    assert tokens_of(create(tmp_path / "run", tmp_path / "data"))[0] == joined(TEXTS, ())
    tokenizer = write_tokenizer(tmp_path / "tokenizer", **NAMES_EOS)
    assert tokens_of(create(tmp_path / "other", tmp_path / "data" / name, tokenizer=tokenizer))[0] == joined(TEXTS)


def test_characters_come_from_both_splits_and_records_end_their_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SMALL_BYTES", 0)
    train = write(tmp_path / "a.jsonl", json_lines(["ab"] * 30, "body"))
    held_out = write(tmp_path / "b.txt.gz", gzip.compress("é\r\nb".encode()))
    run = create(tmp_path / "run", train, validation_path=held_out, field="body", tokenizer="characters")
    assert (run.files.record.inputs.alphabet, tokens_of(run)) == ("\nabé", ([1, 2, 0] * 30, [3, 0, 2]))


def test_among_plain_texts_every_file_is_a_text(tmp_path):
    files = {"README.md": TEXTS[0], "a.py": TEXTS[1], "package.json": "{}"}
    for name, text in files.items():
        write(tmp_path / "data" / name, text)
    assert tokens_of(create(tmp_path / "run", tmp_path / "data"))[0] == joined(files.values(), ())


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", LINES + b'\n{"text": "cut', "a.jsonl, line 22, is not JSON"),
        ("a.jsonl", LINES + b'{"text": "caf\xe9"}', "a.jsonl, line 21, is not JSON"),
        ("a.jsonl", LINES + b'{"body": "a"}', r"a.jsonl, line 21, has no field 'text'.*data.field.*\['body'\]"),
        ("a.jsonl", LINES + b'{"text": 7}', "a.jsonl, line 21, has 7"),
        ("a.jsonl", LINES + b'["text"]', "a.jsonl, line 21, holds"),
        ("a.json", b'[\n{"text": "a"},\n{"text" 1}]', "a.json, line 3, is not JSON"),
        ("a.jsonl.gz", gzip.compress(LINES)[:-20], "Cannot read .*a.jsonl.gz"),
        ("a.jsonl.zst", FORMS["a.jsonl.zst"][:-20], "Cannot read .*a.jsonl.zst"),
        ("a.parquet", parquet(text=[7]), "a.parquet, row 1, has 7"),
        ("a.parquet", parquet(body=TEXTS), "has no field 'text'"),
        ("a.parquet", FORMS["a.parquet"][:-20], "Cannot read .*a.parquet"),
        ("a.txt", b"one\r\ncaf\xe9\r\ntwo", "a.txt is not UTF-8 text, at .*caf"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_gets_its_file_and_line(tmp_path, name, content, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        create(tmp_path / "run", write(tmp_path / name, content))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "files, template, between, opening",
    [
        (NAMES_EOS | {"config": {"eos_token_id": BOS}}, None, [EOS], []),
        ({"special_tokens_map": {"eos_token": {"content": "<stop>"}}}, [BOS, "text"], [EOS], [BOS]),
        ({"generation_config": {"eos_token_id": [EOS, BOS]}}, None, [EOS], []),
        ({"config": {"eos_token_id": BOS}}, [BOS, "text"], [], [BOS]),
        ({}, [BOS, "text", EOS], [EOS], [BOS]),
    ],
)
def test_the_end_token_goes_between_text_files_once(tmp_path, files, template, between, opening):
    tokenizer = write_tokenizer(tmp_path / "tokenizer", template, **files)
    paths = [write(tmp_path / f"{index}.txt", text) for index, text in enumerate([TEXTS[0], "", TEXTS[1]])]
    run = create(tmp_path / "run", paths, tokenizer=tokenizer / "tokenizer.json")
    shutil.rmtree(tokenizer)
    shutil.rmtree(tmp_path / "cache")
    assert tokens_of(run)[0] == tokens_of(run.fork(tmp_path / "fork", step=0))[0] == joined(TEXTS[:2], between, opening)
    assert inputs.open_tokenizer(run.files.view()).encode("a").tolist() == [*opening, 97]
    assert not (run.directory / "tokenizer" / "config.json").exists()


def test_a_text_that_has_been_through_a_template_gets_no_second_start_or_end(tmp_path):
    tokenizer = write_tokenizer(tmp_path / "tokenizer", [BOS, "text"], **NAMES_EOS)
    path = write(tmp_path / "a.jsonl", json_lines([f"<go>{text}<stop>" for text in TEXTS]))
    assert tokens_of(create(tmp_path / "run", path, tokenizer=tokenizer))[0] == [*joined(TEXTS, opening=[BOS]), EOS]


def test_a_tokenizer_that_is_unusable_or_has_no_end_token_is_reported(tmp_path):
    path = write(tmp_path / "a.jsonl", LINES)
    write(tmp_path / "broken.json", "{")
    for name, message in {"gone.json": "no file or folder", "": "has no tokenizer.json", "broken.json": "used"}.items():
        with pytest.raises(wb.WorkbenchError, match=message):
            create(tmp_path / "run", path, tokenizer=tmp_path / name)
    with pytest.warns(match="no end token"):
        create(tmp_path / "run", path, tokenizer=write_tokenizer(tmp_path / "tokenizer"))


def assert_pieces_give_the_whole(tmp_path, file, text):
    path = write(tmp_path / "long.txt", text)
    parts = [
        part.tokens for part in streaming.tokenize([DataFile(path=str(path), kind="text")], "text", HuggingFace(file))
    ]
    tokenizer = tokenizer_versions.load(file.read_text())
    whole = tokenizer.encode(text, add_special_tokens=False)
    assert len(parts) > 3 and np.concatenate(parts).tolist() == HuggingFace(file).opening + whole.ids


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(streaming, "PIECE_CHARACTERS", 100)
    monkeypatch.setattr(streaming, "_CUT_WITHIN", 2000)
    monkeypatch.setattr(streaming, "BATCH_CHARACTERS", 1000)


@pytest.mark.parametrize("gap", [" ", "\n", ""])
def test_a_long_text_is_cut_without_changing_its_tokens(tmp_path, small_pieces, gap):
    file = write_tokenizer(tmp_path) / "tokenizer.json"
    described = json.loads(file.read_text())
    described["normalizer"] = {"type": "Prepend", "prepend": "_"}  # as Llama 2 marks the start of a text
    if gap:
        described["model"]["vocab"] |= {"t": 258, "h": 259, "th": 260}
        described["model"]["merges"] = [["t", "h"]]
    write(file, json.dumps(described))
    assert_pieces_give_the_whole(tmp_path, file, texts(1, 4000)[0].replace(" ", gap))


@pytest.mark.system
@pytest.mark.parametrize("name, end", [("openai-community/gpt2", 50256), ("google-t5/t5-small", 1)])
def test_real_tokenizers_by_name(tmp_path, small_pieces, name, end):
    run = create(tmp_path / "run", write(tmp_path / "a.jsonl", LINES), tokenizer=name)
    file = run.directory / "tokenizer" / "tokenizer.json"
    encodings = tokenizer_versions.load(file.read_text()).encode_batch(TEXTS, add_special_tokens=False)
    assert tokens_of(run)[0] == [token for encoding in encodings for token in (*encoding.ids, end)][:-1]
    assert_pieces_give_the_whole(tmp_path, file, corpus.standard_library()[:200_000])


def test_the_cache_goes_by_content_and_mends_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_SECONDS", 0)
    monkeypatch.setattr(corpus, "READ_WHOLE", 100)
    monkeypatch.setattr(corpus, "_SAMPLES", 1)
    monkeypatch.setattr(corpus, "_SAMPLE_TOKENS", 10)
    tokenizer = write_tokenizer(tmp_path / "tokenizer", **NAMES_EOS)
    run = create(tmp_path / "run", write(tmp_path / "a.jsonl", LINES), tokenizer=tokenizer)
    with monkeypatch.context() as patch:
        patch.setattr(streaming, "tokenize", lambda *_, **__: pytest.fail("the cache is not used"))
        create(tmp_path / "copy", write(tmp_path / "copy.jsonl", LINES), tokenizer=tokenizer)
        patch.delattr(cache, "_hash_files")
        batches = inputs.open_batches(run.files.view())
    [entry] = cache.location().glob("*.bin")
    size = entry.stat().st_size
    entry.unlink()
    assert batches.sources[""].training.tokens[:99].tolist() == joined(TEXTS)[:99]
    for damaged in (b"", bytes(size)):
        entry.write_bytes(damaged)
        assert tokens_of(run)[0] == joined(TEXTS)
    write(tmp_path / "a.jsonl", json_lines([*TEXTS[:9], TEXTS[9][::-1], *TEXTS[10:]]))  # where no sample looks
    with pytest.raises(wb.WorkbenchError, match="data has changed"):
        tokens_of(run)


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    write(tmp_path / "cache", "a file")
    with pytest.raises(wb.WorkbenchError, match="WORKBENCH_CACHE"):
        create(tmp_path / "run", write(tmp_path / "a.jsonl.gz", gzip.compress(LINES)))


WORKER = """
import os, signal, sys, time
from pathlib import Path
from workbench.lm.data.text import cache
from workbench.lm.record import DataFile
from workbench.lm.data.text import encoders
from workbench.lm.data.text import streaming

folder, last = Path(sys.argv[1]), int(sys.argv[2])
streaming.BATCH_CHARACTERS, cache.SAVE_SECONDS = 1, 0
tokenize = streaming.tokenize

def counted(*arguments, **options):
    for count, part in enumerate(tokenize(*arguments, **options), 1):
        if count == last:
            os.kill(os.getpid(), signal.SIGKILL)
        print("encoded", flush=True)
        time.sleep(0.05)
        yield part

streaming.tokenize = counted
sources = [DataFile(path=str(path), kind="json") for path in sorted(folder.glob("*.jsonl"))]
tokenizer = encoders.HuggingFace(folder / "tokenizer.json", 257)
found = cache.Documents(sources, "text").tokens(tokenizer)
assert found.index()["file"].tolist() == [0] * 4 + [1] * 16
print(found.tokens[:].tolist())
"""


@pytest.mark.thorough
def test_tokenizing_goes_on_after_a_kill_and_only_one_of_several_workers_does_it(tmp_path):
    write_tokenizer(tmp_path)
    write(tmp_path / "a.jsonl", json_lines(TEXTS[:4]))
    write(tmp_path / "b.jsonl", json_lines(TEXTS[4:]))
    command = [sys.executable, "-c", WORKER, tmp_path]
    assert subprocess.run([*command, "8"]).returncode == -9
    [draft] = cache.location().glob("*.partial")
    write(draft, draft.read_bytes() + b"torn!")
    workers = [subprocess.Popen([*command, "0"], stdout=subprocess.PIPE, text=True) for _ in range(3)]
    outputs = [worker.communicate()[0].splitlines() for worker in workers]
    assert sorted(output.count("encoded") for output in outputs) == [0, 0, 20 - 7]
    assert [json.loads(output[-1]) for output in outputs] == [joined(TEXTS)] * 3


@pytest.mark.thorough
def test_packed_documents_resume_on_another_device_count_from_their_mirror(tmp_path):
    tokenizer = write_tokenizer(tmp_path / "tokenizer", **NAMES_EOS)
    write(tokenizer / "chat_template.jinja", "{{ messages }}")
    write(tmp_path / "data" / "a.parquet", parquet(text=TEXTS[:9]))
    write(tmp_path / "data" / "b.jsonl.gz", gzip.compress(json_lines(TEXTS[9:])))
    short = {"train.steps": 6, "model.layers": 1}
    mirror = f"file://{tmp_path}/mirror"
    run = create(tmp_path / "run", tmp_path / "data", short | {"checkpoint.remote": mirror}, tokenizer=tokenizer)
    run.train(until=3, devices=2, progress=False)
    shutil.rmtree(tmp_path / "cache")
    cli("fetch", mirror, tmp_path / "fetched")
    fetched = wb.Run.open(tmp_path / "fetched")
    fetched.train(devices=3, progress=False)
    shard = write(tmp_path / "a.bin", llm_c(joined(TEXTS)))
    reference = create(tmp_path / "reference", shard, short, tokenizer=tokenizer)
    reference.train(devices=2, progress=False)
    assert_same_losses(fetched, reference)
    assert (fetched.directory / "tokenizer" / "chat_template.jinja").read_text() == "{{ messages }}"
