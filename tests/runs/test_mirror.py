"""The mirror, on stores of this machine. Most checkpoints here are a few random bytes, so nothing compiles."""

import json
import os
import shutil
import sys
import threading
import warnings

import pytest
from helpers import assert_same_losses, cli, eventually, uninterrupted
from trial_store import SECRET, Store, contents, create, publish, steps_at, train

import workbench as wb
from workbench.cli.arguments import parse_overrides
from workbench.errors import WorkbenchError
from workbench.runs.mirror import layout, mirroring, uploads
from workbench.runs.mirror.fetching import fetch
from workbench.runs.mirror.mirroring import Mirroring, check_remote
from workbench.runs.mirror.uploads import describe_mirror, mirrored_step
from workbench.runs.opening import open_run


def test_the_mirror_catches_up_prunes_only_its_own_and_gives_back_the_run(tmp_path):
    url = f"file://{tmp_path}/mirror"
    (tmp_path / "mirror/uploads").mkdir(parents=True)
    (tmp_path / "mirror/uploads/notes.txt").write_text("mine")
    run = create(tmp_path / "run", url, checkpoint__keep=2, checkpoint__keep_every=4)
    for step in (3, 4):
        publish(run, step)
    run.store.keep(3)
    train(run)
    assert steps_at(url) == [3, 4]
    train(run, 5, 6, 7)
    assert steps_at(url) == [3, 4, 6, 7]
    assert len(os.listdir(tmp_path / "mirror/uploads")) == 5
    assert describe_mirror(run) == f"Step 7 is mirrored at {url}."

    before = contents(tmp_path / "mirror")
    for step in (None, 3):
        copy = open_run(fetch(url, tmp_path / f"copy-{step}", step))
        step = step or 7
        assert contents(copy.store.folder(step)) == contents(run.store.folder(step))
        assert copy.metrics.read() == [row for row in run.metrics.read() if row["step"] <= step]
        assert (copy.config, copy.record, copy.status().step) == (run.config, run.record, step)
    assert contents(tmp_path / "mirror") == before
    with pytest.raises(WorkbenchError, match=r"It has \[3, 4, 6, 7\]"):
        fetch(url, tmp_path / "none", 5)


def test_one_run_and_one_copy_of_it_may_write(tmp_path, trial):
    early = create(tmp_path / "early", trial)
    original = create(tmp_path / "original", trial)
    train(original, 1)
    with pytest.raises(WorkbenchError, match="mirror of another run"):
        check_remote(original.config, "another id")
    check_remote(original.config, original.record.id)
    stale = open_run(fetch(trial, tmp_path / "stale"))
    original = open_run(original.path.rename(tmp_path / "moved"))
    live = Mirroring(original)
    eventually(lambda: layout.Mirror(trial).claim().number == 2, 20)
    looked_at = open_run(fetch(trial, tmp_path / "looked-at"))
    publish(original, 2, live)
    eventually(lambda: mirrored_step(original) == 2, 20)

    def assert_refused(run, cause="Another copy", mirror=None):
        before = steps_at(trial)
        with pytest.warns(UserWarning, match=cause):
            mirror = mirror or Mirroring(run)
            publish(run, 9, mirror)
            mirror.close()
        assert cause in describe_mirror(run)
        assert steps_at(trial) == before

    assert_refused(early, "another run")
    assert_refused(stale)
    assert_refused(looked_at)
    first, second = (open_run(fetch(trial, tmp_path / name)) for name in ("first", "second"))
    copied = open_run(shutil.copytree(first.path, tmp_path / "copied"))
    train(first, 3)
    assert_refused(second)
    assert_refused(copied)
    assert_refused(original, mirror=live)


def test_a_slow_store_gets_the_upload_that_it_began_the_kept_steps_and_the_last(tmp_path, trial, monkeypatch):
    monkeypatch.setattr(mirroring, "SLOW_SECONDS", 0)
    began, may_go_on = threading.Event(), threading.Event()
    Store.before = lambda _, path: "step1-" in path and (began.set(), may_go_on.wait())
    run = create(tmp_path / "run", trial, checkpoint__keep=1, checkpoint__keep_every=5)
    with pytest.warns(UserWarning, match="slow"):
        mirror = Mirroring(run)
        publish(run, 1, mirror)
        assert began.wait(20)
        for step in range(2, 13):
            publish(run, step, mirror)
    assert len(list(run.path.rglob("manifest.json"))) == 4  # 5, 10, 12 and the one under way
    written = []
    Store.before = lambda _, path: written.append(path)
    may_go_on.set()
    mirror.close()
    assert any("manifests/step1-" in path for path in written)
    assert steps_at(trial) == [5, 10, 12]
    assert describe_mirror(run) == f"Step 12 is mirrored at {trial}."


def test_a_store_that_hangs_is_given_up_on_and_the_next_start_catches_up(tmp_path, trial):
    began, may_go_on = threading.Event(), threading.Event()
    run = create(tmp_path / "run", trial, checkpoint__remote_wait_seconds=0.05)
    publish(run, 1)
    Store.before = lambda _, path: "uploads/" in path and (began.set(), may_go_on.wait())
    mirror = Mirroring(run)
    assert began.wait(20)
    with pytest.warns(UserWarning, match="did not finish"):
        mirror.close()
    may_go_on.set()
    mirror._thread.join()
    assert "did not finish" in describe_mirror(run)
    assert steps_at(trial) == []
    mirror = Mirroring(run)
    eventually(lambda: describe_mirror(run) == f"Step 1 is mirrored at {trial}.", 20)
    mirror.close()


def test_a_failure_at_any_write_leaves_whole_checkpoints_is_retried_and_tells_no_secret(tmp_path, trial):
    run = create(tmp_path / "run", trial, checkpoint__keep=1)
    train(run, 1)
    failed, fetched = [], []

    def fail_at_each_write_once(verb, path):
        if verb == "write" and (name := path.split("/")[3] + str(len(written))) not in failed:
            failed.append(name)
            written.clear()
            fetched.append(open_run(fetch(trial, tmp_path / name)).store.find_damage(1))
            raise ConnectionError(f"https://host/?Signature={SECRET}")
        if verb == "write" and "uploads/" in path:
            written.append(path)

    written = []
    Store.before = fail_at_each_write_once
    with pytest.warns(UserWarning, match="ConnectionError") as caught, pytest.MonkeyPatch.context() as patch:
        patch.setattr(mirroring, "LAST_RETRY_SECONDS", 0.01)
        train(run, 2)
    assert failed[0].startswith("claims") and failed[-1].startswith("manifests")
    assert fetched == [None] * len(failed)
    assert steps_at(trial) == [2]
    assert len(Store().ls(f"{trial}/uploads")) == 1
    assert run.events.read()[-1]["message"] == "The mirror works again."
    assert SECRET not in str([str(warning.message) for warning in caught]) + str(contents(run.path))


def test_damage_falls_back_and_a_failure_to_read_does_not(tmp_path, trial):
    run = create(tmp_path / "run", trial, checkpoint__keep=2)
    train(run, 1, 2)
    store = Store()
    newest = [path for path in store.find(trial) if "step2-" in path]
    assert len(newest) > 5
    for index, path in enumerate(newest):
        good = store.cat_file(path)
        store.pipe_file(path, bytes([good[0] ^ 1]) + good[1:])
        with pytest.warns(UserWarning, match="step 2 is damaged.*step 1 is used"):
            copy = open_run(fetch(trial, tmp_path / f"copy-{index}"))
        assert copy.store.steps() == [1]
        store.pipe_file(path, good)

    def refuse(verb, path):
        if "step2-" in path:
            raise PermissionError(SECRET)

    Store.before = refuse
    before = set(tmp_path.iterdir())
    with pytest.raises(WorkbenchError, match=r"Cannot copy from .* \(PermissionError\)"):
        fetch(trial, tmp_path / "unread")
    assert set(tmp_path.iterdir()) == before

    Store.before = lambda *_: None
    store.rm(newest[-1])
    train(copy, 2)  # redone, which replaces the damaged one
    assert contents(fetch(trial, tmp_path / "again") / "checkpoints/2") == contents(copy.store.folder(2))
    assert steps_at(trial) == [1, 2]


@pytest.mark.parametrize("name", ["../outside", "{folder}/outside"])
def test_a_name_outside_the_directory_is_refused(tmp_path, trial, name):
    mirror = layout.Mirror(trial)
    upload = layout.Upload(1, 1, 1, "0" * 16)
    mirror.commit(upload, {name.format(folder=tmp_path): [mirror.put(upload, b"text")]})
    with pytest.raises(WorkbenchError, match="outside the run directory"):
        fetch(trial, tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_logs_are_sent_about_once_and_missing_inputs_are_named(tmp_path, trial, monkeypatch):
    monkeypatch.setattr(uploads, "LOG_PIECE_BYTES", 150)
    code = tmp_path / "loss.py"
    code.write_text("def loss(logits, targets):\n    return logits[..., 0]\n")
    run = create(tmp_path / "run", trial, train__loss=f"{code}:loss")
    written = []
    Store.before = lambda _, path: written.append(path)
    train(run, *range(1, 9))
    shared = [path for path in written if "/shared/" in path]
    assert len(shared) == len(set(shared)) > 4
    Store().pipe_file(shared[0], b"damaged")  # every step has this piece, so there is a spare
    source = code.read_text()
    code.unlink()
    (tmp_path / "text.txt").unlink()
    with pytest.warns(UserWarning) as caught:
        copy = open_run(fetch(trial, tmp_path / "copy"))
    assert copy.metrics.read() == run.metrics.read()
    assert (copy.path / f"code{code}").read_text() == source
    assert [str(code) in str(caught[0].message), "text.txt" in str(caught[1].message)] == [True, True]


@pytest.mark.parametrize(
    "url",
    ["s3://key:{}@bucket/run", "s3://key:a/{}@bucket", "s3://b/run?token={}", "cache::s3://{}/run", "s3://key:{}"]
    + ["s3://b/run#{}", "{}", "[s3://key:{}@bucket", "{{secret: {}}}"],
)
def test_credentials_in_a_url_are_refused_and_not_repeated(tmp_path, url):
    url = url.format(SECRET)
    attempts = [lambda: fetch(url, tmp_path / "run")]
    for override in [f"checkpoint.remote={url}", *([url, f"checkpoint.remot={url}"] if "://" in url else [])]:
        attempts.append(lambda override=override: wb.load_config("tiny", parse_overrides([override])))
    for attempt in attempts:
        with pytest.raises(WorkbenchError) as caught:
            attempt()
        assert SECRET not in str(caught.value)


def test_a_missing_package_is_named(monkeypatch):
    with pytest.raises(WorkbenchError, match="knows no protocol"):
        check_remote(wb.load_config("tiny", {"checkpoint.remote": "nosuch://bucket/run"}), "id")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(WorkbenchError, match="`remote` extra: pip install fsspec"):
        check_remote(wb.load_config("tiny", {"checkpoint.remote": "memory://bucket/run"}), "id")


@pytest.mark.thorough
def test_a_fetched_run_goes_on_with_the_same_losses(tmp_path):
    url = f"file://{tmp_path}/mirror"
    run = wb.Run.create(tmp_path / "run", wb.load_config("tiny", {"checkpoint.remote": url}))
    with warnings.catch_warnings(action="error", category=UserWarning):
        run.train(until=7, devices=1, progress=False)
    shutil.rmtree(run.directory)
    assert json.loads(cli("fetch", url, tmp_path / "copy", "--json").stdout)["mirrored"] == 7
    copy = wb.Run.open(tmp_path / "copy")
    copy.train(devices=1, progress=False)
    assert_same_losses(copy, uninterrupted(), tolerance=0)
    assert f"Step {copy.status.step} is mirrored" in cli("status", copy.directory).stdout
    other = f"file://{tmp_path}/other"
    cli("train", "tiny", copy.directory, f"checkpoint.remote={other}")  # a finished run has only uploading to do
    assert steps_at(other) == copy.checkpoints
    assert wb.Run.open(fetch(other, tmp_path / "last")).status.state == "finished"
