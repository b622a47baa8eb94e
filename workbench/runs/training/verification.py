"""The trials in which `wb.verify` checks the step of a config."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from workbench.errors import WorkbenchError
from workbench.programs.verification.tolerance import Reference
from workbench.programs.verification.trial import Trial
from workbench.programs.verification.verify import as_meshes
from workbench.runs.config import Config, ConfigSource, load_config
from workbench.runs.training.compiling import bytes_per_device, describe_keys
from workbench.runs.training.program import Program
from workbench.sharding.mesh_sizes import Sizes, refit_sizes
from workbench.units import format_bytes

MAX_STATE_BYTES = 2**31
MAX_WORK = 1e13  # the state's bytes times a batch's tokens, which is about twice a step's FLOPs
STEPS_BEFORE = 2  # so that the moments, the learning rate and an adapter's weights have left zero
_MOST_DEVICES = 8


def _usual_meshes(config: Config) -> list[Sizes]:
    """Returns the config's mesh on all devices and on a count that does not divide the batch, and one more."""
    most = min(jax.device_count(), _MOST_DEVICES)
    if most < 2:
        raise WorkbenchError("A check needs several devices. Call wb.setup(devices=8, virtual=True) before any JAX.")
    uneven = [count for count in range(3, most + 1) if config.train.batch_size % count][:1]
    meshes = [refit_sizes(config.placement.mesh, count) for count in dict.fromkeys([most, *uneven])]
    has_tensor = not config.train.task and any("tensor" in axes for _, axes in config.placement.rules)
    return [*meshes, *[{"fsdp": most // 4 or 1, "tensor": 2}] * has_tensor]


def _check_size(program: Program) -> None:
    size = bytes_per_device(program.state)
    if size > MAX_STATE_BYTES or size * program.batch_count > MAX_WORK:
        keys = (*program.task.size_keys, *["model.context"] * bool(program.task.size_keys), "train.batch_size")
        raise WorkbenchError(
            f"This config is too large to verify on one device: its state has {format_bytes(size)}, and a batch "
            f"{program.batch_count:,} tokens or rows. Make these smaller: {describe_keys(program.config, keys)}."
        )


def _trial(program: Program, state: Any, step: int) -> Trial:
    def comparable(result: tuple[Any, Any]) -> dict[str, Any]:
        return {"metrics": result[1], **program.to_stored(result[0])}

    def one_step(state: Any, batch: Any, done: Any) -> Any:
        state, metrics = program.pure_step(state, batch, done)
        return jax.lax.with_sharding_constraint(state, program.shardings), metrics

    advice = ""
    if program.config.train.batch_size % math.prod(program.mesh.shape.values()) and not program.config.train.task:
        advice = "This mesh pads the batch with empty rows, which changes a model that mixes the rows of a batch."
    return Trial(program.mesh, one_step, (state, program.place_batch(step), np.int32(step - 1)), comparable, advice)


def pairs(source: ConfigSource, meshes: Any) -> Iterator[tuple[Reference, Trial]]:
    """Yields one step on each mesh, with one device's. All start from the state that one device reaches."""
    config = load_config(source)
    chosen = as_meshes(_usual_meshes(config) if meshes is None else meshes)
    alone = Program(config, Mesh(np.full((1,) * len(chosen[0].shape), chosen[0].devices.flat[0]), chosen[0].axis_names))
    _check_size(alone)
    one = _trial(alone, state := alone.init(), 1)
    for step in range(1, STEPS_BEFORE + 1):
        state, _ = one.result(one.run_disturbed(0, 0))
        one.inputs = jax.tree.leaves((state, alone.place_batch(step + 1), np.int32(step)))
    reference = Reference(one)
    for program in (Program(config, mesh) for mesh in chosen):
        yield reference, _trial(program, program.adopt(state), STEPS_BEFORE + 1)
