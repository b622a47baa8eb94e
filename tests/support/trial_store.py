"""A store in memory that can be made to fail, and small runs that are mirrored to it."""

import os

from fsspec.implementations.memory import MemoryFileSystem
from helpers import eventually

import workbench as wb
from workbench.runs.checkpoints.store import flush_and_hash
from workbench.runs.mirror import layout
from workbench.runs.mirror.mirroring import Mirroring
from workbench.runs.mirror.uploads import mirrored_step

SECRET = "hunter2"


class Store(MemoryFileSystem):
    """Calls `before(verb, path)` first, which may raise or wait."""

    protocol = "trial"
    before = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("trial://"))

    def pipe_file(self, path, value, **options):
        Store.before("write", path)
        super().pipe_file(path, value, **options)

    def put_file(self, source, path):
        Store.before("write", path)
        super().put_file(source, path)

    def rm_file(self, path):
        if Store.before("delete", path) != "ignore":  # as s3fs does with a refusal
            super().rm_file(path)

    def get_file(self, path, target):
        Store.before("read", path)
        super().get_file(path, target)


def create(folder, url, **overrides):
    text = folder.parent / "text.txt"
    text.write_text("the quick brown fox " * 500)
    changes = {"checkpoint.remote": url, "data.path": str(text)}
    changes |= {key.replace("__", "."): value for key, value in overrides.items()}
    return wb.Run.create(folder, wb.load_config("tiny", changes)).files


def publish(run, step, mirror=None):
    """Does what the loop does at a checkpoint."""
    run.metrics.append({"step": step, "loss": 1 / step, "seconds": 1.0, "time": 0.0})
    staged = run.store.staged(step)
    (staged / "state").mkdir(parents=True)
    files = [staged / "state" / name for name in "ab"]
    for file in files:
        file.write_bytes(os.urandom(100))
    run.store.publish(step, None, flush_and_hash(staged, files))
    run.log_event("checkpoint", step)
    if mirror:
        mirror.add(step)
    run.store.prune(step, run.retention)


def train(run, *steps):
    mirror = Mirroring(run)
    for step in steps:
        publish(run, step, mirror)
        eventually(lambda step=step: mirrored_step(run) == step, 20)
    mirror.close()


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def steps_at(url):
    return [upload.step for upload in layout.Mirror(url).uploads()]
