"""Mistral is Llama with an optional sliding window in every layer. Mixtral has experts in place of its MLPs."""

from batonserve.models.architectures import Architecture
from batonserve.models.config_json import Json, expert_sizes, windows
from batonserve.models.traits import Experts


def _mistral(raw: Json) -> Json:
    return {"windows": windows(raw, lambda _: True)}


def mixtral_experts(raw: Json) -> Experts:
    sizes = expert_sizes(raw, "num_local_experts", "num_experts_per_tok", "intermediate_size")
    return Experts(*sizes, layers=tuple(range(raw["num_hidden_layers"])), floor=0.0)


MISTRAL = Architecture(_mistral, {"sliding_window": 4096})
MIXTRAL = Architecture(
    lambda raw: _mistral(raw) | {"experts": mixtral_experts(raw)},
    defaults={"rope_theta": 1e6, "rms_norm_eps": 1e-5},
    names={".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."},
)
