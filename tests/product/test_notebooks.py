"""Every notebook runs through papermill at a small size: as it is, and with each "thing to try" of its last cell."""

import ast
import re
import shutil

import chats
import nbformat
import papermill
import pytest
from helpers import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# Less training, or a smaller model. nbval runs each notebook at its full size.
SHORTER = {
    "00": {"config_name": "tiny", "steps": 6},
    "02": {"train_config": "tiny"},
    "03": {"config_name": "tiny", "steps": 4},
    "06": {"devices": 2, "sweep_tokens": [1, 4], "replay_tokens": [1]},
    "07": {"config_name": "small", "chips": 8},
    "08": {"steps": 4},
    "09": {"steps": 2},
    "10": {"seeds": 1, "rates": [0.01]},
    "11": {"steps": 2, "seeds": 1, "rate_multiples": [1]},
    "12": {"steps": 30},
    "13": {"lengths": [8192], "devices": 8, "batch_tokens": 65536},
    "15": {"config_name": "llama-8b", "devices": 16, "batch_sizes": [32]},
    "16": {"devices": 8, "width": 512, "layers": 2},
}


def assignments(code):
    return {
        statement.targets[0].id: ast.literal_eval(statement.value)
        for statement in ast.parse(code).body
        if isinstance(statement, ast.Assign)
    }


def suggestions(path):
    bullets = re.findall(r"^- .*", nbformat.read(path, 4).cells[-1].source, re.MULTILINE)
    return [assignments("\n".join(re.findall(r"`(\w+ = [^`]+)`", bullet))) for bullet in bullets]


def execute(notebook, parameters, folder):
    """Runs beside copies of the example files, as after `workbench init`. Returns what was printed."""
    for example in (ROOT / "notebooks").glob("*.py"):
        shutil.copy(example, folder)
    nbformat.write(notebook, folder / "in.ipynb")
    done = papermill.execute_notebook(folder / "in.ipynb", None, parameters, progress_bar=False, cwd=folder)
    return "".join(output.get("text", "") for cell in done.cells for output in cell.get("outputs", []))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_each_suggestion_changes_a_parameter_and_each_assert_explains_itself(path):
    cells = nbformat.read(path, 4).cells
    defaults = assignments(cells[1].source)
    assert suggestions(path)
    for changed in suggestions(path):
        assert set(changed) <= set(defaults) and defaults | changed != defaults
    code = ast.parse("\n".join(cell.source for cell in cells if cell.cell_type == "code"))
    assert [ast.unparse(node) for node in ast.walk(code) if isinstance(node, ast.Assert) and not node.msg] == []


SUGGESTIONS = [
    pytest.param(path, changed, id=f"{path.stem[:2]}-{'-'.join(changed)}", marks=pytest.mark.soak)
    for path in NOTEBOOKS
    for changed in suggestions(path)
]


AS_THEY_ARE = [pytest.param(path, {}, id=path.stem[:2], marks=pytest.mark.thorough) for path in NOTEBOOKS]


def small_pretrained(folder):
    """Returns a stand-in for a published model, with an end token and a chat template."""
    run = chats.create(folder, chats.conversations(100), overrides={"train.steps": 1}, name="base")
    run.train(devices=1, progress=False)
    return str(run.export(folder / "pretrained"))


@pytest.mark.parametrize("path, changed", AS_THEY_ARE + SUGGESTIONS)
def test_a_notebook_runs(path, changed, tmp_path):
    shorter = SHORTER.get(path.stem[:2], {})
    if "fine_tune" in path.stem:
        shorter = shorter | {"pretrained": small_pretrained(tmp_path)}
    execute(nbformat.read(path, 4), shorter | changed, tmp_path)


@pytest.mark.soak
@pytest.mark.parametrize(
    "number, parameters, by_hand",
    [
        (1, {"mesh_sizes": "x=4,y=2", "rows": 8, "columns": 16}, [4 * 16 * 4, "x", 2]),
        (2, {"x_size": 4, "y_size": 2, "rows": 8, "train_meshes": ["data=2"]}, ["all-to-all", 2 * 8 * 4, 8 * 8 * 4]),
        (3, {"mesh_sizes": "fsdp=4", "shapes": {"own": [4, 128, 512]}}, ["all-to-all", 2 * 256 * 3 / 4, 4]),
        (14, {"length": 1024}, ["down", 0, "cache", "mean"]),
    ],
)
def test_the_compiler_marks_answers_worked_out_by_hand_as_right(number, parameters, by_hand, tmp_path):
    notebook = nbformat.read(NOTEBOOKS[number], 4)
    exercises = [cell for cell in notebook.cells if cell.source.startswith("prediction = None")]
    for cell, answer in zip(exercises, by_hand, strict=True):
        cell.source = cell.source.replace("None", repr(answer), 1)
    printed = execute(notebook, SHORTER.get(f"{number:02}", {}) | parameters, tmp_path)
    assert printed.count("\nRight. The compiler's answer") == len(by_hand), printed


OWN_STEP = """
def step(table, tokens):
    return table - jax.grad(lambda table: jnp.square(table[tokens]).mean())(table)
"""
OWN_CODE = {  # what replaces a line, in a notebook that invites the reader's own step
    14: ("program = broken", OWN_STEP + 'program = step, shaped((512, 64), P()), shaped((64, 8), P("fsdp"), "int32")'),
    16: ("arguments = params,", OWN_STEP + 'arguments = shape(512, 64), shape(64, 8, dtype="int32")\n_ = params,'),
}


@pytest.mark.parametrize(
    "number, parameters, said",
    [
        pytest.param(*case, marks=getattr(pytest.mark, mark), id=f"{case[0]:02}-{'-'.join(case[1]) or 'step'}")
        for mark, cases in {
            "thorough": [
                (7, {"own_mesh": "tensor=2,fsdp=-1", "ask_compiler": False}, "tensor=2,fsdp=4: It"),
                (13, {"lengths": [50_001]}, "The axis cannot be used"),
                (15, {"layers": 6, "config_name": "llama-405b", "devices": 8}, "40% idle.*no mesh with a pipeline"),
                (16, {}, ""),
            ],
            "soak": [
                (0, {"mesh_sizes": "data=-1", "device_counts": "2,3"}, "differ by at most"),
                (8, {"factory": "mixture_of_experts.py:build", "first_mesh": "data=2"}, "The loss fell"),
                (9, {"text_path": "long.jsonl", "row_length": 512, "chat": True}, "The loss went"),
                (10, {"rates": [0.0004, 1000.0], "optimizers": ["adamw"]}, ""),
                (11, {"more_optimizers": {"_mine": {"name": "adamw"}}, "weight": "other"}, "median singular value"),
                (12, {"batch_size": 50, "last_devices": 4}, "differ by at most"),
                (14, {}, ""),
                (15, {"config_name": "llama-70b", "devices": 64}, "with 80 layers"),
            ],
        }.items()
        for case in cases
    ],
)
def test_a_notebook_takes_the_readers_own_work(number, parameters, said, tmp_path):
    notebook = nbformat.read(NOTEBOOKS[number], 4)
    if number in OWN_CODE:
        (cell,) = (cell for cell in notebook.cells if OWN_CODE[number][0] in cell.source)
        cell.source = cell.source.replace(*OWN_CODE[number])
    if number == 9:
        chats.write_records(tmp_path / "long.jsonl", [chats.turns(f"{n} words " * 30, "Many.") for n in range(60)])
        parameters = parameters | {"pretrained": small_pretrained(tmp_path)}
    printed = execute(notebook, SHORTER.get(f"{number:02}", {}) | parameters, tmp_path)
    assert re.search(said, printed, re.DOTALL), printed
