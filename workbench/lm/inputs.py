"""A run's data and tokenizer: resolving them once when it is created, and reading them back unchanged."""

import contextlib
import dataclasses
import datetime
import filecmp
import os
import shlex
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench import urls
from workbench.errors import WorkbenchError
from workbench.lm import account, pretrained, stopping
from workbench.lm.config import LanguageConfig
from workbench.lm.data import corpus, files
from workbench.lm.data.batches import Batches, SourceRows
from workbench.lm.data.config import BUILT_IN_TOKENIZERS, DataConfig
from workbench.lm.data.text import cache, documents, encoders, tokenizer_files
from workbench.lm.forked_data import History
from workbench.lm.record import LanguageInputs, Source, inputs_of
from workbench.lm.sources import RunData, SourceReader, are_shards, own_corpus, tokenizer_folder
from workbench.runs.task import Fork, RunView

_ROUNDED_VOCABULARY = 128
_SHA256_DIGITS = 64
_PATHS = {"path", "validation_path", "mixture"}

Found = dict[str, files.SourceFiles]


def data_of(run: RunView) -> RunData:
    return RunData(run.path, run.config, inputs_of(run))


def _with(run: RunData, **changes: Any) -> RunData:
    return dataclasses.replace(run, inputs=run.inputs.model_copy(update=changes))


def _weights(config: LanguageConfig) -> list[float]:
    return [source.weight for source in config.data.mixture] or [1.0]


def _is_ours(folder: Path) -> bool:
    """Returns whether a folder among the data is a run, or the cache."""
    return os.path.isfile(folder / "run.json") or (folder.name == "tokens" and folder == cache.location())


def _as_source(config: LanguageConfig, name: str, data: DataConfig, found: files.SourceFiles) -> Source:
    """Returns what is known of a source before it is tokenized."""
    kinds = {documents.holds_examples(file, data.field): file for file in (*found.held_out, *found.training)[::-1]}
    if True in kinds and False in kinds:
        raise WorkbenchError(
            f"{files.key_of(name)}: {kinds[True].path} has conversations or prompts, and {kinds[False].path} does not. "
            "Leave one out, or give each a source of its own in data.mixture."
        )
    own_name = urls.without_secrets(data.url) if data.url else "corpus.txt"
    return Source(
        files=found.training if data.path else [file.model_copy(update={"path": own_name}) for file in found.training],
        held_out_files=found.held_out,
        field=data.field,
        has_examples=True in kinds,
        validation_fraction=0.0 if found.held_out else data.validation_fraction,
        order=f"{config.seed} {config.model.context} {True in kinds and data.too_long == 'drop'}",
    )


def _find_sources(run: RunData) -> tuple[RunData, Found]:
    """Finds the files that the config names. Nothing else looks for them."""
    sources = run.config.data.sources()
    with_paths = {
        name: data if data.path else data.model_copy(update={"path": (str(own_corpus(data, run.folder)),)})
        for name, data in sources.items()
    }
    found = files.find(with_paths, _is_ours)
    return _with(
        run, sources=[_as_source(run.config, name, data, found[name]) for name, data in sources.items()]
    ), found


def _tokenize(source: SourceReader) -> Source:
    """Returns a source's record with what its tokens show, and with its last fraction held out."""
    stored, (training, *held_out) = source.stored, source.corpora
    update = {"files": account.with_token_counts(training, stored.files), "fingerprint": training.fingerprint}
    for validation in held_out:
        update["held_out_files"] = account.with_token_counts(validation, stored.held_out_files)
        update["validation_fingerprint"] = validation.fingerprint
    return stored.model_copy(update=update | {"held_out": source.last_fraction()})


def _resolved(run: RunData, sources: Sequence[SourceReader], found: Found, checks: bool) -> LanguageInputs:
    stored = [source.stored for source in sources]
    rows = account.take_account(sources, found, _weights(run.config), checks)
    fingerprint = " ".join(source.fingerprint for source in stored)
    return run.inputs.model_copy(update={"sources": stored, "fingerprint": fingerprint, "account": rows})


def _copy_inputs(folder: Path, config: LanguageConfig, parent: RunView | None) -> None:
    corpus.keep_download(config.data, folder, parent.path if parent else None)
    if parent and (parent.path / "corpus.txt").exists():
        shutil.copyfile(parent.path / "corpus.txt", folder / "corpus.txt")
    elif not (config.data.path or config.data.url or config.data.mixture):  # Python's source changes with an upgrade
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


def _pin_tokenizer(run: RunData) -> dict[str, Any]:
    """Returns what the run records so as to turn the same documents into the same tokens."""
    sources = run.sources()
    splits = [(found, each) for each in sources for found in (each.files, each.stored.held_out_files)]
    texts = [(found, each) for found, each in splits if found and not are_shards(found)]
    is_text = not any(are_shards(source.files) for source in sources)
    record: dict[str, Any] = {"text": is_text}
    if isinstance(run.encoder, encoders.HuggingFace):
        record["end_token"] = tokenizer_files.find_end_token(tokenizer_folder(run.folder, run.config), run.encoder)
        has_several = any((found[1:] or found[0].has_fields) and not each.stored.has_examples for found, each in texts)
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
    elif texts and run.config.data.tokenizer == "characters":
        if any(source.stored.has_examples for source in sources):
            raise WorkbenchError("Conversations and prompts cannot take data.tokenizer=characters. Take another.")
        alphabets = (cache.Documents(found, source.data.field).alphabet() for found, source in texts)
        record["alphabet"] = encoders.alphabet_of(alphabets)
    return record


def _vocabulary(run: RunData, read: list[corpus.Corpus]) -> int:
    """Returns how many token ids the corpus needs, and refuses a model with fewer."""
    config = run.config
    tokenizer_size = run.encoder.size if run.inputs.text or tokenizer_folder(run.folder, config) else None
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


def _history(fork: Fork, child: LanguageConfig) -> History:
    """Returns what a fork's ancestors have read. An older run's sources are resolved for that, if they can be."""
    parent = data_of(fork.snapshot.run)
    before = parent.config
    is_afresh = fork.fresh_data or (before.seed, before.model.context) != (child.seed, child.model.context)
    inputs = parent.inputs
    if not all(source.files for source in inputs.sources):
        try:
            inputs, fault = _find_again(parent)
            is_afresh |= bool(fault)
        except WorkbenchError:  # its data has moved, or today's reader refuses it, so only its fingerprints are known
            pass
    rows_done = (fork.step + fork.position.skipped_batches) * before.train.batch_size
    return History(inputs, _weights(before), rows_done, is_afresh)


def _is_inherited(run: RunData, sources: Sequence[SourceReader], parent: RunView | None) -> bool:
    """Returns whether a fork has its parent's tokens in its parent's rows, and so needs no checks of its own."""
    if not parent or (parent.config.model.context, parent.config.data) != (run.config.model.context, run.config.data):
        return False
    return [old.fingerprint for old in inputs_of(parent).sources] == [new.stored.fingerprint for new in sources]


def resolve(folder: Path, config: LanguageConfig, fork: Fork | None, has_own_base: bool) -> LanguageInputs:
    """Finds, reads and checks the language model's data, and returns what the run records of it."""
    parent = fork.snapshot.run if fork else None
    if parent and not _is_same_tokenizer(parent, config):
        raise WorkbenchError("A fork keeps the saved state, so it cannot change data.tokenizer. Create a new run.")
    _copy_inputs(folder, config, parent)
    inputs = LanguageInputs(
        sources=[],
        text=True,
        alphabet=None,
        vocabulary=0,
        today=inputs_of(parent).today if parent and inputs_of(parent).is_packed else datetime.date.today().isoformat(),
        has_own_base=has_own_base,
        copies=["corpus.txt", "pretrained/**/*", "tokenizer/**/*", "base/*"],
        unit="tokens",
        loss_unit="" if config.train.loss else "nats per token",
    )
    run, found = _find_sources(RunData(folder, config, inputs))
    for source in () if parent else run.sources():
        account.check_files(source, found[source.name])
    stopping.replace_marker(run)
    run = _with(run, **_pin_tokenizer(run))
    if parent and not config.model.pretrained and run.inputs.alphabet != inputs_of(parent).alphabet:
        raise WorkbenchError("The new corpus has other characters than the run's, so the saved tokens do not fit it.")
    history = _history(fork, config) if fork else None
    sources = run.sources()
    for source in sources:
        source.stored = history.go_on(source.key, _tokenize(source)) if history else _tokenize(source)
    checks = not _is_inherited(run, sources, parent)
    for source in sources if checks else ():
        account.check_lengths(source)
    found_out = {
        "is_packed": any(source.stored.has_examples or source.data.mask_documents for source in sources),
        "vocabulary": _vocabulary(run, [each for source in sources for each in source.corpora]),
    }
    inputs = _resolved(run, sources, found, checks).model_copy(update=found_out)
    if checks or parent and config.model.lora != parent.config.model.lora:
        stopping.check_stops(run, sources)
    if not (fork and history):
        return inputs
    rows_skipped = (fork.step + fork.position.skipped_batches) * config.train.batch_size
    return history.finish(inputs, _weights(config), rows_skipped)


def _find_change(source: SourceReader, pinned: Source) -> str:
    """Returns a sentence about the path whose tokens are not the `pinned` ones, or "" if both are."""
    training, *held_out = source.corpora
    is_sha256 = len(pinned.fingerprint) == _SHA256_DIGITS
    if pinned.fingerprint != (corpus.sha256_fingerprint(training.tokens) if is_sha256 else training.fingerprint):
        return f"{', '.join(source.data.path) or source.files[0].path:.300} gives other tokens."
    if pinned.validation_fingerprint != "".join(each.fingerprint for each in held_out):
        return f"{', '.join(source.data.validation_path) or 'data.validation_path':.300} gives other tokens."
    return ""


def _find_again(before: RunData) -> tuple[LanguageInputs, str]:
    """Resolves the data of a run that has moved, or of an older run. It also returns how that differs, if it does."""
    run, found = _find_sources(before)
    sources = run.sources()
    fault = ""
    for source, pinned in zip(sources, before.inputs.sources):
        fault = fault or _find_change(source, pinned)
        kept = {"offset": pinned.offset} | ({"held_out": pinned.held_out} if pinned.files and not fault else {})
        source.stored = _tokenize(source).model_copy(update=kept)
    return _resolved(run, sources, found, checks=False), fault


def _refusal(run: RunData, fault: str) -> WorkbenchError:
    if all(source.files for source in run.inputs.sources):
        return WorkbenchError(f"The data has changed since the run was created: {fault} Put it back, or fork the run.")
    return WorkbenchError(
        f"The run cannot go on with its data. {fault} Either its files have changed, or the release that created "
        "it misread them. Put them back, or go on from its weights with: "
        f"workbench fork {shlex.quote(str(run.folder))} DIR"
    )


def _located(run: RunData, has_moved: bool = False) -> LanguageInputs:
    """Returns a run's inputs with the present places of its files. They are looked for only if they are not known."""
    sources = run.inputs.sources
    is_resolved = all(source.files for source in sources)
    paths = (file.path for source in sources for file in source.files + source.held_out_files)
    if is_resolved and not has_moved and all(map(os.path.exists, filter(os.path.isabs, paths))):
        return run.inputs
    try:
        inputs, fault = _find_again(run)
    except WorkbenchError as error:
        if is_resolved:
            raise
        raise _refusal(run, str(error)) from None
    if fault:
        raise _refusal(run, fault)
    return inputs


def open_batches(view: RunView) -> Batches:
    """Reads the run's data, and refuses any other than it was created with."""
    config = view.config
    run = RunData(view.path, config, _located(data_of(view)))
    rows = {}
    for source, weight in zip(run.sources(), _weights(config)):
        if fault := _find_change(source, source.stored):
            raise _refusal(run, fault)
        for each in source.corpora:
            corpus.guard(each, config.model.vocabulary)
        rows[source.name] = SourceRows(*source.rows, weight, source.stored.offset)
    return Batches(rows, config.model.context, config.train.batch_size, config.seed, run.inputs.offset)


def open_tokenizer(run: RunView) -> encoders.Encoder:
    inputs = inputs_of(run)
    if not (inputs.text or tokenizer_folder(run.path, run.config) or inputs.vocabulary <= encoders.Bytes.size):
        raise WorkbenchError("This run reads a token file, so it has no tokenizer. Give the prompt as a list of ids.")
    return data_of(run).encoder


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
    now = RunData(run.path, config, inputs_of(run))
    if run.config.data.model_dump(include=_PATHS) != config.data.model_dump(include=_PATHS):
        return _located(now, has_moved=True)
    with contextlib.suppress(WorkbenchError):  # settings may change while the data is away. Training refuses it
        return _located(now)
    return now.inputs
