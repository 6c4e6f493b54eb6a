"""The simulator of a cluster, and `baton plan`, which searches with it."""
