"""Finds the step, the items and the leaves in a folder that any version of Orbax wrote.

Orbax's type handlers do the reading. Its tree handlers are passed over, since for old layouts they give no
shapes, and read every array however few are wanted.
"""

import base64
import collections
import contextlib
import dataclasses
import functools
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import NamedSharding
from orbax.checkpoint import type_handlers

from workbench.compat import private_orbax
from workbench.errors import WorkbenchError
from workbench.runs.checkpoints import orbax_paths
from workbench.runs.checkpoints.trees import keys_of

_TEMPORARY = re.compile(r"\.orbax-checkpoint-tmp(-\d+)?$")
_STEP_METADATA = "_CHECKPOINT_METADATA"
_COMMIT_FILE = "commit_success.txt"
_TREE_FILES = ("_METADATA", "checkpoint", "manifest.ocdbt", "*/.zarray", "*/zarr.json")
_JSON_FILES = ("metadata", "data.json")  # as Orbax's v0 and v1 name them
_STEP_NAME = re.compile(r"(?P<prefix>.*?)(?P<number>\d+(\.\d+)?)")  # Flax allows fractional steps
_UNKNOWN = "None"  # Orbax's name for the type of a leaf in a layout that records none


def is_tree(folder: Path) -> bool:
    """Returns whether `folder` holds one tree of arrays, in any of Orbax's layouts."""
    return any(file.is_file() for pattern in _TREE_FILES for file in folder.glob(pattern))


def json_file(folder: Path) -> Path | None:
    """Returns the file of a JSON item, or None for any other folder."""
    return next((folder / name for name in _JSON_FILES if (folder / name).is_file()), None)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if child.is_dir())


def _items(step: Path) -> dict[str, Path]:
    """Returns a step's items by name. A tree that was saved by itself has the empty name."""
    if is_tree(step):
        return {"": step}
    named = {child.name: child for child in _subfolders(step) if is_tree(child) or json_file(child)}
    return named or ({"": step} if json_file(step) else {})


def _is_committed(step: Path, needs_commit_file: bool = False) -> bool:
    """Orbax commits by a rename, by a file, or by both. Some versions also record the time."""
    if any(_TEMPORARY.search(folder.name) for folder in [step, *_subfolders(step)]):
        return False
    if (step / _COMMIT_FILE).exists():
        return True
    if needs_commit_file:
        return False
    try:
        return json.loads((step / _STEP_METADATA).read_bytes())["commit_timestamp_nsecs"] is not None
    except FileNotFoundError:
        return True
    except (ValueError, KeyError, TypeError):  # the file was cut off
        return False


def _newest_whole_step(folder: Path) -> Path | None:
    """Returns the newest committed step of a manager's folder, or None if `folder` has no steps."""
    if is_tree(folder) or (folder / _STEP_METADATA).exists():
        return None
    names = {child: _STEP_NAME.fullmatch(_TEMPORARY.sub("", child.name)) for child in _subfolders(folder)}
    steps = {child: match for child, match in names.items() if match}
    if not steps:
        return None
    newest_first = sorted(steps, key=lambda step: float(steps[step]["number"]), reverse=True)
    needs_commit_file = any((step / _COMMIT_FILE).exists() for step in steps)
    newest_by_prefix: dict[str, Path] = {}
    for step in newest_first:
        prefix = steps[step]["prefix"]
        if prefix not in newest_by_prefix and _is_committed(step, needs_commit_file) and _items(step):
            newest_by_prefix[prefix] = step
    if not newest_by_prefix:
        listed = ", ".join(step.name for step in newest_first[:5])
        raise WorkbenchError(f"{folder} is not an Orbax checkpoint, and has no whole step among {listed}.")
    if len(newest_by_prefix) > 1 and "" not in newest_by_prefix:
        listed = ", ".join(step.name for step in newest_by_prefix.values())
        raise WorkbenchError(f"{folder} holds several series of steps, which end at {listed}. Name one step.")
    newest = newest_by_prefix.get("") or next(iter(newest_by_prefix.values()))
    newer = newest_first[: newest_first.index(newest)]
    if skipped := [step.name for step in newer if steps[step]["prefix"] == steps[newest]["prefix"]]:
        warnings.warn(f"Taking {newest}, since newer steps are not whole: {', '.join(skipped)}.", stacklevel=2)
    return newest


def find_items(folder: Path) -> dict[str, Path]:
    """Returns the folder of each item, by name, from a manager's folder, a step or an item."""
    if not folder.is_dir():
        raise WorkbenchError(f"There is no checkpoint directory {folder}. Give a folder on a local or mounted disk.")
    step = _newest_whole_step(folder) or folder
    if _TEMPORARY.search(step.name) or _TEMPORARY.search(step.parent.name):
        raise WorkbenchError(f"{step} is a save that has not finished. Give its manager's folder, or another step.")
    items = {name: item for name, item in _items(step).items() if not _TEMPORARY.search(name)}
    if not items:
        raise WorkbenchError(f"{folder} is not an Orbax checkpoint: it holds no tree, item or step.")
    if not _is_committed(step):
        raise WorkbenchError(f"{step} was never committed, so parts of it may be missing. Give another step.")
    return items


@dataclasses.dataclass(eq=False)
class SavedLeaf:
    """One leaf of a checkpoint.

    Attributes:
      kind: Orbax's name for its type, or "inline" if it came with the tree's structure.
      info: Where Orbax finds it, unless it is inline.
      value: What it is, if it is inline.
      data: The shape and dtype of its numbers, if it has any. A typed key's are those of its raw data.
      sharding: Orbax's record of how it was sharded.
      key_impl: The generator of a typed key.
    """

    kind: str
    info: Any = None
    value: Any = None
    data: jax.ShapeDtypeStruct | None = None
    sharding: dict[str, Any] = dataclasses.field(default_factory=dict)
    key_impl: str | None = None

    @property
    def is_scalar(self) -> bool:
        """Whether it was a number, and no array."""
        return self.kind == "scalar" or isinstance(self.value, int | float | complex | np.number | np.bool_)

    @property
    def typed(self) -> Any:
        """Its shape and dtype as they were before saving."""
        if self.key_impl is None:
            return self.data
        return jax.eval_shape(functools.partial(jax.random.wrap_key_data, impl=self.key_impl), self.data)


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Names the folder in any error of Orbax's or of the disk's."""
    try:
        yield
    except WorkbenchError:
        raise
    except Exception as error:
        first = error.__cause__ or error
        cause = str(first).partition(" [source locations")[0].partition(" [tensorstore_spec")[0]
        raise WorkbenchError(f"Orbax cannot read {folder}: {type(first).__name__}: {cause}") from error


def _read_json(file: Path) -> Any:
    return json.loads(file.read_bytes()) if file.exists() else {}


def _inline(value: Any) -> SavedLeaf:
    numbers = np.asarray(value)
    data = None if numbers.dtype.kind in "OSU" else jax.ShapeDtypeStruct(numbers.shape, numbers.dtype)
    return SavedLeaf("inline", value=value, data=data)


def _array_headers(folder: Path, is_ocdbt: bool) -> list[str]:
    """Returns `<name>/.zarray` or `<name>/zarr.json` for each stored array."""
    files = (
        orbax_paths.keys(folder) if is_ocdbt else [file.relative_to(folder).as_posix() for file in folder.glob("*/*")]
    )
    return list(filter(orbax_paths.is_header, files))


def _structure_from_names(names: Sequence[str]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name in names:
        *parents, last = name.split(".")
        node = functools.reduce(lambda node, key: node.setdefault(key, {}), parents, tree)
        node[last] = private_orbax.entry_type()(value_type=_UNKNOWN)
    return tree


def _key_impls(folder: Path) -> dict[str, str | None]:
    """Returns the generator of each typed key, by its stored name. Every process records the same."""
    file = min(folder.glob("array_metadatas/process_*"), default=None)
    records = [entry["array_metadata"] for entry in _read_json(file)["array_metadatas"]] if file else []
    return {record["param_name"]: (record.get("ext_metadata") or {}).get("random_key_impl") for record in records}


def _describe_arrays(folder: Path, leaves: Sequence[SavedLeaf]) -> None:
    handler = type_handlers.NumpyHandler()  # all numbers are stored alike
    described = private_orbax.run_sync(handler.metadata([leaf.info for leaf in leaves]))
    impls = _key_impls(folder)
    shardings = _read_json(folder / "_sharding")
    for leaf, metadata in zip(leaves, described, strict=True):
        leaf.data = jax.ShapeDtypeStruct(metadata.shape, metadata.dtype)
        encoded_name = base64.urlsafe_b64encode(leaf.info.name.encode()).decode()
        leaf.sharding = json.loads(shardings.get(encoded_name) or shardings.get(leaf.info.name) or "{}")
        leaf.key_impl = impls.get(leaf.info.name)


def describe(folder: Path) -> Any:
    """Returns an item's tree, with a `SavedLeaf` for each leaf. Only an old aggregate file's arrays are read."""
    if not is_tree(folder) and (file := json_file(folder)):
        return jax.tree.map(_inline, _read_json(file))
    settings = _read_json(folder / "_METADATA")
    strings = _read_json(folder / "_strings.json")
    is_ocdbt = (folder / "manifest.ocdbt").exists()
    headers = [] if settings else _array_headers(folder, is_ocdbt)
    if (folder / "checkpoint").is_file():
        structure = private_orbax.structure_from_aggregate_file(folder)
    elif settings:
        structure = private_orbax.structure_from_metadata(settings)
    else:
        structure = _structure_from_names([*(header.rpartition("/")[0] for header in headers), *strings])
    locate = functools.partial(
        type_handlers.ParamInfo,
        parent_dir=epath.Path(folder),
        is_ocdbt_checkpoint=is_ocdbt,
        use_zarr3=bool(settings.get("use_zarr3")) or any(header.endswith("zarr.json") for header in headers),
        ts_context=private_orbax.tensorstore_context(is_ocdbt),
        raise_array_data_missing_error=settings.get("store_array_data_equal_to_fill_value", False),
    )

    def leaf_of(path: Sequence[Any], entry: Any) -> Any:
        name = ".".join(keys_of(path))
        if not isinstance(entry, private_orbax.entry_type()):
            return _inline(entry)
        if entry.skip_deserialize:
            return _empty_node(name, entry.value_type)
        if name in strings:
            return _inline(strings[name])
        return SavedLeaf(entry.value_type, locate(name=name))

    tree = jax.tree.map_with_path(leaf_of, structure)
    if stored := [leaf for leaf in jax.tree.leaves(tree) if leaf.info]:
        _describe_arrays(folder, stored)
    is_lone_array = (folder / "checkpoint").is_dir() and list(tree) == ["checkpoint"]  # from ArrayCheckpointHandler
    return tree["checkpoint"] if is_lone_array else tree


def _empty_node(name: str, kind: str) -> Any:
    nodes: dict[str, Any] = {"None": None, "NamedTuple": None, "Dict": {}, "List": [], "Tuple": ()}
    if kind not in nodes:
        raise FileNotFoundError(f"{name} belongs in the aggregate file, `checkpoint`, and is not there.")
    return nodes[kind]


def read(shardings: Mapping[SavedLeaf, NamedSharding | None]) -> dict[SavedLeaf, Any]:
    """Reads each leaf straight to its shards, or to the host if it has no sharding. A key comes as its raw data."""
    values = {}
    batches = collections.defaultdict(list)
    for leaf, sharding in shardings.items():
        if leaf.info:
            batches[leaf.info.parent_dir, sharding is None].append(leaf)
        elif sharding is None:
            values[leaf] = leaf.value
        else:
            values[leaf] = jax.make_array_from_callback(leaf.value.shape, sharding, leaf.value.__getitem__)
    for (_, to_host), leaves in batches.items():
        handler = type_handlers.NumpyHandler() if to_host else type_handlers.ArrayHandler(array_metadata_store=None)
        arguments = [ocp.RestoreArgs() if to_host else ocp.ArrayRestoreArgs(sharding=shardings[x]) for x in leaves]
        arrays = private_orbax.run_sync(handler.deserialize([leaf.info for leaf in leaves], arguments))
        values |= {leaf: x.item() if leaf.is_scalar else x for leaf, x in zip(leaves, arrays, strict=True)}
    return values
