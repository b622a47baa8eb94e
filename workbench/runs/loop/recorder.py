"""What the loop writes to the run directory: status, events, metrics and checkpoints."""

import dataclasses
import functools
import json
import time
import warnings
from typing import Any

import jax

from workbench.devices import runtime
from workbench.disk import flush, write_atomically
from workbench.errors import WorkbenchError
from workbench.runs import hooks
from workbench.runs.checkpoints.arrays import Saver
from workbench.runs.directory import code
from workbench.runs.directory.code import manifest_entries
from workbench.runs.directory.recovery import choose_start
from workbench.runs.directory.run_directory import RunDirectory
from workbench.runs.group import Group
from workbench.runs.loop.outputs import EventFiles, Progress, RowWriter
from workbench.runs.loop.trainer import Trainer
from workbench.runs.mirror.mirroring import Mirroring
from workbench.runs.training.program import Program


class Recorder:
    """Keeps the metrics, events, status and layout up to date.

    Attributes:
      row: The latest row of metrics.
      trained_by: The user's files that took that step, if this process took it.
    """

    def __init__(self, run: RunDirectory, leader: bool, progress: bool):
        self._run = run
        self._leader = leader
        self._progress = Progress(run.config, progress)
        self._event_files = EventFiles(run.path / "tensorboard") if run.config.train.tensorboard and leader else None
        self._rows = RowWriter(run)
        self.row: dict[str, Any] | None = None
        self.trained_by: dict[str, bytes] = {}

    def event(self, name: str, step: int, **details: Any) -> None:
        if self._leader:
            self._run.log_event(name, step, **details)

    def state(self, state: str, step: int, until: int | None, message: str = "") -> None:
        if self._leader:
            self.flush()
            self._run.set_state(state, message, step=step, until=until)

    def begin(self, step: int) -> None:
        """Drops the rows of steps that will be done again. The checkpoint holds its own step's row."""
        if not self._leader:
            return
        run = self._run
        run.store.clear_unfinished()
        run.reserve_space()
        run.write_record()
        self.row = run.store.read_manifest(step)["metrics"] if step else None
        rows = run.metrics.read()
        if lost := [row for row in rows if row["step"] > step]:
            run.log_event("redo", step, steps=len(lost), seconds=sum(row.get("seconds", 0) for row in lost))
        kept = [row for row in rows if row["step"] < step] + ([self.row] if self.row else [])
        run.metrics.rewrite(kept)
        if self._event_files:
            self._event_files.start(kept)

    def pin_data(self, program: Program) -> None:
        """Records the fingerprint of a task's data, and refuses another. Every process checks the data that it sees."""
        if program.task.fingerprint is None:
            return
        found = str(program.call(program.task.fingerprint))
        if (event := self._run.pinned_event()) is None:
            self.event("pinned", self._run.written_status().step, fingerprint=found)
        elif found != (pinned := event["fingerprint"]):
            raise WorkbenchError(
                f"The task's data has changed: its fingerprint was {pinned!r:.80} and is now {found!r:.80}. "
                "Put it back, or fork the run."
            )

    def note_code(self, step: int, sources: dict[str, bytes]) -> str:
        """Records the checksums of the user's files. Returns a warning if one has changed, or else ""."""
        if not self._leader:
            return ""
        now = hooks.checksums(sources)
        before = code.latest_checksums(self._run.events.read() if now else [])
        changed = [file for file in now if before.get(file, now[file]) != now[file]]
        if changed:
            message = f"{' and '.join(changed)} changed since the run last trained. It goes on with the new code."
            self.event("edited", step, checksums=now, message=message)
            warnings.warn(message, stacklevel=2)
            return message
        if now.keys() - before.keys():
            self.event("code", step, checksums=now)
        return ""

    def placement(self, trainer: Trainer, processes: int, step: int) -> None:
        if not self._leader:
            return
        self.flush()
        where = {"devices": trainer.mesh.size, "mesh": trainer.mesh_text, "processes": processes}
        write_atomically(self._run.path / "layout.json", json.dumps(dataclasses.asdict(trainer.program.layout())))
        self._run.log_event("placed", step, **where)
        platform = runtime.target_of(trainer.mesh).platform
        self._run.update_status(**where, step=step, capacity=jax.device_count(), platform=platform)

    def metrics(self, step: int, values: dict[str, Any], trainer: Trainer) -> None:
        if not self._leader:
            return
        tokens = (self.row["tokens"] if self.row else 0) + trainer.program.batch_count
        self.row = {"step": step, **values, "devices": trainer.mesh.size, "tokens": tokens, "time": time.time()}
        self.trained_by = trainer.code
        self._rows.add(self.row)
        self._progress.show(self.row)
        if self._event_files:
            self._event_files.add(self.row)

    def flush(self) -> None:
        """Writes the rows that are waiting. Until the next row, no other thread then writes the status."""
        self._rows.flush()

    def close(self) -> None:
        self._rows.close()
        self._progress.close()
        if self._event_files:
            self._event_files.close()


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
