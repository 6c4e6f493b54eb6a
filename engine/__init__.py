"""One worker's engine: scheduler, block pool and runner. It does not know which role it serves."""
