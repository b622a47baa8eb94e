"""A config.json as `model.*` keys, and back. Defaults and precedence are those of `transformers` 5."""

import math
import re
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.lm.huggingface.families import FAMILIES, SWITCHES, Family
from workbench.lm.huggingface.finding import read_description
from workbench.lm.model.config import ModelConfig, RopeScaling

_NAMES = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_width": "intermediate_size",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
_VARIANTS = (*SWITCHES, "sliding_window", "sliding_layers")
_EXPERT_KEYS = ("experts", "top_k", "expert_width", "normalize_top_k")
KEYS = (*_NAMES, *_VARIANTS, *_EXPERT_KEYS, "rope_theta", "rope_scaling")  # what a pretrained model decides
_SYNONYMS = ("num_experts", "num_local_experts")
_IMPLEMENTED: dict[str, tuple] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "is_causal": (True,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({},),
    "quantization_config": (),
    "auto_map": (),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
    "router_jitter_noise": (0,),
}
_ROPE_KEYS = {  # those that each type needs, and those that it may have
    "linear": (("factor",), ()),
    "dynamic": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), ()),
    "yarn": ((), ("factor", "attention_factor", "beta_fast", "beta_slow")),
    "longrope": (("short_factor", "long_factor"), ("factor", "attention_factor")),
}
_LAYER_TYPES = ("full_attention", "sliding_attention")


def _unimplemented(key: str, value: Any, choices: Any = ()) -> WorkbenchError:
    instead = f" It may be {', '.join(map(repr, choices))}." if choices else ""
    return WorkbenchError(f"The pretrained model has {key}={value!r:.80}, which is not implemented.{instead}")


def _family(theirs: dict[str, Any]) -> Family:
    classes = theirs.get("architectures") or []
    by_class = {family.class_name.lower(): name for name, family in FAMILIES.items()}
    named = [by_class.get(stem, stem) for stem in (re.sub("(forcausallm|model)$", "", c.lower()) for c in classes)]
    family = theirs.get("model_type") or [*named, "llama"][0]
    if family not in FAMILIES:
        raise _unimplemented("model_type", family, FAMILIES)
    if not set(named) <= set(FAMILIES):
        raise _unimplemented("architectures", classes)
    return FAMILIES["layer_types" in theirs and FAMILIES[family].by_layer or family]


def _rope_scaling(theirs: dict[str, Any], rope: dict[str, Any]) -> dict[str, Any] | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if kind not in _ROPE_KEYS:
        raise _unimplemented("rope_type", kind, ("default", *_ROPE_KEYS))
    needed, optional = _ROPE_KEYS[kind]
    longest = theirs["max_position_embeddings"]
    key = "original_max_position_embeddings"
    original = longest if kind == "dynamic" else theirs.get(key, rope.get(key, longest))
    scaling = {"rope_type": kind, key: original, "factor": longest / original}
    scaling |= {name: rope[name] for name in needed}
    scaling |= {name: rope[name] for name in optional if rope.get(name)}
    if kind == "yarn":
        scaling["truncate"] = bool(rope.get("truncate", True))
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            stretch = math.log(max(scaling["factor"], 1)) / 10
            gain = (1 + rope["mscale"] * stretch) / (1 + rope["mscale_all_dim"] * stretch)
            scaling.setdefault("attention_factor", gain)
    return scaling


def _window(family: Family, theirs: dict[str, Any]) -> tuple[int | None, list[int] | None]:
    """Returns the sliding window, and the layers that have it unless all do."""
    if family.window == "no":  # its forward pass ignores a window, but its cache does not
        if theirs.get("sliding_window") is not None:
            raise _unimplemented(f"model_type={family.name!r} and sliding_window", theirs["sliding_window"])
        return None, None
    is_off = family.window_switch and not theirs.get(family.window_switch)
    window = None if is_off else theirs["sliding_window"]
    layers = theirs["num_hidden_layers"]
    types = theirs.get("layer_types") if family.window == "by layer" else None
    if types is None:
        first = theirs["max_window_layers"] if "max_window_layers" in family.defaults else 0
        chosen = [] if window is None else [layer for layer in range(min(layers, 4096)) if layer >= first]
    else:
        if len(types) != layers or not set(types) <= set(_LAYER_TYPES):
            raise WorkbenchError(f"The pretrained model's layer_types must be {layers} of {_LAYER_TYPES}: {types}.")
        chosen = [layer for layer, kind in enumerate(types) if kind == "sliding_attention"]
    if not chosen:
        return None, None
    if window is None:
        raise WorkbenchError("The pretrained model's layer_types has sliding_attention, but no sliding_window is on.")
    return window, None if len(chosen) == layers else chosen


def _to_ours(written: dict[str, Any]) -> dict[str, Any]:
    family = _family(written)
    theirs = dict(family.defaults) | written
    theirs |= {name: written[given] for given in _SYNONYMS if given in written for name in _SYNONYMS}
    rope = dict(theirs.get("rope_scaling") or theirs.get("rope_parameters") or {})
    if set(rope) & set(_LAYER_TYPES):
        raise _unimplemented("rope_parameters", rope)
    for key, choices in _IMPLEMENTED.items():
        if (value := (theirs | rope).get(key)) not in (None, *choices):
            raise _unimplemented(key, value, choices)
    ours = {key: theirs[name] for key, name in _NAMES.items()}
    if ours["head_dim"] is None and ours["width"] % ours["heads"]:
        ours["head_dim"] = ours["width"] // ours["heads"]
    ours["rope_theta"] = rope.get("rope_theta", theirs.get("rope_theta", 10_000))
    ours["rope_scaling"] = _rope_scaling(theirs, rope)
    ours |= family.read_switches(theirs) | family.read_experts(theirs)
    ours["sliding_window"], ours["sliding_layers"] = _window(family, theirs)
    return ours


def read_config(folder: Path) -> dict[str, Any]:
    """Returns the `model.*` keys that a config.json sets. A setting that is not implemented is refused."""
    path = folder / "config.json"
    if not path.exists() and (folder / "adapter_config.json").exists():
        raise WorkbenchError(f"{folder} holds an adapter (adapter_config.json). Merge it into its base model first.")
    try:
        return {f"model.{key}": value for key, value in _to_ours(read_description(path)).items()}
    except KeyError as error:
        raise WorkbenchError(f"{path} lacks {error}.") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise WorkbenchError(f"{path} has a value of the wrong kind: {error}.") from None


def _rope_keys(scaling: RopeScaling) -> dict[str, Any]:
    needed, optional = _ROPE_KEYS[scaling.rope_type]
    names = {"rope_type", *needed, *optional}
    if scaling.rope_type not in ("linear", "dynamic"):
        names.add("original_max_position_embeddings")
    if scaling.rope_type == "yarn":
        names.add("truncate")
    return scaling.model_dump(mode="json", include=names, exclude_none=True)


def _window_keys(family: Family, config: ModelConfig) -> dict[str, Any]:
    window = config.sliding_window if any(config.windowed) else None
    keys: dict[str, Any] = {} if family.window == "no" else {"sliding_window": window}
    if family.window == "by layer":
        keys["layer_types"] = [_LAYER_TYPES[flag] for flag in config.windowed]
    if family.window_switch:
        keys[family.window_switch] = window is not None
    return keys


def _family_keys(config: ModelConfig) -> dict[str, Any]:
    """Returns the first family that can describe the model, with the keys that only it reads."""
    for family in FAMILIES.values():
        if family.can_be(config):
            own = family.write_switches(config) | family.write_experts(config) | _window_keys(family, config)
            return {"model_type": family.name} | own
    features = [f"model.{key}" for key in (*_VARIANTS, "experts") if getattr(config, key)]
    if config.experts and not config.normalize_top_k:
        features.append("model.normalize_top_k=false")
    if config.width % config.heads:
        features.append("heads that do not divide the width")
    raise WorkbenchError(
        f"No Llama, Mistral, Mixtral or Qwen class of transformers has just this combination: {', '.join(features)}. "
        "run.restore() gives the weights."
    )


def _described(config: ModelConfig) -> dict[str, Any]:
    theirs = {name: getattr(config, key) for key, name in _NAMES.items()} | _family_keys(config)
    theirs |= {"head_dim": config.head_width, "num_key_value_heads": config.key_heads}
    theirs |= {"rope_theta": config.rope_theta, "max_position_embeddings": config.context}
    theirs |= {"bos_token_id": None, "eos_token_id": None}  # or generation would stop at Llama's token 2
    if scaling := config.rope_scaling:
        theirs["rope_scaling"] = _rope_keys(scaling)
        if scaling.rope_type == "dynamic":
            theirs["max_position_embeddings"] = scaling.original_max_position_embeddings
    return theirs


def _of_pretrained(config: ModelConfig, description: Path) -> dict[str, Any]:
    """Returns the pretrained model's config.json, with whatever a fork has changed, such as its positions."""
    theirs = read_description(description / "config.json")
    if ModelConfig.model_validate(config.model_dump() | _to_ours(theirs)) == config:
        return theirs
    ours = {key: value for key, value in _described(config).items() if not key.endswith("_token_id")}
    outdated = ("rope_parameters", "rope_scaling", "sliding_window", "layer_types", "original_max_position_embeddings")
    return {key: value for key, value in theirs.items() if key not in outdated} | ours


def exported_config(config: ModelConfig, description: Path | None) -> dict[str, Any]:
    """Returns an export's config.json: the pretrained model's, if the run has its `description`."""
    theirs = _of_pretrained(config, description) if description else _described(config)
    family = theirs.get("model_type") or _family(theirs).name
    theirs.pop("transformers_weights", None)
    return theirs | {
        "model_type": family,
        "architectures": [f"{FAMILIES[family].class_name}ForCausalLM"],
        "tie_word_embeddings": config.tie_embeddings,
        "torch_dtype": "float32",
        "dtype": "float32",
    }
