"""Times transformers' `generate` on a workload, as one batch, for comparison."""

import time
from typing import Any

import numpy as np
import torch
import transformers

from batonserve.bench.workloads.synthetic import Workload, draw_prompts
from batonserve.engine.config import EngineConfig


def time_generate(engine_config: EngineConfig, workload: Workload) -> float:
    dtype = getattr(torch, engine_config.dimensions.dtype)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(engine_config.source.folder, dtype=dtype).to(
        engine_config.device
    )
    prompts = draw_prompts(workload.arrivals, engine_config.dimensions.vocabulary, np.random.default_rng(0))
    tokens = torch.tensor(prompts, device=engine_config.device)
    for count in (4, workload.arrivals[0].output):  # the first is the warm-up
        started = time.perf_counter()
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(tokens, attention_mask=torch.ones_like(tokens), do_sample=False, **lengths).cpu()
    return time.perf_counter() - started
