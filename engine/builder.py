"""Builds an engine from its config."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from batonserve.engine.cache.disk.tier import DiskTier
from batonserve.engine.cache.keys import root_key
from batonserve.engine.cache.manager import KVCacheManager
from batonserve.engine.cache.memory import AllocatePool
from batonserve.engine.cache.swap import SwapSpace
from batonserve.engine.config import EngineConfig
from batonserve.engine.core import Engine, fingerprint_digest
from batonserve.engine.inputs.input_manager import InputManager
from batonserve.engine.open_weights import OpenHead, OpenWeights, open_first_weights, open_head
from batonserve.engine.pooling.pooler import Pooler
from batonserve.engine.probe import probe
from batonserve.engine.rank import Rank
from batonserve.engine.rank_group import RankGroup
from batonserve.engine.sampling.grammars import Grammars
from batonserve.engine.scheduler import Scheduler
from batonserve.engine.speculation.draft_model import DraftModel
from batonserve.engine.speculation.drafter import Drafter, Ngrams
from batonserve.engine.speculation.head_speculator import HeadSpeculator
from batonserve.engine.speculation.pacing import Fixed, Pacing
from batonserve.engine.speculation.speculator import Speculator
from batonserve.engine.step_builder import whole_reach
from batonserve.kernels.backend import Backend, backend_class
from batonserve.kernels.interface import Kernels
from batonserve.models.pooling_model import PoolingModel


def load_kernels(engine_config: EngineConfig, backend: Backend | None = None) -> Kernels:
    backend = backend or backend_class(engine_config.settings.backend)(engine_config.device)
    if engine_config.gpus:
        from batonserve.kernels.gpu.kernel_set import TritonKernels

        return TritonKernels(backend, engine_config.dimensions)
    from batonserve.kernels.cpu.kernel_set import CpuKernels

    return CpuKernels(backend, engine_config.dimensions, engine_config.settings.cpu_threads)


@dataclass(frozen=True)
class OpenModel:
    """A rank's kernels, and weights that have been checked but not yet loaded."""

    kernels: Kernels
    weights: OpenWeights
    draft: "OpenModel | None" = None
    head: OpenHead | None = None

    @property
    def drafter_digest(self) -> str | None:
        """The hash of a draft model's weights, or of an EAGLE-3 head's."""
        drafter = self.draft or self.head
        return drafter.weights.digest if drafter else None


def open_model(engine_config: EngineConfig, kernels: Kernels | None = None) -> OpenModel:
    kernels = kernels or load_kernels(engine_config)
    weights = open_first_weights(engine_config, kernels)
    if engine_config.draft and not engine_config.shard.rank:
        return OpenModel(
            kernels, weights, open_model(engine_config.draft, load_kernels(engine_config.draft, kernels.backend))
        )
    if engine_config.eagle3:
        own = replace(engine_config, dimensions=engine_config.head_dimensions)
        head_kernels = kernels if own.dimensions == engine_config.dimensions else load_kernels(own, kernels.backend)
        return OpenModel(kernels, weights, head=open_head(engine_config, head_kernels))
    return OpenModel(kernels, weights)


def build_engine(
    engine_config: EngineConfig,
    kernels: Kernels | None = None,
    allocate: AllocatePool | None = None,
    card_share: float = 1.0,
    pipelined: bool | None = None,
    report: Callable[[str], None] = lambda _: None,
    rank_group: RankGroup | None = None,
    opened: OpenModel | None = None,
    wake: Callable[[], None] = lambda: None,
) -> Engine:
    """A `pipelined` engine pads its steps and overlaps them, which pays on a GPU only.

    `wake` is called from any thread when work that the engine waits for has ended.
    """
    opened = opened or open_model(engine_config, kernels)
    kernels = opened.kernels
    dimensions = engine_config.dimensions
    pipelined = bool(engine_config.gpus) if pipelined is None else pipelined
    draft_rank = None
    if engine_config.draft and opened.draft:  # first, for the cache takes the memory that is left
        draft = opened.draft
        draft_rank = Rank(
            engine_config.draft, draft.kernels, RankGroup(), None, card_share, pipelined, report, draft.weights
        )
    rank_group = rank_group or RankGroup()
    rank = Rank(
        engine_config, kernels, rank_group, allocate, card_share, pipelined, report, opened.weights, opened.head
    )

    fingerprint = rank.fingerprint()
    root = root_key(fingerprint_digest(fingerprint)) if engine_config.settings.enable_prefix_caching else None
    cache = KVCacheManager(rank.cache_layout, rank.memory.blocks, root, rank.memory.swap_slots)
    swap = SwapSpace(cache, rank.swap, wake) if rank.memory.swap_slots else None
    model = rank.runner.model
    if engine_config.settings.logprobs_mode != "raw_logprobs" and not isinstance(model, PoolingModel):
        rank.runner.warm_up_scorer()
    input_manager = InputManager(engine_config, rank, kernels.backend, wake) if model.row_metadata else None
    reach = input_manager.reach if input_manager else whole_reach
    scheduler = Scheduler(cache, engine_config.step_budget, dimensions.max_seqs, reach, engine_config.prompt_budget)
    adapters = input_manager.adapters if input_manager else None
    speculator = _speculator(engine_config, scheduler, rank, draft_rank)
    return Engine(
        scheduler,
        rank,
        kernels,
        fingerprint,
        Grammars(engine_config.source),
        pipelined,
        swap,
        speculator,
        input_manager,
        Pooler(scheduler, model, adapters) if isinstance(model, PoolingModel) else None,
        DiskTier(scheduler, rank.disk, rank.use_disk, wake) if rank.disk else None,
    )


def open_disk_cache(engine: Engine) -> None:
    """For an engine outside a worker, at its start and after it has taken other weights."""
    if engine.disk:
        found = probe(engine)
        fingerprint = engine.fingerprint | {"numerics": found.numerics}
        engine.disk.open(fingerprint, lambda start, end: (end - start) * found.token_ms / 1e3)


def _speculator(
    engine_config: EngineConfig, scheduler: Scheduler, rank: Rank, draft_rank: Rank | None
) -> Speculator | None:
    config = engine_config.settings.speculative_config
    if not config:
        return None
    most = config.num_speculative_tokens
    pacing = Pacing(most) if config.adaptive else Fixed(most)
    forced = (config.synthetic_acceptance_length or 1) - 1
    if rank.head_runner:
        return HeadSpeculator(scheduler, rank.head_runner, pacing, forced)
    drafter: Drafter
    if engine_config.draft and draft_rank:
        drafter = DraftModel(draft_rank, engine_config.draft.dimensions, engine_config.dimensions.vocabulary, most)
    else:
        drafter = Ngrams(config.prompt_lookup_min, config.prompt_lookup_max)
    return Speculator(scheduler, drafter, pacing, forced=forced)
