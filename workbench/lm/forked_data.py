"""Where in its data a fork goes on, so that no row is repeated, and none is left out unless that is asked for."""

import json
from typing import Any

from workbench.lm.config import LanguageConfig
from workbench.lm.data.config import DataConfig
from workbench.lm.data.mixture import rows_taken
from workbench.lm.record import LanguageInputs, inputs_of
from workbench.runs.task import Fork
from workbench.urls import without_secrets


def _marks(data: DataConfig, inputs: LanguageInputs) -> list[tuple[str, str]]:
    """Returns two marks for each source, by either of which a fork knows it again: its files and its tokens."""
    url = data.url and without_secrets(data.url)
    files = [json.dumps([source.path, url, source.field]) for source in data.sources().values()]
    return list(zip(files, inputs.fingerprint.split(" ")))


def _rows_by_source(data: DataConfig, inputs: LanguageInputs, rows: int) -> list[int]:
    """Returns each source's next row, after `rows` rows of the run's batches."""
    if not data.mixture:
        return [inputs.offset + rows]
    taken = rows_taken([source.weight for source in data.mixture], inputs.offset + rows)
    return [offset + count for offset, count in zip(inputs.source_offsets, taken)]


def continue_data(fork: Fork, child: LanguageConfig, inputs: LanguageInputs) -> dict[str, Any]:
    """Returns the entries of `inputs` with which a fork goes on at its parent's next rows."""
    parent = fork.snapshot.run
    old, new, before = parent.config.data, child.data, inputs_of(parent)
    old_marks, new_marks = _marks(old, before), _marks(new, inputs)
    batches = fork.step + fork.position.skipped_batches
    done = batches * parent.config.train.batch_size
    reached = dict(before.rows_reached)
    for marks, row in zip(old_marks, _rows_by_source(old, before, done)):
        reached |= dict.fromkeys(marks, row)
    offsets = [reached.get(files, reached.get(tokens, 0)) for files, tokens in new_marks]
    start = -batches * child.train.batch_size
    if not new.mixture:
        return {"rows_reached": reached, "offset": start + offsets[0]}
    has_same_weights = [source.weight for source in old.mixture] == [source.weight for source in new.mixture]
    if has_same_weights and all(set(then) & set(now) for then, now in zip(old_marks, new_marks)):
        offsets = before.source_offsets
        start += before.offset + done  # the mixed stream goes on. Otherwise a new one begins
    return {"rows_reached": reached, "offset": start, "source_offsets": offsets}
