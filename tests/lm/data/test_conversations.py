"""Conversations and prompts. test_fine_tuning_oracles.py compares tokens and losses with those of transformers."""

import datetime
import json
import re

import chats
import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from chats import conversations, create, documents_of, turns
from corpus_files import EOS, left_out
from helpers import assert_same_losses
from safetensors.numpy import load_file, save_file

import workbench as wb
from workbench.lm.data.chat.packing import best_fit

ONE_ROW = {"model.context": 160, "train.batch_size": 1}
TWO_TURNS = turns("Hi", "<think>hm</think>Yes", "Hi", "No")
CALL = {"name": "f", "arguments": '{"a": "b"}'}
SAID = {"human": "?", "function_call": json.dumps(CALL), "observation": "7", "gpt": "7."}
SHAREGPT = {"conversations": [{"from": role, "value": text} for role, text in SAID.items()], "system": "!"}
ALPACA = {"instruction": "Add", "input": "2 2", "output": "4", "system": "!"}
WRITES_CONTENT = """{% for m in messages %}{{ m.role[0] }}:{{ m.content }}
{%- for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}<stop>
{%- endfor %}{{ 'a:' if add_generation_prompt }}"""


def shown(run):
    """Returns the text of the first batch's first document, with what is scored in brackets."""
    return re.split(r"Row \d+, document \d+:\n", repr(run.batch(1)))[1]


@pytest.mark.parametrize(
    "template, record, expected",
    [
        (
            chats.LIKE_LLAMA3,
            [{"role": "system", "content": "Be brief."}, *turns("Hi", " Yes ", "Yes", "No")],
            f"<go>[system]\n\nYear: {datetime.date.today().year} Be brief.<stop>[user]\n\nHi<stop>"
            "[assistant]\n\n⟦Yes<stop>⟧[user]\n\nYes<stop>[assistant]\n\n⟦No<stop>⟧",
        ),
        (
            chats.LIKE_QWEN3,
            TWO_TURNS,
            "<go>user\nHi<stop>\n<go>assistant\n⟦Yes<stop>\n⟧"
            "<go>user\nHi<stop>\n<go>assistant\n⟦<think></think>No<stop>\n⟧",
        ),
        (
            chats.SHORT,
            {"prompt": turns("1", "2", "3"), "completion": turns("", "4")[1:]},
            "u:1<stop>a:2<stop>u:3<stop>a:⟦4<stop>⟧",
        ),
        (
            chats.SHORT,
            [{"role": "User", "content": "1"}, {"role": "Assistant ", "content": "2"}],
            "u:1<stop>a:⟦2<stop>⟧",
        ),
        (chats.SHORT, {"prompt": "2+2=", "completion": "4"}, "<go>2+2=⟦4<stop>⟧"),
        (chats.SHORT, {"prompt": "<go>2+2=", "completion": "4"}, "<go>2+2=⟦4<stop>⟧"),
        (chats.SHORT, [{"from": "human", "value": "1"}, {"from": "gpt", "value": "2"}], "u:1<stop>a:⟦2<stop>⟧"),
        (chats.SHORT, turns(*[[{"type": "text", "text": text}] * 2 for text in "12"]), "u:11<stop>a:⟦22<stop>⟧"),
        (
            chats.SHORT,
            [*turns("1"), {"role": "assistant", "content": "2", "weight": 0}, *turns("3", "4")],
            "u:1<stop>a:2<stop>u:3<stop>a:⟦4<stop>⟧",
        ),
        (
            chats.LIKE_MISTRAL,
            {"messages": turns(*"1234"), "tools": '["f"]'},
            '[1]⟦2<stop>⟧["f"][3]⟦4<stop>⟧',
        ),
        (chats.LIKE_OLMO, turns(*"1234"), "u:1<go>a:⟦2<go>⟧u:3<go>a:⟦4<stop>⟧"),
        (chats.SHORT, turns("Say a:", "a:", "a:b", "c"), "u:Say a:<stop>a:⟦a:<stop>⟧u:a:b<stop>a:⟦c<stop>⟧"),
        (
            chats.LIKE_QWEN3,
            [*turns("?"), {"role": "assistant", "content": "Yes", "thinking": "hm"}],
            "<go>user\n?<stop>\n<go>assistant\n⟦<think>hm</think>Yes<stop>\n⟧",
        ),
        (
            WRITES_CONTENT,
            [*turns("?"), {"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]}],
            'u:?<stop>a:⟦f{"a": "b"}<stop>⟧',
        ),
        (WRITES_CONTENT, SHAREGPT, 's:!<stop>u:?<stop>a:⟦f{"a": "b"}<stop>⟧t:7<stop>a:⟦7.<stop>⟧'),
        (chats.SHORT, SHAREGPT, f"s:!<stop>u:?<stop>a:⟦{json.dumps(CALL)}<stop>⟧t:7<stop>a:⟦7.<stop>⟧"),
        (chats.SHORT, ALPACA | {"history": [["1", "2"]]}, "s:!<stop>u:1<stop>a:⟦2<stop>⟧u:Add\n2 2<stop>a:⟦4<stop>⟧"),
        (None, ALPACA, "<go>!\nAdd\n2 2\n⟦4<stop>⟧"),
        (chats.SHORT, ALPACA | {"input": float("nan"), "system": float("nan")}, "u:Add<stop>a:⟦4<stop>⟧"),
        (chats.SHORT, ALPACA | {"output": {"é": None}}, 's:!<stop>u:Add\n2 2<stop>a:⟦{"é": null}<stop>⟧'),
        (chats.SHORT, {"text": None, "messages": chats.turns("?", "!")}, "u:?<stop>a:⟦!<stop>⟧"),
    ],
    ids=[
        "llama3",
        "qwen3",
        "messages as a prompt",
        "roles as people type them",
        "text as a prompt",
        "a start token in the prompt",
        "ShareGPT",
        "parts",
        "a weight of 0",
        "mistral",
        "olmo",
        "a header in the text",
        "reasoning under another name",
        "OpenAI's tool call",
        "ShareGPT's tool call",
        "the same for a template without tools",
        "Alpaca",
        "Alpaca without a template",
        "pandas' missing values",
        "an object as the output",
        "a text field that is null",
    ],
)
def test_only_answers_are_scored(tmp_path, template, record, expected):
    assert shown(create(tmp_path, [record] * 2, template, ONE_ROW)) == expected


def test_a_table_of_conversations_gives_the_same_rows(tmp_path):
    run = create(tmp_path, conversations(40))
    pyarrow.parquet.write_table(pyarrow.table({"talk": conversations(40)}), tmp_path / "chats.parquet")
    config = run.config.override({"data.path": tmp_path / "chats.parquet", "data.field": "talk"})
    assert repr(wb.Run.create(tmp_path / "table", config).batch(3)) == repr(run.batch(3))


def test_conversations_that_are_written_as_json_in_cells_give_the_same_rows(tmp_path):
    run = create(tmp_path, conversations(40))
    table = pandas.DataFrame({"Messages": map(json.dumps, conversations(40))})
    table.to_csv(tmp_path / "chats.csv")
    for field in ("text", "messages"):
        config = run.config.override({"data.path": tmp_path / "chats.csv", "data.field": field})
        assert repr(wb.Run.create(tmp_path / field, config).batch(3)) == repr(run.batch(3))
    pandas.DataFrame({"messages": conversations(40)}).to_csv(tmp_path / "chats.csv")
    with pytest.raises(wb.WorkbenchError, match="line 2, cannot be used.*is not JSON.*json.dumps"):
        wb.Run.create(tmp_path / "as python writes it", config)


def test_a_tools_call_in_a_table_gets_no_arguments_of_another(tmp_path):
    calls = [[*turns("?"), {"role": "assistant", "tool_calls": [{name: 1}]}] for name in "ab" * 4]
    run = create(tmp_path, calls, chats.WITH_TOOLS)
    pyarrow.parquet.write_table(pyarrow.table({"messages": calls}), tmp_path / "chats.parquet")
    table = wb.Run.create(tmp_path / "table", run.config.override({"data.path": tmp_path / "chats.parquet"}))
    assert repr(table.batch(1)) == repr(run.batch(1))
    assert '⟦[{"a": 1}]<stop>⟧' in repr(table.batch(1))


def test_a_field_of_answers_follows_its_prompt(tmp_path):
    whole = turns(*"1234")
    for number, chosen in enumerate([whole[3:], whole]):
        records = [{"prompt": whole[:3], "chosen": chosen}] * 2
        run = create(tmp_path, records, overrides=ONE_ROW | {"data.field": "chosen"}, name=f"run{number}")
        assert shown(run) == "u:1<stop>a:2<stop>u:3<stop>a:⟦4<stop>⟧"


@pytest.mark.parametrize(
    "record, template, what",
    [
        (
            [{"role": "system", "content": "1"}, *turns("1", "2")],
            chats.SHORT.replace("messages", "messages if m.role != 'system'"),
            "the text of system messages",
        ),
        ([*turns("1"), {"role": "assistant", "content": "2", "tool_calls": [CALL]}], chats.SHORT, "tool calls"),
        ({"messages": turns("1", "2"), "tools": [{"description": "Adds."}]}, chats.SHORT, "the list of tools"),
        (
            turns("1", "<think>hm</think>2"),
            chats.SHORT.replace("m.content", "m.content.split('</think>')[-1]"),
            "the last answer's reasoning",
        ),
        (turns("1" * 30, "2"), chats.SHORT.replace("m.content", "m.content[:25]"), "the text of user messages"),
    ],
)
def test_what_the_template_leaves_out_is_found_anywhere_and_refused_if_it_is_much(tmp_path, record, template, what):
    with pytest.raises(wb.WorkbenchError, match=f"over a twentieth.*leaves out {what}.*data.tokenizer"):
        create(tmp_path, [record] * 2, template, ONE_ROW)
    run = create(tmp_path, [turns("1", "2")] * 300 + [record], template, ONE_ROW)
    assert left_out(run) == {f"The chat template leaves out {what}.": 0}


def test_earlier_reasoning_and_other_fields_are_only_listed(tmp_path):
    record = {"messages": turns("1", f"<think>{'hm' * 99}</think>2", "3", "4"), "id": "x" * 99}
    run = create(tmp_path, [record] * 2, chats.LIKE_QWEN3, ONE_ROW)
    assert set(left_out(run)) == {
        "The chat template leaves out the reasoning of earlier turns.",
        "The field `id` is not read.",
    }
    assert run.data().query("use == 'left out'").bytes.sum() == 0


def test_too_many_long_conversations_are_refused_with_the_length_that_holds_them(tmp_path):
    records = [turns("a", "x" * 40), *conversations(9)]
    with pytest.raises(wb.WorkbenchError, match="1 of 10 examples are longer.*model.context=46 .*data.too_long"):
        create(tmp_path, records)
    assert not left_out(create(tmp_path, records, overrides={"model.context": 46}))


def test_an_epoch_has_every_training_conversation_once_and_whole(tmp_path):
    records = [turns(str(number), "x" * (number % 19)) for number in range(50)]
    run = create(tmp_path, records, overrides={"train.batch_size": 1})
    seen = []
    for step in range(1, 46):
        batch = run.batch(step)
        seen += [batch.spell(tokens) for tokens, _ in documents_of(batch)]
        if len(seen) >= 45:
            break
    assert sorted(seen) == sorted(f"u:{number}<stop>a:{'x' * (number % 19)}<stop>" for number in range(45))


@pytest.mark.parametrize("median, room", [(150, 513), (400, 2049), (900, 2049), (900, 8193)])
def test_packing_wastes_under_a_twentieth(median, room):
    lengths = np.random.default_rng(0).lognormal(np.log(median), 0.8, 5000).astype(int).clip(8, room)
    filled = np.bincount(best_fit(lengths, room), lengths)
    assert filled.max() <= room
    assert filled.mean() > 0.95 * room


@pytest.mark.parametrize("too_long, dropped", [("cut", 1), ("drop", 2)])
def test_what_is_too_long_or_has_no_answer_is_counted(tmp_path, too_long, dropped):
    unanswered = [turns("alone"), turns("a", None), {"prompt": "a", "completion": None}]
    records = [turns("a", "x" * 99), turns("x" * 99, "a"), *unanswered, *conversations(9)]
    run = create(tmp_path, records, overrides={"data.too_long": too_long})
    assert left_out(run) == {"It has no answer to score.": 3, "It does not fit in a row of model.context.": dropped}
    assert run.data().records.sum() == len(records)
    texts = {run.batch(1).spell(tokens) for tokens, _ in documents_of(run.batch(1))}
    assert ("u:a<stop>a:" + "x" * 27 in texts) == (too_long == "cut")


@pytest.mark.parametrize(
    "record, template, message",
    [
        (turns([{"type": "image"}], "a cat"), chats.SHORT, "line 3, cannot be used.*Only text"),
        ([{"speaker": "me", "said": "Hi"}], chats.SHORT, "line 3, cannot be used.*`role` and `content`"),
        ([{"role": "user"}], chats.SHORT, "line 3, cannot be used.*no `content`"),
        ({"text": "Hi"}, chats.SHORT, "line 3, cannot be used"),
        (TWO_TURNS, "{{ raise_exception('Roles must alternate') }}", "line 1, cannot be used.*Roles must alternate"),
        (TWO_TURNS, "{{ messages.append(1) }}", "unsafe"),
        (TWO_TURNS, "{% if %}", "not valid Jinja"),
        (TWO_TURNS, "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "limit of 2,0"),
        (turns("1", "2"), chats.SHORT.replace("<stop>", " END"), "could not learn to stop"),
        (TWO_TURNS, None, "a tokenizer with a chat template"),
    ],
)
def test_bad_conversations_and_templates_are_refused(tmp_path, record, template, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        create(tmp_path, [TWO_TURNS, TWO_TURNS, record], template, ONE_ROW)


def test_a_marker_that_lora_cannot_learn_is_refused_or_replaced_and_the_export_stops_at_it(tmp_path):
    base = create(tmp_path, conversations(9), chats.SHORT.replace("<stop>", "<go>")).export(tmp_path / "base", step=0)
    assert json.loads((base / "generation_config.json").read_text())["eos_token_id"] == [EOS, chats.BOS]
    weights = load_file(base / "model.safetensors")
    weights["lm_head.weight"][chats.BOS] = weights["lm_head.weight"][7] + 1e-4
    save_file(weights, base / "model.safetensors")
    settings = {"model.pretrained": str(base), "model.lora": {"rank": 2}, "data.path": tmp_path / "chats.jsonl"}
    with pytest.raises(wb.WorkbenchError, match="<go>, whose row .* never trained.*data.answer_end='<stop>'"):
        wb.Run.create(tmp_path / "lora", wb.load_config("tiny", settings))
    run = wb.Run.create(tmp_path / "lora", wb.load_config("tiny", settings | {"data.answer_end": "<stop>"}))
    assert (
        "<stop>⟧" in shown(run) and "<go>" not in (run.export(tmp_path / "out", 0) / "chat_template.jinja").read_text()
    )


def test_the_view_shows_text_as_text(tmp_path):
    batch = create(tmp_path, [turns("<b>", "<script>")] * 2).batch(1)
    assert "&lt;script&gt;&lt;stop&gt;</mark>" in batch._repr_html_()
    assert "<script>" not in batch._repr_html_()


@pytest.mark.thorough
def test_conversations_resize_with_the_same_losses_and_are_answered(tmp_path):
    settings = {"train.steps": 100, "optimizer.learning_rate": 0.01}
    whole, moved = (create(tmp_path, conversations(200), overrides=settings, name=name) for name in ("whole", "moved"))
    whole.train(devices=1, progress=False)
    moved.train(until=10, mesh="fsdp=3,context=2", progress=False)
    assert_same_losses(moved, whole)
    assert whole.sample(turns("mesh"), temperature=0) == turns("mesh", "MESH")
