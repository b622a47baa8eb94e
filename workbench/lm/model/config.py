"""The `model` section of a config."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from workbench.settings.sections import Key, Options, Reference, Section


class RopeScaling(Section):
    """A stretching of RoPE's wavelengths, under Hugging Face's names. docs/models.md says which type reads which."""

    rope_type: Literal["llama3", "linear", "dynamic", "yarn", "longrope"] = "llama3"
    factor: PositiveFloat = 8.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()

    @property
    def gain(self) -> float:
        """What queries and keys are each multiplied by."""
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        stretch = math.log(max(self.factor, 1))
        if self.rope_type == "yarn":
            return 1 + stretch / 10
        return math.sqrt(1 + stretch / math.log(max(self.original_max_position_embeddings, 2)))


PEFT_NAMES = {
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "out": "o_proj",
    "gate": "gate_proj",
    "up": "up_proj",
    "down": "down_proj",
}
_IN_THE_MLP = ("gate", "up", "down")


class LoraConfig(Section):
    """Low-rank updates of frozen weights (Hu et al., arXiv:2106.09685)."""

    rank: PositiveInt = 8
    """The rank of each update."""
    alpha: PositiveFloat | None = None
    """An update is multiplied by `alpha / rank`. By default that factor is 1."""
    targets: tuple[Literal["query", "key", "value", "out", "gate", "up", "down"], ...] | None = Field(
        None, min_length=1
    )
    """The projections that get an update. By default all do. PEFT's names, such as `q_proj`, work too."""
    dtype: Literal[None, "float32", "bfloat16"] = None
    """The type in which the frozen weights are held. By default it is `model.dtype`."""

    @field_validator("targets", mode="before")
    @classmethod
    def _by_either_name(cls, value: Any) -> Any:
        names = value.replace(",", " ").split() if isinstance(value, str) else value
        ours = {theirs: name for name, theirs in PEFT_NAMES.items()}
        return [ours.get(str(name), name) for name in names] if isinstance(names, list | tuple) else names

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank


class ModelConfig(Section):
    """The built-in decoder's sizes, or where another model comes from."""

    layers: Annotated[int, Key.SHAPES_STATE] = Field(2, ge=1, le=4096)
    """The number of transformer layers."""
    width: Annotated[PositiveInt, Key.SHAPES_STATE] = 64
    """The width of the residual stream."""
    heads: Annotated[PositiveInt, Key.SHAPES_STATE] = 4
    """The number of query heads."""
    kv_heads: Annotated[PositiveInt | None, Key.SHAPES_STATE] = None
    """The number of key-value heads. By default it is `heads`."""
    head_dim: Annotated[PositiveInt | None, Key.SHAPES_STATE] = None
    """The size of a head. By default it is `width / heads`."""
    mlp_width: Annotated[PositiveInt, Key.SHAPES_STATE] = 128
    """The width of the MLP's hidden layer."""
    vocab_size: Annotated[PositiveInt | None, Key.SHAPES_STATE] = None
    """The number of token ids. By default it is taken from the tokenizer or the data."""
    context: PositiveInt = 32
    """The number of tokens in a row."""
    tie_embeddings: Annotated[bool, Key.SHAPES_STATE] = False
    """Uses the embedding table as the output head."""
    rope_theta: PositiveFloat = 10_000.0
    """The base of the rotary position embedding (RoPE)."""
    rope_scaling: RopeScaling | None = None
    """A `rope_type` (llama3, linear, dynamic, yarn or longrope) and its settings, under `transformers`' names."""
    norm_eps: PositiveFloat = 1e-5
    """The epsilon of the RMS norms."""
    qkv_bias: Annotated[bool, Key.SHAPES_STATE] = False
    """Adds biases to the queries, keys and values."""
    out_bias: Annotated[bool, Key.SHAPES_STATE] = False
    """Adds a bias to attention's output."""
    mlp_bias: Annotated[bool, Key.SHAPES_STATE] = False
    """Adds biases in the MLP."""
    qk_norm: Annotated[bool, Key.SHAPES_STATE] = False
    """Applies an RMS norm to each head's queries and keys."""
    sliding_window: PositiveInt | None = None
    """How many positions a token attends to. By default it attends to all earlier ones."""
    sliding_layers: tuple[NonNegativeInt, ...] | None = None
    """The layers that have the sliding window, counted from 0. By default all do."""
    experts: Annotated[int | None, Key.SHAPES_STATE] = Field(None, ge=1, le=4096)
    """Makes each MLP a mixture of this many experts."""
    top_k: PositiveInt = 2
    """How many experts each token chooses."""
    expert_width: Annotated[PositiveInt | None, Key.SHAPES_STATE] = None
    """The width of an expert's hidden layer. By default it is `mlp_width`."""
    normalize_top_k: bool = True
    """Scales the probabilities of a token's chosen experts to add up to 1."""
    capacity: PositiveFloat | None = None
    """Limits each expert to this multiple of its even share of a row's tokens. By default no token is dropped."""
    balance: NonNegativeFloat = 0.01
    """The weight of the loss that evens out the experts' load. A pretrained model brings its own."""
    balance_rows: PositiveInt | None = None
    """Counts that load as `transformers` does, over all layers and tokens of so many rows at once.

    For a pretrained model, the default is a microbatch's rows. Otherwise each layer and row is counted alone.
    """
    lora: LoraConfig | None = None
    """Freezes the weights, and trains only low-rank updates of them. Giving any of its keys turns it on."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The type in which the model computes. Trained parameters stay float32."""
    attention: Literal["auto", "blockwise", "plain"] = "auto"
    """The form of attention. `auto` takes the fastest that the chip has."""
    remat: Annotated[bool, Key.OPERATIONAL] = False
    """Saves only each layer's input, and recomputes the rest in the backward pass."""
    unroll: Annotated[bool, Key.OPERATIONAL] = False
    """Unrolls the scan over the layers, which compiles more slowly and runs slightly faster."""
    pretrained: Annotated[str | None, Key.INPUT, Key.SHAPES_STATE] = None
    """A model's name on the Hugging Face Hub, or its folder. It sets the sizes and the tokenizer."""
    revision: Annotated[str | None, Key.SHAPES_STATE] = None
    """A branch, tag or commit of `pretrained`. By default it is the newest. The run pins it."""
    factory: Annotated[Reference | None, Key.CODE, Key.SHAPES_STATE] = None
    """Your own model, as `file.py:function` or `module:function`."""
    options: Annotated[Options, Key.SHAPES_STATE] = {}
    """Settings for your `factory`."""

    def __hash__(self) -> int:  # a model holds its config as static data, and `options` is a dict
        return hash(self.model_dump_json(exclude={"options"}))

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def hidden_width(self) -> int:
        """The width of a layer's MLP, or of each of its experts."""
        return self.expert_width or self.mlp_width

    @property
    def lora_targets(self) -> list[str]:
        """The projections that get a low-rank update. Experts get none."""
        every = [name for name in PEFT_NAMES if not (self.experts and name in _IN_THE_MLP)]
        return [name for name in every if self.lora and name in (self.lora.targets or every)]

    @property
    def vocabulary(self) -> int:
        """The vocabulary's size. Until a run has seen its corpus, that of byte tokens."""
        return self.vocab_size or 256

    @property
    def windowed(self) -> list[bool]:
        """For each layer, whether it has the sliding window."""
        chosen = range(self.layers) if self.sliding_layers is None else self.sliding_layers
        return [self.sliding_window is not None and layer in chosen for layer in range(self.layers)]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.pretrained and self.factory:
            raise ValueError("set pretrained or factory, not both")
        if self.lora and self.factory:
            raise ValueError("lora is for the built-in decoder. In a factory, hold frozen weights as nnx.Variable")
        if self.factory:
            return self
        if self.options:
            raise ValueError("options are passed to a factory, but there is none")
        if self.heads % self.key_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if self.head_width % 2 or (self.head_dim is None and self.width % self.heads):
            raise ValueError(f"RoPE needs an even head size. Make width ({self.width}) / heads ({self.heads}) even")
        if self.sliding_layers and not self.sliding_window:
            raise ValueError("sliding_layers needs a sliding_window")
        if max(self.sliding_layers or [0]) >= self.layers:
            raise ValueError(f"sliding_layers counts the {self.layers} layers from 0")
        self._check_experts()
        scaling = self.rope_scaling
        pairs = self.head_width // 2
        is_longrope = scaling is not None and scaling.rope_type == "longrope"
        if scaling and is_longrope and not len(scaling.short_factor) == len(scaling.long_factor) == pairs:
            raise ValueError(f"rope_scaling's short_factor and long_factor need {pairs} numbers, half the head size")
        return self

    def _check_experts(self) -> None:
        if self.experts is None:
            if (self.expert_width or self.capacity) and not self.pretrained:
                raise ValueError("expert_width and capacity are those of experts, but model.experts is not set")
        elif self.top_k > self.experts:
            raise ValueError(f"top_k ({self.top_k}) cannot exceed experts ({self.experts})")
        elif self.lora and set(self.lora.targets or ()) & set(_IN_THE_MLP):
            raise ValueError("lora has no updates for experts. Leave gate, up and down out of its targets")
        elif self.mlp_bias:
            raise ValueError("experts have no biases. Turn mlp_bias off")
