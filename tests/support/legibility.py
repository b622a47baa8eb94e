"""What makes a figure legible in half a window."""

import itertools
import re

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

COLUMN_PIXELS = 528


def drawn_texts(figure):
    """The texts that a rendering really paints, with their boxes."""
    painted = {}
    with pytest.MonkeyPatch.context() as patch:
        paint = Text.draw

        def recording(text, renderer):
            paint(text, renderer)
            if text.get_visible() and text.get_text().strip():
                painted[text] = text.get_window_extent(renderer)

        patch.setattr(Text, "draw", recording)
        FigureCanvasAgg(figure).draw()
    return painted


def assert_legible(figure):
    painted = drawn_texts(figure)
    for text, box in painted.items():
        assert text.get_fontsize() / 72 * COLUMN_PIXELS / figure.get_figwidth() >= 9.5, text
        assert all(figure.bbox.padded(2).contains(*corner) for corner in box.corners()), f"{text} is cut off"
        assert not re.search(r"\de[+-]\d|\b1 (collective|array|step)s", text.get_text())
    for (first, box), (second, other) in itertools.combinations(painted.items(), 2):
        assert not box.padded(-1).overlaps(other.padded(-1)), f"{first} overlaps {second}"
    return [text.get_text() for text in painted]
