"""A request's way to the workers and back: admission, placement, attempts and failover."""
