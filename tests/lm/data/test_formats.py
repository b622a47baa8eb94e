"""Files that are not what their suffix or the keys suggest are read rightly, or refused by what they are."""

import csv
import gzip
import io
import json
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from corpus_files import create, json_lines, left_out, texts, tokens_of, write

import workbench as wb
from workbench.lm.data.text import documents as reading

TEXTS = texts(20)
TOKENS = np.arange(2000) * 37 % 70_000
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "ab" * 32 + "\nsize 200000000\n"


def written(write_to):
    file = io.BytesIO()
    write_to(file)
    return file.getvalue()


def table(documents, delimiter=",", encoding="utf-8"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("id", "body"), *enumerate(documents)])
    return text.getvalue().encode(encoding)


def parquet(documents):
    return written(lambda file: pyarrow.parquet.write_table(pyarrow.table({"body": documents}), file))


def arrow_stream(documents):
    """As `datasets` writes it."""
    rows = pyarrow.table({"body": documents})
    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)
    return sink.getvalue().to_pybytes()


def web_dataset(documents, mode="w"):
    def write_to(file):
        with tarfile.open(fileobj=file, mode=mode) as archive:
            for number, text in enumerate(documents):
                for suffix, content in (("jpg", b"\xff\xd8"), ("json", json.dumps({"body": text}).encode())):
                    member = tarfile.TarInfo(f"part.0/{number:04}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))

    return written(write_to)


def zipped(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.txt", "text" * 100)


def as_bytes(documents):
    return list("".join(documents).encode())


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", table(TEXTS)),
        ("excel.CSV", table(TEXTS, ";", "utf-8-sig")),
        ("capitals.csv", table(TEXTS).replace(b"body", b" Body")),
        ("a.tsv", table(TEXTS, "\t")),
        ("title.csv", b"Reviews, 2024\n\n" + table(TEXTS)),
        ("comment.csv", b"# id,body\n" + table(TEXTS)),
        ("sep.csv", b"sep=;\r\n" + table(TEXTS, ";")),
        ("emoji.jsonl", json_lines(TEXTS, "body").replace(b"{", b'{"title": "cut \\ud83d", ')),
        ("a.tar", web_dataset(TEXTS)),
        ("a.tar.gz", web_dataset(TEXTS, "w:gz")),
        ("a.feather", written(lambda file: pyarrow.feather.write_feather(pyarrow.table({"body": TEXTS}), file))),
        ("parquet.txt", parquet(TEXTS)),
        ("parquet.bin", parquet(TEXTS)),
        ("records", json_lines(TEXTS, "body")),
        ("list.txt", json.dumps([{"body": text} for text in TEXTS], indent=1)),
        ("records.txt", json_lines(TEXTS, "body")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_records_give_their_texts_whatever_the_name(tmp_path, name, content):
    run = create(tmp_path / "run", write(tmp_path / name, content), field="body")
    assert tokens_of(run)[0] == as_bytes(TEXTS)


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("train_000.bin", LFS, "Git LFS pointer"),
        ("a.txt", LFS, "Git LFS pointer"),
        ("a.parquet", "<!DOCTYPE html><title>404</title>", "a web page"),
        ("a.bin", "".join(TEXTS), "text, and not tokens"),
        ("a.bin", pickle.dumps(TOKENS), "pickle"),
        ("a.npz", written(zipped), "ZIP archive"),
        ("a.csv", table(TEXTS), r"no field 'text'.*\['id', 'body'\]"),
        ("a.csv", "text\none, two\n", "line 2, has more cells"),
        ("a.csv", "text,Text,text\none,two,three\n", "several columns named 'text'"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "not UTF-8 text, at .*caf.*Save it as UTF-8"),
        ("a.csv", "text\none\n".encode("utf-16"), "Save it as UTF-8"),
        ("a.tsv", "id\ttext\n" + "1\tA line\nand the next\n" * 40, "50% of the data .* fewer cells"),
        ("a.tsv", "instruction\toutput\n" + "Say\tA line\nand the next\n" * 40, "50% of the data .* fewer cells"),
        ("a.tsv", 'id\ttext\n1\t"Yes\n2\tNo\n3\tMaybe"\n', "line 4, ends a quoted cell"),
        ("a.jsonl", '{"text": "cut \\ud83d"}', "line 1, .*half of a surrogate pair"),
        ("a.jsonl", '{"messages": ' + "[" * 10**5 + "]" * 10**5 + "}", "limit of 100 levels"),
        ("a.tar", web_dataset(TEXTS), r"no field 'text'.*'body'"),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "",
)
def test_other_files_are_refused_by_what_they_are(tmp_path, name, content, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        create(tmp_path / "run", write(tmp_path / name, content))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name, content", [("a.txt", "".join(TEXTS)), ("a.bin", TOKENS.astype("<u2").tobytes())])
def test_a_field_is_refused_for_files_that_have_none(tmp_path, name, content):
    with pytest.raises(wb.WorkbenchError, match=f"data.field is 'body', but .*{name} holds"):
        create(tmp_path / "run", write(tmp_path / name, content), field="body")


def test_a_data_set_among_its_scripts_is_not_read_as_text_but_source_code_is(tmp_path):
    records = json.dumps([{"title": "Say", "body": text} for text in TEXTS], indent=1)
    for name, content in {"data.json": records, "README.md": "# A", "LICENSE": "MIT", "clean.py": "pass"}.items():
        write(tmp_path / "clone" / name, content)
    with pytest.raises(wb.WorkbenchError, match="data.json, record 1, has no field"):
        create(tmp_path / "run", tmp_path / "clone")
    write(tmp_path / "clone" / "clean.py", "pass\n" * len(records))
    assert records in bytes(sum(tokens_of(create(tmp_path / "run", tmp_path / "clone")), [])).decode()


def test_a_test_split_is_held_out_where_there_is_no_validation_split(tmp_path):
    write(tmp_path / "data" / "train.jsonl", json_lines(TEXTS[:10]))
    write(tmp_path / "data" / "test.jsonl", json_lines(TEXTS[10:]))
    run = create(tmp_path / "run", tmp_path / "data", validation_path=tmp_path / "data")
    assert tokens_of(run) == (as_bytes(TEXTS[:10]), as_bytes(TEXTS[10:]))


def test_a_held_out_file_is_not_trained_on(tmp_path):
    first, second = write(tmp_path / "a.jsonl", json_lines(TEXTS[:9])), write(tmp_path / "b.txt", TEXTS[9])
    run = create(tmp_path / "run", [first, second], validation_path=second)
    assert tokens_of(run) == (as_bytes(TEXTS[:9]), as_bytes(TEXTS[9]))


@pytest.mark.parametrize("layout", ["data/{}-00000-of-00001.parquet", "{}/data-00000-of-00001.arrow"])
def test_a_data_sets_folder_gives_its_training_split(tmp_path, layout):
    folder = tmp_path / "tested"
    for split, documents in {"train": TEXTS[:10], "validation": TEXTS[10:15], "test": TEXTS[15:]}.items():
        file = write(folder / layout.format(split), (parquet if "parquet" in layout else arrow_stream)(documents))
        for sidecar in ("state.json", "dataset_info.json", "../dataset_dict.json", "../README.md"):
            write(file.parent / sidecar, "{}")
    run = create(tmp_path / "run", folder, field="body", validation_path=folder)
    assert left_out(run)["It is the test split. To use it, name it in the config."] == 5
    assert tokens_of(run) == (as_bytes(TEXTS[:10]), as_bytes(TEXTS[10:15]))


def test_megatrons_index_gives_the_type_of_its_tokens(tmp_path):
    tokens = write(tmp_path / "data" / "a_text_document.bin", TOKENS.astype("<i4").tobytes())
    write(tokens.with_suffix(".idx"), b"MMIDIDX\0\0" + struct.pack("<QBQQiq", 1, 4, 1, 2, len(TOKENS), 0))
    assert tokens_of(create(tmp_path / "run", tokens.parent))[0] == TOKENS.tolist()
    with pytest.raises(wb.WorkbenchError, match="int32, and data.dtype is uint16"):
        create(tmp_path / "other", tokens, dtype="uint16")


@pytest.mark.parametrize("name, null", [("a.jsonl", None), ("a.jsonl", np.nan), ("a.parquet", None)])
def test_null_and_empty_texts_are_dropped_and_counted(tmp_path, name, null):
    encode = parquet if name == "a.parquet" else lambda found: json_lines(found, "body")
    run = create(tmp_path / "run", write(tmp_path / name, encode([null, *TEXTS, ""])), field="body")
    assert left_out(run) == {"It is empty or null.": 2}
    assert tokens_of(run)[0] == as_bytes(TEXTS)


@pytest.mark.parametrize("name, start", [("a.jsonl.gz", '{"text": "'), ("a.json.gz", "["), ("a.csv.gz", "text\n")])
def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch, name, start):
    monkeypatch.setattr(reading, "MAX_RECORD_BYTES", 1 << 20)
    monkeypatch.setattr(reading, "MAX_LIST_BYTES", 1 << 20)
    with pytest.raises(wb.WorkbenchError, match="1(.0)? MiB, which is the limit"):
        create(tmp_path / "run", write(tmp_path / name, gzip.compress(start.encode() + b"a" * (2 << 20))))
