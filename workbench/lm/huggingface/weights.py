"""Reads a model's safetensors files: which of them count, and then a tensor at a time, straight to its shards."""

import collections
import glob
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash

from workbench.errors import WorkbenchError
from workbench.lm.huggingface.families import FAMILIES
from workbench.lm.huggingface.finding import find, is_local, read_description
from workbench.lm.huggingface.tensors import EMBEDDING, HEAD, Parameter, parameter, parameters, renamed
from workbench.lm.model.config import ModelConfig
from workbench.sharding.rules import leaf_name

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_ALL = "model*.safetensors"
_FLOATS = ("F64", "F32", "F16", "BF16")
_ROWS_AT_ONCE = 4096
_USUAL_NAMES = {theirs: usual for family in FAMILIES.values() for usual, theirs in family.renames.items()}


def _inside(name: Any, source: Path) -> str:
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
        raise WorkbenchError(f"{source} names {name!r:.80}, which is not a file in the model's folder.")
    return name


def _weight_map(index: Path) -> dict[str, str]:
    named = read_description(index).get("weight_map")
    if not named or not isinstance(named, dict):
        raise WorkbenchError(f"{index} has no weight_map.")
    return {key: _inside(file, index) for key, file in named.items()}


def _locate(name: str, revision: str | None) -> tuple[list[Path], dict[str, str]]:
    """Returns the files to read, and the file that an index gives for each tensor."""
    config = find(name, revision, ["config.json"], enough=["config.json"]) / "config.json"
    explicit = read_description(config).get("transformers_weights")
    entries = [_inside(explicit, config)] if explicit else [INDEX, SINGLE]
    cached = [entry for entry in entries if (config.parent / entry).exists()]
    folder = find(name, revision, entries, enough=cached)
    present = [entry for entry in entries if (folder / entry).exists()]
    if present and not present[0].endswith(".json"):
        return [folder / present[0]], {}
    if present:
        weight_map = _weight_map(folder / present[0])
        shards = sorted(set(weight_map.values()))
        folder = find(name, revision, shards, enough=shards)
        return [folder / shard for shard in shards], weight_map
    loose = [] if explicit else sorted(find(name, revision, [_ALL]).glob(_ALL))
    if not loose:
        raise WorkbenchError(
            f"{name} has no {' or '.join(entries)}. Other formats, such as pytorch_model.bin, are not read: "
            "load the model with transformers, and save_pretrained writes safetensors."
        )
    return loose, {}


def check_unambiguous(folder: Path) -> None:
    """Raises if a folder has two sets of weights. transformers would take the single file, which is often stale."""
    if (
        (folder / INDEX).exists()
        and (folder / SINGLE).exists()
        and set(_weight_map(folder / INDEX).values()) != {SINGLE}
    ):
        raise WorkbenchError(
            f"{folder} has two sets of weights: {SINGLE}, and those that {INDEX} lists. Delete the one that is stale."
        )


def _open(path: Path) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(path, "numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise WorkbenchError(f"{path} is missing or damaged: {error}") from None


class WeightFiles:
    """The tensors of a model in a folder or on the Hub. Opening it downloads them, and reads only the headers.

    Attributes:
      tensors: Each one as a lazy slice, by its name in a causal language model.
    """

    def __init__(self, name: str, revision: str | None):
        paths, weight_map = _locate(name, revision)
        self.tensors: dict[str, Any] = {}
        homes: dict[str, Path] = {}
        for path in paths:
            file = _open(path)
            for written in file.keys():  # noqa: SIM118, since it is no dict
                is_stale = written in weight_map and not path.match(glob.escape(weight_map[written]))
                if is_stale or written.endswith("inv_freq"):
                    continue
                key = f"model.{written}" if written.startswith(("embed_tokens.", "layers.", "norm.")) else written
                key = renamed(key, _USUAL_NAMES)
                if key in homes:
                    raise WorkbenchError(f"{key} is in {homes[key]} and in {path.name}, and no {INDEX} decides.")
                homes[key] = path
                self.tensors[key] = file.get_slice(written)
        for key, tensor in self.tensors.items():
            if tensor.get_dtype() not in _FLOATS:
                raise WorkbenchError(f"{key} is {tensor.get_dtype()}. Only {', '.join(_FLOATS)} weights are read.")

    def head_differs(self) -> bool:
        """Returns whether there is both an embedding and a head, with different values."""
        if not {EMBEDDING, HEAD} <= self.tensors.keys():
            return False
        embedding, head = self.tensors[EMBEDDING], self.tensors[HEAD]
        if embedding.get_shape() != head.get_shape():
            return True
        rows = head.get_shape()[0]
        blocks = (slice(start, min(start + _ROWS_AT_ONCE, rows)) for start in range(0, rows, _ROWS_AT_ONCE))
        return not all(np.array_equal(embedding[at].astype("f4"), head[at].astype("f4")) for at in blocks)

    def matched_to(self, shapes: Any) -> dict[str, Any]:
        """Returns the tensors for these parameters. One that is missing, left over or of another shape is refused."""
        expected = {key: each.their_shape for each in parameters(shapes) for key in each.keys}
        found = dict(self.tensors)
        if HEAD not in expected and HEAD in found:  # a tied model's table may be stored under either name
            found.setdefault(EMBEDDING, found.pop(HEAD))
        if fused := [key for key in found if key.endswith("experts.gate_up_proj")]:
            raise WorkbenchError(
                f"The pretrained model has its experts fused, as in {fused[0]}. Load it with transformers, and write "
                "it again with save_pretrained(FOLDER, save_original_format=True)."
            )
        if extra := [key for key in found if key not in expected]:
            raise WorkbenchError(f"The pretrained model has {extra[0]}, which its config.json has no place for.")
        for key, shape in expected.items():
            if key not in found:
                raise WorkbenchError(f"The pretrained model's safetensors lack {key}, which its config.json implies.")
            if found[key].get_shape() != shape:
                actual = f"{found[key].get_dtype()}{found[key].get_shape()}"
                raise WorkbenchError(f"{key} is {actual}, but config.json implies floats {shape}.")
        return found

    def fingerprint(self) -> str:
        """Returns a hash of every tensor's name and shape, and of all of a vector or three rows of a matrix."""
        digest = xxhash.xxh3_64()
        for key, tensor in sorted(self.tensors.items()):
            shape = tensor.get_shape()
            digest.update(f"{key}{shape}".encode())
            if not shape or not math.prod(shape):
                continue
            rows = [slice(row, row + 1) for row in (0, shape[0] // 2, shape[0] - 1)]
            for at in rows if len(shape) > 1 else [slice(None)]:
                digest.update(tensor[at].astype("<f4").tobytes())
        return f"weights-{digest.hexdigest()}"


def _read_block(tensor: Any, ours: Parameter, spans: tuple[range, ...]) -> np.ndarray:
    """Returns `spans` of one tensor, in our layout. Where heads are merged, whole heads are read and then cut."""
    read = []
    unmerged = []
    cut = [slice(None)] * len(spans)
    for outer, *inner in ours.groups:
        stride = math.prod(ours.sizes[dim] for dim in inner)
        read.append(slice(spans[outer].start * stride, spans[outer].stop * stride))
        unmerged += [len(spans[outer]), *(ours.sizes[dim] for dim in inner)]
        for dim in inner:
            cut[dim] = slice(spans[dim].start, spans[dim].stop)
    return tensor[tuple(read)].reshape(unmerged).transpose(np.argsort(ours.order))[tuple(cut)]


def _read_shard(
    tensors: dict[str, Any], ours: Parameter, shape: tuple[int, ...], spans: tuple[range, ...]
) -> np.ndarray:
    stacked = len(spans) - len(ours.sizes)
    if not stacked:
        return np.ascontiguousarray(_read_block(tensors[ours.keys[0]], ours, spans), np.float32)
    keys = np.reshape(ours.keys, shape[:stacked])[np.ix_(*spans[:stacked])]
    shard = np.empty([len(span) for span in spans], np.float32)
    for index, key in np.ndenumerate(keys):
        shard[index] = _read_block(tensors[key], ours, spans[stacked:])
    return shard


def load_weights(config: ModelConfig, like: Any) -> Any:
    """Returns the pretrained parameters with the shardings and dtypes of `like`."""
    name = str(config.pretrained)
    files = WeightFiles(name, config.revision)
    if config.revision and is_local(name) and files.fingerprint() != config.revision:
        raise WorkbenchError(
            f"The weights in {name} have changed since the run was created. Put them back, or create a new run."
        )
    return read_weights(files, like)


def read_weights(files: WeightFiles, like: Any) -> Any:
    """The host holds one shard of one parameter at a time."""
    tensors = files.matched_to(like)

    def load(path: Any, leaf: Any) -> jax.Array:
        holders = collections.defaultdict(list)
        for device, index in leaf.sharding.addressable_devices_indices_map(leaf.shape).items():
            holders[tuple(range(size)[at] for at, size in zip(index, leaf.shape))].append(device)
        placed = []
        for spans, devices in holders.items():
            shard = _read_shard(tensors, parameter(leaf_name(path), leaf.shape), leaf.shape, spans).astype(
                leaf.dtype, copy=False
            )
            # Replicas are donated to the first step, so they must not share the memory of one NumPy array.
            copies = [jax.device_put(shard if at == 0 else shard.copy(), device) for at, device in enumerate(devices)]
            placed += jax.block_until_ready(copies)
        return jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, placed, dtype=leaf.dtype)

    return jax.tree.map_with_path(load, like)
