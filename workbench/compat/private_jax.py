"""Every use of a private part of JAX. Each loads when called, so a rename breaks only one feature."""

import contextlib
import copy
from typing import Any

PLUGIN_LOGGER = "jax._src.xla_bridge"  # where JAX reports a plugin that did not load


def backends_are_initialized() -> bool:
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def load_plugins() -> bool:
    """Loads JAX's plugins without starting a backend, and returns whether CUDA's is among them."""
    from jax._src import xla_bridge

    xla_bridge._discover_and_register_pjrt_plugins()
    return "cuda" in xla_bridge._topology_factories


def has_nvidia_gpu() -> bool:
    from jax._src import hardware_utils

    return hardware_utils.has_visible_nvidia_gpu()


def count_tpu_chips() -> int:
    from jax._src import hardware_utils

    return hardware_utils.num_available_tpu_chips_and_device_id()[0]


def key_value_store() -> Any:
    """Returns the group's coordination service, which carries messages without the devices or a shared file."""
    from jax._src.distributed import global_state

    return global_state.client


def detect_cluster(address: str | None, timeout: int) -> tuple[str | None, int | None, int | None]:
    """Returns the coordinator, the size and the rank. JAX's public way also joins, and cannot name a missing host."""
    from jax._src.clusters import ClusterEnv

    return ClusterEnv.auto_detect_unset_distributed_params(address, None, None, None, None, timeout)[:3]


def include_in_tracebacks(path: str) -> None:
    """Has compiled programs name the lines under `path`, even if JAX takes it for Python's own code."""
    from jax._src import source_info_util

    source_info_util.register_inclusion(path)


def caching_by_source_lines() -> contextlib.AbstractContextManager[Any]:
    """By default, the persistent cache answers with the lines of whoever first compiled an equal program."""
    from jax._src import config

    return config.compilation_cache_include_metadata_in_key(True)


def inputs_beside_the_text(lowered: Any) -> tuple[list[Any], tuple[int, ...]]:
    """Returns what a lowering's text leaves out: the arrays that it closes over, and which arguments it reads."""
    return lowered._lowering.const_args, tuple(sorted(lowered._lowering.compile_args["kept_var_idx"]))


def compile_edited(lowered: Any, module: Any) -> Any:
    """Compiles an edited copy of a lowering's module, with its devices and options. The module says all shardings.

    The result has `as_text()` and `memory_analysis()`.
    """
    from jax._src.sharding_impls import UNSPECIFIED

    lowering = copy.copy(lowered._lowering)
    lowering._hlo = module
    lowering._executable = None
    left_open = {key: (UNSPECIFIED,) * len(lowering.compile_args[key]) for key in ("in_shardings", "out_shardings")}
    lowering.compile_args = lowering.compile_args | left_open
    return lowering.compile()


def text_of_module(serialized: bytes) -> str:
    """Returns the text of a serialized `HloModuleProto`."""
    from jax._src.lib import xla_client

    return xla_client.XlaComputation(serialized).get_hlo_module().to_string()
