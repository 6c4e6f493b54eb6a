"""Turns a GGUF model's keys and tensor names into transformers' config and names."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from batonserve.errors import BatonError
from batonserve.models.loading.gguf.header import Header

Json = dict[str, Any]
ROPE_FACTORS = "rope_freqs.weight"
_LLAMA3_LENGTH = 8192

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_ATTENTION = {f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"} | {"attn_output": "self_attn.o_proj"}
_HEAD_NORMS = {f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"}
_MLP = {f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")}
_BLOCK = _ATTENTION | _MLP | {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_ROUTED = {f"ffn_{x}_exps": f"mlp.experts.{{}}.{x}_proj" for x in ("gate", "up", "down")} | {"ffn_gate_inp": "mlp.gate"}
_SHARED = {f"ffn_{x}_shexp": f"mlp.shared_experts.{x}_proj" for x in ("gate", "up", "down")}
_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


class _Model:
    def __init__(self, header: Header) -> None:
        self.tensors, self._keys, self.name = header.tensors, header.keys, header.keys.get("general.architecture")

    def get(self, key: str, default: Any = None) -> Any:
        return self._keys.get(f"{self.name}.{key}", default)

    def __getitem__(self, key: str) -> Any:
        return self._keys[f"{self.name}.{key}"]

    def outputs(self, module: str) -> int:
        """Of the first layer that has such a matrix, or 0. Older files lack the keys for experts' sizes."""
        return next((entry.shape[-2] for name, entry in self.tensors.items() if f".{module}.weight" in name), 0)


def _llama(model: _Model) -> Json:
    window = {"sliding_window": model.get("attention.sliding_window") or None}
    if model.get("expert_count"):
        return {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"} | _experts(model) | window
    return {"architectures": ["MistralForCausalLM"], "model_type": "mistral"} | window if any(window.values()) else {}


def _experts(model: _Model, key: str = "num_local_experts") -> Json:
    return {key: model["expert_count"], "num_experts_per_tok": model["expert_used_count"]}


def _qwen_moe(model: _Model) -> Json:
    dense = [index for index in range(model["block_count"]) if f"blk.{index}.ffn_up.weight" in model.tensors]
    sizes = {"moe_intermediate_size": model.outputs("ffn_up_exps"), "mlp_only_layers": dense}
    if model.name == "qwen2moe":
        sizes["shared_expert_intermediate_size"] = model.outputs("ffn_up_shexp")
    return _experts(model, "num_experts") | sizes | {"norm_topk_prob": model.name == "qwen3moe"}


def _gemma2(model: _Model) -> Json:
    """The file does not say how scores are scaled. llama.cpp knows the 27B, which differs, by its 46 layers."""
    width = model["embedding_length"] // model["attention.head_count"]
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": width if model["block_count"] == 46 else model.get("attention.key_length", width),
        "sliding_window": model.get("attention.sliding_window", 4096),
        "attn_logit_softcapping": model.get("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": model.get("final_logit_softcapping", 30.0),
    }


def _cohere(model: _Model) -> Json:
    normed = "blk.0.attn_q_norm.weight" in model.tensors
    epsilon = model["attention.layer_norm_epsilon"]
    return {"logit_scale": model.get("logit_scale") or 1.0, "layer_norm_eps": epsilon, "use_qk_norm": normed}


def _granite_moe(model: _Model) -> Json:
    keys = {"embedding_multiplier": "embedding_scale", "residual_multiplier": "residual_scale"}
    keys |= {"attention_multiplier": "attention.scale", "logits_scaling": "logit_scale"}
    return _experts(model) | {ours: model[theirs] for ours, theirs in keys.items()}


def _ernie(model: _Model) -> Json:
    return {"use_bias": "blk.0.attn_q.bias" in model.tensors}


def _ernie_moe(model: _Model) -> Json:
    size = model["expert_feed_forward_length"]
    return _ernie(model) | {
        "moe_num_experts": model["expert_count"],
        "moe_k": model["expert_used_count"],
        "moe_intermediate_size": size,
        "moe_num_shared_experts": model.outputs("ffn_up_shexp") // size,
        "moe_layer_interval": model["interleave_moe_layer_step"],
        "moe_layer_start_index": model.get("leading_dense_block_count", 0),
        "moe_use_aux_free": any("exp_probs_b" in name for name in model.tensors),
    }


@dataclass(frozen=True)
class Family:
    name: str
    model_type: str
    modules: dict[str, str]
    """Our name for each that a layer may have. A stack of experts has a place for their number."""
    features: Callable[[_Model], Json] = lambda _: {}
    paired: bool = False
    """llama.cpp's converter puts the two rows of Q and K that rotate together side by side."""
    gains_plus_one: bool = False


_QWEN2_MOE = _BLOCK | _ROUTED | _SHARED | {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"}
_ERNIE_MOE = _BLOCK | _ROUTED | _SHARED | {"exp_probs_b": "mlp.gate.e_score_correction_bias"}
FAMILIES = {
    "llama": Family("Llama", "llama", _BLOCK | _ROUTED, _llama, paired=True),
    "qwen2": Family("Qwen2", "qwen2", _BLOCK),
    "qwen3": Family("Qwen3", "qwen3", _BLOCK | _HEAD_NORMS),
    "qwen2moe": Family("Qwen2Moe", "qwen2_moe", _QWEN2_MOE, _qwen_moe),
    "qwen3moe": Family("Qwen3Moe", "qwen3_moe", _BLOCK | _HEAD_NORMS | _ROUTED, _qwen_moe),
    "gemma2": Family("Gemma2", "gemma2", _BLOCK | _GEMMA_NORMS, _gemma2, gains_plus_one=True),
    "command-r": Family("Cohere", "cohere", _BLOCK | _HEAD_NORMS, _cohere),
    "granitemoe": Family("GraniteMoe", "granitemoe", _BLOCK | _ROUTED, _granite_moe, paired=True),
    "ernie4_5": Family("Ernie4_5", "ernie4_5", _BLOCK, _ernie),
    "ernie4_5-moe": Family("Ernie4_5_Moe", "ernie4_5_moe", _ERNIE_MOE, _ernie_moe),
}


def family_of(header: Header) -> Family:
    if (kind := header.keys.get("general.type", "model")) != "model":
        raise BatonError(f"It is not a model: its general.type is {kind!r}.")
    if (name := header.keys.get("general.architecture")) not in FAMILIES:
        raise BatonError(f"The architecture {name!r} is not supported. Known ones: {', '.join(FAMILIES)}.")
    return FAMILIES[name]


def our_name(name: str, family: Family) -> str:
    """A tensor that we would not use is refused, since the model would run wrongly without it."""
    found = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)(?:\.(\d+))?\.(weight|bias)", name)
    layer, module, expert, kind = found.groups() if found else (None,) * 4
    ours = (family.modules if layer else _OUTER).get(f"{module}_exps" if expert else str(module))
    if ours and ours.endswith("bias"):
        return f"model.layers.{layer}.{ours}"
    if not ours or (kind == "bias" and module not in _ATTENTION | _MLP):
        raise BatonError(f"The tensor {name} has no place in a {family.name} model.")
    ours = ours.format(expert) if expert else ours  # the first Mixtral files have their experts apart
    return f"model.layers.{layer}.{ours}.{kind}" if layer else f"{ours}.{kind}"


def make_config(header: Header, rope_factors: np.ndarray | None) -> Json:
    model, family = _Model(header), family_of(header)
    hidden, heads = model["embedding_length"], model["attention.head_count"]
    size = model.get("attention.key_length") or model.outputs("attn_q") // heads
    if {model.get("attention.value_length", size), model.get("rope.dimension_count", size)} != {size}:
        raise BatonError("Heads whose keys, values and rotated part differ in size are not supported.")
    config = {
        "architectures": [f"{family.name}ForCausalLM"],
        "model_type": family.model_type,
        "transformers_version": "5.0.0",  # whose spelling and orientation these are
        "num_hidden_layers": model["block_count"],
        "hidden_size": hidden,
        "intermediate_size": model["feed_forward_length"],
        "num_attention_heads": heads,
        "num_key_value_heads": model.get("attention.head_count_kv", heads),
        "head_dim": size,
        "vocab_size": model.tensors["token_embd.weight"].shape[0],
        "max_position_embeddings": model["context_length"],
        "rope_parameters": _rope(model, size, rope_factors),
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "attention_bias": "blk.0.attn_q.bias" in model.tensors and not family.name.startswith("Qwen2"),
        "mlp_bias": "blk.0.ffn_up.bias" in model.tensors,
    }
    if family.name != "Cohere":
        config["rms_norm_eps"] = model["attention.layer_norm_rms_epsilon"]
    return config | family.features(model)


def _rope(model: _Model, size: int, factors: np.ndarray | None) -> Json:
    theta, kind = model.get("rope.freq_base", 1e4), model.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise BatonError(f"In a GGUF file, the RoPE scaling {kind!r} is not supported. Known ones: linear, yarn.")
    factor = model.get("rope.scaling.factor") or model.get("rope.scale_linear") or 1
    for key, plain in {"attn_factor": 1, "yarn_ext_factor": 1, "yarn_log_multiplier": 0, "alpha": 0}.items():
        if model.get(f"rope.scaling.{key}", plain) != plain:
            raise BatonError(f"The key {model.name}.rope.scaling.{key} is not supported.")
    rope: Json = {"rope_theta": theta, "rope_type": "default"}
    scaled = kind != "none" and (kind, factor) != ("linear", 1)
    if factors is not None and not np.allclose(factors, 1):
        if scaled:
            raise BatonError(f"{ROPE_FACTORS} together with {kind} scaling is not supported.")
        return rope | _as_llama3(theta ** -(np.arange(0, size, 2) / size), factors.astype(np.float64))
    if scaled:
        rope |= {"rope_type": kind, "factor": factor}
    if scaled and kind == "yarn":
        keys = {"original_max_position_embeddings": "original_context_length", "attention_factor": "yarn_attn_factor"}
        keys |= {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}
        rope |= {ours: value for ours, theirs in keys.items() if (value := model.get(f"rope.scaling.{theirs}"))}
    return rope


def _as_llama3(frequencies: np.ndarray, factors: np.ndarray) -> Json:
    """The file has what each frequency is divided by, and not the rule that gave it, so the rule is fitted.

    The share of the slowing that a frequency gets is a clipped line in its turns, which is the steepest chord.
    """
    if factors.shape == frequencies.shape and factors.min() > 0.999:
        most, turns = float(f"{factors.max():.6g}"), frequencies * _LLAMA3_LENGTH / (2 * np.pi)
        if np.allclose(factors, most):
            return {"rope_type": "linear", "factor": most}
        shares = (1 - 1 / factors) / (1 - 1 / most)
        slopes = np.diff(shares) / np.diff(turns)
        high = turns[at := slopes.argmin()] - shares[at] / slopes[at]
        low, high = (float(f"{edge:.5g}") for edge in (high + 1 / slopes[at], high))
        if low < high and np.allclose(np.clip((high - turns) / (high - low), 0, 1), shares, 0, 1e-4):
            edges = {"low_freq_factor": low, "high_freq_factor": high}
            return {"rope_type": "llama3", "factor": most, "original_max_position_embeddings": _LLAMA3_LENGTH} | edges
    raise BatonError(f"{ROPE_FACTORS} does not follow Llama 3's rule, which is the only one that is supported.")
