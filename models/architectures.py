"""The two ways to describe a model: a `Family` builds its layers, and an `Architecture` departs from Llama's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace

from batonserve.errors import BatonError
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import Json
from batonserve.models.heads.mtp_config import MTPConfig
from batonserve.models.layers.attention import Attention
from batonserve.models.layers.interface import FeedForward
from batonserve.models.layers.layer import Layer, ParallelLayer
from batonserve.models.layers.mlp import Activation, GatedMLP
from batonserve.models.layers.moe import ExpertsByModality, MixtureOfExperts
from batonserve.models.layers.norm import LayerNorm, RMSNorm
from batonserve.models.layers.qk_norm import HeadNorm
from batonserve.models.rope import Rope, read_rope
from batonserve.models.traits import Experts, Scales


@dataclass(frozen=True)
class Family:
    describe: Callable[[Json, BaseConfig], ModelConfig]
    """From config.json, and what has been read of it under the usual keys."""
    defaults: Json = field(default_factory=dict)
    """What transformers assumes of this family where the file is silent."""
    names: dict[str, str] = field(default_factory=dict)
    """Parts of its tensors' names, and what Llama calls them."""
    usual_keys: Callable[[Json], Json] | None = None
    """For a config.json that has its sizes under other keys than Llama's: gives them under those."""


@dataclass(frozen=True)
class Architecture:
    """A Llama-like family. Its `defaults` and `names` are as in `Family`."""

    features: Callable[[Json], Json]
    """From config.json, the fields of `Features` and of `BaseConfig` that differ from what Llama's keys would give."""
    defaults: Json = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)

    def describe(self, raw: Json, base: BaseConfig) -> ModelConfig:
        name = base.architecture
        rope = read_rope(raw)
        given: Json = {"rope": rope, "max_length": rope.context_length(base.max_length)}
        given |= self.features(raw)
        of_base = {part.name: given.pop(part.name) for part in fields(BaseConfig) if part.name in given}
        if unknown := given.keys() - {part.name for part in fields(Features)}:
            raise BatonError(f"The architecture {name} gives the feature {min(unknown)!r}, which is not known.")
        features = Features(**given)
        if raw["hidden_act"] not in ("silu", "swish") and not features.gelu:
            raise BatonError(f"The activation {raw['hidden_act']!r} is not supported in {name}.")
        return features.describe(replace(base, **of_base))


@dataclass(frozen=True, kw_only=True)
class Features:
    """The ways in which an `Architecture` can depart from Llama. They choose its layers, and nothing else sees them."""

    rope: Rope
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    interleaved_rope: bool = False
    rope_axes: Sequence[int] = ()
    windows: Sequence[int] = ()
    """The keys that each layer sees, or 0 for all."""
    attention_cap: float = 0.0
    logits_cap: float = 0.0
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
    scales: Scales = field(default_factory=Scales)
    mtp: Callable[[Layer], MTPConfig] | None = None
    """From a layer without experts, its head for multi-token prediction."""

    def describe(self, base: BaseConfig) -> ModelConfig:
        self._check(base)
        return ModelConfig.of(
            base,
            [self._layer(base, index) for index in range(base.layers)],
            self._norm(base, "norm"),
            embedding_scale=self.scales.embedding,
            update_scale=self.scales.update,
            logits_scale=self.scales.logits,
            logits_cap=self.logits_cap,
            mtp=self.mtp(replace(self, experts=None)._layer(base, 0)) if self.mtp else None,
        )

    def _layer(self, base: BaseConfig, index: int) -> Layer:
        kind = ParallelLayer if self.parallel else Layer
        second_norm = "pre_feedforward_layernorm" if self.sandwiched else "post_attention_layernorm"
        return kind(
            before_mixer=self._norm(base, "input_layernorm"),
            mixer=self._attention(base, index),
            after_mixer=self._norm(base, "post_attention_layernorm") if self.sandwiched else None,
            before_feed_forward=None if self.parallel else self._norm(base, second_norm),
            feed_forward=self._feed_forward(base, index),
            after_feed_forward=self._norm(base, "post_feedforward_layernorm") if self.sandwiched else None,
        )

    def _norm(self, base: BaseConfig, name: str) -> RMSNorm:
        kind = LayerNorm if self.centred else RMSNorm
        return kind(name, base.epsilon, self.offset_gains)

    def _attention(self, base: BaseConfig, index: int) -> Attention:
        return Attention(
            base.attention_heads,
            self.rope,
            interleaved_rope=self.interleaved_rope,
            rope_axes=tuple(self.rope_axes or ()),
            qk_norm=HeadNorm(base.epsilon, self.offset_gains) if self.qk_norm else None,
            window=self.windows[index] if self.windows else 0,
            score_scale=self.scales.attention,
            score_cap=self.attention_cap,
            qkv_bias=self.qkv_bias,
            output_bias=self.output_bias,
        )

    def _feed_forward(self, base: BaseConfig, index: int) -> FeedForward:
        if not (self.experts and index in self.experts.layers):
            return GatedMLP(base.intermediate, Activation.GELU_TANH if self.gelu else Activation.SILU, self.mlp_bias)
        if self.image_experts:
            return ExpertsByModality(self.experts, self.image_experts)
        return MixtureOfExperts(self.experts)

    def _check(self, base: BaseConfig) -> None:
        """Another package may combine features for which there is no layer."""
        unsupported = {
            "qk_norm with centred norms": self.qk_norm and self.centred,
            "experts with gelu": self.experts and self.gelu,
            "experts with mlp_bias": self.experts and self.mlp_bias,
            "image_experts without experts": self.image_experts and not self.experts,
        }
        for combination, present in unsupported.items():
            if present:
                raise BatonError(f"The architecture {base.architecture} has {combination}, which is not supported.")
        if self.windows and len(self.windows) != base.layers:
            raise BatonError(f"{base.architecture} gives {len(self.windows)} windows for {base.layers} layers.")
