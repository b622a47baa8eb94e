"""Sections of settings: finding their file, applying dotted overrides, and validating them."""

import functools
import os
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic

import workbench
from workbench.arguments import expand_home
from workbench.config import yaml_text
from workbench.errors import WorkbenchError, quoted, suggest


class Operational:
    """Marks a key that says where or how an experiment runs, not what it computes: `Annotated[int, Operational]`."""


class ShapesState:
    """Marks a key on which the shapes or the meaning of a run's saved arrays rest, so that a fork cannot change it."""


@functools.cache
def _leaf_types(annotation: Any) -> frozenset[Any]:
    """Returns the types of the single values that an annotation allows, in or outside of containers."""
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return frozenset(map(type, arguments)) - {type(None)}
    if typing.get_origin(annotation) is Annotated:
        return _leaf_types(arguments[0])
    if not arguments:
        return frozenset({annotation}) - {type(None), Ellipsis}
    return frozenset().union(*map(_leaf_types, arguments))


def _as_its_key_takes_it(value: Any, annotation: Any) -> Any:
    """Returns a value whose unquoted parts are text for a key that takes text, and numbers for any other."""
    leaves = _leaf_types(annotation)
    is_section = any(isinstance(leaf, type) and issubclass(leaf, Section) for leaf in leaves)
    if is_section or leaves == {str} and not isinstance(value, dict):
        return value
    return yaml_text.resolve(value, may_be_text=Any in leaves)


class Section(pydantic.BaseModel):
    """A frozen group of settings that refuses unknown keys."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _resolve_unquoted(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        resolved = dict(values)
        for name in values.keys() & cls.model_fields.keys():
            try:
                resolved[name] = _as_its_key_takes_it(values[name], cls.model_fields[name].annotation)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        return resolved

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

    def as_given(self) -> dict[str, Any]:
        """Returns the values as nested dicts. Unlike `model_dump`, it converts nothing in the options."""
        return {name: value.as_given() if isinstance(value, Section) else value for name, value in self}

    def experiment(self) -> dict[str, Any]:
        """Returns the dotted keys that define the experiment, with their values."""
        flat: dict[str, Any] = {}
        for name, field in type(self).model_fields.items():
            if Operational in field.metadata:
                continue
            value = getattr(self, name)
            if isinstance(field.default, Section):
                flat |= {f"{name}.{key}": item for key, item in value.experiment().items()}
            else:
                flat[name] = value if isinstance(value, dict) else self.model_dump(mode="json", include={name})[name]
        return flat

    @classmethod
    def keys_marked(cls, mark: type) -> set[str]:
        """Returns the dotted keys that are annotated with `mark`."""
        keys = {name for name, field in cls.model_fields.items() if mark in field.metadata}
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Section):
                keys |= {f"{name}.{key}" for key in field.default.keys_marked(mark)}
        return keys


Options = dict[Any, Any]  # for a user's function, of any shape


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
            f"Overrides are values by dotted key, such as {{'train.steps': 40}}, not {quoted(overrides)}."
        )
    values = dict(values)
    for dotted, value in dotted_keys(kind, overrides or {}):
        *parents, last = map(yaml_text.unquoted, dotted.split("."))
        section = values
        for name in parents:
            child = section.get(name) or section.get(yaml_text.resolve(name)) or {}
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
    return f"{key}: {problem['msg'].replace('Input should', 'should')}, not {quoted(problem['input'])}."
