import sysconfig

import numpy as np
import pytest

import workbench as wb
from workbench.lm import inputs
from workbench.lm.data.batches import shuffled

TEXT = "Café 🙂 naïve\nline two\n" * 60


def create(directory, path, **data):
    return wb.Run.create(directory, wb.load_config("tiny", {"data": {"path": path, **data}}))


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_each_epoch_visits_every_window_once(count):
    epochs = [[shuffled(epoch * count + i, count, seed=5) for i in range(count)] for epoch in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(count))
    assert count < 16 or epochs[0] != epochs[1]


def test_the_order_of_examples_is_part_of_the_run_format():
    assert [shuffled(i, 1000, seed=0) for i in range(4)] == [501, 122, 42, 319]


def test_rows_depend_only_on_their_number_and_never_touch_the_held_out_split(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1000))
    run = create(tmp_path / "run", tmp_path / "a.npy")
    batches = inputs.open_batches(run.files.view())
    whole = batches.train(7, np.arange(8))
    np.testing.assert_array_equal(batches.train(7, np.array([4, -1, 1])), [whole[4], [-1] * 33, whole[1]])
    assert max(batches.train(step, np.arange(8)).max() for step in range(1, 40)) < 900
    targets = run.batch(1, held_out=True).tokens[:, 1:]
    assert list(targets[targets >= 0]) == list(range(901, 1000))
    with pytest.raises(wb.WorkbenchError, match="4 held-out rows make 1 batch"):
        run.batch(2, held_out=True)


@pytest.mark.parametrize("tokenizer", ["bytes", "characters"])
def test_crlf_and_a_byte_order_mark_give_the_clean_corpus(tmp_path, tokenizer):
    (tmp_path / "clean.txt").write_bytes(TEXT.encode())
    (tmp_path / "folder").mkdir()
    for name, text in {"a.txt": TEXT[:99], "b.txt": TEXT[99:], ".hidden": "no"}.items():
        (tmp_path / "folder" / name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    clean, saved = (create(tmp_path / f"run-{n}", tmp_path / n, tokenizer=tokenizer) for n in ("clean.txt", "folder"))
    assert clean.files.record.inputs.fingerprint == saved.files.record.inputs.fingerprint
    codec = inputs.open_tokenizer(saved.files.view())
    assert codec.decode(codec.encode(TEXT).tolist()) == TEXT


@pytest.mark.thorough
def test_accents_and_emoji_train_and_are_sampled(tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT.encode())
    run = create(tmp_path / "run", tmp_path / "text.txt", tokenizer="characters")
    run.train(devices=1)
    assert run.sample("Café", tokens=30, temperature=0) == TEXT[:34]
    with pytest.raises(wb.WorkbenchError, match="no 'Z'"):
        run.sample("Z")


@pytest.mark.parametrize("suffix", [".npy", ".bin"])
def test_token_files(tmp_path, suffix):
    tokens, path = np.arange(2000, dtype="<u2") % 300, tmp_path / f"tokens{suffix}"
    np.save(path, tokens) if suffix == ".npy" else tokens.tofile(path)
    run = create(tmp_path / "run", path)
    assert run.config.model.vocab_size == 300
    assert (np.diff(inputs.open_batches(run.files.view()).train(1, np.arange(8))) % 300 == 1).all()


@pytest.mark.parametrize(
    "content, message",
    [(b"", "empty"), (b"short", "too short"), (b"caf\xe9" * 99, "not UTF-8"), ("a".encode("utf-16-le") * 99, "UTF-16")],
)
def test_a_bad_corpus_is_refused_and_leaves_nothing(tmp_path, content, message):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(wb.WorkbenchError, match=message):
        create(tmp_path / "run", tmp_path / "text.txt")
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]


def test_changed_data_is_refused_and_moved_data_is_not(tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT.encode())
    run = create(tmp_path / "run", tmp_path / "text.txt")
    (tmp_path / "text.txt").rename(tmp_path / "moved.txt")
    run = create(tmp_path / "run", tmp_path / "moved.txt")
    (tmp_path / "moved.txt").write_bytes(TEXT.replace("two", "2 2", 1).encode())
    with pytest.raises(wb.WorkbenchError, match="data has changed"):
        run.train()


def test_the_default_corpus_survives_a_python_upgrade(tmp_path, monkeypatch):
    run = wb.Run.create(tmp_path / "run", "tiny")
    before = inputs.open_batches(run.files.view()).train(3, np.arange(8))
    monkeypatch.setattr(sysconfig, "get_path", lambda _: tmp_path)
    again = wb.Run.create(tmp_path / "run", "tiny")
    np.testing.assert_array_equal(inputs.open_batches(again.files.view()).train(3, np.arange(8)), before)
