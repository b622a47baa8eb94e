"""Kills a trainer with SIGKILL at seeded random moments, and checks that nothing is lost.

python tests/support/soak_kills.py 100
"""

import collections
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from helpers import assert_same_losses, assert_same_state, eventually, popen

import workbench as wb


def soak(folder, kills, seed=0):
    """Returns how many kills were aimed at each moment, and how many left a save or a pruning unfinished."""
    config = wb.load_config("tiny", {"train.steps": 100_000, "checkpoint.every": 5, "checkpoint.keep": 2})
    run, rng, counts = wb.Run.create(folder / "killed", config), random.Random(seed), collections.Counter()

    def staged():
        return os.listdir(run.directory / "staging") if (run.directory / "staging").exists() else []

    for kill in range(kills):
        moment, started = ("at random", "saving", "pruning")[kill % 3], time.time()
        process = popen("resume", run.directory, "--devices=1")
        eventually(lambda: run.status.state == "running" and run.status.updated > started)  # noqa: B023
        if moment != "at random":
            eventually(lambda: any(name.startswith("pruned") == (moment == "pruning") for name in staged()), pause=0)  # noqa: B023
        time.sleep(rng.uniform(0, {"at random": 0.6, "saving": 0.05, "pruning": 0}[moment]))
        process.kill()
        process.communicate()
        counts[f"aimed {moment}"] += 1
        counts.update(
            {
                "left a pruning unfinished" if name.startswith("pruned") else "left a save unfinished"
                for name in staged()
            }
        )
        reported = [event["step"] for event in run.files.events.read() if event["event"] == "checkpoint"]
        assert max(run.checkpoints, default=0) >= max(reported, default=0) and run.status.state == "failed"
        assert not any(run.files.store.find_damage(step) for step in run.checkpoints)
    last = counts["steps"] = run.status.step + 3
    reference = wb.Run.create(folder / "reference", config.override({"checkpoint.every": last}))
    for each in (run, reference):
        each.train(until=last, devices=1, progress=False)
    assert_same_losses(run, reference, tolerance=0)
    assert_same_state(run.restore(), reference.restore())
    return dict(counts)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print("Nothing was lost:", soak(Path(folder), int(sys.argv[1])))
