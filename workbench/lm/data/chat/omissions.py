"""Finds the text of a conversation that a chat template leaves out.

Each piece of text is put between two numbered marks, and the conversation is rendered again. A piece has reached the
text if both of its marks have.
"""

import collections
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from workbench.errors import WorkbenchError
from workbench.lm.data.chat.messages import REASONING, Message
from workbench.lm.data.chat.template import ChatTemplate

EARLIER_REASONING = "the reasoning of earlier turns"
_MARK = re.compile(r"~90817~(\d+)~")  # no filter changes these characters
_TAG = re.compile(r"(</?[\w:]+>)")  # templates split at tags, so those stay as they are
_STRUCTURE = ("role", "type", "id", "tool_call_id")


class _Piece(NamedTuple):
    """`what` names the piece for a person. It `is_expected` to be left out if many templates have no place for it."""

    text: str
    what: str
    is_expected: bool


class Omissions(NamedTuple):
    """What a template has left out.

    Attributes:
      lost: The kinds of text that should have been trained on.
      share: Their share of the conversation's characters.
      expected: The other kinds: earlier reasoning, and further fields of messages.
    """

    lost: list[str]
    share: float
    expected: list[str]


class _Marker:
    """Copies messages with marks around their texts, and keeps the list of `pieces`."""

    def __init__(self) -> None:
        self.pieces: list[_Piece] = []

    def _text(self, text: str, what: str, is_expected: bool) -> str:
        parts = _TAG.split(text)
        for at in range(0, len(parts), 2):
            if piece := parts[at].strip():
                number = 2 * len(self.pieces)
                self.pieces.append(_Piece(piece, what, is_expected))
                parts[at] = parts[at].replace(piece, f"~90817~{number}~{piece}~90817~{number + 1}~", 1)
        return "".join(parts)

    def value(self, value: Any, what: str, is_expected: bool = False, keys: Collection[str] | None = None) -> Any:
        """Marks all the texts in a value, or only those that lie under one of `keys`."""
        if isinstance(value, dict):
            return {
                key: self.value(item, what, is_expected, None if keys is None or key in keys else keys)
                if key not in _STRUCTURE
                else item
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.value(item, what, is_expected, keys) for item in value]
        return self._text(value, what, is_expected) if isinstance(value, str) and keys is None else value

    def message(self, message: Message, is_last_answer: bool) -> Message:
        reasoning = ("the last answer's reasoning", False) if is_last_answer else (EARLIER_REASONING, True)
        content = f"the text of {message['role']} messages"
        marked = dict(message)
        copies: dict[str, str] = {}
        for key, value in message.items():
            if key in REASONING and isinstance(value, str):
                marked[key] = copies[value] = copies.get(value) or self.value(value, *reasoning)
            elif key == "content" and isinstance(value, str) and message["role"] == "assistant":
                thought, tag, answer = value.rpartition("</")
                closing = _TAG.match(tag + answer)
                cut = len(thought) + closing.end() if closing else 0
                marked[key] = self.value(value[:cut], *reasoning) + self.value(value[cut:], content)
            elif key in ("content", "tool_calls"):
                marked[key] = self.value(value, content if key == "content" else "tool calls")
            elif key not in _STRUCTURE:
                marked[key] = self.value(value, f"the field `{key}` of messages", True)
        return marked


def find_omissions(template: ChatTemplate, messages: list[Message], tools: Any, text: str) -> Omissions:
    """Returns what `text`, which the template has made of a conversation, lacks."""
    marker = _Marker()
    last = max((number for number, message in enumerate(messages) if message["role"] == "assistant"), default=None)
    marked = [marker.message(message, number == last) for number, message in enumerate(messages)]
    marked_tools = marker.value(tools, "the list of tools", keys=("description",))
    try:
        shown = set(map(int, _MARK.findall(template.render(marked, marked_tools))))
        missing = [piece for at, piece in enumerate(marker.pieces) if not shown.issuperset((2 * at, 2 * at + 1))]
    except WorkbenchError:  # the template checks a text that now has marks
        missing = [piece for piece in marker.pieces if piece.text not in text]
    lost: collections.Counter[str] = collections.Counter()
    for piece in missing:
        lost[piece.what] += len(piece.text) * (not piece.is_expected)
    characters = sum(len(piece.text) for piece in marker.pieces)
    expected = sorted(what for what, length in lost.items() if not length)
    return Omissions(sorted(+lost), lost.total() / max(characters, 1), expected)
