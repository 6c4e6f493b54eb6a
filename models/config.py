"""All that is known of a model without its weights or a device: its sizes, and a description of each layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from batonserve.errors import BatonError
from batonserve.models.cache_spec import CacheSpec
from batonserve.models.config_json import Json
from batonserve.models.heads.mtp_config import MTPConfig
from batonserve.models.layers.attention import Attention
from batonserve.models.layers.interface import Part
from batonserve.models.layers.latent_attention import LatentAttention
from batonserve.models.layers.layer import Layer
from batonserve.models.layers.mlp import PlainMLP
from batonserve.models.layers.moe import ExpertsWithSharedMLP, MixtureOfExperts
from batonserve.models.layers.norm import RMSNorm
from batonserve.models.layers.recurrent import Recurrent
from batonserve.models.loading.mapped import Arrays
from batonserve.models.loading.quantized.formats import Stored
from batonserve.models.pooling import Pooling, Reranker
from batonserve.models.row_metadata import RowInput
from batonserve.models.shard import Shard
from batonserve.models.traits import Experts, Heads
from batonserve.models.vision.interface import Vision

Found = TypeVar("Found", bound=Part)


@dataclass(frozen=True, kw_only=True)
class BaseConfig:
    """What every family's config.json says under the same keys.

    Fields that are not compared have no bearing on the logits, and stay out of the model's fingerprint.
    """

    architecture: str = field(compare=False)
    writer: str | None = field(compare=False)
    """The library that saved the config, if it says."""
    tensor_names: dict[str, str] = field(compare=False)
    """Parts of its tensors' names, and what Llama calls them."""
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    intermediate: int
    vocabulary: int
    max_length: int
    epsilon: float
    tied: bool
    """What the config says. A checkpoint with an `lm_head` that differs from its embedding is not tied even so."""
    stored_dtype: str | None = field(compare=False)
    eos_tokens: tuple[int, ...] = field(compare=False)
    generation: Json = field(compare=False)
    """What generation_config.json holds."""
    vision: Vision | None = None
    quantized: Stored | None = None
    unstack: "Callable[[Arrays, ModelConfig], Arrays] | None" = field(default=None, compare=False)
    """For a family that stacks its experts in a way of its own: gives each expert's tensors, under the usual names."""

    @property
    def attention_heads(self) -> Heads:
        return Heads(self.heads, self.kv_heads, self.head_size)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(BaseConfig):
    stack: tuple[Layer, ...]
    """Its layers, in order."""
    final_norm: RMSNorm
    embedding_scale: float = 1.0
    update_scale: float = 1.0
    """Of what each mixer and feed-forward part adds to the residual."""
    logits_scale: float = 1.0
    logits_cap: float = 0.0
    """The limit of soft-capping, or 0 for none."""
    mtp: MTPConfig | None = field(default=None, compare=False)
    """Its head for multi-token prediction, if it comes with one."""
    pooling: Pooling | None = None
    """With it, the model gives embeddings or scores, and generates nothing."""

    @classmethod
    def of(cls, base: BaseConfig, stack: Sequence[Layer], final_norm: RMSNorm, **others: Any) -> "ModelConfig":
        """`others` are further fields, or ones that replace the base's."""
        given = {part.name: getattr(base, part.name) for part in fields(BaseConfig)}
        return cls(**given | others, stack=tuple(stack), final_norm=final_norm)

    def __post_init__(self) -> None:
        name = self.architecture
        if len(self.stack) != self.layers:
            raise BatonError(f"The architecture {name} describes {len(self.stack)} layers of {self.layers}.")
        self._check_heads()
        if any(mixture.experts != self.experts for mixture in self.parts(MixtureOfExperts)):
            raise BatonError(f"The architecture {name} has layers with different experts. One shape is run.")
        if self.embedding_scale != 1 and not all(layer.normalises_inputs for layer in self.stack):
            raise BatonError(f"The architecture {name} has an embedding_scale, which needs a norm before every part.")

    def _check_heads(self) -> None:
        """Every layer's blocks have one size. Only a plain attention may have fewer and larger heads in them."""
        usual = self.attention_heads
        attentions = self.parts(Attention)
        latents = self.parts(LatentAttention)
        fit = all(each.cached_heads == usual and each.kv_lora_rank == latents[0].kv_lora_rank for each in latents)
        for attention in attentions:
            heads = attention.cached_heads
            plain = not (attention.window or attention.score_cap or attention.sinks)
            larger = (
                heads.query == usual.query and heads.kv * heads.size == usual.kv * usual.size and heads.kv < usual.kv
            )
            fit &= (heads == usual or (plain and larger)) and heads.query % heads.kv == 0
        if not fit or (attentions and latents):
            raise BatonError(
                f"The architecture {self.architecture} has layers with other heads than the model's. One shape is run."
            )

    def with_stack(self, stack: Sequence[Layer]) -> "ModelConfig":
        return replace(self, layers=len(stack), stack=tuple(stack))

    def parts(self, kind: type[Found]) -> list[Found]:
        """The layers' mixers or feed-forward parts of one kind."""
        return [part for layer in self.stack for part in layer.parts if isinstance(part, kind)]

    @property
    def latent(self) -> int:
        """The size of latent attention's latent, or 0 in a model without it."""
        return next((attention.kv_lora_rank for attention in self.parts(LatentAttention)), 0)

    @property
    def index_size(self) -> int:
        """The size of the keys of sparse attention's indexer, or 0 in a model without one."""
        return max((attention.index_size for attention in self.parts(LatentAttention)), default=0)

    @property
    def default_length(self) -> int:
        """The context unless another is asked for. A longer one changes LongRoPE's answers to short prompts."""
        ropes = (attention.rope for attention in self.parts(Attention))
        return min([self.max_length, *(rope.original_length for rope in ropes if rope and rope.kind == "longrope")])

    @property
    def fewest_kv_heads(self) -> int:
        """In any layer's cache."""
        return min((attention.cached_heads.kv for attention in self.parts(Attention)), default=self.kv_heads)

    @property
    def reads_unembedding(self) -> bool:
        """To generate, or for the logits by which it scores."""
        return not self.pooling or (isinstance(self.pooling, Reranker) and self.pooling.true_token is not None)

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """Of each layer."""
        return [layer.mixer.cache_spec for layer in self.stack]

    @property
    def row_inputs(self) -> RowInput:
        inputs = RowInput.IMAGE_FEATURES if self.vision else RowInput.NONE
        for part in self.parts(Part):
            inputs |= part.row_inputs
        return inputs

    @property
    def experts(self) -> Experts | None:
        return next((mixture.experts for mixture in self.parts(MixtureOfExperts)), None)

    @property
    def products(self) -> dict[str, tuple[int, int]]:
        """The (outputs, inputs) of each kind of matrix, but for the experts'."""
        queries = self.heads * self.head_size
        keys = self.kv_heads * self.head_size
        mixer = {"qkv": (queries + 2 * keys, self.hidden), "output": (self.hidden, queries)}
        if self.latent:
            linears = self.parts(LatentAttention)[0].linears(self.hidden, Shard())
            mixer = {linear.name("").split(".")[-1]: (len(linear.rows), linear.inputs) for linear in linears}
        if any(attention.gated for attention in self.parts(Attention)):
            mixer["qkv"] = 2 * (queries + keys), self.hidden
        if recurrent := next((layer.mixer for layer in self.stack if isinstance(layer.mixer, Recurrent)), None):
            for name, linear in zip(("in_proj", "out_proj"), recurrent.linears(self.hidden, Shard()), strict=True):
                mixer[name] = len(linear.rows), linear.inputs
        mlp = {"gate_up": (2 * self.intermediate, self.hidden), "down": (self.hidden, self.intermediate)}
        if plain := self._plain_mlp:
            mlp = {"up": (plain.intermediate, self.hidden), "down": (self.hidden, plain.intermediate)}
        return mixer | mlp | {"logits": (self.vocabulary, self.hidden)}

    @property
    def _plain_mlp(self) -> PlainMLP | None:
        """One without a gate, on its own or beside experts."""
        mlps = [*self.parts(PlainMLP), *(mixture.mlp for mixture in self.parts(ExpertsWithSharedMLP))]
        return next((mlp for mlp in mlps if isinstance(mlp, PlainMLP)), None)
