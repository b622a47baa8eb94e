"""`Task`: all that a run needs to know of what it trains."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from workbench.arguments import check_function


@dataclasses.dataclass(frozen=True)
class Task:
    """A state, a step and a batch. `train.task` names a function `build(config, mesh)` that returns one.

    Attributes:
      init: `init(key)` returns the first state: any pytree of arrays, such as dicts, NNX or Equinox modules and
        typed keys. Leaves that are no arrays, such as activation functions, are constants, except for
        Python numbers that a step changes.
      step: `step(state, batch, key)` returns the next state, and scalars by name with "loss" among them. It is
        pure, and the run compiles it. `key` depends only on the seed and the step.
      batch: `batch(step)` returns the global batch of a step, counted from 1, as a pytree of arrays. Each is split
        on its first dimension by the `batch` rule, or is replicated if that does not divide. A process reads only
        its own rows, so anything with `shape`, `dtype` and slicing will do, such as a memory map.
      shardings: `shardings(shapes)` returns `NamedSharding`s for the state's shapes, as a tree or a prefix of one.
        A dimension that does not divide is replicated. By default the whole state is.
      evaluate: `evaluate(state)` returns scalars by name with "val_loss" among them. It is pure, and compiled too.
      fingerprint: `fingerprint()` returns text that identifies the task's data. The run pins it when it first trains,
        and refuses to go on with another.
      sample: `sample(state, prompt, tokens, temperature, seed)` gives what `run.sample` returns.
      export: `export(state, folder)` fills the folder of `run.export`.

    Example:
      >>> def build(config, mesh):
      ...     def step(weight, x, key):
      ...         loss, grad = jax.value_and_grad(lambda w: ((w * x - 3 * x) ** 2).mean())(weight)
      ...         return weight - 0.1 * grad, {"loss": loss}
      ...     return wb.Task(jax.random.normal, step, lambda step: np.random.default_rng(step).normal(size=64))
    """

    init: Callable[[jax.Array], Any]
    step: Callable[[Any, Any, jax.Array], tuple[Any, Mapping[str, Any]]]
    batch: Callable[[int], Any]
    shardings: Callable[[Any], Any] | None = None
    evaluate: Callable[[Any], Mapping[str, Any]] | None = None
    fingerprint: Callable[[], str] | None = None
    sample: Callable[[Any, Any, int, float, int], Any] | None = None
    export: Callable[[Any, Path], None] | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_function(f"A task's {name}", value, optional=name not in ("init", "step", "batch"))
