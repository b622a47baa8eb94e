"""Users' functions, named as `file.py:function` or `module:function`. Their errors name the key, file and line."""

import ast
import contextlib
import dataclasses
import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from workbench.arguments import expand_home
from workbench.errors import WorkbenchError
from workbench.settings import sections

_loaded: dict[str, bytes] = {}  # each of the user's files as it was when this process last ran it, by path
_imported_beside: dict[str, tuple[Path, Path]] = {}  # the folder and the file of each module that those imported
_imports: dict[Path, set[Path]] = {}  # which of those modules each file imports
_added_to_path: set[str] = set()


@dataclasses.dataclass(frozen=True)
class Hook:
    """The function that the config's `key` names as `reference`."""

    key: str
    reference: str
    function: Callable[..., Any]
    optional: tuple[str, ...] = ()  # the keyword arguments that it takes

    def __call__(self, *arguments: Any, **optional: Any) -> Any:
        with self.blamed():
            return self.function(*arguments, **{name: optional[name] for name in self.optional if name in optional})

    def error(self, cause: str) -> WorkbenchError:
        return WorkbenchError(f"{self.key} {self.reference!r} {cause}")

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Reports whatever is raised within as this hook's fault."""
        try:
            yield
        except Exception as error:
            if isinstance(error, WorkbenchError) and self.reference in str(error):
                raise
            raise self.error(f"failed{_line_in(source_file(self.reference), error)}: {_describe(error)}") from error


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {error}"


def _line_in(file: Path | None, error: Exception) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) == file]
    return f" at line {lines[-1]}" if lines else ""


def source_file(reference: str) -> Path | None:
    """Returns the file that `reference` names: the user's, or else a bundled example. A module's, once imported."""
    source = reference.rpartition(":")[0]
    if not source.endswith(".py"):
        file = getattr(sys.modules.get(source), "__file__", None)
        return Path(file) if file else None
    own = expand_home(source)
    example = sections.bundled("notebooks") / source
    return (example if example.is_file() and not own.exists() else own).resolve()


def named_paths(references: Iterable[str]) -> set[str]:
    return {str(file) for file in map(source_file, references) if file}


def _files(references: Iterable[str]) -> list[Path]:
    """Returns the files that the references name, and the modules beside them that they import."""
    named = {file for file in map(source_file, references) if file}
    return sorted(named.union(*(_imports.get(file, ()) for file in named)))


def _neighbours(folder: Path) -> dict[str, Path]:
    return {name: file for name, (home, file) in _imported_beside.items() if home == folder}


def present_sources(references: Iterable[str]) -> dict[str, bytes]:
    """Returns what the files that the references name hold now, by path."""
    return {str(file): file.read_bytes() for file in _files(references) if file.is_file()}


def loaded_sources(references: Iterable[str]) -> dict[str, bytes]:
    """Returns what those files held when this process last ran them."""
    return {str(file): _loaded[str(file)] for file in _files(references) if str(file) in _loaded}


def checksums(sources: Mapping[str, bytes]) -> dict[str, str]:
    return {path: hashlib.sha256(source).hexdigest() for path, source in sources.items()}


def pin(key: str, reference: str) -> str:
    """Returns a reference that means the same from any working directory."""
    source, _, name = reference.rpartition(":")
    if not source.endswith(".py"):
        return reference
    file = source_file(reference)
    if file is None or not file.is_file():
        raise WorkbenchError(f"{key}: there is no file {file}.")
    return f"{file}:{name}"


def _is_stale(name: str, folder: Path) -> bool:
    """Returns whether a module that a user's file imported has been edited, or has a namesake in `folder`."""
    home, file = _imported_beside[name]
    if home != folder:
        return importlib.machinery.PathFinder.find_spec(name.partition(".")[0], [str(folder)]) is not None
    return not file.is_file() or file.read_bytes() != _loaded[str(file)]


def _names_imported_by(source: bytes, package: str) -> Iterator[str]:
    """Yields every name that a file's import statements could load as a module, parent packages included."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            yield from itertools.accumulate(name.split("."), "{}.{}".format)


def _find_imports(file: Path) -> dict[str, Path]:
    """Returns the modules beside `file` that it imports, directly or not, whoever has loaded them first."""
    found: dict[str, Path] = {}
    unread = [file]
    while unread:
        importer = unread.pop()
        package = ".".join(importer.parent.relative_to(file.parent).parts)
        with contextlib.suppress(SyntaxError, ValueError, ImportError):  # running the file reports that
            for name in _names_imported_by(importer.read_bytes(), package):
                path = file.parent.joinpath(*name.split("."))
                module = next(filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py"))), None)
                if module and name not in found:
                    found[name] = module
                    unread.append(module)
    return found


def _note_imports(file: Path, newly_loaded: Iterable[str]) -> None:
    """Records the modules beside `file` that it imports, and what they hold now."""
    folder = file.parent
    written = _find_imports(file)
    own = _imports.setdefault(file, set())
    for name in {*written, *newly_loaded}:  # importlib loads modules that no statement names
        top = name.partition(".")[0]
        module = Path(getattr(sys.modules[name], "__file__", None) or "") if name in sys.modules else written[name]
        is_beside = module == folder / f"{top}.py" or module.is_relative_to(folder / top) and top != "workbench"
        if is_beside and module.suffix == ".py":
            own.add(module)
            _imported_beside[name] = (folder, module)
            _loaded[str(module)] = module.read_bytes()


@contextlib.contextmanager
def _importing_beside(file: Path) -> Iterator[None]:
    """Lets a user's file import the modules in its folder. They come after every installed one, and hide none."""
    importlib.invalidate_caches()
    for home in {home for name, (home, _) in _imported_beside.items() if _is_stale(name, file.parent)}:
        for name, module in _neighbours(home).items():  # all of them, since they may import one another
            del _imported_beside[name]
            sys.modules.pop(name, None)
            for imports in _imports.values():
                imports.discard(module)
            with contextlib.suppress(OSError):  # Python's bytecode cache misses an edit within the same second
                Path(importlib.util.cache_from_source(str(module))).unlink()
    _search_last(str(file.parent))
    before = set(sys.modules)
    try:
        yield
    finally:
        _note_imports(file, set(sys.modules) - before)


def _search_last(folder: str) -> None:
    """Puts `folder` on Python's path, ahead of those of the user's other files. It stays, for imports in functions."""
    if folder in sys.path and folder not in _added_to_path:
        return
    others = [entry for entry in sys.path if entry in _added_to_path and entry != folder]
    _added_to_path.add(folder)
    sys.path[:] = [*(entry for entry in sys.path if entry not in _added_to_path), folder, *others]


def _import(reference: str) -> ModuleType:
    source = reference.rpartition(":")[0]
    if source == "__main__":
        raise ImportError("workers cannot import a notebook or a script's main module, so move it to a file")
    if source.endswith(".py") and (file := source_file(reference)):
        # Compiled from its text, since Python's bytecode cache misses an edit made within the same second.
        module = ModuleType(f"workbench_factory_{file.stem}")
        module.__file__ = str(file)
        sys.modules[module.__name__] = module
        text = _loaded[str(file)] = file.read_bytes()
        name = str(file).encode(errors="backslashreplace").decode()  # JAX cannot trace a file whose path is not UTF-8
        with _importing_beside(file):
            exec(compile(text, name, "exec"), vars(module))
        return module
    sys.path.append(str(Path.cwd()))
    try:
        module = importlib.import_module(source)
        for path, text in present_sources([reference]).items():
            if _loaded.setdefault(path, text) != text:
                module = importlib.reload(module)
                _loaded[path] = text
        return module
    finally:
        sys.path.pop()


def load_hook(key: str, reference: str, parameters: Sequence[str], optional: Sequence[str] = ()) -> Hook:
    """Imports a function, and checks that it can be called with `parameters` and the `optional` ones that it names."""
    name = reference.rpartition(":")[2]
    try:
        hook = Hook(key, reference, getattr(_import(reference), name))
    except Exception as error:
        where = _line_in(source_file(reference), error)
        raise WorkbenchError(f"{key} {reference!r} cannot be loaded{where}: {_describe(error)}.") from error
    try:
        signature = inspect.signature(hook.function)
        named = tuple(each for each in optional if each in signature.parameters)
        signature.bind(*parameters, **dict.fromkeys(named))
        return dataclasses.replace(hook, optional=named)
    except TypeError as error:
        raise hook.error(f"must be a function {name}({', '.join(parameters)}): {error}.") from None
    except ValueError:  # a built-in function may have no signature to check
        return hook
