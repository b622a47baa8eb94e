"""Every notebook runs through papermill at a small size: as it is, and with each "thing to try" of its last cell."""

import ast
import re
import shutil

import nbformat
import papermill
import pytest
from helpers import ROOT, uninterrupted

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


@pytest.mark.parametrize("path, changed", AS_THEY_ARE + SUGGESTIONS)
def test_a_notebook_runs(path, changed, tmp_path):
    shorter = SHORTER.get(path.stem[:2], {})
    if "fine_tune" in path.stem:
        shorter = shorter | {"pretrained": str(uninterrupted().export(tmp_path / "pretrained"))}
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
