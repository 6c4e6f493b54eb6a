"""Reads an EAGLE-3 head's config.json, as SafeAILab's code, SpecForge and `speculators` write it."""

from dataclasses import dataclass, replace

from batonserve.errors import BatonError
from batonserve.models.config import ModelConfig
from batonserve.models.config_json import Json, count, refuse
from batonserve.models.layers.attention import Attention
from batonserve.models.layers.layer import Layer
from batonserve.models.layers.linear import Linear
from batonserve.models.loading.config_reader import parse_config
from batonserve.models.shard import Shard
from batonserve.models.traits import Heads

_USUAL_DRAFT_VOCABULARY = 32000


@dataclass(frozen=True)
class TwoInputAttention(Attention):
    """Its Q, K and V come from an embedding and a hidden state, side by side."""

    def linears(self, hidden: int, shard: Shard) -> tuple[Linear, Linear]:
        qkv, output = super().linears(hidden, shard)
        return replace(qkv, inputs=2 * hidden), output


@dataclass(frozen=True, kw_only=True)
class Eagle3Config:
    body: ModelConfig
    """The head as a Llama or a Qwen3 of one layer."""
    layer: Layer
    taps: tuple[int, ...]
    """The model's layers whose inputs `fc` joins. Without any, the head reads the model's last hidden states."""
    draft_vocab_size: int
    norm_before_residual: bool
    """The layer's residual starts from the normalised state."""
    norm_before_fc: bool
    """`fc`'s whole input is normalised."""
    fc_norm: bool
    """Each of its parts is."""
    norm_output: bool
    """The next draft's state is taken after the final norm."""

    @property
    def cached_heads(self) -> Heads:
        assert isinstance(self.layer.mixer, Attention)
        return self.layer.mixer.cached_heads


def read_eagle3(raw: Json, target: ModelConfig) -> Eagle3Config:
    try:
        return _read(raw, target)
    except KeyError as error:
        raise BatonError(f"The EAGLE-3 head's config.json lacks {error}.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise BatonError(f"The EAGLE-3 head's config.json has a value of the wrong kind: {error}") from None
    except BatonError as error:
        raise BatonError(f"The EAGLE-3 head cannot be used. {error}") from None


def usual_eagle3(target: ModelConfig) -> Json:
    """The config of a head with the shape that published ones have, for dummy weights."""
    return {
        "num_hidden_layers": 1,
        "hidden_size": target.hidden,
        "intermediate_size": target.intermediate,
        "num_attention_heads": target.heads,
        "num_key_value_heads": target.kv_heads,
        "head_dim": target.head_size,
        "vocab_size": target.vocabulary,
        "draft_vocab_size": min(_USUAL_DRAFT_VOCABULARY, target.vocabulary),
    }


def _read(raw: Json, target: ModelConfig) -> Eagle3Config:
    raw = _flatten(raw)
    refuse(raw, "quantization_config", "parallel_drafting")
    if count(raw, "num_hidden_layers") != 1:
        raise BatonError(f"It has {raw['num_hidden_layers']} layers (num_hidden_layers), and one is supported.")
    is_qwen3 = any("Eagle3Qwen3" in name for name in raw.get("architectures") or ())
    family = {"architectures": ["Qwen3ForCausalLM" if is_qwen3 else "LlamaForCausalLM"], "tie_word_embeddings": False}
    body = parse_config({"max_position_embeddings": target.max_length} | raw | family, {})
    body = replace(body, tensor_names={"midlayer.": "layers.0."})
    config = Eagle3Config(
        body=body,
        layer=_layer(body, target),
        taps=_taps(raw, target),
        draft_vocab_size=count(raw, "draft_vocab_size", body.vocabulary),
        norm_before_residual=bool(raw.get("norm_before_residual")),
        norm_before_fc=bool(raw.get("norm_before_fc")),
        fc_norm=bool(raw.get("fc_norm")),
        norm_output=bool(raw.get("norm_output")),
    )
    if config.draft_vocab_size > body.vocabulary:
        raise BatonError(f"Its draft_vocab_size is more than its vocab_size of {body.vocabulary}.")
    trained_on = count(raw, "target_hidden_size", body.hidden) if config.taps else body.hidden
    if (trained_on, body.vocabulary) != (target.hidden, target.vocabulary):
        raise BatonError(
            f"It is for a model with a hidden size of {trained_on} and {body.vocabulary} tokens, "
            f"and this one has {target.hidden} and {target.vocabulary}."
        )
    return config


def _flatten(raw: Json) -> Json:
    """`speculators` keeps the layer's keys in an object of their own, and the other layout some of the head's."""
    if "speculators_model_type" not in raw:
        return raw | (raw.get("eagle_config") or {})
    if raw["speculators_model_type"] != "eagle3":
        raise BatonError(f"Its speculators_model_type is {raw['speculators_model_type']!r}.")
    layer = raw["transformer_layer_config"]
    kind = layer.get("model_type", "llama")
    if kind not in ("llama", "qwen3"):
        raise BatonError(f"Its layer's model_type is {kind!r}, and 'llama' and 'qwen3' are supported.")
    return {"norm_before_residual": True} | raw | layer | {"architectures": [f"Eagle3{kind.title()}ForCausalLM"]}


def _layer(body: ModelConfig, target: ModelConfig) -> Layer:
    """Its KV lies in the model's blocks, so its KV heads must be as many and no larger, or parts of the model's."""
    (layer,) = body.stack
    (attention,) = body.parts(Attention)
    if target.latent:
        raise BatonError("The model has latent attention, and its cache has no room for the head's K and V.")
    parts, rest = divmod(body.kv_heads, target.kv_heads)
    if rest or parts * body.head_size > target.head_size or target.head_size % parts:
        raise BatonError(
            f"Its {body.kv_heads} KV heads of size {body.head_size} do not fit "
            f"the model's cache, which has {target.kv_heads} of size {target.head_size}."
        )
    size = target.head_size // parts
    padded_size = size if body.head_size < size else 0
    mixer = replace(TwoInputAttention(**vars(attention)), padded_size=padded_size)
    return replace(layer, before_mixer=None, mixer=mixer)


def _taps(raw: Json, target: ModelConfig) -> tuple[int, ...]:
    if not raw.get("use_aux_hidden_state", True):
        return ()
    layers = target.layers
    taps = tuple(raw.get("eagle_aux_hidden_state_layer_ids") or (2, layers // 2, layers - 3))
    if not all(isinstance(tap, int) and 0 <= tap < layers for tap in taps):
        raise BatonError(
            f"It reads the layers {list(taps)} (eagle_aux_hidden_state_layer_ids), and the model has {layers}."
        )
    return taps
