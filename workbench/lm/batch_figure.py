"""The picture of a batch: which of its tokens are scored, and where its documents begin."""

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from workbench.display import style
from workbench.display.style import Figure, new_figure
from workbench.lm.shown_batch import ShownBatch

MAX_ROWS = 32
_KINDS = {"padding": style.EMPTY, "only read": style.ORANGE, "scored": style.BLUE}


def draw_batch(batch: ShownBatch) -> Figure:
    tokens, scored, documents = (array[:MAX_ROWS] for array in (batch.tokens, batch.scored, batch.documents))
    notes = ["A black line begins a document, which attends to nothing before it."]
    notes += [f"It shows the first {MAX_ROWS} of {len(batch.tokens):,} rows."] * (len(batch.tokens) > MAX_ROWS)
    with new_figure(f"A batch: {batch.summary}", 1.2 + 0.16 * len(tokens), notes) as figure:
        axes = figure.subplots()
        colors = np.array([to_rgb(color) for color in _KINDS.values()])
        axes.imshow(colors[(tokens >= 0).astype(int) + scored], aspect="auto", interpolation="nearest")
        rows, starts = np.nonzero(np.diff(documents))
        axes.vlines(starts + 0.5, rows - 0.5, rows + 0.5, color="black", linewidth=1.5)
        axes.hlines(np.arange(len(tokens) - 1) + 0.5, -0.5, tokens.shape[1] - 0.5, color="white")
        axes.set(xlabel="token", ylabel="row")
        axes.yaxis.set_major_locator(MaxNLocator(8, integer=True))
        handles = [Patch(color=color, label=label) for label, color in reversed(_KINDS.items())]
        axes.legend(handles=handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)
    return figure
