"""Writing weights that `transformers` loads."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from workbench.disk import write_json
from workbench.lm.huggingface.families import FAMILIES
from workbench.lm.huggingface.finding import is_local
from workbench.lm.huggingface.tensors import parameters, renamed
from workbench.lm.huggingface.weights import SINGLE
from workbench.lm.model.config import PEFT_NAMES, ModelConfig


def _write(file: Path, shapes: Any, renames: Mapping[str, str], read: Callable[[str], np.ndarray]) -> None:
    """Writes float32 safetensors, holding one parameter, `read(name)`, at a time. The library's writer needs all."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for each in parameters(shapes):
        for key in each.keys:
            start, end = end, end + 4 * math.prod(each.sizes)
            header[renamed(key, renames)] = {
                "dtype": "F32",
                "shape": each.their_shape,
                "data_offsets": [start, end],
            }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for each in parameters(shapes):
            tensors = read(each.name).reshape(-1, *each.sizes)
            stream.writelines(np.ascontiguousarray(tensor.transpose(each.order), "<f4").data for tensor in tensors)
            del tensors


def write_weights(folder: Path, shapes: Any, family: str | None, read: Callable[[str], np.ndarray]) -> None:
    _write(folder / SINGLE, shapes, FAMILIES[family].renames if family else {}, read)


def write_adapter(folder: Path, config: ModelConfig, base: str, shapes: Any, read: Callable[[str], np.ndarray]) -> None:
    """Writes LoRA's factors as PEFT saves them. `base` names the model that they go with."""
    assert config.lora
    _write(folder / "adapter_model.safetensors", shapes, {"model.layers.": "base_model.model.model.layers."}, read)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": config.revision if base == config.pretrained and not is_local(base) else None,
        "r": config.lora.rank,
        "lora_alpha": config.lora.alpha or config.lora.rank,
        "target_modules": [PEFT_NAMES[target] for target in config.lora_targets],
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", settings)
