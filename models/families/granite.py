"""Granite is Llama with four multipliers. Granite MoE has Mixtral's experts in place of its MLPs."""

from batonserve.models.architectures import Architecture
from batonserve.models.config_json import Json, head_size, positive
from batonserve.models.families.llama import biases
from batonserve.models.families.mistral import mixtral_experts
from batonserve.models.traits import Scales

MULTIPLIERS: Json = {
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "attention_multiplier": 1.0,
    "logits_scaling": 1.0,
}


def read_scales(raw: Json) -> Scales:
    return Scales(
        embedding=positive(raw, "embedding_multiplier"),
        update=positive(raw, "residual_multiplier"),
        attention=positive(raw, "attention_multiplier") * head_size(raw) ** 0.5,
        logits=1 / positive(raw, "logits_scaling"),
    )


def _dense(raw: Json) -> Json:
    return biases(raw) | {"scales": read_scales(raw)}


GRANITE = Architecture(_dense, MULTIPLIERS)
GRANITE_MOE = Architecture(lambda raw: _dense(raw) | {"experts": mixtral_experts(raw)}, MULTIPLIERS)
