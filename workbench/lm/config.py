"""The language model's config, which adds the sections `model` and `data` to a run's."""

import os
import warnings
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from workbench.errors import WorkbenchError
from workbench.lm.data import files
from workbench.lm.data.config import DataConfig
from workbench.lm.data.text import tokenizer_files
from workbench.lm.model.config import ModelConfig
from workbench.runs.config import Config, ScheduleConfig, TrainConfig
from workbench.settings.sections import Key, Options, Reference
from workbench.sharding import axis_rules
from workbench.sharding.mesh_sizes import Sizes, parse_sizes


class OptimizerConfig(ScheduleConfig):
    """The optimizer and its learning-rate schedule."""

    name: Annotated[Literal["muon", "adamw"], Key.SHAPES_STATE] = "muon"
    """The built-in optimizer."""
    factory: Annotated[Reference | None, Key.CODE, Key.SHAPES_STATE] = None
    """Your own optimizer, as `file.py:function` or `module:function`. It takes the place of `name`."""
    options: Options = {}
    """Settings for your `factory`."""
    adam_scale: PositiveFloat = 1.0
    """The rate of the embedding, the head, norms and biases, as a multiple of `learning_rate`.

    They are trained by Adam, which uses Nesterov momentum under `muon`, as in optax's Muon.
    """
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
    ns_dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The type in which Muon multiplies and sends matrices. `auto` is float16 on a GPU, and float32 elsewhere."""
    ns_form: Literal["auto", "plain"] = "auto"
    """`plain` never uses the Gram form of the iteration."""

    @model_validator(mode="after")
    def _options_have_a_reader(self) -> Self:
        if self.options and not self.factory:
            raise ValueError("options are passed to a factory, but there is none")
        return self


class LanguageTrainConfig(TrainConfig):
    """The length of the run, its batches and its evaluation."""

    microbatches: Annotated[PositiveInt, Key.OPERATIONAL] = 1
    """The number of parts in which a batch's gradient is accumulated, or in which it flows through a pipeline."""
    eval_tokens: PositiveInt | None = 4096
    """How many held-out tokens an evaluation reads. null reads them all."""
    loss: Annotated[Reference | None, Key.CODE] = None
    """Your own loss of each token, as `file.py:function` or `module:function`."""
    whole_logits: bool = False
    """Gives the loss the logits of whole rows, even of long rows that it would get in chunks."""
    metrics: Annotated[Reference | None, Key.CODE, Key.OPERATIONAL] = None
    """Your own metrics, as `file.py:function` or `module:function`."""

    @model_validator(mode="after")
    def _hooks_have_a_reader(self) -> Self:
        if self.task and (self.loss or self.metrics):
            raise ValueError("loss and metrics are the language model's. A task computes its own")
        return self


class LanguageConfig(Config):
    """The config of the language model, and of any task that declares none of its own."""

    optimizer: OptimizerConfig = OptimizerConfig()
    train: LanguageTrainConfig = LanguageTrainConfig()
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()

    @property
    def is_built_in(self) -> bool:
        """Whether the run trains the built-in decoder."""
        return not (self.train.task or self.model.factory)

    @property
    def can_pipeline(self) -> bool:
        """Whether the mesh axis `stage` makes a pipeline of this model."""
        return self.is_built_in and axis_rules.allows_pipeline(self.placement.rules)

    @property
    def rules(self) -> axis_rules.Rules:
        """A run's rules, with what the built-in decoder needs for the axes `expert` and `stage`."""
        rules = super().rules
        if self.model.experts and self.is_built_in:
            rules = axis_rules.with_experts(rules)
        return axis_rules.with_stages(rules) if self.can_pipeline else rules

    def check_axes(self, sizes: Sizes) -> None:
        sizes = parse_sizes(sizes)
        if sizes.get("stage", 1) != 1 and not any("stage" in axes for _, axes in self.rules):
            raise WorkbenchError(
                "No rule in placement.rules uses the mesh axis 'stage'. Only the built-in decoder has a pipeline."
            )
        super().check_axes(sizes)
        is_dense = self.is_built_in and not (self.model.experts or self.model.pretrained)
        is_for_experts = all(name == "expert" for name, axes in self.rules if "expert" in axes)
        if is_dense and is_for_experts and sizes.get("expert", 1) != 1:
            warnings.warn(
                "The model has no experts, so the devices of the axis `expert` only repeat one another's work. "
                "Set model.experts, or give them to fsdp.",
                stacklevel=1,
            )

    def divided_lengths(self) -> dict[str, int]:
        return {} if self.train.task else {"context": self.model.context}

    def with_absolute_paths(self) -> Self:
        """Also covers a mixture's sources, and leaves the names of tokenizers and models as they are."""
        data = self.data
        tokenizer = data.tokenizer
        if tokenizer_files.is_path(tokenizer):  # not resolved: in the Hub's cache, a file links away from its folder
            tokenizer = os.path.abspath(os.path.expanduser(tokenizer))

        def paths(of: Any) -> dict[str, list[str]]:
            return {key: list(map(files.absolute, getattr(of, key))) for key in ("path", "validation_path")}

        mixture = [source.model_dump() | paths(source) for source in data.mixture]
        return self.override({"data": paths(data) | {"tokenizer": tokenizer, "mixture": mixture}})
