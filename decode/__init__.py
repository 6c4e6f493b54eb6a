"""The decode role: takes requests, imports their KV where a peer can compute it, and returns tokens."""
