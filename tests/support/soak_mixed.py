"""Puts one run through seeded faults and slips, each followed by a new trainer, and checks that nothing is lost.

python tests/support/soak_mixed.py 1000 [SEED]

Trainers are real processes, forked from one that has imported JAX. After each fault, every new checkpoint is restored
and compared with NumPy's state, and after a trainer that ends by itself, so is the mirror's newest.
"""

import collections
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import soak_task
import yaml
from helpers import eventually
from odd_names import odd_name
from soak_task import LIMIT_SECONDS, advance, batch

import workbench as wb
from workbench.runs.mirror.fetching import fetch
from workbench.runs.mirror.layout import Mirror
from workbench.runs.mirror.uploads import read_state

KEEP = 4  # given as a flag, over the file's 1
CONFIG = {
    "train": {"task": f"{soak_task.__file__}:build", "steps": 10**7},
    "checkpoint": {"every": 3, "keep": 1},
    "elastic": {"idle_seconds": 0},
}
FOR_EVER = 10**6


class Soak:
    """Each public method but `suffer` and `finish` is one kind of fault or slip."""

    def __init__(self, folder, seed):
        self.folder, self.rng = folder, random.Random(seed)
        self.processes = multiprocessing.get_context("forkserver")
        self.processes.set_forkserver_preload(["workbench.runs.workers.inline", "workbench.runs.run", "helpers"])
        self.errors = self.processes.SimpleQueue()
        (folder / "config.yaml").write_text(yaml.safe_dump(CONFIG))
        self.mirror = folder / f"mirror {odd_name(self.rng)}"
        flags = {"checkpoint.keep": KEEP, "checkpoint.remote": self.mirror}
        self.run = wb.Run.create(folder / "run", wb.load_config(folder / "config.yaml", flags))
        self.state, self.digests, self.losses, self.restored = batch(0), [None], [], set()
        self.store = self.run.files.store
        self.owed, self.protected, self.events_seen = set(), set(), 0
        self.counts = collections.Counter()
        self._leg(steps=3 * KEEP)
        self.stranger = self.run.fork(folder / "stranger")
        self._check()

    def _start(self, steps=None, **options):
        until = steps and max(self.owed, default=0) + steps
        devices = self.rng.choice([1, 2, 3, 6])
        arguments = (self.run.directory, self.folder / "config.yaml", devices, until, self.errors)
        trainer = self.processes.Process(target=soak_task.train, args=arguments, kwargs=options)
        began = time.time()
        trainer.start()
        if steps is None:
            eventually(lambda: self.run.status.state == "running" and self.run.status.updated > began, pause=0.002)
        return trainer

    def _leg(self, steps=4, refused=None, **options):
        self._wait_for(self._start(steps, **options), refused)

    def _wait_for(self, trainer, refused=None):
        trainer.join()
        error = None if self.errors.empty() else self.errors.get()
        assert trainer.exitcode == 0 and (refused in str(error) if refused else error is None), error
        if not refused:
            self._check_the_mirror()

    def _signal(self, number, staged=None, within=0.0):
        trainer = self._start()
        staging = self.run.directory / "staging"
        if staged:
            eventually(lambda: staging.exists() and any(map(staged, os.listdir(staging))), pause=0)
        time.sleep(self.rng.uniform(0, within))
        os.kill(trainer.pid, number)
        trainer.join()
        for name in os.listdir(staging) if staging.exists() else []:
            self.counts[f"(left a {'pruning' if name.startswith('pruned') else 'save'} unfinished)"] += 1

    def _damage(self, spoil):
        step = max(self.run.checkpoints)
        spoil(
            step, self.store.folder(step) / self.rng.choice([*self.store.read_manifest(step)["files"], "manifest.json"])
        )
        set_aside = len(list(self.run.directory.glob("damaged/*")))
        self.owed.discard(step)
        self.protected.discard(step)
        self._leg()
        assert len(list(self.run.directory.glob("damaged/*"))) == set_aside + 1

    def _replace(self, step, source):
        shutil.rmtree(self.store.folder(step))
        shutil.copytree(source, self.store.folder(step))

    def _spoil_for_a_leg(self, path, spoil, refused):
        whole = path.read_bytes()
        before = (self.run.checkpoints, self.run.files.metrics.path.read_bytes())
        spoil(path)
        self._leg(refused=refused)
        path.unlink()
        path.write_bytes(whole)
        assert (self.run.checkpoints, self.run.files.metrics.path.read_bytes()) == before

    def kill_at_random(self):
        self._signal(signal.SIGKILL, within=0.3)

    def kill_while_saving(self):
        self._signal(signal.SIGKILL, lambda name: name[0].isdigit(), within=0.05)

    def kill_while_pruning(self):
        self._signal(signal.SIGKILL, lambda name: name.startswith("pruned"))

    def terminate(self):
        self._signal(signal.SIGTERM, within=0.2)
        assert self.run.status.step == max(self.run.checkpoints)

    def checkpoint_by_hand(self):
        trainer = self._start()
        before = set(self.run.directory.glob("checkpoints/*/KEEP"))
        self.run.checkpoint()
        (marker,) = set(self.run.directory.glob("checkpoints/*/KEEP")) - before or [max(before, key=os.path.getmtime)]
        self.protected.add(int(marker.parent.name))
        trainer.kill()
        trainer.join()

    def add_a_byte(self):
        self._damage(lambda _, file: file.write_bytes(file.read_bytes() + b"\1"))

    def delete_a_file(self):
        self._damage(lambda _, file: file.unlink())

    def put_another_step_in_place(self):
        self._damage(lambda step, _: self._replace(step, self.store.folder(self.run.checkpoints[-2])))

    def put_another_run_in_place(self):
        self._damage(lambda step, _: self._replace(step, self.stranger.files.store.folder(3 * KEEP)))

    def fail_to_read(self):
        def break_reading(path):
            path.unlink()
            path.symlink_to("/proc/self/mem")

        newest = self.store.folder(max(self.run.checkpoints))
        self._spoil_for_a_leg(newest / "state" / "_METADATA", break_reading, "Input/output error")

    def cut_the_config(self):
        path = self.run.directory / "config.yaml"
        length = self.rng.randrange(path.read_text().index("elastic:"))
        self._spoil_for_a_leg(path, lambda path: os.truncate(path, length), "config.yaml")

    def edit_the_config(self):
        edited = (self.run.directory / "config.yaml").read_text().replace("seed: 0", "seed: 1")
        self._spoil_for_a_leg(self.run.directory / "config.yaml", lambda path: path.write_text(edited), "seed")

    def leave_out_a_flag(self):
        self._leg(overrides={})

    def refuse_writes(self):
        self._leg(file_limit=20_000, refused="File too large")

    def tear_the_metrics(self):
        with self.run.files.metrics.path.open("a") as file:
            file.write('{"step": 12, "lo')
        self._leg()

    def empty_the_status(self):
        (self.run.directory / "status.json").write_text("")
        self._leg()

    def move_a_checkpoint_behind_a_link(self):
        step = self.run.checkpoints[-2]
        if not self.store.folder(step).is_symlink():
            self.store.folder(step).symlink_to(
                shutil.move(self.store.folder(step), self.folder / f"moved-{time.time()}")
            )
        self.protected.add(step)
        self._leg()

    def _count_events(self, name):
        return sum(event["event"] == name for event in self.run.files.events.read())

    def _new_step(self):
        """Returns a step that has not hung before, and that is not the first of the next trainer."""
        self._leg()
        self._check()
        return max(self.run.checkpoints) + 3

    def _hang_and_restart(self, first_seconds, second_seconds):
        step = self._new_step()
        before = self._count_events("hung")
        worker = self._start(4, delay=(step, first_seconds), own=True)
        worker.join()
        assert worker.exitcode == os.EX_TEMPFAIL
        self._leg(delay=(step, second_seconds), own=True)
        assert self._count_events("hung") == before + 1

    def hang_in_a_batch(self):
        self._hang_and_restart(FOR_EVER, 0)

    def slow_a_workers_batch(self):
        self._hang_and_restart(2 * LIMIT_SECONDS, 2 * LIMIT_SECONDS)

    def slow_a_scripts_batch(self):
        before = self._count_events("hung")
        self._leg(delay=(max(self.run.checkpoints) + 3, 2 * LIMIT_SECONDS))
        assert self._count_events("hung") == before

    def suspend_during_a_batch(self):
        """Either the worker alone is stopped, or its children too, as in a container that is paused."""
        step = self._new_step()
        before = self._count_events("hung")
        worker = self._start(4, delay=(step, 0.4), own=True)
        eventually(lambda: self.run.status.step >= step - 2, pause=0.002)
        process = psutil.Process(worker.pid)
        suspended = [process, *(process.children() if self.rng.random() < 0.5 else [])]
        for each in suspended:
            each.suspend()
        time.sleep(2 * LIMIT_SECONDS)
        for each in suspended:
            each.resume()
        self._wait_for(worker)
        assert self._count_events("hung") == before

    def stop_a_hung_run(self):
        step = max(self.run.checkpoints) + 3
        trainer = self._start(delay=(step, FOR_EVER))
        eventually(lambda: self.run.status.step >= step - 2)  # the step before it may be in flight
        assert self.run.stop().state == "stopped"
        trainer.join()

    def rename_the_run(self):
        self.run = wb.Run.open(self.run.directory.rename(self.folder / f"run {odd_name(self.rng)}"))
        self.store = self.run.files.store
        self._leg()

    def delete_the_mirror(self):
        self._leg()
        shutil.rmtree(self.mirror / self.rng.choice(["", "uploads", "manifests"]))
        before = self._count_events("mirror")
        self._leg()
        assert self._count_events("mirror") > before

    def fill_the_mirror(self):
        before = self._count_events("mirror")
        self._leg(store="full")
        assert self._count_events("mirror") > before and not read_state(self.run.files).problem
        assert len(os.listdir(self.mirror / "uploads")) == len(Mirror(f"file://{self.mirror}").uploads())

    def refuse_deletions_from_the_mirror(self):
        self._leg(store="keeps")
        assert "Cannot delete" in read_state(self.run.files).problem

    def _assert_restores(self, run, step):
        while len(self.digests) <= step:
            self.state, total = advance(self.state, batch(len(self.digests)))
            self.digests.append(hash(self.state.tobytes()))
            self.losses.append(total % 65521)
        assert hash(np.asarray(run.restore(step, devices=1)).tobytes()) == self.digests[step], step

    def _check_the_mirror(self):
        """It has every checkpoint that the run must keep, and its newest restores."""
        newest = max(self.run.checkpoints)
        mirrored = {upload.step for upload in Mirror(f"file://{self.mirror}").whole_uploads()}
        by_hand = {int(marker.parent.name) for marker in self.run.directory.glob("checkpoints/*/KEEP")}
        assert {newest} | by_hand <= mirrored, (newest, by_hand, mirrored)
        fetched = wb.Run.open(fetch(str(self.mirror), self.folder / "fetched", newest))
        self._assert_restores(fetched, newest)
        shutil.rmtree(fetched.directory)
        self.counts["(checkpoints fetched and restored)"] += 1

    def _check(self):
        """A reported checkpoint is whole, until enough newer ones are. A protected one always is."""
        events = self.run.files.events.read()
        self.owed |= {event["step"] for event in events[self.events_seen :] if event["event"] == "checkpoint"}
        self.events_seen = len(events)
        present = self.run.checkpoints
        self.owed = {step for step in self.owed if sum(later > step for later in present) < KEEP}
        assert self.owed and self.owed | self.protected <= set(present), (self.owed, self.protected, present)
        assert not any(map(self.store.find_damage, self.owed))
        for step in self.owed:
            if (manifest := (self.store.folder(step) / "manifest.json").read_bytes()) not in self.restored:
                self._assert_restores(self.run, step)
                self.restored.add(manifest)

    def suffer(self, kind):
        getattr(self, kind)()
        self.counts[kind.replace("_", " ")] += 1
        self._check()

    def finish(self):
        self._leg()
        self._check()
        for step in self.run.checkpoints:
            self._assert_restores(self.run, step)
        assert list(self.run.metrics().loss) == self.losses[: self.run.status.step]
        totals = {"(steps)": self.run.status.step, "(checkpoints restored)": len(self.restored)}
        return dict(sorted(self.counts.items())) | totals


KINDS = [name for name in vars(Soak) if not name.startswith("_") and name not in ("suffer", "finish")]


def soak(folder, count, seed=0):
    """Returns how often each kind happened. They come in shuffled rounds, so each is as frequent as another."""
    soaked = Soak(folder, seed)
    order = [kind for _ in range(0, count, len(KINDS)) for kind in soaked.rng.sample(KINDS, len(KINDS))]
    for kind in order[:count]:
        soaked.suffer(kind)
    return soaked.finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print("Nothing was lost:", soak(Path(folder), *map(int, sys.argv[1:])))
