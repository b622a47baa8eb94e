"""A run's corpus and tokenizer: pinning them when it is created, and reading them back unchanged."""

import contextlib
import filecmp
import os
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from workbench.compat import format1_data
from workbench.config.data import BUILT_IN_TOKENIZERS
from workbench.config.sections import Config
from workbench.data import corpus, files, shards
from workbench.data.batches import Batches
from workbench.data.corpus import Corpus
from workbench.data.text import cache, encoders, tokenizer_files
from workbench.data.text.documents import Source
from workbench.errors import WorkbenchError
from workbench.training.kind import RunFiles

_ROUNDED_VOCABULARY = 128


class _Splits(NamedTuple):
    train: Corpus
    validation: Corpus | None

    def fingerprints(self) -> dict[str, str | None]:
        held_out = self.validation.fingerprint if self.validation else None
        return {"fingerprint": self.train.fingerprint, "validation_fingerprint": held_out}


def absolute_paths(config: Config) -> dict[str, Any]:
    """Returns the overrides that make the data's paths absolute."""
    data = config.data
    tokenizer = data.tokenizer
    if tokenizer_files.is_path(tokenizer):  # not resolved: in Hugging Face's cache, a file links away from its folder
        tokenizer = os.path.abspath(os.path.expanduser(tokenizer))
    return {
        "data.path": [files.absolute(path) for path in data.path],
        "data.validation_path": [files.absolute(path) for path in data.validation_path],
        "data.tokenizer": tokenizer,
    }


def _is_ours(folder: Path) -> bool:
    """A data folder may hold runs, or the cache."""
    return os.path.isfile(folder / "run.json") or (folder.name == "tokens" and folder == cache.location())


def _validation_sources(config: Config) -> list[Source]:
    return files.find("data.validation_path", config.data.validation_path, config.data.field, _is_ours)


def _training_sources(folder: Path, config: Config, held_out: Sequence[Source]) -> list[Source]:
    data = config.data
    paths = data.path or [corpus.download(data) if data.url else folder / "corpus.txt"]
    return files.find("data.path", paths, data.field, _is_ours, held_out)


def _are_shards(sources: Sequence[Source]) -> bool:
    return any(source.kind == "tokens" for source in sources)


def _tokenizer_folder(folder: Path, config: Config) -> Path | None:
    if config.model.pretrained:
        return folder / "pretrained"
    return None if config.data.tokenizer in BUILT_IN_TOKENIZERS else folder / "tokenizer"


def _tokenizer(folder: Path, config: Config, record: dict[str, Any]) -> encoders.Encoder:
    if described := _tokenizer_folder(folder, config):
        return encoders.HuggingFace(described / tokenizer_files.TOKENIZER, record.get("end_token"))
    return encoders.Characters(record["alphabet"]) if record.get("alphabet") else encoders.Bytes()


def _read(sources: Sequence[Source], folder: Path, config: Config, record: dict[str, Any]) -> Corpus:
    if _are_shards(sources):
        tokens = shards.Shards([shards.describe(source.path, config.data.dtype) for source in sources])
        return corpus.survey(tokens, tokens.edges)
    return cache.Documents(sources, config.data.field).tokens(_tokenizer(folder, config, record))


def _read_splits(folder: Path, config: Config, record: dict[str, Any], released: RunFiles | None) -> _Splits:
    """Reads the data that `config` names. The training split is read as that of `released` was, if that is given."""
    held_out = _validation_sources(config)
    if released:
        train = format1_data.read(released, config)
    else:
        train = _read(_training_sources(folder, config, held_out), folder, config, record)
    return _Splits(train, _read(held_out, folder, config, record) if config.data.validation_path else None)


def _batches(splits: _Splits, config: Config) -> Batches:
    data = config.data
    held_out = splits.validation.tokens if splits.validation else None
    sizes = (config.model.context, config.train.batch_size)
    return Batches(splits.train.tokens, data.validation_fraction, *sizes, config.seed, data.window_offset, held_out)


def _copy_inputs(folder: Path, config: Config, parent: RunFiles | None) -> None:
    if not config.data.path and not config.data.url:  # Python's source changes with every upgrade
        if parent and (parent.path / "corpus.txt").exists():
            shutil.copyfile(parent.path / "corpus.txt", folder / "corpus.txt")
        else:
            (folder / "corpus.txt").write_text(corpus.standard_library(), "utf-8")
    if config.data.tokenizer in BUILT_IN_TOKENIZERS:
        return
    if config.model.pretrained:
        if config.data.tokenizer != config.model.pretrained:
            warnings.warn("data.tokenizer is not used, since model.pretrained brings its own.", stacklevel=2)
    elif parent:
        shutil.copytree(parent.path / "tokenizer", folder / "tokenizer")
    else:
        tokenizer_files.copy_tokenizer(config.data.tokenizer, folder / "tokenizer")


def _pin_tokenizer(folder: Path, config: Config, train: list[Source], held_out: list[Source]) -> dict[str, Any]:
    """Returns what the run records so as to turn the same documents into the same tokens."""
    texts = [sources for sources in (train, held_out) if sources and not _are_shards(sources)]
    record: dict[str, Any] = {"text": not _are_shards(train), "alphabet": None, "end_token": None}
    if described := _tokenizer_folder(folder, config):
        tokenizer = encoders.HuggingFace(described / tokenizer_files.TOKENIZER)
        record["end_token"] = tokenizer_files.find_end_token(described, tokenizer)
        has_several = any(len(sources) > 1 or sources[0].kind != "text" for sources in texts)
        if record["end_token"] is None and has_several:
            warnings.warn(
                "The tokenizer has no end token, so nothing goes between documents. Name one as eos_token in a "
                "tokenizer_config.json beside its tokenizer.json.",
                stacklevel=2,
            )
    elif texts and not record["text"]:
        raise WorkbenchError(
            "data.path holds tokens and data.validation_path text. Set data.tokenizer to the tokenizer that made them."
        )
    elif texts and config.data.tokenizer == "characters":
        alphabets = (cache.Documents(sources, config.data.field).alphabet() for sources in texts)
        record["alphabet"] = encoders.alphabet_of(alphabets)
    return record


def _vocabulary(splits: _Splits, config: Config, tokenizer_size: int | None) -> int:
    """Returns how many token ids the corpus needs, and refuses a model with fewer."""
    read = [split for split in splits if split]
    needed = max(split.largest for split in read) + 1
    given = config.model.vocab_size
    if tokenizer_size and not given and needed > tokenizer_size:
        raise WorkbenchError(f"The corpus needs {needed} token ids, but data.tokenizer has only {tokenizer_size}.")
    if tokenizer_size and not config.model.pretrained:  # a pretrained model may lack rows for tokens that are not used
        needed = max(needed, tokenizer_size)
    if given and needed > given:
        raise WorkbenchError(f"The corpus needs {needed} token ids, but model.vocab_size is {given}.")
    if given or tokenizer_size or all(len(split.tokens) <= corpus.READ_WHOLE for split in read):
        return needed
    rounded = needed + -needed % _ROUNDED_VOCABULARY
    warnings.warn(
        f"model.vocab_size is taken as {rounded}, since the largest id in a sample of the corpus is {needed - 1}. "
        "A larger id would stop the run. Set model.vocab_size or data.tokenizer to be sure.",
        stacklevel=2,
    )
    return rounded


def pin_corpus(folder: Path, config: Config, parent: RunFiles | None) -> dict[str, Any]:
    """Checks the language model's corpus, and returns what the run records of it."""
    _copy_inputs(folder, config, parent)
    released = parent if parent and format1_data.is_kept(parent, config) else None
    if released:
        record = {key: released.recorded(key) for key in ("text", "alphabet")}
        record[format1_data.KEY] = format1_data.origin(released)
    else:
        held_out = _validation_sources(config)
        record = _pin_tokenizer(folder, config, _training_sources(folder, config, held_out), held_out)
    splits = _read_splits(folder, config, record, released)
    _batches(splits, config)
    has_tokenizer = record["text"] or _tokenizer_folder(folder, config)
    tokenizer_size = _tokenizer(folder, config, record).size if has_tokenizer else None
    return record | splits.fingerprints() | {"vocabulary": _vocabulary(splits, config, tokenizer_size)}


def _reread(run: RunFiles, config: Config) -> tuple[_Splits, list[str]]:
    """Returns the data that `config` names, read as the run reads, and the fingerprints that are not the run's."""
    for key in ("fingerprint", "alphabet"):
        run.recorded(key)
    splits = _read_splits(run.path, config, run.record, run if format1_data.origin(run) else None)
    return splits, [key for key, found in splits.fingerprints().items() if found != run.record.get(key)]


def open_batches(run: RunFiles) -> Batches:
    """Reads the run's corpus, and refuses one that has changed."""
    splits, changed = _reread(run, run.config)
    if changed:
        data = run.config.data
        training = ", ".join(data.path) or data.url or run.path / "corpus.txt"
        source = training if "fingerprint" in changed else ", ".join(data.validation_path) or "data.validation_path"
        raise WorkbenchError(f"The data has changed since the run was created: {source}. Put it back, or fork the run.")
    for split in filter(None, splits):
        corpus.guard(split, run.config.model.vocabulary)
    return _batches(splits, run.config)


def open_tokenizer(run: RunFiles) -> encoders.Tokenizer:
    has_files = _tokenizer_folder(run.path, run.config)
    if not (run.recorded("text") or has_files or run.recorded("vocabulary") <= encoders.Bytes.size):
        raise WorkbenchError("This run reads a token file, so it has no tokenizer. Give the prompt as a list of ids.")
    if format1_data.origin(run):
        return format1_data.open_tokenizer(run)
    return _tokenizer(run.path, run.config, run.record | {"alphabet": run.recorded("alphabet")})


def is_same_tokenizer(run: RunFiles, config: Config) -> bool:
    """Returns whether the file or folder that `config` names holds the tokenizer of which the run has a copy."""
    given = Path(config.data.tokenizer)
    given = given / tokenizer_files.TOKENIZER if given.is_dir() else given
    copy = _tokenizer_folder(run.path, run.config)
    with contextlib.suppress(OSError):
        return copy is not None and filecmp.cmp(given, copy / tokenizer_files.TOKENIZER, shallow=False)
    return False


def is_same_corpus(run: RunFiles, config: Config) -> bool:
    """Returns whether `config`, whose data lies elsewhere, names the corpus that the run was created with."""
    return not _reread(run, config)[1]
