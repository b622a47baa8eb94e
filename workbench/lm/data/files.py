"""Which files a corpus's paths name, in what order, and what each holds."""

import glob
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from workbench.arguments import expand_home
from workbench.errors import WorkbenchError
from workbench.lm.data.config import DataConfig
from workbench.lm.data.contents import identify, records_among_texts
from workbench.lm.data.splits import choose_split
from workbench.lm.data.text import documents
from workbench.lm.data.text.documents import Kind, Source

Paths = Sequence[str | Path]
Skip = Callable[[Path], bool]  # says which folders to leave out

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_KINDS: dict[str, Kind] = {
    ".npy": "tokens",
    ".bin": "tokens",
    ".jsonl": "json",
    ".ndjson": "json",
    ".jsonlines": "json",
    ".json": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".csv": "csv",
    ".tsv": "csv",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".tar": "tar",
    ".tgz": "tar",
}
_ARROW_CACHE = re.compile(r"cache-[0-9a-f]+.*\.arrow")  # what `datasets` has computed from the others
_SIDECAR = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog|checksums?|(md5|sha\d+)sums?)(\.\w+)?|_[^.]*"
    r"|.*\.(json|md|ya?ml|toml|idx|index|pkl|py|pyc|sh|log|lock|crc|md5|sha\d+|model|png|jpg|pdf)",
    re.IGNORECASE,
)
_USUAL_SIDECARS = 8
_METADATA = re.compile(r"(.*[._-])?(infos?|meta(data)?|state|stats|config|index|manifest|dict)\.json", re.IGNORECASE)


def absolute(name: str) -> str:
    """Resolves a path, but for a link whose name says what it holds, as those in Hugging Face's cache do."""
    path = expand_home(name)
    target = path.resolve()
    keeps_name = path.is_symlink() and _kind(path) not in ("text", _kind(target))
    return str(path.parent.resolve() / path.name if keeps_name else target)


def walk(folder: Path, skip: Skip) -> Iterator[Path]:
    for child in folder.iterdir():
        if child.name.startswith("."):
            continue
        if child.is_file():
            yield child
        elif child.is_dir() and not child.is_symlink() and not skip(child):
            yield from walk(child, skip)


def matches(path: Path, skip: Skip = lambda _: False) -> list[Path]:
    """Returns what a path names. As much of it as exists is taken literally, and the rest as a glob."""
    if os.path.exists(path):
        return [path]
    base = next(parent for parent in path.parents if os.path.exists(parent))
    names = map(Path, glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True))
    return [base / name for name in names if not any(skip(base / part) for part in [name, *name.parents[:-1]])]


def is_compressed(file: Path) -> bool:
    return file.suffix.lower() in _COMPRESSED


def _kind(file: Path) -> Kind:
    plain = file.with_suffix("") if is_compressed(file) else file
    return _KINDS.get(plain.suffix.lower(), "text")


def _may_be_a_sidecar(file: Path) -> bool:
    return bool(_SIDECAR.fullmatch(file.name)) and (_kind(file) == "text" or file.suffix.lower() == ".json")


def _without_sidecars(files: list[Path], field: str) -> list[Source]:
    """Leaves out what only describes a data set. Among plain texts, every file is a text."""
    plain_json = [file for file in files if file.suffix.lower() == ".json"]
    others = [Source(file, _kind(file)) for file in files if not _may_be_a_sidecar(file)]
    others = [source for source in others if not (source.kind == "arrow" and _ARROW_CACHE.fullmatch(source.path.name))]
    if any(source.kind == "tokens" for source in others):
        return others
    records = [Source(file, "json") for file in plain_json if not _METADATA.fullmatch(file.name)]
    is_all_json = not others and len(plain_json) >= len(files) / 2
    if records and (is_all_json or any(documents.starts_with_a_record(source, field) for source in records)):
        return sorted(others + records)
    if any(source.kind != "text" for source in others):
        return others
    return [Source(file, "text") for file in files]


def _expand(key: str, path: Path, field: str, skip: Skip) -> list[Source]:
    if os.path.isfile(path):
        return [Source(path, _kind(path))]
    files: set[Path] = set()
    for match in matches(path, skip):
        if not os.path.exists(match):
            raise WorkbenchError(f"{key}: {match} is a link to a file that is not there.")
        files.update(walk(match, skip) if match.is_dir() else [match] if match.is_file() else [])
    if not files and not os.path.isdir(path):
        missing = "no file matches" if glob.has_magic(path.name) else "there is no file or folder"
        raise WorkbenchError(f"{key}: {missing} {path}.")
    sources = _without_sidecars(sorted(files), field)
    left_out = files - {source.path for source in sources}
    if len(left_out) > _USUAL_SIDECARS + 2 * len(sources):
        warnings.warn(
            f"{key}: only {len(sources)} of the {len(files)} files in {path} are read. The others, such as "
            f"{min(left_out).name}, are taken to describe those. To read them, name them with a glob.",
            stacklevel=2,
        )
    return sources


def _entries(key: str, paths: Paths, field: str, skip: Skip) -> list[list[Source]]:
    try:
        return [_expand(key, Path(path).absolute(), field, skip) for path in paths]
    except OSError as error:
        raise WorkbenchError(f"{key}: cannot read {error.filename}: {error.strerror}.") from None


def _without(sources: Sequence[Source], held_out: Sequence[Source]) -> list[Source]:
    held_out_files = {source.path.resolve() for source in held_out}
    return [source for source in sources if source.path.resolve() not in held_out_files]


def find(key: str, paths: Paths, data: DataConfig, skip: Skip, held_out: Sequence[Source] = ()) -> list[Source]:
    """Returns the files of `paths`, which the config's `key` gave: all token shards, or all documents.

    A folder or a glob gives its files in sorted order, less other splits. Files that are `held_out` are left out.
    """
    entries = _entries(key, paths, data.field, skip)
    entries = [records_among_texts(entry, data.field) for entry in entries]
    found = [source for entry in entries for source in choose_split(key, entry, held_out)]
    if found and not _without(found, held_out):
        warnings.warn(f"{key} has only files that are also held out, so val_loss is a training loss.", stacklevel=2)
    return _of_one_kind(key, [identify(key, source, data) for source in _without(found, held_out) or found])


def _of_one_kind(key: str, sources: list[Source]) -> list[Source]:
    shards = [source.path for source in sources if source.kind == "tokens"]
    if packed := [
        source.path for source in sources if source.kind in ("tokens", "parquet") and is_compressed(source.path)
    ]:
        raise WorkbenchError(f"{key}: {packed[0]} is read in place, so it cannot be compressed. Decompress it.")
    if shards and len(shards) < len(sources):
        other = next(source.path for source in sources if source.kind != "tokens")
        raise WorkbenchError(
            f"{key} names both the token file {shards[0]} and the document {other}. "
            f"Name one kind, with a glob such as '*{shards[0].suffix}'."
        )
    return sources
