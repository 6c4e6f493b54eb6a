"""Sparse attention in Triton: the indexer, the choice of keys, and attention over those."""
