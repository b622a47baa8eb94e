"""From records to marked tokens, of which only an assistant's answers or the completions are scored."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.errors import WorkbenchError
from workbench.lm.data.chat.messages import checked_messages, is_conversation, lacks_an_answer, parsed
from workbench.lm.data.chat.template import ChatTemplate
from workbench.lm.data.config import USUAL_FIELD
from workbench.lm.data.text import streaming
from workbench.lm.data.text.documents import Reader, Record, Source, has_example
from workbench.lm.data.text.encoders import Encoder, HuggingFace
from workbench.lm.token_marks import STARTS, UNSCORED

_VERSION = 1  # of how records become tokens, for the cache
_RECORDS_AT_ONCE = 1024
_RECORDS_CHECKED = 200


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    count = min(len(first), len(second))
    return int(np.argmin(np.append(first[:count] == second[:count], False)))


def _marked(tokens: np.ndarray, spans: Sequence[tuple[int, int]]) -> np.ndarray:
    """The first token has nothing before it, and is never scored."""
    marks = np.full(len(tokens), UNSCORED, np.int32)
    for start, end in spans:
        marks[start:end] = 0
    marks[:1] = STARTS | UNSCORED
    return tokens | marks


class _Conversation(NamedTuple):
    """The answers among the first `context` messages are not scored."""

    messages: list[dict[str, Any]]
    context: int
    tools: Any

    def scores(self, number: int) -> bool:
        """A `weight` of 0 is how OpenAI's fine-tuning files mark an answer that is not to be learned."""
        return number >= self.context and self.messages[number].get("weight") != 0


def _example_of(fields: Any, field: str) -> _Conversation | tuple[str, str] | None:
    """Returns a record's conversation, or its prompt and completion, or None if it has no answer."""
    if not isinstance(fields, dict) or field not in fields and not (field == USUAL_FIELD and has_example(fields)):
        raise WorkbenchError(f"Its first record is a conversation or a prompt, but this is {fields!r:.60}.")
    keys = [field] if field in fields else ["messages", "completion"]
    if not (key := next((key for key in keys if fields.get(key) not in (None, "", [])), None)):
        return None
    prompt, rest = fields.get("prompt"), fields[key]
    if key == "completion" and "prompt" in fields and not (is_conversation(prompt) and is_conversation(rest)):
        if not isinstance(prompt, str) or not isinstance(rest, str):
            raise WorkbenchError("`prompt` and `completion` must both be text, or both be lists of messages.")
        return prompt, rest
    context = checked_messages(prompt) if key != "messages" and is_conversation(prompt) else []
    rest = checked_messages(rest)
    messages = rest if rest[: len(context)] == context else context + rest
    if any(map(lacks_an_answer, messages)):
        return None
    return _Conversation(messages, len(context), parsed("list of tools", fields.get("tools") or None))


class ExampleEncoder:
    """`folder` has the tokenizer's files, if it has any. `end` ends a completion."""

    def __init__(self, tokenizer: Encoder, folder: Path | None, end: int | None, today: str):
        self.tokenizer = tokenizer
        self._folder = folder
        self._end = end
        self._today = today

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._folder, self._today)

    @property
    def identity(self) -> str:
        try:
            return f"examples {_VERSION} {self.template.identity}"
        except WorkbenchError:  # prompts and completions need no template
            return f"examples {_VERSION}"

    def ids(self, texts: list[str]) -> list[np.ndarray]:
        """Returns each text's tokens, with nothing added."""
        tokenizer = self.tokenizer
        encoded = tokenizer.encode_all(texts) if isinstance(tokenizer, HuggingFace) else map(tokenizer.encode, texts)
        return [tokens.astype(np.int32) for tokens in encoded]

    def _conversation(self, conversation: _Conversation) -> np.ndarray:
        """A token that reaches into an answer counts as the answer's."""
        text, answers = self.template.answers(conversation.messages, conversation.tools)
        edges = [edge for number, span in answers.items() if conversation.scores(number) for edge in span]
        tokens, *starts = self.ids([text, *(text[:edge] for edge in edges)])
        positions = [_common_length(start, tokens) for start in starts]
        return _marked(tokens, list(zip(positions[::2], positions[1::2])))

    def _document(self, text: str) -> np.ndarray:
        """A text that starts with the tokenizer's start token does not get a second one."""
        tokens = self.tokenizer.encode(text).astype(np.int32)
        opening = self.tokenizer.opening if isinstance(self.tokenizer, HuggingFace) else []
        return tokens[len(opening) :] if tokens[: 2 * len(opening)].tolist() == 2 * opening else tokens

    def _completed(self, prompt: str, completion: str) -> np.ndarray:
        """They are one document. Bytes and characters have no end token, so there it ends with a line break."""
        is_simple = not isinstance(self.tokenizer, HuggingFace)
        text = prompt + completion + "\n" * (is_simple and not completion.endswith("\n"))
        tokens, start = self._document(text), self._document(prompt)
        if self._end is not None and tokens[-1:].tolist() != [self._end]:
            tokens = np.append(tokens, np.int32(self._end))
        return _marked(tokens, [(_common_length(start, tokens), len(tokens))])

    def _scored_tokens(self, record: Record, field: str) -> np.ndarray | None:
        """Returns None for a record with nothing to score."""
        try:
            if (example := _example_of(record.fields, field)) is None:
                return None
            tokens = self._conversation(example) if isinstance(example, _Conversation) else self._completed(*example)
        except ValueError as error:
            raise WorkbenchError(f"{record.where} cannot be used. {error}") from None
        return None if (tokens & UNSCORED).all() else tokens

    def omissions(self, source: Source, field: str) -> list[str]:
        """Returns what the chat template leaves out of a file's first conversations."""
        found: set[str] = set()
        with contextlib.closing(Reader(source, field).records()) as records:
            for record in itertools.islice(records, _RECORDS_CHECKED):
                if isinstance(example := _example_of(record.fields, field), _Conversation):
                    found.update(self.template.omissions(example.messages, example.tools))
        return sorted(found)

    def stream(
        self, sources: Sequence[Source], field: str, start: streaming.Position
    ) -> Iterator[tuple[np.ndarray, streaming.Position]]:
        """Yields the examples after `start` in parts, each with the position that follows it."""
        edges = [0, *itertools.accumulate(source.path.stat().st_size for source in sources)]
        dropped = start.dropped
        with streaming.progress_bar("Tokenizing", edges[-1], edges[start.files]) as bar:
            for index in range(start.files, len(sources)):
                if sources[index].kind == "text":
                    raise WorkbenchError(f"{sources[index].path} is plain text among conversations. Leave it out.")
                reader = Reader(sources[index], field)
                done = start.pieces if index == start.files else 0
                records = itertools.islice(reader.records(), done, None)
                while encoded := [self._scored_tokens(r, field) for r in itertools.islice(records, _RECORDS_AT_ONCE)]:
                    kept = [tokens for tokens in encoded if tokens is not None]
                    done += len(encoded)
                    dropped += len(encoded) - len(kept)
                    yield np.concatenate([np.empty(0, np.int32), *kept]), streaming.Position(index, done, dropped)
                    bar.update(max(0, edges[index] + reader.bytes_read - bar.n))
