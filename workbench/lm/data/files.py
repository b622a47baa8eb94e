"""Decides which of the files that a config names each source reads, and why it leaves the others out."""

import collections
import dataclasses
import functools
import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from workbench.arguments import expand_home
from workbench.errors import WorkbenchError
from workbench.lm.data import contents
from workbench.lm.data.config import USUAL_FIELD, DataConfig
from workbench.lm.data.contents import kind_by_name
from workbench.lm.record import DataFile, Kind

MAX_FILES = 100_000
NOT_TAKEN_FOR_DATA = "It lies beside tokens or records, and is not taken for data."
_DESCRIBES = "It only describes the data."
_DESCRIPTION = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog|checksums?|(md5|sha\d+)sums?)(\.\w+)?|_[^.]*"
    r"|.*\.(idx|index|lock|crc|md5|sha\d+|model)|(.*[._-])?(infos?|meta(data)?|state|stats|config|index|manifest|dict)"
    r"\.(json|pkl)|(tokenizer|vocab)\.json|cache-[0-9a-f]+.*\.arrow",
    re.IGNORECASE,
)
_PROSE = (".md", ".pdf")
_WORKING_FILES = (".json", ".yaml", ".yml", ".toml", ".pkl", ".py", ".pyc", ".sh", ".log", ".png", ".jpg")
_FEW_BYTES = 1 << 14
_SPLIT_WORDS = {  # the Hugging Face Hub's
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLIT_TEXTS = {".txt", ".raw", ".tokens"}  # so that train.py and test_model.py are no splits

Skip = Callable[[Path], bool]  # says which folders are the workbench's own


class LeftOut(NamedTuple):
    """A file or folder that is not read. If it is data all the same, `file` says how to count its records."""

    path: Path
    reason: str
    file: DataFile | None = None


@dataclasses.dataclass
class SourceFiles:
    """The files of one source's `path` and `validation_path`."""

    training: list[DataFile] = dataclasses.field(default_factory=list)
    held_out: list[DataFile] = dataclasses.field(default_factory=list)
    left_out: list[LeftOut] = dataclasses.field(default_factory=list)


def absolute(name: str) -> str:
    """Resolves a path, but for a link whose name says what it holds, as those in Hugging Face's cache do."""
    path = expand_home(name)
    target = path.resolve()
    keeps_name = path.is_symlink() and kind_by_name(path) not in ("text", kind_by_name(target))
    return str(path.parent.resolve() / path.name if keeps_name else target)


def _matches(path: Path) -> list[Path]:
    """Returns what a path names. As much of it as exists is taken literally, and the rest as a glob."""
    if os.path.exists(path):
        return [path]
    base = next(parent for parent in path.parents if os.path.exists(parent))
    return [base / name for name in glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)]


def _walk(key: str, path: Path, is_ours: Skip, left_out: list[LeftOut]) -> list[Path]:
    """Returns the files that a folder or a glob holds, sorted. Links are followed last, and to each folder once."""
    is_ours = functools.cache(is_ours)
    above = set(path.parents)
    matches = [each for each in _matches(path) if not any(map(is_ours, set(each.parents) - above))]
    if not matches:
        missing = "no file matches" if glob.has_magic(path.name) else "there is no file or folder"
        raise WorkbenchError(f"{key}: {missing} {path}.")
    waiting = collections.deque(sorted(matches))
    listed = set(matches)
    seen = {parent.resolve() for parent in above}
    files = []
    while waiting:
        each = waiting.popleft()
        if each.name.startswith(".") and each.parent not in above and each != path:
            left_out.append(LeftOut(each, "It is hidden."))
        elif each.is_file():
            files.append(each)
        elif not each.exists():
            raise WorkbenchError(f"{key}: {each} is a link to a file that is not there.")
        elif each != path and is_ours(each):
            left_out.append(LeftOut(each, "It holds a run, or the token cache."))
        elif each.is_dir() and each.resolve() not in seen:
            seen.add(each.resolve())
            for child in sorted(set(each.iterdir()) - listed):
                waiting.append(child) if child.is_symlink() else waiting.appendleft(child)
        if len(files) + len(waiting) > MAX_FILES:
            raise WorkbenchError(f"{key}: {path} holds over {MAX_FILES:,} files, which is the limit. Join them.")
    return sorted(files)


def _bytes_of(files: Sequence[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _data_among(files: list[Path], field: str, left_out: list[LeftOut]) -> dict[Path, Kind]:
    """Returns the files that hold data, with their kinds. Among plain texts, every file is a text."""
    plain_json = [file for file in files if file.suffix.lower() == ".json"]
    kinds: dict[Path, Kind] = {file: "text" if file.suffix.lower() == ".json" else kind_by_name(file) for file in files}
    described = {file for file in files if _DESCRIPTION.fullmatch(file.name) and kinds[file] in ("text", "arrow")}
    if "tokens" not in kinds.values():
        records = [file for file in plain_json if contents.has_records(file, field)]
        others = [file for file in plain_json if file not in described]
        are_most = 2 * _bytes_of(others) > _bytes_of([file for file in files if file not in described])
        if are_most or set(records) & set(others):  # then one without the field is an error
            records += others
        kinds |= dict.fromkeys(records, "json")
        described -= set(records)
    if set(kinds.values()) <= {"text"}:
        return kinds
    texts = [file for file in files if kinds[file] == "text" and file not in described]
    prose = [file for file in texts if file.suffix.lower() in _PROSE]
    working = [file for file in texts if file.suffix.lower() in _WORKING_FILES]
    unread = {*described, *prose, *working}
    data = {file: kind for file, kind in kinds.items() if file not in unread}
    if _bytes_of(working) <= max(_FEW_BYTES, _bytes_of(list(data))):
        described.update(working)
    left_out += [LeftOut(file, _DESCRIBES if file in described else NOT_TAKEN_FOR_DATA) for file in sorted(unread)]
    return data


def _split_of(path: Path, kind: Kind, root: str) -> str | None:
    """Returns the split that a file's path names. The word that is nearest to its end decides."""
    if kind == "text" and not set(path.suffixes) & _SPLIT_TEXTS:
        return None
    words = reversed(re.findall("[a-z]+", os.path.relpath(path, root).lower()))
    return next((split for word in words for split, names in _SPLIT_WORDS.items() if word in names), None)


def _entry(key: str, path: Path, data: DataConfig, is_ours: Skip, left_out: list[LeftOut]) -> Iterator[DataFile]:
    """Yields the files of one entry of `key`, less the other splits if the one that `key` is for is among them."""
    if os.path.isfile(path):
        yield contents.identify(key, path, kind_by_name(path), data)
        return
    kinds = _data_among(_walk(key, path, is_ours, left_out), data.field, left_out)
    root = os.path.commonpath([file.parent for file in kinds]) if kinds else ""
    splits = {file: _split_of(file, kind, root) for file, kind in kinds.items()}
    choices = ("validation", "test") if key.endswith("validation_path") else ("train",)
    wanted = next((split for split in choices if split in splits.values()), None)
    for file, kind in kinds.items():
        if wanted is None or splits[file] in (wanted, None):
            yield contents.identify(key, file, kind, data)
            continue
        try:
            other = contents.identify(key, file, kind, data)
        except WorkbenchError:
            other = None
        left_out.append(LeftOut(file, f"It is the {splits[file]} split. To use it, name it in the config.", other))


class _Claim(NamedTuple):
    """A source's wish to read a file. Of the claims to one content, the least by `rank` wins."""

    source: str
    is_held_out: bool
    entry_size: int
    file: DataFile

    @property
    def rank(self) -> tuple[bool, int]:
        return not self.is_held_out, self.entry_size


def _claims(name: str, data: DataConfig, is_ours: Skip, left_out: list[LeftOut]) -> Iterator[_Claim]:
    for key, paths in {"path": data.path, "validation_path": data.validation_path}.items():
        for path in paths:
            try:
                files = list(_entry(f"{key_of(name)}.{key}", Path(path), data, is_ours, left_out))
            except OSError as error:
                raise WorkbenchError(f"{key_of(name)}.{key}: cannot read {error.filename}: {error.strerror}.") from None
            yield from (_Claim(name, key != "path", len(files), file) for file in files)


def _same_content(claims: Sequence[_Claim], sources: Mapping[str, DataConfig]) -> Iterator[list[int]]:
    """Yields the numbers of the claims to each content. Only files that start alike are read whole to compare them."""
    alike = collections.defaultdict(list)
    for number, claim in enumerate(claims):
        alike[claim.file.identity(sources[claim.source].field) if claim.file.size else number].append(number)
    for numbers in alike.values():
        places = {number: os.path.realpath(claims[number].file.path) for number in numbers}
        files = {place: claims[number].file for number, place in places.items()}
        checksums = {place: len(files) > 1 and contents.whole_checksum(file) for place, file in files.items()}
        same = collections.defaultdict(list)
        for number, place in places.items():
            same[checksums[place]].append(number)
        yield from same.values()


def key_of(name: str) -> str:
    """Returns how messages call the keys of a source."""
    return f"data.mixture's {name}" if name else "data"


def _check(name: str, data: DataConfig, found: SourceFiles) -> None:
    key = key_of(name)
    for part, files in {"path": found.training, "validation_path": found.held_out}.items():
        if getattr(data, part) and not files:
            taken = next((f"{each.path}: {each.reason}" for each in found.left_out if each.file), "It is empty.")
            raise WorkbenchError(f"{key}.{part} has no file of its own to read. {taken}")
        token_files = [file.path for file in files if file.kind == "tokens"]
        if token_files and (other := next((file.path for file in files if file.kind != "tokens"), None)):
            raise WorkbenchError(
                f"{key}.{part} names both the token file {token_files[0]} and the document {other}. "
                f"Name one kind, with a glob such as '*{Path(token_files[0]).suffix}'."
            )
    if data.field != USUAL_FIELD and not any(file.has_fields for file in found.training + found.held_out):
        first = found.training[0]
        raise WorkbenchError(
            f"{key}.path: data.field is {data.field!r}, but {first.path} holds {first.kind}, which has no fields. "
            "Unset data.field, or name a file of records."
        )


def find(sources: Mapping[str, DataConfig], is_ours: Skip) -> dict[str, SourceFiles]:
    """Returns each source's files, in which no content occurs twice.

    A file that any source holds out is not trained on. Otherwise it goes to the source whose entry names the fewest
    files, and there to its first listing.
    """
    found = {name: SourceFiles() for name in sources}
    claims = [claim for name, data in sources.items() for claim in _claims(name, data, is_ours, found[name].left_out)]
    winners = {}
    for numbers in _same_content(claims, sources):
        best = min((claims[number] for number in numbers), key=lambda claim: claim.rank)
        firsts: dict[str, int] = {}
        for number in (number for number in numbers if claims[number].is_held_out == best.is_held_out):
            firsts.setdefault(claims[number].source, number)
        for number in numbers:  # several sources may validate on one file
            is_shared = best.is_held_out and claims[number].is_held_out
            winners[number] = firsts[claims[number].source if is_shared else best.source]
    for number, claim in enumerate(claims):
        own, winner = found[claim.source], claims[winners[number]]
        if winners[number] == number:
            (own.held_out if claim.is_held_out else own.training).append(claim.file)
            continue
        use = "held out" if winner.is_held_out else "read"
        reason = f"Its content is {use} as {winner.file.path}{f', by {winner.source}' if winner.source else ''}."
        own.left_out.append(LeftOut(Path(claim.file.path), reason, claim.file))
    for name, data in sources.items():
        _check(name, data, found[name])
    listed = {Path(file.path) for own in found.values() for file in own.training + own.held_out}
    for own in found.values():  # each path is listed once, so that the account adds up
        own.left_out = list({each.path: each for each in own.left_out if each.path not in listed}.values())
        listed.update(each.path for each in own.left_out)
    return found
