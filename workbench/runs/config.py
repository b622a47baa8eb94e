"""The config of a run. docs/config.md is made from the docstrings of these classes and their fields."""

import dataclasses
import os
import pkgutil
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from workbench.arguments import absolute_path
from workbench.errors import WorkbenchError, quoted, suggest
from workbench.migrate.settings import without_state
from workbench.runs import hooks
from workbench.runs.mirror.remote_files import check_url
from workbench.settings import sections, yaml_text
from workbench.settings.sections import Key, Options, Reference, Section
from workbench.sharding import axis_rules
from workbench.sharding.mesh_sizes import Sizes, format_sizes, parse_sizes
from workbench.urls import without_secrets

MAX_BATCH_SIZE = 2**24  # rows
DEFAULT_TASK = "workbench.lm.task:LanguageTask"  # what `train.task` stands for when it is not set


class Cooldown(Section):
    """From `step` on, the rate falls in a straight line from `rate` to the final one."""

    step: NonNegativeInt
    """The step at which the cooldown begins."""
    rate: NonNegativeFloat
    """The learning rate at that step."""


class ScheduleConfig(Section):
    """The learning-rate schedule."""

    learning_rate: PositiveFloat = 3e-3
    """The peak rate. Muon's updates are scaled to AdamW's usual size (optax's `consistent_rms=0.2`)."""
    schedule: Literal["linear", "cosine", "constant", "wsd"] = "linear"
    """How the rate falls after the warm-up. `wsd` (warmup-stable-decay) holds it, and lowers it only at the end."""
    decay_fraction: float = Field(0.2, gt=0, le=1)
    """Under `wsd`, the last share of the steps, in which the rate falls linearly."""
    cooldown: Cooldown | None = None
    """Replaces the rest of the schedule by a linear fall to the final rate. `run.fork(cooldown=)` sets it."""
    warmup_steps: NonNegativeInt = 10
    """The number of steps in which the rate rises to its peak."""
    final_fraction: float = Field(0.1, ge=0, le=1)
    """The rate at the last step, as a share of the peak."""


class TrainConfig(Section):
    """The length of the run, its batches and its evaluation."""

    steps: int = Field(100, ge=1, lt=2**31)
    """The number of optimizer steps."""
    batch_size: int = Field(8, ge=1, le=MAX_BATCH_SIZE)
    """The rows in a global batch, which are the same on any device count. It may be at most 2²⁴."""
    eval_every: PositiveInt = 50
    """The number of steps between evaluations. The last step is always evaluated."""
    task: Annotated[Reference | None, Key.CODE, Key.SHAPES_STATE] = None
    """Your own task in place of the language model, as `file.py:name` or `module:name`."""
    options: Options = {}
    """Settings for your `task`."""
    metrics_every: Annotated[PositiveInt, Key.OPERATIONAL] = 1
    """How often costly metrics are taken, in steps: `train.metrics`, and those that a task gives as functions."""
    tensorboard: Annotated[bool, Key.OPERATIONAL] = False
    """Also writes the metrics to `tensorboard/` in the run directory. It needs the extra `tensorboard`."""

    @model_validator(mode="after")
    def _options_have_a_reader(self) -> Self:
        if self.options and not self.task:
            raise ValueError("options are passed to a task, but there is none")
        return self


class CheckpointConfig(Section):
    """When checkpoints are saved, and which are kept."""

    every: PositiveInt = 50
    """The number of steps between checkpoints."""
    keep: PositiveInt = 3
    """How many of the newest checkpoints are kept. As many of those that `every` has saved are kept too."""
    keep_every: PositiveInt | None = None
    """Steps that are multiples of this are saved too, and are never pruned."""
    remote: Annotated[str | None, BeforeValidator(lambda url: url if url is None else check_url(url))] = None
    """An fsspec URL, such as `s3://bucket/run`, at which the run keeps a mirror of itself."""
    remote_wait_seconds: NonNegativeFloat = 300.0
    """How long a trainer that is ending waits for its last upload to the mirror."""


class PlacementConfig(Section):
    """Where the run trains. None of this changes its losses."""

    mesh: str = "fsdp=-1"
    """The sizes of the mesh's axes. A size of -1 takes the devices that are left."""
    devices: PositiveInt | None = None
    """The device count. By default it is all accelerators, or 8 virtual devices on CPU."""
    spare_devices: bool = True
    """On CPU, a single process starts 8 devices even if it uses fewer, so that it can grow without a restart.

    false is faster on few cores. After `wb.setup`, this affects only background workers.
    """
    rules: axis_rules.Rules = axis_rules.DEFAULT_RULES
    """`[name, axes]` pairs that map logical axis names to mesh axes. Giving any replaces all the defaults."""
    compiler_options: dict[str, bool | int | float | str | None] = {}
    """XLA's options for the step, by name. They override those chosen for the chip, and null removes one."""

    @field_validator("mesh", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> str:
        return format_sizes(parse_sizes(value))

    @field_validator("rules", mode="before")
    @classmethod
    def _axes_as_tuples(cls, value: Any) -> Any:
        try:
            pairs = value.items() if isinstance(value, Mapping) else value
            return [(name, (axes,) if isinstance(axes, str) else axes or ()) for name, axes in pairs]
        except (TypeError, ValueError):
            raise ValueError(
                "write rules as [name, axes] pairs, such as [[batch, [data, fsdp]], [embed, fsdp]]"
            ) from None


class ElasticConfig(Section):
    """How the run deals with workers that are lost, slow or idle."""

    max_retries: NonNegativeInt = 3
    """How often the run restarts without reaching a new checkpoint before it gives up."""
    timeout_seconds: PositiveFloat = 300.0
    """How long to wait for devices to come back, or for a host to arrive."""
    min_devices: PositiveInt | None = None
    """The fewest devices with which to continue after a worker is lost. By default all are needed."""
    heartbeat_seconds: float = Field(60.0, ge=2)
    """The silence after which a worker counts as frozen, and a trainer on another host as dead."""
    idle_seconds: NonNegativeFloat = 600.0
    """How long the workers of a paused run stay alive. `resume` also works after they have exited."""
    step_timeout_seconds: PositiveFloat | None = None
    """A step or a batch that takes longer counts as hung. By default it follows the slowest recent step."""
    stop_timeout_seconds: PositiveFloat = 600.0
    """How long a stop may take before the run ends without saving."""


@dataclasses.dataclass(frozen=True)
class _Sources:
    """Which dotted keys a config's file gave, and which its overrides. Configs are equal whatever these are."""

    in_file: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    overridden: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)


class Config(Section):
    """The settings that every run has. A task adds its own sections in a subclass, and names that as its `Config`."""

    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the initial weights, the order of the examples, and dropout."""
    optimizer: ScheduleConfig = ScheduleConfig()
    train: TrainConfig = TrainConfig()
    checkpoint: Annotated[CheckpointConfig, Key.OPERATIONAL] = CheckpointConfig()
    placement: Annotated[PlacementConfig, Key.OPERATIONAL] = PlacementConfig()
    elastic: Annotated[ElasticConfig, Key.OPERATIONAL] = ElasticConfig()
    _sources: _Sources = _Sources()

    def is_overridden(self, key: str) -> bool:
        """Returns whether an override gave a key, as opposed to the config's file or a default."""
        return key in self._sources.overridden

    def is_given(self, key: str) -> bool:
        """Returns whether the config's file or an override gave a key or a part of it."""
        return any(f"{given}.".startswith(f"{key}.") for given in self._sources.in_file | self._sources.overridden)

    @property
    def stop_limit(self) -> float:
        """The seconds within which a stop ends the run, the last upload to its mirror included."""
        uploading = self.checkpoint.remote_wait_seconds if self.checkpoint.remote else 0
        return self.elastic.stop_timeout_seconds + uploading

    @property
    def rules(self) -> axis_rules.Rules:
        """`placement.rules`, with what the axis `context` needs unless they name it."""
        return axis_rules.with_context(self.placement.rules)

    def check_axes(self, sizes: Sizes) -> None:
        """Refuses a mesh axis that no rule uses, since its devices would only repeat one another's work."""
        used = [axis for _, axes in self.rules for axis in axes]
        for axis, size in parse_sizes(sizes).items():
            if axis not in used and size != 1:
                raise WorkbenchError(f"No rule in placement.rules uses the mesh axis {axis!r}. {suggest(axis, used)}")

    def divided_lengths(self) -> dict[str, int]:
        """Returns further mesh axes for the control panel to offer, each with the length that its size must divide."""
        return {}

    def override(self, overrides: Mapping[str, Any] | None) -> Self:
        """Returns a copy with dotted keys, such as `{"train.steps": 40}`, replaced."""
        task = _task_of({"train": {"task": self.train.task}}, overrides)
        kind = type(self) if task == self.train.task else config_class(task)
        return _validated(kind, self.as_given(), overrides, "The overrides", self._sources)

    def for_task(self, task: Any) -> Any:
        """Returns the config as the class that `task` declares. A run that is only opened has a stand-in for that."""
        return _validated(_declared_config(task), self.as_given(), None, "The config", self._sources)

    def hooks(self) -> dict[str, str]:
        """Returns the user's functions that the config names, by key."""
        return self.values_marked(Key.CODE)

    def with_absolute_paths(self) -> Self:
        """Returns a config whose inputs are the same from any working directory."""
        inputs = self.values_marked(Key.INPUT).items()
        return self.override({key: sections.map_values(absolute_path, paths) for key, paths in inputs})

    def without_secrets(self) -> Self:
        """Returns the config as a run stores it."""
        return self.override({key: without_secrets(url) for key, url in self.values_marked(Key.URL).items()})


def names_a_class(task: object) -> bool:
    """Returns whether `train.task` names a class, which its capital letter shows without an import."""
    return isinstance(task, str) and task.rpartition(":")[2][:1].isupper()


def import_task(task: str | None) -> Any:
    """Imports what `train.task` names."""
    return (
        hooks.load_hook("train.task", task, ("config", "mesh")).function if task else pkgutil.resolve_name(DEFAULT_TASK)
    )


def _declared_config(task: Any) -> Any:
    return getattr(task, "Config", None) or import_task(None).Config


def config_class(task: Any) -> Any:
    """Returns the class of a config with this `train.task`. Only a task that is a class is imported for that."""
    return _declared_config(import_task(task) if names_a_class(task) and ":" in task else None)


def _task_of(values: Mapping[str, Any], overrides: Any) -> Any:
    section = values.get("train")
    task = section.get("task") if isinstance(section, Mapping) else None
    if not isinstance(overrides, Mapping):
        return task
    return dict(sections.dotted_keys(Config, overrides)).get("train.task", task)


def _validated(kind: Any, values: Mapping[str, Any], overrides: Any, origin: object, sources: _Sources) -> Any:
    config = sections.validate(kind, values, overrides, origin)
    overridden = sources.overridden.union(overrides or {}, dict(sections.dotted_keys(kind, overrides or {})))
    config._sources = _Sources(sources.in_file, overridden)
    return config


def parse_config(values: Mapping[str, Any], overrides: Any, origin: object, kind: Any = None) -> Any:
    """Validates the values of a config's file with their overrides, by default as the class that its task declares."""
    kind = kind or config_class(_task_of(values, overrides))
    return _validated(kind, values, overrides, origin, _Sources(frozenset(dict(sections.dotted_keys(kind, values)))))


ConfigSource = Config | str | os.PathLike[str] | Mapping[str, Any]


def load_config(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> Any:
    """Reads and validates a config.

    Args:
      source: A bundled name, such as "tiny" or "small", the path of a YAML file, a config, or a dict of settings.
      overrides: Values by dotted key, such as `{"train.steps": 40}`. `{"train": {"steps": 40}}` means the same.

    Returns:
      A frozen config, with every default filled in.
    """
    if isinstance(source, Config):
        return source.override(overrides)
    if isinstance(source, Mapping):
        return parse_config({}, source, "The config").override(overrides)
    if not isinstance(source, str | os.PathLike):
        raise WorkbenchError(
            f"A config is a bundled name, the path of a YAML file, a dict or a loaded config, not {quoted(source)}."
        )
    path = sections.locate(source)
    values = without_state(yaml_text.read_yaml(path), is_a_runs=path.with_name("run.json").exists())
    return parse_config(values, overrides, f"{source} with its overrides" if overrides else source)
