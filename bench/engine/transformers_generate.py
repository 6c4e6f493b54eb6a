"""Times transformers' `generate` on a workload, as one batch, for comparison."""

import time
from typing import Any

import numpy as np
import torch
import transformers

from batonserve.bench.workloads.synthetic import Workload, draw_prompts
from batonserve.engine.config import Plan


def time_generate(plan: Plan, workload: Workload) -> float:
    dtype = getattr(torch, plan.dimensions.dtype)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(plan.source.folder, dtype=dtype).to(plan.device)
    prompts = draw_prompts(workload.arrivals, plan.dimensions.vocabulary, np.random.default_rng(0))
    tokens = torch.tensor(prompts, device=plan.device)
    for count in (4, workload.arrivals[0].output):  # the first is the warm-up
        started = time.perf_counter()
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(tokens, attention_mask=torch.ones_like(tokens), do_sample=False, **lengths).cpu()
    return time.perf_counter() - started
