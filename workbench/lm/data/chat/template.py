"""A tokenizer's chat template, rendered in a sandbox as `transformers` renders it, and where its answers lie.

Templates differ in how they take tool calls and in what they write around an answer. Nothing here knows any one of
them: each is asked with small conversations of its own.
"""

import contextlib
import datetime
import functools
import itertools
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
from jinja2 import nodes

from workbench.disk import read_json
from workbench.errors import WorkbenchError
from workbench.lm.data.chat.messages import CALL_AS_TEXT, REASONING, Message, parsed

MAX_STEPS = 2_000_000  # turns of loops and calls, for one conversation
_PROBE = "\ue000"  # a private character, which no template writes
_QUESTION = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": _PROBE}
_ARGUMENTS = {"probe_key": "probe_value"}
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "x", "parameters": _SCHEMA}}]
_NO_CONTENT: dict[str, Message] = {"absent": {}, "empty": {"content": ""}, "null": {"content": None}}
_MARKER = re.compile(r"\s*<[^<>]*>")


class _GenerationTag(jinja2.ext.Extension):
    """Some templates put `{% generation %}` around an answer, for `transformers`' own masks. It renders as its body."""

    tags = {"generation"}

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _settings(folder: Path, name: str) -> dict[str, Any]:
    return read_json(folder / name) if (folder / name).is_file() else {}


def _sources(folder: Path) -> dict[str, str]:
    """Returns the templates by name. Files of their own come before those in the settings."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: path.read_text("utf-8-sig") for name, path in files.items()}
    settings = _settings(folder, "chat_template.json") | _settings(folder, "tokenizer_config.json")
    given = settings.get("chat_template") or []
    return {"default": given} if isinstance(given, str) else {each["name"]: each["template"] for each in given}


def _special_tokens(folder: Path) -> dict[str, str]:
    settings = _settings(folder, "special_tokens_map.json") | _settings(folder, "tokenizer_config.json")
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}


def default_source(folder: Path) -> str | None:
    return _sources(folder).get("default")


def _shared_length(first: str, second: str) -> int:
    if first.startswith(second) or second.startswith(first):
        return min(len(first), len(second))
    return len(os.path.commonprefix([first, second]))


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which also counts a template's steps and stops it at the limit."""

    steps = 0

    def _count(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            _refuse(f"its loops and calls take more than the limit of {MAX_STEPS:,} steps.")

    def _counted(self, items: Iterable[Any]) -> list[Any]:
        self._count(len(items := list(items)))
        return items

    def call(self, *arguments: Any, **keywords: Any) -> Any:  # type: ignore[override]
        self._count(1)
        return super().call(*arguments, **keywords)

    def load(self, source: str) -> jinja2.Template:
        self.filters["counted"] = self._counted
        tree = self.parse(source)
        for loop in tree.find_all(nodes.For):
            loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno, environment=self)
        return self.from_string(tree)


class ChatTemplate:
    """The template among a tokenizer's files in `folder`. If it writes the date, that is always `today`.

    Attributes:
      identity: Text that is equal for templates that render alike.
    """

    def __init__(self, folder: Path | None, today: str):
        sources = _sources(folder) if folder else {}
        if not folder or "default" not in sources:
            raise WorkbenchError(
                "Conversations need a tokenizer with a chat template, and this run's has none. Set "
                "data.tokenizer to an instruction-tuned model, or to a folder with a chat_template.jinja beside "
                "its tokenizer.json."
            )
        self._special = _special_tokens(folder)
        self._knows_developers = "developer" in sources["default"]
        is_dated = any("strftime_now" in source for source in sources.values())
        self.identity = json.dumps([sources, self._special, is_dated and today], sort_keys=True)
        extensions: list[Any] = [_GenerationTag, jinja2.ext.loopcontrols]
        self._sandbox = sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(raise_exception=_refuse, strftime_now=datetime.datetime.fromisoformat(today).strftime)
        try:
            self._templates = {name: sandbox.load(source) for name, source in sources.items()}
        except jinja2.TemplateSyntaxError as error:
            raise WorkbenchError(f"The chat template is not valid Jinja, at line {error.lineno}: {error}") from None

    def render(self, messages: Sequence[Message], tools: Any = None, prompts: bool = False) -> str:
        """Returns a conversation's text. If it `prompts`, that ends with the generation prompt."""
        template = self._templates.get("tool_use" if tools else "default", self._templates["default"])
        given = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": prompts}
        self._sandbox.steps = 0
        try:
            return template.render(self._special | given)
        except Exception as error:  # a template is a program, which can fail in any way
            raise WorkbenchError(f"The chat template refuses the conversation: {error}") from None

    @functools.cached_property
    def _probed_calls(self) -> dict[tuple[str, bool], str]:
        """The text of a tool call, for each form that comes out right: its content, and whether arguments are text."""
        texts = {}
        for (name, content), as_text in itertools.product(_NO_CONTENT.items(), (False, True)):
            function = {"name": "probe", "arguments": json.dumps(_ARGUMENTS) if as_text else _ARGUMENTS}
            call = {"role": "assistant", "tool_calls": [{"id": "probe1234", "type": "function", "function": function}]}
            with contextlib.suppress(WorkbenchError):
                text = self.render([_QUESTION, call | content], _TOOLS)
                if "probe_value" in text and '\\"probe_key' not in text and "'probe_key'" not in text:
                    texts[name, as_text] = text
        return texts

    def _adapt_call(self, call: Any, content: str) -> Any:
        """Returns a call with its arguments as an object or as JSON text, whichever the template encodes once."""
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or (arguments := function.get("arguments")) is None:
            return call
        as_object, as_text = (self._probed_calls.get((content, as_text)) for as_text in (False, True))
        if isinstance(arguments, str) and (not as_text or as_object not in (None, as_text)):
            arguments = parsed("tool call's arguments", arguments or {})
        elif not isinstance(arguments, str) and as_text and not as_object:
            arguments = _to_json(arguments)
        function = function | {"arguments": arguments}
        return call | {"function": function} if "function" in call else function

    def adapt(self, message: Message) -> Message:
        """Returns a message in the form in which this template writes all of it."""
        message = dict(message)
        if reasoning := next(filter(None, map(message.get, REASONING)), None):
            message = dict.fromkeys(REASONING, reasoning) | message
        if message["role"] == "developer" and not self._knows_developers:
            message["role"] = "system"
        if (text := message.pop(CALL_AS_TEXT, None)) and not self._probed_calls:
            return message | {"content": text, "tool_calls": None}
        if not isinstance(calls := message.get("tool_calls"), list) or not calls:
            return message
        usable = [name for name, _ in self._probed_calls] or ["empty"]
        content = "empty" if message["content"] == "" and "empty" in usable else usable[0]
        if not message["content"]:
            del message["content"]
            message |= _NO_CONTENT[content]
        return message | {"tool_calls": [self._adapt_call(call, content) for call in calls]}

    @functools.cached_property
    def endings(self) -> tuple[str, str]:
        """The text that follows an answer in the middle of a conversation, and that which follows the last one."""
        early, last = self.render([_QUESTION, _ANSWER, _QUESTION]), self.render([_QUESTION, _ANSWER])
        return early.partition(_PROBE)[2], last.partition(_PROBE)[2]

    @property
    def ending_of_a_call(self) -> str:
        """The text that follows a tool call's arguments, or "" if the template has no tool calls."""
        return next(iter(self._probed_calls.values()), "").rpartition("probe_value")[2]

    @functools.cached_property
    def _frame(self) -> tuple[str, str, str]:
        """What stands before an answer and after it, wherever in a conversation that is, and the generation prompt."""
        asked, prompted = self.render([_QUESTION]), self.render([_QUESTION], prompts=True)
        early = self.render([_QUESTION, _ANSWER, _QUESTION])
        header = early[_shared_length(asked, early) : _shared_length(prompted, early)]
        if early.partition(_PROBE)[0].endswith(prompt := prompted[_shared_length(asked, prompted) :]):
            header = prompt
        after_early, after_last = self.endings
        shared = after_early[: _shared_length(after_early, after_last)]
        marker = _MARKER.match(after_early)  # the last answer may end with another, which starts alike
        return header, max(shared, marker[0] if marker else "", key=len), prompt

    def _find(self, sought: str, text: str, after: int) -> int:
        if not sought or (found := text.find(sought, after)) < 0:
            raise WorkbenchError("The chat template does not show where an assistant's turn begins and ends.")
        return found

    def _search(self, text: str, after: int, window: list[Message], tools: Any, answered: str) -> tuple[int, str]:
        """Returns where the next answer begins in `text`, by its header or else by its own text, and that text."""
        header, _, prompt = self._frame
        changed = _shared_length(answered, self.render([*window, _ANSWER], tools))
        asked = _shared_length(answered, self.render(window, tools)) if window else 0
        if header and (own := answered.rfind(header, max(0, asked - len(header) + 1), changed + 1)) >= 0:
            start = self._find(header, text, after)
            length = len(prompt if text.startswith(prompt, start) else header)  # it may go on, as with <think>
            return start + length, answered[own + length :]
        body = answered[changed:]
        ending = os.path.commonprefix(self.endings)
        sought = body.removesuffix(self.endings[1]) + ending if body.endswith(self.endings[1]) else body
        return self._find(sought, text, after), body

    def answers(self, messages: list[Message], tools: Any = None) -> tuple[str, dict[int, tuple[int, int]]]:
        """Returns the text, and by message where each of the assistant's lies, from the generation prompt on.

        Each answer is rendered behind a window of the opening messages and the turn before it, so the time is linear.
        Usually the text goes on as the window's does. But a template may write earlier turns otherwise than the last:
        Qwen3's drops their reasoning, and Mistral's moves the tools. Then the answer is searched for.
        """
        text = self.render(messages, tools)
        numbers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        spans: dict[int, tuple[int, int]] = {}
        opening = ""  # the first answer's prompt
        start = end = 0
        for previous, number in zip([*numbers[:1], *numbers], numbers):
            window = messages[: numbers[0]] + messages[previous:number]
            prompt = self.render(window, tools, prompts=True) if window else _PROBE
            answered = self.render([*window, messages[number]], tools)
            if prompt.startswith(opening) and text.startswith(prompt[len(opening) :], start):
                start += len(prompt) - len(opening)
                body = answered[len(prompt) :] if answered.startswith(prompt) else _PROBE
            else:
                start, body = self._search(text, end, window, tools, answered)
            if number == len(messages) - 1:
                end = len(text)
            elif text.startswith(body, start):
                end = start + len(body)
            else:
                end = self._find(self._frame[1], text, start) + len(self._frame[1])
            spans[number] = start, end
            opening = opening or prompt
        return text, spans
