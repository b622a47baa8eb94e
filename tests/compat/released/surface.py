"""All that a user's program can name."""

import dataclasses
import inspect

import jax
import typer

import workbench as wb
from workbench import cli


def _parameters(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    positional = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    yield from (f"{name}({p.name})" for p in parameters)
    yield from (f"{name}({parameter} at {index})" for index, parameter in enumerate(positional))
    yield from (f"{name}({p.name} is optional)" for p in parameters if p.default is not p.empty)


def _members(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for owner in (base for base in kind.__mro__ if base.__module__.startswith("workbench")):
        for name in {*vars(owner), *fields}:
            if not name.startswith("_"):
                yield f"{kind.__name__}.{name}"
                if inspect.isroutine(member := getattr(kind, name, None)) and callable(member):
                    yield from _parameters(f"{kind.__name__}.{name}", member)


def _results():
    """Yields the types of what public functions return."""
    from workbench.allreduce.record import AllReduceRecord
    from workbench.audits.audit import Collective, Report
    from workbench.runs.directory.run_directory import Status
    from workbench.runs.goodput import Goodput

    yield from (Collective, Report, AllReduceRecord, Status, Goodput)
    x = jax.ShapeDtypeStruct((4, 4), "float32")
    reshard = wb.plan_reshard(x.shape, jax.P("x"), jax.P(), "x=2")
    yield from map(type, (reshard, reshard.steps[0], wb.layout(x), wb.layout([x]), wb.sharded_muon(1.0).plan(x)))
    yield from map(type, (wb.estimate("tiny", "data=1"), wb.train_step("tiny", "data=1")[1]))


def public_surface():
    names = set()
    for name in wb.__all__:
        value = getattr(wb, name)
        names.add(f"wb.{name}")
        if not (inspect.isclass(value) and issubclass(value, Exception)):
            names.update(_parameters(f"wb.{name}", value))
        names.update(_members(value) if inspect.isclass(value) else ())
    for kind in _results():
        names.update(_members(kind))
    for name, command in typer.main.get_command(cli.app).commands.items():
        names.update(f"workbench {name} {flag}" for parameter in command.params for flag in parameter.opts)
    for section, values in wb.load_config("tiny").model_dump().items():
        names.update([f"{section}.{key}" for key in values] if isinstance(values, dict) else [section])
    return sorted(names)
