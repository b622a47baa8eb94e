"""A run's corpus and tokenizer: pinning them when it is created, and reading them back unchanged."""

import contextlib
import datetime
import filecmp
import itertools
import shlex
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench import urls
from workbench.errors import WorkbenchError
from workbench.lm import pretrained
from workbench.lm.config import LanguageConfig
from workbench.lm.data import corpus
from workbench.lm.data.batches import Batches
from workbench.lm.data.chat.packing import Packs
from workbench.lm.data.config import BUILT_IN_TOKENIZERS
from workbench.lm.data.corpus import Corpus
from workbench.lm.data.mixture import Mixture
from workbench.lm.data.text import cache, encoders, tokenizer_files
from workbench.lm.forked_data import continue_data
from workbench.lm.record import LanguageInputs, inputs_of
from workbench.lm.sources import DataSource, are_shards, open_encoder, open_sources, tokenizer_folder
from workbench.runs.task import Fork, RunView

_ROUNDED_VOCABULARY = 128
_READING = {"path", "validation_path", "url", "field", "dtype", "mixture"}  # the keys that say which data is read

Sources = dict[str, DataSource]


def _corpora(sources: Sources) -> list[Corpus]:
    return [split for source in sources.values() for split in (source.training, source.held_out) if split]


def _fingerprints(sources: Sources) -> dict[str, str | None]:
    """A mixture's are those of its sources, with spaces between them."""
    training = [source.training.fingerprint for source in sources.values()]
    held_out = [source.held_out.fingerprint if source.held_out else "" for source in sources.values()]
    return {"fingerprint": " ".join(training), "validation_fingerprint": " ".join(held_out) or None}


def _batches(sources: Sources, config: LanguageConfig, inputs: LanguageInputs) -> Batches | Mixture:
    if not config.data.mixture:
        return sources[""].batches(inputs.offset)
    offsets = inputs.source_offsets or [0] * len(sources)
    each = {name: source.batches(offset) for (name, source), offset in zip(sources.items(), offsets)}
    weights = tuple(source.weight for source in config.data.mixture)
    return Mixture(each, weights, config.train.batch_size, inputs.offset)


def _copy_inputs(folder: Path, config: LanguageConfig, parent: RunView | None) -> None:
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


def _pin_tokenizer(folder: Path, config: LanguageConfig, sources: Sources) -> dict[str, Any]:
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


def _vocabulary(read: list[Corpus], config: LanguageConfig, tokenizer_size: int | None) -> int:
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


def _today(config: LanguageConfig, parent: RunView | None) -> str:
    """Returns the date for a chat template. A fork with its parent's data has its parent's."""
    if parent and parent.config.data.model_dump(include=_READING) == config.data.model_dump(include=_READING):
        return inputs_of(parent).today
    return datetime.date.today().isoformat()


def pin_corpus(folder: Path, config: LanguageConfig, fork: Fork | None) -> LanguageInputs:
    """Checks the language model's corpus, and returns what the run records of it."""
    parent = fork.snapshot.run if fork else None
    if parent and not _is_same_tokenizer(parent, config):
        raise WorkbenchError("A fork keeps the saved state, so it cannot change data.tokenizer. Create a new run.")
    _copy_inputs(folder, config, parent)
    inputs = LanguageInputs(
        fingerprint="",
        text=True,
        alphabet=None,
        vocabulary=0,
        today=_today(config, parent),
        copies=["corpus.txt", "pretrained/**/*", "tokenizer/**/*", "base/*"],
        unit="tokens",
        loss_unit="" if config.train.loss else "nats per token",
        source_offsets=[0] * len(config.data.mixture),
    )
    inputs = inputs.model_copy(update=_pin_tokenizer(folder, config, open_sources(folder, config, inputs)))
    if parent and not config.model.pretrained and inputs.alphabet != inputs_of(parent).alphabet:
        raise WorkbenchError("The new corpus has other characters than the run's, so the saved tokens do not fit it.")
    sources = open_sources(folder, config, inputs)
    for source in sources.values():
        _warn_of_losses(source, _counts(source), config.model.context)
        source.warn_of_what_is_not_read()
    has_tokenizer = inputs.text or tokenizer_folder(folder, config)
    tokenizer_size = open_encoder(folder, config, inputs).size if has_tokenizer else None
    found = {
        "is_packed": any(source.has_examples or source.data.mask_documents for source in sources.values()),
        "vocabulary": _vocabulary(_corpora(sources), config, tokenizer_size),
    }
    inputs = inputs.model_copy(update=found | _fingerprints(sources))
    return inputs.model_copy(update=continue_data(fork, config, inputs)) if fork else inputs


def _changed_paths(run: RunView, sources: Sources) -> Iterator[str]:
    """Yields the paths whose data does not have the fingerprint that the run has recorded."""
    inputs = inputs_of(run)
    now = _fingerprints(sources)
    if inputs.hash == "sha256":
        now["fingerprint"] = corpus.sha256_fingerprint(next(iter(sources.values())).training.tokens)
    for key, found in now.items():
        pinned = (getattr(inputs, key) or "").split(" ")
        for source, before, after in itertools.zip_longest(sources.values(), pinned, (found or "").split(" ")):
            if before != after:
                data = source.data if source else run.config.data
                training = ", ".join(data.path) or data.url or str(run.path / "corpus.txt")
                yield training if key == "fingerprint" else ", ".join(data.validation_path) or "data.validation_path"


def _open_unchanged(run: RunView, config: LanguageConfig) -> Sources:
    """Returns the data that `config` names, and refuses any other than the run's."""
    inputs = inputs_of(run)
    sources = open_sources(run.path, config, inputs)
    try:
        fault = next((f"{changed} gives other tokens." for changed in _changed_paths(run, sources)), "")
    except WorkbenchError as error:
        if not inputs.is_from_older_reader:
            raise
        fault = str(error)
    if fault and inputs.is_from_older_reader:
        raise WorkbenchError(
            f"The run cannot go on with its data. {fault} Either its files have changed, or the release that created "
            "it misread them. Put them back, or go on from its weights with: "
            f"workbench fork {shlex.quote(str(run.path))} DIR"
        )
    if fault:
        raise WorkbenchError(f"The data has changed since the run was created: {fault} Put it back, or fork the run.")
    return sources


def open_batches(run: RunView) -> Batches | Mixture:
    """Reads the run's corpus, and refuses one that has changed."""
    sources = _open_unchanged(run, run.config)
    for split in _corpora(sources):
        corpus.guard(split, run.config.model.vocabulary)
    return _batches(sources, run.config, inputs_of(run))


def open_tokenizer(run: RunView) -> encoders.Tokenizer:
    inputs = inputs_of(run)
    if not (inputs.text or tokenizer_folder(run.path, run.config) or inputs.vocabulary <= encoders.Bytes.size):
        raise WorkbenchError("This run reads a token file, so it has no tokenizer. Give the prompt as a list of ids.")
    return open_encoder(run.path, run.config, inputs)


def _is_same_tokenizer(run: RunView, config: LanguageConfig) -> bool:
    """Returns whether `config` names the run's tokenizer, or a file or folder with the one that the run has copied."""
    if config.data.tokenizer == run.config.data.tokenizer:
        return True
    given = Path(config.data.tokenizer)
    given = given / tokenizer_files.TOKENIZER if given.is_dir() else given
    copy = tokenizer_folder(run.path, run.config)
    with contextlib.suppress(OSError):
        return copy is not None and filecmp.cmp(given, copy / tokenizer_files.TOKENIZER, shallow=False)
    return False


def _apart_from_paths(config: LanguageConfig) -> list[dict[str, Any]]:
    return [source.model_dump(exclude={"path", "validation_path"}) for source in config.data.mixture]


def accept(run: RunView, config: LanguageConfig) -> LanguageInputs:
    """Returns the run's inputs if `config` names its tokenizer and its data, wherever those are now."""
    if not _is_same_tokenizer(run, config):
        raise WorkbenchError("data.tokenizer is not the tokenizer that the run has a copy of.")
    if _apart_from_paths(run.config) != _apart_from_paths(config):
        raise WorkbenchError("Only the paths of a mixture's sources can change.")
    if not urls.lacks_secret(config.data.url or ""):
        corpus.keep_download(config.data, run.path)  # a fetched run lacks it
    paths = {"path", "validation_path", "mixture"}
    if run.config.data.model_dump(include=paths) != config.data.model_dump(include=paths):
        _open_unchanged(run, config)
    return inputs_of(run)
