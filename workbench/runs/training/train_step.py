"""`train_step`: the step of a config, apart from any run."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from workbench.devices import runtime
from workbench.runs.config import ConfigSource, load_config
from workbench.runs.training.program import Program
from workbench.sharding.mesh import make_mesh
from workbench.sharding.mesh_sizes import Sizes


class Step:
    """A jitted step. It can also be called inside another jit, where JAX allows it no compiler options."""

    def __init__(self, jitted: Any, nested: Any, mesh: Mesh):
        self._jitted = jitted
        self._nested = nested
        self._mesh = mesh

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __call__(self, state: Any, batch: Any) -> Any:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((state, batch))):
            return self._nested(state, batch)
        runtime.check_runnable(self._mesh)
        return self._jitted(state, batch)


def train_step(config: ConfigSource, mesh: Mesh | Sizes) -> tuple[Callable[..., Any], Any, Any]:
    """Returns the real train step of `config` on `mesh`, with the shapes of its state and batch.

    Args:
      config: A config, a bundled name such as "llama-8b", or a path.
      mesh: A mesh, which may be made for `hardware` that is not there, or the sizes of one on this machine.

    Returns:
      `(step, state, batch)`, where `step(state, batch)` is jitted. Nothing is allocated. A task's step gets the key of
      the first step. The language model's batch is int32 `[microbatches, rows, context + 1]`, with -1 for no token.
      Its step also takes a `wb.Batch` of `[microbatches, rows, context]` arrays, which can carry masks.

    Example:
      >>> step, state, batch = wb.train_step("small", "fsdp=8")
      >>> wb.audit(step, state, batch), wb.layout(state)
    """
    program = Program(load_config(config), mesh if isinstance(mesh, Mesh) else make_mesh(mesh))
    program.check_compiler_options()

    def first_step(state: Any, batch: Any) -> Any:
        return program.pure_step(state, batch, 0)

    step = Step(program.jit(first_step, program.compiler_options()), program.jit(first_step), program.mesh)
    return step, program.state, program.batch
