"""Text from a language model."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from workbench.language.language_model import LanguageModel
from workbench.language.state import TrainState
from workbench.model import decoding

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
