"""Settings reach a task exactly as they were given."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import yaml

import workbench as wb
from workbench.cli.arguments import parse_overrides
from workbench.runs.mirror.fetching import fetch

TASK = """
import jax.numpy as jnp, numpy as np, workbench as wb

def build(config, mesh):
    with open(__file__ + ".seen", "a", encoding="ascii") as file:
        print(ascii(config.train.options), file=file)
    return wb.Task(lambda key: jnp.zeros(()), lambda x, batch, key: (x + 1, {"loss": x}), lambda step: np.zeros(1))
"""
TEXTS = ["", " ", "0100", "089", "1e-8", "1_000", "no", "On", "true", "null", "~", "1:30", "2026-01-01", ".inf", "0x1f"]
TEXTS += [
    "a: b",
    "a #b",
    "[a]",
    "é\N{SNOWMAN}",
    "a\nb",
    "\r",
    "\x85",
    "\t",
    "'",
    '"',
    "<<",
    "=",
    "*a",
    "!a",
    "-",
    "a.b",
]
NUMBERS = [0, 1, -7, 2**70, 0.0, -0.0, 1.0, 1e-8, 1e22, 0.1 + 0.2, math.inf, -math.inf, math.nan]
SINGLE = [*TEXTS, *NUMBERS, True, False, None]


def random_value(rng, in_python, depth=0):
    """Python also has tuples and paths."""
    kind = rng.choice([None] * depth * 2 + [dict, list, tuple if in_python else list])
    if kind is dict:
        keys = rng.sample([*TEXTS, 0, 5, -1, 2.5], rng.randrange(4))
        return {key: random_value(rng, in_python, depth + 1) for key in keys}
    if kind:
        return kind(random_value(rng, in_python, depth + 1) for _ in range(rng.randrange(4)))
    return rng.choice([*SINGLE, *[Path("a b/0100")] * in_python])


def quoted_yaml(value):
    """Writes flow YAML without the workbench's writer, and with all text in quotes."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{quoted_yaml(key)}: {quoted_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(quoted_yaml, value)) + "]"
    return json.dumps(value) if isinstance(value, str) else yaml.safe_dump(value).split()[0]


def given_in(source, options, task):
    settings = {"train.task": f"{task}:build", "train.steps": 2}
    if source == "Python":
        return wb.load_config("tiny", settings | {"train.options": options})
    if source == "the command line":
        return wb.load_config("tiny", settings | parse_overrides([f"train.options={quoted_yaml(options)}"]))
    task.with_suffix(".yaml").write_text(f"train:\n  options: {quoted_yaml(options)}")
    return wb.load_config(task.with_suffix(".yaml"), settings)


@pytest.mark.parametrize("source", ["Python", "YAML", "the command line"])
@pytest.mark.thorough
def test_random_options_reach_the_task_after_a_resume_a_fork_and_a_fetch(tmp_path, source):
    rng = random.Random(source)
    options = {f"option {number}": random_value(rng, source == "Python") for number in range(150)}
    options |= {"all": SINGLE, "weights": {0: 1.0, 1: 5.0}}
    task = tmp_path / "task.py"
    task.write_text(TASK)
    config = given_in(source, options, task).override({"checkpoint.remote": tmp_path / "mirror"})
    wb.Run.create(tmp_path / "run", config).train(until=1, devices=1, progress=False)
    others = [wb.Run.open(tmp_path / "run").fork(tmp_path / "fork"), wb.Run.create(tmp_path / "run", config)]
    others.insert(0, wb.Run.open(fetch(str(tmp_path / "mirror"), tmp_path / "fetched")))
    others[0] = wb.Run.create(others[0].directory, config.override({"checkpoint.remote": None}))
    for run in others:
        assert run.train(devices=1, progress=False).state == "finished"
    seen = Path(f"{task}.seen").read_text().splitlines()
    assert len(seen) >= 4 and set(seen) == {ascii(options)}


@pytest.mark.parametrize(
    "typed, expected",
    [
        ("train.steps=0100", 100),
        ("train.steps=1_000", 1000),
        ("data.field=0100", "0100"),
        ("data.field=no", "no"),
        ("model.remat=yes", True),
        ("train.options.x=010", 10),
        ("train.options.x=1e-8", 1e-8),
        ("train.options.x=1:30", "1:30"),
        ("train.options.x=2026-01-01", "2026-01-01"),
        ("train.options.x='7'", "7"),
    ],
)
def test_what_is_typed_means_the_same_in_a_file_and_on_the_command_line(tmp_path, typed, expected):
    key, _, text = typed.partition("=")
    *sections, last = key.split(".")
    opening = "".join(f"{name}: {{" for name in sections)
    (tmp_path / "mine.yaml").write_text(f"{opening}{last}: {text}{'}' * len(sections)}")
    task = {"train.task": "task.py:build"}
    for config in (
        wb.load_config(tmp_path / "mine.yaml", task),
        wb.load_config("tiny", task | parse_overrides([typed])),
    ):
        found = config.as_given()
        for name in key.split("."):
            found = found[name]
        assert (type(found), found) == (type(expected), expected)


def test_a_word_that_may_or_may_not_be_a_truth_value_is_refused():
    with pytest.raises(wb.WorkbenchError, match="no could be a truth value or text. Write false, or 'no'"):
        wb.load_config("tiny", parse_overrides(["train.options.language=no"]))


@pytest.mark.parametrize("value", [{1, 2}, np.ones(2), len, b"bytes", 1j, range(3), ["x" * 1000] * 1100])
def test_what_cannot_be_stored_is_refused_when_the_run_is_created(tmp_path, value):
    with pytest.raises(wb.WorkbenchError, match="cannot store as it is|a run can store 1,?024 KiB"):
        wb.Run.create(
            tmp_path / "run", wb.load_config("tiny", {"model.factory": "small_gpt.py:build", "model.options.x": value})
        )
    assert not list(tmp_path.iterdir())
