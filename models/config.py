"""Reads a checkpoint's config.json into the numbers that the decoder needs."""

import json
import math
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from batonserve.errors import BatonError
from batonserve.models.architectures import Json, count, find_architecture
from batonserve.models.cache_spec import CacheSpec
from batonserve.models.paddleformers_files import complete_config
from batonserve.models.quantized.formats import Stored, read_stored
from batonserve.models.rope import Rope, read_rope
from batonserve.models.traits import Experts, Scales
from batonserve.models.vision.interface import Vision

_DEFAULTS: Json = {"rope_theta": 1e4, "rms_norm_eps": 1e-6, "hidden_act": "silu"}
_OUTER_KEYS = ("tie_word_embeddings", "quantization_config")
"""Those that a model which sees keeps outside its `text_config`."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Fields that are not compared have no bearing on the logits, and stay out of the model's fingerprint."""

    architecture: str = field(compare=False)
    writer: str | None = field(compare=False)
    """The library that saved the config, if it says."""
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    intermediate: int
    vocabulary: int
    max_length: int
    epsilon: float
    rope: Rope
    tied: bool
    """What the config says. A checkpoint with an `lm_head` that differs from its embedding is not tied even so."""
    stored_dtype: str | None = field(compare=False)
    eos_tokens: tuple[int, ...] = field(compare=False)
    generation: Json = field(compare=False)
    """What generation_config.json holds."""
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    interleaved_rope: bool = False
    rope_axes: tuple[int, ...] = ()
    """For a RoPE over time (0), height (1) and width (2): the axis of each pair in a head."""
    windows: tuple[int, ...] = ()
    """The keys that each layer sees, or 0 for all."""
    attention_cap: float = 0.0
    logits_cap: float = 0.0
    """The limits of soft-capping, or 0 for none."""
    gelu: bool = False
    """Its MLPs have GELU's tanh form in the place of SiLU."""
    centred: bool = False
    """Its norms are LayerNorms without a bias."""
    offset_gains: bool = False
    """The gains of all its norms are stored less 1."""
    sandwiched: bool = False
    """What attention and the MLP give is normalised too."""
    parallel: bool = False
    """The MLP has the input that attention has."""
    experts: Experts | None = None
    image_experts: Experts | None = None
    """Those that an image's tokens use instead."""
    vision: Vision | None = None
    scales: Scales = field(default_factory=Scales)
    quantized: Stored | None = None
    predicts: bool = field(default=False, compare=False)
    """Whether it comes with ERNIE's head for the token after next."""

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """Of each layer."""
        return [CacheSpec.for_window(window) for window in self.windows or (0,) * self.layers]

    @property
    def products(self) -> dict[str, tuple[int, int]]:
        """The (outputs, inputs) of each kind of matrix, but for the experts'."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "qkv": (queries + 2 * keys, self.hidden),
            "output": (self.hidden, queries),
            "gate_up": (2 * self.intermediate, self.hidden),
            "down": (self.hidden, self.intermediate),
            "logits": (self.vocabulary, self.hidden),
        }


def read_json(path: Path) -> Json:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise BatonError(f"Cannot read {path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise BatonError(f"Cannot read {path}: it is not valid JSON. {error}") from None
    if not isinstance(document, dict):
        raise BatonError(f"{path} must hold a JSON object.")
    return document


def read_config(folder: Path) -> ModelConfig:
    generation = folder / "generation_config.json"
    raw = complete_config(read_json(folder / "config.json"), folder)
    if not raw.get("quantization_config"):
        raw["quantization_config"] = _quantization_beside(folder)
    return parse_config(raw, read_json(generation) if generation.exists() else {}, folder)


def _quantization_beside(folder: Path) -> Json | None:
    """AutoGPTQ and the first releases of AutoAWQ keep it in a file of their own."""
    if (folder / "quantize_config.json").exists():
        return {"quant_method": "gptq"} | read_json(folder / "quantize_config.json")
    awq = read_json(folder / "quant_config.json") if (folder / "quant_config.json").exists() else {}
    if "w_bit" in awq:
        return awq | {"quant_method": "awq", "bits": awq["w_bit"], "group_size": awq.get("q_group_size")}
    return None


def parse_config(raw: Json, generation: Json, folder: Path | None = None) -> ModelConfig:
    try:
        config = _parse(raw, generation)
        if "vision_config" not in raw:
            return config
        from batonserve.models.vision.families import read_vision

        return replace(config, vision=read_vision(raw, folder))
    except KeyError as error:
        raise BatonError(f"The model's config.json lacks {error}.") from None
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise BatonError(f"The model's config.json has a value of the wrong kind: {error}") from None


def _parse(raw: Json, generation: Json) -> ModelConfig:
    name = (raw.get("architectures") or [None])[0]
    architecture = find_architecture(name)
    given = (raw.get("text_config") or {}) | {key: raw[key] for key in _OUTER_KEYS if key in raw}
    raw = _DEFAULTS | architecture.defaults | raw | given
    hidden, heads = count(raw, "hidden_size"), count(raw, "num_attention_heads")
    kv_heads, head_size = count(raw, "num_key_value_heads", heads), count(raw, "head_dim", hidden // heads)
    if heads % kv_heads or head_size % 2:
        raise BatonError(f"{heads} heads of size {head_size} cannot be rotated and grouped over {kv_heads} KV heads.")
    layers = count(raw, "num_hidden_layers")
    positions = count(raw, "max_position_embeddings")
    rope = read_rope(raw)
    features = architecture.features(raw)
    if unknown := features.keys() - {part.name for part in fields(ModelConfig)}:
        raise BatonError(f"The architecture {name} gives the feature {min(unknown)!r}, which ModelConfig lacks.")
    if raw["hidden_act"] not in ("silu", "swish") and not features.get("gelu"):
        raise BatonError(f"The activation {raw['hidden_act']!r} is not supported in {name}.")
    ends = [source.get("eos_token_id") for source in (raw, generation)]
    config = ModelConfig(
        architecture=name,
        writer=next((library for library in ("paddleformers", "transformers") if f"{library}_version" in raw), None),
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        intermediate=count(raw, "intermediate_size"),
        vocabulary=count(raw, "vocab_size"),
        max_length=rope.context_length(positions),
        epsilon=float(raw["rms_norm_eps"]),
        rope=rope,
        tied=bool(raw.get("tie_word_embeddings")),
        stored_dtype=raw.get("dtype") or raw.get("torch_dtype"),
        eos_tokens=tuple(sorted({int(t) for end in ends for t in ([end] if isinstance(end, int) else end or ())})),
        generation=generation,
        quantized=read_stored(raw.get("quantization_config")),
        predicts=name.startswith("Ernie") and "VL" not in name and bool(raw.get("num_nextn_predict_layers")),
    )
    config = replace(config, **features)
    _check_features(config)
    return config


def _check_features(config: ModelConfig) -> None:
    """Another package's architecture may combine features in a way that the kernels would run as something else."""
    experts = config.experts
    unsupported = {
        "qk_norm with centred norms": config.qk_norm and config.centred,
        "experts with gelu": experts and config.gelu,
        "experts with mlp_bias": experts and config.mlp_bias,
        "gated experts with a wide_router": experts and experts.gated and experts.wide_router,
        "image_experts without experts": config.image_experts and not experts,
    }
    for combination, present in unsupported.items():
        if present:
            raise BatonError(f"The architecture {config.architecture} has {combination}, which is not supported.")
    if config.windows and len(config.windows) != config.layers:
        raise BatonError(f"{config.architecture} gives {len(config.windows)} windows for {config.layers} layers.")
    if not 0 <= config.epsilon < math.inf:
        raise BatonError(f"In the model's config.json, the norms' epsilon cannot be {config.epsilon}.")
