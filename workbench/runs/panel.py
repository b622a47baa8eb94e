"""The control panel: one more client of the run directory."""

import asyncio
import concurrent.futures
import contextlib
import functools
import json
import time
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from workbench.arguments import wrong_type
from workbench.display.widgets import HomeCells, SummarizedBox, as_html, fitted, new_picture, wrapping_row
from workbench.errors import RunFailed
from workbench.runs.config import Config
from workbench.runs.directory import hangs
from workbench.runs.directory.status import ACTIVE, Status
from workbench.runs.figures import draw_live
from workbench.runs.mirror.uploads import describe_mirror
from workbench.runs.placement import default_devices
from workbench.runs.run import Run
from workbench.runs.workers.supervisor import absent_workers
from workbench.sharding.mesh_sizes import all_sizes, format_sizes, parse_sizes, refit_sizes, without_unit_axes

REFRESH_SECONDS = 0.25
REFRESHES_PER_PICTURE = 4
DOUBLE_CLICK_SECONDS = 1.0
_HOW_TO_GO_ON = 'To train further, fork it with more steps: run.fork(DIRECTORY, overrides={"train.steps": N})'
_ENABLED_IN = {
    "Start": ("created",),
    "Pause": ACTIVE,
    "Checkpoint": ("running", "paused"),
    "Resume": ("paused", "stopped", "failed"),
    "Stop": (*ACTIVE, "paused"),
    "Profile": ("running",),
    "Resize": ("running",),
    "Remove worker": ("running",),
    "Add worker": ACTIVE,
}


def mesh_choices(config: Config, present: str, devices: int) -> list[str]:
    """Returns the meshes to offer on so many devices, the nearest to the present one first."""
    sizes = parse_sizes(present)
    lengths = config.divided_lengths()
    ruled = [axis for _, axes in config.placement.rules for axis in axes if axis != "expert"]
    axes = list(dict.fromkeys([*ruled, *sizes, *lengths]))
    spreads = sorted(all_sizes(axes, devices), key=lambda mesh: [mesh.get(axis, 1) for axis in lengths])
    meshes = [refit_sizes(sizes, devices), refit_sizes(config.placement.mesh, devices), *spreads]
    fitting = [mesh for mesh in meshes if not any(lengths[axis] % mesh.get(axis, 1) for axis in lengths)]
    return list(dict.fromkeys(format_sizes(without_unit_axes(mesh)) for mesh in fitting or meshes[:1]))


def _how_to_reconnect(directory: Path) -> str:
    with contextlib.suppress(ValueError, FileNotFoundError):
        directory = directory.relative_to(Path.cwd())
    quoted = json.dumps(str(directory), ensure_ascii=False)
    line = f"import workbench as wb; wb.control_panel(wb.Run.open({quoted}))"
    return f"A background run goes on without the notebook. To reconnect:\n{line}"


class ControlPanel(SummarizedBox):
    """Commands run on other threads, so that a click never holds up the kernel. Only `refresh` shows their outcome."""

    def __init__(self, run: Run):
        self.run = run
        self.buttons = {name: widgets.Button(description=name, layout={"width": "auto"}) for name in _ENABLED_IN}
        self.devices = widgets.Dropdown(description="Devices", **fitted("115px"))
        self.mesh = widgets.Dropdown(description="Mesh", **fitted("255px"))
        self.processes = widgets.Dropdown(description="Processes", **fitted("130px"))
        self.summary, self.error, self.checkpoints, self.placement, self.profile = (widgets.HTML() for _ in range(5))
        self.picture = new_picture()
        self._layout = widgets.Accordion([self.placement], titles=["Layout"])
        buttons = list(self.buttons.values())
        controls = [  # above all text, so that no button moves between the two halves of a double click
            wrapping_row(buttons[:6]),
            wrapping_row([self.devices, self.mesh, self.processes]),
            wrapping_row(buttons[6:]),
        ]
        readings = [self.summary, self.error, self.picture, self.checkpoints, self.profile, self._layout]
        super().__init__("Control panel", controls + readings, _how_to_reconnect(run.directory))
        self._pending: dict[str, concurrent.futures.Future[Any]] = {}
        self._clicked_at: dict[str, float] = {}
        self._refusal = self._measured = ""
        self._drawn = self._placed = self._failure = self._layout_written = None  # type: Any
        self._task: asyncio.Task[None] | None = None
        self._cells = HomeCells(self._rest)
        for name, button in self.buttons.items():
            button.on_click(functools.partial(self._click, name))
        self.devices.observe(self._offer_meshes, "value")
        self._wake()

    def _ipython_display_(self) -> None:
        self._wake()
        super()._ipython_display_()

    def _wake(self) -> None:
        self._cells.add_present()
        self.refresh()
        with contextlib.suppress(RuntimeError):  # outside a kernel there is no event loop, and no one to watch
            self._task = self._task or asyncio.get_running_loop().create_task(self._keep_fresh())

    def _rest(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = None
        self._switch_off("this panel is at rest, since its cell was run again or deleted.")

    def _switch_off(self, why: str, error: str = "") -> None:
        for button in self.buttons.values():
            button.disabled = True
        self.summary.value = f"<b>{as_html(self.run.directory.name)}</b>: {why}"
        self.error.value = error and as_html(error, error=True)
        self.checkpoints.value = ""

    def _offer_meshes(self, _: Any = None) -> None:
        if (devices := self.devices.value) is None:
            return
        config = self.run.config
        self.mesh.options = mesh_choices(config, self.run.status.mesh or config.placement.mesh, devices)
        self.mesh.index = 0
        processes = self.processes.value or 1
        self.processes.options = [count for count in range(1, devices + 1) if devices % count == 0]
        self.processes.value = processes if devices % processes == 0 else 1

    def _follow_placement(self, status: Status) -> None:
        """Sets the choosers, and shows the layout, whenever the run has moved."""
        placed = (status.mesh, status.processes, status.capacity is None)
        self._follow_layout()
        if placed == self._placed:
            return
        self._placed = placed
        at_hand = default_devices()
        devices = status.devices or self.run.config.placement.devices or at_hand
        most = max(status.capacity or 0, devices, at_hand)
        self.devices.options = range(1, most + 1)
        self.devices.value = devices
        self._offer_meshes()
        self.processes.value = status.processes if status.processes in self.processes.options else 1

    def _follow_layout(self) -> None:
        """The layout is written when the step has been traced, which may be long after the status names a new mesh."""
        file = self.run.directory / "layout.json"
        if file.exists() and (written := file.stat().st_mtime_ns) != self._layout_written:
            self._layout_written = written
            heading, _, arrays = repr(self.run.layout()).partition("\n")
            self._layout.titles = [f"Layout: {heading}"]
            self.placement.value = as_html(arrays)

    def _click(self, name: str, _: Any) -> None:
        """Sends a command, unless the last one from this button is under way or was sent a moment ago.

        Disabling the button is not enough: the second click of a pair has left the browser by then.
        """
        if name in self._clicked_at:
            return
        self._clicked_at[name] = time.monotonic()
        self.buttons[name].disabled = True
        self._refusal = ""
        where = {"devices": self.devices.value, "mesh": self.mesh.value, "processes": self.processes.value}
        arguments = where if name in ("Start", "Resume", "Resize") else {}
        thread = concurrent.futures.ThreadPoolExecutor(1, "panel")
        command = self._measure if name == "Profile" else getattr(self.run, name.lower().replace(" ", "_"))
        self._pending[name] = thread.submit(command, **arguments)
        thread.shutdown(wait=False)

    def _measure(self) -> None:
        from workbench.programs.profiles.profile import load_profile

        folder = self.run.profile()
        self._measured = f"{load_profile(folder)}\nFor more, use wb.load_profile({json.dumps(str(folder))})."

    def _collect_commands(self) -> None:
        for name, command in list(self._pending.items()):
            if command.done() and (error := self._pending.pop(name).exception()):
                self._refusal = f"{name}: {error}"
                self._placed = None  # so that the choosers go back to the present placement
        for name, clicked_at in list(self._clicked_at.items()):
            if name not in self._pending and time.monotonic() > clicked_at + DOUBLE_CLICK_SECONDS:
                del self._clicked_at[name]

    def _enable_buttons(self, status: Status) -> None:
        local = status.launcher == "local"
        allowed = {
            "Remove worker": local and status.processes > 1,
            "Add worker": local and absent_workers(self.run.files) > 0,
        }
        for name, button in self.buttons.items():
            applies = status.state in _ENABLED_IN[name] and allowed.get(name, True)
            button.disabled = name in self._clicked_at or not applies

    def _problems(self, status: Status) -> list[str]:
        """Returns the run's failure or hang, any damage that it went past, and a refusal newer than the failure."""
        failure = status.message if status.state == "failed" else ""
        self._failure, known = (failure, status.updated), self._failure
        if failure and self._failure != known:
            self._refusal = ""
        self._collect_commands()
        repeats_failure = failure and self._refusal.endswith(failure)
        hang = hangs.describe_unpassed(self.run.files.events.read(), status.step)
        problems = [failure, "" if hang in status.message else hang, self.run.files.describe_damage()]
        problems += [] if repeats_failure else [self._refusal]
        return [problem for problem in problems if problem]

    def refresh(self, picture: bool = True) -> None:
        """Brings the panel up to date with the run directory. The saved summary keeps pace with the picture."""
        run = self.run
        try:
            run.files.check_in_place()
        except RunFailed as error:
            self.keep_summary(error)
            return self._switch_off("gone.", str(error))
        status = run.status
        problems = self._problems(status)
        self._enable_buttons(status)
        self._follow_placement(status)
        note = {"failed": "", "finished": status.message or _HOW_TO_GO_ON}.get(status.state, status.message)
        standing = f"{status.describe(run.config.train.steps)} {note}".strip()
        under_way = "".join(f" {name}…" for name in list(self._pending))
        self.summary.value = f"<b>{as_html(run.directory.name)}</b>: {as_html(standing + under_way)}"
        self.error.value = "".join(as_html(problem, error=True) for problem in problems)
        steps = f"Checkpoints: {', '.join(map(str, run.checkpoints[-20:])) or 'none'}"
        saved = ". ".join(filter(None, [steps, describe_mirror(run.files)]))
        self.checkpoints.value = as_html(saved)
        self.profile.value = self._measured and as_html(self._measured)
        if picture:
            rows = run.files.metrics.read()
            loss = [f"Training loss: {row['loss']:.3f}" for row in rows[-1:]]
            self.keep_summary("\n".join([f"{run.directory.name}: {standing}", *problems, *loss, saved]))
            self._draw((len(rows), len(run.files.events.read())))

    def _draw(self, progress: tuple[int, int]) -> None:
        if progress != self._drawn:
            self.picture.value = draw_live(self.run)._repr_png_()
            self._drawn = progress

    async def _keep_fresh(self) -> None:
        tick = 0
        while self.comm is not None:
            try:
                self.refresh(picture=(tick := tick + 1) % REFRESHES_PER_PICTURE == 0)
            except Exception as error:  # it would show nowhere else
                self.error.value = as_html(f"The panel cannot read the run: {error}", error=True)
            await asyncio.sleep(REFRESH_SECONDS)


def control_panel(run: Run) -> widgets.Widget:
    """Returns a panel that starts, pauses, checkpoints, resizes and stops `run`, with its live loss.

    Clicks wait for a cell that blocks, so follow a run with `await run.until(step)`. The panel rests when its cell
    is run again, and leaves a summary in the notebook for readers with no kernel.

    Args:
      run: A run in any state. The panel follows it, whoever else steers it.

    Returns:
      A widget.
    """
    if not isinstance(run, Run):
        raise wrong_type("run", "a run from wb.Run.create or wb.Run.open", run)
    return ControlPanel(run)
