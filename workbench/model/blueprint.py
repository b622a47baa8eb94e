"""Any NNX language model, split into its arrays and a pure function of them."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from workbench.errors import WorkbenchError
from workbench.model.config import ModelConfig
from workbench.model.llama import Llama
from workbench.sharding.rules import leaf_name

STACK_NAMES = ("layers", "expert")  # logical axes that stack matrices, where a parameter declares no matrix axes


def _load_factory(reference: str) -> Callable[..., Any]:
    source, _, name = reference.rpartition(":")
    try:
        if source.endswith(".py"):
            spec = importlib.util.spec_from_file_location(f"workbench_factory_{Path(source).stem}", source)
            assert spec and spec.loader
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        elif source == "__main__":
            raise ImportError("workers cannot import a notebook or a script's main module, so move it to a file")
        else:
            with contextlib.ExitStack() as stack:
                sys.path.append(str(Path.cwd()))
                stack.callback(sys.path.pop)
                module = importlib.import_module(source)
        return getattr(module, name)
    except (ImportError, OSError, AttributeError, SyntaxError) as error:
        raise WorkbenchError(f"model.factory {reference!r} cannot be loaded: {error}.") from error


def _matrix_axes(variable: Any, names: tuple, shape: tuple[int, ...], vocabulary: int) -> tuple | None:
    """Returns the declared (reduction, output) axes, or else those of a hidden matrix or a stack of them."""
    if "matrix_axes" in variable.get_metadata():
        return variable.get_metadata("matrix_axes")
    dims = tuple(dim for dim in range(len(shape)) if dim >= len(names) or names[dim] not in STACK_NAMES)
    over_vocabulary = "vocab" in names if names else vocabulary in shape
    return dims if len(dims) == 2 and not over_vocabulary else None


class Blueprint:
    """What a model is, apart from its weights and from where they live. Building one allocates nothing.

    Attributes:
      params: The shapes of the trained arrays, as a nested dict.
      buffers: The shapes of the other variables, such as running statistics.
      logical: The logical axis names of each array, by its path.
      matrix_axes: Like `params`, each leaf's (reduction, output) axes, or None for AdamW. By path.
    """

    def __init__(self, config: ModelConfig):
        self.config = config
        self._factory = _load_factory(config.factory) if config.factory else Llama
        self._graph, *self._states = jax.eval_shape(self._build, jax.ShapeDtypeStruct((2,), jnp.uint32))
        params, _, buffers = self._states
        self.params, self.buffers = nnx.to_pure_dict(params), nnx.to_pure_dict(buffers)
        self.logical: dict[str, tuple] = {}
        self.matrix_axes: dict[str, tuple | None] = {}
        for path, variable in jax.tree.leaves_with_path([params, buffers], lambda x: isinstance(x, nnx.Variable)):
            name = leaf_name(path[1:])
            is_variable = isinstance(variable, nnx.Variable)
            self.logical[name] = tuple(variable.get_metadata().get("out_sharding") or ()) if is_variable else ()
            if isinstance(variable, nnx.Param):
                shape = variable.get_raw_value().shape
                self.matrix_axes[name] = _matrix_axes(variable, self.logical[name], shape, config.vocabulary)

    def _build(self, key: jax.Array) -> tuple[Any, ...]:
        with nnx.use_eager_sharding(False):
            model = self._factory(self.config, nnx.Rngs(jax.random.wrap_key_data(key)))
        if not isinstance(model, nnx.Module):
            raise WorkbenchError(f"model.factory must return an nnx.Module, but it returned {type(model).__name__}.")
        return nnx.split(model, nnx.Param, nnx.RngState, ...)

    def init(self, key: jax.Array) -> tuple[Any, Any]:
        """Returns fresh parameters and buffers."""
        _, params, _, buffers = self._build(key)
        return nnx.to_pure_dict(params), nnx.to_pure_dict(buffers)

    def apply(self, params: Any, buffers: Any, tokens: jax.Array, key: jax.Array | None = None) -> tuple[Any, Any, Any]:
        """Returns logits, the model's own loss per token, and the buffers after the call.

        With a `key` the model trains, and draws its randomness from it. Without, it evaluates.
        """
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
        output = model(tokens)
        logits, extra = output if isinstance(output, tuple) else (output, 0.0)
        expected = (*tokens.shape, self.config.vocabulary)
        if logits.shape != expected or jnp.shape(extra) not in ((), tokens.shape):
            raise WorkbenchError(
                f"The model must return logits of shape {expected}, alone or with a loss of shape {tokens.shape}. "
                f"It returned {jax.tree.map(jnp.shape, output)}."
            )
        return logits, extra, nnx.to_pure_dict(nnx.state(model, nnx.Param, nnx.RngState, ...)[2])
