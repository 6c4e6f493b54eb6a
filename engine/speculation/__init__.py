"""Speculative decoding. Nothing here can change an answer: it only chooses which rows a step tries."""
