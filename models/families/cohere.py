"""Command R and Aya: one LayerNorm in each layer, with attention and the MLP side by side after it."""

from batonserve.errors import BatonError
from batonserve.models.architectures import Architecture
from batonserve.models.config_json import Json, positive
from batonserve.models.families.llama import biases
from batonserve.models.traits import Scales


def _features(raw: Json) -> Json:
    if raw.get("use_qk_norm"):
        raise BatonError("Cohere's use_qk_norm, which Command R+ has, is not supported.")
    return biases(raw) | {
        "parallel": True,
        "centred": True,
        "interleaved_rope": True,
        "epsilon": float(raw["layer_norm_eps"]),
        "scales": Scales(logits=positive(raw, "logit_scale")),
    }


COHERE = Architecture(
    _features, defaults={"tie_word_embeddings": True, "rope_theta": 5e5, "layer_norm_eps": 1e-5, "logit_scale": 0.0625}
)
