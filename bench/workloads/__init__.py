"""What the benchmarks send: named workloads, traces and random adapters."""
