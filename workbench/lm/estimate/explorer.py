"""A widget for trying out run sizes."""

import functools
from typing import Any

import ipywidgets as widgets

from workbench.arguments import check_whole
from workbench.devices.hardware import CHIPS, find_hardware
from workbench.display import style
from workbench.display.widgets import SummarizedBox, as_html, fitted, new_picture, wrapping_row
from workbench.errors import WorkbenchError
from workbench.lm.estimate.figure import draw_estimate
from workbench.lm.estimate.predictions import MAX_CHIPS, estimate
from workbench.lm.estimate.ranking import rank_meshes
from workbench.runs.config import load_config
from workbench.settings import sections
from workbench.sharding.mesh_sizes import parse_sizes

BEST = "the best"
_LISTED = 3


def _menu_order(mesh: str) -> tuple[int, list[str], list[int]]:
    sizes = parse_sizes(mesh)
    return len(sizes), list(sizes), list(sizes.values())


def _describe(row: Any) -> str:
    speed = f"{style.number(row.predicted_seconds)} s a step" if row.fits else "does not fit"
    why = f". {row.why}" if row.Index else ""
    return f"{row.Index + 1}. {row.mesh}: {speed}, with microbatches={row.microbatches}, remat={row.remat}{why}"


class SizingExplorer(SummarizedBox):
    """The menu of meshes is in a fixed order, and the ranking is text below it.

    A browser sends a pick as a position in the menu. If a ranking reordered the menu, a pick that was made while it
    ran would land on another mesh.
    """

    def __init__(self, config: Any, devices: int, hardware: Any):
        configs = {path.stem: path.stem for path in sorted(sections.bundled("configs").glob("*.yaml"))}
        given = config if isinstance(config, str) and config in configs else "your config"
        self._configs = configs | {given: load_config(config)}
        chip = hardware if isinstance(hardware, str) and hardware in CHIPS else "your hardware"
        self._chips = CHIPS | {chip: hardware}
        self._ranking = functools.cache(self._new_ranking)
        counts = sorted({devices, *(2**n for n in range(15))})
        self.model = widgets.Dropdown(options=list(self._configs), value=given, description="model", **fitted())
        self.chip = widgets.Dropdown(options=list(self._chips), value=chip, description="chip", **fitted())
        self.devices = widgets.Dropdown(options=counts, value=devices, description="chips", **fitted())
        self.mesh = widgets.Dropdown(options=[BEST], description="mesh", **fitted())
        self.ranks = widgets.HTML()
        self.picture = new_picture()
        self.note = widgets.HTML()
        fields = wrapping_row([self.model, self.chip, self.devices, self.mesh])
        super().__init__("Sizing explorer", [fields, self.ranks, self.picture, self.note])
        for chooser in (self.model, self.chip, self.devices):
            chooser.observe(self._rank, "value")
        self.mesh.observe(self._draw, "value")
        self._rank()

    def _new_ranking(self, model: str, devices: int, chip: str) -> Any:
        return rank_meshes(self._configs[model], devices, self._chips[chip])

    def _ranked(self) -> Any:
        return self._ranking(self.model.value, self.devices.value, self.chip.value)

    def _rank(self, change: Any = None) -> None:
        self.mesh.disabled = change is None or change.owner is not self.chip  # only a chip leaves the menu as it is
        self.ranks.value = as_html("Ranking meshes…")
        try:
            meshes = sorted(self._ranked().mesh, key=_menu_order)
        except WorkbenchError as error:
            self.mesh.disabled = True
            self.ranks.value = ""
            self.picture.layout.display = "none"
            self.note.value = as_html(error, error=True)
            self.keep_summary(error)
            return
        self._offer((BEST, *meshes))
        self.mesh.disabled = False
        self._draw()

    def _offer(self, options: tuple[str, ...]) -> None:
        """Keeps the chosen mesh if it is still among them."""
        if options == self.mesh.options:
            return
        chosen = self.mesh.value
        self.mesh.unobserve(self._draw, "value")
        self.mesh.options = options
        self.mesh.value = chosen if chosen in options else BEST
        self.mesh.observe(self._draw, "value")

    def _draw(self, _: Any = None) -> None:
        if self.mesh.disabled:
            return
        rows = list(self._ranked().itertuples())
        chosen = next((row for row in rows if row.mesh == self.mesh.value), rows[0])
        best_settings = {"train.microbatches": chosen.microbatches, "model.remat": chosen.remat}
        config = load_config(self._configs[self.model.value], best_settings)
        predicted = estimate(config, chosen.mesh, self._chips[self.chip.value])
        ranks = "\n".join(_describe(row) for row in rows if row.Index < _LISTED or row is chosen)
        self.ranks.value = as_html(ranks)
        self.picture.value = draw_estimate(predicted)._repr_png_()
        self.picture.layout.display = None
        self.note.value = as_html(predicted)
        self.keep_summary(f"{ranks}\n{predicted}")


def sizing_explorer(config: Any = "llama-70b", devices: int = 256, hardware: Any = "h100") -> widgets.Widget:
    """Returns a widget in which to choose a model, a chip and a mesh, and to see the prediction.

    Each mesh is shown at the microbatches and remat that `rank_meshes` finds for it.

    Args:
      config, devices, hardware: What is chosen at first, as for `rank_meshes`.

    Returns:
      A widget.
    """
    find_hardware(hardware)
    return SizingExplorer(config, check_whole("devices", devices, most=MAX_CHIPS), hardware)
