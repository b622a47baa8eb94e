"""What a run directory knows of its mirror. Reading it needs neither JAX nor the network."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from workbench.disk import flush, write_atomically
from workbench.runs.directory.run_directory import RunDirectory

STATE = "mirror.json"


@dataclasses.dataclass(frozen=True)
class MirrorState:
    """The entry of one URL in `mirror.json`.

    Attributes:
      step: The newest checkpoint that is whole in the mirror.
      problem: Why the mirror is behind, or "".
      claim: The number of the last claim that this directory made, or that it was fetched under.
      tokens: That claim's token, and that of a next claim which may or may not have been made.
      serial: The number of the last upload that this directory began or knows of.
    """

    step: int | None = None
    problem: str = ""
    claim: int = 0
    tokens: Sequence[str] = ()
    serial: int = 0


def _read_entries(run: RunDirectory) -> dict[str, Any]:
    try:
        return dict(json.loads((run.path / STATE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def read_state(run: RunDirectory) -> MirrorState:
    """Returns the state of the mirror that the run's config names."""
    try:
        return MirrorState(**_read_entries(run).get(run.config.checkpoint.remote or "", {}))
    except TypeError:
        return MirrorState()


def write_state(run: RunDirectory, state: MirrorState) -> None:
    run.check_in_place()
    entries = _read_entries(run) | {run.config.checkpoint.remote: dataclasses.asdict(state)}
    write_atomically(run.path / STATE, json.dumps(entries, indent=1))
    flush(run.path / STATE)
    flush(run.path)


def mirrored_step(run: RunDirectory) -> int | None:
    """Returns the newest step that is whole in the mirror, or None."""
    return read_state(run).step


def describe_mirror(run: RunDirectory) -> str:
    """Returns a sentence or two about the mirror, or "" for a run that has none."""
    url = run.config.checkpoint.remote
    if not url:
        return ""
    state = read_state(run)
    newest = max(run.store.steps(), default=None)
    reached = "Nothing is mirrored yet" if state.step is None else f"Step {state.step} is mirrored"
    is_behind = newest is not None and state.step is not None and newest > state.step
    behind = f", and step {newest} is not yet" if is_behind else ""
    return f"{reached} at {url}{behind}. {state.problem}".strip()
