"""A mirror that is deleted, is full or refuses deletions is reported, and mended once it can be."""

import errno
import shutil
from pathlib import Path

import pytest
import small_tasks
from helpers import eventually
from trial_store import Store, create, publish, steps_at, train

import workbench as wb
from workbench.runs.mirror import mirroring
from workbench.runs.mirror.fetching import fetch
from workbench.runs.mirror.mirroring import Mirroring
from workbench.runs.mirror.remote_files import RemoteFiles
from workbench.runs.mirror.uploads import describe_mirror, mirrored_step
from workbench.runs.opening import open_run


def problems(run):
    return [event["message"] for event in run.events.read() if event["event"] == "mirror"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_failed_uploads_do_not_fill_a_store_again(tmp_path, trial, monkeypatch):
    monkeypatch.setattr(mirroring, "LAST_RETRY_SECONDS", 0.01)
    run = create(tmp_path / "run", trial, checkpoint__keep=1)
    train(run, 1)
    files = len(Store().find(trial))
    refusals = []

    def refuse_past_the_quota(verb, path):
        if verb == "write" and len(Store().find(trial)) >= quota:
            refusals.append(path)
            raise OSError(errno.ENOSPC, "full")

    quota = files + 4
    Store.before = refuse_past_the_quota
    mirror = Mirroring(run)
    publish(run, 2, mirror)
    eventually(lambda: len(refusals) > 10, 20)
    assert "No space left" in describe_mirror(run) and all("uploads/" in path for path in refusals)
    quota = 2 * files + 1  # room for one more upload
    mirror.close()
    assert steps_at(trial) == [2] and problems(run)[-1] == "The mirror works again."


@pytest.mark.parametrize("part", ["", "uploads", "manifests"])
@pytest.mark.parametrize("when", ["training", "idle", "stopped"])
@pytest.mark.thorough
def test_a_mirror_that_is_deleted_is_reported_and_sent_again(tmp_path, monkeypatch, part, when):
    monkeypatch.setattr(mirroring, "SURVEY_SECONDS", 0.05 if when == "idle" else 60)
    url = f"file://{tmp_path}/mirror"
    run = create(tmp_path / "run", url, checkpoint__keep=1, checkpoint__keep_every=5)
    mirror = Mirroring(run)
    for step in (5, 10, 15, 18):
        publish(run, step, mirror)
        eventually(lambda step=step: mirrored_step(run) == step, 20)
    if when == "stopped":
        mirror.close()
    with pytest.warns(UserWarning, match="no longer has the checkpoint of step 18"):
        (tmp_path / "mirror" / part).rename(tmp_path / "deleted")
        if when == "training":
            publish(run, 19, mirror)
        if when == "idle":
            eventually(lambda: len(steps_at(url)) == 4 and problems(run), 20)
        mirroring.catch_up(run) if when == "stopped" else mirror.close()
    for step in run.store.steps():
        assert open_run(fetch(url, tmp_path / f"copy-{step}", step)).store.find_damage(step) is None
    assert run.store.steps()[:3] == [5, 10, 15] and problems(run)[-1] == "The mirror works again."


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_mirror_whose_disk_was_away_is_still_ours_when_it_comes_back(tmp_path):
    url = f"file://{tmp_path}/mirror"
    run = create(tmp_path / "run", url)
    train(run, 1)
    (tmp_path / "mirror").rename(tmp_path / "unmounted")
    train(run, 2)
    shutil.rmtree(tmp_path / "mirror")
    (tmp_path / "unmounted").rename(tmp_path / "mirror")
    train(run, 3)
    assert steps_at(url) == [1, 2, 3]


def test_a_store_that_ignores_deletions_is_reported_and_pruned_once_it_allows_them(tmp_path, trial):
    run = create(tmp_path / "run", trial, checkpoint__keep=1)
    Store.before = lambda verb, _: "ignore" if verb == "delete" else None
    with pytest.warns(UserWarning, match="Cannot delete from .* Uploads go on"):
        train(run, 1, 2, 3)
    assert steps_at(trial) == [1, 2, 3] and "Cannot delete" in describe_mirror(run) and len(problems(run)) == 1
    Store.before = lambda *_: None
    mirroring.catch_up(run)
    assert steps_at(trial) == [3] and describe_mirror(run) == f"Step 3 is mirrored at {trial}."


def test_pruning_a_mirror_with_brackets_leaves_its_neighbour_alone(tmp_path, trial):
    first = create(tmp_path / "run", f"{trial}/run[1]", checkpoint__keep=1)
    train(first, 1)
    for path in Store().find(f"{trial}/run[1]"):  # so that both have the same names
        Store().pipe_file(path.replace("run[1]", "run1"), Store().cat_file(path))
    before = Store().find(f"{trial}/run1")
    train(first, 2)
    assert steps_at(f"{trial}/run[1]") == [2] and Store().find(f"{trial}/run1") == before


def test_a_restart_lists_the_mirror_as_often_however_much_it_keeps(tmp_path, trial, monkeypatch):
    run = create(tmp_path / "run", trial, checkpoint__keep_every=1)
    names = RemoteFiles.names
    listings = []
    for steps in (range(1, 3), range(3, 30)):
        for step in steps:
            publish(run, step)
        train(run)
        listed = []
        with monkeypatch.context() as patch:
            patch.setattr(RemoteFiles, "names", lambda *arguments, listed=listed: listed.append(1) or names(*arguments))
            train(run)
        listings.append(len(listed))
    assert max(listings) < 20 and len(steps_at(trial)) == 29


@pytest.mark.thorough
def test_the_mirror_holds_the_code_that_trained_each_checkpoint(tmp_path):
    file = Path(shutil.copy(small_tasks.__file__, tmp_path / "task.py"))
    versions = [file.read_text(), file.read_text() + "# edited\n"]
    url = f"file://{tmp_path}/mirror"
    run = small_tasks.create(tmp_path / "run", settings={"train.task": f"{file}:build", "checkpoint.remote": url})
    try:
        run.start(until=2, devices=1)
        run.wait()
        file.write_text(versions[1])
        run.resume(until=4)
        run.wait()
    finally:
        run.stop()
    file.write_text("a slip of the editor")
    shutil.rmtree(tmp_path / "mirror")
    with pytest.warns(UserWarning):
        mirroring.catch_up(run.files)
        copies = [fetch(url, tmp_path / f"copy-{step}", step) for step in (2, 4)]
    assert [(copy / f"code{file}").read_text() for copy in copies] == versions


def test_a_mirror_without_its_shared_pieces_is_sent_again(tmp_path):
    url = f"file://{tmp_path}/mirror"
    run = wb.Run.create(tmp_path / "run", wb.load_config("tiny", {"checkpoint.remote": url})).files
    train(run, 1, 2)
    shutil.rmtree(tmp_path / "mirror/shared")
    with pytest.warns(UserWarning, match="no longer has"):
        mirroring.catch_up(run)
    assert (fetch(url, tmp_path / "copy", 1) / "corpus.txt").read_bytes() == (run.path / "corpus.txt").read_bytes()
