"""Conversations, and chat templates in the shapes of those that people use."""

import json
import random

from corpus_files import BOS, write, write_tokenizer

import workbench as wb

# A start token, a dated system turn that is always there, trimmed contents, and an end marker with nothing after it.
LIKE_LLAMA3 = """{{- bos_token }}
{%- set has_system = messages[0].role == 'system' %}
{{- '[system]\\n\\nYear: ' + strftime_now('%Y') + ' ' + (messages[0].content if has_system else '') + '<stop>' }}
{%- for message in (messages[1:] if has_system else messages) %}
    {{- '[' + message.role + ']\\n\\n' + message.content | trim + '<stop>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '[assistant]\\n\\n' }}{% endif %}"""

# Only answers after the last question keep their reasoning, so a conversation does not start with its own beginning.
LIKE_QWEN3 = """{%- set found = namespace(question=0) %}
{%- for message in messages if true %}
    {%- if message.role == 'user' %}{% set found.question = loop.index %}{% endif %}
{%- endfor %}
{%- for message in messages %}
    {%- set answer = message.content.split('</think>')[-1] %}
    {{- '<go>' + message.role + '\\n' }}
    {%- if message.role == 'assistant' and loop.index > found.question %}
        {{- '<think>' + message.get('reasoning_content', '') + '</think>' }}
    {%- endif %}
    {{- answer + '<stop>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<go>assistant\\n' }}{% endif %}"""

# No generation prompt, and the tools stand before the last question.
LIKE_MISTRAL = """{%- set questions = messages | selectattr('role', 'equalto', 'user') | list %}
{%- for message in messages %}
    {%- if message == questions[-1] and tools %}{{ tools | tojson }}{% endif %}
    {{- '[' + message.content + ']' if message.role == 'user' else message.content + '<stop>' }}
{%- endfor %}"""

# The last answer ends with another marker than the others.
LIKE_OLMO = """{% for m in messages %}
{{- m.role[0] + ':' + m.content + ('<stop>' if loop.last else '<go>') }}{% endfor %}
{{- 'a:' if add_generation_prompt }}"""

WITH_TOOLS = """{% for m in messages %}
{{- m.role[0] + ':' + (m.content or m.tool_calls | tojson) + '<stop>' }}{% endfor %}
{{- 'a:' if add_generation_prompt }}"""

SHORT = """{% for m in messages %}{{ m.role[0] + ':' + m.content + '<stop>' }}{% endfor %}
{{- 'a:' if add_generation_prompt }}"""


def turns(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]


def conversations(count, seed=0):
    """Each asks once or twice for a word in capitals."""
    pick = random.Random(seed)
    words = [pick.sample(["a", "mesh", "é", "step", "of"], pick.choice([1, 2])) for _ in range(count)]
    return [turns(*(text for word in asked for text in (word, word.upper()))) for asked in words]


def write_chat_tokenizer(folder, template):
    settings = {"bos_token": "<go>", "eos_token": "<stop>", "tokenizer_class": "PreTrainedTokenizerFast"}
    return write_tokenizer(folder, [BOS, "text"], tokenizer_config=settings | {"chat_template": template})


def write_records(path, records):
    """A list stands for a record of those messages."""
    lines = (json.dumps({"messages": record} if isinstance(record, list) else record) for record in records)
    return write(path, "\n".join(lines))


def create(folder, records, template=SHORT, overrides=None, name="run"):
    data = {
        "data.path": write_records(folder / "chats.jsonl", records),
        "data.tokenizer": write_chat_tokenizer(folder / "tokenizer", template),
    }
    return wb.Run.create(folder / name, wb.load_config("tiny", data | (overrides or {})))


def documents_of(batch):
    """Returns each document's tokens, and which of them are scored."""
    owns = (
        (row, (numbers == number) & (batch.tokens[row] >= 0))
        for row, numbers in enumerate(batch.documents)
        for number in set(numbers)
    )
    return [(batch.tokens[row, own].tolist(), batch.scored[row, own].tolist()) for row, own in owns]
