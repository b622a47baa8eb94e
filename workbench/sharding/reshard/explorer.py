"""A widget for trying out reshards."""

import ast
import re
from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets

from workbench.arguments import wrong_type
from workbench.display.widgets import SummarizedBox, as_html, fitted, new_picture, wrapping_row
from workbench.errors import WorkbenchError
from workbench.sharding.mesh_sizes import format_sizes
from workbench.sharding.reshard.figure import draw_stage
from workbench.sharding.reshard.plan import ReshardPlan, plan_reshard
from workbench.sharding.specs import Axes
from workbench.units import format_bytes

MAX_FIELD_LENGTH = 300
_SPEC_HELP = "Write an entry per dimension, such as: y, None, (x, z)"


def _parse_shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[\d\s,x×()\[\]]*", text) or re.search(r"(?<!\d)0\d", text):
        raise WorkbenchError(f"{text!r} is not a shape. Write each size in plain digits, such as: 16, 1024, 16")
    return tuple(map(int, re.findall(r"\d+", text)))


def _parse_entry(entry: Any, text: str) -> Axes:
    if entry == "None":
        return ()
    axes = tuple(entry) if isinstance(entry, tuple | list) else (entry,)
    if not all(isinstance(axis, str) and axis != "None" for axis in axes):
        raise WorkbenchError(f"{text!r} is not a spec: the axes of one dimension can only be names. {_SPEC_HELP}")
    return axes


def _parse_spec(text: str, rank: int) -> list[Axes]:
    """Reads `y, None, (x, z)`, with or without quotes, and with `P(...)` or brackets around it."""
    unquoted = re.sub(r"""['"]""", "", text).strip()
    call = re.fullmatch(r"(?:\w+\.)*(?:P|PartitionSpec)\((.*)\)", unquoted)
    quoted = re.sub(r"\w+", r"'\g<0>'", call[1] if call else unquoted)
    try:
        entries = ast.literal_eval(f"[{quoted}]")
        if re.search(r"'\s+'", quoted):  # Python would join the two names
            raise ValueError
    except (ValueError, SyntaxError, TypeError):
        raise WorkbenchError(f"{text!r} is not a spec. {_SPEC_HELP}") from None
    if not call and len(entries) == 1 and isinstance(inside := entries[0], tuple | list):
        only_names = all(isinstance(entry, str) and entry != "None" for entry in inside)
        if not only_names:
            entries = inside
        elif len(inside) > 1 and rank > 1:
            names = ", ".join(inside)
            raise WorkbenchError(
                f"{text!r} can be read in two ways. For an axis on each dimension, write: {names}\n"
                f"For all of them on the first, write: ({names}), None"
            )
    return [_parse_entry(entry, text) for entry in entries]


def _spec_text(dimensions: Sequence[Axes]) -> str:
    return ", ".join(f"({', '.join(axes)})" if len(axes) > 1 else axes[0] if axes else "None" for axes in dimensions)


class ReshardExplorer(SummarizedBox):
    def __init__(self, plan: ReshardPlan):
        self.plan = plan
        values = {
            "mesh": format_sizes(plan.source.mesh),
            "shape": ", ".join(map(str, plan.source.shape)),
            "source": _spec_text(plan.source.dimensions),
            "target": _spec_text(plan.target.dimensions),
        }
        self.fields = {
            name: widgets.Text(value, description=name, continuous_update=False, **fitted("220px"))
            for name, value in values.items()
        }
        self.stage = widgets.IntSlider(description="step", **fitted("300px"))
        self._play = widgets.Play(interval=1200)
        self.picture = new_picture()
        self.note = widgets.HTML()
        self._stepper = wrapping_row([self._play, self.stage])
        rows = [wrapping_row(list(self.fields.values())), self._stepper, self.picture, self.note]
        super().__init__("Reshard explorer", rows)
        widgets.link((self._play, "value"), (self.stage, "value"))
        self.stage.observe(self._draw, "value")
        for field in self.fields.values():
            field.observe(self._replan, "value")
        self._replan()

    def _typed_plan(self) -> ReshardPlan:
        typed = {name: field.value for name, field in self.fields.items()}
        for name, text in typed.items():
            if len(text) > MAX_FIELD_LENGTH:
                raise WorkbenchError(f"The {name} can have {MAX_FIELD_LENGTH} characters, and has {len(text):,}.")
        shape = _parse_shape(typed["shape"])
        source = _parse_spec(typed["source"], len(shape))
        target = _parse_spec(typed["target"], len(shape))
        return plan_reshard(shape, source, target, typed["mesh"], self.plan.source.dtype)

    def _replan(self, _: Any = None) -> None:
        try:
            self.plan = self._typed_plan()
        except WorkbenchError as error:
            self._tell(error, error=True)
            return
        self._move_to_last_stage()
        self._draw()
        self._tell(self.plan)
        xla = self.plan.xla()  # last, since its helper process may have to start
        means = ", ".join(xla.collectives) or "no collective"
        outcome = xla.error or f"XLA on {xla.target}: {format_bytes(xla.bytes or 0)}, by {means}"
        self._tell(f"{self.plan}\n  {outcome}")

    def _tell(self, text: object, error: bool = False) -> None:
        """An error hides the picture, which is of an earlier plan."""
        self.note.value = as_html(text, error)
        for part in (self._stepper, self.picture):
            part.layout.display = "none" if error else None
        self.keep_summary(text)

    def _move_to_last_stage(self) -> None:
        last = len(self.plan.steps)
        self.stage.unobserve(self._draw, "value")
        self.stage.max = self._play.max = max(last, self.stage.value)
        self.stage.value = self.stage.max = self._play.max = last
        self.stage.observe(self._draw, "value")

    def _draw(self, _: Any = None) -> None:
        self.picture.value = draw_stage(self.plan, self.stage.value)._repr_png_()


def reshard_explorer(plan: ReshardPlan | None = None) -> widgets.Widget:
    """Returns a widget in which to choose a mesh, a shape and two specs, and to step or play through the plan.

    Args:
      plan: The plan to start from. By default, a small example.

    Returns:
      A widget.
    """
    if not isinstance(plan, ReshardPlan | None):
        raise wrong_type("plan", "a plan from wb.plan_reshard", plan)
    return ReshardExplorer(plan or plan_reshard((16, 16), ("x", None), (None, ("y", "x")), "x=2,y=4"))
