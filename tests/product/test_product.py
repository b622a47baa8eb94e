"""The product as it is delivered: its wheel, its docs and its notebooks."""

import graphlib
import os
import re
import shutil
import subprocess
import sys

import grimp
import nbformat
import papermill
import pytest
import reference
from helpers import ROOT, assert_same_losses, uninterrupted

import workbench as wb
from workbench.runs import config

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


PAGES_WITH_EXAMPLES = [
    pytest.param(page, id=page.stem, marks=pytest.mark.soak if page.parent.name == "docs" else pytest.mark.system)
    for page in PAGES
    if blocks(page, "(?:python|bash)")
]


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES)
def test_examples_run(page, tmp_path):
    """Blocks marked `python` or `bash` run. Those marked `sh` install things or need a cluster."""
    environment = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    for program, language in (([sys.executable, "-c"], "python"), (["bash", "-ec"], "bash")):
        subprocess.run([*program, "\n".join(blocks(page, language))], cwd=tmp_path, env=environment, check=True)


def dead_links(pages):
    links = ((page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")))
    return [f"{page.name}: {link}" for page, link in links if not (page.parent / link).exists()]


def test_the_reference_is_current_and_has_every_key_and_public_name():
    assert [path.name for path, text in reference.pages().items() if path.read_text("utf-8") != text] == [], "make docs"
    keys, api = ((ROOT / "docs" / name).read_text("utf-8") for name in ("config.md", "api.md"))
    for section, values in wb.load_config("tiny").model_dump(exclude={"seed"}).items():
        assert [key for key in values if f"| `{section}.{key}` |" not in keys] == []
    assert [name for name in wb.__all__ if f"### wb.{name}\n" not in api] == []


def test_links_lead_to_files():
    assert dead_links(PAGES + NOTEBOOKS) == []


def test_each_notebook_is_on_the_page_of_questions():
    page = (ROOT / "docs/notebooks.md").read_text("utf-8")
    assert [path.name for path in NOTEBOOKS if path.name not in page] == []


def test_no_modules_import_one_another_in_a_circle():
    graph = grimp.build_graph("workbench", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) - {"workbench"} for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(graph.modules)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_are_committed_with_clean_outputs(path):
    cells = nbformat.read(path, 4).cells
    assert cells[0].source.splitlines()[0].endswith("?") and cells[1].metadata.tags == ["parameters"]
    assert "Things to try" in cells[-1].source and path.stat().st_size < 1_000_000
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any(output.output_type == "error" or output.get("name") == "stderr" for output in outputs)


@pytest.mark.thorough
@pytest.mark.parametrize("count, legs", [(1, [1]), (4, [4, 2, 3])])
def test_the_quickstart_fits_itself_to_the_accelerators_found(tmp_path, count, legs):
    """CPU devices stand in for accelerators, whose count `wb.setup` cannot choose."""
    notebook = nbformat.read(NOTEBOOKS[0], 4)
    stand_in = f"from workbench.devices import runtime\nruntime.setup({count})\nruntime.is_virtual = lambda: False"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(stand_in))
    nbformat.write(notebook, tmp_path / "in.ipynb")
    parameters = {"config_name": "tiny", "steps": 6, "directory": str(tmp_path / "runs")}
    papermill.execute_notebook(tmp_path / "in.ipynb", tmp_path / "out.ipynb", parameters, progress_bar=False)
    (resumed,) = tmp_path.glob("runs/*/resumed")
    assert list(wb.Run.open(resumed).metrics().devices.drop_duplicates()) == legs


@pytest.mark.system
def test_a_wheel_works_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", ROOT], check=True
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    for arguments in (["train", "tiny", "run", "--devices=1"], ["init", "mine"]):
        subprocess.run([tmp_path / "site/bin/workbench", *arguments], cwd=tmp_path, env=environment, check=True)
    assert_same_losses(wb.Run.open(tmp_path / "run"), uninterrupted(), tolerance=0)
    assert sorted(path.name for path in (tmp_path / "mine/notebooks").glob("*.ipynb")) == [p.name for p in NOTEBOOKS]
    assert (tmp_path / "mine/configs/workloads/llama-70b.yaml").exists()
    assert dead_links(page for suffix in ("md", "ipynb") for page in (tmp_path / "mine").rglob(f"*.{suffix}")) == []


@pytest.mark.thorough
def test_source_lines_where_packages_lie_inside_the_standard_library(tmp_path):
    """That is where conda and pyenv install a wheel, and JAX takes all that is there for Python's own code."""
    site = tmp_path / "site-packages"
    shutil.copytree(ROOT / "workbench", site / "workbench")
    shutil.copytree(ROOT / "configs", site / "workbench/bundled/configs")
    program = f"""
import sys, sysconfig
sys.path.insert(0, {str(site)!r})
paths, get_path = {{"stdlib": {str(tmp_path)!r}, "purelib": {str(site)!r}}}, sysconfig.get_path
sysconfig.get_path = lambda name, *more: paths.get(name) or get_path(name, *more)
import workbench as wb
wb.setup(8)
print(wb.__file__, *(c.source for c in wb.audit(*wb.train_step("tiny", "fsdp=8")).collectives))
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.startswith(str(site)) and "layer.py:" in printed and "exchange.py:" in printed


CORE_ALONE = """
import sys
for name in ("flax", "orbax", "IPython", "ipywidgets", "jupyterlab", "ipykernel", "papermill"):
    sys.modules[name] = None
import jax, jax.numpy as jnp, workbench as wb
from jax.sharding import NamedSharding, PartitionSpec as P

wb.setup(4)
mesh = wb.make_mesh("x=4", explicit=False)
weight = jax.device_put(jnp.ones((64, 64)), NamedSharding(mesh, P("x")))
reshard = wb.plan_reshard((64, 64), P("x"), P(None, "x"), mesh)
muon = wb.sharded_muon(0.1, shardings={"w": weight.sharding})
update = jax.jit(lambda w: muon.update({"w": w}, muon.init({"w": w}), {"w": w})[0])
report = wb.audit(update, weight)
assert report.flops and update(weight)["w"].shape == (64, 64) and wb.diagnose(update, weight) is not None
plan = wb.autoshard(lambda x, w: x @ w, jnp.ones((64, 64)), jnp.ones((64, 64)))
for thing in (mesh, weight, wb.layout({"w": weight}), reshard, muon.plan({"w": weight}), report, plan):
    assert wb.show(thing).axes
print(*(name for name in sys.modules if name.startswith("workbench.")))
"""


def test_the_core_works_without_flax_orbax_and_jupyter_and_loads_no_other_part():
    loaded = subprocess.run([sys.executable, "-c", CORE_ALONE], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "workbench.programs" in loaded and not re.search(r"workbench\.(runs|lm|migrate)", loaded)


def test_runs_name_the_language_model_only_as_the_default_task():
    texts = (path.read_text("utf-8") for path in (ROOT / "workbench/runs").rglob("*.py"))
    assert [name for text in texts for name in re.findall(r"workbench\.lm[\w.:]*", text)] == [config.DEFAULT_TASK]


def test_private_parts_of_other_libraries_are_used_only_in_compat():
    private = re.compile(r"^ *(from|import) (jax|orbax|flax|optax|jaxlib)\S*( import |\.)_", re.MULTILINE)
    users = {path for path in (ROOT / "workbench").rglob("*.py") if private.search(path.read_text("utf-8"))}
    assert {path.parent.name for path in users} == {"compat"}
