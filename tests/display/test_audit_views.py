import dataclasses
import html.parser
import runpy

import numpy as np
import planted
import pytest
from helpers import needs_gpu_compiler
from legibility import assert_legible

import workbench as wb
from workbench.programs.figures import timeline
from workbench.programs.figures.page import audit_page
from workbench.programs.source_lines import Frame

MARKUP = "</pre><script>alert(1)</script> $x_1$ &amp;"


@pytest.fixture(scope="module")
def on_gpus():
    step, arguments, _ = planted.scanned("constraint")
    return wb.audit(step, *arguments)


@pytest.fixture
def with_markup(tmp_path):
    source = f"import jax\n\n\ndef gather(named):\n    return jax.reshard(2 * named[{MARKUP!r}], jax.P())\n"
    (tmp_path / "mine.py").write_text(source)
    x = planted.shaped(wb.make_mesh("x=2,y=4"), (16, 16), "x", "y")
    return wb.audit(runpy.run_path(str(tmp_path / "mine.py"))["gather"], {MARKUP: x})


@needs_gpu_compiler
@pytest.mark.parametrize(
    "view, says", [("timeline", "The longest waits"), ("memory", "stacked by a loop"), ("traffic", "params['up']")]
)
def test_each_view_is_legible(on_gpus, view, says):
    assert any(says in text for text in assert_legible(wb.show(on_gpus, view)))


@needs_gpu_compiler
def test_the_timeline_paints_as_much_waiting_as_the_report_has(on_gpus):
    painted = timeline._coverage(on_gpus.schedule, on_gpus, np.linspace(0, on_gpus.seconds, 50))
    waited = sum(before[-1] for (lane, _), before in painted.items() if lane == "waiting")
    assert waited == pytest.approx(on_gpus.waiting_seconds, rel=1e-3)


def test_a_cpu_has_memory_and_no_timeline(with_markup):
    assert wb.show(with_markup, "memory")._repr_png_()
    with pytest.raises(wb.WorkbenchError, match="needs a chip"):
        wb.show(with_markup, "timeline")


def test_the_explorer_draws_the_chosen_lines_collectives(with_markup):
    explorer = wb.audit_explorer(with_markup)
    label = explorer.line.label.replace("\N{NO-BREAK SPACE}", " ")
    assert label.startswith(f"{with_markup.bytes:,.0f} B") and MARKUP in label
    text, picture, *_ = explorer.details.children
    assert "all-gather" in text.value and bytes(picture.value).startswith(b"\x89PNG") and "<script" not in text.value
    explorer.line.index = 0
    assert "no collective" in explorer.details.children[0].value
    assert "0 collectives" in repr(wb.audit_explorer(wb.audit(lambda x: -x, np.ones(4))))


def test_the_page_stands_alone_and_its_text_stays_text(with_markup):
    tags, texts = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(audit_page(with_markup, MARKUP, with_markup.compare(with_markup)))
    assert not {"script", "link", "a"} & {tag for tag, _ in tags} and any(
        MARKUP in text and "reshard" in text for text in texts
    )
    assert [attributes["src"][:15] for tag, attributes in tags if tag == "img"] == ["data:image/png;"] * 2


def test_a_report_from_elsewhere_shows_no_file_but_python_source(with_markup, tmp_path):
    (tmp_path / "secrets.txt").write_text("password")
    for name in ("secrets.txt", "gone.py"):
        moved = [dataclasses.replace(c, frame=Frame(str(tmp_path / name), 1)) for c in with_markup.collectives]
        page = audit_page(dataclasses.replace(with_markup, collectives=tuple(moved)), "")
        assert "password" not in page and "not on this machine" in page
