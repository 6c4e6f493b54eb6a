"""A worker: one engine in both roles, its loop and its sockets."""
