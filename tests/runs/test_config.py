import pytest

import workbench as wb
from workbench.settings import sections
from workbench.units import parse_counts

CLEAN = "seed: 3\noptimizer:\n  learning_rate: 3e-4\nplacement:\n  mesh: {data: 2, fsdp: -1}\n"


def load(tmp_path, content):
    (tmp_path / "mine.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return wb.load_config(tmp_path / "mine.yaml")


@pytest.mark.parametrize("content", [CLEAN, "\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), CLEAN.encode("utf-16")])
def test_files_as_people_save_them(tmp_path, content):
    overrides = {"seed": 3, "optimizer.learning_rate": 0.0003, "placement.mesh": "data=2,fsdp=-1"}
    assert load(tmp_path, content) == load(tmp_path, "{}").override(overrides)


@pytest.mark.parametrize(
    "content, message",
    [
        ("train:\n  stpes: 4\n", "unknown key 'train.stpes'. Did you mean 'steps'"),
        ("train:\n  steps: 4\n  steps: 5\n", "line 3: the key 'steps' is repeated"),
        ("train:\n\tsteps: 4\n", "line 2.*tabs"),
        ("train: {steps: -1}", "train.steps: should be greater"),
        ("train: {steps: yes}", "train.steps: True is a truth value"),
        ("optimizer: {learning_rate: .nan}", "finite"),
        ("model: {heads: 4, kv_heads: 3}", "multiple of kv_heads"),
        ("model: {rope_scaling: {facter: 2}}", "Did you mean 'factor'"),
        ("placement: {mesh: '(4,2)'}", "placement.mesh"),
        ("placement: {rules: [embed]}", "pairs"),
        ("", "empty"),
        ("- 1", "not a mapping"),
        (b"seed: \xff", "UTF-8"),
        ("a: " + "[" * 5000, "deep"),
        ("a: &a [*a]", "deep"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9)), "20,000 values"),
        ("#" * 1_100_000, "1,?024 KiB"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_bad_files_name_the_file_and_the_cause(tmp_path, content, message):
    with pytest.raises(wb.WorkbenchError, match=f"mine.yaml.*{message}"):
        load(tmp_path, content)


def test_overrides():
    assert wb.load_config("tiny", {"train.steps": "40"}).train.steps == 40
    with pytest.raises(wb.WorkbenchError, match="seed is a single value"):
        wb.load_config("tiny", {"seed": 1, "seed.x": 1})
    with pytest.raises(wb.WorkbenchError, match="Did you mean 'tiny'"):
        wb.load_config("tinny")


@pytest.mark.parametrize("path", sorted(sections.bundled("configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_bundled_configs_load_by_name(path):
    assert wb.load_config(path.stem) == wb.load_config(path)


def test_choices_in_any_letter_case():
    typed = {
        "optimizer.name": "AdamW",
        "optimizer.schedule": "COSINE",
        "model.dtype": "BFloat16",
        "data.tokenizer": "Bytes",
    }
    assert wb.load_config("tiny", typed) == wb.load_config("tiny", {key: text.lower() for key, text in typed.items()})


def test_only_operational_keys_may_change_in_a_run():
    config = wb.load_config("tiny")
    free = {"train.microbatches": 2, "train.tensorboard": True, "train.metrics": "a.py:f", "model.remat": True}
    assert (
        config.override(free | {"checkpoint.keep_every": 9, "elastic.max_retries": 9}).experiment()
        == config.experiment()
    )
    assert config.override({"train.loss": "a.py:f"}).experiment() != config.experiment()


@pytest.mark.parametrize(
    "given, expected",
    [
        ("131,072", [131_072]),
        ("8192,65536", [8192, 65536]),
        ("128k, 1,048,576", [2**17, 2**20]),
        ([512, "1M"], [512, 2**20]),
    ],
)
def test_lengths_are_read_as_people_type_them(given, expected):
    assert parse_counts(given) == expected
    with pytest.raises(wb.WorkbenchError, match="not a list of whole numbers"):
        parse_counts("1.5 thousand")
