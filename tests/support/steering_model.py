"""Random commands and faults on a real run, checked against the model of docs/steering.md.

python tests/support/steering_model.py --actions 200 --seed 1
"""

import argparse
import collections
import concurrent.futures
import contextlib
import random
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from helpers import eventually, processes_of

import workbench as wb
from workbench.runs.checkpoints.store import KEEP

# Meshes on which steered_task.py cannot work, with a part of the reason.
BAD_MESHES = {
    "tensor=-1": "no model here",
    "data=-1": "no model here",
    "expert=-1": "does not fit in memory",
    "data=-1,tensor=1": "SIGKILL",
    "tensor=-1,data=1": "no step here",
}
AFTER = {
    "pause": {"running": "paused"},
    "stop": {"running": "stopped", "paused": "stopped"},
}


def create(directory, **overrides):
    settings = {"train.task": f"{Path(__file__).parent / 'steered_task.py'}:build", "train.steps": 10**6}
    settings |= {"train.tensorboard": False, "checkpoint.every": 200, "checkpoint.keep": 1}
    settings |= {"elastic.max_retries": 1000}
    settings |= {key.replace("__", "."): value for key, value in overrides.items()}
    return wb.Run.create(directory, wb.load_config("tiny", settings))


class Model:
    """Each action steers the run, and says what that should lead to. `check` compares the two."""

    def __init__(self, run, seed, processes=(1, 2)):
        self.run = run
        self.random = random.Random(seed)
        self.process_counts = processes
        self.state = "running"
        self.has_workers = True
        self.place = self.any_place()
        self.kept = set()
        self.saved = 0
        run.start(**self.place)

    def any_place(self):
        return {"devices": self.random.choice([2, 4]), "processes": self.random.choice(self.process_counts)}

    def pause(self):
        self.run.pause()
        self.state = AFTER["pause"].get(self.state, self.state)

    def stop(self):
        self.run.stop()
        self.state = AFTER["stop"].get(self.state, self.state)
        self.has_workers = False

    def resume(self):
        self.run.resume()
        self.state = "running"
        self.has_workers = True

    def resume_until(self):
        if self.state != "running":
            until = self.run.status.step + 3
            self.place = self.any_place()
            self.run.resume(until=until, **self.place)
            assert self.run.wait(timeout=120).step == until
            self.state = "paused"
            self.has_workers = True

    def checkpoint(self):
        before = self.run.status.step
        self.run.checkpoint()
        marked = {int(mark.parent.name) for mark in self.run.directory.glob(f"checkpoints/*/{KEEP}")}
        assert self.state == "failed" or max(marked, default=0) >= before
        self.kept |= marked

    def resize(self):
        self.place = self.any_place()
        status = self.run.resize(**self.place)
        assert (status.devices, status.processes) == (self.place["devices"], self.place["processes"])

    def resize_to_a_bad_mesh(self, mesh=None, place=None):
        if self.has_workers:
            mesh = mesh or self.random.choice(list(BAD_MESHES))
            place = place or self.random.choice([self.place, self.any_place()])
            with pytest.raises(wb.WorkbenchError) as refusal:
                self.run.resize(mesh=mesh, **place)
            lost_while_paused = self.state == "paused" and "were lost" in str(refusal.value)
            assert BAD_MESHES[mesh] in str(refusal.value) or "were lost" in str(refusal.value), refusal.value
            if lost_while_paused:
                eventually(lambda: not self.run.files.alive)
                self.has_workers = False

    def two_clients(self, second=None, place=None):
        """A resize, and a moment later another client's command, which must hold."""
        place = place or self.any_place()
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            resizing = thread.submit(wb.Run.open(self.run.directory).resize, **place)
            time.sleep(0.1)
            second = second or self.random.choice([self.pause, self.stop, self.checkpoint, self.resume])
            second()
        if error := resizing.exception():
            assert second == self.stop and "stopped" in str(error), error
        else:
            self.place = place

    def kill_a_worker(self):
        if self.has_workers:
            workers = processes_of(self.run, "worker")
            self.random.choice(workers).kill()
            eventually(lambda: not any(worker.is_running() for worker in workers))
            self.has_workers = self.state == "running"

    def kill_everything(self):
        for process in processes_of(self.run, "supervisor") + processes_of(self.run, "worker"):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        eventually(lambda: not self.run.files.alive)
        self.state = "failed" if self.state == "running" else self.state
        self.has_workers = False

    def remove_a_worker(self):
        if self.state != "running":
            with pytest.raises(wb.WorkbenchError, match="only while"):
                self.run.remove_worker()
            return
        self.run.remove_worker()
        eventually(lambda: "Waiting for" in self.run.status.message)
        with pytest.raises(wb.WorkbenchError, match="can only pause or stop"):
            self.run.checkpoint()
        then = self.random.choice([self.run.add_worker, self.pause, self.stop])
        then()
        self.has_workers = self.state == "running"

    def damage_a_command(self):
        text = self.random.choice([b"", b"[1]", b'{"name": "dance"}', b'{"name": "resize", "devices": "x"}', b"\xff"])
        (self.run.files.folder("commands") / f"{time.time_ns()}-damaged.json").write_bytes(text)

    def check(self):
        run = self.run
        if self.state == "running":
            eventually(lambda: run.status.state != "starting")
            run.wait(run.status.step + 2, timeout=120)
        status = run.status
        assert (status.state, status.mesh) == (self.state, f"fsdp={self.place['devices']}"), status
        assert status.processes == self.place["processes"]
        eventually(lambda: run.files.alive == self.has_workers, seconds=60)
        newest = max(run.checkpoints, default=0)
        assert newest >= self.saved and self.kept <= set(run.checkpoints)
        assert self.state not in ("paused", "stopped") or status.step == newest
        self.saved = newest
        rows = run.files.metrics.read()
        assert [(row["step"], row["loss"]) for row in rows] == [(step, step) for step in range(1, len(rows) + 1)]
        assert not [file for file in run.directory.glob("commands/*") if "damaged" not in file.name]


WEIGHTS = {
    Model.pause: 3,
    Model.stop: 1,
    Model.resume: 5,
    Model.resume_until: 1,
    Model.checkpoint: 2,
    Model.resize: 3,
    Model.resize_to_a_bad_mesh: 3,
    Model.two_clients: 3,
    Model.kill_a_worker: 1,
    Model.kill_everything: 1,
    Model.remove_a_worker: 1,
    Model.damage_a_command: 1,
}


def play(directory, actions, seed, processes=(1, 2)):
    """Returns how often each action was taken."""
    model = Model(create(directory), seed, processes)
    chosen = model.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=actions)
    try:
        model.check()
        for number, action in enumerate(chosen, 1):
            print(f"{number}: {action.__name__} when {model.state} on {model.place}", flush=True)
            action(model)
            model.check()
    finally:
        model.run.stop()
    return collections.Counter(action.__name__ for action in chosen)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actions", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(dict(play(Path(folder) / "run", options.actions, options.seed)))
