"""Turns records into marked tokens, of which only an assistant's answers or the completions are scored."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from workbench.errors import WorkbenchError
from workbench.lm.data.chat.messages import NOT_UNICODE, Completion, Conversation, is_unicode, read_example
from workbench.lm.data.chat.omissions import find_omissions
from workbench.lm.data.chat.template import ChatTemplate, default_source
from workbench.lm.data.corpus import FRAGMENT, Remark, note_unread
from workbench.lm.data.text import streaming
from workbench.lm.data.text.documents import Reader, Record
from workbench.lm.data.text.encoders import Encoder, HuggingFace
from workbench.lm.record import DataFile
from workbench.lm.token_marks import STARTS, UNSCORED

_RECORDS_AT_ONCE = 1024
_NO_TOKENS = np.empty(0, np.int32)
_NO_ANSWER = Remark(dropped="It has no answer to score.")
_OTHER_TEMPLATE = "Set data.tokenizer to one whose chat template writes that, or take it out of the records."

Encoded = tuple[np.ndarray, Remark, float]  # a record's tokens, and the share of its text that its remark says is lost


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    count = min(len(first), len(second))
    return int(np.argmin(np.append(first[:count] == second[:count], False)))


def _marked(tokens: np.ndarray, spans: Sequence[tuple[int, int]]) -> np.ndarray:
    """Returns an example in which only `spans` are scored. Its first token has nothing before it, and never is."""
    marks = np.full(len(tokens), UNSCORED, np.int32)
    for start, end in spans:
        marks[start:end] = 0
    marks[:1] = STARTS | UNSCORED
    return tokens | marks


class ExampleEncoder:
    """Encodes examples with a tokenizer, whose files are in `folder` if it has any. `end` ends a completion."""

    def __init__(self, tokenizer: Encoder, folder: Path | None, end: int | None, today: str):
        self.tokenizer = tokenizer
        self.has_template = bool(folder and default_source(folder))
        self._folder = folder
        self._end = end
        self._today = today

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._folder, self._today)

    @property
    def identity(self) -> str:
        return f"examples {self.template.identity if self.has_template else ''}"

    def ids(self, texts: list[str]) -> list[np.ndarray]:
        """Returns each text's tokens, with nothing added."""
        if not all(map(is_unicode, texts)):
            raise WorkbenchError(NOT_UNICODE)
        return [tokens.astype(np.int32) for tokens in self.tokenizer.encode_all(texts)]

    @functools.cached_property
    def markers(self) -> dict[int, str]:
        """The tokens that end an answer under the template, with their texts. There are none if the last has none."""
        tokenizer = self.tokenizer
        if not isinstance(tokenizer, HuggingFace) or not self.has_template:
            return {}
        endings = [ending.strip() for ending in (*self.template.endings, self.template.ending_of_a_call)]
        tokens = [ids.tolist() for ids in self.ids(endings)]
        early, last, call = (
            [token for token in ids if token in tokenizer.added] or ids * (len(ids) == 1) for ids in tokens
        )
        found = last[:1] + early[:1] if last else []
        if found and not set(found) & set(call):
            found += call[-1:]
        return {token: tokenizer.spell([token]) for token in found}

    def _token_spans(
        self, text: str, tokens: np.ndarray, spans: Sequence[tuple[int, int]]
    ) -> Iterator[tuple[int, int]]:
        """Yields the spans in tokens. A token that reaches into an answer counts as the answer's.

        Each edge is found by encoding the text before it. No token spans a marker, so that text begins at the last one.
        """
        character = token = 0
        for start, end in spans:
            marker = max([start, *(text.rfind(each, start, end) for each in self.markers.values())])
            prefixes = self.ids([text[character:edge] for edge in (start, end, marker)])
            first, last, marker_token = (token + _common_length(prefix, tokens[token:]) for prefix in prefixes)
            yield first, last
            if marker > start and marker_token < last and tokens[marker_token] in self.markers:
                character, token = marker, marker_token

    def _conversation(self, conversation: Conversation) -> Encoded:
        messages = list(map(self.template.adapt, conversation.messages))
        text, answers = self.template.answers(messages, conversation.tools)
        (tokens,) = self.ids([text])
        spans = zip(answers, self._token_spans(text, tokens, list(answers.values())))
        tokens = _marked(tokens, [span for number, span in spans if conversation.scores(number)])
        omitted = find_omissions(self.template, messages, conversation.tools, text)
        notes = tuple(f"The chat template leaves out {what}." for what in omitted.expected)
        lost = f"The chat template leaves out {' and '.join(omitted.lost)}." if omitted.lost else ""
        return tokens, Remark(lost=lost, advice=_OTHER_TEMPLATE, notes=notes, is_templated=True), omitted.share

    def _document(self, text: str) -> np.ndarray:
        """Returns a text's tokens behind the tokenizer's start token, unless the text has that already."""
        (tokens,) = self.ids([text])
        opening = self.tokenizer.opening
        return tokens if tokens[: len(opening)].tolist() == opening else np.r_[opening, tokens].astype(np.int32)

    def _completion(self, prompt: str, completion: str) -> Encoded:
        """Encodes both as one document. Bytes have no end token, so there it ends with a line break."""
        is_simple = not isinstance(self.tokenizer, HuggingFace)
        text = prompt + completion + "\n" * (is_simple and not completion.endswith("\n"))
        tokens, start = self._document(text), self._document(prompt)
        if self._end is not None and tokens[-1:].tolist() != [self._end]:
            tokens = np.append(tokens, np.int32(self._end))
        return _marked(tokens, [(_common_length(start, tokens), len(tokens))]), Remark(), 0.0

    def _encode(self, record: Record, field: str) -> Encoded:
        try:
            example, used = read_example(record.fields, field)
            if example is None:
                return _NO_TOKENS, FRAGMENT if record.is_fragment else _NO_ANSWER, 0.0
            if isinstance(example, Conversation) and example.is_instruction and not self.has_template:
                *asked, answer = (message["content"] for message in example.messages)
                example, used = Completion("".join(f"{text}\n" for text in asked), answer), used - {"tools"}
            encoded = self._completion(*example) if isinstance(example, Completion) else self._conversation(example)
        except (ValueError, TypeError) as error:
            raise WorkbenchError(f"{record.where} cannot be used. {error}") from None
        tokens, remark, lost = encoded
        if not (tokens & UNSCORED).all():
            unread = note_unread(tuple(name for name in record.fields if name not in used))
            return tokens, remark._replace(notes=remark.notes + unread), lost
        if isinstance(example, Conversation) and (roles := example.unknown_roles):
            reason = f"It has no answer to score, since the role {roles[0]!r:.40} is not known as the assistant's."
            return _NO_TOKENS, Remark(dropped=reason, advice="Call that role `assistant`."), 0.0
        return _NO_TOKENS, _NO_ANSWER, 0.0

    def stream(self, files: Sequence[DataFile], field: str, start: streaming.Position) -> Iterator[streaming.Part]:
        """Yields the examples after `start` in parts."""
        for index, reader, done, show_progress in streaming.readers(files, field, "Tokenizing", start):
            if files[index].kind == "text" and files[index].size:
                raise WorkbenchError(f"{files[index].path} is plain text among conversations. Leave it out.")
            records = itertools.islice(_records(files[index], reader), done, None)
            while encoded := [self._encode(record, field) for record in itertools.islice(records, _RECORDS_AT_ONCE)]:
                tokens, remarks, lost = zip(*encoded)
                done += len(encoded)
                starts = np.cumsum([0, *map(len, tokens[:-1])])
                end = streaming.Position(index, done)
                yield streaming.Part(np.concatenate(tokens), starts, [index] * len(tokens), remarks, lost, end)
                show_progress()


def _records(file: DataFile, reader: Reader) -> Iterator[Record]:
    return reader.records() if file.has_fields else iter(())
