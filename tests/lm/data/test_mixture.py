import collections

import numpy as np
import pandas
import pytest
from helpers import assert_same_losses, cli, uninterrupted

import workbench as wb
from workbench.lm.data.batches import rows_taken

ROWS = {"a": 20, "b": 60, "c": 30}  # that each source has to train on
FIRST_ID = {"a": 0, "b": 100, "c": 200}


def sources(folder, **weights):
    """A row starts with an id that tells its source and its number."""
    for name in weights:
        np.save(folder / f"{name}.npy", FIRST_ID[name] + np.arange(ROWS[name] * 32 + 1) // 32)
        np.save(folder / f"{name}-held.npy", np.full(99, FIRST_ID[name]))
    return [
        {"path": folder / f"{name}.npy", "validation_path": folder / f"{name}-held.npy", "weight": weight}
        for name, weight in weights.items()
    ]


def create(folder, name="run", **weights):
    settings = {"data.mixture": sources(folder, **weights), "model.vocab_size": 256, "train.steps": 20}
    return wb.Run.create(folder / name, wb.load_config("tiny", settings | {"train.eval_every": 10}))


def rows_by_source(*stretches):
    rows = collections.defaultdict(list)
    for run, steps in stretches:
        for first in np.concatenate([run.batch(step).tokens[:, 0] for step in steps]).tolist():
            rows["abc"[first // 100]].append(first)
    return rows


@pytest.mark.parametrize("seed", range(5))
def test_every_stretch_keeps_the_shares(seed):
    rng = np.random.default_rng(seed)
    weights = [0.0, *rng.lognormal(0, 2, seed + 1).tolist()]
    for first in (0, 10**11 + seed):
        taken = np.array([rows_taken(weights, first + position) for position in range(300)])
        assert (np.sort(np.diff(taken, axis=0)) == [0] * (seed + 1) + [1]).all()
        drift = taken - taken[0] - np.outer(np.arange(300), weights) / sum(weights)
        assert np.ptp(drift, axis=0).max() <= len(weights) / 2


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = create(tmp_path_factory.mktemp("mixture"), a=3, b=1)
    run.train(until=10, devices=1, progress=False)
    return run


def test_each_source_has_its_own_validation_loss_and_epochs(trained):
    last = trained.metrics().iloc[-1]
    assert (last.epochs_a, last.epochs_b) == pytest.approx((60 / ROWS["a"], 20 / ROWS["b"]))
    assert last.val_loss == pytest.approx(0.75 * last.val_loss_a + 0.25 * last.val_loss_b)
    assert last.val_loss_a < last.val_loss_b


def test_a_fork_with_other_weights_repeats_and_skips_no_row(trained, tmp_path):
    changed = {"data.mixture": sources(tmp_path, b=2, c=1, a=1), "train.batch_size": 12}
    fork = trained.fork(tmp_path / "fork", overrides=changed)
    found = rows_by_source((trained, range(1, 11)), (fork, range(11, 16)))
    assert {name: len(rows) for name, rows in found.items()} == {"a": 60 + 15, "b": 20 + 30, "c": 15}
    for name, rows in found.items():
        alone = rows_by_source((create(tmp_path, name, **{name: 1}), range(1, 11)))[name]
        assert rows == alone[: len(rows)]


def test_a_source_that_comes_back_goes_on_where_it_was(trained, tmp_path):
    without = trained.fork(tmp_path / "without", overrides={"data.mixture": sources(tmp_path, a=1)})
    again = without.fork(tmp_path / "again", overrides={"data.mixture": sources(tmp_path, b=1)})
    rows = rows_by_source((trained, range(1, 11)), (again, range(11, 16)))["b"]
    assert sorted(rows) == list(range(100, 160))


def test_a_fork_to_other_data_starts_its_first_epoch(tmp_path):
    (source,) = sources(tmp_path, b=1)
    del source["weight"]
    changed = {f"data.{key}": path for key, path in source.items()} | {"train.batch_size": 6}
    fork = uninterrupted().fork(tmp_path / "fork", step=20, overrides=changed)
    assert sorted(rows_by_source((fork, range(21, 31)))["b"]) == list(range(100, 160))


def test_two_fields_of_one_file_are_two_sources(tmp_path):
    pandas.DataFrame({"en": ["a" * 99] * 40, "fr": ["b" * 99] * 40}).to_csv(tmp_path / "both.csv")

    def mixture(**weights):
        return {"data.mixture": [{"path": tmp_path / "both.csv", "field": f, "weight": w} for f, w in weights.items()]}

    run = wb.Run.create(tmp_path / "run", wb.load_config("tiny", mixture(en=3, fr=1)))
    run.train(until=2, devices=1, progress=False)
    fork = run.fork(tmp_path / "fork", overrides=mixture(en=1, fr=1))
    assert [source["offset"] for source in fork.files.record.inputs.sources] == [12, 4]
    assert fork.data().bytes.sum() == (tmp_path / "both.csv").stat().st_size


def test_no_source_trains_on_what_another_holds_out(tmp_path):
    first, second = sources(tmp_path, a=1, b=1)
    second["path"] = [second["path"], first["validation_path"]]
    run = wb.Run.create(tmp_path / "run", wb.load_config("tiny", {"data.mixture": [first, second]}))
    assert len(rows_by_source((run, range(1, 17)))["b"]) == 64


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_fork_skips_batches(trained, tmp_path, is_mixed):
    parent, step = (trained, 10) if is_mixed else (uninterrupted(), 20)
    cli("fork", parent.directory, tmp_path / "fork", "--step", step, "--skip-steps", 3)
    fork = wb.Run.open(tmp_path / "fork")
    np.testing.assert_array_equal(fork.batch(step).tokens, parent.batch(step).tokens)
    for later in (1, 2):
        np.testing.assert_array_equal(fork.batch(step + later).tokens, parent.batch(step + later + 3).tokens)


@pytest.mark.thorough
def test_a_mixture_resizes_with_the_same_losses(trained, tmp_path):
    run = create(tmp_path, a=3, b=1)
    run.train(until=4, devices=1, progress=False)
    run.train(until=10, devices=3, progress=False)
    assert_same_losses(run, trained)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"data.mixture": [{"path": "a", "weight": 0}]}, "a weight above 0"),
        ({"data.mixture": [{"path": "a"}]}, "weight"),
        ({"data.mixture": [{"path": "a", "weight": 1}], "data.path": "b"}, "its own paths"),
        ({"data.mixture": [{"path": "nowhere.txt", "weight": 1}]}, "nowhere.path: there is no file"),
    ],
)
def test_bad_mixtures_are_refused(tmp_path, settings, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.Run.create(tmp_path / "run", wb.load_config("tiny", settings))
