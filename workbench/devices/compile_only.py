"""Devices that need not exist: XLA's GPU compiler takes a description of the chip in their place."""

import dataclasses
import functools
import importlib.metadata
import importlib.util
import logging
import os
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import topologies

from workbench.compat import private_jax
from workbench.devices.hardware import CHIPS, chip_name, chip_of
from workbench.errors import WorkbenchError, suggest

MAX_DEVICES = 16_384
GPUS_PER_NODE = 8
_SKIP_CHECK = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"
INSTALL = "pip install '.[gpu-compiler]'"


@dataclasses.dataclass(frozen=True)
class _Gpu:
    """What XLA must know of a GPU. Without `links`, it takes the node to lack NVLink, and picks other collectives."""

    name: str
    generation: int
    cores: int
    units_per_core: int
    gigahertz: float
    shared_bytes: int
    cache_bytes: int
    memory_bytes: int
    memory_bandwidth: float
    links: int

    def as_target_config(self) -> str:
        """Returns XLA's `GpuTargetConfigProto` as text. The limits that are written out hold for all of these chips."""
        features = "ACCELERATED_FEATURES" if self.generation >= 9 else "NONE"
        return f"""
            platform_name: "CUDA"
            device_description_str: "{self.name}"
            gpu_device_info {{
              cuda_compute_capability {{ major: {self.generation} feature_extension: {features} }}
              core_count: {self.cores}
              fpus_per_core: {self.units_per_core}
              clock_rate_ghz: {self.gigahertz}
              shared_memory_per_core: {self.shared_bytes}
              shared_memory_per_block_optin: {self.shared_bytes - 1024}
              l2_cache_size: {self.cache_bytes}
              device_memory_size: {self.memory_bytes}
              memory_bandwidth: {self.memory_bandwidth:.0f}
              device_interconnect_info {{ active_links: {self.links} }}
              shared_memory_per_block: 49152
              threads_per_warp: 32
              threads_per_block_limit: 1024
              threads_per_core_limit: 2048
              registers_per_block_limit: 65536
              registers_per_core_limit: 65536
              block_dim_limit_x: 2147483647
              block_dim_limit_y: 65535
              block_dim_limit_z: 65535
            }}"""


# The SXM parts. The figures are those of XLA's own descriptions, and the A100's 12 links are NVIDIA's.
_GPUS = {
    "a100": _Gpu("NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 167_936, 41_943_040, 85_100_068_864, 2.03904e12, 12),
    "h100": _Gpu("NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 233_472, 52_428_800, 84_942_979_072, 3.35232e12, 18),
    "h200": _Gpu("NVIDIA H200", 9, 132, 128, 1.98, 233_472, 52_428_800, 151_397_597_184, 4.8e12, 18),
    "b200": _Gpu("NVIDIA B200", 10, 148, 128, 1.965, 233_472, 132_644_864, 191_502_876_672, 7.67232e12, 18),
}

COMPILABLE = tuple(_GPUS)


def name_of(device_kind: str) -> str | None:
    """Returns the name under which devices of this kind can be compiled for, if they can."""
    return next((name for name in _GPUS if chip_of(device_kind) is CHIPS[name]), None)


def has_compiler() -> bool:
    """Returns whether JAX's CUDA plugin is installed."""
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (13, 12))


def _is_no_plugin_error(record: logging.LogRecord) -> bool:
    return not (record.exc_info and "xla_cuda" in record.getMessage())


@functools.cache
def _load_compiler() -> None:
    """On a machine with a GPU, JAX drops its CUDA plugin if CUDA's libraries are missing. Compiling needs none.

    So the plugin is loaded again without that check, after JAX has chosen its devices, and no GPU is opened.
    """
    logger = logging.getLogger(private_jax.PLUGIN_LOGGER)
    logger.addFilter(_is_no_plugin_error)
    try:
        is_loaded = private_jax.load_plugins()
    finally:
        logger.removeFilter(_is_no_plugin_error)
    if is_loaded:
        return
    jax.devices()
    plugins = [plugin for plugin in importlib.metadata.entry_points(group="jax_plugins") if "cuda" in plugin.name]
    os.environ[_SKIP_CHECK] = "1"
    try:
        for plugin in plugins[:1]:
            plugin.load().initialize()
    finally:
        del os.environ[_SKIP_CHECK]  # workers would open the GPU without its libraries


@functools.cache  # so that equal meshes are made of the same devices, and share JAX's caches
def _cluster(name: str, nodes: int, gpus_per_node: int) -> tuple[Any, ...]:
    description = _GPUS[name].as_target_config()
    shape = f"{nodes}x1x{gpus_per_node}"  # NVLink domains, hosts in each, and GPUs in each host
    try:
        _load_compiler()
        return tuple(topologies.get_topology_desc(platform="cuda", target_config=description, topology=shape).devices)
    except RuntimeError as error:
        raise WorkbenchError(
            f"JAX's CUDA plugin did not load ({error}). Check that it has jax's version, {jax.__version__}."
        ) from error


def absent_devices(hardware: str, count: int) -> Sequence[Any]:
    """Returns `count` GPUs, in nodes of 8, for which programs compile and on which nothing runs."""
    name = chip_name(hardware)
    if name not in _GPUS:
        if name in CHIPS or "tpu" in str(hardware).lower():
            raise WorkbenchError(
                f"Only {', '.join(_GPUS)} can be compiled for without the chips, and not {hardware!r}. Leave "
                "`hardware` out to use this machine's devices, or see wb.estimate for a prediction by formula."
            )
        raise WorkbenchError(f"Unknown hardware {hardware!r}. {suggest(name, _GPUS)}")
    if count > MAX_DEVICES:
        raise WorkbenchError(f"A mesh to compile for can have {MAX_DEVICES:,} devices, not {count:,}.")
    if not has_compiler():
        raise WorkbenchError(
            f"Compiling for {hardware!r} needs the extra gpu-compiler, which runs on Linux without a GPU. "
            f"In the workbench's clone, run {INSTALL} and restart Python."
        )
    nodes = -(-count // GPUS_PER_NODE)
    return _cluster(name, nodes, min(count, GPUS_PER_NODE))[:count]
