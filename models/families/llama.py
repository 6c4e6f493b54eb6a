"""Llama, and models that are Llama by another name, such as SmolLM2."""

from batonserve.models.architectures import Architecture
from batonserve.models.config_json import Json


def biases(raw: Json) -> Json:
    biased = bool(raw.get("attention_bias"))
    return {"qkv_bias": biased, "output_bias": biased, "mlp_bias": bool(raw.get("mlp_bias"))}


LLAMA = Architecture(biases)
