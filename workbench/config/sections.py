"""The config of a run. docs/config.md is made from the docstrings of these classes and their fields."""

import dataclasses
import operator
import os
import warnings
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

from workbench.config import axis_rules, settings, yaml_text
from workbench.config.data import DataConfig
from workbench.config.mesh_sizes import Sizes, format_sizes, parse_sizes
from workbench.config.mirror_url import check_url
from workbench.config.model import ModelConfig
from workbench.config.settings import Operational, Options, Reference, Section, ShapesState
from workbench.errors import WorkbenchError, quoted, suggest

MAX_BATCH_SIZE = 2**24  # rows
HOOK_KEYS = ("model.factory", "optimizer.factory", "train.loss", "train.metrics", "train.task")
OPTIONS_KEYS = ("model.options", "optimizer.options", "train.options")


class Cooldown(Section):
    """From `step` on, the rate falls in a straight line from `rate` to the final one."""

    step: NonNegativeInt
    """The step at which the cooldown begins."""
    rate: NonNegativeFloat
    """The learning rate at that step."""


class OptimizerConfig(Section):
    """The optimizer and its learning-rate schedule."""

    name: Annotated[Literal["muon", "adamw"], ShapesState] = "muon"
    """The built-in optimizer."""
    factory: Annotated[Reference | None, ShapesState] = None
    """Your own optimizer, as `file.py:function` or `module:function`. It takes the place of `name`."""
    options: Options = {}
    """Settings for your `factory`."""
    learning_rate: PositiveFloat = 3e-3
    """The peak rate. Muon's updates are scaled to AdamW's usual size (optax's `consistent_rms=0.2`)."""
    adam_scale: PositiveFloat = 1.0
    """The rate of the embedding, the head, norms and biases, as a multiple of `learning_rate`.

    They are trained by Adam, which uses Nesterov momentum under `muon`, as in optax's Muon.
    """
    schedule: Literal["linear", "cosine", "constant", "wsd"] = "linear"
    """How the rate falls after the warm-up. `wsd` (warmup-stable-decay) holds it, and lowers it only at the end."""
    decay_fraction: float = Field(0.2, gt=0, le=1)
    """Under `wsd`, the last share of the steps, in which the rate falls linearly."""
    cooldown: Cooldown | None = None
    """Replaces the rest of the schedule by a linear fall to the final rate. `run.fork(cooldown=)` sets it."""
    start_step: Annotated[NonNegativeInt, ShapesState] = 0
    """The step at which the optimizer and its schedule begin. A fork that turns LoRA on sets it."""
    warmup_steps: NonNegativeInt = 10
    """The number of steps in which the rate rises to its peak."""
    final_fraction: float = Field(0.1, ge=0, le=1)
    """The rate at the last step, as a share of the peak."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay, which applies to the hidden matrices only."""
    clip: PositiveFloat | None = 1.0
    """The largest global norm of the gradient. null turns clipping off."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """Muon's momentum."""
    adam_b1: float = Field(0.9, ge=0, lt=1)
    """The decay of Adam's first moment."""
    adam_b2: float = Field(0.99, ge=0, lt=1)
    """The decay of Adam's second moment."""
    ns_coeffs: Literal["standard", "polar_express"] = "standard"
    """The coefficients of Muon's Newton–Schulz iteration."""
    ns_steps: int = Field(5, ge=1, le=32)
    """The number of Newton–Schulz steps."""
    ns_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The type in which the iteration multiplies, and in which its matrices travel between devices."""
    ns_form: Literal["auto", "plain"] = "auto"
    """`plain` never uses the Gram form of the iteration."""

    @model_validator(mode="after")
    def _options_have_a_reader(self) -> Self:
        if self.options and not self.factory:
            raise ValueError("options are passed to a factory, but there is none")
        return self


class TrainConfig(Section):
    """The length of the run, its batches and its evaluation."""

    steps: int = Field(100, ge=1, lt=2**31)
    """The number of optimizer steps."""
    batch_size: int = Field(8, ge=1, le=MAX_BATCH_SIZE)
    """The rows in a global batch, which are the same on any device count. It may be at most 2²⁴."""
    microbatches: Annotated[PositiveInt, Operational] = 1
    """The number of parts in which a batch's gradient is accumulated, or in which it flows through a pipeline."""
    eval_every: PositiveInt = 50
    """The number of steps between evaluations. The last step is always evaluated."""
    eval_tokens: PositiveInt | None = 4096
    """How many held-out tokens an evaluation reads. null reads them all."""
    loss: Reference | None = None
    """Your own loss of each token, as `file.py:function` or `module:function`."""
    whole_logits: bool = False
    """Gives the loss the logits of whole rows, even of long rows that it would get in chunks."""
    metrics: Annotated[Reference | None, Operational] = None
    """Your own metrics, as `file.py:function` or `module:function`."""
    task: Annotated[Reference | None, ShapesState] = None
    """Your own task in place of the language model, as `file.py:function` or `module:function`."""
    options: Options = {}
    """Settings for your `task`."""
    skipped_batches: NonNegativeInt = 0
    """A task's step n gets the batch of step n plus this number. `run.fork(skip_steps=)` sets it."""
    tensorboard: Annotated[bool, Operational] = False
    """Also writes the metrics to `tensorboard/` in the run directory. It needs the extra `tensorboard`."""

    @model_validator(mode="after")
    def _hooks_have_a_reader(self) -> Self:
        if self.options and not self.task:
            raise ValueError("options are passed to a task, but there is none")
        if self.skipped_batches and not self.task:
            raise ValueError("skipped_batches is a task's. The language model has data.window_offset")
        if self.task and (self.loss or self.metrics):
            raise ValueError("loss and metrics are the language model's. A task computes its own")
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

    @property
    def all_rules(self) -> axis_rules.Rules:
        """`rules`, with what the axis `context` needs unless they name it."""
        return axis_rules.with_context(self.rules)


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
class _Overridden:
    """The keys that overrides gave, both as written and dotted. Configs are equal whatever they are."""

    keys: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)

    def including(self, overrides: Mapping[str, Any] | None) -> "_Overridden":
        dotted = dict(settings.dotted_keys(Config, overrides or {}))
        return _Overridden(self.keys.union(overrides or {}, dotted))


class Config(Section):
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the initial weights, the order of the examples, and dropout."""
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    checkpoint: Annotated[CheckpointConfig, Operational] = CheckpointConfig()
    placement: Annotated[PlacementConfig, Operational] = PlacementConfig()
    elastic: Annotated[ElasticConfig, Operational] = ElasticConfig()
    _overridden: _Overridden = _Overridden()

    def is_overridden(self, key: str) -> bool:
        """Returns whether an override gave a key, as opposed to the config's file or a default."""
        return key in self._overridden.keys

    @property
    def stop_limit(self) -> float:
        """The seconds within which a stop ends the run, the last upload to its mirror included."""
        uploading = self.checkpoint.remote_wait_seconds if self.checkpoint.remote else 0
        return self.elastic.stop_timeout_seconds + uploading

    @property
    def can_pipeline(self) -> bool:
        """Whether the mesh axis `stage` makes a pipeline of this model."""
        return not (self.train.task or self.model.factory) and axis_rules.allows_pipeline(self.placement.rules)

    @property
    def rules(self) -> axis_rules.Rules:
        """`placement.all_rules`, with what the built-in decoder needs for the axes `expert` and `stage`."""
        rules = self.placement.all_rules
        if self.model.experts and not (self.train.task or self.model.factory):
            rules = axis_rules.with_experts(rules)
        return axis_rules.with_stages(rules) if self.can_pipeline else rules

    def check_axes(self, sizes: Sizes) -> None:
        """Refuses a mesh axis that no rule uses, since its devices would only repeat one another's work."""
        used = [axis for _, axes in self.rules for axis in axes]
        for axis, size in parse_sizes(sizes).items():
            if axis not in used and size != 1:
                advice = "Only the built-in decoder has a pipeline." if axis == "stage" else suggest(axis, used)
                raise WorkbenchError(f"No rule in placement.rules uses the mesh axis {axis!r}. {advice}")
        is_dense = not (self.model.experts or self.model.factory or self.model.pretrained or self.train.task)
        is_for_experts = all(name == "expert" for name, axes in self.rules if "expert" in axes)
        if is_dense and is_for_experts and parse_sizes(sizes).get("expert", 1) != 1:
            warnings.warn(
                "The model has no experts, so the devices of the axis `expert` only repeat one another's work. "
                "Set model.experts, or give them to fsdp.",
                stacklevel=1,
            )

    def override(self, overrides: Mapping[str, Any] | None) -> "Config":
        """Returns a copy with dotted keys, such as `{"train.steps": 40}`, replaced."""
        config = settings.validate(Config, self.as_given(), overrides, "The overrides")
        config._overridden = self._overridden.including(overrides)
        return config

    def options(self) -> dict[str, Options]:
        """Returns the settings for the user's functions, by key."""
        return {key: operator.attrgetter(key)(self) for key in OPTIONS_KEYS}

    def hooks(self) -> dict[str, str]:
        """Returns the user's functions that the config names, by key."""
        references = {key: operator.attrgetter(key)(self) for key in HOOK_KEYS}
        return {key: reference for key, reference in references.items() if reference}


ConfigSource = Config | str | os.PathLike[str]


def load_config(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> Config:
    """Reads and validates a config.

    Args:
      source: A bundled name, such as "tiny" or "small", the path of a YAML file, or a config.
      overrides: Values by dotted key, such as `{"train.steps": 40}`. `{"train": {"steps": 40}}` means the same.

    Returns:
      A frozen config, with every default filled in.
    """
    if isinstance(source, Config):
        return source.override(overrides)
    if not isinstance(source, str | os.PathLike):
        raise WorkbenchError(
            f"A config is a bundled name, the path of a YAML file or a loaded config, not {quoted(source)}. "
            "Give settings as overrides: wb.load_config('tiny', {'train.steps': 40})."
        )
    path = settings.locate(source, settings.bundled("configs"))
    origin = f"{source} with its overrides" if overrides else source
    values = yaml_text.read_yaml(path)
    config = settings.validate(Config, values, overrides, origin)
    config._overridden = _Overridden().including(overrides)
    return config
