"""The report of an audit, and the JSON file in which it is saved."""

import dataclasses
import json
import os
import pkgutil
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from workbench.arguments import check_path, expand_home, wrong_type
from workbench.disk import write_atomically
from workbench.errors import WorkbenchError
from workbench.programs import rows
from workbench.programs.comparison import Comparison, compare
from workbench.programs.records import ProgramFacts
from workbench.units import format_bytes

FORMAT = 1
MAX_FILE_BYTES = 2**30
_KEY = "workbench_audit"
R = TypeVar("R", bound=ProgramFacts)


def save(report: ProgramFacts, path: str | os.PathLike[str]) -> None:
    check_path("The report's path", path)
    target = expand_home(path)
    if target.is_dir():
        raise WorkbenchError(f"{target} is a folder. Name a file for the report, such as {target / 'audit.json'}.")
    if target.suffix.lower() in (".html", ".htm"):
        text = pkgutil.resolve_name("workbench.programs.figures.page:audit_page")(report, f"Audit: {target.stem}")
    else:
        text = json.dumps({_KEY: FORMAT, "report": pydantic.TypeAdapter(type(report)).dump_python(report)}) + "\n"
    target.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(target, text.encode(errors="backslashreplace").decode())


def text_of(path: Path) -> str:
    if not path.is_file():
        raise WorkbenchError(f"There is no file {path}.")
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise WorkbenchError(f"{path} has {format_bytes(size)}, and an audit reads {format_bytes(MAX_FILE_BYTES)}.")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError:
        raise WorkbenchError(f"{path} is not UTF-8 text. An audit reads neither protos nor archives.") from None


def load(file: str | os.PathLike[str], kind: type[R]) -> R:
    path = expand_home(file)
    text = text_of(path)
    try:
        content = json.loads(text)
        if _KEY not in content:
            raise WorkbenchError(f"{path} is JSON, but not a report from report.save() or workbench audit --save.")
        if content[_KEY] != FORMAT:
            raise WorkbenchError(f"{path} has format {content[_KEY]!r:.20}, which needs a newer workbench.")
        return pydantic.TypeAdapter(kind).validate_python(content["report"])
    except WorkbenchError:
        raise
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise WorkbenchError(f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise WorkbenchError(f"{path} is damaged: {error}") from None


@dataclasses.dataclass(frozen=True, repr=False)
class Report(ProgramFacts):
    """What a program does on each device. docs/audit.md describes its fields."""

    def table(self, grouped: bool = False) -> Any:
        """Returns a DataFrame with one row per collective, in the program's order.

        If `grouped`, it has the printed report's rows: one for each array, equal ones merged, the largest first.
        """
        return rows.grouped_table(self) if grouped else rows.plain_table(self)

    def memory(self) -> Any:
        """Returns a DataFrame of the arrays that are alive at the peak, the largest first.

        Shapes and bytes are one device's. If the compiler's plan leaves gaps between them, one row has those bytes.
        """
        return rows.memory_table(self)

    def compare(self, baseline: "Report | str | os.PathLike[str]") -> Comparison:
        """Returns what was added, was removed and grew since `baseline`, which is a report or a saved one's path."""
        if isinstance(baseline, str | os.PathLike):
            baseline = load(baseline, Report)
        if not isinstance(baseline, Report):
            raise wrong_type("The baseline", "a report, or the path of a saved one", baseline)
        return compare(self, baseline)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as JSON, for `wb.load_audit`. That names source files and lines, and holds no code.

        A name that ends in `.html` gets a page instead, with the figures and the source of the costly lines.
        """
        save(self, path)

    def __repr__(self) -> str:
        return rows.describe(self)
