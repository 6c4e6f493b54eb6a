"""Reports of workers that do not exist."""

from batonserve.messages import WorkerReport
from batonserve.step_costs import StepCosts

A_MILLISECOND_A_ROW = StepCosts((1, 2), (0.001, 0.002), 0, 0)


def report(name, load=0.0, **changes):
    """Its `load` is milliseconds of queued prompts."""
    counters = "pid running waiting blocks_held prefill_tokens generated_tokens kv_bytes_received"
    fields = dict.fromkeys(counters.split(), 0) | {"host": "h", "address": name, "exact": True, "token_ms": 1.0}
    fields |= {"role": name.split("-")[0], "model_fingerprint": "m", "numerics_fingerprint": "n", "seats": 256}
    fields |= {"costs": A_MILLISECOND_A_ROW, "step_rows": 256, "prompt_rows": 256, "blocks_total": 10_000}
    return WorkerReport(id=name, load_score=load, **fields | {"queued_seconds": load / 1e3} | changes)
