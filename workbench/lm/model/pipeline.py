"""Layers as a pipeline over the mesh axis `stage`.

Outside the layers, the stages share out the rows. Here the rows become microbatches, which wait on the first stage, go
round the ring as `PipelineSchedule` says, and wait there again between rounds. A stage's weights are gathered once for
all microbatches. The backward pass is written out, so that it adds up their gradients in place and in float32.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from workbench.lm.model.folding import TOKENS, further_spec
from workbench.lm.model.prefetching import Layer, with_inputs, without_float0, without_inputs
from workbench.lm.model.weights import Names
from workbench.sharding.axis_rules import STAGE, within_a_stage
from workbench.sharding.pipeline_schedule import PipelineSchedule, Turn
from workbench.sharding.rules import active_mesh, active_rules, active_spec, constrain, per_device, use_rules

Array = jax.Array
Stream = tuple[Array, Any]  # what passes from layer to layer: the folded tokens' vectors, and any arrays by row

_schedule: contextvars.ContextVar[PipelineSchedule | None] = contextvars.ContextVar("schedule", default=None)


@contextlib.contextmanager
def use_schedule(schedule: PipelineSchedule | None) -> Iterator[None]:
    """Has the decoder take the rows that `RowLayout` has arranged for `schedule` as a pipeline."""
    token = _schedule.set(schedule)
    try:
        yield
    finally:
        _schedule.reset(token)


def active_schedule() -> PipelineSchedule | None:
    return _schedule.get()


def _stage_rules(mesh: Any) -> contextlib.AbstractContextManager[None]:
    return use_rules(mesh, within_a_stage(active_rules()))


def _regroup(x: Array, name: Any, count: int, back: bool = False) -> Array:
    """Cuts each device's rows or tokens into its `count` microbatches, or joins them again. Nothing moves."""
    together = active_spec(None, name)
    with _stage_rules(active_mesh()):
        apart = P(STAGE, *active_spec(None, name))
    if back:
        return per_device(lambda own: lax.collapse(own, 0, 2), apart, together)(x)
    return per_device(lambda own: own.reshape(count, -1, *own.shape[1:]), together, apart)(x)


def _regroup_stream(stream: Stream, count: int, back: bool = False) -> Stream:
    x, by_row = stream
    return _regroup(x, TOKENS, count, back), jax.tree.map(lambda each: _regroup(each, "batch", count, back), by_row)


def _in_slots(stack: Array, names: Names, schedule: PipelineSchedule) -> Array:
    """Sends each layer of a stack to its stage. A slot without a layer gets zeros, with which it changes nothing.

    The stored layers lie in their own order, so that nothing else depends on the schedule. Two all-to-alls change it.
    """
    if schedule.rounds > 1 or len(stack) % schedule.stages:
        whole_layers = constrain(jnp.asarray(stack), None, *names)
        padding = [(0, schedule.stages * schedule.slots - len(stack))] + [(0, 0)] * (stack.ndim - 1)
        by_round = jnp.pad(whole_layers, padding).reshape(schedule.rounds, schedule.stages, -1, *stack.shape[1:])
        stack = constrain(lax.collapse(by_round.swapaxes(0, 1), 0, 3), None, *names)
    return constrain(jnp.asarray(stack), "layers", *names)


def _at(tree: Any, index: Any, axis: int = 0) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, axis, keepdims=False), tree)


def _add_at(totals: Any, more: Any, index: Any, axis: int = 0) -> Any:
    def add(total: Array, present: Array, x: Array) -> Array:
        return lax.dynamic_update_index_in_dim(total, present + x, index, axis)

    return jax.tree.map(add, totals, _at(totals, index, axis), more)


def _where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), chosen, otherwise)


def _zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)


def _specs(stream: Stream) -> tuple[P, Any]:
    """Takes one microbatch's stream, or a stack of them."""
    x, by_row = stream
    stacked = [None] * (x.ndim - 2)
    return further_spec(x.shape), jax.tree.map(lambda _: active_spec(None, *stacked, "batch"), by_row)


def _sharded(stream: Stream) -> Stream:
    return jax.tree.map(lax.with_sharding_constraint, stream, _specs(stream))


def _among_stages(collective: Callable[[Array], Array], stream: Stream) -> Stream:
    """Each device sends its own part. Given a collective on the whole array, XLA would gather that first."""
    specs = _specs(stream)
    return per_device(functools.partial(jax.tree.map, collective), (specs,), specs, check_vma=False)(stream)


def _store(waiting: Stream, stream: Stream, turn: Turn) -> Stream:
    kept = _where(turn.is_busy, stream, _at(waiting, turn.microbatch))
    store = functools.partial(lax.dynamic_update_index_in_dim, index=turn.microbatch, axis=0)
    return _sharded(jax.tree.map(store, waiting, kept))


def _from_all_stages(x: Array) -> Array:
    return lax.all_gather(x, STAGE, tiled=True)


def _all_rows(rows: Any) -> Any:
    by_row = active_spec(None, None, "batch")
    return jax.tree.map(per_device(_from_all_stages, by_row, by_row, check_vma=False), rows)


@dataclasses.dataclass(frozen=True)
class _Stage:
    """One stage's passes. They run in a `shard_map` over the axis `stage` alone, so that XLA still splits the rest.

    Attributes:
      shared: Makes what all layers share from a microbatch's arrays by row, and whether the stage is busy.
    """

    schedule: PipelineSchedule
    layer: Layer
    shared: Callable[[Any, Any], Any]

    def _pass_on(self, stream: Stream, direction: int) -> Stream:
        stages = self.schedule.stages
        ring = [(stage, (stage + direction) % stages) for stage in range(stages)]
        return _among_stages(lambda x: lax.ppermute(x, STAGE, ring), stream)

    def _share_out(self, waiting: Stream, is_first: Array) -> Stream:
        """Gives each stage its own microbatches of those that wait on the first."""
        from_first = _where(is_first, waiting, _zeros(waiting))
        return _among_stages(lambda x: lax.psum_scatter(x, STAGE, tiled=True), from_first)

    def forward(self, stage: Array, own: Stream, weights: Any, others: Any, rows: Any) -> tuple[Stream, Any]:
        schedule, rows = self.schedule, _all_rows(rows)

        def one_tick(carry: tuple[Stream, Stream], tick: Array) -> tuple[tuple[Stream, Stream], Any]:
            waiting, arrived = carry
            turn = schedule.turn(tick, stage)
            shared = self.shared(_at(rows, turn.microbatch), turn.is_busy)

            def one_layer(stream: Stream, number: Array) -> tuple[Stream, Any]:
                slot = turn.round * schedule.chunk + number
                inputs = _at(weights, slot, axis=1), _at(others, slot)
                stream, backward = jax.vjp(lambda x, w, own: self.layer(x, w, own, shared), stream, *inputs)
                return stream, without_inputs(backward, (*inputs, shared))

            taken = _sharded(_where(stage == 0, _at(waiting, turn.microbatch), arrived))
            done, saved = lax.scan(one_layer, taken, jnp.arange(schedule.chunk))
            arrived = self._pass_on(done, 1)
            return (_store(waiting, arrived, schedule.turn(tick, schedule.stages - 1)), arrived), saved

        waiting = _among_stages(_from_all_stages, own)
        (waiting, _), saved = lax.scan(one_tick, (waiting, _zeros(_at(waiting, 0))), jnp.arange(schedule.ticks))
        return self._share_out(waiting, stage == 0), saved

    def backward(self, stage: Array, own: Stream, weights: Any, others: Any, rows: Any, saved: Any) -> tuple:
        """The mirror of `forward`, in which the streams are gradients. Those of a stage that is not busy are zero."""
        schedule, rows = self.schedule, _all_rows(rows)

        def one_tick(carry: tuple, numbered: tuple[Array, Any]) -> tuple[tuple, None]:
            waiting, leaving, totals = carry
            tick, kept = numbered
            turn, last = schedule.turn(tick, stage), schedule.turn(tick, schedule.stages - 1)
            shared = self.shared(_at(rows, turn.microbatch), turn.is_busy)

            def one_layer(carry: tuple, numbered: tuple[Array, Any]) -> tuple[tuple, None]:
                stream, (weights_total, others_total) = carry
                number, (recipe, residuals) = numbered
                slot = turn.round * schedule.chunk + number
                inputs = _at(weights, slot, axis=1), _at(others, slot), shared
                stream, weights_grad, others_grad = with_inputs(recipe, residuals, inputs)(stream)
                weights_total = _add_at(weights_total, weights_grad, slot, axis=1)
                return (stream, (weights_total, _add_at(others_total, without_float0(others_grad), slot))), None

            from_waiting = _where(last.is_busy, _at(waiting, last.microbatch), _zeros(leaving))
            arrived = self._pass_on(_where(stage == 0, from_waiting, leaving), -1)
            (done, totals), _ = lax.scan(one_layer, (arrived, totals), (jnp.arange(schedule.chunk), kept), reverse=True)
            return (_store(waiting, done, turn), done, totals), None

        def no_gradient(x: Array) -> Array | None:
            return jnp.zeros_like(x, jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else None

        waiting = _among_stages(_from_all_stages, own)
        start = waiting, _zeros(_at(waiting, 0)), jax.tree.map(no_gradient, (weights, others))
        (waiting, _, totals), _ = lax.scan(one_tick, start, (jnp.arange(schedule.ticks), saved), reverse=True)
        weights_grad = jax.tree.map(lambda total, x: total.astype(x.dtype), totals[0], weights)
        return self._share_out(waiting, stage == 0), weights_grad, totals[1]


def _on_each_stage(method: Callable[..., tuple], schedule: PipelineSchedule, out_specs: tuple, *arguments: Any) -> Any:
    """The weights' copies have their slots second. All else is split along its first dimension."""

    def on_stage(stages: Array, *arguments: Any) -> tuple:
        sizes = "_".join(map(str, dataclasses.astuple(schedule)))
        with _stage_rules(jax.sharding.get_abstract_mesh()), jax.named_scope(f"pipeline_{sizes}"):
            return method(stages[0], *arguments)

    in_specs = (P(STAGE), P(STAGE), P(None, STAGE), *[P(STAGE)] * (len(arguments) - 2))
    options: Any = {"in_specs": in_specs, "out_specs": out_specs, "axis_names": {STAGE}, "check_vma": False}
    return jax.shard_map(on_stage, mesh=active_mesh(), **options)(jnp.arange(schedule.stages), *arguments)


def run_pipeline(
    schedule: PipelineSchedule,
    layer: Layer,
    shared: Callable[[Any, Any], Any],
    fetch: Callable[[Any, int], Any],
    stream: Stream,
    stacks: dict[str, tuple[Array, Names]],
    others: dict[str, Array],
    rows: Any,
) -> Stream:
    """Applies `layer(stream, weights, others, shared(rows, is_busy))` once for each layer.

    Args:
      fetch: Turns a stage's stacks into their `Copies`, given how many tokens a microbatch has.
      stacks: The layers' weights, each with its logical names after "layers".
      others: Their small arrays, which are not gathered.
      rows: Arrays by row, which get no gradient.
    """
    stage = _Stage(schedule, layer, shared)
    count = schedule.microbatches_per_stage
    tracing = contextvars.copy_context()  # JAX may trace the two passes later, outside the run's rules

    def forward(*arguments: Any) -> tuple[Stream, tuple]:
        result, saved = tracing.copy().run(_on_each_stage, stage.forward, schedule, (P(STAGE), P(STAGE)), *arguments)
        return result, (*arguments[1:], saved)

    def backward(residuals: tuple, grad: Stream) -> tuple:
        out_specs = P(STAGE), P(None, STAGE), P(STAGE)
        return *tracing.copy().run(_on_each_stage, stage.backward, schedule, out_specs, grad, *residuals), None

    run = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    run.defvjp(forward, backward)
    own = _regroup_stream(stream, count)
    in_slots = {name: _in_slots(stack, names, schedule) for name, (stack, names) in stacks.items()}
    with _stage_rules(active_mesh()):
        weights = fetch(in_slots, own[0].shape[1])
    others = {name: _in_slots(stack, (), schedule) for name, stack in others.items()}
    rows = jax.tree.map(lambda each: _regroup(each, "batch", count), rows)
    return _regroup_stream(run(own, weights, others, rows), count, back=True)
