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

BEST = "the best"
_LISTED = 3
_OFFERED = 8


def _menu(ranking: Any) -> tuple[tuple[str, str], ...]:
    """Returns the label and the value of the best few meshes, and of those with a single axis."""
    rows = [row for row in ranking.itertuples() if row.Index < _OFFERED or "," not in row.mesh]
    return ((BEST, BEST), *((f"{row.mesh} ({'fits' if row.fits else 'does not fit'})", row.mesh) for row in rows))


def _describe(row: Any) -> str:
    speed = f"{style.number(row.predicted_seconds)} s a step" if row.fits else "does not fit"
    why = f". {row.why}" if row.Index else ""
    return f"{row.Index + 1}. {row.mesh}: {speed}, with microbatches={row.microbatches}, remat={row.remat}{why}"


class SizingExplorer(SummarizedBox):
    """Each ranking gets a new menu of meshes.

    A browser sends a pick as a position in the menu. If a ranking changed the menu, a pick that was made while it ran
    would land on another mesh.
    """

    def __init__(self, config: Any, devices: int, hardware: Any):
        configs = {name: name for name in sections.named_configs()}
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
        self._chosen = BEST
        self._fields = wrapping_row([self.model, self.chip, self.devices, self.mesh])
        super().__init__("Sizing explorer", [self._fields, self.ranks, self.picture, self.note])
        for chooser in (self.model, self.chip, self.devices):
            chooser.observe(self._rank, "value")
        self._rank()

    def _new_ranking(self, model: str, devices: int, chip: str) -> Any:
        return rank_meshes(self._configs[model], devices, self._chips[chip])

    def _ranked(self) -> Any:
        return self._ranking(self.model.value, self.devices.value, self.chip.value)

    def _rank(self, _: Any = None) -> None:
        self.mesh.disabled = True
        self.ranks.value = as_html("Ranking meshes…")
        try:
            self._ranked()
        except WorkbenchError as error:
            self.ranks.value = ""
            self.picture.layout.display = "none"
            self.note.value = as_html(error, error=True)
            self.keep_summary(error)
            return
        self._offer()

    def _offer(self) -> None:
        """Shows a new menu, which keeps the chosen mesh if that is among its entries."""
        options = _menu(self._ranked())
        value = self._chosen if self._chosen in dict(options).values() else BEST
        self.mesh = widgets.Dropdown(options=options, value=value, description="mesh", **fitted("380px"))
        self.mesh.observe(self._pick, "value")
        self._fields.children = (self.model, self.chip, self.devices, self.mesh)
        self._draw()

    def _pick(self, change: Any) -> None:
        self._chosen = change.new
        if change.owner is self.mesh:
            self._draw()
        elif not self.mesh.disabled:
            self._offer()

    def _draw(self) -> None:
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
