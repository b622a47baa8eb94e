"""Makes sure that a tuned model can stop: that a token ends each answer, and that the model can learn to write it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from workbench.disk import read_json, write_json
from workbench.errors import WorkbenchError
from workbench.lm.data.chat.template import default_source
from workbench.lm.data.text.encoders import HuggingFace
from workbench.lm.sources import RunData, SourceReader, tokenizer_folder

# A row that was never trained lies this near to others like it, as a share of the usual distance from the mean row.
# In SmolLM2-135M, the row of <|im_end|> has 0.02. In the model that was tuned from it, 0.2.
_UNTRAINED_DISTANCE = 0.1
_ROWS_AT_ONCE = 4096


def stop_tokens(run: RunData) -> list[int]:
    """Returns the tokens at which an answer is over: the template's markers, and the tokenizer's end token."""
    end = run.inputs.end_token
    return list(dict.fromkeys([*run.example_encoder.markers, *([] if end is None else [end])]))


def replace_marker(run: RunData) -> None:
    """Writes `data.answer_end` into the run's copy of the chat template, in place of the template's own marker."""
    text, folder = run.config.data.answer_end, tokenizer_folder(run.folder, run.config)
    if text is None:
        return
    source = default_source(folder) if folder else None
    if not folder or not source or not isinstance(run.encoder, HuggingFace):
        raise WorkbenchError("data.answer_end changes the chat template, and this run's tokenizer has none.")
    if run.encoder.vocabulary.get(text) not in run.encoder.added:
        raise WorkbenchError(f"data.answer_end must be one of the tokenizer's special tokens, and {text!r} is not.")
    markers = set(run.example_encoder.markers.values()) - {text}
    if missing := [marker for marker in markers if marker not in source]:
        raise WorkbenchError(f"data.answer_end cannot replace {missing[0]}, which the template does not spell out.")
    for marker in markers:
        source = source.replace(marker, text)
    (folder / "chat_template.jinja").write_text(source, "utf-8")


def _untrained(run: RunData, tokens: Sequence[int]) -> list[int]:
    """Returns the tokens whose rows of the frozen head can hardly be told from other rows, or from their mean."""
    from workbench.lm.huggingface.tensors import EMBEDDING, HEAD
    from workbench.lm.huggingface.weights import WeightFiles

    model = run.config.model
    base = (str(run.folder / "base"), "") if run.inputs.has_own_base else (str(model.pretrained), model.revision)
    tensors = WeightFiles(*base).tensors
    head = tensors[HEAD if HEAD in tensors else EMBEDDING]
    count = head.get_shape()[0]
    own = np.concatenate([head[token : token + 1] for token in tokens]).astype(np.float32)
    distances = np.empty((len(tokens), count))
    total = np.zeros(own.shape[1])
    for start in range(0, count, _ROWS_AT_ONCE):
        rows = head[start : min(start + _ROWS_AT_ONCE, count)].astype(np.float32)
        distances[:, start : start + len(rows)] = [np.linalg.norm(rows - row, axis=1) for row in own]
        total += rows.sum(0)
    usual = np.median(np.linalg.norm(head[: min(count, _ROWS_AT_ONCE)].astype(np.float32) - total / count, axis=1))
    distances[:, [token for token in stop_tokens(run) if token < count]] = np.inf  # any of these will do
    to_the_mean, to_zero = np.linalg.norm(own - total / count, axis=1), np.linalg.norm(own, axis=1)
    nearest = np.min([distances.min(1), to_the_mean, to_zero], axis=0)
    return [token for token, distance in zip(tokens, nearest) if distance < _UNTRAINED_DISTANCE * usual]


def check_stops(run: RunData, sources: Sequence[SourceReader]) -> None:
    """Refuses a run whose model could not learn to end its answers."""
    remarks = [each for source in sources if source.examples for corpus in source.corpora for each in corpus.remarks]
    kinds = {remark.is_templated for remark in remarks if not remark.dropped}
    tokenizer, end = run.encoder, run.inputs.end_token
    if not kinds or not isinstance(tokenizer, HuggingFace):
        return
    markers = list(run.example_encoder.markers) if True in kinds else []
    if True in kinds and not markers:
        raise WorkbenchError(
            f"The chat template ends the last answer with {run.example_encoder.template.endings[1]!r}, which has no "
            "special token, so the model could not learn to stop. Set data.tokenizer to a folder whose "
            "chat_template.jinja ends each answer with one."
        )
    if False in kinds and end is None:
        raise WorkbenchError(
            "The tokenizer has no end token, so the model could not learn to end a completion. Name one as eos_token "
            "in a tokenizer_config.json beside its tokenizer.json."
        )
    scored = markers + ([end] if False in kinds and end is not None else [])
    if run.config.model.lora and (untrained := _untrained(run, scored)):
        other = "" if end is None or end in untrained else f"Set data.answer_end='{tokenizer.spell([end])}', or else "
        raise WorkbenchError(
            f"An answer ends with {tokenizer.spell(untrained[:1])}, whose row of the output head was never trained. "
            f"LoRA leaves that row frozen, so the model could not learn to stop. {other}train without model.lora."
        )


def write_stops(run: RunData, folder: Path) -> None:
    """Adds the tokens that end an answer to `eos_token_id` in an export, so that `generate` stops at them."""
    stops = stop_tokens(run)
    config, generation = folder / "config.json", folder / "generation_config.json"
    described = read_json(config) if config.exists() else {}
    special = {key: value for key, value in described.items() if key.endswith("_token_id")}
    settings = read_json(generation) if generation.exists() else special
    for file, values in {config: described, generation: settings}.items():
        given = values.get("eos_token_id")
        known = given if isinstance(given, list) else [] if given is None else [given]
        if stops and (values or file == generation):
            write_json(file, values | {"eos_token_id": list(dict.fromkeys(known + stops))})
