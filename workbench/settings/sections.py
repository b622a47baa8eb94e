"""Sections of settings: finding their file, applying dotted overrides, and validating them."""

import contextlib
import enum
import functools
import operator
import os
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import pydantic

import workbench
from workbench.arguments import expand_home
from workbench.errors import WorkbenchError, quoted, suggest
from workbench.settings import yaml_text


class Key(enum.Enum):
    """Marks that say how a run treats a key, as in `threads: Annotated[int, wb.Key.OPERATIONAL] = 4`.

    Attributes:
      OPERATIONAL: The key says where or how the run trains, and not what it computes, so it may change at any time.
      SHAPES_STATE: The saved arrays rest on the key, so a fork cannot change it.
      INPUT: The key holds the paths of files that the task reads. They are made absolute, and may be given anew.
      CODE: The key names a function of the user's, as `file.py:function`.
      URL: The key holds a URL that may have a secret, which the run does not store.
    """

    OPERATIONAL = enum.auto()
    SHAPES_STATE = enum.auto()
    INPUT = enum.auto()
    CODE = enum.auto()
    URL = enum.auto()


def _is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Section)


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
    is_section = any(map(_is_section, leaves))
    if is_section or leaves == {str} and not isinstance(value, dict):
        return value
    return yaml_text.resolve(value, may_be_text=Any in leaves)


class Section(pydantic.BaseModel):
    """A section of a config: a frozen pydantic model that refuses unknown keys."""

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

    def as_stored(self) -> dict[str, Any]:
        """Returns the values as nested dicts that YAML can hold. Options stay exactly as they are."""

        def stored(name: str, value: Any) -> Any:
            if _is_section(type(self).model_fields[name].annotation):
                return value.as_stored()
            return value if isinstance(value, dict) else self.model_dump(mode="json", include={name})[name]

        return {name: stored(name, value) for name, value in self}

    def experiment(self) -> dict[str, Any]:
        """Returns the dotted keys that define the experiment, with their values."""
        operational = self.keys_marked(Key.OPERATIONAL)
        values = dotted_keys(type(self), self.as_stored())
        return {key: value for key, value in values if operational.isdisjoint([key, key.partition(".")[0]])}

    @classmethod
    def keys_marked(cls, mark: Key) -> set[str]:
        """Returns the dotted keys that are annotated with `mark`."""
        keys = {name for name, field in cls.model_fields.items() if mark in field.metadata}
        for name, field in cls.model_fields.items():
            if _is_section(section := cast(Any, field.annotation)):
                keys |= {f"{name}.{key}" for key in section.keys_marked(mark)}
        return keys

    def values_marked(self, mark: Key) -> dict[str, Any]:
        """Returns the values of the keys that are annotated with `mark` and are not empty."""
        values = {key: operator.attrgetter(key)(self) for key in sorted(self.keys_marked(mark))}
        return {key: value for key, value in values.items() if value}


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


def named_configs(subfolder: str = "") -> dict[str, Path]:
    """Returns the configs that can be loaded by name. A folder that `workbench init` made has its own."""
    folders = [bundled("configs")]
    with contextlib.suppress(OSError):  # the working directory is gone, or may not be read
        above = (Path.cwd(), *Path.cwd().parents)
        folders += [each / "configs" for each in above if (each / "notebooks/00_quickstart.ipynb").is_file()][:1]
    return {path.stem: path for folder in folders for path in sorted((folder / subfolder).glob("*.yaml"))}


def locate(source: str | os.PathLike[str], subfolder: str = "") -> Path:
    """Returns the file that `source` names: one of `named_configs`, or a path."""
    names = named_configs(subfolder)
    if isinstance(source, str) and source in names:
        return names[source]
    path = expand_home(source)
    if not path.is_file():
        raise WorkbenchError(f"{source} is neither a file nor a bundled config. {suggest(source, names)}")
    return path


def dotted_keys(kind: type[Section], overrides: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields each override. A mapping that is given for a section stands for an override of each key in it."""
    for name, value in overrides.items():
        is_section = name in kind.model_fields and _is_section(kind.model_fields[name].annotation)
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


def map_values(change: Callable[[Any], Any], value: Any) -> Any:
    """Returns nested values with `change` applied to each key and each single value."""
    if isinstance(value, Section):
        return map_values(change, value.as_given())
    if type(value) is dict:
        return {map_values(change, key): map_values(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_values(change, item) for item in value)
    return change(value)


def single_values(value: Any) -> list[Any]:
    """Returns every key and single value among nested values."""
    found: list[Any] = []
    map_values(found.append, value)
    return found
