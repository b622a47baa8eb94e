"""Brings OpenAI's, ShareGPT's and Alpaca's records into the one form that chat templates take."""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from workbench.errors import WorkbenchError
from workbench.lm.data.config import USUAL_FIELD

Message = dict[str, Any]

MAX_DEPTH = 100
MAX_MESSAGES = 10_000
TOO_DEEP = f"It is nested more deeply than the limit of {MAX_DEPTH} levels."
NOT_UNICODE = r"Its text has half of a surrogate pair, such as \ud83d, as when an emoji is cut in two. Remove that."
REASONING = ("reasoning_content", "reasoning", "thinking")
CALL_AS_TEXT = "call as text"  # what ShareGPT's `function_call` turn said, for a template that has no tool calls

_ANSWERS = ("messages", "conversations", "completion", "output")
_ALPACA = ("instruction", "input", "output", "history")
FIELDS = {*_ANSWERS, *_ALPACA, "prompt", "system", "tools", "functions"}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "function_call")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES |= {"observation": "tool", "function": "tool"}
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


class Conversation(NamedTuple):
    """Messages with the usual roles and keys. The answers among the first `context` are not scored.

    Attributes:
      is_instruction: Whether it was Alpaca's, which needs no chat template.
    """

    messages: list[Message]
    tools: Any = None
    context: int = 0
    is_instruction: bool = False

    def scores(self, number: int) -> bool:
        """Returns whether an answer is learned. OpenAI's files give one that is not a `weight` of 0."""
        return number >= self.context and self.messages[number].get("weight") != 0

    @property
    def unknown_roles(self) -> list[str]:
        return sorted({str(message["role"]) for message in self.messages} - _ROLES.keys())


class Completion(NamedTuple):
    prompt: str
    completion: str


def has_example(names: Collection[str]) -> bool:
    """Returns whether a record with these fields is an example for fine-tuning."""
    forms = [{"messages"}, {"conversations"}, {"prompt", "completion"}, {"instruction", "output"}]
    return any(form.issubset(names) for form in forms)


def is_conversation(value: Any) -> bool:
    """Returns whether a value is a list of messages, which a table's cell may hold as text."""
    return isinstance(value, list) or isinstance(value, str) and bool(_MESSAGES_AS_TEXT.match(value))


def is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def parsed(name: str, value: Any) -> Any:
    """Returns the value of the field `name`, which may be written as JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except RecursionError:
        raise WorkbenchError(TOO_DEEP) from None
    except ValueError as error:
        raise WorkbenchError(f"Its {name} {value!r:.40} is not JSON: {error}. Write it with json.dumps.") from None
    level = [value]
    for _ in range(MAX_DEPTH):
        holders = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)]
        if not (level := [item for holder in holders for item in holder]):
            return value
    raise WorkbenchError(TOO_DEEP)


def _text_of(content: Any) -> Any:
    """Joins a list of parts, which most templates would render as Python's repr of it, or as nothing."""
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            raise WorkbenchError(f"Only text can be trained on, but a message holds {part!r:.60}.")
    return "".join(part["text"] for part in content)


def _as_functions(given: Any) -> list[Any]:
    """Returns tools or their calls in OpenAI's present form, which wraps each one."""
    each = given if isinstance(given, list) else [given]
    return [one if "function" in one else {"type": "function", "function": one} for one in each]


def _call_turn(message: Message) -> Message:
    """Returns ShareGPT's `function_call` turn as the assistant's. One that is not JSON stays text."""
    text = message["content"]
    try:
        calls = _as_functions(parsed("call", text))
        if all("name" in call["function"] for call in calls):
            return message | {"role": "assistant", "content": None, "tool_calls": calls, CALL_AS_TEXT: text}
    except (WorkbenchError, TypeError):
        pass
    return message | {"role": "assistant"}


def _checked_message(given: Any) -> Message:
    is_object = isinstance(given, dict)
    renamed = _SHAREGPT_KEYS if is_object and "role" not in given else {}
    message = {renamed.get(key, key): value for key, value in given.items() if value is not None} if is_object else {}
    if not message.get("role"):
        raise WorkbenchError(f"A conversation is a list of objects with `role` and `content`, not of {given!r:.60}.")
    role = _ROLES.get(str(message["role"]).strip().lower(), message["role"])
    if "content" not in message and role != "assistant":
        raise WorkbenchError(f"The message {given!r:.60} has no `content`.")
    message |= {"role": role, "content": _text_of(message.get("content"))}
    if call := message.pop("function_call", None):
        message["tool_calls"] = _as_functions(parsed("function_call", call))
    if calls := message.get("tool_calls"):
        message["tool_calls"] = parsed("tool_calls", calls)
    return _call_turn(message) if role == "function_call" else message


def checked_messages(given: Any) -> list[Message]:
    """Returns messages with the usual roles, and with text as their content. An assistant's content may be None."""
    if not isinstance(given := parsed("conversation", given), list | tuple):
        raise WorkbenchError(f"A conversation is a list of objects with `role` and `content`, not {given!r:.60}.")
    if len(given) > MAX_MESSAGES:
        raise WorkbenchError(f"It has {len(given):,} messages, and the limit is {MAX_MESSAGES:,}.")
    return [_checked_message(message) for message in given]


def lacks_an_answer(message: Message) -> bool:
    return message["content"] is None and not message.get("tool_calls")


def _as_text(value: Any) -> str:
    """Returns a list or an object as JSON, in which it was written, and not as Python's repr."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _alpaca_turns(fields: dict[str, Any]) -> list[Message]:
    asked = [fields[key] for key in ("instruction", "input") if fields.get(key) not in (None, "")]
    question = "\n".join(map(_as_text, asked))
    pairs = [*parsed("history", fields.get("history") or []), [question, _as_text(fields["output"])]]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise WorkbenchError("Alpaca's `history` is a list of pairs of a question and its answer.")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(("user", "assistant"), pair)]


def read_example(fields: Any, field: str) -> tuple[Conversation | Completion | None, set[str]]:
    """Returns a record's example, or None if it has no answer, and the names of the fields that went into it."""
    if not isinstance(fields, dict) or field not in fields and not (field == USUAL_FIELD and has_example(fields)):
        raise WorkbenchError(f"The first record is a conversation or a prompt, but this is {fields!r:.60}.")
    keys = [field, *_ANSWERS] if field == USUAL_FIELD else [field]
    if not (key := next((key for key in keys if fields.get(key) not in (None, "", [])), None)):
        return None, set(fields)
    prompt, rest = fields.get("prompt"), fields[key]
    if key == "completion" and "prompt" in fields and not (is_conversation(prompt) and is_conversation(rest)):
        if not isinstance(prompt, str) or not isinstance(rest, str):
            raise WorkbenchError("`prompt` and `completion` must both be text, or both be lists of messages.")
        return Completion(prompt, rest), {"prompt", key}
    is_instruction = key == "output" and key != field
    context = checked_messages(prompt) if key != "messages" and is_conversation(prompt) else []
    rest = checked_messages(_alpaca_turns(fields) if is_instruction else rest)
    messages = rest if rest[: len(context)] == context else context + rest
    used = {key, "tools", *_ALPACA * is_instruction, *["prompt"] * bool(context)}
    if not messages or any(map(lacks_an_answer, messages)):
        return None, set(fields)
    system = []
    if messages[0]["role"] != "system" or fields.get("system") == messages[0]["content"]:
        used.add("system")
    if messages[0]["role"] != "system" and fields.get("system"):
        system = checked_messages([{"role": "system", "content": fields["system"]}])
    tools_key = "tools" if fields.get("tools") else "functions"
    tools = parsed("list of tools", fields.get(tools_key) or None) or None
    if tools and (key == "conversations" or tools_key == "functions"):
        tools = _as_functions(tools)
    return Conversation(system + messages, tools, len(system + context), is_instruction), used | {tools_key}
