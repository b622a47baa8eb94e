"""The corpus of a run that a format-1 release made, and of its forks that keep it."""

import contextlib
from pathlib import Path

from workbench.compat import format1_corpus
from workbench.config.sections import Config
from workbench.data import corpus
from workbench.data.corpus import Corpus
from workbench.data.text import encoders
from workbench.disk import read_json
from workbench.errors import WorkbenchError
from workbench.training.kind import RunFiles

KEY = "format_1_data_of"  # in a fork's record: the id of the format-1 run whose data it keeps


def origin(run: RunFiles) -> str | None:
    """Returns the id of the format-1 run whose reading of the data `run` keeps, if there is one."""
    return run.record["id"] if run.record["format"] == 1 else run.record.get(KEY)


def _files(run: RunFiles, config: Config) -> list[Path]:
    def came_later(folder: Path) -> bool:
        """Format 1 read the runs in a data folder as text, but only those that were there before it."""
        with contextlib.suppress(OSError, WorkbenchError):
            record = read_json(folder / "run.json")
            return record.get("id") == origin(run) or ("config" in record and record.get("format") != 1)
        return False

    if config.data.path:
        return format1_corpus.find_files(config.data.path, came_later)
    return [corpus.download(config.data, run.path) if config.data.url else run.path / "corpus.txt"]


def open_tokenizer(run: RunFiles) -> encoders.Tokenizer:
    if run.config.model.pretrained:
        return encoders.Pretrained(run.path / "pretrained" / "tokenizer.json")
    alphabet = run.recorded("alphabet")
    return encoders.Characters(alphabet) if alphabet else encoders.Bytes()


def read(run: RunFiles, config: Config) -> Corpus:
    """Reads the files that `config` names as the release read those of `run`."""
    files = _files(run, config)
    if format1_corpus.is_token_file(files):
        tokens: corpus.Tokens = format1_corpus.map_tokens(files[0])
    else:
        text = format1_corpus.read_text(files)
        is_by_character = config.data.tokenizer == "characters" and not config.model.pretrained
        tokenizer = encoders.Characters("".join(sorted(set(text)))) if is_by_character else open_tokenizer(run)
        tokens = tokenizer.encode(text)
    return Corpus(
        tokens, format1_corpus.fingerprint(tokens), run.recorded("vocabulary") - 1, format1_corpus.fingerprint
    )


def is_kept(parent: RunFiles, config: Config) -> bool:
    """Returns whether a fork with `config` keeps its parent's format-1 data, in the same place or another."""
    old, new = parent.config.data, config.data
    if not origin(parent) or (old.dtype, old.field) != (new.dtype, new.field) or new.mixture or new.mask_documents:
        return False
    try:
        return read(parent, config).fingerprint == parent.recorded("fingerprint")
    except WorkbenchError:
        return False
