"""The control panel in real JupyterLab, in headless Chromium."""

import os
import re
import shutil
import subprocess
import sys
import uuid

import nbconvert
import nbformat
import pytest
from helpers import assert_same_losses, eventually, long_reference
from playwright.sync_api import expect, sync_playwright

import workbench as wb
from workbench.devices.cluster import free_port

pytestmark = pytest.mark.system
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


SESSION = "window.jupyterapp?.shell.currentWidget?.sessionContext"
COLUMN_PIXELS = 528
RAW_WIDGET_TEXT = re.compile("Loading widget|Error displaying|children=")
OVERFLOWING = """output => [...output.querySelectorAll(".jupyter-widgets, label")]
    .filter(part => part.scrollWidth > part.clientWidth + 1 && part.clientWidth
        || part.getBoundingClientRect().right > output.getBoundingClientRect().right + 1)
    .map(part => part.className)"""


class Lab:
    """A JupyterLab server's folder, and a browser's page."""

    def __init__(self, root, page, url):
        self.root, self.page, self._url = root, page, url

    def write(self, name, cells):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.root / name)

    def open(self, name):
        self.page.goto(self._url % name)

    def command(self, name, **arguments):
        self.page.evaluate("([name, args]) => void window.jupyterapp.commands.execute(name, args)", [name, arguments])

    def cell(self, index):
        return self.page.locator(".jp-Notebook:visible .jp-Cell").nth(index)

    def run_cell(self, index):
        self.page.wait_for_function(f"{SESSION}?.session?.kernel?.status === 'idle'")
        self.cell(index).locator(".cm-content").click()
        self.page.keyboard.press("Control+Enter")

    def button(self, name):
        return self.page.locator(".jp-OutputArea").get_by_role("button", name=name, exact=True)

    def shown(self, text):
        return self.page.locator(".jp-OutputArea").get_by_text(text).locator("visible=true")

    def narrow(self, output):
        """Sizes the window so that `output` is as wide as in half a screen."""
        width = self.page.viewport_size["width"] - round(output.bounding_box()["width"]) + COLUMN_PIXELS
        self.page.set_viewport_size({"width": width, "height": 1100})
        eventually(lambda: output.bounding_box()["width"] < COLUMN_PIXELS + 40)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    root, port, token = tmp_path_factory.mktemp("lab"), free_port(), uuid.uuid4().hex
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"]
    command += [f"--IdentityProvider.token={token}", f"--ServerApp.root_dir={root}", "--expose-app-in-browser"]
    command += ["--LabApp.news_url=", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    command += ["--LabApp.extension_manager=readonly"]
    folders = ("_CONFIG", "_DATA", "_RUNTIME", "LAB_WORKSPACES", "LAB_SETTINGS")
    homes = {f"JUPYTER{name}_DIR": str(root / ".jupyter" / name) for name in folders}
    with (root / "lab.log").open("w") as log, subprocess.Popen(command, env=os.environ | homes, stderr=log) as server:
        try:
            eventually(lambda: "is running at" in (root / "lab.log").read_text())
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
                page = browser.new_page(viewport={"width": 1280, "height": 1100})
                page.on("dialog", lambda dialog: dialog.accept())  # leave a page with unsaved changes
                page.set_default_timeout(90_000)
                expect.set_options(timeout=90_000)
                yield Lab(root, page, f"http://127.0.0.1:{port}/lab/tree/%s?reset&token={token}")
                browser.close()
        finally:
            server.terminate()


def test_start_pause_resize_resume_restart_and_reattach(lab, live, tmp_path):
    page, run = lab.page, live(llama=True)
    show = f"import workbench as wb\nrun = wb.Run.open({str(run.directory)!r})\nwb.control_panel(run)"
    lab.write("live.ipynb", [show, "await run.until(10**6)"])
    lab.open("live.ipynb")
    lab.run_cell(0)
    expect(lab.button("Pause")).to_be_disabled()
    lab.button("Start").dblclick()
    expect(lab.shown("on fsdp=8 (8 virtual devices)")).to_be_visible()
    run.wait(20)
    expect(lab.shown("Start:")).to_have_count(0)  # a second start would have been refused
    lab.run_cell(1)
    page.wait_for_function(f"{SESSION}.session.kernel.status === 'busy'")
    lab.button("Pause").click()  # while the second cell awaits the run
    expect(lab.cell(1)).to_contain_text("state='paused'")
    page.get_by_label("Devices").select_option(label="4")
    expect(page.get_by_label("Mesh")).to_have_value("fsdp=4")
    lab.button("Resume").click()
    expect(lab.shown("on fsdp=4 (4 virtual devices)")).to_be_visible()
    step = run.wait(run.status.step + 40).step
    panel = lab.cell(0).locator(".jp-OutputArea-output").first
    lab.narrow(panel)
    panel.screenshot(path=os.environ.get("PANEL_SCREENSHOT", tmp_path / "panel.png"))
    assert panel.evaluate(OVERFLOWING) == []

    page.evaluate(f"{SESSION}.restartKernel()")
    expect(lab.shown("To reconnect")).to_contain_text("running at step")
    expect(lab.button("Pause")).to_be_hidden()
    assert run.wait(step + 5).state == "running"
    lab.run_cell(0)
    expect(lab.cell(0).locator(".jp-InputPrompt")).to_have_text("[1]:")
    expect(lab.button("Pause")).to_be_enabled()
    lab.button("Stop").click()
    expect(lab.shown("stopped at step")).to_be_visible()

    *_, good, newest = run.checkpoints
    (run.directory / f"checkpoints/{newest}/manifest.json").write_text("{")
    lab.button("Resume").click()
    expect(lab.shown(f"The checkpoint of step {newest} is damaged")).to_contain_text(f"step {good} is used")
    run.stop()
    assert list(run.metrics().devices.drop_duplicates()) == [8, 4]
    assert_same_losses(run, long_reference(), steps=60)


# A run whose commands only note that they came, and whose panels note each time that they read it.
NOTING = """
import workbench as wb
from workbench.runs.panel import ControlPanel

def note(file, text):
    with open(file, "a") as notes:
        print(text, file=notes)

run = wb.Run.open("quiet")
for name in "start pause checkpoint resume stop resize remove_worker add_worker".split():
    setattr(run, name, lambda name=name, **_: note("sent", name))
refresh = ControlPanel.refresh
ControlPanel.refresh = lambda self, **how: note("reads", id(self)) or refresh(self, **how)
"""


def test_double_clicks_reruns_reloads_and_reading_with_no_kernel(lab):
    page, run = lab.page, wb.Run.create(lab.root / "quiet", "tiny")
    lab.write("quiet.ipynb", [NOTING, "wb.control_panel(run)"])
    lab.open("quiet.ipynb")
    lab.run_cell(0)
    for count in (2, 3, 4):
        lab.run_cell(1)
        expect(lab.cell(1).locator(".jp-InputPrompt")).to_have_text(f"[{count}]:")
    earlier_reads = len((lab.root / "reads").read_text().split())

    with run.files.lock("owner"):
        (run.files.folder("absent") / "one").touch()
        running = ["Pause", "Checkpoint", "Stop", "Resize", "Remove worker", "Add worker"]
        for state, names in {"created": ["Start"], "running": running, "paused": ["Resume"]}.items():
            run.files.set_state(state, step=7, launcher="local", processes=2)
            for name in names:
                lab.button(name).dblclick()
    expect(lab.button("Resume")).to_be_enabled()
    expect(lab.cell(1)).to_contain_text("quiet: paused at step 7 of 60.\nCheckpoints: none\n\nThis is the saved")
    expected = [name.lower().replace(" ", "_") for name in ["Start", *running, "Resume"]]
    assert eventually(lambda: (sent := (lab.root / "sent").read_text().split())[-1] == "resume" and sent) == expected
    assert len(set((lab.root / "reads").read_text().split()[earlier_reads:])) == 1, "an old panel still refreshes"
    expect(lab.shown("To reconnect")).to_have_count(0)

    page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")
    lab.open("quiet.ipynb")
    expect(lab.shown("paused at step 7")).to_have_count(1)  # the panel, or its summary if JupyterLab gave up on it
    expect(lab.shown(RAW_WIDGET_TEXT)).to_have_count(0)

    saved = nbformat.read(lab.root / "quiet.ipynb", 4)
    exported, _ = nbconvert.HTMLExporter().from_notebook_node(saved)  # what nbviewer shows
    assert "quiet: paused at step 7" in exported and "children=" not in exported
    shutil.copy(lab.root / "quiet.ipynb", lab.root / "trusted.ipynb")  # a kernel that has never made this widget
    saved.cells[0].source += "# changed elsewhere, so no longer trusted"
    nbformat.write(saved, lab.root / "untrusted.ipynb")
    for name in ("trusted.ipynb", "untrusted.ipynb"):
        lab.command("docmanager:open", path=name, kernelPreference={"shouldStart": False})
        page.wait_for_function(f"window.jupyterapp.shell.currentWidget.context.path === '{name}'")
        expect(lab.shown('wb.control_panel(wb.Run.open("quiet"))')).to_contain_text("quiet: paused at step 7 of 60.")
        expect(lab.shown(RAW_WIDGET_TEXT)).to_have_count(0)


EXPLORED = """import jax, workbench as wb
wb.setup(8)
def layer(weights, x):
    hidden = x @ jax.reshard(weights, jax.P())  # <b>$x_1$</b>
    return jax.reshard(2 * hidden, jax.P(None, "x"))
x = jax.ShapeDtypeStruct((64, 64), "float32", sharding=jax.NamedSharding(wb.make_mesh("x=8"), jax.P("x")))
report = wb.audit(layer, x, x)
from workbench.programs.figures.page import audit_page
open("audit.html", "w").write(audit_page(report, "An audit"))
wb.audit_explorer(report)"""


def test_choosing_a_line_of_an_audit_in_the_explorer_and_on_its_page(lab, tmp_path):
    lab.write("audit.ipynb", [EXPLORED])
    lab.open("audit.ipynb")
    lab.run_cell(0)
    expect(lab.shown("weights f32[64@x, 64] → f32[64, 64]")).to_have_count(1)
    source = lab.page.locator(".wb-source select")
    expect(source).to_contain_text("<b>$x_1$</b>")
    source.select_option(index=4)
    expect(lab.shown("all-to-all over x")).to_have_count(1)
    output = lab.cell(0).locator(".jp-OutputArea-output").first
    expect(output.locator("img")).to_be_visible()
    output.screenshot(path=os.environ.get("EXPLORER_SCREENSHOT", tmp_path / "explorer.png"))

    page = lab.page.context.browser.new_page(viewport={"width": 1400, "height": 900})
    page.goto((lab.root / "audit.html").as_uri())
    page.locator("summary", has_text="<b>$x_1$</b>").click()
    expect(page.locator("details[open] pre")).to_contain_text("all-gather over x")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    page.screenshot(path=os.environ.get("PAGE_SCREENSHOT", tmp_path / "page.png"), full_page=True)
    page.close()
