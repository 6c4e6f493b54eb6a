"""Turns settings that say "auto" into a definite `EngineConfig`, which every worker of a cluster is given."""

import bisect
import logging
import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from batonserve.engine.cache.disk.folder import check_folder
from batonserve.engine.cache.layout import CacheLayout
from batonserve.engine.model_files import find_served_model
from batonserve.engine.step_budget import choose_prompt_budget, choose_step_budget
from batonserve.errors import BatonError
from batonserve.kernels.backend import count_gpus
from batonserve.kernels.interface import Dimensions
from batonserve.kernels.tensor import DType, nbytes
from batonserve.messages import ROLES, Adapter, Grain, Reload, Role
from batonserve.models.cache_spec import FULL
from batonserve.models.config import ModelConfig
from batonserve.models.heads.eagle3_config import read_eagle3, usual_eagle3
from batonserve.models.heads.eagle3_source import Eagle3Source, find_eagle3
from batonserve.models.heads.mtp_config import MTPConfig
from batonserve.models.layers.moe import MixtureOfExperts
from batonserve.models.loading.overrides import Overrides
from batonserve.models.loading.peft import identify
from batonserve.models.loading.quantized.formats import FORMATS, STORED_AS, Format
from batonserve.models.loading.source import ModelSource, find_model
from batonserve.models.loading.tokenizer_files import differing_token
from batonserve.models.routes import RouteLayout
from batonserve.models.row_metadata import RowInput
from batonserve.models.shard import Shard
from batonserve.models.vision.interface import Vision
from batonserve.settings import ANY_MODEL, Settings, Speculative, make_settings

_KV_CODES: dict[str, DType] = {"fp8": "float8", "int8": "int8"}
_DRAFT_TOKENS = 2**15
"""What a draft model's cache holds, unless one context is more."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineConfig:
    settings: Settings
    source: ModelSource
    gpus: int
    """0 on the CPU."""
    dimensions: Dimensions
    rank: int = 0
    ranks: int = 1
    draft: "EngineConfig | None" = None
    """Of the draft model, which a parallel group's first rank has whole."""
    eagle3: Eagle3Source | None = None
    adapters: dict[str, Adapter] = field(default_factory=dict)
    """Those that the settings name."""
    start_digest: str | None = None
    """The hash that the source's weights must have, once a worker of the cluster has loaded them."""
    chosen_weights: Reload = field(default_factory=Reload)
    """An operator's, which a rank loads in their place."""

    def for_rank(self, home: Role, rank: int) -> "EngineConfig":
        """With the heads that this rank of a parallel group has."""
        engine_config, config = replace(self, rank=rank, ranks=self.settings.ranks(home)), self.source.config
        heads, kv_heads = (len(engine_config.shard.heads(count)) for count in (config.heads, config.kv_heads))
        return replace(engine_config, dimensions=replace(self.dimensions, heads=heads, kv_heads=kv_heads))

    @property
    def shard(self) -> Shard:
        return Shard() if self.settings.data_parallel_size > 1 else Shard(self.rank, self.ranks)

    @property
    def owners(self) -> Shard:
        """Of whole experts."""
        return Shard(self.rank, self.ranks) if self.settings.enable_expert_parallel else Shard()

    @property
    def grain(self) -> Grain:
        """Workers of one size move each rank's block whole. Between sizes, K and V move apart, in groups of heads."""
        settings = self.settings
        sizes = {settings.prefill_tensor_parallel_size or settings.tensor_parallel_size, settings.tensor_parallel_size}
        if len(sizes) == 1:
            return Grain(1, *sizes)
        return Grain(self.block_shape[0], min(math.lcm(*sizes), self.source.config.kv_heads))

    @property
    def routes(self) -> RouteLayout | None:
        wanted = self.settings.enable_return_routed_experts
        return RouteLayout(self.source.config.experts, self.dimensions) if wanted else None

    @property
    def vision(self) -> Vision | None:
        """What a worker loads for images."""
        return _served_vision(self.settings, self.source.config)

    @property
    def step_budget(self) -> int:
        """The tokens that the scheduler gives a step in which some sequence decodes."""
        return choose_step_budget(self.settings, self.gpus)

    @property
    def prompt_budget(self) -> int:
        """Those of a step that has only prompts."""
        return self.dimensions.max_rows - _image_overrun(self.vision)

    @property
    def dtype(self) -> DType:
        return self.dimensions.dtype

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def block_shape(self) -> tuple[int, ...]:
        return self.dimensions.block_shape

    @property
    def format(self) -> Format | None:
        """What the weights are quantised to while they load. Dummy ones take the nearest to their checkpoint's."""
        name = self.settings.quantization
        if stored := self.source.config.quantized:
            return FORMATS[stored.nearest] if stored.nearest and self.settings.load_format == "dummy" else None
        return FORMATS[name] if name else None

    @property
    def mtp(self) -> MTPConfig | None:
        """The model's own head, if it is used."""
        speculative = self.settings.speculative_config
        return self.source.config.mtp if speculative and speculative.method == "mtp" else None

    @property
    def has_head(self) -> bool:
        return bool(self.mtp or self.eagle3)

    @property
    def head_dimensions(self) -> Dimensions:
        """Of an EAGLE-3 head, on this rank."""
        assert self.eagle3, "a model's own head has the model's"
        cached = self.eagle3.config.cached_heads
        heads, kv_heads = (len(self.shard.heads(count)) for count in (cached.query, cached.kv))
        return replace(self.dimensions, heads=heads, kv_heads=kv_heads, head_size=cached.size)

    @property
    def cache_layout(self) -> CacheLayout:
        """The model's layers, then that of a head that drafts, then those that hold the routed experts."""
        extra = self.has_head + (self.routes.layers if self.routes else 0)
        specs = self.source.config.cache_specs + [FULL] * extra
        dimensions = self.dimensions
        lookahead = 2 * dimensions.max_rows
        return CacheLayout.of(specs, dimensions.block_size, dimensions.max_length, lookahead, dimensions.state_blocks)

    @property
    def context_blocks(self) -> int:
        """The most that the longest sequence holds. Its last token needs no KV, unless the model pools."""
        length = self.dimensions.max_length
        return self.cache_layout.most_blocks(length if self.source.config.pooling else length - 1)

    @property
    def blocks_override(self) -> int | None:
        """The setting counts blocks of every layer, and a block of the pool serves one cache group."""
        blocks = self.settings.num_gpu_blocks_override
        return blocks and blocks * self.dimensions.cache_groups

    @property
    def min_remote_tokens(self) -> int:
        chosen = self.settings.min_remote_prefill_tokens
        return self.dimensions.block_size if chosen is None else max(chosen, 1)

    def tokens_in(self, blocks: int) -> int:
        """That so many blocks hold in every attention layer. Windows make room for more, and states take some."""
        return blocks * self.dimensions.block_size // len(self.cache_layout.groups)

    def check_host(self) -> None:
        """For the host that is to run the engine."""
        swap_space = self.settings.swap_space
        memory = psutil.virtual_memory().total
        if swap_space * 2**30 > memory:
            raise BatonError(f"--swap-space is {swap_space:g} GiB, and this host has {memory / 2**30:.0f}.")
        if self.settings.disk_cache_dir:
            check_folder(self.settings.disk_cache_dir)

    def check_pool(self, blocks: int, remedy: str) -> None:
        """A pool that holds one full context can finish any request, so no answer is cut short by a pool's size."""
        if blocks < self.context_blocks:
            has, needs = (self.tokens_in(count) for count in (max(blocks, 0), self.context_blocks))
            state = "with its recurrent state " if self.dimensions.state_blocks else ""
            raise BatonError(
                f"The KV cache holds {has} tokens, and one context of {self.dimensions.max_length} {state}"
                f"needs room for {needs}. Lower --max-model-len, or raise {remedy}."
            )


def make_engine_config(settings: Settings, gpus: int | None = None, weights: bool = True) -> EngineConfig:
    """A process that runs no engine is told the workers' `gpus`, and need not download the `weights`."""
    source = find_served_model(settings)
    config = source.config
    if gpus is None:
        gpus = 0 if settings.device == "cpu" else count_gpus(settings.backend)
    if settings.device == "cuda" and not gpus:
        raise BatonError(f"--device cuda was asked for, and {settings.backend} finds no GPU.")
    asked_length = None if settings.max_model_len == "auto" else settings.max_model_len
    if (asked_length or 0) > config.max_length:
        raise BatonError(f"--max-model-len is {asked_length}, and the model's context is {config.max_length}.")
    if not asked_length and config.default_length < config.max_length:
        _log.warning(
            "The context is %d tokens. --max-model-len takes up to %d, with LongRoPE's long factors for every request.",
            config.default_length,
            config.max_length,
        )
    dtype = _choose_dtype(settings, config, gpus)
    settings = settings.model_copy(update={"dtype": dtype}) if settings.dtype == "half" else settings
    step_budget = choose_step_budget(settings, gpus)
    dimensions = Dimensions(
        dtype=dtype,
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_size=config.head_size,
        vocabulary=config.vocabulary,
        block_size=settings.block_size or (64 if gpus else 16),
        max_rows=choose_prompt_budget(settings, config, gpus) + _image_overrun(_served_vision(settings, config)),
        max_seqs=min(settings.max_num_seqs, step_budget),
        max_length=asked_length or config.default_length,
        kv_codes=_KV_CODES.get(settings.kv_cache_dtype),
        latent=config.latent,
        index_size=config.index_size,
        shares_keys=bool(settings.speculative_config) and config.fewest_kv_heads == config.kv_heads,
    )
    dimensions = replace(dimensions, state_blocks=_state_blocks(config, dimensions))
    engine_config = EngineConfig(settings, source, gpus, dimensions, adapters=_find_adapters(settings, config))
    engine_config = replace(engine_config, eagle3=_find_eagle3(settings, config))
    if weights:
        engine_config.check_host()
    for ranks in {settings.ranks("prefill"), settings.ranks("decode")}:
        _check_parallelism(engine_config, ranks)
    if settings.enable_return_routed_experts and RowInput.MODALITY in config.row_inputs:
        raise BatonError("--enable-return-routed-experts does not take a model with separate experts for images.")
    engine_config = _with_length(engine_config, dimensions.max_length)
    if settings.max_model_len == "auto":
        engine_config = _fit_length(engine_config)
    if engine_config.blocks_override:
        engine_config.check_pool(engine_config.blocks_override, "--num-gpu-blocks-override")
    _check_quantization(engine_config)
    _check_speculation(engine_config)
    speculative = settings.speculative_config
    if speculative and speculative.method == "draft":
        engine_config = replace(engine_config, draft=_draft_config(engine_config, speculative, weights))
    if weights and settings.load_format != "dummy":
        source.download_weights()  # last, so that no mistake in the settings costs a large download
        if engine_config.eagle3:
            engine_config.eagle3.fetch_weights()
    return engine_config


def _served_vision(settings: Settings, config: ModelConfig) -> Vision | None:
    takes_chats = not (config.pooling or settings.skip_tokenizer_init)
    return config.vision if settings.max_images and takes_chats else None


def _image_overrun(vision: Vision | None) -> int:
    """The rows beyond its budget that a step may need, to finish a bidirectional image."""
    return vision.bidirectional_tokens if vision else 0


def _choose_dtype(settings: Settings, config: ModelConfig, gpus: int) -> DType:
    dtype: DType
    if settings.dtype == "auto":
        half: DType = "float16" if config.stored_dtype == "float16" else "bfloat16"
        dtype = half if gpus else "float32"
    elif settings.dtype == "half":
        dtype = "float16" if gpus else "bfloat16"
        if not gpus:
            _log.warning("--dtype half is bfloat16 here, since the CPU kernels have no float16.")
    else:
        dtype = settings.dtype
    if settings.kv_cache_dtype not in ("auto", dtype, *_KV_CODES):
        raise BatonError(
            f"--kv-cache-dtype is {settings.kv_cache_dtype}, and the model runs in {dtype}. Set --dtype too."
        )
    return dtype


def _state_blocks(config: ModelConfig, dimensions: Dimensions) -> int:
    specs = config.cache_specs
    if all(spec.state for spec in specs):
        raise BatonError(f"This {config.architecture} has only recurrent layers. At least one must be attention.")
    return max((spec.state.blocks(dimensions) for spec in specs if spec.state), default=0)


def _with_length(engine_config: EngineConfig, length: int) -> EngineConfig:
    """The length decides which windows matter, and so the cache groups."""
    sized = replace(engine_config, dimensions=replace(engine_config.dimensions, max_length=length))
    layout = sized.cache_layout
    return replace(sized, dimensions=replace(sized.dimensions, cache_groups=len(layout.groups) + layout.state_groups))


def _fit_length(engine_config: EngineConfig) -> EngineConfig:
    """The longest context that fits a KV cache whose size the settings give.

    A card's free memory has no say. It differs between workers, and an answer must not depend on which one gives it.
    """
    settings = engine_config.settings
    longest = engine_config.dimensions.max_length

    def overflows(length: int) -> bool:
        sized = _with_length(engine_config, length)
        if sized.blocks_override:
            return sized.context_blocks > sized.blocks_override
        if sized.gpus or settings.cpu_cache_gib is None:
            return False
        shapes = (sized.for_rank(role, 0).block_shape for role in ROLES)
        block_bytes = sized.cache_layout.depth * max(nbytes(shape, sized.dimensions.kv_dtype) for shape in shapes)
        return sized.context_blocks * block_bytes > settings.cpu_cache_gib * 2**30

    if not overflows(longest):
        return engine_config
    length = max(bisect.bisect_left(range(1, longest), True, key=overflows), 2)
    _log.warning("--max-model-len auto is %d tokens, which the KV cache holds. The model has %d.", length, longest)
    return replace(_with_length(engine_config, length), settings=settings.model_copy(update={"max_model_len": length}))


def _find_adapters(settings: Settings, config: ModelConfig) -> dict[str, Adapter]:
    named = settings.lora_modules or {}
    if taken := named.keys() & {*ANY_MODEL, *settings.model_names}:
        raise BatonError(f"In --lora-modules, {min(taken)} is a name of the base model.")
    return {name: identify(source, config, settings.max_lora_rank) for name, source in named.items()}


def _check_quantization(engine_config: EngineConfig) -> None:
    settings, config = engine_config.settings, engine_config.source.config
    asked, stored, dummy = settings.quantization, config.quantized, settings.load_format == "dummy"
    if stored and dummy and not stored.nearest:
        raise BatonError("Dummy weights cannot stand in for a quantised GGUF file. Use a shape and --quantization.")
    if stored and asked and stored.format not in STORED_AS.get(asked, (asked,)):
        raise BatonError(f"The checkpoint is already quantised, as {stored.format}. Leave --quantization out.")
    if stored and dummy:
        _log.warning(
            "The config is of a checkpoint in %s, so dummy weights are made as %s.", stored.format, stored.nearest
        )
    if asked and not stored:
        if asked not in FORMATS:
            raise BatonError(
                f"--quantization {asked} is for a checkpoint in that format, and this one is not quantised. "
                "Leave it out, or have the weights rounded while they load, with wint8, wint4 or fp8."
            )
        check_experts(asked, config)
    if engine_config.format and engine_config.format.calibrated and not dummy:
        raise BatonError(f"{asked} needs calibration. Make a checkpoint with `baton quantize`, and serve that.")
    if engine_config.dimensions.kv_codes and config.head_size % 4:
        raise BatonError(f"--kv-cache-dtype needs a head size that 4 divides, not {config.head_size}.")


def check_experts(format: str, config: ModelConfig) -> None:
    if FORMATS[format].experts and not config.experts:
        raise BatonError(f"{format} is a format for experts, and this model has none.")


def _check_speculation(engine_config: EngineConfig) -> None:
    settings = engine_config.settings
    speculative = settings.speculative_config
    if not speculative:
        return
    if engine_config.source.config.pooling:
        raise BatonError("A pooling model generates nothing, so leave --speculative-config out.")
    if engine_config.dimensions.max_seqs < 2:
        raise BatonError("A drafted token takes a sequence's seat, so speculation needs --max-num-seqs of 2 or more.")
    if speculative.synthetic_acceptance_length and settings.load_format != "dummy":
        raise BatonError("synthetic_acceptance_length changes the answers, so it needs --load-format dummy.")
    if speculative.method != "mtp":
        return
    mtp = engine_config.mtp
    if not mtp:
        raise BatonError(
            "The method mtp needs a model with a head of its own: DeepSeek V3, GLM, ERNIE-4.5, Qwen3-Next or Qwen3.5, "
            "with num_nextn_predict_layers or mtp_num_hidden_layers in its config.json."
        )
    if len({Path(name).expanduser().resolve() for name in (settings.model, speculative.model) if name}) > 1:
        raise BatonError('The method mtp uses the head in the model\'s own checkpoint, so leave "model" out.')
    if settings.data_parallel_size > 1 and isinstance(mtp.layer.feed_forward, MixtureOfExperts):
        raise BatonError("The method mtp does not run with --data-parallel-size if the head has experts.")


def _find_eagle3(settings: Settings, config: ModelConfig) -> Eagle3Source | None:
    speculative = settings.speculative_config
    if not speculative or speculative.method != "eagle3":
        return None
    if speculative.model:
        return find_eagle3(*_name_and_revision(speculative), settings.download_dir, config)
    if settings.load_format != "dummy":
        raise BatonError('The method "eagle3" needs a "model": the head\'s folder, or its name on the hub.')
    return Eagle3Source(read_eagle3(usual_eagle3(config), config))


def _name_and_revision(speculative: Speculative) -> tuple[str, str | None]:
    model = speculative.model or ""
    if model.startswith(("/", ".", "~")) or Path(model).exists():
        return model, speculative.revision
    name, _, revision = model.partition("@")
    return name, revision or speculative.revision


def _draft_config(engine_config: EngineConfig, speculative: Speculative, weights: bool) -> EngineConfig:
    """Its steps are small, so that catching up on a prompt holds no stream up for long."""
    settings, dimensions = engine_config.settings, engine_config.dimensions
    model, revision = _name_and_revision(speculative)
    dummy = settings.load_format == "dummy"
    source = find_model(model, dummy, False, revision, Overrides(runner="generate"), settings.download_dir)
    if token := differing_token(engine_config.source, source):
        raise BatonError(f"The draft model {model} has another tokenizer: {token!r} is not the same token in both.")
    length = min(dimensions.max_length, source.config.max_length)
    shared = settings.model_dump(
        include={"load_format", "download_dir", "seed", "device", "backend", "enforce_eager", "cpu_threads"}
    )
    own = make_settings(
        **shared,
        model=model,
        revision=source.commit,
        runner="generate",
        max_images=0,
        dtype=dimensions.dtype,
        block_size=dimensions.block_size,
        max_model_len=length,
        max_num_seqs=min(dimensions.max_seqs, 64),
        max_num_batched_tokens=min(dimensions.max_rows, 512),
        num_gpu_blocks_override=settings.num_gpu_blocks_override
        or -(-max(length, _DRAFT_TOKENS) // dimensions.block_size),
    )
    return make_engine_config(own, engine_config.gpus, weights)


def _check_parallelism(engine_config: EngineConfig, ranks: int) -> None:
    config, size = engine_config.source.config, ranks // engine_config.settings.data_parallel_size
    if config.heads % size or config.hidden % size or (config.kv_heads % size and size % config.kv_heads):
        raise BatonError(
            f"{size} ranks cannot share {config.heads} heads, {config.kv_heads} KV heads and a hidden size of "
            f"{config.hidden} evenly. Choose another tensor-parallel size."
        )
    head = engine_config.eagle3 and engine_config.eagle3.config.body
    if head and (head.heads % size or head.hidden % size):
        raise BatonError(
            f"{size} ranks cannot share the EAGLE-3 head's {head.heads} heads and hidden size of {head.hidden} evenly."
        )
    if head and head.kv_heads > config.kv_heads and (size > config.kv_heads or engine_config.dimensions.kv_codes):
        raise BatonError(
            f"The EAGLE-3 head has more KV heads than the model's {config.kv_heads}. It then takes no more ranks than "
            "that, and no quantised --kv-cache-dtype."
        )
    if config.fewest_kv_heads < config.kv_heads and config.fewest_kv_heads % size:
        raise BatonError(
            f"{size} ranks cannot share the {config.fewest_kv_heads} KV heads that this model's widest layers cache. "
            "Choose a tensor-parallel size that divides that."
        )
    if engine_config.settings.enable_expert_parallel and (not config.experts or config.experts.count < ranks):
        raise BatonError("--enable-expert-parallel needs a model with at least one expert for each rank.")
