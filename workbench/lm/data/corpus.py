"""A corpus as tokens, wherever they are kept, and the corpora that need no path."""

import dataclasses
import hashlib
import sysconfig
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Protocol

import numpy as np
import xxhash

from workbench import urls
from workbench.disk import link_or_copy
from workbench.errors import WorkbenchError
from workbench.lm.data.config import DataConfig
from workbench.lm.data.shards import Shards
from workbench.lm.downloads import from_url
from workbench.lm.token_marks import ID

READ_WHOLE = 1 << 28  # tokens. A longer corpus is sampled
_BLOCK = 1 << 17  # stays in the processor's cache
_SAMPLES = 4096
_SAMPLE_TOKENS = 4096
_NAMED_FIELDS = 20
# A record's first token, the numbers of its file and its remark, and the share of its text that is lost.
INDEX = np.dtype([("start", "<i8"), ("file", "<i4"), ("remark", "<i4"), ("lost", "<f4")])


class Tokens(Protocol):
    """An array of token ids, or files that are sliced like one."""

    def __len__(self) -> int: ...
    def __getitem__(self, span: slice, /) -> np.ndarray: ...


class Remark(NamedTuple):
    """What the account must say of a record.

    Attributes:
      dropped, lost: Why the whole record has no tokens, or why some of its text has none.
      advice: What decides that, if it is the workbench's own guess and no setting.
      notes: What else is not trained on, and is only listed.
      is_templated: Whether the record went through the chat template.
    """

    dropped: str = ""
    lost: str = ""
    advice: str = ""
    notes: tuple[str, ...] = ()
    is_templated: bool = False


FRAGMENT = Remark(
    dropped="Its row has fewer cells than the header has names.",
    advice="Put double quotes around a cell with a line break in it, or give each row all of its cells.",
)


def note_unread(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"The field `{name:.60}` is not read." for name in names[:_NAMED_FIELDS])


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Tokens, with a hash of them and the largest id that was seen while hashing.

    Attributes:
      index: Returns a row of `INDEX` for each record. Token files have none.
      remarks: Those that the index refers to.
    """

    tokens: Tokens
    fingerprint: str
    largest: int
    index: Callable[[], np.ndarray] | None = None
    remarks: Sequence[Remark] = ()


def blocks(tokens: Tokens) -> Iterator[np.ndarray]:
    for start in range(0, len(tokens), _BLOCK):
        yield tokens[start : start + _BLOCK]


def _samples(tokens: Tokens, edges: Sequence[int]) -> Iterator[np.ndarray]:
    for start in range(0, len(tokens), max(1, len(tokens) // _SAMPLES)):
        yield tokens[start : start + _SAMPLE_TOKENS]
    for edge in [*edges, len(tokens)]:
        yield tokens[max(0, edge - _SAMPLE_TOKENS) : edge + _SAMPLE_TOKENS]


def survey(tokens: Tokens, edges: Sequence[int] = (), is_marked: bool = False) -> Corpus:
    """Reads all of a short corpus. Of a long one, it reads evenly spaced blocks and those around `edges`."""
    digest = xxhash.xxh3_128(str(len(tokens)).encode())
    largest = 0
    for block in blocks(tokens) if len(tokens) <= READ_WHOLE else _samples(tokens, edges):
        digest.update(np.ascontiguousarray(block, "<i4").data)
        largest = max(largest, int((block & ID if is_marked else block).max()))
    return Corpus(tokens, digest.hexdigest(), largest)


def sha256_fingerprint(tokens: Tokens) -> str:
    """Returns the other hash that a record may name: of all tokens up to 2²⁸, and of evenly spaced blocks of more."""
    digest = hashlib.sha256(str(len(tokens)).encode())
    for start in range(0, len(tokens), max(1 << 18, len(tokens) // 1024)):
        digest.update(tokens[start : start + (1 << 18)].astype("<u4").tobytes())
    return digest.hexdigest()


def guard(found: Corpus, vocabulary: int) -> None:
    """Has token files refuse an id outside `vocabulary`, and tell a touch from an edit if they are short enough."""
    tokens = found.tokens
    if not isinstance(tokens, Shards):
        return
    tokens.vocabulary = vocabulary
    if len(tokens) <= READ_WHOLE:
        tokens.is_unchanged = lambda: found.fingerprint == survey(tokens).fingerprint


def standard_library() -> str:
    """Returns the source of the standard library's top-level modules."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return "".join(file.read_text("utf-8", errors="replace") for file in files)


def own_copy(config: DataConfig, run: Path) -> Path | None:
    """Returns where a run keeps the file of a `data.url` with a secret, since it cannot download that again."""
    shown = urls.without_secrets(config.url or "")
    if config.path or config.mixture or not urls.lacks_secret(shown):
        return None
    name = PurePosixPath(shown.partition("?")[0]).name
    return run / "download" / f"{str(config.sha256)[:16]}-{name[-200:]}"


def download(config: DataConfig, run: Path) -> Path:
    """Returns the checked local copy of `data.url`, for the run in the folder `run`."""
    url = str(config.url)
    if (copy := own_copy(config, run)) and copy.exists():
        return copy
    if urls.lacks_secret(url):
        raise WorkbenchError(
            f"The run has no copy of {url}, and does not store that URL's password or query. Give it again: "
            "workbench train DIR/config.yaml DIR data.url=URL"
        )
    return from_url(url, str(config.sha256))


def keep_download(config: DataConfig, run: Path, parent: Path | None = None) -> None:
    """Makes the run's `own_copy`, if it needs one. A fork takes its parent's."""
    if (copy := own_copy(config, run)) is None or copy.exists():
        return
    source = download(config, parent or run)
    copy.parent.mkdir(exist_ok=True)
    draft = copy.with_name(f".{uuid.uuid4().hex}")
    link_or_copy(source, draft)
    draft.replace(copy)
