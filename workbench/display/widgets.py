"""What all widgets share: rows that wrap, escaped text, a summary for readers without a kernel, and their cells."""

import html
import re
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets
from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle, display

_LINES = "white-space: pre-wrap; overflow-wrap: anywhere; line-height: 1.4;"
# Red text is hard to read in the dark theme, so an error has a red bar and the theme's own text.
_ERROR = "display: block; border-left: 4px solid var(--jp-error-color1, #b00); padding-left: 8px;"
# A connected widget hides its summary: in JupyterLab only the one below it, since a copy may be open in another tab.
_LIVE_STYLE = """<style>
.{live} .widget-html > .widget-html-content {{line-height: 1.4}}
.jp-OutputArea-child:has(.{live}:not(.jupyter-widgets-disconnected)) + :has(.{saved}) {{display: none}}
body:has(.{live}:not(.jupyter-widgets-disconnected)) .{saved}:not(.jp-OutputArea *) {{display: none}}
</style>"""
# The summary hides what JupyterLab shows of a widget that has no kernel.
_HIDE_DEAD_WIDGET = """<style>
.jp-OutputArea-child:has(+ * .{saved}):not(:has(.{live}:not(.jupyter-widgets-disconnected))) {{display: none}}
</style>"""


def _request(shell: Any) -> dict[str, Any]:
    """Returns the message that asked the kernel to run the present cell. A terminal has none."""
    return shell.get_parent() if hasattr(shell, "get_parent") else {}


class HomeCells:
    """The cells that made or showed a widget. Each is known by its id, or by its code where the client sends none.

    Args:
      on_abandoned: Called when the last of them is run again, or has been deleted.
    """

    def __init__(self, on_abandoned: Callable[[], None]):
        self._on_abandoned = on_abandoned
        self._shell = get_ipython()
        self._cells: set[str] = set()

    def add_present(self) -> None:
        """Adds the cell that is running, if there is one."""
        request = _request(self._shell)
        cell = request.get("metadata", {}).get("cellId") or request.get("content", {}).get("code")
        if self._shell and cell:
            self._cells.add(cell)
            self._shell.events.register("pre_run_cell", self._before_cell)  # IPython registers a callback only once

    def _before_cell(self, info: Any) -> None:
        deleted = _request(self._shell).get("metadata", {}).get("deletedCells", [])
        self._cells -= {info.cell_id or info.raw_cell, *deleted}
        if self._shell and not self._cells:
            self._shell.events.unregister("pre_run_cell", self._before_cell)
            self._on_abandoned()


def as_html(text: object, error: bool = False) -> str:
    """Returns text that stays text. Each `$` stands alone, or JupyterLab would typeset what lies between two."""
    safe = re.sub(r"[$\\]", r"<span>\g<0></span>", html.escape(str(text)))
    return f'<span class="tex2jax_ignore mathjax_ignore" style="{_LINES}{_ERROR * error}">{safe}</span>'


def wrapping_row(children: Sequence[widgets.Widget]) -> widgets.HBox:
    """Returns a row that goes on to another line where the column is narrow."""
    return widgets.HBox(list(children), layout={"flex_flow": "row wrap"})


def fitted(width: str = "auto") -> dict[str, Any]:
    """Returns the options of a field whose label is never cut, and which is never wider than the column."""
    return {"style": {"description_width": "auto"}, "layout": {"width": width, "max_width": "calc(100% - 4px)"}}


def new_picture() -> widgets.Image:
    """Returns a place for a figure's PNG, which shrinks with the column."""
    layout = {"max_width": "min(100%, 660px)", "align_self": "flex-start", "margin": "4px 0"}
    return widgets.Image(format="png", layout=layout)


class SummarizedBox(widgets.VBox):
    """A widget that leaves a summary in the notebook, which shows wherever the widget cannot.

    The summary is an output of its own: JupyterLab does not fall back on a widget's text, and updating that text
    would rebuild the widget under the reader's hands.

    Args:
      title: What the widget is, such as "Reshard explorer".
      children: Its rows.
      reconnect: How to get the live widget back.
    """

    def __init__(
        self, title: str, children: Sequence[widgets.Widget], reconnect: str = "Run this cell to use it."
    ) -> None:
        self._title, self._reconnect = title, reconnect
        self._saved_text = ""
        self._saved_outputs: list[DisplayHandle] = []
        stylesheet = widgets.HTML(layout={"display": "none"})
        super().__init__([*children, stylesheet])
        self._classes = {"live": f"wb-live-{self.model_id}", "saved": f"wb-saved-{self.model_id}"}
        self.add_class(self._classes["live"])
        stylesheet.value = _LIVE_STYLE.format(**self._classes)

    def keep_summary(self, text: object) -> None:
        """Sets what a reader with no kernel sees. Call it whenever what the widget shows has changed."""
        if str(text) == self._saved_text:
            return
        self._saved_text = str(text)
        for output in self._saved_outputs:
            output.update(self._summary_bundle(), raw=True)

    def __repr__(self) -> str:
        return f"{self._saved_text}\n\nThis is the saved summary of a live widget. {self._reconnect}".strip()

    def _summary_bundle(self) -> dict[str, str]:
        page = f'<div class="{self._classes["saved"]}">{as_html(repr(self))}</div>'
        return {"text/plain": repr(self), "text/html": page + _HIDE_DEAD_WIDGET.format(**self._classes)}

    def _ipython_display_(self) -> None:
        display(self._repr_mimebundle_() | {"text/plain": self._title}, raw=True)
        if output := display(self._summary_bundle(), raw=True, display_id=True):
            self._saved_outputs.append(output)
