"""Any NNX language model, split into its arrays and a pure function of them."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from workbench.errors import WorkbenchError
from workbench.lm.model import lora
from workbench.lm.model.attention.forms import use_form
from workbench.lm.model.batch import Batch
from workbench.lm.model.config import ModelConfig
from workbench.lm.model.decoder import Decoder
from workbench.lm.model.intermediates import Sown, sown_by
from workbench.runs.hooks import load_hook
from workbench.sharding.rules import constrain, leaf_name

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


class Output(NamedTuple):
    """What a model makes of a batch.

    Attributes:
      values: The features [B, T, D] of a model that has a `head`, and otherwise the logits [B, T, V].
      head: Its output matrix [V, D], or None.
      own_loss: A loss for each token, which is trained on and not reported.
      buffers: Its variables other than parameters, after the call.
      intermediates: What it has sown.
    """

    values: jax.Array
    head: jax.Array | None
    own_loss: Any
    buffers: Any
    intermediates: Sown


class AbstractModel:
    """What a model is, apart from its weights and from where they live. Building one allocates nothing.

    Attributes:
      params: The shapes of the trained arrays, as a nested dict.
      frozen: Those of the weights that LoRA leaves as they are.
      buffers: The shapes of the other variables, such as running statistics.
      logical: The logical axis names of each array, by its path.
      matrix_axes: Like `params`, each leaf's (reduction, output) axes, or None for AdamW. By path.
      adam_reasons: Why each leaf that has None has it.
      has_features: Whether it offers `features` and `output_matrix`, and not only whole logits.
    """

    def __init__(self, config: ModelConfig):
        self.config = config
        hook = load_hook("model.factory", config.factory, ("config", "rngs")) if config.factory else None
        self._factory = hook.function if hook else Decoder
        self._blamed = hook.blamed if hook else contextlib.nullcontext
        self._graph, *self._states = jax.eval_shape(self._build, jax.ShapeDtypeStruct((2,), jnp.uint32))
        params, _, buffers = self._states
        self.params, self.frozen = jax.eval_shape(self._split, nnx.to_pure_dict(params))
        self.buffers = nnx.to_pure_dict(buffers)
        self.logical: dict[str, tuple] = {}
        self.matrix_axes: dict[str, tuple | None] = {}
        self.adam_reasons: dict[str, str] = {}
        for path, variable in jax.tree.leaves_with_path([params, buffers], lambda x: isinstance(x, nnx.Variable)):
            name = leaf_name(path[1:])
            is_variable = isinstance(variable, nnx.Variable)
            self.logical[name] = tuple(variable.get_metadata().get("out_sharding") or ()) if is_variable else ()
            if isinstance(variable, nnx.Param) and (not config.lora or name.endswith(lora.FACTORS)):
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
        self.has_features = all(callable(getattr(model, name, None)) for name in ("features", "output_matrix"))
        if not self.has_features and not callable(model):
            with self._blamed():
                raise WorkbenchError("Its module needs both features(batch) and output_matrix(), or else __call__.")
        return nnx.split(model, nnx.Param, nnx.RngState, ...)

    def _split(self, weights: Any) -> tuple[Any, Any]:
        params, frozen = lora.split_trained(self.config, weights)
        return params, jax.tree.map_with_path(
            lambda at, x: x.astype(lora.frozen_dtype(self.config, leaf_name(at))), frozen
        )

    @property
    def base(self) -> Any:
        """The shapes of what a pretrained model gives."""
        return self.frozen or self.params

    def init(self, key: jax.Array) -> tuple[Any, Any, Any]:
        """Returns fresh parameters, frozen weights and buffers."""
        _, weights, _, buffers = self._build(key)
        return *self._split(nnx.to_pure_dict(weights)), nnx.to_pure_dict(buffers)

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

    @property
    def has_streams_or_buffers(self) -> bool:
        """Whether each call draws random numbers or may change variables, as dropout and batch norm do."""
        return bool(jax.tree.leaves(self._states[1:]))

    @property
    def depends_on_microbatches(self) -> bool:
        """Whether the result may depend on how many calls a batch takes, through random streams, state or experts."""
        return not self.has_features or self.has_streams_or_buffers or bool(self.config.balance_rows)

    def apply(self, params: Any, buffers: Any, batch: Batch, key: jax.Array | None = None) -> Output:
        """Calls the model. `params` has the frozen weights too. `key` is as for `assemble`."""
        model = self.assemble(params, buffers, key)
        with self._blamed(), use_form(self.config.attention):
            if self.has_features:
                head = self._checked_head(model.output_matrix())
                result = model.features(jax.tree.map(lambda x: constrain(x, "batch", "context"), batch))
                values, own_loss = _checked(result, batch, "features", head.shape[1])
            else:
                head = None
                values, own_loss = _checked(model(batch.tokens), batch, "logits", self.config.vocabulary)
        declared = {path for path, _ in nnx.to_flat_state(self._states[2])}

        def is_only_sown(path: tuple, variable: Any) -> bool:
            return isinstance(variable, nnx.Intermediate) and path not in declared

        *_, new_buffers = nnx.state(model, nnx.Param, nnx.RngState, is_only_sown, ...)
        return Output(values, head, own_loss, nnx.to_pure_dict(new_buffers), sown_by(model))

    def _checked_head(self, head: Any) -> jax.Array:
        head = head[...] if isinstance(head, nnx.Variable) else head
        shape = getattr(head, "shape", None)
        if shape is None or len(shape) != 2 or shape[0] != self.config.vocabulary:
            raise WorkbenchError(
                f"output_matrix() must return [vocabulary, width], with a vocabulary of {self.config.vocabulary}. "
                f"It returned {shape or type(head).__name__}."
            )
        return head


def _checked(result: Any, batch: Batch, name: str, width: int) -> tuple[jax.Array, Any]:
    values, own_loss = result if isinstance(result, tuple) else (result, 0.0)
    shape = batch.tokens.shape
    if getattr(values, "shape", None) != (*shape, width) or jnp.shape(own_loss) not in ((), shape):
        raise WorkbenchError(
            f"The model must return {name} of shape {(*shape, width)}, alone or with a loss of shape {shape}. "
            f"It returned {jax.tree.map(jnp.shape, result)}."
        )
    return values, own_loss
