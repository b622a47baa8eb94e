"""Reading validated YAML, bundled or the user's own, with dotted overrides."""

import os
import re
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic
import yaml

import workbench
from workbench.arguments import expand_home
from workbench.errors import WorkbenchError, suggest

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 20_000  # with aliases expanded


class Operational:
    """Marks a key that says where or how an experiment runs, not what it computes: `Annotated[int, Operational]`."""


class ShapesState:
    """Marks a key on which the shapes or the meaning of a run's saved arrays rest, so that a fork cannot change it."""


class Section(pydantic.BaseModel):
    """A frozen group of settings that refuses unknown keys."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _no_truth_value_for_a_number(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation not in (bool, bool | None):
            raise ValueError(f"{value} is a truth value, which this key does not take")
        return value

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _choices_in_any_case(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        is_choice = typing.get_origin(annotation) is typing.Literal and isinstance(value, str)
        return value.lower() if is_choice and value.lower() in typing.get_args(annotation) else value

    def experiment(self) -> dict[str, Any]:
        """Returns the dotted keys that define the experiment, with their values."""
        values = self.model_dump(mode="json")
        flat: dict[str, Any] = {}
        for name, field in type(self).model_fields.items():
            if Operational in field.metadata:
                continue
            if isinstance(field.default, Section):
                flat |= {f"{name}.{key}": value for key, value in getattr(self, name).experiment().items()}
            else:
                flat[name] = values[name]
        return flat

    @classmethod
    def keys_marked(cls, mark: type) -> set[str]:
        """Returns the dotted keys that are annotated with `mark`."""
        keys = {name for name, field in cls.model_fields.items() if mark in field.metadata}
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Section):
                keys |= {f"{name}.{key}" for key in field.default.keys_marked(mark)}
        return keys


class _Exponent(str):
    """Unquoted text such as 1e-8, which YAML 1.1 takes for no number. A key that takes text keeps it as text."""


EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


def with_numbers(value: Any, among: type = _Exponent) -> Any:
    """Returns nested lists and mappings in which each text of type `among` that is an exponent is a number."""
    if isinstance(value, dict):
        return {key: with_numbers(item, among) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item, among) for item in value]
    return float(str(value)) if isinstance(value, among) and EXPONENT.match(str(value)) else value


Options = Annotated[dict[str, Any], pydantic.BeforeValidator(with_numbers)]  # for a user's function, of any shape


def _check_reference(reference: str) -> str:
    if not all(reference.rpartition(":")):
        raise ValueError(f"must read 'module:function' or 'file.py:function', not {reference!r}")
    return reference


Reference = Annotated[str, pydantic.AfterValidator(_check_reference)]  # names a user's function
S = TypeVar("S", bound=Section)


def bundled(folder: str) -> Path:
    """Returns the `configs`, `docs` or `notebooks` folder, in an installed wheel or in a checkout."""
    package = Path(workbench.__file__).parent
    return package / "bundled" / folder if (package / "bundled").is_dir() else package.parent / folder


def locate(source: str | os.PathLike[str], folder: Path) -> Path:
    """Returns the file that `source` names: one in `folder` by its stem, or a path."""
    names = {path.stem: path for path in sorted(folder.glob("*.yaml"))}
    if isinstance(source, str) and source in names:
        return names[source]
    path = expand_home(source)
    if not path.is_file():
        raise WorkbenchError(f"{source} is neither a file nor a bundled config. {suggest(source, names)}")
    return path


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, and documents past the limits of size and nesting."""

    depth = 0
    values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it nests more than {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        if parent is None:
            self._check(node, 0)
        return node

    def _check(self, node: Any, depth: int) -> None:
        self.values += 1
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it holds more than {MAX_VALUES:,} values or nests more than {MAX_DEPTH} deep")
        if isinstance(node, yaml.SequenceNode):
            for item in node.value:
                self._check(item, depth + 1)
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                self._check(key, depth + 1)
                if str(key.value) in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark
                    )
                seen.add(str(key.value))
                self._check(value, depth + 1)


class _Dumper(yaml.SafeDumper):
    """Quotes text that `_Loader` would take for a number."""


for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver("!exponent", EXPONENT, list("-+.0123456789"))
_Loader.add_constructor("!exponent", lambda _, node: _Exponent(node.value))


def format_yaml(values: Mapping[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None)


def parse_yaml(text: str | bytes, origin: object) -> Any:
    """Parses YAML. An error names `origin` and the line."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise WorkbenchError(f"{origin}{line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise WorkbenchError(f"{origin} cannot be read as UTF-8 YAML: {' '.join(str(error).split())}") from None


def read_yaml(path: Path) -> dict[str, Any]:
    """Reads a file of `key: value` settings."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise WorkbenchError(f"Cannot read {path}: {error.strerror}.") from None
    if len(text) > MAX_BYTES:
        raise WorkbenchError(f"{path} is larger than the {MAX_BYTES // 1024} KiB that a config may be.")
    values = parse_yaml(text, path)
    if not isinstance(values, dict):
        raise WorkbenchError(
            f"{path} must hold `key: value` lines, but it is {'not a mapping' if values else 'empty'}."
        )
    return values


def dotted_keys(kind: type[Section], overrides: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields each override. A mapping that is given for a section stands for an override of each key in it."""
    for name, value in overrides.items():
        is_section = name in kind.model_fields and isinstance(kind.model_fields[name].default, Section)
        if is_section and isinstance(value, Mapping):
            yield from ((f"{name}.{key}", item) for key, item in value.items())
        else:
            yield name, value


def validate(kind: type[S], values: Mapping[str, Any], overrides: Mapping[str, Any] | None, origin: object) -> S:
    """Applies dotted `overrides` to `values` and checks the result."""
    if not isinstance(overrides or {}, Mapping) or not all(isinstance(key, str) for key in overrides or {}):
        raise WorkbenchError(
            f"Overrides are values by dotted key, such as {{'train.steps': 40}}, not {overrides!r:.60}."
        )
    values = dict(values)
    for dotted, value in dotted_keys(kind, overrides or {}):
        *parents, last = dotted.split(".")
        section = values
        for name in parents:
            child = section.get(name) or {}
            if not isinstance(child, Mapping):
                what = "a list that must be given whole" if isinstance(child, list | tuple) else "a single value"
                raise WorkbenchError(f"Cannot set {dotted}: {name} is {what}, not a section.")
            section[name] = dict(child)
            section = section[name]
        section[last] = value
    try:
        return kind.model_validate(values)
    except pydantic.ValidationError as error:
        problems = dict.fromkeys(_explain(kind, problem) for problem in error.errors()[:5])
        raise WorkbenchError(f"{origin}: {' '.join(problems)}") from None


def _explain(kind: Any, problem: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
    if problem["type"] == "extra_forbidden":
        for name in (part for part in problem["loc"][:-1] if isinstance(part, str)):
            hint = kind.model_fields[name].annotation
            kind = (typing.get_args(hint) or [hint])[0]
        return f"unknown key {key!r}. {suggest(problem['loc'][-1], kind.model_fields)}"
    if problem["type"] == "value_error":
        return f"{key}: {str(problem['ctx']['error']).rstrip('.')}.".removeprefix(": ")
    if problem["type"] == "missing":
        return f"{key} is missing."
    return f"{key}: {problem['msg'].replace('Input should', 'should')}, not {problem['input']!r:.60}."
