"""Every use of a private part of Orbax. Each loads when called, so a rename breaks only one feature."""

from collections.abc import Coroutine
from pathlib import Path
from typing import Any


def set_barrier_timeout(seconds: int) -> None:
    """Orbax gives up on a host that reads or writes for 300 s longer than another, and has no setting for that."""
    from orbax.checkpoint._src.multihost import multihost
    from orbax.checkpoint.experimental.v1._src.synchronization import multihost as multihost_v1

    for module in (multihost, multihost_v1):
        module._DEFAULT_BARRIER_TIMEOUT = seconds


def run_sync(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Runs a type handler's coroutine, even within a kernel's event loop."""
    from orbax.checkpoint._src import asyncio_utils

    return asyncio_utils.run_sync(coroutine)


def tensorstore_context(is_ocdbt: bool) -> Any:
    from orbax.checkpoint._src.serialization.tensorstore_utils import get_ts_context

    return get_ts_context(use_ocdbt=is_ocdbt)


def entry_type() -> Any:
    """Returns the class of the leaves in a tree's recorded structure."""
    from orbax.checkpoint._src.metadata.tree import ValueMetadataEntry

    return ValueMetadataEntry


def structure_from_metadata(settings: dict[str, Any]) -> Any:
    from orbax.checkpoint._src.metadata.tree import InternalTreeMetadata

    return InternalTreeMetadata.from_json(settings).as_nested_tree()


def structure_from_aggregate_file(folder: Path) -> Any:
    import orbax.checkpoint as ocp
    from etils import epath

    return ocp.PyTreeCheckpointHandler()._get_internal_metadata(epath.Path(folder))[0]
