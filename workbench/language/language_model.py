"""The language model's pure functions on one mesh: its first state, its loss, and its train and eval steps."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from workbench.config.hooks import load_hook
from workbench.config.sections import Config
from workbench.devices import runtime
from workbench.language import chunked_loss
from workbench.language.optimizer import make_optimizer
from workbench.language.optimizer_names import name_optimizer_state
from workbench.language.rows import RowLayout, TokenBatch
from workbench.language.state import TrainState
from workbench.model.blueprint import Blueprint
from workbench.model.folding import fold
from workbench.optim.schedule import learning_rate
from workbench.sharding.layout import Annotations
from workbench.sharding.mesh import AnyMesh
from workbench.sharding.rules import leaf_name, resolve, use_rules
from workbench.training.checks import check_metrics
from workbench.training.program import seeded_key

Array = jax.Array


def cross_entropy(logits: Array, targets: Array) -> Array:
    """Returns each token's loss. It compares, where a gather would make XLA collect a sharded vocabulary."""
    chosen = jnp.where(targets[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(-1)
    return jax.nn.logsumexp(logits, -1) - chosen


def logits_chunk(config: Config, platform: str) -> int | None:
    """Returns how many tokens' logits a device holds at once, or None if it holds those of whole rows."""
    chunk = chunked_loss.chunk_size(platform)
    is_whole = config.model.factory or config.train.whole_logits or config.model.context <= chunk
    return None if is_whole else chunk


class LanguageModel:
    """The model, loss and optimizer of `config` on `mesh`, which has Auto axes so that only logical names are needed.

    Attributes:
      state: The train state's shapes and shardings.
      rows: How a batch lies on the mesh.
    """

    def __init__(self, config: Config, mesh: AnyMesh):
        config.placement.check_axes(dict(mesh.shape))
        self.config = config
        self.mesh = mesh
        self.blueprint = blueprint = Blueprint(config.model)
        self.rows = RowLayout(config, mesh)
        self.replicated = NamedSharding(mesh, P())
        self._chunk = logits_chunk(config, runtime.target_of(mesh).platform)
        train = config.train
        self._loss = load_hook("train.loss", train.loss, ("logits", "targets")) if train.loss else None
        arguments = ("params", "grads", "updates")
        self._metrics = load_hook("train.metrics", train.metrics, arguments) if train.metrics else None

        self._annotations = Annotations(tuple(blueprint.logical.items()), config.placement.all_rules)
        self.param_shardings = self._shardings(blueprint.params)
        self.optimizer = make_optimizer(config, blueprint, self.param_shardings)
        opt_state = jax.eval_shape(self.optimizer.init, blueprint.params)
        logical = blueprint.logical | name_optimizer_state(opt_state, blueprint.params, blueprint.logical)
        self._annotations = Annotations(tuple(logical.items()), config.placement.all_rules)

        step, key = jax.eval_shape(lambda: (jnp.int32(0), self._key_data(1)))
        shapes = TrainState(step, blueprint.params, blueprint.buffers, opt_state, key, self._annotations)
        self.shardings = self._shardings(shapes)
        self.state = jax.tree.map(
            lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, self.shardings
        )

    def _shardings(self, tree: Any) -> Any:
        """Resolves logical names. A parameter's moments have its names, and so its sharding."""

        def sharding(path: Any, x: Any) -> NamedSharding:
            names = self._annotations.names(leaf_name(path), x.ndim) or ()
            spec, _ = resolve(names, self.config.placement.all_rules, dict(self.mesh.shape), x.shape)
            return NamedSharding(self.mesh, spec)

        return jax.tree.map_with_path(sharding, tree)

    def _key_data(self, purpose: int) -> Array:
        return jax.random.key_data(seeded_key(self.config.seed, purpose))

    def first_state(self, given: Any = None) -> TrainState:
        """Returns the state before the first step, around the `given` parameters or random ones."""
        drawn, buffers = self.blueprint.init(self._key_data(0))
        params = drawn if given is None else given
        opt_state = self.optimizer.init(params)
        return TrainState(jnp.int32(0), params, buffers, opt_state, self._key_data(1), self._annotations)

    def init(self, params: Any = None) -> TrainState:
        """Computes `first_state` on the mesh."""
        # It runs once, and LLVM at its default level spends seconds unrolling the random number generator.
        options = {"xla_backend_optimization_level": 1} if runtime.target_of(self.mesh).platform == "cpu" else None
        build = jax.jit(self.first_state, out_shardings=self.shardings, donate_argnums=0, compiler_options=options)
        return build(params)

    def under_rules(self) -> AbstractContextManager[None]:
        return use_rules(self.mesh, self.config.placement.all_rules)

    def _apply(self, params: Any, buffers: Any, tokens: Array, key: Array | None) -> tuple[Array, Any, Any]:
        with self.under_rules():
            return self.blueprint.apply(params, buffers, tokens, key)

    def _summed_in_chunks(self, loss: chunked_loss.Loss, params: Any, buffers: Any, batch: TokenBatch) -> Array:
        assert self._chunk
        with self.under_rules():
            x, head = self.blueprint.assemble(params, buffers).read(batch.inputs)
            return chunked_loss.summed_loss(loss, x, head, fold(batch.targets), fold(batch.counts), self._chunk)

    def _trained_losses(self, logits: Array, targets: Array) -> Array:
        if self._loss is None:
            return cross_entropy(logits, targets)
        losses = self._loss(logits, targets)
        if (shape := getattr(losses, "shape", None)) != targets.shape:
            raise self._loss.error(f"must return the loss of each token, of shape {targets.shape}, not {shape}.")
        return losses

    def _objective(self, params: Any, buffers: Any, batch: TokenBatch, key: Array) -> tuple[Array, tuple[Array, Any]]:
        """Returns the sum that is trained on, then the reported one, which lacks the model's own loss."""
        if self._chunk:
            total = self._summed_in_chunks(self._trained_losses, params, buffers, batch)
            return total, (total, buffers)
        logits, extra, buffers = self._apply(params, buffers, batch.inputs, key)
        losses = self._trained_losses(logits.astype(jnp.float32), batch.targets)
        return jnp.sum(losses + extra, where=batch.counts), (jnp.sum(losses, where=batch.counts), buffers)

    def _differentiate(self, params: Any, buffers: Any, batch: TokenBatch, key: Array) -> tuple[Any, Array, Any]:
        """Returns the objective's gradient, the reported sum, and the new buffers."""
        objective = functools.partial(self._objective, buffers=buffers, batch=batch, key=key)
        trained, backward, others = jax.vjp(objective, params, has_aux=True)
        reported, buffers = others
        one = jnp.ones_like(trained)
        if runtime.target_of(self.mesh).platform != "cpu":  # or XLA may hold the logits, to add the loss up last
            one, reported = jax.lax.optimization_barrier((one, reported))
        return backward(one)[0], reported, buffers

    def _count(self, batch: TokenBatch) -> Array:
        return jax.lax.with_sharding_constraint(jnp.sum(batch.counts), self.replicated)

    def gradients(self, state: TrainState, rows: Array) -> tuple[Array, Any, Any]:
        """Returns the mean loss over the real tokens of all microbatches, its gradient, and the new buffers."""
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
        batch = TokenBatch.unpack(rows)

        def accumulate(carry: tuple, numbered: tuple[TokenBatch, Array]) -> tuple[tuple, None]:
            total, summed, buffers = carry
            microbatch, number = numbered
            own_key = jax.random.key_data(jax.random.fold_in(key, number))
            grads, loss, buffers = self._differentiate(state.params, buffers, microbatch, own_key)
            summed = jax.lax.with_sharding_constraint(optax.tree.add(summed, grads), self.param_shardings)
            return (total + loss, summed, buffers), None

        start = (jnp.float32(0), optax.tree.zeros_like(state.params), state.buffers)
        (total, summed, buffers), _ = jax.lax.scan(accumulate, start, (batch, jnp.arange(len(rows))))
        count = self._count(batch)
        return total / count, jax.tree.map(lambda grad: grad / count, summed), buffers

    def step(self, state: TrainState, rows: Array) -> tuple[TrainState, dict[str, Array]]:
        loss, grads, buffers = self.gradients(state, rows)
        norm = optax.tree.norm(grads)
        clip = self.config.optimizer.clip
        clipped = optax.tree.scale(clip / jnp.maximum(norm, clip), grads) if clip else grads
        updates, opt_state = self.optimizer.update(clipped, state.opt_state, state.params, value=loss)
        params = optax.apply_updates(state.params, updates)
        metrics = {
            "loss": loss,
            "grad_norm": norm,
            "param_norm": optax.tree.norm(params),
            "learning_rate": learning_rate(self.config, state.step),
        }
        if self._metrics:
            with self._metrics.blamed():
                metrics |= check_metrics(self._metrics(state.params, grads, updates), taken=(*metrics, "val_loss"))
        return TrainState(state.step + 1, params, buffers, opt_state, state.key, state.annotations), metrics

    def summed_cross_entropy(self, state: TrainState, rows: Array) -> tuple[Array, Array]:
        """Returns the cross-entropy summed over a batch's real tokens, and their count."""

        def summed(microbatch: TokenBatch) -> Array:
            if self._chunk:
                return self._summed_in_chunks(cross_entropy, state.params, state.buffers, microbatch)
            logits, _, _ = self._apply(state.params, state.buffers, microbatch.inputs, None)
            return jnp.sum(cross_entropy(logits.astype(jnp.float32), microbatch.targets), where=microbatch.counts)

        batch = TokenBatch.unpack(rows)
        return jax.lax.map(summed, batch).sum(), self._count(batch)

    def logits(self, state: TrainState, tokens: Any) -> Array:
        """Returns the logits [B, T, V] of tokens [B, T]."""
        return self._logits(state.params, state.buffers, tokens)

    @functools.cached_property
    def _logits(self) -> Callable[..., Array]:
        return jax.jit(lambda p, b, tokens: self._apply(p, b, tokens, None)[0], out_shardings=self.replicated)
