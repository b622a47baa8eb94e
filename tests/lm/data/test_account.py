"""Every record is trained on, held out or accounted for, in a run and in its forks."""

import csv
import gzip
import io
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from corpus_files import create, json_lines, left_out, texts, write

import workbench as wb
from workbench.lm import inputs
from workbench.runs import forks, snapshots
from workbench.runs.creation import write_run
from workbench.runs.task import Fork

SMALL = {"model.context": 8, "train.batch_size": 1}
FIRST_CHARACTER = 0x4E00


class Folder:
    """Writes data in which every token occurs once: ids in token files, or else characters of their own."""

    def __init__(self, path, pick, has_tokens):
        self.path, self.pick, self.has_tokens = path, pick, has_tokens
        self.owners = {}  # each token's file
        self.records = {}

    def add(self, folder):
        pick, first = self.pick, len(self.owners)
        documents = np.split(first + np.arange(pick.randrange(150, 250)), sorted(pick.sample(range(1, 150), 9)))
        lines = ["".join(chr(FIRST_CHARACTER + token) for token in tokens) for tokens in documents]
        table = io.StringIO()
        csv.writer(table).writerows([["id", "text"], *enumerate(lines)])
        forms = {
            "txt": ("".join(lines), 1),
            "jsonl": (json_lines([*lines[:3], "", *lines[3:]]), 11),
            "jsonl.gz": (gzip.compress(json_lines(lines)), 10),
            "csv": (table.getvalue(), 10),
        }
        tokens = np.concatenate(documents)
        suffix = "bin" if self.has_tokens else pick.choice(list(forms))
        content, records = (tokens.astype("<u2").tobytes(), len(tokens)) if self.has_tokens else forms[suffix]
        file = write(self.path / folder / f"{pick.randrange(10**6)}.{suffix}", content)
        self.owners |= dict.fromkeys(tokens.tolist(), file)
        self.records[file.read_bytes()] = records
        return file

    def targets(self, run, rows):
        """Returns the tokens that rows predict, less the line breaks between records."""
        tokens = [token for token in np.ravel(rows[..., 1:]).tolist() if token >= 0]
        alphabet = run.files.record.inputs.alphabet
        return (
            tokens if self.has_tokens else [ord(alphabet[at]) - FIRST_CHARACTER for at in tokens if alphabet[at] > "\n"]
        )


def scatter(folder):
    """Fills a folder with files, copies and links, and returns settings that name some of them more than once."""
    pick, data = folder.pick, folder.path / "data"
    files = [folder.add(place) for place in ("data", "data", "data/deep", "elsewhere", "elsewhere")]
    (data / "linked").symlink_to(folder.path / "elsewhere")
    (data / "deep/loop").symlink_to(data)
    write(data / "README.md", "About it")
    for number, file in enumerate(pick.sample(files, 3)):
        pick.choice([shutil.copy, os.symlink, os.link])(file, data / f"{number}-again{''.join(file.suffixes)}")
    first, second = pick.sample(files, 2)
    return pick.choice(
        [
            {"data.path": [data, first]},
            {"data.path": data, "data.validation_path": first},
            {"data.mixture": [{"path": data, "weight": 2}, {"path": first, "weight": 1}]},
            {"data.mixture": [{"path": data, "weight": 1}, {"path": first, "validation_path": second, "weight": 1}]},
        ]
    )


def all_rows(folder, run):
    """Returns the tokens of one epoch of every source, and those that are held out."""
    sources = inputs.open_batches(run.files.view()).sources.values()
    return [
        [
            token
            for source in sources
            for row in range(len(source[part]))
            for token in folder.targets(run, source[part][row])
        ]
        for part in (0, 1)
    ]


def fork_at(run, directory, step, overrides, fresh_data=False):
    """Forks a run's record as if it had trained `step` steps, which saves compiling a model for each vocabulary."""
    config = run.config.override(overrides).with_absolute_paths()
    position = forks._position(run.files, config, step, 0, False)
    directory.mkdir(exist_ok=True)
    write_run(directory, config, Fork(snapshots.StoredSnapshot(run.files, 0), step, position, fresh_data), run.files)
    return wb.Run.open(directory)


def assert_adds_up(folder, run, trained, held_out):
    account = run.data()
    on_disk = [file for place in ("data", "data/deep", "data/linked") for file in (folder.path / place).iterdir()]
    assert {str(file) for file in on_disk if file.is_file() and "linked" not in file.parts} <= set(account.file)
    assert {file.resolve() for file in on_disk if file.is_file()} <= {Path(file).resolve() for file in account.file}
    for file, rows in account.groupby("file"):
        content = Path(file).read_bytes()
        assert (rows.bytes.sum(), rows.records.sum()) == (len(content), folder.records.get(content, 0))
    for use, tokens in {"trained": trained, "held out": held_out}.items():
        listed = account[account.use == use]
        assert {folder.owners[token].read_bytes() for token in tokens} <= {Path(f).read_bytes() for f in listed.file}
        if folder.has_tokens:  # a source's first token is read, and is not predicted
            assert listed.records.sum() == len(tokens) + listed.source.nunique()


@pytest.mark.parametrize("seed", range(24))
def test_the_account_adds_up_nothing_held_out_is_trained_on_and_nothing_repeats(tmp_path, seed):
    pick = random.Random(seed)
    folder = Folder(tmp_path, pick, has_tokens=seed % 2)
    spare = folder.add("spare")
    settings = scatter(folder) | SMALL | ({"model.vocab_size": 9999} if seed % 2 else {"data.tokenizer": "characters"})
    run = wb.Run.create(tmp_path / "run", wb.load_config("tiny", settings))
    trained, held_out = all_rows(folder, run)
    assert len(set(trained + held_out)) == len(trained + held_out) > len(folder.owners) - 250 - 30
    assert_adds_up(folder, run, trained, held_out)

    changes = [{"train.batch_size": 2}, {"data.validation_fraction": 0.05}, {"data.validation_fraction": 0.3}]
    changes += [{"seed": 1}, {"model.context": 5}, {"shard": True}][: 2 + seed % 2]
    change = changes[seed // 2 % len(changes)]
    if change.pop("shard", False):
        folder.records[spare.read_bytes()] = folder.records[shutil.copy(spare, tmp_path / "data/0.bin").read_bytes()]
    is_afresh = bool({"seed", "model.context"} & set(change))
    try:
        fork = fork_at(run, tmp_path / "fork", 5, change)
    except wb.WorkbenchError as error:
        assert "fresh_data" in str(error) and change in ({}, {"data.validation_fraction": 0.3})
        fork, is_afresh = fork_at(run, tmp_path / "fork", 5, change, fresh_data=True), True
    forks_trained, forks_held_out = all_rows(folder, fork)
    assert not set(held_out) & set(forks_trained)
    assert_adds_up(folder, fork, forks_trained, forks_held_out)
    before, after = (
        [t for n in steps for t in folder.targets(run, fork.batch(n).tokens)] for steps in ([1, 5], [6, 9])
    )
    assert before == [token for step in (1, 5) for token in folder.targets(run, run.batch(step).tokens)]
    if not is_afresh:
        assert not set(trained) & set(forks_held_out)
        batches = inputs.open_batches(fork.files.view())
        rows = [run.batch(step).tokens for step in range(1, 6)]
        rows += [batches.train(step, np.arange(fork.config.train.batch_size)) for step in range(6, 16)]
        seen = folder.targets(run, np.concatenate(rows))
        assert len(set(seen)) == len(seen) and set(after) <= set(seen)


def test_a_new_shard_can_join_a_fork_as_a_source_of_its_own(tmp_path):
    folder = Folder(tmp_path, random.Random(0), has_tokens=True)
    folder.add("data")
    run = create(tmp_path / "run", tmp_path / "data", SMALL | {"model.vocab_size": 999})
    before = [run.batch(step).tokens for step in range(1, 6)]
    new = folder.add("data")
    np.testing.assert_array_equal(run.batch(5).tokens, before[-1])
    mixture = [{"path": tmp_path / "data", "weight": 1}, {"path": new, "weight": 1}]
    fork = fork_at(run, tmp_path / "fork", 5, {"data.path": None, "data.mixture": mixture})
    seen = folder.targets(run, np.concatenate(before + [fork.batch(step).tokens for step in range(6, 20)]))
    assert len(set(seen)) == len(seen) and {folder.owners[token] for token in seen} == set(folder.owners.values())
    with pytest.raises(wb.WorkbenchError, match="has been trained on"):
        fork_at(fork, tmp_path / "again", 20, {"data.mixture": [mixture[0] | {"validation_path": new}]})


def test_chapters_beside_a_small_file_of_records_are_not_lost(tmp_path, capsys):
    write(tmp_path / "data/notes.jsonl", json_lines(texts(2)))
    write(tmp_path / "data/README.md", "About it. " * 999)
    for number, text in enumerate(texts(10, seed=1)):
        write(tmp_path / f"data/{number}.md", text)
    with pytest.raises(wb.WorkbenchError, match=r"\d\d% of the data would be left out.*data.path.*'\*.md'"):
        create(tmp_path / "run", tmp_path / "data")
    run = create(tmp_path / "run", [tmp_path / "data", tmp_path / "data/?.md"])
    assert list(left_out(run)) == ["It only describes the data."]
    assert "Left out of README.md (9,990 B): It only describes" in capsys.readouterr().out


def test_validating_on_the_training_data_is_refused(tmp_path):
    path = write(tmp_path / "a.jsonl", json_lines(texts(9)))
    copy = write(tmp_path / "b.jsonl.gz", gzip.compress(path.read_bytes()))
    for validation in (path, copy):
        with pytest.raises(wb.WorkbenchError, match="data.path has no file of its own.*held out"):
            create(tmp_path / "run", path, validation_path=validation)
