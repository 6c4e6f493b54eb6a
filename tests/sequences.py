"""Schedulers and sequences with no engine around them."""

from batonserve.engine.cache.layout import CacheLayout
from batonserve.engine.cache.manager import KVCacheManager
from batonserve.engine.sampling.sampler_state import Sampling
from batonserve.engine.scheduler import Scheduler
from batonserve.engine.sequence import GeneratingSequence, KVSequence
from batonserve.engine.step_planner import StepPlanner
from batonserve.engine.step_predictor import StepPredictor
from batonserve.kernels.recurrence import StateShape
from batonserve.models.cache_spec import FULL, CacheSpec

RECURRENT = CacheSpec(state=StateShape("delta", 1, 1, 1, 1, 1, 1))


def generating(id, tokens, limit, stop_tokens=(), **fields):
    sampling = Sampling(b"draw", frozenset(stop_tokens))
    return GeneratingSequence(id, tokens, limit, prompt_length=len(tokens), sampling=sampling, **fields)


def kv_only(id, tokens):
    return KVSequence(id, tokens, len(tokens) + 1)


def scheduler_of(blocks, block_size, rows, seats, root=None):
    return Scheduler(KVCacheManager(CacheLayout(block_size), blocks, root), rows, seats)


def planner_of(costs, gap, padded_sizes=()):
    """It knows these costs, and learns nothing."""
    planner = StepPlanner(StepPredictor(2, {1: 1.0}), list(padded_sizes))
    planner.gap = gap
    fix_costs(planner, costs)
    return planner


def fix_costs(planner, costs):
    planner.predictor.costs = costs
    planner.predictor.observe = lambda work, seconds: None


def random_layers(pick, context, recurrent=False):
    """Full, windowed or mixed, in one cache group or several, with padding or without."""
    near, far = (CacheSpec(pick.randint(1, max(context // part, 1))) for part in (8, 2))
    if recurrent:
        return pick.choice([[RECURRENT, FULL], [RECURRENT, RECURRENT, FULL] * 2 + [RECURRENT], [near, RECURRENT, FULL]])
    return pick.choice([[FULL] * 2, [near] * 2, [near, FULL] * 2, [near, near, FULL, near, FULL], [near, far, FULL]])
