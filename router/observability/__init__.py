"""What operators see: latency, metrics, traces, the request log and the page."""
