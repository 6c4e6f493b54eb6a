"""The prefill role: computes KV for another worker, and keeps it under a lease."""
