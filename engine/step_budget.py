"""How many tokens a step may have."""

from batonserve.models.config import ModelConfig
from batonserve.settings import Settings

_ROWS_AN_EXPERT = 512
"""With so many, an expert's arithmetic takes an H100 twice as long as reading it does."""
_MOST_PROMPT_BUDGET = 8192


def choose_step_budget(settings: Settings, gpus: int) -> int:
    return settings.max_num_batched_tokens or (2048 if gpus else 256)


def choose_prompt_budget(settings: Settings, config: ModelConfig, gpus: int) -> int:
    """A step reads every expert, however few rows each has. So one that delays no stream may be longer."""
    budget = choose_step_budget(settings, gpus)
    experts = config.experts
    if gpus and experts and not settings.max_num_batched_tokens:
        ranks = settings.data_parallel_size if settings.enable_expert_parallel else 1
        while budget < _MOST_PROMPT_BUDGET and ranks * budget * experts.top_k < _ROWS_AN_EXPERT * experts.count:
            budget *= 2
    return budget
