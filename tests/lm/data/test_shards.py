import os
import resource

import numpy as np
import psutil
import pytest
from corpus_files import create, llm_c, tokens_of, write, write_tokenizer

import workbench as wb
from workbench.lm import inputs
from workbench.lm.data import corpus
from workbench.lm.data.batches import shuffled

TOKENS = np.random.default_rng(0).integers(300, size=2000)


def test_every_form_of_shard_gives_the_rows_of_their_concatenation(tmp_path):
    folder = tmp_path / "data [v2]"
    write(folder / "train_0.bin", llm_c(TOKENS[:700]))
    write(folder / "train_1.BIN", llm_c(TOKENS[700:705], 20240801, 7, "<u4"))
    write(folder / "train_2.bin", b"")
    write(folder / "train_3.bin", TOKENS[705:1500].astype("<u2").tobytes())
    np.save(folder / "train_4.npy", TOKENS[1500:].astype(">i8"))
    for sidecar in ("README.md", "LICENSE", "meta.pkl", "train_3.json", "train_3.idx", "prepare.py", "_SUCCESS"):
        write(folder / sidecar, "{}")
    for name, path in {"folder": folder, "glob": folder / "train_*", "deep": tmp_path / "data*" / "**"}.items():
        run = create(folder / name, path)
        assert (tokens_of(run)[0], run.config.model.vocab_size) == (TOKENS.tolist(), 300)
        batches = inputs.open_batches(run.files.view())
        for step in range(1, 9):
            expected = [TOKENS[32 * shuffled(8 * step - 8 + row, 56, 0) :][:33] for row in range(8)]
            np.testing.assert_array_equal(batches.train(step, np.arange(8)), expected)


def test_an_npy_file_without_a_header_needs_its_dtype(tmp_path):
    path = write(tmp_path / "part-00.npy", TOKENS.astype("<u4").tobytes())
    with pytest.raises(wb.WorkbenchError, match="no NumPy header.*data.dtype"):
        create(tmp_path / "run", path)
    assert tokens_of(create(tmp_path / "run", path, dtype="uint32"))[0] == TOKENS.tolist()


@pytest.mark.thorough
def test_many_paths_and_many_sources_share_a_few_descriptors(tmp_path):
    paths = [tmp_path / f"{'a long name ' * 5}{number}.bin" for number in range(3500)]
    for number, path in enumerate(paths):
        path.write_bytes(llm_c(range(number, number + 64)))
    mixture = [{"path": paths[first : first + 32], "weight": 1} for first in range(0, 40 * 32, 32)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 200, limits[1]))
    try:
        assert len(tokens_of(create(tmp_path / "paths", paths))[0]) == 3500 * 64
        mixed = wb.Run.create(tmp_path / "mixed", wb.load_config("tiny", {"data.mixture": mixture}))
        assert mixed.batch(9).tokens.min() >= 0
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_path_that_exists_is_no_glob(tmp_path):
    write(tmp_path / "a1.bin", llm_c(TOKENS[::-1]))
    assert tokens_of(create(tmp_path / "run", write(tmp_path / "a[1].bin", llm_c(TOKENS))))[0] == TOKENS.tolist()


@pytest.mark.parametrize("dtype, scale", [("uint32", 1), ("uint32", 500), ("int64", 1)])
def test_a_wide_bare_shard_needs_its_dtype(tmp_path, dtype, scale):
    path = write(tmp_path / "a.bin", (TOKENS * scale).astype(dtype).tobytes())
    with pytest.raises(wb.WorkbenchError, match="data.dtype"):
        create(tmp_path / "run", path)
    assert tokens_of(create(tmp_path / "run", path, dtype=dtype))[0] == (TOKENS * scale).tolist()


@pytest.mark.parametrize(
    "files, message",
    [
        ({"a.bin": llm_c(TOKENS)[:-2]}, "a.bin has 5,022 bytes, but its header promises 2,000"),
        ({"a.bin": llm_c(TOKENS, 20240522)}, "not that of a token file"),
        ({"a.bin": bytes(999)}, "not a whole number of uint16"),
        ({"a.npy": b"\x93NUMPY"}, "a.npy cannot be read"),
        ({"a.bin.gz": b""}, "Decompress"),
        ({"a.bin": llm_c(TOKENS), "input.txt": "text"}, "both the token file"),
        ({"a.bin": llm_c([2**31 + 5] * 99, 20240801, 7, "<u4")}, "the id 2147483653 at token 0"),
        ({}, "no file matches"),
    ],
)
def test_bad_shards_are_refused(tmp_path, files, message):
    for name, content in files.items():
        write(tmp_path / name, content)
    with pytest.raises(wb.WorkbenchError, match=message):
        create(tmp_path / "run", tmp_path / "*")


def test_validation_shards_are_held_out_and_may_move_but_not_change(tmp_path):
    write(tmp_path / "data" / "train.bin", llm_c(TOKENS))
    held_out = write(tmp_path / "data" / "val.bin", llm_c(TOKENS[:99] + 1))
    run = create(tmp_path / "run", tmp_path / "data", validation_path=held_out)
    assert tokens_of(run) == (TOKENS.tolist(), (TOKENS[:99] + 1).tolist())
    batches = inputs.open_batches(run.files.view())
    trained = {tuple(row) for step in range(1, 9) for row in batches.train(step, np.arange(8))}
    assert tuple(TOKENS[61 * 32 :][:33]) in trained
    moved = held_out.rename(tmp_path / "moved.bin")
    run = create(tmp_path / "run", tmp_path / "data", validation_path=moved)
    write(moved, llm_c(TOKENS[:99]))
    with pytest.raises(wb.WorkbenchError, match="data has changed.*moved.bin"):
        tokens_of(run)


def test_a_tokenizer_gives_shards_their_vocabulary(tmp_path):
    tokenizer = write_tokenizer(tmp_path / "tokenizer")
    run = create(tmp_path / "run", write(tmp_path / "a.bin", llm_c(TOKENS % 100)), tokenizer=tokenizer)
    assert (run.config.model.vocab_size, inputs.open_tokenizer(run.files.view()).decode([104, 105])) == (258, "hi")
    with pytest.raises(wb.WorkbenchError, match="needs 300 token ids, but data.tokenizer has only 258"):
        create(tmp_path / "other", write(tmp_path / "b.bin", llm_c(TOKENS)), tokenizer=tokenizer)


def test_an_id_that_the_sample_missed_stops_the_batch_that_holds_it(tmp_path, monkeypatch):
    for name, value in {"READ_WHOLE": 100, "_SAMPLES": 2, "_SAMPLE_TOKENS": 50}.items():
        monkeypatch.setattr(corpus, name, value)
    tokens = TOKENS.copy()
    tokens[500] = 9999
    with pytest.warns(match="model.vocab_size is taken as 384"):
        run = create(tmp_path / "run", write(tmp_path / "a.bin", llm_c(tokens)))
    batches = inputs.open_batches(run.files.view())
    with pytest.raises(wb.WorkbenchError, match="a.bin holds the id 9999 at token 500.*vocab_size is 384"):
        for step in range(1, 8):
            batches.train(step, np.arange(8))


def test_a_thousand_shards_of_100_gb_need_few_descriptors_and_little_memory(tmp_path):
    for index in range(1000):
        with (tmp_path / f"{index:04}.bin").open("wb") as file:
            file.truncate(10**8)
            file.write(np.full(4, index, "<u2").tobytes())
    process = psutil.Process()
    before = process.memory_info().rss
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (process.num_fds() + 200, limits[1]))
    try:
        batches = inputs.open_batches(create(tmp_path / "run", tmp_path, {"model.vocab_size": 1000}).files.view())
        assert not any(batches.train(step, np.arange(8)).any() for step in range(1, 60))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    edge = 777 * 5 * 10**7
    assert batches.sources[""].training.tokens[edge - 1 : edge + 5].tolist() == [0, 777, 777, 777, 777, 0]
    assert process.memory_info().rss - before < 100e6


@pytest.mark.parametrize("is_sampled", [False, True])
def test_a_shard_that_is_rewritten_in_place_stops_the_reading(tmp_path, monkeypatch, is_sampled):
    monkeypatch.setattr(corpus, "READ_WHOLE", 100 if is_sampled else corpus.READ_WHOLE)
    shard = write(tmp_path / "a.bin", np.arange(5000, dtype="<u2").tobytes())
    batches = inputs.open_batches(create(tmp_path / "run", shard, {"model.vocab_size": 5000}).files.view())
    rows = batches.train(1, np.arange(8))
    shard.chmod(0o600) if is_sampled else os.utime(shard, (1, 1))
    np.testing.assert_array_equal(batches.train(1, np.arange(8)), rows)
    with shard.open("r+b") as file:
        file.write(bytes(10))
    os.utime(shard, (2, 2))
    with pytest.raises(wb.WorkbenchError, match="a.bin has been written to since it was opened"):
        batches.train(2, np.arange(8))
