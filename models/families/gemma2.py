"""Gemma 2: norms on both sides of attention and the MLP, a window in every other layer, and soft-capping."""

from batonserve.errors import BatonError
from batonserve.models.architectures import Architecture
from batonserve.models.config_json import Json, positive, windows
from batonserve.models.families.llama import biases
from batonserve.models.traits import Scales


def _features(raw: Json) -> Json:
    if raw.get("hidden_activation") not in (None, "gelu_pytorch_tanh"):
        raise BatonError(f"The activation {raw['hidden_activation']!r} is not supported in Gemma 2.")
    score_scale = (raw["head_dim"] / positive(raw, "query_pre_attn_scalar")) ** 0.5
    return biases(raw) | {
        "sandwiched": True,
        "offset_gains": True,
        "gelu": True,
        "windows": windows(raw, lambda index: index % 2 == 0),
        "scales": Scales(embedding=raw["hidden_size"] ** 0.5, attention=score_scale),
        "attention_cap": positive(raw, "attn_logit_softcapping") if raw["attn_logit_softcapping"] else 0.0,
        "logits_cap": positive(raw, "final_logit_softcapping") if raw["final_logit_softcapping"] else 0.0,
    }


GEMMA2 = Architecture(
    _features,
    defaults={
        "tie_word_embeddings": True,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
)
