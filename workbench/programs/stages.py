"""Lowering and compiling whatever JAX, Flax or Equinox has jitted."""

import contextlib
import dataclasses
import functools
import inspect
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from workbench.arguments import is_array, wrong_type
from workbench.compat import private_jax
from workbench.devices import runtime
from workbench.errors import WorkbenchError, WrongType
from workbench.programs.source_lines import entrance

_include_in_tracebacks = functools.cache(private_jax.include_in_tracebacks)
_trace_key = functools.cache(jax.make_user_context)
_XLAS_ADVICE = r"^[WE][0-9]{4} .* (spmd_partitioner|fft_handler|hlo_rematerialization|gpu_hlo_schedule)\.cc:"
_UNOPTIMISED_CODE = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
_DROPPED_MEMORY_KINDS = (
    "any array in pinned_host that device_put moves; without real GPUs, JAX puts it on the device, and in the peak"
)


@dataclasses.dataclass
class Staged:
    """A program on its way through the compiler.

    Attributes:
      names: For each of JAX's names of an argument, the path that the user knows it by, where they differ.
      notes: What the compiled program will not show.
      inputs: The path of each array among the arguments, with that array, if they were given.
    """

    lowered: Any = None
    compiled: Any = None
    mesh: Mesh | None = None
    names: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    inputs: Sequence[tuple[str, Any]] = ()

    @property
    def is_for_absent_devices(self) -> bool:
        return self.mesh is not None and runtime.is_absent(runtime.target_of(self.mesh))


def mesh_of(shardings: list[Any]) -> Mesh | None:
    meshes = (getattr(sharding, "mesh", None) for sharding in shardings)
    return next((mesh for mesh in meshes if isinstance(mesh, Mesh) and not mesh.empty), None)


def _show_installed_code() -> None:
    """JAX drops the standard library's frames. Under conda and pyenv that folder also holds every installed package."""
    site = sysconfig.get_path("purelib")
    for name, module in list(sys.modules.items()):
        file = (
            None if "." in name or name in ("jax", "jaxlib", "flax", "equinox") else getattr(module, "__file__", None)
        )
        if isinstance(file, str) and file.startswith(site):
            _include_in_tracebacks(file.removesuffix("__init__.py"))


def _check_call(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Refuses a call that `jax.jit` could not begin. A jitted function may have static arguments, and is not judged."""
    if isinstance(fn, str | bytes) or not (callable(fn) or hasattr(fn, "lower")):
        raise wrong_type("fn", "a function, as in wb.audit(fn, x) or wb.audit(*wb.train_step(config, mesh))", fn)
    if hasattr(fn, "lower"):
        return
    for leaf in jax.tree.leaves((args, kwargs)):
        if not is_array(leaf) and not isinstance(leaf, int | float | complex):
            raise wrong_type(
                "Each argument", "an array or a ShapeDtypeStruct (bind others with functools.partial)", leaf
            )
    if inspect.isfunction(fn) and not hasattr(fn, "__signature__"):
        try:
            inspect.signature(fn, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as error:
            raise WrongType(f"{fn.__name__} cannot be called with these arguments: {error}.") from None


def _paths(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    """Returns each array among the arguments, with a path such as `model.layers[0].weight`."""
    try:
        arguments = dict(inspect.signature(fn).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        arguments = {"args": args, **kwargs}
    return [
        (name + jax.tree_util.keystr(path).removesuffix(".value"), leaf)
        for name, tree in arguments.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
        if is_array(leaf)
    ]


def _trace_equinox(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, str]]:
    """`filter_jit` takes a `ShapeDtypeStruct` for a static value. So it is called inside a jit that donates alike."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    positions = [at for at, leaf in enumerate(leaves) if is_array(leaf)]
    in_first = len(jax.tree.leaves(args[:1]))
    donated = [number for number, at in enumerate(positions) if (fn.donate_first if at < in_first else fn.donate_rest)]

    def call(*arrays: Any) -> Any:
        given = dict(zip(positions, arrays))
        own_args, own_kwargs = jax.tree.unflatten(structure, [given.get(at, leaf) for at, leaf in enumerate(leaves)])
        return jax.tree.map(lambda leaf: leaf if is_array(leaf) else None, fn(*own_args, **own_kwargs))

    traced = jax.jit(call, donate_argnums=donated).trace(*(leaves[at] for at in positions))
    paths: dict[int, list[str]] = {id(leaf): [] for leaf in leaves}  # one shape may stand for several arrays
    for path, leaf in _paths(fn, args, kwargs):
        paths[id(leaf)].append(path)
    return traced, {f"arrays[{number}]": paths[id(leaves[at])].pop(0) for number, at in enumerate(positions)}


def _trace_nnx(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, str]]:
    """NNX numbers a module's arrays, in the order of their paths. If the shapes bear that out, they get the paths."""
    traced = fn.trace(*args, **kwargs).traced
    paths = _paths(fn, args, kwargs)
    if [leaf.shape for _, leaf in paths] != [aval.shape for aval in traced.jaxpr.in_avals]:
        return traced, {}
    return traced, dict(zip(traced.jaxpr.jaxpr.debug_info.arg_names, (path for path, _ in paths)))


def variables_in(tree: Any) -> list[Any]:
    """Returns NNX's variables in a tree. A step changes them in place."""

    def is_variable(value: Any) -> bool:
        return hasattr(value, "set_raw_value") and not isinstance(value, type)

    return list(filter(is_variable, jax.tree.leaves(tree, is_variable)))


def _returning_updates(fn: Any) -> Any:
    """Has `fn` also return the variables' new values, as `nnx.jit` does, so that their work is not dropped."""

    @functools.wraps(fn, updated=())
    def watched(*args: Any, **kwargs: Any) -> Any:
        variables = variables_in((args, kwargs))
        before = jax.tree.leaves(variables)
        result = fn(*args, **kwargs)
        kept = set(map(id, before + jax.tree.leaves(result)))
        updated = [array for array in jax.tree.leaves(variables) if id(array) not in kept]
        return (result, updated) if updated else result

    return watched


def _trace(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, str]]:
    """Returns JAX's `Traced`, and `Staged.names`."""
    framework = type(fn).__module__.partition(".")[0]
    if framework == "equinox" and hasattr(fn, "donate_rest"):
        return _trace_equinox(fn, args, kwargs)
    if framework == "flax" and hasattr(fn, "trace"):
        return _trace_nnx(fn, args, kwargs)
    if hasattr(fn, "lower"):
        return fn.trace(*args, **kwargs), {}
    if variables_in((args, kwargs)):
        fn = _returning_updates(fn)
    with _trace_key()(object()):  # JAX would reuse its traces, though a function that `fn` calls may have been edited
        return jax.jit(fn).trace(*args, **kwargs), {}


def dotted_endings(arguments: Any) -> dict[str, str]:
    """Returns `Staged.names` for arguments whose nodes have plain strings as keys, which JAX runs together."""
    paths = (path[2:] for path, _ in jax.tree.leaves_with_path(arguments))
    return {
        jax.tree_util.keystr(path): "".join(f".{key}" if isinstance(key, str) else str(key) for key in path)
        for path in paths
        if any(isinstance(key, str) for key in path)
    }


def _already_staged(fn: Any) -> Staged | None:
    """Flax and Equinox wrap JAX's stages, and keep them under these names."""
    for stage in (fn, getattr(fn, "lowered", None), getattr(fn, "compiled", None)):
        if isinstance(stage, jax.stages.Lowered):
            return Staged(lowered=stage)
        if isinstance(stage, jax.stages.Compiled):
            return Staged(compiled=stage)
    return None


@entrance
def lower(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Staged:
    """Lowers `fn(*args, **kwargs)` under the mesh of its arguments. What is lowered or compiled already stays so."""
    if staged := _already_staged(fn):
        if args or kwargs:
            raise WorkbenchError(
                "This program is lowered or compiled already, so it has its arguments. Leave them out."
            )
        return staged
    if isinstance(fn, functools.partial) and hasattr(fn.func, "lower"):  # a second jit would drop its donations
        return lower(fn.func, fn.args + args, fn.keywords | kwargs)
    _check_call(fn, args, kwargs)
    shardings = [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves((args, kwargs))]
    ambient = jax.sharding.get_mesh()
    staged = Staged(mesh=mesh_of(shardings) or (None if ambient.empty else ambient), inputs=_paths(fn, args, kwargs))
    if staged.mesh is None and any(getattr(sharding, "num_devices", 1) > 1 for sharding in shardings):
        raise WorkbenchError("An audit compiles for real or virtual devices. Shard the arguments on a wb.make_mesh.")
    _show_installed_code()
    with compiling(staged):
        if hasattr(fn, "lower") and not hasattr(fn, "trace") and not hasattr(fn, "donate_rest"):
            staged.lowered = fn.lower(*args, **kwargs)
            return staged
        traced, staged.names = _trace(fn, args, kwargs)
        staged.lowered = traced.lower()
    if staged.is_for_absent_devices and _puts_on_a_device(traced.jaxpr):
        staged.notes = (_DROPPED_MEMORY_KINDS,)
    return staged


def _flattened(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if type(value) is tuple else [value]


def _puts_on_a_device(jaxpr: Any) -> bool:
    for equation in getattr(jaxpr, "eqns", ()):
        if equation.primitive.name == "device_put" and any(where is not None for where in equation.params["devices"]):
            return True
        if any(map(_puts_on_a_device, _flattened(equation.params.values()))):
            return True
    return False


@contextlib.contextmanager
def without_xlas_advice() -> Iterator[None]:
    """Drops XLA's warnings about reshards and memory, which a report gives in its own words.

    XLA writes them straight to the error stream. Another process filters that, so a crash's message still shows.
    """
    if threading.current_thread() is not threading.main_thread() or not shutil.which("grep"):
        yield
        return
    stream = os.dup(2)
    grep = subprocess.Popen(["grep", "-avE", "--line-buffered", _XLAS_ADVICE], stdin=subprocess.PIPE, stdout=stream)
    assert grep.stdin
    try:
        os.dup2(grep.stdin.fileno(), 2)
        yield
    finally:
        os.dup2(stream, 2)
        os.close(stream)
        grep.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that was started meanwhile holds the pipe
            grep.wait(1)


def quick_options(platform: str) -> dict[str, Any] | None:
    """Returns XLA's options for a program that is only read. They change its machine code, and not its operations."""
    return _UNOPTIMISED_CODE if platform == "cpu" else None


@contextlib.contextmanager
def compiling(staged: Staged) -> Iterator[None]:
    """Sets the program's mesh, and explains a failure that comes from the want of a real GPU."""
    with jax.set_mesh(staged.mesh), private_jax.caching_by_source_lines(), warnings.catch_warnings():
        if staged.is_for_absent_devices:  # their programs are written to the cache, and cannot be loaded from it
            warnings.filterwarnings("ignore", "Error reading persistent compilation cache")
        try:
            yield
        except AttributeError as error:
            if not staged.is_for_absent_devices or "'local_devices'" not in str(error):
                raise
            raise WorkbenchError(
                "This program computes an array while it is traced, as under jax.ensure_compile_time_eval, and GPUs "
                "that are not present cannot. Compute that array beforehand, or audit on virtual devices."
            ) from error
        except (RuntimeError, SystemError) as error:
            if not staged.is_for_absent_devices or re.search("sdy|Shardy|shard(ing|y)", str(error)):
                raise
            raise WorkbenchError(
                "This does not compile for GPUs that are not present. Callbacks such as jax.debug.print, and "
                f"cuDNN's operations, need a real one. JAX said: {error}"
            ) from error
