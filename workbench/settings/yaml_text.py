"""Settings as YAML text: reading them as they were typed, and writing them so that they come back the same."""

import math
import re
from collections.abc import Mapping
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import yaml

from workbench.errors import WorkbenchError

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 16
MAX_VALUES = 20_000  # with aliases expanded

_DIGITS = r"(\d+|\d{1,3}(_\d{3})+)"
_DECIMAL = re.compile(rf"[-+]?{_DIGITS}", re.ASCII)
_OTHER_BASE = re.compile(r"[-+]?0(x[0-9a-fA-F]+|o[0-7]+|b[01]+)")
_FLOAT = re.compile(rf"[-+]?({_DIGITS}(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_TRUTH = re.compile("true|True|TRUE|false|False|FALSE")
_TRUTH_IN_OLD_YAML = re.compile("yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF")
_KINDS = (_DECIMAL, _OTHER_BASE, _FLOAT, _NOT_FINITE, _TRUTH, _TRUTH_IN_OLD_YAML)
_UNQUOTED = re.compile(rf"({'|'.join(kind.pattern for kind in _KINDS)})\Z", re.ASCII)
_TAG = "tag:yaml.org,2002:"


class Unquoted(str):
    """Text such as `0100` or `no` that was typed without quotes. The key that it is given to decides what it means."""

    def value(self) -> Any:
        """Returns the number or the truth value. A leading zero does not make a number octal."""
        if _DECIMAL.fullmatch(self):
            return int(self)
        if _OTHER_BASE.fullmatch(self):
            return int(self, 0)
        if _NOT_FINITE.fullmatch(self):
            return float(self.replace(".", ""))
        if _FLOAT.fullmatch(self):
            return float(self) if math.isfinite(float(self)) else str(self)  # such as the commit 12e4567
        return self.lower() in ("true", "yes", "on")

    @property
    def is_ambiguous(self) -> bool:
        """Whether YAML 1.1 reads it as a truth value, and YAML 1.2 as text."""
        return bool(_TRUTH_IN_OLD_YAML.fullmatch(self))


def unquoted(text: str) -> str:
    """Marks text that could stand for a number or a truth value."""
    return Unquoted(text) if _UNQUOTED.match(text) else text


def resolve(value: Any, may_be_text: bool = False, depth: int = 0) -> Any:
    """Returns a copy of nested values, with Python's own in place of `Unquoted` text and of NumPy's scalars.

    Args:
      may_be_text: Whether text would do as well as a truth value. `yes`, `no`, `on` and `off` are then refused.
    """
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests more than {MAX_DEPTH} deep")
    if type(value) is dict:
        return {_resolve_key(key): resolve(item, may_be_text, depth + 1) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(resolve(item, may_be_text, depth + 1) for item in value)
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, Unquoted):
        return value
    if may_be_text and value.is_ambiguous:
        raise ValueError(f"{value} could be a truth value or text. Write {str(value.value()).lower()}, or '{value}'")
    return value.value()


def _resolve_key(key: Any) -> Any:
    return str(key) if isinstance(key, Unquoted) and key.is_ambiguous else resolve(key)


def _fingerprint(value: Any) -> Any:
    if type(value) is dict:
        return frozenset((_fingerprint(key), _fingerprint(item)) for key, item in value.items())
    if type(value) in (list, tuple):
        return type(value), tuple(map(_fingerprint, value))
    return type(value), repr(value)


def is_same(first: Any, second: Any) -> bool:
    """Returns whether nested values are equal and of the same types. NaN is the same as NaN."""
    return _fingerprint(first) == _fingerprint(second)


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
    """Quotes text that `_Loader` would take for anything else, and tags tuples and paths."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Only double quotes keep every kind of line break."""
        return self.represent_scalar(f"{_TAG}str", data, style=None if data.isprintable() else '"')


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag in (f"{_TAG}null", f"{_TAG}merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver("!unquoted", _UNQUOTED, None)
_Loader.add_constructor("!unquoted", lambda loader, node: Unquoted(node.value))
_Loader.add_constructor("!tuple", lambda loader, node: tuple(loader.construct_sequence(node, deep=True)))  # type: ignore[arg-type]
_Loader.add_constructor("!path", lambda loader, node: Path(loader.construct_scalar(node)))  # type: ignore[arg-type]
_Dumper.add_implicit_resolver("!unquoted", _UNQUOTED, None)
_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(tuple, lambda dumper, items: dumper.represent_sequence("!tuple", items))
_Dumper.add_representer(PosixPath, lambda dumper, path: dumper.represent_scalar("!path", str(path), style='"'))


def format_yaml(values: Mapping[Any, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None)


def parse_yaml(text: str | bytes, origin: object) -> Any:
    """Parses YAML, and leaves numbers and truth values `Unquoted`. An error names `origin` and the line."""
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
