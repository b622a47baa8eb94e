"""`rank_meshes`: the estimate of every mesh, at its best microbatches and remat, and why each loses."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from workbench.arguments import check_whole, wrong_type
from workbench.devices.hardware import Hardware, find_hardware
from workbench.errors import WorkbenchError
from workbench.lm.config import LanguageConfig
from workbench.lm.estimate import timing
from workbench.lm.estimate.device_share import DeviceShare
from workbench.lm.estimate.footprint import Footprint
from workbench.lm.estimate.predictions import (
    MAX_CHIPS,
    Chip,
    Estimate,
    Formulas,
    estimate_task,
    load_with_sizes,
    predict,
)
from workbench.lm.model.abstract import AbstractModel
from workbench.runs.config import ConfigSource
from workbench.sharding.mesh_sizes import Sizes, all_sizes, fill_sizes, format_sizes, without_unit_axes
from workbench.units import format_bytes, format_seconds

_PLANNED_SHARE = 0.75  # of a chip's memory, which leaves room for the prediction's error
_RANKED_AXES = ("data", "stage", "fsdp", "context", "expert", "tensor")


class _Candidate(NamedTuple):
    """A mesh at its best settings. Its `idle_axes` split nothing, so their devices only repeat one another."""

    estimate: Estimate
    microbatches: int
    remat: bool
    idle_axes: tuple[str, ...] = ()

    def rank(self) -> tuple:
        estimate = self.estimate
        return not estimate.fits, bool(self.idle_axes), round(estimate.step_seconds, 6), estimate.peak_bytes


def _ranked_axes(config: LanguageConfig, splits_rows: bool) -> list[str]:
    """Returns those that the rules use and that this model has a use for."""
    used = {axis for _, axes in config.rules for axis in axes}
    is_built_in = not config.train.task and config.is_built_in
    has_experts = is_built_in and bool(config.model.experts)
    has_use = {"context": splits_rows, "expert": has_experts, "stage": is_built_in and config.can_pipeline}
    return [axis for axis in _RANKED_AXES if axis in used and has_use.get(axis, True)]


def _meshes(config: LanguageConfig, devices: int, splits_rows: bool) -> Iterator[dict[str, int]]:
    """`context` must divide the row and leave each device a head. Each stage needs a layer and a row of its own."""
    model = config.model
    axes = _ranked_axes(config, splits_rows)
    for sizes in all_sizes(axes, devices) if axes else ():
        parts, stages, experts = (sizes.get(axis, 1) for axis in ("context", "stage", "expert"))
        has_heads = parts == 1 or model.context % parts == 0 and parts * sizes.get("tensor", 1) <= model.heads
        replicas = sizes.get("data", 1) * sizes.get("fsdp", 1) * experts
        has_work = stages == 1 or stages <= model.layers and stages * replicas <= config.train.batch_size
        if has_heads and has_work and (model.experts or 1) % experts == 0:
            yield without_unit_axes(sizes)


def _microbatch_counts(rows: int) -> list[int]:
    """Returns the counts worth trying for a device's rows: those that need no padding, and the powers of two."""
    divisors = [count for count in range(1, math.isqrt(rows) + 1) if rows % count == 0]
    doublings = [2**power for power in range(rows.bit_length())]
    return sorted({*divisors, *(rows // count for count in divisors), *doublings})


def _best_step(formulas: Formulas, share: DeviceShare, chip: Hardware) -> Footprint:
    """Returns the fastest step that leaves room to spare, or else the smallest."""
    counts = _microbatch_counts(math.ceil(share.config.train.batch_size / share.ways(share.batch_axes)))
    roomy = []
    too_large = []
    for remat in (False, True):
        fewest_rows = math.inf
        for count in counts:
            step = formulas.step(share, count, remat)
            if step.peak_bytes() > _PLANNED_SHARE * chip.memory:
                too_large.append(step)
            elif step.rows * step.layer_passes < fewest_rows:  # more are faster only with less padding or bubble
                fewest_rows = step.rows * step.layer_passes
                roomy.append(step)
    if not roomy:
        return min(too_large, key=Footprint.peak_bytes)
    return min(roomy, key=lambda step: timing.step_seconds(timing.activity_seconds(step, chip), chip))


def _best_on_each_mesh(
    config: LanguageConfig, devices: int, chip: Hardware, given: list[dict[str, int]]
) -> Iterator[_Candidate]:
    """A task has only its own microbatches and remat."""
    if config.train.task:
        own = (config.train.microbatches, config.model.remat) if isinstance(config, LanguageConfig) else (1, False)
        for sizes in given or _meshes(config, devices, splits_rows=False):
            yield _Candidate(estimate_task(config, sizes, chip), *own)
        return
    formulas = Formulas(config.override({"train.microbatches": 1}))  # which suits any batch, and is searched anyway
    for sizes in given or _meshes(config, devices, splits_rows=AbstractModel(config.model).has_features):
        step = _best_step(formulas, formulas.share(sizes, chip), chip)
        yield _Candidate(predict(step, chip), step.microbatches, step.remat, step.share.idle_axes)


def _why(candidate: _Candidate, winner: _Candidate) -> str:
    """Returns what a mesh has most of, beside the best: memory if it does not fit, and otherwise time."""
    estimate, best = candidate.estimate, winner.estimate
    if not estimate.fits:
        largest = max(estimate.at_peak, key=estimate.memory.__getitem__)
        needs = f"It needs {format_bytes(estimate.peak_bytes)} of {format_bytes(estimate.hardware.usable_memory)}"
        return f"{needs}, with {format_bytes(estimate.memory[largest])} for {largest}."
    if estimate is best:
        return "It is the fastest that fits."
    if candidate.idle_axes:
        return f"The axis {candidate.idle_axes[0]} splits nothing, so its devices repeat one another's work."
    if round(estimate.step_seconds, 6) == round(best.step_seconds, 6):
        return "It is as fast as the first, and needs no less memory."
    own, least = (timing.exposed_seconds(each.seconds, each.hardware) for each in (estimate, best))
    activity = max(own, key=lambda name: own[name] - least.get(name, 0))
    spends = f"It spends {format_seconds(own[activity] - least.get(activity, 0))} more on {activity}"
    if activity != "compute":
        return f"{spends}."
    if candidate.remat and not winner.remat:
        return f"{spends}, since it needs remat to fit."
    return f"{spends}, for padding or for work that several devices repeat."


def _untried(config: LanguageConfig, devices: int) -> list[str]:
    length = config.divided_lengths().get("context", devices)
    if devices == 1 or math.gcd(length, devices) > 1:
        return []
    return [f"The context axis was not tried, since no factor of {devices} divides the length {length:,}."]


def _row(candidate: _Candidate, winner: _Candidate, notes: list[str]) -> dict[str, Any]:
    predicted = candidate.estimate
    return {
        "mesh": format_sizes(predicted.mesh),
        "fits": predicted.fits,
        "predicted_gib": predicted.peak_bytes / 2**30,
        "predicted_seconds": predicted.step_seconds,
        "bound": predicted.bound,
        "muon_share": predicted.muon_share,
        "microbatches": candidate.microbatches,
        "remat": candidate.remat,
        "tokens_per_second": predicted.tokens_per_second,
        "why": _why(candidate, winner),
        "notes": " ".join([*predicted.kernels, *predicted.fallbacks, *notes]),
    }


def rank_meshes(config: ConfigSource, devices: int, hardware: Chip = "h100", meshes: Sequence[Sizes] = ()) -> Any:
    """Predicts every mesh of so many devices, at its best microbatches and remat.

    The axes are data, stage, fsdp, context, expert and tensor, as far as the model can use them.

    Args:
      config, hardware: As for `estimate`.
      devices: How many chips there are.
      meshes: Ranks only these, such as `["tensor=8,fsdp=-1"]`, with their axes in the given order.

    Returns:
      A DataFrame with a row for each mesh, the fastest that fits first. A row's figures hold with its `microbatches`
      as `train.microbatches` and its `remat` as `model.remat`. Those are the fastest that need at most three quarters
      of the chip's memory, or else those that need the least. `why` says what a mesh loses by, and `notes` what it
      cannot split and which kernels it cannot use.
    """
    import pandas as pd

    devices = check_whole("devices", devices, most=MAX_CHIPS)
    chip = find_hardware(hardware)
    loaded = load_with_sizes(config)
    if isinstance(meshes, str) or not isinstance(meshes, Sequence):
        raise wrong_type("meshes", "a list of meshes' sizes", meshes)
    given = [fill_sizes(sizes, devices) for sizes in meshes]
    for sizes in given:
        loaded.check_axes(sizes)
    found = list(_best_on_each_mesh(loaded, devices, chip, given))
    if not found:
        raise WorkbenchError(
            f"placement.rules fill no mesh of {devices} devices along {', '.join(_RANKED_AXES)}. "
            "Give a mesh of your own axes to wb.estimate."
        )
    found.sort(key=_Candidate.rank)
    return pd.DataFrame([_row(candidate, found[0], _untried(loaded, devices)) for candidate in found])
