"""Text from a language model."""

import contextlib
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import numpy as np

from workbench.devices import runtime
from workbench.errors import WorkbenchError
from workbench.lm import inputs
from workbench.lm.data.chat.messages import checked_messages, lacks_an_answer
from workbench.lm.language_model import LanguageModel
from workbench.lm.model import decoding
from workbench.lm.record import inputs_of
from workbench.lm.sources import example_encoder
from workbench.lm.state import TrainState
from workbench.runs.task import Snapshot
from workbench.sharding.mesh import make_mesh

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
            logits, cache = read_prompt(state.weights, *_window(tokens, length))
        else:
            logits, cache = read_token(state.weights, tokens[-1], len(tokens) - 1, cache)
        return logits

    return next_logits


def draw(
    next_logits: NextLogits,
    prompt: Sequence[int],
    count: int,
    temperature: float,
    seed: int,
    known: int,
    stops: Container[int] = (),
) -> list[int]:
    """Returns `prompt` and `count` more tokens, drawn from the first `known` ids. It ends before any of the `stops`."""
    tokens = list(prompt)
    rng = np.random.default_rng(seed)
    for _ in range(count):
        logits = np.asarray(next_logits(tokens))[:known]
        if (token := int(np.argmax(logits + temperature * rng.gumbel(size=len(logits))))) in stops:
            break
        tokens.append(token)
    return tokens


def sample(
    model: LanguageModel,
    state: TrainState,
    prompt: Sequence[int],
    count: int,
    temperature: float,
    seed: int,
    known: int,
    stops: Container[int] = (),
) -> list[int]:
    """`draw`, from a model that sees the last `model.context` tokens."""
    reading = rereading if model.config.model.factory else caching
    length = min(model.config.model.context, len(prompt) + count)
    return draw(reading(model, state, length), prompt, count, temperature, seed, known, stops)


def _checked_ids(prompt: Any, known: int) -> list[int]:
    with contextlib.suppress(TypeError):
        ids = [operator.index(token) for token in prompt]
        if ids and 0 <= min(ids) <= max(ids) < known:
            return ids
    raise WorkbenchError(
        f"Give a prompt of one or more of the run's {known} tokens, as text, as a list of ids or as a list of messages."
    )


def _continue_ids(snapshot: Snapshot, ids: Any, known: int, stops: Container[int], *draws: Any) -> list[int]:
    """`draws` are the count, the temperature and the seed."""
    count, temperature, seed = draws
    known = min(snapshot.run.config.model.vocabulary, known)
    tokens = _checked_ids(ids, known)
    mesh = snapshot.last_mesh()
    if runtime.target_of(mesh).platform == "cpu":  # virtual devices share one memory, so sharding would only be slower
        mesh = make_mesh("data=1")
    task, state = snapshot.restore(mesh)
    return sample(task.model, state, tokens, count, temperature, seed, known, stops)


def _answer(snapshot: Snapshot, conversation: Any, *draws: Any) -> list[dict[str, Any]]:
    """The answer ends at the template's end marker, or at the tokenizer's end token."""
    messages = checked_messages(conversation)
    if any(map(lacks_an_answer, messages)):
        raise WorkbenchError("An assistant's message in the prompt has no `content`.")
    run = snapshot.run
    encoder = example_encoder(run.path, run.config, inputs_of(run))
    tokenizer = encoder.tokenizer
    prompt, marker = encoder.ids([encoder.template.render(messages, prompts=True), encoder.template.frame[1].strip()])
    stops = marker.tolist() if len(marker) == 1 else []
    stops.append(inputs_of(run).end_token)
    tokens = _continue_ids(snapshot, prompt, tokenizer.size, stops, *draws)
    return [*messages, {"role": "assistant", "content": tokenizer.decode(tokens[len(prompt) :])}]


def continue_prompt(snapshot: Snapshot, prompt: Any, count: int, temperature: float, seed: int) -> Any:
    """Returns text, ids or messages, like the prompt, from one of a run's checkpoints."""
    run = snapshot.run
    draws = count, temperature, seed
    if isinstance(prompt, list | tuple) and any(isinstance(message, dict) for message in prompt):
        return _answer(snapshot, prompt, *draws)
    if not isinstance(prompt, str):
        return _continue_ids(snapshot, prompt, run.config.model.vocabulary, (), *draws)
    tokenizer = inputs.open_tokenizer(run)
    return tokenizer.decode(_continue_ids(snapshot, tokenizer.encode(prompt), tokenizer.size, (), *draws))
