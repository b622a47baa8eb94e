"""Writes the reference pages from the code: api.md, config.md and commands.md. `make docs` runs it.

Each page keeps its introduction, which is the text above the marker.
"""

import ast
import inspect
import itertools
import re
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic
import typer
import yaml

import workbench as wb
from workbench.cli import app
from workbench.lm.config import LanguageConfig
from workbench.lm.estimate.predictions import Estimate
from workbench.lm.model.config import RopeScaling
from workbench.lm.shown_batch import ShownBatch
from workbench.programs.planning.plan import Plan
from workbench.programs.profiles.profile import Profile
from workbench.programs.report import Report
from workbench.runs.directory.status import Status
from workbench.runs.record import Position
from workbench.runs.sweeps.results import Sweep
from workbench.runs.task import Fork, RunView, Snapshot
from workbench.sharding.all_reduce.record import AllReduceRecord
from workbench.sharding.layout import ArrayLayout, TreeLayout
from workbench.sharding.reshard.plan import ReshardPlan

DOCS = Path(__file__).parents[1]
MARKER = "<!-- `make docs` writes the rest of this page from the code. -->"
SUBJECTS = {
    "Meshes, layouts and reshards": "setup make_mesh filter_spec resolve_spec layout plan_reshard",
    "Planning": "autoshard",
    "Audits": "audit load_audit diagnose verify train_step",
    "Traces": "profile load_profile",
    "Estimates": "estimate rank_meshes Hardware",
    "Optimizers": "sharded_muon scale_by_sharded_muon per_matrix MatrixAxes",
    "Runs and sweeps": "load_config Run sweep",
    "Your own model or task": "Task Config Section Key Inputs Batch attention constrain Maximum",
    "Other people's checkpoints": "inspect_checkpoint restore_checkpoint",
    "All-reduce": "all_reduce measure_all_reduce load_all_reduce load_workload",
    "Figures and widgets": "show control_panel audit_explorer reshard_explorer sizing_explorer mark",
    "Errors": "WorkbenchError RunFailed",
}
RESULTS = {  # with their public methods
    ArrayLayout: "grid replicas blocks",
    TreeLayout: "table",
    ReshardPlan: "apply xla",
    Report: "table memory compare save",
    Plan: "table",
    Profile: "table",
    Estimate: "off_peak step_seconds tokens_per_second bound",
    Status: "phase",
    ShownBatch: "",
    RunView: "",
    Position: "",
    Fork: "",
    Snapshot: "last_mesh restore read call",
    Sweep: "runs table over_seeds best",
    AllReduceRecord: "table fastest crossovers fit describe_fit describe_skipped hardware save",
}
METHODS = RESULTS | {wb.Run: " ".join(key for key in vars(wb.Run) if not key.startswith("_")), wb.Batch: "of"}
METHODS[wb.Task] = " ".join(key for key in vars(wb.Task) if key[0] != "_" and inspect.isroutine(getattr(wb.Task, key)))
LISTS = {"Args": "Arguments", "Attributes": "Attributes", "Raises": "Raises"}
LONGEST_DEFAULT = 40
SECTIONS = ["model", "data", "optimizer", "train", "checkpoint", "placement", "elastic"]


def one_line(text: str) -> str:
    return " ".join(text.split())


def docstring_blocks(thing: Any) -> Iterator[str]:
    """Turns a docstring in Google's style into Markdown."""
    summary, *sections = re.split(r"^(\w+):\n", inspect.getdoc(thing) or "", flags=re.MULTILINE)
    yield summary.strip()
    for title, indented in zip(sections[::2], sections[1::2]):
        body = textwrap.dedent(indented).strip()
        if title in LISTS:
            entries = (one_line(entry).partition(": ") for entry in re.split(r"\n(?=\S)", body))
            yield f"**{LISTS[title]}**"
            yield "\n".join(f"- `{names}`: {meaning}" for names, _, meaning in entries)
        elif title == "Example":
            yield f"```pycon\n{body}\n```"
        else:
            yield f"**{title}** {one_line(body[0].lower() + body[1:])}"


def call_of(name: str, function: Any) -> str:
    """Returns the signature without its annotations."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    call = textwrap.fill(f"{name}{inspect.Signature(bare)}", 100, subsequent_indent="    ")
    return f"```text\n{call}\n```"


def described(name: str, thing: Any) -> Iterator[str]:
    yield f"### {name}"
    if not inspect.isclass(thing):
        yield call_of(name, thing)
    yield from docstring_blocks(thing)
    for key in METHODS.get(thing, "").split():
        yield f"#### {thing.__name__}.{key}"
        if callable(member := getattr(thing, key)):
            yield call_of(key, member)
        yield from docstring_blocks(member)


def api() -> Iterator[str]:
    for subject, names in SUBJECTS.items():
        yield f"## {subject}"
        for name in names.split():
            yield from described(f"wb.{name}", getattr(wb, name))
    yield "## Results"
    yield "The functions above return these, or pass them to a task. You do not construct them yourself."
    for result in RESULTS:
        yield from described(result.__name__, result)


def field_docstrings(section: type) -> dict[str, str]:
    """Returns the docstring of each of a section's keys, those that it inherits first."""
    owners = [owner for owner in reversed(section.__mro__) if owner.__module__.startswith("workbench")]
    statements = [statement for owner in owners for statement in ast.parse(inspect.getsource(owner)).body[0].body]
    return {
        field.target.id: one_line(after.value.value)
        for field, after in itertools.pairwise(statements)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def types_in(annotation: Any) -> list[Any]:
    return [annotation, *(inner for part in typing.get_args(annotation) for inner in types_in(part))]


def default_of(field: pydantic.fields.FieldInfo) -> str:
    if field.is_required():
        return "required"
    text = yaml.safe_dump(field.default, default_flow_style=True).removesuffix("...\n").strip()
    return f"`{text}`" if len(text) <= LONGEST_DEFAULT else "see above"


def key_rows(prefix: str, section: type[pydantic.BaseModel]) -> Iterator[str]:
    for name, meaning in field_docstrings(section).items():
        field = section.model_fields[name]
        parts = types_in(field.annotation)
        choices = [f"`{part}`" for part in parts if isinstance(part, str)]
        among = f" The choices are {', '.join(choices)}." if choices else ""
        yield f"| `{prefix}{name}` | {default_of(field)} | {meaning}{among} |"
        for part in parts:
            if inspect.isclass(part) and issubclass(part, pydantic.BaseModel) and part is not RopeScaling:
                is_list = typing.get_origin(field.annotation) is tuple
                yield from key_rows(f"{prefix}{name}{'[]' * is_list}.", part)


def key_table(prefix: str, section: type[pydantic.BaseModel]) -> str:
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *key_rows(prefix, section)])


def config() -> Iterator[str]:
    yield "## seed"
    yield key_table("", LanguageConfig)
    for name in sorted(set(LanguageConfig.model_fields) - {"seed"}, key=SECTIONS.index):
        section = LanguageConfig.model_fields[name].annotation
        yield f"## {name}"
        yield inspect.getdoc(section)
        yield key_table(f"{name}.", section)


def commands() -> Iterator[str]:
    for name, command in typer.main.get_command(app).commands.items():
        if command.hidden:
            continue
        arguments = {each.metavar: each.help for each in command.params if each.param_type_name == "argument"}
        options = {each.opts[0]: each.help for each in command.params if each.opts[0][0] == "-" and not each.hidden}
        yield f"## workbench {name}"
        yield f"```text\n{' '.join(['workbench', name, *arguments])}\n```"
        yield one_line(command.help)
        yield "\n".join(f"- `{spelling}`: {meaning}" for spelling, meaning in (arguments | options).items())


def pages() -> dict[Path, str]:
    """Returns the text that each page should have."""
    texts = {}
    for blocks in (api, config, commands):
        path = DOCS / f"{blocks.__name__}.md"
        introduction = path.read_text("utf-8").partition(MARKER)[0].strip()
        texts[path] = "\n\n".join([introduction, MARKER, *blocks()]) + "\n"
    return texts


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
