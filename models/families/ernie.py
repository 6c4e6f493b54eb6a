"""ERNIE-4.5 is Llama with interleaved RoPE. Its mixtures have shared experts, a routing bias and dense first layers."""

from batonserve.errors import BatonError
from batonserve.models.architectures import Architecture
from batonserve.models.config_json import Json, count, expert_sizes
from batonserve.models.heads.mtp_config import MTPConfig
from batonserve.models.layers.layer import Layer
from batonserve.models.traits import Experts

_DEFAULTS: Json = {"tie_word_embeddings": True, "rope_theta": 5e5, "rms_norm_eps": 1e-5}
MOE_DEFAULTS: Json = _DEFAULTS | {
    "moe_layer_start_index": 1,
    "moe_layer_end_index": -1,
    "moe_num_shared_experts": 2,
    "moe_norm_min": 1e-12,
    "moe_use_aux_free": True,
}


def _dense(raw: Json) -> Json:
    def mtp(layer: Layer) -> MTPConfig:
        return MTPConfig(
            layer=layer,
            block="model.mtp_block.0",
            embedding_norm="model.mtp_emb_norm.0",
            state_norm="model.mtp_hidden_norm.0",
            projection="model.mtp_linear_proj.0",
            final_norm="model.norm",
            projection_bias=bool(raw.get("use_bias")),
        )

    biases = dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias"), bool(raw.get("use_bias")))
    return biases | {"interleaved_rope": True, "mtp": mtp if raw.get("num_nextn_predict_layers") else None}


def ernie_experts(raw: Json) -> Experts:
    if raw.get("use_bias") or raw.get("scoring_func", "softmax") != "softmax" or raw.get("moe_group_experts"):
        raise BatonError("ERNIE's experts are not supported with use_bias, moe_group_experts or another scoring_func.")
    depth = raw["num_hidden_layers"]
    step = count(raw, "moe_layer_interval", 1)
    last = raw["moe_layer_end_index"]
    sparse = range(raw["moe_layer_start_index"], depth if last == -1 else last + 1)
    return Experts(
        *expert_sizes(raw, "moe_num_experts", "moe_k", "moe_intermediate_size"),
        layers=tuple(index for index in range(step - 1, depth, step) if index in sparse),
        floor=float(raw["moe_norm_min"]),
        shared=count(raw, "moe_num_shared_experts") if raw["moe_num_shared_experts"] else 0,
        biased=bool(raw["moe_use_aux_free"]),
        wide_router=True,
    )


ERNIE = Architecture(_dense, _DEFAULTS | {"head_dim": 128})
ERNIE_MOE = Architecture(lambda raw: _dense(raw) | {"experts": ernie_experts(raw)}, MOE_DEFAULTS)
