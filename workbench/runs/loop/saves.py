"""The loop's dealings with checkpoints: which one it starts from, and saving, reporting and pruning new ones."""

import functools
import time
from typing import Any

from workbench.disk import flush
from workbench.runs import hooks
from workbench.runs.checkpoints.arrays import Saver
from workbench.runs.directory.code import manifest_entries
from workbench.runs.directory.recovery import choose_start
from workbench.runs.directory.run_directory import RunDirectory
from workbench.runs.group import Group
from workbench.runs.loop.recorder import Recorder
from workbench.runs.loop.trainer import Trainer
from workbench.runs.mirror.mirroring import Mirroring


class Saves:
    """All processes of a group call each method together."""

    def __init__(self, run: RunDirectory, group: Group, record: Recorder):
        self._group = group
        self._run = run
        self._record = record
        self._saver = Saver(run.store, group.channel("saving"))
        self._mirroring: Mirroring | None = None
        self._saved: int | None = None

    def choose(self) -> int | None:
        """Returns the newest good step, or None if the run has never saved."""
        self._saved = choose_start(self._run, self._group)
        return self._saved

    def begin(self) -> None:
        """Call once the state has been loaded, and before the first step."""
        if self._group.leader and self._run.config.checkpoint.remote:
            self._mirroring = Mirroring(self._run)

    def save(self, trainer: Trainer, step: int, wait: bool = True, by_hand: bool = False) -> None:
        """Saves `step`, unless it is saved. One that was asked for `by_hand` is never pruned."""
        began = time.perf_counter()
        is_new = self._saved != step
        self._record.flush()
        if is_new:
            trainer.check_finite(step)
            publish = functools.partial(self._publish, step, self._record.row, self._record.trained_by or trainer.code)
            self._saver.start(trainer.program.to_stored(trainer.state), step, publish)
            self._saved = step
        if wait:
            self._saver.wait()
        if by_hand and self._group.leader:
            self._run.store.keep(step)
            self._mirror(step)
        if is_new:
            self._record.event("saving", step, seconds=time.perf_counter() - began)

    def _publish(
        self, step: int, row: dict[str, Any] | None, code: dict[str, bytes], files: dict[str, Any], hosts: list[str]
    ) -> None:
        """Publishes a staged checkpoint, and only then reports it and prunes older ones."""
        run = self._run
        run.check_in_place()
        flush(run.metrics.path)
        run.store.publish(step, row, files, manifest_entries(code, hooks.named_paths(run.config.hooks().values())))
        run.log_event("checkpoint", step, hosts=hosts)
        self._mirror(step)
        try:
            run.store.prune(step, run.retention)
        except OSError as error:
            run.log_event("unpruned", step, message=f"An old checkpoint could not be deleted: {error}")

    def _mirror(self, step: int) -> None:
        if self._mirroring:
            self._mirroring.add(step)

    def check(self) -> None:
        """Raises the error of a save that has failed."""
        self._saver.check()

    def close(self) -> None:
        """Lets a save that has begun complete, and waits for its upload."""
        self._saver.close()
        if self._mirroring:
            self._mirroring.close()
