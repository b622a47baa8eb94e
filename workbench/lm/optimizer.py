"""Builds the optimizer that a config describes, and finds where its state lies."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax
from jax.extend.core import Jaxpr
from jax.sharding import PartitionSpec as P

from workbench.lm.config import LanguageConfig
from workbench.lm.model.abstract import AbstractModel
from workbench.optim.distribute.leaves import MatrixAxes
from workbench.optim.muon.optimizer import sharded_muon
from workbench.runs.hooks import load_hook
from workbench.runs.schedule import make_schedule, tracing_afresh
from workbench.runs.training.checks import check_same_shapes
from workbench.runs.training.compiling import bytes_per_device
from workbench.sharding.rules import leaf_name, match_suffix
from workbench.sharding.specs import entries_of
from workbench.units import format_bytes

ADAM_RMS = 0.2  # Muon's updates are scaled to AdamW's usual size, so one learning rate suits both
LARGE_STATE_BYTES = 2**24
_USUAL_MOMENTS = 3.5  # arrays like the parameters, as many as optax's optimizers keep


def dimension_numbers(abstract: AbstractModel) -> Any:
    """Returns each parameter's `MatrixAxes`, or None if it is no hidden matrix."""

    def axes_of(path: Any, _: Any) -> MatrixAxes | None:
        axes = abstract.matrix_axes[leaf_name(path)]
        return None if axes is None else MatrixAxes(*axes)

    return jax.tree.map_with_path(axes_of, abstract.params)


def make_optimizer(
    config: LanguageConfig, abstract: AbstractModel, shardings: Any, begun: int = 0
) -> optax.GradientTransformation:
    """Returns what `optimizer.factory` builds, or else a built-in optimizer."""
    schedule = make_schedule(config, begun)
    if not config.optimizer.factory:
        return _built_in(config, schedule, abstract, shardings)
    parameters = ("config", "schedule", "matrix_axes", "shardings")
    hook = load_hook("optimizer.factory", config.optimizer.factory, parameters)
    built = hook(config.optimizer, schedule, dimension_numbers(abstract), shardings)
    if not (hasattr(built, "init") and hasattr(built, "update")):
        raise hook.error(f"must return an optax transformation, not {type(built).__name__}.")

    def init(params: Any) -> Any:
        with hook.blamed():
            return built.init(params)

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        with hook.blamed(), tracing_afresh():
            updates, new_state = optax.with_extra_args_support(built).update(grads, state, params, **extra)
            check_same_shapes(params, updates, "its updates", "the parameters", dtypes=False)
            check_same_shapes(state, new_state, "its state after a step", "before")
            return updates, new_state

    return optax.GradientTransformationExtraArgs(init, update)


def _built_in(
    config: LanguageConfig, schedule: Any, abstract: AbstractModel, shardings: Any
) -> optax.GradientTransformation:
    """Returns Muon or AdamW. In both, hidden matrices decay, and the rest learn at `adam_scale` times the rate."""
    options = config.optimizer

    def scaled_schedule(done: Any) -> Any:
        return options.adam_scale * schedule(done)

    if options.name == "adamw":
        labels = jax.tree.map_with_path(
            lambda at, _: "matrix" if abstract.matrix_axes[leaf_name(at)] else "rest", abstract.params
        )
        matrices = optax.adamw(schedule, options.adam_b1, options.adam_b2, weight_decay=options.weight_decay)
        rest = optax.adam(scaled_schedule, options.adam_b1, options.adam_b2)
        return optax.partition({"matrix": matrices, "rest": rest}, labels)
    return sharded_muon(
        schedule,
        options.ns_coeffs,
        options.ns_steps,
        options.momentum,
        weight_decay=options.weight_decay,
        adam_b1=options.adam_b1,
        adam_b2=options.adam_b2,
        adam_learning_rate=scaled_schedule,
        muon_weight_dimension_numbers=dimension_numbers(abstract),
        consistent_rms=ADAM_RMS,
        shardings=shardings,
        ns_dtype=options.ns_dtype,
        ns_form=options.ns_form,
    )


def _names_for(shape: Sequence[int], parameter: Sequence[int], names: Sequence[Any]) -> tuple:
    """Matches dimensions by size: those of a reduced statistic, a factored one, or a history of the parameter."""
    names = (*names, *[None] * (len(parameter) - len(names)))
    if len(shape) == len(parameter):
        return tuple(name if size == whole else None for name, size, whole in zip(names, shape, parameter))
    if len(shape) > len(parameter):
        extra = len(shape) - len(parameter)
        return (*[None] * extra, *_names_for(shape[extra:], parameter, names))
    remaining = zip(parameter, names)
    return tuple(next((name for whole, name in remaining if whole == size), None) for size in shape)


def _constrained_spec(jaxpr: Jaxpr, variable: Any) -> P | None:
    """Returns the spec that the last operations on `variable` give it, if they give one."""
    equation = next((each for each in reversed(jaxpr.eqns) if any(out is variable for out in each.outvars)), None)
    if equation is None:
        return None
    position = equation.outvars.index(variable)
    match equation.primitive.name:
        case "sharding_constraint":
            return getattr(equation.params["sharding"], "spec", None)
        case "device_put":
            return getattr(equation.params["devices"][position], "spec", None)
        case "shard_map":
            return equation.params["out_specs"][position]
        case "jit":
            inner = equation.params["jaxpr"].jaxpr
            return _constrained_spec(inner, inner.outvars[position])
        case "convert_element_type" | "copy":
            return _constrained_spec(jaxpr, equation.invars[0])
    return None


def trace_state(init: Callable[[Any], Any], params: Any, logical: Mapping[str, tuple]) -> tuple[Any, dict[str, tuple]]:
    """Returns the shapes of `init(params)`, and names by path for the leaves that cannot take their parameter's.

    A mesh axis is a logical name for itself.
    """
    traced, state = jax.make_jaxpr(init, return_shape=True)(params)
    parameters = {leaf_name(path): (x.shape, logical[leaf_name(path)]) for path, x in jax.tree.leaves_with_path(params)}
    named = {}
    for (path, x), variable in zip(jax.tree.leaves_with_path(state), traced.jaxpr.outvars, strict=True):
        parameter = match_suffix(leaf_name(path), parameters)
        if (spec := _constrained_spec(traced.jaxpr, variable)) is not None:
            entries = [None if entry is P.UNCONSTRAINED else entry for entry in entries_of(spec)]
            named[f"opt_state/{leaf_name(path)}"] = (*entries, *[None] * (x.ndim - len(entries)))
        elif parameter and x.shape != parameter[0]:
            named[f"opt_state/{leaf_name(path)}"] = _names_for(x.shape, *parameter)
    return state, named


def warn_if_replicated(opt_state: Any, params: Any) -> None:
    """Warns if a device holds far more than an even share of the state, and more than a few moments would take."""
    whole_state = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(opt_state))
    devices = jax.tree.leaves(params)[0].sharding.mesh.size
    held = bytes_per_device(opt_state)
    if held < max(LARGE_STATE_BYTES, _USUAL_MOMENTS * bytes_per_device(params), 2 * whole_state / devices):
        return

    def excess(x: Any) -> float:
        return bytes_per_device(x) - x.size * x.dtype.itemsize / devices

    path, worst = max(jax.tree.leaves_with_path(opt_state), key=lambda named: excess(named[1]))
    warnings.warn(
        f"Much of optimizer.factory's state is replicated. Each device holds {format_bytes(held)} of it, where an even "
        f"share is {format_bytes(whole_state / devices)}. The most is {leaf_name(path)}, with "
        f"{format_bytes(bytes_per_device(worst))}. Let wb.per_matrix keep each matrix's state on one device, or place "
        "the state in `init` with jax.lax.with_sharding_constraint.",
        stacklevel=2,
    )
