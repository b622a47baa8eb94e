"""Any NNX language model, split into its arrays and a pure function of them."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from workbench.config.hooks import load_hook
from workbench.config.model import ModelConfig
from workbench.errors import WorkbenchError
from workbench.model.decoder import Llama
from workbench.sharding.rules import leaf_name

STACK_NAMES = ("layers", "expert")  # logical axes that stack matrices, where a parameter declares no matrix axes
TAKEN_FOR_A_TABLE = "it has no logical names, and a side as long as the vocabulary. Give it matrix_axes for Muon"


def _matrix_axes(variable: Any, names: tuple, shape: tuple[int, ...], vocabulary: int) -> tuple | str:
    """Returns the (reduction, output) axes of a hidden matrix or a stack of them, or else the reason for Adam."""
    if "matrix_axes" in variable.get_metadata():
        return variable.get_metadata("matrix_axes") or "it has no matrix axes"
    dims = tuple(dim for dim in range(len(shape)) if dim >= len(names) or names[dim] not in STACK_NAMES)
    if len(dims) != 2:
        return "it is no matrix, nor a stack of them along layers or expert"
    if "vocab" in names:
        return "it has a vocab dimension"
    return TAKEN_FOR_A_TABLE if not names and vocabulary in shape else dims


class Blueprint:
    """What a model is, apart from its weights and from where they live. Building one allocates nothing.

    Attributes:
      params: The shapes of the trained arrays, as a nested dict.
      buffers: The shapes of the other variables, such as running statistics.
      logical: The logical axis names of each array, by its path.
      matrix_axes: Like `params`, each leaf's (reduction, output) axes, or None for AdamW. By path.
      adam_reasons: Why each leaf that has None has it.
    """

    def __init__(self, config: ModelConfig):
        self.config = config
        hook = load_hook("model.factory", config.factory, ("config", "rngs")) if config.factory else None
        self._factory = hook.function if hook else Llama
        self._blamed = hook.blamed if hook else contextlib.nullcontext
        self._graph, *self._states = jax.eval_shape(self._build, jax.ShapeDtypeStruct((2,), jnp.uint32))
        params, _, buffers = self._states
        self.params = nnx.to_pure_dict(params)
        self.buffers = nnx.to_pure_dict(buffers)
        self.logical: dict[str, tuple] = {}
        self.matrix_axes: dict[str, tuple | None] = {}
        self.adam_reasons: dict[str, str] = {}
        for path, variable in jax.tree.leaves_with_path([params, buffers], lambda x: isinstance(x, nnx.Variable)):
            name = leaf_name(path[1:])
            is_variable = isinstance(variable, nnx.Variable)
            self.logical[name] = tuple(variable.get_metadata().get("out_sharding") or ()) if is_variable else ()
            if isinstance(variable, nnx.Param):
                shape = variable.get_raw_value().shape
                axes = _matrix_axes(variable, self.logical[name], shape, config.vocabulary)
                self.matrix_axes[name] = None if isinstance(axes, str) else axes
                if isinstance(axes, str):
                    self.adam_reasons[name] = axes

    def _build(self, key: jax.Array) -> tuple[Any, ...]:
        with nnx.use_eager_sharding(False), self._blamed():
            model = self._factory(self.config, nnx.Rngs(jax.random.wrap_key_data(key)))
            if not isinstance(model, nnx.Module):
                raise WorkbenchError(f"It must return an nnx.Module, but it returned {type(model).__name__}.")
        return nnx.split(model, nnx.Param, nnx.RngState, ...)

    def init(self, key: jax.Array) -> tuple[Any, Any]:
        """Returns fresh parameters and buffers."""
        _, params, _, buffers = self._build(key)
        return nnx.to_pure_dict(params), nnx.to_pure_dict(buffers)

    def assemble(self, params: Any, buffers: Any, key: jax.Array | None = None) -> Any:
        """Returns the module. With a `key` it trains, and draws its randomness from that. Without, it evaluates."""
        root = jax.random.key(0) if key is None else jax.random.wrap_key_data(key)
        streams = [
            jax.random.split(jax.random.fold_in(root, index), like.shape)
            if jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
            else jnp.zeros(like.shape, like.dtype)
            for index, like in enumerate(jax.tree.leaves(self._states[1]))
        ]
        values = (params, streams, buffers)
        states = (
            jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(tree))
            for like, tree in zip(self._states, values)
        )
        model = nnx.merge(self._graph, *states)
        model.eval() if key is None else model.train()
        return model

    def apply(self, params: Any, buffers: Any, tokens: jax.Array, key: jax.Array | None = None) -> tuple[Any, Any, Any]:
        """Returns logits, the model's own loss per token, and the buffers after the call."""
        model = self.assemble(params, buffers, key)
        with self._blamed():
            logits, extra = self._checked(model(tokens), tokens.shape)
        return logits, extra, nnx.to_pure_dict(nnx.state(model, nnx.Param, nnx.RngState, ...)[2])

    def _checked(self, output: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
        logits, extra = output if isinstance(output, tuple) else (output, 0.0)
        expected = (*shape, self.config.vocabulary)
        if logits.shape != expected or jnp.shape(extra) not in ((), shape):
            raise WorkbenchError(
                f"The model must return logits of shape {expected}, alone or with a loss of shape {shape}. "
                f"It returned {jax.tree.map(jnp.shape, output)}."
            )
        return logits, extra
