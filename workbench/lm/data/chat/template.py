"""A tokenizer's chat template, rendered in a sandbox as `transformers` renders it."""

import contextlib
import datetime
import functools
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from workbench.disk import read_json
from workbench.errors import WorkbenchError

Messages = Sequence[dict[str, Any]]
_PROBE = "\ue000"  # a private character, which no template writes
_PROBING_ANSWER = {"role": "assistant", "content": _PROBE}
_MARKER = re.compile(r"\s*<[^<>]*>")
_END_OF_REASONING = "</think>"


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
        is_dated = any("strftime_now" in source for source in sources.values())
        self.identity = json.dumps([sources, self._special, is_dated and today], sort_keys=True)
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(raise_exception=_refuse, strftime_now=datetime.datetime.fromisoformat(today).strftime)
        try:
            self._templates = {name: sandbox.from_string(source) for name, source in sources.items()}
        except jinja2.TemplateSyntaxError as error:
            raise WorkbenchError(f"The chat template is not valid Jinja, at line {error.lineno}: {error}") from None

    def render(self, messages: Messages, tools: Any = None, prompts: bool = False) -> str:
        """If it `prompts`, the text ends with the generation prompt, after which the assistant answers."""
        template = self._templates.get("tool_use" if tools else "default", self._templates["default"])
        given = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": prompts}
        try:
            return template.render(self._special | given)
        except Exception as error:  # a template is a program, which can fail in any way
            raise WorkbenchError(f"The chat template refuses the conversation: {error}") from None

    @functools.cached_property
    def frame(self) -> tuple[str, str]:
        """What stands before an answer and after it, wherever in a conversation that is."""
        question = {"role": "user", "content": "?"}
        asked, prompted = self.render([question]), self.render([question], prompts=True)
        early = self.render([question, _PROBING_ANSWER, question])
        last = self.render([question, _PROBING_ANSWER])
        header = os.path.commonprefix([prompted, early])[len(os.path.commonprefix([asked, early])) :]
        after_early, after_last = (text.partition(_PROBE)[2] for text in (early, last))
        shared = os.path.commonprefix([after_early, after_last])
        marker = _MARKER.match(after_early)  # the last answer may end with another, which starts alike
        return header, max(shared, marker[0] if marker else "", key=len)

    def _end_of(self, sought: str, text: str, after: int) -> int:
        if not sought or (found := text.find(sought, after)) < 0:
            raise WorkbenchError("The chat template does not show where an assistant's turn begins and ends.")
        return found + len(sought)

    def _span(self, text: str, messages: Messages, tools: Any, number: int, after: int) -> tuple[int, int]:
        """Returns where in `text` the answer `number` lies, which is somewhere past `after`.

        Usually the text starts with the rendering of its first messages. But a template may write earlier turns
        otherwise than the last: Qwen3's drops their reasoning, and Mistral's moves the system prompt. Then this looks
        for the next header and end marker, or without a header for where another answer would change the text.
        """
        if number and text.startswith(prompt := self.render(messages[:number], tools, prompts=True)):
            start = len(prompt)
        elif header := self.frame[0]:
            start = self._end_of(header, text, after)
        else:
            other = self.render([*messages[:number], _PROBING_ANSWER, *messages[number + 1 :]], tools)
            start = len(os.path.commonprefix([text, other]))
        if text.startswith(answered := self.render(messages[: number + 1], tools)):
            return start, len(answered)
        return start, self._end_of(self.frame[1], text, start)

    def answers(self, messages: Messages, tools: Any = None) -> tuple[str, dict[int, tuple[int, int]]]:
        """Returns the text, and by message where each of the assistant's lies, from the generation prompt on."""
        text = self.render(messages, tools)
        spans = {}
        end = 0
        for number in (number for number, message in enumerate(messages) if message["role"] == "assistant"):
            _, end = spans[number] = self._span(text, messages, tools, number, end)
        return text, spans

    def omissions(self, messages: Messages, tools: Any = None) -> Iterator[str]:
        """Yields what the conversation has and its text lacks."""
        text = self.render(messages, tools)

        def is_left_out(number: int, **change: Any) -> bool:
            with contextlib.suppress(WorkbenchError):
                return text == self.render(
                    [*messages[:number], messages[number] | change, *messages[number + 1 :]], tools
                )
            return False

        for number, message in enumerate(messages):
            if message["content"] and is_left_out(number, content=_PROBE):
                yield f"the content of {message['role']!r} messages"
            if message.get("tool_calls") and is_left_out(number, tool_calls=[]):
                yield "tool calls"
        if messages and _END_OF_REASONING in str(messages[-1]["content"]) and _END_OF_REASONING not in text:
            yield "the reasoning in the last answer"
