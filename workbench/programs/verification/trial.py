"""A program on one mesh, with its inputs: run as it is, or with its rounding errors drawn anew."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import Mesh

from workbench.programs.planning.traced import TracedStep, argument_names
from workbench.programs.verification.replay import Node, Replay, Traced, is_float, is_whole_numbers

_ROUNDS = frozenset(
    ("add", "add_any", "sub", "mul", "div", "convert_element_type", "argument")
    + ("dot_general", "conv_general_dilated", "reduce_sum", "cumsum", "scatter-add")
)
Results = dict[str, np.ndarray]


def on_the_host(array: Any) -> np.ndarray:
    is_key = jnp.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array)


def disturbed(value: Any, seed: Any, gain: Any) -> Any:
    """Moves each element by one rounding error, up or down. Equal elements move alike, so a tie stays one.

    A `gain` of 0 leaves it as it is, and one above 1 moves the types of 32 bits and more so many times as far.
    """
    bits = jax.lax.bitcast_convert_type(value.real.astype("float32"), jnp.uint32)
    mixed = (bits ^ seed) * np.uint32(0x9E3779B1)
    is_up = (mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B) >> 31 == 1
    size = (gain if value.dtype.itemsize >= 4 else jnp.minimum(gain, 1)) * float(jnp.finfo(value.dtype).eps)
    return value * (1 + jnp.where(is_up, size, -size)).astype(value.dtype)


def with_new_rounding(seed: Any, gain: Any, then: Callable[[Any, Node], Any] = lambda value, _: value) -> Any:
    """Returns a visitor that disturbs what an operation has rounded. Masks and random numbers stay exact."""

    def visit(value: Any, node: Node) -> Any:
        return then(disturbed(value, seed, gain) if node.is_inexact and node.primitive in _ROUNDS else value, node)

    return visit


def _dtypes(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield from (getattr(variable.aval, "dtype", None) for variable in equation.outvars)
        for value in equation.params.values():
            for inner in value if type(value) is tuple else [value]:
                yield from _dtypes(inner) if hasattr(inner, "eqns") else ()


class Trial:
    """`fn(*args)` on a mesh. Its donations are dropped, since it runs inside another jit.

    Args:
      comparable: Takes the result to a tree that has the same shapes on every mesh. By default it has them already.
      advice: What may be special about this mesh, for a finding.
    """

    def __init__(self, mesh: Mesh, fn: Any, args: Sequence[Any], comparable: Any = None, advice: str = ""):
        self.mesh = mesh
        self.advice = advice
        self._comparable = comparable
        self._traced = traced = TracedStep(fn, tuple(args), mesh, keeps_shardings=True)
        self.shapes = traced.shapes
        self.paths = traced.inputs.paths(argument_names(fn, len(args)))
        self.inputs = traced.inputs.arrays
        self.result_paths = [*traced.outputs.paths("result"), *(self.paths[at] for at in traced.changed)]

    @functools.cached_property
    def epsilon(self) -> float:
        """That of the narrowest float that the program computes with."""
        floats = (dtype for dtype in set(_dtypes(self._traced.jaxpr)) if dtype and jnp.issubdtype(dtype, jnp.floating))
        return max((float(jnp.finfo(dtype).eps) for dtype in floats), default=0)

    def _placed(self) -> list[Any]:
        whole = jax.NamedSharding(self.mesh, jax.P())
        return jax.device_put(self.inputs, [shape.sharding or whole for shape in self.shapes])

    def call(self, jitted: Any, *first: Any) -> list[Any]:
        arrays = self._placed()
        with jax.set_mesh(self.mesh):
            return jax.block_until_ready(jitted(*first, *arrays))

    def run(self) -> list[Any]:
        return self.call(jax.jit(core.jaxpr_as_fun(self._traced.jaxpr)))

    def replay(self, visit: Callable[[Any, Node], Any], arrays: Sequence[Any], locates: bool = False) -> Traced:
        """The visitor sees the arguments too."""
        inputs = []
        for array, given in zip(arrays, self.inputs):
            node = Node("argument", is_inexact=is_float(array) and not is_whole_numbers(given))
            inputs.append((visit(array, node), node))
        return Replay(visit, locates).run(self._traced.jaxpr, inputs)

    @functools.cached_property
    def _disturbed(self) -> Any:
        def run(seed: Any, gain: Any, *arrays: Any) -> list[Any]:
            return [value for value, _ in self.replay(with_new_rounding(seed, gain), arrays)]

        return jax.jit(run)

    def run_disturbed(self, seed: int, gain: float) -> list[Any]:
        return self.call(self._disturbed, salt(seed), np.float32(gain))

    def result(self, arrays: Sequence[Any]) -> Any:
        return self._traced.outputs.with_arrays(arrays)

    def named(self, arrays: Sequence[Any]) -> Results:
        if self._comparable is None:
            return dict(zip(self.result_paths, map(on_the_host, arrays)))
        leaves = jax.tree.leaves_with_path(self._comparable(self.result(arrays)))
        return {jax.tree_util.keystr(path, simple=True, separator="/"): on_the_host(x) for path, x in leaves}

    def make_up_inputs(self) -> None:
        """Gives seeded values to the arguments that are only shapes.

        Integers can index any matrix. Floats are normal, unless that makes a result NaN, as for Adam's second moment.
        """
        made_up = [at for at, x in enumerate(self.inputs) if isinstance(x, jax.ShapeDtypeStruct)]
        matrices = (shape.shape[-2:] for shape in self.shapes if is_float(shape) and shape.ndim > 1)
        bound = min((size for sizes in matrices for size in sizes if size > 1), default=2)
        self.inputs = [_seeded(x, at, bound) if at in made_up else x for at, x in enumerate(self.inputs)]
        floats = [at for at in made_up if is_float(self.shapes[at])]
        for is_choosy in (True, False) if floats else ():
            faults = [
                np.isnan(x) for x in map(on_the_host, self.run_disturbed(0, 0)) if is_float(x) and np.isnan(x).any()
            ]
            for at in floats if faults else ():
                x = self.inputs[at]
                if not is_choosy or any(each.shape == x.shape and (x[each] < 0).all() for each in faults):
                    self.inputs[at] = abs(x)


def salt(seed: int) -> np.uint32:
    return np.random.default_rng(seed).integers(2**32, dtype=np.uint32)


def _seeded(shape: jax.ShapeDtypeStruct, seed: int, bound: int) -> Any:
    random = np.random.default_rng(seed)
    if jnp.issubdtype(shape.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(seed, dtype=shape.dtype), shape.shape)
    if jnp.issubdtype(shape.dtype, jnp.inexact):
        scale = 1 / math.sqrt(min(shape.shape[-2:])) if shape.ndim > 1 else 1
        return np.asarray(scale * random.standard_normal(shape.shape)).astype(shape.dtype)
    high = 2 if shape.dtype == bool else min(bound, jnp.iinfo(shape.dtype).max)
    return np.asarray(random.integers(high, size=shape.shape) if shape.shape else 1).astype(shape.dtype)
