"""Which of Hugging Face's tensors make up each of our parameters."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax

from workbench.lm.model.config import PEFT_NAMES
from workbench.sharding.rules import leaf_name

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
# Each tensor's name there, and which of our dimensions, less layer and expert, are merged into each of its own.
_TENSORS: dict[str, tuple[str, list[list[int]]]] = {
    "embedding": (EMBEDDING, [[0], [1]]),
    "head": (HEAD, [[0], [1]]),
    "final_norm": ("model.norm.weight", [[0]]),
    "layers/attention_norm": ("input_layernorm.weight", [[0]]),
    "layers/query": ("self_attn.q_proj.weight", [[1, 2], [0]]),
    "layers/key": ("self_attn.k_proj.weight", [[1, 2], [0]]),
    "layers/value": ("self_attn.v_proj.weight", [[1, 2], [0]]),
    "layers/out": ("self_attn.o_proj.weight", [[2], [0, 1]]),
    "layers/query_bias": ("self_attn.q_proj.bias", [[0, 1]]),
    "layers/key_bias": ("self_attn.k_proj.bias", [[0, 1]]),
    "layers/value_bias": ("self_attn.v_proj.bias", [[0, 1]]),
    "layers/out_bias": ("self_attn.o_proj.bias", [[0]]),
    "layers/query_norm": ("self_attn.q_norm.weight", [[0]]),
    "layers/key_norm": ("self_attn.k_norm.weight", [[0]]),
    "layers/mlp_norm": ("post_attention_layernorm.weight", [[0]]),
    "layers/gate": ("mlp.gate_proj.weight", [[1], [0]]),
    "layers/up": ("mlp.up_proj.weight", [[1], [0]]),
    "layers/down": ("mlp.down_proj.weight", [[1], [0]]),
    "layers/router": ("mlp.gate.weight", [[1], [0]]),
    "layers/expert_gate": ("mlp.experts.{}.gate_proj.weight", [[1], [0]]),
    "layers/expert_up": ("mlp.experts.{}.up_proj.weight", [[1], [0]]),
    "layers/expert_down": ("mlp.experts.{}.down_proj.weight", [[1], [0]]),
    "layers/gate_bias": ("mlp.gate_proj.bias", [[0]]),
    "layers/up_bias": ("mlp.up_proj.bias", [[0]]),
    "layers/down_bias": ("mlp.down_proj.bias", [[0]]),
}
for _target in PEFT_NAMES:  # LoRA's factors, under PEFT's names
    _key, (_outputs, _inputs) = _TENSORS[f"layers/{_target}"]
    _TENSORS[f"layers/{_target}_a"] = _key.replace("weight", "lora_A.weight"), [[len(_inputs)], _inputs]
    _TENSORS[f"layers/{_target}_b"] = _key.replace("weight", "lora_B.weight"), [[1, 2][: len(_outputs)], [0]]


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One of our leaves, as one tensor there, or one for each layer or each layer's expert.

    Attributes:
      name: Its path here.
      keys: The tensors' names there.
      sizes: Our shape of one tensor.
      groups: Which of those dimensions make up each of theirs.
    """

    name: str
    keys: list[str]
    sizes: tuple[int, ...]
    groups: list[list[int]]

    @property
    def their_shape(self) -> list[int]:
        return [math.prod(self.sizes[dim] for dim in group) for group in self.groups]

    @property
    def order(self) -> list[int]:
        """Our dimensions, in their order."""
        return [dim for group in self.groups for dim in group]


def parameter(name: str, shape: tuple[int, ...]) -> Parameter:
    key, groups = _TENSORS[name]
    if not name.startswith("layers/"):
        return Parameter(name, [key], shape, groups)
    stack = shape[: 1 + ("{}" in key)]
    keys = [f"model.layers.{{}}.{key}".format(*index) for index in itertools.product(*map(range, stack))]
    return Parameter(name, keys, shape[len(stack) :], groups)


def renamed(key: str, renames: Mapping[str, str]) -> str:
    """Returns a tensor's name with some of its parts replaced."""
    for old, new in renames.items():
        key = key.replace(old, new)
    return key


def parameters(shapes: Any) -> list[Parameter]:
    return [parameter(leaf_name(path), leaf.shape) for path, leaf in jax.tree.leaves_with_path(shapes)]
