"""Builds an engine from a plan."""

from collections.abc import Callable
from dataclasses import dataclass

from batonserve.engine.cache.keys import root_key
from batonserve.engine.cache.manager import KVCacheManager
from batonserve.engine.cache.swap import SwapSpace
from batonserve.engine.config import Plan
from batonserve.engine.core import Engine, fingerprint_digest
from batonserve.engine.inputs.input_manager import Supplier
from batonserve.engine.open_weights import OpenWeights, open_first_weights
from batonserve.engine.rank import Rank
from batonserve.engine.rank_group import Crew
from batonserve.engine.sampling.grammars import Grammars
from batonserve.engine.scheduler import Scheduler, whole_reach
from batonserve.engine.speculation.draft_model import DraftModel
from batonserve.engine.speculation.drafter import Drafter, Ngrams
from batonserve.engine.speculation.mtp import PredictingHead
from batonserve.engine.speculation.pacing import Fixed, Pacing
from batonserve.engine.speculation.speculator import Speculator
from batonserve.kernels.backend import Backend, backend_class
from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor
from batonserve.messages import PoolLayout


def load_kernels(plan: Plan, backend: Backend | None = None) -> Kernels:
    backend = backend or backend_class(plan.settings.backend)(plan.device)
    if plan.gpus:
        from batonserve.kernels.gpu.kernel_set import TritonKernels

        return TritonKernels(backend, plan.dimensions)
    from batonserve.kernels.cpu.kernel_set import CpuKernels

    return CpuKernels(backend, plan.dimensions, plan.settings.cpu_threads)


@dataclass(frozen=True)
class OpenModel:
    """A rank's kernels, and weights that have been checked but not yet loaded."""

    kernels: Kernels
    weights: OpenWeights
    draft: "OpenModel | None"


def open_model(plan: Plan, kernels: Kernels | None = None) -> OpenModel:
    kernels = kernels or load_kernels(plan)
    weights = open_first_weights(plan, kernels)
    if plan.draft and not plan.shard.rank:
        return OpenModel(kernels, weights, open_model(plan.draft, load_kernels(plan.draft, kernels.backend)))
    return OpenModel(kernels, weights, None)


def build_engine(
    plan: Plan,
    kernels: Kernels | None = None,
    allocate: Callable[[PoolLayout], Tensor] | None = None,
    card_share: float = 1.0,
    pipelined: bool | None = None,
    report: Callable[[str], None] = lambda _: None,
    crew: Crew | None = None,
    opened: OpenModel | None = None,
    wake: Callable[[], None] = lambda: None,
) -> Engine:
    """`allocate` provides the KV pool's memory, where peers must be able to read it.

    A `pipelined` engine pads its steps and overlaps them, which pays on a GPU only.
    `wake` is called from any thread when work that the engine waits for has ended.
    """
    opened = opened or open_model(plan, kernels)
    kernels = opened.kernels
    dimensions = plan.dimensions
    pipelined = bool(plan.gpus) if pipelined is None else pipelined
    draft_rank = None
    if plan.draft and opened.draft:  # first, for the cache takes the memory that is left
        draft = opened.draft
        draft_rank = Rank(plan.draft, draft.kernels, Crew(), None, card_share, pipelined, report, draft.weights)
    rank = Rank(plan, kernels, crew or Crew(), allocate, card_share, pipelined, report, opened.weights)

    fingerprint = rank.fingerprint()
    root = root_key(fingerprint_digest(fingerprint)) if plan.settings.enable_prefix_caching else None
    cache = KVCacheManager(rank.cache_layout, rank.memory.blocks, root, rank.memory.swap_slots)
    swap = SwapSpace(cache, rank.swap, wake) if rank.memory.swap_slots else None
    supplier = Supplier(plan, rank, kernels.backend, wake) if rank.runner.model.row_metadata else None
    scheduler = Scheduler(cache, dimensions.max_rows, dimensions.max_seqs, supplier.reach if supplier else whole_reach)
    speculator = _speculator(plan, scheduler, rank, draft_rank, kernels)
    return Engine(scheduler, rank, kernels, fingerprint, Grammars(plan.source), pipelined, swap, speculator, supplier)


def _speculator(
    plan: Plan, scheduler: Scheduler, rank: Rank, draft_rank: Rank | None, kernels: Kernels
) -> Speculator | None:
    config = plan.settings.speculative_config
    if not config:
        return None
    most = config.num_speculative_tokens
    drafter: Drafter
    if plan.draft and draft_rank:
        drafter = DraftModel(draft_rank, plan.draft.dimensions, plan.dimensions.vocabulary, most)
    elif plan.predicts:
        drafter = PredictingHead(rank, kernels)
    else:
        drafter = Ngrams(config.prompt_lookup_min, config.prompt_lookup_max)
    return Speculator(scheduler, drafter, Pacing(most) if config.adaptive else Fixed(most))
