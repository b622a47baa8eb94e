"""Where in its data a fork goes on, so that no row is repeated, and none is left out unless that is asked for."""

import json
from typing import Any

from workbench.config.data import DataConfig
from workbench.config.sections import Config
from workbench.data.mixture import rows_taken
from workbench.training.kind import RunFiles
from workbench.urls import hide_secrets, without_secrets

_REACHED = "rows_reached"  # in a fork's record: how far its ancestors had got in each source, by the source's marks


def _marks(data: DataConfig, record: dict[str, Any]) -> list[tuple[str, str]]:
    """Returns two marks for each source, by either of which a fork knows it again: its files and its tokens."""
    url = data.url and without_secrets(data.url)
    files = [json.dumps([source.path, url, source.field]) for source in data.sources().values()]
    return list(zip(files, record["fingerprint"].split(" ")))


def _rows_by_source(data: DataConfig, rows: int) -> list[int]:
    """Returns each source's next row, after `rows` rows of the run's batches."""
    if not data.mixture:
        return [data.window_offset + rows]
    taken = rows_taken([source.weight for source in data.mixture], data.window_offset + rows)
    return [source.window_offset + count for source, count in zip(data.mixture, taken)]


def continue_data(
    parent: RunFiles, child: Config, record: dict[str, Any], step: int, skipped: int
) -> tuple[Config, dict[str, Any]]:
    """Returns `child` and its `record`, set to go on after the parent's first `step` batches and `skipped` more."""
    old, new = parent.config.data, child.data
    old_marks, new_marks = _marks(old, parent.record), _marks(new, record)
    done = (step + skipped) * parent.config.train.batch_size
    reached = {hide_secrets(mark): row for mark, row in parent.record.get(_REACHED, {}).items()}
    for marks, row in zip(old_marks, _rows_by_source(old, done)):
        reached |= dict.fromkeys(marks, row)
    record = record | {_REACHED: reached}
    offsets = [reached.get(files, reached.get(tokens, 0)) for files, tokens in new_marks]
    start = -step * child.train.batch_size
    if not new.mixture:
        own_change = new.window_offset - old.window_offset
        return child.override({"data.window_offset": start + offsets[0] + own_change}), record

    has_same_weights = [source.weight for source in old.mixture] == [source.weight for source in new.mixture]
    if has_same_weights and all(set(before) & set(now) for before, now in zip(old_marks, new_marks)):
        offsets = [source.window_offset for source in old.mixture]
        start += old.window_offset + done  # the mixed stream goes on. Otherwise a new one begins
    mixture = [source.model_dump() | {"window_offset": offset} for source, offset in zip(new.mixture, offsets)]
    return child.override({"data.mixture": mixture, "data.window_offset": start}), record
