"""Messages as data sets hold them, in the one form that chat templates take."""

import json
import re
from typing import Any

from workbench.errors import WorkbenchError

_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def is_conversation(value: Any) -> bool:
    """A table's cell may hold the list as text."""
    return isinstance(value, list) or isinstance(value, str) and bool(_MESSAGES_AS_TEXT.match(value))


def parsed(name: str, value: Any) -> Any:
    """Returns the value of the field `name`, which may be written as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise WorkbenchError(f"Its {name} {value!r:.40} is not JSON: {error}. Write it with json.dumps.") from None


def _text_of(content: Any) -> Any:
    """Most templates would render a list of parts as Python's repr of it, or as nothing."""
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            raise WorkbenchError(f"Only text can be trained on, but a message holds {part!r:.60}.")
    return "".join(part["text"] for part in content)


def _checked_message(given: Any) -> dict[str, Any]:
    is_object = isinstance(given, dict)
    renamed = _SHAREGPT_KEYS if is_object and "role" not in given else {}
    message = {renamed.get(key, key): value for key, value in given.items() if value is not None} if is_object else {}
    if not message.get("role"):
        raise WorkbenchError(f"A conversation is a list of objects with `role` and `content`, not of {given!r:.60}.")
    role = _ROLES.get(str(message["role"]).strip().lower(), message["role"])
    if "content" not in message and role != "assistant":
        raise WorkbenchError(f"The message {given!r:.60} has no `content`.")
    return message | {"role": role, "content": _text_of(message.get("content"))}


def checked_messages(given: Any) -> list[dict[str, Any]]:
    """Returns messages with the usual roles, and with text as their content. An assistant's content may be None."""
    if not isinstance(given := parsed("conversation", given), list | tuple):
        raise WorkbenchError(f"A conversation is a list of objects with `role` and `content`, not {given!r:.60}.")
    return [_checked_message(message) for message in given]


def lacks_an_answer(message: dict[str, Any]) -> bool:
    return message["content"] is None and not message.get("tool_calls")
