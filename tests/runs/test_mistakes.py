"""Ordinary slips, none of which may lose a checkpoint or change an experiment."""

import errno
import json
import os
import shutil
import tarfile
import threading
import time
from pathlib import Path

import pytest
import soak_mixed
from helpers import ROOT, assert_same_losses, assert_same_state, cli, uninterrupted

import workbench as wb
from workbench.runs.checkpoints import arrays, store
from workbench.runs.directory import recovery
from workbench.runs.group import Group
from workbench.runs.mirror import mirroring
from workbench.runs.mirror.layout import Mirror


@pytest.fixture
def paused(tmp_path):
    """A run that is paused at step 40, and keeps 20 too."""
    run = wb.Run.open(shutil.copytree(uninterrupted().directory, tmp_path / "run"))
    shutil.rmtree(run.directory / "checkpoints" / "60")
    run.files.events.rewrite([event for event in run.files.events.read() if event["step"] <= 40])
    run.files.update_status(state="paused", step=40)
    return run


@pytest.fixture
def format_1(tmp_path):
    with tarfile.open(ROOT / "tests" / "migrate" / "released" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return wb.Run.open(tmp_path / "muon")


def contents(run):
    names = ("checkpoints/**/*", "damaged/*", "metrics.jsonl")
    return {path: path.is_file() and path.read_bytes() for name in names for path in run.directory.glob(name)}


def edit(path, change):
    path.write_text(change(path.read_text()))


EDITS = {
    "optimizer": lambda text: text[: text.index("optimizer:")],
    "checkpoint": lambda text: text[: text.index("checkpoint:")],
    "optimizer.learning_rate": lambda text: text.replace("learning_rate: 0.005", "learning_rate: 0.05"),
    "checkpoint.keep": lambda text: text.replace("keep: 3, ", ""),
    "empty": lambda text: "",
}


@pytest.mark.parametrize("key", EDITS)
def test_a_config_that_was_cut_or_edited_is_refused_and_can_be_written_anew(paused, key):
    before = contents(paused)
    edit(paused.directory / "config.yaml", EDITS[key])
    reopened = wb.Run.open(paused.directory)
    for go_on in (paused.train, reopened.train, reopened.start, reopened.resume):
        with pytest.raises(wb.WorkbenchError, match=rf"config\.yaml.*{key}"):
            go_on()
    assert (reopened.status.state, reopened.config, contents(paused)) == ("paused", uninterrupted().config, before)
    assert wb.Run.create(paused.directory, "tiny").files.reload_config() == uninterrupted().config


@pytest.mark.thorough
def test_no_cut_of_a_config_changes_the_experiment_or_what_is_kept(tmp_path, format_1):
    kept = {"checkpoint.keep": 50, "checkpoint.keep_every": 100}
    for run in (wb.Run.create(tmp_path / "new", wb.load_config("tiny", kept)), format_1):
        whole, config = (run.directory / "config.yaml").read_text(), run.config
        accepted = 0
        for length in range(0, len(whole) + 1)[::-7]:
            (run.directory / "config.yaml").write_text(whole[:length])
            try:
                read = run.files.reload_config()
            except wb.WorkbenchError as error:
                assert "config.yaml" in str(error)
            else:
                assert (read.experiment(), read.checkpoint) == (config.experiment(), config.checkpoint)
                accepted += 1
        assert accepted


def test_a_flag_that_is_left_out_keeps_every_checkpoint(tmp_path):
    def keep(source, **overrides):
        config = wb.load_config(source, {"checkpoint": overrides} if overrides else None)
        return wb.Run.create(tmp_path / "run", config).config.checkpoint.model_dump(include={"keep", "keep_every"})

    mine = Path(shutil.copy(ROOT / "configs" / "tiny.yaml", tmp_path))
    assert keep(mine, keep=50, keep_every=10) == {"keep": 50, "keep_every": 10}
    for _ in range(2):
        with pytest.warns(UserWarning, match="checkpoint.keep(_every)? stays"):
            assert keep(mine) == {"keep": 50, "keep_every": 10}
    assert keep(mine, keep=2, keep_every=None) == {"keep": 2, "keep_every": None}
    assert keep(mine)["keep"] == 3
    edit(mine, lambda text: text.replace("keep: 3", "keep: 1"))
    with pytest.warns(UserWarning, match="checkpoint.keep stays 3.*pass checkpoint.keep=1"):
        assert keep(mine)["keep"] == 3
    edit(tmp_path / "run" / "config.yaml", lambda text: text.replace("keep: 3,", "keep: 9,"))
    with pytest.warns(UserWarning, match="checkpoint.keep stays 9"):
        assert keep(mine)["keep"] == 9


def test_a_checkpoint_under_another_name_is_not_loaded(paused, tmp_path):
    other = paused.fork(tmp_path / "other", step=40)
    for source, reason in [(other.files.store.folder(40), "another run"), (paused.files.store.folder(20), "step 20")]:
        shutil.rmtree(paused.files.store.folder(40))
        shutil.copytree(source, paused.files.store.folder(40))
        with pytest.raises(wb.RunFailed, match=f"step 40 is damaged.*{reason}"):
            paused.restore(40)
    with pytest.warns(UserWarning, match="step 20 is used"):
        paused.train(progress=False)
    assert_same_losses(paused, uninterrupted(), tolerance=0)


def test_a_format_1_checkpoint_under_another_name_is_not_loaded(format_1):
    store = format_1.files.store
    shutil.copytree(store.folder(4), store.folder(8))
    assert store.find_damage(8) == "it holds step 4"
    shutil.rmtree(store.folder(4))
    shutil.copytree(format_1.directory.parent / "float16" / "checkpoints" / "4", store.folder(4))
    with pytest.raises(wb.RunFailed, match="another run"):
        recovery.choose_start(format_1.files, Group())


@pytest.mark.skipif(not os.path.exists("/proc/self/mem"), reason="reading that file gives a real I/O error")
def test_a_failure_to_read_is_no_damage(paused):
    file = paused.files.store.folder(40) / "state" / "_METADATA"
    rows = len(paused.metrics())
    file.unlink()
    file.symlink_to("/proc/self/mem")
    with pytest.raises(wb.RunFailed, match="_METADATA: Input/output error"):
        paused.train()
    assert (paused.checkpoints, len(paused.metrics())) == ([20, 40], rows)


@pytest.mark.thorough
def test_a_file_without_permission_is_no_damage(paused):
    before = contents(paused)
    (paused.files.store.folder(40) / "state" / "_METADATA").chmod(0)
    as_a_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    assert "_METADATA: Permission denied" in cli("resume", paused.directory, prefix=as_a_user, check=False).stderr
    (paused.files.store.folder(40) / "state" / "_METADATA").chmod(0o644)
    assert contents(paused) == before


def test_pruning_leaves_links_strangers_and_what_was_kept_by_hand(paused, tmp_path):
    store = paused.files.store
    elsewhere = shutil.move(store.folder(20), tmp_path / "other disk")
    store.folder(20).symlink_to(elsewhere)
    shutil.copytree(elsewhere, store.folder(7))
    store.keep(40)
    run = wb.Run.create(paused.directory, wb.load_config("tiny", {"checkpoint": {"every": 5, "keep": 1}}))
    run.train(progress=False)
    assert run.checkpoints == [7, 20, 40, 60] and store.find_damage(20) is None
    elsewhere.rename(tmp_path / "unmounted")
    with pytest.raises(wb.RunFailed, match="links to .*other disk"):
        run.restore(20)


def test_a_step_that_is_pruned_while_it_is_read(paused, tmp_path, monkeypatch):
    def prune_first(read, step):
        def racing(*arguments):
            shutil.rmtree(paused.files.store.folder(step), ignore_errors=True)
            return read(*arguments)

        return racing

    shutil.copytree(uninterrupted().files.store.folder(60), paused.files.store.folder(60))
    monkeypatch.setattr(arrays, "load", prune_first(arrays.load, 60))
    assert_same_state(paused.restore(), uninterrupted().restore(40))
    monkeypatch.setattr(store, "find_wrong_file", prune_first(store.find_wrong_file, 20))
    with pytest.raises(wb.WorkbenchError, match="no longer kept"):
        paused.fork(tmp_path / "fork", step=20)
    assert not (tmp_path / "fork").exists()


def test_another_hosts_checkpoint_is_waited_for(paused, tmp_path):
    """NFS may hide it for a minute. Here its folder shows late, and one of its files later still."""
    folder = paused.files.store.folder(40)
    (folder / "state" / "_METADATA").rename(tmp_path / "file")
    folder.rename(tmp_path / "folder")
    paused.files.log_event("checkpoint", 40, hosts=["another-host"])
    threading.Timer(0.2, (tmp_path / "folder").rename, [folder]).start()
    threading.Timer(0.5, (tmp_path / "file").rename, [folder / "state" / "_METADATA"]).start()
    assert recovery.choose_start(paused.files, Group()) == 40


def test_every_file_is_verified_by_exactly_one_process(paused):
    content = paused.files.store.read_manifest(40)
    folder = paused.files.store.folder(40)
    on_disk = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    for size in (1, 2, 3, 50):
        dealt = [name for rank in range(size) for name in store.deal_files(content, rank, size)]
        assert sorted(dealt) == sorted(on_disk - {"manifest.json"})


def test_a_shard_that_the_first_host_did_not_see_fails_the_save():
    reports = [
        {"files": {}, "chunks written": 4, "chunks indexed": indexed, "arrays not indexed": []} for indexed in (4, 0)
    ]
    with pytest.raises(wb.RunFailed, match="only 4 of the 8"):
        arrays.join_shares(reports)


def test_orbax_waits_for_a_slow_host():
    from orbax.checkpoint._src.multihost import multihost
    from orbax.checkpoint.experimental.v1._src.synchronization import multihost as multihost_v1

    arrays.Saver(uninterrupted().files.store, Group(0, 2)).close()
    assert min(multihost.coordination_timeout(), multihost_v1.coordination_timeout()) > 24 * 3600


@pytest.mark.parametrize("url", ["s3://bucket/run", Path("gs://bucket/run"), "simplecache::s3://bucket/run"])
def test_a_url_is_no_directory(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for use in (lambda: wb.Run.create(url, "tiny"), lambda: uninterrupted().fork(url), lambda: wb.Run.open(url)):
        with pytest.raises(wb.WorkbenchError, match="checkpoint.remote"):
            use()
    assert not os.listdir()


def test_runs_inside_their_data_folder(tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox " * 200)
    config = wb.load_config("tiny", {"data.path": str(tmp_path)})
    first, second = (wb.Run.create(tmp_path / "runs" / name, config) for name in "ab")
    assert [first.train(until, devices=1, progress=False).step for until in (1, 2)] == [1, 2]
    assert first.files.record.inputs.fingerprint == second.files.record.inputs.fingerprint


@pytest.mark.parametrize(
    "name, value",
    [("temperature", float("nan")), ("temperature", "hot"), ("tokens", -1), ("tokens", 10**12), ("seed", 0.5)]
    + [("prompt", None), ("prompt", [1.5]), ("prompt", []), ("step", "last")],
)
def test_bad_arguments_to_sample(name, value):
    with pytest.raises(wb.WorkbenchError, match=name):
        uninterrupted().sample(**{name: value})


def test_bad_arguments_to_create_and_fork(tmp_path):
    for call, cause in [
        (lambda: wb.load_config("tiny", {"train.batch_size": 100_000_000}), "train.batch_size"),
        (lambda: wb.load_config("tiny", ["train.steps=4"]), "dotted key"),
        (lambda: wb.load_config("tiny", {"checkpoint": "s3://key:secret@bucket"}), r"s3://\*\*\*@bucket"),
        (lambda: wb.Run.create(None, "tiny"), "must be a path"),
        (lambda: uninterrupted().fork(tmp_path / "fork", overrides="seed=1"), "dotted key"),
        (lambda: uninterrupted().export(7), "must be a path"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=cause):
            call()


def test_a_full_disk_at_create(tmp_path, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(wb.WorkbenchError, match="Cannot create .*run.*No space left"):
        wb.Run.create(tmp_path / "run", "tiny")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "name, change",
    [
        ("status.json", lambda text: text.replace("{", '{"colour": 1, ')),
        ("status.json", lambda text: text.replace('"step": 40', '"step": "forty"')),
        ("status.json", lambda text: "[]"),
        ("metrics.jsonl", lambda text: text + "[1, 2]\n"),
        ("metrics.jsonl", lambda text: '{"loss": 1}\n' + text),
        ("events.jsonl", lambda text: text + "7\n"),
        ("run.json", lambda text: text.replace('"id"', '"name"')),
        ("run.json", lambda text: "null"),
    ],
)
def test_a_damaged_record_is_named(paused, name, change):
    edit(paused.directory / name, change)
    with pytest.raises(wb.WorkbenchError, match=f"{name} is damaged"):
        run = wb.Run.open(paused.directory)
        repr(run), run.goodput()


def test_a_long_log_is_sampled(tmp_path):
    log = wb.Run.create(tmp_path, "tiny").files.metrics
    rows = [{"step": step, "seconds": 1 + (step % 50 == 0) * 9, "time": time.time()} for step in range(1, 200_001)]
    log.path.write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 2000')
    sample, weight = log.sample()
    assert log.last() == rows[-1] and len(sample) < len(rows)
    assert weight * sum(row["seconds"] for row in sample) == pytest.approx(sum(r["seconds"] for r in rows), rel=0.02)


@pytest.mark.thorough
def test_one_of_each_fault_and_slip(tmp_path):
    counts = soak_mixed.soak(tmp_path, len(soak_mixed.KINDS))
    assert counts["(checkpoints restored)"] > len(soak_mixed.KINDS)


def test_a_checkpoint_by_hand_of_an_idle_run_keeps_the_step_that_it_goes_on_from_and_in_the_mirror(paused, tmp_path):
    run = wb.Run.create(paused.directory, paused.config.override({"checkpoint.remote": str(tmp_path / "mirror")}))
    mirroring.catch_up(run.files)
    run.checkpoint()
    assert [upload.step for upload in Mirror(run.config.checkpoint.remote).kept()] == [40]
    (run.files.store.folder(40) / "KEEP").unlink()
    shutil.copytree(run.files.store.folder(20), run.files.store.folder(50))
    with pytest.warns(UserWarning, match="step 50 is damaged"):
        run.checkpoint()
    assert [path.parent.name for path in run.directory.glob("checkpoints/*/KEEP")] == ["40"]


def test_a_part_of_a_checkpoint_on_a_disk_that_is_not_mounted_is_no_damage(paused, tmp_path):
    state = paused.files.store.folder(40) / "state"
    state.rename(tmp_path / "unmounted")
    state.symlink_to(tmp_path / "disk")
    before = contents(paused)
    with pytest.raises(wb.RunFailed, match="state links to .*disk, which is not there"):
        recovery.choose_start(paused.files, Group())
    assert contents(paused) == before
    shutil.rmtree(paused.directory / "checkpoints")
    (paused.directory / "checkpoints").symlink_to(tmp_path / "disk")
    with pytest.raises(wb.RunFailed, match="checkpoints links to"):
        recovery.choose_start(paused.files, Group())


@pytest.mark.parametrize("key", ["settings", "code"])
def test_a_wrong_value_in_the_record_is_named(paused, key):
    edit(paused.directory / "run.json", lambda text: json.dumps(json.loads(text) | {key: 3}))
    with pytest.raises(wb.WorkbenchError, match=f"run.json is damaged: its {key}"):
        wb.Run.open(paused.directory)
