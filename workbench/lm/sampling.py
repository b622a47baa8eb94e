"""Text from a language model. The built-in one reads each token once, and keeps its keys and values.

Shapes are noted as L layers, H heads, G key heads, T time, K head size, V vocabulary.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from workbench.devices import runtime
from workbench.errors import WorkbenchError
from workbench.lm import inputs
from workbench.lm.data.chat.messages import checked_messages, lacks_an_answer
from workbench.lm.language_model import LanguageModel
from workbench.lm.model import layer
from workbench.lm.model.config import ModelConfig
from workbench.lm.model.rope import rotations
from workbench.lm.model.vocabulary import embed, logits_product
from workbench.lm.record import inputs_of
from workbench.lm.state import TrainState
from workbench.lm.stopping import stop_tokens
from workbench.runs.task import Snapshot
from workbench.sharding.mesh import make_mesh

Array = jax.Array
Cache = tuple[Array, Array]  # keys and values, each [L, 1, G, T, K]
NextLogits = Callable[[list[int]], Any]


def _next_logits(config: ModelConfig, params: Any, x: Array) -> Array:
    head = params["embedding" if config.tie_embeddings else "head"].astype(config.dtype)
    return logits_product(layer.rms_norm(x, params["final_norm"], config.norm_eps), head)[0]


def _rotations(config: ModelConfig, positions: Array) -> tuple[Array, Array]:
    """Some tables depend on the row's length. This is the one that the model trained with, however much is sampled."""
    return rotations(config, positions[None], config.context)


def read_prompt(config: ModelConfig, params: Any, tokens: Array, last: Array) -> tuple[Array, Cache]:
    """Returns the logits [V] after position `last` of `tokens` [T], and a cache that is right up to there."""

    def attend_and_keep(query: Array, key: Array, value: Array, w: dict[str, Array]) -> tuple[Array, Cache]:
        return layer.attend_in_row(config, None, query, key, value, w)[0], (key.swapaxes(1, 2), value.swapaxes(1, 2))

    block = functools.partial(layer.block, config, attend_and_keep, *_rotations(config, jnp.arange(len(tokens))))
    x = embed(params["embedding"], tokens, config.dtype)
    x, cache = lax.scan(block, x, layer.by_layer(config, params["layers"]))
    return _next_logits(config, params, lax.dynamic_slice_in_dim(x, last, 1)), cache


def _attend_to_cache(
    config: ModelConfig, position: Array, query: Array, key: Array, value: Array, w: dict[str, Array]
) -> tuple[Array, Cache]:
    keys = lax.dynamic_update_slice_in_dim(w["cached_keys"], key.swapaxes(1, 2), position, axis=2)
    values = lax.dynamic_update_slice_in_dim(w["cached_values"], value.swapaxes(1, 2), position, axis=2)
    grouped = query.reshape(1, config.key_heads, -1, config.head_width)  # [1, G, H/G, K]
    scores = jnp.matmul(grouped, keys.mT, preferred_element_type=jnp.float32) / math.sqrt(config.head_width)
    distance = position - jnp.arange(keys.shape[2])
    visible = distance >= 0
    if config.sliding_window:
        visible &= ~((distance >= config.sliding_window) & w.get("is_windowed", True))
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)).astype(query.dtype)
    return (weights @ values).reshape(query.shape), (keys, values)


def read_token(config: ModelConfig, params: Any, token: Array, position: Array, cache: Cache) -> tuple[Array, Cache]:
    """Returns the logits [V] after `token` at `position`, and the cache with that token in it."""
    keys, values = cache
    cos, sin = _rotations(config, position[None])
    block = functools.partial(layer.block, config, functools.partial(_attend_to_cache, config, position), cos, sin)
    layers = layer.by_layer(config, params["layers"]) | {"cached_keys": keys, "cached_values": values}
    x, cache = lax.scan(block, embed(params["embedding"], token[None], config.dtype), layers)
    return _next_logits(config, params, x), cache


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

    read_all = compiled(read_prompt)
    read_last = compiled(read_token, donate_argnums=3)
    cache = None

    def next_logits(tokens: list[int]) -> Any:
        nonlocal cache
        if cache is None or len(tokens) > length:
            logits, cache = read_all(state.weights, *_window(tokens, length))
        else:
            logits, cache = read_last(state.weights, tokens[-1], len(tokens) - 1, cache)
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
    """Returns the conversation with the model's answer to it."""
    messages = checked_messages(conversation)
    if any(map(lacks_an_answer, messages)):
        raise WorkbenchError("An assistant's message in the prompt has no `content`.")
    run = inputs.data_of(snapshot.run)
    tokenizer, template = run.encoder, run.example_encoder.template
    (prompt,) = run.example_encoder.ids([template.render(list(map(template.adapt, messages)), prompts=True)])
    tokens = _continue_ids(snapshot, prompt, tokenizer.size, stop_tokens(run), *draws)
    return [*messages, {"role": "assistant", "content": tokenizer.decode(tokens[len(prompt) :])}]


def continue_prompt(snapshot: Snapshot, prompt: Any, count: int, temperature: float, seed: int) -> Any:
    """Returns text, ids or messages, like the prompt, from one of a run's checkpoints."""
    run = snapshot.run
    draws = count, temperature, seed
    if isinstance(prompt, list | tuple) and any(isinstance(message, dict) for message in prompt):
        return _answer(snapshot, prompt, *draws)
    stops = stop_tokens(inputs.data_of(run)) if inputs_of(run).has_answers else ()
    if not isinstance(prompt, str):
        return _continue_ids(snapshot, prompt, run.config.model.vocabulary, stops, *draws)
    tokenizer = inputs.open_tokenizer(run)
    return tokenizer.decode(_continue_ids(snapshot, tokenizer.encode(prompt), tokenizer.size, stops, *draws))
