"""The layout of a mirror, which docs/remote.md describes. Nothing here needs JAX.

No file of an upload is ever written by another upload, and its manifest comes last. So a kill leaves no half
checkpoint, and a writer that has lost its claim spoils nothing before it notices.
"""

import contextlib
import dataclasses
import hashlib
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from workbench.disk import seal, unseal
from workbench.errors import WorkbenchError
from workbench.runs.checkpoints.store import Retention
from workbench.runs.mirror.remote_files import Absent, RemoteFiles

FORMAT = 1
_UPLOAD = re.compile(r"step(\d+)-claim(\d+)-upload(\d+)-([0-9a-f]{16})")
_CLAIM = re.compile(r"claim(\d+)")
_SHA256 = re.compile(r"[0-9a-f]{64}")


class Damaged(WorkbenchError):
    """A file of the mirror is missing, or is not what was uploaded."""


@dataclasses.dataclass(frozen=True)
class Claim:
    """The right to write. The one with the highest number holds. A damaged one has no `token`."""

    number: int
    run: str | None = None
    token: str | None = None


@dataclasses.dataclass(frozen=True, order=True)
class Upload:
    """One upload of a step. `serial` counts the mirror's uploads, and `identity` tells a step from its redoing."""

    step: int
    claim: int
    serial: int
    identity: str

    @property
    def name(self) -> str:
        return f"step{self.step}-claim{self.claim}-upload{self.serial}-{self.identity}"


@dataclasses.dataclass(frozen=True)
class Piece:
    """A file of the mirror. A run's file is one or more pieces, end to end. Uploads of one claim may share it."""

    sha256: str
    shared: bool


def checksum(source: bytes | Path) -> str:
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    with source.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _parse_uploads(names: Sequence[str], suffix: str) -> list[Upload]:
    matches = [_UPLOAD.fullmatch(name.removesuffix(suffix)) for name in names if name.endswith(suffix)]
    return sorted(Upload(int(match[1]), int(match[2]), int(match[3]), match[4]) for match in matches if match)


def _parse_claims(names: Sequence[str]) -> list[int]:
    return [int(match[1]) for name in names if (match := _CLAIM.fullmatch(name))]


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts and "\0" not in name


class Mirror:
    """The claims and checkpoints at `url`."""

    def __init__(self, url: str):
        self.url = url
        self._files = RemoteFiles(url)

    def claim(self) -> Claim | None:
        """Returns the claim that holds, or None if no run has written here."""
        number = max(_parse_claims(self._files.names("claims")), default=None)
        if number is None:
            return None
        text = self._files.read(f"claims/claim{number}")
        try:
            return Claim(**unseal(text))
        except (ValueError, KeyError, TypeError):
            return Claim(number)

    def take(self, claim: Claim) -> bool:
        """Makes a claim, and returns False if its number is taken."""
        return self._files.create(f"claims/claim{claim.number}", seal(dataclasses.asdict(claim)))

    def uploads(self) -> list[Upload]:
        """Returns the uploads that were completed, by step."""
        return _parse_uploads(self._files.names("manifests"), ".json")

    def whole_uploads(self) -> list[Upload]:
        """Returns the completed uploads whose pieces have not been deleted since."""
        completed = self.uploads()
        with_pieces = set(_parse_uploads(self._files.names("uploads"), ""))
        whole = [upload for upload in completed if upload in with_pieces]
        with_shared = set(_parse_claims(self._files.names("shared")))
        last_of_claims = {upload.claim: upload for upload in whole if upload.claim not in with_shared}
        broken = {claim for claim, upload in last_of_claims.items() if self._shares_pieces(upload)}
        return [upload for upload in whole if upload.claim not in broken]

    def _shares_pieces(self, upload: Upload) -> bool:
        with contextlib.suppress(Damaged):
            return any(piece.shared for pieces in self.read_manifest(upload).values() for piece in pieces)
        return False

    def lacks(self, upload: Upload, pieces: Iterable[Piece]) -> list[Piece]:
        """Returns those of an upload's `pieces` that are not there."""
        folders = (f"uploads/{upload.name}", f"shared/claim{upload.claim}")
        present = {f"{folder}/{name}" for folder in folders for name in self._files.names(folder)}
        return [piece for piece in pieces if not present.issuperset(self._places(upload, piece))]

    def kept(self) -> list[Upload]:
        """Returns the uploads of checkpoints that were asked for by hand."""
        return _parse_uploads(self._files.names("manifests"), ".keep")

    def keep(self, upload: Upload) -> None:
        self._files.write(f"manifests/{upload.name}.keep", b"")

    def _places(self, upload: Upload, piece: Piece) -> list[str]:
        """A shared piece is stored twice, since going back a step would not get round its damage."""
        if piece.shared:
            return [f"shared/claim{upload.claim}/{piece.sha256}{suffix}" for suffix in ("", ".spare")]
        return [f"uploads/{upload.name}/{piece.sha256}"]

    def put(self, upload: Upload, source: bytes | Path, shared: bool = False) -> Piece:
        piece = Piece(checksum(source), shared)
        for place in self._places(upload, piece):
            self._files.write(place, source)
        return piece

    def commit(self, upload: Upload, files: Mapping[str, Sequence[Piece]]) -> None:
        """Writes the manifest, which makes the upload count."""
        listed = {name: [dataclasses.asdict(piece) for piece in pieces] for name, pieces in files.items()}
        content = {"format": FORMAT, "upload": upload.name, "files": listed}
        self._files.create(f"manifests/{upload.name}.json", seal(content))

    def read_manifest(self, upload: Upload) -> dict[str, list[Piece]]:
        """Returns the pieces of each file, by its path in the run directory."""
        try:
            text = self._files.read(f"manifests/{upload.name}.json")
        except Absent:
            raise Damaged("its manifest is missing") from None
        try:
            content = unseal(text)
            if (written := content["format"]) == FORMAT:
                files = {name: [Piece(**piece) for piece in pieces] for name, pieces in content["files"].items()}
                are_checksums = all(_SHA256.fullmatch(piece.sha256) for pieces in files.values() for piece in pieces)
                if content["upload"] != upload.name or not are_checksums:
                    raise ValueError
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Damaged("its manifest has changed") from None
        if written != FORMAT:
            raise WorkbenchError(f"{self.url} has format {written}, and this release reads {FORMAT}. Upgrade it.")
        if not all(map(_stays_inside, files)):
            raise Damaged("its manifest names a file outside the run directory")
        return files

    def _download(self, upload: Upload, piece: Piece, target: Path, name: str) -> None:
        damage = "is missing"
        for place in self._places(upload, piece):
            with contextlib.suppress(Absent):
                self._files.download(place, target)
                if checksum(target) == piece.sha256:
                    return
                damage = "has changed"
        raise Damaged(f"{name} {damage}")

    def download(self, upload: Upload, folder: Path) -> None:
        """Fills the empty `folder` with the verified files of an upload."""
        draft = folder / ".piece"
        for name, pieces in self.read_manifest(upload).items():
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            for piece in pieces[:1]:
                self._download(upload, piece, target, name)
            for piece in pieces[1:]:
                self._download(upload, piece, draft, name)
                with draft.open("rb") as source, target.open("ab") as file:
                    shutil.copyfileobj(source, file)
                draft.unlink()

    def prune(self, good: Upload, retention: Retention) -> None:
        """Deletes what the settings do not keep among the steps up to `good`, and the remains of unfinished uploads.

        Later steps are from before a recovery. They may be damaged, so they do not count towards `keep`.
        """
        uploads = self.uploads()
        latest = {upload.step: upload for upload in uploads} | {good.step: good}
        by_hand = {upload.step for upload in self.kept()}
        steps = sorted(step for step in latest if step <= good.step)
        unwanted = set(retention.prunable(steps, by_hand))
        staying = {upload for step, upload in latest.items() if step not in unwanted}
        staying |= {upload for upload in uploads if upload.claim > good.claim}
        for upload in sorted(set(uploads) - staying):
            self._files.remove(f"manifests/{upload.name}.json")
        self.clear_remains(good.claim)

    def clear_remains(self, claim: int) -> None:
        """Deletes the pieces that no manifest names, of `claim` and earlier ones. No upload may be under way."""
        uploads = set(self.uploads())
        for upload in _parse_uploads(self._files.names("uploads"), ""):
            if upload not in uploads and upload.claim <= claim:
                self._files.remove(f"uploads/{upload.name}")
        in_use = {upload.claim for upload in uploads}
        for number in _parse_claims(self._files.names("shared")):
            if number < claim and number not in in_use:
                self._files.remove(f"shared/claim{number}")
