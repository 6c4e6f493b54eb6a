"""Gemma 3's text model: five layers with a sliding window to each with full attention, and a RoPE for either type."""

from batonserve.models.architectures import Family
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import SLIDING_ATTENTION, Json, count, layer_types, positive, refuse
from batonserve.models.layers.attention import Attention
from batonserve.models.layers.layer import Layer
from batonserve.models.layers.mlp import GatedMLP, read_activation
from batonserve.models.layers.norm import RMSNorm
from batonserve.models.layers.qk_norm import HeadNorm
from batonserve.models.rope import read_ropes_by_type


def _describe(raw: Json, base: BaseConfig) -> ModelConfig:
    """Its `max_position_embeddings` already counts the full layers' linear scaling."""
    refuse(raw, "use_bidirectional_attention", "attn_logit_softcapping")
    if "text_config" in raw:  # transformers applies it to a text model only
        refuse(raw, "final_logit_softcapping")
    ropes = read_ropes_by_type(raw, sliding_theta="rope_local_base_freq")

    def norm(name: str) -> RMSNorm:
        return RMSNorm(name, base.epsilon, offset=True)

    def layer(kind: str) -> Layer:
        return Layer(
            before_mixer=norm("input_layernorm"),
            mixer=Attention(
                base.attention_heads,
                ropes[kind],
                qk_norm=HeadNorm(base.epsilon, offset=True),
                window=count(raw, "sliding_window") if kind == SLIDING_ATTENTION else 0,
                score_scale=(base.head_size / positive(raw, "query_pre_attn_scalar")) ** 0.5,
                qkv_bias=bool(raw.get("attention_bias")),
                output_bias=bool(raw.get("attention_bias")),
            ),
            after_mixer=norm("post_attention_layernorm"),
            before_feed_forward=norm("pre_feedforward_layernorm"),
            feed_forward=GatedMLP(base.intermediate, read_activation(raw, "hidden_activation")),
            after_feed_forward=norm("post_feedforward_layernorm"),
        )

    kinds = layer_types(raw, lambda index: (index + 1) % count(raw, "sliding_window_pattern"))
    return ModelConfig.of(
        base,
        [layer(kind) for kind in kinds],
        norm("norm"),
        embedding_scale=base.hidden**0.5,
        logits_cap=positive(raw, "final_logit_softcapping") if raw.get("final_logit_softcapping") else 0.0,
    )


GEMMA3 = Family(
    _describe,
    defaults={  # the multimodal checkpoints leave most sizes to these
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "tie_word_embeddings": True,
    },
)
