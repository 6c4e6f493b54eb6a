"""Builds an engine from a plan."""

from collections.abc import Callable
from dataclasses import dataclass

from batonserve.engine.blocks import BlockPool, root_key
from batonserve.engine.core import Engine, fingerprint_digest
from batonserve.engine.crew import Crew
from batonserve.engine.grammars import Grammars
from batonserve.engine.opening import OpenWeights, open_first_weights
from batonserve.engine.plan import Plan
from batonserve.engine.rank import Rank
from batonserve.engine.scheduler import Scheduler
from batonserve.engine.speculation.draft_model import DraftModel
from batonserve.engine.speculation.drafter import Drafter, Ngrams
from batonserve.engine.speculation.mtp import PredictingHead
from batonserve.engine.speculation.pacing import Fixed, Pacing
from batonserve.engine.speculation.speculator import Speculator
from batonserve.engine.supplies.supplier import Supplier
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
) -> Engine:
    """`allocate` provides the KV pool's memory, where peers must be able to read it.

    A `pipelined` engine pads its steps and overlaps them, which pays on a GPU only.
    """
    opened = opened or open_model(plan, kernels)
    kernels = opened.kernels
    dimensions = plan.dimensions
    pipelined = bool(plan.gpus) if pipelined is None else pipelined
    drafter: Drafter | None = None
    config = plan.settings.speculative_config
    if config and plan.draft and opened.draft:  # first, for the cache takes the memory that is left
        draft = opened.draft
        small = Rank(plan.draft, draft.kernels, Crew(), None, card_share, pipelined, report, draft.weights)
        drafter = DraftModel(small, plan.draft.dimensions, dimensions.vocabulary, config.num_speculative_tokens)
    rank = Rank(plan, kernels, crew or Crew(), allocate, card_share, pipelined, report, opened.weights)
    fingerprint = rank.fingerprint()
    root = root_key(fingerprint_digest(fingerprint)) if plan.settings.enable_prefix_caching else None
    sizes = dimensions.block_size, dimensions.max_rows, dimensions.max_seqs
    scheduler = Scheduler(BlockPool(rank.cache.shape[1]), *sizes, root, BlockPool(rank.slots) if rank.slots else None)
    speculator = None
    if config:
        drafter = PredictingHead(rank, kernels) if plan.predicts else drafter
        drafter = drafter or Ngrams(config.prompt_lookup_min, config.prompt_lookup_max)
        speculator = Speculator(
            scheduler, drafter, (Pacing if config.adaptive else Fixed)(config.num_speculative_tokens)
        )
    supplier = Supplier(plan, rank, kernels.backend) if rank.runner.model.marks else None
    return Engine(scheduler, rank, kernels, fingerprint, Grammars(plan.source), pipelined, speculator, supplier)
