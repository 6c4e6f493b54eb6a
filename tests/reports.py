"""Reports of workers that do not exist."""

from batonserve.messages import WorkerReport


def report(name, load=0.0, **changes):
    counters = "pid running waiting blocks_total blocks_held prefill_tokens generated_tokens kv_bytes_received"
    fields = dict.fromkeys(counters.split(), 0) | {"host": "h", "address": name, "exact": True, "token_ms": 1.0}
    fields |= {"role": name.split("-")[0], "model_fingerprint": "m", "numerics_fingerprint": "n", "seats": 256}
    return WorkerReport(id=name, load_score=load, **fields | changes)
