"""From a config to its program, or to its train step alone."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from workbench.config.hooks import load_hook
from workbench.config.mesh_sizes import Sizes
from workbench.config.sections import Config, ConfigSource, load_config
from workbench.data.batches import Batches
from workbench.devices import runtime
from workbench.errors import WorkbenchError
from workbench.language.language_model import LanguageModel
from workbench.language.language_program import LanguageProgram
from workbench.optim.muon.plan import MuonPlan
from workbench.sharding.mesh import as_mesh, make_mesh, with_auto_axes
from workbench.training.program import Program, Watch, unwatched
from workbench.training.task import Task


def _no_corpus() -> Batches:
    raise WorkbenchError("Only a run has a corpus.")


def build_program(
    config: Config, mesh: Mesh, corpus: Callable[[], Batches] = _no_corpus, watch: Watch = unwatched
) -> Program:
    """Returns the program of `train.task`, or else the language model's, which reads `corpus()`."""
    mesh = with_auto_axes(mesh)
    if not config.train.task:
        return LanguageProgram(config, mesh, corpus)
    config.placement.check_axes(dict(mesh.shape))
    hook = load_hook("train.task", config.train.task, ("config", "mesh"))
    task = hook(config, mesh)
    if not isinstance(task, Task):
        raise hook.error(f"must return a wb.Task, not {type(task).__name__}.")
    return Program(config, mesh, task, hook, watch)


def train_step(config: ConfigSource, mesh: Mesh | Sizes) -> tuple[Callable[..., Any], Any, Any]:
    """Returns the real train step of `config` on `mesh`, with the shapes of its state and batch.

    Args:
      config: A config, a bundled name such as "llama-8b", or a path.
      mesh: A mesh, which may be made for `hardware` that is not there, or the sizes of one on this machine.

    Returns:
      `(step, state, batch)`, where `step(state, batch)` is jitted. Nothing is allocated. A task's step gets the key of
      the first step. The language model's batch is int32 `[microbatches, rows, context + 1]`, with -1 for no token.

    Example:
      >>> step, state, batch = wb.train_step("small", "fsdp=8")
      >>> wb.audit(step, state, batch), wb.layout(state)
    """
    loaded = load_config(config).with_pretrained_sizes()
    program = build_program(loaded, mesh if isinstance(mesh, Mesh) else make_mesh(mesh))

    def first_step(state: Any, batch: Any) -> Any:
        return program.step(state, batch, 0)

    step = jax.jit(first_step, out_shardings=(program.shardings, program.replicated), donate_argnums=0)
    absent = runtime.is_absent(runtime.target_of(program.mesh))
    return runtime.CompileOnly(step, program.mesh) if absent else step, program.state, program.batch


def muon_plan(config: Config, sizes: Sizes) -> MuonPlan:
    """Returns where the built-in Muon works on each of the model's matrices, and why the rest go to Adam."""
    if config.train.task or config.optimizer.factory or config.optimizer.name != "muon":
        raise WorkbenchError("Only the built-in Muon has a plan here. Your own gives it as tx.plan(params).")
    model = LanguageModel(config, as_mesh(sizes))
    plan = model.optimizer.plan(model.state.params)
    return dataclasses.replace(plan, adam=tuple(model.blueprint.adam_reasons.items()))
