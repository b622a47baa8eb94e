"""The language model's pure functions on one mesh: its first state, its loss, and its train and eval steps."""

import dataclasses
import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from workbench.devices import runtime
from workbench.devices.hardware import default_options
from workbench.errors import WorkbenchError
from workbench.lm.config import LanguageConfig
from workbench.lm.losses import cross_entropy, logits_chunk, summed_loss, whole_logits
from workbench.lm.model.abstract import AbstractModel
from workbench.lm.model.batch import Batch, as_batch
from workbench.lm.model.experts.mixture import load_metrics
from workbench.lm.model.intermediates import over_microbatches
from workbench.lm.model.lora import joined
from workbench.lm.model.pipeline import use_schedule
from workbench.lm.model.stack import prefetches
from workbench.lm.optimizer import dimension_numbers, make_optimizer, trace_state
from workbench.lm.rows import RowLayout, count_stages
from workbench.lm.state import TrainState
from workbench.optim.per_matrix.owned_state import find_plan
from workbench.runs.hooks import load_hook
from workbench.runs.schedule import learning_rate
from workbench.runs.training.compiling import compile_once
from workbench.runs.training.metrics import check_occasional, is_due
from workbench.runs.training.program import seeded_key
from workbench.sharding.layout import Annotations
from workbench.sharding.mesh import AnyMesh
from workbench.sharding.rules import leaf_name, resolve, use_rules
from workbench.sharding.specs import axes_of, axes_size

Array = jax.Array
Rows = Batch | Array  # all of a step's microbatches, in either form that `as_batch` takes


class Gradients(NamedTuple):
    """A mean loss and its gradient, with the model's buffers after the batch and what it has sown."""

    loss: Array
    grads: Any
    buffers: Any
    intermediates: Any


def _key_data(seed: Any, purpose: int) -> Array:
    return jax.random.key_data(seeded_key(seed, purpose))


def step_options(config: LanguageConfig, sizes: dict[str, int], platform: str, microbatches: int) -> dict[str, Any]:
    """Returns the options of XLA that the step carries by default.

    XLA runs one collective at a time, so a long one would hold up any of the activations within a layer. Doubling the
    loop over microbatches would hold a second copy of the gradients.
    """

    def ways(name: str, length: int | None = None) -> int:
        spec, _ = resolve([name], config.rules, sizes, (length,) if length else None)
        return axes_size(sizes, axes_of(spec[0]))

    model = config.model
    devices = math.prod(sizes.values())
    splits_layers = count_stages(config, sizes) > 1 or model.experts and ways("expert", model.experts) > 1
    combines = ways("batch") == devices and not (splits_layers or model.factory) and prefetches(model, devices)
    return default_options(platform, combines, doubles_loops=combines and microbatches == 1)


class LanguageModel:
    """The model, loss and optimizer of `config` on `mesh`, which has Auto axes so that only logical names are needed.

    Attributes:
      state: The train state's shapes and shardings.
      rows: How a batch lies on the mesh.
    """

    def __init__(self, config: LanguageConfig, mesh: AnyMesh, is_packed: bool = False, begun: int = 0):
        """Rows hold several documents if `is_packed` or the config says so. The schedule starts at step `begun`."""
        config.check_axes(dict(mesh.shape))
        self.config = config
        self.mesh = mesh
        self._begun = begun
        self.abstract = abstract = AbstractModel(config.model)
        self._as_batch = functools.partial(as_batch, is_packed=is_packed or config.data.asks_for_masks)
        if (is_packed or config.data.asks_for_masks) and not abstract.has_features:
            raise WorkbenchError(
                "Packed conversations and data.mask_documents need a model.factory with features(batch) and "
                "output_matrix(). One with only __call__ is not told where a document ends."
            )
        self.rows = RowLayout(config, mesh, abstract.depends_on_microbatches)
        self.replicated = NamedSharding(mesh, P())
        self._chunk = logits_chunk(config, is_pipelined=bool(self.rows.schedule))
        train = config.train
        self._loss = load_hook("train.loss", train.loss, ("logits", "targets")) if train.loss else None
        arguments, optional = ("params", "grads", "updates"), ("intermediates", "matrix_axes")
        self._metrics = load_hook("train.metrics", train.metrics, arguments, optional) if train.metrics else None

        self._annotations = Annotations(tuple(abstract.logical.items()), config.rules)
        self.param_shardings = self._shardings(abstract.params)
        self.optimizer = make_optimizer(config, abstract, self.param_shardings, begun)
        with self.under_rules():
            opt_state, state_names = trace_state(self.optimizer.init, abstract.params, abstract.logical)
        logical = abstract.logical | state_names
        self._annotations = Annotations(tuple(logical.items()), config.rules)

        step, key = jax.eval_shape(lambda: (jnp.int32(0), _key_data(0, 1)))
        shapes = TrainState(step, abstract.params, abstract.buffers, opt_state, key, self._annotations, abstract.frozen)
        self.shardings = self._shardings(shapes)
        self.state = jax.tree.map(
            lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, self.shardings
        )

    def _shardings(self, tree: Any) -> Any:
        """Resolves logical names. A parameter's moments have its names, and so its sharding."""

        def sharding(path: Any, x: Any) -> NamedSharding:
            names = self._annotations.names(leaf_name(path), x.ndim) or ()
            spec, _ = resolve(names, self.config.rules, dict(self.mesh.shape), x.shape)
            return NamedSharding(self.mesh, spec)

        return jax.tree.map_with_path(sharding, tree)

    def first_state(self, given: Any = None, seed: Any = None) -> TrainState:
        """Returns the state before the first step, around the `given` pretrained weights or random ones."""
        seed = self.config.seed if seed is None else seed
        params, frozen, buffers = self.abstract.init(_key_data(seed, 0))
        if given is not None:
            params, frozen = (params, given) if frozen else (given, frozen)
        with self.under_rules():
            opt_state = self.optimizer.init(params)
        return TrainState(jnp.int32(0), params, buffers, opt_state, _key_data(seed, 1), self._annotations, frozen)

    def init(self, params: Any = None) -> TrainState:
        """Computes `first_state` on the mesh."""
        # It runs once, and LLVM at its default level spends seconds unrolling the random number generator.
        options = {"xla_backend_optimization_level": 1} if runtime.target_of(self.mesh).platform == "cpu" else None
        build = jax.jit(self.first_state, out_shardings=self.shardings, donate_argnums=0, compiler_options=options)
        arguments = params, np.uint32(self.config.seed)
        return compile_once(build.lower(*arguments), self.mesh, options)(*arguments)

    def compiler_options(self) -> dict[str, Any]:
        platform = runtime.target_of(self.mesh).platform
        return step_options(self.config, dict(self.mesh.shape), platform, self.rows.microbatches)

    def plan(self) -> Any:
        """Returns which device works on each matrix, and why the other parameters go to Adam."""
        if self.config.optimizer.factory or self.config.optimizer.name != "muon":
            return find_plan(self.state.opt_state)
        plan = self.optimizer.plan(self.state.params)
        return dataclasses.replace(plan, adam=tuple(self.abstract.adam_reasons.items()))

    def under_rules(self) -> AbstractContextManager[None]:
        return use_rules(self.mesh, self.config.rules)

    def _trained_losses(self, logits: Array, targets: Array) -> Array:
        if self._loss is None:
            return cross_entropy(logits, targets)
        losses = self._loss(logits, targets)
        if (shape := getattr(losses, "shape", None)) != targets.shape:
            raise self._loss.error(f"must return the loss of each token, of shape {targets.shape}, not {shape}.")
        return losses

    def _objective(self, params: Any, frozen: Any, buffers: Any, batch: Batch, key: Array) -> tuple[Array, tuple]:
        """Returns the sum that is trained on. With it goes the reported one, which lacks the model's own loss."""
        with self.under_rules(), use_schedule(self.rows.schedule):
            output = self.abstract.apply(joined(params, frozen), buffers, batch, key)
            reported = summed_loss(self._trained_losses, output, batch, self._chunk)
        own_loss = jnp.sum(jnp.where(batch.scored, output.own_loss, 0), dtype=jnp.float32)
        return reported + own_loss, (reported, output.buffers, output.intermediates)

    def _differentiate(self, state: TrainState, buffers: Any, batch: Batch, key: Array) -> Gradients:
        """Returns sums over one microbatch's scored tokens."""
        objective = functools.partial(self._objective, frozen=state.frozen, buffers=buffers, batch=batch, key=key)
        trained, backward, (reported, buffers, sown) = jax.vjp(objective, state.params, has_aux=True)
        # Without the barrier, XLA may hold the logits through the backward pass, to add the loss up last.
        one, reported = jax.lax.optimization_barrier((jnp.ones_like(trained), reported))
        return Gradients(reported, backward(one)[0], buffers, sown)

    def _count(self, rows: Rows) -> Array:
        """Returns the number of scored tokens in each microbatch."""
        return jax.lax.with_sharding_constraint(jnp.sum(self._as_batch(rows).scored, (1, 2)), self.replicated)

    def gradients(self, state: TrainState, rows: Rows) -> Gradients:
        """Returns means over the scored tokens of all microbatches."""
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
        counts = self._count(rows)

        def accumulate(carry: tuple, numbered: tuple[Rows, Array]) -> tuple[tuple, Any]:
            total, summed, buffers = carry
            microbatch, number = numbered
            own_key = jax.random.key_data(jax.random.fold_in(key, number))
            own = self._differentiate(state, buffers, self._as_batch(microbatch), own_key)
            summed = jax.lax.with_sharding_constraint(optax.tree.add(summed, own.grads), self.param_shardings)
            return (total + own.loss, summed, own.buffers), own.intermediates

        zeros = jax.tree.map(lambda x: jnp.zeros_like(x, jnp.promote_types(x.dtype, jnp.float32)), state.params)
        start = (jnp.float32(0), zeros, state.buffers)
        (total, summed, buffers), sown = jax.lax.scan(accumulate, start, (rows, jnp.arange(len(counts))))
        count = jnp.maximum(counts.sum(), 1)
        intermediates = over_microbatches(sown, counts / count)
        grads = jax.tree.map(lambda grad, param: (grad / count).astype(param.dtype), summed, state.params)
        return Gradients(total / count, grads, buffers, intermediates)

    def step(self, state: TrainState, rows: Rows) -> tuple[TrainState, dict[str, Array]]:
        loss, grads, buffers, intermediates = self.gradients(state, rows)
        norm = optax.tree.norm(grads)
        clip = self.config.optimizer.clip
        clipped = optax.tree.scale(clip / jnp.maximum(norm, clip), grads) if clip else grads
        extra = {"intermediates": intermediates} if intermediates else {}
        updates, opt_state = self.optimizer.update(clipped, state.opt_state, state.params, value=loss, **extra)
        params = optax.apply_updates(state.params, updates)
        metrics = {
            "loss": loss,
            "grad_norm": norm,
            "param_norm": optax.tree.norm(params),
            "learning_rate": learning_rate(self.config, state.step, self._begun),
        }
        if self.config.model.experts and not self.config.model.factory:
            metrics |= load_metrics(intermediates)
        if self._metrics:
            optional = {"intermediates": intermediates, "matrix_axes": dimension_numbers(self.abstract)}
            take = functools.partial(self._metrics, state.params, grads, updates, **optional)
            due = is_due(state.step, self.config.train.metrics_every)
            with self._metrics.blamed():
                metrics |= check_occasional(take, (*metrics, "val_loss"), due)
        return dataclasses.replace(
            state, step=state.step + 1, params=params, buffers=buffers, opt_state=opt_state
        ), metrics

    def summed_cross_entropy(self, state: TrainState, rows: Rows) -> tuple[Array, Array]:
        """Returns the cross-entropy summed over a batch's scored tokens, and their count."""

        def summed(microbatch: Rows) -> Array:
            batch = self._as_batch(microbatch)
            with self.under_rules(), use_schedule(self.rows.schedule):
                output = self.abstract.apply(state.weights, state.buffers, batch)
                return summed_loss(cross_entropy, output, batch, self._chunk)

        return jax.lax.map(summed, rows).sum(), self._count(rows).sum()

    def logits(self, state: TrainState, tokens: Any) -> Array:
        """Returns the logits [B, T, V] of tokens [B, T]."""
        return self._logits(state.weights, state.buffers, tokens)

    @functools.cached_property
    def _logits(self) -> Callable[..., Array]:
        def logits(params: Any, buffers: Any, tokens: Array) -> Array:
            with self.under_rules():
                return whole_logits(self.abstract.apply(params, buffers, Batch.of(tokens)))

        return jax.jit(logits, out_shardings=self.replicated)
