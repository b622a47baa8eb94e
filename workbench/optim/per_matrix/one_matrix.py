"""Traces the user's transformation for one kind of matrix, checks it, and applies it to each part of a batch."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from workbench.errors import WorkbenchError
from workbench.optim.per_matrix.packing import Buffers, Kind, StateShape

# The FLOPs of a decomposition, over rows × columns × the shorter side. From Golub and Van Loan, "Matrix Computations".
_DECOMPOSITIONS = {"eigh": 9, "svd": 21, "qr": 8 / 3, "lu": 2 / 3, "cholesky": 1 / 3, "triangular_solve": 1}
Array = jax.Array


class Traits(NamedTuple):
    """Of a transformation, for one shape of matrix.

    Attributes:
      reads_params: Whether an update depends on the parameter, which must then travel too.
      shared: For each array of the state, whether it is the same for all matrices, as a step count is.
      flops: Those of an update that takes the most expensive of all its branches.
    """

    reads_params: bool
    shared: tuple[bool, ...]
    flops: float


def _equation_flops(equation: JaxprEqn) -> float:
    name = equation.primitive.name
    if inner := [_flops(jaxpr) for jaxpr in jaxprs_in_params(equation.params)]:
        return max(inner) * equation.params.get("length", 1)
    inputs, outputs = ([getattr(v.aval, "shape", ()) for v in each] for each in (equation.invars, equation.outvars))
    if name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        return 2 * math.prod(outputs[0]) * math.prod(inputs[0][dim] for dim in contracted)
    if name in _DECOMPOSITIONS:
        return _DECOMPOSITIONS[name] * math.prod(inputs[0]) * min(inputs[0][-2:])
    return sum(map(math.prod, outputs))


def _flops(jaxpr: Jaxpr) -> float:
    return sum(map(_equation_flops, jaxpr.eqns))


def _inputs_of_each_output(jaxpr: Jaxpr) -> list[set[int]]:
    count = len(jaxpr.outvars)
    used = (dce_jaxpr(jaxpr, [other == output for other in range(count)])[1] for output in range(count))
    return [{index for index, is_used in enumerate(flags) if is_used} for flags in used]


def find_traits(init: Callable[..., Any], update: Callable[..., Any], matrix: jax.ShapeDtypeStruct) -> Traits:
    """Traces `init(param)` and `update(gradient, param, state)`, which returns the update and the next state."""
    first, state = jax.make_jaxpr(init, return_shape=True)(matrix)
    step = jax.make_jaxpr(update)(matrix, matrix, state).jaxpr
    of_update, *of_state = _inputs_of_each_output(step)
    gradient, param, first_array = range(3)
    own = {gradient, param}  # the inputs that differ between matrices
    own |= {first_array + index for index, reads in enumerate(_inputs_of_each_output(first.jaxpr)) if reads}
    while more := {first_array + index for index, reads in enumerate(of_state) if reads & own} - own:
        own |= more
    shared = tuple(first_array + index not in own for index in range(len(of_state)))
    return Traits(param in of_update.union(*of_state), shared, _flops(step))


def _fits(after: Any, before: Any) -> bool:
    """Returns whether a state can be stored in the arrays of the one `before`. Its floats may have become narrower."""

    def fits(new: Array, old: Array) -> bool:
        are_floats = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (new, old))
        return new.shape == old.shape and (jnp.result_type(new, old.dtype) if are_floats else new.dtype) == old.dtype

    structures = {jax.tree.structure(after), jax.tree.structure(before)}
    return len(structures) == 1 and jax.tree.all(jax.tree.map(fits, after, before))


@dataclasses.dataclass(frozen=True, eq=False)
class OneMatrix:
    """`extra` has the extra arguments of an update."""

    transformation: optax.GradientTransformationExtraArgs
    kind: Kind
    extra: Mapping[str, Any]

    @property
    def _matrix(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.kind[:2], self.kind[2])

    @property
    def _splits(self) -> tuple[int, ...]:
        return self.kind[3]

    def _parts(self, x: Array) -> list[Array]:
        return jnp.split(x, list(itertools.accumulate(self._splits[:-1])), axis=1)

    def _init(self, param: Array) -> Any:
        init = self.transformation.init
        return jax.tree.map(jnp.asarray, tuple(map(init, self._parts(param))) if self._splits else init(param))

    def _update_part(self, gradient: Array, param: Array | None, state: Any) -> tuple[Array, Any]:
        update, after = self.transformation.update(gradient, state, param, **self.extra)
        after = jax.tree.map(jnp.asarray, after)
        if getattr(update, "shape", None) != gradient.shape:
            raise WorkbenchError(
                f"The transformation turned a gradient of shape {gradient.shape} into "
                f"{jax.tree.map(jnp.shape, update)}. It must return one matrix of the same shape."
            )
        if not _fits(after, state):
            before, now = (jax.tree.map(lambda x: jax.typeof(x).str_short(), each) for each in (state, after))
            raise WorkbenchError(
                f"The transformation's state was {before}, and after an update it is {now}. "
                "Have init return the shapes and types that update does."
            )
        return update.astype(gradient.dtype), after

    def _update(self, gradient: Array, param: Array | None, state: Any) -> tuple[Array, Any]:
        if not self._splits:
            return self._update_part(gradient, param, state)
        params = [None] * len(self._splits) if param is None else self._parts(param)
        updates, states = zip(*map(self._update_part, self._parts(gradient), params, state))
        return jnp.concatenate(updates, axis=1), states

    @functools.cached_property
    def state(self) -> StateShape:
        return StateShape.of(jax.eval_shape(self._init, self._matrix))

    def traits(self, has_params: bool = True) -> Traits:
        def update(gradient: Array, param: Array, state: Any) -> tuple[Array, Any]:
            return self._update(gradient, param if has_params else None, state)

        return find_traits(self._init, update, self._matrix)

    def first_states(self, operands: list[Array], _: Buffers) -> tuple[Array, Buffers]:
        """An owner's step that makes the states of its parameters."""
        (params,) = operands
        return params, self.state.pack(jax.lax.map(self._init, params))

    def step(self, traits: Traits, has_params: bool, operands: list[Array], packed: Buffers) -> tuple[Array, Buffers]:
        """An owner's step that updates its matrices.

        What they share is not batched, or a `lax.cond` on the step count would take both of its branches each time.
        """
        gradients, *sent = operands
        unread = jnp.zeros_like(gradients) if has_params else None
        params = sent[0] if sent else unread
        states = self.state.unpack(packed)
        if len(gradients) == 1:
            results = self._update(*jax.tree.map(lambda x: x[0], (gradients, params, states)))
            updates, states = jax.tree.map(lambda x: x[None], results)
            return updates, self.state.pack(states)
        arrays = [x[0] if is_shared else x for x, is_shared in zip(jax.tree.leaves(states), traits.shared)]
        axes = [None if is_shared else 0 for is_shared in traits.shared]

        def update(gradient: Array, param: Array | None, arrays: list[Array]) -> tuple[Array, Any]:
            return self._update(gradient, param, self.state.structure.unflatten(arrays))

        updates, states = jax.vmap(update, (0, 0, axes))(gradients, params, arrays)
        return updates, self.state.pack(states)
