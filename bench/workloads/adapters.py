"""Random LoRA adapters, in PEFT's format, that change every matrix which an adapter may."""

import json
from pathlib import Path

import numpy as np

from batonserve.messages import Adapter
from batonserve.models.adapters import adaptable_shapes
from batonserve.models.config import ModelConfig
from batonserve.models.loading.checkpoint import write_safetensors
from batonserve.models.loading.peft import CONFIG, WEIGHTS, identify


def write_adapter(folder: Path, config: ModelConfig, rank: int, seed: int, strength: float = 0.1) -> Adapter:
    """A product's outputs change by about `strength` times its inputs' size."""
    random, arrays = np.random.default_rng(seed), {}
    for name, (outputs, inputs) in adaptable_shapes(config).items():
        down, up = (random.standard_normal(shape, np.float32) for shape in ((rank, inputs), (outputs, rank)))
        arrays[f"base_model.model.{name}.lora_A.weight"] = down * inputs**-0.5
        arrays[f"base_model.model.{name}.lora_B.weight"] = up * (strength * rank**-0.5)
    folder.mkdir(parents=True, exist_ok=True)
    write_safetensors(folder / WEIGHTS, arrays)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return identify(str(folder), config, rank)
