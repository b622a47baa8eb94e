"""Refuses a language model that cannot fit on its mesh, before anything is allocated."""

import warnings
from collections.abc import Sequence
from typing import cast

from jax.sharding import Mesh

from workbench.devices import runtime
from workbench.errors import WorkbenchError
from workbench.lm.estimate.device_share import DeviceShare, Shapes
from workbench.lm.estimate.footprint import Footprint
from workbench.lm.language_model import LanguageModel
from workbench.lm.losses import logits_chunk
from workbench.lm.model.abstract import TAKEN_FOR_A_TABLE
from workbench.runs.training.compiling import bytes_per_device, check_fits, describe_keys
from workbench.sharding.mesh_sizes import format_sizes
from workbench.units import format_bytes

PREDICTION_MARGIN = 1.2  # a run is refused only if it misses by more than the prediction could
_BATCH_KEYS = ("train.batch_size", "train.microbatches", "model.context")


def _least_needs(model: LanguageModel, sizes: str) -> dict[str, int]:
    """Returns the least that a step holds on each device. An evaluation holds less."""
    config = model.config
    needs = {
        f"the model and its optimizer's state ({sizes})": bytes_per_device(model.state),
        f"a batch ({describe_keys(config, _BATCH_KEYS)})": bytes_per_device(model.rows.packed),
    }
    if not config.model.factory:  # the backward pass needs the logits and each layer's input, of two bytes or more
        tokens = model.rows.packed.shape[1] * config.model.context
        is_chunked = logits_chunk(config, bool(model.rows.schedule))
        per_token = 2 * max(0 if is_chunked else config.model.vocabulary, config.model.layers * config.model.width)
        needs[f"the activations of a microbatch ({sizes})"] = tokens * per_token // model.mesh.size
    return needs


def check_model(model: LanguageModel, size_keys: Sequence[str]) -> None:
    """Raises if the model is sure or predicted not to fit. The error names the batch's keys and the `size_keys`."""
    config = model.config
    mesh = cast(Mesh, model.mesh)
    sizes = describe_keys(config, [*_BATCH_KEYS, *size_keys])
    check_fits(mesh, _least_needs(model, sizes))
    share = DeviceShare(Shapes(model), dict(mesh.shape), runtime.target_of(mesh).platform)
    step = Footprint(share, config.train.microbatches, config.model.remat)
    # The formula of the activations is the built-in model's. Any other is checked once it has been compiled.
    needed = share.state_bytes + step.memory()["gradients"] if config.model.factory else step.peak_bytes()
    limit = runtime.memory_per_device(list(mesh.devices.flat))
    if needed > PREDICTION_MARGIN * limit:
        raise WorkbenchError(
            f"This config is predicted to need {format_bytes(needed)} on each device of {format_sizes(mesh.shape)}, "
            f"which has {format_bytes(limit)} ({sizes}). Use more devices, model.remat or train.microbatches, or for "
            "long rows the mesh axis context. wb.rank_meshes shows what would fit."
        )
    tables = [name for name, reason in model.abstract.adam_reasons.items() if reason == TAKEN_FOR_A_TABLE]
    if len(tables) > 2:  # more than an embedding and a head
        warnings.warn(f"Each of {', '.join(tables)} goes to Adam: {TAKEN_FOR_A_TABLE}.", stacklevel=2)
