"""What can be done with a run's checkpoints without training: restore and sample."""

import contextlib
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from workbench.devices import runtime
from workbench.errors import WorkbenchError
from workbench.language import pinned_data, sampling
from workbench.language.build import build_program
from workbench.language.language_program import LanguageProgram
from workbench.runs.directory.recovery import load_state, read_snapshot
from workbench.runs.directory.run_directory import RunDirectory
from workbench.runs.local_mesh import local_mesh
from workbench.runs.placement import Placement, resolve_placement, whole_number
from workbench.sharding.mesh import make_mesh
from workbench.training.program import Program, show_constants

MAX_SAMPLED_TOKENS = 1_000_000


def _load(run: RunDirectory, program: Program, step: int | None) -> Any:
    return read_snapshot(run, step, lambda chosen: load_state(run, program, chosen))


def _last_placement(run: RunDirectory) -> Placement:
    return resolve_placement(run.config, run.status(), None, None)


def restore(run: RunDirectory, step: int | None, placement: Placement) -> Any:
    mesh = local_mesh(run.config, placement)
    with jax.set_mesh(None):
        state = _load(run, build_program(run.config, mesh), step)
        on_callers_mesh = jax.tree.map(lambda x: NamedSharding(mesh, x.sharding.spec), state)
        return show_constants(jax.device_put(state, on_callers_mesh))


def _sampling_mesh(run: RunDirectory) -> Mesh:
    """Virtual devices share one memory, so sharding a single sequence over them would only be slower."""
    mesh = local_mesh(run.config, _last_placement(run))
    return make_mesh("data=1") if runtime.target_of(mesh).platform == "cpu" else mesh


def _checked_ids(prompt: Any, known: int) -> list[int]:
    with contextlib.suppress(TypeError):
        ids = [operator.index(token) for token in prompt]
        if ids and 0 <= min(ids) <= max(ids) < known:
            return ids
    raise WorkbenchError(f"Give a prompt of one or more of the run's {known} tokens, as text or as a list of ids.")


def sample(
    run: RunDirectory, prompt: str | Sequence[int], count: int, temperature: float, seed: int, step: int | None
) -> Any:
    if run.config.train.task:
        raise WorkbenchError("Only a language model can be sampled. Use run.restore() for the state of a task.")
    count = whole_number("tokens", count, 0) or 0
    seed = whole_number("seed", seed, 0) or 0
    if count > MAX_SAMPLED_TOKENS:
        raise WorkbenchError(f"tokens may be at most {MAX_SAMPLED_TOKENS:,}, not {count:,}.")
    if not isinstance(temperature, numbers.Real) or not 0 <= temperature < math.inf:
        raise WorkbenchError(f"temperature must be a finite number of 0 or more, not {temperature!r}.")
    tokenizer = pinned_data.open_tokenizer(run) if isinstance(prompt, str) else None
    known = min(run.config.model.vocabulary, tokenizer.size if tokenizer else run.config.model.vocabulary)
    tokens = _checked_ids(tokenizer.encode(str(prompt)) if tokenizer else prompt, known)
    with jax.set_mesh(None):
        program = build_program(run.config, _sampling_mesh(run))
        assert isinstance(program, LanguageProgram)
        tokens = sampling.sample(program.model, _load(run, program, step), tokens, count, temperature, seed, known)
    return tokenizer.decode(tokens) if tokenizer else tokens
