"""The user's transformation, for one kind of matrix: checked, applied to each fused part, and batched."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from workbench.errors import WorkbenchError
from workbench.optim.per_matrix.packing import Buffers, Kind, StateShape
from workbench.optim.per_matrix.tracing import Traits, find_traits

Array = jax.Array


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
