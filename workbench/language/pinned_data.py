"""A run's corpus and tokenizer: pinning them when it is created, and reading them back unchanged."""

import contextlib
import datetime
import filecmp
import itertools
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.compat import format1_data
from workbench.config.data import BUILT_IN_TOKENIZERS
from workbench.config.sections import Config
from workbench.data import corpus, files
from workbench.data.batches import Batches
from workbench.data.chat.packing import Packs
from workbench.data.corpus import Corpus
from workbench.data.mixture import Mixture
from workbench.data.text import cache, encoders, tokenizer_files
from workbench.errors import WorkbenchError
from workbench.language import pretrained
from workbench.language.sources import BY_CONTENT, DataSource, are_shards, open_encoder, open_sources, tokenizer_folder
from workbench.training.kind import RunFiles

_ROUNDED_VOCABULARY = 128
_READING = {"path", "validation_path", "url", "field", "dtype", "mixture"}  # the keys that say which data is read

Sources = dict[str, DataSource]


def absolute_paths(config: Config) -> dict[str, Any]:
    """Returns the overrides that make the data's paths absolute."""
    data = config.data
    tokenizer = data.tokenizer
    if tokenizer_files.is_path(tokenizer):  # not resolved: in Hugging Face's cache, a file links away from its folder
        tokenizer = os.path.abspath(os.path.expanduser(tokenizer))

    def paths(of: Any) -> dict[str, list[str]]:
        return {key: list(map(files.absolute, getattr(of, key))) for key in ("path", "validation_path")}

    mixture = [source.model_dump() | paths(source) for source in data.mixture]
    return {f"data.{key}": value for key, value in (paths(data) | {"tokenizer": tokenizer, "mixture": mixture}).items()}


def _open(folder: Path, config: Config, record: dict[str, Any], released: RunFiles | None) -> Sources:
    """The training split is read as that of `released`, a run of format 1, was read, if that is given."""
    sources = open_sources(folder, config, record)
    if released:
        sources[""].training = format1_data.read(released, config)
    return sources


def _corpora(sources: Sources) -> list[Corpus]:
    return [split for source in sources.values() for split in (source.training, source.held_out) if split]


def _fingerprints(sources: Sources) -> dict[str, str | None]:
    """A mixture's are those of its sources, with spaces between them."""
    training = [source.training.fingerprint for source in sources.values()]
    held_out = [source.held_out.fingerprint if source.held_out else "" for source in sources.values()]
    return {"fingerprint": " ".join(training), "validation_fingerprint": " ".join(held_out) or None}


def _batches(sources: Sources, config: Config) -> Batches | Mixture:
    each = {name: source.batches() for name, source in sources.items()}
    weights = tuple(source.weight for source in config.data.mixture)
    return Mixture(each, weights, config.train.batch_size, config.data.window_offset) if weights else each[""]


def _copy_inputs(folder: Path, config: Config, parent: RunFiles | None) -> None:
    corpus.keep_download(config.data, folder, parent.path if parent else None)
    if not (config.data.path or config.data.url or config.data.mixture):  # Python's source changes with every upgrade
        if parent and (parent.path / "corpus.txt").exists():
            shutil.copyfile(parent.path / "corpus.txt", folder / "corpus.txt")
        else:
            (folder / "corpus.txt").write_text(corpus.standard_library(), "utf-8")
    if config.data.tokenizer in BUILT_IN_TOKENIZERS:
        return
    if config.model.pretrained:
        if config.data.tokenizer != config.model.pretrained and not parent:
            pretrained.borrow_chat_template(folder, config.data.tokenizer)
    elif parent:
        shutil.copytree(parent.path / "tokenizer", folder / "tokenizer")
    else:
        tokenizer_files.copy_tokenizer(config.data.tokenizer, folder / "tokenizer")


def _pin_tokenizer(folder: Path, config: Config, sources: Sources) -> dict[str, Any]:
    """Returns what the run records so as to turn the same documents into the same tokens."""
    splits = [(found, each) for each in sources.values() for found in (each.training_files, each.held_out_files)]
    texts = [(found, each) for found, each in splits if found and not are_shards(found)]
    is_text = not any(are_shards(source.training_files) for source in sources.values())
    record: dict[str, Any] = {"text": is_text, "alphabet": None, "end_token": None}
    if described := tokenizer_folder(folder, config):
        tokenizer = encoders.HuggingFace(described / tokenizer_files.TOKENIZER)
        record["end_token"] = tokenizer_files.find_end_token(described, tokenizer)
        has_several = any(len(found) > 1 or found[0].kind != "text" for found, _ in texts)
        if record["end_token"] is None and has_several:
            warnings.warn(
                "The tokenizer has no end token, so nothing goes between documents. Name one as eos_token in a "
                "tokenizer_config.json beside its tokenizer.json.",
                stacklevel=2,
            )
    elif texts and not is_text:
        raise WorkbenchError(
            "The data has both token files and text. Set data.tokenizer to the tokenizer that made the token files."
        )
    elif texts and config.data.tokenizer == "characters":
        if any(source.has_examples for source in sources.values()):
            raise WorkbenchError("Conversations and prompts cannot take data.tokenizer=characters. Take another.")
        alphabets = (cache.Documents(found, source.data.field).alphabet() for found, source in texts)
        record["alphabet"] = encoders.alphabet_of(alphabets)
    return record


def _vocabulary(read: list[Corpus], config: Config, tokenizer_size: int | None) -> int:
    """Returns how many token ids the corpus needs, and refuses a model with fewer."""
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


def _counts(source: DataSource) -> dict[str, int]:
    """Counts the records of both splits that were empty, and the examples that were kept, or were too long."""
    counts = {"empty": source.training.dropped + (source.held_out.dropped if source.held_out else 0)}
    packs = [rows for rows in source.rows if isinstance(rows, Packs)]
    return counts | {name: sum(rows.counts[name] for rows in packs) for name in (packs[0].counts if packs else ())}


def _warn_of_losses(source: DataSource, counts: dict[str, int], context: int) -> None:
    if counts["empty"]:
        why = "have no answer to score" if source.has_examples else "are empty or null"
        warnings.warn(f"{source.key}: {counts['empty']:,} record(s) {why}, and are dropped.", stacklevel=2)
    if counts.get("cut") or counts.get("dropped"):
        warnings.warn(
            f"{source.key}: of {counts['kept'] + counts['dropped']:,} examples, {counts['cut']:,} are cut and "
            f"{counts['dropped']:,} are dropped, because they are longer than model.context ({context:,}).",
            stacklevel=2,
        )


def _inherited(config: Config, parent: RunFiles | None) -> dict[str, Any]:
    """A fork with its parent's data reads that as its parent does, even if an earlier release made the parent."""
    if parent and parent.config.data.model_dump(include=_READING) == config.data.model_dump(include=_READING):
        return {key: parent.record[key] for key in (BY_CONTENT, "today") if key in parent.record}
    return {BY_CONTENT: True, "today": datetime.date.today().isoformat()}


def pin_corpus(folder: Path, config: Config, parent: RunFiles | None) -> dict[str, Any]:
    """Checks the language model's corpus, and returns what the run records of it."""
    _copy_inputs(folder, config, parent)
    released = parent if parent and format1_data.is_kept(parent, config) else None
    record = {} if released else _inherited(config, parent)
    sources = _open(folder, config, record, released)
    if released:
        record |= {key: released.recorded(key) for key in ("text", "alphabet")}
        record[format1_data.KEY] = format1_data.origin(released)
    else:
        record |= _pin_tokenizer(folder, config, sources)
    record["is_packed"] = any(source.has_examples or source.data.mask_documents for source in sources.values())
    record["counts"] = {name: _counts(source) for name, source in sources.items()}
    for name, source in sources.items():
        _warn_of_losses(source, record["counts"][name], config.model.context)
        if record.get(BY_CONTENT):
            source.warn_of_what_is_not_read()
    has_tokenizer = record["text"] or tokenizer_folder(folder, config)
    tokenizer_size = open_encoder(folder, config, record).size if has_tokenizer else None
    return record | _fingerprints(sources) | {"vocabulary": _vocabulary(_corpora(sources), config, tokenizer_size)}


def _changed_paths(run: RunFiles, sources: Sources) -> Iterator[str]:
    """Yields the paths whose data does not have the fingerprint that the run has recorded."""
    for key, found in _fingerprints(sources).items():
        pinned = (run.record.get(key) or "").split(" ")
        for source, before, now in itertools.zip_longest(sources.values(), pinned, (found or "").split(" ")):
            if before != now:
                data = source.data if source else run.config.data
                training = ", ".join(data.path) or data.url or str(run.path / "corpus.txt")
                yield training if key == "fingerprint" else ", ".join(data.validation_path) or "data.validation_path"


def _reopen(run: RunFiles, config: Config) -> Sources:
    """Returns the data that `config` names, read as the run reads."""
    for key in ("fingerprint", "alphabet"):
        run.recorded(key)
    return _open(run.path, config, run.record, run if format1_data.origin(run) else None)


def open_batches(run: RunFiles) -> Batches | Mixture:
    """Reads the run's corpus, and refuses one that has changed."""
    sources = _reopen(run, run.config)
    for changed in _changed_paths(run, sources):
        raise WorkbenchError(
            f"The data has changed since the run was created: {changed}. Put it back, or fork the run."
        )
    for split in _corpora(sources):
        corpus.guard(split, run.config.model.vocabulary)
    return _batches(sources, run.config)


def open_tokenizer(run: RunFiles) -> encoders.Tokenizer:
    has_files = tokenizer_folder(run.path, run.config)
    if not (run.recorded("text") or has_files or run.recorded("vocabulary") <= encoders.Bytes.size):
        raise WorkbenchError("This run reads a token file, so it has no tokenizer. Give the prompt as a list of ids.")
    if format1_data.origin(run):
        return format1_data.open_tokenizer(run)
    return open_encoder(run.path, run.config, run.record | {"alphabet": run.recorded("alphabet")})


def is_same_tokenizer(run: RunFiles, config: Config) -> bool:
    """Returns whether the file or folder that `config` names holds the tokenizer of which the run has a copy."""
    given = Path(config.data.tokenizer)
    given = given / tokenizer_files.TOKENIZER if given.is_dir() else given
    copy = tokenizer_folder(run.path, run.config)
    with contextlib.suppress(OSError):
        return copy is not None and filecmp.cmp(given, copy / tokenizer_files.TOKENIZER, shallow=False)
    return False


def is_same_corpus(run: RunFiles, config: Config) -> bool:
    """Returns whether `config`, whose data lies elsewhere, names the corpus that the run was created with."""
    return not any(_changed_paths(run, _reopen(run, config)))
