"""Gathers the README, the manual and the notebooks in one folder, from which MkDocs builds the site.

They keep their places, so the links that work between plain files work on the site too.
"""

import re
import shutil
from pathlib import Path

import nbformat
from nbconvert import MarkdownExporter

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "build" / "site-source"


def write_page(path: Path, text: str) -> None:
    path.write_text(re.sub(r"\]\((?!http)([^)]+)\.ipynb\)", r"](\1.md)", text), "utf-8")


def convert(notebook: Path) -> None:
    """Writes a notebook as a page, with its saved outputs. Nothing is run."""
    text, resources = MarkdownExporter().from_notebook_node(nbformat.read(notebook, 4), {"unique_key": notebook.stem})
    text = re.sub(r"<style scoped>.*?</style>", "", text, flags=re.DOTALL)
    text = text.replace(
        '<table border="1" class="dataframe">', "<table>"
    )  # the theme styles only a table without class
    write_page(SOURCE / "notebooks" / f"{notebook.stem}.md", text)
    for name, picture in resources["outputs"].items():
        (SOURCE / "notebooks" / name).write_bytes(picture)


def main() -> None:
    shutil.rmtree(SOURCE, ignore_errors=True)
    shutil.copytree(ROOT / "docs", SOURCE / "docs", ignore=shutil.ignore_patterns("tools"))
    for name in ("README.md", "CHANGELOG.md"):
        shutil.copy(ROOT / name, SOURCE)
    for page in SOURCE.rglob("*.md"):
        write_page(page, page.read_text("utf-8"))
    (SOURCE / "notebooks").mkdir()
    for example in (ROOT / "notebooks").glob("*.py"):
        shutil.copy(example, SOURCE / "notebooks")
    for notebook in (ROOT / "notebooks").glob("*.ipynb"):
        convert(notebook)


if __name__ == "__main__":
    main()
