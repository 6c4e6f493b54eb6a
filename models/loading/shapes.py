"""The shapes of some public models, for running dummy weights without a download."""

from typing import Any

_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "vocab_size",
)


def _shape(architecture: str, sizes: tuple[int, ...], length: int, theta: float, **more: Any) -> dict[str, Any]:
    common = {"architectures": [architecture], "head_dim": 128, "max_position_embeddings": length, "rope_theta": theta}
    return common | dict(zip(_SIZES, sizes, strict=True)) | more


_LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}

_QWEN3_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_ERNIE_EXPERTS = {"moe_num_experts": 64, "moe_k": 6, "moe_intermediate_size": 1536}
_GPT_OSS = {"head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4}
_V2_LITE = {
    "q_lora_rank": None,
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "first_k_dense_replace": 1,
}
_V3 = {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
_V3_SCALING = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1, "mscale_all_dim": 1}

SHAPES = {
    "qwen3-8b": _shape("Qwen3ForCausalLM", (36, 4096, 32, 8, 12288, 151936), 40960, 1e6),
    "qwen3-0.6b": _shape("Qwen3ForCausalLM", (28, 1024, 16, 8, 3072, 151936), 40960, 1e6, tie_word_embeddings=True),
    "llama-3.1-8b": _shape(
        "LlamaForCausalLM",
        (32, 4096, 32, 8, 14336, 128256),
        131072,
        5e5,
        rope_scaling=_LLAMA3_SCALING,
        rms_norm_eps=1e-5,
    ),
    "qwen2.5-7b": _shape("Qwen2ForCausalLM", (28, 3584, 28, 4, 18944, 152064), 32768, 1e6),
    "ernie-4.5-0.3b": _shape("Ernie4_5ForCausalLM", (18, 1024, 16, 2, 3072, 103424), 131072, 5e5),
    "qwen3-30b-a3b": _shape("Qwen3MoeForCausalLM", (48, 2048, 32, 4, 6144, 151936), 40960, 1e6, **_QWEN3_EXPERTS),
    "ernie-4.5-21b-a3b": _shape(
        "Ernie4_5_MoeForCausalLM", (28, 2560, 20, 4, 12288, 103424), 131072, 5e5, **_ERNIE_EXPERTS
    ),
    "gemma-3-12b": _shape(
        "Gemma3ForCausalLM", (48, 3840, 16, 8, 15360, 262208), 131072, 1e6, head_dim=256, sliding_window=1024
    ),
    "gpt-oss-20b": _shape("GptOssForCausalLM", (24, 2880, 64, 8, 2880, 201088), 131072, 1.5e5, **_GPT_OSS),
    "deepseek-v2-lite": _shape("DeepseekV2ForCausalLM", (27, 2048, 16, 16, 10944, 102400), 40960, 1e4, **_V2_LITE),
    "deepseek-v3": _shape(
        "DeepseekV3ForCausalLM", (61, 7168, 128, 128, 18432, 129280), 163840, 1e4, rope_scaling=_V3_SCALING, **_V3
    ),
    "qwen3.5-9b": _shape("Qwen3_5ForCausalLM", (32, 4096, 16, 4, 12288, 248320), 262144, 1e7, head_dim=256),
    "deepseek-v3.2": _shape(
        "DeepseekV32ForCausalLM", (61, 7168, 128, 128, 18432, 129280), 163840, 1e4, rope_scaling=_V3_SCALING, **_V3
    ),
    "toy": _shape("Qwen3ForCausalLM", (2, 128, 2, 1, 256, 1024), 4096, 1e6),  # for trying a cluster, not a model
}
