"""Keeping a run's mirror up to date while it trains. Its threads are daemons, so a hung store holds up no exit."""

import contextlib
import dataclasses
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from workbench.errors import RunFailed, WorkbenchError, name_cause
from workbench.runs.checkpoints.store import KEEP
from workbench.runs.config import Config
from workbench.runs.directory.run_directory import RunDirectory
from workbench.runs.mirror.layout import Damaged, Mirror
from workbench.runs.mirror.remote_files import Unreachable, check_protocol
from workbench.runs.mirror.uploads import Taken, Uploader, check_same_run, read_state, write_state

T = TypeVar("T")
CHECK_SECONDS = 10.0
FIRST_RETRY_SECONDS = 1.0
LAST_RETRY_SECONDS = 30.0
SLOW_SECONDS = 60.0
SURVEY_SECONDS = 60.0  # how often an idle mirror is looked at


def _ask(url: str, question: Callable[[Mirror], T]) -> T | Unreachable:
    """Returns the mirror's answer, or why there was none within a few seconds."""
    answers: list[T | Unreachable] = []

    def ask() -> None:
        try:
            answers.append(question(Mirror(url)))
        except Unreachable as error:
            answers.append(error)

    check_protocol(url)
    asking = threading.Thread(target=ask, name="mirror", daemon=True)
    asking.start()
    asking.join(CHECK_SECONDS)
    return answers[0] if answers else Unreachable(f"{url} does not answer.")


def check_remote(config: Config, run_id: str | None) -> None:
    """Raises if the run `run_id` cannot have `checkpoint.remote` as its mirror. A store that is down gets a warning."""
    if not (url := config.checkpoint.remote):
        return
    answer = _ask(url, Mirror.claim)
    if isinstance(answer, Unreachable):
        warnings.warn(f"{answer} The run will keep trying while it trains.", stacklevel=2)
    else:
        check_same_run(url, answer, run_id)


def _is_behind(run: RunDirectory, url: str) -> bool:
    steps = run.store.steps()
    state = read_state(run)
    if state.step != max(steps, default=None) or state.problem:
        return True
    uploads = _ask(url, Mirror.whole_uploads)
    return not isinstance(uploads, Unreachable) and not {upload.step for upload in uploads}.issuperset(steps)


def catch_up(run: RunDirectory, newly_kept: bool = False) -> None:
    """Uploads what the mirror lacks of a run that has nothing to train, with the usual limit."""
    url = run.config.checkpoint.remote
    if url and not run.alive and (newly_kept or _is_behind(run, url)):
        with run.lock("owner"):
            Mirroring(run).close()


class _Abandoned(Exception):
    """Training has ended without the upload, and the directory may be another trainer's by now."""


class Mirroring:
    """Uploads a run's checkpoints in the background, beginning with those that it has."""

    def __init__(self, run: RunDirectory):
        self._run = run
        self._policy = run.config.checkpoint
        self._uploader = Uploader(run, self._note)
        self._changed = threading.Condition()
        self._waiting = set(run.store.steps())
        self._busy_since: float | None = None
        self._sent_newest = False
        self._problem = ""
        self._damage = ""  # a problem that stands until the next upload
        self._closing = False
        self._abandoned = False
        self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)
        self._thread.start()

    def add(self, step: int) -> None:
        """Says that `step` is published, or has been marked to be kept. It returns at once."""
        with self._changed:
            self._waiting.add(step)
            self._changed.notify()
            if self._busy_since and time.monotonic() > self._busy_since + SLOW_SECONDS and not self._problem:
                self._report("The store is slow or does not answer, so the mirror skips checkpoints.")

    def close(self) -> None:
        """Waits for the last upload, for `checkpoint.remote_wait_seconds` at most."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        try:
            with contextlib.suppress(RunFailed):
                self._run.check_in_place()  # or else there is nothing to upload from
                self._thread.join(min(self._policy.remote_wait_seconds, threading.TIMEOUT_MAX))
        finally:
            with self._changed:
                if self._thread.is_alive():
                    limit = f"checkpoint.remote_wait_seconds ({self._policy.remote_wait_seconds:g})"
                    self._report(f"The last upload did not finish within {limit}. {self._problem}".strip())
                self._abandoned = True
                self._changed.notify()

    def _note(self, **changes: Any) -> None:
        with self._changed:
            if self._abandoned:
                raise _Abandoned
            if changes:
                write_state(self._run, dataclasses.replace(read_state(self._run), **changes))

    def _report(self, problem: str) -> None:
        """Records a new problem, or with "" the end of one. A full disk is for the loop to report."""
        with self._changed, contextlib.suppress(OSError, RunFailed, _Abandoned):
            if problem == self._problem == read_state(self._run).problem:
                return
            self._note(problem=problem)
            self._problem = problem
            message = problem or "The mirror works again."
            self._run.log_event("mirror", self._run.written_status().step, message=message)
            if problem:
                with contextlib.suppress(Warning):  # warnings may be set to raise
                    warnings.warn(problem, stacklevel=2)

    def _work(self) -> None:
        delay = FIRST_RETRY_SECONDS
        while not self._abandoned:
            is_last = self._closing and not self._waiting
            try:
                self._catch_up()
                delay = FIRST_RETRY_SECONDS
                if is_last and not self._waiting:
                    return
                self._wait_for_work()
                continue
            except _Abandoned:
                return
            except Taken as error:
                self._busy_since = None
                self._report(str(error))
                return
            except Exception as error:
                is_ours = isinstance(error, WorkbenchError)
                self._report(str(error) if is_ours else f"An upload failed ({name_cause(error)}).")
            if is_last and not self._waiting:
                return
            self._rest(delay)
            delay = min(2 * delay, LAST_RETRY_SECONDS)

    def _catch_up(self) -> None:
        """Compares the mirror with the run's checkpoints, uploads one that it lacks, and prunes it."""
        self._busy_since = time.monotonic()
        if lost := self._uploader.survey():
            with self._changed:
                self._waiting.update(self._run.store.steps())
            self._report(
                f"The mirror no longer has the checkpoint of step {max(lost)}, so it has been deleted or replaced. "
                "Every checkpoint that the run keeps is being sent again."
            )
        while (step := self._next_step()) is not None and not self._send(step):
            pass
        try:
            self._uploader.prune()
        except Unreachable as error:
            self._report(f"{error} Uploads go on, but old checkpoints stay there. Allow deletions, or it will fill up.")
        else:
            self._report(self._damage)

    def _wait_for_work(self) -> None:
        with self._changed:
            self._busy_since = None
            self._changed.wait_for(lambda: self._waiting or self._closing, SURVEY_SECONDS)

    def _rest(self, seconds: float) -> None:
        with self._changed:
            was_closing = self._closing
            seconds = FIRST_RETRY_SECONDS if was_closing else seconds
            self._changed.wait_for(lambda: self._abandoned or self._closing != was_closing, seconds)

    def _is_kept(self, step: int) -> bool:
        every = self._policy.keep_every
        return bool(every and step % every == 0) or (self._run.store.folder(step) / KEEP).exists()

    def _next_step(self) -> int | None:
        """Returns a step to send. The newest and the kept take turns, so that neither starves the other."""
        with self._changed:
            if not self._waiting:
                return None
            newest = max(self._waiting)
            step = next(filter(self._is_kept, sorted(self._waiting)), newest) if self._sent_newest else newest
            self._sent_newest = step == newest
            self._waiting.remove(step)
            return step

    def _send(self, step: int) -> bool:
        """Returns whether it uploaded the step. One that is there already, pruned or damaged is passed over."""
        folder = self._run.store.folder(step)
        try:
            uploaded = folder.exists() and self._uploader.send(step)
        except Exception as error:
            is_local = isinstance(error, (Damaged, OSError, RunFailed))
            if is_local and not folder.exists():
                return False
            if isinstance(error, Damaged):
                self._damage = str(error)
                self._report(self._damage)
                return False
            with self._changed:
                self._waiting.add(step)
            raise
        if uploaded:
            self._damage = ""
        return uploaded
