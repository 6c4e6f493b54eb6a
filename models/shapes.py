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
    "ernie-4.5-0.3b": _shape("Ernie4_5ForCausalLM", (18, 1024, 16, 2, 3072, 103424), 131072, 5e5),
    "toy": _shape("Qwen3ForCausalLM", (2, 128, 2, 1, 256, 1024), 4096, 1e6),  # for trying a cluster, not a model
}
