"""Reading pretrained weights a tensor at a time, straight to their shards."""

import collections
import math
from typing import Any

import jax
import numpy as np

from workbench.errors import WorkbenchError
from workbench.lm.huggingface.files import WeightFiles
from workbench.lm.huggingface.finding import is_local
from workbench.lm.huggingface.tensors import Parameter, parameter
from workbench.lm.model.config import ModelConfig
from workbench.sharding.rules import leaf_name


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
