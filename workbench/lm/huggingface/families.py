"""The families of Hugging Face models that the decoder can be. Another is one more record in `FAMILIES`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from workbench.lm.model.config import ModelConfig

SWITCHES = ("qkv_bias", "out_bias", "mlp_bias", "qk_norm")


@dataclasses.dataclass(frozen=True)
class Family:
    """One `model_type` of `transformers`.

    Attributes:
      defaults: What its config.json means by the keys that it leaves out.
      always: Those of the decoder's `SWITCHES` that it always has on.
      switches: Those that a key of its config.json turns on, with that key. The rest are always off.
      window: Whether "no" layer has a sliding window, "all" have one if any does, or it is chosen "by layer".
      window_switch: The key without which it ignores its window, if it has one.
      heads_divide_width: Whether its class insists on that.
      by_layer: The family that `transformers` takes it for, if its config.json lists `layer_types`.
      experts: If each MLP is a mixture of experts, the keys of its config.json for ours.
      renames: The parts of its tensors' names that differ from those in `tensors.py`, by the latter.
    """

    name: str
    defaults: Mapping[str, Any]
    always: tuple[str, ...] = ()
    switches: Mapping[str, str] = dataclasses.field(default_factory=dict)
    window: Literal["no", "all", "by layer"] = "no"
    window_switch: str | None = None
    heads_divide_width: bool = False
    by_layer: str | None = None
    experts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    renames: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def class_name(self) -> str:
        return self.name.title().replace("_", "")

    def read_experts(self, theirs: Mapping[str, Any]) -> dict[str, Any]:
        if not self.experts:
            return {"experts": None, "expert_width": None}
        return {"normalize_top_k": True} | {key: theirs[name] for key, name in self.experts.items()}

    def write_experts(self, config: ModelConfig) -> dict[str, Any]:
        ours = config.model_dump() | {"expert_width": config.hidden_width}
        return {name: ours[key] for key, name in self.experts.items()}

    def read_switches(self, theirs: Mapping[str, Any]) -> dict[str, bool]:
        return {key: key in self.always or bool(theirs.get(self.switches.get(key, ""))) for key in SWITCHES}

    def write_switches(self, config: ModelConfig) -> dict[str, bool]:
        return {their_key: getattr(config, key) for key, their_key in self.switches.items()}

    def can_be(self, config: ModelConfig) -> bool:
        """Returns whether some config.json of this family describes the model."""
        has_switches = self.read_switches(self.write_switches(config)) == config.model_dump(include=set(SWITCHES))
        has_window = {"no": not any(config.windowed), "all": len(set(config.windowed)) == 1, "by layer": True}
        has_heads = config.width % config.heads == 0 or not self.heads_divide_width
        has_gates = config.normalize_top_k or "normalize_top_k" in self.experts
        has_experts = bool(self.experts) and has_gates if config.experts else not self.experts
        return has_switches and has_window[self.window] and has_heads and has_experts


_LLAMA = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "intermediate_size": 11008,
    "vocab_size": 32000,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "max_position_embeddings": 2048,
}
_MISTRAL = _LLAMA | {
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_QWEN = _LLAMA | {
    "num_key_value_heads": 32,
    "intermediate_size": 22016,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_MIXTRAL = _MISTRAL | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
_QWEN3_MOE = _LLAMA | {
    "num_hidden_layers": 24,
    "hidden_size": 2048,
    "num_key_value_heads": 4,
    "intermediate_size": 6144,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
}
_ATTENTION_BIAS = {"qkv_bias": "attention_bias", "out_bias": "attention_bias"}

# An export takes the first that can be its model.
FAMILIES = {
    family.name: family
    for family in (
        Family("llama", _LLAMA, switches=_ATTENTION_BIAS | {"mlp_bias": "mlp_bias"}, heads_divide_width=True),
        Family("mistral", _MISTRAL, window="all", by_layer="ministral"),
        Family("ministral", _MISTRAL, window="by layer"),
        Family("qwen2", _QWEN, always=("qkv_bias",), window="by layer", window_switch="use_sliding_window"),
        Family(
            "qwen3",
            _QWEN | {"head_dim": 128},
            always=("qk_norm",),
            switches=_ATTENTION_BIAS,
            window="by layer",
            window_switch="use_sliding_window",
        ),
        Family(
            "mixtral",
            _MIXTRAL,
            window="all",
            experts={
                "experts": "num_local_experts",
                "top_k": "num_experts_per_tok",
                "expert_width": "intermediate_size",
            },
            renames={".mlp.": ".block_sparse_moe.", ".gate_proj.": ".w1.", ".down_proj.": ".w2.", ".up_proj.": ".w3."},
        ),
        Family(
            "qwen3_moe",
            _QWEN3_MOE,
            always=("qk_norm",),
            switches=_ATTENTION_BIAS,
            window="all",
            window_switch="use_sliding_window",
            experts={
                "experts": "num_experts",
                "top_k": "num_experts_per_tok",
                "expert_width": "moe_intermediate_size",
                "normalize_top_k": "norm_topk_prob",
            },
        ),
    )
}
