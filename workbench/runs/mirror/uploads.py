"""Claims a mirror, sends it a checkpoint with all else that a resume needs, and notes in the run what it holds."""

import contextlib
import dataclasses
import itertools
import json
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from workbench.disk import flush, link_or_copy, seal, write_atomically
from workbench.errors import WorkbenchError
from workbench.runs.checkpoints.store import ABSENT, KEEP, MANIFEST, CheckpointStore
from workbench.runs.directory import code, stored_config
from workbench.runs.directory.run_directory import RunDirectory, record_as_text
from workbench.runs.mirror.layout import Claim, Damaged, Mirror, Piece, Upload, checksum
from workbench.runs.mirror.remote_files import Unreachable
from workbench.urls import hide_secrets

STATE = "mirror.json"
LOGS = ("metrics.jsonl", "events.jsonl")
LOG_PIECE_BYTES = 2**20
_REMEMBERED_CLAIMS = 8  # a mirror that was away, as on a disk that was not mounted, comes back with an older one


@dataclasses.dataclass(frozen=True)
class MirrorState:
    """The entry of one URL in `mirror.json`.

    Attributes:
      step: The newest checkpoint that is whole in the mirror.
      problem: Why the mirror is behind, or "".
      claim: The number of the last claim that this directory made, or that it was fetched under.
      tokens: That claim's token, and that of a next claim which may or may not have been made.
      serial: The number of the last upload that this directory began or knows of.
    """

    step: int | None = None
    problem: str = ""
    claim: int = 0
    tokens: Sequence[str] = ()
    serial: int = 0


def _read_entries(run: RunDirectory) -> dict[str, Any]:
    try:
        return dict(json.loads((run.path / STATE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def read_state(run: RunDirectory) -> MirrorState:
    """Returns the state of the mirror that the run's config names."""
    try:
        return MirrorState(**_read_entries(run).get(run.config.checkpoint.remote or "", {}))
    except TypeError:
        return MirrorState()


def write_state(run: RunDirectory, state: MirrorState) -> None:
    run.check_in_place()
    entries = _read_entries(run) | {run.config.checkpoint.remote: dataclasses.asdict(state)}
    write_atomically(run.path / STATE, json.dumps(entries, indent=1))
    flush(run.path / STATE)
    flush(run.path)


def mirrored_step(run: RunDirectory) -> int | None:
    """Returns the newest step that is whole in the mirror, or None."""
    return read_state(run).step


def describe_mirror(run: RunDirectory) -> str:
    """Returns a sentence or two about the mirror, or "" for a run that has none."""
    url = run.config.checkpoint.remote
    if not url:
        return ""
    state = read_state(run)
    newest = max(run.store.steps(), default=None)
    reached = "Nothing is mirrored yet" if state.step is None else f"Step {state.step} is mirrored"
    is_behind = newest is not None and state.step is not None and newest > state.step
    behind = f", and step {newest} is not yet" if is_behind else ""
    return f"{reached} at {url}{behind}. {state.problem}".strip()


class Taken(WorkbenchError):
    """The mirror is another's to write."""


def check_same_run(url: str, claim: Claim | None, run_id: str | None) -> None:
    if claim and claim.token and claim.run != run_id:
        raise Taken(
            f"{url} is the mirror of another run. Choose another checkpoint.remote, or get that run with "
            "`workbench fetch`."
        )


def _without_secrets(text: bytes) -> bytes:
    """Returns a piece of a log in which no URL has a secret, whoever has written it."""
    return hide_secrets(text.decode(errors="surrogateescape")).encode(errors="surrogateescape")


class Uploader:
    """Writes to the mirror for one stretch of training. `note(**changes)` stores changes to the run's MirrorState."""

    def __init__(self, run: RunDirectory, note: Callable[..., None]):
        self._run = run
        self._note = note
        self._url = str(run.config.checkpoint.remote)
        self._connected: Mirror | None = None
        self._token = uuid.uuid4().hex
        self._claim: Claim | None = None
        self._there: dict[int, Upload] = {}  # the mirror's latest upload of each step
        self._marked: set[Upload] = set()
        self._confirmed: dict[int, Upload] = {}  # those that are known to be this directory's checkpoints
        self._shared: dict[str, list[Piece]] = {}
        self._shared_bytes = dict.fromkeys(LOGS, 0)
        self._owes_pruning = bool(read_state(run).problem)
        # Made now, since this is what trains. A later slip of an editor must not reach the mirror.
        settings = stored_config.as_text(stored_config.as_shared(run.config))
        record = record_as_text(run.record.model_copy(update={"settings": settings}))
        self._as_started = {"config.yaml": settings.encode(), "run.json": record.encode()}

    @property
    def _mirror(self) -> Mirror:
        self._connected = self._connected or Mirror(self._url)
        return self._connected

    def hold_claim(self) -> Claim:
        """Returns this stretch's claim, which the first call makes. Raises `Taken` if another may write."""
        found = self._mirror.claim()
        if self._claim and found and found in (self._claim, Claim(self._claim.number)):
            return self._claim
        state = read_state(self._run)
        self._check_successor(found, state)
        number = max(found.number if found else 0, state.claim)
        token = self._token
        claim = Claim(number + 1, self._run.record.id, token)
        # Noted first, so that a claim whose answer is lost, or which a kill follows, is still known as ours.
        earlier = [each for each in state.tokens if each != token]
        self._note(tokens=[*earlier, token])
        if not self._mirror.take(claim):
            self._check_successor(self._mirror.claim(), MirrorState(tokens=[token], serial=state.serial))
        self._note(claim=claim.number, tokens=[*earlier, token][-_REMEMBERED_CLAIMS:])
        self._claim = claim
        self._forget_shared()
        return claim

    def _forget_shared(self) -> None:
        self._shared = {}
        self._shared_bytes = dict.fromkeys(LOGS, 0)

    def _check_successor(self, found: Claim | None, state: MirrorState) -> None:
        check_same_run(self._url, found, self._run.record.id)
        is_ours = not found or (found.token in state.tokens if found.token else found.number == state.claim)
        if not is_ours or any(upload.serial > state.serial for upload in self._mirror.uploads()):
            raise Taken(
                f"Another copy of this run has written to {self._url} since this one did or was fetched, so this one "
                "is not mirrored. Fetch the run again, or give this copy a checkpoint.remote of its own."
            )

    def survey(self) -> set[int]:
        """Claims the mirror and lists it. Returns the steps that it was known to have, and has lost."""
        self.hold_claim()
        whole = self._mirror.whole_uploads()
        self._there = {upload.step: upload for upload in whole}
        self._marked = set(self._mirror.kept())
        lost = {step for step, upload in self._confirmed.items() if self._there.get(step) != upload}
        for step in lost:
            del self._confirmed[step]
        if (newest := read_state(self._run).step) is not None and newest not in self._there:
            lost.add(newest)
            self._note(step=max(self._confirmed, default=None))
        if lost:
            self._forget_shared()
        return lost

    def send(self, step: int) -> bool:
        """Makes sure that the mirror has `step`, as of the last survey. Returns whether that took an upload.

        Raises:
          Damaged: If the local checkpoint is.
        """
        folder = self._run.store.folder(step)
        upload = self._there.get(step)
        is_there = upload is not None and upload.identity == self._identity(self._run.store, step)
        if upload is None or not is_there:
            upload = self._upload(step)
            self._owes_pruning = True
        if (folder / KEEP).exists() and upload not in self._marked:
            self._mirror.keep(upload)
        if step >= max(self._confirmed, default=step):
            self._note(step=step)
        self._confirmed[step] = upload
        return not is_there

    def _identity(self, store: CheckpointStore, step: int) -> str:
        """Returns what tells a checkpoint from another of its step, or "" if it is damaged."""
        with contextlib.suppress(*ABSENT, ValueError):
            return checksum(seal(store.read_manifest(step)))[:16]
        return ""

    def prune(self) -> None:
        """Deletes what the settings do not keep, once an upload has made that safe or an earlier try has failed."""
        if not self._owes_pruning or not self._confirmed:
            return
        newest = self._confirmed[max(self._confirmed)]
        try:
            self._mirror.prune(newest, self._run.retention)
        finally:
            left = set(self._mirror.uploads())
            self._confirmed = {step: upload for step, upload in self._confirmed.items() if upload in left}
        self._owes_pruning = False

    @contextlib.contextmanager
    def _held_back(self, step: int) -> Iterator[CheckpointStore]:
        """Yields a store with hard links to a checkpoint's files, which pruning cannot take away."""
        self._run.check_in_place()
        store = self._run.store
        held = dataclasses.replace(store, root=store.staged(step).with_name(f"upload-{uuid.uuid4().hex}"))
        try:
            shutil.copytree(store.folder(step), held.folder(step), copy_function=link_or_copy)
            if damage := held.find_damage(step):
                raise Damaged(f"The checkpoint of step {step} is damaged ({damage}), so it is not mirrored.")
            yield held
        finally:
            shutil.rmtree(held.root, ignore_errors=True)

    def _upload(self, step: int) -> Upload:
        claim = self.hold_claim()
        with self._held_back(step) as held:
            upload = Upload(step, claim.number, read_state(self._run).serial + 1, self._identity(held, step))
            self._note(serial=upload.serial)
            self._make_room(claim)
            try:
                self._put_and_commit(held, upload, claim)
            except Unreachable:
                self._make_room(claim)
                raise
        return upload

    def _make_room(self, claim: Claim) -> None:
        """The remains of failed uploads would fill a store for good. If it refuses, pruning reports that."""
        self._note()
        with contextlib.suppress(Unreachable):
            self._mirror.clear_remains(claim.number)

    def _put_and_commit(self, held: CheckpointStore, upload: Upload, claim: Claim) -> None:
        files = self._put_run_files(upload)
        references = self._run.config.hooks().values()
        manifest = held.read_manifest(upload.step)
        for path, source in code.that_trained(manifest, references, self._run.events.read()).items():
            files[code.copy_name(path)] = [self._mirror.put(upload, source)]
        for name in [*manifest["files"], MANIFEST]:
            self._note()  # raises once training has given up on this upload
            file = held.folder(upload.step) / name
            content = seal(manifest) if name == MANIFEST else file
            files[file.relative_to(held.root).as_posix()] = [self._mirror.put(upload, content)]
        if self.hold_claim() != claim or self._mirror.lacks(upload, itertools.chain(*files.values())):
            self._forget_shared()
            raise WorkbenchError(f"Files at {self._url} were deleted, and are being sent again.")
        self._note()
        self._mirror.commit(upload, files)

    def _put_run_files(self, upload: Upload) -> dict[str, list[Piece]]:
        root = self._run.path
        for file in sorted(file for pattern in self._run.record.inputs.copies for file in root.glob(pattern)):
            name = file.relative_to(root).as_posix()
            if file.is_file() and name not in self._shared:
                self._shared[name] = [self._mirror.put(upload, file, shared=True)]
        small = {file.name: file.read_bytes() for file in root.glob("layout.json")} | self._as_started
        files = self._shared | {name: [self._mirror.put(upload, content)] for name, content in small.items()}
        return files | {name: self._put_log(upload, name) for name in LOGS if (root / name).exists()}

    def _put_log(self, upload: Upload, name: str) -> list[Piece]:
        """A log only grows while the run trains. Its full pieces are sent once, and the rest with each upload."""
        full = self._shared.setdefault(name, [])
        with (self._run.path / name).open("rb") as file:
            file.seek(self._shared_bytes[name])
            while len(text := file.read(LOG_PIECE_BYTES) + file.readline()) >= LOG_PIECE_BYTES and text.endswith(b"\n"):
                full.append(self._mirror.put(upload, _without_secrets(text), shared=True))
                self._shared_bytes[name] += len(text)
        return [*full, self._mirror.put(upload, _without_secrets(text[: text.rfind(b"\n") + 1]))]
