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
from helpers import assert_same_losses

import workbench as wb
from workbench.lm.data.chat.packing import best_fit

ONE_ROW = {"model.context": 160, "train.batch_size": 1}
TWO_TURNS = turns("Hi", "<think>hm</think>Yes", "Hi", "No")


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
    with pytest.raises(wb.WorkbenchError, match="row 1, cannot be used.*is not JSON.*json.dumps"):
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
    "record, template, message",
    [
        (
            [{"role": "system", "content": "!"}, *turns("1", "2")],
            chats.SHORT.replace("messages", "messages[1:]"),
            "'system' messages",
        ),
        ([*turns("1"), {"role": "assistant", "content": "", "tool_calls": [{}]}], chats.SHORT, "leaves out tool calls"),
        (turns("1", "<think>hm</think>2"), "{{ messages[-1].content.split('</think>')[-1] }}.", "the reasoning"),
        ({"text": "1 2 " * 20, "messages": turns("1", "2")}, chats.SHORT, "'text' is trained on, with no mask"),
    ],
)
def test_what_is_not_trained_on_is_named(tmp_path, record, template, message):
    with pytest.warns(UserWarning, match=message):
        create(tmp_path, [record] * 2, template)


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


@pytest.mark.parametrize("too_long, counted", [("cut", "1 are cut and 1 are dropped"), ("drop", "0 are cut and 2 are")])
def test_what_is_too_long_or_has_no_answer_is_counted(tmp_path, too_long, counted):
    records = [turns("a", "x" * 99), turns("x" * 99, "a"), turns("alone"), turns("a", None), *conversations(9)]
    with (
        pytest.warns(UserWarning, match="2 record.*no answer"),
        pytest.warns(UserWarning, match=f"of 11 examples, {counted}"),
    ):
        run = create(tmp_path, records, overrides={"data.too_long": too_long})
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
        (TWO_TURNS, None, "a tokenizer with a chat template"),
    ],
)
def test_bad_conversations_and_templates_are_refused(tmp_path, record, template, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        create(tmp_path, [TWO_TURNS, TWO_TURNS, record], template)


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
