"""Text from a language model."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from workbench.devices import runtime
from workbench.errors import WorkbenchError
from workbench.language import pinned_data
from workbench.language.language_model import LanguageModel
from workbench.language.language_program import LanguageProgram
from workbench.language.state import TrainState
from workbench.model import decoding
from workbench.sharding.mesh import make_mesh
from workbench.training.kind import RunFiles, Snapshot

NextLogits = Callable[[list[int]], Any]


def _window(tokens: list[int], length: int) -> tuple[np.ndarray, int]:
    """Returns the last `length` tokens, padded at the end, and the position of the last real one."""
    recent = tokens[-length:]
    return np.pad(np.array(recent, np.int32), (0, length - len(recent))), len(recent) - 1


def rereading(model: LanguageModel, state: TrainState, length: int) -> NextLogits:
    """Any model can read the whole window again for each token."""

    def next_logits(tokens: list[int]) -> Any:
        window, last = _window(tokens, length)
        return np.asarray(model.logits(state, window[None]))[0, last]

    return next_logits


def caching(model: LanguageModel, state: TrainState, length: int) -> NextLogits:
    """The built-in model reads each token once. A window that slides changes every key, so then it is read again."""

    def compiled(read: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        def on_mesh(*arguments: Any) -> Any:
            with model.under_rules():
                return read(model.config.model, *arguments)

        return jax.jit(on_mesh, out_shardings=(model.replicated, None), **options)

    read_prompt = compiled(decoding.read_prompt)
    read_token = compiled(decoding.read_token, donate_argnums=3)
    cache = None

    def next_logits(tokens: list[int]) -> Any:
        nonlocal cache
        if cache is None or len(tokens) > length:
            logits, cache = read_prompt(state.params, *_window(tokens, length))
        else:
            logits, cache = read_token(state.params, tokens[-1], len(tokens) - 1, cache)
        return logits

    return next_logits


def draw(
    next_logits: NextLogits, prompt: Sequence[int], count: int, temperature: float, seed: int, known: int
) -> list[int]:
    """Returns `prompt` and `count` more tokens, drawn from the first `known` ids."""
    tokens = list(prompt)
    rng = np.random.default_rng(seed)
    for _ in range(count):
        logits = np.asarray(next_logits(tokens))[:known]
        tokens.append(int(np.argmax(logits + temperature * rng.gumbel(size=len(logits)))))
    return tokens


def sample(
    model: LanguageModel,
    state: TrainState,
    prompt: Sequence[int],
    count: int,
    temperature: float,
    seed: int,
    known: int,
) -> list[int]:
    """`draw`, from a model that sees the last `model.context` tokens."""
    reading = rereading if model.config.model.factory else caching
    length = min(model.config.model.context, len(prompt) + count)
    return draw(reading(model, state, length), prompt, count, temperature, seed, known)


def _checked_ids(prompt: Any, known: int) -> list[int]:
    with contextlib.suppress(TypeError):
        ids = [operator.index(token) for token in prompt]
        if ids and 0 <= min(ids) <= max(ids) < known:
            return ids
    raise WorkbenchError(f"Give a prompt of one or more of the run's {known} tokens, as text or as a list of ids.")


def continue_prompt(run: RunFiles, snapshot: Snapshot, prompt: Any, count: int, temperature: float, seed: int) -> Any:
    """Returns text or ids, like the prompt, from one of a run's checkpoints."""
    tokenizer = pinned_data.open_tokenizer(run) if isinstance(prompt, str) else None
    vocabulary = run.config.model.vocabulary
    known = min(vocabulary, tokenizer.size) if tokenizer else vocabulary
    tokens = _checked_ids(tokenizer.encode(prompt) if tokenizer else prompt, known)
    mesh = snapshot.last_mesh()
    if runtime.target_of(mesh).platform == "cpu":  # virtual devices share one memory, so sharding would only be slower
        mesh = make_mesh("data=1")
    program = LanguageProgram(run.config, mesh)
    tokens = sample(program.model, snapshot.load(program), tokens, count, temperature, seed, known)
    return tokenizer.decode(tokens) if tokenizer else tokens
