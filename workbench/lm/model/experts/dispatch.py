"""Taking each token to the experts that it has chosen, and their answers home. It runs inside `shard_map`.

Shapes are static, and no token may be dropped. So tokens travel in rounds, each with room for a little more than an
even load, until all have been served. JAX cannot differentiate a loop whose length depends on the data, so the backward
pass is written out. Shapes are noted as n tokens, k choices each, D width, and P devices that split the experts.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from workbench.lm.model.experts.grouped import Grouped
from workbench.sharding.specs import Axes

Array = jax.Array
Weights = tuple[Array, Array, Array]  # this device's experts: gate and up [E, D, F], and down [E, F, D]

SLACK = 1.125  # a round's room, over an even load
_ALIGNED_ROOM = 128


def room_for(choices: int, ways: int) -> int:
    """Returns how many of a device's `choices` go to each of `ways` devices in a round."""
    room = min(choices, math.ceil(SLACK * choices / ways))
    return room + (-room % _ALIGNED_ROOM if room > 8 * _ALIGNED_ROOM else 0)


@dataclasses.dataclass(frozen=True)
class Dispatch:
    """The `axes` split the experts `ways` ways, into groups of `own`."""

    axes: Axes
    ways: int
    own: int
    grouped: Grouped


class _Queues:
    """A device's choices, in a queue for each device that has experts. A choice past the last expert is in none."""

    def __init__(self, dispatch: Dispatch, choices: Array):
        self.dispatch = dispatch
        self.shape = choices.shape
        self.experts = choices.ravel()
        self.room = room_for(choices.size, dispatch.ways)
        self.order = jnp.argsort(self.experts)
        self.devices = self.experts // dispatch.own
        self.lengths = (self.devices[:, None] == jnp.arange(dispatch.ways)).sum(0)
        self.starts = jnp.cumsum(self.lengths) - self.lengths
        self.places = jnp.argsort(self.order) - self.starts.at[self.devices].get(mode="clip")

    def in_rounds(self, serve: Any, start: Any) -> Any:
        """Returns the sum of `serve(round)`. By the scope's name, an audit counts the work at an even load."""

        def one_round(number: Any, total: Any) -> Any:
            return jax.tree.map(jnp.add, total, serve(_Round(self, number)))

        with jax.named_scope(f"even_load_of_{self.experts.size}_rows"):
            if self.dispatch.ways == 1:
                return serve(_Round(self, 0))
            rounds = lax.pmax(-(-self.lengths.max() // self.room), self.dispatch.axes)
            return lax.fori_loop(0, rounds, one_round, start)


class _Round:
    """The choices that travel in one round.

    Attributes:
      sizes: How many have come for each of this device's experts.
    """

    def __init__(self, queues: _Queues, number: Any):
        self._queues = queues
        self._first = number * queues.room
        places = self._first + jnp.arange(queues.room)
        self._sent = queues.order.at[(queues.starts[:, None] + places).ravel()].get(mode="clip")
        own = queues.dispatch.own
        is_filled = (places < queues.lengths[:, None]).ravel()
        wanted = self._exchange(jnp.where(is_filled, queues.experts[self._sent] % own, own))
        self._by_expert = jnp.argsort(wanted)
        self.sizes = (wanted[:, None] == jnp.arange(own)).sum(0)

    def _exchange(self, x: Array) -> Array:
        dispatch = self._queues.dispatch
        return lax.all_to_all(x, dispatch.axes, 0, 0, tiled=True) if dispatch.ways > 1 else x

    def send_tokens(self, x: Array) -> Array:
        """Takes [n, D], and returns the rows that have come, sorted by expert."""
        return self._exchange(x[self._sent // self._queues.shape[1]])[self._by_expert]

    def send_gates(self, gates: Array) -> Array:
        return self._exchange(gates.ravel()[self._sent])[self._by_expert, None]

    def bring_home(self, answers: Array) -> Array:
        """Returns [n, k, ...], with zeros for the choices that did not travel in this round."""
        queues = self._queues
        place = queues.places - self._first
        has_travelled = (queues.devices < queues.dispatch.ways) & (place >= 0) & (place < queues.room)
        home = self._exchange(answers[jnp.argsort(self._by_expert)])
        by_choice = home[jnp.where(has_travelled, queues.devices * queues.room + place, 0)]
        return jnp.where(has_travelled[:, None], by_choice, 0).reshape(*queues.shape, -1)


def _hidden(gate: Array, up: Array, weight: Array) -> Array:
    """A choice's weight is applied here, so that its gradient needs no second pass through `down`."""
    return (jax.nn.silu(gate) * up * weight).astype(up.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def consult(dispatch: Dispatch, x: Array, gates: Array, choices: Array, weights: Weights) -> Array:
    """Returns [n, D]: for each token of x, the answers of its `choices` [n, k], weighted by its `gates` [n, k]."""
    product = dispatch.grouped.product
    gate, up, down = weights

    def serve(turn: _Round) -> Array:
        rows = turn.send_tokens(x)
        hidden = _hidden(product(rows, gate, turn.sizes), product(rows, up, turn.sizes), turn.send_gates(gates))
        return turn.bring_home(product(hidden, down, turn.sizes)).sum(1)

    return _Queues(dispatch, choices).in_rounds(serve, jnp.zeros_like(x))


def _gradients(dispatch: Dispatch, inputs: tuple, output_grad: Array) -> tuple:
    """Sends the tokens again, and computes the hidden layer again, so that nothing is kept from round to round."""
    x, gates, choices, (gate, up, down) = inputs
    product, outer = dispatch.grouped

    def serve(turn: _Round) -> tuple:
        rows, rows_grad, sizes = turn.send_tokens(x), turn.send_tokens(output_grad), turn.sizes
        hidden, backward = jax.vjp(
            _hidden, product(rows, gate, sizes), product(rows, up, sizes), turn.send_gates(gates)
        )
        gate_grad, up_grad, weight_grad = backward(product(rows_grad, down.mT, sizes))
        x_grad = product(gate_grad, gate.mT, sizes) + product(up_grad, up.mT, sizes)
        own = outer(rows, gate_grad, sizes), outer(rows, up_grad, sizes), outer(hidden, rows_grad, sizes)
        return turn.bring_home(x_grad).sum(1), turn.bring_home(weight_grad)[..., 0], own

    # A token is served in a few rounds, but an expert that most tokens choose takes many, so its sum is in float32.
    sums = tuple(jnp.zeros_like(weight, jnp.promote_types(weight.dtype, jnp.float32)) for weight in (gate, up, down))
    zeros = jnp.zeros_like(x), jnp.zeros_like(gates), sums
    x_grad, gates_grad, weights_grad = _Queues(dispatch, choices).in_rounds(serve, zeros)
    return x_grad, gates_grad, None, tuple(grad.astype(gate.dtype) for grad in weights_grad)


consult.defvjp(lambda dispatch, *inputs: (consult(dispatch, *inputs), inputs), _gradients)
